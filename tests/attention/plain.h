// Attention by its definition, from dense differentiable ops in the arguments' dtype.
#pragma once

#include "offgrid/ops/attention.h"

#include "support/testing.h"

namespace offgrid::test::plain {

// The same roundings as cuBLAS's 16-bit kernels, which crash compute-sanitizer's racecheck.
Tensor product(const Tensor& left, const Tensor& right);

// The weights, which are 0 in a row that sees nothing, and lse.
std::pair<Tensor, Tensor> softmax(const Tensor& scores, const Tensor& seen);

// The output and lse. `kept` multiplies the weights, as dropout does.
Tensors attention(const Tensor& query, const Tensor& key, const Tensor& value,
                  const Tensor& block_mask, int64_t block_size,
                  const ops::AttentionOptions& options = {}, const Tensor& kept = {});

struct Mra {
  int64_t num_blocks;
  const char* mode = "full";
  int64_t first_blocks = 0;
  int64_t diagonal_blocks = 0;
};

// Bool [B, H, n, n]. `mask` may be undefined.
Tensor selection(const Tensor& query, const Tensor& key, const Tensor& mask, const Mra& mra);

Tensor mra2(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& mask,
            const Mra& mra, Tensor selected = {});

// Tokens that resemble the others of their block, so that block scores seldom tie.
Tensor clustered(at::IntArrayRef sizes);

}  // namespace offgrid::test::plain
