// The scatter family's workloads. On the CPU they have a tenth of the rows and groups.
#include <cstdint>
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
  const char* name;
  int64_t rows;
  int64_t width;  // 1 means a 1-D src
  int64_t groups;
  double skew;  // the exponent of sorted Zipf lengths; 0 means a uniform random index
};

constexpr ScatterWorkload kUniform{"uniform", 10'000'000, 64, 500'000, 0};
constexpr ScatterWorkload kHubs{"hubs", 10'000'000, 64, 500'000, 1};
constexpr ScatterWorkload kPooling{"pooling", 2'000'000, 256, 4096, 0.25};
constexpr ScatterWorkload kNarrow{"narrow", 50'000'000, 1, 1'000'000, 0};
constexpr ScatterWorkload kNarrowSorted{"narrow_sorted", 50'000'000, 1, 1'000'000, 0.5};
constexpr ScatterWorkload kExpand{"expand", 200'000'000, 1, 10'000'000, 1};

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
  Tensor indptr;  // undefined for a random index
  int64_t groups;

  Data(const ScatterWorkload& workload, at::ScalarType dtype, at::Device device)
      : groups(workload.groups) {
    src = at::randn({workload.rows, workload.width}, at::device(device).dtype(dtype)).squeeze(1);
    if (workload.skew == 0) {
      index = at::randint(groups, {workload.rows}, at::device(device).dtype(at::kLong));
    } else {
      const Tensor lengths = lengths_of(workload, device);
      indptr = offsets_of(lengths);
      index = at::repeat_interleave(lengths, std::optional(workload.rows));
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
  const bool is_max = op.find("max") != std::string::npos;
  std::vector<Rival> rivals;
  if (is_max) {
    rivals.push_back({"scatter_reduce_", [data](const Inputs& x) { return data.max(x[0]); }});
  } else {
    rivals.push_back({"scatter_add_", [data](const Inputs& x) { return data.sum(x[0]); }});
    rivals.push_back({"index_add_", [data](const Inputs& x) {
                        return data.zeros(x[0]).index_add_(0, data.index, x[0]);
                      }});
  }
  if (data.indptr.defined()) {
    rivals.push_back({"segment_reduce", [data, is_max](const Inputs& x) {
                        return at::segment_reduce(x[0], is_max ? "max" : "sum", {}, {}, data.indptr,
                                                  0, /*unsafe=*/true);
                      }});
  }
  return rivals;
}

// `groups` is the index, or a plan of it for ops whose names end in _planned.
using Op = Tensor (*)(const Tensor& x, const ops::Groups& groups, const Data& data);

Row reduction(const ScatterWorkload& workload, const std::string& name, at::ScalarType dtype,
              Op op) {
  const auto prepare = [=](const Setting& setting) {
    const ScatterWorkload sized = sized_for(workload, setting);
    const Data data(sized, dtype, setting.device);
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
    return Contest{.inputs = {data.src},
                   .ours = [=](const Inputs& x) { return op(x[0], *groups, data); },
                   .rivals = rivals_of(name, data),
                   .forward_bytes = forward,
                   .train_bytes = 2 * forward + (is_softmax ? values : 0),
                   .has_ties = has_arg};
  };
  return {"scatter", workload.name, name, dtype == at::kFloat ? "fp32" : "bf16", prepare};
}

Row expansion(at::ScalarType dtype) {
  const auto prepare = [=](const Setting& setting) {
    const ScatterWorkload sized = sized_for(kExpand, setting);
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
  return {"scatter", kExpand.name, "expand_indptr", dtype == at::kLong ? "int64" : "int32",
          prepare};
}

}  // namespace

std::vector<Row> scatter_rows() {
  using ops::Groups;
  const Op sum = [](const Tensor& x, const Groups& groups, const Data& data) {
    return ops::scatter_sum(x, groups, 0, {}, data.groups);
  };
  const Op max = [](const Tensor& x, const Groups& groups, const Data& data) {
    return std::get<0>(ops::scatter_max(x, groups, 0, {}, data.groups));
  };
  const Op softmax = [](const Tensor& x, const Groups& groups, const Data& data) {
    return ops::scatter_softmax(x, groups, 0, data.groups);
  };
  const Op sum_coo = [](const Tensor& x, const Groups& groups, const Data& data) {
    return ops::segment_sum_coo(x, groups, {}, data.groups);
  };
  const Op max_coo = [](const Tensor& x, const Groups& groups, const Data& data) {
    return std::get<0>(ops::segment_max_coo(x, groups, {}, data.groups));
  };
  const Op sum_csr = [](const Tensor& x, const Groups&, const Data& data) {
    return ops::segment_sum_csr(x, data.indptr);
  };
  const Op max_csr = [](const Tensor& x, const Groups&, const Data& data) {
    return std::get<0>(ops::segment_max_csr(x, data.indptr));
  };
  return {reduction(kUniform, "scatter_sum", at::kFloat, sum),
          reduction(kUniform, "scatter_sum_planned", at::kFloat, sum),
          reduction(kUniform, "scatter_sum", at::kBFloat16, sum),
          reduction(kUniform, "scatter_max", at::kFloat, max),
          reduction(kUniform, "scatter_softmax", at::kFloat, softmax),
          reduction(kHubs, "segment_sum_coo", at::kFloat, sum_coo),
          reduction(kHubs, "segment_sum_coo", at::kBFloat16, sum_coo),
          reduction(kHubs, "segment_max_coo", at::kFloat, max_coo),
          reduction(kHubs, "scatter_softmax_planned", at::kFloat, softmax),
          reduction(kPooling, "segment_sum_csr", at::kFloat, sum_csr),
          reduction(kPooling, "segment_sum_csr", at::kBFloat16, sum_csr),
          reduction(kPooling, "segment_max_csr", at::kFloat, max_csr),
          reduction(kPooling, "segment_max_csr", at::kBFloat16, max_csr),
          reduction(kNarrow, "scatter_sum", at::kFloat, sum),
          reduction(kNarrow, "scatter_max", at::kFloat, max),
          reduction(kNarrowSorted, "segment_sum_csr", at::kFloat, sum_csr),
          expansion(at::kLong),
          expansion(at::kInt)};
}

}  // namespace offgrid::bench
