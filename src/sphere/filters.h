// What ops::DiscoPlan holds, and the four ways to apply it.
#pragma once

#include <array>
#include <map>
#include <memory>
#include <mutex>
#include <string_view>
#include <utility>

#include "sphere/entries.h"
#include "sphere/tables.h"
#include "sphere/work.h"

namespace offgrid::sphere {

class Filters {
 public:
  explicit Filters(Entries given) : entries(std::move(given)) {}

  Entries entries;
  Tables tables;
  // By their rows, so that the layers that share these filters share each band's tables too.
  mutable std::map<std::array<int64_t, 4>, std::weak_ptr<const Filters>> crops;
  mutable std::mutex crops_mutex;
};

// The K filters, from the fine grid to the coarse one or, transposed, back.
struct Direction {
  std::shared_ptr<const Filters> filters;
  bool transposes;

  [[nodiscard]] const Geometry& geometry() const { return filters->entries.geometry; }
  [[nodiscard]] int64_t kernels() const { return geometry().kernels; }
  [[nodiscard]] Shape source() const { return transposes ? geometry().coarse : geometry().fine; }
  [[nodiscard]] Shape target() const { return transposes ? geometry().fine : geometry().coarse; }
  [[nodiscard]] Direction adjoint() const {
    return {.filters = filters, .transposes = !transposes};
  }
};

// The sparse stage: from one plane to K, or from K to one.
struct Stage {
  Direction direction;
  bool expands;

  [[nodiscard]] Stage adjoint() const {
    return {.direction = direction.adjoint(), .expands = !expands};
  }
  [[nodiscard]] int64_t source_kernels() const { return expands ? 1 : direction.kernels(); }
  [[nodiscard]] int64_t target_kernels() const { return expands ? direction.kernels() : 1; }
  // The strips that one segment of a target ring has, for each filter.
  [[nodiscard]] int64_t target_phases() const {
    return direction.transposes ? direction.geometry().stride() : 1;
  }
};

struct StageOptions {
  int64_t first_row = 0;  // of `target`, which may hold only some rows when expanding
  at::Tensor bias;        // [channels], in the dtype of the sums
  int64_t first_channel = 0;
};

// Readable planes [..., rows, columns] as the sparse stage takes them, [..., cells]. Cells may be
// repeated, so the channel GEMM can come between this and the stage.
at::Tensor stage_source(const Work& work, const Direction& direction, const at::Tensor& planes);

// `source` ends in those cells, and `target` in [rows, columns]. Both are contiguous. On CUDA the
// target's rings may be padded to a multiple of kSegment, and then begin to repeat.
void run_stage(const Work& work, const Stage& stage, const at::Tensor& source,
               const at::Tensor& target, const StageOptions& options = {});

// The stage on [B, C, rows, columns], with K after C on one side.
at::Tensor run_contraction(std::string_view op, const Stage& stage, const at::Tensor& x);

// The same, checked and differentiable.
at::Tensor contract(std::string_view op, const Stage& stage, const at::Tensor& x);

}  // namespace offgrid::sphere
