#include "offgrid/ops/graph_data.h"

#include <algorithm>

#include <ATen/ATen.h>

#include "offgrid/ops/indptr.h"

#include "core/checks.h"
#include "segment/primitives.h"

namespace offgrid::ops {
namespace {

using at::Tensor;

constexpr std::string_view kCollate = "collate";

Join join_for(const std::string& name, const CollateOptions& options) {
  if (const auto given = options.joins.find(name); given != options.joins.end()) {
    return given->second;
  }
  if (name == "face" || name.find("index") != std::string::npos) {
    return Join::kNodes;
  }
  return name.find("batch") != std::string::npos ? Join::kGroups : Join::kRows;
}

// Consecutive runs of rows, one for each graph.
struct GraphRuns {
  GraphRuns(const std::vector<int64_t>& starts, at::Device device)
      : indptr(at::tensor(starts).to(device)),
        owners(expand_indptr(indptr, at::kLong, std::nullopt, starts.back())) {}

  Tensor indptr;
  Tensor owners;
};

// One name's tensors, joined as they are.
struct JoinedAttribute {
  JoinedAttribute(const std::vector<GraphData>& graphs, const std::string& name, bool along_last) {
    std::vector<Tensor> parts;
    std::vector<int64_t> expected;
    for (const GraphData& graph : graphs) {
      const Tensor& given = graph.attributes.at(name);
      core::check_strided(kCollate, name, given);
      const Tensor& part = parts.emplace_back(given.dim() == 0 ? given.unsqueeze(0) : given);
      std::vector<int64_t> sizes = part.sizes().vec();
      int64_t& length = along_last ? sizes.back() : sizes.front();
      starts.push_back(starts.back() + std::exchange(length, 0));
      expected = parts.size() == 1 ? sizes : expected;
      TORCH_CHECK(sizes == expected && part.dtype() == parts[0].dtype() &&
                      part.device() == parts[0].device(),
                  kCollate, ": '", name, "' of graph ", parts.size() - 1, " is ",
                  part.scalar_type(), " ", part.sizes(), " on ", part.device(),
                  ", but the first graph's is ", parts[0].scalar_type(), " ", parts[0].sizes(),
                  " on ", parts[0].device());
    }
    values = at::cat(parts, along_last ? -1 : 0);
  }

  Tensor values;
  std::vector<int64_t> starts{0};
};

Tensor raised(const std::string& name, const Tensor& values, const Tensor& offsets) {
  const Tensor wide = values.to(at::kLong) + offsets;
  if (values.scalar_type() != at::kLong && wide.numel() > 0) {
    core::check_fits(kCollate, name, wide.max().item(), values.scalar_type());
  }
  return wide.to(values.scalar_type());
}

Tensor with_node_offsets(const std::string& name, const Tensor& values, const GraphRuns& runs,
                         const Tensor& node_indptr) {
  const Tensor indptr = node_indptr.to(values.device());
  const Tensor limits = indptr.diff().index_select(0, runs.owners);
  if (const Tensor is_bad = (values < 0) | (values >= limits); is_bad.any().item<bool>()) {
    const auto place = is_bad.flatten().to(at::kByte).argmax().item<int64_t>();
    const int64_t column = place % values.size(-1);
    TORCH_CHECK(false, kCollate, ": '", name, "' of graph ", runs.owners[column].item<int64_t>(),
                " has the value ", values.flatten()[place].item<int64_t>(),
                ", which is not one of its ", limits[column].item<int64_t>(),
                " nodes. If it does not number nodes, give it Join::kRows");
  }
  return raised(name, values, indptr.index_select(0, runs.owners));
}

Tensor with_group_offsets(const std::string& name, const Tensor& values, const GraphRuns& runs) {
  if (values.numel() == 0) {
    return values;
  }
  const Tensor rows = values.reshape({values.size(0), -1}).to(at::kLong);
  const Tensor groups = segment::reduce(rows.amax(1) + 1,
                                        {.op = kCollate,
                                         .rows = values.size(0),
                                         .groups = runs.indptr.numel() - 1,
                                         .indptr = runs.indptr},
                                        {.reduce = "max"})
                            .values;
  const Tensor offsets = (groups.cumsum(0) - groups).index_select(0, runs.owners);
  return raised(name, values, offsets.unsqueeze(1).expand_as(rows).reshape_as(values));
}

void check_same_names(const std::vector<GraphData>& graphs, const CollateOptions& options) {
  const auto& first = graphs.front().attributes;
  for (size_t i = 1; i < graphs.size(); ++i) {
    for (const auto& [has, lacks] : {std::pair<size_t, size_t>{0, i}, {i, 0}}) {
      for (const auto& attribute : graphs[has].attributes) {
        TORCH_CHECK(graphs[lacks].attributes.contains(attribute.first), kCollate, ": graph ", has,
                    " has '", attribute.first, "', but graph ", lacks, " does not");
      }
    }
  }
  std::vector<std::string> named = options.follow_batch;
  for (const auto& join : options.joins) {
    named.push_back(join.first);
  }
  for (const std::string& name : named) {
    TORCH_CHECK(first.contains(name), kCollate, ": the options name '", name,
                "', which the graphs do not have");
  }
}

}  // namespace

GraphData collate(const std::vector<GraphData>& graphs, const CollateOptions& options) {
  TORCH_CHECK(!graphs.empty(), kCollate, ": there are no graphs");
  check_same_names(graphs, options);
  const auto& first = graphs.front().attributes;
  std::vector<int64_t> node_starts{0};
  for (const GraphData& graph : graphs) {
    core::check_not_negative(kCollate, "num_nodes", graph.num_nodes);
    node_starts.push_back(node_starts.back() + graph.num_nodes);
  }
  GraphData batch{.num_nodes = node_starts.back()};
  const auto add_runs = [&](const std::string& prefix, const GraphRuns& runs) {
    for (const auto& [name, tensor] :
         {std::pair(prefix + "batch", runs.owners), std::pair(prefix + "ptr", runs.indptr)}) {
      TORCH_CHECK(!first.contains(name), kCollate, ": the graphs have an attribute '", name,
                  "', which is the name of a result");
      batch.attributes[name] = tensor;
    }
  };
  const bool has_device = !first.empty() && first.begin()->second.defined();
  const GraphRuns nodes(node_starts, has_device ? first.begin()->second.device() : at::kCPU);
  add_runs("", nodes);
  for (const auto& attribute : first) {
    const std::string& name = attribute.first;
    const Join join = join_for(name, options);
    auto [values, starts] = JoinedAttribute(graphs, name, join == Join::kNodes);
    const bool is_followed = std::ranges::count(options.follow_batch, name) > 0;
    if (join != Join::kRows || is_followed) {
      const GraphRuns runs(starts, values.device());
      if (is_followed) {
        add_runs(name + "_", runs);
      }
      if (join != Join::kRows) {
        TORCH_CHECK(at::isIntegralType(values.scalar_type(), /*includeBool=*/false), kCollate,
                    ": '", name, "' is ", values.scalar_type(),
                    ", and so cannot be renumbered. Give it Join::kRows");
        values = join == Join::kNodes ? with_node_offsets(name, values, runs, nodes.indptr)
                                      : with_group_offsets(name, values, runs);
      }
    }
    batch.attributes[name] = values;
  }
  return batch;
}

}  // namespace offgrid::ops
