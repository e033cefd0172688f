// Edge cases with known answers, most of which some other library gets wrong.
#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>

#include "offgrid/offgrid.h"

#include "scatter/plain.h"
#include "support/gradcheck.h"

namespace offgrid::test {
namespace {

class Semantics : public DeviceTest {
 protected:
  // One group, as an index and as an indptr: different kernels serve the two.
  static std::vector<ops::Groups> one_group(const Tensor& x) {
    return {longs(std::vector<int64_t>(x.size(0))),
            ops::Groups::from_indptr(longs({0, x.size(0)}))};
  }

  static void expect_reduces(const Tensor& x, const std::string& reduce, double expected) {
    for (const ops::Groups& group : one_group(x)) {
      EXPECT_TRUE(holds(ops::scatter(x, group, 0, {}, {}, reduce), {expected})) << reduce;
    }
  }

  static void expect_extreme(decltype(&ops::scatter_max) op, const Tensor& x, double value,
                             double arg, ops::Tie tie = ops::Tie::kFirst) {
    for (const ops::Groups& group : one_group(x)) {
      const auto [values, args] = op(x, group, 0, {}, {}, {.tie = tie});
      EXPECT_TRUE(holds(values, {value}));
      EXPECT_TRUE(holds(args, {arg}));
    }
  }

  // Both the fused backward and the one that can be differentiated again.
  static void expect_gradient(const Tensor& y, const Tensor& x,
                              const std::vector<double>& expected) {
    EXPECT_TRUE(holds(gradient(y, x), expected));
    EXPECT_TRUE(holds(gradient(y, x, /*create_graph=*/true), expected));
  }

