// Pooling of rows into groups, under PyG's parameter names.
//
// Each module's forward takes `x` [.., E, F], an `index` (a tensor in any order, an ops::IndexPlan,
// or ops::Groups::from_indptr) and an optional `dim_size` N, and returns [.., N, F].
#pragma once

#include <cstdint>
#include <optional>
#include <ostream>
#include <string>
#include <utility>
#include <vector>

#include <torch/arg.h>
#include <torch/nn/cloneable.h>
#include <torch/nn/modules/container/any_module_holder.h>
#include <torch/nn/pimpl.h>

#include "offgrid/nn/subnetwork.h"
#include "offgrid/ops/groups.h"

namespace offgrid::nn {

namespace detail {

/// Converts the arguments of a `Sequential` call to exactly (Tensor, Groups, optional<int64_t>).
std::vector<torch::nn::AnyValue> pooling_arguments(std::vector<torch::nn::AnyValue> arguments);

/// Lets `Sequential` and `AnyModule` call a pooling module with what its forward accepts.
template <class Derived>
class PoolingModule : public torch::nn::Cloneable<Derived> {
 protected:
  template <class ModuleType, class... ArgumentTypes>
  friend struct torch::nn::AnyModuleHolder;

  bool _forward_has_default_args() override { return true; }
  unsigned int _forward_num_required_args() override { return 2; }
  std::vector<torch::nn::AnyValue> _forward_populate_default_args(
      std::vector<torch::nn::AnyValue>&& arguments) override {
    return pooling_arguments(std::move(arguments));
  }

 private:
  friend Derived;
  PoolingModule() = default;
};

}  // namespace detail

/// For ScatterPool.
struct ScatterPoolOptions {
  explicit ScatterPoolOptions(std::string reduce = "sum") : reduce_(std::move(reduce)) {}
  /// Any name that ops::scatter takes.
  TORCH_ARG(std::string, reduce);
  /// The axis of the rows.
  TORCH_ARG(int64_t, dim) = -2;
};

/// ops::scatter as a module without parameters.
///
///     ScatterPool pool(ScatterPoolOptions("max"));
///     at::Tensor per_graph = pool(x, batch, graph_count);
class ScatterPoolImpl : public detail::PoolingModule<ScatterPoolImpl> {
 public:
  explicit ScatterPoolImpl(ScatterPoolOptions options_ = ScatterPoolOptions());
  /// The arguments are those of ScatterPoolOptions.
  explicit ScatterPoolImpl(std::string reduce, int64_t dim = -2);

  /// Reduces the rows of `x` along `dim` to `dim_size` groups, by default max(index) + 1.
  at::Tensor forward(const at::Tensor& x, const ops::Groups& index,
                     std::optional<int64_t> dim_size = std::nullopt);
  void reset() override;
  void pretty_print(std::ostream& stream) const override;

  ScatterPoolOptions options;
};
TORCH_MODULE(ScatterPool);

/// The sum of softmax(gate_nn(x)) * nn(x) over each group. The gate's output is 1 wide or as wide
/// as nn's. Parameters: `gate_nn.*`, `nn.*`.
///
///     AttentionalAggregation pool(torch::nn::Linear(64, 1));
class AttentionalAggregationImpl : public detail::PoolingModule<AttentionalAggregationImpl> {
 public:
  /// Without `nn_`, the rows are summed as they are.
  explicit AttentionalAggregationImpl(Subnetwork gate_nn_, Subnetwork nn_ = {});

  /// [.., E, F] gives [.., N, the width of nn(x)].
  at::Tensor forward(const at::Tensor& x, const ops::Groups& index,
                     std::optional<int64_t> dim_size = std::nullopt);
  void reset() override;
  void pretty_print(std::ostream& stream) const override;

  /// @{
  /// Both are shared with the caller. `nn` may be empty.
  Subnetwork gate_nn;
  Subnetwork nn;
  /// @}

 private:
  void register_subnetworks();
};
TORCH_MODULE(AttentionalAggregation);

/// For SoftmaxAggregation.
struct SoftmaxAggregationOptions {
  /// The inverse temperature.
  TORCH_ARG(double, t) = 1.0;
  /// Makes `t` a parameter of shape [channels].
  TORCH_ARG(bool, learn) = false;
  /// Holds the softmax constant in the backward pass. Not with `learn`.
  TORCH_ARG(bool, semi_grad) = false;
  /// 1, or with `learn` the width of x.
  TORCH_ARG(int64_t, channels) = 1;
};

/// The sum of softmax(t * x) * x over each group, channel by channel.
///
///     SoftmaxAggregation pool(SoftmaxAggregationOptions().learn(true).channels(64));
class SoftmaxAggregationImpl : public detail::PoolingModule<SoftmaxAggregationImpl> {
 public:
  explicit SoftmaxAggregationImpl(SoftmaxAggregationOptions options_ = {});

  /// [.., E, F] gives [.., N, F].
  at::Tensor forward(const at::Tensor& x, const ops::Groups& index,
                     std::optional<int64_t> dim_size = std::nullopt);
  void reset() override;
  void pretty_print(std::ostream& stream) const override;

  SoftmaxAggregationOptions options;
  at::Tensor t;  ///< undefined unless learned
};
TORCH_MODULE(SoftmaxAggregation);

/// @{
/// Pools the nodes `x` [.., E, F] into `size` graphs, [.., size, F]; a 1-D x gives [size]. `batch`
/// names each node's graph, in any order. Without it, all nodes form one graph.
at::Tensor global_add_pool(const at::Tensor& x, const std::optional<ops::Groups>& batch = {},
                           std::optional<int64_t> size = std::nullopt);
at::Tensor global_mean_pool(const at::Tensor& x, const std::optional<ops::Groups>& batch = {},
                            std::optional<int64_t> size = std::nullopt);
at::Tensor global_max_pool(const at::Tensor& x, const std::optional<ops::Groups>& batch = {},
                           std::optional<int64_t> size = std::nullopt);
/// @}

}  // namespace offgrid::nn
