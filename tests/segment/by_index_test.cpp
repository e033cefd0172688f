// The kernels that reduce an unsorted index with atomics, each on a problem that reaches it.
#include <cmath>

#include <torch/csrc/autograd/autograd.h>

#include "offgrid/offgrid.h"
#include "offgrid/runtime.h"

#include "support/kernels_run.h"

namespace offgrid::test {
namespace {

class CudaByIndex : public testing::Test {
 protected:
  void SetUp() override { require_device(at::kCUDA); }

  // Three hubs take a share of the rows, and the last group is empty.
  static Tensor index_with_hubs(int64_t rows, int64_t groups, double share) {
    const auto below = [&](int64_t bound) {
      return at::randint(bound, {rows}, at::device(at::kCUDA).dtype(at::kLong));
    };
    return at::where(at::rand({rows}, at::kCUDA) < share, below(3) * (groups / 3),
                     below(groups - 1));
  }

  // Small whole numbers add up exactly in any order, and have many ties.
  static Tensor whole(at::IntArrayRef sizes) {
    return at::randint(-3, 4, sizes, at::device(at::kCUDA).dtype(at::kDouble));
  }

  // These reduce along the second of three axes.
  static Tensor plain_sum(const Tensor& x, const Tensor& index, int64_t groups) {
    return x.new_zeros({x.size(0), groups, x.size(2)}).index_add(1, index, x);
  }
  static Tensor plain_extreme(const Tensor& x, const Tensor& index, const Tensor& start,
                              const char* reduce) {
    return start.scatter_reduce(1, index.view({1, -1, 1}).expand_as(x), x, reduce,
                                /*include_self=*/false);
  }

  static void expect_sums(const Tensor& x, const Tensor& index, int64_t groups,
                          const std::string& kernel) {
    SCOPED_TRACE(c10::str(x.dtype(), " ", x.sizes(), " in ", groups));
    const Tensor sums = plain_sum(x.to(at::kDouble), index, groups);
    const Names kernels = kernels_of(
        [&] { EXPECT_TRUE(ops::scatter_sum(x, index, 1, {}, groups).equal(sums.to(x.dtype()))); });
    EXPECT_TRUE(has_kernel(kernels, kernel));
    const Tensor counts = index.bincount({}, groups).clamp_min(1).unsqueeze(1);
    EXPECT_TRUE(at::allclose(ops::scatter_mean(x, index, 1, {}, groups).to(at::kDouble),
                             sums / counts, x.element_size() == 2 ? 0x1p-8 : 1e-6, 1e-7));
  }

