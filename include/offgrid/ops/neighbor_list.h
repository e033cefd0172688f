// Neighbour lists of atoms, in open space or in periodic cells, and the vectors of their edges.
//
// `pos` is [N, 3], float32 or float64. `batch` is int32 or int64, [N], and sorted: it names each
// atom's system, of B. The rows of `cell` [B, 3, 3] are a system's vectors. An edge from neighbour
// j to centre i with the shift S, three integers, has the vector (pos[j] - pos[i]) + S . cell.
#pragma once

#include <cstdint>
#include <optional>

#include <ATen/core/Tensor.h>

#include "offgrid/ops/graph.h"

namespace offgrid::ops {

/// For `neighbor_list`.
struct NeighborListOptions {
  /// The results then have this many edges, and nothing waits for the device, so a CUDA graph can
  /// capture the call. Spare edges go from atom 0 to itself, and belong to no group of the plan.
  std::optional<int64_t> capacity = std::nullopt;
  /// B, where there is a `batch` but no `cell`. Giving it saves waiting for the device.
  std::optional<int64_t> batch_size = std::nullopt;
  /// Too small a capacity is an error, which names the one needed. With this, it gives a list of
  /// spare edges alone instead, and the caller must compare `count` with the capacity.
  bool allow_overflow = false;
};

/// The edges of a batch of systems, with what is needed to tell whether they fit a model.
struct NeighborList {
  at::Tensor edge_index;  ///< int64 [2, E]: j, then i. Sorted by i, then j, then S
  at::Tensor shifts;      ///< int32 [E, 3], and 0 along open axes
  at::Tensor count;       ///< an int64 scalar: the pairs that there are
  GraphPlan plan;         ///< on the current stream, and without self loops
  double cutoff;          ///< with which it was built
  int64_t systems;        ///< B
  bool has_cell;          ///< whether it was built with cells, which the shifts then refer to
};

/// Every (i, j, S) of one system whose vector is strictly shorter than `cutoff`, but (i, i, 0).
/// Lengths are compared in float64. Each edge's reverse is in the list.
///
/// `pbc` is bool, [B, 3]. Without it, every axis of a `cell` is periodic. The vector of an open
/// axis is ignored. The cutoff may exceed the cell, by up to 511 times along an axis and 2^22
/// images in all, and atoms may lie up to 2^20 cells outside it. A position that is not finite and
/// dependent periodic vectors are errors.
NeighborList neighbor_list(const at::Tensor& pos, double cutoff,
                           const std::optional<at::Tensor>& cell = std::nullopt,
                           const std::optional<at::Tensor>& pbc = std::nullopt,
                           const std::optional<at::Tensor>& batch = std::nullopt,
                           const NeighborListOptions& options = {});

/// [E, 3], for edges in any order, with the cell of the centre's system. `shifts` and `cell` come
/// together. Given the plan of a list with a capacity, a spare edge gets (cutoff, 0, 0). `pos` and
/// `cell` are differentiable to any order.
at::Tensor edge_vectors(const at::Tensor& pos, const Edges& edges,
                        const std::optional<at::Tensor>& shifts = std::nullopt,
                        const std::optional<at::Tensor>& cell = std::nullopt,
                        const std::optional<at::Tensor>& batch = std::nullopt);

/// The lengths [E] of `vectors` [E, 3]. A length of 0 has no derivative, and so is an error that
/// names the two atoms. Differentiable to any order.
at::Tensor edge_lengths(const at::Tensor& vectors, const Edges& edges, int64_t num_nodes);

/// |det cell|, [B]. A singular cell is an error. Differentiable to any order.
at::Tensor cell_volumes(const at::Tensor& cell);

}  // namespace offgrid::ops
