// The planned kernels against the entry-list ones in float64, across their path boundaries.
#include <array>

#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>

#include "offgrid/runtime.h"

#include "sphere/plain.h"
#include "support/kernels_run.h"

namespace offgrid::test {
namespace {

using plain::Shape;

struct Precision {
  at::ScalarType dtype;
  bool autocasts;
  bool allows_tf32;
  double error;  // of the norm
};

constexpr Precision kFloat32{at::kFloat, false, false, 2e-6};
constexpr Precision kAutocast{at::kBFloat16, true, false, 6e-3};
constexpr std::array kPrecisions{Precision{at::kDouble, false, false, 1e-14},
                                 kFloat32,
                                 Precision{at::kFloat, false, true, 8e-4},
                                 Precision{at::kHalf, false, false, 8e-4},
                                 Precision{at::kHalf, true, false, 8e-4},
                                 Precision{at::kBFloat16, false, false, 6e-3},
                                 kAutocast};

struct LayerCase {
  int64_t batch = 2;
  int64_t inputs = 3;
  int64_t outputs = 3;
  int64_t groups = 1;
  Shape fine{9, 16};
  Shape coarse{9, 16};
  ops::KernelShape kernel_shape = 3;
  double cutoff = 0.6;
  at::MemoryFormat format = at::MemoryFormat::Contiguous;
  bool is_misaligned = false;
};

class SphereLayer : public DeviceTest {
 protected:
  static void check(const LayerCase& c, at::ArrayRef<Precision> precisions = kPrecisions) {
    for (const bool transposes : {false, true}) {
      SCOPED_TRACE(c10::str(transposes ? "transposed, " : "", c.inputs, " -> ", c.outputs,
                            " channels, ", at::IntArrayRef(c.fine), " and ",
                            at::IntArrayRef(c.coarse)));
      const ops::SphereGrid fine(c.fine[0], c.fine[1]);
      const ops::SphereGrid coarse(c.coarse[0], c.coarse[1], "legendre-gauss");
      check(c,
            ops::DiscoPlan::shared(transposes ? coarse : fine, transposes ? fine : coarse, "morlet",
                                   c.kernel_shape,
                                   {.theta_cutoff = c.cutoff, .transpose = transposes}),
            transposes, precisions);
    }
  }

  static void check(const LayerCase& c, const ops::DiscoPlan& plan, bool transposes,
                    at::ArrayRef<Precision> precisions) {
    const Shape from = transposes ? plan.coarse() : plan.fine();
    const Shape to = transposes ? plan.fine() : plan.coarse();
    // Every dtype holds these values exactly.
    const auto noise = [](at::IntArrayRef sizes) {
      return at::randn(sizes, device()).mul(32).round().div(32).to(at::kDouble);
    };
    const Tensors inputs{noise({c.batch, c.inputs, from[0], from[1]}),
                         noise({c.outputs, c.inputs / c.groups, plan.kernel_size()}),
                         noise({c.outputs}) / 64};
    const auto laid_out = [&](const Tensor& field, at::ScalarType dtype) {
      return c.is_misaligned ? at::empty({field.numel() + 1}, field.options().dtype(dtype))
                                   .slice(0, 1)
                                   .view(field.sizes())
                                   .copy_(field)
                             : field.to(dtype).contiguous(c.format);
    };
    const Tensor cotangent = noise({c.batch, c.outputs, to[0], to[1]});
    const ops::Psi psi = plain::on(plan.psi(), device());
    const Tensors expected = both_ways(
        [&](const Tensors& in) {
          return plain::layer(in[0], in[1], in[2], transposes, [&](const Tensor& z) {
            return plain::raw_contract(z, psi, to, transposes);
          });
        },
        inputs, cotangent);

    for (const Precision& precision : precisions) {
      SCOPED_TRACE(c10::str(precision.dtype, precision.autocasts ? " by autocast" : "",
                            precision.allows_tf32 ? " as TF32" : ""));
      const at::ScalarType stored = precision.autocasts ? at::kFloat : precision.dtype;
      const Tensors actual = with(precision, [&] {
        return both_ways(
            [&](const Tensors& in) {
              return (transposes ? ops::disco_conv_transpose : ops::disco_conv)(in[0], in[1], in[2],
                                                                                plan);
            },
            {laid_out(inputs[0], stored), inputs[1].to(stored), inputs[2].to(stored)},
            laid_out(cotangent, precision.dtype));
      });
      for (size_t i = 0; i < expected.size(); ++i) {
        EXPECT_EQ(actual[i].scalar_type(), i == 0 ? precision.dtype : stored);
        EXPECT_TRUE(i > 1 || actual[i].is_contiguous(c.format));
        // A parameter's gradient is a longer sum.
        EXPECT_LE(((actual[i] - expected[i]).norm() / expected[i].norm()).item<double>(),
                  precision.error * (i > 1 ? 4 : 1))
            << "result " << i;
      }
    }
  }

