#include <algorithm>
#include <cstdint>
#include <vector>

#include "core/kernel/cpu/parallel.h"
#include "core/kernel/cpu/simd.h"
#include "sphere/decode.h"

namespace offgrid::sphere {
namespace {

using One = kernel::cpu::Simd<1>;

// Adds one entry's terms to the sums of a result ring.
template <class T, class Sum>
void add_entry(const EntryListParams& p, const T* plane, int64_t e, Sum* sums) {
  const Geometry& g = p.geometry;
  const Entry entry = p.entries[e];
  const Sum value = static_cast<const Sum*>(p.values)[e];
  const int64_t stride = g.stride();
  const int64_t seam = kernel::ceil_div(g.fine.columns - entry.longitude, stride);
  const auto each_pair = [&](const auto& body) {
    for (int64_t coarse = 0; coarse < seam; ++coarse) {
      body(coarse, entry.longitude + stride * coarse);
    }
    for (int64_t coarse = seam; coarse < g.coarse.columns; ++coarse) {
      body(coarse, entry.longitude + stride * coarse - g.fine.columns);
    }
  };
  if (p.transposes) {
    const T* ring = plane + (entry.kernel * g.coarse.rows + entry.coarse_row) * g.coarse.columns;
    each_pair(
        [&](int64_t coarse, int64_t fine) { sums[fine] += value * One::load<Sum>(ring + coarse); });
  } else {
    const T* ring = plane + entry.fine_row * g.fine.columns;
    each_pair(
        [&](int64_t coarse, int64_t fine) { sums[coarse] += value * One::load<Sum>(ring + fine); });
  }
}

template <class T>
void contract(const EntryListParams& p) {
  const Geometry& g = p.geometry;
  const Shape stacked{.rows = g.kernels * g.coarse.rows, .columns = g.coarse.columns};
  const Shape target = p.transposes ? g.fine : stacked;
  const int64_t source_size = (p.transposes ? stacked : g.fine).points();
  kernel::cpu::balanced_for(p.planes * target.rows, 16, [&](int64_t begin, int64_t end) {
    std::vector<kernel::Accumulator<T>> sums(target.columns);
    for (int64_t task = begin; task < end; ++task) {
      const T* plane = static_cast<const T*>(p.source) + task / target.rows * source_size;
      const int64_t ring = task % target.rows;
      std::ranges::fill(sums, 0);
      for (int64_t slot = p.ring_starts[ring]; slot < p.ring_starts[ring + 1]; ++slot) {
        add_entry(p, plane, p.order != nullptr ? p.order[slot] : slot, sums.data());
      }
      for (int64_t column = 0; column < target.columns; ++column) {
        One::store(static_cast<T*>(p.target) + (task * target.columns + column), sums[column]);
      }
    }
  });
}

}  // namespace

void run(const DecodeParams& params, const kernel::CpuContext& context) {
  for (int pass = 0; pass < kDecodePasses; ++pass) {
    for (int64_t i = 0; i < pass_size(params, pass); ++i) {
      decode(params, pass, i, context.faults);
    }
  }
}

void run(const EntryListParams& params, const kernel::CpuContext& /*context*/) {
  kernel::visit_floating(params.dtype, [&](auto element) { contract<decltype(element)>(params); });
}

}  // namespace offgrid::sphere
