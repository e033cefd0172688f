#include "attention/selected/gates.h"

#include <vector>

#include "attention/core/operands.h"
#include "attention/selected/gate_kernels.h"
#include "core/once_differentiable.h"

namespace offgrid::attention {
namespace {

using at::Tensor;
using core::variable_list;

constexpr std::string_view kGatedOp = "nsa_attention";

// It holds the copies to which its parameters point.
class GatedOperands {
 public:
  GatedOperands(at::TensorList branches, const Tensor& gates, const Tensor& sum)
      : held_{gates.contiguous(), addressable(sum)},
        params_{.dtype = core::kernel_dtype(sum.scalar_type()),
                .batch = sum.size(0),
                .heads = sum.size(1),
                .length = sum.size(2),
                .features = static_cast<int>(sum.size(3)),
                .count = static_cast<int>(branches.size()),
                .gates = core::input_data(held_[0]),
                .sum = tokens_of(held_[1])} {
    TORCH_INTERNAL_ASSERT(branches.size() <= GatedSumParams::kMaxBranches);
    for (size_t i = 0; i < branches.size(); ++i) {
      params_.branches[i] = tokens_of(held_.emplace_back(addressable(branches[i])));
    }
  }

  [[nodiscard]] const GatedSumParams& params() const { return params_; }

 private:
  std::vector<Tensor> held_;
  GatedSumParams params_;
};

Tensor gated_sum_forward(at::TensorList branches, const Tensor& gates) {
  core::Launch launch(kGatedOp, gates.device());
  Tensor sum = allocate_like(branches[0], branches[0].sym_size(3));
  if (sum.is_cpu()) {
    // On the CPU this is a small part of attention's time, so it has no kernel.
    sum.copy_(branches[0]).mul_(gates.narrow(3, 0, 1));
    for (int64_t i = 1; i < gates.size(3); ++i) {
      sum.addcmul_(branches[i], gates.narrow(3, i, 1));
    }
  } else if (core::has_values(sum)) {
    launch.on_cuda(GatedOperands(branches, gates, sum).params());
  }
  return sum;
}

// The gradients of the branches, and then that of the gates.
variable_list gated_sum_backward(const Tensor& dsum, at::TensorList branches, const Tensor& gates) {
  core::Launch launch(kGatedOp, gates.device());
  variable_list grads;
  for (const Tensor& branch : branches) {
    grads.push_back(allocate_like(branch, branch.sym_size(3)));
  }
  grads.push_back(core::allocate(gates.sym_sizes(), gates.scalar_type(), gates.device()));
  if (dsum.is_cpu()) {
    for (int64_t i = 0; i < gates.size(3); ++i) {
      grads[i].copy_(dsum).mul_(gates.narrow(3, i, 1));
      grads.back().select(3, i).copy_(dsum.mul(branches[i]).sum(3));
    }
  } else if (core::has_values(dsum)) {
    const GatedOperands operands(branches, gates, dsum);
    GatedSumGradientParams params{.forward = operands.params(),
                                  .dgates = core::output_data(grads.back())};
    for (size_t i = 0; i < branches.size(); ++i) {
      params.dbranches[i] = tokens_of(grads[i]);
    }
    launch.on_cuda(params);
  }
  return grads;
}

struct GatedSum : core::Function<GatedSum> {
  static Tensor forward(core::AutogradContext* context, at::TensorList branches,
                        const Tensor& gates) {
    variable_list saved = branches.vec();
    saved.push_back(gates);
    context->save_for_backward(saved);
    return core::below<gated_sum_forward>(branches, gates);
  }

  static variable_list backward(core::AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    variable_list sources = saved;
    sources.push_back(grads[0]);
    return core::once_differentiable(kGatedOp, sources, [&] {
      return core::below<gated_sum_backward>(
          grads[0], at::TensorList(saved).slice(0, saved.size() - 1), saved.back());
    });
  }
};

TORCH_LIBRARY_FRAGMENT(offgrid, library) {
  core::define<gated_sum_forward>(library, "_gated_sum(Tensor[] branches, Tensor gates) -> Tensor");
  core::define<gated_sum_backward>(
      library, "_gated_sum_backward(Tensor dsum, Tensor[] branches, Tensor gates) -> Tensor[]");
}

}  // namespace

Tensor gated_sum(at::TensorList branches, const Tensor& gates) {
  return GatedSum::apply(branches, gates);
}

}  // namespace offgrid::attention
