// The sphere in bands of latitude.
#include <c10/core/Allocator.h>
#include <c10/util/ThreadLocalDebugInfo.h>
#include <torch/nn/modules.h>

#include "offgrid/models/fourcastnet3.h"
#include "offgrid/models/sfno.h"
#include "offgrid/nn/ensemble.h"
#include "offgrid/nn/shared_statistics.h"
#include "offgrid/nn/sphere_attention.h"
#include "offgrid/train/autocast.h"

#include "split/split_test.h"

namespace offgrid::test {
namespace {

using torch::nn::Module;
using train::Domain;

class Bands : public SplitTest {};
OFFGRID_ON_EACH_DEVICE(Bands);

// For a layer from `x` to a field or a spectrum of `rows`.
template <class Holder>
SplitCase on_bands(const Holder& layer, const Tensor& x, int64_t rows, int steps = 1) {
  for (const Tensor& parameter : layer->parameters()) {  // biases start at 0
    parameter.detach().add_(at::randn_like(parameter), 0.05);
  }
  const auto call = [rows](Module& model, const Tensors& in, const Domain& domain) {
    return domain.all_gather(model.as<Holder>()->forward(domain.part_of(in[0], -2)), -2, rows);
  };
  return {layer.ptr(), {x}, call, steps};
}

TEST_P(Bands, ConvolveAsOneProcess) {
  using Options = nn::DiscreteContinuousConvS2Options;
  const Tensor fine = at::randn({2, 4, 19, 24});
  expect_as_one_process(
      {on_bands(nn::DiscreteContinuousConvS2(Options(4, 6, {19, 24}, {19, 24}).groups(2)), fine, 19,
                20),
       on_bands(nn::DiscreteContinuousConvS2(Options(4, 2, {19, 24}, {7, 12}, {3, 3})
                                                 .basis_type("morlet")
                                                 .grid_out("legendre-gauss")),
                fine, 7),
       // The cap reaches over several bands.
       on_bands(nn::DiscreteContinuousConvS2(Options(4, 2, {19, 24}, {4, 8}).theta_cutoff(2.0)),
                fine, 4),
       // And this one leaves some rows without input.
       on_bands(nn::DiscreteContinuousConvS2(Options(4, 2, {19, 24}, {5, 24}).theta_cutoff(0.01)),
                fine, 5),
       on_bands(nn::DiscreteContinuousConvTransposeS2(Options(4, 3, {10, 12}, {19, 24})),
                at::randn({2, 4, 10, 12}), 19, 20)});
}

TEST_P(Bands, NormaliseAsOneProcess) {
  const Tensor x = at::randn({2, 3, 7, 4}) + 2;
  nn::SyncBatchNorm untracked(torch::nn::BatchNormOptions(3).track_running_stats(false));
  untracked->eval();
  expect_as_one_process({on_bands(nn::SyncBatchNorm(3), x, 7, 20), on_bands(untracked, x, 7)});
}

TEST_P(Bands, ResampleAsOneProcess) {
  std::vector<SplitCase> cases;
  for (const char* from : {"equiangular", "legendre-gauss", "driscoll-healy"}) {
    for (const char* mode : {"bilinear", "bilinear-spherical"}) {
      for (const auto& [before, after] : {std::pair(5, 23), {23, 5}, {7, 7}}) {
        cases.push_back(
            on_bands(nn::ResampleS2(nn::ResampleS2Options(before, 12, after, after == 7 ? 12 : 18)
                                        .grid_in(from)
                                        .mode(mode)),
                     at::rand({3, before, 12}), after));
      }
    }
  }
  expect_as_one_process(cases);
}

TEST_P(Bands, TransformAsOneProcess) {
  const auto options = nn::SHTOptions(13, 24).grid("legendre-gauss").lmax(11);
  const auto spectra = [](at::IntArrayRef sizes) { return at::randn(sizes, at::kComplexFloat); };
  expect_as_one_process(
      {on_bands(nn::RealSHT(options), at::randn({13, 24}), 11),  // fewer planes than processes
       on_bands(nn::RealSHT(options), at::randn({5, 2, 13, 24}), 11),
       on_bands(nn::RealSHT(nn::SHTOptions(5, 8)), at::randn({5, 5, 8}), 3),  // and fewer degrees
       on_bands(nn::InverseRealSHT(options), spectra({7, 11, 11}), 13),
       on_bands(nn::RealVectorSHT(options), at::randn({3, 2, 13, 24}), 11),
       on_bands(nn::InverseRealVectorSHT(options), spectra({3, 2, 11, 11}), 13)});
}

TEST_P(Bands, MixDegreesAsOneProcess) {
  const Tensor x = at::randn({2, 4, 13, 24});
  const auto options = nn::SpectralConvS2Options({13, 24}, {9, 16}, 4, 6).num_groups(2);
  std::vector cases{
      on_bands(nn::SpectralConvS2(options), x, 9, 20),
      on_bands(nn::SpectralConvS2(nn::SpectralConvS2Options(options).bias(true)), x, 9)};
  const ops::HarmonicPlan from({13, 24}, {5, 5});
  const ops::HarmonicPlan to({7, 12, "legendre-gauss"}, {5, 5});
  const auto call = [](Module& model, const Tensors& in, const Domain& domain) {
    const auto [y, residual] = model.as<nn::SpectralConv>()->forward(domain.part_of(in[0], 2));
    return domain.all_gather(at::cat({y, residual}), 2, 7);
  };
  for (const char* kind : {"dhconv", "diagonal"}) {
    for (const bool is_separable : {false, true}) {
      const nn::SpectralConv layer(nn::SpectralConvOptions(from, to, 4, 4)
                                       .num_groups(2)
                                       .operator_type(kind)
                                       .separable(is_separable)
                                       .bias(true));
      cases.push_back({layer.ptr(), {x}, call});
    }
  }
  expect_as_one_process(cases);
}

TEST_P(Bands, AttendAsOneProcess) {
  const auto call = [](Module& model, const Tensors& in, const Domain& domain) {
    const Tensor keys = domain.part_of(in[1], 2);
    const Tensor y =
        model.as<nn::NeighborhoodAttentionS2>()->forward(domain.part_of(in[0], 2), keys, keys);
    return domain.all_gather(y, 2, in[0].size(2));
  };
  const Tensor fine = at::randn({2, 8, 19, 24});
  const Tensor coarse = at::randn({2, 8, 7, 12});
  const auto local = [](nn::GridShape from, nn::GridShape to) {
    return nn::NeighborhoodAttentionS2(
               nn::AttentionS2Options(8, from, to).num_heads(2).theta_cutoff(0.6))
        .ptr();
  };
  expect_as_one_process(
      {{local({19, 24}, {19, 24}), {fine, fine}, call, 20},
       {local({19, 24}, {7, 12}), {coarse, fine}, call},
       {local({7, 12}, {19, 24}), {fine, coarse}, call},
       on_bands(nn::AttentionS2(nn::AttentionS2Options(8, {7, 12}, {7, 12}).num_heads(2)), coarse,
                7)});
}

TEST_P(Bands, ScoreAsOneProcess) {
  // Its poles weigh nothing, and with four processes one has no other row.
  const ops::SphereGrid grid = nn::averaging_grid({7, 12}, "equiangular");
  const ops::HarmonicPlan plan = nn::spectral_crps_plan({7, 12});
  const auto losses = [&](Module& /*model*/, const Tensors& in, const Domain& domain) {
    const Tensor x = domain.part_of(in[0], -2);
    const Tensor y = domain.part_of(in[1], -2);
    const Tensor by_cell = nn::crps(x, y, grid, {}, y.square(), domain);
    const Tensor by_degree = nn::spectral_crps(x, y, plan, {}, domain);
    const nn::EnsembleScores scores = nn::ensemble_scores(x, y, grid, y[0] / 2, domain);
    return at::stack({by_cell, by_degree, scores.rmse, scores.spread, scores.acc,
                      scores.rank_histogram.select(2, 1)});
  };
  const auto integral = [](Module& model, const Tensors& in, const Domain& domain) {
    return model.as<nn::QuadratureS2>()->forward(domain.part_of(in[0], -2));
  };
  const auto noisy = [](Module& model, const Tensors& in, const Domain& domain) {
    return in[0] + domain.all_gather(model.as<nn::DiffusionNoiseS2>()->forward(), 2, 7);
  };
  const Tensor fields = at::randn({2, 3, 7, 12});
  expect_as_one_process(
      {{std::make_shared<NoLayers>(), {at::randn({2, 4, 3, 7, 12}), fields}, losses},
       {nn::QuadratureS2(7, 12).ptr(), {fields}, integral},
       {nn::DiffusionNoiseS2(nn::DiffusionNoiseS2Options({7, 12}, 2, 3)).ptr(), {fields}, noisy}});
}

models::FourCastNet3Config small_fourcastnet(nn::GridShape shape) {
  return {.inp_shape = shape,
          .channel_names = {"t2m", "tcwv", "u50", "q50", "u100", "q100"},
          .aux_channel_names = {"xzen"},
          .atmo_embed_dim = 4,
          .surf_embed_dim = 4,
          .aux_embed_dim = 2,
          .num_layers = 5};
}

TEST_P(Bands, TrainWeatherModelsAsOneProcess) {
  models::FourCastNet3Config recomputed = small_fourcastnet({23, 24});
  recomputed.num_layers = 2;
  recomputed.checkpoint_blocks = recomputed.big_skip = true;
  const Tensor x = at::randn({1, 7, 23, 24});
  expect_as_one_process({on_bands(models::FourCastNet3(small_fourcastnet({23, 24})), x, 23, 20),
                         on_bands(models::FourCastNet3(recomputed), x, 23, 2),
                         on_bands(models::SFNO(models::SFNOConfig{.inp_shape = {23, 24},
                                                                  .inp_chans = 7,
                                                                  .out_chans = 2,
                                                                  .embed_dim = 6,
                                                                  .num_layers = 2,
                                                                  .scale_factor = 2,
                                                                  .pos_embed = "direct"}),
                                  x, 23, 20)});
}

TEST_P(Bands, FollowAutocast) {
  SplitCase mixed =
      on_bands(models::FourCastNet3(small_fourcastnet({23, 24})), at::randn({1, 7, 23, 24}), 23);
  mixed.call = [call = mixed.call](Module& model, const Tensors& in, const Domain& domain) {
    const train::AutocastGuard autocast(device().type(), at::kBFloat16);
    return call(model, in, domain);
  };
  expect_as_one_process({mixed}, 4e-2);
}

// Of this thread's tensors.
struct LiveBytes : c10::MemoryReportingInfoBase {
  void reportMemoryUsage(void* /*pointer*/, int64_t change, size_t /*allocated*/,
                         size_t /*reserved*/, c10::Device where) override {
    count += where.type() == device ? change : 0;
  }
  [[nodiscard]] bool memoryProfilingEnabled() const override { return true; }

