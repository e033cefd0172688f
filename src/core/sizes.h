// Sizes that may be symbolic, as they are while torch.compile or torch.export traces an op. An
// ordinary comparison of such a size restricts the traced model to one outcome. So a choice between
// equally right paths, or a limit that a kernel's op checks again as it runs, uses is_known.
#pragma once

#include <cstdint>
#include <optional>

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/core/Tensor.h>
#include <c10/core/SymIntArrayRef.h>

namespace offgrid {

using c10::SymInt;

}  // namespace offgrid

namespace offgrid::core {

using Sizes = c10::SymDimVector;
using SizesRef = c10::SymIntArrayRef;
using OptionalSize = std::optional<SymInt>;

// Its values may not exist, so only registered ops may touch it.
inline bool is_traced(const at::Tensor& tensor) { return at::isTensorSubclassLike(tensor); }

// Inside a registered op, where traced tensors appear as Meta ones: there is something to compute.
inline bool has_values(const at::Tensor& tensor) { return !tensor.is_meta() && tensor.numel() > 0; }

// Holds for every value of the symbols.
inline bool is_known(const c10::SymBool& condition) {
  return condition.statically_known_true(__FILE__, __LINE__);
}
inline bool known_equal(const SymInt& a, const SymInt& b) { return is_known(a.sym_eq(b)); }
inline bool known_above(const SymInt& a, const SymInt& b) { return is_known(a.sym_gt(b)); }

// For a check. The traced model then requires the two to be equal.
inline bool agree(const SymInt& a, const SymInt& b) {
  return a.sym_eq(b).expect_true(__FILE__, __LINE__);
}

// The traced model then requires this very size. Kernels need no less.
inline int64_t fixed(const SymInt& size) { return size.guard_int(__FILE__, __LINE__); }
inline int64_t fixed_size(const at::Tensor& tensor, int64_t dim) {
  return fixed(tensor.sym_size(dim));
}

inline SymInt ceil_div(const SymInt& size, int64_t step) { return (size + (step - 1)) / step; }

}  // namespace offgrid::core
