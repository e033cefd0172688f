// The CPU chooses its vectors by the width of a row. Each choice is held against float64, with the
// processor's own instructions and with the portable ones.
#include <ATen/Parallel.h>

#include "offgrid/offgrid.h"

#include "graph/plain.h"
#include "points/plain.h"
#include "scatter/plain.h"
#include "support/gradcheck.h"

namespace offgrid::test {
namespace {

class CpuLanes : public testing::TestWithParam<std::tuple<at::ScalarType, bool>> {
 protected:
  void SetUp() override {
    at::manual_seed(0);
    set_portable_kernels(std::get<1>(GetParam()));
  }
  void TearDown() override {
    set_portable_kernels(was_portable_);
    at::set_num_threads(threads_);
  }

  static at::ScalarType dtype() { return std::get<0>(GetParam()); }

  // Small whole numbers, so that every sum is exact in any order.
  static Tensor whole(at::IntArrayRef sizes) { return at::randint(-4, 5, sizes, at::kDouble); }

  // A hub that spans several tiles, groups of up to a few packs, and empty ones.
  static constexpr int64_t kRows = 15'000;
  static constexpr int64_t kGroups = 2000;
  static Tensor skewed_index() {
    const Tensor index = (at::rand({kRows}).pow(3) * kGroups).to(at::kLong);
    return index.masked_fill(at::rand({kRows}) < 0.6, 77);
  }

  static double rounding() {
    if (dtype() == at::kDouble) {
      return 1e-12;
    }
    return dtype() == at::kFloat ? 1e-5 : 1e-2;
  }

