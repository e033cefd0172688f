// The first Linear [A, B] of an edge is (A - B) x[i] + B x[j]. If all that follows is monotone in
// each channel, the largest message is that of the largest, or smallest, B x[j].
#include "offgrid/nn/edge_conv.h"

#include <typeinfo>
#include <utility>

#include <ATen/ATen.h>
#include <ATen/autocast_mode.h>
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/container/sequential.h>

#include "offgrid/nn/batch_norm.h"
#include "offgrid/ops/scatter.h"

#include "common/batch_norm.h"
#include "parts.h"

namespace offgrid::nn {
namespace {

using at::Tensor;

constexpr std::string_view kEdgeConv = "EdgeConv";

// A subclass may do anything, so only the type itself counts.
template <class Impl>
Impl* exactly(torch::nn::Module& module) {
  return typeid(module) == typeid(Impl) ? module.as<Impl>() : nullptr;
}

bool never_falls(torch::nn::Module& module) {
  const auto* leaky = exactly<torch::nn::LeakyReLUImpl>(module);
  return (leaky != nullptr && leaky->options.negative_slope() >= 0) ||
         exactly<torch::nn::ReLUImpl>(module) != nullptr ||
         exactly<torch::nn::TanhImpl>(module) != nullptr ||
         exactly<torch::nn::SigmoidImpl>(module) != nullptr;
}

struct MonotoneNetwork {
  torch::nn::LinearImpl* linear = nullptr;
  torch::nn::BatchNorm1dImpl* norm = nullptr;
  SyncBatchNormImpl* sync_norm = nullptr;  // in place of `norm`
  torch::nn::AnyModule* activation = nullptr;

  [[nodiscard]] bool is_shared() const {
    return sync_norm != nullptr && sync_norm->process_sum && sync_norm->is_training();
  }

