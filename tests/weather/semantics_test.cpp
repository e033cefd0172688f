// What the spectral layers, attention on the sphere and ensembles promise beyond their references.
#include <numbers>

#include "offgrid/models/fourcastnet3.h"
#include "offgrid/offgrid.h"
#include "offgrid/ops/spectral_conv.h"
#include "offgrid/train/autocast.h"
#include "offgrid/train/checkpoint.h"
#include "offgrid/train/fused_adam.h"
#include "offgrid/train/loss_scaler.h"
#include "offgrid/train/weights.h"

#include "support/gradcheck.h"
#include "support/warnings.h"

namespace offgrid::test {
namespace {

class Weather : public DeviceTest {
 protected:
  // Of a white spectrum that is made a field on one grid, and analysed as if on another.
  static double round_trip_error(const ops::SphereGrid& made, const ops::SphereGrid& taken,
                                 int64_t degrees) {
    const Tensor c =
        at::randn({4, degrees, degrees}, at::device(device()).dtype(at::kComplexDouble)).tril();
    at::imag(c).select(2, 0).zero_();
    const Tensor field = ops::inverse_sht(c, ops::HarmonicPlan(made, {degrees}));
    return ((ops::sht(field, ops::HarmonicPlan(taken, {degrees})) - c).norm() / c.norm())
        .item<double>();
  }

