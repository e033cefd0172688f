// The checks on psi's index arrays, for the CPU and CUDA alike.
#pragma once

#include <cstdint>

#include "sphere/kernels.h"

namespace offgrid::sphere {

OFFGRID_KERNEL_FN bool same_run(const DecodeParams& p, int64_t a, int64_t b) {
  return p.kernel_of[a] == p.kernel_of[b] && p.row_of[a] == p.row_of[b];
}

OFFGRID_KERNEL_FN bool is_in_order(const DecodeParams& p, int64_t e) {
  if (same_run(p, e - 1, e)) {
    return p.column_of[e - 1] <= p.column_of[e];
  }
  return p.kernel_of[e - 1] == p.kernel_of[e] ? p.row_of[e - 1] < p.row_of[e]
                                              : p.kernel_of[e - 1] < p.kernel_of[e];
}

OFFGRID_KERNEL_FN void decode_entry(const DecodeParams& p, int64_t e,
                                    const kernel::FaultSink& faults) {
  const auto is_within = [&](kernel::FaultKind kind, int64_t value, int64_t limit) {
    if (!kernel::in_range(value, limit)) {
      faults.report({kind, e, value, limit});
    }
    return kernel::in_range(value, limit);
  };
  const Geometry& g = p.geometry;
  const int64_t column = p.column_of[e];
  const bool is_valid = is_within(kernel::FaultKind::kPsiKernel, p.kernel_of[e], g.kernels) &&
                        is_within(kernel::FaultKind::kPsiRow, p.row_of[e], g.coarse.rows) &&
                        is_within(kernel::FaultKind::kPsiColumn, column, g.fine.points());
  Entry entry{};
  if (is_valid) {
    entry = {static_cast<int32_t>(p.kernel_of[e]), static_cast<int32_t>(p.row_of[e]),
             static_cast<int32_t>(column / g.fine.columns),
             static_cast<int32_t>(column % g.fine.columns)};
  }
  p.entries[e] = entry;
  p.target_rings[e] = p.transposes
                          ? entry.fine_row
                          : static_cast<int32_t>(entry.kernel * g.coarse.rows + entry.coarse_row);
}

// Offset r of runs + 1. In sorted entries, a run whose ends agree is uniform.
OFFGRID_KERNEL_FN void check_run(const DecodeParams& p, int64_t r,
                                 const kernel::FaultSink& faults) {
  const int64_t start = p.run_starts[r];
  bool is_valid = r > 0 || start == 0;
  if (r == p.runs) {
    is_valid = is_valid && start == p.count;
  } else {
    const int64_t end = p.run_starts[r + 1];
    is_valid = is_valid && start >= 0 && start < end && end <= p.count &&
               same_run(p, start, end - 1) && (start == 0 || !same_run(p, start - 1, start));
  }
  if (!is_valid) {
    faults.report({kernel::FaultKind::kPsiRun, r, start, p.count});
  }
}

// The first fault is the one that is reported, so causes come before their effects: a pass must end
// before the next begins.
constexpr int kDecodePasses = 3;

OFFGRID_SHARED_FN int64_t pass_size(const DecodeParams& p, int pass) {
  return pass == kDecodePasses - 1 ? p.runs + 1 : p.count;
}

OFFGRID_KERNEL_FN void decode(const DecodeParams& p, int pass, int64_t i,
                              const kernel::FaultSink& faults) {
  if (pass == 0) {
    decode_entry(p, i, faults);
  } else if (pass == 2) {
    check_run(p, i, faults);
  } else if (i > 0 && !is_in_order(p, i)) {
    faults.report({kernel::FaultKind::kPsiNotSorted, i, 0, 0});
  }
}

}  // namespace offgrid::sphere
