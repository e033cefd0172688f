// Batches of structures, put together on the device in tensors of a given size.
#pragma once

#include <cstdint>

#include "offgrid/models/potential.h"

#include "train_molecules/structures.h"

namespace offgrid::examples {

struct BatchSize {
  int64_t atoms;
  int64_t edges;
};

// The B members, and then a system of spare atoms, too far apart to have edges.
struct StructureBatch {
  models::Atoms atoms;
  int64_t capacity;
  at::Tensor energy;  // [B]
  at::Tensor forces;  // [atoms, 3]
  at::Tensor counts;  // [B]: the members' atoms
  at::Tensor shares;  // [atoms]: one over its structure's atoms, or 0 for a spare one
};

class StructureBatches {
 public:
  StructureBatches(Structures structures, double cutoff, at::Device device);

  // Of these members, which are on the CPU.
  [[nodiscard]] BatchSize exact_size(const at::Tensor& members) const;
  // Enough for any `count` members.
  [[nodiscard]] BatchSize largest_size(int64_t count) const;
  // Whether that wastes little.
  [[nodiscard]] bool pads_well(int64_t count) const;

  // Does not wait for the device, where `members` are on it.
  [[nodiscard]] StructureBatch join(const at::Tensor& members, BatchSize size) const;

 private:
  Structures all_;  // on the device
  double cutoff_;
  at::Tensor sizes_;    // [S, 2] on the CPU: atoms and edges
  at::Tensor largest_;  // the running sums of each column, largest first
};

}  // namespace offgrid::examples
