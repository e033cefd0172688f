// The ways to say which rows belong together.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <utility>

#include <ATen/core/Tensor.h>

namespace offgrid::segment {
struct Grouping;
}

namespace offgrid::ops {

/// A 1-D index, checked and sorted once, for ops that would otherwise do so on every call. Results,
/// `arg` included, refer to the original positions, and repeat bit for bit. A plan is immutable,
/// cheap to copy, independent of the tensor it was built from, and safe to share between threads.
class IndexPlan {
 public:
  /// `index` is [E], int32 or int64, with values in [0, dim_size); `dim_size` defaults to
  /// max(index) + 1. Waits for the device, so a bad index throws here and any stream may use the
  /// plan.
  explicit IndexPlan(const at::Tensor& index, std::optional<int64_t> dim_size = std::nullopt);

  /// Builds on the current stream without waiting for it, so a CUDA graph can capture the call.
  /// Other streams must wait for that one, and a bad index is reported as by any other op.
  static IndexPlan enqueue(const at::Tensor& index, int64_t dim_size);

  [[nodiscard]] int64_t rows() const;       ///< E
  [[nodiscard]] int64_t dim_size() const;   ///< N, the number of groups
  [[nodiscard]] at::Device device() const;  ///< that of the index

  /// A new int64 [N + 1] tensor: group i is sorted rows indptr[i] to indptr[i + 1] - 1.
  [[nodiscard]] at::Tensor indptr() const;

  /// A new int64 [E] tensor: each sorted row's original position, in stable order. Absent if the
  /// constructor found the index already sorted.
  [[nodiscard]] std::optional<at::Tensor> permutation() const;

  /// For the library's own use.
  explicit IndexPlan(std::shared_ptr<const segment::Grouping> grouping)
      : grouping_(std::move(grouping)) {}
  [[nodiscard]] const segment::Grouping& grouping() const { return *grouping_; }

 private:
  std::shared_ptr<const segment::Grouping> grouping_;
};

/// What an op's `index` parameter takes: pass an index tensor or an IndexPlan as it is, or offsets
/// as `Groups::from_indptr(indptr)`.
class Groups {
 public:
  /// @{
  /// Both convert implicitly. Nothing is checked until an op uses them.
  Groups(at::Tensor index) : index_(std::move(index)) {}  // NOLINT(google-explicit-constructor)
  Groups(IndexPlan plan) : plan_(std::move(plan)) {}      // NOLINT(google-explicit-constructor)
  /// @}

  /// `indptr` is [N + 1], non-decreasing: group i is rows indptr[i] to indptr[i + 1] - 1.
  static Groups from_indptr(at::Tensor indptr) {
    Groups groups{at::Tensor()};
    groups.indptr_ = std::move(indptr);
    return groups;
  }

  /// The index, which is undefined for the other two kinds.
  [[nodiscard]] const at::Tensor& index() const { return index_; }
  /// The offsets, if it came from `from_indptr`.
  [[nodiscard]] const std::optional<at::Tensor>& indptr() const { return indptr_; }
  /// The plan, if it was made from one.
  [[nodiscard]] const std::optional<IndexPlan>& plan() const { return plan_; }

 private:
  at::Tensor index_;
  std::optional<at::Tensor> indptr_;
  std::optional<IndexPlan> plan_;
};

/// Which of several equal members is the minimum or maximum. -0 and +0 are equal.
enum class Tie : uint8_t { kFirst, kLast };

/// For the reductions that have a choice to make.
struct ReduceOptions {
  Tie tie = Tie::kFirst;  ///< for min and max: it decides `arg`, and who gets the gradient
  /// The result of a group without members, in place of 0 (1 for mul and div).
  std::optional<at::Scalar> fill = std::nullopt;
};

}  // namespace offgrid::ops
