#include <algorithm>
#include <cmath>
#include <type_traits>
#include <vector>

#include <ATen/ops/empty.h>
#include <ATen/ops/linear.h>
#include <c10/util/accumulate.h>

#include "offgrid/nn/sparse_conv.h"

#include "common/batch_norm.h"

namespace offgrid::nn {
namespace {

using at::Tensor;
using ops::SparseTensor;

bool are_all(const ops::PerAxis& numbers, int64_t value) {
  return std::ranges::count(numbers.values, value) == std::ssize(numbers.values);
}

bool is_pointwise(const SparseConvOptions& options) {
  return are_all(options.kernel_size(), 1) && are_all(options.stride(), 1);
}

template <class Layer>
void check_input(const Layer& layer, const SparseTensor& x) {
  const at::IntArrayRef shape = x.sites.spatial_shape();
  TORCH_CHECK(layer.weight.dim() == std::ssize(shape) + 2, Layer::kName, ": the kernel has ",
              layer.weight.dim() - 2, " axes, but the sites have the shape ", shape);
  TORCH_CHECK(x.features.defined() &&
                  x.features.sizes() == at::IntArrayRef({x.sites.rows(), layer.weight.size(-1)}),
              Layer::kName, ": features must be [", x.sites.rows(), ", ", layer.weight.size(-1),
              "], but have shape ", x.features.sizes());
}

template <class Layer>
SparseTensor pointwise(const Layer& layer, const SparseTensor& x) {
  const Tensor matrix = layer.weight.reshape({layer.weight.size(-1), layer.weight.size(0)});
  return x.with_features(at::linear(x.features, matrix.t(), layer.bias));
}

}  // namespace

template <class Derived>
SparseConvBase<Derived>::SparseConvBase(SparseConvOptions options_) : options(std::move(options_)) {
  SparseConvBase::reset();
}

template <class Derived>
void SparseConvBase<Derived>::reset() {
  constexpr const char* kLayer = Derived::kName;
  std::vector<int64_t> sizes = options.kernel_size().values;
  if (sizes.size() == 1) {
    sizes.resize(3, sizes.front());
  }
  TORCH_CHECK((sizes.size() == 2 || sizes.size() == 3) && std::ranges::min(sizes) >= 1, kLayer,
              ": kernel_size must be 1 to 3 positive numbers, but is ", at::IntArrayRef(sizes));
  TORCH_CHECK(options.in_channels() >= 1 && options.out_channels() >= 1, kLayer,
              ": in_channels and out_channels must be positive, but are ", options.in_channels(),
              " and ", options.out_channels());
  if constexpr (std::is_same_v<Derived, SubMConvImpl>) {
    TORCH_CHECK(are_all(options.stride(), 1), kLayer, ": stride must be 1, but is ",
                at::IntArrayRef(options.stride().values));
    TORCH_CHECK(c10::multiply_integers(sizes) % 2 == 1, kLayer,
                ": kernel_size must be odd, but is ", at::IntArrayRef(sizes));
  } else if constexpr (std::is_same_v<Derived, SparseConvImpl>) {
    TORCH_CHECK(!is_pointwise(options) || are_all(options.padding(), 0), kLayer,
                ": with kernel_size and stride 1, padding must be 0, but is ",
                at::IntArrayRef(options.padding().values));
  } else {
    TORCH_CHECK(!are_all(options.kernel_size(), 1), kLayer,
                ": the kernel must have more than one cell");
  }
  sizes.push_back(options.in_channels());
  const double bound = 1 / std::sqrt(static_cast<double>(c10::multiply_integers(sizes)));
  sizes.insert(sizes.begin(), options.out_channels());
  weight = this->register_parameter("weight", at::empty(sizes).uniform_(-bound, bound));
  if (options.bias()) {
    bias = this->register_parameter("bias", at::empty({sizes.front()}).uniform_(-bound, bound));
  }
}

template <class Derived>
void SparseConvBase<Derived>::pretty_print(std::ostream& stream) const {
  stream << std::boolalpha << "offgrid::nn::" << Derived::kName << "(" << options.in_channels()
         << ", " << options.out_channels()
         << ", kernel_size=" << weight.sizes().slice(1, weight.dim() - 2)
         << ", stride=" << at::IntArrayRef(options.stride().values) << ", bias=" << options.bias()
         << ")";
}

template class SparseConvBase<SubMConvImpl>;
template class SparseConvBase<SparseConvImpl>;
template class SparseConvBase<SparseInverseConvImpl>;

SparseTensor SubMConvImpl::forward(const SparseTensor& x) {
  check_input(*this, x);
  return is_pointwise(options)
             ? pointwise(*this, x)
             : ops::sparse_conv(x, weight, bias,
                                x.sites.submanifold_map(options.kernel_size(), options.dilation()));
}

SparseTensor SparseConvImpl::forward(const SparseTensor& x) {
  check_input(*this, x);
  return is_pointwise(options)
             ? pointwise(*this, x)
             : ops::sparse_conv(x, weight, bias,
                                x.sites.strided_map({.kernel_size = options.kernel_size(),
                                                     .stride = options.stride(),
                                                     .padding = options.padding(),
                                                     .dilation = options.dilation()}));
}

SparseTensor SparseInverseConvImpl::forward(const SparseTensor& x) {
  check_input(*this, x);
  const std::optional<ops::KernelMap> origin = x.sites.origin();
  TORCH_CHECK(origin.has_value(), kName,
              ": the input's sites were not made by a SparseConv or a SparseMaxPool");
  const at::IntArrayRef own = weight.sizes().slice(1, weight.dim() - 2);
  TORCH_CHECK(own == origin->kernel_size(), kName, ": kernel_size is ", own,
              ", but the layer that made the input's sites had ",
              at::IntArrayRef(origin->kernel_size()));
  return ops::sparse_conv(x, weight, bias, origin->inverse());
}

SparseTensor SparseMaxPoolImpl::forward(const SparseTensor& x) {
  return ops::sparse_max_pool(
      x, x.sites.strided_map({.kernel_size = options.kernel_size(),
                              .stride = options.stride().value_or(options.kernel_size()),
                              .padding = options.padding(),
                              .dilation = options.dilation()}));
}

void SparseMaxPoolImpl::pretty_print(std::ostream& stream) const {
  stream << "offgrid::nn::SparseMaxPool(kernel_size="
         << at::IntArrayRef(options.kernel_size().values) << ")";
}

void SparseBatchNormImpl::_check_input_dim(const Tensor& input) {
  TORCH_CHECK(input.dim() == 2 && input.size(1) == options.num_features(),
              "SparseBatchNorm: features must be [rows, ", options.num_features(),
              "], but have shape ", input.sizes());
}

Tensor SparseBatchNormImpl::normalize(const Tensor& features) {
  _check_input_dim(features);
  ops::MlpLayer layer{.activation = activation};
  use_norm(layer, *this, process_sum);
  TORCH_CHECK(features.size(0) != 1 || layer.process_sum ||
                  layer.statistics != ops::MlpLayer::Statistics::kBatch,
              "SparseBatchNorm: training needs more than one site, for a variance");
  Tensor result = ops::apply_mlp(features, layer);
  count_batch(*this);
  return result;
}

void SparseBatchNormImpl::pretty_print(std::ostream& stream) const {
  stream << "offgrid::nn::SparseBatchNorm(" << options.num_features() << ", eps=" << options.eps()
         << ", negative_slope=" << activation.negative_slope << ")";
}

}  // namespace offgrid::nn