  static std::optional<MonotoneNetwork> of(torch::nn::Module& module) {
    auto* const layers = exactly<torch::nn::SequentialImpl>(module);
    if (layers == nullptr || layers->is_empty()) {
      return std::nullopt;
    }
    auto next = layers->begin();
    MonotoneNetwork network{.linear = exactly<torch::nn::LinearImpl>(*(next++)->ptr())};
    if (next != layers->end()) {
      network.norm = exactly<torch::nn::BatchNorm1dImpl>(*next->ptr());
      network.sync_norm = exactly<SyncBatchNormImpl>(*next->ptr());
      next += network.norm != nullptr || network.sync_norm != nullptr ? 1 : 0;
    }
    if (next != layers->end() && never_falls(*next->ptr())) {
      network.activation = &*next++;
    }
    return network.linear != nullptr && next == layers->end() ? std::optional(network)
                                                              : std::nullopt;
  }
};

struct EdgeMoments {
  Tensor mean;
  Tensor variance;
  Tensor edges;
};

// Those of own[i] + sent[j]. The two often nearly cancel, so this is in float64.
EdgeMoments edge_moments(const Tensor& own, const Tensor& sent, const ops::GraphPlan& plan,
                         const Tensor& in_degrees) {
  const Tensor edges = in_degrees.sum(at::kDouble);
  const Tensor count = edges.clamp_min(1);  // a padded plan may have spare edges alone
  const Tensor in_shares = in_degrees.to(at::kDouble) / count;
  const Tensor out_shares = plan.by_source().indptr().diff().to(at::kDouble) / count;
  // A node without edges has no say, whatever it holds.
  const auto centred = [](const Tensor& rows, const Tensor& shares) {
    const Tensor wide = at::where(shares.unsqueeze(1) > 0, rows.to(at::kDouble), 0);
    const Tensor mean = shares.matmul(wide);
    return std::pair(wide - mean, mean);
  };
  const auto [p, own_mean] = centred(own, in_shares);
  const auto [q, sent_mean] = centred(sent, out_shares);
  const Tensor variance = in_shares.matmul(p * (p + 2 * ops::gather_reduce(q, plan, {}, "mean"))) +
                          out_shares.matmul(q.square());
  return {own_mean + sent_mean, variance.clamp_min(0), edges};
}

EdgeMoments over_processes(const EdgeMoments& own, const ops::ProcessSum& process_sum) {
  const Tensor totals = process_sum(
      own.edges * at::stack({at::ones_like(own.mean), own.mean, own.variance + own.mean.square()}));
  const Tensor edges = totals.detach()[0][0];
  const Tensor averages = totals / edges.clamp_min(1);
  return {averages[1], (averages[2] - averages[1].square()).clamp_min(0), edges};
}

template <class Norm>
Tensor normalised_max(const Norm& norm, const ops::ProcessSum& process_sum, const Tensor& own,
                      const Tensor& sent, const ops::GraphPlan& plan, const Tensor& degrees) {
  TORCH_CHECK(norm.options.num_features() == own.size(1), kEdgeConv, ": BatchNorm1d has ",
              norm.options.num_features(), " features, but the Linear before it gives ",
              own.size(1));
  ops::MlpLayer state;
  use_norm(state, norm, process_sum);
  Tensor mean = state.running_mean;
  Tensor variance = state.running_var;
  if (state.statistics == ops::MlpLayer::Statistics::kBatch) {
    EdgeMoments moments = edge_moments(own, sent, plan, degrees);
    moments = state.process_sum ? over_processes(moments, state.process_sum) : moments;
    const Tensor& count = moments.edges;
    TORCH_CHECK(plan.num_edges() > 1 || (state.process_sum && count.item<double>() != 1), kEdgeConv,
                ": BatchNorm1d needs more than one edge to train");
    mean = moments.mean;
    variance = moments.variance;
    if (norm.is_training() && norm.running_mean.defined()) {
      const at::NoGradGuard no_gradient;
      // As libtorch's own update, this leaves the buffers' version alone.
      const auto update = [&](const Tensor& running, const Tensor& value) {
        running.variable_data().lerp_(
            at::where(count > 1, value.to(running.scalar_type()), running), state.momentum);
      };
      update(norm.running_mean, mean);
      update(norm.running_var, variance * (count / (count - 1)));
      norm.num_batches_tracked.add_(1);
    }
  }
  const at::ScalarType dtype = own.scalar_type();
  Tensor scale = (variance.to(dtype) + state.eps).rsqrt();
  scale = state.gamma.defined() ? scale * state.gamma : scale;
  const Tensor y =
      at::addcmul(ops::gather_reduce(sent * scale, plan, {}, "max"), own - mean.to(dtype), scale);
  return state.beta.defined() ? y + state.beta : y;
}

Tensor largest_message(const MonotoneNetwork& network, const Tensor& x, const Tensor& targets,
                       const ops::GraphPlan& plan) {
  TORCH_CHECK(network.linear->options.in_features() == 2 * x.size(1), kEdgeConv, ": nn takes ",
              network.linear->options.in_features(), " channels, but an edge has 2 x ", x.size(1));
  const at::DeviceType device = x.device().type();
  const bool is_cast = x.scalar_type() != at::kDouble && at::autocast::is_autocast_enabled(device);
  TORCH_CHECK(is_cast || x.scalar_type() == network.linear->weight.scalar_type(), kEdgeConv,
              ": x is ", x.scalar_type(), ", but nn is ", network.linear->weight.scalar_type());
  const at::ScalarType dtype = is_cast ? at::autocast::get_autocast_dtype(device) : x.scalar_type();
  // Near points' products cancel, so 16 bits would lose x[j] - x[i].
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const auto wide = [&](const Tensor& tensor) {
    return tensor.defined() ? tensor.to(at::promote_types(dtype, at::kFloat)) : tensor;
  };
  const std::vector<Tensor> blocks = wide(network.linear->weight).chunk(2, 1);
  const Tensor own = at::linear(wide(targets), blocks[0] - blocks[1], wide(network.linear->bias));
  const Tensor sent = at::linear(wide(x), blocks[1]);
  const Tensor degrees = plan.by_target().indptr().diff();
  Tensor y;
  if (const SyncBatchNormImpl* norm = network.sync_norm; norm != nullptr) {
    y = normalised_max(*norm, norm->process_sum, own, sent, plan, degrees);
  } else if (network.norm != nullptr) {
    y = normalised_max(*network.norm, {}, own, sent, plan, degrees);
  } else {
    y = own + ops::gather_reduce(sent, plan, {}, "max");
  }
  y = network.activation != nullptr ? network.activation->forward(y) : y;
  return at::where(degrees.unsqueeze(1) > 0, y, 0).to(dtype);
}

}  // namespace

EdgeConvImpl::EdgeConvImpl(Subnetwork nn_, std::string aggr_)
    : nn(std::move(nn_)), aggr(std::move(aggr_)) {
  TORCH_CHECK(!nn.empty(), kEdgeConv, ": nn must be a module, but is empty");
  TORCH_CHECK(aggr == "max" || aggr == "sum" || aggr == "add" || aggr == "mean", kEdgeConv,
              ": aggr must be max, sum or mean, but is '", aggr, "'");
  register_module("nn", nn.module());
}

// clone() calls this on a copy that still shares the original's subnetwork.
void EdgeConvImpl::reset() {
  nn = nn.clone();
  register_module("nn", nn.module());
}

Tensor EdgeConvImpl::forward(const Tensor& x, const ops::Edges& edges, const Tensor& x_dst) {
  TORCH_CHECK(x.dim() == 2, kEdgeConv, ": x must be [nodes, channels], but has shape ", x.sizes());
  const detail::LayerInputs in(kEdgeConv, {x, edges, {}, x_dst}, {x.size(1), x.size(1)}, nullptr);
  // A process without edges must send what the others do.
  if (const auto network = MonotoneNetwork::of(*nn.module());
      network.has_value() && aggr == "max" && (in.plan.num_edges() > 0 || network->is_shared())) {
    return largest_message(*network, x, in.targets, in.plan);
  }
  const Tensor centres = ops::gather_groups(in.targets, in.plan.by_target(), 0);
  const Tensor offsets = ops::gather_groups(x, in.plan.by_source(), 0) - centres;
  const Tensor rows = at::cat({centres, offsets}, 1);
  Tensor messages;
  if (in.plan.is_padded()) {
    // The network may mix its rows, as BatchNorm does, so it must not see the spare ones.
    const auto used = in.plan.by_target().indptr()[-1].item<int64_t>();
    messages = at::constant_pad_nd(nn(rows.narrow(0, 0, used)), {0, 0, 0, rows.size(0) - used});
  } else {
    messages = nn(rows);
  }
  return ops::scatter(messages, in.plan.by_target(), 0, std::nullopt, std::nullopt, aggr);
}

void EdgeConvImpl::pretty_print(std::ostream& stream) const {
  stream << "offgrid::nn::EdgeConv(aggr=" << aggr << ")";
}

}  // namespace offgrid::nn
