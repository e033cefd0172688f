#include "offgrid/nn/serialized.h"

#include <utility>

#include <ATen/ops/gelu.h>

#include "offgrid/ops/attention.h"

namespace offgrid::nn {

using at::Tensor;

SerializedAttentionImpl::SerializedAttentionImpl(const SerializedAttentionOptions& options_)
    : options(options_) {
  SerializedAttentionImpl::reset();
}

void SerializedAttentionImpl::reset() {
  const int64_t channels = options.channels();
  TORCH_CHECK(
      options.num_heads() >= 1 && channels >= 1 && channels % options.num_heads() == 0,
      "SerializedAttention: channels must be a positive multiple of num_heads, but they are ",
      channels, " and ", options.num_heads());
  qkv = register_module("qkv", torch::nn::Linear(channels, 3 * channels));
  proj = register_module("proj", torch::nn::Linear(channels, channels));
}

// Rows move before `qkv`, where they are a third as wide. A row has at most two slots, so the sum
// of their gradients does not depend on its order.
Tensor SerializedAttentionImpl::forward(const Tensor& features, const ops::Patches& patches) {
  const int64_t curve = options.order_index();
  TORCH_CHECK(curve >= 0 && curve < patches.rows.size(0), "SerializedAttention: order_index is ",
              curve, ", but there are ", patches.rows.size(0), " curves");
  TORCH_CHECK(features.sizes() == at::IntArrayRef({patches.slots.size(1), options.channels()}),
              "SerializedAttention: features must be [", patches.slots.size(1), ", ",
              options.channels(), "] for these patches, but have shape ", features.sizes());
  const std::vector<Tensor> parts =
      qkv(features.index_select(0, patches.rows[curve]))
          .unflatten(1, {3, options.num_heads(), options.channels() / options.num_heads()})
          .unbind(1);
  const auto heads = [&](int part) { return parts[part].transpose(0, 1).unsqueeze(0); };
  const Tensor attended =
      ops::exact_attention(heads(0), heads(1), heads(2), {.cu_seqlens = patches.cu_seqlens}).output;
  return proj(attended.squeeze(0).transpose(0, 1).flatten(1).index_select(0, patches.slots[curve]));
}

void SerializedAttentionImpl::pretty_print(std::ostream& stream) const {
  stream << "offgrid::nn::SerializedAttention(" << options.channels()
         << ", num_heads=" << options.num_heads() << ", order_index=" << options.order_index()
         << ")";
}

SerializedPoolingImpl::SerializedPoolingImpl(SerializedPoolingOptions options_)
    : options(std::move(options_)) {
  SerializedPoolingImpl::reset();
}

void SerializedPoolingImpl::reset() {
  proj = register_module("proj", torch::nn::Linear(options.in_channels(), options.out_channels()));
  norm = {};
  norm.push_back(SparseBatchNorm(options.out_channels()));
  register_module("norm", norm.list);
}

Tensor SerializedPoolingImpl::forward(const Tensor& features, const ops::Voxels& clusters) {
  return at::gelu(norm[0]->normalize(ops::voxel_pool(proj(features), clusters, options.reduce())));
}

void SerializedPoolingImpl::pretty_print(std::ostream& stream) const {
  stream << "offgrid::nn::SerializedPooling(" << options.in_channels() << ", "
         << options.out_channels() << ", reduce=" << options.reduce() << ")";
}

}  // namespace offgrid::nn
