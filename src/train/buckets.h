// Many small tensors travel as a few flat ones, which are large enough to hide a message's latency.
#pragma once

#include <map>
#include <string>
#include <utility>
#include <vector>

#include <ATen/ATen.h>
#include <c10/util/hash.h>

#include "train/communicator.h"
#include "train/real_view.h"

namespace offgrid::train {

using Bucket = std::vector<size_t>;  // places in a list of tensors, which have one dtype

// In the order in which they fill.
inline std::vector<Bucket> buckets_of(const std::vector<at::Tensor>& tensors) {
  constexpr size_t kBucketBytes = 25 << 20;
  std::vector<Bucket> buckets;
  std::map<at::ScalarType, std::pair<Bucket, size_t>> open;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const at::ScalarType dtype = c10::toRealValueType(tensors[i].scalar_type());
    auto& [bucket, bytes] = open[dtype];
    bucket.push_back(i);
    if (bytes += tensors[i].nbytes(); bytes >= kBucketBytes) {
      buckets.push_back(std::move(bucket));
      open.erase(dtype);
    }
  }
  for (auto& [dtype, rest] : open) {
    buckets.push_back(std::move(rest.first));
  }
  return buckets;
}

inline at::Tensor flat_copy(const std::vector<at::Tensor>& tensors, at::Device device) {
  std::vector<at::Tensor> rows = real_views(tensors);
  for (at::Tensor& row : rows) {
    row = row.flatten().to(device);
  }
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  return at::cat(rows);
}

inline void write_back(const at::Tensor& flat, const std::vector<at::Tensor>& tensors) {
  const std::vector<at::Tensor> targets = real_views(tensors);
  at::_foreach_copy_(targets, at::unflatten_dense_tensors(flat, targets));
}

// For Communicator::check_agreement.
inline std::string summary_of(const std::vector<at::Tensor>& tensors) {
  size_t hash = 0;
  for (const at::Tensor& tensor : tensors) {
    hash = c10::twang_mix64(
        c10::get_hash(hash, tensor.sizes(), tensor.scalar_type(), tensor.requires_grad()));
  }
  return c10::str(tensors.size(), " tensors whose shapes, dtypes and frozen state hash to ", hash);
}

inline void broadcast_in_buckets(const Communicator& members,
                                 const std::vector<at::Tensor>& tensors, int64_t root) {
  for (const Bucket& bucket : buckets_of(tensors)) {
    std::vector<at::Tensor> part;
    for (const size_t i : bucket) {
      part.push_back(tensors[i]);
    }
    const at::Tensor flat = flat_copy(part, members.device());
    members.broadcast(flat, root);
    write_back(flat, part);
  }
}

}  // namespace offgrid::train
