#include "points/cpu/tree.h"

#include <algorithm>
#include <array>
#include <limits>
#include <numeric>
#include <utility>

namespace offgrid::points::cpu {
namespace {

using kernel::ceil_div;

// The cube that the curve fills. It comes from a sample less its extremes, so that a stray point
// cannot squeeze all others into one cell.
template <class T>
std::pair<Xyz<float>, float> find_frame(std::span<const Xyz<T>> xyz) {
  constexpr size_t kSamples = 128;
  std::array<std::array<float, kSamples>, 3> axes{};
  size_t count = 0;
  for (size_t i = 0; i < kSamples; ++i) {
    if (const Xyz<T>& p = xyz[i * xyz.size() / kSamples]; p.is_finite()) {
      axes[0][count] = static_cast<float>(p.x);
      axes[1][count] = static_cast<float>(p.y);
      axes[2][count++] = static_cast<float>(p.z);
    }
  }
  std::array<float, 3> low{};
  float side = 0;
  for (size_t axis = 0; axis < 3 && count > 2; ++axis) {
    float* values = axes[axis].data();
    std::partial_sort(values, values + 2, values + count);
    low[axis] = values[1];
    std::partial_sort(values, values + 2, values + count, std::greater());
    side = std::max(side, values[1] - low[axis]);
  }
  return {{low[0], low[1], low[2]}, side};
}

template <class T>
BoxOctet<T> empty_boxes() {
  const Pack<T> far = Simd::splat(kernel::kInfinity<T>);
  return {{far, far, far}, {-far, -far, -far}};
}

template <class T>
void include(BoxOctet<T>& boxes, const PointOctet<T>& low, const PointOctet<T>& high) {
  boxes.low = {lower(low.x, boxes.low.x), lower(low.y, boxes.low.y), lower(low.z, boxes.low.z)};
  boxes.high = {higher(high.x, boxes.high.x), higher(high.y, boxes.high.y),
                higher(high.z, boxes.high.z)};
}

// Makes one lane of `parent` the box around all of `boxes`.
template <class T>
void set_child(BoxOctet<T>& parent, int lane, const BoxOctet<T>& boxes) {
  parent.low.x[lane] = lowest(boxes.low.x);
  parent.low.y[lane] = lowest(boxes.low.y);
  parent.low.z[lane] = lowest(boxes.low.z);
  parent.high.x[lane] = highest(boxes.high.x);
  parent.high.y[lane] = highest(boxes.high.y);
  parent.high.z[lane] = highest(boxes.high.z);
}

template <class T, class Row>
PointOctet<T> gather(std::span<const Xyz<T>> xyz, const Row& row) {
  const auto axis = [&](T Xyz<T>::* member) {
    const auto at = [&](int lane) { return xyz[row(lane)].*member; };
    return Pack<T>{at(0), at(1), at(2), at(3), at(4), at(5), at(6), at(7)};
  };
  return {axis(&Xyz<T>::x), axis(&Xyz<T>::y), axis(&Xyz<T>::z)};
}

}  // namespace

template <class T>
void Tree<T>::build(std::span<const Xyz<T>> xyz) {
  vectorised([&] {
    sort_along_curve(xyz);
    place_points(xyz);
    enclose();
  });
}

template <class T>
void Tree<T>::sort_along_curve(std::span<const Xyz<T>> xyz) {
  constexpr int kMostDigitBits = 12;
  const auto count = static_cast<int>(xyz.size());
  const int bits = curve_bits(count / (2 * kLanes));
  const auto [corner, side] = find_frame(xyz);
  const auto cells = static_cast<float>(1U << bits);
  const auto cell = [&, scale = cells / side](Pack<T> at, float from) {
    const Pack<float> place = higher((Simd::convert<float>(at) - from) * scale, Pack<float>{});
    return Simd::convert<uint32_t>(Simd::convert<int32_t>(lower(place, Simd::splat(cells - 1))));
  };
  pairs_.resize(count + kLeafSize);
  spare_.resize(count + kLeafSize);
  for (int first = 0; first < count; first += kLanes) {
    const PointOctet<T> p =
        gather(xyz, [&](int lane) { return std::min(first + lane, count - 1); });
    const Pack<uint32_t> keys =
        curve_key(cell(p.x, corner.x), cell(p.y, corner.y), cell(p.z, corner.z), bits);
    const Pack<uint32_t> numbers = Pack<uint32_t>{0, 1, 2, 3, 4, 5, 6, 7} + first;
    Simd::put(&pairs_[first],
              Simd::convert<uint64_t>(keys) << 32U | Simd::convert<uint64_t>(numbers));
  }

  const int padded = ceil_div(count, kLanes) * kLanes;
  std::fill(pairs_.begin() + count, pairs_.end(), ~uint64_t{0});  // sorts last
  const int digit_bits = ceil_div(3 * bits, ceil_div(3 * bits, kMostDigitBits));
  std::array<uint32_t, 1U << kMostDigitBits> places;
  for (int shift = 32; shift < 32 + 3 * bits; shift += digit_bits) {
    const auto digit = [=](uint64_t pair) { return (pair >> shift) & ((1U << digit_bits) - 1); };
    // Loads go ahead of stores, so that they need not wait to learn those stores' addresses.
    const auto count_off = [&](const auto& place_pairs) {
      for (int first = 0; first < padded; first += kLanes) {
        uint64_t own[kLanes];
        uint32_t own_places[kLanes];
#pragma GCC unroll 8
        for (int i = 0; i < kLanes; ++i) {
          own[i] = pairs_[first + i];
        }
#pragma GCC unroll 8
        for (int i = 0; i < kLanes; ++i) {
          own_places[i] = places[digit(own[i])]++;
        }
        place_pairs(own, own_places);
      }
    };
    std::fill_n(places.begin(), 1U << digit_bits, 0);
    count_off([](const uint64_t* /*own*/, const uint32_t* /*places*/) {});
    std::exclusive_scan(places.begin(), places.begin() + (1U << digit_bits), places.begin(), 0U);
    count_off([target = spare_.data()](const uint64_t* own, const uint32_t* own_places) {
#pragma GCC unroll 8
      for (int i = 0; i < kLanes; ++i) {
        target[own_places[i]] = own[i];
      }
    });
    pairs_.swap(spare_);
  }
}

template <class T>
void Tree<T>::place_points(std::span<const Xyz<T>> xyz) {
  const auto count = static_cast<int>(xyz.size());
  const int padded = ceil_div(count, kLeafSize) * kLeafSize;
  octets.resize(padded / kLanes);
  rows.resize(padded);
  std::fill(pairs_.begin() + count, pairs_.end(), 0);
  for (int first = 0; first < padded; first += kLanes) {
    const auto row = [&](int lane) { return static_cast<uint32_t>(pairs_[first + lane]); };
    const PointOctet<T> p = gather(xyz, row);
    const auto exists = Pack<int>{0, 1, 2, 3, 4, 5, 6, 7} < count - first;
    Simd::put(&rows[first], exists ? Simd::convert<int>(Simd::fetch(&pairs_[first]))
                                   : Simd::splat(std::numeric_limits<int>::max()));
    const auto is_finite = p.x * 0 + p.y * 0 + p.z * 0 + Simd::convert<T>(~exists) == 0;
    const Pack<T> none = Simd::splat(kernel::kNotANumber<T>);
    octets[first / kLanes] = {is_finite ? p.x : none, is_finite ? p.y : none,
                              is_finite ? p.z : none};
  }
}

template <class T>
void Tree<T>::enclose() {
  first_node_.clear();
  int total = 0;
  for (int count = leaves(); count > 1 || total == 0; total += count) {
    first_node_.push_back(total);
    count = ceil_div(count, kLanes);
  }
  nodes.assign(total, empty_boxes<T>());
  for (int leaf = 0; leaf < leaves(); ++leaf) {
    BoxOctet<T> boxes = empty_boxes<T>();
    for (const PointOctet<T>& points :
         std::span(octets).subspan(leaf * kOctetsPerLeaf, kOctetsPerLeaf)) {
      include(boxes, points, points);
    }
    set_child(nodes[leaf / kLanes], leaf % kLanes, boxes);
  }
  for (int level = 1; level < levels(); ++level) {
    for (int child = 0; node_id(level - 1, child) < node_id(level, 0); ++child) {
      set_child(nodes[node_id(level, child / kLanes)], child % kLanes,
                nodes[node_id(level - 1, child)]);
    }
  }
}

template class Tree<float>;
template class Tree<double>;

}  // namespace offgrid::points::cpu
