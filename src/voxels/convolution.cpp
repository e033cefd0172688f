// Sparse convolution and its weight gradient. The derivatives of each are calls of the two.
#include <optional>

#include <ATen/ops/constant_pad_nd.h>

#include "core/checks.h"
#include "core/op.h"
#include "core/precision.h"
#include "core/saved.h"
#include "voxels/conv_kernels.h"
#include "voxels/sites.h"

namespace offgrid::voxels {
namespace {

using at::Tensor;
using core::AutogradContext;
using core::variable_list;

constexpr std::string_view kConvOp = "sparse_conv";

// The CPU has no arithmetic in 16 bits.
at::ScalarType working_dtype(const Tensor& features) {
  return features.is_cpu() ? core::sum_dtype(features.scalar_type()) : features.scalar_type();
}

// Features as the kernels read them, which they mostly are.
struct ReadableRows {
  explicit ReadableRows(const Tensor& features)
      : tensor(features.to(working_dtype(features))), channels(static_cast<int>(features.size(1))) {
    const int64_t vector = features.is_cuda() ? kRowVector : 1;
    if (const int64_t missing = -channels & (vector - 1); missing > 0) {
      tensor = at::constant_pad_nd(tensor, {0, missing});
    }
    if (tensor.stride(1) != 1 || tensor.stride(0) > kMaxRowStride ||
        tensor.stride(0) % vector != 0 || (features.is_cuda() && !core::vector_aligned(tensor))) {
      tensor = tensor.clone(at::MemoryFormat::Contiguous);
    }
  }

  [[nodiscard]] Rows rows() const {
    return {.data = core::input_data(tensor),
            .stride = static_cast<int>(tensor.stride(0)),
            .channels = channels};
  }

  Tensor tensor;
  int channels;
};

// `weight` is [Cout, offsets, Cin]. It and the bias have the dtype of `x`, or that of its sums.
Tensor launch_conv(const Tensor& x, const Tensor& weight, const std::optional<Tensor>& bias,
                   const Tensor& targets, const Tensor& sources, const Tensor& masks,
                   bool is_mirrored) {
  core::Launch launch(kConvOp, x.device());
  const at::ScalarType dtype = working_dtype(x);
  const Tensor out = core::allocate({targets.sym_numel(), weight.sym_size(0)},
                                    x.is_meta() ? x.scalar_type() : dtype, x.device());
  if (core::has_values(out)) {
    const ReadableRows in(x);
    const Tensor filters = x.is_cpu() ? weight.to(dtype) : weight;
    const Tensor shift = bias.has_value() ? bias->to(filters.scalar_type()).contiguous() : Tensor();
    launch(ConvParams{.arithmetic = core::arithmetic_for(dtype),
                      .table = Table{targets, sources, masks, is_mirrored}.view(x),
                      .x = in.rows(),
                      .weight_dtype = core::kernel_dtype(filters.scalar_type()),
                      .weight = core::input_data(filters),
                      .weight_strides = {filters.stride(0), filters.stride(1), filters.stride(2)},
                      .bias = core::input_data(shift),
                      .out_channels = static_cast<int>(out.size(1)),
                      .out = core::output_data(out)});
  }
  return out.to(x.scalar_type());
}

Tensor launch_weight_gradient(const Tensor& x, const Tensor& dy, const Tensor& targets,
                              const Tensor& sources, const Tensor& masks, bool is_mirrored,
                              int64_t dtype_number) {
  core::Launch launch(kConvOp, x.device());
  const at::ScalarType wanted = core::numbered_dtype(dtype_number);
  const Tensor out = core::allocate({dy.sym_size(1), sources.sym_size(0), x.sym_size(1)},
                                    x.is_cpu() ? working_dtype(x) : wanted, x.device());
  if (core::has_values(out) && dy.numel() == 0) {
    out.zero_();
  } else if (core::has_values(out)) {
    const ReadableRows of_x(x);
    const ReadableRows of_dy(dy);
    launch(WeightGradientParams{.arithmetic = core::arithmetic_for(working_dtype(x)),
                                .table = Table{targets, sources, masks, is_mirrored}.view(x),
                                .x = of_x.rows(),
                                .dy = of_dy.rows(),
                                .weight_dtype = core::kernel_dtype(out.scalar_type()),
                                .out = core::output_data(out)});
  }
  return out.to(wanted);
}

struct Convolve : core::Function<Convolve> {
  // `weight` is [Cout, ..., Cin].
  static Tensor forward(AutogradContext* context, const Tensor& x, const Tensor& weight,
                        const std::optional<Tensor>& bias, const Tables& tables) {
    context->save_for_backward({x, weight});
    context->saved_data["has_bias"] = bias.has_value();
    core::Saved<Tables>::put(context, tables);
    const Table& table = tables.forward;
    return core::below<launch_conv>(x, weight.flatten(1, -2), bias, table.targets, table.sources,
                                    table.masks, table.is_mirrored);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads);
};

struct WeightGradient : core::Function<WeightGradient> {
  static Tensor compute(const Tensor& x, const Tensor& dy, const Table& table,
                        at::ScalarType dtype) {
    return core::below<launch_weight_gradient>(x, dy, table.targets, table.sources, table.masks,
                                               table.is_mirrored, core::dtype_number(dtype));
  }

