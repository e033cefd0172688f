// The weather ops' tensor-core kernels against the portable code in float64 on the CPU, on shapes
// that reach the edges of their tiles. New tensors are full of NaN, so unwritten entries show.
#include <ATen/Context.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>

#include "offgrid/ops/spectral_conv.h"
#include "offgrid/ops/sphere_attention.h"
#include "offgrid/runtime.h"

#include "support/gradcheck.h"
#include "support/kernels_run.h"

namespace offgrid::test {
namespace {

struct KernelMode {
  const char* name;
  bool is_portable;
  bool allows_tf32;
};

class CudaWeatherKernels : public testing::Test {
 protected:
  void SetUp() override {
    require_device(at::kCUDA);
    at::manual_seed(0);
  }

  static Tensor normal(at::IntArrayRef sizes, at::ScalarType dtype = at::kFloat) {
    return at::randn(sizes).to(dtype);
  }

  // The result, and the gradients for a cotangent that every dtype holds.
  static Tensors both_ways(const Function& function, const Tensors& inputs,
                           const at::TensorOptions& options) {
    Tensors leaves;
    for (const Tensor& input : inputs) {
      leaves.push_back(input.to(options).detach().requires_grad_());
    }
    Tensors results = function(leaves);
    at::manual_seed(1);
    const Tensor cotangent = normal(results[0].sizes(), at::kBFloat16).to(options);
    std::ranges::copy(torch::autograd::grad(results, leaves, {cotangent}),
                      std::back_inserter(results));
    return results;
  }

  // In units of the root mean square, the error's own is below `tolerance`, and its largest entry
  // below 50 times that.
  static void expect_near(const Tensors& actual, const Tensors& exact, double tolerance) {
    for (size_t i = 0; i < exact.size(); ++i) {
      const Tensor error = (actual[i].cpu() - exact[i]) / exact[i].square().mean().sqrt();
      EXPECT_LT(error.square().mean().sqrt().item<double>(), tolerance) << "result " << i;
      EXPECT_LT(error.abs().max().item<double>(), 50 * tolerance) << "result " << i;
    }
  }

  // Runs in each mode, on inputs of one dtype. Returns the kernels of the first.
  static Names expect_accurate(const Function& function, const Tensors& inputs, double tolerance) {
    const Tensors exact = both_ways(function, inputs, at::kDouble);
    const auto restore =
        c10::make_scope_exit([portable = portable_kernels(), small = small_shared_memory()] {
          set_portable_kernels(portable);
          set_small_shared_memory(small);
          at::globalContext().setAllowTF32CuBLAS(false);
        });
    const Deterministic fills_with_nan;
    const auto run = [&] {
      return both_ways(function, inputs, inputs[0].options().device(at::kCUDA));
    };
    Names kernels = kernels_of(run);
    for (const KernelMode mode : {KernelMode{"usual", false, false},
                                  {"TF32", false, true},
                                  {"portable", true, false},
                                  {"portable TF32", true, true}}) {
      SCOPED_TRACE(mode.name);
      set_portable_kernels(mode.is_portable);
      set_small_shared_memory(mode.is_portable);
      at::globalContext().setAllowTF32CuBLAS(mode.allows_tf32);
      const Tensors actual = run();
      expect_near(actual, exact, std::max(tolerance, mode.allows_tf32 ? 1.5e-3 : 0));
      EXPECT_TRUE(std::ranges::equal(actual, run(), at::equal));
    }
    return kernels;
  }

  static Names expect_transforms(const ops::HarmonicPlan& plan, int64_t planes,
                                 bool is_vector = false) {
    SCOPED_TRACE(c10::str(plan.grid().nlat(), " x ", plan.grid().nlon(), ", L = ", plan.degrees()));
    const int64_t components = is_vector ? 2 : 1;
    expect_accurate(
        [&](const Tensors& in) {
          return Tensors{(is_vector ? ops::inverse_vector_sht : ops::inverse_sht)(
              at::view_as_complex(in[0]), plan)};
        },
        {normal({planes, components, plan.degrees(), plan.degrees(), 2})}, 1e-6);
    return expect_accurate(
        [&](const Tensors& in) {
          return Tensors{at::view_as_real((is_vector ? ops::vector_sht : ops::sht)(in[0], plan))};
        },
        {normal({planes, components, plan.grid().nlat(), plan.grid().nlon()})}, 1e-6);
  }

