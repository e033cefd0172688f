#include <algorithm>

#include "segment/cuda/choices.h"

namespace offgrid::segment::cuda {
namespace {

using kernel::ceil_div;

// While lengths are even, a thread for each result nearly always wins. Skew idles its lanes, which
// costs most where a row takes many instructions, or a load that depends on another.
bool walking_pays(const Segments& segments, int64_t packs, int element_bytes, bool follows_edges,
                  bool has_arg) {
  const int64_t length = segments.rows / segments.groups;
  const bool is_brief = segments.rows * packs <= 4 << 20;
  if (follows_edges) {
    return (length <= 24 && (is_brief || packs <= 4)) ||
           (length <= 80 && packs <= 4 && segments.rows >= 1 << 20);
  }
  if (segments.width == 1) {
    return false;
  }
  if (segments.order != nullptr) {
    return length <= 24 && is_brief;
  }
  if (has_arg && segments.width >= 64) {
    return length <= 16;
  }
  const bool is_large = segments.row_offset(1, 0) * element_bytes >= 64 << 20;
  return length <= (is_large ? 256 : 128);
}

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
  const auto team_rows = std::max<int64_t>(ceil_div(rows * columns, kWaveThreads * 3 / 4),
                                           rows >= 16 * groups ? 4 : 2);
  return {static_cast<int>(lanes),
          static_cast<double>(team_rows * groups) / static_cast<double>(rows)};
}

ResultShape result_shape(const Segments& segments, int pack_columns, int element_bytes,
                         bool follows_edges, bool has_arg) {
  constexpr int64_t kMostElements = 1 << 30;
  constexpr int64_t kEnoughThreads = 1 << 15;
  if (segments.slices != 1 || segments.rows == 0 || segments.groups == 0 ||
      std::max(segments.rows, segments.groups) > kMostElements / segments.width) {
    return {};
  }
  const int64_t length = segments.rows / segments.groups;
  const int64_t packs = segments.width / pack_columns;
  const bool has_few_threads = segments.groups * packs < kEnoughThreads;
  const bool goes_by_group =
      (has_few_threads || length > 8) &&
      group_shape(segments, pack_columns, element_bytes, /*maps=*/false).lanes > 0;
  if (goes_by_group || !walking_pays(segments, packs, element_bytes, follows_edges, has_arg)) {
    return {};
  }
  // With a uniform index, next to no group is longer than a piece.
  return {static_cast<int>(2 * length + 16),
          has_few_threads && length > 32 && !follows_edges ? 1 : pack_columns};
}

// Past a few million packs, the searches cost more than labelling a tile does.
int turns_for_few_groups(const Segments& segments, int pack_columns) {
  constexpr int64_t kWaveThreads = int64_t{kSms} * 2048;
  const int64_t packs = segments.width / pack_columns;
  const bool pays = segments.indptr && segments.order == nullptr && segments.slices == 1 &&
                    segments.groups <= kFewGroups && segments.rows > 0 &&
                    segments.rows <= (4 << 20) / packs;
  return pays ? static_cast<int>(ceil_div(segments.rows * packs, kWaveThreads)) : 0;
}

// Where vectors fit the rows, the mappers are as fast.
bool places_in_tiles(const Segments& segments, int element_bytes, int tile_bytes) {
  const int64_t row_bytes = segments.width * element_bytes;
  return segments.indptr && segments.order == nullptr && row_bytes % 16 != 0 &&
         row_bytes <= tile_bytes / 8 && segments.row_offset(segments.slices, 0) >= 1 << 20;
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

// Padded sums need a pass of their own, which only many rows for each repay, or windows.
bool sums_in_packs(const Segments& segments, bool needs_copy) {
  const bool has_many_rows =
      segments.rows >= 8 * segments.groups && segments.row_offset(segments.slices, 0) >= 1 << 21;
  const bool has_windows = window_groups(segments, 16, 1) < segments.groups;
  // Padding must not push the sums out of the cache.
  const bool overflows = segments.width > 4 && segments.width < 8 && segments.groups > 750'000;
  return segments.width % 4 == 0 ||
         (segments.width > 2 &&
          (needs_copy || (has_many_rows && !overflows) || (segments.width == 3 && has_windows)));
}

// Folding pays only if sorted rows would make long runs, and costs most where a thread has few
// rows.
bool sums_by_element(const Segments& segments) {
  const int64_t elements = segments.row_offset(1, 0);
  return segments.slices == 1 && elements < 1 << 30 && segments.groups <= INT32_MAX &&
         (segments.rows < 32 * segments.groups || elements <= 8 << 20);
}

// Buckets take a pass for each column, and atomics and a plan's order take a whole row at once. The
// order reads quickly while the rows stay in the L2 cache. Atomics slow down as groups get fewer,
// until a block can keep them all.
bool sums_in_buckets(const Segments& segments, int element_bytes, bool counts) {
  const int64_t fewest_rows = segments.groups <= 1 << 15 ? 1 << 20 : 1 << 22;
  if (!segments.index || segments.groups > int64_t{kMostBuckets} * kMostBucketGroups ||
      segments.rows < fewest_rows) {
    return false;
  }
  if (segments.indptr) {
    return segments.order != nullptr && segments.width <= 3 &&
           segments.rows >= 2 * segments.groups &&
           segments.row_offset(1, 0) * element_bytes > 16 << 20;
  }
  return !counts && segments.groups > 2048 && segments.rows >= 12 * segments.groups &&
         (segments.width == 1 ||
          (segments.width == 2 && segments.groups <= 1 << 18 && segments.rows >= 1 << 22));
}

// The entries should need less memory than the gradient does, yet each group should have several.
int64_t rows_dealt_at_once(const Segments& segments) {
  const int64_t most = std::clamp<int64_t>(8 * segments.groups, kMostRowsDealt / 2, kMostRowsDealt);
  return ceil_div(segments.rows, ceil_div(segments.rows, most));
}

// An atomic that misses the L2 cache takes five times as long. So rows on which one or two threads
// work are read up to five times, each for as many groups as the cache holds.
int64_t window_groups(const Segments& segments, int64_t group_bytes, int64_t lanes) {
  constexpr int64_t kCachedBytes = 32 << 20;
  constexpr int64_t kMostWindows = 5;
  const int64_t needed = ceil_div(segments.groups * group_bytes, kCachedBytes);
  const bool pays = lanes <= 2 && needed <= kMostWindows && segments.rows >= 4 * segments.groups;
  return pays ? ceil_div(segments.groups, needed) : std::min<int64_t>(segments.groups, INT32_MAX);
}

// Another window costs little here, so they leave the cache room for the rows that stream past.
int64_t dealt_windows(const Segments& segments, int64_t group_bytes) {
  constexpr int64_t kWindowBytes = 12 << 20;
  return std::min<int64_t>(ceil_div(segments.groups * group_bytes, kWindowBytes),
                           kMostDealtWindows);
}

}  // namespace offgrid::segment::cuda
