// What the graph kernels take. Features are dense [nodes, heads, channels]. Weights and scores are
// [edges or nodes, heads], in the accumulator's type.
#pragma once

#include <cstdint>

#include "segment/kernels.h"

namespace offgrid::graph {

// An edge's number, as wide as the value beside it, so that one SIMD mask selects both.
template <class T>
using EdgeNumber = kernel::Bits<sizeof(kernel::Accumulator<T>)>;

// The terms of graph attention's score. All are null without attention.
struct Scores {
  const void* source;
  const void* target;
  const void* edge;  // optional
  double negative_slope;
};

// Reduces the edges of each group. Segments::rows are edges, and a position is an edge's number.
struct GatherParams {
  segment::Segments segments;
  kernel::DType dtype;
  segment::Reduce reduce;
  const uint32_t* neighbours;  // the node of x that each edge reads, in sorted order
  int64_t nodes;               // of x
  int64_t heads;
  const void* x;
  const void* weight;  // optional
  void* out;
  void* winners;  // min and max: EdgeNumbers, shaped like out
  // A sum may take EdgeNumbers shaped like x. An edge then reads only the elements that name it.
  const void* owners;
  Scores scores;
  void* lse;  // with scores: [groups, heads]
};

// dots[e, h] = sources[j, h, :] . targets[i, h, :], for the edges in their order by target.
struct SddmmParams {
  kernel::DType dtype;
  int64_t edges;
  int64_t heads;
  int64_t channels;
  int64_t source_count;
  int64_t target_count;
  bool aligned;           // both tensors start on 16 bytes
  const uint32_t* order;  // optional
  const uint32_t* neighbours;
  const uint32_t* target_of;  // in the edges' own order
  const int64_t* used;        // the edges from this one on are spare, and get 0
  const void* sources;
  const void* targets;
  const void* owners;  // optional EdgeNumbers, shaped like targets: only those that name e count
  void* dots;
  // With scores, `targets` is the gradient of attention's result. `dots` then gets the gradient of
  // the score's terms, and `weights` factor * alpha.
  Scores scores;
  const void* factor;  // optional
  const void* lse;
  const void* delta;  // the result . its gradient, for each target and head
  void* weights;
};

// Reports the first negative one.
struct DegreeParams {
  bool is_double;  // else float32
  int64_t nodes;
  const void* degrees;
};

void run(const GatherParams& params, const kernel::CpuContext& context);
void run(const SddmmParams& params, const kernel::CpuContext& context);
void run(const DegreeParams& params, const kernel::CpuContext& context);

void run(const GatherParams& params, const kernel::CudaContext& context);
void run(const SddmmParams& params, const kernel::CudaContext& context);
void run(const DegreeParams& params, const kernel::CudaContext& context);

}  // namespace offgrid::graph
