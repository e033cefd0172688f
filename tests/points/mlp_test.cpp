// The fused MLP against plain float64 libtorch, on both sides of each kernel's thresholds.
#include <ATen/Context.h>
#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>

#include "points/plain.h"
#include "support/gradcheck.h"

namespace offgrid::test {
namespace {

using Statistics = ops::MlpLayer::Statistics;
using ops::SlotPool;

struct Setting {
  std::vector<int64_t> widths;                             // the features', then each layer's
  int64_t slots = 0;                                       // 0 for interpolation
  int64_t centres = 37;                                    // in each of two clouds
  std::vector<Statistics> statistics{Statistics::kBatch};  // taken in turn
  ops::GroupedMlpOptions options;
  bool is_stack = false;
  int64_t skip = 0;
  std::vector<ops::Activation> activations{ops::Activation::relu()};  // taken in turn
};

// Makes one setting's inputs, and runs them through our op or the plain one.
class Trial {
 public:
  explicit Trial(Setting setting) : s_(std::move(setting)) {
    constexpr int64_t kPoints = 50;
    const auto rows = [&](int64_t count, int64_t channels) {
      return at::randn({2, count, channels});
    };
    const auto laid_out = [&](const Tensor& batch) {
      return s_.is_stack ? batch.flatten(0, 1) : batch;
    };
    const auto features = [&](int64_t count, int64_t channels) {
      return s_.is_stack ? laid_out(rows(count, channels)) : rows(count, channels).transpose(1, 2);
    };
    idx_ =
        laid_out(at::randint(-1, kPoints, {2, s_.centres, s_.slots > 0 ? s_.slots : 3}, at::kInt));
    if (s_.slots > 0) {
      // As in balls, most groups end in repeats of their first slot.
      const Tensor filled =
          at::randint(1, s_.slots + s_.slots / 4 + 2, idx_.narrow(-1, 0, 1).sizes());
      idx_ = at::where(at::arange(s_.slots) < filled, idx_, idx_.narrow(-1, 0, 1));
    }
    weight_ = at::rand(idx_.sizes());
    counts_ = at::tensor({kPoints, kPoints, s_.centres, s_.centres}).view({2, 2});
    // Far from the origin, where offsets would cancel if they were rounded first.
    inputs = {features(kPoints, s_.widths[0]), features(s_.centres, s_.skip),
              laid_out(rows(kPoints, 3)) + 60, laid_out(rows(s_.centres, 3)) + 60};
    int64_t in = s_.widths[0] + s_.skip + (s_.slots > 0 && s_.options.use_xyz ? 3 : 0);
    for (const int64_t out : c10::ArrayRef(s_.widths).slice(1)) {
      const Tensor gamma = at::randn({out}).index_fill_(0, at::tensor({out / 2}), 0);
      inputs.insert(inputs.end(),
                    {at::randn({out, in}) / std::sqrt(in), gamma, at::randn({out}) / 2});
      running_.insert(running_.end(), {at::randn({out}) / 4, at::rand({out}) + 0.5});
      in = out;
    }
  }

  // The result, the running statistics after it, and the gradients.
  [[nodiscard]] Tensors run(at::Device device, at::ScalarType dtype, bool is_plain) const {
    const auto moved = [&](Tensors tensors) {
      for (Tensor& tensor : tensors) {
        tensor = tensor.to(device, dtype, /*non_blocking=*/false, /*copy=*/true);
      }
      return tensors;
    };
    Tensors in = moved(inputs);
    for (const int coordinates : {2, 3}) {
      in[coordinates] = inputs[coordinates].to(device, at::promote_types(dtype, at::kFloat));
    }
    Tensors results = moved(running_);
    results.insert(results.begin(), forward(in, results, is_plain));
    const Tensor cotangent = (at::arange(results[0].numel()) % 7 - 2.5)
                                 .view(results[0].sizes())
                                 .to(results[0].options());
    const Function function = [&](const Tensors& leaves) {
      return Tensors{forward(leaves, moved(running_), is_plain)};
    };
    std::ranges::move(gradients(function, in, cotangent), std::back_inserter(results));
    return results;
  }

