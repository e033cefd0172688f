// The sphere's rows of the op table.
#include <numbers>

#include "sphere/plain.h"
#include "support/op_table.h"

namespace offgrid::test {
namespace {

using plain::Shape;

struct Link {
  const char* label;
  int64_t batch;
  int64_t kernels;
  Shape fine;
  Shape coarse;
  double density;
};

Tensor noise(at::IntArrayRef sizes) { return at::randn(sizes, at::kDouble); }

ops::Psi psi_from(const Tensors& in, int64_t kernels) {
  return {.roff_idx = in[1],
          .ker_idx = in[2],
          .row_idx = in[3],
          .col_idx = in[4],
          .val = in[5],
          .K = kernels};
}

ops::DiscoPlan small_plan(Shape fine, Shape coarse, bool transposes) {
  const ops::SphereGrid fine_grid(fine[0], fine[1]);
  const ops::SphereGrid coarse_grid(coarse[0], coarse[1]);
  return ops::DiscoPlan::shared(transposes ? coarse_grid : fine_grid,
                                transposes ? fine_grid : coarse_grid, "morlet", 2,
                                {.theta_cutoff = 1.0, .transpose = transposes});
}

// The same plan in a call by name.
Keywords small_plan_keywords(Shape fine, Shape coarse, bool transposes) {
  const Shape result = transposes ? fine : coarse;
  return {{"out_shape", std::vector{result[0], result[1]}},
          {"kernel_shape", std::vector<int64_t>{2}},
          {"basis_type", "morlet"},
          {"theta_cutoff", 1.0}};
}

Sample described_contraction(bool transposes) {
  const Shape fine{5, 8};
  const Shape coarse{3, 4};
  const ops::DiscoPlan plan = small_plan(fine, coarse, transposes);
  return {.label = "a built-in basis",
          .inputs = {(transposes ? noise({1, 2, 4, 3, 4}) : noise({1, 2, 5, 8})) / 4},
          .run =
              [=](const Tensors& in) {
                return Tensors{transposes ? ops::disco_contract_transpose(in[0], plan)
                                          : ops::disco_contract(in[0], plan)};
              },
          .reference =
              [=](const Tensors& in) {
                return Tensors{
                    plain::contract(in[0], plan.psi(), transposes ? fine : coarse, transposes)};
              },
          .keywords = small_plan_keywords(fine, coarse, transposes),
          .overload = "plan",
          .has_16_bits = false};
}

std::vector<Sample> contractions(bool transposes) {
  std::vector<Sample> samples;
  for (const Link& link : {Link{"same grid", 2, 3, {4, 8}, {4, 8}, 0.1},
                           Link{"stride 3, odd rings", 1, 4, {5, 15}, {2, 5}, 0.08},
                           Link{"no entries", 1, 2, {3, 4}, {2, 2}, 0},
                           Link{"no samples", 0, 2, {3, 4}, {2, 4}, 0.3}}) {
    const ops::Psi psi = plain::random_psi(link.kernels, link.fine, link.coarse, link.density);
    const Shape result = transposes ? link.fine : link.coarse;
    const Tensor x =
        (transposes ? noise({link.batch, 2, link.kernels, link.coarse[0], link.coarse[1]})
                    : noise({link.batch, 2, link.fine[0], link.fine[1]})) /
        4;
    const Function reference = [=](const Tensors& in) {
      return Tensors{plain::contract(in[0], psi, result, transposes)};
    };
    samples.push_back(
        {.label = link.label,
         .inputs = {x, psi.roff_idx, psi.ker_idx.to(at::kInt), psi.row_idx, psi.col_idx, psi.val},
         .run =
             [=](const Tensors& in) {
               return Tensors{plain::raw_contract(in[0], psi_from(in, psi.K), result, transposes)};
             },
         .reference = reference,
         .keywords = {{"K", psi.K}, {"Ho", result[0]}, {"Wo", result[1]}}});
    const ops::DiscoPlan plan(psi, link.fine, link.coarse);
    samples.push_back({.label = std::string(link.label) + ", planned",
                       .inputs = {x},
                       .run =
                           [=](const Tensors& in) {
                             return Tensors{transposes ? ops::disco_contract_transpose(in[0], plan)
                                                       : ops::disco_contract(in[0], plan)};
                           },
                       .reference = reference,
                       .callable_by_name = false});
  }
  samples.push_back(described_contraction(transposes));
  return samples;
}

// A good call links 3 x 4 to 2 x 2 with K = 2.
struct RawCall {
  std::vector<int64_t> roff{0, 2, 3};
  std::vector<int64_t> ker{0, 0, 1};
  std::vector<int64_t> row{1, 1, 0};
  std::vector<int64_t> col{2, 11, 5};
  int64_t kernels = 2;
  Shape fine{3, 4};
};

std::vector<BadInput> bad_contractions(bool transposes) {
  const auto with = [=](const RawCall& call) {
    return [=](at::Device device) {
      const ops::Psi psi{.roff_idx = at::tensor(call.roff),
                         .ker_idx = at::tensor(call.ker),
                         .row_idx = at::tensor(call.row),
                         .col_idx = at::tensor(call.col),
                         .val = at::ones({3}),
                         .K = call.kernels};
      const Tensor x = transposes ? at::ones({1, 1, call.kernels, 2, 2})
                                  : at::ones({1, 1, call.fine[0], call.fine[1]});
      plain::raw_contract(x.to(device), plain::on(psi, device),
                          transposes ? call.fine : Shape{2, 2}, transposes);
    };
  };
  const auto planned = [=](const Tensor& x) {
    return [=](at::Device device) {
      const ops::DiscoPlan plan(plain::random_psi(2, {3, 4}, {2, 2}, 0.5), {3, 4}, {2, 2});
      transposes ? ops::disco_contract_transpose(x.to(device), plan)
                 : ops::disco_contract(x.to(device), plan);
    };
  };
  return {{{"ker_idx[2] is 2, outside [0, 2)"}, with({.ker = {0, 0, 2}})},
          {{"row_idx[2] is -1, outside [0, 2)"}, with({.row = {1, 1, -1}})},
          {{"col_idx[1] is 12, outside [0, 12)"}, with({.col = {2, 12, 5}})},
          {{"entry 1 of psi is not sorted"}, with({.col = {11, 2, 5}})},
          {{"entry 2 of psi is not sorted"}, with({.ker = {1, 1, 0}})},
          {{"roff_idx[0] is 0", "start of each run"}, with({.roff = {0, 3}})},
          {{"roff_idx[", "entry count 3"}, with({.roff = {0, 2, 9}})},
          {{"roff_idx is empty"}, with({.roff = {}})},
          {{"row_idx must be as long as val"}, with({.row = {1, 1}})},
          {{"K must be at least 1"}, with({.kernels = 0})},
          {{"5 longitudes must be a multiple of the coarse grid's 2"}, with({.fine = {3, 5}})},
          {{"inp must be [B, C,", "has shape [1, 1, 4, 3]"}, planned(at::ones({1, 1, 4, 3}))},
          {{"inp", "Long"}, planned(at::ones({1, 1, 3, 4}, at::kLong))}};
}

std::vector<Sample> convolutions(bool transposes) {
  const auto sample = [=](const char* label, int64_t batch, int64_t inputs, int64_t outputs,
                          int64_t groups, Shape fine, Shape coarse, bool has_bias) -> Sample {
    const ops::DiscoPlan plan = small_plan(fine, coarse, transposes);
    const Shape from = transposes ? coarse : fine;
    Tensors arguments{noise({batch, inputs, from[0], from[1]}),
                      noise({outputs, inputs / groups, 4}) / 4};
    if (has_bias) {
      arguments.push_back(noise({outputs}));
    }
    return {.label = label,
            .inputs = arguments,
            .run =
                [=](const Tensors& in) {
                  return Tensors{(transposes ? ops::disco_conv_transpose : ops::disco_conv)(
                      in[0], in[1], has_bias ? in[2] : Tensor(), plan)};
                },
            .reference =
                [=](const Tensors& in) {
                  return Tensors{
                      plain::layer(in[0].to(at::kDouble), in[1].to(at::kDouble),
                                   has_bias ? in[2] : Tensor(), transposes, [&](const Tensor& z) {
                                     return plain::contract(z, plan.psi(),
                                                            transposes ? fine : coarse, transposes);
                                   })};
                },
            .keywords = small_plan_keywords(fine, coarse, transposes)};
  };
  return {sample("widening", 2, 2, 6, 2, {5, 8}, {5, 8}, true),
          sample("narrowing", 2, 6, 2, 2, {5, 8}, {5, 8}, true),
          sample("stride 2, odd rings", 1, 2, 3, 1, {5, 6}, {3, 3}, false),
          sample("no samples", 0, 2, 2, 1, {5, 8}, {3, 4}, true)};
}

std::vector<BadInput> bad_convolutions(bool transposes) {
  const auto with = [=](const Tensor& x, const Tensor& weight, const Tensor& bias = {}) {
    return [=](at::Device device) {
      (transposes ? ops::disco_conv_transpose : ops::disco_conv)(
          x.to(device), weight.to(device), bias.defined() ? bias.to(device) : bias,
          small_plan({5, 8}, {5, 8}, transposes));
    };
  };
  const Tensor x = at::ones({1, 4, 5, 8});
  return {{{"x must be [B, C, nlat, nlon], here [any, any, 5, 8]", "[1, 4, 8, 5]"},
           with(x.mT(), at::ones({2, 4, 4}))},
          {{"weight must be", "[any, any, 4]", "[2, 4, 3]"}, with(x, at::ones({2, 4, 3}))},
          {{"does not divide the 4 channels"}, with(x, at::ones({2, 3, 4}))},
          {{"does not divide the 4 channels"}, with(x, at::ones({3, 2, 4}))},
          {{"weight is Double, but x is Float"}, with(x, noise({2, 4, 4}))},
          {{"bias must be [out_channels]"}, with(x, at::ones({2, 4, 4}), at::ones({3}))}};
}

// Linear interpolation as a matrix: each source's hat function at the targets.
Tensor hats(const Tensor& sources, const Tensor& targets) {
  const Tensor steps =
      ((targets.unsqueeze(1) - sources.slice(0, 0, -1)) / sources.diff()).clamp(0, 1);
  return -at::constant_pad_nd(at::constant_pad_nd(steps, {1, 0}, 1), {0, 1}).diff();
}

Tensor plain_resample(Tensor x, const ops::SphereGrid& from, const ops::SphereGrid& to) {
  Tensor thetas = from.colatitudes();
  if (thetas[0].item<double>() > 0) {
    const auto pole = [&](int64_t row) {
      return x.narrow(-2, row, 1).mean(-1, true).expand_as(x.narrow(-2, row, 1));
    };
    x = at::cat({pole(0), x, pole(-1)}, -2);
    thetas = at::constant_pad_nd(at::constant_pad_nd(thetas, {1, 0}), {0, 1}, std::numbers::pi);
  }
  const Tensor along_rings = hats(at::arange(from.nlon() + 1, at::kDouble) / from.nlon(),
                                  at::arange(to.nlon(), at::kDouble) / to.nlon());
  return hats(thetas, to.colatitudes())
      .matmul(at::cat({x, x.narrow(-1, 0, 1)}, -1))
      .matmul(along_rings.t());
}

std::vector<Sample> resamplings() {
  const auto sample = [](const char* label, const Tensor& x, const ops::SphereGrid& from,
                         const ops::SphereGrid& to, const char* mode = "bilinear") -> Sample {
    const ops::ResamplePlan plan(from, to);
    return {.label = label,
            .inputs = {x},
            .run = [=](const Tensors& in) { return Tensors{ops::resample_s2(in[0], plan, mode)}; },
            .reference =
                [=](const Tensors& in) {
                  return Tensors{plain_resample(in[0].to(at::kDouble), from, to)};
                },
            .keywords = {{"out_shape", std::vector{to.nlat(), to.nlon()}},
                         {"grid_in", from.kind()},
                         {"grid_out", to.kind()},
                         {"mode", mode}}};
  };
  return {sample("up", noise({3, 3, 4, 9}), {4, 9}, {7, 20, "lobatto"}),
          sample("down, with added poles", noise({9, 12}), {9, 12, "legendre-gauss"}, {4, 5}),
          sample("small angles", noise({2, 4, 6}) / 4, {4, 6}, {5, 7}, "bilinear-spherical"),
          sample("no planes", noise({0, 3, 4}), {3, 4}, {5, 4})};
}

std::vector<Sample> quadratures() {
  const auto sample = [](const char* label, const Tensor& x, bool normalize) -> Sample {
    const ops::SphereGrid grid(5, 6, "lobatto");
    return {
        .label = label,
        .inputs = {x},
        .run =
            [=](const Tensors& in) { return Tensors{ops::quadrature_s2(in[0], grid, normalize)}; },
        .reference =
            [=](const Tensors& in) {
              return Tensors{in[0].to(at::kDouble).mean(-1).matmul(grid.weights()) *
                             (normalize ? 0.5 : 2 * std::numbers::pi)};
            },
        .keywords = {{"grid", grid.kind()}, {"normalize", normalize}}};
  };
  return {sample("integral", noise({2, 3, 5, 6}), false), sample("mean", noise({5, 6}), true),
          sample("no planes", noise({0, 5, 6}), true)};
}

}  // namespace

std::vector<OpRow> sphere_rows() {
  const std::vector all{at::kHalf, at::kBFloat16, at::kFloat, at::kDouble};
  // These round more than once in 16 bits, where layer_test.cpp and semantics_test.cpp check them.
  const std::vector wide{at::kFloat, at::kDouble};
  std::vector<OpRow> rows;
  for (const bool transposes : {false, true}) {
    const std::string suffix = transposes ? "_transpose" : "";
    rows.push_back({.name = "disco_contract" + suffix,
                    .dtypes = all,
                    .samples = [=] { return contractions(transposes); },
                    .bad_inputs = bad_contractions(transposes)});
    rows.push_back({.name = "disco_conv" + suffix,
                    .dtypes = wide,
                    .samples = [=] { return convolutions(transposes); },
                    .bad_inputs = bad_convolutions(transposes),
                    .follows_autocast = true});
  }
  const auto resample = [](int64_t rows_given, const char* mode) {
    return [=](at::Device device) {
      ops::resample_s2(at::ones({rows_given, 4}, device), {{3, 4}, {5, 8}}, mode);
    };
  };
  rows.push_back({.name = "resample_s2",
                  .dtypes = wide,
                  .samples = resamplings,
                  .bad_inputs = {{{"x must be [..., 3, 4]", "[5, 4]"}, resample(5, "bilinear")},
                                 {{"unknown mode 'cubic'"}, resample(3, "cubic")}}});
  rows.push_back({.name = "quadrature_s2",
                  .dtypes = all,
                  .samples = quadratures,
                  .bad_inputs = {{{"x must be [..., 3, 4]", "[4]"}, [](at::Device device) {
                                    ops::quadrature_s2(at::ones({4}, device), {3, 4});
                                  }}}});
  return rows;
}

}  // namespace offgrid::test
