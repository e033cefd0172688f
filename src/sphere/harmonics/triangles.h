// Transforms in float32 on CUDA, by way of the triangle of coefficients [l, m <= l, planes, 2].
#pragma once

#include "sphere/harmonics/harmonics.h"

namespace offgrid::sphere {

// The kernels count planes times degrees in 32 bits.
constexpr int64_t kMostTrianglePlanes = 1 << 19;

// Whether the functions below take real numbers like these.
bool takes_triangles(const at::Tensor& x);

// A view of `pairs` [..., 2] as complex numbers needs them dense, on an even offset.
at::Tensor dense_pairs(const at::Tensor& pairs);

// From fields [planes, nlat, nlon], and back into dense ones. They leave stage.by_degree out.
at::Tensor analyse_to_triangle(const Harmonics& plan, const LegendreStage& stage,
                               const at::Tensor& fields);
void synthesise_from_triangle(const Harmonics& plan, const LegendreStage& stage,
                              const at::Tensor& triangle, const at::Tensor& fields);

// From [planes, L, L, 2], and back into a dense one, times `by_degree` if that is defined.
at::Tensor pack_triangle(std::string_view op, const at::Tensor& square,
                         const at::Tensor& by_degree);
void unpack_triangle(std::string_view op, const at::Tensor& triangle, const at::Tensor& by_degree,
                     const at::Tensor& square);

}  // namespace offgrid::sphere
