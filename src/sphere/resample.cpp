// Linear interpolation from one grid to another. The grids' rows and columns are independent, so
// it is a list of taps for each axis, and its gradient is the same with the lists transposed.
#include <algorithm>
#include <array>
#include <memory>
#include <numbers>
#include <vector>

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>

#include "offgrid/ops/sphere.h"

#include "core/op.h"
#include "core/precision.h"
#include "core/saved.h"
#include "sphere/grid.h"

namespace offgrid::sphere {

struct Resampling {
  // A place between two source indices.
  struct Between {
    int32_t low;
    int32_t high;
    double fraction;
  };

  bool is_identity = false;
  bool adds_poles = false;
  Shape source;  // with the poles
  Shape target;
  std::array<std::vector<Between>, 2> axes;
  Tables tables;
};

namespace {

using at::Tensor;
using Between = Resampling::Between;
using Plan = std::shared_ptr<const Resampling>;

constexpr std::string_view kResampleOp = "resample_s2";
using std::numbers::pi;

enum TableKind : uint8_t { kTaps, kTransposedTaps, kNeighbours };

Plan make_plan(const Grid& from, const Grid& to) {
  auto plan = std::make_shared<Resampling>();
  plan->is_identity = from.colatitudes == to.colatitudes && from.shape.columns == to.shape.columns;
  std::vector<double> known = from.colatitudes;
  plan->adds_poles = known.front() > 0;
  if (plan->adds_poles) {
    known.insert(known.begin(), 0);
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

struct Interpolation {
  Plan plan;
  bool transposes;
};

struct Interpolate : core::Function<Interpolate> {
  static Tensor forward(core::AutogradContext* context, const Tensor& x, const Interpolation& how) {
    core::Saved<Interpolation>::put(context, {.plan = how.plan, .transposes = !how.transposes});
    const Resampling& plan = *how.plan;
    const Shape target = how.transposes ? plan.source : plan.target;
    at::DimVector sizes(x.sizes());
    sizes.end()[-2] = target.rows;
    sizes.back() = target.columns;
    core::Launch launch(kResampleOp, x.device());
    const Tensor result = core::allocate(sizes, x.scalar_type(), x.device());
    const auto& tables = plan.tables.on(x.device(), how.transposes ? kTransposedTaps : kTaps, [&] {
      std::vector<Tensor> made;
      append_taps(plan.axes[0], plan.source.rows, how.transposes, made);
      append_taps(plan.axes[1], plan.source.columns, how.transposes, made);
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
                           .source_shape = how.transposes ? plan.target : plan.source,
                           .target_shape = target,
                           .rows = taps(0),
                           .columns = taps(3),
                           .source = core::input_data(source),
                           .target = core::output_data(result)});
    return result;
  }

  static core::variable_list backward(core::AutogradContext* context,
                                      const core::variable_list& grads) {
    return {apply(grads[0], core::Saved<Interpolation>::get(context)), Tensor()};
  }
};

template <class Mean>
Tensor with_poles(const Tensor& x, const Resampling& plan, const Mean& mean) {
  if (!plan.adds_poles) {
    return x;
  }
  const auto pole = [&](int64_t row) {
    const Tensor ring = x.narrow(-2, row, 1);
    return mean(ring).expand_as(ring);
  };
  // Autocast has no rule for joining the 16-bit type that it is not set to.
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  return at::cat({pole(0), x, pole(-1)}, -2);
}

Tensor resample_angles(const Tensor& angles, const Resampling& plan) {
  const auto& tables = plan.tables.on(angles.device(), kNeighbours, [&] {
    std::vector<Tensor> made;
    for (const std::vector<Between>& axis : plan.axes) {
      const Tensor indices = to_tensor(axis, at::kInt).view({-1, 4}).to(at::kLong);
      made.insert(made.end(),
                  {indices.select(1, 0).contiguous(), indices.select(1, 1).contiguous(),
                   to_tensor(axis, at::kDouble).view({-1, 2}).select(1, 1).contiguous()});
    }
    return made;
  });
  const auto along = [&](const Tensor& x, int64_t dim, int first) {
    const auto along_dim = [&](const Tensor& table) {
      return dim == -2 ? table.unsqueeze(1) : table;
    };
    at::DimVector sizes(x.sizes());
    sizes.end()[dim] = tables[first].numel();
    const Tensor low = x.gather(dim, along_dim(tables[first]).expand(sizes));
    const Tensor high = x.gather(dim, along_dim(tables[first + 1]).expand(sizes));
    const Tensor step = pi - (pi - (high - low)).remainder(2 * pi);
    return low + along_dim(tables[first + 2]).to(x.scalar_type()) * step;
  };
  const Tensor whole =
      with_poles(angles.to(core::sum_dtype(angles.scalar_type())), plan, [](const Tensor& ring) {
        return ring.sin().sum(-1, /*keepdim=*/true).atan2(ring.cos().sum(-1, /*keepdim=*/true));
      });
  return along(along(whole, -2, 0), -1, 3).to(angles.scalar_type());
}

}  // namespace
}  // namespace offgrid::sphere

namespace offgrid::ops {

ResamplePlan::ResamplePlan(const SphereGrid& from, const SphereGrid& to)
    : resampling_(sphere::make_plan(from.grid(), to.grid())) {}

at::Tensor resample_s2(const at::Tensor& x, const ResamplePlan& plan, std::string_view mode) {
  const sphere::Resampling& resampling = *plan.resampling();
  TORCH_CHECK(mode == "bilinear" || mode == "bilinear-spherical", sphere::kResampleOp,
              ": unknown mode '", mode, "'; the modes are bilinear and bilinear-spherical");
  sphere::check_field(sphere::kResampleOp, x,
                      {.rows = resampling.source.rows - (resampling.adds_poles ? 2 : 0),
                       .columns = resampling.source.columns});
  if (resampling.is_identity) {
    return x;
  }
  if (mode != "bilinear") {
    return sphere::resample_angles(x, resampling);
  }
  const auto mean = [](const at::Tensor& ring) { return ring.mean(-1, /*keepdim=*/true); };
  return sphere::Interpolate::apply(
      sphere::with_poles(x, resampling, mean),
      sphere::Interpolation{.plan = plan.resampling(), .transposes = false});
}

}  // namespace offgrid::ops
