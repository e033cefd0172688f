// The form of kernels.h in float32 on CUDA, where each derivative has a kernel of its own.
#pragma once

#include <cstdint>

#include "graph/filter/kernels.h"

namespace offgrid::graph {

// The derivative by g, or with `is_by_source` that by x. `rows` are those of the result.
template <class Coupling>
struct FilterSumParams {
  FilterForm<Coupling, float> form;
  EdgeRows rows;
  bool is_by_source;
  float* out;
};

// The derivative by the basis, or with `is_by_direction` that by the directions.
template <class Coupling>
struct EdgeDerivativeParams {
  FilterForm<Coupling, float> form;
  EdgeEnds ends;
  int64_t edges;
  bool is_by_direction;
  float* out;
};

// The derivative by the weight, in parts that the host adds up.
template <class Coupling>
struct WeightDerivativeParams {
  FilterForm<Coupling, float> form;
  EdgeEnds ends;
  int64_t edges;
  int64_t chunk;  // the edges of a part
  float* parts;   // [ceil(edges / chunk), depth, width]
};

constexpr int kMaxJointDepth = 24;

// Three derivatives at once, with all three filters and a shallow basis. `rows` are those by
// source.
struct JointDerivativeParams {
  FilterForm<EquivariantCoupling, float> form;
  EdgeRows rows;
  float* of_basis;
  float* of_direction;
  float* of_x;  // may be null
};

void run(const JointDerivativeParams& params, const kernel::CudaContext& context);
template <class Coupling>
void run(const FilterSumParams<Coupling>& params, const kernel::CudaContext& context);
template <class Coupling>
void run(const EdgeDerivativeParams<Coupling>& params, const kernel::CudaContext& context);
template <class Coupling>
void run(const WeightDerivativeParams<Coupling>& params, const kernel::CudaContext& context);

}  // namespace offgrid::graph
