// The weather ops' rows of the op table.
#include <numbers>

#include "offgrid/ops/crps.h"
#include "offgrid/ops/harmonics.h"
#include "offgrid/ops/sphere_attention.h"

#include "support/op_table.h"

namespace offgrid::test {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

Tensor normal(at::IntArrayRef sizes) { return at::randn(sizes, at::kDouble); }

Tensor longitudes_of(const ops::SphereGrid& grid) {
  return at::arange(grid.nlon(), at::kDouble) * (kTurn / static_cast<double>(grid.nlon()));
}

// P, dP / dtheta and m P / sin theta, each [L, L, nlat], from the standard library. No row is a
// pole.
Tensors legendre_functions(const ops::HarmonicPlan& plan) {
  const Tensor theta = plan.grid().colatitudes();
  const Tensor values = at::zeros({plan.degrees() + 1, plan.degrees(), theta.numel()}, at::kDouble);
  for (unsigned l = 0; l <= plan.degrees(); ++l) {
    for (unsigned m = 0; m <= l && m < plan.degrees(); ++m) {
      for (int64_t i = 0; i < theta.numel(); ++i) {
        values[l][m][i] = std::sph_legendre(l, m, theta[i].item<double>());
      }
    }
  }
  const Tensor m = at::arange(plan.degrees(), at::kDouble).view({-1, 1});
  const Tensor next = m.view({-1, 1, 1}) + 1;
  const Tensor p = values.slice(0, 0, -1);
  const Tensor step =
      ((next.square() - m.square()).clamp_min(0) * (2 * next - 1) / (2 * next + 1)).sqrt();
  return {p, (step * values.slice(0, 1) - next * theta.cos() * p) / theta.sin(),
          m * p / theta.sin()};
}

// By sums over every cell, for 2 L <= nlon. Coefficients have a last axis of 2.
Tensor plain_transform(const Tensor& in, const ops::HarmonicPlan& plan, bool is_vector,
                       bool is_inverse) {
  const c10::complex<double> i(0, 1);
  const Tensor m = at::arange(plan.degrees(), at::kDouble);
  const Tensor waves = (at::outer(m, longitudes_of(plan.grid())) * i).exp();
  const Tensors functions = legendre_functions(plan);
  const Tensor x =
      is_inverse ? at::view_as_complex(in.to(at::kDouble).contiguous()) : in.to(at::kComplexDouble);
  const auto with = [&](size_t function, const Tensor& operand) {
    const Tensor table = functions[function].to(at::kComplexDouble);
    return is_inverse ? at::einsum("lmi,ma,...lm->...ia",
                                   {table, waves * (1 + m.sign()).unsqueeze(1), operand})
                      : at::einsum("lmi,ma,...ia->...lm",
                                   {table * plan.grid().weights(), waves.conj(), operand}) *
                            (kTurn / static_cast<double>(plan.grid().nlon()));
  };
  Tensor y = with(0, x);
  if (is_vector) {
    const Tensors parts = x.unbind(-3);
    const c10::complex<double> turn = is_inverse ? i : -i;
    y = at::stack({with(1, parts[0]) + with(2, parts[1]) * turn,
                   with(2, parts[0]) * turn - with(1, parts[1])},
                  -3);
    y = is_inverse ? y : y / (m * (m + 1)).clamp_min(1).unsqueeze(1);
  }
  return is_inverse ? at::real(y) : at::view_as_real(y.resolve_conj());
}

using HarmonicOp = Tensor (*)(const Tensor&, const ops::HarmonicPlan&);

OpRow transform_row(const char* name, HarmonicOp op, bool is_vector, bool is_inverse) {
  const auto sample = [=](const char* label, std::vector<int64_t> sizes,
                          const ops::SphereGrid& grid, int64_t degrees) {
    const ops::HarmonicPlan plan(grid, {degrees});
    sizes.insert(sizes.end(), is_vector ? 1 : 0, 2);
    std::ranges::copy(is_inverse ? std::vector<int64_t>{degrees, degrees, 2}
                                 : std::vector{grid.nlat(), grid.nlon()},
                      std::back_inserter(sizes));
    return Sample{
        .label = label,
        .inputs = {normal(sizes) / 8},
        .run =
            [=](const Tensors& in) {
              return Tensors{
                  is_inverse
                      ? op(at::view_as_complex(in[0].clone(at::MemoryFormat::Contiguous)), plan)
                      : at::view_as_real(op(in[0], plan))};
            },
        .reference =
            [=](const Tensors& in) {
              return Tensors{plain_transform(in[0], plan, is_vector, is_inverse)};
            },
        .keywords = {{"out_shape", std::vector{grid.nlat(), grid.nlon()}},
                     {"lmax", degrees},
                     {"grid", grid.kind()}}};
  };
  const auto with = [=](const Tensor& x) {
    return [=](at::Device device) { op(x.to(device), ops::HarmonicPlan({5, 8})); };
  };
  return {.name = name,
          .dtypes = {at::kFloat, at::kDouble},
          .samples =
              [=] {
                return std::vector{sample("an equator", {2}, {5, 8, "legendre-gauss"}, 4),
                                   sample("odd rings", {}, {4, 7, "cell-centred"}, 3),
                                   sample("no planes", {0}, {4, 8, "cell-centred"}, 2)};
              },
          .bad_inputs = {{{is_inverse ? "[..., 3, 3]" : "[..., 5, 8]"},
                          with(at::ones({2, 4, 4}, is_inverse ? at::kComplexFloat : at::kFloat))},
                         {{"Long"}, with(at::ones({2, 5, 8}, at::kLong))}}};
}

// Against the mean distance between members, and not their ranks.
std::vector<Sample> crps_samples() {
  const auto sample = [](const char* label, int64_t batch, int64_t members,
                         double alpha) -> Sample {
    const auto count = static_cast<double>(members);
    const double weight = members > 1 ? (count - 1 + alpha) / (2 * count * count * (count - 1)) : 0;
    return {
        .label = label,
        .inputs = {normal({batch, members, 5}), normal({batch, 5})},
        .run = [=](const Tensors& in) { return Tensors{ops::pointwise_crps(in[0], in[1], alpha)}; },
        .reference =
            [=](const Tensors& in) {
              const Tensor x = in[0].to(at::kDouble);
              return Tensors{(x - in[1].unsqueeze(1)).abs().mean(1) -
                             weight * (x.unsqueeze(1) - x.unsqueeze(2)).abs().sum({1, 2})};
            },
        .keywords = {{"alpha", alpha}}};
  };
  return {sample("fair", 2, 4, 1), sample("many members", 1, 19, 0.5),
          sample("one member", 2, 1, 0), sample("no samples", 0, 3, 1)};
}

// [cells, 3]
Tensor unit_vectors(const ops::SphereGrid& grid) {
  const Tensor theta = grid.colatitudes().unsqueeze(1);
  const Tensor lambda = longitudes_of(grid);
  return at::stack({theta.sin() * lambda.cos(), theta.sin() * lambda.sin(),
                    theta.cos().expand({-1, grid.nlon()})},
                   -1)
      .flatten(0, 1);
}

std::vector<Sample> sphere_attention_samples() {
  const auto sample = [](const char* label, int64_t batch, const ops::SphereGrid& from,
                         const ops::SphereGrid& to, int64_t depth, double cutoff) -> Sample {
    const ops::NeighborhoodPlanS2 plan(from, to, cutoff);
    const auto heads = [&](const ops::SphereGrid& grid, int64_t channels) {
      return normal({batch, grid.nlat(), grid.nlon(), depth < 8 ? 2 : 1, channels});
    };
    const Tensor is_near =
        unit_vectors(to).mm(unit_vectors(from).t()).clamp(-1, 1).acos() <= 1.001 * cutoff;
    const Tensor weights = is_near * from.weights().repeat_interleave(from.nlon());
    return {
        .label = label,
        .inputs = {heads(to, depth), heads(from, depth), heads(from, 2)},
        .run =
            [=](const Tensors& in) {
              return Tensors{ops::neighborhood_attention_s2(in[0], in[1], in[2], plan)};
            },
        .reference =
            [=](const Tensors& in) {
              const auto cells = [&](size_t i) {
                return in[i].to(at::kDouble).flatten(1, 2).transpose(1, 2);
              };
              const Tensor shares =
                  weights * (cells(0).matmul(cells(1).mT()) / std::sqrt(depth)).exp();
              return Tensors{(shares / shares.sum(3, true))
                                 .matmul(cells(2))
                                 .transpose(1, 2)
                                 .unflatten(1, {to.nlat(), to.nlon()})};
            },
        .keywords = {{"grid_in", from.kind()}, {"grid_out", to.kind()}, {"theta_cutoff", cutoff}}};
  };
  return {sample("more rows, fewer columns", 1, {4, 12}, {6, 6}, 2, 1.2),
          sample("up, from a pole without weight", 2, {4, 3, "driscoll-healy"},
                 {3, 6, "legendre-gauss"}, 1, 1.4),
          sample("the whole sphere", 1, {3, 4}, {2, 4}, 8, 4),
          sample("odd rings, two packs", 1, {3, 5, "cell-centred"}, {2, 5}, 9, 1.7),
          sample("no samples", 0, {3, 4}, {3, 4}, 2, 1)};
}

}  // namespace

