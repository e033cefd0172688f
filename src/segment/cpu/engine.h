// The CPU segment engine: runs any reducer or mapper of segments.h on threads and SIMD lanes.
#pragma once

#include <algorithm>

#include "core/kernel/context.h"
#include "segment/cpu/map.h"
#include "segment/cpu/reduce_sorted.h"
#include "segment/cpu/tiles.h"

namespace offgrid::segment::cpu {

struct Engine {
  kernel::CpuContext context;

  // Needs an indptr.
  template <template <class, class> class Reducer, class T, class Params>
  void reduce(const Params& params) const {
    if (!check_indptr(params.segments, context.faults)) {
      return;
    }
    const int64_t widest = std::min(params.segments.width, params.segments.widest_pack);
    visit_lanes<T, Reducer<T, Scalar>::kVectorizes>(widest, [&](auto lanes) {
      using W = decltype(lanes);
      SortedReduction<T, W, Reducer<T, W>>({params}, context).run();
    });
  }

  template <template <class, class> class Mapper, class T, class Params>
  void map(const Params& params) const {
    const Segments& segments = params.segments;
    // Going by index writes rows in order, at the price of scattered reads of the groups.
    const bool narrow = segments.width * static_cast<int64_t>(sizeof(T)) < kCacheLine;
    const bool by_index =
        !segments.indptr || (segments.index && segments.order != nullptr && narrow);
    if (!by_index && !check_indptr(segments, context.faults)) {
      return;
    }
    visit_lanes<T, Mapper<T, Scalar>::kVectorizes>(segments.width, [&](auto lanes) {
      using W = decltype(lanes);
      const Mapper<T, W> mapper{{params}};
      if (by_index) {
        map_by_index<T, W>(mapper, context.faults);
      } else {
        map_sorted<T, W>(mapper);
      }
    });
  }

  template <template <class, class> class Reducer, template <class, class> class Mapper, class T,
            class Params>
  void reduce_then_map(const Params& params) const {
    reduce<Reducer, T>(params);
    map<Mapper, T>(params);
  }

  // For one column and an indptr without an order; it instantiates only that loop.
  template <template <class, class> class Mapper, class T, class Params>
  void map_column(const Params& params) const {
    if (check_indptr(params.segments, context.faults)) {
      map_sorted<T, Scalar>(Mapper<T, Scalar>{{params}});
    }
  }

 private:
  using Scalar = kernel::cpu::Simd<1>;
};

}  // namespace offgrid::segment::cpu
