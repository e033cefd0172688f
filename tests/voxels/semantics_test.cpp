// Inputs that other libraries get wrong, and the errors of the voxel ops and networks.
#include <c10/core/InferenceMode.h>

#include "offgrid/models/point_transformer.h"
#include "offgrid/models/pointnext.h"
#include "offgrid/models/spunet.h"
#include "offgrid/models/voxel_backbone.h"
#include "offgrid/nn/serialized.h"
#include "offgrid/train/autocast.h"

#include "voxels/plain.h"

namespace offgrid::test {
namespace {

class Voxels : public DeviceTest {
 protected:
  static Tensor rows_of(const std::vector<int64_t>& values) {
    return longs(values, at::kInt).view({-1, 4});
  }
  static ops::Sites sites_at(const std::vector<int64_t>& values, int64_t side = 4) {
    return {rows_of(values), {side, side, side}, 1};
  }

  template <class Layer>
  static Layer with_weights(const nn::SparseConvOptions& options,
                            const std::vector<double>& values) {
    Layer layer(nn::SparseConvOptions(options).bias(false));
    layer->to(device());
    layer->weight.detach().copy_(floats(values).view(layer->weight.sizes()));
    return layer;
  }

  static models::PointTransformerV3Config small_transformer() {
    return {.in_channels = 3,
            .stride = {2},
            .enc_depths = {2, 3},
            .enc_channels = {8, 16},
            .enc_num_head = {1, 2},
            .enc_patch_size = {16, 16},
            .dec_depths = {2},
            .dec_channels = {8},
            .dec_num_head = {1},
            .dec_patch_size = {16}};
  }
};

TEST_P(Voxels, ReadAKernelOfOneCellAsSpconvDoes) {
  const ops::SparseTensor x{floats({1, 0}).view({1, 2}), sites_at({0, 0, 0, 0})};
  const nn::SparseConvOptions options(2, 2, 1);
  EXPECT_TRUE(holds(with_weights<nn::SubMConv>(options, {1, 2, 3, 4})(x).features, {1, 2}));
  EXPECT_TRUE(holds(with_weights<nn::SparseConv>(options, {1, 2, 3, 4})(x).features, {1, 2}));
  EXPECT_TRUE(
      holds(with_weights<nn::SparseConv>(nn::SparseConvOptions(options).stride(2), {1, 2, 3, 4})(x)
                .features,
            {1, 3}));
}

TEST_P(Voxels, FindCellsByAFloat32Division) {
  const Tensor points = floats({0.65, 0, 0, 0.35, 0, 0}).view({2, 3});
  const ops::VoxelGrid grid{{0.05, 1, 1}, {0, 0, 0, 1, 1, 1}};
  EXPECT_TRUE(holds(ops::dynamic_voxelize(points, longs({2}), grid).indices.select(1, 3), {7, 12}));
  EXPECT_TRUE(
      holds(ops::point_to_voxel(points, longs({2}), {grid, 9, 9}).indices.select(1, 3), {12, 7}));
  // In float64, they are cells 12 and 6.
  EXPECT_TRUE(
      holds(ops::voxel_grid_sample(points, longs({2}), {0.05}).indices.select(1, 1), {0, 6}));
}

TEST_P(Voxels, KeepTheFirstVoxelsAndPointsOfEachCloud) {
  const Tensor counts = at::tensor({9000, 0, 11'000});
  const Tensor points = at::rand({20'000, 4}) * 1.1;
  points.slice(0, 0, {}, 97).select(1, 1).fill_(kNan);
  const ops::PointToVoxelOptions options{{{0.125, 0.125, 0.125}, {0, 0, 0, 1, 1, 1}}, 300, 5};
  std::map<int64_t, int64_t> voxel_of_cell;
  std::array<int64_t, 2> opened{};
  std::vector<int64_t> ids;
  std::vector<int64_t> stored(600);
  const Tensor expected = at::zeros({600, 5, 4});
  const auto xyz = points.accessor<float, 2>();
  for (int64_t i = 0; i < points.size(0); ++i) {
    const int64_t cloud = i < 9000 ? 0 : 1;
    int64_t cell = cloud;
    for (int a = 0; a < 3; ++a) {
      cell = xyz[i][a] < 1 && cell >= 0 ? 8 * cell + static_cast<int64_t>(8 * xyz[i][a]) : -1;
    }
    if (cell >= 0 && !voxel_of_cell.contains(cell) && opened.at(cloud)++ < 300) {
      voxel_of_cell.emplace(cell, std::ssize(voxel_of_cell));
    }
    ids.push_back(voxel_of_cell.contains(cell) ? voxel_of_cell[cell] : -1);
    if (const int64_t id = ids.back(); id >= 0 && stored[id] < 5) {
      expected[id][stored[id]++] = points[i];
    }
  }
  const ops::CappedVoxels voxels =
      ops::point_to_voxel(points.to(device()), counts.to(device()), options);
  EXPECT_TRUE(same(voxels.voxel_id, at::tensor(ids)));
  EXPECT_TRUE(same(voxels.voxels, expected));
  EXPECT_TRUE(same(ops::voxel_unpool(at::arange(1, 601, voxels.voxel_id.options()), voxels) - 1,
                   voxels.voxel_id));
}

TEST_P(Voxels, DropPointsThatAreNotFinite) {
  const Tensor points =
      floats({kNan, 0, 0, 5, 1, 1, -kInf, 0, 0, 7, 1, 1, 0, kInf, 0}).view({5, 3});
  const ops::SampledVoxels sampled = ops::voxel_grid_sample(points, longs({4, 1}), {1});
  EXPECT_TRUE(holds(sampled.indices, {0, 0, 0, 0, 0, 2, 0, 0}));
  EXPECT_TRUE(holds(sampled.voxel_id, {-1, 0, -1, 1, -1}));
  const ops::PointToVoxelOptions far{{{1, 1, 1}, {50, 50, 50, 60, 60, 60}}, 5, 5};
  for (const int64_t rows : {0, 5}) {
    const ops::CappedVoxels none =
        ops::point_to_voxel(points.slice(0, 0, rows), longs({rows}), far);
    EXPECT_EQ(none.mean().sizes(), at::IntArrayRef({0, 3}));
    EXPECT_TRUE(same(ops::voxel_unpool(none.mean(), none), at::zeros({rows, 3})));
  }
  EXPECT_EQ(ops::voxel_grid_sample(points.slice(0, 0, 0), longs({0}), {1}).pick.numel(), 0);
  EXPECT_TRUE(fails_with([&] { ops::dynamic_voxelize(points, longs({2, 2}), far.grid); },
                         {"add up to 4", "5 rows"}));
  EXPECT_TRUE(fails_with([&] { ops::dynamic_voxelize(points, longs({6, -1}), far.grid); },
                         {"negative count -1"}));
  EXPECT_TRUE(fails_with([&] { ops::voxel_grid_sample(points, longs({5}), {1e-12}); },
                         {"may span 2^31 cells"}));
}

TEST_P(Voxels, PickEachPointOfAVoxelInTurnOrAtRandom) {
  const Tensor points = at::rand({3, 3}, device());
  std::set<int64_t> drawn;
  for (int64_t part = 0; part < 40; ++part) {
    EXPECT_TRUE(holds(ops::voxel_grid_sample(points, longs({3}), {2, part}).pick,
                      {static_cast<double>(part % 3)}));
    drawn.insert(ops::voxel_grid_sample(points, longs({3}), {2}).pick.item<int64_t>());
  }
  EXPECT_EQ(drawn.size(), 3);
}

TEST_P(Voxels, PoolOnlyTheInputsThatExist) {
  const ops::Sites sites = sites_at({0, 0, 0, 1, 0, 0, 0, 0});
  const Tensor x = floats({-1, 3, kNan, -2, 3, 1}).view({2, 3}).requires_grad_();
  const Tensor y = nn::SparseMaxPool(2)->forward({x, sites}).features;
  EXPECT_TRUE(holds(y, {-1, 3, kNan}));
  EXPECT_TRUE(holds(gradient(y, x), {1, 0, 1, 0, 1, 0}));  // row 1 has the first offset
}

TEST_P(Voxels, RefuseBadSitesByRow) {
  const auto refuses = [](const std::vector<int64_t>& values, const Names& words) {
    EXPECT_TRUE(fails_with([&] { sites_at(values); }, words));
    EXPECT_TRUE(fails_with(
        [&] {
          const ops::Sites sites = ops::Sites::enqueue(rows_of(values), {4, 4, 4}, 1);
          const ops::SparseTensor x{at::ones({sites.rows(), 1}, device()), sites};
          static_cast<void>(x.dense());
          ops::sparse_conv(x, at::ones({1, 3, 3, 3, 1}, device()), {}, sites.submanifold_map(3));
        },
        words));
  };
  refuses({0, 1, 2, 3, 0, 0, 0, 0, 0, 1, 2, 3}, {"row 2", "repeats the site of row 0"});
  refuses({0, 1, 1, 1, 0, 1, 1, 1}, {"row 1", "repeats"});
  refuses({0, 1, 1, 1, 0, 2, -1, 0}, {"row 1", "outside the shape", "-1"});
  refuses({0, 1, 1, 4}, {"row 0", "coordinate 4 is not in [0, 4)"});
  refuses({0, 1, 1, 1, 1, 1, 1, 1}, {"row 1", "cloud 1"});
  EXPECT_TRUE(fails_with([] { ops::Sites(rows_of({0, 0, 0, 0}), {1 << 21, 1 << 21, 1 << 21}, 2); },
                         {"2^63 cells"}));
}

TEST_P(Voxels, KeepFarSitesApartInHugeGrids) {
  for (const int64_t side : {2048, 1 << 21}) {
    const int64_t last = side - 1;
    const ops::Sites sites = sites_at({0, last, last, last, 0, 0, 0, 0, 0, 1024, 0,        1,
                                       0, 0,    0,    last, 0, 0, 1, 0, 0, last, last - 1, last},
                                      side);
    EXPECT_TRUE(holds((sites.submanifold_map(3).neighbours() >= 0).sum(0), {2, 2, 1, 1, 2, 2}));
    EXPECT_EQ(sites.strided_map({2, 2}).output().rows(), 4);
  }
}

TEST_P(Voxels, TieAMapToItsSites) {
  const ops::Sites first = sites_at({0, 0, 0, 0, 0, 0, 0, 1});
  const ops::SparseTensor other{at::ones({2, 1}, device()), sites_at({0, 0, 0, 0, 0, 3, 3, 3})};
  const Tensor weight = at::ones({1, 3, 3, 3, 1}, device());
  EXPECT_TRUE(fails_with([&] { ops::sparse_conv(other, weight, {}, first.submanifold_map(3)); },
                         {"sparse_conv: the map was built on other sites"}));
  EXPECT_EQ(&first.submanifold_map(3).data(), &first.submanifold_map({3, 3, 3}).data());
  const ops::KernelMap strided = first.strided_map({2, 2});
  EXPECT_TRUE(first.strided_map({2, 2}).output().is_same(strided.output()));

  // Sites do not depend on the tensors that went in or came out.
  const Tensor indices = rows_of({0, 0, 0, 0, 0, 0, 0, 1});
  const ops::Sites sites(indices, {4, 4, 4}, 1);
  indices.fill_(9);
  sites.indices().fill_(9);
  EXPECT_TRUE(same(sites.indices(), first.indices()));
}

TEST_P(Voxels, RefuseLayersThatWouldIgnoreTheirOptions) {
  EXPECT_TRUE(fails_with([] { nn::SubMConv(nn::SparseConvOptions(1, 1, 3).stride(2)); },
                         {"stride must be 1"}));
  EXPECT_TRUE(fails_with([] { nn::SubMConv(1, 1, 2); }, {"must be odd"}));
  EXPECT_TRUE(fails_with([] { nn::SparseInverseConv(1, 1, 1); }, {"more than one cell"}));
  EXPECT_TRUE(fails_with([] { nn::SparseConv(nn::SparseConvOptions(1, 1, 1).padding(1)); },
                         {"padding must be 0"}));
  EXPECT_TRUE(
      fails_with([] { models::VoxelBackbone8x(models::VoxelBackbone8xConfig{3, {8, 8, 23}}); },
                 {"24 cells high"}));
  const ops::SparseTensor x{at::ones({1, 1}, device()), sites_at({0, 1, 1, 1})};
  EXPECT_TRUE(
      fails_with([&] { nn::SparseBatchNorm(1)(x); }, {"SparseBatchNorm", "more than one site"}));
  EXPECT_TRUE(
      fails_with([&] { nn::SparseInverseConv(1, 1, 2)(x); }, {"were not made by a SparseConv"}));
  EXPECT_TRUE(fails_with([&] { nn::SparseInverseConv(1, 1, 3)(nn::SparseMaxPool(2)(x)); },
                         {"had [2, 2, 2]"}));
  EXPECT_TRUE(fails_with([&] { nn::SparseMaxPool(5)(x); }, {"spans 5 cells"}));
}

// In float16, 2048 + 1 is 2048.
TEST_P(Voxels, SumHalvesInFloat32) {
  const ops::Sites sites(plain::random_sites(27, 1, {3, 3, 3}).to(device()), {3, 3, 3}, 1);
  const auto options = at::device(device()).dtype(at::kHalf);
  const Tensor x = at::ones({27, 128}, options);
  const Tensor weight = at::full({8, 3, 3, 3, 128}, 0x1p-8, options);
  weight.select(1, 0).select(1, 0).select(1, 0).fill_(16);
  EXPECT_TRUE(holds(
      ops::sparse_conv({x, sites}, weight, {}, sites.strided_map({3})).features.narrow(1, 0, 1),
      {2060}));
}

TEST_P(Voxels, FollowTheCurves) {
  for (const auto& [depth, code] : {std::pair(2, 22), std::pair(3, 48), std::pair(4, 36)}) {
    EXPECT_TRUE(
        holds(ops::serialize(rows_of({0, 1, 2, 3}), {.curves = {"hilbert"}, .depth = depth}).code,
              {1.0 * code}));
  }
  EXPECT_EQ(ops::serialize(rows_of({0, 30, 0, 0})).depth, 5);
  EXPECT_EQ(ops::serialize(rows_of({0, 0, 31, 0})).depth, 6);
  EXPECT_EQ(ops::serialize(rows_of({0, 0, 31, 0}), {.depth = 5}).depth, 5);
  const ops::Serialization deepest =
      ops::serialize(rows_of({3, 65535, 65535, 65535}), {.curves = {"z"}, .depth = 16});
  EXPECT_EQ(deepest.code.item<int64_t>(), (int64_t{4} << 48) - 1);
  EXPECT_TRUE(fails_with([] { ops::serialize(rows_of({0, 0, 0, 0, 0, 0, 32, 0}), {.depth = 5}); },
                         {"row 1", "32"}));
  EXPECT_TRUE(fails_with([] { ops::serialize(rows_of({0, 65535, 0, 0})); },
                         {"depth must be 0 to 16", "65535"}));
  EXPECT_TRUE(fails_with([] { ops::serialize(rows_of({0, 0, 0, 0}), {.curves = {"peano"}}); },
                         {"'peano'"}));

  // Each step of Hilbert's curve goes to a neighbour.
  const Tensor cube = plain::random_sites(512, 1, {8, 8, 8}).to(device());
  const Tensor order = ops::serialize(cube, {.curves = {"hilbert-trans"}, .depth = 3}).order[0];
  EXPECT_TRUE(cube.index_select(0, order).diff(1, 0).abs().sum(1).eq(1).all().item<bool>());
}

TEST_P(Voxels, PadOnlyTheCloudsThatExceedAPatch) {
  const ops::PatchPadding padding = ops::patch_padding(longs({6, 0, 2}), 4);
  EXPECT_TRUE(holds(padding.pad, {0, 1, 2, 3, 4, 5, 2, 3, 6, 7}));
  EXPECT_TRUE(holds(padding.unpad, {0, 1, 2, 3, 4, 5, 8, 9}));
  EXPECT_TRUE(holds(padding.cu_seqlens, {0, 4, 8, 10}));
}

TEST_P(Voxels, GiveACloudTheSameFeaturesInAnyBatchAndOrder) {
  models::PointTransformerV3Config config = small_transformer();
  config.depth = 4;
  models::PointTransformerV3 network(config);
  network->to(device());
  network->eval();
  const Tensor indices = plain::random_sites(90, 1, {9, 9, 9}).to(device());
  const Tensor x = at::randn({93, 3}, device());
  const Tensor alone = network(x.slice(0, 0, 90), indices);
  EXPECT_TRUE(same(network(x.slice(0, 0, 90), indices), alone));
  const Tensor order = at::randperm(93, at::device(device()).dtype(at::kLong));
  const Tensor batch = at::cat({indices, rows_of({2, 0, 0, 0, 2, 0, 1, 0, 2, 5, 5, 5})});
  const Tensor beside = network(x.index({order}), batch.index({order})).index({order.argsort()});
  EXPECT_TRUE(close(beside.slice(0, 0, 90), alone, 1e-4, 1e-4));

  config.drop_path = 0;
  models::PointTransformerV3 shuffling(config);
  shuffling->to(device());
  EXPECT_FALSE(close(shuffling(x, batch), shuffling(x, batch), 1e-4, 1e-4));
  config.dec_patch_size = {32};
  EXPECT_TRUE(
      fails_with([&] { models::PointTransformerV3{config}; }, {"dec_patch_size [32] must repeat"}));
}

TEST_P(Voxels, TrainAndCloneTheNetworksUnderAutocast) {
  const Tensor indices = plain::random_sites(400, 2, {40, 12, 12}).to(device());
  const Tensor x = at::randn({400, 3}, device());
  const auto check = [&](const auto& network, const auto& forward) {
    network->to(device());
    {
      const train::AutocastGuard autocast(device().type(), at::kBFloat16);
      forward(*network).to(at::kFloat).square().mean().backward();
    }
    for (const auto& parameter : network->named_parameters()) {
      EXPECT_TRUE(parameter->grad().defined() &&
                  parameter->grad().isfinite().all().template item<bool>())
          << parameter.key();
    }
    network->eval();
    const auto copy = std::dynamic_pointer_cast<std::decay_t<decltype(*network)>>(network->clone());
    copy->eval();
    const c10::InferenceMode inference;
    EXPECT_TRUE(same(forward(*copy), forward(*network)));
  };
  const auto on_sites = [&](auto& network) { return network.forward(x, indices); };
  check(models::SpUNet(models::SpUNetConfig{3, 5, 8, {8, 16, 16, 8}, {1, 2, 1, 1}}).ptr(),
        on_sites);
  check(models::PointTransformerSegmenter(5, small_transformer()).ptr(), on_sites);
  check(models::VoxelBackbone8x(models::VoxelBackbone8xConfig{3, {12, 12, 40}}).ptr(),
        [&](auto& network) { return network.forward(x, indices, 2).encoded.dense(); });
  check(
      models::PointNext(models::PointNextConfig{3, 5, 8, {2, 1, 3}, {1, 2, 4}}).ptr(),
      [&](auto& network) { return network.forward(x.view({2, 200, 3}) / 8, x.view({2, 3, 200})); });
}

OFFGRID_ON_EACH_DEVICE(Voxels);

TEST(VoxelNetworks, HaveThePublishedSizes) {
  const auto tenths_of_millions = [](const torch::nn::Module& network) {
    int64_t count = 0;
    for (const Tensor& parameter : network.parameters()) {
      count += parameter.numel();
    }
    return (count + 50'000) / 100'000;
  };
  EXPECT_EQ(tenths_of_millions(*models::SpUNet(models::SpUNetConfig{6, 20})), 392);
  EXPECT_EQ(tenths_of_millions(*models::PointTransformerSegmenter(20)), 462);
  EXPECT_EQ(tenths_of_millions(*models::PointNext(models::PointNextConfig{4, 13})), 8);
  EXPECT_EQ(tenths_of_millions(*models::PointNext(models::PointNextConfig::xl(4, 13))), 416);
}

}  // namespace
}  // namespace offgrid::test
