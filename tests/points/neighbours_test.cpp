// Grouping and interpolation against plain libtorch, on both sides of each kernel's thresholds.
#include "offgrid/ops/points.h"

#include "points/plain.h"
#include "support/gradcheck.h"

namespace offgrid::test {
namespace {

class PointNeighbours : public DeviceTest {
 protected:
  // Small whole numbers, so that every sum is exact in any order.
  static Tensor whole(at::IntArrayRef sizes) { return at::randint(-2, 3, sizes, at::kDouble); }

  // With runs of equal entries, as the spare slots of a ball have.
  static Tensor indices(int64_t points, at::IntArrayRef sizes) {
    const Tensor idx = at::randint(-1, points, sizes, at::kInt);
    return at::where(at::rand(sizes) < 0.4, idx.narrow(-1, 0, 1), idx);
  }

  static void expect_same(const Function& run, const Function& reference, const Tensors& inputs,
                          at::ScalarType dtype) {
    Tensors moved;
    for (const Tensor& input : inputs) {
      moved.push_back(input.to(device(), input.is_floating_point() ? dtype : input.scalar_type()));
    }
    const Tensor expected = reference(inputs).front();
    EXPECT_TRUE(same(run(moved).front(), expected.to(dtype)));
    const Tensor cotangent = whole(expected.sizes());
    const Tensors expected_gradients = gradients(reference, inputs, cotangent);
    for (const bool is_deterministic : {false, true}) {
      std::optional<Deterministic> deterministic;
      if (is_deterministic) {
        deterministic.emplace();
      }
      const Tensors actual = gradients(run, moved, cotangent.to(device(), dtype));
      for (size_t i = 0; i < actual.size(); ++i) {
        EXPECT_TRUE(same(actual[i], expected_gradients[i].to(dtype)))
            << "gradient " << i << ", deterministic " << is_deterministic;
      }
    }
  }

