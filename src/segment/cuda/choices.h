// The CUDA engine's choices between kernels, and of their sizes. They depend on the problem alone,
// so that every GPU adds in the same order.
#pragma once

#include <cstdint>

#include "segment/segments.h"

namespace offgrid::segment::cuda {

constexpr int kGroupThreads = 512;

// For by_group.cuh.
struct GroupShape {
  int lanes;  // the most that a team may have, or 0 if the merge path is the better choice
  double groups_per_team;
};

GroupShape group_shape(const Segments& segments, int pack_columns, int element_bytes, bool maps);

// A team's share of a merge path with so many `items` in all slices and chunks, up to `most`.
int team_items(int64_t items, int teams, int most, int blocks_per_sm);

// Whether rows are written in their own order, from their index, and not in sorted order.
bool maps_by_index(const Segments& segments, int element_bytes);

// Whether an unsorted float sum takes four columns to an atomic.
bool sums_in_packs(const Segments& segments, bool needs_finish);

// The groups that one pass of atomics takes, if a row has so many threads.
int64_t window_groups(const Segments& segments, int64_t group_bytes, int lanes);

}  // namespace offgrid::segment::cuda
