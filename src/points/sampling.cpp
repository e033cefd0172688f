// Farthest point sampling.
#include <algorithm>
#include <numeric>
#include <vector>

#include "offgrid/ops/points.h"

#include "core/checks.h"
#include "core/op.h"
#include "points/kernels.h"
#include "points/layout.h"

namespace offgrid::points {
namespace {

using at::Tensor;

// Where each cloud's picks go. `offsets` keeps them on the device if the clouds differ.
Clouds plan_picks(std::string_view op, core::Launch& launch, const Tensor& xyz, int64_t clouds,
                  at::IntArrayRef npoint, Tensor& offsets) {
  TORCH_CHECK(npoint.size() == 1 || std::cmp_equal(npoint.size(), clouds), op,
              ": npoint must have one entry, or one for each of the ", clouds, " clouds, but has ",
              npoint.size());
  std::vector<int> sums{0};
  for (const int64_t count : npoint) {
    core::check_not_negative(op, "npoint", count);
    TORCH_CHECK(count == 0 || clouds == 0 || xyz.numel() > 0, op,
                ": the clouds have no points, but npoint is ", count);
    sums.push_back(equal_clouds(op, 1, std::min(count, kMaxRows + 1) + sums.back()).rows);
  }
  if (npoint.size() == 1) {
    return equal_clouds(op, clouds, npoint[0]);
  }
  offsets = core::allocate({clouds + 1}, at::kInt, xyz.device());
  launch(UploadParams{.values = sums.data(),
                      .count = static_cast<int>(sums.size()),
                      .out = core::output_as<int>(offsets)});
  return {.count = static_cast<int>(clouds),
          .rows = sums.back(),
          .offsets = core::output_as<int>(offsets)};
}

Tensor allocate_picks(const Tensor& xyz, const OptionalTensor& xyz_cnt, core::SizesRef npoint) {
  if (!xyz_cnt.has_value()) {
    return core::allocate({xyz.sym_size(0), npoint[0]}, at::kInt, xyz.device());
  }
  const SymInt total = npoint.size() == 1
                           ? npoint[0] * xyz_cnt->sym_numel()
                           : std::accumulate(npoint.begin(), npoint.end(), SymInt(0));
  return core::allocate({total}, at::kInt, xyz.device());
}

Tensor sample_farthest(const Tensor& xyz, const OptionalTensor& xyz_cnt, core::SizesRef npoint,
                       const OptionalTensor& start, bool skip_holes, std::string_view op) {
  const bool is_stack = xyz_cnt.has_value();
  check_coordinates(op, "xyz", xyz, is_stack);
  TORCH_CHECK(is_stack || npoint.size() == 1, op, ": a batch takes one npoint, but has ",
              npoint.size());
  if (xyz.is_meta()) {
    return allocate_picks(xyz, xyz_cnt, npoint);
  }
  core::Launch launch(op, xyz.device());
  std::optional<StackedClouds> stack;
  const Clouds clouds =
      is_stack ? stack.emplace(op, launch, xyz, Counts{"xyz_cnt", *xyz_cnt, xyz.size(0)}).points
               : equal_clouds(op, xyz.size(0), xyz.size(1));
  const Tensor starts = core::dense(start);
  if (starts.defined()) {
    core::check_index(op, "start", starts);
    core::check_same_device(op, "start", starts, "xyz", xyz);
    core::check_shape(op, "start", starts, {clouds.count}, "[B]");
  }
  Tensor offsets;
  const Clouds picks =
      plan_picks(op, launch, xyz, clouds.count, C10_AS_INTARRAYREF_SLOW(npoint), offsets);
  Tensor out = allocate_picks(xyz, xyz_cnt, npoint);
  if (picks.rows > 0) {
    const Tensor dense = widened(xyz);
    launch(SampleParams{.points = clouds,
                        .picks = picks,
                        .is_double = dense.scalar_type() == at::kDouble,
                        .counts_from_stack = is_stack,
                        .skips_holes = skip_holes,
                        .xyz = core::input_data(dense),
                        .start = core::index_view(starts),
                        .out = core::output_as<int>(out)});
  }
  return out;
}

constexpr std::string_view kSampleBatch = "farthest_point_sample";
constexpr std::string_view kSampleStack = "stack_farthest_point_sample";

Tensor sample_batch(const Tensor& xyz, SymInt npoint, const OptionalTensor& start,
                    bool skip_holes) {
  return core::below<sample_farthest>(xyz, std::nullopt, npoint, start, skip_holes, kSampleBatch);
}

Tensor sample_stack(const Tensor& xyz, const Tensor& xyz_cnt, core::SizesRef npoint,
                    const OptionalTensor& start, bool skip_holes) {
  return core::below<sample_farthest>(xyz, xyz_cnt, npoint, start, skip_holes, kSampleStack);
}

TORCH_LIBRARY_FRAGMENT(offgrid, library) {
  core::define<sample_farthest>(library,
                                "_sample_farthest(Tensor xyz, Tensor? xyz_cnt, SymInt[] npoint, "
                                "Tensor? start, bool skip_holes, str op) -> Tensor");
  // A C++ caller by name passes every argument, so `skip_holes` needs overloads of its own.
  const std::string_view batch = "(Tensor xyz, SymInt npoint, Tensor? start=None";
  const std::string_view stack =
      "(Tensor xyz, Tensor xyz_cnt, SymInt[1] npoint, Tensor? start=None";
  const std::string_view holes = ", bool skip_holes=False) -> Tensor";
  core::define_composite(library, c10::str(kSampleBatch, batch, ") -> Tensor"),
                         [](const Tensor& xyz, SymInt npoint, const OptionalTensor& start) {
                           return sample_batch(xyz, npoint, start, false);
                         });
  core::define_composite(library, c10::str(kSampleBatch, ".holes", batch, holes), sample_batch);
  core::define_composite(
      library, c10::str(kSampleStack, stack, ") -> Tensor"),
      [](const Tensor& xyz, const Tensor& xyz_cnt, core::SizesRef npoint,
         const OptionalTensor& start) { return sample_stack(xyz, xyz_cnt, npoint, start, false); });
  core::define_composite(library, c10::str(kSampleStack, ".holes", stack, holes), sample_stack);
}

}  // namespace
}  // namespace offgrid::points

namespace offgrid::ops {

at::Tensor farthest_point_sample(const at::Tensor& xyz, int64_t npoint,
                                 const std::optional<at::Tensor>& start, bool skip_holes) {
  return points::sample_batch(xyz, npoint, start, skip_holes);
}

at::Tensor stack_farthest_point_sample(const at::Tensor& xyz, const at::Tensor& xyz_cnt,
                                       at::IntArrayRef npoint,
                                       const std::optional<at::Tensor>& start, bool skip_holes) {
  return points::sample_stack(xyz, xyz_cnt, c10::fromIntArrayRefSlow(npoint), start, skip_holes);
}

}  // namespace offgrid::ops