  static std::string packed_kernel() {
    return can_run_hopper_kernels() && !portable_kernels() ? "sum_columns<.*PackedSum"
                                                           : "sum_columns|sum_elements";
  }
};

TEST_F(CudaByIndex, SumsFourColumnsAtATime) {
  for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16, at::kHalf}) {
    for (const int64_t width : {3, 4, 6, 9, 12}) {
      const Tensor index = index_with_hubs(360'001, 5000, 0.3);
      expect_sums(whole({2, index.numel(), width}).to(dtype), index, 5000, packed_kernel());
    }
    const Tensor index = index_with_hubs(3001, 300, 0);
    expect_sums(whole({1, 3001, 260}).to(dtype), index, 300, packed_kernel());
    const Tensor misaligned = whole({3001 * 64 + 1}).to(dtype).slice(0, 1).view({1, 3001, 64});
    expect_sums(misaligned, index, 300, packed_kernel());
  }
}

TEST_F(CudaByIndex, AddsToOutInPacks) {
  const Tensor index = index_with_hubs(4000, 1500, 0.1);
  for (const int64_t width : {7, 8}) {
    const Tensor x = whole({1, 4000, width});
    const Tensor start = whole({1, 1500, width});
    EXPECT_TRUE(same(ops::scatter_sum(x.to(at::kHalf), index, 1, start.to(at::kHalf)),
                     (start + plain_sum(x, index, 1500)).to(at::kHalf)));
  }
}

// The sums exceed the L2 cache, so the rows are read once for each window of the groups.
TEST_F(CudaByIndex, TakesManyGroupsInWindows) {
  for (const auto& [groups, width] : {std::pair<int64_t, int64_t>{9'000'001, 1},
                                      {4'500'001, 2},
                                      {2'200'001, 3},
                                      {2'200'001, 4},
                                      {2'200'001, 8},
                                      {700'001, 16}}) {
    const Tensor index = index_with_hubs(4 * groups + 3, groups, 0.001);
    const Tensor x = whole({1, index.numel(), width}).to(at::kFloat);
    expect_sums(x, index, groups, "sum_column|sum_elements");
    const Tensor zeros = x.new_zeros({1, groups, width});
    EXPECT_TRUE(std::get<0>(ops::scatter_min(x, index, 1, {}, groups))
                    .equal(plain_extreme(x, index, zeros, "amin")));
    index[77] = groups;
    EXPECT_TRUE(fails_with([&] { ops::scatter_sum(x, index, 1, {}, groups); }, {"out of range"}));
  }
}

// The last case has too many rows to deal at once.
TEST_F(CudaByIndex, DealsRowsToWindowsOfManyGroups) {
  struct Case {
    int64_t slices;
    int64_t rows;
    int64_t width;
    int64_t groups;
    at::ScalarType dtype;
  };
  for (const auto& [slices, rows, width, groups, dtype] :
       {Case{1, 14'000'003, 3, 7'000'001, at::kFloat}, Case{2, 8'700'001, 8, 4'300'001, at::kHalf},
        Case{1, 6'500'001, 7, 3'200'001, at::kBFloat16},
        Case{1, 34'000'001, 6, 3'200'001, at::kFloat}}) {
    const Tensor index = index_with_hubs(rows, groups, 0.05);
    const Tensor x = whole({slices, rows, width}).to(dtype);
    expect_sums(x, index, groups, "sum_dealt_rows");
    expect_sums(x, std::get<0>(index.sort()), groups, "sum_dealt_rows");
    index[rows - 2] = -1;
    EXPECT_TRUE(fails_with([&] { ops::scatter_sum(x, index, 1, {}, groups); }, {"out of range"}));
  }
}

TEST_F(CudaByIndex, SortsInOneWaveOrWithCub) {
  for (const auto& [rows, groups, kernel] :
       {std::tuple<int64_t, int64_t, const char*>{20'001, 2, "sort_in_one_wave"},
        {20'001, 513, "sort_in_one_wave"},
        {150'000, 40'000'000, "sort_in_one_wave"},
        {3'000'000, 70'000, "make_pairs"}}) {
    const Tensor index = at::randint(groups, {rows}, at::device(at::kCUDA).dtype(at::kLong));
    const Names kernels = kernels_of([&] {
      const ops::IndexPlan plan(index, groups);
      EXPECT_TRUE(plan.permutation().value().equal(index.argsort(/*stable=*/true)));
      EXPECT_TRUE(plan.indptr().diff().equal(index.bincount({}, groups)));
    });
    EXPECT_TRUE(has_kernel(kernels, kernel));
    index[rows / 2] = groups;
    EXPECT_TRUE(fails_with([&] { const ops::IndexPlan plan(index, groups); }, {"out of range"}));
  }
}

// The members differ only in bits that 32-bit ranks would lose.
TEST_F(CudaByIndex, FindsTheExtremesOf64BitValues) {
  for (const int64_t groups : {7, 3000}) {
    const Tensor index = index_with_hubs(20'000, groups, 0.3);
    const Tensor steps = whole({2, 20'000, 3});
    const Tensor positions = at::arange(20'000, index.options()).view({1, -1, 1});
    for (const Tensor& x : {1 + steps * 0x1p-50, steps.to(at::kLong) - (int64_t{1} << 60)}) {
      for (const bool is_max : {true, false}) {
        const Tensor best =
            plain_extreme(x, index, x.new_zeros({2, groups, 3}), is_max ? "amax" : "amin");
        // Max takes the first tie here, and min the last.
        const Tensor ties =
            at::where(x == best.index_select(1, index), positions, is_max ? 20'000 : -1);
        const Tensor winners = plain_extreme(ties, index, at::full_like(best, 20'000, at::kLong),
                                             is_max ? "amin" : "amax");
        const Names kernels = kernels_of([&] {
          const auto [values, arg] =
              is_max ? ops::scatter_max(x, index, 1, {}, groups)
                     : ops::scatter_min(x, index, 1, {}, groups, {.tie = ops::Tie::kLast});
          EXPECT_TRUE(values.equal(best));
          EXPECT_TRUE(arg.equal(winners));
        });
        EXPECT_TRUE(has_kernel(kernels, "HighestRank"));
      }
    }
  }
}

TEST_F(CudaByIndex, TakesASoftmaxWithoutSorting) {
  struct Case {
    int64_t rows;
    int64_t width;
    int64_t groups;
    const char* kernel;
  };
  for (const auto& [rows, width, groups, kernel] :
       {Case{30'000, 3, 20, "accumulate<.*Exponentials.*, true>"},
        Case{5000, 70, 900, "sum_columns<.*Exponentials"},
        Case{5000, 5, 900, "sum_elements<.*Exponentials"},
        Case{300'000, 3, 20'000, "add_hub_columns"},
        Case{50'000, 1, 9000, "sum_column<.*Exponentials"},
        Case{4'300'000, 1, 70'000, "deal_rows<.*GradientProducts"}}) {
    const Tensor index = index_with_hubs(rows, groups, 0.2);
    const int64_t slices = width == 1 || width == 5 ? 1 : 2;
    for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16, at::kHalf}) {
      SCOPED_TRACE(c10::str(rows, " x ", width, " in ", groups, ", ", dtype));
      // Groups lie so far apart that one shift would not do for all.
      const Tensor x =
          (at::randn({slices, rows, width}, at::kCUDA) + (index % 3 * 100).unsqueeze(1))
              .to(dtype)
              .requires_grad_();
      const Tensor cotangent = whole(x.sizes());
      const Tensor powers = (x.detach().to(at::kDouble) - 100).exp();
      const Tensor expected = powers / plain_sum(powers, index, groups).index_select(1, index);
      const Tensor dots = plain_sum(cotangent * expected, index, groups).index_select(1, index);
      const Names kernels = kernels_of([&] {
        const Tensor y = ops::scatter_softmax(x, index, 1, groups);
        const double rounding = dtype == at::kFloat ? 2e-5 : 0x1p-7;
        const double subnormal = dtype == at::kHalf ? 0x1p-23 : 0;
        EXPECT_TRUE(at::allclose(y.to(at::kDouble), expected, rounding, subnormal));
        const Tensor error = gradient(y * cotangent.to(dtype), x) - expected * (cotangent - dots);
        EXPECT_TRUE((error.abs() <= 8 * (rounding * expected + subnormal)).all().item<bool>());
      });
      EXPECT_TRUE(has_kernel(kernels, kernel));
      EXPECT_TRUE(has_kernel(kernels, "GradientProducts"));
      EXPECT_FALSE(has_kernel(kernels, "GroupKeys"));
    }
  }
}

TEST_F(CudaByIndex, TakesTheGradientOfAPlannedSoftmaxInBuckets) {
  const Tensor index = index_with_hubs(4'300'001, 70'000, 0.2);
  const Tensor x = at::randn({1, index.numel(), 2}, at::kCUDA).requires_grad_();
  const Tensor y = ops::scatter_softmax(x, ops::IndexPlan(index, 70'000), 1);
  const Tensor cotangent = whole(x.sizes());
  const auto backward = [&] {
    return torch::autograd::grad({y}, {x}, {cotangent.to(at::kFloat)}, /*retain_graph=*/true)[0];
  };
  Tensor found;
  EXPECT_TRUE(has_kernel(kernels_of([&] { found = backward(); }), "deal_rows<.*GradientProducts"));
  const Tensor dots = plain_sum(cotangent * y, index, 70'000).index_select(1, index);
  EXPECT_TRUE(((found - y * (cotangent - dots)).abs() <= 1e-5 * y).all().item<bool>());
  EXPECT_TRUE(backward().equal(found));
}

// Added to 1 in float32, each of the other terms would vanish.
TEST_F(CudaByIndex, KeepsTheSmallTermsOfALongSoftmax) {
  constexpr int64_t kRows = 200'000;
  const Tensor index = index_with_hubs(kRows, 3000, 0.3);
  const Tensor x = at::full({kRows, 2}, -18.0, at::kCUDA);
  index[0] = 0;
  x[0] = 0;
  const auto others = index.eq(0).sum().item<double>() - 1;
  EXPECT_NEAR(ops::scatter_softmax(x, index, 0, 3000)[0][0].item<double>(),
              1 / (1 + others * std::exp(-18.0)), 1e-6);
}

TEST_F(CudaByIndex, TakesAPlansIndexOnlyForExactResults) {
  const Tensor index = index_with_hubs(9'000'000, 70'000, 0.01);
  const ops::IndexPlan plan(index, 70'000);
  const Tensor x = whole({index.numel()}).to(at::kFloat);
  const Tensor arg = std::get<1>(ops::scatter_max(x, index, 0, {}, 70'000));
  EXPECT_TRUE(has_kernel(
      kernels_of([&] { EXPECT_TRUE(std::get<1>(ops::scatter_max(x, plan)).equal(arg)); }),
      "AtomicExtreme"));
  EXPECT_FALSE(has_kernel(kernels_of([&] { ops::scatter_sum(x, plan); }), "sum_column"));
}

TEST_F(CudaByIndex, SumsShortGroupsByElement) {
  for (const at::ScalarType dtype : {at::kFloat, at::kDouble}) {
    for (const auto& [rows, width] : {std::pair{300'001, 7}, {5003, 171}, {30'001, 2}}) {
      const Tensor index = index_with_hubs(rows, rows / 3, 0.3);
      const Tensor x = whole({rows * width + 1}).to(dtype).slice(0, 1).view({1, rows, width});
      expect_sums(x, index.to(at::kInt), rows / 3, "sum_elements");
      const Tensor start = whole({1, rows / 3, width}).to(dtype);
      EXPECT_TRUE(ops::scatter_sum(x, index, 1, start.clone())
                      .equal(start + plain_sum(x, index, rows / 3)));
    }
  }
}

TEST_F(CudaByIndex, SumsAPlansNarrowRowsInBuckets) {
  struct Case {
    std::vector<int64_t> sizes;
    int64_t groups;
    at::ScalarType dtype;
  };
  for (const auto& [sizes, groups, dtype] :
       {Case{{1, 35'000'001, 1}, 1'100'003, at::kFloat}, Case{{2, 4'300'001, 2}, 7, at::kFloat},
        Case{{1, 4'300'001, 3}, 300'001, at::kBFloat16}}) {
    const Tensor index = index_with_hubs(sizes[1], groups, 0.3);
    const ops::IndexPlan plan(index, groups);
    const Tensor x = whole(sizes);
    const Tensor sums = plain_sum(x, index, groups);
    const Names kernels = kernels_of(
        [&] { EXPECT_TRUE(ops::scatter_sum(x.to(dtype), plan, 1).equal(sums.to(dtype))); });
    EXPECT_TRUE(has_kernel(kernels, "sum_buckets"));
    const Tensor counts = index.bincount({}, groups).clamp_min(1).unsqueeze(1);
    EXPECT_TRUE(at::allclose(ops::scatter_mean(x.to(dtype), plan, 1).to(at::kDouble), sums / counts,
                             dtype == at::kFloat ? 1e-6 : 0x1p-8, 1e-7));
    const Tensor noise = at::randn(sizes, at::device(at::kCUDA).dtype(dtype));
    EXPECT_TRUE(ops::scatter_sum(noise, plan, 1).equal(ops::scatter_sum(noise, plan, 1)));
  }
}

// The groups' scales run from subnormal to near overflow, and the members' lie far apart too.
TEST_F(CudaByIndex, KeepsEveryGroupsAccuracyInBuckets) {
  constexpr int64_t kRows = 5'000'003;
  constexpr int64_t kGroups = 200'001;
  const Tensor index = index_with_hubs(kRows, kGroups, 0.3);
  const Tensor exponents = index % 241 - 140 + 3 * whole({kRows});
  const Tensor x = (at::randn_like(exponents) * exponents.exp2()).to(at::kFloat).view({1, -1, 1});
  const ops::IndexPlan plan(index, kGroups);
  Tensor sums;
  EXPECT_TRUE(has_kernel(kernels_of([&] { sums = ops::scatter_sum(x, plan, 1); }), "sum_buckets"));
  const Tensor wide = x.to(at::kDouble);
  const Tensor error = (sums - plain_sum(wide, index, kGroups)).abs();
  EXPECT_TRUE((error <= 0x1p-21 * plain_sum(wide.abs(), index, kGroups)).all().item<bool>());
  for (int run = 0; run < 5; ++run) {
    EXPECT_TRUE(ops::scatter_sum(x, plan, 1).equal(sums));
  }

  const Tensor rows = at::randint(kRows, {90'000}, index.options());
  const Tensor special = at::tensor({kInf, -kInf, kNan}).to(at::kCUDA, at::kFloat);
  const Tensor y = whole({kRows}).to(at::kFloat).index_put_({rows}, special.repeat(30'000));
  EXPECT_TRUE(same(ops::scatter_sum(y, plan), y.new_zeros({kGroups}).index_add_(0, index, y)));
  EXPECT_TRUE(same(ops::scatter_sum(y, index, 0, {}, kGroups), ops::scatter_sum(y, plan)));
  for (const int64_t stray : {int64_t{-1}, kGroups, int64_t{1} << 32}) {
    index[kRows - 2] = stray;
    EXPECT_TRUE(fails_with([&] { ops::scatter_sum(y, index, 0, {}, kGroups); }, {"out of range"}));
  }
}

TEST_F(CudaByIndex, GivesTheSortedSoftmaxOfValuesThatAreNotFinite) {
  const Tensor x =
      at::tensor({kInf, 1.0, kNan, 1.0, -kInf, -kInf, -kInf, 2.0, kInf, kInf, -0.0, 0.0})
          .to(at::kCUDA, at::kFloat);
  const Tensor index = at::arange(12, at::device(at::kCUDA).dtype(at::kLong)).floor_divide(2);
  EXPECT_TRUE(same(ops::scatter_softmax(x, index), ops::scatter_softmax(x, ops::IndexPlan(index))));
}

TEST_F(CudaByIndex, SortsForASoftmaxThatMustRepeat) {
  const Tensor index = index_with_hubs(5000, 900, 0.2);
  const Tensor x = at::randn({5000}, at::kCUDA).requires_grad_();
  const Tensor y = ops::scatter_softmax(x, index, 0, 900);
  const Deterministic deterministic;
  const Names kernels = kernels_of([&] {
    ops::scatter_softmax(x, index, 0, 900);
    gradient(y * y, x);
  });
  EXPECT_FALSE(has_kernel(kernels, "::Exponentials<|GradientProducts"));
  EXPECT_TRUE(has_kernel(kernels, "SoftmaxGradientSum"));
}

}  // namespace
}  // namespace offgrid::test
