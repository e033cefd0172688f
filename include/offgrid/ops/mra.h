// The five block primitives of the MRA kernels, in their layouts. New code is better served by
// ops/attention.h, which never stores the scores.
//
// Side A (queries) has nA blocks of 32 tokens, and side B (keys) has nB. `indices` is [N, P], and
// holds a * nB + b in any order; a repeated entry counts each time. A dense operand is [N, blocks,
// D, 32]. A sparse one is [N, P, 32, 32], with the key first and the query last. By name, each op
// has the prefix "mra_".
#pragma once

#include <cstdint>
#include <tuple>

#include <ATen/core/Tensor.h>

namespace offgrid::ops::mra {

/// S[n, p, j, i] = the sum over d of dense_a[n, a, d, i] dense_b[n, b, d, j].
at::Tensor mm_to_sparse(const at::Tensor& dense_a, const at::Tensor& dense_b,
                        const at::Tensor& indices);

/// C[n, a, d, i] = the sum over row a's entries and j of sparse_a[n, p, j, i] dense_b[n, b, d, j].
at::Tensor sparse_dense_mm(const at::Tensor& sparse_a, const at::Tensor& indices,
                           const at::Tensor& dense_b, int64_t a_num_block);

/// [N, nA, 32]: the sum over row a's entries and j of sparse_a[n, p, j, i].
at::Tensor reduce_sum(const at::Tensor& sparse_a, const at::Tensor& indices, int64_t a_num_block,
                      int64_t b_num_block);

/// S[n, p, j, i] = dense_a[n, a, i], where `dense_a` is [N, nA, 32].
at::Tensor scatter(const at::Tensor& dense_a, const at::Tensor& indices, int64_t b_num_block);

/// For `index_vals` [N, 32, P]: each query's maximum over its row's entries [N, nA * 32], and that
/// maximum at each entry [N, 32, P]. An empty row gives -infinity, and a NaN wins. No gradient.
std::tuple<at::Tensor, at::Tensor> index_max(const at::Tensor& index_vals,
                                             const at::Tensor& indices, int64_t a_num_block,
                                             int64_t b_num_block);

}  // namespace offgrid::ops::mra
