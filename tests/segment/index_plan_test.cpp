#include <future>

#include "offgrid/offgrid.h"

#include "support/testing.h"

namespace offgrid::test {
namespace {

using Plan = DeviceTest;

TEST_P(Plan, SortsStably) {
  const ops::IndexPlan plan(longs({2, 0, 2, 0, 3}), 5);
  EXPECT_EQ(plan.rows(), 5);
  EXPECT_EQ(plan.dim_size(), 5);
  EXPECT_EQ(plan.device().type(), GetParam());
  EXPECT_TRUE(holds(plan.indptr(), {0, 2, 2, 4, 5, 5}));
  EXPECT_TRUE(holds(plan.permutation().value_or(longs({})), {1, 3, 0, 2, 4}));
}

TEST_P(Plan, HasNoPermutationForASortedIndex) {
  const ops::IndexPlan plan(longs({0, 0, 2}, at::kInt));
  EXPECT_EQ(plan.dim_size(), 3);
  EXPECT_FALSE(plan.permutation().has_value());
  EXPECT_TRUE(holds(ops::segment_sum_coo(floats({1, 2, 4}), plan), {3, 0, 4}));
}

TEST_P(Plan, CannotBeChangedFromOutside) {
  const Tensor index = longs({1, 0, 1}, at::kInt);
  const ops::IndexPlan plan(index);
  index.zero_();
  plan.indptr().zero_();
  EXPECT_TRUE(holds(ops::scatter_sum(floats({1, 2, 4}), plan), {2, 5}));
  EXPECT_TRUE(holds(ops::gather_groups(floats({1, 2}), plan), {2, 1, 2}));
}

TEST_P(Plan, ThrowsAtOnceOnABadIndex) {
  EXPECT_THROW(ops::IndexPlan(longs({3, 0}), 3), c10::Error);
  EXPECT_THROW(ops::IndexPlan(longs({0, 3}), 3), c10::Error);
  EXPECT_TRUE(
      fails_with([] { ops::IndexPlan::enqueue(longs({3, 0}), 3); }, {"IndexPlan", "index 3"}));
  EXPECT_TRUE(fails_with([] { ops::IndexPlan::enqueue(longs({0, 1}).view({1, 2}), 2); }, {"1-D"}));
}

TEST_P(Plan, MustFitTheCall) {
  const ops::IndexPlan plan(longs({1, 0, 1}));
  EXPECT_TRUE(
      fails_with([&] { ops::scatter_sum(floats({1, 2}), plan); }, {"plan has 3 rows", "2"}));
  EXPECT_TRUE(fails_with([&] { ops::scatter_sum(floats({1, 2, 3}), plan, 0, {}, 4); },
                         {"plan has 2 groups", "4"}));
}

TEST_P(Plan, BuiltInInferenceModeCanTrain) {
  const ops::IndexPlan plan = [] {
    const c10::InferenceMode inference;
    return ops::IndexPlan(longs({1, 0, 1}));
  }();
  const Tensor x = leaf({1, 2, 4});
  EXPECT_TRUE(holds(gradient(ops::scatter_mean(x, plan), x), {0.5, 1, 0.5}));
}

TEST_P(Plan, ServesSeveralThreads) {
  const ops::IndexPlan plan(at::randint(50, {5000}, at::device(device()).dtype(at::kLong)));
  const Tensor x = at::randn({5000, 8}, device());
  const auto sum = [&] { return ops::scatter_sum(x, plan, 0); };
  std::vector<std::future<Tensor>> runs(4);
  for (auto& run : runs) {
    run = std::async(std::launch::async, sum);
  }
  for (auto& run : runs) {
    EXPECT_TRUE(same(run.get(), sum()));
  }
}

OFFGRID_ON_EACH_DEVICE(Plan);

}  // namespace
}  // namespace offgrid::test
