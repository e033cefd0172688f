// Random problems of every family, to find the shapes on which we are slow.
#pragma once

#include <cstdint>
#include <string>

#include <c10/core/Device.h>

namespace offgrid::bench {

struct SweepOptions {
  at::Device device;
  int64_t draws;
  uint64_t seed;       // of the first draw; each further one has the next
  std::string family;  // if it is not empty, the seeds of other families are passed over
  bool counts_launches;
};

// Prints each draw, and then those where libtorch wins, where time jumps, and whose check failed.
// Returns how many failed.
int64_t sweep(const SweepOptions& options);

}  // namespace offgrid::bench