  c10::DeviceType device = at::kCPU;
  int64_t count = 0;
};

TEST_P(Bands, KeepAboutAQuarterOfFourCastNetsActivationsEach) {
  models::FourCastNet3 whole(small_fourcastnet({181, 72}));
  whole->to(device());
  const Tensor x = at::randn({1, 7, 181, 72}, device());
  const auto activations = [&](const Domain& domain) {
    const std::shared_ptr<Module> model = whole->clone();
    train::split_sample(*model, domain);
    const auto forward = [&] {
      return model->as<models::FourCastNet3>()->forward(domain.part_of(x, 2));
    };
    forward();  // builds the tables
    const auto bytes = std::make_shared<LiveBytes>();
    bytes->device = device().type();
    const c10::DebugInfoGuard counting(c10::DebugInfoKind::PROFILER_STATE, bytes);
    const Tensor y = forward();
    return static_cast<double>(bytes->count);
  };
  const double alone = activations({});
  in_groups({4}, [&](const train::ProcessGroup& group) {
    const double part = activations(group) / alone;
    EXPECT_GT(part, 0.2);
    EXPECT_LE(part, group.size() == 4 ? 0.35 : 1.3);
  });
}

TEST_P(Bands, SurviveACloneAndAreUndone) {
  models::FourCastNet3 whole(small_fourcastnet({23, 24}));
  whole->to(device());
  const Tensor x = at::randn({1, 7, 23, 24}, device());
  const Tensor expected = whole->forward(x);
  in_groups({3}, [&](const train::ProcessGroup& group) {
    const Domain domain(group);
    const std::shared_ptr<Module> first = whole->clone();
    train::split_sample(*first, domain);
    const std::shared_ptr<Module> second = first->clone();
    auto& model = *second->as<models::FourCastNet3>();
    EXPECT_TRUE(
        close(model.forward(domain.part_of(x, 2)), domain.part_of(expected, 2), 1e-5, 1e-5));
    train::split_sample(model, {});
    EXPECT_TRUE(same(model.forward(x), expected));
  });
}

TEST_P(Bands, GiveAnInputTheGradientOfAllMembersLosses) {
  const ops::SphereGrid grid(7, 8);
  const Tensor whole = at::randn({7, 8}, device()).requires_grad_();
  const Tensor expected = gradient(ops::quadrature_s2(whole.square(), grid), whole);
  in_groups({3}, [&](const train::ProcessGroup& group) {
    const Domain domain(group);
    const Tensor band = domain.part_of(whole.detach(), 0).requires_grad_();
    const Tensor loss = nn::quadrature_s2(band.square(), grid, /*normalize=*/false, domain);
    EXPECT_TRUE(close(gradient(loss / domain.size(), band), domain.part_of(expected, 0), 1e-5, 0));
  });
}

struct OwnConvolution : torch::nn::Conv2dImpl {
  explicit OwnConvolution(int64_t size) : Conv2dImpl(2, 2, size) {}
};

TEST_F(Gloo, RefusesPartsThatDoNotBelongTogether) {
  as_processes(2, [](const train::Rendezvous& place) {
    const train::ProcessGroup group(place, at::kCPU);
    nn::DiffusionNoiseS2 noise(nn::DiffusionNoiseS2Options({7, 12}, 1, 1).seed(place.rank));
    train::split_sample(*noise, group);
    EXPECT_TRUE(fails_with([&] { noise->forward(); }, {"need the same seed"}));

    nn::SyncBatchNorm norm(2);
    train::split_sample(*norm, group);
    EXPECT_TRUE(fails_with([&] { norm(at::ones({3, 2})); }, {"pooled"}));
    nn::share_batch_statistics(*norm, group.split(place.rank));
    EXPECT_TRUE(fails_with([&] { norm(at::ones({3, 2, 4, 4})); }, {"all members of the domain"}));
    nn::share_batch_statistics(*norm, group);
    train::split_sample(*norm, group);
    norm(at::full({3, 2, 4, 4}, place.rank, at::kFloat));
    EXPECT_TRUE(holds(norm->running_mean, {0.05, 0.05}));
  });
}

TEST_F(Gloo, NamesWhatCannotBeSplit) {
  as_processes(4, [](const train::Rendezvous& place) {
    namespace tnn = torch::nn;
    const train::ProcessGroup group(place, at::kCPU);
    const auto splits = [&](const auto& layer) {
      return [&group, layer] { train::split_sample(*tnn::Sequential(tnn::GELU(), layer), group); };
    };
    splits(tnn::Conv2d(2, 2, 1))();
    splits(std::make_shared<OwnConvolution>(1))();
    EXPECT_TRUE(fails_with(splits(std::make_shared<OwnConvolution>(3)), {"model.1"}));
    splits(tnn::LayerNorm(tnn::LayerNormOptions({8})))();
    EXPECT_TRUE(fails_with(splits(tnn::Conv2d(2, 2, 3)), {"model.1", "Conv2d", "whole sample"}));
    EXPECT_TRUE(
        fails_with(splits(tnn::Conv2d(tnn::Conv2dOptions(2, 2, 1).padding(1))), {"Conv2d"}));
    EXPECT_TRUE(fails_with(splits(tnn::GroupNorm(1, 2)), {"GroupNorm"}));
    EXPECT_TRUE(fails_with(splits(tnn::LayerNorm(tnn::LayerNormOptions({2, 8}))), {"LayerNorm"}));

    tnn::Sequential model(nn::ResampleS2(9, 8, 5, 8), nn::ResampleS2(5, 8, 3, 8));
    EXPECT_TRUE(
        fails_with([&] { train::split_sample(*model, group); }, {"3 latitudes", "4 processes"}));
    const Tensor whole = at::ones({9, 8});
    EXPECT_TRUE(same(model->forward(whole), at::ones({3, 8})));
    train::split_sample(*model[0], group);
    EXPECT_TRUE(fails_with([&] { model->forward(whole); }, {"share", "but x has 9"}));
  });
}

}  // namespace
}  // namespace offgrid::test
