// Layers on stored rows. On CUDA they are a single autograd node with kernels of our own, since the
// small layers at the end of a network otherwise spend their time on the host. Layers that share
// their statistics among processes are that node on any device, for the reason in exchange.h.
#include <algorithm>
#include <array>
#include <tuple>
#include <utility>

#include <ATen/TensorOperators.h>
#include <ATen/ops/batch_norm.h>
#include <ATen/ops/linear.h>

#include "core/launch.h"
#include "core/op.h"
#include "core/precision.h"
#include "core/saved.h"
#include "points/mlp/exchange.h"
#include "points/mlp/plain_norm.h"
#include "points/mlp/problem.h"

namespace offgrid::points::mlp {
namespace {

using at::Tensor;
using core::AutogradContext;
using core::variable_list;
using ops::MlpLayer;

Tensor layer_in_plain_ops(std::string_view op, const Tensor& x, const MlpLayer& layer) {
  const Tensor z = layer.weight.defined() ? at::linear(x, layer.weight.flatten(1)) : x;
  // Without Python, batch_norm and relu take no Meta tensors. Neither changes a shape.
  if (layer.statistics == MlpLayer::Statistics::kNone || z.is_meta()) {
    const Tensor scaled = layer.gamma.defined() ? z * layer.gamma : z;
    const Tensor shifted = layer.beta.defined() ? scaled + layer.beta : scaled;
    return z.is_meta() ? shifted : activated(shifted, layer);
  }
  if (is_shared(layer)) {
    return plain_output(z, plain_norms(op, z, layer), layer);
  }
  const bool uses_batch = layer.statistics == MlpLayer::Statistics::kBatch;
  if (uses_batch && layer.num_batches_tracked.defined()) {
    layer.num_batches_tracked.add_(1);
  }
  // On the CPU, batch_norm's backward pass ignores the strides of its vectors.
  const Tensor mean = core::dense(layer.running_mean);
  const Tensor variance = core::dense(layer.running_var);
  const Tensor y =
      at::batch_norm(z, core::dense(layer.gamma), core::dense(layer.beta), mean, variance,
                     uses_batch, layer.momentum, layer.eps, /*cudnn_enabled=*/false);
  if (uses_batch && (!mean.is_same(layer.running_mean) || !variance.is_same(layer.running_var))) {
    layer.running_mean.copy_(mean);
    layer.running_var.copy_(variance);
  }
  return layer.activation.negative_slope == 0 ? y.relu_() : activated(y, layer);
}

Tensor pooled(const Tensor& y, Pool pool) {
  if (pool == Pool::kNone) {
    return y;
  }
  return pool == Pool::kMax ? std::get<0>(y.max(-2)) : y.mean(-2);
}

// Hopper's TF32 products are twice as fast if both factors run along the sum.
Tensor times_weight(const Tensor& rows, const Tensor& weight) {
  constexpr int64_t kManyProducts = int64_t{1} << 31;
  const bool transposes = rows.is_cuda() && rows.scalar_type() == at::kFloat &&
                          rows.size(0) * weight.numel() >= kManyProducts &&
                          !core::arithmetic_for(at::kFloat).exact;
  return rows.mm(transposes ? weight.t().contiguous().t() : weight);
}

// What a layer's backward pass reads, besides its parameters.
struct Kept {
  Tensor input;
  Tensor z;
  Tensor norms;
  Tensor winners;  // if it pools
};

struct Chain {
  std::string_view op;
  Tensor x;
  std::vector<MlpLayer> layers;
  bool has_kernels;
  bool takes_max;
  std::vector<Kept> kept;

  // The tensors that may have gradients: x, then three for each layer.
  std::vector<Tensor*> operands() {
    std::vector<Tensor*> tensors{&x};
    for (MlpLayer& layer : layers) {
      tensors.insert(tensors.end(), {&layer.weight, &layer.gamma, &layer.beta});
    }
    return tensors;
  }

  std::vector<Tensor*> tensors() {
    std::vector<Tensor*> all = operands();
    for (size_t i = 0; i < layers.size(); ++i) {
      all.insert(all.end(), {&layers[i].running_mean, &layers[i].running_var, &kept[i].input,
                             &kept[i].z, &kept[i].norms, &kept[i].winners});
    }
    return all;
  }

