// From counts to offsets.
#include <algorithm>

#include "points/rules.h"

namespace offgrid::points {

void run(const OffsetsParams& params, const kernel::CpuContext& context) {
  for (const CountList& list : {params.points, params.centres}) {
    if (list.offsets != nullptr) {
      list.offsets[0] = 0;
      int64_t total = 0;
      for (int cloud = 0; cloud < params.clouds; ++cloud) {
        total += checked_count(list, cloud, context.faults);
        write_offset(list, cloud, params.clouds, total, context.faults);
      }
    }
  }
}

void run(const UploadParams& params, const kernel::CpuContext& /*context*/) {
  std::copy_n(params.values, params.count, params.out);
}

}  // namespace offgrid::points