  Tensors inputs;

 private:
  [[nodiscard]] Tensor forward(const Tensors& in, const Tensors& running, bool is_plain) const {
    std::vector<ops::MlpLayer> layers;
    for (size_t i = 0; i + 1 < s_.widths.size(); ++i) {
      layers.push_back({.weight = in[4 + 3 * i],
                        .gamma = in[5 + 3 * i],
                        .beta = in[6 + 3 * i],
                        .statistics = s_.statistics[i % s_.statistics.size()],
                        .running_mean = running[2 * i],
                        .running_var = running[2 * i + 1],
                        .momentum = 0.25,
                        .activation = s_.activations[i % s_.activations.size()]});
    }
    const Tensor idx = idx_.to(in[0].device());
    if (s_.slots == 0) {
      const Tensor weight = weight_.to(idx.device());
      const auto op = s_.is_stack ? ops::stack_interpolated_mlp : ops::interpolated_mlp;
      return is_plain ? plain::interpolated_mlp(in[0], idx, weight, in[1], layers)
                      : op(in[0], idx, weight, in[1], layers, {});
    }
    const Tensor xyz_cnt = s_.is_stack ? counts_[0].to(idx.device()) : Tensor();
    const Tensor new_cnt = s_.is_stack ? counts_[1].to(idx.device()) : Tensor();
    if (is_plain) {
      return plain::grouped_mlp(in[2], in[3], in[0], idx, layers, s_.options, xyz_cnt, new_cnt);
    }
    return s_.is_stack ? ops::stack_grouped_mlp(in[2], xyz_cnt, in[3], new_cnt, in[0], idx, layers,
                                                s_.options)
                       : ops::grouped_mlp(in[2], in[3], in[0], idx, layers, s_.options);
  }

  Setting s_;
  Tensor idx_;
  Tensor weight_;
  Tensor counts_;
  Tensors running_;
};

class PointMlp : public DeviceTest {
 protected:
  // Errors are relative to each tensor's norm. Rounding may tip a ReLU or a maximum the other way,
  // which leaves the result alone but moves a gradient by one slot's share.
  static void check(const Setting& setting, at::ScalarType dtype = at::kFloat,
                    double of_values = 3e-6, double of_gradients = 5e-3) {
    SCOPED_TRACE(c10::str("widths ", at::IntArrayRef(setting.widths), ", ", setting.centres, " x ",
                          setting.slots, " slots"));
    const Trial trial(setting);
    const Tensors actual = trial.run(device(), dtype, false);
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const Tensors expected = trial.run(at::kCPU, at::kDouble, true);
    ASSERT_EQ(actual.size(), expected.size());
    for (size_t i = 0; i < actual.size(); ++i) {
      ASSERT_EQ(actual[i].sizes(), expected[i].sizes());
      const double allowed = i < 2 * setting.widths.size() - 1 ? of_values : of_gradients;
      EXPECT_LE((actual[i].cpu() - expected[i]).norm().item<double>(),
                allowed * (expected[i].norm().item<double>() + 0.1))
          << "tensor " << i;
    }
    EXPECT_TRUE(actual[0].is_contiguous());
  }