 private:
  bool was_portable_ = portable_kernels();
  int threads_ = at::get_num_threads();
};

// The widest rows take several runs of packs, several blocks of columns, and prefetches.
TEST_P(CpuLanes, SumsEdges) {
  constexpr int64_t kSources = 600;
  const Tensor list =
      at::stack({at::randint(kSources, {kRows}, at::kLong), skewed_index()}).slice(1, 0, 2500);
  const ops::GraphPlan plan(list, kSources, kGroups);
  const std::vector<std::pair<int64_t, int64_t>> widths{
      {1, 1},  {1, 2},  {1, 3}, {1, 5},  {1, 8},  {1, 15},  {1, 16},  {1, 17},
      {1, 47}, {1, 70}, {3, 2}, {5, 24}, {3, 48}, {1, 256}, {1, 257}, {1, 1045}};
  for (const auto& [heads, channels] : widths) {
    SCOPED_TRACE(c10::str(heads, " heads of ", channels));
    const Tensor x = whole({kSources, heads, channels});
    const Tensor weight = whole({list.size(1), heads});
    const auto plain = [&](const char* reduce, const Tensor& by) {
      return plain::gather_reduce(reduce, x, list, by, kGroups)[0].to(dtype());
    };
    const Tensor weighted = plain("sum", weight);
    EXPECT_TRUE(same(ops::gather_reduce(x.to(dtype()), plan, weight.to(dtype())), weighted));
    EXPECT_TRUE(same(
        ops::gather_reduce(x.to(dtype()), ops::WeightedGraph(plan, weight.to(dtype()))), weighted));
    EXPECT_TRUE(close(ops::gather_reduce(x.to(dtype()), plan, {}, "mean"), plain("mean", {}),
                      rounding(), 0));
  }
}

// Every 16-bit pattern occurs, so sums overflow, underflow, tie and are NaN.
TEST_P(CpuLanes, RoundsSumsOfEdgesAsLibtorchDoes) {
  const at::ScalarType pattern = dtype() == at::kHalf ? at::kHalf : at::kBFloat16;
  const Tensor all = at::arange(-32768, 32768, at::kShort).view(pattern).to(dtype());
  for (const int64_t width : {2, 4, 16}) {
    const Tensor x = all.view({-1, width});
    const Tensor nodes = at::arange(x.size(0));
    const Tensor list = at::stack({at::cat({nodes, nodes.roll(9)}), nodes.repeat(2)});
    EXPECT_TRUE(same(ops::gather_reduce(x, list, {}, "sum", x.size(0)), x + x.roll(9, 0))) << width;
  }
}

TEST_P(CpuLanes, InterpolatesRows) {
  for (const int64_t width : {1, 2, 3, 6, 8, 15, 16, 17, 49}) {
    const Tensor features = whole({40, width});
    const Tensor idx = at::randint(-1, 40, {300, 3}, at::kInt);
    const Tensor weight = whole({300, 3});
    EXPECT_TRUE(same(ops::stack_three_interpolate(features.to(dtype()), idx, weight.to(dtype())),
                     plain::interpolate(features, idx, weight).to(dtype())))
        << width;
  }
}

TEST_P(CpuLanes, ReducesNarrowRows) {
  const Tensor index = skewed_index();
  for (const int64_t width : {2, 3, 5}) {
    const Tensor x = whole({kRows, width});
    for (const ops::Groups& groups : {ops::Groups(index), {ops::IndexPlan(index, kGroups)}}) {
      EXPECT_TRUE(same(ops::scatter_sum(x.to(dtype()), groups, 0, {}, kGroups),
                       plain::scatter("sum", x, index, 0, kGroups)[0].to(dtype())));
      const auto [values, arg] = ops::scatter_max(x.to(dtype()), groups, 0, {}, kGroups);
      const Tensors expected = plain::scatter("max", x, index, 0, kGroups);
      EXPECT_TRUE(same(values, expected[0].to(dtype())));
      EXPECT_TRUE(same(arg, expected[1]));
    }
  }
}

// Offsets are compared in blocks, and the rest one by one.
TEST_P(CpuLanes, FindsAFallingOffsetAnywhere) {
  const Tensor x = at::ones({200}, dtype());
  for (int64_t position = 2; position < 100; ++position) {
    const Tensor indptr = at::arange(0, 200, 2, position % 3 == 0 ? at::kInt : at::kLong);
    indptr[position] -= 3;
    EXPECT_TRUE(fails_with([&] { ops::segment_sum_csr(x, indptr); },
                           {"decreases", c10::str("at position ", position, " ")}));
  }
}

// The same columns within wide rows take lanes across the row, and so another kernel.
TEST_P(CpuLanes, TakesExponentialsOfNarrowRowsAsOfWideOnes) {
  const Tensor index = skewed_index();
  Tensor wide = (at::randn({2, kRows, 8}) * 5).to(dtype());
  wide.masked_fill_(at::rand(wide.sizes()) < 0.2, -kInf);
  for (const double special : {kInf, kNan}) {
    wide.masked_fill_((at::rand(wide.sizes()) < 0.01) & (index > 200).unsqueeze(1), special);
  }
  using Op = Tensor (*)(const Tensor&, const Tensor&);
  for (const Op op : std::initializer_list<Op>{
           [](const Tensor& x, const Tensor& i) { return ops::scatter_softmax(x, i, 1); },
           [](const Tensor& x, const Tensor& i) { return ops::scatter_log_softmax(x, i, 1); },
           [](const Tensor& x, const Tensor& i) { return ops::scatter_logsumexp(x, i, 1); }}) {
    const Function run = [&](const Tensors& in) { return Tensors{op(in[0], index)}; };
    const Tensor expected = op(wide, index);
    const Tensor cotangent = at::randn_like(expected);
    const Tensor expected_gradient = gradients(run, {wide}, cotangent)[0];
    for (const int64_t width : {1, 2, 3}) {
      const auto narrow = [&](const Tensor& x) { return x.slice(2, 0, width); };
      at::set_num_threads(1);
      const Tensor alone = op(narrow(wide), index);
      at::set_num_threads(3);
      EXPECT_TRUE(same(op(narrow(wide), index), alone));
      EXPECT_TRUE(close(alone, narrow(expected), rounding(), rounding()));
      EXPECT_TRUE(close(gradients(run, {narrow(wide)}, narrow(cotangent))[0],
                        narrow(expected_gradient), 10 * rounding(), 10 * rounding()));
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, CpuLanes,
                         testing::Combine(testing::Values(at::kFloat, at::kBFloat16, at::kHalf,
                                                          at::kDouble),
                                          testing::Bool()),
                         [](const auto& test) {
                           return c10::str(std::get<0>(test.param),
                                           std::get<1>(test.param) ? "Portable" : "");
                         });

}  // namespace
}  // namespace offgrid::test
