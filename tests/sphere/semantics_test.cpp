// Inputs on which torch-harmonics goes wrong, and what the modules promise.
#include <cmath>
#include <numbers>
#include <sstream>

#include <c10/core/DefaultDtype.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/nn/modules/container/sequential.h>

#if OFFGRID_CUDA
#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#endif

#include "offgrid/nn/sphere.h"

#include "sphere/plain.h"
#include "support/warnings.h"

namespace offgrid::test {
namespace {

using Conv = nn::DiscreteContinuousConvS2;
using ConvTranspose = nn::DiscreteContinuousConvTransposeS2;
using Options = nn::DiscreteContinuousConvS2Options;

constexpr double kPi = std::numbers::pi;

class Sphere : public DeviceTest {
 protected:
  template <class Module>
  static Module placed(Module module) {
    module->to(device());
    return module;
  }
  static Tensor noise(at::IntArrayRef sizes) { return at::randn(sizes, device()); }
};
OFFGRID_ON_EACH_DEVICE(Sphere);

Tensor dense(const ops::DiscoPlan& plan) {
  const ops::Psi psi = plan.psi();
  const Tensor all =
      at::zeros({psi.K, plan.coarse()[0], plan.fine()[0], plan.fine()[1]}, at::kDouble);
  all.flatten(2).index_put_({psi.ker_idx, psi.row_idx, psi.col_idx}, psi.val);
  return all;
}

TEST(SphereGrids, IntegratePolynomialsExactlyAtFullSize) {
  for (const char* kind : {"equiangular", "legendre-gauss", "lobatto"}) {
    const ops::SphereGrid grid(721, 1, kind);
    for (const int power : {0, 2, 40, 700}) {
      EXPECT_NEAR(grid.colatitudes().cos().pow(power).dot(grid.weights()).item<double>(),
                  2.0 / (power + 1), 1e-12)
          << kind;
    }
  }
  EXPECT_TRUE(holds(ops::SphereGrid(1, 4, "legendre-gauss").weights(), {2}));
}

TEST(SpherePsi, ReachesTheNextRingByDefaultOnUnevenGrids) {
  const ops::SphereGrid grid(17, 32, "equiangular-trapezoidal");
  const Tensor psi = dense(ops::DiscoPlan::shared(grid, grid, "piecewise linear", 3));
  EXPECT_GT(psi.select(1, 0).select(1, 1).abs().sum().item<double>(), 0);
  EXPECT_TRUE(same(psi, dense(ops::DiscoPlan::shared(grid, grid, "piecewise linear", 3,
                                                     {.theta_cutoff = std::acos(1 - 2.0 / 16)}))));
}

// Rounding would break these symmetries: it differs between the poles, and around each.
TEST(SpherePsi, DoesNotDependOnRounding) {
  const ops::SphereGrid grid(9, 16);
  const Tensor through_centre =
      dense(ops::DiscoPlan::shared(grid, grid, "piecewise linear", {4, 3}));
  for (const int64_t pole : {0, 8}) {
    const Tensor ring = through_centre.select(1, pole).select(1, pole);
    EXPECT_TRUE(close(ring, ring.narrow(1, 0, 1).expand_as(ring), 1e-14, 0));
  }
  // Mirroring east and west swaps the sectors at -pi / 2 and pi / 2.
  const Tensor modal = dense(
      ops::DiscoPlan::shared(grid, grid, "piecewise linear", {3, 4}, {.basis_norm_mode = "modal"}));
  EXPECT_TRUE(close(modal[2].flip(2).roll(1, 2), modal[4], 1e-9, 1e-12));
  EXPECT_TRUE(close(modal[3].flip(2).roll(1, 2), modal[3], 1e-9, 1e-12));
}

TEST(SpherePsi, CountsItsFunctionsAndKnowsTheOldNames) {
  EXPECT_EQ(ops::filter_basis("piecewise linear", {5, 4})->size(), 9);
  EXPECT_EQ(ops::filter_basis("piecewise linear", 4)->size(), 2);
  EXPECT_EQ(ops::filter_basis("harmonic", 3)->size(), 9);
  EXPECT_EQ(ops::filter_basis("zernike", {4, 9})->size(), 10);
  EXPECT_EQ(ops::filter_basis("fourier-bessel", 3)->size(), 13);
  const auto psi = [](const char* mode) {
    return ops::disco_psi({5, 8}, {5, 8}, *ops::filter_basis("zernike", 2),
                          {.basis_norm_mode = mode})
        .val;
  };
  EXPECT_TRUE(same(psi("individual"), psi("nodal")));
  EXPECT_TRUE(same(psi("area ratio"), psi("geometric")));
}

class FlatDisc : public ops::FilterBasis {
 public:
  [[nodiscard]] int64_t size() const override { return 1; }
  [[nodiscard]] std::optional<double> value(int64_t /*k*/, double /*r*/, double /*phi*/,
                                            double /*radius*/) const override {
    return level;
  }