  static void check(int64_t channels, int64_t points, int64_t centres, int64_t slots,
                    at::ScalarType dtype) {
    SCOPED_TRACE(c10::str(channels, " channels, ", points, " points, ", centres, " x ", slots,
                          " slots, ", dtype));
    const Function interpolate = [](const Tensors& in) {
      return Tensors{plain::interpolate(in[0], in[1], in[2])};
    };
    expect_same(
        [](const Tensors& in) { return Tensors{ops::group_points(in[0], in[1])}; },
        [](const Tensors& in) { return Tensors{plain::look_up(in[0], in[1]).movedim(-1, 1)}; },
        {whole({2, channels, points}), indices(points, {2, centres, slots})}, dtype);
    expect_same(
        [](const Tensors& in) {
          return Tensors{ops::stack_group_points(in[0], in[1], in[2], in[3])};
        },
        [](const Tensors& in) {
          return Tensors{plain::look_up(in[0], in[2], in[1], in[3]).movedim(-1, 1)};
        },
        {whole({2 * points + 1, channels}), at::tensor({points + 1, points}),
         indices(points, {centres, slots}), at::tensor({int64_t{1}, centres - 1})},
        dtype);
    expect_same(
        [](const Tensors& in) { return Tensors{ops::three_interpolate(in[0], in[1], in[2])}; },
        interpolate,
        {whole({2, channels, points}), indices(points, {2, centres * slots, 3}),
         whole({2, centres * slots, 3})},
        dtype);
    expect_same(
        [](const Tensors& in) {
          return Tensors{ops::stack_three_interpolate(in[0], in[1], in[2])};
        },
        interpolate,
        {whole({points, channels}), indices(points, {centres * slots, 3}),
         whole({centres * slots, 3})},
        dtype);
  }
};

TEST_P(PointNeighbours, HandlesEveryPatchShape) {
  for (const int64_t channels : {1, 7, 12, 132}) {
    for (const int64_t slots : {1, 3, 36}) {
      check(channels, 51, 45, slots, slots == 3 ? at::kDouble : at::kFloat);
    }
  }
  check(20, 33, 10, 8, at::kBFloat16);
  check(5, 33, 11, 5, at::kHalf);
  check(8, 33, 10, 8, at::kDouble);
}

// On CUDA, fewer entries are neither staged nor summed in patches.
TEST_P(PointNeighbours, HandlesEveryPatchShapeWithManyEntries) {
  if (device().is_cpu()) {
    GTEST_SKIP() << "the CPU has one path for all sizes";
  }
  for (const int64_t channels : {7, 12}) {
    for (const int64_t slots : {1, 3, 36}) {
      check(channels, 5001, 120'000 / slots + 1, slots, slots == 3 ? at::kDouble : at::kFloat);
    }
  }
}

// A channel fills shared memory, then exceeds it. The backward pass takes the channels in parts.
// Clouds that are read densely are turned into rows.
// CUDA keeps copies of the hubs' sums, in the features or in a workspace for some of the channels.
TEST_P(PointNeighbours, ScattersToHubs) {
  constexpr int64_t kSlots = 3 << 17;
  const int64_t points = device().is_cuda() ? 400'000 : 5000;
  const Tensor index = at::where(at::rand({kSlots}) < 0.6, at::randint(3, {kSlots}) * 1111,
                                 at::randint(points, {kSlots}))
                           .to(device(), at::kLong);
  for (const int64_t channels : {3, 20}) {
    const Tensor x = at::zeros({points, channels}, device()).requires_grad_();
    const Tensor terms = at::randint(-3, 4, {kSlots, channels}, x.options().requires_grad(false));
    const Tensor expected = at::zeros_like(x).index_add_(0, index, terms);
    EXPECT_TRUE(same(gradient(ops::stack_gather_points(x, index) * terms, x), expected));
    const Tensor grouped = ops::group_points(x.t().unsqueeze(0), index.view({1, -1, 32}));
    EXPECT_TRUE(same(gradient(grouped.view({channels, -1}) * terms.t(), x), expected));

    const Tensor blended =
        ops::stack_three_interpolate(x, index.view({-1, 3}), at::ones({kSlots / 3, 3}, device()));
    const Tensor shared = terms.slice(0, 0, kSlots / 3);
    EXPECT_TRUE(same(gradient(blended * shared, x),
                     at::zeros_like(x).index_add_(0, index, shared.repeat_interleave(3, 0))));
  }
}

TEST_P(PointNeighbours, HandlesLargeClouds) {
  check(3, 30'001, 300, 32, at::kFloat);
  check(40, 100'000, 50, 8, at::kFloat);
  check(20, 200'000, 50, 3, at::kHalf);
  check(8, 52'000, 1700, 32, at::kFloat);
  check(9, 9000, 3100, 1, at::kFloat);
  check(4, 100, 1000, 32, at::kFloat);
}

OFFGRID_ON_EACH_DEVICE(PointNeighbours);

// The CPU checks indices in blocks, and the last few one by one.
TEST(PointNeighboursOnCpu, NamesABadIndexWhereverItLies) {
  const Tensor features = at::arange(18, at::kDouble).view({2, 1, 9});
  for (const auto& [dtype, bad] : {std::pair<at::ScalarType, int64_t>{at::kInt, 9},
                                   {at::kInt, -2},
                                   {at::kInt, INT32_MAX},
                                   {at::kLong, 9},
                                   {at::kLong, -2},
                                   {at::kLong, int64_t{1} << 32}}) {
    const Tensor good = at::randint(-1, 9, {2, 10, 7}, dtype);
    EXPECT_TRUE(
        same(ops::group_points(features, good), plain::look_up(features, good).movedim(-1, 1)));
    for (const int64_t position : {0, 31, 45, 69, 70, 139}) {
      const Tensor idx = good.clone();
      idx.view(-1)[position] = bad;
      EXPECT_TRUE(fails_with([&] { ops::group_points(features, idx); },
                             {c10::str("index ", bad, " at position ", position, " is outside")}));
    }
  }
}

}  // namespace
}  // namespace offgrid::test
