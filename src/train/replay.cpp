#include "train/replay.h"

#include <algorithm>
#include <mutex>
#include <ranges>
#include <string_view>
#include <unordered_map>
#include <unordered_set>

#include <ATen/Context.h>
#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>

#ifndef NDEBUG
#error \
    "without NDEBUG, at::RecordFunction has another layout than in libtorch, and writes go unseen"
#endif

namespace offgrid::train {
namespace {

using at::Tensor;

template <class Visit>
void for_each_dense_tensor(const c10::IValue& value, const Visit& visit) {
  for (const c10::IValue& item : value.isList() ? value.toListRef() : c10::ArrayRef(value)) {
    if (item.isTensor() && item.toTensor().defined() && item.toTensor().has_storage()) {
      visit(item.toTensor());
    }
  }
}

// Watches this thread's ops, and copies a tensor from outside before its first change. A tensor is
// from outside if an op reads it before any has returned it.
class WriteWatcher {
 public:
  WriteWatcher()
      : outer_(std::exchange(innermost, this)),
        handle_(outer_ == nullptr
                    ? at::addThreadLocalCallback(at::RecordFunctionCallback(before_op, after_op)
                                                     .needsInputs(true)
                                                     .needsOutputs(true)
                                                     .scopes({at::RecordScope::FUNCTION}))
                    : 0) {}
  ~WriteWatcher() {
    innermost = outer_;
    if (outer_ == nullptr) {
      at::removeCallback(handle_);
    }
  }
  WriteWatcher(const WriteWatcher&) = delete;
  WriteWatcher& operator=(const WriteWatcher&) = delete;

  // Those that nothing else refers to any more were the function's own after all.
  std::vector<std::pair<Tensor, Tensor>> take_changed() {
    std::erase_if(changed_, [](const auto& pair) { return pair.first.storage().use_count() == 1; });
    return std::move(changed_);
  }

  std::unordered_set<at::Device> devices;  // of the ops' results

 private:
  // BatchNorm's schemas do not declare that they write their running statistics. A kernel that
  // bypasses the dispatcher announces its writes as the inputs of the event "offgrid::writes".
  static bool is_written(const at::RecordFunction& call, size_t place) {
    const auto name = call.operator_name();
    const auto op =
        name.has_value() ? c10::Dispatcher::singleton().findSchema(*name) : std::nullopt;
    if (!op.has_value()) {
      return std::string_view(call.name()) == "offgrid::writes";
    }
    const c10::Argument& argument = op->schema().arguments().at(place);
    return (argument.alias_info() != nullptr && argument.alias_info()->isWrite()) ||
           argument.name().starts_with("running_");
  }

  static std::unique_ptr<at::ObserverContext> before_op(const at::RecordFunction& call) {
    const at::DisableRecordFunctionGuard unobserved;
    for (WriteWatcher* watcher = innermost; watcher != nullptr; watcher = watcher->outer_) {
      for (size_t place = 0; place < call.inputs().size(); ++place) {
        for_each_dense_tensor(call.inputs()[place], [&](const Tensor& tensor) {
          if (watcher->is_uncopied(tensor) && is_written(call, place)) {
            const Tensor data = tensor.variable_data();  // whose writes leave the version alone
            watcher->changed_.emplace_back(data, data.clone());
          }
        });
      }
    }
    return nullptr;
  }

  static void after_op(const at::RecordFunction& call, at::ObserverContext* /*context*/) {
    for (WriteWatcher* watcher = innermost; watcher != nullptr; watcher = watcher->outer_) {
      for (const c10::IValue& output : call.outputs()) {
        for_each_dense_tensor(output, [&](const Tensor& tensor) {
          watcher->is_from_outside(tensor, /*if_new=*/false);
          watcher->devices.insert(tensor.device());
        });
      }
    }
  }

  bool is_from_outside(const Tensor& tensor, bool if_new) {
    const c10::Storage& storage = tensor.storage();
    const Origin origin{storage.getWeakStorageImpl(), if_new};
    return origins_.try_emplace(storage.unsafeGetStorageImpl(), origin).first->second.is_outside;
  }