  // `sizes` are the batch, the groups, and a group's inputs and outputs.
  static Names expect_convolution(const ops::HarmonicPlan& from, const ops::HarmonicPlan& to,
                                  const std::array<int64_t, 4>& sizes) {
    const auto [batch, groups, inputs, outputs] = sizes;
    SCOPED_TRACE(at::IntArrayRef(sizes));
    return expect_accurate(
        [&](const Tensors& in) {
          return Tensors{ops::spectral_conv(in[0], at::view_as_complex(in[1]), from, to)};
        },
        {normal({batch, groups * inputs, from.grid().nlat(), from.grid().nlon()}),
         normal({from.degrees(), groups, inputs, outputs, 2}).movedim(0, 3)},
        1e-6);
  }

  // `sizes` are the batch, the heads, and the depths of keys and values.
  static Names expect_attention(const ops::SphereGrid& from, const ops::SphereGrid& to,
                                double cutoff, const std::array<int64_t, 4>& sizes,
                                at::ScalarType dtype) {
    SCOPED_TRACE(c10::str(from.nlon(), " to ", to.nlon(), ", ", at::IntArrayRef(sizes), dtype));
    const ops::NeighborhoodPlanS2 plan(from, to, cutoff);
    const auto heads = [&](const ops::SphereGrid& grid, int64_t depth) {
      return normal({sizes[0], grid.nlat(), grid.nlon(), sizes[1], depth}, dtype);
    };
    const double rounding = dtype == at::kHalf ? 0x1p-11 : 0x1p-8;
    return expect_accurate(
        [&](const Tensors& in) {
          return Tensors{ops::neighborhood_attention_s2(in[0], in[1], in[2], plan)};
        },
        {heads(to, sizes[2]), heads(from, sizes[2]), heads(from, sizes[3])},
        dtype == at::kFloat ? 2e-6 : rounding);
  }

