// What the kernels that follow a table take. docs/kernels.md explains the products.
#pragma once

#include <cstdint>

#include "core/kernel/arithmetic.h"
#include "voxels/table_kernels.h"

namespace offgrid::voxels {

using kernel::DType;

// On CUDA, rows that are read hold aligned vectors of this many channels.
constexpr int kRowVector = 8;

// So that the bytes from one row to the next take 32 bits.
constexpr int kMaxRowStride = 1 << 28;

// Rows of features, of which the first `channels` count.
struct Rows {
  const void* data;
  int stride;
  int channels;
};

// out[target] = bias + the sum of weight[:, j, :] x[source]. The CPU takes float32 and float64.
struct ConvParams {
  kernel::Arithmetic arithmetic;
  TableView table;
  Rows x;
  DType weight_dtype;  // and of the bias: that of the arithmetic, or float32
  const void* weight;  // [out_channels, offsets, x.channels]
  int64_t weight_strides[3];
  const void* bias;  // or null
  int out_channels;
  void* out;
};

// out[:, j, :] = the sum of dy[target]^T x[source], in an order that depends on the table and the
// device.
struct WeightGradientParams {
  kernel::Arithmetic arithmetic;
  TableView table;
  Rows x;
  Rows dy;
  DType weight_dtype;
  void* out;  // [dy.channels, offsets, x.channels]
};

void run(const ConvParams& params, const kernel::CpuContext& context);
void run(const WeightGradientParams& params, const kernel::CpuContext& context);

void run(const ConvParams& params, const kernel::CudaContext& context);
void run(const WeightGradientParams& params, const kernel::CudaContext& context);

// An item is a channel of a slot. A is float or double.
template <class A>
struct MaxPool {
  TableView table;
  int64_t channels;
  const A* x;
  A* out;
  int* winners;  // the source rows, or -1

  OFFGRID_KERNEL_FN void operator()(int64_t item, const kernel::FaultSink& /*faults*/) const {
    const int64_t slot = item / channels;
    const int64_t channel = item % channels;
    A best = 0;
    int winner = -1;
    for (int j = 0; j < table.offsets; ++j) {
      if (const int row = table.source(table.weight_offset(j), slot); row >= 0) {
        const A value = x[row * channels + channel];
        const bool is_number = best <= kernel::kInfinity<A>;
        if (winner < 0 || (is_number && !(value <= best))) {
          best = value;
          winner = row;
        }
      }
    }
    if (const int row = table.target(slot); row >= 0) {
      out[row * channels + channel] = best;
      winners[row * channels + channel] = winner;
    }
  }
};

// The same, on the transposed table. An input gathers from the outputs that it won.
template <class A>
struct MaxPoolGradient {
  TableView table;
  int64_t channels;
  const A* dy;
  const int* winners;
  A* dx;

  OFFGRID_KERNEL_FN void operator()(int64_t item, const kernel::FaultSink& /*faults*/) const {
    const int64_t slot = item / channels;
    const int64_t channel = item % channels;
    const int own = table.target(slot);
    A sum = 0;
    for (int j = 0; j < table.offsets; ++j) {
      const int row = table.source(j, slot);
      sum +=
          row >= 0 && winners[row * channels + channel] == own ? dy[row * channels + channel] : 0;
    }
    if (own >= 0) {
      dx[own * channels + channel] = sum;
    }
  }
};

}  // namespace offgrid::voxels
