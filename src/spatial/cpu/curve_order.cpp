#include "spatial/cpu/curve_order.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

namespace offgrid::spatial::cpu {
namespace {

using kernel::ceil_div;

// A cell with twice this many points is sure to be sorted again.
constexpr size_t kCrowd = 192;
constexpr int kMaxDepth = 8;

int row_of(uint64_t pair) { return static_cast<int>(pair); }
uint64_t key_of(uint64_t pair) { return pair >> 32U; }

}  // namespace

template <class T>
void CurveOrder<T>::sort(std::span<const Xyz<T>> xyz) {
  xyz_ = xyz;
  pairs_.resize(xyz.size());
  spare_.resize(xyz.size());
  std::iota(pairs_.begin(), pairs_.end(), 0);
  sort_part(pairs_, frame_of_cloud(), 0);
}

// From a sample less its extremes, so that a stray point cannot squeeze all others into one cell.
template <class T>
typename CurveOrder<T>::Frame CurveOrder<T>::frame_of_cloud() const {
  constexpr size_t kSamples = 128;
  std::array<std::array<T, kSamples>, 3> axes{};
  size_t count = 0;
  for (size_t i = 0; i < kSamples; ++i) {
    if (const Xyz<T>& p = xyz_[i * xyz_.size() / kSamples]; p.is_finite()) {
      axes[0][count] = p.x;
      axes[1][count] = p.y;
      axes[2][count++] = p.z;
    }
  }
  std::array<T, 3> low{};
  T side = 0;
  for (size_t axis = 0; axis < 3 && count > 2; ++axis) {
    T* values = axes[axis].data();
    std::partial_sort(values, values + 2, values + count);
    low[axis] = values[1];
    std::partial_sort(values, values + 2, values + count, std::greater());
    side = std::max(side, values[1] - low[axis]);
  }
  return {{low[0], low[1], low[2]}, side};
}

// The side is 0 if nearly all the finite points are equal, since then any order serves.
template <class T>
typename CurveOrder<T>::Frame CurveOrder<T>::frame_of_cell(std::span<const uint64_t> cell) const {
  constexpr T kFar = kernel::kInfinity<T>;
  const Xyz<T> middle = xyz_[row_of(cell[cell.size() / 2])];
  Xyz<T> low{kFar, kFar, kFar};
  Xyz<T> high{-kFar, -kFar, -kFar};
  size_t others = 0;
  for (const uint64_t pair : cell) {
    if (const Xyz<T> p = xyz_[row_of(pair)]; p.is_finite()) {
      low = {std::min(low.x, p.x), std::min(low.y, p.y), std::min(low.z, p.z)};
      high = {std::max(high.x, p.x), std::max(high.y, p.y), std::max(high.z, p.z)};
      others += p.x != middle.x || p.y != middle.y || p.z != middle.z ? 1 : 0;
    }
  }
  return {low, others > kCrowd ? std::max({high.x - low.x, high.y - low.y, high.z - low.z}) : 0};
}

template <class T>
// NOLINTNEXTLINE(misc-no-recursion): up to kMaxDepth
void CurveOrder<T>::sort_part(std::span<uint64_t> part, const Frame& frame, int depth) {
  const int bits = curve_bits(std::ssize(part) / (2 * kLanes));
  vectorised([&] {
    write_keys(part, frame, bits);
    sort_by_key(part, 3 * bits);
  });
  for (auto rest = part; depth < kMaxDepth && rest.size() > kCrowd;) {
    size_t last = 0;
    while (last + kCrowd < rest.size() && key_of(rest[last]) != key_of(rest[last + kCrowd])) {
      last += kCrowd;
    }
    const std::span<uint64_t> cell = std::ranges::equal_range(rest, key_of(rest[last]), {}, key_of);
    rest = rest.subspan(cell.data() + cell.size() - rest.data());
    if (cell.size() > kCrowd) {
      if (const Frame own = frame_of_cell(cell); own.side > 0) {
        sort_part(cell, own, depth + 1);
      }
    }
  }
}

// A point outside the frame goes to the nearest cell.
template <class T>
void CurveOrder<T>::write_keys(std::span<uint64_t> part, const Frame& frame, int bits) const {
  const auto cells = static_cast<T>(1U << bits);
  const auto cell = [&, scale = cells / frame.side](Pack<T> at, T from) {
    const Pack<T> place = lower(higher((at - from) * scale, Pack<T>{}), Simd::splat(cells - 1));
    return Simd::convert<uint32_t>(Simd::convert<int32_t>(place));
  };
  const auto write_vec8 = [&](uint64_t* pairs) {
    const PointVec8<T> p = gather(xyz_, [&](int lane) { return row_of(pairs[lane]); });
    const Pack<uint32_t> keys = curve_key(cell(p.x, frame.corner.x), cell(p.y, frame.corner.y),
                                          cell(p.z, frame.corner.z), bits);
    Simd::put(pairs, Simd::convert<uint64_t>(keys) << 32U | (Simd::fetch(pairs) & 0xffffffffU));
  };
  for (; part.size() >= kLanes; part = part.subspan(kLanes)) {
    write_vec8(part.data());
  }
  std::array<uint64_t, kLanes> tail{};
  std::ranges::copy(part, tail.begin());
  write_vec8(tail.data());
  std::copy_n(tail.begin(), part.size(), part.begin());
}

// A stable radix sort.
template <class T>
void CurveOrder<T>::sort_by_key(std::span<uint64_t> part, int bits) {
  constexpr int kMaxDigitBits = 12;
  const int digit_bits = ceil_div(bits, ceil_div(bits, kMaxDigitBits));
  std::array<uint32_t, 1U << kMaxDigitBits> places;
  uint64_t* source = part.data();
  uint64_t* target = spare_.data();
  for (int shift = 32; shift < 32 + bits; shift += digit_bits) {
    const auto digit = [=](uint64_t pair) { return (pair >> shift) & ((1U << digit_bits) - 1); };
    // Loads go ahead of stores, so that they need not wait to learn those stores' addresses.
    const auto count_off = [&](const auto& place) {
      size_t first = 0;
      for (; first + kLanes <= part.size(); first += kLanes) {
        uint64_t own[kLanes];
        uint32_t own_places[kLanes];
#pragma GCC unroll 8
        for (int i = 0; i < kLanes; ++i) {
          own[i] = source[first + i];
        }
#pragma GCC unroll 8
        for (int i = 0; i < kLanes; ++i) {
          own_places[i] = places[digit(own[i])]++;
        }
#pragma GCC unroll 8
        for (int i = 0; i < kLanes; ++i) {
          place(own[i], own_places[i]);
        }
      }
      for (; first < part.size(); ++first) {
        place(source[first], places[digit(source[first])]++);
      }
    };
    std::fill_n(places.begin(), 1U << digit_bits, 0);
    count_off([](uint64_t /*pair*/, uint32_t /*place*/) {});
    std::exclusive_scan(places.begin(), places.begin() + (1U << digit_bits), places.begin(), 0U);
    count_off([target](uint64_t pair, uint32_t place) { target[place] = pair; });
    std::swap(source, target);
  }
  if (source != part.data()) {
    std::copy_n(source, part.size(), part.begin());
  }
}

template class CurveOrder<float>;
template class CurveOrder<double>;

}  // namespace offgrid::spatial::cpu
