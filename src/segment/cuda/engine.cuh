// The CUDA segment engine: runs any reducer or mapper of segments.h, with 16-byte accesses where
// the width and the addresses allow them.
#pragma once

#include "segment/cuda/map_by_index.cuh"
#include "segment/cuda/map_sorted.cuh"
#include "segment/cuda/reduce_column.cuh"
#include "segment/cuda/reduce_wide.cuh"

namespace offgrid::segment::cuda {

struct Engine {
  kernel::CudaContext context;

  // Needs an indptr.
  template <template <class, class> class Reducer, class T, class Params>
  void reduce(const Params& params) const {
    using Scalar = Reducer<T, Unrolled<1>>;
    if constexpr (Scalar::kVectorizes) {
      constexpr int kWidth = vector_width<T>(sizeof(typename Scalar::State));
      if (fits(params.segments, kWidth)) {
        reduce_wide<kWidth>(Reducer<T, Unrolled<kWidth>>{params}, context);
        return;
      }
      if (params.segments.width == 1) {
        reduce_column(Scalar{params}, context);
        return;
      }
    }
    reduce_wide<1>(Scalar{params}, context);
  }

  template <template <class, class> class Mapper, class T, class Params>
  void map(const Params& params) const {
    using Scalar = Mapper<T, Unrolled<1>>;
    constexpr int64_t kSectorBytes = 32;
    const Segments& segments = params.segments;
    // Rows written through `order` should fill whole sectors, or each costs a read as well.
    const bool ragged = segments.width * static_cast<int64_t>(sizeof(T)) % kSectorBytes != 0;
    const bool by_index =
        !segments.indptr || (segments.index && segments.order != nullptr && ragged);
    if constexpr (Scalar::kVectorizes) {
      constexpr int kWidth = vector_width<T>(sizeof(typename Scalar::Shared));
      if (fits(segments, kWidth)) {
        const Mapper<T, Unrolled<kWidth>> mapper{{params}};
        by_index ? map_by_index<kWidth>(mapper, context) : map_sorted<kWidth, false>(mapper, context);
        return;
      }
    }
    const Scalar mapper{{params}};
    if (by_index) {
      map_by_index<1>(mapper, context);
    } else if (segments.width == 1 && segments.order == nullptr) {
      map_sorted<1, true>(mapper, context);
    } else {
      map_sorted<1, false>(mapper, context);
    }
  }

  // For one column and an indptr without an order; it instantiates only that kernel.
  template <template <class, class> class Mapper, class T, class Params>
  void map_column(const Params& params) const {
    map_sorted<1, true>(Mapper<T, Unrolled<1>>{{params}}, context);
  }

 private:
  static bool fits(const Segments& segments, int pack_width) {
    return segments.aligned && segments.width % pack_width == 0;
  }
};

}  // namespace offgrid::segment::cuda
