#include "attention/mra/coarse.h"

#include <algorithm>
#include <array>
#include <functional>
#include <optional>

#include <ATen/Context.h>
#include <ATen/ops/mse_loss_backward.h>

#include "attention/core/operands.h"
#include "attention/mra/kernels.h"
#include "core/checks.h"
#include "core/op.h"
#include "core/precision.h"

namespace offgrid::attention {
namespace {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

constexpr int64_t kTableBytes = int64_t{256} << 20;

void multiply(const Tensor& result, const Tensor& a, const Tensor& b, double factor = 1) {
  result.baddbmm_(a, b, /*beta=*/0, /*alpha=*/factor);
}

// Whether CoarseAttentionParams is accurate enough for these tokens, and they are known to be so
// many that it is faster than products with the table.
bool suits_fusing(const Tensor& tokens) {
  constexpr int64_t kMinTiles = 128;
  // A thread block takes about a row for each feature, and fewer blocks leave a GPU idle.
  constexpr int64_t kMinBlocks = 48;
  const int64_t features = core::fixed_size(tokens, 3);
  const SymInt n = core::ceil_div(tokens.sym_size(2), kTile);
  return tokens.is_cuda() && tokens.scalar_type() == at::kBFloat16 &&
         features <= kMaxFusedFeatures && core::is_known(n.sym_ge(kMinTiles)) &&
         core::is_known(
             (tokens.sym_size(0) * tokens.sym_size(1) * n).sym_ge(kMinBlocks * features));
}

// The coarse level's arrays, which cross the dispatcher as a list.
struct Level {
  Tensor bits;
  Tensor output;
  Tensor lse;
  Tensor means;    // [2 or 3, B H, n, D]: of the queries, keys and values
  Tensor counts;   // [B H, n]: real tokens
  Tensor weights;  // [B H, n, n], or empty if the backward pass must compute them again

  [[nodiscard]] std::vector<Tensor> list() const {
    return {bits, output, lse, means, counts, weights};
  }
  static Level of(at::TensorList list) {
    return {core::dense(list.at(0)), core::dense(list.at(1)), core::dense(list.at(2)),
            core::dense(list.at(3)), core::dense(list.at(4)), core::dense(list.at(5))};
  }

  [[nodiscard]] bool is_fused([[maybe_unused]] const Tensor& tokens) const {
#if OFFGRID_CUDA
    return output.numel() > 0 && weights.numel() == 0 && suits_fusing(tokens) &&
           has_room_for_coarse_attention(static_cast<int>(means.size(3)));
#else
    return false;
#endif
  }

  [[nodiscard]] CoarseAttentionParams fused_params(double scale) const {
    return {.matrices = counts.size(0),
            .tiles = static_cast<int>(counts.size(1)),
            .features = static_cast<int>(means.size(3)),
            .scale = static_cast<float>(scale),
            .counts = core::output_as<int32_t>(counts),
            .bits = core::output_as<uint32_t>(bits),
            .means = core::output_as<float>(means),
            .out = core::output_as<float>(output),
            .lse = core::output_as<float>(lse)};
  }

