// The CUDA segment engine: runs any reducer or mapper of segments.h, with 16-byte accesses where
// the width and the addresses allow them, and else in spaced packs or column by column.
#pragma once

#include <type_traits>

#include "segment/cuda/by_group.cuh"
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
    if (visit_aligned<Scalar, typename Scalar::State, T>(params.segments, [&](auto policy) {
          using W = decltype(policy);
          return run_by_group(reduce_groups<Reducer<T, W>>, Reducer<T, W>{params},
                              tile_groups<T, W>(params.segments, /*maps=*/false), context);
        })) {
      return;
    }
    const bool is_done =
        visit_packs<Scalar, typename Scalar::State, T>(params.segments, [&](auto policy) {
          using W = decltype(policy);
          reduce_wide<W>(Reducer<T, W>{params}, context);
        });
    if (!is_done) {
      reduce_narrow<Reducer, T>(params);
    }
  }

  template <template <class, class> class Mapper, class T, class Params>
  void map(const Params& params) const {
    using Scalar = Mapper<T, Unrolled<1>>;
    if (!maps_by_index(params.segments, sizeof(T)) &&
        visit_aligned<Scalar, typename Scalar::Shared, T>(params.segments, [&](auto policy) {
          using W = decltype(policy);
          return run_by_group(map_groups<Mapper<T, W>>, Mapper<T, W>{{params}},
                              tile_groups<T, W>(params.segments, /*maps=*/true), context);
        })) {
      return;
    }
    const bool is_done =
        visit_packs<Scalar, typename Scalar::Shared, T>(params.segments, [&](auto policy) {
          using W = decltype(policy);
          const Mapper<T, W> mapper{{params}};
          if (maps_by_index(params.segments, sizeof(T))) {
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
    if (fits(params.segments, kWidth) &&
        !tile_groups<T, W>(params.segments, /*maps=*/false).has_value() &&
        (is_long || !maps_by_index(params.segments, sizeof(T)))) {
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

  // Returns visitor(W{}), for vectors if they fit and else for single columns.
  template <class Scalar, class Kept, class T, class Visitor>
  static bool visit_aligned(const Segments& segments, const Visitor& visitor) {
    if constexpr (Scalar::kVectorizes) {
      if (constexpr int kWidth = vector_width<T>(sizeof(Kept)); fits(segments, kWidth)) {
        return visitor(Unrolled<kWidth>{});
      }
    }
    return visitor(Unrolled<1>{});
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

  template <template <class, class> class Reducer, class T, class Params>
  void reduce_narrow(const Params& params) const {
    using Scalar = Reducer<T, Unrolled<1>>;
    const Segments& segments = params.segments;
    if constexpr (Scalar::kVectorizes &&
                  vector_width<T>(sizeof(typename Scalar::State)) >= Unaligned::kLanes) {
      // A row takes the L1 cache four turns, which single columns beat if there are few.
      constexpr int64_t kFewestColumns = kFollowsEdges<Scalar> ? 12 : 7;
      if (segments.width >= kFewestColumns && segments.width <= segments.widest_pack) {
        reduce_wide<Unaligned>(Reducer<T, Unaligned>{params}, context);
        return;
      }
    }
    if constexpr (Scalar::kVectorizes && !kFollowsEdges<Scalar>) {
      if (segments.width == 1) {
        reduce_column(Scalar{params}, context);
        return;
      }
    }
    reduce_wide<Unrolled<1>>(Scalar{params}, context);
  }

  template <class T, class Mapper>
  void map_scalars(const Mapper& mapper) const {
    const Segments& segments = mapper.params.segments;
    if (maps_by_index(segments, sizeof(T))) {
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