  // Too few rows for anything to tip.
  static void check_closely(const Setting& setting) { check(setting, at::kFloat, 3e-6, 3e-5); }
};

TEST_P(PointMlp, PoolsEveryNumberOfSlots) {
  for (const int64_t slots : {1, 7, 8, 20, 64, 65, 128, 129}) {
    check_closely({.widths = {2, 8, 12}, .slots = slots, .centres = 9});
    check_closely({.widths = {2, 8, 12},
                   .slots = slots,
                   .centres = 9,
                   .options = {.pool = SlotPool::kMean},
                   .is_stack = true});
  }
}

TEST_P(PointMlp, HandlesEveryWidth) {
  for (const std::vector<int64_t>& widths :
       std::vector<std::vector<int64_t>>{{0, 1},
                                         {13, 33},
                                         {14, 64, 96, 130},
                                         {40, 256, 256, 256},
                                         {5, 16, 257},
                                         {40, 1024},
                                         {20, 40, 1024, 24},
                                         {5, 16, 1025},
                                         {1, 9, 40, 9, 70, 9, 8},
                                         {1, 8, 8, 8, 8, 8, 8, 8}}) {
    check_closely({.widths = widths, .slots = 6, .centres = 7});
    check_closely({.widths = widths, .centres = 24, .skip = 3});
  }
  check_closely({.widths = {4, 16}, .slots = 5, .options = {.use_xyz = false}});
  check_closely(
      {.widths = {20, 16, 8}, .slots = 5, .options = {.use_xyz = false}, .is_stack = true});
  check_closely({.widths = {20, 16, 8}, .slots = 5, .options = {.offset_scale = 0.25}});
  check_closely({.widths = {6, 32, 40}});
  check_closely({.widths = {6, 32}, .is_stack = true, .skip = 2});
}

TEST_P(PointMlp, MixesKindsOfStatistics) {
  using enum Statistics;
  for (const std::vector<Statistics>& statistics : std::vector<std::vector<Statistics>>{
           {kRunning}, {kNone}, {kRunning, kBatch}, {kBatch, kNone, kRunning}}) {
    check_closely({.widths = {3, 16, 8, 24}, .slots = 10, .centres = 9, .statistics = statistics});
    check_closely({.widths = {3, 16, 8, 24}, .statistics = statistics, .is_stack = true});
    check_closely({.widths = {3, 1028, 8, 24}, .slots = 3, .centres = 9, .statistics = statistics});
    check({.widths = {3, 16, 8}, .slots = 4, .statistics = statistics}, at::kDouble, 1e-12, 1e-11);
  }
}

TEST_P(PointMlp, TakesAnActivationForEachLayer) {
  using ops::Activation;
  for (const std::vector<Activation>& activations :
       std::vector<std::vector<Activation>>{{Activation::relu(), Activation::none()},
                                            {Activation::none(), Activation::leaky_relu(0.2)},
                                            {Activation::leaky_relu()}}) {
    // Batch statistics would cancel the beta of a layer without an activation before them.
    const std::vector statistics{Statistics::kBatch, activations[0].negative_slope == 1
                                                         ? Statistics::kRunning
                                                         : Statistics::kBatch};
    for (const int64_t width : {24, 1028}) {
      for (const SlotPool pool : {SlotPool::kMax, SlotPool::kMean}) {
        check_closely({.widths = {20, 16, width},
                       .slots = 20,
                       .centres = 5,
                       .statistics = statistics,
                       .options = {.pool = pool},
                       .activations = activations});
      }
      check_closely({.widths = {6, 16, width},
                     .centres = 16,
                     .statistics = statistics,
                     .activations = activations});
    }
  }
  EXPECT_TRUE(
      fails_with([] { check({.widths = {2, 4}, .activations = {Activation::leaky_relu(-1)}}); },
                 {"negative_slope must lie in [0, 1]"}));
}

// Enough rows for the tallest tiles, and for each block to take several.
TEST_P(PointMlp, SumsOverManyTiles) {
  check({.widths = {1, 32, 64}, .slots = 24, .centres = 1501});
  check({.widths = {16, 128, 128, 256}, .slots = 64, .centres = 150});
  check({.widths = {8, 64, 32}, .centres = 36'000});
  check({.widths = {2, 8, 1030},
         .slots = 24,
         .centres = 200,
         .statistics = {Statistics::kRunning, Statistics::kBatch}});
}

TEST_P(PointMlp, KeepsStatisticsExactBesideALargeMean) {
  const Tensor xyz = at::randn({1, 500, 3}, device());
  const Tensor features = at::randn({1, 1, 500}, device()) + 3000;
  const ops::MlpLayer layer{.weight = floats({1}).view({1, 1}),
                            .statistics = Statistics::kBatch,
                            .running_mean = floats({0}),
                            .running_var = floats({0}),
                            .momentum = 1};
  ops::grouped_mlp(xyz, xyz.slice(1, 0, 25), features,
                   at::arange(500, device()).to(at::kInt).view({1, 25, 20}), layer,
                   {.use_xyz = false});
  EXPECT_TRUE(close(layer.running_var[0], features.to(at::kDouble).var(), 1e-4, 0));
}

TEST_P(PointMlp, PassesOnNaN) {
  const Tensor xyz = at::zeros({1, 20, 3}, device());
  const Tensor features = at::ones({1, 1, 20}, device());
  features[0][0][19] = kNan;
  const Tensor idx = at::arange(20, device()).to(at::kInt).view({1, 2, 10});
  const std::vector<ops::MlpLayer> layers(2, {.weight = floats({2}).view({1, 1})});
  for (const SlotPool pool : {SlotPool::kMax, SlotPool::kMean}) {
    EXPECT_TRUE(holds(ops::grouped_mlp(xyz, xyz.slice(1, 0, 2), features, idx, layers,
                                       {.pool = pool, .use_xyz = false}),
                      {4, kNan}));
  }
}

TEST_P(PointMlp, PoolsStoredRows) {
  for (const int64_t slots : {1, 13, 256, 257}) {
    for (const SlotPool pool : {SlotPool::kMax, SlotPool::kMean}) {
      SCOPED_TRACE(c10::str(slots, " slots, pool ", static_cast<int>(pool)));
      const auto layers = [](const Tensors& in) {
        return std::vector<ops::MlpLayer>{
            {.weight = in[1], .beta = in[2]},
            {.weight = in[3], .gamma = in[4], .statistics = Statistics::kBatch}};
      };
      const Function ours = [&](const Tensors& in) {
        return Tensors{ops::pooled_mlp(in[0], layers(in), pool)};
      };
      const Function theirs = [&](const Tensors& in) {
        const Tensor y = plain::mlp(in[0], layers(in));
        return Tensors{pool == SlotPool::kMax ? std::get<0>(y.max(-2)) : y.mean(-2)};
      };
      Tensors given;
      Tensors exact;
      for (const Tensor& input : {at::randn({3, 7, slots, 5}), at::randn({9, 5}), at::randn({9}),
                                  at::randn({35, 9}), at::randn({35})}) {
        given.push_back(input.to(device()));
        exact.push_back(input.to(at::kDouble));
      }
      EXPECT_TRUE(close(ours(given)[0], theirs(exact)[0], 1e-5, 1e-5));
      const Tensor cotangent = at::randn({3, 7, 35});
      const Tensors actual = gradients(ours, given, cotangent.to(device()));
      const Tensors expected = gradients(theirs, exact, cotangent.to(at::kDouble));
      for (size_t i = 0; i < expected.size(); ++i) {
        EXPECT_TRUE(close(actual[i], expected[i], 1e-3, 1e-3)) << "gradient " << i;
      }
    }
  }
  const ops::MlpLayer layer{.weight = floats({2}).view({1, 1})};
  EXPECT_TRUE(
      holds(ops::pooled_mlp(floats({1, 3, 2, 5, kNan, 7}).view({2, 3, 1}), layer), {6, kNan}));
  EXPECT_TRUE(fails_with([&] { ops::pooled_mlp(floats({}).view({2, 0, 1}), layer); },
                         {"pooled_mlp", "at least one slot"}));
}

TEST_P(PointMlp, CountsEachTrainingBatchOnce) {
  const Tensor xyz = at::randn({2, 10, 3}, device());
  const Tensor idx = at::randint(10, {2, 10, 4}, at::kInt).to(device());
  for (const int64_t width : {8, 260}) {
    const Tensor counts = longs({10, 20});
    std::vector<ops::MlpLayer> layers{
        {.weight = at::randn({width, 3}, device()).requires_grad_(),
         .statistics = Statistics::kBatch,
         .num_batches_tracked = counts[0]},
        {.weight = at::randn({4, width}, device()), .num_batches_tracked = counts[1]}};
    ops::grouped_mlp(xyz, xyz, {}, idx, layers).sum().backward();
    ops::pooled_mlp(xyz, layers).sum().backward();
    torch::autograd::grad({ops::apply_mlp(xyz, layers).sum()}, {layers[0].weight}, {}, {},
                          /*create_graph=*/true);
    EXPECT_TRUE(holds(counts, {13, 20}));
    layers[1].num_batches_tracked = floats({0});
    EXPECT_TRUE(fails_with([&] { ops::apply_mlp(xyz, layers); }, {"layer 1", "one int64"}));
  }
}

TEST_P(PointMlp, RunsInLowPrecision) {
  for (const Setting& setting :
       {Setting{.widths = {2, 64, 64}, .slots = 32}, Setting{.widths = {30, 32, 1030}, .slots = 16},
        Setting{.widths = {30, 64, 64}}}) {
    check(setting, at::kHalf, 3e-3, 0.1);
    {
      at::globalContext().setAllowTF32CuBLAS(true);
      const auto restore =
          c10::make_scope_exit([] { at::globalContext().setAllowTF32CuBLAS(false); });
      check(setting, at::kFloat, 2e-3, 0.1);
    }
    at::autocast::set_autocast_enabled(device().type(), true);
    const auto restore = c10::make_scope_exit([] {
      at::autocast::set_autocast_enabled(device().type(), false);
      at::autocast::clear_cache();
    });
    check(setting, at::kFloat, 2e-2, 0.3);
  }
}

// On CUDA the table's float64 check of second derivatives does not reach the float32 kernels.
TEST_P(PointMlp, HasSecondDerivativesInFloat32) {
  for (const int64_t width : {8, 260}) {
    const Tensor idx = at::randint(6, {1, 4, 3}, at::kInt);
    const Tensors inputs{at::randn({1, 6, 3}), at::randn({width, 3}), at::randn({width}),
                         at::randn({2, width})};
    const auto second = [&](at::Device on, at::ScalarType dtype) {
      const Function run = [&](const Tensors& in) {
        const std::vector<ops::MlpLayer> layers{
            {.weight = in[1], .gamma = in[2], .statistics = Statistics::kBatch}, {.weight = in[3]}};
        return Tensors{ops::grouped_mlp(in[0], in[0].slice(1, 0, 4), {}, idx.to(on), layers)};
      };
      const at::TensorOptions options = at::device(on).dtype(dtype);
      const Function first = [&](const Tensors& in) {
        return gradients(run, in, at::ones({1, 2, 4}, options), true);
      };
      Tensors moved;
      std::ranges::transform(inputs, std::back_inserter(moved),
                             [&](const Tensor& input) { return input.to(options); });
      return gradients(first, moved, moved[0].sin())[1];
    };
    EXPECT_TRUE(close(second(device(), at::kFloat), second(at::kCPU, at::kDouble), 1e-3, 1e-3));
  }
}

TEST_P(PointMlp, RefusesForwardModeDerivatives) {
  const uint64_t level = torch::autograd::forward_ad::enter_dual_level();
  const auto leave =
      c10::make_scope_exit([&] { torch::autograd::forward_ad::exit_dual_level(level); });
  const Tensor centres = at::randn({1, 4, 3}, device());
  const Tensor xyz = at::_make_dual(centres, at::ones_like(centres), static_cast<int64_t>(level));
  const ops::MlpLayer layer{.weight = centres[0]};
  EXPECT_TRUE(fails_with(
      [&] { ops::grouped_mlp(xyz, centres, {}, longs({0, 1, 2, 3}).view({1, 4, 1}), layer); },
      {"grouped_mlp: forward-mode"}));
}

TEST_P(PointMlp, GivesInterpolationWeightsAGradient) {
  const Tensor idx = at::randint(6, {9, 3}, at::kInt).to(device());
  const std::vector<ops::MlpLayer> layers{
      {.weight = at::randn({4, 2}, at::kDouble).to(device()), .statistics = Statistics::kBatch}};
  const Function run = [&](const Tensors& in) {
    return Tensors{ops::stack_interpolated_mlp(in[0], idx, in[1], {}, layers)};
  };
  EXPECT_TRUE(gradcheck(run, {at::randn({6, 2}, at::kDouble).to(device()),
                              at::rand({9, 3}, at::kDouble).to(device())}));
}

OFFGRID_ON_EACH_DEVICE(PointMlp);

}  // namespace
}  // namespace offgrid::test