  static models::FourCastNet3Config small_fourcastnet3() {
    return {.inp_shape = {9, 16},
            .channel_names = {"u500", "q500", "u850", "q850"},
            .aux_channel_names = {},
            .atmo_embed_dim = 2,
            .num_layers = 2};
  }
};
OFFGRID_ON_EACH_DEVICE(Weather);

TEST_P(Weather, RoundTripsAreExactUpToEachRulesDegree) {
  for (const char* kind :
       {"equiangular", "cell-centred", "driscoll-healy", "legendre-gauss", "lobatto"}) {
    const ops::SphereGrid grid(37, 75, kind);
    EXPECT_LT(round_trip_error(grid, grid, ops::HarmonicPlan(grid).degrees()), 1e-12) << kind;
  }
  const Tensor rows = ops::SphereGrid(32, 1, "cell-centred").colatitudes();
  const ops::SphereGrid own(32, 64, ops::Latitudes(rows + 0.002, "interpolatory"));
  EXPECT_LT(round_trip_error(own, own, 16), 1e-12);

  const ops::SphereGrid by_area(32, 64, ops::Latitudes(rows));
  EXPECT_NEAR(round_trip_error(by_area, by_area, 16), 0.005, 0.003);
  EXPECT_NEAR(round_trip_error({33, 66}, {33, 66}, 33), 0.12, 0.06);
  const ops::SphereGrid trapezoidal(33, 66, "equiangular-trapezoidal");
  EXPECT_NEAR(round_trip_error(trapezoidal, trapezoidal, 17), 0.34, 0.15);
  EXPECT_NEAR(round_trip_error({32, 64, "cell-centred"}, {32, 64}, 16), 0.15, 0.06);
}

TEST_P(Weather, GridsAreEqualByTheirRowsAndRefuseBadOnes) {
  const ops::SphereGrid named(6, 8, "cell-centred");
  EXPECT_TRUE(named == ops::SphereGrid(6, 8, ops::Latitudes(named.colatitudes(), named.weights())));
  EXPECT_FALSE(named == ops::SphereGrid(6, 8, ops::Latitudes(named.colatitudes())));
  EXPECT_TRUE(fails_with([&] { static_cast<void>(ops::Latitudes(named.colatitudes().flip(0))); },
                         {"rise"}));
  EXPECT_TRUE(
      fails_with([&] { static_cast<void>(ops::Latitudes(named.colatitudes(), -named.weights())); },
                 {"weight"}));
  EXPECT_TRUE(
      fails_with([&] { ops::SphereGrid(5, 8, named.latitudes().kind() + "?"); }, {"unknown grid"}));
}

TEST_P(Weather, TransformsKeepThePeersNormsAndRefuseOthers) {
  const Tensor c =
      ops::sht(at::ones({5, 8}, device()), ops::HarmonicPlan({5, 8}, {.norm = "schmidt"}));
  EXPECT_NEAR(at::real(c)[0][0].item<double>(), 4 * std::numbers::pi, 1e-5);
  EXPECT_TRUE(fails_with([] { ops::HarmonicPlan({5, 8}, {.norm = "four-pi"}); }, {"'four-pi'"}));
  EXPECT_TRUE(fails_with([] { ops::HarmonicPlan({5, 8}, {.lmax = 0}); }, {"lmax", "is 0"}));
}

TEST_P(Weather, TransformsTakeOrdersThatTheRingsCannotHoldAndManyPlanes) {
  const ops::HarmonicPlan plan({6, 4, "legendre-gauss"}, {5, 5});
  const Function there_and_back = [&](const Tensors& in) {
    return Tensors{ops::inverse_sht(ops::sht(in[0], plan), plan)};
  };
  EXPECT_TRUE(
      gradcheck(there_and_back, {at::randn({6, 4}, at::device(device()).dtype(at::kDouble))}));
  const ops::HarmonicPlan wide({64, 512}, {4});
  const Tensor x = at::randn({35, 2, 64, 512}, device());
  EXPECT_TRUE(close(at::view_as_real(ops::vector_sht(x, wide)[34]),
                    at::view_as_real(ops::vector_sht(x[34], wide)), 1e-4, 1e-6));
}

TEST_P(Weather, LazilyNegatedInputsKeepTheirSign) {
  const ops::HarmonicPlan plan({4, 8});
  const Tensor x = at::randn({1, 4, 8}, device());
  EXPECT_TRUE(ops::sht(at::_neg_view(x), plan).equal(ops::sht(-x, plan)));
  const ops::NeighborhoodPlanS2 near(plan.grid(), plan.grid());
  const Tensor heads = at::randn({1, 4, 8, 1, 8}, device());
  EXPECT_TRUE(same(ops::neighborhood_attention_s2(heads, heads, at::_neg_view(heads), near),
                   ops::neighborhood_attention_s2(heads, heads, -heads, near)));
}

TEST_P(Weather, SpectralLayersStayComplexAndInFloat32) {
  nn::SpectralConvS2 layer(nn::SpectralConvS2Options({9, 16}, {9, 16}, 2, 3));
  layer->to(device());
  const Tensor x = at::randn({1, 2, 9, 16}, device()).to(at::kBFloat16);
  const Tensor expected = layer(x.to(at::kFloat));
  layer->to(at::kDouble);
  EXPECT_EQ(layer->weight.scalar_type(), at::kComplexDouble);
  torch::nn::Sequential(layer)->to(device(), at::kBFloat16);
  EXPECT_EQ(layer->weight.scalar_type(), at::kComplexFloat);
  EXPECT_TRUE(same(layer(x), expected.to(at::kBFloat16)));
  const train::AutocastGuard autocast(device().type(), at::kBFloat16);
  EXPECT_TRUE(same(layer(x.to(at::kFloat)), expected));
}

TEST_P(Weather, SeparableFiltersScaleEachChannel) {
  const ops::HarmonicPlan plan({6, 12, "legendre-gauss"});
  const Tensor x = ops::inverse_sht(ops::sht(at::randn({2, 4, 6, 12}, device()), plan), plan);
  for (const char* type : {"dhconv", "diagonal"}) {
    nn::SpectralConv layer(nn::SpectralConvOptions(plan, plan, 4, 4)
                               .num_groups(2)
                               .separable(true)
                               .operator_type(type));
    layer->weight.detach().fill_(1)[1][0].fill_(3);
    layer->to(device());
    EXPECT_TRUE(close(layer(x).y, x * floats({1, 1, 3, 1}).view({4, 1, 1}), 1e-4, 1e-5)) << type;
  }
}

TEST_P(Weather, ComplexParametersTrainAsTwoRealOnes) {
  const Tensor z = at::view_as_complex(floats({1, 1}).view({1, 2})).clone().requires_grad_();
  train::FusedAdam optimizer({z}, torch::optim::AdamOptions(0.1));
  train::LossScaler scaler(device());
  scaler.scale((at::view_as_real(z) * floats({3, 4})).sum()).backward();
  scaler.unscale(optimizer);
  EXPECT_TRUE(holds(at::view_as_real(z.grad()), {3, 4}));
  scaler.step(optimizer);
  EXPECT_TRUE(close(at::view_as_real(z.detach())[0], floats({0.9, 0.9}), 1e-6, 0));
}

TEST_P(Weather, CheckpointsResumeComplexParametersBitForBit) {
  const ScratchFolder folder;
  const Tensor x = at::randn({2, 2, 9, 16}, device());
  const auto new_layer = [] {
    nn::SpectralConvS2 layer(nn::SpectralConvS2Options({9, 16}, {9, 16}, 2, 3).bias(true));
    layer->to(device());
    return layer;
  };
  const auto take_steps = [&](nn::SpectralConvS2& layer, train::FusedAdamW& optimizer) {
    for (int step = 0; step < 3; ++step) {
      optimizer.zero_grad();
      layer(x).square().mean().backward();
      optimizer.step();
    }
  };
  nn::SpectralConvS2 whole = new_layer();
  train::FusedAdamW first(whole->parameters(), torch::optim::AdamWOptions(0.05));
  take_steps(whole, first);
  train::save_checkpoint(folder.path() / "checkpoint", {whole.get(), &first}, {3});
  take_steps(whole, first);

  nn::SpectralConvS2 resumed = new_layer();
  train::FusedAdamW second(resumed->parameters(), torch::optim::AdamWOptions(0.05));
  train::load_checkpoint(folder.path() / "checkpoint", {resumed.get(), &second});
  EXPECT_EQ(resumed->weight.strides(), whole->weight.strides());
  EXPECT_FALSE(resumed->weight.equal(whole->weight));
  take_steps(resumed, second);
  EXPECT_TRUE(resumed->weight.equal(whole->weight));
  EXPECT_TRUE(resumed->spectral_bias.equal(whole->spectral_bias));
}

TEST_P(Weather, TheMixOfDegreesIgnoresOrdersAboveThemAndChecksItsWeight) {
  const auto complex = at::device(device()).dtype(at::kComplexFloat);
  const Tensor c = at::randn({2, 3, 5, 5}, complex);
  const Tensor weight = at::randn({1, 3, 4, 5}, complex);
  const Tensor poisoned = c + at::full_like(c, kNan).triu(1);
  EXPECT_TRUE(
      close(at::view_as_real(ops::mix_degrees(poisoned.conj(), weight.conj())),
            at::view_as_real(at::einsum("bilm,iol->bolm", {c.tril(), weight[0]}).conj_physical()),
            1e-5, 1e-5));
  EXPECT_EQ(ops::mix_degrees(c.slice(0, 0, 0), weight).sizes(), at::IntArrayRef({0, 4, 5, 5}));

  const ops::HarmonicPlan plan({5, 10, "legendre-gauss"});
  const Tensor x = at::randn({2, 3, 5, 10}, device());
  const auto with = [&](const Tensor& given) {
    return [=] { ops::spectral_conv(x, given, plan, plan); };
  };
  EXPECT_TRUE(fails_with(with(weight.slice(1, 1)), {"spectral_conv", "3 channels"}));
  EXPECT_TRUE(fails_with(with(weight.slice(3, 1)), {"weight", "[1, 3, 4, 4]"}));
  EXPECT_TRUE(fails_with(with(at::real(weight)), {"must be complex"}));
  EXPECT_TRUE(fails_with([&] { ops::spectral_conv(x, weight, plan, ops::HarmonicPlan({5, 10})); },
                         {"same L", "5 and 3"}));
  EXPECT_TRUE(fails_with([&] { ops::mix_degrees(c.slice(3, 1), weight); }, {"[2, 3, 5, 4]"}));
}

TEST_P(Weather, AttentionAveragesTinyScoresAndGivesZeroWithoutNeighbours) {
  const ops::SphereGrid grid(4, 6, "legendre-gauss");
  const Tensor ones = at::ones({1, 4, 6, 1, 1}, device());
  const Tensor value = at::randn_like(ones);
  EXPECT_TRUE(close(ops::neighborhood_attention_s2(ones, -200 * ones, value, {grid, grid, 4}),
                    ones * ops::quadrature_s2(value.squeeze(), grid, true), 1e-4, 1e-5));

  Warnings warnings;
  const c10::WarningUtils::WarningHandlerGuard guard(&warnings);
  const ops::NeighborhoodPlanS2 sparse({5, 12, "legendre-gauss"}, {9, 12}, 0.2);
  EXPECT_NE(warnings.text.find("without input"), std::string::npos);
  const Tensor keys = at::ones({1, 5, 12, 1, 1}, device()).requires_grad_();
  const Tensor means =
      ops::neighborhood_attention_s2(at::ones({1, 9, 12, 1, 1}, device()), keys, keys, sparse);
  EXPECT_TRUE(holds(means[0][0][0], {0}));
  EXPECT_TRUE(holds(means[0][4][0], {1}));
  EXPECT_TRUE(gradient(means, keys).isfinite().all().item<bool>());
}

TEST_P(Weather, GlobalAttentionLinksAnyTwoGridsAndChecksTheirShapes) {
  nn::AttentionS2 layer(nn::AttentionS2Options(4, {4, 8}, {6, 12}).grid_in("driscoll-healy"));
  layer->to(device());
  const Tensor query = at::randn({1, 4, 6, 12}, device());
  const Tensor key = at::randn({1, 4, 4, 8}, device());
  const Tensor y = layer(query, key, key);
  key.select(2, 0).fill_(1e3);  // the pole, which weighs nothing
  EXPECT_TRUE(close(layer(query, key, key), y, 1e-6, 1e-6));
  EXPECT_EQ(y.sizes(), query.sizes());
  EXPECT_TRUE(fails_with([&] { layer(query, key.mT(), key); }, {"key must be [B, 4, 4, 8]"}));
  EXPECT_TRUE(
      fails_with([] { nn::NeighborhoodAttentionS2(nn::AttentionS2Options(4, {4, 8}, {6, 12})); },
                 {"8 and 12"}));
}

TEST_P(Weather, CrpsSkipsAMissingObservationButNotAMissingMember) {
  const Tensor y = floats({kNan, 1, 1}).unsqueeze(0);
  for (const int64_t members : {1, 3}) {
    const Tensor x = at::full({1, members, 3}, 3.0, device());
    x[0][0][2] = kNan;
    const Tensor scores = ops::pointwise_crps(x.requires_grad_(), y, 0)[0];
    EXPECT_TRUE(holds(scores.slice(0, 0, 2), {0, 2}));
    EXPECT_TRUE(scores[2].isnan().item<bool>());
    EXPECT_EQ(gradient(scores[0], x).select(2, 0).count_nonzero().item<int64_t>(), 0);
  }
  const Tensor field = at::ones({1, 1, 3, 4}, device());
  EXPECT_TRUE(close(nn::crps(3 * field.unsqueeze(1), field, {3, 4}, {}, 5 * field),
                    floats({10}).view({1, 1}), 1e-6, 0));
}

TEST_P(Weather, ScoresDoNotDependOnTheUnit) {
  const Tensor x = at::randn({1, 6, 1, 8, 16}, device());
  const Tensor y = at::randn({1, 1, 8, 16}, device());
  const auto ratios = [&](double unit) {
    const nn::EnsembleScores scores = nn::ensemble_scores(x * unit, y * unit, {8, 16}, 0 * y[0]);
    return at::stack({scores.ssr, scores.acc});
  };
  EXPECT_TRUE(close(ratios(1e-7), ratios(1), 1e-4, 1e-6));
  EXPECT_TRUE(holds(ratios(0), {0, 0}));
}

TEST_P(Weather, NoiseDiffersBetweenModulesAndRestartsAfterANaN) {
  const nn::DiffusionNoiseS2Options options({5, 8}, 1, 1);
  nn::DiffusionNoiseS2 noise(options);
  EXPECT_FALSE(noise->forward().equal(nn::DiffusionNoiseS2(options)->forward()));
  noise->to(device());
  noise->coefficients.fill_(kNan);
  noise->restart();
  EXPECT_TRUE(noise->forward().isfinite().all().item<bool>());
}

TEST_P(Weather, NoiseHasHalfItsVarianceAtThePolesAndResumesFromItsState) {
  const auto options = nn::DiffusionNoiseS2Options({17, 32}, 3000, 1).lmax(17).kT({0.001});
  nn::DiffusionNoiseS2 noise(options);
  nn::DiffusionNoiseS2 resumed(nn::DiffusionNoiseS2Options(options).seed(5));
  noise->to(device());
  resumed->to(device());
  const Tensor variance = noise->forward().square().mean({0, 1, 3});
  EXPECT_NEAR(variance[0].item<double>(), 0.5, 0.06);
  EXPECT_NEAR(variance[8].item<double>(), 1, 0.06);
  EXPECT_EQ(noise->coefficients.size(2), 17);
  train::load_state_dict(*resumed, train::state_dict(*noise));
  EXPECT_TRUE(same(resumed->forward(), noise->forward()));
}

// float32 would round these times to 128 seconds.
TEST_P(Weather, TheSunMovesWithinASecond) {
  const Tensor cosines =
      nn::cos_zenith_angle(longs({1'710'914'400, 1'710'914'401}), floats({0}), floats({0}))
          .flatten();
  EXPECT_NEAR((cosines[1] - cosines[0]).item<double>(), 2 * std::numbers::pi / 86400, 1e-6);
}

TEST_P(Weather, FourCastNet3RunsWithoutASurfaceAndRepeatsUnderCheckpointsAndFromAFile) {
  const ScratchFolder folder;
  models::FourCastNet3 plain(small_fourcastnet3());
  models::FourCastNet3Config config = small_fourcastnet3();
  config.checkpoint_blocks = true;
  models::FourCastNet3 checkpointed(config);
  io::write_safetensors(folder.path() / "a.safetensors", {train::state_dict(*plain)});
  train::load_state_dict(*checkpointed,
                         io::read_safetensors(folder.path() / "a.safetensors").tensors);
  const Tensor x = at::randn({2, 4, 9, 16}, device());
  Tensors slopes;
  for (models::FourCastNet3 network : {plain, checkpointed}) {
    network->to(device());
    const Tensor y = network(x);
    EXPECT_GE(y.select(1, 1).min().item<double>(), 0);
    slopes.push_back(at::view_as_real(
        gradient(y.square(), network->named_parameters()["blocks.0.global_conv.weight"])));
  }
  EXPECT_GT(slopes[0].norm().item<double>(), 0);
  EXPECT_TRUE(close(slopes[1], slopes[0], 1e-5, 1e-6));
}

}  // namespace
}  // namespace offgrid::test
