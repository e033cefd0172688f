// Sites in the order of a space-filling curve, and the patches and clusters that Point Transformer
// V3 (Wu et al., 2024) makes of that order.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include "offgrid/ops/voxelize.h"

namespace offgrid::ops {

/// For `serialize`.
struct SerializeOptions {
  /// 1 to 8 of these names. The "-trans" curves swap x and y first.
  std::vector<std::string> curves{"z", "z-trans", "hilbert", "hilbert-trans"};
  /// The bits of a coordinate, up to 16. By default, those of the largest coordinate + 1.
  std::optional<int64_t> depth = std::nullopt;
  /// With this and `depth`, the call does not wait for the device.
  std::optional<int64_t> batch_size = std::nullopt;
};

/// The tensors are int64 [curves, V].
struct Serialization {
  at::Tensor code;     ///< b 8^depth + the site's place on the curve
  at::Tensor order;    ///< the rows by ascending code
  at::Tensor inverse;  ///< each row's position in `order`
  int64_t depth;       ///< the bits of a coordinate
  int64_t batch_size;  ///< B, the clouds

  /// The same with its curves in a random order, from libtorch's CPU generator.
  [[nodiscard]] Serialization shuffled() const;
};

/// `indices` is int32 or int64 [V, 4], holding (b, x, y, z).
Serialization serialize(const at::Tensor& indices, const SerializeOptions& options = {});

/// A cloud of up to `patch_size` sites is one patch. A longer one is cut into whole patches, and
/// the last is filled up with the sites that lie one patch earlier.
struct PatchPadding {
  at::Tensor pad;         ///< int64 [slots]: each slot's position in the sorted order
  at::Tensor unpad;       ///< int64 [V]: each position's first slot
  at::Tensor cu_seqlens;  ///< int32: each patch's first slot, and then the number of slots
};

/// `counts` [B] holds the sites of each cloud. It waits for the device, as the next two do.
PatchPadding patch_padding(const at::Tensor& counts, int64_t patch_size);

/// That padding, joined with each curve's order.
struct Patches {
  at::Tensor rows;        ///< int64 [curves, slots]: the site in each slot
  at::Tensor slots;       ///< int64 [curves, V]: each site's first slot
  at::Tensor cu_seqlens;  ///< as in PatchPadding
};

/// Cuts each cloud into patches of `patch_size` sites along each curve.
Patches serialized_patches(const Serialization& serialization, int64_t patch_size);

/// Coarser voxels, whose points are the fine sites. They are numbered along the first curve.
struct Clusters : Voxels {
  Serialization serialization;  ///< of the coarse sites
};

/// `stride` is a power of two. One above 2^depth counts as 1.
Clusters serialized_clusters(const at::Tensor& indices, const Serialization& serialization,
                             int64_t stride);

}  // namespace offgrid::ops
