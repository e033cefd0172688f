// The two ends of a language model: the embedding of token ids, and the loss of its head.
#include <algorithm>

#include <ATen/ops/mm.h>
#include <ATen/ops/where.h>

#include "offgrid/ops/transformer.h"

#include "core/once_differentiable.h"
#include "segment/primitives.h"
#include "transformer/loss_kernels.h"
#include "transformer/projection.h"

namespace offgrid::transformer {
namespace {

using at::Tensor;
using core::AutogradContext;
using core::variable_list;

constexpr std::string_view kEmbedding = "embedding";
constexpr std::string_view kLoss = "linear_cross_entropy";

// Calls body(logits, their LogitRows, lanes) for as many rows at a time as the limit allows.
template <class Body>
void for_each_chunk(const Tensor& x, const Tensor& weight, const Tensor& targets,
                    int64_t ignore_index, const Body& body) {
  constexpr int64_t kLogitBytes = 512'000'000;
  const int64_t rows = x.size(0);
  const int64_t vocabulary = weight.size(0);
  const int64_t most = std::max<int64_t>(kLogitBytes / (vocabulary * x.element_size()), 1);
  const int64_t chunk = kernel::ceil_div(rows, kernel::ceil_div(rows, most));
  const Tensor buffer = core::allocate({chunk, vocabulary}, x.scalar_type(), x.device());
  const Tensor ids = targets.contiguous();
  for (int64_t first = 0; first < rows; first += chunk) {
    Tensor logits = buffer.slice(0, 0, rows - first);
    at::mm_out(logits, x.slice(0, first, first + chunk), weight.t());
    body(logits,
         LogitRows{core::output_data(logits), first, vocabulary, core::index_view(ids),
                   ignore_index},
         lanes_for(core::kernel_dtype(x.scalar_type()), vocabulary % kWideLanes == 0));
  }
}

// The loss and lse of each row.
std::tuple<Tensor, Tensor> loss_forward(const Tensor& x, const Tensor& weight,
                                        const Tensor& targets, int64_t ignore_index) {
  core::Launch launch(kLoss, x.device());
  const Tensor loss = core::allocate({x.sym_size(0)}, core::sum_dtype(x.scalar_type()), x.device());
  const Tensor lse = core::allocate(loss.sym_sizes(), loss.scalar_type(), x.device());
  if (core::has_values(loss)) {
    for_each_chunk(
        x, weight, targets, ignore_index,
        [&](const Tensor& logits, const LogitRows& rows, int lanes) {
          launch(Launchable<CrossEntropy>{core::kernel_dtype(x.scalar_type()),
                                          lanes,
                                          logits.size(0),
                                          logits.size(1),
                                          {rows, core::output_data(lse), core::output_data(loss)}});
        });
  }
  return {loss, lse};
}

// The logits are worked out again. The weight's gradient is empty unless it is asked for.
std::tuple<Tensor, Tensor> loss_backward(const Tensor& dloss, const Tensor& x, const Tensor& weight,
                                         const Tensor& targets, const Tensor& lse,
                                         int64_t ignore_index, bool for_weight) {
  core::Launch launch(kLoss, x.device());
  const Tensor dx = core::allocate(x.sym_sizes(), x.scalar_type(), x.device());
  const Tensor dweight = core::allocate({for_weight ? weight.sym_size(0) : 0, weight.sym_size(1)},
                                        lse.scalar_type(), x.device());
  if (x.is_meta()) {
    return {dx, dweight};
  }
  dweight.zero_();
  const std::array of_rows{lse.contiguous(), dloss.contiguous()};
  if (x.size(0) > 0) {
    for_each_chunk(x, weight, targets, ignore_index,
                   [&](const Tensor& logits, const LogitRows& rows, int lanes) {
                     launch(Launchable<CrossEntropyGradient>{
                         core::kernel_dtype(x.scalar_type()),
                         lanes,
                         logits.numel() / lanes,
                         lanes,
                         {rows, core::input_data(of_rows[0]), core::input_data(of_rows[1])}});
                     Tensor of_chunk = dx.narrow(0, rows.first_row, logits.size(0));
                     at::mm_out(of_chunk, logits, weight);
                     if (for_weight) {
                       dweight.add_(logits.t().mm(x.narrow(0, rows.first_row, logits.size(0))));
                     }
                   });
  }
  return {dx, dweight};
}

// `weight` comes in its own dtype, so that its gradient is not rounded to that of `x`.
struct HeadLoss : core::Function<HeadLoss> {
  static Tensor forward(AutogradContext* context, const Tensor& x, const Tensor& weight,
                        const Tensor& targets, int64_t ignore_index) {
    const auto [loss, lse] =
        core::below<loss_forward>(x, weight.to(x.scalar_type()), targets, ignore_index);
    context->save_for_backward({x, weight, targets, lse});
    context->saved_data["ignore_index"] = ignore_index;
    return loss;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    const bool for_weight = context->needs_input_grad(1);
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    variable_list results = core::once_differentiable(kLoss, {saved[0], saved[1], grads[0]}, [&] {
      const auto [dx, dweight] = core::below<loss_backward>(
          grads[0], saved[0], saved[1].to(saved[0].scalar_type()), saved[2], saved[3],
          context->saved_data["ignore_index"].toInt(), for_weight);
      return variable_list{dx, for_weight ? dweight : Tensor()};
    });
    results.resize(4);
    return results;
  }
};

void check_vocabulary(std::string_view op, const Tensor& weight) {
  TORCH_CHECK(!core::known_equal(weight.sym_size(0), 0), op, ": weight has no rows");
}

TORCH_LIBRARY_FRAGMENT(offgrid, library) {
  core::define<loss_forward>(library,
                             "_linear_cross_entropy(Tensor x, Tensor weight, Tensor targets, "
                             "int ignore_index) -> (Tensor, Tensor)");
  core::define<loss_backward>(
      library,
      "_linear_cross_entropy_backward(Tensor dloss, Tensor x, Tensor weight, Tensor targets, "
      "Tensor lse, int ignore_index, bool for_weight) -> (Tensor, Tensor)");
  core::define_composite(library,
                         "embedding(Tensor weight, Tensor ids, int? padding_idx=None) -> Tensor",
                         ops::embedding);
  core::define_composite(library,
                         "linear_cross_entropy(Tensor x, Tensor weight, Tensor targets, "
                         "int ignore_index=-100) -> Tensor",
                         ops::linear_cross_entropy);
}

}  // namespace
}  // namespace offgrid::transformer