  static Tensor first_group(const Tensor& x) { return one_group(x).front().index(); }
};

TEST_P(Semantics, InfinitiesAndLimitsAreOrdinaryValues) {
  expect_extreme(ops::scatter_max, floats({-kInf, -kInf}), -kInf, 0);
  expect_extreme(ops::scatter_min, floats({kInf, kInf}), kInf, 1, ops::Tie::kLast);
  expect_extreme(ops::scatter_min, longs({255, 255}, at::kByte), 255, 0);
  expect_extreme(ops::scatter_max, longs({INT32_MIN, INT32_MIN}, at::kInt), INT32_MIN, 0);
  expect_extreme(ops::scatter_max, floats({-3, -1}), -1, 1);
}

TEST_P(Semantics, NanWins) {
  expect_extreme(ops::scatter_max, floats({1, kNan, 3}), kNan, 1);
  expect_extreme(ops::scatter_min, floats({1, kNan, -kInf, -kNan}), kNan, 1);
  expect_extreme(ops::scatter_max, floats({kNan, 1, kNan, kInf}), kNan, 2, ops::Tie::kLast);
}

TEST_P(Semantics, SignedZerosTie) {
  expect_extreme(ops::scatter_max, floats({-0.0, 0.0}), 0, 0);
  expect_extreme(ops::scatter_min, floats({0.0, -0.0}), 0, 0);
  expect_extreme(ops::scatter_max, floats({0.0, -0.0}), 0, 1, ops::Tie::kLast);
}

TEST_P(Semantics, MaxGivesItsWholeGradientToTheWinner) {
  const Tensor x = leaf({0, -1});
  expect_gradient(std::get<0>(ops::scatter_max(x, first_group(x))), x, {1, 0});
}

TEST_P(Semantics, MulGradientIsTheProductOfTheOthers) {
  const auto expect = [](const std::vector<double>& members, const std::vector<double>& others) {
    const Tensor x = leaf(members);
    expect_gradient(ops::scatter_mul(x, first_group(x)), x, others);
  };
  expect({2, 0, 5}, {0, 10, 0});
  expect({2, 0, 0}, {0, 0, 0});
  expect({1e-30, 1e-30}, {1e-30, 1e-30});
  expect({1e30, -1e30}, {-1e30, 1e30});

  const Tensor x = leaf({-kInf, 2, kNan, 3});
  EXPECT_TRUE(holds(gradient(ops::scatter_mul(x, longs({0, 0, 1, 1})), x), {2, -kInf, 3, kNan}));
}

TEST_P(Semantics, MulHasSecondDerivativesAtZeroAndRefusesThird) {
  const Tensor index = longs({0, 0, 0, 1, 1, 1, 2, 2, 2});
  const Tensor x = floats({2, 0, 5, 0, 3, 0, 0, 0, 0}, at::kDouble);
  const Function mul = [&](const Tensors& in) { return Tensors{ops::scatter_mul(in[0], index)}; };
  EXPECT_TRUE(gradgradcheck(mul, {x}));

  x.requires_grad_();
  const Tensor second = gradient(gradient(mul({x})[0], x, true), x, true);
  EXPECT_TRUE(fails_with([&] { gradient(second, x); }, {"third derivatives"}));
}

TEST_P(Semantics, MulOfNothingIsOne) {
  EXPECT_TRUE(holds(ops::scatter_mul(floats({}), longs({}), 0, {}, 2), {1, 1}));
}

TEST_P(Semantics, OutGetsItsGradient) {
  const Tensor old = leaf({2});
  expect_gradient(ops::scatter_mul(floats({4, 5}), longs({0, 0}), 0, old.clone()), old, {20});
}

TEST_P(Semantics, HalfTypesRoundOnce) {
  expect_reduces(at::ones({3000}, at::device(device()).dtype(at::kBFloat16)), "sum", 3008);
  const Tensor many = at::ones({70'000}, at::device(device()).dtype(at::kHalf)).requires_grad_();
  expect_reduces(many, "mean", 1);
  EXPECT_TRUE(holds(gradient(ops::scatter_mean(many, first_group(many)) * 35'008, many)[0], {0.5}));
}

TEST_P(Semantics, IntegersAccumulateWideAndWrapAtTheEnd) {
  expect_reduces(longs({100, 100}, at::kChar), "mean", 100);
  expect_reduces(longs({100, 100}, at::kChar), "sum", -56);
  expect_reduces(longs({INT32_MAX, INT32_MAX}, at::kInt), "mean", INT32_MAX);
  expect_reduces(longs({INT64_MAX, INT64_MAX, 5}), "sum", 3);
}

TEST_P(Semantics, IntegerMeanRoundsDown) {
  expect_reduces(longs({-3, -4}), "mean", -4);
  EXPECT_TRUE(holds(ops::segment_mean_coo(longs({-3, -4}), longs({0, 0})), {-4}));
  EXPECT_TRUE(holds(ops::segment_mean_csr(longs({-3, -4}), longs({0, 2})), {-4}));
}

TEST_P(Semantics, IntegerDivTruncatesAndRefusesZero) {
  const Tensor index = longs({0, 0, 1, 1, 2});
  EXPECT_TRUE(
      same(ops::scatter_div(longs({-3, 4, INT64_MAX, 4, -1}), index, 0, longs({100, 9, INT64_MIN})),
           longs({-8, 0, INT64_MIN})));
  EXPECT_TRUE(fails_with([&] { ops::scatter_div(longs({1, 1, 0, 1, 1}), index); },
                         {"scatter_div", "division by zero in group 1"}));
}

TEST_P(Semantics, CooJoinsOutAndCsrOverwritesIt) {
  EXPECT_TRUE(
      holds(ops::segment_sum_coo(floats({1, 2}), longs({1, 1}), floats({10, 20})), {10, 23}));
  EXPECT_TRUE(
      holds(ops::segment_sum_csr(floats({1, 2}), longs({0, 0, 2}), floats({10, 20})), {0, 3}));
}

TEST_P(Semantics, OutSitsBeforeTheFirstMember) {
  const auto arg = [](ops::Tie tie) {
    return std::get<1>(
        ops::scatter_max(floats({5, 5}), longs({0, 0}), 0, floats({5, 7}), {}, {.tie = tie}));
  };
  EXPECT_TRUE(holds(arg(ops::Tie::kFirst), {2, 2}));
  EXPECT_TRUE(holds(arg(ops::Tie::kLast), {1, 2}));
}

TEST_P(Semantics, CooRefusesAnUnsortedIndex) {
  EXPECT_TRUE(fails_with([] { ops::segment_sum_coo(floats({1, 2, 4}), longs({0, 1, 0})); },
                         {"not sorted"}));
}

TEST_P(Semantics, EachBatchIsCheckedByItself) {
  const Tensor x = floats({1, 2, 3, 4}).view({2, 2});
  const auto keys = [](const std::vector<int64_t>& values) { return longs(values).view({2, 2}); };
  EXPECT_TRUE(fails_with([&] { ops::scatter_sum(x, keys({0, 2, 0, 1}), 1, {}, 2); },
                         {"index 2", "[0, 2)"}));
  EXPECT_TRUE(fails_with([&] { ops::segment_sum_coo(x, keys({0, 1, 1, 0})); },
                         {"0 at position 3 follows 1"}));
  EXPECT_TRUE(
      fails_with([&] { ops::segment_sum_csr(x, keys({0, 3, 1, 2})); }, {"value 3", "[0, 2]"}));
  EXPECT_TRUE(fails_with([&] { ops::segment_sum_csr(x, keys({0, 2, 2, 1})); }, {"decreases"}));
}

TEST_P(Semantics, UncoveredRowsGetNoGradient) {
  const Tensor x = leaf({1, 2, 3, 4, 5, 6, 7, 8});
  expect_gradient(ops::segment_sum_csr(x, longs({1, 3})), x, {0, 1, 1, 0, 0, 0, 0, 0});
  expect_gradient(ops::segment_mean_csr(x, longs({1, 3})), x, {0, 0.5, 0.5, 0, 0, 0, 0, 0});
}

TEST_P(Semantics, UncoveredRowsMayHoldAnything) {
  const Tensor indptr = longs({1, 3, 1, 3}).view({2, 2});
  for (const bool create_graph : {false, true}) {
    const Tensor x = leaf({0, 2, 4, kNan, 0, 1, 2, kInf}).view({2, 4});
    const auto gradient_of = [&](const Tensor& src, const Tensor& offsets, const char* reduce) {
      return gradient(ops::segment_csr(src, offsets, {}, reduce), src, create_graph);
    };
    EXPECT_TRUE(holds(gradient_of(x, indptr, "mul"), {0, 4, 2, 0, 0, 2, 1, 0}));
    EXPECT_TRUE(
        holds(gradient_of(x, indptr, "div"), {0, -1 / 16.0, -1 / 32.0, 0, 0, -0.5, -0.25, 0}));
    EXPECT_TRUE(holds(gradient_of(x[0], indptr[0], "mul"), {0, 4, 2, 0}));
    EXPECT_TRUE(holds(gradient_of(x[0], indptr[0], "div"), {0, -1 / 16.0, -1 / 32.0, 0}));

    const Tensor y = leaf({kNan, 1, 1, kInf});
    const ops::Groups groups = ops::Groups::from_indptr(indptr[0]);
    EXPECT_TRUE(
        holds(gradient(ops::scatter_logsumexp(y, groups, 0), y, create_graph), {0, 0.5, 0.5, 0}));
    EXPECT_TRUE(holds(gradient(ops::scatter_std(y, groups, 0), y, create_graph), {0, 0, 0, 0}));
  }
  EXPECT_TRUE(holds(
      ops::segment_csr(longs({0, 1, -1, 0, 0, 1, 1, 0}).view({2, 4}), indptr, {}, "div"), {-1, 1}));
}

TEST_P(Semantics, AnEmptyIndptrSuitsAnEmptySource) {
  const Tensor x = at::zeros({0, 0, 0, 16}, device()).requires_grad_();
  for (const char* reduce : {"sum", "mean", "min", "max", "mul"}) {
    const Tensor y = ops::segment_csr(x, longs({}), {}, reduce);
    EXPECT_EQ(y.sizes(), x.sizes());
    EXPECT_EQ(gradient(y, x).sizes(), x.sizes());
  }
  EXPECT_EQ(gradient(ops::gather_csr(x, longs({})), x).sizes(), x.sizes());
  EXPECT_TRUE(
      fails_with([] { ops::segment_sum_csr(floats({1}), longs({})); }, {"at least one offset"}));
}

TEST_P(Semantics, GatherNamesAForgottenDim) {
  const Tensor groups = at::ones({5, 2}, device());
  EXPECT_TRUE(fails_with([&] { ops::gather_groups(groups, longs({4})); },
                         {"dim = -1", "out of range [0, 2)"}));
  EXPECT_TRUE(fails_with([&] { ops::gather_groups(groups, ops::IndexPlan(longs({4}))); },
                         {"5 groups", "2 along dim 1"}));
}

TEST_P(Semantics, SegmentSumHasASecondDerivative) {
  const Tensor x = leaf({1, 2, 4});
  const Tensor first = gradient(ops::segment_sum_csr(x, longs({0, 2, 3})).square(), x, true);
  EXPECT_TRUE(holds(gradient(first, x), {4, 4, 2}));
}

TEST_P(Semantics, EmptyGroupsGiveZeroOrTheFill) {
  const Tensor x = floats({2, 4});
  const Tensor indptr = longs({0, 0, 2});
  EXPECT_TRUE(holds(std::get<0>(ops::segment_max_csr(x, indptr)), {0, 4}));
  EXPECT_TRUE(holds(ops::segment_mean_csr(x, indptr), {0, 3}));
  for (const char* reduce : {"sum", "mean", "mul", "div", "min", "max"}) {
    for (const Tensor& src : {x, x.to(at::kShort)}) {
      EXPECT_TRUE(close(ops::scatter(src, longs({1, 1}), 0, {}, 3, reduce, {.fill = -7}),
                        plain::scatter(reduce, src.cpu(), at::ones({2}), 0, 3, {.fill = -7})[0], 0,
                        0))
          << reduce;
    }
  }
  EXPECT_TRUE(
      holds(ops::scatter_logsumexp(x, longs({1, 2}), 0, {}, {}, {.fill = -kInf}), {-kInf, 2, 4}));
  EXPECT_TRUE(fails_with(
      [&] { ops::scatter_max(x.to(at::kChar), longs({1, 1}), 0, {}, {}, {.fill = 300}); },
      {"fill 300 does not fit"}));
}

TEST_P(Semantics, LogsumexpKeepsNonFiniteValues) {
  const Tensor x = leaf({-kInf, -kInf, kInf, 1, kNan, 1, -kInf, 3});
  const Tensor y = ops::scatter_logsumexp(x, longs({0, 0, 1, 1, 2, 2, 3, 3}));
  EXPECT_TRUE(holds(y, {-kInf, kInf, kNan, 3}));
  EXPECT_TRUE(holds(gradient(y, x).index({longs({0, 1, 6, 7})}), {0, 0, 0, 1}));
}

TEST_P(Semantics, SoftmaxOfMinusInfinityIsZero) {
  const Tensor x = leaf({-kInf, -kInf, -kInf, 2});
  const Tensor index = longs({0, 0, 1, 1});
  EXPECT_TRUE(holds(ops::scatter_softmax(x, index), {0, 0, 0, 1}));
  EXPECT_TRUE(holds(ops::scatter_log_softmax(x, index), {-kInf, -kInf, -kInf, 0}));
  expect_gradient(ops::scatter_softmax(x, index), x, {0, 0, 0, 0});
  expect_gradient(ops::scatter_log_softmax(x, index), x, {0, 0, 1, -1});
  expect_gradient(ops::scatter_logsumexp(x, index), x, {0, 0, 0, 1});
}

TEST_P(Semantics, NanStaysInItsGroupAndColumn) {
  const Tensor x = at::zeros({4, 16}, device());
  x[0][3] = kNan;
  x[1][5] = -kInf;
  const Tensor expected = at::full_like(x, 0.5);
  expected.slice(0, 0, 2).select(1, 3).fill_(kNan);
  expected.slice(0, 0, 2).select(1, 5).copy_(floats({1, 0}));
  EXPECT_TRUE(close(ops::scatter_softmax(x, longs({0, 0, 1, 1}), 0), expected, 1e-6, 0));
}

TEST_P(Semantics, StdOfEqualMembersHasZeroGradient) {
  const Tensor x = leaf({4, 2, 2});
  const Tensor y = ops::scatter_std(x, longs({0, 1, 1}));
  EXPECT_TRUE(holds(y, {0, 0}));
  expect_gradient(y, x, {0, 0, 0});
}

TEST_P(Semantics, StdIgnoresALargeMean) {
  EXPECT_TRUE(holds(ops::scatter_std(floats({10000, 10001}), longs({0, 0}), 0, {}, false), {0.5}));
}

TEST_P(Semantics, WritesThroughATransposedOut) {
  const Tensor storage = at::zeros({3, 2}, device());
  const Tensor x = leaf({1, -2, 3, 4, 5, -6});
  const Tensor y = std::get<0>(ops::scatter_max(x.view({2, 3}), longs({1, 1}), 0, storage.t()));
  EXPECT_TRUE(holds(storage, {0, 4, 0, 5, 0, 3}));
  expect_gradient(y, x, {0, 0, 1, 1, 1, 0});
}

TEST_P(Semantics, MaxTakesAnInt32IndexAndChecksIt) {
  const Tensor x = floats({1, 2, 3});
  EXPECT_TRUE(holds(std::get<0>(ops::scatter_max(x, longs({1, 0, 1}, at::kInt))), {2, 3}));
  EXPECT_TRUE(fails_with([&] { ops::scatter_max(x, longs({1, -1, 1})); }, {"index -1"}));
  EXPECT_TRUE(fails_with([&] { ops::scatter_max(x, longs({-1, -1, -1})); }, {"index -1"}));
  EXPECT_TRUE(
      fails_with([&] { ops::scatter_max(x, longs({1, 2, 1}), 0, {}, 2); }, {"index 2", "[0, 2)"}));
}

TEST_P(Semantics, TakesExpandedAndOneEntryIndices) {
  const Tensor x = floats({1, 2, 3, 4, 5, 6}).view({3, 2});
  EXPECT_TRUE(
      holds(ops::scatter_sum(x, longs({1, 0, 1}).view({3, 1}).expand({3, 2}), 0), {3, 4, 6, 8}));
  EXPECT_TRUE(holds(ops::scatter_sum(x, longs({1}), 0), {0, 0, 9, 12}));
  EXPECT_TRUE(holds(ops::scatter_sum(x, longs({1, 0}).view({1, 2}), 0), {0, 12, 9, 0}));
}

TEST_P(Semantics, ExpandIndptrChecksSizeAndStartAndTakesStrides) {
  EXPECT_TRUE(
      holds(ops::expand_indptr(longs({0, 9, 1, 9, 1, 9, 4}).slice(0, 0, 7, 2)), {0, 2, 2, 2}));
  EXPECT_TRUE(holds(ops::expand_indptr(longs({0, 1, 1, 4}), {}, longs({7, 8, 9})), {7, 9, 9, 9}));
  EXPECT_TRUE(
      fails_with([] { ops::expand_indptr(longs({0, 1, 1, 4}), {}, {}, 2); }, {"output_size is 2"}));
  EXPECT_TRUE(fails_with([] { ops::expand_indptr(longs({2, 4, 5})); }, {"start at 0"}));
}

TEST_P(Semantics, OutDecidesTheDtypeUnderAutocast) {
  at::autocast::set_autocast_enabled(GetParam(), true);
  const auto restore =
      c10::make_scope_exit([] { at::autocast::set_autocast_enabled(GetParam(), false); });
  EXPECT_TRUE(same(ops::scatter_sum(floats({256, 1}, at::kBFloat16), longs({0, 0}), 0, floats({0})),
                   floats({257})));
}

TEST_P(Semantics, NamesAnUnknownReduction) {
  EXPECT_TRUE(
      fails_with([] { ops::scatter(floats({1}), longs({0}), 0, {}, {}, "avg"); }, {"'avg'"}));
  expect_reduces(floats({1, 2}), "add", 3);
}

OFFGRID_ON_EACH_DEVICE(Semantics);

}  // namespace
}  // namespace offgrid::test
