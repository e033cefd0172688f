#include "train/tied.h"

#include <algorithm>
#include <map>
#include <utility>

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <c10/util/flat_hash_map.h>

namespace offgrid::train {
namespace {

using at::Tensor;

// Tensors whose ranges of one storage overlap, in elements.
struct Overlap {
  int64_t begin;
  int64_t end;
  NamedTensors tensors;
};

std::vector<Overlap> overlaps_in(const NamedTensors& own) {
  std::map<std::pair<const void*, at::ScalarType>, std::vector<Overlap>> by_storage;
  for (const auto& [name, tensor] : own) {
    if (tensor.has_storage() && tensor.numel() > 0) {
      int64_t end = tensor.storage_offset() + 1;
      for (int64_t axis = 0; axis < tensor.dim(); ++axis) {
        end += (tensor.size(axis) - 1) * tensor.stride(axis);
      }
      by_storage[{tensor.storage().unsafeGetStorageImpl(), tensor.scalar_type()}].push_back(
          {.begin = tensor.storage_offset(), .end = end, .tensors = {{name, tensor}}});
    }
  }
  std::vector<Overlap> overlaps;
  for (auto& [storage, ranges] : by_storage) {
    std::ranges::sort(ranges, {}, &Overlap::begin);
    overlaps.push_back(ranges.front());
    for (Overlap& range : ranges) {
      if (range.begin < overlaps.back().end) {
        overlaps.back().end = std::max(overlaps.back().end, range.end);
        overlaps.back().tensors.merge(range.tensors);
      } else {
        overlaps.push_back(range);
      }
    }
  }
  std::erase_if(overlaps, [](const Overlap& overlap) { return overlap.tensors.size() == 1; });
  return overlaps;
}

// Rehearses the copies on the CPU, which covers transposed and partial ties as well as whole ones.
void rehearse(const Overlap& overlap, const NamedTensors& values, TiedLoad& result) {
  const int64_t length = overlap.end - overlap.begin;
  const Tensor memory = at::empty({length}, overlap.tensors.begin()->second.scalar_type());
  const Tensor is_written = at::zeros({length}, at::kBool);
  const auto part = [&](const Tensor& all, const Tensor& like) {
    return all.as_strided(like.sizes(), like.strides(), like.storage_offset() - overlap.begin);
  };
  std::string earlier;
  for (const auto& [name, tensor] : overlap.tensors) {
    if (!values.contains(name)) {
      continue;
    }
    const Tensor value = values.at(name).to(memory.options());
    const Tensor there = part(memory, tensor);
    if (!earlier.empty()) {
      const Tensor both_nan = value.ne(value).logical_and_(there.ne(there));
      const Tensor differs = value.ne(there).logical_xor_(both_nan);
      if (differs.logical_and(part(is_written, tensor)).any().item<bool>()) {
        result.conflicts.push_back(c10::str(earlier, " and ", name));
      }
    }
    there.copy_(value);
    part(is_written, tensor).fill_(true);
    earlier += (earlier.empty() ? "" : " or ") + name;
  }
  for (const auto& [name, tensor] : overlap.tensors) {
    if (!values.contains(name) && part(is_written, tensor).all().item<bool>()) {
      result.filled.push_back(name);
    }
  }
}

}  // namespace

std::vector<Tensor> without_repeats(std::vector<Tensor> tensors) {
  ska::flat_hash_set<const void*> seen;
  seen.reserve(tensors.size());
  std::erase_if(tensors, [&](const Tensor& tensor) {
    return !seen.insert(tensor.unsafeGetTensorImpl()).second;
  });
  return tensors;
}

TiedLoad try_tied_load(const NamedTensors& own, const NamedTensors& values) {
  const at::NoGradGuard no_gradient;
  TiedLoad result;
  for (const Overlap& overlap : overlaps_in(own)) {
    rehearse(overlap, values, result);
  }
  std::ranges::sort(result.conflicts);
  return result;
}

}  // namespace offgrid::train
