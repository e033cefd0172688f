// MRA-2's coarse level: block means, the choice of exact pairs, and attention between the means for
// the rest. Its n x n tables exist for a few heads at a time, and are saved only if they are no
// larger than the queries. Long sequences in bfloat16 on CUDA need a table only to choose.
#pragma once

#include <string_view>
#include <tuple>
#include <vector>

#include <ATen/core/Tensor.h>

#include "attention/core/attend.h"
#include "core/sizes.h"

namespace offgrid::attention {

struct Budget {
  SymInt pairs;
  int64_t first_blocks;
  int64_t diagonal_blocks;
};

// Throws if the tables would be too large.
void check_mra2_length(std::string_view op, const at::Tensor& query);

class Coarse final : public PriorAttention {
 public:
  // From prepared operands. Without `value` it only selects.
  Coarse(std::string_view op, const at::Tensor& query, const at::Tensor& key,
         const at::Tensor& value, const at::Tensor& mask, double scale, const Budget& budget);

  // [B, H, n, words]: the exact pairs.
  [[nodiscard]] at::Tensor bits() const;

  // [B H, n, D] and [B H, n]; both are empty without `value`.
  [[nodiscard]] at::Tensor output() const override;
  [[nodiscard]] at::Tensor lse() const override;

  [[nodiscard]] std::tuple<at::Tensor, at::Tensor> gradients(const Results& results,
                                                             const at::Tensor& mask) const override;

 private:
  std::string_view op_;
  double scale_;
  std::vector<at::Tensor> arrays_;
};

}  // namespace offgrid::attention
