// The CPU segment engine: runs any reducer or mapper of segments.h on threads and SIMD lanes.
#pragma once

#include <algorithm>

#include "core/kernel/context.h"
#include "segment/cpu/map.h"
#include "segment/cpu/reduce_sorted.h"
#include "segment/cpu/tiles.h"

namespace offgrid::segment::cpu {

struct Engine {
  using Scalar = kernel::cpu::Simd<1>;

  kernel::CpuContext context;

  // Needs an indptr.
  template <template <class, class> class Reducer, class T, class Params>
  void reduce(const Params& params) const {
    const int64_t widest = std::min(params.segments.width, params.segments.widest_pack);
    visit_lanes<T, Reducer<T, Scalar>::kVectorizes>(widest, [&](auto lanes) {
      using W = decltype(lanes);
      reduce_with<W, RowsOf<T, W, Reducer<T, W>>, Reducer<T, W>>({params});
    });
  }

  template <class W, class Rows, class Reducer>
  void reduce_with(const Reducer& reducer) const {
    if (check_indptr(reducer.params.segments, context.faults)) {
      SortedReduction<W, Reducer, Rows>(reducer, context).run();
    }
  }

  template <template <class, class> class Mapper, class T, class Params>
  void map(const Params& params) const {
    visit_lanes<T, Mapper<T, Scalar>::kVectorizes>(params.segments.width, [&](auto lanes) {
      map_with<decltype(lanes)>(Mapper<T, decltype(lanes)>{{params}}, sizeof(T));
    });
  }

  template <class W, class Mapper>
  void map_with(const Mapper& mapper, int64_t element_bytes) const {
    const Segments& segments = mapper.params.segments;
    // Going by index writes rows in order, at the price of scattered reads of the groups.
    const bool narrow = segments.width * element_bytes < kCacheLine;
    if (!segments.indptr || (segments.index && segments.order != nullptr && narrow)) {
      map_by_index<W>(mapper, context.faults);
    } else if (check_indptr(segments, context.faults)) {
      map_sorted<W>(mapper, element_bytes);
    }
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
      map_sorted<Scalar>(Mapper<T, Scalar>{{params}}, sizeof(T));
    }
  }
};

}  // namespace offgrid::segment::cpu
