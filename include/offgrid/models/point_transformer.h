// Point Transformer V3 (Wu et al., 2024), under Pointcept's parameter names.
#pragma once

#include <cstdint>
#include <optional>
#include <ostream>
#include <string>
#include <vector>

#include <torch/nn/cloneable.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/pimpl.h>

namespace offgrid::models {

/// The defaults are the model for ScanNet. The `enc_` lists have an entry for each stage, and
/// `stride` and the `dec_` lists one fewer.
struct PointTransformerV3Config {
  int64_t in_channels = 6;  ///< the features of a site
  /// The curves, as in ops::SerializeOptions. The blocks of a stage take them in turn.
  std::vector<std::string> order{"z", "z-trans", "hilbert", "hilbert-trans"};
  std::vector<int64_t> stride{2, 2, 2, 2};  ///< of the pooling between stages: powers of two
  /// @{
  /// Each encoder stage's blocks, channels, heads, and sites in a patch, from fine to coarse.
  std::vector<int64_t> enc_depths{2, 2, 2, 6, 2};
  std::vector<int64_t> enc_channels{32, 64, 128, 256, 512};
  std::vector<int64_t> enc_num_head{2, 4, 8, 16, 32};
  std::vector<int64_t> enc_patch_size{1024, 1024, 1024, 1024, 1024};
  /// @}
  /// @{
  /// Likewise for the decoder, also from fine to coarse.
  std::vector<int64_t> dec_depths{2, 2, 2, 2};
  std::vector<int64_t> dec_channels{64, 64, 128, 256};
  std::vector<int64_t> dec_num_head{4, 4, 8, 16};
  /// @}
  /// Each must equal that of the encoder's stage, whose patches the decoder takes.
  std::vector<int64_t> dec_patch_size{1024, 1024, 1024, 1024};
  double mlp_ratio = 4;  ///< the width inside a block's MLP, over its channels
  /// In training, the chance that the deepest block's branches are skipped. It rises from 0 with
  /// depth.
  double drop_path = 0.3;
  bool shuffle_orders = true;  ///< in training, the curves take a random order
  /// As in ops::SerializeOptions.
  std::optional<int64_t> depth = std::nullopt;
};

/// A U-Net of attention within patches of sites that are neighbours on a space-filling curve.
class PointTransformerV3Impl : public torch::nn::Cloneable<PointTransformerV3Impl> {
 public:
  explicit PointTransformerV3Impl(PointTransformerV3Config config_ = {});

  /// `features` [V, in_channels] on the distinct sites `indices` [V, 4], which hold (b, x, y, z),
  /// give [V, out_channels()].
  at::Tensor forward(const at::Tensor& features, const at::Tensor& indices);
  /// Those of the decoder's finest stage, or of the encoder's if there is only one stage.
  [[nodiscard]] int64_t out_channels() const;
  void reset() override;
  void pretty_print(std::ostream& stream) const override;

  PointTransformerV3Config config;
};
TORCH_MODULE(PointTransformerV3);

/// Gives each site its logits. State: `backbone.*` and `seg_head.*`, before which Pointcept's
/// checkpoints put `module.`.
class PointTransformerSegmenterImpl : public torch::nn::Cloneable<PointTransformerSegmenterImpl> {
 public:
  /// `config_` describes the backbone.
  explicit PointTransformerSegmenterImpl(int64_t num_classes_,
                                         PointTransformerV3Config config_ = {});

  /// As PointTransformerV3Impl::forward, but the result is [V, num_classes].
  at::Tensor forward(const at::Tensor& features, const at::Tensor& indices);
  void reset() override;

  int64_t num_classes;  ///< the logits of a site
  PointTransformerV3Config config;
  PointTransformerV3 backbone{nullptr};  ///< gives each site its features
  torch::nn::Linear seg_head{nullptr};   ///< from those to the logits
};
TORCH_MODULE(PointTransformerSegmenter);

}  // namespace offgrid::models