  [[nodiscard]] ActivateParams describe(size_t i, const Tensor& out, Exchanges& exchanges) const {
    const Kept& own = kept[i];
    ActivateParams params{.layer = describe_layer(layers[i]),
                          .rows = own.z.size(0),
                          .dtype = core::kernel_dtype(own.z.scalar_type()),
                          .is_aligned = core::vector_aligned(own.z),
                          .z = core::input_data(own.z),
                          .norms = core::output_as<Norms<float>>(own.norms),
                          .out = core::output_data(out),
                          .slots = own.winners.defined() ? static_cast<int>(x.size(-2)) : 0,
                          .winners = core::output_as<uint8_t>(own.winners)};
    params.layer.out = static_cast<int>(own.z.size(1));
    exchanges.attach(layers[i], params.layer);
    return params;
  }

  Tensor run_forward(bool keeps) {
    const at::AutoDispatchBelowADInplaceOrView unrecorded;
    core::Launch launch(op, x.device());
    Exchanges exchanges(x.device(), Direction::kForward);
    kept.resize(layers.size());
    Tensor y = x;
    for (size_t i = 0; i < layers.size(); ++i) {
      Kept& own = kept[i];
      const Tensor& weight = layers[i].weight;
      own.input = y.flatten(0, -2);
      own.z = weight.defined() ? own.input.mm(weight.flatten(1).t()) : own.input.contiguous();
      const int64_t width = own.z.size(1);
      core::Sizes sizes{own.z.size(0)};
      if (i + 1 == layers.size()) {
        sizes = core::Sizes(x.sym_sizes().slice(0, x.dim() - (takes_max ? 2 : 1)));
      }
      sizes.emplace_back(width);
      if (has_kernels) {
        own.norms = core::allocate({width, kNorms}, at::kFloat, x.device());
        y = core::allocate(sizes, own.z.scalar_type(), x.device());
        if (takes_max && i + 1 == layers.size()) {
          own.winners = core::allocate(sizes, at::kByte, x.device());
        }
        launch.on_cuda(describe(i, y, exchanges));
      } else {
        own.norms = plain_norms(op, own.z, layers[i]);
        y = plain_output(own.z, own.norms, layers[i]).view_symint(sizes);
      }
      if (!keeps) {
        own = {};
      }
    }
    return y;
  }

  [[nodiscard]] NormGradients norm_gradients(size_t i, const Tensor& gradient,
                                             core::Launch& launch) const {
    const Tensor& z = kept[i].z;
    if (!has_kernels) {
      return plain_gradients(z, kept[i].norms, layers[i], gradient);
    }
    NormGradients results{core::allocate(z.sym_sizes(), z.scalar_type(), x.device()),
                          core::allocate({z.size(1)}, at::kFloat, x.device()),
                          core::allocate({z.size(1)}, at::kFloat, x.device())};
    Exchanges exchanges(x.device(), Direction::kBackward);
    ActivateParams params = describe(i, results.of_z, exchanges);
    params.gradient = core::input_data(gradient);
    params.is_aligned = params.is_aligned && core::vector_aligned(gradient);
    params.of_gamma = core::output_as<float>(results.of_gamma);
    params.of_beta = core::output_as<float>(results.of_beta);
    launch.on_cuda(params);
    return results;
  }

  // Autocast is off in a backward pass, so this repeats its casts.
  [[nodiscard]] Tensor run_again() const {
    std::vector<MlpLayer> narrowed = layers;
    for (size_t i = 0; i < layers.size(); ++i) {
      narrowed[i].weight = cast(layers[i].weight, kept[i].z.scalar_type());
    }
    return run_plain_layers(op, cast(x, kept.front().z.scalar_type()), narrowed,
                            takes_max ? Pool::kMax : Pool::kNone);
  }

