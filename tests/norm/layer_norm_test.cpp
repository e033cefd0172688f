// LayerNorm in mixed dtypes, and on more rows than the op table gives it.
#include "offgrid/ops/layer_norm.h"

#include <torch/csrc/autograd/autograd.h>

#include "offgrid/train/autocast.h"

#include "norm/plain.h"
#include "support/kernels_run.h"

namespace offgrid::test {
namespace {

constexpr double kEps = 1e-5;

struct Dtypes {
  at::ScalarType x;
  at::ScalarType parameters;
  at::ScalarType residual;
  at::ScalarType result;
};

class LayerNorm : public DeviceTest {
 protected:
  // x lies away from 0, so that its mean matters.
  static Tensors operands(int64_t rows, int64_t width, const Dtypes& dtypes) {
    const auto leaf_of = [](const Tensor& values, at::ScalarType dtype) {
      return values.to(device(), dtype).requires_grad_();
    };
    return {leaf_of(5 + at::randn({rows, width}), dtypes.x),
            leaf_of(at::randn({width}), dtypes.parameters),
            leaf_of(at::randn({width}), dtypes.parameters),
            leaf_of(at::randn({rows, width}), dtypes.residual)};
  }

  static Tensors with_gradients(const Tensor& y, const Tensors& in, const Tensor& cotangent) {
    Tensors all = torch::autograd::grad({y}, in, {cotangent});
    all.push_back(y);
    return all;
  }

  // Each result may be off by the rounding to its own dtype, and little more.
  static void expect_accurate(int64_t rows, int64_t width, const Dtypes& dtypes) {
    SCOPED_TRACE(c10::str(rows, " x ", width, " from ", dtypes.x, " to ", dtypes.result));
    const Tensors in = operands(rows, width, dtypes);
    const Tensor cotangent = at::randn({rows, width}).to(device(), dtypes.result);
    const auto run = [&] {
      return with_gradients(ops::layer_norm(in[0], in[1], in[2], kEps, in[3], dtypes.result), in,
                            cotangent);
    };
    const Tensors actual = run();
    const Tensors again = run();
    ASSERT_EQ(actual.back().scalar_type(), dtypes.result);
    Tensors wide;
    for (const Tensor& operand : in) {
      wide.push_back(operand.detach().to(at::kDouble).requires_grad_());
    }
    const Tensors exact =
        with_gradients(plain::layer_norm(wide, kEps), wide, cotangent.to(at::kDouble));
    for (size_t i = 0; i < exact.size(); ++i) {
      const at::ScalarType dtype = actual[i].scalar_type();
      const double rounding = dtype == at::kFloat ? 0 : 1.0 / (dtype == at::kHalf ? 1024 : 128);
      EXPECT_TRUE(close(actual[i], exact[i], rounding, 1e-5 * exact[i].abs().max().item<double>()))
          << "result " << i;
      EXPECT_TRUE(same(again[i], actual[i])) << "result " << i;
    }
  }
};
OFFGRID_ON_EACH_DEVICE(LayerNorm);

TEST_P(LayerNorm, TakesEveryMixOfDtypes) {
  for (const Dtypes& dtypes : {Dtypes{at::kFloat, at::kFloat, at::kFloat, at::kFloat},
                               {at::kHalf, at::kFloat, at::kFloat, at::kFloat},
                               {at::kFloat, at::kFloat, at::kHalf, at::kHalf},
                               {at::kBFloat16, at::kHalf, at::kFloat, at::kBFloat16}}) {
    for (const int64_t width : {3, 8, 13, 24, 64, 200, 256, 264, 301, 512, 520, 2056}) {
      expect_accurate(131, width, dtypes);
    }
  }
}

TEST_P(LayerNorm, SumsItsParametersGradientsOverManyRows) {
  for (const int64_t width : {32, 384}) {
    expect_accurate(2'500'000 / width + 1, width,
                    {at::kBFloat16, at::kFloat, at::kFloat, at::kBFloat16});
  }
}

TEST_P(LayerNorm, HasTheWidestDtypeByDefault) {
  const train::AutocastGuard autocast(GetParam(), at::kBFloat16);
  for (const int64_t width : {8, 9, 2048}) {
    const Tensors in = operands(3, width, {at::kHalf, at::kHalf, at::kFloat, {}});
    EXPECT_EQ(ops::layer_norm(in[0], in[1], in[2]).scalar_type(), at::kHalf);
    EXPECT_EQ(ops::layer_norm(in[0], in[1], in[2], kEps, in[3]).scalar_type(), at::kFloat);
  }
}

TEST_P(LayerNorm, KeepsANanWithinItsRow) {
  Tensors in = operands(70, 24, {at::kFloat, at::kFloat, at::kFloat, {}});
  in[0].detach()[69][23] = kNan;
  const Tensor y = ops::layer_norm(in[0], in[1], in[2]);
  const Tensor is_last = (at::arange(70) == 69).unsqueeze(1).expand({70, 24});
  EXPECT_TRUE(y.isnan().cpu().equal(is_last));
  EXPECT_TRUE(gradient(y, in[0]).isnan().cpu().equal(is_last));
}

TEST_P(LayerNorm, GivesTheBiasForAConstantRow) {
  for (const int64_t width : {24, 37}) {
    const Tensors in = operands(1, width, {at::kFloat, at::kFloat, at::kFloat, {}});
    EXPECT_TRUE(close(ops::layer_norm(at::full({width}, 12345.6F, device()), in[1], in[2]), in[2],
                      0, 1e-6));
  }
}

TEST_P(LayerNorm, TrainsItsBiasAlone) {
  constexpr int64_t kRows = 70'000;
  const Tensors in = operands(kRows, 36, {at::kFloat, at::kFloat, at::kFloat, {}});
  EXPECT_TRUE(same(gradient(ops::layer_norm(in[0].detach(), in[1].detach(), in[2]), in[2]),
                   at::full({36}, double{kRows})));
}

TEST_P(LayerNorm, HasASecondDerivativeOnFlatRowsOfFloat16) {
  for (const int64_t width : {32, 2048}) {
    const Tensor x = (0.02 * at::randn({4, width})).to(at::kHalf);
    const Tensor weight = at::randn({width}).to(at::kHalf);
    const Tensor direction = at::randn({4, width}).to(at::kHalf);
    const auto curvature = [&](at::ScalarType dtype) {
      const Tensor leaf = x.to(device(), dtype).detach().requires_grad_();
      const Tensor scale = weight.to(leaf.options());
      const Tensor slope = gradient(ops::layer_norm(leaf, scale, scale), leaf, true);
      return gradient(slope * direction.to(leaf.options()), leaf);
    };
    const Tensor exact = curvature(at::kDouble);
    EXPECT_TRUE(close(curvature(at::kHalf), exact, 0, 2e-3 * exact.abs().max().item<double>()));
  }
}

TEST(CudaLayerNorm, TakeOnePassEachWay) {
  require_device(at::kCUDA);
  if (IsSkipped() || HasFailure()) {
    return;
  }
  const BackwardOnThisThread here;
  const Tensor x = at::randn({100, 32}, at::kCUDA).requires_grad_();
  const Tensor ones = at::ones({32}, at::kCUDA);
  const Names kernels = kernels_of([&] { gradient(ops::layer_norm(x, ones, ones), x); });
  EXPECT_EQ(kernels.size(), 2);
  EXPECT_TRUE(has_kernel(kernels, "layer_norm_gradient"));
}

}  // namespace
}  // namespace offgrid::test
