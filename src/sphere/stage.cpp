// Runs the sparse stage with a plan, and the planned contraction, which is that stage alone.
#include <limits>

#include "core/checks.h"
#include "sphere/filters.h"
#include "sphere/layouts.h"
#include "sphere/linear_map.h"
#include "sphere/padding.h"

namespace offgrid::sphere {
namespace {

using at::Tensor;
using kernel::ceil_div;

int table_kind(const Work& work, const Stage& stage, bool on_wgmma = false) {
  const bool splits = work.exact && work.device.is_cuda();
  return static_cast<int>(work.dtype) * 16 + (on_wgmma ? 8 : 0) + (splits ? 4 : 0) +
         (stage.expands ? 2 : 0) + (stage.direction.transposes ? 1 : 0);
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

// That kernel has no split-K, so with few segments the card would wait for the polar bands. Those
// are longest where rings are reduced without a stride.
bool suits_wgmma(const Work& work, const Stage& stage, core::Launch& launch, int64_t segments,
                 int64_t target_columns) {
  const int64_t min_segments = stage.expands || stage.target_phases() > 1 ? 1536 : 3072;
  bool answer = false;
  if ((work.exact || at::elementSize(work.dtype) == 2) && segments >= min_segments &&
      target_columns % 2 == 0) {
    launch.on_cuda(WgmmaQuery{&answer});
  }
  return answer;
}

void run_toeplitz(const Work& work, const Stage& stage, const Planes& planes, const Tensor& source,
                  const Tensor& target) {
  const Direction& direction = stage.direction;
  core::Launch launch(work.op, work.device);
  const auto segments = ceil_div<int64_t>(direction.geometry().coarse.columns, kSegment);
  // A warp's 64 segments are addressed with 32 bits, and so are the segments themselves.
  const int64_t widest_plane = std::max(stage.source_kernels() * source.size(-1),
                                        stage.target_kernels() * planes.rows * target.size(-1));
  TORCH_CHECK((64 / segments + 2) * widest_plane <= std::numeric_limits<uint32_t>::max() &&
                  planes.count * segments <= std::numeric_limits<int32_t>::max() / 2,
              work.op, ": ", planes.count, " planes of ", widest_plane,
              " cells are too large for the CUDA kernel");
  const Banding banding(work, stage,
                        suits_wgmma(work, stage, launch, planes.count * segments, target.size(-1)));
  const auto& tables = direction.filters->tables.on(
      work.device, table_kind(work, stage, banding.on_wgmma),
      [&] { return toeplitz_bands(work, stage, banding); }, /*host_tables=*/1);
  const auto narrow = [](int64_t value) { return static_cast<int>(value); };
  launch.on_cuda(ToeplitzParams{
      .planes = planes,
      .arithmetic = work.arithmetic(),
      .source_dtype = core::kernel_dtype(source.scalar_type()),
      .target_dtype = core::kernel_dtype(target.scalar_type()),
      .on_wgmma = banding.on_wgmma,
      .strips_per_band = banding.strips_per_band,
      .first_band = narrow(banding.first_band(planes.first_row)),
      .end_band = narrow(banding.end_band(planes.first_row + planes.rows)),
      .host_step_starts = table_data<int32_t>(tables[0]),
      .step_starts = table_data<int32_t>(tables[1]),
      .strips = table_data<Strip>(tables[2]),
      .vec4s = table_data<SourceVec4>(tables[3]),
      .weights = core::input_data(tables[4]),
      .segments = narrow(segments),
      .source_plane = static_cast<uint32_t>(stage.source_kernels() * source.size(-1)),
      .source_columns = narrow(direction.source().columns),
      .source_advance = narrow(kSegment * stage.adjoint().target_phases()),
      .target_kernels = narrow(stage.target_kernels()),
      .target_plane = static_cast<uint32_t>(planes.rows * target.size(-1)),
      .target_columns = narrow(target.size(-1)),
      .target_advance = narrow(kSegment * stage.target_phases())});
}

}  // namespace

Tensor stage_source(const Work& work, const Direction& direction, const Tensor& planes) {
  if (!work.device.is_cuda() || planes.numel() == 0) {
    return planes.flatten(-2);
  }
  if (planes.size(-1) % kVec4 == 0) {
    return (core::vector_aligned(planes) ? planes : planes.clone()).flatten(-2);
  }
  const auto make = [&] {
    const std::vector<RingSpan> rings = source_rings(direction);
    return std::vector{to_tensor(std::vector{rings.back().start + rings.back().length}, at::kLong),
                       to_tensor(rings, at::kLong)};
  };
  const auto& tables = direction.filters->tables.on(work.device, direction.transposes ? -1 : -2,
                                                    make, /*host_tables=*/1);
  core::Sizes sizes(planes.sym_sizes().slice(0, planes.dim() - 1));
  sizes.back() = *table_data<int64_t>(tables[0]);
  const Tensor cells = core::allocate(sizes, work.dtype, work.device);
  copy_rings(work, planes, cells.unsqueeze(-2), table_data<RingSpan>(tables[1]));
  return cells;
}

void run_stage(const Work& work, const Stage& stage, const Tensor& source, const Tensor& target,
               const StageOptions& options) {
  if (target.numel() == 0 || work.device.is_meta()) {
    return;
  }
  const Planes planes{.count = source.numel() / (stage.source_kernels() * source.size(-1)),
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
    run_toeplitz(work, stage, planes, source, target);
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
  run_stage(work, stage, stage_source(work, stage.direction, work.readable(x)), result);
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
