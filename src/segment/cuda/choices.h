// The CUDA engine's choices between kernels, and of their sizes. They depend on the problem alone,
// so that every GPU adds in the same order.
#pragma once

#include <cstdint>

#include "segment/segments.h"

namespace offgrid::segment::cuda {

constexpr int kSms = 132;  // of an H100
constexpr int kGroupThreads = 512;

// For by_group.cuh.
struct GroupShape {
  int lanes;  // the most that a team may have, or 0 if the merge path is the better choice
  double groups_per_team;
};

GroupShape group_shape(const Segments& segments, int pack_columns, int element_bytes, bool maps);

// For by_result.cuh.
struct ResultShape {
  int piece_rows;  // or 0 if another kernel is the better choice
  int columns;     // of a pack: those that were offered, or one
};

ResultShape result_shape(const Segments& segments, int pack_columns, int element_bytes,
                         bool follows_edges, bool has_arg);

constexpr int kFewGroups = 1023;

// For map_few_groups.cuh: a thread's packs, or 0 if another kernel is the better choice.
int turns_for_few_groups(const Segments& segments, int pack_columns);

// Whether the gradient of min and max takes place_sorted.cuh.
bool places_in_tiles(const Segments& segments, int element_bytes, int tile_bytes);

// A team's share of a merge path with so many `items` in all slices and chunks, up to `most`.
int team_items(int64_t items, int teams, int most, int blocks_per_sm);

// Whether rows are written in their own order, from their index, and not in sorted order.
bool maps_by_index(const Segments& segments, int element_bytes);

// Whether an unsorted float sum takes four columns to an atomic.
bool sums_in_packs(const Segments& segments, bool needs_copy);

// Whether an unsorted sum of several columns, that takes one column to an atomic, leaves out
// fold_runs.cuh.
bool sums_by_element(const Segments& segments);

constexpr int kMostBuckets = 14 * kSms;
constexpr int kMostBucketGroups = 7680;
constexpr int64_t kMostRowsDealt = 1 << 26;

// Whether a float sum by index takes buckets.cuh. Only an indptr can then give it `counts`.
bool sums_in_buckets(const Segments& segments, int element_bytes, bool counts);
int64_t rows_dealt_at_once(const Segments& segments);

// The groups that one pass of atomics takes, if a row has so many threads.
int64_t window_groups(const Segments& segments, int64_t group_bytes, int64_t lanes);

constexpr int kMostDealtWindows = 32;

// For deal_to_windows.cuh.
int64_t dealt_windows(const Segments& segments, int64_t group_bytes);

}  // namespace offgrid::segment::cuda