namespace offgrid::ops {

using at::Tensor;

Tensor embedding(const Tensor& weight, const Tensor& ids, std::optional<int64_t> padding_idx) {
  constexpr std::string_view kOp = transformer::kEmbedding;
  core::check_floating(kOp, "weight", weight);
  core::check_shape(kOp, "weight", weight, {-1, -1}, "[V, E]");
  transformer::check_vocabulary(kOp, weight);
  core::check_index(kOp, "ids", ids);
  core::check_same_device(kOp, "ids", ids, "weight", weight);
  TORCH_CHECK(!padding_idx.has_value() || (*padding_idx >= 0 && *padding_idx < weight.sym_size(0)),
              kOp, ": padding_idx must lie in [0, ", weight.sym_size(0), "), but is ",
              padding_idx.value_or(0));
  const segment::Grouping rows{
      .op = kOp, .rows = ids.sym_numel(), .groups = weight.sym_size(0), .index = ids.flatten()};
  const bool has_gradient = at::GradMode::is_enabled() && weight.requires_grad();
  core::Sizes sizes(ids.sym_sizes());
  sizes.push_back(weight.sym_size(1));
  // Sorted, the gradient of each token is added up in one order.
  const Tensor vectors =
      segment::gather(weight, has_gradient ? segment::with_indptr(rows) : rows).view_symint(sizes);
  return has_gradient && padding_idx.has_value() && !weight.is_meta()
             ? at::where(ids.eq(*padding_idx).unsqueeze(-1), vectors.detach(), vectors)
             : vectors;
}

Tensor linear_cross_entropy(const Tensor& x, const Tensor& weight, const Tensor& targets,
                            int64_t ignore_index) {
  constexpr std::string_view kOp = transformer::kLoss;
  transformer::check_projection(kOp, "x", x, weight);
  transformer::check_vocabulary(kOp, weight);
  core::check_index(kOp, "targets", targets);
  core::check_shape(kOp, "targets", targets, x.sym_sizes().slice(0, x.dim() - 1),
                    "x without its last axis");
  core::check_same_device(kOp, "targets", targets, "x", x);
  return transformer::HeadLoss::apply(transformer::as_rows(x.to(core::autocast_dtype(x))), weight,
                                      targets.flatten(), ignore_index)
      .view_symint(targets.sym_sizes());
}

}  // namespace offgrid::ops
