// Constant arrays that a plan makes on the CPU, and keeps on each device that has asked for them.
#pragma once

#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <utility>
#include <vector>

#include <ATen/core/Tensor.h>

#include "core/launch.h"

namespace offgrid::sphere {

// Each sizeof(dtype) bytes of `values` become one element.
template <class T>
at::Tensor to_tensor(const std::vector<T>& values, at::ScalarType dtype) {
  const size_t bytes = values.size() * sizeof(T);
  const at::Tensor tensor =
      core::allocate({static_cast<int64_t>(bytes / at::elementSize(dtype))}, dtype, at::kCPU);
  if (bytes > 0) {
    std::memcpy(tensor.mutable_data_ptr(), values.data(), bytes);
  }
  return tensor;
}

template <class T>
const T* table_data(const at::Tensor& table) {
  return static_cast<const T*>(core::input_data(table));
}

class Tables {
 public:
  // Calls `make` the first time for each device and `kind`, and uploads what it returns, but for
  // the first `host_tables`.
  template <class Make>
  const std::vector<at::Tensor>& on(c10::Device device, int kind, const Make& make,
                                    size_t host_tables = 0) const {
    const std::scoped_lock lock(mutex_);
    const Key key{{device.type(), device.index()}, kind};
    auto found = made_.find(key);
    if (found == made_.end()) {
      std::vector<at::Tensor> tables = make();
      for (size_t i = host_tables; i < tables.size(); ++i) {
        tables[i] = core::upload(tables[i], device);
      }
      found = made_.emplace(key, std::move(tables)).first;
    }
    core::keep_for_current_stream(found->second);
    if (core::is_capturing(device) && captured_.insert(key).second) {
      keep_until_exit(found->second);
    }
    return found->second;
  }

 private:
  using Key = std::pair<std::pair<c10::DeviceType, c10::DeviceIndex>, int>;

  // A CUDA graph may be replayed after the plan is gone, and nothing says when it is dropped.
  static void keep_until_exit(const std::vector<at::Tensor>& tables) {
    static std::mutex mutex;
    static auto* const kept = new std::vector<at::Tensor>;  // CUDA may shut down before statics
    const std::scoped_lock lock(mutex);
    kept->insert(kept->end(), tables.begin(), tables.end());
  }

  mutable std::mutex mutex_;
  mutable std::map<Key, std::vector<at::Tensor>> made_;
  mutable std::set<Key> captured_;
};

}  // namespace offgrid::sphere
