#include "graph/plain.h"

namespace offgrid::test::plain {
namespace {

// With axes of size 1 added, to broadcast against `like`.
Tensor widened(Tensor values, const Tensor& like) {
  while (values.dim() < like.dim()) {
    values = values.unsqueeze(-1);
  }
  return values;
}

Tensor per_target(const Tensor& rows, const Tensor& edges, int64_t targets, const char* reduce,
                  const at::Scalar& empty = 0) {
  std::vector<int64_t> sizes = rows.sizes().vec();
  sizes[0] = targets;
  return rows.new_full(sizes, empty)
      .scatter_reduce(0, widened(edges[1].to(at::kLong), rows).expand_as(rows), rows, reduce,
                      /*include_self=*/false);
}

}  // namespace

Tensors gather_reduce(const std::string& reduce, const Tensor& x, const Tensor& edges,
                      const Tensor& weight, int64_t targets) {
  Tensor messages = x.to(at::kDouble).index_select(0, edges[0]);
  if (weight.defined()) {
    messages = messages * widened(weight.to(at::kDouble), messages);
  }
  if (reduce == "sum" || reduce == "mean") {
    return {per_target(messages, edges, targets, reduce.c_str())};
  }
  const int64_t count = edges.size(1);
  const Tensor best =
      per_target(messages.detach(), edges, targets, reduce == "min" ? "amin" : "amax");
  const Tensor candidates = at::where(messages == best.index_select(0, edges[1]),
                                      widened(at::arange(count), messages), count);
  const Tensor winners = per_target(candidates, edges, targets, "amin", count);
  std::vector<int64_t> one_more_row(2 * messages.dim());
  one_more_row.back() = 1;
  return {at::constant_pad_nd(messages, one_more_row).gather(0, winners), winners};
}

Tensor gather_attention(const Tensor& x, const Tensor& edges, const Tensor& source_score,
                        const Tensor& target_score, const Tensor& edge_score,
                        const Tensor& factor) {
  const int64_t targets = target_score.size(0);
  Tensor scores = source_score.to(at::kDouble).index_select(0, edges[0]) +
                  target_score.to(at::kDouble).index_select(0, edges[1]);
  scores = at::leaky_relu(edge_score.defined() ? scores + edge_score : scores, 0.2);
  const Tensor powers =
      (scores - per_target(scores.detach(), edges, targets, "amax").index_select(0, edges[1]))
          .exp();
  const Tensor alpha = powers / per_target(powers, edges, targets, "sum").index_select(0, edges[1]);
  return gather_reduce("sum", x, edges, factor.defined() ? alpha * factor : alpha, targets)[0];
}

}  // namespace offgrid::test::plain
