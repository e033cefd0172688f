// Point layers on clouds with holes: points that are not finite, whose features are not either.
#include <algorithm>

#include <torch/csrc/autograd/autograd.h>

#include "offgrid/offgrid.h"

#include "support/testing.h"

namespace offgrid::test {
namespace {

class Holes : public DeviceTest {
 protected:
  // Two clouds, with and without holes at the start, in the middle and at the end.
  struct Scan {
    Tensor xyz;
    Tensor features;
    Tensor kept;

    Scan(int64_t points, int64_t channels)
        : xyz(at::rand({2, points, 3})), features(at::randn({2, channels, points})) {
      const Tensor holes = at::tensor({int64_t{0}, points / 2, points - 1});
      xyz.index_fill_(1, holes, kNan).select(1, points / 2).copy_(at::tensor({0.5, kInf, 0.5}));
      features.index_fill_(2, holes, kNan);
      kept = xyz[0].isfinite().all(1).nonzero().flatten().to(device());
      xyz = xyz.to(device());
      features = features.to(device()).requires_grad_();
    }

    [[nodiscard]] Tensor clean_xyz() const { return xyz.index_select(1, kept); }
    [[nodiscard]] Tensor clean_features() const { return features.index_select(2, kept); }
  };

  static Tensor as_rows(const Tensor& features) { return features.transpose(1, 2).flatten(0, 1); }

  // The result, and the gradients of the features and the parameters.
  static Tensor outcome(const torch::nn::Module& module, const Tensor& y, const Tensor& features) {
    Tensors leaves = module.parameters();
    leaves.push_back(features);
    Tensors parts{y.flatten()};
    for (const Tensor& gradient : torch::autograd::grad({y.square().sum()}, leaves)) {
      parts.push_back(gradient.flatten());
    }
    return at::cat(parts);
  }

  static testing::AssertionResult stays_finite(const torch::nn::Module& module, const Tensor& y,
                                               const Tensor& features) {
    Tensors all = module.buffers();
    all.push_back(outcome(module, y, features));
    const bool is_finite = std::ranges::all_of(
        all, [](const Tensor& tensor) { return tensor.isfinite().all().item<bool>(); });
    return is_finite ? testing::AssertionSuccess()
                     : testing::AssertionFailure() << "not finite: " << module;
  }
};

TEST_P(Holes, SetAbstractionActsAsIfTheyWereNotThere) {
  using Options = nn::SetAbstractionOptions;
  // Narrow and wide features, fused and not, and more centres than finite points.
  for (const auto& [channels, width] : {std::pair{2, 8}, {20, 8}, {20, 260}}) {
    const Options base(40, {{0.4, 6, {channels, width, 8}}});
    for (const Options& options : {base, Options(base).npoint(9), Options(base).use_knn(true),
                                   Options::global({channels, width}).bn(false)}) {
      const Scan scan(40, channels);
      nn::SetAbstraction layer(options);
      layer->to(device());
      const auto [centres, y] = layer(scan.xyz, scan.features);
      const auto [clean_centres, clean_y] = layer(scan.clean_xyz(), scan.clean_features());
      const Tensor expected = outcome(*layer, clean_y, scan.features);
      EXPECT_TRUE(close(outcome(*layer, y, scan.features), expected, 1e-3, 1e-3)) << channels;
      if (!options.group_all()) {
        EXPECT_TRUE(same(centres, clean_centres));
        const Tensor stacked = std::get<1>(layer->forward_stacked(
            scan.xyz.flatten(0, 1), longs({40, 40}), {}, {}, as_rows(scan.features)));
        EXPECT_TRUE(close(stacked, as_rows(y), 1e-3, 1e-3));
        EXPECT_TRUE(stays_finite(*layer, stacked, scan.features));
      }
    }
  }
}

// The centres include holes, and points whose balls are empty.
TEST_P(Holes, GroupToZerosWhereTheyFillSpareSlots) {
  for (const bool use_knn : {false, true}) {
    for (const int64_t channels : {2, 20}) {
      const Scan scan(8, channels);
      const Tensor centres = at::cat({scan.xyz, scan.xyz.slice(1, 1, 2) + 9}, 1);
      nn::SetAbstraction layer(
          nn::SetAbstractionOptions(0, {{0.4, 6, {channels, 8}}}).use_knn(use_knn));
      layer->to(device());
      const Tensor grouped = layer->groupers[0](scan.xyz, centres, scan.features);
      EXPECT_EQ(grouped.select(2, 0).count_nonzero().item<int64_t>(), 0);
      const Tensor y = std::get<1>(layer(scan.xyz, scan.features, centres));
      EXPECT_TRUE(close(y, layer->mlps[0](grouped).amax(3), 1e-4, 1e-4));
      EXPECT_TRUE(stays_finite(*layer, y, scan.features));
    }
  }
}

TEST_P(Holes, PropagateNoFeatures) {
  const Scan scan(24, 5);
  nn::FeaturePropagation layer(nn::SharedMlpOptions({10, 8}).bn(false));
  layer->to(device());
  const Tensor y = layer(scan.xyz, scan.xyz, scan.features, scan.features);
  const Tensor clean =
      layer(scan.clean_xyz(), scan.clean_xyz(), scan.clean_features(), scan.clean_features());
  EXPECT_TRUE(
      close(y.select(2, 0), layer->mlp->convolutions[0]->bias.relu().expand({2, -1}), 1e-6, 1e-6));
  EXPECT_TRUE(close(outcome(*layer, y.index_select(2, scan.kept), scan.features),
                    outcome(*layer, clean, scan.features), 1e-4, 1e-4));

  const Tensor again = layer(scan.xyz, scan.xyz, scan.features, scan.features);
  EXPECT_TRUE(stays_finite(*layer, gradient(again.square(), scan.features, /*create_graph=*/true),
                           scan.features));
}

// Among them is a cloud of nothing but holes.
TEST_P(Holes, LeaveWholeNetworksFinite) {
  for (const bool has_blank_cloud : {false, true}) {
    const Scan scan(100, 2);
    if (has_blank_cloud) {
      scan.xyz[1].fill_(kNan);
    }
    nn::PointNet2Classifier classifier(nn::PointNet2ClassifierOptions(3).in_channels(2));
    nn::PointNet2Segmenter segmenter(nn::PointNet2SegmenterOptions(3).in_channels(2));
    classifier->to(device());
    segmenter->to(device());
    EXPECT_TRUE(stays_finite(*classifier, classifier(scan.xyz, scan.features), scan.features));
    const Tensor logits =
        has_blank_cloud ? segmenter(scan.xyz, scan.features)
                        : segmenter->forward_stacked(scan.xyz.flatten(0, 1), longs({100, 100}),
                                                     as_rows(scan.features));
    EXPECT_TRUE(stays_finite(*segmenter, logits, scan.features));
  }
}

// A diverged network must still show.
TEST_P(Holes, DoNotHideTheNanOfAFinitePoint) {
  const Scan scan(24, 20);
  scan.features.detach().select(2, 1).fill_(kNan);
  nn::FeaturePropagation layer(nn::SharedMlpOptions({40, 8}).bn(false));
  layer->to(device());
  EXPECT_TRUE(layer(scan.xyz, scan.xyz, scan.features, scan.features)
                  .select(2, 1)
                  .isnan()
                  .all()
                  .item<bool>());
}

OFFGRID_ON_EACH_DEVICE(Holes);

}  // namespace
}  // namespace offgrid::test
