// The scatter family's workloads. On the CPU they have a tenth of the rows and groups.
#include <cstdint>
#include <map>
#include <string>

#include <ATen/ATen.h>

#include "offgrid/offgrid.h"

#include "benchmark/rows.h"
#include "benchmark/zipf.h"

namespace offgrid::bench {
namespace {

using at::Tensor;
using Inputs = std::vector<Tensor>;

struct ScatterWorkload {
  std::string name;
  int64_t rows;
  int64_t width;  // 1 means a 1-D src
  int64_t groups;
  double skew = 0;  // the exponent of Zipf lengths; 0 means a uniform random index
  bool is_sorted = false;
};

ScatterWorkload sized_for(ScatterWorkload workload, const Setting& setting) {
  const int64_t share = setting.device.is_cpu() ? 10 : 1;
  workload.rows = setting.off(setting.scaled(workload.rows / share));
  workload.groups = setting.off(setting.scaled(workload.groups / share));
  workload.width = setting.off(workload.width);
  return workload;
}

Tensor lengths_of(const ScatterWorkload& workload, at::Device device) {
  return zipf_lengths(workload.groups, workload.rows, workload.skew).to(device);
}

struct Data {
  Tensor src;
  Tensor index;
  Tensor indptr;  // undefined for an unsorted index
  int64_t groups;

  Data(const ScatterWorkload& workload, at::ScalarType dtype, at::Device device)
      : groups(workload.groups) {
    src = at::randn({workload.rows, workload.width}, at::device(device).dtype(dtype)).squeeze(1);
    if (workload.skew == 0) {
      index = at::randint(groups, {workload.rows}, at::device(device).dtype(at::kLong));
      index = workload.is_sorted ? std::get<0>(index.sort()) : index;
    } else {
      index = at::repeat_interleave(lengths_of(workload, device), std::optional(workload.rows));
      index =
          workload.is_sorted ? index : index.index({at::randperm(workload.rows, index.options())});
    }
    if (workload.is_sorted) {
      indptr = at::searchsorted(index, at::arange(groups + 1, index.options()));
    }
  }

