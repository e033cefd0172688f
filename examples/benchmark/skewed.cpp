// Inputs that could cost far more than plain ones of their size: clouds with duplicates or at two
// scales, and indices with a hub. On the CPU they have a tenth of the size.
#include <string>

#include <ATen/ATen.h>

#include "offgrid/offgrid.h"

#include "benchmark/rows.h"
#include "benchmark/scans.h"

namespace offgrid::bench {
namespace {

using at::Tensor;
using Inputs = std::vector<Tensor>;

constexpr float kRadius = 0.8F;

int64_t sized(int64_t count, const Setting& setting) {
  return setting.off(setting.scaled(setting.device.is_cpu() ? count / 10 : count));
}

// A slab 5 m high, in which a ball holds about 50 points. The others are made from it.
Tensor cloud(const std::string& workload, const Setting& setting) {
  const int64_t points = sized(1'200'000, setting);
  const double side = std::sqrt(static_cast<double>(points) / 120);
  Tensor xyz = at::rand({points, 3}) * at::tensor({side, side, 5.0}, at::kFloat);
  const Tensor second_half = xyz.slice(0, points / 2);
  if (workload == "padded") {
    second_half.zero_();
  } else if (workload == "two_sites") {
    second_half.select(1, 0).add_(1e5);
  } else if (workload == "line") {
    xyz.slice(1, 1).zero_();
  } else if (workload == "all_equal") {
    xyz.fill_(1);
  }
  return xyz.unsqueeze(0).to(setting.device);
}

// Every point is a centre. The scan checks a few hundred of them.
template <class Search, class Scan>
Contest search(const Tensor& xyz, const Search& ours, const Scan& scan) {
  const auto checked = [=] {
    const Tensor centres = xyz.slice(1, 0, xyz.size(1), xyz.size(1) / 256 + 1).contiguous();
    const Computation reference = [=](const Inputs&) {
      const Tensor idx = at::empty(ours(centres).sizes(), at::kInt);
      scan(span_of<const float>(xyz.cpu()), span_of<const float>(centres.cpu()), span_of<int>(idx));
      return idx.to(xyz.device());
    };
    return Contest{.ours = [=](const Inputs&) { return ours(centres); }, .reference = reference};
  };
  return {.ours = [=](const Inputs&) { return ours(xyz); }, .checked_instead = checked};
}

Contest ball_query(const Tensor& xyz) {
  return search(
      xyz, [=](const Tensor& centres) { return ops::ball_query(kRadius, 32, xyz, centres).idx; },
      [](auto points, auto centres, auto out) { scan_balls(points, centres, kRadius, out); });
}

Contest knn16(const Tensor& xyz) {
  return search(
      xyz, [=](const Tensor& centres) { return std::get<1>(ops::knn(16, xyz, centres)); },
      scan_nearest);
}

Contest sampling(const Tensor& xyz) {
  const int64_t picks = std::min<int64_t>(4096, xyz.size(1));
  return {.ours = [=](const Inputs&) { return ops::farthest_point_sample(xyz, picks); },
          .reference =
              [=](const Inputs&) {
                const Tensor idx = at::empty({1, picks}, at::kInt);
                scan_farthest(span_of<const float>(xyz.cpu()), span_of<int>(idx));
                return idx.to(xyz.device());
              }};
}

// 4M indices into 200k rows. With a hub, a random half of them are equal.
struct Index {
  int64_t rows;
  Tensor values;

  Index(const std::string& workload, const Setting& setting) : rows(sized(200'000, setting)) {
    values = at::randint(rows, {32 * sized(1 << 17, setting)},
                         at::device(setting.device).dtype(at::kLong));
    if (workload == "hub") {
      values.masked_fill_(at::rand_like(values, at::kFloat) < 0.5, rows / 3);
    }
  }

  [[nodiscard]] Tensor normal(at::IntArrayRef sizes) const {
    return at::randn(sizes, values.device());
  }
};

// The references add up a hub's millions of terms in float64.
Contest gathering(const Index& index, int64_t channels) {
  return {.inputs = {index.normal({index.rows, channels})},
          .ours = [=](const Inputs& x) { return ops::stack_gather_points(x[0], index.values); },
          .reference =
              [=](const Inputs& x) {
                return x[0].to(at::kDouble).index_select(0, index.values).to(at::kFloat);
              }};
}

Contest grouping(const Index& index, int64_t channels) {
  const Tensor idx = index.values.view({1, -1, 32});
  return {.inputs = {index.normal({1, channels, index.rows})},
          .ours = [=](const Inputs& x) { return ops::group_points(x[0], idx); },
          .reference =
              [=](const Inputs& x) {
                return x[0]
                    .to(at::kDouble)
                    .index_select(2, index.values)
                    .view({1, channels, -1, 32})
                    .to(at::kFloat);
              }};
}

Contest summing(const Index& index, int64_t channels) {
  return {
      .inputs = {index.normal({index.values.numel(), channels})},
      .ours =
          [=](const Inputs& x) { return ops::scatter_sum(x[0], index.values, 0, {}, index.rows); },
      .reference =
          [=](const Inputs& x) {
            return x[0]
                .new_zeros({index.rows, channels}, at::kDouble)
                .index_add(0, index.values, x[0].to(at::kDouble))
                .to(at::kFloat);
          }};
}

}  // namespace

std::vector<Row> skewed_rows() {
  std::vector<Row> rows;
  const auto add = [&](const std::string& op, const std::vector<std::string>& workloads,
                       double most_slowdown, const auto& prepare) {
    for (const std::string& workload : workloads) {
      rows.push_back({"skewed", workload, op, "fp32",
                      [=](const Setting& setting) { return prepare(workload, setting); },
                      workload == kPlain ? std::nullopt : std::optional(most_slowdown)});
    }
  };
  const auto add_search = [&](const char* op, Contest (*prepare)(const Tensor&)) {
    add(op, {kPlain, "padded", "two_sites", "line", "all_equal"}, 3,
        [=](const std::string& workload, const Setting& setting) {
          return prepare(cloud(workload, setting));
        });
  };
  const auto add_indexed = [&](const std::string& op, Contest (*prepare)(const Index&, int64_t),
                               const std::vector<int64_t>& widths) {
    for (const int64_t channels : widths) {
      add(op + "_c" + std::to_string(channels), {kPlain, "hub"}, 2,
          [=](const std::string& workload, const Setting& setting) {
            return prepare(Index(workload, setting), channels);
          });
    }
  };
  add_search("ball_query", ball_query);
  add_search("knn16", knn16);
  add_search("fps", sampling);
  add_indexed("stack_gather_points", gathering, {3, 16, 64});
  add_indexed("group_points", grouping, {3, 16, 64});
  add_indexed("scatter_sum", summing, {3, 4});
  return rows;
}

}  // namespace offgrid::bench
