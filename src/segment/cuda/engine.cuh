// The CUDA segment engine: runs any reducer or mapper of segments.h, with 16-byte accesses where
// the width and the addresses allow them, and else in spaced packs or column by column.
#pragma once

#include <type_traits>

#include "segment/cuda/map_by_index.cuh"
#include "segment/cuda/map_flat.cuh"
#include "segment/cuda/map_sorted.cuh"
#include "segment/cuda/reduce_and_map.cuh"
#include "segment/cuda/reduce_column.cuh"
#include "segment/cuda/reduce_wide.cuh"

namespace offgrid::segment::cuda {

struct Engine {
  kernel::CudaContext context;

  // Needs an indptr.
  template <template <class, class> class Reducer, class T, class Params>
  void reduce(const Params& params) const {
    using Scalar = Reducer<T, Unrolled<1>>;
    const bool is_done =
        visit_packs<Scalar, typename Scalar::State, T>(params.segments, [&](auto policy) {
          using W = decltype(policy);
          reduce_wide<W>(Reducer<T, W>{params}, context);
        });
    if (!is_done) {
      reduce_scalars(Scalar{params});
    }
  }

  template <template <class, class> class Mapper, class T, class Params>
  void map(const Params& params) const {
    using Scalar = Mapper<T, Unrolled<1>>;
    const bool is_done =
        visit_packs<Scalar, typename Scalar::Shared, T>(params.segments, [&](auto policy) {
          using W = decltype(policy);
          const Mapper<T, W> mapper{{params}};
          if (goes_by_index<T>(params.segments)) {
            map_by_index<W>(mapper, context);
          } else if constexpr (std::is_same_v<W, Spaced>) {
            map_scalars<T>(Scalar{{params}});
          } else {
            map_sorted<W, false>(mapper, context);
          }
        });
    if (!is_done) {
      map_scalars<T>(Scalar{{params}});
    }
  }

  // Both, for a reducer that can conclude. Needs an indptr.
  template <template <class, class> class Reducer, template <class, class> class Mapper, class T,
            class Params>
  void reduce_then_map(const Params& params) const {
    constexpr int kWidth = vector_width<T>(sizeof(typename Reducer<T, Unrolled<1>>::State));
    using W = Unrolled<kWidth>;
    // For long rows, reading them once saves more than their two ragged sectors cost.
    const bool is_long = params.segments.width >= 8 * kWidth;
    if (fits(params.segments, kWidth) && (is_long || !goes_by_index<T>(params.segments))) {
      reduce_and_map<W, Mapper<T, W>>(Reducer<T, W>{params}, context);
    } else {
      reduce<Reducer, T>(params);
      map<Mapper, T>(params);
    }
  }

  // For one column and an indptr without an order; it instantiates only that kernel.
  template <template <class, class> class Mapper, class T, class Params>
  void map_column(const Params& params) const {
    map_sorted<Unrolled<1>, true>(Mapper<T, Unrolled<1>>{{params}}, context);
  }

  // Whether rows can be taken in vectors of so many columns.
  static bool fits(const Segments& segments, int pack_width) {
    return segments.aligned && segments.width % pack_width == 0 &&
           pack_width <= segments.widest_pack;
  }

 private:
  // Calls visitor(W{}) with the best policy of several lanes, or returns false if none fits. `Kept`
  // is what the functor holds for each column.
  template <class Scalar, class Kept, class T, class Visitor>
  static bool visit_packs(const Segments& segments, const Visitor& visitor) {
    if constexpr (Scalar::kVectorizes) {
      constexpr int kWidth = vector_width<T>(sizeof(Kept));
      if (fits(segments, kWidth)) {
        visitor(Unrolled<kWidth>{});
        return true;
      }
      if constexpr (kWidth >= Spaced::kLanes && sizeof(T) > 1) {
        if (segments.width >= kPackingOf<Spaced>.span() && segments.width <= segments.widest_pack) {
          visitor(Spaced{});
          return true;
        }
      }
    }
    return false;
  }

  // Rows written through `order` should fill whole sectors, or each costs reads as well.
  template <class T>
  static bool goes_by_index(const Segments& segments) {
    const bool is_ragged = segments.width * static_cast<int64_t>(sizeof(T)) % kSectorBytes != 0;
    return !segments.indptr || (segments.index && segments.order != nullptr && is_ragged);
  }

  template <class Reducer>
  void reduce_scalars(const Reducer& reducer) const {
    if constexpr (Reducer::kVectorizes && !kFollowsEdges<Reducer>) {
      if (reducer.params.segments.width == 1) {
        reduce_column(reducer, context);
        return;
      }
    }
    reduce_wide<Unrolled<1>>(reducer, context);
  }

  template <class T, class Mapper>
  void map_scalars(const Mapper& mapper) const {
    const Segments& segments = mapper.params.segments;
    if (goes_by_index<T>(segments)) {
      map_by_index<Unrolled<1>>(mapper, context);
    } else if (segments.width == 1 && segments.order == nullptr) {
      map_sorted<Unrolled<1>, true>(mapper, context);
    } else if (segments.width <= kMaxFlatWidth && segments.order == nullptr) {
      map_flat(mapper, context);
    } else {
      map_sorted<Unrolled<1>, false>(mapper, context);
    }
  }
};

}  // namespace offgrid::segment::cuda