  static std::string on_best_cores(const std::string& products) {
    return c10::str("ragged_gemm<.*", products, ".*, true, ",
                    can_run_hopper_kernels() && !portable_kernels() ? "true>" : "false>");
  }
};

TEST_F(CudaWeatherKernels, TransformRingsOfEachRadix) {
  for (const int64_t nlon :
       {2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 14, 15, 16, 27, 49, 64, 105, 720, 1440, 4096, 11520}) {
    const Names kernels =
        expect_transforms(ops::HarmonicPlan({7, nlon, "legendre-gauss"}, {7, 7}), nlon % 11 + 1);
    EXPECT_TRUE(has_kernel(kernels, "ring_fft<false>"));
    EXPECT_TRUE(has_kernel(kernels, "ring_fft<true>"));
  }
}

TEST_F(CudaWeatherKernels, LeaveOtherRingsToLibtorch) {
  for (const int64_t nlon : {1, 11, 26, 12288}) {
    for (const char* grid : {"legendre-gauss", "driscoll-healy"}) {
      const Names kernels =
          expect_transforms(ops::HarmonicPlan({9, nlon, grid}, {7, 7}), 3, nlon == 26);
      EXPECT_FALSE(has_kernel(kernels, "ring_fft"));
      EXPECT_TRUE(has_kernel(kernels, on_best_cores("LegendreProducts")));
    }
  }
}

TEST_F(CudaWeatherKernels, FoldSeveralTilesOfLibtorchsSpectra) {
  for (const auto& [nlat, nlon] : {std::pair(39, 74), {36, 143}}) {
    const Names kernels = expect_transforms(
        ops::HarmonicPlan({nlat, nlon, "legendre-gauss"}, {nlat - 1, nlat - 1}), 35);
    EXPECT_TRUE(has_kernel(kernels, "fold_spectra<false>"));
    EXPECT_TRUE(has_kernel(kernels, "fold_spectra<true>"));
  }
}

TEST_F(CudaWeatherKernels, TransformSmallGridsOfEachKind) {
  expect_transforms(ops::HarmonicPlan({34, 70, "legendre-gauss"}, {.norm = "schmidt"}), 67);
  expect_transforms(ops::HarmonicPlan({33, 32}, {.csphase = false}), 2, /*is_vector=*/true);
  expect_transforms(ops::HarmonicPlan({36, 36, "driscoll-healy"}), 5, /*is_vector=*/true);
  expect_transforms(ops::HarmonicPlan({2, 4, "legendre-gauss"}, {1}), 1);
}

TEST_F(CudaWeatherKernels, TransformSeveralTilesOfDegreesRowsAndPlanes) {
  const Names kernels = expect_transforms(ops::HarmonicPlan({199, 400, "legendre-gauss"}), 3);
  EXPECT_TRUE(has_kernel(kernels, on_best_cores("LegendreProducts<false>")));
  EXPECT_TRUE(has_kernel(kernels, on_best_cores("LegendreProducts<true>")));
  expect_transforms(ops::HarmonicPlan({131, 128}), 161);
}

TEST_F(CudaWeatherKernels, KeepANaNWithinItsPlane) {
  const ops::HarmonicPlan plan({12, 24, "legendre-gauss"});
  const Tensor x = at::randn({11, 12, 24}, at::kCUDA);
  const Tensor clean = ops::inverse_sht(ops::sht(x, plan), plan);
  x[10][3][5] = kNan;
  const Tensor spoilt = ops::inverse_sht(ops::sht(x, plan), plan);
  EXPECT_TRUE(same(spoilt.slice(0, 0, 10), clean.slice(0, 0, 10)));
  EXPECT_TRUE(spoilt[10].isnan().all().item<bool>());
}

TEST_F(CudaWeatherKernels, MixSmallGroupsBetweenAnyPlans) {
  const ops::HarmonicPlan plan({9, 18, "legendre-gauss"});
  const ops::HarmonicPlan schmidt({20, 21, "driscoll-healy"}, {9, 9, "schmidt"});
  EXPECT_FALSE(has_kernel(expect_convolution(plan, plan, {1, 1, 1, 1}), "move_triangle"));
  expect_convolution(plan, ops::HarmonicPlan({17, 6}, {9, 9}), {3, 2, 5, 3});
  expect_convolution(schmidt, schmidt, {2, 40, 1, 2});
  EXPECT_TRUE(has_kernel(expect_convolution(schmidt, plan, {2, 1, 17, 33}), "move_triangle"));
}

TEST_F(CudaWeatherKernels, MixSeveralTilesOfModesAndChannels) {
  const ops::HarmonicPlan plan({30, 60, "legendre-gauss"});
  const Names kernels = expect_convolution(plan, plan, {7, 1, 131, 97});
  for (const char* product : {"MixProduct.0", "MixProduct.1", "MixProduct.2"}) {
    EXPECT_TRUE(has_kernel(kernels, on_best_cores(product)));
  }
  const ops::HarmonicPlan coarse({3, 6, "legendre-gauss"});
  expect_convolution(coarse, coarse, {1, 2, 700, 64});
}

TEST_F(CudaWeatherKernels, DifferentiateTheMixTwice) {
  const ops::HarmonicPlan plan({6, 12, "legendre-gauss"});
  expect_accurate(
      [&](const Tensors& in) {
        const Tensor y = ops::spectral_conv(in[0], at::view_as_complex(in[1]), plan, plan);
        const Tensors slopes = torch::autograd::grad({y}, in, {y}, true, /*create_graph=*/true);
        return Tensors{at::cat({slopes[0].flatten(), slopes[1].flatten()})};
      },
      {normal({2, 3, 6, 12}), normal({1, 3, 4, 6, 2})}, 2e-6);
}

TEST_F(CudaWeatherKernels, AttendWithHeadsOfEachDepth) {
  const ops::SphereGrid grid(11, 20);
  for (const at::ScalarType dtype : {at::kBFloat16, at::kHalf, at::kFloat}) {
    for (const auto& [depth, value_depth] :
         {std::pair{3, 5}, {32, 32}, {64, 24}, {33, 64}, {128, 72}, {136, 256}, {8, 257}}) {
      const Names kernels = expect_attention(grid, grid, 0.7, {2, 2, depth, value_depth}, dtype);
      const int widest = dtype == at::kFloat ? 64 : 128;  // that every GPU takes
      if (std::max(depth, value_depth) <= widest) {
        for (const char* pass : {"TilePass.0", "TilePass.1", "TilePass.2"}) {
          EXPECT_TRUE(has_kernel(kernels, pass));
        }
      }
    }
  }
}

TEST_F(CudaWeatherKernels, AttendBetweenAnyGrids) {
  for (const at::ScalarType dtype : {at::kBFloat16, at::kFloat}) {
    const std::array<int64_t, 4> sizes{1, 3, 16, 8};
    expect_attention({37, 75}, {37, 75}, 0.3, sizes, dtype);
    expect_attention({18, 54, "driscoll-healy"}, {9, 18, "legendre-gauss"}, 0.45, sizes, dtype);
    expect_attention({9, 11, "cell-centred"}, {26, 33}, 0.6, sizes, dtype);
    expect_attention({40, 1}, {3, 7}, 4, sizes, dtype);
    // Whole bands of keys that no query sees.
    expect_attention({64, 16}, {2, 16, "legendre-gauss"}, 0.2, sizes, dtype);
  }
}

}  // namespace
}  // namespace offgrid::test
