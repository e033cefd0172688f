// The first pre-activations of the composed path in one pass, on CUDA.
#pragma once

#include <cstdint>

#include "core/kernel/context.h"

namespace offgrid::points::mlp {

// out[r] = table[source[r]] + offsets[r] weight. Rows are whole aligned vectors of four channels.
struct FirstRowsParams {
  int64_t rows;
  int channels;
  const int* source;  // a row of the table, or -1 for zeros
  const float* table;
  const float* offsets;  // [rows, 3]
  const float* weight;   // [3, channels]
  float* out;
};

void run(const FirstRowsParams& params, const kernel::CudaContext& context);

}  // namespace offgrid::points::mlp
