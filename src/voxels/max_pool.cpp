#include <tuple>

#include "core/once_differentiable.h"
#include "core/precision.h"
#include "core/saved.h"
#include "voxels/conv_kernels.h"
#include "voxels/sites.h"

namespace offgrid::voxels {
namespace {

using at::Tensor;
using core::AutogradContext;
using core::variable_list;
using kernel::ForEach;

constexpr std::string_view kPoolOp = "sparse_max_pool";

// Calls body(A{}, values, result), where both tensors have the type A of the sums of `given`.
template <class Body>
Tensor in_sum_dtype(const Tensor& given, const Tensor& targets, const Body& body) {
  const at::ScalarType dtype = core::sum_dtype(given.scalar_type());
  const Tensor result =
      core::allocate({targets.sym_numel(), given.sym_size(1)},
                     given.is_meta() ? given.scalar_type() : dtype, given.device());
  if (core::has_values(result)) {
    const Tensor values = given.to(dtype).contiguous();
    if (dtype == at::kDouble) {
      body(double{}, values, result);
    } else {
      body(float{}, values, result);
    }
  }
  return result.to(given.scalar_type());
}

std::tuple<Tensor, Tensor> launch_pool(const Tensor& x, const Tensor& targets,
                                       const Tensor& sources, const Tensor& masks,
                                       bool is_mirrored) {
  core::Launch launch(kPoolOp, x.device());  // NOLINT(misc-const-correctness): called below
  const Tensor winners = core::allocate({targets.sym_numel(), x.sym_size(1)}, at::kInt, x.device());
  const Tensor pooled =
      in_sum_dtype(x, targets, [&]<class A>(A, const Tensor& values, const Tensor& out) {
        launch(ForEach<MaxPool<A>>{out.numel(),
                                   {.table = Table{targets, sources, masks, is_mirrored}.view(x),
                                    .channels = x.size(1),
                                    .x = values.const_data_ptr<A>(),
                                    .out = core::output_as<A>(out),
                                    .winners = core::output_as<int>(winners)},
                                   sources.size(0)});
      });
  return {pooled, winners};
}

Tensor launch_pool_gradient(const Tensor& dy, const Tensor& winners, const Tensor& targets,
                            const Tensor& sources, const Tensor& masks) {
  core::Launch launch(kPoolOp, dy.device());  // NOLINT(misc-const-correctness): called below
  return in_sum_dtype(dy, targets, [&]<class A>(A, const Tensor& values, const Tensor& dx) {
    launch(ForEach<MaxPoolGradient<A>>{dx.numel(),
                                       {.table = Table{targets, sources, masks}.view(dy),
                                        .channels = dy.size(1),
                                        .dy = values.const_data_ptr<A>(),
                                        .winners = winners.const_data_ptr<int>(),
                                        .dx = core::output_as<A>(dx)},
                                       sources.size(0)});
  });
}

struct SparseMaxPool : core::Function<SparseMaxPool> {
  static Tensor forward(AutogradContext* context, const Tensor& x, const Tables& tables) {
    const Table& table = tables.forward;
    const auto [pooled, winners] =
        core::below<launch_pool>(x, table.targets, table.sources, table.masks, table.is_mirrored);
    context->save_for_backward({winners});
    core::Saved<Table>::put(context, tables.backward);
    return pooled;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const Table& table = core::Saved<Table>::get(context);
    return core::once_differentiable(kPoolOp, grads, [&] {
      return variable_list{
          core::below<launch_pool_gradient>(grads[0], context->get_saved_variables()[0],
                                            table.targets, table.sources, table.masks),
          Tensor()};
    });
  }
};

Tensor max_pool(const Tensor& features, const Tables& tables) {
  check_features(kPoolOp, features, tables);
  return SparseMaxPool::apply(features, tables);
}

TORCH_LIBRARY_FRAGMENT(offgrid, library) {
  core::define<launch_pool>(
      library,
      "_sparse_max_pool(Tensor x, Tensor targets, Tensor sources, Tensor masks, "
      "bool is_mirrored) -> (Tensor, Tensor)");
  core::define<launch_pool_gradient>(library,
                                     "_sparse_max_pool_backward(Tensor dy, Tensor winners, "
                                     "Tensor targets, Tensor sources, Tensor masks) -> Tensor");
  core::define_composite(library, "sparse_max_pool(Tensor features, Tensor[] map) -> Tensor",
                         [](const Tensor& features, at::TensorList map) {
                           return max_pool(features,
                                           tables_of_tensors(kPoolOp, map, /*inverse=*/false));
                         });
}

}  // namespace
}  // namespace offgrid::voxels

namespace offgrid::ops {

SparseTensor sparse_max_pool(const SparseTensor& x, const KernelMap& map) {
  return {voxels::max_pool(x.features, voxels::checked_tables(voxels::kPoolOp, x, map)),
          map.output()};
}

}  // namespace offgrid::ops