  // Calls body(of_slab, logits, table), where of_slab cuts an array down to the slab's heads.
  template <class Body>
  void each_slab(double scale, const Body& body) const {
    const int64_t matrices = counts.size(0);
    const int64_t n = counts.size(1);
    if (counts.numel() == 0) {
      return;
    }
    const int64_t step =
        std::clamp<int64_t>(kTableBytes / (n * n * means.element_size()), 1, matrices);
    const Tensor tables = weights.numel() > 0
                              ? weights
                              : core::allocate({step, n, n}, means.scalar_type(), means.device());
    for (int64_t first = 0; first < matrices; first += step) {
      const int64_t count = std::min(step, matrices - first);
      const auto of_slab = [&](const Tensor& array) { return array.narrow(0, first, count); };
      const Tensor logits = tables.narrow(0, 0, count);
      {
        // The choice of pairs must not depend on the precision of the rest.
        const at::NoTF32Guard exact;
        multiply(logits, of_slab(means[0]), of_slab(means[1]).mT(), scale);
      }
      body(of_slab, logits,
           Table{.is_double = logits.scalar_type() == at::kDouble,
                 .matrices = count,
                 .tiles = static_cast<int>(n),
                 .counts = core::output_as<int32_t>(counts) + first * n,
                 .logits = core::output_data(logits),
                 .bits = core::output_as<uint32_t>(bits) + first * n * tiles_in(n)});
    }
  }
};

Level allocate_level(const Tensor& query, bool has_value, bool keeps_weights) {
  const SymInt matrices = query.sym_size(0) * query.sym_size(1);
  const SymInt n = core::ceil_div(query.sym_size(2), kTile);
  const SymInt features = query.sym_size(3);
  const auto sums = [&](bool is_needed, core::SizesRef sizes) {
    return core::allocate(is_needed ? sizes : core::SizesRef({SymInt(0)}),
                          core::sum_dtype(query.scalar_type()), query.device());
  };
  return {
      .bits = core::allocate({query.sym_size(0), query.sym_size(1), n, core::ceil_div(n, kTile)},
                             at::kInt, query.device()),
      .output = sums(has_value, {matrices, n, features}),
      .lse = sums(has_value, {matrices, n}),
      .means = sums(true, {has_value ? 3 : 2, matrices, n, features}),
      .counts = core::allocate({matrices, n}, at::kInt, query.device()),
      .weights = sums(keeps_weights, {matrices, n, n})};
}

std::vector<Tensor> coarse_forward(const Tensor& query, const Tensor& key,
                                   const OptionalTensor& value, const OptionalTensor& mask,
                                   double scale, SymInt pairs, int64_t first_blocks,
                                   int64_t diagonal_blocks, bool keeps_weights,
                                   std::string_view op) {
  check_mra2_length(op, query);
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  core::Launch launch(op, query.device());
  const Level level = allocate_level(query, value.has_value(), keeps_weights);
  if (query.is_meta()) {
    return level.list();
  }
  const std::array tokens{addressable(query), addressable(key),
                          addressable(value.value_or(Tensor()))};
  const Tensor is_real = core::dense(mask);
  launch(PoolParams{.dtype = core::kernel_dtype(query.scalar_type()),
                    .batch = query.size(0),
                    .sequence = sequence_of(query, is_real),
                    .q = tokens_of(tokens[0]),
                    .k = tokens_of(tokens[1]),
                    .v = tokens_of(tokens[2]),
                    .tensors = static_cast<int>(level.means.size(0)),
                    .features = static_cast<int>(query.size(3)),
                    .means = core::output_data(level.means),
                    .counts = core::output_as<int32_t>(level.counts)});
  const bool is_fused = level.is_fused(query);
  const bool weighs_table = value.has_value() && !is_fused;
  level.each_slab(scale, [&](const auto& of_slab, const Tensor& logits, const Table& table) {
    // A launch of its own gives its scratch memory back before the next slab.
    core::Launch select(op, query.device());
    select(SelectParams{.table = table,
                        .budget = core::fixed(pairs),
                        .first_blocks = first_blocks,
                        .diagonal_blocks = diagonal_blocks,
                        .lse = weighs_table ? core::output_data(of_slab(level.lse)) : nullptr});
    if (weighs_table) {
      multiply(of_slab(level.output), logits, of_slab(level.means[2]));
    }
  });
  if (is_fused) {
    launch.on_cuda(level.fused_params(scale));
  }
  return level.list();
}

std::tuple<Tensor, Tensor> coarse_backward(at::TensorList arrays, const Tensor& output,
                                           const Tensor& lse, const Tensor& grad_output,
                                           const OptionalTensor& grad_lse,
                                           const OptionalTensor& mask, double scale,
                                           std::string_view op) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  core::Launch launch(op, output.device());
  const Level level = Level::of(arrays);
  const Tensor& means = level.means;
  const Results results =
      Results{output, lse, grad_output, grad_lse.value_or(Tensor())}.for_kernels();
  const auto allocate_as = [](const Tensor& array) {
    return core::allocate(array.sym_sizes(), array.scalar_type(), array.device());
  };
  const Tensor statistics = results.allocate_statistics();
  const Tensor grads = allocate_as(means);
  if (!core::has_values(output)) {
    return {statistics, grads};
  }
  const Tensor is_real = core::dense(mask);
  const Tensor grad_sums = allocate_as(level.output);
  const Tensor delta_sums = allocate_as(level.lse);
  launch(CoarseGradientParams{results.params(statistics), sequence_of(output, is_real),
                              core::input_data(level.lse), core::output_data(grad_sums),
                              core::output_data(delta_sums)});
  if (level.is_fused(output)) {
    CoarseAttentionParams params = level.fused_params(scale);
    params.grad_sums = core::output_as<float>(grad_sums);
    params.delta_sums = core::output_as<float>(delta_sums);
    params.grads = core::output_as<float>(grads);
    launch.on_cuda(params);
    return {statistics, grads};
  }
  // Dividing by the tiles' tokens takes a launch, unless all are full.
  const bool are_tiles_full = !is_real.defined() && output.size(2) % kTile == 0;
  const double per_token = are_tiles_full ? 1.0 / kTile : 1;
  const auto multiply_slab = [&](const auto& of_slab, const Tensor& p) {
    multiply(of_slab(grads[2]), p.mT(), of_slab(grad_sums), per_token);
    Tensor ds = of_slab(grad_sums).bmm(of_slab(means[2]).mT());
    // It holds dP, and then 2 dS = 2 P (dP - delta), in one launch.
    at::mse_loss_backward_out(ds, p, ds, of_slab(delta_sums).unsqueeze(2), at::Reduction::None);
    multiply(of_slab(grads[0]), ds, of_slab(means[1]), per_token * scale / 2);
    multiply(of_slab(grads[1]), ds.mT(), of_slab(means[0]), per_token * scale / 2);
  };
  if (level.weights.numel() > 0) {
    multiply_slab(std::identity(), level.weights);
  } else {
    const Tensor unused_lse = allocate_as(level.lse);
    level.each_slab(scale, [&](const auto& of_slab, const Tensor& weights, const Table& table) {
      launch(CoarseWeightsParams{.table = table, .lse = core::output_data(unused_lse)});
      multiply_slab(of_slab, weights);
    });
  }
  // A block without real tokens gives NaN, which no token reads.
  return {statistics, are_tiles_full ? grads : grads.div_(level.counts.unsqueeze(2))};
}

TORCH_LIBRARY_FRAGMENT(offgrid, library) {
  core::define<coarse_forward>(
      library,
      "_mra2_coarse(Tensor query, Tensor key, Tensor? value, Tensor? mask, float scale, SymInt "
      "pairs, "
      "int first_blocks, int diagonal_blocks, bool keeps_weights, str op) -> Tensor[]");
  core::define<coarse_backward>(
      library,
      "_mra2_coarse_backward(Tensor[] level, Tensor output, Tensor lse, Tensor grad_output, "
      "Tensor? grad_lse, Tensor? mask, float scale, str op) -> (Tensor, Tensor)");
}

// All heads' weights must fit in one slab, and be no larger than the queries.
bool can_keep_weights(const Tensor& query) {
  const SymInt n = core::ceil_div(query.sym_size(2), kTile);
  const SymInt bytes = query.sym_size(0) * query.sym_size(1) * n * n *
                       static_cast<int64_t>(at::elementSize(core::sum_dtype(query.scalar_type())));
  return !suits_fusing(query) &&
         core::is_known(bytes.sym_le((query.sym_numel() * query.element_size()).min(kTableBytes)));
}

}  // namespace

