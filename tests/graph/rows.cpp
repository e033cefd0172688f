// The graph family's rows of the op table.
#include "offgrid/ops/graph.h"

#include "graph/plain.h"
#include "support/op_table.h"

namespace offgrid::test {
namespace {

struct Shape {
  const char* label;
  std::vector<int64_t> x;
  int64_t targets;
  int64_t edges;
  int weight_axes;
  at::ScalarType index_type = at::kLong;

  // The last target has no edges.
  [[nodiscard]] Tensor edge_index() const {
    return at::stack({at::randint(std::max<int64_t>(x[0], 1), {edges}, index_type),
                      at::randint(std::max<int64_t>(targets - 1, 1), {edges}, index_type)});
  }
};

const std::vector<Shape>& shapes() {
  static const std::vector<Shape> all{{"weighted rows", {7, 8}, 6, 20, 1},
                                      {"heads", {5, 3, 8}, 7, 16, 2, at::kInt},
                                      {"heads of odd width", {5, 2, 3}, 4, 11, 2},
                                      {"one column", {6}, 6, 13, 0},
                                      {"three axes", {4, 2, 5}, 5, 9, 0},
                                      {"no edges", {3, 4}, 2, 0, 1},
                                      {"no nodes", {0, 4}, 0, 0, 0},
                                      {"no channels", {3, 0}, 3, 4, 1}};
  return all;
}

Tensor noise(at::IntArrayRef sizes) { return at::randn(sizes, at::kDouble); }

Tensor third(const Tensors& inputs) { return inputs.size() > 2 ? inputs[2] : Tensor(); }

Sample gathering(const std::string& reduce, const Shape& shape) {
  Sample sample{.label = reduce + " of " + shape.label,
                .inputs = {noise(shape.x), shape.edge_index()},
                .reference =
                    [=](const Tensors& in) {
                      return plain::gather_reduce(reduce, in[0], in[1], third(in), shape.targets);
                    },
                .keywords = {{"reduce", reduce}, {"num_targets", shape.targets}}};
  if (shape.weight_axes > 0) {
    sample.inputs.push_back(shape.weight_axes == 1 ? noise({shape.edges})
                                                   : noise({shape.edges, shape.x[1]}));
  }
  sample.run = [=](const Tensors& in) -> Tensors {
    if (reduce == "sum" || reduce == "mean") {
      return {ops::gather_reduce(in[0], in[1], third(in), reduce, shape.targets)};
    }
    const auto [values, winners] = (reduce == "min" ? ops::gather_min : ops::gather_max)(
        in[0], in[1], third(in), shape.targets);
    return {values, winners};
  };
  return sample;
}

using Call = std::function<void(const Tensor& x, const Tensor& edge_index, const Tensor& weight)>;

// `call` takes three nodes, and two edges with their weights.
std::vector<BadInput> bad_graphs(const Call& call) {
  const auto with = [call](const std::vector<int64_t>& ends, int64_t rows, int64_t weights,
                           at::ScalarType dtype = at::kLong) {
    return [=](at::Device device) {
      call(at::ones({3, 1, 4}, device), at::tensor(ends).view({rows, -1}).to(device, dtype),
           at::ones({weights}, device));
    };
  };
  return {{{" 7", "out of range [0, 3)"}, with({0, 1, 2, 7}, 2, 2)},
          {{" -1", "out of range [0, 3)"}, with({0, -1, 2, 1}, 2, 2)},
          {{"4294967297", "out of range"}, with({0, (int64_t{1} << 32) + 1, 2, 1}, 2, 2)},
          {{"edge_index", "[2, E]", "[3, 2]"}, with({0, 1, 2, 0, 1, 2}, 3, 2)},
          {{"edge_index", "Float"}, with({0, 1, 2, 0}, 2, 2, at::kFloat)},
          {{"[5"}, with({0, 1, 2, 0}, 2, 5)}};
}

OpRow gather_row(const std::string& name, const std::vector<std::string>& reductions,
                 const Call& call) {
  return {.name = name,
          .dtypes = {at::kHalf, at::kBFloat16, at::kFloat, at::kDouble},
          .samples =
              [=] {
                std::vector<Sample> samples;
                for (const std::string& reduce : reductions) {
                  for (const Shape& shape : shapes()) {
                    samples.push_back(gathering(reduce, shape));
                  }
                }
                return samples;
              },
          .bad_inputs = bad_graphs(call)};
}

std::vector<Sample> attention_samples() {
  std::vector<Sample> samples;
  for (const Shape& shape :
       {Shape{"8 channels", {6, 2, 8}, 5, 19, 0},
        Shape{"edge scores", {5, 3, 3}, 6, 14, 2, at::kInt}, Shape{"one head", {5, 1, 7}, 4, 12, 2},
        Shape{"no edges", {3, 2, 4}, 2, 0, 2}}) {
    const int64_t heads = shape.x[1];
    Tensors inputs{noise(shape.x), shape.edge_index(), noise({shape.x[0], heads}),
                   noise({shape.targets, heads})};
    if (shape.weight_axes > 0) {
      inputs.push_back(noise({shape.edges, heads}));
    }
    const auto fifth = [](const Tensors& in) { return in.size() > 4 ? in[4] : Tensor(); };
    samples.push_back(
        {.label = shape.label,
         .inputs = inputs,
         .run =
             [=](const Tensors& in) {
               return Tensors{ops::gather_attention(in[0], in[1], in[2], in[3], fifth(in))};
             },
         .reference =
             [=](const Tensors& in) {
               return Tensors{plain::gather_attention(in[0], in[1], in[2], in[3], fifth(in), {})};
             }});
  }
  return samples;
}

std::vector<Sample> normalizing_samples() {
  std::vector<Sample> samples;
  for (const Shape& shape :
       {Shape{"a node of degree 0", {6}, 6, 17}, Shape{"no edges", {3}, 3, 0}}) {
    const int64_t nodes = shape.targets;
    samples.push_back(
        {.label = shape.label,
         .inputs = {at::rand({shape.edges}, at::kDouble) + 0.5, shape.edge_index()},
         .run =
             [=](const Tensors& in) { return Tensors{ops::normalize_edges(in[0], in[1], nodes)}; },
         .reference =
             [=](const Tensors& in) {
               const Tensor degrees =
                   plain::gather_reduce("sum", at::ones({nodes}), in[1], in[0], nodes)[0];
               const Tensor product = degrees.index({in[1][0]}) * degrees.index({in[1][1]});
               return Tensors{at::where(product > 0, in[0] / product.sqrt(), 0)};
             },
         .keywords = {{"num_nodes", nodes}}});
  }
  return samples;
}

}  // namespace

std::vector<OpRow> graph_rows() {
  using T = const Tensor&;
  OpRow reduce = gather_row("gather_reduce", {"sum", "mean"},
                            [](T x, T edges, T weight) { ops::gather_reduce(x, edges, weight); });
  reduce.bad_inputs.push_back({{"'median'"}, [](at::Device device) {
                                 ops::gather_reduce(at::ones({3}, device),
                                                    at::zeros({2, 1}, device).to(at::kLong), {},
                                                    "median");
                               }});
  const std::vector<at::ScalarType> dtypes = reduce.dtypes;
  return {reduce,
          gather_row("gather_min", {"min"},
                     [](T x, T edges, T weight) { ops::gather_min(x, edges, weight); }),
          gather_row("gather_max", {"max"},
                     [](T x, T edges, T weight) { ops::gather_max(x, edges, weight); }),
          {.name = "gather_attention",
           .dtypes = dtypes,
           .samples = attention_samples,
           .bad_inputs = bad_graphs([](T x, T edges, T weight) {
             ops::gather_attention(x, edges, x.sum(2), x.sum(2), weight.unsqueeze(1));
           })},
          {.name = "normalize_edges",
           .dtypes = dtypes,
           .samples = normalizing_samples,
           .bad_inputs = bad_graphs(
               [](T /*x*/, T edges, T weight) { ops::normalize_edges(weight, edges, 3); }),
           .takes_negatives = false}};
}

}  // namespace offgrid::test
