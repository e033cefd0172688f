// Runs the sparse stage with a plan, and the planned contraction, which is that stage alone.
#include <limits>

#include "core/checks.h"
#include "sphere/filters.h"
#include "sphere/layouts.h"
#include "sphere/linear_map.h"

namespace offgrid::sphere {
namespace {

using at::Tensor;
using kernel::ceil_div;

int table_kind(const Work& work, const Stage& stage) {
  const bool splits = work.exact && work.device.is_cuda();
  return static_cast<int>(work.dtype) * 8 + (splits ? 4 : 0) + (stage.expands ? 2 : 0) +
         (stage.direction.transposes ? 1 : 0);
}

void run_stencil(const Work& work, const Stage& stage, const Planes& planes) {
  const Direction& direction = stage.direction;
  const auto& tables = direction.filters->tables.on(work.device, table_kind(work, stage),
                                                    [&] { return tap_lists(stage, work.dtype); });
  run(StencilParams{.planes = planes,
                    .is_double = work.dtype == at::kDouble,
                    .expands = stage.expands,
                    .kernels = direction.kernels(),
                    .source = direction.source(),
                    .target = direction.target(),
                    .length = direction.geometry().coarse.columns,
                    .list_starts = table_data<int64_t>(tables[0]),
                    .taps = table_data<Tap>(tables[1]),
                    .values = core::input_data(tables[2])},
      kernel::CpuContext{});
}

// Vectors of 4 cells must be aligned, and must not straddle the seam. Rings of other lengths are
// written out twice, so that nothing wraps.
Tensor in_whole_vec4s(const Tensor& source) {
  const int64_t columns = source.size(-1);
  if (columns % kVec4 == 0) {
    return core::vector_aligned(source) ? source : source.clone();
  }
  const int64_t pitch = (ceil_div<int64_t>(2 * columns, kVec4) + 1) * kVec4;
  core::Sizes sizes(source.sym_sizes());
  sizes.back() = pitch;
  const Tensor rings = core::allocate(sizes, source.scalar_type(), source.device());
  for (int64_t first = 0; first < pitch; first += columns) {
    rings.slice(-1, first, first + columns).copy_(source.slice(-1, 0, pitch - first));
  }
  return rings;
}

void run_toeplitz(const Work& work, const Stage& stage, Planes planes, const Tensor& source,
                  at::ScalarType target_dtype, int64_t padding) {
  const Direction& direction = stage.direction;
  core::Launch launch(work.op, work.device);
  const auto& tables = direction.filters->tables.on(
      work.device, table_kind(work, stage),
      [&] { return toeplitz_bands(stage, work.dtype, work.exact); },
      /*host_tables=*/1);
  const Tensor rings = in_whole_vec4s(source);
  planes.source = core::input_data(rings);
  const Banding banding(stage);
  const auto segments = ceil_div<int64_t>(direction.geometry().coarse.columns, kSegment);
  const int64_t source_plane = rings.numel() / planes.count;
  // A warp's 64 segments are addressed with 32 bits, and so are the segments themselves.
  const int64_t widest_plane =
      std::max(source_plane, stage.target_kernels() * (direction.target().points() + padding));
  TORCH_CHECK((64 / segments + 2) * widest_plane <= std::numeric_limits<uint32_t>::max() &&
                  planes.count * segments <= std::numeric_limits<int32_t>::max() / 2,
              work.op, ": ", planes.count, " planes of ", widest_plane,
              " cells are too large for the CUDA kernel");
  const auto narrow = [](int64_t value) { return static_cast<int>(value); };
  launch.on_cuda(ToeplitzParams{
      .planes = planes,
      .arithmetic = work.arithmetic(),
      .source_dtype = core::kernel_dtype(source.scalar_type()),
      .target_dtype = core::kernel_dtype(target_dtype),
      .strips_per_band = banding.strips_per_band,
      .first_band = narrow(banding.bands_before(planes.first_row)),
      .end_band = narrow(banding.bands_before(planes.first_row + planes.rows)),
      .host_step_starts = table_data<int32_t>(tables[0]),
      .step_starts = table_data<int32_t>(tables[1]),
      .strips = table_data<Strip>(tables[2]),
      .vec4s = table_data<SourceVec4>(tables[3]),
      .weights = core::input_data(tables[4]),
      .segments = narrow(segments),
      .source_plane = source_plane,
      .source_pitch = narrow(rings.size(-1)),
      .source_advance = narrow(kSegment * stage.adjoint().target_phases()),
      .target_kernels = narrow(stage.target_kernels()),
      .target_plane = static_cast<uint32_t>(planes.rows * direction.target().columns + padding),
      .target_columns = narrow(direction.target().columns),
      .target_advance = narrow(kSegment * stage.target_phases())});
}

}  // namespace

void run_stage(const Work& work, const Stage& stage, const Tensor& source, const Tensor& target,
               const StageOptions& options) {
  if (target.numel() == 0 || work.device.is_meta()) {
    return;
  }
  const Planes planes{
      .count = source.numel() / (stage.source_kernels() * stage.direction.source().points()),
      .source = core::input_data(source),
      .target = core::output_data(target),
      .first_row = options.first_row,
      .rows = target.size(-2),
      .bias = core::input_data(options.bias),
      .first_channel = options.first_channel,
      .channels = options.bias.defined() ? options.bias.numel() : 0};
  if (work.device.is_cpu()) {
    run_stencil(work, stage, planes);
  } else {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    run_toeplitz(work, stage, planes, source, target.scalar_type(), options.target_padding);
  }
}

Tensor run_contraction(std::string_view op, const Stage& stage, const Tensor& x) {
  const Work work(op, x.device(), x.scalar_type());
  const Shape target = stage.direction.target();
  core::Sizes sizes{x.size(0), x.size(1), target.rows, target.columns};
  if (stage.expands) {
    sizes.insert(sizes.begin() + 2, stage.target_kernels());
  }
  const Tensor result = core::allocate(sizes, work.dtype, x.device());
  run_stage(work, stage, work.readable(x), result);
  return result.to(x.scalar_type());
}

Tensor contract(std::string_view op, const Stage& stage, const Tensor& x) {
  core::check_floating(op, "inp", x);
  const Shape source = stage.direction.source();
  if (stage.expands) {
    core::check_shape(op, "inp", x, {-1, -1, source.rows, source.columns}, "[B, C, Hf, Wf]");
  } else {
    core::check_shape(op, "inp", x, {-1, -1, stage.source_kernels(), source.rows, source.columns},
                      "[B, C, K, Hc, Wc]");
  }
  const LinearMap::Run run = [=](const Tensor& planes, bool is_adjoint) {
    return run_contraction(op, is_adjoint ? stage.adjoint() : stage, planes);
  };
  return LinearMap::apply(x, run, false);
}

}  // namespace offgrid::sphere

namespace offgrid::ops {

at::Tensor disco_contract(const at::Tensor& inp, const DiscoPlan& plan) {
  return sphere::contract(
      "disco_contract",
      {.direction = {.filters = plan.filters(), .transposes = false}, .expands = true}, inp);
}

at::Tensor disco_contract_transpose(const at::Tensor& inp, const DiscoPlan& plan) {
  return sphere::contract(
      "disco_contract_transpose",
      {.direction = {.filters = plan.filters(), .transposes = true}, .expands = false}, inp);
}

}  // namespace offgrid::ops
