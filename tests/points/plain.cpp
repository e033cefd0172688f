#include "points/plain.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace offgrid::test::plain {
namespace {

class Cloud {
 public:
  explicit Cloud(const Tensor& xyz)
      : is_double_(xyz.scalar_type() == at::kDouble),
        dense_(xyz.detach().to(at::kCPU, at::kDouble).contiguous()),
        data_(dense_.const_data_ptr<double>()) {}

  [[nodiscard]] int size() const { return static_cast<int>(dense_.size(0)); }
  [[nodiscard]] const double* operator[](int64_t i) const { return data_ + 3 * i; }
  [[nodiscard]] double distance(int i, const double* at) const {
    return is_double_ ? squared<double>((*this)[i], at) : squared<float>((*this)[i], at);
  }
  [[nodiscard]] double square(double radius) const {
    return is_double_ ? radius * radius : static_cast<float>(radius) * static_cast<float>(radius);
  }

 private:
  template <class T>
  static T squared(const double* a, const double* b) {
    const auto gap = [&](int axis) { return static_cast<T>(a[axis]) - static_cast<T>(b[axis]); };
    return std::fma(gap(2), gap(2), std::fma(gap(0), gap(0), gap(1) * gap(1)));
  }

  bool is_double_;
  Tensor dense_;
  const double* data_;
};

Tensors split(const Tensor& values, const Tensor& counts) {
  const Tensor sizes = counts.defined() ? counts.to(at::kCPU, at::kLong).contiguous() : Tensor();
  return sizes.defined() ? values.split_with_sizes({sizes.const_data_ptr<int64_t>(),
                                                    static_cast<size_t>(sizes.numel())})
                         : values.unbind();
}

Tensor as_features(const Tensor& rows) { return rows.dim() == 3 ? rows.transpose(1, 2) : rows; }

}  // namespace

Tensor farthest(const Tensor& xyz, int64_t npoint, int64_t start) {
  const Cloud cloud(xyz);
  std::vector<double> ranks(cloud.size());
  for (int i = 0; i < cloud.size(); ++i) {
    ranks[i] = cloud.distance(i, cloud[i]) == 0 ? kInf : -1;
  }
  for (int steps = 0; steps < cloud.size() && ranks[start] < 0; ++steps) {
    start = (start + 1) % cloud.size();
  }
  std::vector<int> picks(npoint, static_cast<int>(start));
  for (int64_t slot = 1; slot < std::min<int64_t>(npoint, cloud.size()); ++slot) {
    const double* last = cloud[picks[slot - 1]];
    ranks[picks[slot - 1]] = -2;
    for (size_t i = 0; i < ranks.size(); ++i) {
      ranks[i] = std::min(ranks[i], cloud.distance(static_cast<int>(i), last));
    }
    picks[slot] = static_cast<int>(std::ranges::max_element(ranks) - ranks.begin());
  }
  return at::tensor(picks, at::kInt);
}

Tensors balls(const Tensor& xyz, const Tensor& centres, double radius, int64_t nsample,
              double min_radius) {
  const Cloud cloud(xyz);
  const Cloud queries(centres);
  std::vector<int> slots;
  std::vector<int> counts;
  for (int centre = 0; centre < queries.size(); ++centre) {
    std::vector<int> hits;
    for (int i = 0, size = cloud.size(); i < size && std::ssize(hits) < nsample; ++i) {
      const double squared = cloud.distance(i, queries[centre]);
      if (squared < cloud.square(radius) && (squared == 0 || squared >= cloud.square(min_radius))) {
        hits.push_back(i);
      }
    }
    counts.push_back(static_cast<int>(hits.size()));
    hits.resize(nsample, hits.empty() ? 0 : hits.front());
    slots.insert(slots.end(), hits.begin(), hits.end());
  }
  const Tensor count = at::tensor(counts, at::kInt);
  return {at::tensor(slots, at::kInt).view({queries.size(), nsample}), count, count == 0};
}

Tensors nearest(const Tensor& xyz, const Tensor& centres, int64_t k) {
  const Cloud cloud(xyz);
  const Cloud queries(centres);
  std::vector<double> distances;
  std::vector<int> slots;
  for (int centre = 0; centre < queries.size(); ++centre) {
    std::vector<std::pair<double, int>> all(k, {kInf, cloud.size() > 0 ? 0 : -1});
    for (int i = 0, size = cloud.size(); i < size; ++i) {
      if (const double squared = cloud.distance(i, queries[centre]); std::isfinite(squared)) {
        all.emplace_back(squared, i);
      }
    }
    std::ranges::partial_sort(all, all.begin() + k);
    for (int64_t slot = 0; slot < k; ++slot) {
      distances.push_back(all[slot].first);
      slots.push_back(all[slot].second);
    }
  }
  return {at::tensor(distances, at::kDouble).view({queries.size(), k}),
          at::tensor(slots, at::kInt).view({queries.size(), k})};
}

