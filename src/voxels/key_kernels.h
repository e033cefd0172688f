// Kernels that make keys, sort them, and join those that are equal.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/kernel/for_each.h"
#include "voxels/grid.h"

namespace offgrid::voxels {

using kernel::FaultKind;
using kernel::FaultSink;

// A row of [V, 1 + dims] indices. Returns false if it is outside the grid, and reports that to
// `faults` unless it is null.
OFFGRID_KERNEL_FN bool read_site(const kernel::IndexView& indices, int64_t row, const Grid& grid,
                                 Site& site, const FaultSink* faults) {
  const int64_t first = row * (1 + grid.dims);
  site.cloud = indices[first];
  bool is_inside = kernel::in_range(site.cloud, grid.batch);
  if (!is_inside && faults != nullptr) {
    faults->report({FaultKind::kCloudOutsideBatch, row, site.cloud, grid.batch});
  }
  OFFGRID_UNROLL
  for (int a = 0; a < kAxes; ++a) {
    const int column = a + 1 + grid.dims - kAxes;
    site.cell[a] = column > 0 ? indices[first + column] : 0;
    if (is_inside && !kernel::in_range(site.cell[a], grid.size[a])) {
      is_inside = false;
      if (faults != nullptr) {
        faults->report({FaultKind::kSiteOutsideShape, row, site.cell[a], grid.size[a]});
      }
    }
  }
  return is_inside;
}

// An item is a row.
struct SiteKeys {
  kernel::IndexView indices;
  Grid grid;
  bool drops;  // a row outside the grid; else that is a fault
  uint64_t* keys;
  int* is_unsorted;  // set unless the keys rise

  OFFGRID_KERNEL_FN void operator()(int64_t row, const FaultSink& faults) const {
    Site site{};
    const uint64_t key = read_site(indices, row, grid, site, drops ? nullptr : &faults)
                             ? grid.key_of(site)
                             : grid.cells();
    keys[row] = key;
    if (row > 0 &&
        (!read_site(indices, row - 1, grid, site, nullptr) || grid.key_of(site) >= key)) {
#ifdef __CUDACC__
      *is_unsorted = 1;
#else
      __atomic_store_n(is_unsorted, 1, __ATOMIC_RELAXED);
#endif
    }
  }
};

// Each point's cloud, from the running sums of the counts.
struct CloudEnds {
  const int64_t* ends;
  int64_t clouds;

  OFFGRID_KERNEL_FN void check(int64_t cloud, int64_t rows, const FaultSink& faults) const {
    if (cloud < clouds) {
      const int64_t count = ends[cloud] - (cloud > 0 ? ends[cloud - 1] : 0);
      if (count < 0) {
        faults.report({FaultKind::kNegativeCount, cloud, count, 0});
      } else if (cloud == clouds - 1 && ends[cloud] != rows) {
        faults.report({FaultKind::kWrongTotal, cloud, ends[cloud], rows});
      }
    }
  }

  [[nodiscard]] OFFGRID_KERNEL_FN int64_t cloud_of(int64_t row) const {
    int64_t low = 0;
    for (int64_t high = clouds - 1; low < high;) {
      const int64_t middle = (low + high) / 2;
      const bool is_past = ends[middle] <= row;
      low = is_past ? middle + 1 : low;
      high = is_past ? high : middle;
    }
    return low;
  }
};

// An item is a point, and checks the cloud of its own number. The grid's axes are z, y and x.
struct PointKeys {
  const float* points;
  int64_t rows;
  int64_t row_stride;
  CloudEnds clouds;
  Grid grid;
  float low[kAxes];  // these two by x, y and z
  float cell_size[kAxes];
  uint64_t* keys;

  OFFGRID_KERNEL_FN void operator()(int64_t row, const FaultSink& faults) const {
    clouds.check(row, rows, faults);
    if (row >= rows) {
      return;
    }
    Site site{clouds.cloud_of(row), {}};
    bool is_inside = true;
    OFFGRID_UNROLL
    for (int a = 0; a < kAxes; ++a) {
      const float cell = floorf((points[row * row_stride + a] - low[a]) / cell_size[a]);
      const int axis = kAxes - 1 - a;
      site.cell[axis] = cell >= 0 && cell < 0x1p32F ? static_cast<int64_t>(cell) : -1;
      is_inside = is_inside && kernel::in_range(site.cell[axis], grid.size[axis]);
    }
    keys[row] = is_inside ? grid.key_of(site) : grid.cells();
  }
};

// The outputs of a strided window that read each input. An item is one of the candidates[0] x
// candidates[1] x candidates[2] places of an input.
struct OutputKeys {
  const uint64_t* input_keys;
  Grid input;
  Grid output;
  WindowAxes window;
  int candidates[kAxes];  // the most outputs that read one cell
  uint64_t* keys;

