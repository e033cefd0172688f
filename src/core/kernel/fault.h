// How a kernel reports bad data without touching memory out of bounds or stopping the device.
#pragma once

#include <cstdint>

#include "core/kernel/config.h"

namespace offgrid::kernel {

enum class FaultKind : uint8_t {
  kIndexOutOfRange,   // value is outside [0, limit)
  kIndexNotSorted,    // value follows the larger limit
  kOffsetOutOfRange,  // value is outside [0, limit]
  kOffsetDecreases,   // value follows the larger limit
  kFirstOffset,       // value is not 0
  kLastOffset,        // value is not the output size, limit
  kZeroDivisor,
  kNegativeCount,         // the cloud at position has value rows
  kWrongTotal,            // counts add up to value, and not to limit
  kIndexOutsideCloud,     // value is not -1, nor one of its cloud's limit points
  kStartOutsideCloud,     // value is not one of the limit points of the cloud at position
  kEmptyCloud,            // value points were asked of the cloud at position
  kPsiKernel,             // value, of the entry at position, is outside [0, limit)
  kPsiRow,                // likewise
  kPsiColumn,             // likewise
  kPsiNotSorted,          // the entry at position belongs before the one that it follows
  kPsiRun,                // the run offset at position, value, does not fit the limit entries
  kNegativeDegree,        // of the node at position
  kNegativeMask,          // value, at position in a mask of tokens
  kFirstDocument,         // value is not 0
  kDocumentsFall,         // value follows the larger limit
  kDocumentPastEnd,       // value is above the limit tokens
  kBlockOutsideDocument,  // value is not -1, nor one of its document's limit blocks
  kCacheFull,             // the sample at position needs value slots, of limit
  kNegativeLength,        // the sample at position has value slots filled
  kUnknownToken,          // value is outside a vocabulary of limit
  kCloudOutsideBatch,     // the site in row position has the cloud value, of limit
  kSiteOutsideShape,      // it has the coordinate value, on an axis of limit cells
  kRepeatedSite,          // it equals the one in row value
  kAtomNotFinite,         // in row position
  kAtomFarFromCell,       // the one in row position is over limit cells away
  kSingularCell,          // the periodic vectors of the system at position
  kThinCell,              // the system at position has over limit images within the cutoff
  kZeroVolume,            // of the cell at position
  kListOverflow,          // there are value edges, and room for limit
  kCoincidentAtoms,       // value and limit, the ends of the edge at position
};

struct Fault {
  FaultKind kind;
  int64_t position;
  int64_t value;
  int64_t limit;
};

// Host-visible. A non-null `op` means that there is a fault; the rest is complete once the kernel
// has ended. A fence between the two would turn every kernel's reductions into slower atomics.
struct FaultRecord {
  Fault fault;
  const char* volatile op;
};

struct FaultSink {
  // The first reporter sets this word. For CUDA it lives on the device, so that a million bad
  // indices cost one write to the host.
  int* claimed = nullptr;
  FaultRecord* record = nullptr;
  const char* op = nullptr;  // a host address, which the device only copies

  OFFGRID_KERNEL_FN void report(const Fault& fault) const {
#ifdef __CUDACC__
    const bool is_first = atomicExch(claimed, 1) == 0;
#else
    const bool is_first = __atomic_exchange_n(claimed, 1, __ATOMIC_RELAXED) == 0;
#endif
    if (is_first) {
      record->fault = fault;
      record->op = op;
    }
  }
};

}  // namespace offgrid::kernel