  [[nodiscard]] Tensor zeros(const Tensor& x) const {
    return x.dim() == 1 ? x.new_zeros({groups}) : x.new_zeros({groups, x.size(1)});
  }
  [[nodiscard]] Tensor broadcast(const Tensor& x) const {
    return x.dim() == 1 ? index : index.unsqueeze(1).expand_as(x);
  }
  [[nodiscard]] Tensor sum(const Tensor& x) const {
    return zeros(x).scatter_add_(0, broadcast(x), x);
  }
  [[nodiscard]] Tensor mean(const Tensor& x) const {
    const Tensor counts = indptr.defined() ? indptr.diff() : sum(at::ones_like(index, at::kFloat));
    const Tensor divisor = counts.clamp_min(1).to(x.dtype());
    return sum(x) / (x.dim() == 1 ? divisor : divisor.unsqueeze(1));
  }
  [[nodiscard]] Tensor max(const Tensor& x) const {
    return zeros(x).scatter_reduce_(0, broadcast(x), x, "amax", /*include_self=*/false);
  }
  [[nodiscard]] Tensor softmax(const Tensor& x) const {
    const Tensor powers = (x - max(x.detach()).index_select(0, index)).exp();
    return powers / sum(powers).index_select(0, index);
  }
};

std::vector<Rival> rivals_of(const std::string& op, const Data& data) {
  if (op.find("softmax") != std::string::npos) {
    return {{"unfused", [data](const Inputs& x) { return data.softmax(x[0]); }}};
  }
  if (op.starts_with("gather")) {
    return {{"index_select", [data](const Inputs& x) { return x[0].index_select(0, data.index); }}};
  }
  std::vector<Rival> rivals;
  std::string reduce = "sum";
  if (op.find("mean") != std::string::npos) {
    reduce = "mean";
    rivals.push_back({"scatter_add_", [data](const Inputs& x) { return data.mean(x[0]); }});
  } else if (op.find("max") != std::string::npos) {
    reduce = "max";
    rivals.push_back({"scatter_reduce_", [data](const Inputs& x) { return data.max(x[0]); }});
  } else {
    rivals.push_back({"scatter_add_", [data](const Inputs& x) { return data.sum(x[0]); }});
    rivals.push_back({"index_add_", [data](const Inputs& x) {
                        return data.zeros(x[0]).index_add_(0, data.index, x[0]);
                      }});
  }
  if (data.indptr.defined()) {
    rivals.push_back({"segment_reduce", [data, reduce](const Inputs& x) {
                        return at::segment_reduce(x[0], reduce, {}, {}, data.indptr, 0,
                                                  /*unsafe=*/true);
                      }});
  }
  return rivals;
}

// `groups` is the index, or a plan of it for ops whose names end in _planned.
using Op = Tensor (*)(const Tensor& x, const ops::Groups& groups, const Data& data);

Op op_named(const std::string& name) {
  using G = const ops::Groups&;
  using T = const Tensor&;
  using D = const Data&;
  const std::map<std::string, Op> all{
      {"scatter_sum", [](T x, G g, D d) { return ops::scatter_sum(x, g, 0, {}, d.groups); }},
      {"scatter_mean", [](T x, G g, D d) { return ops::scatter_mean(x, g, 0, {}, d.groups); }},
      {"scatter_max",
       [](T x, G g, D d) { return std::get<0>(ops::scatter_max(x, g, 0, {}, d.groups)); }},
      {"scatter_softmax", [](T x, G g, D d) { return ops::scatter_softmax(x, g, 0, d.groups); }},
      {"gather_groups", [](T x, G g, D) { return ops::gather_groups(x, g, 0); }},
      {"segment_sum_coo", [](T x, G g, D d) { return ops::segment_sum_coo(x, g, {}, d.groups); }},
      {"segment_max_coo",
       [](T x, G g, D d) { return std::get<0>(ops::segment_max_coo(x, g, {}, d.groups)); }},
      {"segment_sum_csr", [](T x, G, D d) { return ops::segment_sum_csr(x, d.indptr); }},
      {"segment_mean_csr", [](T x, G, D d) { return ops::segment_mean_csr(x, d.indptr); }},
      {"segment_max_csr",
       [](T x, G, D d) { return std::get<0>(ops::segment_max_csr(x, d.indptr)); }},
      {"gather_csr",
       [](T x, G, D d) { return ops::gather_csr(x, d.indptr, {}, d.index.numel()); }}};
  return all.at(name.substr(0, name.find("_planned")));
}

Contest grouped_contest(const ScatterWorkload& sized, const std::string& name, at::ScalarType dtype,
                        at::Device device) {
  const Data data(sized, dtype, device);
  const Op op = op_named(name);
  const bool is_planned = name.ends_with("_planned");
  const auto groups = is_planned
                          ? std::make_shared<ops::Groups>(ops::IndexPlan(data.index, data.groups))
                          : std::make_shared<ops::Groups>(data.index);

  const bool is_softmax = name.find("softmax") != std::string::npos;
  const bool has_arg = !is_softmax && name.find("max") != std::string::npos;
  const auto values = static_cast<double>(data.src.nbytes());
  const auto results = static_cast<double>(sized.groups * sized.width *
                                           (data.src.element_size() + (has_arg ? 8 : 0)));
  const bool reads_index = !is_planned && !name.ends_with("_csr");
  const auto keys = static_cast<double>(8 * (reads_index ? sized.rows : sized.groups));
  const double forward = keys + (is_softmax ? 2 * values : values + results);
  return {.inputs = {name.starts_with("gather") ? data.zeros(data.src).normal_() : data.src},
          .ours = [=](const Inputs& x) { return op(x[0], *groups, data); },
          .rivals = rivals_of(name, data),
          .forward_bytes = forward,
          .train_bytes = 2 * forward + (is_softmax ? values : 0),
          .has_ties = has_arg};
}

Row reduction(const ScatterWorkload& workload, const std::string& name, at::ScalarType dtype) {
  return {"scatter", workload.name, name, dtype_name(dtype), [=](const Setting& setting) {
            return grouped_contest(sized_for(workload, setting), name, dtype, setting.device);
          }};
}

Row expansion(at::ScalarType dtype) {
  const ScatterWorkload workload{"expand", 200'000'000, 1, 10'000'000, 1, true};
  const auto prepare = [=](const Setting& setting) {
    const ScatterWorkload sized = sized_for(workload, setting);
    const Tensor lengths = lengths_of(sized, setting.device);
    const Tensor indptr = offsets_of(lengths);
    const Tensor repeats = lengths.to(dtype);
    return Contest{
        .ours = [=](const Inputs&) { return ops::expand_indptr(indptr, dtype, {}, sized.rows); },
        .rivals = {{"repeat_interleave",
                    [=](const Inputs&) {
                      return at::repeat_interleave(repeats, std::optional(sized.rows));
                    }}},
        .forward_bytes =
            static_cast<double>(indptr.nbytes() + sized.rows * at::elementSize(dtype))};
  };
  return {"scatter", workload.name, "expand_indptr", dtype == at::kLong ? "int64" : "int32",
          prepare};
}

}  // namespace

std::vector<Row> scatter_rows() {
  const ScatterWorkload uniform{"uniform", 10'000'000, 64, 500'000};
  const ScatterWorkload hubs{"hubs", 10'000'000, 64, 500'000, 1, true};
  const ScatterWorkload pooling{"pooling", 2'000'000, 256, 4096, 0.25, true};
  const ScatterWorkload narrow{"narrow", 50'000'000, 1, 1'000'000};
  const ScatterWorkload narrow_sorted{"narrow_sorted", 50'000'000, 1, 1'000'000, 0.5, true};
  return {reduction(uniform, "scatter_sum", at::kFloat),
          reduction(uniform, "scatter_sum_planned", at::kFloat),
          reduction(uniform, "scatter_sum", at::kBFloat16),
          reduction(uniform, "scatter_max", at::kFloat),
          reduction(uniform, "scatter_softmax", at::kFloat),
          reduction(hubs, "segment_sum_coo", at::kFloat),
          reduction(hubs, "segment_sum_coo", at::kBFloat16),
          reduction(hubs, "segment_max_coo", at::kFloat),
          reduction(hubs, "scatter_softmax_planned", at::kFloat),
          reduction(pooling, "segment_sum_csr", at::kFloat),
          reduction(pooling, "segment_sum_csr", at::kBFloat16),
          reduction(pooling, "segment_max_csr", at::kFloat),
          reduction(pooling, "segment_max_csr", at::kBFloat16),
          reduction(narrow, "scatter_sum", at::kFloat),
          reduction(narrow, "scatter_max", at::kFloat),
          reduction(narrow_sorted, "segment_sum_csr", at::kFloat),
          expansion(at::kLong),
          expansion(at::kInt)};
}

std::vector<Row> scatter_shape_rows() {
  const auto shape = [](int64_t rows, int64_t width, int64_t groups, const std::string& op) {
    Row row = reduction({c10::str("e", rows, "_c", width, "_n", groups), rows, width, groups, 0,
                         op.ends_with("_csr")},
                        op, at::kFloat);
    row.family = "shapes";
    return row;
  };
  return {shape(300'000, 64, 20'000, "scatter_sum"),
          shape(3'000'000, 3, 100'000, "scatter_sum"),
          shape(1'000'003, 100, 37'001, "scatter_sum"),
          shape(100'000'000, 8, 5'000'000, "scatter_sum"),
          shape(13'264, 8, 2708, "scatter_softmax"),
          shape(2'300'000, 3, 169'343, "scatter_softmax"),
          shape(60'000'000, 1, 2'400'000, "scatter_softmax"),
          shape(5'000'000, 33, 250'000, "segment_max_csr"),
          shape(60'000, 300, 2048, "segment_mean_csr"),
          shape(3000, 64, 128, "segment_sum_csr"),
          shape(50'000'000, 1, 1'000'000, "scatter_sum_planned")};
}

Contest draw_scatter(Dice& dice) {
  const std::string op = dice.op(
      {"scatter_sum", "scatter_sum", "scatter_sum_planned", "scatter_mean", "scatter_max",
       "scatter_max_planned", "scatter_softmax", "scatter_softmax_planned", "gather_groups",
       "segment_sum_coo", "segment_sum_csr", "segment_mean_csr", "segment_max_csr", "gather_csr"});
  const at::ScalarType dtype =
      dice.dtype({at::kFloat, at::kFloat, at::kFloat, at::kBFloat16, at::kHalf, at::kDouble});
  const int64_t width = dice.width("c", 1, 512);
  const int64_t rows = dice.size("e", 1000, dice.most(200'000'000) / (width + 4));
  const ScatterWorkload workload{.rows = rows,
                                 .width = width,
                                 .groups = std::max<int64_t>(rows / dice.count("len", 2, 1000), 2),
                                 .skew = dice.named<double>("zipf", {0, 0, 0.5, 1}),
                                 .is_sorted = op.ends_with("_csr") || op.ends_with("_coo")};
  Contest contest = grouped_contest(workload, op, dtype, dice.device);
  if (op.ends_with("_coo")) {
    contest.rivals
        .pop_back();  // segment_reduce, which would be handed the offsets that we must find
  }
  // In float32, libtorch's sum of a hub would be too rough to check ours.
  contest.reference = [plain = contest.rivals.front().run](const Inputs& x) {
    return plain({x[0].to(at::kDouble)}).to(at::kFloat);
  };
  return contest;
}

}  // namespace offgrid::bench
