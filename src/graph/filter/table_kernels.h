// The convolution with interpolated filters on CUDA, as the partial derivatives of one form:
//
//   T = the sum over edges e = j -> i and channels f of scale[e] filter[e, f] x[j, f] g[i, f]
//
// The filter is a derivative of the polynomial through kTaps rows of a table, at the edge's
// position. T is linear in all but the position, and its derivative by that has the next order.
#pragma once

#include <cstdint>

#include "core/kernel/context.h"
#include "graph/edge_tables.h"

namespace offgrid::graph {

constexpr int kTaps = 6;

// The operand that a kernel computes is null. Channels are whole packs.
struct TableForm {
  int64_t channels;
  int intervals;
  const float* x;
  const float* g;
  const float* table;  // [intervals + kTaps - 1, channels]
  const float* scale;  // or null for ones
  const float* positions;
  float polynomials[kTaps][kTaps];  // each tap's coefficients, from the constant on
};

// The derivative by g. With x and g exchanged and the rows by source, it is that by x.
struct TableSumParams {
  TableForm form;
  EdgeRows rows;
  float* out;
};

struct TableScaleParams {
  TableForm form;
  EdgeRows by_target;
  float* out;
};

// The interval of each edge, or `intervals` for one that is outside the table or spare.
struct FindIntervalsParams {
  const float* positions;
  int64_t edges;
  const int64_t* used;
  int intervals;
  int* out;
};

struct TableGradientParams {
  TableForm form;
  EdgeEnds ends;
  EdgeRows by_interval;  // without neighbours
  float* out;
};

void run(const TableSumParams& params, const kernel::CudaContext& context);
void run(const TableScaleParams& params, const kernel::CudaContext& context);
void run(const FindIntervalsParams& params, const kernel::CudaContext& context);
void run(const TableGradientParams& params, const kernel::CudaContext& context);

}  // namespace offgrid::graph
