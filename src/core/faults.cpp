#include "core/faults.h"

#include <functional>
#include <mutex>
#include <set>

#include <c10/util/StringUtil.h>

namespace offgrid::core {
namespace {

std::string cause(const kernel::Fault& fault) {
  using kernel::FaultKind;
  const auto [kind, position, value, limit] = fault;
  switch (kind) {
    case FaultKind::kIndexOutOfRange:
      return c10::str("index ", value, " at position ", position, " is out of range [0, ", limit,
                      ")");
    case FaultKind::kIndexNotSorted:
      return c10::str("index is not sorted: ", value, " at position ", position, " follows ",
                      limit);
    case FaultKind::kOffsetOutOfRange:
      return c10::str("indptr value ", value, " at position ", position, " is out of range [0, ",
                      limit, "]");
    case FaultKind::kOffsetDecreases:
      return c10::str("indptr decreases: ", value, " at position ", position, " follows ", limit);
    case FaultKind::kFirstOffset:
      return c10::str("indptr must start at 0, but starts at ", value);
    case FaultKind::kLastOffset:
      return c10::str("output_size is ", limit, ", but indptr ends at ", value);
    case FaultKind::kZeroDivisor:
      return c10::str("integer division by zero in group ", position);
    case FaultKind::kNegativeCount:
      return c10::str("cloud ", position, " has the negative count ", value);
    case FaultKind::kWrongTotal:
      return c10::str("the counts add up to ", value, ", but there are ", limit, " rows");
    case FaultKind::kIndexOutsideCloud:
      return c10::str("index ", value, " at position ", position, " is outside its cloud of ",
                      limit, " points");
    case FaultKind::kStartOutsideCloud:
      return c10::str("start ", value, " is outside cloud ", position, ", which has ", limit,
                      " points");
    case FaultKind::kEmptyCloud:
      return c10::str("cloud ", position, " has no points, but npoint is ", value);
    case FaultKind::kPsiKernel:
      return c10::str("ker_idx[", position, "] is ", value, ", outside [0, ", limit, ")");
    case FaultKind::kPsiRow:
      return c10::str("row_idx[", position, "] is ", value, ", outside [0, ", limit, ")");
    case FaultKind::kPsiColumn:
      return c10::str("col_idx[", position, "] is ", value, ", outside [0, ", limit, ")");
    case FaultKind::kPsiNotSorted:
      return c10::str("entry ", position, " of psi is not sorted by (ker_idx, row_idx, col_idx)");
    case FaultKind::kPsiRun:
      return c10::str("roff_idx[", position, "] is ", value,
                      ", but roff_idx must hold the start of each run of equal (ker_idx, row_idx), "
                      "then the entry count ",
                      limit);
    case FaultKind::kNegativeDegree:
      return c10::str("the weights of the edges into node ", position,
                      " add up to a negative degree, which has no square root");
    case FaultKind::kNegativeMask:
      return c10::str("the mask has the negative value ", value, " at position ", position,
                      ". Pass mask == 0 for an additive mask");
    case FaultKind::kFirstDocument:
      return c10::str("cu_seqlens must start at 0, but starts at ", value);
    case FaultKind::kDocumentsFall:
      return c10::str("cu_seqlens falls: ", value, " at position ", position, " follows ", limit);
    case FaultKind::kDocumentPastEnd:
      return c10::str("cu_seqlens has ", value, " at position ", position, ", but there are only ",
                      limit, " tokens");
    case FaultKind::kBlockOutsideDocument:
      return c10::str("block ", value, " at position ", position,
                      " of block_indices is outside its document, which has ", limit, " blocks");
    case FaultKind::kCacheFull:
      return c10::str("the cache is full: sample ", position, " needs ", value, " slots, but has ",
                      limit);
    case FaultKind::kNegativeLength:
      return c10::str("cache_seqlens has the negative length ", value, " for sample ", position);
    case FaultKind::kUnknownToken:
      return c10::str("token ", value, " at position ", position, " is outside the vocabulary of ",
                      limit);
    case FaultKind::kCloudOutsideBatch:
      return c10::str("row ", position, " of indices names cloud ", value, ", but the batch has ",
                      limit);
    case FaultKind::kSiteOutsideShape:
      return c10::str("row ", position, " of indices is outside the shape: its coordinate ", value,
                      " is not in [0, ", limit, ")");
    case FaultKind::kRepeatedSite:
      return c10::str("row ", position, " of indices repeats the site of row ", value);
    case FaultKind::kAtomNotFinite:
      return c10::str("the position of atom ", position, " is not finite");
    case FaultKind::kAtomFarFromCell:
      return c10::str("atom ", position, " is more than ", limit, " cells away from its cell");
    case FaultKind::kSingularCell:
      return c10::str("the cell of system ", position,
                      " is singular: its periodic vectors must be finite and independent");
    case FaultKind::kThinCell:
      return c10::str("the cell of system ", position, " is too thin for the cutoff: more than ",
                      limit, " of its images, or 1023 along one axis, would be in reach");
    case FaultKind::kZeroVolume:
      return c10::str("the cell of system ", position, " is singular, so it has no volume");
    case FaultKind::kListOverflow:
      return c10::str("the list needs a capacity of ", value, ", but has ", limit);
    case FaultKind::kCoincidentAtoms:
      return c10::str("atoms ", limit, " and ", value, " are at the same place");
  }
  return "unknown fault";
}

}  // namespace

const char* lasting_name(std::string_view op) {
  static std::mutex mutex;
  // Never destroyed, since a fault may be described as the program exits.
  static auto& names = *new std::set<std::string, std::less<>>;
  const std::scoped_lock lock(mutex);
  const auto known = names.find(op);
  return (known != names.end() ? known : names.emplace(op).first)->c_str();
}

std::string describe(const kernel::FaultRecord& record) {
  return std::string(record.op) + ": " + cause(record.fault);
}

}  // namespace offgrid::core