  static Tensor forward(AutogradContext* context, const Tensor& x, const Tensor& dy,
                        const Tables& tables, at::ScalarType dtype) {
    context->save_for_backward({x, dy});
    core::Saved<Tables>::put(context, tables);
    return compute(x, dy, tables.forward, dtype);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const Tables& tables = core::Saved<Tables>::get(context);
    const variable_list saved = context->get_saved_variables();
    const std::optional<Tensor> none;
    return {Convolve::apply(saved[1], grads[0].transpose(0, 2), none, tables.inverse()),
            Convolve::apply(saved[0], grads[0], none, tables), Tensor(), Tensor()};
  }
};

variable_list Convolve::backward(AutogradContext* context, const variable_list& grads) {
  const Tables& tables = core::Saved<Tables>::get(context);
  const variable_list saved = context->get_saved_variables();
  const Tensor& weight = saved[1];
  const Tensor& dy = grads[0];
  const at::ScalarType dtype = weight.scalar_type();
  // A Function costs as much as a small layer's kernel, so only a pass that is recorded uses one.
  const bool is_recorded = at::GradMode::is_enabled();
  variable_list results(4);
  if (context->needs_input_grad(0)) {
    const Tensor turned = weight.flatten(1, -2).transpose(0, 2);
    const Table& back = tables.backward;
    results[0] = is_recorded ? apply(dy, turned, std::optional<Tensor>(), tables.inverse())
                             : core::below<launch_conv>(dy, turned, std::nullopt, back.targets,
                                                        back.sources, back.masks, back.is_mirrored);
  }
  if (context->needs_input_grad(1)) {
    results[1] = (is_recorded ? WeightGradient::apply(saved[0], dy, tables, dtype)
                              : WeightGradient::compute(saved[0], dy, tables.forward, dtype))
                     .view_symint(weight.sym_sizes());
  }
  if (context->saved_data["has_bias"].toBool() && context->needs_input_grad(2)) {
    results[2] = dy.sum(0, /*keepdim=*/false, dtype);
  }
  return results;
}

Tensor convolve(const Tensor& features, const Tensor& weight,
                const std::optional<Tensor>& given_bias, const Tables& tables) {
  constexpr int64_t kMaxChannels = 1 << 16;
  const std::optional<Tensor> bias = core::if_defined(given_bias.value_or(Tensor()));
  check_features(kConvOp, features, tables);
  core::check_floating(kConvOp, "weight", weight);
  core::check_same_device(kConvOp, "weight", weight, "features", features);
  const SymInt offsets = tables.forward.sources.sym_size(0);
  const SymInt channels = features.sym_size(1);
  TORCH_CHECK(weight.dim() >= 3 && core::agree(weight.sym_size(-1), channels) &&
                  core::agree(c10::multiply_integers(weight.sym_sizes().slice(1, weight.dim() - 2)),
                              offsets),
              kConvOp, ": weight must be [Cout, *kernel_size, Cin] with ", offsets,
              " offsets and Cin = ", channels, ", but has shape ", weight.sym_sizes());
  TORCH_CHECK(!core::known_above(channels, kMaxChannels) &&
                  !core::known_above(weight.sym_size(0), kMaxChannels),
              kConvOp, ": there may be 2^16 channels, but weight has shape ", weight.sym_sizes());
  TORCH_CHECK(!core::known_above(1, channels) && !core::known_above(1, weight.sym_size(0)), kConvOp,
              ": Cin and Cout must be at least 1, but weight has shape ", weight.sym_sizes());
  const at::ScalarType dtype = core::autocast_dtype(features);
  TORCH_CHECK(core::autocast_dtype(weight) == dtype, kConvOp, ": weight is ", weight.scalar_type(),
              ", but features are ", features.scalar_type());
  if (bias.has_value()) {
    core::check_like(kConvOp, "bias", *bias, {weight.sym_size(0)}, "weight", weight);
  }
  // The kernels round float32 weights themselves, and so give a float32 gradient too.
  const at::ScalarType of_weight = weight.scalar_type() == at::kFloat ? at::kFloat : dtype;
  return Convolve::apply(features.to(dtype), weight.to(of_weight),
                         bias.has_value() ? std::optional(bias->to(of_weight)) : bias, tables);
}

TORCH_LIBRARY_FRAGMENT(offgrid, library) {
  core::define<launch_conv>(library,
                            "_sparse_conv(Tensor x, Tensor weight, Tensor? bias, Tensor targets, "
                            "Tensor sources, Tensor masks, bool is_mirrored) -> Tensor");
  core::define<launch_weight_gradient>(
      library,
      "_sparse_weight_gradient(Tensor x, Tensor dy, Tensor targets, Tensor sources, Tensor masks, "
      "bool is_mirrored, int dtype) -> Tensor");
  core::define_composite(library,
                         "sparse_conv(Tensor features, Tensor weight, Tensor? bias, Tensor[] map, "
                         "bool inverse=False) -> Tensor",
                         [](const Tensor& features, const Tensor& weight,
                            const std::optional<Tensor>& bias, at::TensorList map, bool inverse) {
                           return convolve(features, weight, bias,
                                           tables_of_tensors(kConvOp, map, inverse));
                         });
}

}  // namespace
}  // namespace offgrid::voxels

namespace offgrid::ops {

SparseTensor sparse_conv(const SparseTensor& x, const at::Tensor& weight,
                         const std::optional<at::Tensor>& bias, const KernelMap& map) {
  using voxels::kConvOp;
  const voxels::Tables& tables = voxels::checked_tables(kConvOp, x, map);
  core::check_strided(kConvOp, "weight", weight);
  const at::IntArrayRef kernel_size = map.kernel_size();
  TORCH_CHECK(weight.sizes().size() == kernel_size.size() + 2 &&
                  weight.sizes().slice(1, kernel_size.size()) == kernel_size,
              kConvOp, ": weight must be [Cout, *kernel_size, Cin] with kernel_size ", kernel_size,
              ", but has shape ", weight.sizes());
  return {voxels::convolve(x.features, weight, bias, tables), map.output()};
}

}  // namespace offgrid::ops
