// Makes the planned DISCO ops callable by name. Such a call describes its plan, which is looked up
// only when a kernel is to run. So a traced model may leave even the grids' sizes open.
#include <bit>
#include <string>
#include <tuple>
#include <vector>

#include <ATen/ops/empty.h>

#include "offgrid/ops/disco.h"

#include "core/checks.h"
#include "sphere/convolution.h"
#include "sphere/grid.h"
#include "sphere/linear_map.h"
#include "sphere/plan_cache.h"

namespace offgrid::sphere {
namespace {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Words = std::vector<std::string>;

ops::KernelShape kernel_shape_of(at::IntArrayRef numbers) {
  return numbers.size() == 1 ? ops::KernelShape(numbers[0])
                             : ops::KernelShape(numbers.at(0), numbers.at(1));
}

// The arguments of DiscoPlan::shared. They come last in each primitive's schema.
struct Description {
  static constexpr std::string_view kSchema =
      "SymInt[] shapes, str[] words, int[] kernel_shape, float? theta_cutoff, bool transposes";

  std::vector<SymInt> shapes;  // nlat and nlon of the input, then of the output
  Words words;                 // the input's grid, the output's, the basis and its normalisation
  std::vector<int64_t> kernel_shape;
  std::optional<double> cutoff;
  bool transposes;

  template <auto kPrimitive, class... Args>
  [[nodiscard]] auto call(const Args&... args) const {
    return core::below<kPrimitive>(args..., shapes, words, kernel_shape, cutoff, transposes);
  }

  [[nodiscard]] int64_t kernels() const {
    return ops::filter_basis(words.at(2), kernel_shape_of(kernel_shape))->size();
  }

