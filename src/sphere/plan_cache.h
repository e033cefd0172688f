// A call by name describes its grids in numbers and words, which a saved model can hold. The plans
// that are built from those are kept here.
#pragma once

#include <algorithm>
#include <cstddef>
#include <list>
#include <mutex>

#include "core/launch.h"

namespace offgrid::sphere {

// The plan for `key`, from make() the first time. Each caller keeps those that it used last, and
// all that a CUDA graph has captured, since the graph goes on reading their tables.
template <class Key, class Make>
auto cached_plan(const Key& key, c10::Device device, const Make& make) {
  constexpr size_t kKeptPlans = 64;
  struct Kept {
    Key key;
    decltype(make()) plan;
    bool is_captured = false;
  };
  static std::mutex mutex;
  // Never destroyed, since CUDA may have shut down by then.
  static auto& newest_first = *new std::list<Kept>;
  const std::scoped_lock lock(mutex);
  if (const auto found = std::ranges::find(newest_first, key, &Kept::key);
      found != newest_first.end()) {
    newest_first.splice(newest_first.begin(), newest_first, found);
  } else {
    newest_first.push_front({.key = key, .plan = make()});
    size_t free_plans = 0;
    newest_first.remove_if(
        [&](const Kept& kept) { return !kept.is_captured && ++free_plans > kKeptPlans; });
  }
  Kept& kept = newest_first.front();
  kept.is_captured = kept.is_captured || core::is_capturing(device);
  return kept.plan;
}

}  // namespace offgrid::sphere
