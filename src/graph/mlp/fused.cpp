// The fused kernels behind autograd. The node keeps only its inputs.
#include "graph/fused.h"

#include <algorithm>
#include <limits>

#include <ATen/ATen.h>

#include "core/precision.h"
#include "core/saved.h"
#include "core/unfused.h"
#include "graph/mlp/call.h"
#include "graph/mlp/kernels.h"
#include "graph/pack_launches.h"

namespace offgrid::graph {
namespace {

using at::Tensor;
using core::AutogradContext;
using core::variable_list;

enum MlpOperand : uint8_t { kInput, kWeights, kVectors, kSourceTerms, kTargetTerms };

// `call` has its options and its graph, and `in` its tensors.
FusedMlpParams describe_mlp(const MlpCall& call, const variable_list& in) {
  return {.dtype = core::kernel_dtype(in[kWeights].scalar_type()),
          .is_wide = in[kInput].scalar_type() == at::kFloat,
          .is_silu = call.mlp.activation == "silu",
          .adds_input = call.mlp.adds_input,
          .width = static_cast<int>(in[kInput].size(1)),
          .layers = static_cast<int>(in[kWeights].size(0)),
          .eps = static_cast<float>(call.mlp.eps),
          .rows = in[kInput].size(0),
          .x = core::input_data(in[kInput]),
          .weights = core::input_data(in[kWeights]),
          .vectors = input_as<float>(in[kVectors]),
          .sources = core::input_data(in[kSourceTerms]),
          .targets = core::input_data(in[kTargetTerms]),
          .ends = call.graph.has_value() ? call.graph->ends() : EdgeEnds{}};
}

// In float32, whatever autocast says.
Tensor unfused_mlp(MlpCall call, const variable_list& in) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const auto wide = [&](int i) { return in[i].defined() ? in[i].to(at::kFloat) : Tensor(); };
  call.x = wide(kInput);
  call.sources = wide(kSourceTerms);
  call.targets = wide(kTargetTerms);
  call.mlp.weights = wide(kWeights).unbind();
  call.mlp.biases = in[kVectors].slice(0, 0, -2).unbind();
  call.mlp.norm_weight = in[kVectors][-2];
  call.mlp.norm_bias = in[kVectors][-1];
  return run_by_layer(call).to(in[kInput].scalar_type());
}

// The gradients of x, the weights and the vectors, and that of the first layer's result. The rows
// go in chunks, which bounds the memory for the factors of the weights' gradients.
variable_list fused_mlp_gradients(const MlpCall& call, const variable_list& in, const Tensor& dy,
                                  bool for_weights) {
  constexpr int64_t kChunkRows = 135'168;  // whole rounds of the warps on 132 multiprocessors
  const FusedMlpParams params = describe_mlp(call, in);
  const at::ScalarType dtype = in[kWeights].scalar_type();
  const int64_t width = params.width;
  const Tensor dx = core::allocate(dy.sym_sizes(), dy.scalar_type(), dy.device());
  const Tensor of_first = core::allocate(dy.sym_sizes(), dtype, dy.device());
  const Tensor of_vectors = in[kVectors].new_zeros(
      {std::min<int64_t>(
           kernel::ceil_div<int64_t>(params.rows, kMlpGroupRows) * (kMlpGroupRows / kMlpWarpRows),
           kMaxMlpWarps),
       params.layers + 2, width});
  const Tensor of_weights = in[kVectors].new_zeros({params.layers, width, width});
  const auto add_product = [&](int64_t layer, const Tensor& of_result, const Tensor& input) {
    if (Tensor sum = of_weights[layer]; for_weights) {
      at::addmm_out(sum, sum, of_result.t(), input.to(dtype), at::kFloat);
    }
  };
  for (int64_t first = 0; first < params.rows; first += kChunkRows) {
    const int64_t count = std::min(kChunkRows, params.rows - first);
    const Tensor of_later = core::allocate({params.layers - 1, count, width}, dtype, dy.device());
    const Tensor hidden = core::allocate(of_later.sym_sizes(), dtype, dy.device());
    core::Launch(call.op, dy.device())
        .on_cuda(FusedMlpGradientParams{params, first, count, core::input_data(dy),
                                        core::output_data(dx), core::output_data(of_first),
                                        core::output_data(of_later), core::output_data(hidden),
                                        core::output_as<float>(of_vectors)});
    for (int64_t layer = 1; layer < params.layers; ++layer) {
      add_product(layer, of_later[layer - 1], hidden[layer - 1]);
    }
  }
  add_product(0, of_first, in[kInput]);
  return {dx, for_weights ? of_weights : Tensor(), of_vectors.sum(0), of_first};
}

struct FusedNormedMlp : core::Function<FusedNormedMlp> {
  using Maybe = const std::optional<Tensor>&;