  [[nodiscard]] Direction direction(at::Device device) const {
    const std::vector<int64_t> sizes = C10_AS_INTARRAYREF_SLOW(shapes).vec();
    // A cutoff counts by its bits, since a NaN would equal no key.
    const std::tuple key(sizes, words, kernel_shape, cutoff.has_value(),
                         std::bit_cast<uint64_t>(cutoff.value_or(0)), transposes);
    const ops::DiscoPlan plan = cached_plan(key, device, [&] {
      return ops::DiscoPlan::shared(
          {sizes.at(0), sizes.at(1), words.at(0)}, {sizes.at(2), sizes.at(3), words.at(1)},
          words.at(2), kernel_shape_of(kernel_shape),
          {.basis_norm_mode = words.at(3), .theta_cutoff = cutoff, .transpose = transposes});
    });
    return {.filters = plan.filters(), .transposes = transposes};
  }
};

// Lets `kHost`, which takes a Description first, be a primitive.
template <auto kHost>
struct Described;

template <class Returned, class... Args, Returned (*kHost)(const Description&, Args...)>
struct Described<kHost> {
  static Returned host(Args... args, core::SizesRef shapes, const Words& words,
                       at::IntArrayRef kernel_shape, std::optional<double> cutoff,
                       bool transposes) {
    return kHost({shapes.vec(), words, kernel_shape.vec(), cutoff, transposes}, args...);
  }
};

std::string_view convolution_name(bool transposes) {
  return transposes ? "disco_conv_transpose" : "disco_conv";
}

std::string_view contraction_name(bool transposes) {
  return transposes ? "disco_contract_transpose" : "disco_contract";
}

Convolution planned(const Description& plan, const Tensor& x, at::ScalarType dtype,
                    at::MemoryFormat format) {
  return {.op = convolution_name(plan.transposes),
          .direction = plan.direction(x.device()),
          .dtype = dtype,
          .format = format};
}

at::MemoryFormat format_of(bool is_channels_last) {
  return is_channels_last ? at::MemoryFormat::ChannelsLast : at::MemoryFormat::Contiguous;
}

void check_input_grid(std::string_view op, const Tensor& x, const SymInt& rows,
                      const SymInt& columns) {
  TORCH_CHECK(
      x.dim() >= 4 && core::agree(x.sym_size(-2), rows) && core::agree(x.sym_size(-1), columns), op,
      ": a field of shape ", x.sym_sizes(), " does not lie on a grid of ", rows, " x ", columns);
}

Tensor described_forward(const Description& plan, const Tensor& x, const Tensor& weight,
                         const OptionalTensor& bias, int64_t number, bool is_channels_last) {
  const at::ScalarType dtype = core::numbered_dtype(number);
  check_input_grid(convolution_name(plan.transposes), x, plan.shapes.at(0), plan.shapes.at(1));
  if (x.is_meta()) {
    return at::empty_symint(
        {x.sym_size(0), weight.sym_size(0), plan.shapes.at(2), plan.shapes.at(3)},
        x.options().dtype(dtype), format_of(is_channels_last));
  }
  return planned(plan, x, dtype, format_of(is_channels_last)).forward(x, weight, bias);
}

// A gradient that is not asked for is empty.
std::tuple<Tensor, Tensor> described_backward(const Description& plan, const Tensor& x,
                                              const Tensor& weight, const Tensor& grad,
                                              bool is_channels_last, bool for_x, bool for_weight) {
  check_input_grid(convolution_name(plan.transposes), grad, plan.shapes.at(2), plan.shapes.at(3));
  const at::MemoryFormat format = format_of(is_channels_last);
  const core::variable_list found =
      x.is_meta() ? core::variable_list{at::empty_symint(x.sym_sizes(), x.options(), format),
                                        at::empty_symint(weight.sym_sizes(), weight.options())}
                  : planned(plan, x, grad.scalar_type(), format)
                        .gradients(x, weight, grad, for_x, for_weight);
  return {for_x ? found[0] : x.new_empty({0}),
          for_weight ? found[1].to(weight.scalar_type()).contiguous() : weight.new_empty({0})};
}

Tensor described_contraction(const Description& plan, const Tensor& x, bool is_adjoint) {
  const std::string_view op = contraction_name(plan.transposes);
  const size_t source = is_adjoint ? 2 : 0;
  check_input_grid(op, x, plan.shapes.at(source), plan.shapes.at(source + 1));
  const bool expands = plan.transposes == is_adjoint;
  if (x.is_meta()) {
    core::Sizes sizes{x.sym_size(0), x.sym_size(1), plan.shapes.at(2 - source),
                      plan.shapes.at(3 - source)};
    if (expands) {
      sizes.insert(sizes.begin() + 2, plan.kernels());
    }
    return core::allocate(sizes, x.scalar_type(), x.device());
  }
  const Direction direction = plan.direction(x.device());
  return run_contraction(
      op, {.direction = is_adjoint ? direction.adjoint() : direction, .expands = expands}, x);
}

constexpr auto kForward = Described<described_forward>::host;
constexpr auto kBackward = Described<described_backward>::host;
constexpr auto kContraction = Described<described_contraction>::host;

// A Convolution whose kernels are reached through the dispatcher.
struct DescribedConvolution {
  Description plan;
  at::ScalarType dtype;
  bool is_channels_last;

  [[nodiscard]] Tensor forward(const Tensor& x, const Tensor& weight,
                               const OptionalTensor& bias) const {
    return plan.call<kForward>(x, weight, bias, core::dtype_number(dtype), is_channels_last);
  }

  [[nodiscard]] core::variable_list gradients(const Tensor& x, const Tensor& weight,
                                              const Tensor& grad, bool for_x,
                                              bool for_weight) const {
    const auto [of_x, of_weight] =
        plan.call<kBackward>(x, weight, grad, is_channels_last, for_x, for_weight);
    return {for_x ? of_x : Tensor(), for_weight ? of_weight : Tensor()};
  }