  OFFGRID_KERNEL_FN void operator()(int64_t item, const FaultSink& /*faults*/) const {
    const int places = candidates[0] * candidates[1] * candidates[2];
    const uint64_t key = input_keys[static_cast<int>(item) / places];
    int place = static_cast<int>(item) % places;
    Site site = input.site_of(key);
    bool exists = key < input.cells();
    OFFGRID_UNROLL
    for (int a = 0; a < kAxes; ++a) {
      int skipped = place % candidates[a];
      place /= candidates[a];
      int64_t found = -1;
      for (int j = 0; j < window.axes[a].size && found < 0; ++j) {
        const int64_t cell = window.axes[a].output_of(site.cell[a], j);
        found = kernel::in_range(cell, output.size[a]) && skipped-- == 0 ? cell : -1;
      }
      site.cell[a] = found;
      exists = exists && found >= 0;
    }
    keys[item] = exists ? output.key_of(site) : output.cells();
  }
};

// A stable sort on the lowest `bits`, above which all keys are zero.
struct SortKeysParams {
  const uint64_t* keys;
  int count;
  int bits;
  uint64_t* sorted;
  int* order;
};

// An item is a sorted key.
struct CheckDistinct {
  const uint64_t* sorted;
  const int* order;
  uint64_t limit;

  OFFGRID_KERNEL_FN void operator()(int64_t i, const FaultSink& faults) const {
    if (i > 0 && sorted[i] == sorted[i - 1] && sorted[i] < limit) {
      faults.report({FaultKind::kRepeatedSite, order[i], order[i - 1], 0});
    }
  }
};

// ranks[i] is the number of distinct keys below `limit` among the sorted keys 0 to i.
struct RankKeysParams {
  const uint64_t* sorted;
  int count;
  uint64_t limit;
  int* ranks;

  [[nodiscard]] OFFGRID_SHARED_FN int operator()(int i) const {
    return sorted[i] < limit && (i == 0 || sorted[i] != sorted[i - 1]) ? 1 : 0;
  }
};

// An item is a sorted key, or the place after the last. A group is a run of equal keys.
struct FillGroups {
  const uint64_t* sorted;
  const int* order;
  const int* ranks;
  int64_t count;
  int64_t groups;
  Grid grid;
  uint64_t* keys;  // this and the next two for each group
  int* indices;
  int64_t* indptr;
  int64_t* group_of_row;

  OFFGRID_KERNEL_FN void operator()(int64_t i, const FaultSink& /*faults*/) const {
    const bool is_kept = i < count && sorted[i] < grid.cells();
    const int64_t group = is_kept ? ranks[i] - 1 : -1;
    if (i < count && kernel::in_range(order[i], count)) {
      group_of_row[order[i]] = group;
    }
    if (!is_kept && (i == 0 || sorted[i - 1] < grid.cells())) {
      indptr[groups] = i;
    }
    if (kernel::in_range(group, groups) && (i == 0 || sorted[i] != sorted[i - 1])) {
      keys[group] = sorted[i];
      indptr[group] = i;
      const Site site = grid.site_of(sorted[i]);
      int* row = indices + group * (1 + grid.dims);
      OFFGRID_UNROLL
      for (int a = 0; a < kAxes; ++a) {
        row[a + 1 + grid.dims - kAxes] = static_cast<int>(site.cell[a]);
      }
      row[0] = static_cast<int>(site.cloud);  // in place of the axis that two dimensions lack
    }
  }
};

void run(const SortKeysParams& params, const kernel::CpuContext& context);
void run(const RankKeysParams& params, const kernel::CpuContext& context);

void run(const SortKeysParams& params, const kernel::CudaContext& context);
void run(const RankKeysParams& params, const kernel::CudaContext& context);

}  // namespace offgrid::voxels