  static Tensor forward(AutogradContext* context, const Tensor& x, const Tensor& weights,
                        const Tensor& vectors, Maybe sources, Maybe targets, const MlpCall& call) {
    const variable_list in{x, weights, vectors, sources.value_or(Tensor()),
                           targets.value_or(Tensor())};
    core::Launch launch(call.op, x.device());
    Tensor y = core::allocate(x.sym_sizes(), x.scalar_type(), x.device());
    FusedMlpParams params = describe_mlp(call, in);
    params.y = core::output_data(y);
    launch.on_cuda(params);
    core::Saved<MlpCall>::put(context, call);
    context->save_for_backward(in);
    return y;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const MlpCall& call = core::Saved<MlpCall>::get(context);
    const variable_list saved = context->get_saved_variables();
    variable_list gradients;
    if (at::GradMode::is_enabled()) {
      gradients = core::unfused_gradients(
          saved, grads[0], [&](const variable_list& in) { return unfused_mlp(call, in); });
    } else {
      gradients = fused_mlp_gradients(call, saved, aligned_rows(grads[0]),
                                      context->needs_input_grad(kWeights));
      const Tensor of_first = std::exchange(gradients[kSourceTerms], Tensor());
      if (call.graph.has_value()) {
        // Sorted rows borrow more scratch memory, so they go while there is one result less.
        gradients.push_back(segment::reduce(of_first, call.graph->by_target.by_offsets()).values);
        gradients[kSourceTerms] =
            segment::reduce(of_first, call.graph->by_source.by_offsets()).values;
      } else if (saved[kSourceTerms].defined()) {
        gradients[kSourceTerms] = of_first;
      }
    }
    gradients.resize(saved.size() + 1);
    return gradients;
  }
};

}  // namespace

bool can_fuse(const MlpCall& call) {
  const std::vector<Tensor>& weights = call.mlp.weights;
  if (!suits_fused_kernels({call.x, call.sources, call.targets}) || !suits_fused_kernels(weights) ||
      at::elementSize(core::autocast_dtype(call.x)) != 2) {
    return false;
  }
  const int64_t width = call.x.size(1);
  return call.x.size(0) <= std::numeric_limits<int>::max() &&
         fits_fused_mlp(width, std::ssize(weights)) &&
         std::ranges::all_of(weights,
                             [&](const Tensor& weight) { return weight.size(0) == width; });
}

Tensor run_fused(const MlpCall& call) {
  const ops::NormedMlp& mlp = call.mlp;
  const at::ScalarType dtype = core::autocast_dtype(call.x);
  // LayerNorm's result is float32 under autocast.
  const Tensor x = at::autocast::is_autocast_enabled(at::kCUDA) ? call.x.to(at::kFloat) : call.x;
  variable_list vectors = mlp.biases;
  vectors.insert(vectors.end(), {mlp.norm_weight, mlp.norm_bias});
  const auto addend = [&](const Tensor& rows) {
    return rows.defined() ? std::optional(aligned_rows(rows.to(dtype))) : std::nullopt;
  };
  return FusedNormedMlp::apply(
      aligned_rows(x), at::stack(mlp.weights).to(dtype).contiguous(),
      at::stack(vectors).to(at::kFloat).contiguous(), addend(call.sources), addend(call.targets),
      MlpCall{.op = call.op,
              .mlp = {.activation = mlp.activation, .eps = mlp.eps, .adds_input = mlp.adds_input},
              .graph = call.graph.has_value() ? std::optional(graph_for(call.op, *call.graph, x))
                                              : std::nullopt});
}

}  // namespace offgrid::graph
