#include "sphere/harmonics/triangles.h"

#include <ATen/ATen.h>

#include "core/precision.h"
#include "sphere/harmonics/cuda_kernels.h"
#include "sphere/harmonics/ring_fft.h"

namespace offgrid::sphere {
namespace {

using at::Tensor;

void launch_legendre(const Harmonics& plan, const LegendreStage& stage, bool synthesises,
                     const Tensor& halves, const Tensor& triangle) {
  const Tensor& table = plan.table_by_order(stage.function, halves.device());
  core::Launch(stage.op, halves.device())
      .on_cuda(LegendreParams{.synthesises = synthesises,
                              .is_exact = !core::allows_tf32(),
                              .planes = static_cast<int>(triangle.size(1)),
                              .plane_pitch = static_cast<int>(halves.size(3)),
                              .rows = static_cast<int>(plan.rows),
                              .orders = static_cast<int>(plan.orders),
                              .degrees = static_cast<int>(plan.degrees),
                              .table_pitch = static_cast<int>(table.size(1)),
                              .table = table_data<float>(table),
                              .in = (synthesises ? triangle : halves).const_data_ptr<float>(),
                              .out = core::output_as<float>(synthesises ? halves : triangle)});
}

void launch_triangle(std::string_view op, bool unpacks, const Tensor& square,
                     const Tensor& triangle, const Tensor& by_degree) {
  core::Launch(op, square.device())
      .on_cuda(TriangleParams{.unpacks = unpacks,
                              .planes = square.size(0),
                              .degrees = static_cast<int>(square.size(1)),
                              .by_degree = table_data<float>(by_degree),
                              .in = (unpacks ? triangle : square).const_data_ptr<float>(),
                              .out = core::output_as<float>(unpacks ? square : triangle)});
}

}  // namespace

bool takes_triangles(const Tensor& x) {
  return OFFGRID_CUDA != 0 && x.is_cuda() && x.scalar_type() == at::kFloat;
}

Tensor dense_pairs(const Tensor& pairs) {
  return pairs.is_contiguous() && pairs.storage_offset() % 2 == 0
             ? pairs.resolve_neg()
             : pairs.clone(at::MemoryFormat::Contiguous);
}

Tensor analyse_to_triangle(const Harmonics& plan, const LegendreStage& stage,
                           const Tensor& fields) {
  const Tensor halves = halves_of_fields(plan, stage, fields);
  Tensor triangle = fields.new_empty({triangle_size(plan.degrees), fields.size(0), 2});
  launch_legendre(plan, stage, /*synthesises=*/false, halves, triangle);
  return triangle;
}

void synthesise_from_triangle(const Harmonics& plan, const LegendreStage& stage,
                              const Tensor& triangle, const Tensor& fields) {
  const Tensor halves = new_halves(plan, fields.size(0), fields);
  launch_legendre(plan, stage, /*synthesises=*/true, halves, dense_pairs(triangle));
  fields_of_halves(plan, stage, halves, fields);
}

Tensor pack_triangle(std::string_view op, const Tensor& square, const Tensor& by_degree) {
  Tensor triangle = square.new_empty({triangle_size(square.size(1)), square.size(0), 2});
  launch_triangle(op, /*unpacks=*/false, dense_pairs(square), triangle, by_degree);
  return triangle;
}

void unpack_triangle(std::string_view op, const Tensor& triangle, const Tensor& by_degree,
                     const Tensor& square) {
  launch_triangle(op, /*unpacks=*/true, square, dense_pairs(triangle), by_degree);
}

}  // namespace offgrid::sphere