Tensors each_cloud(const Tensor& xyz, const Tensor& xyz_cnt, const Tensor& centres,
                   const Tensor& new_cnt, int counted_from_stack,
                   const std::function<Tensors(const Tensor&, const Tensor&)>& of_cloud) {
  const Tensors clouds = split(xyz, xyz_cnt);
  const Tensors queries = centres.defined() ? split(centres, new_cnt) : clouds;
  std::vector<Tensors> parts;
  int64_t first = 0;
  for (size_t b = 0; b < clouds.size(); first += clouds[b++].size(0)) {
    Tensors results = of_cloud(clouds[b], queries[b]);
    if (xyz_cnt.defined() && counted_from_stack >= 0) {
      Tensor& rows = results[counted_from_stack];
      rows = at::where(rows < 0, rows, rows + first);
    }
    parts.resize(results.size());
    for (size_t i = 0; i < results.size(); ++i) {
      parts[i].push_back(results[i]);
    }
  }
  Tensors joined;
  for (const Tensors& part : parts) {
    joined.push_back(xyz_cnt.defined() ? at::cat(part) : at::stack(part));
  }
  return joined;
}

Tensor look_up(const Tensor& features, const Tensor& idx, const Tensor& xyz_cnt,
               const Tensor& new_cnt) {
  const auto of_cloud = [](const Tensor& rows, const Tensor& slots) {
    return Tensors{
        at::constant_pad_nd(rows.to(at::kDouble), {0, 0, 1, 0}).index({slots.to(at::kLong) + 1})};
  };
  const bool is_one_cloud = features.dim() == 2 && !xyz_cnt.defined();
  return (is_one_cloud ? of_cloud(features, idx)
                       : each_cloud(as_features(features), xyz_cnt, idx, new_cnt, -1, of_cloud))
      .front();
}

Tensor mlp(Tensor x, ops::MlpLayers layers) {
  using Statistics = ops::MlpLayer::Statistics;
  for (const ops::MlpLayer& layer : layers) {
    x = x.to(at::kDouble).matmul(layer.weight.flatten(1).t().to(at::kDouble));
    const Tensor rows = x.flatten(0, -2);
    if (layer.statistics == Statistics::kRunning) {
      x = (x - layer.running_mean) / (layer.running_var + layer.eps).sqrt();
    } else if (layer.statistics == Statistics::kBatch && x.numel() > 0) {
      x = (x - rows.mean(0)) / (rows.var(0, /*unbiased=*/false) + layer.eps).sqrt();
      if (layer.running_mean.defined()) {
        layer.running_mean.lerp_(rows.detach().mean(0), layer.momentum);
        layer.running_var.lerp_(rows.detach().var(0, /*unbiased=*/true), layer.momentum);
      }
    }
    x = layer.gamma.defined() ? x * layer.gamma : x;
    x = at::leaky_relu(layer.beta.defined() ? x + layer.beta : x, layer.activation.negative_slope);
  }
  return x;
}

Tensor grouped_mlp(const Tensor& xyz, const Tensor& new_xyz, const Tensor& features,
                   const Tensor& idx, ops::MlpLayers layers, const ops::GroupedMlpOptions& options,
                   const Tensor& xyz_cnt, const Tensor& new_cnt) {
  Tensors channels;
  if (options.use_xyz) {
    const Tensor offsets = look_up(as_features(xyz), idx, xyz_cnt, new_cnt) - new_xyz.unsqueeze(-2);
    channels.push_back(offsets * options.offset_scale * (idx >= 0).unsqueeze(-1));
  }
  if (features.defined()) {
    channels.push_back(look_up(features, idx, xyz_cnt, new_cnt));
  }
  const Tensor y = mlp(at::cat(channels, -1), layers);
  return as_features(options.pool == ops::SlotPool::kMax ? std::get<0>(y.max(-2)) : y.mean(-2));
}

Tensor interpolate(const Tensor& features, const Tensor& idx, const Tensor& weight) {
  return as_features((look_up(features, idx) * weight.unsqueeze(-1)).sum(-2));
}

Tensor interpolated_mlp(const Tensor& features, const Tensor& idx, const Tensor& weight,
                        const Tensor& skip, ops::MlpLayers layers) {
  const Tensor x = interpolate(features, idx, weight);
  return as_features(mlp(as_features(skip.defined() ? at::cat({x, skip}, 1) : x), layers));
}

}  // namespace offgrid::test::plain
