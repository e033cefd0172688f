#include "offgrid/models/point_transformer.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include <ATen/ATen.h>
#include <torch/nn/modules/normalization.h>

#include "offgrid/nn/module_tree.h"
#include "offgrid/nn/serialized.h"
#include "offgrid/ops/layer_norm.h"

namespace offgrid::models {
namespace {

using at::Tensor;
using nn::add_module;
using nn::module_at;
using torch::nn::LayerNorm;
using torch::nn::Linear;
using torch::nn::Module;

// What the blocks of an encoder stage, and of its decoder stage, share.
struct Level {
  ops::Sites sites;
  ops::Patches patches;
  ops::Voxels clusters;  // of the level before
};

// Their sizes wait for the device, which costs least while no layer is queued.
std::vector<Level> build_levels(const PointTransformerV3Config& config, Tensor indices,
                                bool shuffles) {
  ops::Serialization serialization =
      ops::serialize(indices, {.curves = config.order, .depth = config.depth});
  std::vector<Level> levels;
  for (size_t s = 0; s < config.enc_depths.size(); ++s) {
    ops::Clusters clusters{};
    if (s > 0) {
      clusters = ops::serialized_clusters(indices, serialization, config.stride[s - 1]);
      indices = clusters.indices;
      serialization = clusters.serialization;
    }
    serialization = shuffles ? serialization.shuffled() : serialization;
    const int64_t side = int64_t{1} << serialization.depth;
    levels.push_back(
        {.sites = s == 0
                      ? ops::Sites(indices, {side, side, side}, serialization.batch_size)
                      : ops::Sites::enqueue(indices, {side, side, side}, serialization.batch_size),
         .patches = ops::serialized_patches(serialization, config.enc_patch_size[s]),
         .clusters = static_cast<const ops::Voxels&>(clusters)});
  }
  return levels;
}

void add_blocks(Module& root, const std::string& stage, const PointTransformerV3Config& config,
                int64_t count, int64_t channels, int64_t heads) {
  const auto hidden = static_cast<int64_t>(config.mlp_ratio * static_cast<double>(channels));
  const torch::nn::LayerNormOptions norm({channels});
  for (int64_t i = 0; i < count; ++i) {
    const auto add = [&](const char* name, const auto& module) {
      add_module(root, c10::str(stage, ".block", i, ".", name), module.ptr());
    };
    add("cpe.0", nn::SubMConv(channels, channels, 3));
    add("cpe.1", Linear(channels, channels));
    add("cpe.2", LayerNorm(norm));
    add("norm1.0", LayerNorm(norm));
    add("attn", nn::SerializedAttention(nn::SerializedAttentionOptions(channels, heads)
                                            .order_index(i % std::ssize(config.order))));
    add("norm2.0", LayerNorm(norm));
    add("mlp.0.fc1", Linear(channels, hidden));
    add("mlp.0.fc2", Linear(hidden, channels));
  }
}

// The position encoding reads `convolved`. Each row leaves out each of the other two updates with
// the probability `drop_rate`.
Tensor run_block(const Module& block, const Level& level, Tensor x, const Tensor& convolved,
                 double drop_rate) {
  const auto linear = [&](const char* name, const Tensor& in) {
    return module_at<Linear>(block, name).forward(in);
  };
  const auto norm = [&](const char* name, const Tensor& in, const std::optional<Tensor>& residual,
                        std::optional<at::ScalarType> dtype) {
    const auto& layer = module_at<LayerNorm>(block, name);
    return ops::layer_norm(in, layer.weight, layer.bias, layer.options.eps(), residual, dtype);
  };
  const auto add = [&](const Tensor& update) {
    x = drop_rate > 0
            ? x.addcmul(update, update.new_empty({update.size(0), 1}).bernoulli_(1 - drop_rate),
                        1 / (1 - drop_rate))
            : x + update;
  };
  const Tensor encoding = linear(
      "cpe.1", module_at<nn::SubMConv>(block, "cpe.0").forward({convolved, level.sites}).features);
  x = norm("cpe.2", encoding, x, {});
  // The other two norms go to linear layers, to which autocast would hand them in this dtype.
  const at::ScalarType dtype = encoding.scalar_type();
  add(module_at<nn::SerializedAttention>(block, "attn")
          .forward(norm("norm1.0", x, {}, dtype), level.patches));
  add(linear("mlp.0.fc2", at::gelu(linear("mlp.0.fc1", norm("norm2.0", x, {}, dtype)))));
  return x;
}

Tensor run_projection(const Module& projection, const Tensor& x) {
  return at::gelu(module_at<nn::SparseBatchNorm>(projection, "1")
                      .normalize(module_at<Linear>(projection, "0").forward(x)));
}

void check_config(const PointTransformerV3Config& config) {
  constexpr const char* kModel = "PointTransformerV3";
  const size_t stages = config.enc_depths.size();
  const auto have = [](size_t size, std::initializer_list<at::IntArrayRef> lists) {
    return std::ranges::all_of(lists, [&](at::IntArrayRef list) {
      return list.size() == size &&
             std::ranges::all_of(list, [](int64_t number) { return number >= 1; });
    });
  };
  TORCH_CHECK(stages >= 1 &&
                  have(stages, {config.enc_depths, config.enc_channels, config.enc_num_head,
                                config.enc_patch_size}) &&
                  have(stages - 1, {config.stride, config.dec_depths, config.dec_channels,
                                    config.dec_num_head, config.dec_patch_size}),
              kModel, ": with ", stages,
              " enc_depths, each enc_ list must have as many positive numbers, and stride and each "
              "dec_ list one fewer");
  TORCH_CHECK(std::equal(config.dec_patch_size.begin(), config.dec_patch_size.end(),
                         config.enc_patch_size.begin()),
              kModel, ": dec_patch_size ", at::IntArrayRef(config.dec_patch_size),
              " must repeat enc_patch_size ", at::IntArrayRef(config.enc_patch_size),
              ", since the decoder takes the encoder's patches");
  TORCH_CHECK(!config.order.empty(), kModel, ": order must name at least one curve");
  TORCH_CHECK(config.drop_path >= 0 && config.drop_path < 1, kModel,
              ": drop_path must lie in [0, 1), but is ", config.drop_path);
}

}  // namespace

PointTransformerV3Impl::PointTransformerV3Impl(PointTransformerV3Config config_)
    : config(std::move(config_)) {
  PointTransformerV3Impl::reset();
}

void PointTransformerV3Impl::reset() {
  check_config(config);
  const std::vector<int64_t>& widths = config.enc_channels;
  add_module(
      *this, "embedding.stem.conv",
      nn::SubMConv(nn::SparseConvOptions(config.in_channels, widths[0], 5).bias(false)).ptr());
  add_module(*this, "embedding.stem.norm", nn::SparseBatchNorm(widths[0]).ptr());
  for (size_t s = 0; s < widths.size(); ++s) {
    const std::string stage = c10::str("enc.enc", s);
    if (s > 0) {
      add_module(*this, stage + ".down", nn::SerializedPooling(widths[s - 1], widths[s]).ptr());
    }
    add_blocks(*this, stage, config, config.enc_depths[s], widths[s], config.enc_num_head[s]);
  }
  int64_t deeper = widths.back();
  for (size_t s = widths.size() - 1; s-- > 0;) {
    const std::string stage = c10::str("dec.dec", s);
    const int64_t width = config.dec_channels[s];
    for (const auto& [name, in] :
         {std::pair(".up.proj", deeper), std::pair(".up.proj_skip", widths[s])}) {
      add_module(*this, stage + name + ".0", Linear(in, width).ptr());
      add_module(*this, stage + name + ".1", nn::SparseBatchNorm(width).ptr());
    }
    add_blocks(*this, stage, config, config.dec_depths[s], width, config.dec_num_head[s]);
    deeper = width;
  }
}

int64_t PointTransformerV3Impl::out_channels() const {
  return (config.dec_channels.empty() ? config.enc_channels : config.dec_channels).front();
}

Tensor PointTransformerV3Impl::forward(const Tensor& features, const Tensor& indices) {
  const std::vector<Level> levels =
      build_levels(config, indices, is_training() && config.shuffle_orders);
  // The rate rises evenly over the encoder's blocks, and falls over the decoder's.
  const auto drop_rate = [&](const std::vector<int64_t>& depths, size_t s, int64_t i) {
    const auto before = [&](size_t end) { return std::reduce(depths.data(), depths.data() + end); };
    const int64_t last = std::max<int64_t>(before(depths.size()) - 1, 1);
    return is_training()
               ? config.drop_path * static_cast<double>(before(s) + i) / static_cast<double>(last)
               : 0;
  };

  Tensor x = module_at<nn::SubMConv>(*this, "embedding.stem.conv")
                 .forward({features, levels[0].sites})
                 .features;
  x = at::gelu(module_at<nn::SparseBatchNorm>(*this, "embedding.stem.norm").normalize(x));
  std::vector<Tensor> skips;
  for (size_t s = 0; s < levels.size(); ++s) {
    const Module& stage = module_at(*this, "enc.enc" + std::to_string(s));
    if (s > 0) {
      skips.push_back(x);
      x = module_at<nn::SerializedPooling>(stage, "down").forward(x, levels[s].clusters);
    }
    for (int64_t i = 0; i < config.enc_depths[s]; ++i) {
      x = run_block(module_at(stage, "block" + std::to_string(i)), levels[s], x, x,
                    drop_rate(config.enc_depths, s, i));
    }
  }
  for (size_t s = skips.size(); s-- > 0; skips.pop_back()) {
    const Module& stage = module_at(*this, "dec.dec" + std::to_string(s));
    const Tensor skip = run_projection(module_at(stage, "up.proj_skip"), skips.back());
    x = skip +
        ops::voxel_unpool(run_projection(module_at(stage, "up.proj"), x), levels[s + 1].clusters);
    const int64_t count = config.dec_depths[s];
    for (int64_t i = 0; i < count; ++i) {
      // Pointcept's first block convolves the skip alone, and its checkpoints depend on that.
      x = run_block(module_at(stage, "block" + std::to_string(i)), levels[s], x, i == 0 ? skip : x,
                    drop_rate(config.dec_depths, s, count - 1 - i));
    }
  }
  return x;
}

void PointTransformerV3Impl::pretty_print(std::ostream& stream) const {
  stream << "offgrid::models::PointTransformerV3";
}

PointTransformerSegmenterImpl::PointTransformerSegmenterImpl(int64_t num_classes_,
                                                             PointTransformerV3Config config_)
    : num_classes(num_classes_), config(std::move(config_)) {
  PointTransformerSegmenterImpl::reset();
}

void PointTransformerSegmenterImpl::reset() {
  TORCH_CHECK(num_classes >= 1, "PointTransformerSegmenter: num_classes must be positive, but is ",
              num_classes);
  backbone = register_module("backbone", PointTransformerV3(config));
  seg_head = register_module("seg_head", Linear(backbone->out_channels(), num_classes));
}

Tensor PointTransformerSegmenterImpl::forward(const Tensor& features, const Tensor& indices) {
  return seg_head(backbone(features, indices));
}

}  // namespace offgrid::models
