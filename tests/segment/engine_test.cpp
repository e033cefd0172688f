// Seeded problems that cross the engines' path boundaries: pack widths, column chunks, tiles, hubs,
// runs of empty groups, and sorting against going by index.
#include <ATen/Parallel.h>
#include <c10/util/ScopeExit.h>

#include "offgrid/offgrid.h"

#include "scatter/plain.h"
#include "support/gradcheck.h"
#include "support/kernels_run.h"

namespace offgrid::test {
namespace {

using ops::Groups;

Tensor apply_op(const std::string& name, const Tensor& x, const Groups& groups, int64_t size) {
  if (name.ends_with("softmax")) {
    return (name == "softmax" ? ops::scatter_softmax : ops::scatter_log_softmax)(x, groups, -2,
                                                                                 size);
  }
  if (name == "logsumexp") {
    return ops::scatter_logsumexp(x, groups, -2, {}, size);
  }
  return name == "std" ? ops::scatter_std(x, groups, -2, size)
                       : ops::scatter(x, groups, -2, {}, size, name);
}

// About `rows` rows: a hub with a third of them, many short groups, and a long run of empty ones.
Tensor skewed_lengths(int64_t rows) {
  const auto some = [](int64_t below, int64_t count) {
    return at::randint(below, {count}, at::kLong);
  };
  return at::cat({some(4, rows / 9), at::tensor({rows / 3}), some(1, rows / 4), some(40, rows / 60),
                  some(300, rows / 900), some(1, 3)});
}

// Groups so long on average that CUDA takes them on the merge path.
Tensor long_groups() { return at::tensor({12'001, 2, 0, 11'000}).to(at::kLong); }

class Engine : public DeviceTest {
 protected:
  struct Problem {
    Tensor index;  // on the CPU
    int64_t groups;
    std::vector<std::pair<std::string, Groups>> forms;
  };

  // CUDA takes few rows by group, and many on the merge path.
  static constexpr int64_t kManyRows = 100'000;

  static std::vector<int64_t> few_and_many(int64_t few) {
    return device().is_cuda() ? std::vector<int64_t>{few, kManyRows} : std::vector{few};
  }

  static Problem make_problem(const Tensor& lengths, bool shuffled) {
    Tensor index = at::repeat_interleave(lengths);
    index = shuffled ? index.index({at::randperm(index.numel())}) : index;
    const Tensor keys = index.to(device());
    Problem problem{index, lengths.numel(), {{"index", keys}}};
    if (shuffled) {
      problem.forms.emplace_back("plan", ops::IndexPlan(keys, problem.groups));
    } else {
      const Tensor indptr = at::constant_pad_nd(lengths.cumsum(0), {1, 0});
      problem.forms.emplace_back("indptr", Groups::from_indptr(indptr.to(device(), at::kInt)));
    }
    return problem;
  }

  // Small whole numbers make sums exact in any order, and give max many ties.
  static void check_exact_ops(const Problem& problem, int64_t slices, int64_t width,
                              at::ScalarType dtype) {
    const Tensor x = at::randint(-9, 10, {slices, problem.index.numel(), width}, dtype);
    const Tensor sum = plain::scatter("sum", x, problem.index, 1, problem.groups)[0].to(dtype);
    const Tensor spread = plain::gather(sum, problem.index, 1);
    const bool last = width % 3 == 0;
    const Tensors max =
        plain::scatter("max", x, problem.index, 1, problem.groups, {.last_tie = last});
    const Tensor winners = plain::gather(sum, problem.index, 1, max[1]);
    for (const auto& [form, groups] : problem.forms) {
      SCOPED_TRACE(c10::str(form, ", ", dtype, " ", x.sizes()));
      const Tensor src = x.to(device()).requires_grad_(x.is_floating_point());
      EXPECT_TRUE(close(ops::scatter_sum(src, groups, 1, {}, problem.groups), sum, 0, 0));
      EXPECT_TRUE(close(ops::gather_groups(sum.to(device()), groups, 1), spread, 0, 0));
      const auto [values, arg] = ops::scatter_max(
          src, groups, 1, {}, problem.groups, {.tie = last ? ops::Tie::kLast : ops::Tie::kFirst});
      EXPECT_TRUE(close(values, max[0], 0, 0));
      EXPECT_TRUE(same(arg, max[1]));
      EXPECT_TRUE(close(x.is_floating_point()
                            ? gradient(values * sum.to(device()), src)
                            : ops::index_backward(sum.to(device()), groups, arg, 1),
                        winners, 0, 0));
    }
  }

