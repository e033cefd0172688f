// Convolution and pooling on the occupied cells of a grid of 2 or 3 dimensions, with spconv's
// semantics. Results and gradients repeat bit for bit on one kind of device.
//
//     const Sites sites(indices, {400, 400, 80}, /*batch_size=*/2);
//     SparseTensor y = sparse_conv({features, sites}, weight, bias, sites.submanifold_map(3));
#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include <ATen/core/Tensor.h>

namespace offgrid::voxels {
struct SiteData;
struct MapData;
}  // namespace offgrid::voxels

namespace offgrid::ops {

/// A number for each axis, or one for all.
struct PerAxis {
  /// @{
  /// A number, a braced list and a vector all convert, as in `3` or `{3, 3, 1}`.
  PerAxis(int64_t all) : values{all} {}  // NOLINT(google-explicit-constructor)
  PerAxis(std::initializer_list<int64_t> each) : values(each) {}
  PerAxis(std::vector<int64_t> each)  // NOLINT(google-explicit-constructor)
      : values(std::move(each)) {}
  /// @}

  std::vector<int64_t> values;  ///< in the order of the columns of the sites' indices
};

/// Through kernel offset j, the output site o reads the input site o stride - padding + j dilation.
/// A kernel has at most 1024 offsets.
struct Window {
  /// @{
  /// In cells of the input. The padding applies at both ends of an axis.
  PerAxis kernel_size;
  PerAxis stride = 1;
  PerAxis padding = 0;
  PerAxis dilation = 1;
  /// @}
};

class KernelMap;

/// The occupied cells of a batch of grids, checked and sorted once. A value is immutable, cheap to
/// copy, independent of the tensor it was built from, and safe to share between threads. Sites
/// remember their maps, so layers that ask for the same one share it.
class Sites {
 public:
  /// `indices` is int32 or int64 [V, 1 + D], with the cloud's number and then the cell. Rows are
  /// distinct, inside the shape and in any order; there are fewer than 2^31. All grids together may
  /// have 2^63 cells. This and the maps wait for the device, so any stream may use them.
  Sites(const at::Tensor& indices, std::vector<int64_t> spatial_shape, int64_t batch_size);

  /// Neither this nor its submanifold maps wait for the device, so a CUDA graph can capture them.
  /// Other streams must wait for the current one, and a bad row is reported as by any other op.
  static Sites enqueue(const at::Tensor& indices, std::vector<int64_t> spatial_shape,
                       int64_t batch_size);

  [[nodiscard]] int64_t rows() const;        ///< V
  [[nodiscard]] at::Tensor indices() const;  ///< A new int32 [V, 1 + D] tensor
  /// The cells along each of the D axes.
  [[nodiscard]] const std::vector<int64_t>& spatial_shape() const;
  [[nodiscard]] int64_t batch_size() const;  ///< the clouds, of which some may be empty
  [[nodiscard]] at::Device device() const;   ///< that of the indices

  /// Onto these same sites, with a window that is centred on each. Kernel sizes must be odd.
  [[nodiscard]] KernelMap submanifold_map(const PerAxis& kernel_size,
                                          const PerAxis& dilation = 1) const;

  /// Onto every site that reads at least one of these, in raster order. It waits for the device.
  [[nodiscard]] KernelMap strided_map(const Window& window) const;

  /// The strided map whose output these sites are, if there is one.
  [[nodiscard]] std::optional<KernelMap> origin() const;

  /// Whether both are copies of one value. Equal indices are not enough.
  [[nodiscard]] bool is_same(const Sites& other) const { return data_ == other.data_; }

  /// For the library's own use.
  explicit Sites(std::shared_ptr<const voxels::SiteData> data) : data_(std::move(data)) {}
  [[nodiscard]] const voxels::SiteData& data() const { return *data_; }

 private:
  std::shared_ptr<const voxels::SiteData> data_;
};

/// Which input row each output row reads through each kernel offset. It is immutable, as Sites are.
class KernelMap {
 public:
  /// The sites on which a convolution's features must lie.
  [[nodiscard]] const Sites& input() const { return input_; }
  /// The sites of its result. For a submanifold map they are the input's.
  [[nodiscard]] const Sites& output() const { return output_; }
  /// One for each axis. Their product is K.
  [[nodiscard]] const std::vector<int64_t>& kernel_size() const;

  /// The same pairs, from the output sites back to the input sites.
  [[nodiscard]] KernelMap inverse() const;

  /// A new int32 [K, output rows] tensor of input rows, with -1 for none.
  [[nodiscard]] at::Tensor neighbours() const;

  /// For the library's own use.
  KernelMap(Sites input, Sites output, std::shared_ptr<const voxels::MapData> data)
      : input_(std::move(input)), output_(std::move(output)), data_(std::move(data)) {}
  [[nodiscard]] const voxels::MapData& data() const { return *data_; }

 private:
  Sites input_;
  Sites output_;
  std::shared_ptr<const voxels::MapData> data_;
};

/// Features in the occupied cells of a batch of grids.
struct SparseTensor {
  at::Tensor features;  ///< [V, C]
  Sites sites;          ///< their row v is the cell of the features' row v

  /// Other features [V, any C] on the same sites, which keep their maps.
  [[nodiscard]] SparseTensor with_features(at::Tensor other) const {
    return {std::move(other), sites};
  }

  /// [B, C, *shape], or [B, *shape, C], with zeros where there is no site. Differentiable.
  [[nodiscard]] at::Tensor dense(bool channels_first = true) const;
};

/// y[o] = bias + the sum of weight[:, j, :] x[i] over the map's pairs (o, j, i). `weight` is
/// [Cout, *kernel_size, Cin] and `bias` [Cout]. `x` must lie on the map's input sites.
/// Differentiable any number of times. Follows autocast.
SparseTensor sparse_conv(const SparseTensor& x, const at::Tensor& weight,
                         const std::optional<at::Tensor>& bias, const KernelMap& map);

/// Each channel's maximum over the inputs that exist, or 0 if there are none. NaN wins. The
/// gradient goes to the first best offset. Differentiable once.
SparseTensor sparse_max_pool(const SparseTensor& x, const KernelMap& map);

}  // namespace offgrid::ops
