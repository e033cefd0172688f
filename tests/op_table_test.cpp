// What every op promises, checked for each row of the table on each device.
#include "support/op_table.h"

#include <algorithm>
#include <array>
#include <future>
#include <set>
#include <tuple>

#include <ATen/autocast_mode.h>
#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>

#if OFFGRID_CUDA
#include <ATen/cuda/CUDAGraph.h>
#include <ATen/cuda/Sleep.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#endif

#include "offgrid/runtime.h"

namespace offgrid::test {
namespace {

const std::vector<OpRow>& table() {
  static const std::vector<OpRow> rows = [] {
    std::vector<OpRow> all = indptr_rows();
    std::ranges::move(scatter_rows(), std::back_inserter(all));
    std::ranges::move(graph_rows(), std::back_inserter(all));
    std::ranges::move(geometry_rows(), std::back_inserter(all));
    std::ranges::move(point_rows(), std::back_inserter(all));
    std::ranges::move(voxel_rows(), std::back_inserter(all));
    std::ranges::move(sphere_rows(), std::back_inserter(all));
    std::ranges::move(weather_rows(), std::back_inserter(all));
    std::ranges::move(attention_rows(), std::back_inserter(all));
    std::ranges::move(decoder_attention_rows(), std::back_inserter(all));
    std::ranges::move(norm_rows(), std::back_inserter(all));
    std::ranges::move(transformer_rows(), std::back_inserter(all));
    return all;
  }();
  return rows;
}

// Integer values are small and never 0.
Tensors cast(const Tensors& inputs, at::ScalarType dtype, at::Device device) {
  Tensors result;
  for (Tensor input : inputs) {
    if (input.is_floating_point() && !at::isFloatingType(dtype)) {
      input = (3 * (dtype == at::kByte ? input.abs() : input)).round().to(dtype);
    }
    result.push_back(input.to(device, input.is_floating_point() ? dtype : input.scalar_type(),
                              /*non_blocking=*/false, /*copy=*/true));
  }
  return result;
}

// One rounding to a 16-bit type, or a few in float32 and float64.
double tolerance(at::ScalarType dtype) {
  switch (dtype) {
    case at::kHalf:
      return 0x1.1p-11;
    case at::kBFloat16:
      return 0x1.1p-8;
    case at::kFloat:
      return 4e-6;
    default:
      return 1e-13;
  }
}

void expect_all_close(const Tensors& actual, const Tensors& expected, double rtol, double atol) {
  ASSERT_EQ(actual.size(), expected.size());
  for (size_t i = 0; i < actual.size(); ++i) {
    EXPECT_TRUE(close(actual[i], expected[i], rtol, atol)) << "result " << i;
  }
}

// Atomics may add in another order.
void expect_same_float32(const Tensors& actual, const Tensors& expected) {
  expect_all_close(actual, expected, 1e-5, 1e-5);
  for (size_t i = 0; i < std::min(actual.size(), expected.size()); ++i) {
    EXPECT_EQ(actual[i].dtype(), expected[i].dtype());
  }
}

// The results, then the gradients for a cotangent that depends on nothing but the shape.
Tensors run_both_ways(const Sample& sample, const Tensors& inputs) {
  Tensors results = sample.run(inputs);
  if (const Tensor first = results.front(); first.is_floating_point()) {
    const Tensor steps = at::arange(first.numel(), first.options().dtype(at::kLong));
    const Tensor cotangent = (steps % 7 - 2).to(first.dtype()).view(first.sizes());
    std::ranges::move(gradients(sample.run, inputs, cotangent), std::back_inserter(results));
  }
  return results;
}

Tensors call_by_name(const std::string& name, const Sample& sample, const Tensors& inputs) {
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(("offgrid::" + name).c_str(),
                                                                 sample.overload.c_str());
  Keywords keywords = sample.keywords;
  if (sample.keywords_from_inputs) {
    keywords.merge(sample.keywords_from_inputs(inputs));
  }
  c10::Stack stack;
  auto next = inputs.begin();
  for (const c10::Argument& parameter : op.schema().arguments()) {
    if (keywords.contains(parameter.name())) {
      stack.push_back(keywords.at(parameter.name()));
    } else if (next != inputs.end() && parameter.type()->str().starts_with("Tensor")) {
      stack.emplace_back((next++)->clone());
    } else {
      stack.push_back(parameter.default_value().value_or(c10::IValue()));
    }
  }
  op.callBoxed(stack);
  Tensors results;
  for (const c10::IValue& value : stack) {
    std::ranges::move(value.isTensor() ? Tensors{value.toTensor()} : value.toTensorVector(),
                      std::back_inserter(results));
  }
  return results;
}

Sample by_name(const std::string& name, const Sample& sample) {
  Sample named = sample;
  named.run = [=](const Tensors& inputs) { return call_by_name(name, sample, inputs); };
  return named;
}

class OpTable : public testing::TestWithParam<std::tuple<size_t, at::DeviceType>> {
 protected:
  void SetUp() override { require_device(device().type()); }