  bool is_uncopied(const Tensor& tensor) {
    return is_from_outside(tensor, /*if_new=*/true) &&
           !(tensor.requires_grad() && at::GradMode::is_enabled()) &&
           std::ranges::none_of(changed_, [&](const auto& pair) {
             return pair.first.is_alias_of(tensor) &&
                    pair.first.storage_offset() == tensor.storage_offset() &&
                    pair.first.sizes() == tensor.sizes() &&
                    pair.first.strides() == tensor.strides();
           });
  }

  struct Origin {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;  // keeps a later one from its address
    bool is_outside;
  };

  static thread_local WriteWatcher* innermost;

  WriteWatcher* outer_;
  at::CallbackHandle handle_;
  std::unordered_map<const c10::StorageImpl*, Origin> origins_;
  std::vector<std::pair<Tensor, Tensor>> changed_;
};

thread_local WriteWatcher* WriteWatcher::innermost = nullptr;

// Of the CPU, and of each GPU that is in use.
std::vector<at::Generator> default_generators() {
  std::vector<at::Generator> generators{at::globalContext().defaultGenerator(at::kCPU)};
  const auto& cuda = at::detail::getCUDAHooks();
  for (c10::DeviceIndex gpu = 0; gpu < cuda.deviceCount(); ++gpu) {
    if (cuda.hasPrimaryContext(gpu)) {
      generators.push_back(at::globalContext().defaultGenerator({at::kCUDA, gpu}));
    }
  }
  return generators;
}

// A cast of a weight from autocast's cache would belong to another graph.
void run_without_cast_cache(const std::function<void()>& body) {
  const auto restore = c10::make_scope_exit([was_on = at::autocast::is_autocast_cache_enabled()] {
    at::autocast::set_autocast_cache_enabled(was_on);
  });
  at::autocast::set_autocast_cache_enabled(false);
  body();
}

}  // namespace

Replay Replay::record(const std::function<void()>& body) {
  Replay replay;
  for (at::Generator& generator : default_generators()) {
    replay.random_states_.emplace_back(std::move(generator), Tensor());
  }
  replay.autocast_ = {{at::kCPU}, {at::kCUDA}};
  replay = replay.current();
  WriteWatcher watcher;
  run_without_cast_cache(body);
  replay.changed_ = watcher.take_changed();
  // Autograd has a thread for each device, and one replay must not rewind another's generator.
  std::erase_if(replay.random_states_, [&](auto& pair) {
    auto& [generator, state] = pair;
    const std::scoped_lock lock(generator.mutex());
    return generator.device().is_cpu() ? generator.get_state().equal(state)
                                       : !watcher.devices.contains(generator.device());
  });
  return replay;
}

Replay Replay::current() const {
  Replay now = *this;
  for (auto& [generator, state] : now.random_states_) {
    const std::scoped_lock lock(generator.mutex());
    state = generator.get_state();
  }
  for (auto& [device, is_enabled, dtype] : now.autocast_) {
    is_enabled = at::autocast::is_autocast_enabled(device);
    dtype = at::autocast::get_autocast_dtype(device);
  }
  for (auto& [tensor, values] : now.changed_) {
    values = tensor.clone();
  }
  return now;
}

void Replay::restore() const {
  for (auto [generator, state] : random_states_) {
    const std::scoped_lock lock(generator.mutex());
    generator.set_state(state);
  }
  for (const auto& [device, is_enabled, dtype] : autocast_) {
    at::autocast::set_autocast_enabled(device, is_enabled);
    at::autocast::set_autocast_dtype(device, dtype);
  }
  // Last to first, since a later copy of an overlapping view already holds a change.
  for (const auto& [tensor, values] : std::views::reverse(changed_)) {
    tensor.copy_(values);
  }
}

void Replay::run(const std::function<void()>& body) const {
  const Replay now = current();
  restore();
  try {
    run_without_cast_cache(body);
  } catch (...) {
    now.restore();
    throw;
  }
  now.restore();
}

}  // namespace offgrid::train
