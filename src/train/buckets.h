// Many small tensors travel as a few flat ones, which are large enough to hide a message's latency.
#pragma once

#include <map>
#include <utility>
#include <vector>

#include <ATen/ATen.h>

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

// A copy of some tensors in one piece.
class FlatCopy {
 public:
  FlatCopy(const std::vector<at::Tensor>& tensors, at::Device device)
      : originals_(real_views(tensors)) {
    std::vector<at::Tensor> rows;
    rows.reserve(originals_.size());
    for (const at::Tensor& tensor : originals_) {
      rows.push_back(tensor.flatten().to(device));
    }
    values = at::cat(rows);
  }

  void write_back() const {
    at::_foreach_copy_(originals_, at::unflatten_dense_tensors(values, originals_));
  }

  at::Tensor values;

 private:
  std::vector<at::Tensor> originals_;
};

inline void broadcast_in_buckets(const Communicator& members,
                                 const std::vector<at::Tensor>& tensors, int64_t root) {
  for (const Bucket& bucket : buckets_of(tensors)) {
    std::vector<at::Tensor> part;
    for (const size_t i : bucket) {
      part.push_back(tensors[i]);
    }
    const FlatCopy copy(part, members.device());
    members.broadcast(copy.values, root);
    copy.write_back();
  }
}

}  // namespace offgrid::train
