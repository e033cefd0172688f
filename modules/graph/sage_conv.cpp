#include <utility>

#include <ATen/ATen.h>

#include "parts.h"

namespace offgrid::nn {
namespace {

using at::Tensor;
using torch::nn::Linear;
using torch::nn::LinearOptions;

constexpr std::string_view kSage = "SAGEConv";

bool is_linear(const std::string& aggr) { return aggr == "sum" || aggr == "add" || aggr == "mean"; }

}  // namespace

SAGEConvImpl::SAGEConvImpl(SAGEConvOptions options_) : options(std::move(options_)) {
  SAGEConvImpl::reset();
}

SAGEConvImpl::SAGEConvImpl(int64_t in_channels, int64_t out_channels)
    : SAGEConvImpl(SAGEConvOptions(in_channels, out_channels)) {}

void SAGEConvImpl::reset() {
  const auto [sources, targets] = *options.in_channels();
  const int64_t out = options.out_channels();
  detail::check_positive(kSage, "in_channels", std::min(sources, targets));
  detail::check_positive(kSage, "out_channels", out);
  TORCH_CHECK(is_linear(options.aggr()) || options.aggr() == "min" || options.aggr() == "max",
              kSage, ": aggr must be sum, mean, min or max, but is '", options.aggr(), "'");
  if (options.project()) {
    lin = register_module("lin", Linear(sources, sources));
  }
  lin_l = register_module("lin_l", Linear(LinearOptions(sources, out).bias(options.bias())));
  if (options.root_weight()) {
    lin_r = register_module("lin_r", Linear(LinearOptions(targets, out).bias(false)));
  }
}

Tensor SAGEConvImpl::forward(const Tensor& x, const ops::Edges& edges, const Tensor& x_dst) {
  const Tensor& targets = x_dst.defined() ? x_dst : x;
  detail::check_nodes(kSage, "x", x, options.in_channels()->front());
  detail::check_nodes(kSage, "x_dst", targets, options.in_channels()->back());
  const ops::GraphPlan plan = edges.plan(kSage, x.size(-2), targets.size(-2));
  const Tensor sources = options.project() ? lin(x).relu() : x;
  const auto gather = [&](const Tensor& rows) {
    return ops::gather_reduce(rows, plan, {}, options.aggr());
  };
  Tensor y = is_linear(options.aggr())
                 ? detail::aggregate_linear(sources, gather, lin_l->weight, lin_l->bias)
                 : lin_l(detail::aggregate(sources, gather));
  if (options.root_weight()) {
    y = y + lin_r(targets);
  }
  if (options.normalize()) {
    // The smallest length would be 0 in float16.
    const Tensor wide = y.to(at::promote_types(y.scalar_type(), at::kFloat));
    y = (wide / wide.norm(2, -1, /*keepdim=*/true).clamp_min(1e-12)).to(y.scalar_type());
  }
  return y;
}

void SAGEConvImpl::pretty_print(std::ostream& stream) const {
  stream << "offgrid::nn::SAGEConv(" << options.in_channels() << ", " << options.out_channels()
         << ", aggr=" << options.aggr() << ")";
}

}  // namespace offgrid::nn