  // In the order of operands().
  [[nodiscard]] variable_list run_backward(Tensor gradient) const {
    const at::AutoDispatchBelowADInplaceOrView unrecorded;
    core::Launch launch(op, x.device());
    variable_list results(1 + 3 * layers.size());
    gradient = gradient.contiguous();
    for (size_t i = layers.size(); i-- > 0;) {
      const Tensor& z = kept[i].z;
      const Tensor& weight = layers[i].weight;
      // Autocast may have made the pre-activations narrower than their factors.
      const auto narrowed = [&](const Tensor& tensor) { return cast(tensor, z.scalar_type()); };
      auto [dz, of_gamma, of_beta] = norm_gradients(i, narrowed(gradient), launch);
      results[3 * i + 2] = std::move(of_gamma);
      results[3 * i + 3] = std::move(of_beta);
      if (wants_gradient(weight)) {
        results[3 * i + 1] = dz.t().mm(narrowed(kept[i].input)).view(weight.sizes());
      }
      if (i > 0 || wants_gradient(x)) {
        gradient = weight.defined() ? times_weight(dz, narrowed(weight).flatten(1)) : dz;
      }
    }
    results[0] = wants_gradient(x) ? gradient.view(x.sizes()) : Tensor();
    return results;
  }
};

// Its arguments are the chain's operands that want gradients, so that autograd sees them.
struct DenseLayers : core::Function<DenseLayers> {
  static Tensor forward(AutogradContext* context, at::TensorList /*wanting*/, Chain chain) {
    Tensor y = chain.run_forward(/*keeps=*/true);
    std::ranges::transform(chain.layers, chain.layers.begin(), without_updates);
    variable_list tensors;
    for (Tensor* tensor : chain.tensors()) {
      tensors.push_back(std::exchange(*tensor, Tensor()));
    }
    context->save_for_backward(std::move(tensors));
    core::Saved<Chain>::put(context, std::move(chain));
    return y;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    Chain chain = core::Saved<Chain>::get(context);
    const variable_list saved = context->get_saved_variables();
    auto next = saved.begin();
    for (Tensor* tensor : chain.tensors()) {
      *tensor = *next++;
    }
    const std::vector<Tensor*> operands = chain.operands();
    const auto again = [&] { return chain.run_again(); };
    return node_results(operands, at::GradMode::is_enabled()
                                      ? differentiate_again(operands, again, grads[0])
                                      : chain.run_backward(grads[0]));
  }
};

bool suits_kernels(const MlpLayer& layer) {
  return std::ranges::all_of(
      std::array{&layer.gamma, &layer.beta, &layer.running_mean, &layer.running_var},
      [](const Tensor* vector) {
        return !vector->defined() ||
               (vector->scalar_type() == at::kFloat && vector->is_contiguous());
      });
}

}  // namespace

Tensor run_plain_layers(std::string_view op, const Tensor& x, ops::MlpLayers layers, Pool pool) {
  Tensor rows = x.flatten(0, -2);
  for (const MlpLayer& layer : layers) {
    rows = layer_in_plain_ops(op, rows, layer);
  }
  return pooled(x.dim() == 2 ? rows : rows.unflatten_symint(0, x.sym_sizes().slice(0, x.dim() - 1)),
                pool);
}

Tensor run_dense_layers(std::string_view op, const Tensor& x, ops::MlpLayers layers, Pool pool) {
  // A compiler that traces these layers fuses them itself.
  if (core::is_traced(x)) {
    return run_plain_layers(op, x, layers, pool);
  }
  // The kernels cannot check that all processes together have two rows.
  const bool shares = std::ranges::any_of(layers, is_shared);
  const bool has_kernels = x.is_cuda() && x.numel() > (shares ? x.size(-1) : 0) &&
                           x.scalar_type() != at::kDouble &&
                           std::ranges::all_of(layers, suits_kernels);
  if (!has_kernels && !shares) {
    return run_plain_layers(op, x, layers, pool);
  }
  announce_updates(layers);
  Chain chain{.op = op,
              .x = x,
              .layers = layers.vec(),
              .has_kernels = has_kernels,
              .takes_max = has_kernels && pool == Pool::kMax && x.size(-2) <= kMaxActivateSlots};
  const variable_list wanting = node_arguments(op, chain.operands());
  const Tensor y = wanting.empty() || !at::GradMode::is_enabled()
                       ? chain.run_forward(/*keeps=*/false)
                       : DenseLayers::apply(at::TensorList(wanting), chain);
  return chain.takes_max ? y : pooled(y, pool);
}

}  // namespace offgrid::points::mlp
