#include "points/layout.h"

#include <algorithm>

#include "core/checks.h"
#include "core/faults.h"
#include "points/kernels.h"

namespace offgrid::points {
namespace {

void check_rows(std::string_view op, int64_t clouds, int64_t rows) {
  TORCH_CHECK(std::max(clouds, rows) <= kMaxRows, op, ": a call takes at most ", kMaxRows,
              " clouds, points or centres, but has ", std::max(clouds, rows));
}

void check_counts(std::string_view op, const at::Tensor& data, const Counts& counts) {
  core::check_index(op, counts.name, counts.sizes);
  core::check_one_dimensional(op, counts.name, counts.sizes);
  core::check_same_device(op, counts.name, counts.sizes, "the data", data);
  check_rows(op, counts.sizes.numel(), counts.rows);
  TORCH_CHECK(counts.sizes.numel() > 0 || counts.rows == 0, op, ": ", counts.name,
              ": there are no counts, but there are ", counts.rows, " rows");
}

}  // namespace

void check_coordinates(std::string_view op, std::string_view name, const at::Tensor& xyz,
                       bool is_stack) {
  core::check_floating(op, name, xyz);
  TORCH_CHECK(xyz.dim() == (is_stack ? 2 : 3) && core::agree(xyz.sym_size(-1), 3), op, ": ", name,
              " must be ", is_stack ? "[points, 3]" : "[clouds, points, 3]", ", but has shape ",
              xyz.sym_sizes());
}

void check_coordinate_pair(std::string_view op, std::string_view first_label,
                           const at::Tensor& first, std::string_view second_label,
                           const at::Tensor& second, bool is_stack) {
  check_coordinates(op, first_label, first, is_stack);
  check_coordinates(op, second_label, second, is_stack);
  core::check_same_device(op, second_label, second, first_label, first);
  TORCH_CHECK(is_stack || core::agree(first.sym_size(0), second.sym_size(0)), op, ": ", first_label,
              " has ", first.sym_size(0), " clouds, but ", second_label, " has ",
              second.sym_size(0));
  TORCH_CHECK((first.scalar_type() == at::kDouble) == (second.scalar_type() == at::kDouble), op,
              ": ", first_label, " is ", first.scalar_type(), ", but ", second_label, " is ",
              second.scalar_type());
}

at::Tensor widened(const at::Tensor& xyz) {
  return (xyz.element_size() == 2 ? xyz.to(at::kFloat) : xyz).contiguous();
}

Clouds equal_clouds(std::string_view op, int64_t count, int64_t size) {
  check_rows(op, count, size);
  check_rows(op, count, count * size);
  return {.count = static_cast<int>(count),
          .rows = static_cast<int>(count * size),
          .common_size = static_cast<int>(size)};
}

StackedClouds::StackedClouds(std::string_view op, core::Launch& launch, const at::Tensor& data,
                             const Counts& of_points, const std::optional<Counts>& of_centres) {
  check_counts(op, data, of_points);
  const int64_t count = of_points.sizes.numel();
  if (of_centres.has_value()) {
    check_counts(op, data, *of_centres);
    TORCH_CHECK(of_centres->sizes.numel() == count, op, ": ", of_points.name, " has ", count,
                " clouds, but ", of_centres->name, " has ", of_centres->sizes.numel());
  }
  offsets_ = core::allocate({2, count + 1}, at::kInt, data.device());
  const at::Tensor point_sizes = of_points.sizes.contiguous();
  const at::Tensor centre_sizes =
      of_centres.has_value() ? of_centres->sizes.contiguous() : at::Tensor();
  const auto list = [&](const Counts& counts, const at::Tensor& sizes, int64_t place,
                        Clouds& clouds) {
    int* offsets = core::output_as<int>(offsets_) + place;
    clouds = {.count = static_cast<int>(count),
              .rows = static_cast<int>(counts.rows),
              .offsets = offsets};
    return CountList{
        .counts = core::index_view(sizes),
        .rows = clouds.rows,
        .subject = core::lasting_name(std::string(op).append(": ").append(counts.name)),
        .offsets = offsets};
  };
  launch(OffsetsParams{.clouds = static_cast<int>(count),
                       .points = list(of_points, point_sizes, 0, points),
                       .centres = of_centres.has_value()
                                      ? list(*of_centres, centre_sizes, count + 1, centres)
                                      : CountList{}});
}

}  // namespace offgrid::points
