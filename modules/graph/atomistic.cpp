#include "offgrid/nn/atomistic.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <vector>

#include <ATen/ATen.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/autocast_mode.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/nn/modules/container/functional.h>

#include "offgrid/ops/messages.h"

#include "parts.h"

namespace offgrid::nn {

using at::Tensor;
using torch::nn::Linear;

namespace {

Tensor raised_cosine(const Tensor& lengths, double cutoff) {
  return ((lengths * (std::numbers::pi / cutoff)).cos() + 1) / 2;
}

bool has_rough_products(const Tensor& lengths) {
  return lengths.is_cuda() && lengths.scalar_type() != at::kDouble &&
         (at::autocast::is_autocast_enabled(at::kCUDA) ||
          at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL) ==
              at::Float32Precision::TF32);
}

// A cotangent times SiLU's slope. Where that is recorded, as it is for forces, libtorch takes seven
// kernels for it.
struct SiluSlope : torch::autograd::Function<SiluSlope> {
  using Context = torch::autograd::AutogradContext;

  static Tensor forward(Context* context, const Tensor& cotangent, const Tensor& x) {
    context->save_for_backward({cotangent, x});
    return at::silu_backward(cotangent, x);
  }

  static std::vector<Tensor> backward(Context* context, const std::vector<Tensor>& grads) {
    const std::vector<Tensor> saved = context->get_saved_variables();
    const Tensor& x = saved[1];
    const Tensor s = x.sigmoid();
    const Tensor curvature = at::sigmoid_backward(at::addcmul(x + 2, x, s, -2), s);
    return {apply(grads[0], x), grads[0] * saved[0] * curvature};
  }
};

struct Silu : torch::autograd::Function<Silu> {
  using Context = torch::autograd::AutogradContext;

  static Tensor forward(Context* context, const Tensor& x) {
    context->save_for_backward({x});
    return at::silu(x);
  }

  static std::vector<Tensor> backward(Context* context, const std::vector<Tensor>& grads) {
    return {SiluSlope::apply(grads[0], context->get_saved_variables()[0])};
  }
};

Tensor swish(const Tensor& x) {
  return x.is_cuda() && x.requires_grad() && !at::isTensorSubclassLike(x) ? Silu::apply(x)
                                                                          : at::silu(x);
}

}  // namespace

Tensor cosine_envelope(const Tensor& lengths, double cutoff) {
  return raised_cosine(lengths.clamp_max(cutoff), cutoff);
}

Tensor gaussian_basis(const Tensor& lengths, const Tensor& centres, const Tensor& widths) {
  // e^-40 is below float64's rounding, and the subnormal numbers beyond it are slow on a CPU.
  constexpr double kLowest = -40;
  const Tensor scale = -0.5 / widths.to(lengths.scalar_type()).square();
  return ((lengths.unsqueeze(1) - centres).square() * scale).clamp_min(kLowest).exp();
}

// The table is in float64, since forces come from the differences between its rows.
FilterInputs expand_lengths(const Tensor& lengths, int64_t num_gaussians, double cutoff,
                            std::optional<bool> tabulates) {
  TORCH_CHECK(lengths.dim() == 1 && lengths.is_floating_point(),
              "expand_lengths: lengths must be floating point, [E], but are ",
              lengths.scalar_type(), " ", lengths.sizes());
  TORCH_CHECK(
      num_gaussians > 1 && cutoff > 0 && std::isfinite(cutoff),
      "expand_lengths: it needs two or more Gaussians and a positive, finite cutoff, but has ",
      num_gaussians, " and ", cutoff);
  const auto basis_of = [&](const Tensor& at_lengths) {
    const Tensor centres = at::linspace(0, cutoff, num_gaussians, at_lengths.options());
    return gaussian_basis(at_lengths, centres, centres[1]);
  };
  const Tensor wide = lengths.to(at::promote_types(lengths.scalar_type(), at::kFloat));
  if (!tabulates.value_or(has_rough_products(lengths))) {
    return {basis_of(wide), cosine_envelope(wide, cutoff)};
  }
  constexpr int64_t kIntervalsPerGaussian = 16;
  constexpr int64_t kLeastIntervals = 256;
  const int64_t intervals = std::max(kIntervalsPerGaussian * (num_gaussians - 1), kLeastIntervals);
  const double step = cutoff / static_cast<double>(intervals);
  const Tensor knots =
      at::linspace(-step * ops::kTableMargin, cutoff + step * ops::kTableMargin,
                   intervals + 1 + 2 * ops::kTableMargin, lengths.options().dtype(at::kDouble));
  // The envelope goes on past the cutoff, since the interpolation would feel a bend there.
  return {basis_of(knots), raised_cosine(knots, cutoff), wide / step};
}

