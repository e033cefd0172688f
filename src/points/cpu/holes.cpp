#include <cstddef>
#include <cstring>

#include "core/kernel/cpu/parallel.h"
#include "points/kernels.h"

namespace offgrid::points {

void run(const ClearHolesParams& params, const kernel::CpuContext& /*context*/) {
  kernel::cpu::parallel_for(params.rows, 1 << 15, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      if (params.holes.at(row)) {
        std::memset(static_cast<std::byte*>(params.values) + row * params.row_bytes, 0,
                    params.row_bytes);
      }
    }
  });
}

}  // namespace offgrid::points
