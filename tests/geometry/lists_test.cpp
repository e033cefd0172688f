// Radius graphs, nearest-neighbour graphs and periodic lists, against searches of all pairs.
#include "offgrid/offgrid.h"

#include "geometry/plain.h"

namespace offgrid::test {
namespace {

class NearPairs : public DeviceTest {
 protected:
  static Tensor points(int64_t rows, int64_t dimensions) {
    return at::rand({rows, dimensions}, at::kDouble).to(device());
  }
  static Tensor sets(int64_t rows, int64_t count) {
    return std::get<0>(at::randint(count, {rows}, at::kLong).sort()).to(device());
  }
};

TEST_P(NearPairs, HaveNoCapUnlessOneIsGiven) {
  const Tensor x = points(40, 3);
  EXPECT_EQ(ops::radius_graph(x, 2).size(1), 1560);
  EXPECT_EQ(ops::radius_graph(x, 2, {}, {.max_num_neighbors = 32}).size(1), 40 * 32);
  EXPECT_EQ(ops::radius_graph(x, 2, {}, {.max_num_neighbors = 0}).size(1), 0);
}

// Some centres need one round of slots, and some three.
TEST_P(NearPairs, MatchAllPairsForAnyDegreeAndDimension) {
  for (const int64_t dimensions : {1, 2, 3, 4, 37}) {
    const Tensor x = points(700, dimensions) * at::where(points(700, 1) < 0.7, 0.05, 1.0);
    const Tensor y = points(90, dimensions) * at::where(points(90, 1) < 0.5, 0.05, 1.0);
    const Tensor batch_x = (at::arange(700, x.options()) >= 600) * 2;  // set 1 has no points
    const Tensor batch_y = sets(90, 4);
    for (const int64_t most : {5, 100, 1 << 30}) {
      SCOPED_TRACE(c10::str(dimensions, " dimensions, at most ", most));
      EXPECT_TRUE(same(ops::radius(x, y, 0.2, batch_x, batch_y, {most}),
                       plain::near_pairs(x, y, batch_x, batch_y, {0.2, most})));
      EXPECT_TRUE(same(ops::radius_graph(x, 0.2, batch_x, {.max_num_neighbors = most}).flip(0),
                       plain::near_pairs(x, x, batch_x, batch_x, {0.2, most, true})));
      EXPECT_TRUE(same(ops::knn(x, y, most, batch_x, batch_y),
                       plain::near_pairs(x, y, batch_x, batch_y, {.most = most})));
    }
  }
}

TEST_P(NearPairs, GiveEqualPointsExactlyKEdges) {
  for (const int64_t dimensions : {3, 6}) {
    EXPECT_TRUE(
        holds(ops::knn_graph(at::ones({4, dimensions}, device()), 1), {1, 0, 0, 0, 0, 1, 2, 3}));
  }
}

TEST_P(NearPairs, AreStrictAndLeaveOutHoles) {
  for (const int64_t dimensions : {3, 5}) {
    const Tensor x =
        at::constant_pad_nd(floats({0, 1, kNan, 1.5, kInf}).unsqueeze(1), {0, dimensions - 1});
    EXPECT_TRUE(holds(ops::radius_graph(x, 1), {3, 1, 1, 3}));
    EXPECT_TRUE(holds(ops::knn_graph(x, 1), {1, 3, 1, 0, 1, 3}));
  }
}

TEST_P(NearPairs, RankFeaturesFarFromTheOrigin) {
  const Tensor x = (300 + points(200, 16) / 10).to(at::kFloat);
  EXPECT_TRUE(same(ops::knn_graph(x, 5).flip(0),
                   plain::near_pairs(x, x, {}, {}, {.most = 5, .drops_loops = true})));
}

// On CUDA, a block takes more centres as there are more.
TEST_P(NearPairs, RankFeaturesForFewAndManyCentres) {
  for (const auto& [centres, dimensions] : {std::pair(101, 77), {5001, 11}, {20'001, 5}}) {
    const Tensor x = points(centres < 1000 ? 700 : 150, dimensions);
    const Tensor y = points(centres, dimensions);
    EXPECT_TRUE(same(ops::knn(x, y, 35), plain::near_pairs(x, y, {}, {}, {.most = 35})));
  }
}

// Some sets are too small to fill the slots, and there are more than a block has threads.
TEST_P(NearPairs, KeepToEachOfManySmallSets) {
  const Tensor batch = sets(2100, 1100);
  for (const int64_t dimensions : {3, 4}) {
    const Tensor x = points(2100, dimensions);
    EXPECT_TRUE(same(ops::knn_graph(x, 2, batch).flip(0),
                     plain::near_pairs(x, x, batch, batch, {.most = 2, .drops_loops = true})));
    EXPECT_TRUE(same(ops::radius_graph(x, 0.7, batch, {.max_num_neighbors = 2}).flip(0),
                     plain::near_pairs(x, x, batch, batch, {0.7, 2, true})));
  }
}

TEST_P(NearPairs, PutZeroVectorsAtRightAnglesToAll) {
  const Tensor x = floats({-1, 0, 0, 0, 1, 3}).view({3, 2});
  EXPECT_TRUE(
      holds(ops::knn(x, floats({2, 0}).view({1, 2}), 3, {}, {}, {.cosine = true})[1], {2, 1, 0}));
}

TEST_P(NearPairs, RefuseAnUnsortedBatch) {
  const Tensor x = points(4, 5);
  const Tensor batch = longs({0, 1, 0, 1});
  EXPECT_TRUE(fails_with([&] { ops::knn(x, x, 1, longs({0, 0, 1, 1}), batch); },
                         {"knn", "batch_y", "not sorted"}));
  EXPECT_TRUE(fails_with([&] { ops::knn(x, x, 1, batch); }, {"both batch_x and batch_y"}));
}

OFFGRID_ON_EACH_DEVICE(NearPairs);

class NeighborLists : public DeviceTest {
 protected:
  static Tensor on_device(const Tensor& tensor) {
    return tensor.defined() ? tensor.to(device()) : tensor;
  }

  // The list, and the plan that a sort would have given.
  static void expect_right(const Tensor& pos, double cutoff, const Tensor& cell, const Tensor& pbc,
                           const Tensor& batch, int64_t reach) {
    const ops::NeighborList list = ops::neighbor_list(on_device(pos), cutoff, on_device(cell),
                                                      on_device(pbc), on_device(batch));
    const Tensors expected = plain::neighbor_list(pos, cutoff, cell, pbc, batch, reach);
    ASSERT_GT(expected[0].size(1), 0);
    ASSERT_TRUE(same(list.edge_index, expected[0]));
    EXPECT_TRUE(same(list.shifts, expected[1]));
    EXPECT_TRUE(same(list.plan.edge_index(), expected[0]));
    EXPECT_TRUE(same(list.plan.by_source().permutation().value_or(Tensor()),
                     expected[0][0].argsort(/*stable=*/true)));
  }
};

TEST_P(NeighborLists, MatchAllPairsInRandomCells) {
  for (int pattern = 0; pattern < 16; ++pattern) {
    SCOPED_TRACE(pattern);
    const Tensor pbc = at::tensor({pattern & 1, pattern & 2, pattern & 4}).ne(0).unsqueeze(0);
    const double side = pattern < 8 ? 2.5 : 9;
    const Tensor cell = side * (at::eye(3) + 0.3 * (at::rand({1, 3, 3}) - 0.5));
    const Tensor away = at::randint(-50, 50, {pattern < 8 ? 12 : 150, 3}, at::kFloat) * pbc;
    const Tensor pos = (at::rand_like(away) + away).mm(cell[0]);
    expect_right(pos, 3, at::where(pbc.unsqueeze(2), cell, kNan), pbc, {}, pattern < 8 ? 3 : 1);
  }
}

// On CUDA, the size of a team depends on the number of atoms.
TEST_P(NeighborLists, AgreeWithTheCpuOnManyAtoms) {
  if (!device().is_cuda()) {
    GTEST_SKIP() << "it would compare the CPU with itself";
  }
  for (const auto& [atoms, cutoff] : {std::pair(12'000, 0.135), {90'000, 0.04}}) {
    const Tensor pos = at::rand({atoms, 3}, at::kDouble);
    const Tensor cell = at::eye(3, at::kDouble).unsqueeze(0);
    const ops::NeighborList expected = ops::neighbor_list(pos, cutoff, cell);
    const ops::NeighborList actual = ops::neighbor_list(pos.cuda(), cutoff, cell.cuda());
    EXPECT_TRUE(same(actual.edge_index, expected.edge_index));
    EXPECT_TRUE(same(actual.shifts, expected.shifts));
    const Tensor numbers = at::arange(expected.shifts.size(0), at::kLong);
    EXPECT_TRUE(same(ops::scatter_sum(numbers.cuda(), actual.plan.by_source(), 0),
                     ops::scatter_sum(numbers, expected.plan.by_source(), 0)));
  }
}

TEST_P(NeighborLists, SortRowsOfAnyLength) {
  expect_right(at::rand({3, 3}), 3.2, at::eye(3).unsqueeze(0), {}, {}, 4);
  expect_right(at::rand({230, 3}), 1, {}, {}, {}, 0);
}

// The bins outnumber the buckets, or have no end.
TEST_P(NeighborLists, FindPairsInFarFlungAndNearlyEmptySpace) {
  const Tensor clumps = at::randn({30, 1, 3}, at::kDouble);
  const Tensor near = 2 * at::rand({30, 6, 3}, at::kDouble);
  expect_right((clumps * at::logspace(0, 14, 30).view({-1, 1, 1}) + near).view({-1, 3}), 1, {}, {},
               {}, 0);
  expect_right((clumps.round() * 500 + near - 1).view({-1, 3}), 1, 1000 * at::eye(3).unsqueeze(0),
               {}, {}, 1);
  expect_right(at::rand({300, 3}) * 4, 1.5, {}, {}, at::arange(300).div(100, "floor") * 2, 0);
}

TEST_P(NeighborLists, DecideTiesOnALatticeAlikeBothWays) {
  const Tensor steps = at::arange(5, at::kDouble);
  const Tensor grid = at::cartesian_prod({steps, steps, steps});
  const Tensor cell = 5 * at::eye(3, at::kDouble).unsqueeze(0);
  EXPECT_EQ(ops::neighbor_list(on_device(grid), 2, on_device(cell)).count.item<int64_t>(),
            125 * 26);
  // A tenth is not exact, so rounding decides each tie.
  const Tensor pos = on_device(grid * 0.1 + 0.7);
  const ops::NeighborList list = ops::neighbor_list(pos, 0.2, on_device(cell * 0.1));
  const Tensor v = ops::edge_vectors(pos, list.plan, list.shifts, on_device(cell * 0.1));
  EXPECT_GT(v.size(0), 125 * 26);
  EXPECT_TRUE(same(v.index({list.plan.by_source().permutation().value_or(Tensor())}), -v));
}

TEST_P(NeighborLists, KeepSpareEdgesOutOfEveryGroup) {
  const Tensor pos = on_device(at::rand({9, 3}));
  const ops::NeighborList exact = ops::neighbor_list(pos, 0.7);
  const int64_t edges = exact.shifts.size(0);
  const ops::GraphPlan plan =
      ops::neighbor_list(pos, 0.7, {}, {}, {}, {.capacity = edges + 5}).plan;
  EXPECT_TRUE(
      same(ops::edge_vectors(pos, plan).slice(0, edges), floats({0.7, 0, 0}).expand({5, 3})));
  const Tensor weight = at::ones({edges + 5}, device()).requires_grad_();
  const Tensor sums = ops::gather_reduce(pos, plan, weight);
  EXPECT_TRUE(same(sums, ops::gather_reduce(pos, exact.plan)));
  EXPECT_TRUE(holds(gradient(sums, weight).slice(0, edges), {0, 0, 0, 0, 0}));
  for (const ops::IndexPlan& groups : {plan.by_source(), plan.by_target()}) {
    EXPECT_FALSE(ops::gather_groups(pos, groups, 0).slice(0, edges).any().item<bool>());
    EXPECT_TRUE(same(ops::scatter_sum(weight, groups),
                     exact.plan.by_target().indptr().diff().to(at::kFloat)));
  }
}

TEST_P(NeighborLists, LeaveAnAllowedOverflowEmpty) {
  const Tensor pos = on_device(at::rand({9, 3}));
  const ops::NeighborList list =
      ops::neighbor_list(pos, 2, {}, {}, {}, {.capacity = 71, .allow_overflow = true});
  EXPECT_EQ(list.count.item<int64_t>(), 72);
  EXPECT_FALSE(list.edge_index.any().item<bool>());
  EXPECT_FALSE(ops::gather_reduce(pos, list.plan).any().item<bool>());
  EXPECT_TRUE(fails_with([&] { ops::neighbor_list(pos, 2, {}, {}, {}, {.capacity = 71}); },
                         {"capacity of 72"}));
}

OFFGRID_ON_EACH_DEVICE(NeighborLists);

}  // namespace
}  // namespace offgrid::test