Tensor shifted_softplus(const Tensor& x) { return at::softplus(x) - std::numbers::ln2; }

Linear dense_layer(int64_t in_channels, int64_t out_channels, bool has_bias) {
  detail::check_positive("dense_layer", "in_channels", in_channels);
  detail::check_positive("dense_layer", "out_channels", out_channels);
  Linear linear(torch::nn::LinearOptions(in_channels, out_channels).bias(has_bias));
  linear->weight.detach().copy_(detail::glorot(linear->weight.sizes()));
  if (has_bias) {
    linear->bias.detach().zero_();
  }
  return linear;
}

DenseNetImpl::DenseNetImpl(int64_t in_channels, int64_t hidden_channels, int64_t out_channels)
    : first(register_module("0", dense_layer(in_channels, hidden_channels))),
      second(register_module("1", dense_layer(hidden_channels, out_channels))) {}

void DenseNetImpl::reset() {
  const int64_t hidden = first->options.out_features();
  first = register_module("0", dense_layer(first->options.in_features(), hidden));
  second = register_module("1", dense_layer(hidden, second->options.out_features()));
}

Tensor DenseNetImpl::forward(const Tensor& x) {
  return detail::apply_linear(swish(detail::apply_linear(x, first)), second);
}

CFConvImpl::CFConvImpl(SchNetLayerOptions options_) : options(options_) { CFConvImpl::reset(); }

void CFConvImpl::reset() {
  const auto [channels, filters, gaussians] = options;
  lin1 = register_module("lin1", dense_layer(channels, filters, /*has_bias=*/false));
  lin2 = register_module("lin2", dense_layer(filters, channels));
  // Apart, so that a seed gives the same weights under every compiler.
  const auto outer = dense_layer(filters, filters);
  nn = register_module("nn", torch::nn::Sequential(dense_layer(gaussians, filters),
                                                   torch::nn::Functional(shifted_softplus), outer));
}

Tensor CFConvImpl::forward(const Tensor& x, const ops::Edges& edges, const FilterInputs& filters) {
  constexpr std::string_view kLayer = "CFConv";
  const auto& [basis, envelope, positions] = filters;
  detail::check_nodes(kLayer, "x", x, options.channels);
  TORCH_CHECK(basis.defined() && envelope.defined(), kLayer, ": it needs a basis and an envelope");
  TORCH_CHECK(basis.dim() == 2 && envelope.dim() == 1 && basis.size(1) == options.num_gaussians &&
                  envelope.size(0) == basis.size(0) &&
                  (positions.defined() || basis.size(0) == edges.size()),
              kLayer, ": it needs a basis [E, ", options.num_gaussians,
              "] and an envelope [E] for ", edges.size(), " edges, but has ", basis.sizes(),
              " and ", envelope.sizes());
  TORCH_CHECK(nn->size() == 3 && nn[1]->as<torch::nn::Functional>() != nullptr, kLayer,
              ": nn must keep its three modules, since only their parameters are read");
  const ops::GraphPlan plan = edges.plan(kLayer, x.size(0), x.size(0));
  const auto& first = nn->at<torch::nn::LinearImpl>(0);
  const auto& last = nn->at<torch::nn::LinearImpl>(2);
  const Tensor sent = lin1(x);
  const at::ScalarType dtype = (positions.defined() ? basis : first.weight).scalar_type();
  const auto apply = [&](const torch::nn::LinearImpl& layer, const Tensor& rows) {
    return at::linear(rows.to(dtype), layer.weight.to(dtype), layer.bias.to(dtype));
  };
  const Tensor hidden = shifted_softplus(apply(first, basis));
  if (positions.defined()) {
    return lin2(ops::tabulated_filter_conv(sent, positions,
                                           apply(last, hidden) * envelope.unsqueeze(1), plan));
  }
  // The last Linear is the convolution's weight. Its bias weighs each edge by the envelope alone.
  return lin2(ops::filter_conv(sent, hidden * envelope.unsqueeze(1), last.weight, plan) +
              ops::gather_reduce(sent, plan, envelope) * last.bias.to(sent.scalar_type()));
}

