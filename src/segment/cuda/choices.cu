#include <algorithm>

#include "segment/cuda/choices.h"

namespace offgrid::segment::cuda {
namespace {

using kernel::ceil_div;

constexpr int64_t kSms = 132;  // of an H100

}  // namespace

// A block waits for its offsets before it can load anything, so this pays only for a wave or two of
// them. And one block may be left with all rows, so chunks narrow until that would take few turns.
GroupShape group_shape(const Segments& segments, int pack_columns, int element_bytes, bool maps) {
  constexpr int64_t kTurnLoads = int64_t{8} * kGroupThreads;  // that a block has in flight
  constexpr int64_t kWaveThreads = 2 * kSms * kGroupThreads;
  const int64_t rows = std::max<int64_t>(segments.rows, 1);
  const int64_t groups = std::max<int64_t>(segments.groups, 1);
  const int64_t packs = segments.width / pack_columns;
  const int64_t columns = segments.slices * packs;
  if (rows > (maps ? 4 : 12) * kWaveThreads / columns || groups > kWaveThreads / columns) {
    return {};
  }
  // Fewer lanes than this would use too little of each cache line.
  const int64_t fewest_lanes = std::min<int64_t>(packs, pack_columns * element_bytes >= 8 ? 4 : 8);
  const int64_t row_loads = std::max<int64_t>(fewest_lanes, 3);
  // The merge path is slowest on the narrowest rows. Groups that are long on average make the worst
  // case the usual one.
  const int64_t most_turns = packs <= 8 ? 64 : 40;
  if (rows * row_loads > most_turns * kTurnLoads || rows / groups * row_loads > 4 * kTurnLoads) {
    return {};
  }
  const auto lanes = std::clamp<int64_t>((maps ? 2 : 6) * kTurnLoads / rows, fewest_lanes, 32);
  const auto team_rows = std::max<int64_t>(ceil_div(rows * columns, kWaveThreads * 3 / 4), 2);
  return {static_cast<int>(lanes),
          static_cast<double>(team_rows * groups) / static_cast<double>(rows)};
}

// A tile starts with a search, and ends with a scan. So tiles are as long as whole waves of blocks
// allow.
int team_items(int64_t items, int teams, int most, int blocks_per_sm) {
  constexpr int64_t kManyWaves = 8;
  const int64_t wave_teams = kSms * blocks_per_sm * teams;
  const int64_t waves = ceil_div(items, wave_teams * most);
  const int64_t even = waves > kManyWaves ? most : ceil_div(items, wave_teams * waves) + 1;
  // Many short shares would leave much to join.
  const int64_t fewest = teams > 32 ? 16 : 6;
  return static_cast<int>(std::min<int64_t>(std::max(even, fewest), most));
}

// Rows written through `order` should fill whole sectors, or each costs reads as well. Scattered
// reads are faster than scattered writes of a sector or two, and need no offsets first.
bool maps_by_index(const Segments& segments, int element_bytes) {
  const int64_t row_bytes = segments.width * element_bytes;
  const bool writes_slowly = row_bytes % kSectorBytes != 0 || row_bytes <= 2 * kSectorBytes;
  const bool is_small = segments.row_offset(segments.slices, 0) * element_bytes <= 4 << 20;
  return !segments.indptr ||
         (segments.index && segments.order != nullptr && (writes_slowly || is_small));
}

// Padded sums need a pass of their own, which only many rows for each repay.
bool sums_in_packs(const Segments& segments, bool needs_finish) {
  const bool has_many_rows =
      segments.rows >= 8 * segments.groups && segments.row_offset(segments.slices, 0) >= 1 << 21;
  return segments.width % 4 == 0 || (segments.width > 2 && (needs_finish || has_many_rows));
}

// An atomic that misses the L2 cache takes five times as long. So rows on which one or two threads
// work are read up to five times, each for as many groups as the cache holds.
int64_t window_groups(const Segments& segments, int64_t group_bytes, int lanes) {
  constexpr int64_t kCachedBytes = 32 << 20;
  constexpr int64_t kMostWindows = 5;
  const int64_t needed = ceil_div(segments.groups * group_bytes, kCachedBytes);
  const bool pays = lanes <= 2 && needed <= kMostWindows && segments.rows >= 4 * segments.groups;
  return pays ? ceil_div(segments.groups, needed) : std::min<int64_t>(segments.groups, INT32_MAX);
}

}  // namespace offgrid::segment::cuda