void check_mra2_length(std::string_view op, const Tensor& query) {
  constexpr int64_t kMaxTokens = int64_t{1} << 20;
  TORCH_CHECK(!core::known_above(query.sym_size(2), kMaxTokens), op, ": there are ",
              query.sym_size(2), " tokens, and the limit is ", kMaxTokens);
}

Coarse::Coarse(std::string_view op, const Tensor& query, const Tensor& key, const Tensor& value,
               const Tensor& mask, double scale, const Budget& budget)
    : op_(op),
      scale_(scale),
      arrays_(core::below<coarse_forward>(query, key, core::if_defined(value),
                                          core::if_defined(mask), scale, budget.pairs,
                                          budget.first_blocks, budget.diagonal_blocks,
                                          value.defined() && can_keep_weights(query), op)) {}

Tensor Coarse::bits() const { return arrays_[0]; }

Tensor Coarse::output() const { return arrays_[1]; }

Tensor Coarse::lse() const { return arrays_[2]; }

std::tuple<Tensor, Tensor> Coarse::gradients(const Results& results, const Tensor& mask) const {
  return core::below<coarse_backward>(arrays_, results.output, results.lse, results.grad_output,
                                      core::if_defined(results.grad_lse), core::if_defined(mask),
                                      scale_, op_);
}

}  // namespace offgrid::attention
