// Layers on sparse tensors, with spconv's weights. Each takes and returns a SparseTensor, so a
// torch::nn::Sequential can chain them:
//
//     torch::nn::Sequential unit(SubMConv(4, 16, 3), SparseBatchNorm(16, ops::Activation::relu()));
//     ops::SparseTensor y = unit->forward<ops::SparseTensor>(x);
#pragma once

#include <cstdint>
#include <optional>
#include <ostream>
#include <utility>

#include <torch/arg.h>
#include <torch/nn/cloneable.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/pimpl.h>

#include "offgrid/nn/batch_norm.h"
#include "offgrid/ops/point_mlp.h"
#include "offgrid/ops/sparse_conv.h"

namespace offgrid::nn {

/// For SubMConv, SparseConv and SparseInverseConv.
struct SparseConvOptions {
  SparseConvOptions(int64_t in_channels, int64_t out_channels, ops::PerAxis kernel_size)
      : in_channels_(in_channels),
        out_channels_(out_channels),
        kernel_size_(std::move(kernel_size)) {}

  /// @{
  /// The features of a site, before and after.
  TORCH_ARG(int64_t, in_channels);
  TORCH_ARG(int64_t, out_channels);
  /// @}
  /// One number stands for three axes. For two, give both.
  TORCH_ARG(ops::PerAxis, kernel_size);
  /// @{
  /// SubMConv's stride must be 1, and it ignores the padding. SparseInverseConv ignores all three.
  TORCH_ARG(ops::PerAxis, stride) = 1;
  TORCH_ARG(ops::PerAxis, padding) = 0;
  TORCH_ARG(ops::PerAxis, dilation) = 1;
  /// @}
  /// Add a learned one at each output site.
  TORCH_ARG(bool, bias) = true;
};

/// What the three convolutions share. State: `weight` [Cout, *kernel_size, Cin] and `bias` [Cout].
///
/// As in spconv, a kernel of one cell with a stride of 1 reads the weight's memory as a row-major
/// [Cin, Cout] matrix, despite its shape.
template <class Derived>
class SparseConvBase : public torch::nn::Cloneable<Derived> {
 public:
  /// With the default options.
  SparseConvBase(int64_t in_channels, int64_t out_channels, ops::PerAxis kernel_size)
      : SparseConvBase(SparseConvOptions(in_channels, out_channels, std::move(kernel_size))) {}
  explicit SparseConvBase(SparseConvOptions options_);

  void reset() override;
  void pretty_print(std::ostream& stream) const override;

  SparseConvOptions options;
  at::Tensor weight;  ///< [Cout, *kernel_size, Cin]
  at::Tensor bias;    ///< [Cout], or undefined
};

/// Returns the input's sites, in their order. Kernel sizes must be odd.
class SubMConvImpl : public SparseConvBase<SubMConvImpl> {
 public:
  static constexpr const char* kName = "SubMConv";  ///< for messages
  using SparseConvBase::SparseConvBase;

  /// The features go from [V, in_channels] to [V, out_channels].
  ops::SparseTensor forward(const ops::SparseTensor& x);
};
TORCH_MODULE(SubMConv);

/// Returns every site that reads at least one input, in raster order. A kernel of one cell with a
/// stride of 1 keeps the input's sites and order instead, and takes no padding.
class SparseConvImpl : public SparseConvBase<SparseConvImpl> {
 public:
  static constexpr const char* kName = "SparseConv";  ///< for messages
  using SparseConvBase::SparseConvBase;

  /// Unless the sites remember the map, this waits for the device.
  ops::SparseTensor forward(const ops::SparseTensor& x);
};
TORCH_MODULE(SparseConv);

/// Returns to the input sites of the SparseConv or SparseMaxPool that made the sites of `x`, which
/// must have had the same kernel size, of more than one cell.
class SparseInverseConvImpl : public SparseConvBase<SparseInverseConvImpl> {
 public:
  static constexpr const char* kName = "SparseInverseConv";  ///< for messages
  using SparseConvBase::SparseConvBase;

  /// The result lies on the earlier layer's own sites, so its features line up with that input's.
  ops::SparseTensor forward(const ops::SparseTensor& x);
};
TORCH_MODULE(SparseInverseConv);

extern template class SparseConvBase<SubMConvImpl>;
extern template class SparseConvBase<SparseConvImpl>;
extern template class SparseConvBase<SparseInverseConvImpl>;

/// For SparseMaxPool.
struct SparseMaxPoolOptions {
  explicit SparseMaxPoolOptions(ops::PerAxis kernel_size) : kernel_size_(std::move(kernel_size)) {}

  /// One number stands for three axes. For two, give both.
  TORCH_ARG(ops::PerAxis, kernel_size);
  /// The kernel size by default.
  TORCH_ARG(std::optional<ops::PerAxis>, stride);
  /// @{
  /// As in ops::Window.
  TORCH_ARG(ops::PerAxis, padding) = 0;
  TORCH_ARG(ops::PerAxis, dilation) = 1;
  /// @}
};

/// Has the sites of a SparseConv.
class SparseMaxPoolImpl : public torch::nn::Cloneable<SparseMaxPoolImpl> {
 public:
  /// For three axes, with a stride of the same size.
  explicit SparseMaxPoolImpl(int64_t kernel_size) : options(kernel_size) {}
  explicit SparseMaxPoolImpl(SparseMaxPoolOptions options_) : options(std::move(options_)) {}

  /// ops::sparse_max_pool on the strided map of x's sites.
  ops::SparseTensor forward(const ops::SparseTensor& x);
  void reset() override {}
  void pretty_print(std::ostream& stream) const override;

  SparseMaxPoolOptions options;
};
TORCH_MODULE(SparseMaxPool);

/// torch::nn::BatchNorm1d, with its state, fused with an activation. From a number of channels it
/// takes the eps of 1e-3 and the momentum of 0.01 that voxel networks use.
// NOLINTNEXTLINE(misc-multiple-inheritance): the second base only holds the sum
class SparseBatchNormImpl
    : public torch::nn::NormImplBase<1, SparseBatchNormImpl, torch::nn::BatchNormOptions>,
      public SharesStatistics {
 public:
  /// With the eps and the momentum of voxel networks.
  explicit SparseBatchNormImpl(int64_t channels,
                               ops::Activation activation_ = ops::Activation::none())
      : SparseBatchNormImpl(torch::nn::BatchNormOptions(channels).eps(1e-3).momentum(0.01),
                            activation_) {}
  /// With those of `options_`, whose defaults are libtorch's.
  explicit SparseBatchNormImpl(const torch::nn::BatchNormOptions& options_,
                               ops::Activation activation_ = ops::Activation::none())
      : NormImplBase(options_), activation(activation_) {}

  /// The statistics are over the sites of all clouds. Training needs two or more.
  ops::SparseTensor forward(const ops::SparseTensor& x) {
    return x.with_features(normalize(x.features));
  }
  /// The same on plain [rows, channels].
  at::Tensor normalize(const at::Tensor& features);
  void pretty_print(std::ostream& stream) const override;

  ops::Activation activation;  ///< applied after the norm

 protected:
  void _check_input_dim(const at::Tensor& input) override;
};
TORCH_MODULE(SparseBatchNorm);

}  // namespace offgrid::nn
