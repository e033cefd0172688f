// Brute-force sampling and searching of one cloud on one CPU thread, eight points at a time. They
// round as offgrid does, so they check its indices exactly.
#pragma once

#include <cstdint>
#include <span>

namespace offgrid::bench {

// Coordinates are [points, 3]. Results are [centres, slots], and count from the cloud.
void scan_farthest(std::span<const float> xyz, std::span<int> picks);
void scan_balls(std::span<const float> xyz, std::span<const float> centres, float radius,
                std::span<int> slots);
void scan_nearest(std::span<const float> xyz, std::span<const float> centres, std::span<int> slots);

}  // namespace offgrid::bench