SchNetInteractionImpl::SchNetInteractionImpl(SchNetLayerOptions options_) : options(options_) {
  SchNetInteractionImpl::reset();
}

void SchNetInteractionImpl::reset() {
  conv = CFConv(options);
  register_module("mlp", conv->nn);
  register_module("conv", conv);
  lin = register_module("lin", dense_layer(options.channels, options.channels));
}

// Cloning `conv` gives it a filter network of its own.
std::shared_ptr<torch::nn::Module> SchNetInteractionImpl::clone(
    const std::optional<at::Device>& device) const {
  std::shared_ptr<Module> copy = Cloneable::clone(device);
  copy->replace_module("mlp", copy->as<SchNetInteractionImpl>()->conv->nn);
  return copy;
}

Tensor SchNetInteractionImpl::forward(const Tensor& x, const ops::Edges& edges,
                                      const FilterInputs& filters) {
  return lin(shifted_softplus(conv(x, edges, filters)));
}

PaiNNInteractionImpl::PaiNNInteractionImpl(int64_t channels_) : channels(channels_) {
  PaiNNInteractionImpl::reset();
}

void PaiNNInteractionImpl::reset() {
  interatomic_context_net =
      register_module("interatomic_context_net", DenseNet(channels, channels, 3 * channels));
}

PaiNNFeatures PaiNNInteractionImpl::forward(const PaiNNFeatures& features, const ops::Edges& edges,
                                            const Tensor& basis, const Tensor& weight,
                                            const Tensor& direction) {
  const auto& [q, mu] = features;
  detail::check_nodes("PaiNNInteraction", "q", q, channels);
  const std::vector<Tensor> context =
      interatomic_context_net(q).unflatten(1, {3, channels}).split_with_sizes({2, 1}, 1);
  const Tensor sent = mu.defined() ? at::cat({context[0], context[1] * mu}, 1)
                                   : at::constant_pad_nd(context[0], {0, 0, 0, 3});
  const std::vector<Tensor> sums =
      ops::equivariant_filter_conv(sent, basis, weight, direction, edges)
          .split_with_sizes({1, 3}, 1);
  return {q + sums[0].squeeze(1), mu.defined() ? mu + sums[1] : sums[1].contiguous()};
}

PaiNNMixingImpl::PaiNNMixingImpl(int64_t channels_, double epsilon_)
    : channels(channels_), epsilon(epsilon_) {
  PaiNNMixingImpl::reset();
}

void PaiNNMixingImpl::reset() {
  intraatomic_context_net =
      register_module("intraatomic_context_net", DenseNet(2 * channels, channels, 3 * channels));
  mu_channel_mix =
      register_module("mu_channel_mix", dense_layer(channels, 2 * channels, /*has_bias=*/false));
}

PaiNNFeatures PaiNNMixingImpl::forward(const PaiNNFeatures& features) {
  const Tensor& q = features.q;
  detail::check_nodes("PaiNNMixing", "q", q, channels);
  const Tensor mu = features.mu.defined() ? features.mu : q.new_zeros({q.size(0), 3, channels});
  // Epsilon would vanish in float16.
  const at::ScalarType wide = at::promote_types(q.scalar_type(), at::kFloat);
  const std::vector<Tensor> mixed = mu_channel_mix(mu).to(wide).chunk(2, 2);
  const Tensor norms = ((mixed[0] * mixed[0]).sum(1) + epsilon).sqrt().to(q.scalar_type());
  const std::vector<Tensor> context = intraatomic_context_net(at::cat({q, norms}, 1)).chunk(3, 1);
  return {at::addcmul(q + context[0], context[2], (mixed[0] * mixed[1]).sum(1)).to(q.scalar_type()),
          at::addcmul(mu, context[1].unsqueeze(1), mixed[1]).to(q.scalar_type())};
}

}  // namespace offgrid::nn