 private:
  static Tensors both_ways(const std::function<Tensor(const Tensors&)>& layer,
                           const Tensors& inputs, const Tensor& cotangent) {
    Tensors leaves;
    for (const Tensor& input : inputs) {
      leaves.push_back(input.detach().requires_grad_());
    }
    const Tensor y = layer(leaves);
    Tensors results = torch::autograd::grad({y}, leaves, {cotangent});
    results.insert(results.begin(), y.detach());
    return results;
  }

  static Tensors with(const Precision& precision, const std::function<Tensors()>& body) {
    const at::DeviceType type = device().type();
    const at::ScalarType usual = at::autocast::get_autocast_dtype(type);
    const auto restore = c10::make_scope_exit([&] {
      at::autocast::set_autocast_enabled(type, false);
      at::autocast::set_autocast_dtype(type, usual);
      at::globalContext().setAllowTF32CuBLAS(false);
    });
    at::autocast::set_autocast_enabled(type, precision.autocasts);
    at::autocast::set_autocast_dtype(type, precision.autocasts ? precision.dtype : usual);
    at::globalContext().setAllowTF32CuBLAS(precision.allows_tf32);
    return body();
  }
};
OFFGRID_ON_EACH_DEVICE(SphereLayer);

TEST_P(SphereLayer, TakesAnyRingLength) {
  for (const int64_t columns : {1, 2, 7, 12, 22, 36, 68}) {
    check({.fine = {6, columns}, .coarse = {5, columns}});
  }
}

TEST_P(SphereLayer, TakesAnyStride) {
  for (const int64_t stride : {2, 3, 4}) {
    check({.inputs = 2, .outputs = 5, .fine = {11, 12 * stride}, .coarse = {4, 12}});
    check({.inputs = 17, .outputs = 1, .fine = {8, 5 * stride}, .coarse = {7, 5}});
  }
}

TEST_P(SphereLayer, TakesAnyNumberOfFilters) {
  for (const ops::KernelShape shape : {ops::KernelShape(1), {2, 2}, {2, 3}, {1, 7}, {4, 4}}) {
    check({.inputs = 2, .outputs = 4, .kernel_shape = shape});
  }
}

TEST_P(SphereLayer, TakesAnyChannels) {
  check({.inputs = 5, .outputs = 5, .groups = 5});
  check({.inputs = 3, .outputs = 36, .groups = 3});
  check({.inputs = 18, .outputs = 2, .groups = 2});
  check({.inputs = 7, .outputs = 33});
  check({.batch = 1, .inputs = 130, .outputs = 51, .fine = {5, 8}, .coarse = {5, 8}});

  check({.inputs = 98, .outputs = 130, .groups = 2, .fine = {5, 8}, .coarse = {5, 8}});
}

TEST_P(SphereLayer, TakesMatricesThatFitSharedMemory) {
  check({.batch = 1, .inputs = 67, .outputs = 50});
  check({.inputs = 98, .outputs = 140, .groups = 2, .fine = {5, 24}, .coarse = {5, 12}},
        {kAutocast});
  check({.batch = 70, .inputs = 80, .outputs = 64, .fine = {5, 12}, .coarse = {5, 12}},
        {kAutocast});
}

TEST_P(SphereLayer, HandsLargeSamplesToBlas) {
  check({.batch = 2,
         .inputs = 77,
         .outputs = 75,
         .fine = {64, 128},
         .coarse = {64, 128},
         .cutoff = 0.06},
        {kFloat32, kAutocast});
}

TEST_P(SphereLayer, PadsOddRingsForBlas) {
  check({.inputs = 77, .outputs = 75, .fine = {65, 129}, .coarse = {65, 129}, .cutoff = 0.06},
        {kAutocast});
}

// Polar rows then have far more steps than the rest, and teams of every size.
TEST_P(SphereLayer, BalancesPolarRows) {
  check({.batch = 1,
         .inputs = 2,
         .outputs = 1,
         .fine = {25, 520},
         .coarse = {24, 260},
         .cutoff = 0.3});
}

TEST_P(SphereLayer, KeepsChannelsLast) {
  check({.inputs = 3, .outputs = 7, .coarse = {5, 8}, .format = at::MemoryFormat::ChannelsLast});
  check({.inputs = 70,
         .outputs = 34,
         .groups = 2,
         .fine = {7, 13},
         .coarse = {7, 13},
         .format = at::MemoryFormat::ChannelsLast});
}

TEST_P(SphereLayer, TakesAScatteredPsi) {
  ops::Psi psi = plain::random_psi(5, {7, 24}, {4, 12}, 0.05);
  psi.val = psi.val / 7.0;
  for (const bool transposes : {false, true}) {
    check({}, {psi, {7, 24}, {4, 12}}, transposes, kPrecisions);
  }
}

// The K-fold planes here exceed the workspace, so they are cut by sample, by group, or by row or
// channel.
TEST_P(SphereLayer, WorksInSlabs) {
  const Shape grid = device().is_cpu() ? Shape{45, 92} : Shape{180, 368};
  const LayerCase base{.fine = grid,
                       .coarse = grid,
                       .kernel_shape = 5,
                       .cutoff = 3.2 / static_cast<double>(grid[0])};
  for (const auto& [batch, inputs, outputs, groups] :
       {std::array{7, 7, 9, 1}, {2, 45, 54, 9}, {1, 43, 70, 1}, {2, 180, 43, 1}}) {
    LayerCase c = base;
    c.batch = batch;
    c.inputs = inputs;
    c.outputs = outputs;
    c.groups = groups;
    check(c, {kFloat32});
    if (device().is_cuda() && inputs > 7) {
      c.fine = c.coarse = Shape{grid[0] + 1, grid[1] + 1};
      check(c, {kFloat32});
    }
  }
}

TEST_P(SphereLayer, TakesMisalignedFields) {
  for (const int64_t columns : {12, 13}) {
    check({.inputs = 50,
           .outputs = 49,
           .fine = {5, columns},
           .coarse = {5, columns},
           .is_misaligned = true},
          {kFloat32, kAutocast});
  }
}

TEST_P(SphereLayer, TakesALazilyNegatedField) {
  const ops::SphereGrid grid(5, 13);
  const auto plan = ops::DiscoPlan::shared(grid, grid, "morlet", 2, {.theta_cutoff = 0.9});
  const Tensor weight = at::randn({2, 3, plan.kernel_size()}, device());
  for (const auto format : {at::MemoryFormat::Contiguous, at::MemoryFormat::ChannelsLast}) {
    const Tensor x = at::randn({2, 3, 5, 13}, device()).contiguous(format);
    EXPECT_TRUE(same(ops::disco_conv(at::_neg_view(x), weight, {}, plan),
                     ops::disco_conv(-x, weight, {}, plan)));
  }
}

TEST_P(SphereLayer, RunsWithPortableKernels) {
  set_portable_kernels(true);
  const auto restore = c10::make_scope_exit([] { set_portable_kernels(false); });
  check({.inputs = 5, .outputs = 2, .fine = {12, 72}, .coarse = {7, 36}});
  check({.batch = 20, .inputs = 60, .outputs = 50, .fine = {5, 21}, .coarse = {5, 21}},
        {kFloat32, kAutocast});
}

// Layers that are large enough for the kernels on wgmma.
class WideSphereLayer : public SphereLayer {
 protected:
  static void expect_on_hopper(const std::string& kernel, const std::function<void()>& action) {
    const Names kernels = kernels_of(action);
    EXPECT_EQ(static_cast<bool>(has_kernel(kernels, kernel)),
              can_run_hopper_kernels() && !portable_kernels() &&
                  (kernel.starts_with("wgmma") || !small_shared_memory()))
        << kernel;
  }
};
INSTANTIATE_TEST_SUITE_P(, WideSphereLayer, testing::Values(at::kCUDA),
                         [](const auto&) { return "cuda"; });

TEST_P(WideSphereLayer, TakesAnyRingsAndFilters) {
  for (const LayerCase& c :
       {LayerCase{.batch = 701, .fine = {7, 20}, .coarse = {7, 20}},
        {.batch = 1100, .fine = {4, 3}, .coarse = {5, 3}, .kernel_shape = 1},
        {.batch = 700, .outputs = 7, .fine = {11, 26}, .coarse = {6, 13}, .kernel_shape = {2, 3}},
        {.batch = 999, .inputs = 17, .outputs = 2, .fine = {8, 36}, .coarse = {7, 12}},
        {.batch = 40, .fine = {33, 410}, .coarse = {33, 410}, .kernel_shape = 4, .cutoff = 0.15}}) {
    expect_on_hopper("wgmma_toeplitz", [&] { check(c); });
  }
}

// Each width of band, whether the stage reads the layer's input or the channel GEMM's result.
TEST_P(WideSphereLayer, TakesEachWidthOfBand) {
  for (const int64_t rings : {1, 2, 3}) {
    check({.batch = 400, .fine = {9, 24}, .coarse = {9, 24}, .kernel_shape = {rings, 3}});
  }
}

TEST_P(WideSphereLayer, HandsASmallGradientOfALargeSampleToBlas) {
  const Shape grid{180, 360};
  check({.batch = 1, .inputs = 65, .outputs = 67, .fine = grid, .coarse = grid, .cutoff = 0.03},
        {kAutocast});
}

// They take more than one launch.
TEST_P(WideSphereLayer, TakesThousandsOfBands) {
  const Shape grid{1900, 8};
  check({.batch = 3100,
         .inputs = 1,
         .outputs = 1,
         .fine = grid,
         .coarse = grid,
         .kernel_shape = 4,
         .cutoff = 0.003},
        {kFloat32});
}

TEST_P(WideSphereLayer, KeepsANaNFromBandsWithoutWeights) {
  const Shape grid{40, 24};
  ops::Psi psi = plain::random_psi(5, grid, grid, 0.02);
  psi.val = psi.val / 7.0 * ((psi.row_idx >= 12) & (psi.row_idx < 20));
  const ops::DiscoPlan plan(psi, grid, grid);
  for (const bool transposes : {false, true}) {
    expect_on_hopper("wgmma_toeplitz",
                     [&] { check({.batch = 400}, plan, transposes, {kFloat32, kAutocast}); });
  }
  for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16}) {
    const Tensor y = ops::disco_contract(
        at::full({400, 3, grid[0], grid[1]}, kNan, at::device(device()).dtype(dtype)), plan);
    EXPECT_FALSE(y.slice(3, 0, 12).any().item<bool>() || y.slice(3, 20).any().item<bool>());
  }
}

// Each width of tile, with ragged edges, and with more tiles than SMs.
TEST_P(WideSphereLayer, MultipliesChannelsWithFloat32Accuracy) {
  for (const auto& [channels, width] : {std::pair(61, 64), {91, 96}, {250, 128}, {267, 136}}) {
    for (const char* sums_points : {"false", "true"}) {
      const bool is_grouped = sums_points[0] == 't';
      const int64_t total = int64_t{channels} * (is_grouped ? 2 : 1);
      expect_on_hopper(c10::str("wide_gemm<", width, ", ", sums_points), [&] {
        check({.batch = 3,
               .inputs = total,
               .outputs = total,
               .groups = is_grouped ? 2 : 1,
               .fine = {37, 84},
               .coarse = {37, 84},
               .kernel_shape = {1, 3},
               .cutoff = 0.1},
              {kFloat32});
      });
    }
  }
  check({.inputs = 7, .outputs = 150}, {kFloat32});
}

}  // namespace
}  // namespace offgrid::test