std::vector<OpRow> weather_rows() {
  const auto crps_of = [](const Tensor& x, const Tensor& y, double alpha) {
    return [=](at::Device device) { ops::pointwise_crps(x.to(device), y.to(device), alpha); };
  };
  const auto attention_of = [](const Tensor& key, const Tensor& value) {
    return [=](at::Device device) {
      ops::neighborhood_attention_s2(at::ones({1, 3, 4, 1, 2}, device), key.to(device),
                                     value.to(device), {{3, 4}, {3, 4}});
    };
  };
  const Tensor heads = at::ones({1, 3, 4, 1, 2});
  return {
      transform_row("sht", ops::sht, false, false),
      transform_row("inverse_sht", ops::inverse_sht, false, true),
      transform_row("vector_sht", ops::vector_sht, true, false),
      transform_row("inverse_vector_sht", ops::inverse_vector_sht, true, true),
      {.name = "pointwise_crps",
       .dtypes = {at::kFloat, at::kDouble},
       .samples = crps_samples,
       .bad_inputs = {{{"1 to 1024 members"}, crps_of(at::ones({1, 0, 2}), at::ones({1, 2}), 1)},
                      {{"observations", "[1, 3]"},
                       crps_of(at::ones({1, 4, 2}), at::ones({1, 3}), 1)},
                      {{"alpha must be from 0 to 1"},
                       crps_of(at::ones({1, 4, 2}), at::ones({1, 2}), 2)}}},
      {.name = "neighborhood_attention_s2",
       .dtypes = {at::kHalf, at::kBFloat16, at::kFloat, at::kDouble},
       .samples = sphere_attention_samples,
       .bad_inputs = {{{"key must be", "[1, 4, 3, 1, 2]"},
                       attention_of(heads.transpose(1, 2), heads.transpose(1, 2))},
                      {{"value must be"}, attention_of(heads, heads.transpose(1, 2))},
                      {{"Double"}, attention_of(heads, heads.to(at::kDouble))}},
       .has_second_derivative = false}};
}

}  // namespace offgrid::test
