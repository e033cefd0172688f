// Parameter structs and launchers for sampling, searching and grouping. Coordinates are dense
// [rows, 3], float32 or float64.
#pragma once

#include <cstdint>

#include "core/kernel/context.h"
#include "core/kernel/dtype.h"
#include "spatial/clouds.h"
#include "spatial/geometry.h"

namespace offgrid::points {

using spatial::Clouds;
using spatial::Span;
using spatial::Xyz;

// Checks one list of counts, and turns it into Clouds::offsets.
struct CountList {
  kernel::IndexView counts;
  int rows;
  const char* subject;  // "op: argument", to begin a fault's message
  int* offsets;         // null if there is no list
};

struct OffsetsParams {
  int clouds;
  CountList points;
  CountList centres;
};

// Brings a few host values to the device in a way that a CUDA graph can capture.
struct UploadParams {
  const int* values;
  int count;
  int* out;
};

struct SampleParams {
  Clouds points;
  Clouds picks;
  bool is_double;
  bool counts_from_stack;  // and not from each cloud's first row
  bool skips_holes;        // the first pick takes the place of points that are not finite
  const void* xyz;
  kernel::IndexView start;  // optional: each cloud's first pick
  int* out;
};

struct Search {
  Clouds points;
  Clouds centres;
  bool is_double;
  const void* xyz;
  const void* new_xyz;
  int slots;
  int* index;  // [centres, slots]
};

struct BallParams {
  Search search;
  double radius;
  double min_radius;
  int empty_index;  // fills the slots of an empty ball
  int* count;
  bool* empty;
};

struct NearestParams {
  Search search;
  bool counts_from_stack;
  bool takes_root;
  void* distance;  // shaped like the index
};

// A sparse linear map from the features of points to those of slots:
//
//   values[item, channel, slot] = the sum over neighbours of weight * features[index, channel]
//
// with index and weight [items, slots, neighbours]. An index counts from its item's cloud, and -1
// is nothing. Features are [points, channels], or [clouds, channels, points] if `channels_first`,
// in which case each cloud has one item.
struct NeighbourIndices {
  Clouds points;
  Clouds items;
  int64_t slots;
  int neighbours;  // 1 without weights, 3 with
  int channels;
  bool channels_first;
  bool aligned;  // every operand starts on 16 bytes
  kernel::DType dtype;
  kernel::IndexView index;
  const void* weight;  // Accumulators

  // `value` is index[position]. Returns it, or -1 once it has been reported.
  [[nodiscard]] static OFFGRID_KERNEL_FN int checked(int64_t value, int64_t position, Span cloud,
                                                     const kernel::FaultSink& faults) {
    if (kernel::in_range(value, cloud.size())) {
      return static_cast<int>(value);
    }
    if (value != -1) {
      faults.report({kernel::FaultKind::kIndexOutsideCloud, position, value, cloud.size()});
    }
    return -1;
  }

  [[nodiscard]] OFFGRID_KERNEL_FN Span cloud_of(int64_t item) const {
    return points.span(items.cloud_of(static_cast<int>(item)));
  }

  // The row of the whole stack that index[position] names, or -1.
  [[nodiscard]] OFFGRID_KERNEL_FN int row(int64_t position, Span cloud,
                                          const kernel::FaultSink& faults) const {
    const int point = checked(index[position], position, cloud, faults);
    return point < 0 ? -1 : cloud.begin + point;
  }

  [[nodiscard]] OFFGRID_SHARED_FN int64_t entries() const {
    return items.rows * slots * neighbours;
  }
};

// Says which points are holes: those that are not finite. Without coordinates there are none.
struct Holes {
  const void* xyz = nullptr;
  bool is_double = false;

  [[nodiscard]] OFFGRID_KERNEL_FN bool at(int64_t row) const {
    return xyz != nullptr && !(is_double ? static_cast<const Xyz<double>*>(xyz)[row].is_finite()
                                         : static_cast<const Xyz<float>*>(xyz)[row].is_finite());
  }
};

// out = NeighbourIndices::row of every entry, or -1 if that point or the entry's centre is a hole.
// Only the clouds, sizes and index of `indices` are read.
struct ResolveParams {
  NeighbourIndices indices;
  Holes points;
  Holes centres;
  int64_t centre_entries;
  int* out;

  [[nodiscard]] OFFGRID_KERNEL_FN int without_holes(int row, int64_t centre) const {
    return row < 0 || centres.at(centre) || points.at(row) ? -1 : row;
  }
};

// Zeroes the rows of the holes in [rows, row_bytes] values, and touches no other.
struct ClearHolesParams {
  Holes holes;
  int64_t rows;
  int64_t row_bytes;  // even
  void* values;
};

// The map itself.
struct GatherParams {
  NeighbourIndices indices;
  const void* features;
  void* values;
};

// Its transpose. On CUDA the order of additions varies.
struct ScatterAddParams {
  NeighbourIndices indices;
  const void* values;
  void* features;
};

// Its derivative in the weights: out[entry] = the sum over channels of values * features.
struct WeightGradientParams {
  NeighbourIndices indices;
  const void* features;
  const void* values;
  void* out;  // Accumulators
};

// Calls `visitor(T{})` with the type of the coordinates.
template <class Visitor>
void visit_coordinates(bool is_double, const Visitor& visitor) {
  if (is_double) {
    visitor(double{});
  } else {
    visitor(float{});
  }
}

// Calls `visitor(T{}, std::integral_constant<int, neighbours>{})`.
template <class Visitor>
void visit_neighbours(const NeighbourIndices& indices, const Visitor& visitor) {
  kernel::visit_floating(indices.dtype, [&](auto element) {
    if (indices.neighbours == 1) {
      visitor(element, std::integral_constant<int, 1>{});
    } else {
      visitor(element, std::integral_constant<int, 3>{});
    }
  });
}

void run(const OffsetsParams& params, const kernel::CpuContext& context);
void run(const UploadParams& params, const kernel::CpuContext& context);
void run(const SampleParams& params, const kernel::CpuContext& context);
void run(const BallParams& params, const kernel::CpuContext& context);
void run(const NearestParams& params, const kernel::CpuContext& context);
void run(const ResolveParams& params, const kernel::CpuContext& context);
void run(const ClearHolesParams& params, const kernel::CpuContext& context);
void run(const GatherParams& params, const kernel::CpuContext& context);
void run(const ScatterAddParams& params, const kernel::CpuContext& context);
void run(const WeightGradientParams& params, const kernel::CpuContext& context);

void run(const OffsetsParams& params, const kernel::CudaContext& context);
void run(const UploadParams& params, const kernel::CudaContext& context);
void run(const SampleParams& params, const kernel::CudaContext& context);
void run(const BallParams& params, const kernel::CudaContext& context);
void run(const NearestParams& params, const kernel::CudaContext& context);
void run(const ResolveParams& params, const kernel::CudaContext& context);
void run(const ClearHolesParams& params, const kernel::CudaContext& context);
void run(const GatherParams& params, const kernel::CudaContext& context);
void run(const ScatterAddParams& params, const kernel::CudaContext& context);
void run(const WeightGradientParams& params, const kernel::CudaContext& context);

}  // namespace offgrid::points
