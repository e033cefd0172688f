// MRA-2's coarse level: block means, the choice of exact pairs, and attention between the means for
// the rest. Its n x n tables exist for a few heads at a time, and are saved only if they are no
// larger than the queries.
#pragma once

#include <string_view>

#include <ATen/core/Tensor.h>

#include "attention/core/attend.h"
#include "attention/mra/kernels.h"

namespace offgrid::attention {

struct Budget {
  int64_t pairs;
  int64_t first_blocks;
  int64_t diagonal_blocks;
};

class Coarse final : public PriorAttention {
 public:
  // From prepared operands. Without `value` it only selects.
  Coarse(std::string_view op, const at::Tensor& query, const at::Tensor& key,
         const at::Tensor& value, const at::Tensor& mask, double scale, const Budget& budget);

  [[nodiscard]] InitialState state() const override;
  [[nodiscard]] at::Tensor gradients(const StatisticsParams& statistics,
                                     const at::Tensor& grad_output,
                                     const at::Tensor& mask) const override;

  at::Tensor bits;    // [B, H, n, words]
  at::Tensor lse;     // [B H, n]; both are undefined without `value`
  at::Tensor output;  // [B H, n, D]

 private:
  // Calls body(of_slab, logits, table), where of_slab cuts an array down to the slab's heads.
  template <class Body>
  void each_slab(const Body& body) const;

  std::string_view op_;
  double scale_;
  at::Tensor means_;
  at::Tensor counts_;
  at::Tensor weights_;  // of all heads, or undefined
};

}  // namespace offgrid::attention
