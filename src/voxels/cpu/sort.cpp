#include <algorithm>
#include <array>
#include <functional>
#include <numeric>
#include <utility>
#include <vector>

#include "core/kernel/cpu/parallel.h"
#include "voxels/key_kernels.h"

namespace offgrid::voxels {

// A radix sort from the lowest digit on. Each thread counts a range of keys, and then places it
// behind the same digit's keys from earlier ranges.
void run(const SortKeysParams& params, const kernel::CpuContext& context) {
  constexpr int kMaxDigitBits = 11;
  constexpr int64_t kGrain = 1 << 15;
  const int64_t count = params.count;
  const int passes = std::max(kernel::ceil_div(params.bits, kMaxDigitBits), 1);
  const int digit_bits = kernel::ceil_div(params.bits, passes);
  const int64_t digits = int64_t{1} << digit_bits;
  const auto parts = std::clamp<int64_t>(count / kGrain, 1, kernel::cpu::thread_count());
  const int64_t share = kernel::ceil_div(count, parts);

  // The last pass writes to the first of each.
  const std::array key_buffers{params.sorted, context.scratch->take<uint64_t>(count)};
  const std::array order_buffers{params.order, context.scratch->take<int>(count)};
  const uint64_t* keys = params.keys;
  const int* order = nullptr;
  for (int pass = 0; pass < passes; ++pass) {
    std::vector<int> cursors(parts * digits);
    const auto for_each_key = [&](const auto& body) {
      kernel::cpu::parallel_for(parts, 1, [&](int64_t begin, int64_t end) {
        for (int64_t part = begin; part < end; ++part) {
          for (int64_t i = part * share; i < std::min((part + 1) * share, count); ++i) {
            body(i, cursors[part * digits + (keys[i] >> pass * digit_bits & (digits - 1))]);
          }
        }
      });
    };
    for_each_key([](int64_t /*i*/, int& cursor) { ++cursor; });
    int placed = 0;
    for (int64_t i = 0; i < digits * parts; ++i) {
      placed += std::exchange(cursors[i % parts * digits + i / parts], placed);
    }
    uint64_t* next_keys = key_buffers.at((passes - 1 - pass) % 2);
    int* next_order = order_buffers.at((passes - 1 - pass) % 2);
    for_each_key([&](int64_t i, int& cursor) {
      next_keys[cursor] = keys[i];
      next_order[cursor++] = order != nullptr ? order[i] : static_cast<int>(i);
    });
    keys = next_keys;
    order = next_order;
  }
}

void run(const RankKeysParams& params, const kernel::CpuContext& /*context*/) {
  int rank = 0;
  for (int i = 0; i < params.count; ++i) {
    params.ranks[i] = rank += params(i);
  }
}

}  // namespace offgrid::voxels