  static const OpRow& row() { return table()[std::get<0>(GetParam())]; }
  static at::Device device() { return std::get<1>(GetParam()); }

  static void for_each_sample(at::ScalarType dtype,
                              const std::function<void(const Sample&, const Tensors&)>& check) {
    for (const Sample& sample : row().samples()) {
      if (!sample.has_16_bits && (dtype == at::kHalf || dtype == at::kBFloat16)) {
        continue;
      }
      SCOPED_TRACE(sample.label + " in " + c10::toString(dtype));
      check(sample, cast(sample.inputs, dtype, device()));
      synchronize();
    }
  }
};

TEST_P(OpTable, MatchesPlainLoops) {
  for (const auto dtype : row().dtypes.empty() ? std::vector{at::kDouble} : row().dtypes) {
    for_each_sample(dtype, [&](const Sample& sample, const Tensors& inputs) {
      const Tensors originals = cast(sample.inputs, dtype, at::kCPU);
      const Tensors expected = sample.reference(originals);
      const Tensors actual = sample.run(inputs);
      expect_all_close(actual, expected, tolerance(dtype),
                       tolerance(dtype == at::kDouble ? dtype : at::kFloat));
      EXPECT_EQ(actual.front().scalar_type(),
                row().dtypes.empty() ? expected.front().scalar_type() : dtype);
      EXPECT_EQ(actual.front().device(), inputs.front().device());
      expect_all_close(inputs, originals, 0, 0);
      EXPECT_FALSE(actual.front().is_alias_of(inputs.front()));
    });
  }
}

TEST_P(OpTable, IsCallableByName) {
  bool was_called = false;
  for_each_sample(at::kFloat, [&](const Sample& sample, const Tensors& inputs) {
    if (sample.callable_by_name) {
      expect_same_float32(run_both_ways(by_name(row().name, sample), inputs),
                          run_both_ways(sample, inputs));
      was_called = true;
    }
  });
  EXPECT_TRUE(was_called) << "each op needs a schema, and a sample for it";
}

TEST_P(OpTable, TakesAnyStrides) {
  for_each_sample(at::kFloat, [](const Sample& sample, const Tensors& inputs) {
    Tensors gapped;
    Tensors transposed;
    Tensors misaligned;
    for (const Tensor& input : inputs) {
      gapped.push_back(at::stack({at::zeros_like(input), input}, -1).select(-1, 1));
      transposed.push_back(input.transpose(0, -1).contiguous().transpose(0, -1));
      misaligned.push_back(
          at::constant_pad_nd(input.flatten(), {1, 0}).slice(0, 1).view(input.sizes()));
    }
    for (const Tensors& views : {gapped, transposed, misaligned}) {
      expect_same_float32(run_both_ways(sample, views), run_both_ways(sample, inputs));
    }
  });
}

TEST_P(OpTable, RepeatsBitForBit) {
  const Deterministic deterministic;
  for_each_sample(at::kFloat, [](const Sample& sample, const Tensors& inputs) {
    const Tensors first = run_both_ways(sample, inputs);
    for (const Tensor& result : first) {
      EXPECT_FALSE(result.isnan().any().item<bool>()) << "an element was never written";
    }
    expect_all_close(run_both_ways(sample, inputs), first, 0, 0);
  });
}

TEST_P(OpTable, WorksUnderAutocastAndInferenceMode) {
  for_each_sample(at::kFloat, [](const Sample& sample, const Tensors& inputs) {
    const Tensors expected = run_both_ways(sample, inputs);
    {
      at::autocast::set_autocast_enabled(device().type(), true);
      const auto restore =
          c10::make_scope_exit([] { at::autocast::set_autocast_enabled(device().type(), false); });
      const Tensors actual = run_both_ways(sample, inputs);
      if (row().follows_autocast) {
        EXPECT_EQ(
            actual.front().scalar_type(),
            row().widens_result ? at::kFloat : at::autocast::get_autocast_dtype(device().type()));
        EXPECT_TRUE(close(actual.front(), expected.front(), 0.05, 0.05));
      } else {
        expect_same_float32(actual, expected);
      }
    }
    const c10::InferenceMode inference;
    expect_same_float32({sample.run(cast(sample.inputs, at::kFloat, device())).front()},
                        {expected.front()});
  });
}

TEST_P(OpTable, RunsFromSeveralThreads) {
  const Sample sample = row().samples().front();
  const Tensors inputs = cast(sample.inputs, at::kFloat, device());
  std::vector<std::future<Tensors>> runs(8);
  for (auto& run : runs) {
    run = std::async(std::launch::async, run_both_ways, sample, inputs);
  }
  for (auto& run : runs) {
    expect_same_float32(run.get(), run_both_ways(sample, inputs));
  }
}

TEST_P(OpTable, ExplainsBadInputAndGoesOn) {
  ASSERT_FALSE(row().bad_inputs.empty());
  const Sample sample = row().samples().front();
  for (const BadInput& bad : row().bad_inputs) {
    std::vector<std::string> fragments = bad.message;
    fragments.push_back(row().name + ":");
    EXPECT_TRUE(fails_with([&] { bad.action(device()); }, fragments)) << bad.message.front();
    expect_all_close(sample.run(cast(sample.inputs, at::kDouble, device())),
                     sample.reference(sample.inputs), 1e-12, 1e-12);
  }
}

using DifferentiableOpTable = OpTable;

TEST_P(DifferentiableOpTable, MatchesFiniteDifferences) {
  for_each_sample(at::kDouble, [](const Sample& sample, const Tensors& inputs) {
    EXPECT_TRUE(gradcheck(sample.run, inputs));
    if (row().has_second_derivative) {
      EXPECT_TRUE(gradgradcheck(sample.run, inputs));
    } else {
      EXPECT_TRUE(fails_with([&] { gradgradcheck(sample.run, inputs); },
                             {row().name, "no second derivative"}));
    }
  });
}

TEST_P(DifferentiableOpTable, HasAccurateGradientsInLowPrecision) {
  for (const auto dtype : {at::kHalf, at::kBFloat16, at::kFloat}) {
    if (std::ranges::count(row().dtypes, dtype) == 0) {
      continue;
    }
    for_each_sample(dtype, [&](const Sample& sample, const Tensors& inputs) {
      // A gradient may start from a rounded result, and add up several terms of about 4.
      expect_all_close(run_both_ways(sample, inputs),
                       run_both_ways(sample, cast(inputs, at::kDouble, at::kCPU)),
                       4 * tolerance(dtype), 16 * tolerance(dtype));
    });
  }
}

using HostOpTable = OpTable;

TEST_P(HostOpTable, GivesTheSameShapesOnMeta) {
  for_each_sample(at::kFloat, [](const Sample& sample, const Tensors& inputs) {
    if (sample.reads_size_from_data) {
      return;
    }
    const Tensors real = run_both_ways(sample, inputs);
    const Tensors meta = run_both_ways(sample, cast(inputs, at::kFloat, at::kMeta));
    ASSERT_EQ(meta.size(), real.size());
    for (size_t i = 0; i < real.size(); ++i) {
      EXPECT_TRUE(meta[i].is_meta());
      EXPECT_EQ(meta[i].sizes(), real[i].sizes());
      EXPECT_EQ(meta[i].dtype(), real[i].dtype());
    }
  });
}

#if OFFGRID_CUDA
using CudaOpTable = OpTable;

TEST_P(CudaOpTable, RefusesMixedDevices) {
  for_each_sample(at::kFloat, [](const Sample& sample, const Tensors& inputs) {
    for (size_t i = 1; i < inputs.size(); ++i) {
      Tensors mixed = inputs;
      mixed[i] = mixed[i].cpu();
      EXPECT_TRUE(
          fails_with([&] { sample.run(mixed); }, {row().name, "cpu", "cuda", "same device"}));
    }
  });
}

// The inputs arrive late, so an op on any other stream would read zeros.
TEST_P(CudaOpTable, UsesTheCurrentStream) {
  for_each_sample(at::kFloat, [](const Sample& sample, const Tensors& inputs) {
    const Tensors expected = run_both_ways(sample, inputs);
    synchronize();
    const c10::cuda::CUDAStreamGuard side(c10::cuda::getStreamFromPool());
    Tensors late;
    for (const Tensor& input : inputs) {
      late.push_back(at::zeros_like(input));
    }
    at::cuda::sleep(1'000'000);
    for (size_t i = 0; i < inputs.size(); ++i) {
      late[i].copy_(inputs[i]);
    }
    expect_same_float32(run_both_ways(sample, late), expected);
  });
}

TEST_P(CudaOpTable, RunsFromEightThreadsOnTwoStreams) {
  const Sample sample = row().samples().front();
  const Tensors inputs = cast(sample.inputs, at::kFloat, device());
  synchronize();
  const std::array streams{c10::cuda::getStreamFromPool(), c10::cuda::getStreamFromPool()};
  std::vector<std::future<Tensors>> runs(8);
  for (size_t i = 0; i < runs.size(); ++i) {
    runs[i] = std::async(std::launch::async, [&, stream = streams.at(i % 2)] {
      const c10::cuda::CUDAStreamGuard guard(stream);
      Tensors results = run_both_ways(sample, inputs);
      stream.synchronize();
      return results;
    });
  }
  for (auto& run : runs) {
    expect_same_float32(run.get(), run_both_ways(sample, inputs));
  }
}

TEST_P(CudaOpTable, KeepsNoMemory) {
  const BackwardOnThisThread in_order;
  const Sample sample = row().samples().front();
  const Tensors inputs = cast(sample.inputs, at::kFloat, device());
  const auto bytes_after = [&](int steps) {
    for (int step = 0; step < steps; ++step) {
      run_both_ways(sample, inputs);
    }
    return c10::cuda::CUDACachingAllocator::getDeviceStats(inputs.front().device().index())
        .requested_bytes[0]
        .current;
  };
  const int64_t warm = bytes_after(2);
  EXPECT_LE(bytes_after(20), warm);
}

TEST_P(CudaOpTable, CanBeCapturedInAGraph) {
  const c10::cuda::CUDAStreamGuard side(c10::cuda::getStreamFromPool());
  for_each_sample(at::kFloat, [](const Sample& sample, const Tensors& inputs) {
    // The first run also creates cuBLAS's handles, which a capture cannot.
    if (sample.reads_size_from_data || run_both_ways(sample, inputs).front().numel() == 0) {
      return;
    }
    at::cuda::CUDAGraph graph;
    graph.capture_begin();
    const Tensors captured = run_both_ways(sample, inputs);
    graph.capture_end();
    for (const Tensor& input : inputs) {
      if (input.is_floating_point()) {
        row().takes_negatives ? input.mul_(-1.25) : input.add_(1);
      }
    }
    graph.replay();
    expect_same_float32(captured, run_both_ways(sample, inputs));
  });
}
#endif

auto rows_on(const std::vector<at::DeviceType>& devices, bool differentiable_only = false) {
  std::vector<size_t> rows;
  for (size_t i = 0; i < table().size(); ++i) {
    if (!differentiable_only || !table()[i].dtypes.empty()) {
      rows.push_back(i);
    }
  }
  return testing::Combine(testing::ValuesIn(rows), testing::ValuesIn(devices));
}

std::string name_of_row(const testing::TestParamInfo<OpTable::ParamType>& test) {
  const auto [row, device] = test.param;
  return table()[row].name + "_" + c10::DeviceTypeName(device, true);
}

INSTANTIATE_TEST_SUITE_P(, OpTable, rows_on({at::kCPU, at::kCUDA}), name_of_row);
INSTANTIATE_TEST_SUITE_P(, DifferentiableOpTable, rows_on({at::kCPU, at::kCUDA}, true),
                         name_of_row);
INSTANTIATE_TEST_SUITE_P(, HostOpTable, rows_on({at::kCPU}), name_of_row);
#if OFFGRID_CUDA
INSTANTIATE_TEST_SUITE_P(, CudaOpTable, rows_on({at::kCUDA}), name_of_row);
#endif

std::set<std::string>& dispatched_ops() {
  static std::set<std::string> names;
  return names;
}

// A public op needs a row, unless it builds a plan, which tests/python covers. A primitive, whose
// name starts with '_', must be reached by some row.
TEST(OpRegistry, HasNoOpThatTheTableLeavesOut) {
  const at::CallbackHandle watcher = at::addThreadLocalCallback(at::RecordFunctionCallback(
      [](const at::RecordFunction& call) -> std::unique_ptr<at::ObserverContext> {
        dispatched_ops().insert(call.name());
        return nullptr;
      }));
  std::set<std::string> rows;
  for (const OpRow& row : table()) {
    rows.insert("offgrid::" + row.name);
    for (const Sample& sample : row.samples()) {
      run_both_ways(sample, sample.inputs);
      if (sample.callable_by_name) {
        run_both_ways(by_name(row.name, sample), sample.inputs);
      }
    }
  }
  at::removeCallback(watcher);

  for (const c10::OperatorName& op : c10::Dispatcher::singleton().getAllOpNames()) {
    if (op.name.starts_with("offgrid::")) {
      const bool is_primitive = op.name.starts_with("offgrid::_");
      const auto handle =
          c10::Dispatcher::singleton().findSchemaOrThrow(op.name.c_str(), op.overload_name.c_str());
      const bool builds_plan =
          !is_primitive && handle.schema().returns().front().type()->kind() == c10::ListType::Kind;
      EXPECT_TRUE(builds_plan || (is_primitive ? dispatched_ops() : rows).contains(op.name))
          << op.name;
      EXPECT_TRUE(handle.hasKernelForDispatchKey(c10::DispatchKey::Autograd) ||
                  handle.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd))
          << op.name;
    }
  }
}

}  // namespace
}  // namespace offgrid::test
