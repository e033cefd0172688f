#include "geometry/plain.h"

#include <algorithm>

namespace offgrid::test::plain {
namespace {

Tensor same_set(const Tensor& batch_x, const Tensor& batch_y, int64_t rows, int64_t centres) {
  return batch_x.defined() ? batch_y.cpu().unsqueeze(1) == batch_x.cpu()
                           : at::ones({centres, rows}, at::kBool);
}

}  // namespace

Tensor near_pairs(const Tensor& x, const Tensor& y, const Tensor& batch_x, const Tensor& batch_y,
                  const Proximity& rule) {
  const Tensor points = x.to(at::kCPU, at::kDouble).unsqueeze(0);
  const Tensor centres = y.to(at::kCPU, at::kDouble).unsqueeze(1);
  const Tensor distances = rule.cosine ? 1 - at::cosine_similarity(points, centres, 2)
                                       : (points - centres).square().sum(2).sqrt();
  Tensor is_candidate =
      same_set(batch_x, batch_y, x.size(0), y.size(0)) & (distances < rule.radius.value_or(kInf));
  if (rule.drops_loops) {
    is_candidate.fill_diagonal_(false);
  }
  Tensors columns{at::empty({2, 0}, at::kLong)};
  for (int64_t i = 0; i < y.size(0); ++i) {
    Tensor found = is_candidate[i].nonzero().squeeze(1);
    if (!rule.radius.has_value()) {
      found = found.index({distances[i].index({found}).argsort(/*stable=*/true)});
    }
    found = found.slice(0, 0, rule.most);
    columns.push_back(at::stack({at::full_like(found, i), found}));
  }
  return at::cat(columns, 1);
}

Tensors neighbor_list(const Tensor& pos, double cutoff, const Tensor& cell, const Tensor& pbc,
                      const Tensor& batch, int64_t reach) {
  const int64_t atoms = pos.size(0);
  const Tensor wide = pos.to(at::kCPU, at::kDouble);
  const Tensor systems =
      batch.defined() ? batch.cpu().to(at::kLong) : at::zeros({atoms}, at::kLong);
  const Tensor steps = at::arange(-reach, reach + 1, at::kDouble);
  const Tensor images = at::cartesian_prod({steps, steps, steps});
  Tensors rows{at::empty({0, 5}, at::kLong)};
  for (int64_t i = 0; i < atoms; ++i) {
    const auto system = systems[i].item<int64_t>();
    const Tensor is_periodic =
        pbc.defined() ? pbc[system].cpu() : at::full({3}, cell.defined(), at::kBool);
    const Tensor vectors = cell.defined() ? at::where(is_periodic.unsqueeze(1),
                                                      cell[system].to(at::kCPU, at::kDouble), 0)
                                          : at::zeros({3, 3}, at::kDouble);
    const Tensor others = (systems == system).nonzero().squeeze(1);
    const Tensor gaps = wide.index({others}) - wide[i];
    const Tensor shifts = images.index({(is_periodic | (images == 0)).all(1)}) -
                          gaps.mm(vectors.pinverse()).round().unsqueeze(1);
    const Tensor is_near =
        (gaps.unsqueeze(1) + shifts.matmul(vectors)).square().sum(2) < cutoff * cutoff;
    const Tensor is_pair = is_near & ((others != i).unsqueeze(1) | shifts.ne(0).any(2));
    const Tensor neighbours = others.unsqueeze(1).expand_as(is_pair).index({is_pair}).unsqueeze(1);
    rows.push_back(at::cat(
        {neighbours, at::full_like(neighbours, i), shifts.index({is_pair}).to(at::kLong)}, 1));
  }
  const Tensor all = at::cat(rows);
  return {all.slice(1, 0, 2).t(), all.slice(1, 2).to(at::kInt),
          at::scalar_tensor(all.size(0), at::kLong)};
}

Tensor sum_by_target(const Tensor& messages, const Tensor& edge_index, int64_t targets) {
  std::vector<int64_t> sizes = messages.sizes().vec();
  sizes[0] = targets;
  return messages.new_zeros(sizes).index_add(0, edge_index[1], messages);
}

Tensor at_sources(const Tensor& x, const Tensor& edge_index) {
  return x.index_select(0, edge_index[0]);
}

Tensor at_targets(const Tensor& x, const Tensor& edge_index) {
  return x.index_select(0, edge_index[1]);
}

Tensor additive_scores(const Tensor& x_src, const Tensor& x_dst, const Tensor& att,
                       const Tensor& edge_index, const Tensor& edge_attr, const Tensor& weight) {
  const Tensor z = at_sources(x_src, edge_index) + at_targets(x_dst, edge_index);
  return (at::leaky_relu(weight.defined() ? z + at::linear(edge_attr, weight).view_as(z) : z, 0.2) *
          att)
      .sum(2);
}

Tensor gather_relu_sum(const Tensor& x, const Tensor& edge_attr, const Tensor& edge_index,
                       const Tensor& weight, int64_t targets) {
  const Tensor own = weight.defined() ? at::linear(edge_attr, weight) : edge_attr;
  return sum_by_target((at_sources(x, edge_index) + own).relu(), edge_index, targets);
}

Tensor attend(const Tensor& scores, const Tensor& values, const Tensor& edge_index,
              int64_t targets) {
  const Tensor powers = scores.exp();
  const Tensor alpha = powers / at_targets(sum_by_target(powers, edge_index, targets), edge_index);
  return sum_by_target(alpha.unsqueeze(2) * at_sources(values, edge_index), edge_index, targets);
}

Tensor tabulated_filter_conv(const Tensor& x, const Tensor& positions, const Tensor& table,
                             const Tensor& edge_index, int64_t targets) {
  const Tensor is_inside = (positions >= 0) & (positions < table.size(0) - 5);
  const Tensor first = positions.detach().floor().to(at::kLong) * is_inside;
  Tensor filters = at::zeros({}, x.options());
  for (int tap = 0; tap < 6; ++tap) {
    Tensor weight = is_inside.to(x.dtype());
    for (int other = 0; other < 6; ++other) {
      weight = other == tap ? weight : weight * (positions + 2 - first - other) / (tap - other);
    }
    filters = filters + weight.unsqueeze(1) * table.index_select(0, first + tap);
  }
  return sum_by_target(filters * at_sources(x, edge_index), edge_index, targets);
}

Tensor filter_conv(const Tensor& x, const Tensor& basis, const Tensor& weight,
                   const Tensor& direction, const Tensor& edge_index, int64_t targets) {
  const Tensor sent = at_sources(x, edge_index);
  const Tensor filters = basis.mm(weight.t());
  if (!direction.defined()) {
    return sum_by_target(filters * sent, edge_index, targets);
  }
  const Tensors by_term = filters.unflatten(1, {3, x.size(2)}).split(1, 1);
  const Tensor vectors =
      by_term[1] * sent.slice(1, 1, 2) * direction.unsqueeze(2) + by_term[2] * sent.slice(1, 2);
  return sum_by_target(at::cat({by_term[0] * sent.slice(1, 0, 1), vectors}, 1), edge_index,
                       targets);
}

}  // namespace offgrid::test::plain
