#include "sphere/resampling.h"

#include <algorithm>
#include <memory>
#include <numbers>

#include "offgrid/ops/sphere.h"

namespace offgrid::sphere {
namespace {

using at::Tensor;
using Between = Resampling::Between;
using std::numbers::pi;

enum TableKind : uint8_t { kTaps, kTransposedTaps, kNeighbours };

std::shared_ptr<const Resampling> make_plan(const Grid& from, const Grid& to) {
  auto plan = std::make_shared<Resampling>();
  plan->is_identity = from.colatitudes == to.colatitudes && from.shape.columns == to.shape.columns;
  std::vector<double> known = from.colatitudes;
  plan->added_poles = MissingPoles::of(from);
  if (plan->added_poles.north) {
    known.insert(known.begin(), 0);
  }
  if (plan->added_poles.south) {
    known.push_back(pi);
  }
  plan->source = {.rows = std::ssize(known), .columns = from.shape.columns};
  plan->target = to.shape;
  for (const double theta : to.colatitudes) {
    const auto high = std::upper_bound(known.begin() + 1, known.end() - 1, theta);
    const auto index = static_cast<int32_t>(high - known.begin());
    plan->axes[0].push_back(
        {.low = index - 1, .high = index, .fraction = (theta - high[-1]) / (*high - high[-1])});
  }
  for (int64_t column = 0; column < to.shape.columns; ++column) {
    const int64_t scaled = column * from.shape.columns;
    const int64_t low = scaled / to.shape.columns;
    plan->axes[1].push_back({.low = static_cast<int32_t>(low),
                             .high = static_cast<int32_t>((low + 1) % from.shape.columns),
                             .fraction = static_cast<double>(scaled % to.shape.columns) /
                                         static_cast<double>(to.shape.columns)});
  }
  return plan;
}

// Appends the three arrays of an AxisTaps. A weight of 0 is no tap, so that it passes on no NaN.
void append_taps(const std::vector<Between>& axis, int64_t sources, bool transposes,
                 std::vector<Tensor>& tables) {
  std::vector<std::vector<std::pair<int32_t, double>>> lists(transposes ? sources : axis.size());
  for (int32_t i = 0; i < std::ssize(axis); ++i) {
    for (const auto& [source, weight] : {std::pair(axis[i].low, 1 - axis[i].fraction),
                                         std::pair(axis[i].high, axis[i].fraction)}) {
      if (weight != 0) {
        lists[transposes ? source : i].emplace_back(transposes ? i : source, weight);
      }
    }
  }
  std::vector<int32_t> starts{0};
  std::vector<int32_t> indices;
  std::vector<double> weights;
  for (const auto& list : lists) {
    for (const auto& [index, weight] : list) {
      indices.push_back(index);
      weights.push_back(weight);
    }
    starts.push_back(static_cast<int32_t>(indices.size()));
  }
  tables.insert(tables.end(), {to_tensor(starts, at::kInt), to_tensor(indices, at::kInt),
                               to_tensor(weights, at::kDouble)});
}

}  // namespace

Tensor interpolate(const Resampling& plan, const Tensor& x, bool transposes) {
  const Shape target = transposes ? plan.source : plan.target;
  core::Sizes sizes(x.sym_sizes());
  sizes.end()[-2] = target.rows;
  sizes.back() = target.columns;
  core::Launch launch(kResampleOp, x.device());
  const Tensor result = core::allocate(sizes, x.scalar_type(), x.device());
  const auto& tables = plan.tables.on(x.device(), transposes ? kTransposedTaps : kTaps, [&] {
    std::vector<Tensor> made;
    append_taps(plan.axes[0], plan.source.rows, transposes, made);
    append_taps(plan.axes[1], plan.source.columns, transposes, made);
    return made;
  });
  const auto taps = [&](int first) {
    return AxisTaps{.starts = table_data<int32_t>(tables[first]),
                    .indices = table_data<int32_t>(tables[first + 1]),
                    .weights = table_data<double>(tables[first + 2])};
  };
  const Tensor source = x.contiguous();
  launch(SeparableParams{.dtype = core::kernel_dtype(x.scalar_type()),
                         .planes = result.numel() / target.points(),
                         .source_shape = transposes ? plan.target : plan.source,
                         .target_shape = target,
                         .rows = taps(0),
                         .columns = taps(3),
                         .source = core::input_data(source),
                         .target = core::output_data(result)});
  return result;
}

const std::vector<Tensor>& neighbour_tables(const Resampling& plan, c10::Device device) {
  return plan.tables.on(device, kNeighbours, [&] {
    std::vector<Tensor> made;
    for (const std::vector<Between>& axis : plan.axes) {
      const Tensor indices = to_tensor(axis, at::kInt).view({-1, 4}).to(at::kLong);
      made.insert(made.end(),
                  {indices.select(1, 0).contiguous(), indices.select(1, 1).contiguous(),
                   to_tensor(axis, at::kDouble).view({-1, 2}).select(1, 1).contiguous()});
    }
    return made;
  });
}

}  // namespace offgrid::sphere

namespace offgrid::ops {

ResamplePlan::ResamplePlan(const SphereGrid& from, const SphereGrid& to)
    : resampling_(sphere::make_plan(from.grid(), to.grid())) {}

// An added pole is the mean of the nearest ring.
std::vector<Rows> ResamplePlan::rows_read() const {
  const sphere::Resampling& plan = *resampling_;
  const auto given_row = [&](int64_t row) {
    return std::clamp<int64_t>(row - (plan.added_poles.north ? 1 : 0), 0,
                               plan.source.rows - plan.added_poles.count() - 1);
  };
  std::vector<Rows> reads;
  for (const sphere::Resampling::Between& place : plan.axes[0]) {
    const int64_t row = std::ssize(reads);
    reads.push_back(plan.is_identity ? Rows{row, row + 1}
                                     : Rows{given_row(place.low), given_row(place.high) + 1});
  }
  return reads;
}

ResamplePlan ResamplePlan::cropped(Rows from, Rows to) const {
  const sphere::Resampling& whole = *resampling_;
  auto part = std::make_shared<sphere::Resampling>();
  part->is_identity = whole.is_identity;
  part->added_poles = {
      whole.added_poles.north && from.begin == 0,
      whole.added_poles.south && from.end == whole.source.rows - whole.added_poles.count()};
  part->source = {.rows = from.size() + part->added_poles.count(), .columns = whole.source.columns};
  part->target = {.rows = to.size(), .columns = whole.target.columns};
  part->axes[1] = whole.axes[1];
  const auto dropped =
      static_cast<int32_t>(from.begin + (whole.added_poles.north && from.begin > 0 ? 1 : 0));
  for (int64_t row = to.begin; row < to.end; ++row) {
    const auto [low, high, fraction] = whole.axes[0][row];
    part->axes[0].push_back({low - dropped, high - dropped, fraction});
  }
  return ResamplePlan(std::move(part));
}

}  // namespace offgrid::ops
