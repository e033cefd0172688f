// Message passing on a large graph with hubs. On the CPU it has a tenth of the nodes and edges.
#include "offgrid/ops/graph.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/custom_function.h>

#include "benchmark/rows.h"
#include "benchmark/zipf.h"

namespace offgrid::bench {
namespace {

using at::Tensor;
using Inputs = std::vector<Tensor>;
using torch::autograd::AutogradContext;

// The edges are in order of target.
struct Graph {
  Tensor indptr;
  Tensor sources;
  Tensor targets;
  Tensor weight;

  Graph(int64_t nodes, int64_t edges, double skew, at::ScalarType dtype, at::Device device) {
    const Tensor lengths = zipf_lengths(nodes, edges, skew).to(device);
    indptr = offsets_of(lengths);
    sources = at::randint(nodes, {edges}, lengths.options());
    targets = at::repeat_interleave(lengths, std::optional(edges));
    weight = at::randn({edges}, at::device(device).dtype(dtype));
  }

  [[nodiscard]] int64_t nodes() const { return indptr.numel() - 1; }

  [[nodiscard]] Tensor bag(const Tensor& x, bool is_max) const {
    return std::get<0>(
        at::embedding_bag(x, sources, indptr, false, is_max ? 2 : 0, false,
                          is_max ? std::nullopt : std::optional(weight.to(x.dtype())),
                          /*include_last_offset=*/true));
  }

  [[nodiscard]] Tensor matrix(bool transposed) const {
    const Tensor order = (transposed ? sources : targets).argsort(/*stable=*/true);
    const Tensor starts = transposed ? offsets_of(sources.bincount({}, nodes())) : indptr;
    return at::sparse_csr_tensor(
        starts.to(at::kInt), (transposed ? targets : sources).index({order}).to(at::kInt),
        weight.index({order}), {nodes(), nodes()}, weight.options().layout(at::kSparseCsr));
  }
};

// libtorch's own backward pass would transpose the matrix on every call.
struct KeptTranspose : torch::autograd::Function<KeptTranspose> {
  static Tensor forward(AutogradContext* context, const Tensor& x, const Tensor& matrix,
                        const Tensor& transposed) {
    context->saved_data["transposed"] = transposed;
    return matrix.mm(x);
  }
  static Inputs backward(AutogradContext* context, const Inputs& grads) {
    return {context->saved_data["transposed"].toTensor().mm(grads[0]), {}, {}};
  }
};

// Like the CSR rival, gather_sum_weighted keeps its weights in both orders.
Computation ours_of(const std::string& op, const ops::GraphPlan& plan, const Tensor& weight) {
  if (op == "gather_sum_weighted") {
    return [kept = ops::WeightedGraph(plan, weight)](const Inputs& in) {
      return ops::gather_reduce(in[0], kept);
    };
  }
  if (op == "gather_sum_new_weights") {
    return [=](const Inputs& in) { return ops::gather_reduce(in[0], plan, weight); };
  }
  return [=](const Inputs& in) { return ops::gather_reduce(in[0], plan, {}, "max"); };
}

struct GraphWorkload {
  int64_t nodes;
  int64_t edges;
  int64_t channels;
  double skew = 0.5;
};

Contest contest_of(const std::string& op, const GraphWorkload& size, at::ScalarType dtype,
                   at::Device device, bool has_csr_rival) {
  const int64_t channels = size.channels;
  const bool is_max = op == "gather_max";
  const Graph graph(size.nodes, size.edges, size.skew, dtype, device);
  const ops::GraphPlan plan(at::stack({graph.sources, graph.targets}), graph.nodes(),
                            ops::Loops::kSkip);
  const Tensor x = at::randn({graph.nodes(), channels}, graph.weight.options());
  // Random sources leave the cache next to nothing to reuse.
  const auto bytes =
      static_cast<double>((graph.sources.numel() + graph.nodes()) * channels * x.element_size());
  Contest contest{
      .inputs = {x},
      .ours = ours_of(op, plan, graph.weight),
      .rivals = {{"embedding_bag", [=](const Inputs& in) { return graph.bag(in[0], is_max); }}},
      .forward_bytes = bytes,
      .train_bytes = is_max ? bytes + 3 * static_cast<double>(x.nbytes()) : 2 * bytes,
      .has_ties = is_max};
  if (has_csr_rival) {
    contest.rivals.push_back({"CSR mm", [matrix = graph.matrix(false),
                                         transposed = graph.matrix(true)](const Inputs& in) {
                                return KeptTranspose::apply(in[0], matrix, transposed);
                              }});
  }
  return contest;
}

Row graph_row(const std::string& family, const std::string& name, const GraphWorkload& size,
              const std::string& op, at::ScalarType dtype) {
  return {family, name, op, dtype_name(dtype), [=](const Setting& setting) {
            const bool is_cpu = setting.device.is_cpu();
            const int64_t share = is_cpu ? 10 : 1;
            // On the CPU one row has both rivals, so that the others show embedding_bag alone.
            return contest_of(op,
                              {setting.scaled(size.nodes / share),
                               setting.scaled(size.edges / share), setting.off(size.channels)},
                              dtype, setting.device,
                              is_cpu ? op == "gather_sum_new_weights" : op != "gather_max");
          }};
}

}  // namespace

std::vector<Row> graph_rows() {
  const auto message = [](const std::string& op, at::ScalarType dtype) {
    return graph_row("graph", "message", {2'400'000, 60'000'000, 128}, op, dtype);
  };
  return {message("gather_sum_weighted", at::kFloat), message("gather_sum_weighted", at::kBFloat16),
          message("gather_sum_new_weights", at::kFloat), message("gather_max", at::kFloat)};
}

std::vector<Row> graph_shape_rows() {
  const auto shape = [](int64_t edges, int64_t channels, int64_t nodes) {
    return graph_row("shapes", c10::str("e", edges, "_c", channels, "_n", nodes),
                     {nodes, edges, channels}, "gather_sum_weighted", at::kFloat);
  };
  return {shape(2'300'000, 47, 169'343), shape(114'000'000, 41, 232'965), shape(13'264, 16, 2708)};
}

Contest draw_graph(Dice& dice) {
  const std::string op = dice.op({"gather_sum_weighted", "gather_sum_weighted", "gather_max"});
  // On CUDA, embedding_bag's maximum has no gradient in bfloat16.
  const at::ScalarType dtype = dice.dtype(
      {at::kFloat, at::kFloat, op == "gather_max" ? at::kFloat : at::kBFloat16, at::kHalf});

  const int64_t channels = dice.width("c", 1, 512);
  const int64_t edges = dice.size("e", 2000, dice.most(500'000'000) / (channels + 24));
  // cuSPARSE refuses more edges than pairs of nodes.
  const auto fewest_nodes = static_cast<int64_t>(std::sqrt(edges)) + 1;
  const GraphWorkload size{.nodes = std::max(edges / dice.count("degree", 2, 300), fewest_nodes),
                           .edges = edges,
                           .channels = channels,
                           .skew = dice.named<double>("zipf", {0, 0.5, 1})};
  // On the CPU, libtorch's sparse product has no 16-bit kernels.
  return contest_of(op, size, dtype, dice.device,
                    op != "gather_max" && (dice.device.is_cuda() || dtype == at::kFloat));
}

}  // namespace offgrid::bench
