// The stages of a float32 transform on CUDA, and the mix between two transforms.
//
//   fields [planes, nlat, nlon]
//      | RingFftParams, or libtorch's FFT and FoldParams
//   halves [rows, orders, 2 parities, plane_pitch]     sums and differences of mirrored rows
//      | LegendreParams
//   triangle [l, m <= l, planes]                       which MixParams maps to another
//      | TriangleParams
//   square [planes, L, L]
//
// All but the fields are complex, as pairs of floats.
#pragma once

#include <cstdint>

#include "core/kernel/config.h"
#include "core/kernel/context.h"
#include "core/kernel/fast_divisor.h"

namespace offgrid::sphere {

// The coefficients below a degree.
OFFGRID_SHARED_FN constexpr int64_t triangle_size(int64_t degrees) {
  return degrees * (degrees + 1) / 2;
}

// Where an order starts in a table by order, and then by degree from that order on.
OFFGRID_SHARED_FN constexpr int64_t order_start(int64_t order, int64_t degrees) {
  return triangle_size(degrees) - triangle_size(degrees - order);
}

constexpr int kFftPlanes = 8;  // a block takes at most so many, and plane_pitch is a multiple
constexpr int kFftRadices[] = {12, 10, 8, 6, 4, 2, 9, 7, 5, 3};
constexpr int kMaxRing = 12000;  // one must fit in shared memory
constexpr int kMaxFftPasses = 8;

// It splits each stretch of radix x span values into `radix` stretches.
struct FftPass {
  int radix;
  kernel::FastDivisor span;
  int first_twiddle;  // of its [radix - 1, span]
};

// Between the halves and the rings' spectra [planes, nlat, nlon / 2 + 1].
struct FoldParams {
  bool synthesises;
  int64_t planes;
  int64_t plane_pitch;
  int nlat;
  int nlon;
  int rows;  // the first nlat - rows have a mirror image
  int orders;
  float mirror_sign;    // of that image, in the first parity
  const float* by_row;  // [nlat] and [orders]: what the spectra are multiplied by
  const float* by_order;
  const float* in;
  float* out;
};

// The same with the FFT, so that the fields take the place of the spectra.
struct RingFftParams : FoldParams {
  int pass_count;
  FftPass passes[kMaxFftPasses];
  const float* twiddles;  // complex
  const int* places;      // [nlon / 2 + 1, 2]: where the passes leave the frequencies m and -m
};

struct LegendreParams {
  bool synthesises;
  bool is_exact;  // else it multiplies in TF32
  int planes;
  int plane_pitch;
  int rows;
  int orders;
  int degrees;
  int table_pitch;
  const float* table;  // [m, l >= m, table_pitch]
  const float* in;
  float* out;
};

struct TriangleParams {
  bool unpacks;
  int64_t planes;
  int degrees;
  const float* by_degree;  // what the coefficients are multiplied by, or null
  const float* in;
  float* out;
};

// Three products that are each other's gradients, for triangles x [l, m, batch, groups, inputs] and
// y [l, m, batch, groups, outputs], and weights w [l, groups, inputs, outputs].
enum class MixProduct : uint8_t {
  kOutputs,  // y = x w
  kInputs,   // x = y w^H
  kWeights,  // w = x^H y
};

struct MixParams {
  MixProduct product;
  bool is_exact;
  int degrees;
  int batch;
  int groups;
  int inputs;
  int outputs;
  const float* left;  // the two operands, in the order above
  const float* right;
  float* out;
};

void run(const FoldParams& params, const kernel::CudaContext& context);
void run(const RingFftParams& params, const kernel::CudaContext& context);
void run(const LegendreParams& params, const kernel::CudaContext& context);
void run(const TriangleParams& params, const kernel::CudaContext& context);
void run(const MixParams& params, const kernel::CudaContext& context);

}  // namespace offgrid::sphere