  double level = 1;
};

// psi is found arc by arc, and must be what a visit to every cell finds.
TEST(SpherePsi, FindsEveryCellOfTheCap) {
  const ops::SphereGrid fine(37, 72);
  const ops::SphereGrid coarse(12, 24, "legendre-gauss");
  const Tensor centre = coarse.colatitudes().view({-1, 1, 1});
  const Tensor theta = fine.colatitudes().view({-1, 1});
  const Tensor distance =
      (centre.cos() * theta.cos() +
       centre.sin() * theta.sin() * (at::arange(72, at::kDouble) * kPi / 36).cos())
          .acos();
  for (const double cutoff : {0.11, 0.7, 2.9, 4.0}) {
    const ops::DiscoPlan plan(ops::disco_psi(fine, coarse, FlatDisc(), {.theta_cutoff = cutoff}),
                              {37, 72}, {12, 24});
    EXPECT_TRUE(dense(plan)[0].ne(0).equal(distance <= 1.001 * cutoff)) << cutoff;
  }
}

TEST(SphereModules, SharePsiBetweenEqualLayers) {
  const Options options(2, 2, {9, 16}, {9, 16});
  const Conv layer(options);
  EXPECT_EQ(layer->plan().filters(), Conv(Options(options).out_channels(5))->plan().filters());
  EXPECT_NE(layer->plan().filters(), Conv(Options(options).theta_cutoff(0.5))->plan().filters());
  EXPECT_NE(layer->plan().filters(), ConvTranspose(options)->plan().filters());
}

TEST(SphereModules, ExplainBadOptions) {
  const Options good(4, 6, {9, 16}, {5, 8});
  const auto fails = [](const Options& options, const std::string& cause) {
    return fails_with([&] { Conv{options}; }, {cause});
  };
  EXPECT_TRUE(fails(Options(good).groups(4), "multiples of groups (4)"));
  EXPECT_TRUE(fails(Options(good).groups(0), "multiples of groups (0)"));
  EXPECT_TRUE(fails(Options(good).out_shape({5, 6}),
                    "16 longitudes must be a multiple of the coarse grid's 6"));
  EXPECT_TRUE(fails(Options(good).out_shape({1, 8}), "needs nlat >= 2"));
  EXPECT_TRUE(
      fails(Options(good).out_shape({1, 8}).grid_out("legendre-gauss"), "needs a theta_cutoff"));
  EXPECT_TRUE(fails(Options(good).grid_in("healpix"), "unknown grid 'healpix'"));
  EXPECT_TRUE(fails(Options(good).basis_type("gabor"), "unknown basis_type 'gabor'"));
  EXPECT_TRUE(fails(Options(good).basis_norm_mode("max"), "unknown basis_norm_mode 'max'"));
  EXPECT_TRUE(fails(Options(good).kernel_shape(0), "kernel_shape must hold numbers from 1"));
  EXPECT_TRUE(fails(Options(good).theta_cutoff(0), "theta_cutoff must be positive"));
  EXPECT_TRUE(fails(Options(good).theta_cutoff(kNan), "theta_cutoff must be positive"));
  EXPECT_TRUE(
      fails(Options(good).psi(plain::random_psi(2, {9, 16}, {9, 16}, 0.5)), "outside [0, 5)"));
  ops::Psi gaps = plain::random_psi(2, {9, 16}, {5, 8}, 0.5);
  gaps.val = gaps.val * kNan;
  EXPECT_TRUE(fails(Options(good).psi(gaps), "val holds a NaN"));
  const auto broken = std::make_shared<FlatDisc>();
  broken->level = kInf;
  EXPECT_TRUE(fails(Options(good).basis(broken), "function 0 of the basis is inf"));
  EXPECT_TRUE(fails_with([&] { ConvTranspose{good}; }, {"a transposed one from coarse to fine"}));
  EXPECT_TRUE(fails_with([&] { Conv{good}(at::ones({1, 8, 9, 16})); }, {"must have 4 channels"}));
  EXPECT_TRUE(fails_with([] { nn::ResampleS2(nn::ResampleS2Options(3, 4, 5, 6).mode("cubic")); },
                         {"unknown mode"}));
}

TEST(SphereModules, BuildTheSamePsiUnderAnyDefaultDtype) {
  const auto psi = [] {
    return Conv(Options(1, 1, {9, 16}, {9, 16}, {3, 3}).basis_type("harmonic"))->plan().psi().val;
  };
  const Tensor usual = psi();
  c10::set_default_dtype(c10::scalarTypeToTypeMeta(at::kHalf));
  const auto restore =
      c10::make_scope_exit([] { c10::set_default_dtype(c10::scalarTypeToTypeMeta(at::kFloat)); });
  EXPECT_TRUE(same(psi(), usual));
}

TEST_P(Sphere, WarnsOfRowsWithoutInputAndGivesThemTheBias) {
  Warnings warnings;
  const c10::WarningUtils::WarningHandlerGuard guard(&warnings);
  Conv layer = placed(Conv(Options(2, 3, {5, 12}, {9, 12})
                               .basis_type("zernike")
                               .grid_in("legendre-gauss")
                               .theta_cutoff(0.2)));
  EXPECT_NE(warnings.text.find("output rows without input"), std::string::npos);
  layer->bias.detach().copy_(floats({1, 2, 3}));
  EXPECT_TRUE(
      same(layer(noise({1, 2, 5, 12}))[0].select(1, 0), layer->bias.unsqueeze(1).expand({3, 12})));
}

TEST_P(Sphere, TakesTallGridsAndRefusesSwappedAxes) {
  // The nodal mode makes each of these filters a weighted mean.
  Conv tall = placed(Conv(Options(1, 1, {12, 8}, {12, 8})));
  EXPECT_TRUE(close(tall(at::ones({1, 1, 12, 8}, device())),
                    tall->weight.sum().expand({1, 1, 12, 8}), 1e-5, 1e-6));
  EXPECT_TRUE(fails_with([] { placed(Conv(Options(1, 1, {8, 16}, {8, 8})))(noise({1, 1, 16, 8})); },
                         {"here [any, any, 8, 16]", "has shape [1, 1, 16, 8]"}));
}

TEST_P(Sphere, KeepsPsiExactWhenAParentIsCast) {
  const Options options(2, 2, {9, 300}, {9, 300}, {3, 3});
  torch::nn::Sequential parent =
      placed(torch::nn::Sequential(Conv(options), ConvTranspose(options),
                                   nn::ResampleS2(9, 300, 12, 7), nn::QuadratureS2(12, 7)));
  EXPECT_TRUE(parent->buffers().empty());
  EXPECT_EQ(parent->named_parameters().keys(),
            (std::vector<std::string>{"0.weight", "0.bias", "1.weight", "1.bias"}));
  for (const Tensor& parameter : parent->parameters()) {
    parameter.detach().copy_(parameter.detach().to(at::kBFloat16));
  }
  const Tensor x = noise({2, 2, 9, 300}) + 1;
  const Tensor psi = dense(parent->at<nn::DiscreteContinuousConvS2Impl>(0).plan());
  const Tensor before = parent->forward(x);
  parent->to(at::kBFloat16);
  EXPECT_TRUE(close(parent->forward(x.to(at::kBFloat16)), before, 0.03, 0.1));
  EXPECT_TRUE(same(dense(parent->at<nn::DiscreteContinuousConvS2Impl>(0).plan()), psi));
  parent->to(at::kFloat);
  EXPECT_TRUE(same(parent->forward(x), before));
  EXPECT_TRUE(same(parent->clone()->as<torch::nn::Sequential>()->forward(x), before));

  std::ostringstream text;
  text << *parent;
  EXPECT_NE(text.str().find("ConvTransposeS2(2, 2, in_shape=[9, 300]"), std::string::npos)
      << text.str();
}

TEST_P(Sphere, TakesTheCallersPsiOrBasis) {
  const ops::Psi psi = plain::random_psi(3, {5, 8}, {3, 4}, 0.2);
  ConvTranspose ported = placed(
      ConvTranspose(Options(2, 4, {3, 4}, {5, 8}).psi(plain::on(psi, device())).bias(false)));
  const Tensor x = noise({2, 2, 3, 4});
  EXPECT_TRUE(
      close(ported(x),
            plain::layer(x.cpu(), ported->weight.detach().cpu(), {}, true,
                         [&](const Tensor& z) { return plain::contract(z, psi, {5, 8}, true); }),
            1e-5, 1e-5));

  // A cap over the whole sphere gives the mean.
  Conv mean = placed(
      Conv(Options(1, 1, {7, 12}, {3, 4}).basis(std::make_shared<FlatDisc>()).theta_cutoff(kPi)));
  const Tensor field = noise({1, 1, 7, 12});
  EXPECT_TRUE(close(mean(field),
                    (mean->weight * ops::quadrature_s2(field, {7, 12}, true)).expand({1, 1, 3, 4}),
                    1e-5, 1e-6));
}

TEST_P(Sphere, ResamplesAnglesTheShortWayRound) {
  const auto midway = [](const std::vector<double>& ring) {
    return ops::resample_s2(floats(ring).expand({2, 2}), {{2, 2}, {2, 4}},
                            "bilinear-spherical")[0][1];
  };
  EXPECT_TRUE(holds(midway({1, 2}), {1.5}));
  EXPECT_TRUE(holds(midway({2, 1}), {1.5}));
  EXPECT_TRUE(holds(midway({3, -3}), {kPi}));

  const ops::ResamplePlan to_poles({3, 2, "legendre-gauss"}, {5, 2});
  EXPECT_TRUE(holds(
      ops::resample_s2(floats({3, -3}).expand({3, 2}), to_poles, "bilinear-spherical")[0].abs(),
      {kPi, kPi}));
  const Tensor constant = at::ones({3, 2}, device()).requires_grad_();
  EXPECT_TRUE(holds(
      gradient(ops::resample_s2(constant, to_poles, "bilinear-spherical"), constant).sum(), {10}));
}

TEST_P(Sphere, ResamplesOneColumnEqualGridsAndHalfPrecision) {
  const Tensor column = floats({1, 2, 4}).view({3, 1});
  EXPECT_TRUE(same(nn::ResampleS2(3, 1, 3, 5)(column), column.expand({3, 5})));
  EXPECT_TRUE(nn::ResampleS2(3, 1, 3, 1)(column).is_same(column));
  nn::ResampleS2 layer(nn::ResampleS2Options(6, 20, 11, 31).grid_in("legendre-gauss"));
  for (const at::ScalarType dtype : {at::kHalf, at::kBFloat16}) {
    const Tensor x = noise({9, 6, 20}).to(dtype);
    EXPECT_EQ(layer(x).scalar_type(), dtype);
    EXPECT_TRUE(close(layer(x), layer(x.to(at::kDouble)), 0x1p-8, 0x1p-8));
  }
}

TEST_P(Sphere, IntegratesToTheLeadingShapeInFloat64) {
  nn::QuadratureS2 integral(5, 8);
  EXPECT_TRUE(close(integral(at::ones({3, 5, 8}, device()).to(at::kDouble)),
                    at::full({3}, 4 * kPi, at::kDouble), 1e-15, 0));
  EXPECT_EQ(integral(noise({5, 8})).dim(), 0);
}

TEST_P(Sphere, KeepsTheFiltersOfOneCoarseRowApart) {
  const ops::SphereGrid fine(5, 8);
  const ops::Psi psi = ops::disco_psi(fine, {1, 8, "legendre-gauss"},
                                      *ops::filter_basis("zernike", 2), {.theta_cutoff = 1.0});
  EXPECT_EQ(psi.roff_idx.numel(), 4);
  const Tensor x = noise({1, 1, 5, 8});
  EXPECT_TRUE(close(plain::raw_contract(x, plain::on(psi, device()), {1, 8}, false),
                    plain::contract(x.cpu(), psi, {1, 8}, false), 1e-5, 1e-6));
}

TEST_P(Sphere, TakesManyPlanesAndLongRings) {
  for (const auto& [planes, columns] : {std::pair{70'000, 4}, {1, 40'000}}) {
    const plain::Shape grid{2, columns};
    const ops::Psi psi = plain::random_psi(2, grid, grid, std::min(0.5, 4.0 / columns));
    const ops::DiscoPlan plan(psi, grid, grid);
    const Tensor x = at::randint(-9, 10, {1, planes, 2, columns}, at::kFloat);
    const Tensor z = plain::contract(x, psi, grid, false).to(at::kFloat);
    const Tensor back = plain::contract(z, psi, grid, true).to(at::kFloat);
    EXPECT_TRUE(same(ops::disco_contract(x.to(device()), plan), z));
    EXPECT_TRUE(same(ops::disco_contract_transpose(z.to(device()), plan), back));
    EXPECT_TRUE(
        same(plain::raw_contract(x.to(device()), plain::on(psi, device()), grid, false), z));
    EXPECT_TRUE(
        same(plain::raw_contract(z.to(device()), plain::on(psi, device()), grid, true), back));
  }
}

TEST_P(Sphere, KeepsWeightsThatFloat16WouldFlushToZero) {
  ops::Psi psi = plain::random_psi(2, {3, 8}, {3, 8}, 0.5);
  psi.val = psi.val * 1e-8;
  const Tensor x = (noise({1, 2, 3, 8}) * 1e4).to(at::kHalf);
  EXPECT_TRUE(close(ops::disco_contract(x, {psi, {3, 8}, {3, 8}}),
                    plain::contract(x.cpu(), psi, {3, 8}, false), 2e-3, 2e-6));
}

TEST_P(Sphere, KeepsFloat32AccuracyInPlanesOfAnyMagnitude) {
  const plain::Shape grid{6, 32};
  ops::Psi psi = plain::random_psi(3, grid, grid, 0.2);
  psi.val = at::randn(psi.val.sizes()) * 1e-3;
  const ops::DiscoPlan plan(psi, grid, grid);
  const Tensor units = at::tensor({1e-25, 1e-9, 1.0, 7e4, 1e12, 1e35}).view({1, -1, 1, 1});
  const Tensor x = (at::randn({1, 6, 6, 32}) * units).to(at::kFloat);
  const Tensor z = plain::contract(x, psi, grid, false).to(at::kFloat);
  const Tensor z_units = units.unsqueeze(2);
  EXPECT_TRUE(
      close(ops::disco_contract(x.to(device()), plan).cpu() / z_units, z / z_units, 0, 1e-8));
  EXPECT_TRUE(close(ops::disco_contract_transpose(z.to(device()), plan).cpu() / units,
                    plain::contract(z, psi, grid, true) / units, 0, 3e-10));
}

TEST_P(Sphere, GivesEachGradientAloneAsWithTheOthers) {
  for (const Options& options :
       {Options(2, 24, {9, 16}, {5, 8}), Options(24, 2, {9, 16}, {9, 16})}) {
    const Conv layer = placed(Conv(options));
    const Tensors leaves{noise({2, options.in_channels(), 9, 16}).requires_grad_(), layer->weight,
                         layer->bias};
    const auto loss = [&](const Tensors& in) {
      return ops::disco_conv(in[0], in[1], in[2], layer->plan()).square().sum();
    };
    const Tensors together = torch::autograd::grad({loss(leaves)}, leaves);
    for (size_t i = 0; i < leaves.size(); ++i) {
      Tensors frozen{leaves[0].detach(), leaves[1].detach(), leaves[2].detach()};
      frozen[i] = leaves[i];
      EXPECT_TRUE(close(gradient(loss(frozen), leaves[i]), together[i], 1e-4, 1e-4));
    }
  }
}

TEST_P(Sphere, TrainsWithPlansFirstUsedInInferenceMode) {
  const ops::SphereGrid grid(5, 8);
  const ops::ResamplePlan plan({3, 4}, grid);
  const auto mean = [&](const Tensor& x) {
    return ops::quadrature_s2(ops::resample_s2(x, plan, "bilinear-spherical"), grid, true);
  };
  {
    const c10::InferenceMode inference;
    mean(noise({3, 4}));
  }
  const Tensor x = noise({3, 4}).requires_grad_();
  EXPECT_TRUE(holds(gradient(mean(x), x).sum(), {1}));
}

#if OFFGRID_CUDA
TEST(SphereOnCuda, LaysOutPsiDuringAGraphCaptureAndKeepsIt) {
  require_device(at::kCUDA);
  if (IsSkipped() || HasFailure()) {
    return;
  }
  const c10::cuda::CUDAStreamGuard side(c10::cuda::getStreamFromPool());
  const auto psi = plain::random_psi(2, {3, 8}, {3, 8}, 0.5);
  const Tensor x = at::zeros({1, 2, 3, 8}, at::kCUDA);
  at::cuda::CUDAGraph graph;
  graph.capture_begin();
  const Tensor z = ops::disco_contract(x, ops::DiscoPlan(psi, {3, 8}, {3, 8}));
  graph.capture_end();
  c10::cuda::CUDACachingAllocator::emptyCache();  // would unmap the tables of the plan that is gone
  x.normal_();
  graph.replay();
  EXPECT_TRUE(close(z, plain::contract(x.cpu(), psi, {3, 8}, false), 1e-5, 1e-5));
}
#endif

}  // namespace
}  // namespace offgrid::test
