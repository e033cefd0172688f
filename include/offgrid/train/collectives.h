// Tensors that move between the members of a process group, differentiable to any order.
//
// The gradients are those of the sum of all members' losses. So every member must use its result,
// even an empty one, and run the backward pass. An axis of `total` rows is divided as
// ProcessGroup::share has it, and all other sizes and the dtype must agree. A disagreement is an
// error, which on NCCL is a device-side assertion.
#pragma once

#include <cstdint>
#include <string>

#include <ATen/core/Tensor.h>

#include "offgrid/train/process_group.h"

namespace offgrid::train {

/// The sum of all members' `x`.
at::Tensor all_reduce(const at::Tensor& x, const ProcessGroup& group);

/// From a share of `total` rows along `dim` to all of them.
at::Tensor all_gather(const at::Tensor& x, int64_t dim, int64_t total, const ProcessGroup& group);

/// This member's share, along `dim`, of the sum of all members' `x`.
at::Tensor reduce_scatter(const at::Tensor& x, int64_t dim, const ProcessGroup& group);

/// Changes the axis that is divided. `x` has a share of `total` rows along `gather_dim`, and all of
/// `scatter_dim`. The result has all of the first, and a share of the second.
at::Tensor all_to_all(const at::Tensor& x, int64_t gather_dim, int64_t total, int64_t scatter_dim,
                      const ProcessGroup& group);

/// The rows around a share that halo_exchange fetches from other members.
struct Halo {
  /// @{
  /// The rows to add on each side. They may reach over several members.
  int64_t before = 0;
  int64_t after = 0;
  /// @}
  /// Whether the first row follows the last; neither side may then exceed the total. Otherwise a
  /// halo stops at the ends of the axis.
  bool periodic = false;
};

/// A share of `total` rows along `dim`, with the rows around it.
at::Tensor halo_exchange(const at::Tensor& x, int64_t dim, int64_t total, const Halo& halo,
                         const ProcessGroup& group);

/// An error that says `problem`, unless `x` has the same bits on every member. It sends a checksum,
/// and takes 16 bytes for each byte of `x`.
void check_same(const at::Tensor& x, const std::string& problem, const ProcessGroup& group);

}  // namespace offgrid::train
