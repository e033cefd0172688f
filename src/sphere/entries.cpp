#include "sphere/entries.h"

#include <array>
#include <limits>

#include "core/checks.h"
#include "core/launch.h"
#include "sphere/tables.h"

namespace offgrid::sphere {
namespace {

using at::Tensor;

constexpr int64_t kMaxIndices = std::numeric_limits<int32_t>::max();

void check_arrays(std::string_view op, const ops::Psi& psi) {
  core::check_numeric(op, "val", psi.val);
  core::check_one_dimensional(op, "val", psi.val);
  TORCH_CHECK(psi.val.numel() <= kMaxIndices, op, ": psi has ", psi.val.numel(),
              " entries, but may have fewer than 2^31");
  const auto check = [&](std::string_view name, const Tensor& index, int64_t size,
                         std::string_view shape) {
    core::check_index(op, name, index);
    core::check_shape(op, name, index, {size}, shape);
    core::check_same_device(op, name, index, "val", psi.val);
  };
  check("ker_idx", psi.ker_idx, psi.val.numel(), "as long as val");
  check("row_idx", psi.row_idx, psi.val.numel(), "as long as val");
  check("col_idx", psi.col_idx, psi.val.numel(), "as long as val");
  check("roff_idx", psi.roff_idx, -1, "[runs + 1]");
  TORCH_CHECK(psi.roff_idx.numel() > 0, op,
              ": roff_idx is empty, but must end with the entry count");
}

}  // namespace

void check_geometry(std::string_view op, const Geometry& geometry) {
  const auto [kernels, fine, coarse] = geometry;
  TORCH_CHECK(kernels >= 1, op, ": K must be at least 1, but is ", kernels);
  for (const Shape& shape : {fine, coarse}) {
    TORCH_CHECK(shape.rows >= 1 && shape.columns >= 1, op,
                ": a grid needs rows and columns, but one is ", shape.rows, " x ", shape.columns);
    TORCH_CHECK(kernels <= kMaxIndices / 2 / shape.rows / shape.columns, op, ": K = ", kernels,
                " times ", shape.rows, " x ", shape.columns,
                " cells is too many; the product must be below 2^30");
  }
  TORCH_CHECK(
      fine.columns % coarse.columns == 0, op, ": the fine grid's ", fine.columns,
      " longitudes must be a multiple of the coarse grid's ", coarse.columns,
      " (a convolution goes from fine to coarse, and a transposed one from coarse to fine)");
}

Decoded decode(std::string_view op, const ops::Psi& psi, const Geometry& geometry,
               bool transposes) {
  check_geometry(op, geometry);
  check_arrays(op, psi);
  const int64_t count = psi.val.numel();
  core::Launch launch(op, psi.val.device());
  Decoded decoded{.places = core::allocate({count, sizeof(Entry)}, at::kByte, psi.val.device()),
                  .target_rings = core::allocate({count}, at::kInt, psi.val.device())};
  const std::array indices{psi.roff_idx.contiguous(), psi.ker_idx.contiguous(),
                           psi.row_idx.contiguous(), psi.col_idx.contiguous()};
  launch(DecodeParams{.geometry = geometry,
                      .run_starts = core::index_view(indices[0]),
                      .kernel_of = core::index_view(indices[1]),
                      .row_of = core::index_view(indices[2]),
                      .column_of = core::index_view(indices[3]),
                      .runs = psi.roff_idx.numel() - 1,
                      .count = count,
                      .transposes = transposes,
                      .entries = core::output_as<Entry>(decoded.places),
                      .target_rings = core::output_as<int32_t>(decoded.target_rings)});
  return decoded;
}

Entries entries_of(std::string_view op, const ops::Psi& psi, const Geometry& geometry) {
  ops::Psi host = psi;
  for (Tensor* array : {&host.roff_idx, &host.ker_idx, &host.row_idx, &host.col_idx, &host.val}) {
    *array = array->defined() ? array->detach().cpu() : Tensor();
  }
  const Tensor places = decode(op, host, geometry, /*transposes=*/false).places;
  const Tensor values = host.val.to(at::kDouble).contiguous();
  TORCH_CHECK(values.isfinite().all().item<bool>(), op, ": val holds a NaN or an infinity");
  return {.geometry = geometry,
          .places = {table_data<Entry>(places), table_data<Entry>(places) + values.numel()},
          .values = {table_data<double>(values), table_data<double>(values) + values.numel()}};
}

ops::Psi psi_of(const Entries& entries) {
  const Tensor places =
      to_tensor(entries.places, at::kInt).view({std::ssize(entries.places), 4}).to(at::kLong);
  std::vector<int64_t> run_starts;
  for (int64_t e = 0; e < std::ssize(entries.places); ++e) {
    const Entry* entry = &entries.places[e];
    if (e == 0 || entry->kernel != entry[-1].kernel || entry->coarse_row != entry[-1].coarse_row) {
      run_starts.push_back(e);
    }
  }
  run_starts.push_back(std::ssize(entries.places));
  return {.roff_idx = to_tensor(run_starts, at::kLong),
          .ker_idx = places.select(1, 0).contiguous(),
          .row_idx = places.select(1, 1).contiguous(),
          .col_idx = places.select(1, 3).add(places.select(1, 2), entries.geometry.fine.columns),
          .val = to_tensor(entries.values, at::kDouble),
          .K = entries.geometry.kernels};
}

}  // namespace offgrid::sphere
