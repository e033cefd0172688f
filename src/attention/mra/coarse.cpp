#include "attention/mra/coarse.h"

#include <algorithm>
#include <functional>

#include <ATen/Context.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/mse_loss_backward.h>

#include "attention/core/operands.h"
#include "core/precision.h"

namespace offgrid::attention {
namespace {

using at::Tensor;

void multiply(const Tensor& result, const Tensor& a, const Tensor& b, double factor = 1) {
  result.baddbmm_(a, b, /*beta=*/0, /*alpha=*/factor);
}

}  // namespace

template <class Body>
void Coarse::each_slab(const Body& body) const {
  constexpr int64_t kTableBytes = int64_t{256} << 20;
  const int64_t matrices = counts_.size(0);
  const int64_t n = counts_.size(1);
  if (counts_.numel() == 0 || counts_.is_meta()) {
    return;
  }
  const int64_t step =
      std::clamp<int64_t>(kTableBytes / (n * n * means_.element_size()), 1, matrices);
  const Tensor tables = core::allocate({step, n, n}, means_.scalar_type(), means_.device());
  for (int64_t first = 0; first < matrices; first += step) {
    const int64_t count = std::min(step, matrices - first);
    const auto of_slab = [&](const Tensor& array) { return array.narrow(0, first, count); };
    const Tensor logits = tables.narrow(0, 0, count);
    {
      // The choice of pairs must not depend on the precision of the rest.
      const at::NoTF32Guard exact;
      multiply(logits, of_slab(means_[0]), of_slab(means_[1]).mT(), scale_);
    }
    body(of_slab, logits,
         Table{.is_double = logits.scalar_type() == at::kDouble,
               .matrices = count,
               .tiles = static_cast<int>(n),
               .counts = core::output_as<int32_t>(counts_) + first * n,
               .logits = core::output_data(logits),
               .bits = core::output_as<uint32_t>(bits) + first * n * tiles_in(n)});
  }
}

Coarse::Coarse(std::string_view op, const Tensor& query, const Tensor& key, const Tensor& value,
               const Tensor& mask, double scale, const Budget& budget)
    : op_(op), scale_(scale) {
  const at::NoGradGuard no_gradient;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  core::Launch launch(op, query.device());
  const int64_t matrices = query.size(0) * query.size(1);
  const int64_t n = tiles_in(query.size(2));
  const int tensors = value.defined() ? 3 : 2;
  const at::ScalarType dtype = core::sum_dtype(query.scalar_type());
  means_ = core::allocate({tensors, matrices, n, query.size(3)}, dtype, query.device());
  counts_ = core::allocate({matrices, n}, at::kInt, query.device());
  launch(PoolParams{.dtype = core::kernel_dtype(query.scalar_type()),
                    .batch = query.size(0),
                    .sequence = sequence_of(query, mask),
                    .q = tokens_of(query),
                    .k = tokens_of(key),
                    .v = tokens_of(value),
                    .tensors = tensors,
                    .features = static_cast<int>(query.size(3)),
                    .means = core::output_data(means_),
                    .counts = core::output_as<int32_t>(counts_)});
  bits = core::allocate({query.size(0), query.size(1), n, tiles_in(n)}, at::kInt, query.device());
  if (value.defined()) {
    lse = core::allocate({matrices, n}, dtype, query.device());
    output = core::allocate({matrices, n, query.size(3)}, dtype, query.device());
  }
  each_slab([&](const auto& of_slab, const Tensor& logits, const Table& table) {
    launch(SelectParams{.table = table,
                        .budget = budget.pairs,
                        .first_blocks = budget.first_blocks,
                        .diagonal_blocks = budget.diagonal_blocks,
                        .lse = value.defined() ? core::output_data(of_slab(lse)) : nullptr});
    if (value.defined()) {
      multiply(of_slab(output), logits, of_slab(means_[2]));
      if (table.matrices == matrices && logits.nbytes() <= query.nbytes()) {
        weights_ = logits;
      }
    }
  });
}

InitialState Coarse::state() const {
  return {.lse = core::input_data(lse), .out = core::input_data(output)};
}

Tensor Coarse::gradients(const StatisticsParams& statistics, const Tensor& grad_output,
                         const Tensor& mask) const {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  core::Launch launch(op_, grad_output.device());
  const Tensor grad_sums = at::empty_like(output);
  const Tensor delta_sums = at::empty_like(lse);
  launch(CoarseGradientParams{statistics, sequence_of(grad_output, mask), core::input_data(lse),
                              core::output_data(grad_sums), core::output_data(delta_sums)});
  const Tensor grads = at::empty_like(means_);
  // Dividing by the tiles' tokens takes a launch, unless all are full.
  const bool are_tiles_full = !mask.defined() && grad_output.size(2) % kTile == 0;
  const double per_token = are_tiles_full ? 1.0 / kTile : 1;
  const auto multiply_slab = [&](const auto& of_slab, const Tensor& p) {
    multiply(of_slab(grads[2]), p.mT(), of_slab(grad_sums), per_token);
    Tensor ds = of_slab(grad_sums).bmm(of_slab(means_[2]).mT());
    // It holds dP, and then 2 dS = 2 P (dP - delta), in one launch.
    at::mse_loss_backward_out(ds, p, ds, of_slab(delta_sums).unsqueeze(2), at::Reduction::None);
    multiply(of_slab(grads[0]), ds, of_slab(means_[1]), per_token * scale_ / 2);
    multiply(of_slab(grads[1]), ds.mT(), of_slab(means_[0]), per_token * scale_ / 2);
  };
  if (weights_.defined()) {
    multiply_slab(std::identity(), weights_);
  } else {
    const Tensor unused_lse = at::empty_like(lse);
    each_slab([&](const auto& of_slab, const Tensor& weights, const Table& table) {
      launch(CoarseWeightsParams{.table = table, .lse = core::output_data(unused_lse)});
      multiply_slab(of_slab, weights);
    });
  }
  // A block without real tokens gives NaN, which no token reads.
  return are_tiles_full ? grads : grads.div_(counts_.unsqueeze(2));
}

}  // namespace offgrid::attention