  [[nodiscard]] core::variable_list composed_gradients(const Tensor& x, const Tensor& weight,
                                                       const Tensor& grad) const {
    TORCH_CHECK(!core::is_traced(x) || x.is_meta(), convolution_name(plan.transposes),
                ": a second derivative cannot be traced");
    return planned(plan, x, dtype, format_of(is_channels_last)).composed_gradients(x, weight, grad);
  }
};

Tensor convolve_by_name(const Description& plan, const Tensor& x, const Tensor& weight,
                        const OptionalTensor& bias) {
  const Tensor offsets = bias.value_or(Tensor());
  return Convolve<DescribedConvolution>::apply(
      x, weight, core::if_defined(offsets),
      DescribedConvolution{
          .plan = plan,
          .dtype = check_convolution(convolution_name(plan.transposes), plan.kernels(), x, weight,
                                     offsets),
          .is_channels_last = x.suggest_memory_format() == at::MemoryFormat::ChannelsLast});
}

Tensor contract_by_name(const Description& plan, const Tensor& inp) {
  const std::string_view op = contraction_name(plan.transposes);
  core::check_floating(op, "inp", inp);
  if (plan.transposes) {
    core::check_shape(op, "inp", inp, {-1, -1, plan.kernels(), -1, -1}, "[B, C, K, Hc, Wc]");
  } else {
    core::check_shape(op, "inp", inp, {-1, -1, -1, -1}, "[B, C, Hf, Wf]");
  }
  const LinearMap::Run run = [=](const Tensor& x, bool is_adjoint) {
    return plan.call<kContraction>(x, is_adjoint);
  };
  return LinearMap::apply(inp, run, false);
}

// Defines op(field, the other tensors, the plan's description).
template <class... Others>
void define_described(torch::Library& library, std::string_view op, std::string_view head,
                      bool transposes,
                      Tensor (*run)(const Description&, const Tensor&, Others...)) {
  core::define_composite(
      library,
      c10::str(
          op, head,
          ", SymInt[2] out_shape, int[1] kernel_shape, str basis_type='piecewise linear', "
          "str basis_norm_mode='nodal', str grid_in='equiangular', str grid_out='equiangular', "
          "float? theta_cutoff=None) -> Tensor"),
      [=](const Tensor& x, Others... others, core::SizesRef out_shape, at::IntArrayRef kernel_shape,
          std::string_view basis_type, std::string_view basis_norm_mode, std::string_view grid_in,
          std::string_view grid_out, std::optional<double> theta_cutoff) {
        TORCH_CHECK(kernel_shape.size() == 1 || kernel_shape.size() == 2, op,
                    ": kernel_shape must be one number or two, but is ", kernel_shape);
        return run({.shapes = field_and_target_shapes(op, x, out_shape),
                    .words = {std::string(grid_in), std::string(grid_out), std::string(basis_type),
                              std::string(basis_norm_mode)},
                    .kernel_shape = kernel_shape.vec(),
                    .cutoff = theta_cutoff,
                    .transposes = transposes},
                   x, others...);
      });
}

TORCH_LIBRARY_FRAGMENT(offgrid, library) {
  core::define<kForward>(library,
                         c10::str("_disco_conv(Tensor x, Tensor weight, Tensor? bias, int dtype, "
                                  "bool is_channels_last, ",
                                  Description::kSchema, ") -> Tensor"));
  core::define<kBackward>(library,
                          c10::str("_disco_conv_backward(Tensor x, Tensor weight, Tensor grad, "
                                   "bool is_channels_last, bool for_x, bool for_weight, ",
                                   Description::kSchema, ") -> (Tensor, Tensor)"));
  core::define<kContraction>(library, c10::str("_disco_contract(Tensor x, bool is_adjoint, ",
                                               Description::kSchema, ") -> Tensor"));
  for (const bool transposes : {false, true}) {
    define_described(library, convolution_name(transposes),
                     "(Tensor x, Tensor weight, Tensor? bias", transposes, convolve_by_name);
    define_described(library, contraction_name(transposes), ".plan(Tensor inp", transposes,
                     contract_by_name);
  }
}

}  // namespace
}  // namespace offgrid::sphere
