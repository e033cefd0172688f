// Domain parallelism: one sample, divided among processes along its latitudes or its tokens.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include <torch/nn/module.h>

#include "offgrid/train/collectives.h"

namespace offgrid::train {

/// The processes that hold the parts of one sample. Its functions are those of ProcessGroup and of
/// collectives.h. Without a group the sample is whole, and they return their argument.
class Domain {
 public:
  /// @{
  /// The members of `group`, or by default this process with the whole sample.
  Domain() = default;
  Domain(const ProcessGroup& group);  // NOLINT(google-explicit-constructor)
  /// @}

  /// Whether the sample is divided among a group.
  [[nodiscard]] bool is_split() const { return members_.has_value(); }
  /// @{
  /// As in ProcessGroup. A whole sample has one member, whose share is all rows.
  [[nodiscard]] int64_t rank() const { return members_ ? members_->rank : 0; }
  [[nodiscard]] int64_t size() const { return members_ ? members_->size : 1; }

  [[nodiscard]] Share share(int64_t total, int64_t member) const {
    return members_ ? (members_->group.*members_->share)(total, member) : Share{0, total};
  }
  [[nodiscard]] Share share(int64_t total) const { return share(total, rank()); }
  /// @}

  /// This member's share of `whole` along `dim`, as a view.
  [[nodiscard]] at::Tensor part_of(const at::Tensor& whole, int64_t dim) const {
    if (!members_) {
      return whole;
    }
    const Share own = share(whole.size(dim));
    return whole.narrow(dim, own.begin, own.size());
  }

  /// @{
  /// As in collectives.h, over the members.
  [[nodiscard]] at::Tensor all_reduce(const at::Tensor& x) const {
    return members_ ? members_->all_reduce(x, members_->group) : x;
  }
  [[nodiscard]] at::Tensor all_gather(const at::Tensor& x, int64_t dim, int64_t total) const {
    return members_ ? members_->all_gather(x, dim, total, members_->group) : x;
  }
  [[nodiscard]] at::Tensor all_to_all(const at::Tensor& x, int64_t gather_dim, int64_t total,
                                      int64_t scatter_dim) const {
    return members_ ? members_->all_to_all(x, gather_dim, total, scatter_dim, members_->group) : x;
  }
  /// @}
  /// A halo of no rows sends nothing.
  [[nodiscard]] at::Tensor halo_exchange(const at::Tensor& x, int64_t dim, int64_t total,
                                         const Halo& halo) const {
    return members_ && (halo.before != 0 || halo.after != 0)
               ? members_->halo_exchange(x, dim, total, halo, members_->group)
               : x;
  }
  /// Throws `problem` unless all members have the same `x`.
  void check_same(const at::Tensor& x, const std::string& problem) const {
    if (members_) {
      members_->check_same(x, problem, members_->group);
    }
  }

 private:
  // The layers call through these, so that their library need not link this one.
  struct Members {
    ProcessGroup group;
    int64_t rank;
    int64_t size;
    Share (ProcessGroup::*share)(int64_t, int64_t) const;
    decltype(&train::all_reduce) all_reduce;
    decltype(&train::all_gather) all_gather;
    decltype(&train::all_to_all) all_to_all;
    decltype(&train::halo_exchange) halo_exchange;
    decltype(&train::check_same) check_same;
  };

  std::optional<Members> members_;
};

/// A module that can work on a part of a sample. It answers for those of its submodules that are
/// not Splittable themselves.
class Splittable {
 public:
  virtual ~Splittable() = default;

  /// Prepares this module alone; split_sample visits its submodules. It sends nothing.
  virtual void split(const Domain& domain) = 0;
};

/// From now on `model` takes and returns this member's part of each sample: its share of a field's
/// latitudes, of a spectrum's degrees, or of a sequence's tokens. Integrals and losses are whole on
/// every member. Parameters and buffers stay as they are, and Domain() undoes the split.
///
/// Gradients are those of the sum of the members' losses, which DataParallel's average undoes. For
/// the gradient of an input, differentiate loss / domain.size().
///
/// It throws for a layer of libtorch or of offgrid that would mix the rows of a part as if they
/// were all. It cannot see what your own forward functions do.
void split_sample(torch::nn::Module& model, const Domain& domain);

}  // namespace offgrid::train
