#include <sstream>

#include <torch/nn/modules/container/sequential.h>
#include <torch/utils.h>

#include "offgrid/offgrid.h"

#include "support/testing.h"

namespace offgrid::test {
namespace {

class PointModules : public DeviceTest {
 protected:
  static Tensor cloud(int64_t clouds, int64_t points) {
    return at::rand({clouds, points, 3}).to(device());
  }
  static Tensor as_rows(const Tensor& features) { return features.transpose(1, 2).flatten(0, 1); }

  static int64_t parameter_count(const torch::nn::Module& module) {
    int64_t count = 0;
    for (const Tensor& parameter : module.parameters()) {
      count += parameter.numel();
    }
    return count;
  }

  static void expect_gradients(const torch::nn::Module& module, const Tensor& y) {
    (y * at::randn_like(y)).sum().backward();
    for (const auto& item : module.named_parameters()) {
      ASSERT_TRUE(item.value().grad().defined()) << item.key();
      EXPECT_TRUE(item.value().grad().isfinite().all().item<bool>()) << item.key();
    }
  }
};

TEST_P(PointModules, SetAbstractionEqualsItsPartsRunOneByOne) {
  const Tensor xyz = cloud(2, 60);
  const Tensor centres = cloud(2, 9) * 2;
  const Tensor features = at::randn({2, 4, 60}).to(device());
  const nn::SetAbstractionOptions base(0, {{0.4, 6, {4, 16, 8}}});
  using Options = nn::SetAbstractionOptions;
  for (const Options& options :
       {base, Options(base).use_knn(true), Options(base).normalize_xyz(true).zero_empty(true),
        Options(base).bn(false)}) {
    nn::SetAbstraction layer(options);
    layer->to(device());
    nn::SetAbstraction copy(std::dynamic_pointer_cast<nn::SetAbstractionImpl>(layer->clone()));
    const Tensor parts = copy->mlps[0](copy->groupers[0](xyz, centres, features)).amax(3);
    EXPECT_TRUE(close(std::get<1>(layer(xyz, features, centres)), parts, 1e-4, 1e-5));
    for (const auto& item : layer->named_buffers()) {
      EXPECT_TRUE(close(item.value(), copy->named_buffers()[item.key()], 1e-5, 1e-6)) << item.key();
    }
    const Tensor stacked = std::get<1>(layer->forward_stacked(xyz.flatten(0, 1), longs({60, 60}),
                                                              centres.flatten(0, 1), longs({9, 9}),
                                                              as_rows(features)));
    // Only what fills an empty ball differs between the layouts.
    EXPECT_EQ(static_cast<bool>(close(stacked, as_rows(parts), 1e-4, 1e-5)),
              options.use_knn() || options.zero_empty());
  }
}

TEST_P(PointModules, CountBatchesInAnyDtype) {
  nn::SharedMlp mlp(nn::SharedMlpOptions({3, 4}));
  mlp->to(device());
  mlp(at::randn({2, 3, 5}, device()));
  mlp->to(at::kDouble);
  const Tensor x = at::randn({2, 3, 5}, at::kDouble).to(device());
  mlp(x);
  mlp->eval();
  mlp(x);
  EXPECT_TRUE(holds(mlp->named_buffers()["1.num_batches_tracked"], {2}));
}

TEST_P(PointModules, StartsWeightsAsThePeerDoes) {
  const auto deviation = [](const nn::SetAbstractionOptions& options) {
    return nn::SetAbstraction(options)->mlps[0]->convolutions[0]->weight.std().item<double>();
  };
  EXPECT_NEAR(deviation({4, {{1, 2, {97, 200}}}}), std::sqrt(1.0 / 300), 2e-3);
  EXPECT_NEAR(deviation(nn::SetAbstractionOptions::stacked({{1, 2, {97, 200}}})),
              std::sqrt(2.0 / 100), 4e-3);
}

TEST_P(PointModules, WorkInSequentialAndPrintThemselves) {
  torch::nn::Sequential chain(nn::GroupAll(), nn::SharedMlp(nn::SharedMlpOptions({3, 5})));
  chain->to(device());
  EXPECT_EQ(chain->forward(cloud(2, 7)).sizes(), at::IntArrayRef({2, 5, 1, 7}));
  const std::string text =
      c10::str(*nn::SetAbstraction(nn::SetAbstractionOptions(4, {{0.5, 2, {0, 8}}})));
  EXPECT_NE(text.find("SetAbstraction(npoint=4"), std::string::npos) << text;
  EXPECT_NE(text.find("QueryAndGroup(radius=0.5, nsample=2"), std::string::npos) << text;
}

TEST_P(PointModules, ExplainBadArguments) {
  const Tensor xyz = cloud(1, 5);
  EXPECT_TRUE(fails_with(
      [&] { nn::QueryAndGroup(nn::QueryAndGroupOptions(1, 2).use_xyz(false))(xyz, xyz); },
      {"without use_xyz there must be features"}));
  EXPECT_TRUE(
      fails_with([&] { nn::QueryAndGroup(1, 2)(xyz, xyz, xyz); }, {"5 points", "[1, 5, 3]"}));
  EXPECT_TRUE(
      fails_with([] { nn::SetAbstraction(nn::SetAbstractionOptions(4, {{-1, 2, {0, 8}}})); },
                 {"radius must be positive"}));
  EXPECT_TRUE(fails_with([] { nn::SetAbstraction(nn::SetAbstractionOptions(4, {{1, 2, {8}}})); },
                         {"mlp must be", "[8]"}));
  nn::SetAbstraction layer(nn::SetAbstractionOptions(4, {{1, 2, {2, 8}}}));
  layer->to(device());
  EXPECT_TRUE(fails_with([&] { layer(xyz); }, {"gets 3 channels", "[8, 5, 1, 1]"}));
  nn::FeaturePropagation up(nn::SharedMlpOptions({5, 8}));
  EXPECT_TRUE(fails_with([&] { up(xyz, xyz, Tensor(), xyz); },
                         {"known_features must be those of 5 points"}));
}

TEST_P(PointModules, NetworksHaveThePapersSizes) {
  const auto millions = [](const torch::nn::Module& module) {
    return static_cast<double>(parameter_count(module)) / 1e6;
  };
  EXPECT_NEAR(millions(*nn::PointNet2Classifier(40)), 1.5, 0.05);
  EXPECT_NEAR(
      millions(*nn::PointNet2Classifier(nn::PointNet2ClassifierOptions(40).multi_scale(true))), 1.7,
      0.05);
  EXPECT_NEAR(millions(*nn::PointNet2Segmenter(21)), 1.0, 0.05);
}

TEST_P(PointModules, ClassifierTakesBothLayouts) {
  for (const bool multi_scale : {false, true}) {
    nn::PointNet2Classifier network(
        nn::PointNet2ClassifierOptions(5).in_channels(2).multi_scale(multi_scale));
    network->to(device());
    const Tensor xyz = cloud(2, 600);
    const Tensor features = at::randn({2, 2, 600}).to(device());
    expect_gradients(*network, network(xyz, features));
    network->eval();
    const at::NoGradGuard no_grad;
    const Tensor logits = network(xyz, features);
    EXPECT_EQ(logits.sizes(), at::IntArrayRef({2, 5}));
    EXPECT_TRUE(
        close(network->forward_stacked(xyz.flatten(0, 1), longs({600, 600}), as_rows(features)),
              logits, 1e-4, 1e-5));

    // The paper samples again at the second level.
    const auto [first, low] = network->levels[0](xyz, features);
    const auto [second, high] = network->levels[1](first, low);
    EXPECT_TRUE(
        close(network->head->forward(std::get<1>(network->levels[2](second, high)).squeeze(2)),
              logits, 1e-5, 1e-6));
  }
}

TEST_P(PointModules, SegmenterTakesBothLayouts) {
  nn::PointNet2Segmenter network(nn::PointNet2SegmenterOptions(5).in_channels(1));
  network->to(device());
  const Tensor xyz = cloud(2, 1200);
  const Tensor heights = xyz.transpose(1, 2).slice(1, 2);
  expect_gradients(
      *network, network->forward_stacked(xyz.flatten(0, 1), longs({2100, 300}), as_rows(heights)));
  network->eval();
  const at::NoGradGuard no_grad;
  const Tensor logits = network(xyz, heights);
  EXPECT_EQ(logits.sizes(), at::IntArrayRef({2, 5, 1200}));
  EXPECT_TRUE(
      close(network->forward_stacked(xyz.flatten(0, 1), longs({1200, 1200}), as_rows(heights)),
            as_rows(logits), 1e-4, 1e-5));
}

OFFGRID_ON_EACH_DEVICE(PointModules);

}  // namespace
}  // namespace offgrid::test
