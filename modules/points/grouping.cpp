#include <limits>

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>

#include "offgrid/nn/points.h"
#include "offgrid/ops/indptr.h"
#include "offgrid/ops/points.h"

namespace offgrid::nn {
namespace {

using at::Tensor;

Tensor widened(const Tensor& xyz) { return xyz.element_size() == 2 ? xyz.to(at::kFloat) : xyz; }

// group(features, idx) takes either layout to [.., C, slots..], and `centres` are laid out as
// those.
Tensor join_channels(const QueryAndGroupOptions& options, const Tensor& xyz, const Tensor& centres,
                     const Tensor& features, const Tensor& idx,
                     c10::function_ref<Tensor(const Tensor&, const Tensor&)> group) {
  TORCH_CHECK(options.use_xyz() || features.defined(),
              "QueryAndGroup: without use_xyz there must be features");
  const int64_t points = xyz.dim() == 3 ? 2 : 0;
  TORCH_CHECK(!features.defined() ||
                  (features.dim() == xyz.dim() && features.size(points) == xyz.size(points)),
              "QueryAndGroup: there are ", xyz.size(points), " points, but features have shape ",
              features.sizes());
  Tensor offsets = group(widened(xyz), idx) - widened(centres).unsqueeze(-1);
  const Tensor is_void = (idx < 0).logical_or_(offsets.isfinite().all(1).logical_not_());
  Tensor grouped = features.defined() ? group(features, idx.masked_fill(is_void, -1)) : Tensor();
  if (!options.use_xyz()) {
    return grouped;
  }
  offsets.masked_fill_(is_void.unsqueeze(1), 0);
  offsets = options.normalize_xyz() ? offsets / options.radius() : offsets;
  return features.defined() ? at::cat({offsets.to(features.scalar_type()), grouped}, 1)
                            : offsets.to(xyz.scalar_type());
}

}  // namespace

QueryAndGroupImpl::QueryAndGroupImpl(const QueryAndGroupOptions& options_) : options(options_) {
  QueryAndGroupImpl::reset();
}

void QueryAndGroupImpl::reset() {
  TORCH_CHECK(options.nsample() > 0, "QueryAndGroup: nsample must be positive, but is ",
              options.nsample());
  TORCH_CHECK(options.radius() > 0 || (options.use_knn() && !options.normalize_xyz()),
              "QueryAndGroup: radius must be positive, but is ", options.radius());
}

Tensor QueryAndGroupImpl::query(const Tensor& xyz, const Tensor& new_xyz) const {
  if (options.use_knn()) {
    return std::get<1>(ops::knn(options.nsample(), xyz.detach(), new_xyz.detach()));
  }
  const bool has_no_point_0 = xyz.defined() && xyz.numel() == 0;
  return ops::ball_query(options.radius(), options.nsample(), xyz, new_xyz,
                         {.min_radius = options.min_radius(),
                          .mark_empty = options.zero_empty() || has_no_point_0})
      .idx;
}

Tensor QueryAndGroupImpl::query_stacked(const Tensor& xyz, const Tensor& xyz_cnt,
                                        const Tensor& new_xyz, const Tensor& new_cnt) const {
  if (!options.use_knn()) {
    return ops::stack_ball_query(options.radius(), options.nsample(), xyz, xyz_cnt, new_xyz,
                                 new_cnt, {.min_radius = options.min_radius(), .mark_empty = true})
        .idx;
  }
  const Tensor rows = std::get<1>(
      ops::stack_knn(options.nsample(), xyz.detach(), xyz_cnt, new_xyz.detach(), new_cnt));
  const Tensor indptr = at::cat({new_cnt.new_zeros({1}).to(at::kLong), new_cnt.cumsum(0)});
  const Tensor first_rows =
      ops::expand_indptr(indptr, at::kInt, xyz_cnt.cumsum(0) - xyz_cnt, new_xyz.size(0));
  return (rows - first_rows.unsqueeze(1)).clamp_min_(-1);
}

Tensor QueryAndGroupImpl::forward(const Tensor& xyz, const Tensor& new_xyz,
                                  const Tensor& features) {
  const Tensor idx = query(xyz, new_xyz);
  return join_channels(options, xyz.transpose(1, 2), new_xyz.transpose(1, 2), features, idx,
                       ops::group_points);
}

std::tuple<Tensor, Tensor> QueryAndGroupImpl::forward_stacked(const Tensor& xyz,
                                                              const Tensor& xyz_cnt,
                                                              const Tensor& new_xyz,
                                                              const Tensor& new_cnt,
                                                              const Tensor& features) {
  const Tensor idx = query_stacked(xyz, xyz_cnt, new_xyz, new_cnt);
  const auto group = [&](const Tensor& values, const Tensor& slots) {
    return ops::stack_group_points(values, xyz_cnt, slots, new_cnt);
  };
  return {join_channels(options, xyz, new_xyz, features, idx, group), idx.clamp_min(0)};
}

void QueryAndGroupImpl::pretty_print(std::ostream& stream) const {
  stream << std::boolalpha << "offgrid::nn::QueryAndGroup(radius=" << options.radius()
         << ", nsample=" << options.nsample() << ", use_xyz=" << options.use_xyz()
         << ", use_knn=" << options.use_knn() << ")";
}

Tensor GroupAllImpl::forward(const Tensor& xyz, const Tensor& features) {
  return rows(xyz, features).transpose(1, 2).unsqueeze(2).contiguous();
}

Tensor GroupAllImpl::rows(const Tensor& xyz, const Tensor& features) const {
  TORCH_CHECK(xyz.dim() == 3 && xyz.size(2) == 3,
              "GroupAll: xyz must be [clouds, points, 3], but has shape ", xyz.sizes());
  Tensor channels = xyz.transpose(1, 2);
  if (features.defined()) {
    TORCH_CHECK(
        features.dim() == 3 && features.size(0) == xyz.size(0) && features.size(2) == xyz.size(1),
        "GroupAll: features must be [", xyz.size(0), ", C, ", xyz.size(1), "], but have shape ",
        features.sizes());
    channels = use_xyz ? at::cat({channels.to(features.scalar_type()), features}, 1) : features;
  }
  // An endless ball holds all the points but the holes.
  const ops::Balls finite =
      ops::ball_query(std::numeric_limits<double>::infinity(), xyz.size(1), xyz,
                      xyz.new_zeros({xyz.size(0), 1, 3}), {.mark_empty = true});
  return ops::gather_points(channels, finite.idx.squeeze(1)).transpose(1, 2);
}

void GroupAllImpl::pretty_print(std::ostream& stream) const {
  stream << std::boolalpha << "offgrid::nn::GroupAll(use_xyz=" << use_xyz << ")";
}

}  // namespace offgrid::nn
