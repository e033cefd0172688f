#include "spatial/cpu/bvh.h"

#include <algorithm>

namespace offgrid::spatial::cpu {
namespace {

using kernel::ceil_div;

template <class T>
AabbVec8<T> empty_boxes() {
  const Pack<T> far = Simd::splat(kernel::kInfinity<T>);
  return {{far, far, far}, {-far, -far, -far}};
}

template <class T>
void include(AabbVec8<T>& boxes, const PointVec8<T>& low, const PointVec8<T>& high) {
  boxes.low = {lower(low.x, boxes.low.x), lower(low.y, boxes.low.y), lower(low.z, boxes.low.z)};
  boxes.high = {higher(high.x, boxes.high.x), higher(high.y, boxes.high.y),
                higher(high.z, boxes.high.z)};
}

// Makes one lane of `parent` the box around all of `boxes`.
template <class T>
void set_child(AabbVec8<T>& parent, int lane, const AabbVec8<T>& boxes) {
  parent.low.x[lane] = lowest(boxes.low.x);
  parent.low.y[lane] = lowest(boxes.low.y);
  parent.low.z[lane] = lowest(boxes.low.z);
  parent.high.x[lane] = highest(boxes.high.x);
  parent.high.y[lane] = highest(boxes.high.y);
  parent.high.z[lane] = highest(boxes.high.z);
}

}  // namespace

template <class T>
void Bvh<T>::build(std::span<const Xyz<T>> xyz) {
  order_.sort(xyz);
  vectorised([&] {
    place_points(xyz);
    enclose();
  });
}

template <class T>
void Bvh<T>::place_points(std::span<const Xyz<T>> xyz) {
  const auto count = static_cast<int>(xyz.size());
  const int padded = ceil_div(count, kLeafSize) * kLeafSize;
  vec8s.resize(padded / kLanes);
  rows.resize(padded);
  for (int position = 0; position < count; ++position) {
    rows[position] = order_.row(position);
  }
  std::fill(rows.begin() + count, rows.end(), 0);
  for (int first = 0; first < padded; first += kLanes) {
    const PointVec8<T> p = gather(xyz, [&](int lane) { return rows[first + lane]; });
    const auto exists = Pack<int>{0, 1, 2, 3, 4, 5, 6, 7} < count - first;
    Simd::put(&rows[first], exists ? Simd::fetch(&rows[first]) : Simd::splat(kNoRow));
    const auto is_finite = p.x * 0 + p.y * 0 + p.z * 0 + Simd::convert<T>(~exists) == 0;
    const Pack<T> none = Simd::splat(kernel::kNotANumber<T>);
    vec8s[first / kLanes] = {is_finite ? p.x : none, is_finite ? p.y : none,
                             is_finite ? p.z : none};
  }
}

template <class T>
void Bvh<T>::enclose() {
  first_node_.clear();
  int total = 0;
  for (int count = leaves(); count > 1 || total == 0; total += count) {
    first_node_.push_back(total);
    count = ceil_div(count, kLanes);
  }
  nodes.assign(total, empty_boxes<T>());
  first_rows_.assign(total * kLanes, kNoRow);
  for (int leaf = 0; leaf < leaves(); ++leaf) {
    AabbVec8<T> boxes = empty_boxes<T>();
    Pack<int> firsts = Simd::splat(kNoRow);
    for (int vec8 = leaf * kVec8sPerLeaf; vec8 < (leaf + 1) * kVec8sPerLeaf; ++vec8) {
      include(boxes, vec8s[vec8], vec8s[vec8]);
      firsts = lower(firsts, rows_of(vec8));
    }
    set_child(nodes[leaf / kLanes], leaf % kLanes, boxes);
    first_rows_[leaf] = lowest(firsts);
  }
  for (int level = 1; level < levels(); ++level) {
    for (int child = 0; node_id(level - 1, child) < node_id(level, 0); ++child) {
      set_child(nodes[node_id(level, child / kLanes)], child % kLanes,
                nodes[node_id(level - 1, child)]);
      first_rows_[node_id(level, 0) * kLanes + child] =
          lowest(first_rows(node_id(level - 1, child)));
    }
  }
}

template class Bvh<float>;
template class Bvh<double>;

}  // namespace offgrid::spatial::cpu