  // Gradients are held against the float64 composition, which shares no kernel with the fused ones.
  static void check_statistics(const Problem& problem, int64_t width) {
    for (const std::string name : {"mean", "mul", "softmax", "log_softmax", "logsumexp", "std"}) {
      const Tensor noise = at::randn({problem.index.numel(), width});
      const Tensor x = name == "mul" ? (noise * 0.01).exp() : noise * 3;
      const Tensor expected = plain::scatter(name, x, problem.index, 0, problem.groups)[0];
      const Tensor cotangent = at::rand_like(expected);
      const auto on = [&](const Groups& groups) -> Function {
        return [&](const Tensors& in) {
          return Tensors{apply_op(name, in[0], groups, problem.groups)};
        };
      };
      const Tensor expected_gradient =
          gradients(on(problem.index), {x.to(at::kDouble)}, cotangent, /*create_graph=*/true)[0];
      for (const auto& [form, groups] : problem.forms) {
        SCOPED_TRACE(c10::str(name, " by ", form, " of ", x.sizes()));
        EXPECT_TRUE(close(on(groups)({x.to(device())})[0], expected, 1e-4, 1e-5));
        EXPECT_TRUE(
            close(gradients(on(groups), {x.to(device())}, cotangent.to(device(), at::kFloat))[0],
                  expected_gradient, 1e-3, 1e-3));
      }
    }
  }
};

TEST_P(Engine, HandlesEveryWidth) {
  for (const int64_t width : {1, 2, 3, 4, 7, 8, 12, 17, 64, 65, 100, 127, 260, 271, 520, 4099}) {
    const int64_t rows = width == 1 ? 60'000 : 2000 + 40'000 / width;
    const Problem problem = make_problem(skewed_lengths(rows), width % 5 != 0);
    check_exact_ops(problem, width < 5 ? 2 : 1, width, at::kFloat);
  }
}

TEST_P(Engine, HandlesEveryWidthOnTheMergePath) {
  if (device().is_cpu()) {
    GTEST_SKIP() << "the CPU has one path for all sizes";
  }
  for (const int64_t width : {2, 3, 4, 7, 8, 12, 13, 17, 34, 63, 64, 65, 127, 260, 271, 520}) {
    const Tensor lengths = width < 100 ? skewed_lengths(kManyRows) : long_groups();
    const Names kernels = kernels_of([&] {
      check_exact_ops(make_problem(lengths, width % 5 != 0), width < 100 ? 2 : 1, width,
                      at::kFloat);
    });
    EXPECT_TRUE(has_kernel(kernels, "reduce_wide_tiles")) << width;
  }
}

// The long groups among them span from two pieces to many blocks.
TEST_P(Engine, GivesEachResultOfShortGroupsAThread) {
  if (device().is_cpu()) {
    GTEST_SKIP() << "the CPU has one path for all sizes";
  }
  for (const auto& [width, dtype] : {std::pair{3, at::kFloat},
                                     {4, at::kFloat},
                                     {5, at::kFloat},
                                     {17, at::kBFloat16},
                                     {80, at::kHalf},
                                     {35, at::kFloat},
                                     {20, at::kDouble}}) {
    const Tensor lengths = skewed_lengths(width < 10 ? 200'000 : 50'000);
    const Names kernels =
        kernels_of([&] { check_exact_ops(make_problem(lengths, false), 1, width, dtype); });
    EXPECT_TRUE(has_kernel(kernels, "reduce_results<.*Sum")) << width;
    // Those widths take the last of a tie, on the merge path.
    EXPECT_TRUE(width % 3 == 0 || has_kernel(kernels, "reduce_results<.*Extreme")) << width;
  }
}

// So few results take single columns, though vectors would fit.
TEST_P(Engine, WalksFewGroupsOfMiddlingLength) {
  const Tensor lengths = at::cat({at::randint(90, {2000}, at::kLong), at::tensor({9001})});
  const Names kernels =
      kernels_of([&] { check_exact_ops(make_problem(lengths, false), 1, 8, at::kFloat); });
  EXPECT_EQ(static_cast<bool>(has_kernel(kernels, "reduce_results<.*Sum.*Unrolled<1>")),
            device().is_cuda());
}

// The rows of no group, the tiles and the slices all start and end within vectors.
TEST_P(Engine, PlacesTheWinnersOfSortedRows) {
  const Tensor indptr = at::constant_pad_nd(skewed_lengths(20'000).cumsum(0), {1, 0}) + 701;
  const auto rows = indptr[-1].item<int64_t>();
  const int64_t groups = indptr.numel() - 1;
  const Tensor index = plain::index_of(indptr, rows);
  for (const at::ScalarType dtype : {at::kChar, at::kHalf, at::kFloat, at::kDouble}) {
    const Tensor values = at::randint(1, 100, {2, groups, 33}, dtype);
    // Many of these name a row of another group, or no row.
    const Tensor arg =
        indptr.slice(0, 1).unsqueeze(1) + at::randint(-6, 2, values.sizes(), at::kLong);
    const Deterministic poisons_new_tensors;
    const Names kernels = kernels_of([&] {
      EXPECT_TRUE(
          close(ops::index_backward(values.to(device()), Groups::from_indptr(indptr.to(device())),
                                    arg.to(device()), 1),
                plain::gather(values, index, 1, arg), 0, 0));
    });
    EXPECT_EQ(static_cast<bool>(has_kernel(kernels, "place_in_tiles")), device().is_cuda());
  }
}

// Groups that fill a tile, that are all empty, that fall in length, and one that has every row.
TEST_P(Engine, DealsTeamsToGroupsOfAnyLengths) {
  const Tensor ranks = at::arange(1, 1500, at::kLong);
  for (const Tensor& lengths :
       {at::ones_like(ranks), 1499 * (ranks == 700), at::full_like(ranks, 1200).floor_divide(ranks),
        at::tensor({2000}).to(at::kLong)}) {
    for (const int64_t width : {1, 4, 5, 33, 132}) {
      const Names kernels = kernels_of(
          [&] { check_exact_ops(make_problem(lengths, width == 4), 2, width, at::kFloat); });
      EXPECT_EQ(static_cast<bool>(has_kernel(kernels, "reduce_groups")), device().is_cuda());
    }
  }
}

TEST_P(Engine, LeavesOutRowsOfNoGroup) {
  for (const auto& [rows, groups] :
       {std::pair{3000, 299}, {3000, 1500}, {100'000, 299}, {100'000, 1024}, {100'000, 9000}}) {
    const Tensor indptr = at::linspace(rows / 7, rows - rows / 5, groups + 1, at::kLong);
    const Tensor index = plain::index_of(indptr, rows);
    for (const int64_t width : {1, 8, 13}) {
      const Tensor x = at::randint(-9, 10, {rows, width}, at::kFloat);
      const Tensor sum = ops::segment_sum_csr(x.to(device()), indptr.to(device()));
      EXPECT_TRUE(close(sum, plain::scatter("sum", x, index, 0, groups)[0], 0, 0));
      const Deterministic poisons_new_tensors;
      EXPECT_TRUE(close(ops::gather_csr(sum, indptr.to(device()), {}, rows),
                        plain::gather(sum.cpu(), index, 0), 0, 0));
    }
  }
}

TEST_P(Engine, HandlesEveryElementSize) {
  for (const at::ScalarType dtype :
       {at::kBFloat16, at::kHalf, at::kDouble, at::kInt, at::kLong, at::kChar}) {
    for (const int64_t width : {1, 6, 16, 21, 83}) {
      check_exact_ops(make_problem(skewed_lengths(9000), width != 6), 1, width, dtype);
      check_exact_ops(make_problem(long_groups(), width != 6), 1, width, dtype);
    }
  }
}

TEST_P(Engine, HandlesGroupsThatEndOnTileEdges) {
  for (const int64_t length : {1, 7, 31, 127, 255, 256, 1023, 8191}) {
    for (const int64_t rows : few_and_many(17'000)) {
      const Problem problem = make_problem(at::full({rows / length}, length, at::kLong), false);
      check_exact_ops(problem, 1, 1, at::kFloat);
      check_exact_ops(problem, 1, 8, at::kFloat);
    }
  }
}

// Large enough that tiles reach their full size, and that an index is sorted first.
TEST_P(Engine, HandlesFullSizeTiles) {
  for (const auto& [rows, width] : {std::pair{8'000'000, 1}, {1'500'000, 4}, {600'000, 32}}) {
    const Tensor lengths = skewed_lengths(rows).to(device());
    const Tensor sorted = at::repeat_interleave(lengths);
    for (const Tensor& index : {sorted, sorted.index({at::randperm(sorted.numel(), device())})}) {
      const Tensor x =
          at::randint(-9, 10, {index.numel(), width}, at::device(device()).dtype(at::kFloat));
      const Tensor sum = x.new_zeros({lengths.numel(), width}).index_add_(0, index, x);
      const ops::IndexPlan plan(index, lengths.numel());
      EXPECT_TRUE(ops::scatter_sum(x, index, 0, {}, lengths.numel()).equal(sum));
      EXPECT_TRUE(ops::scatter_sum(x, plan, 0).equal(sum));
      EXPECT_TRUE(ops::gather_groups(sum, plan, 0).equal(sum.index_select(0, index)));
    }
  }
}

// CUDA deals a long column into buckets, which these indices fill evenly, unevenly and with runs.
TEST_P(Engine, SumsALongColumn) {
  constexpr int64_t kRows = 4'200'001;
  for (const int64_t groups : {2049, 70'000, 340'000, 1'050'000}) {
    const Tensor even = at::randint(groups, {kRows}, at::kLong);
    for (const Tensor& index : {even, even.masked_fill(even % 3 == 0, groups - 1).to(at::kInt),
                                at::arange(kRows).mul_(groups).floor_divide_(kRows)}) {
      const Tensor x = at::randint(-3, 4, {kRows}, at::kFloat);
      x[5] = kInf;
      const Tensor expected = at::zeros({groups}).index_add_(0, index, x);
      for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16}) {
        EXPECT_TRUE(
            close(ops::scatter_sum(x.to(device(), dtype), index.to(device()), 0, {}, groups),
                  expected.to(dtype), 0, 0))
            << groups << " groups in " << dtype;
      }
    }
  }
}

TEST_P(Engine, AveragesColumnsWithUnsortedHubs) {
  constexpr int64_t kRows = 50'001;
  constexpr int64_t kGroups = 9000;
  const Tensor index = (at::pow(kGroups, at::rand({kRows})) - 1).to(at::kLong);
  const Tensor x = at::randint(-3, 4, {2, kRows}, at::kDouble);
  const Tensor sums = at::zeros({2, kGroups}, at::kDouble).index_add_(1, index, x);
  const Tensor means = sums / index.bincount({}, kGroups).clamp_min(1);
  for (const at::ScalarType dtype : {at::kFloat, at::kDouble, at::kLong}) {
    const Tensor values = x.to(device(), dtype);
    EXPECT_TRUE(close(ops::scatter_sum(values, index.to(device()), 1, {}, kGroups), sums, 0, 0));
    EXPECT_TRUE(close(ops::scatter_mean(values, index.to(device()), 1, {}, kGroups),
                      dtype == at::kLong ? means.floor() : means, 1e-6, 0));
  }
}

// CUDA keeps copies of the hubs' sums. Small whole numbers add up exactly in any order.
TEST_P(Engine, SumsRowsWithUnsortedHubs) {
  constexpr int64_t kRows = 300'000;
  const Tensor index =
      at::where(at::rand({kRows}) < 0.6, at::randint(3, {kRows}) * 1111, at::randint(5000, {kRows}))
          .to(at::kLong);
  const Tensor counts = at::bincount(index, {}, 5000).clamp_min(1).unsqueeze(1);
  for (const at::ScalarType dtype : {at::kFloat, at::kDouble, at::kInt}) {
    const Tensor x = at::randint(-3, 4, {2, kRows, 3}).to(dtype);
    const Tensor sums = x.new_zeros({2, 5000, 3}).index_add_(1, index, x);
    EXPECT_TRUE(same(ops::scatter_sum(x.to(device()), index.to(device()), 1, {}, 5000), sums));
    if (dtype != at::kInt) {
      EXPECT_TRUE(close(ops::scatter_mean(x.to(device()), index.to(device()), 1, {}, 5000),
                        sums / counts, 1e-6, 0));
    }
  }
}

TEST_P(Engine, ComputesStatisticsAcrossTiles) {
  for (const int64_t width : {1, 5, 13, 24, 67}) {
    check_statistics(make_problem(skewed_lengths(width == 1 ? 30'000 : 9000), width != 5), width);
  }
}

TEST_P(Engine, ComputesStatisticsOnTheMergePath) {
  for (const int64_t width : {1, 5, 13, 24}) {
    check_statistics(make_problem(skewed_lengths(few_and_many(2000).back()), width != 5), width);
  }
  check_statistics(make_problem(long_groups(), true), 67);
}

TEST_P(Engine, HasPortableKernelsThatAgree) {
  set_portable_kernels(true);
  const auto restore = c10::make_scope_exit([] { set_portable_kernels(false); });
  const Problem problem = make_problem(skewed_lengths(5000), true);
  check_exact_ops(problem, 1, 19, at::kHalf);
  check_statistics(problem, 16);
}

TEST_P(Engine, RepeatsBitForBitWithAnyThreadCount) {
  const Problem problem = make_problem(skewed_lengths(100'000), true);
  const int threads = at::get_num_threads();
  const auto restore = c10::make_scope_exit([&] { at::set_num_threads(threads); });
  const Deterministic deterministic;
  for (const int64_t width : {1, 8}) {
    const Tensor x = at::randn({problem.index.numel(), width}, device());
    const auto run = [&] {
      return ops::scatter_sum(x, problem.forms[0].second, 0, {}, problem.groups);
    };
    const Tensor first = run();
    for (int repeat = 0; repeat < 12; ++repeat) {
      at::set_num_threads(1 + repeat % 3);
      EXPECT_TRUE(run().equal(first));
    }
  }
}

TEST_P(Engine, ConvertsEvery16BitValue) {
  for (const at::ScalarType dtype : {at::kHalf, at::kBFloat16}) {
    for (const int64_t width : {1, 8}) {
      const Tensor all = at::arange(-32768, 32768, at::kShort).view(dtype).view({-1, width});
      const Tensor pairs = at::stack({all, all.roll(1234, 0)}, 1);
      const Tensor index = at::arange(all.size(0)).repeat_interleave(2);
      EXPECT_TRUE(same(ops::segment_sum_coo(pairs.flatten(0, 1).to(device()), index.to(device())),
                       pairs.to(at::kFloat).sum(1).to(dtype)));
    }
  }
}

// Garbage must give an error and stay in bounds, which the sanitizers check.
TEST_P(Engine, SurvivesRandomIndices) {
  for (const auto& [count, width] : {std::pair{20'000, 1},
                                     {20'000, 3},
                                     {20'000, 32},
                                     {100'000, 1},
                                     {100'000, 3},
                                     {100'000, 32}}) {
    const Tensor x = at::randn({count, width}, device());
    for (const int64_t low : {0, -30'000}) {
      const Tensor junk =
          at::randint(low, 20'000 - low, {9000}, at::device(device()).dtype(at::kLong));
      const Tensor rows = x.slice(0, 0, junk.numel());
      EXPECT_TRUE(fails_with([&] { ops::segment_max_csr(x, junk); }, {"indptr"}));
      EXPECT_TRUE(
          fails_with([&] { ops::gather_csr(rows.slice(0, 1), junk, {}, x.size(0)); }, {"indptr"}));
      const Tensor few = junk.slice(0, 0, 500);
      EXPECT_TRUE(
          fails_with([&] { ops::gather_csr(rows.slice(0, 0, 499), few, {}, count); }, {"indptr"}));
      EXPECT_TRUE(
          fails_with([&] { ops::scatter_softmax(x, Groups::from_indptr(junk), 0); }, {"indptr"}));
      EXPECT_TRUE(fails_with([&] { ops::segment_mean_coo(rows, junk, {}, 20'000); }, {"index"}));
      EXPECT_TRUE(fails_with([&] { ops::scatter_std(rows, junk, 0, 100); }, {"out of range"}));
      EXPECT_TRUE(fails_with([&] { ops::scatter_min(rows, junk, 0, {}, 100); }, {"out of range"}));
    }
  }
}

OFFGRID_ON_EACH_DEVICE(Engine);

}  // namespace
}  // namespace offgrid::test
