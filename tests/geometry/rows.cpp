// The rows of the op table for graphs from geometry, and for the messages along them.
#include "offgrid/ops/messages.h"
#include "offgrid/ops/neighbor_list.h"
#include "offgrid/ops/proximity.h"

#include "geometry/plain.h"
#include "support/samples.h"

namespace offgrid::test {
namespace {

using In = const Tensors&;

const std::vector<at::ScalarType> every_float{at::kHalf, at::kBFloat16, at::kFloat, at::kDouble};
const std::vector<at::ScalarType> wide_floats{at::kFloat, at::kDouble};

Tensor input_or_none(In in, size_t place) { return place < in.size() ? in[place] : Tensor(); }
Tensor sorted_sets(int64_t rows) { return std::get<0>(at::randint(4, {rows}, at::kLong).sort()); }

// With `k`, of the nearest; else within a radius of 1.5.
Sample graph_sample(int64_t rows, int64_t dimensions, std::optional<int64_t> k) {
  return {.label = c10::str(rows, " points in ", dimensions, " dimensions"),
          .inputs = {normal({rows, dimensions}), sorted_sets(rows)},
          .run =
              [=](In in) {
                return Tensors{k.has_value() ? ops::knn_graph(in[0], *k, in[1])
                                             : ops::radius_graph(in[0], 1.5, in[1])};
              },
          .reference =
              [=](In in) {
                const plain::Proximity rule =
                    k.has_value() ? plain::Proximity{.most = *k, .drops_loops = true}
                                  : plain::Proximity{.radius = 1.5, .drops_loops = true};
                return Tensors{plain::near_pairs(in[0], in[0], in[1], in[1], rule).flip(0)};
              },
          .keywords = {{"r", 1.5}, {"k", k.value_or(0)}},
          .reads_size_from_data = true};
}

OpRow graph_row(const std::string& name, std::optional<int64_t> k) {
  const auto make = [=] { return graph_sample(4, 3, k); };
  return {.name = name,
          .samples =
              [=] {
                return std::vector{graph_sample(40, 3, k), graph_sample(30, 1, k),
                                   graph_sample(70, 5, k), graph_sample(0, 3, k)};
              },
          .bad_inputs = {{{"batch", "not sorted"}, with_input(make, 1, at::tensor({0, 1, 0, 1}))},
                         {{"x", "[N, D]"}, with_input(make, 0, normal({4}))}}};
}

Sample two_sets_sample() {
  return {
      .label = "two sets",
      .inputs = {normal({30, 2}), normal({11, 2}), sorted_sets(30), sorted_sets(11)},
      .run = [](In in) { return Tensors{ops::radius(in[0], in[1], 1.5, in[2], in[3], {3})}; },
      .reference =
          [](In in) { return Tensors{plain::near_pairs(in[0], in[1], in[2], in[3], {1.5, 3})}; },
      .keywords = {{"r", 1.5}, {"max_num_neighbors", 3}},
      .reads_size_from_data = true};
}

Tensor cells_of(int64_t systems) {
  return 3 * at::eye(3, at::kDouble) + 0.3 * normal({systems, 3, 3});
}

Sample list_sample(int64_t atoms, std::optional<int64_t> capacity) {
  return {
      .label = c10::str(atoms, " atoms", capacity.has_value() ? " and a capacity" : ""),
      .inputs = {3 * normal({atoms, 3}), cells_of(4), at::rand({4, 3}) < 0.7, sorted_sets(atoms)},
      .run =
          [=](In in) {
            const ops::NeighborList list =
                ops::neighbor_list(in[0], 2, in[1], in[2], in[3], {capacity});
            return Tensors{list.edge_index, list.shifts, list.count};
          },
      .reference =
          [=](In in) {
            const Tensors list = plain::neighbor_list(in[0], 2, in[1], in[2], in[3], 2);
            const int64_t spare = capacity.value_or(list[1].size(0)) - list[1].size(0);
            return Tensors{at::constant_pad_nd(list[0], {0, spare}),
                           at::constant_pad_nd(list[1], {0, 0, 0, spare}), list[2]};
          },
      .keywords = {{"cutoff", 2.0}},
      .callable_by_name = !capacity.has_value(),
      .reads_size_from_data = !capacity.has_value()};
}

OpRow list_row() {
  const auto make = [] {
    Sample sample = list_sample(8, std::nullopt);
    sample.inputs[2].fill_(true);
    return sample;
  };
  const auto atoms_with = [](double value) {
    return normal({8, 3}).index_fill(0, at::tensor({5L}), value);
  };
  return {
      .name = "neighbor_list",
      .samples =
          [] { return std::vector{list_sample(20, 500), list_sample(20, {}), list_sample(0, {})}; },
      .bad_inputs = {
          {{"atom 5", "not finite"}, with_input(make, 0, atoms_with(kNan))},
          {{"atom 5", "cells away"}, with_input(make, 0, atoms_with(1e9))},
          {{"singular"}, with_input(make, 1, at::ones({4, 3, 3}))},
          {{"too thin"}, with_input(make, 1, cells_of(4) / 1000)},
          {{"pbc", "bool"}, with_input(make, 2, at::ones({4, 3}))},
          {{"batch", "not sorted"}, with_input(make, 3, at::arange(8) % 2)},
          {{"needs a capacity of", "but has 2"}, running([] { return list_sample(40, 2); })}}};
}

// Between 6 sources and 5 targets, of which the last has no edges.
Tensor some_edges(int64_t count) {
  return at::stack({at::randint(6, {count}, at::kLong), at::randint(4, {count}, at::kLong)});
}

// Small enough that a sum of many stays within the table's tolerance.
Tensor small(at::IntArrayRef sizes) { return normal(sizes) / 2; }

Sample sample_of(Tensors inputs, const std::function<Tensor(In)>& run,
                 const std::function<Tensor(In)>& formula, Keywords keywords = {}) {
  return {.label = c10::str(inputs[0].sizes(), " and ", inputs.back().sizes()),
          .inputs = std::move(inputs),
          .run = [=](In in) { return Tensors{run(in)}; },
          .reference = in_float64([=](In in) { return Tensors{formula(in)}; }),
          .keywords = std::move(keywords)};
}

Sample vectors_sample(int64_t edges, bool is_periodic) {
  Tensors inputs{small({6, 3}), some_edges(edges)};
  if (is_periodic) {
    inputs.insert(inputs.end(),
                  {at::randint(-1, 2, {edges, 3}, at::kInt), small({4, 3, 3}), sorted_sets(6)});
  }
  return sample_of(
      inputs,
      [](In in) {
        return ops::edge_vectors(in[0], in[1], input_or_none(in, 2), input_or_none(in, 3),
                                 input_or_none(in, 4));
      },
      [=](In in) {
        const Tensor gaps = plain::at_sources(in[0], in[1]) - plain::at_targets(in[0], in[1]);
        return is_periodic
                   ? gaps + (in[2].unsqueeze(2) * in[3].index({plain::at_targets(in[4], in[1])}))
                                .sum(1)
                   : gaps;
      });
}

Sample lengths_sample(int64_t edges) {
  return sample_of(
      {normal({edges, 3}), some_edges(edges)},
      [](In in) { return ops::edge_lengths(in[0], in[1], 6); },
      [](In in) { return in[0].norm(2, 1); }, {{"num_nodes", 6}});
}

Sample volumes_sample(int64_t systems) {
  return sample_of(
      {cells_of(systems) / -3}, [](In in) { return ops::cell_volumes(in[0]); },
      [](In in) { return in[0].det().abs(); });
}

Sample dot_sample(int64_t edges, int64_t channels) {
  return sample_of(
      {small({6, 2, channels}), small({5, 2, channels}), some_edges(edges)},
      [](In in) { return ops::edge_dot(in[0], in[1], in[2]); },
      [](In in) {
        return (plain::at_sources(in[0], in[2]) * plain::at_targets(in[1], in[2])).sum(2);
      });
}

Sample ends_sample(int64_t edges, int64_t channels) {
  return sample_of(
      {small({edges, channels}), small({6, channels}), small({5, channels}), some_edges(edges)},
      [](In in) { return ops::add_edge_ends(in[0], in[1], in[2], in[3]); },
      [](In in) {
        return in[0] + plain::at_sources(in[1], in[3]) + plain::at_targets(in[2], in[3]);
      });
}

Sample scores_sample(int64_t edges, int64_t channels, int64_t depth) {
  Tensors inputs{small({6, 2, channels}), small({5, 2, channels}), small({2, channels}),
                 some_edges(edges)};
  if (depth > 0) {
    inputs.insert(inputs.end(), {small({edges, depth}), small({2 * channels, depth})});
  }
  return sample_of(
      inputs,
      [](In in) {
        return ops::additive_scores(in[0], in[1], in[2], in[3], input_or_none(in, 4),
                                    input_or_none(in, 5));
      },
      [](In in) {
        return plain::additive_scores(in[0], in[1], in[2], in[3], input_or_none(in, 4),
                                      input_or_none(in, 5));
      });
}

Sample dot_attention_sample(int64_t edges, int64_t channels, int64_t /*depth*/) {
  return sample_of(
      {small({6, 2, channels}), small({5, 2, channels}), small({6, 2, channels}),
       some_edges(edges)},
      [](In in) { return ops::gather_dot_attention(in[0], in[1], in[2], in[3]); },
      [](In in) {
        return plain::attend(
            (plain::at_sources(in[0], in[3]) * plain::at_targets(in[1], in[3])).sum(2), in[2],
            in[3], 5);
      });
}

Sample additive_attention_sample(int64_t edges, int64_t channels, int64_t /*depth*/) {
  return sample_of(
      {small({6, 2, channels}), small({5, 2, channels}), small({2, channels}), some_edges(edges)},
      [](In in) { return ops::gather_additive_attention(in[0], in[1], in[2], in[3]); },
      [](In in) {
        return plain::attend(plain::additive_scores(in[0], in[1], in[2], in[3], {}, {}), in[0],
                             in[3], 5);
      });
}

// Some positions are outside the table, and none is near the end of an interval.
Sample tabulated_sample(int64_t edges, int64_t channels, int64_t depth) {
  const Tensor positions =
      at::randint(-1, depth + 2, {edges}, at::kDouble) + 0.2 + 0.6 * at::rand({edges}, at::kDouble);
  return sample_of(
      {small({6, channels}), positions, small({6 + depth, channels}), some_edges(edges)},
      [](In in) { return ops::tabulated_filter_conv(in[0], in[1], in[2], in[3], 5); },
      [](In in) { return plain::tabulated_filter_conv(in[0], in[1], in[2], in[3], 5); },
      {{"num_targets", 5}});
}

// Some lengths are past the cutoff.
Sample radial_sample(int64_t edges, int64_t /*channels*/, int64_t depth) {
  return sample_of(
      {3 * at::rand({edges}, at::kDouble), 2 * at::rand({depth}, at::kDouble),
       0.5 + at::rand({depth}, at::kDouble)},
      [](In in) { return ops::radial_basis(in[0], in[1], in[2], 2); },
      [](In in) {
        const Tensor lengths = in[0].unsqueeze(1);
        const Tensor gaussians = (-((lengths - in[1]) / in[2]).square() / 2).exp();
        return at::constant_pad_nd(gaussians, {0, 1}, 1) * (lengths < 2) *
               (1 + (lengths * (M_PI / 2)).cos()) / 2;
      },
      {{"cutoff", 2.0}});
}

Sample relu_sample(int64_t edges, int64_t channels, int64_t depth) {
  Tensors inputs{small({6, channels}), small({edges, depth > 0 ? depth : channels}),
                 some_edges(edges)};
  if (depth > 0) {
    inputs.push_back(small({channels, depth}));
  }
  return sample_of(
      inputs,
      [](In in) { return ops::gather_relu_sum(in[0], in[1], in[2], input_or_none(in, 3), 5); },
      [](In in) { return plain::gather_relu_sum(in[0], in[1], in[2], input_or_none(in, 3), 5); },
      {{"num_targets", 5}});
}

Sample filter_sample(int64_t edges, int64_t channels, int64_t depth) {
  return sample_of(
      {small({6, channels}), small({edges, depth}), small({channels, depth}), some_edges(edges)},
      [](In in) { return ops::filter_conv(in[0], in[1], in[2], in[3], 5); },
      [](In in) { return plain::filter_conv(in[0], in[1], in[2], {}, in[3], 5); },
      {{"num_targets", 5}});
}

Sample equivariant_sample(int64_t edges, int64_t channels, int64_t depth) {
  return sample_of(
      {small({6, 5, channels}), small({edges, depth}), small({3 * channels, depth}),
       small({edges, 3}), some_edges(edges)},
      [](In in) { return ops::equivariant_filter_conv(in[0], in[1], in[2], in[3], in[4], 5); },
      [](In in) { return plain::filter_conv(in[0], in[1], in[2], in[3], in[4], 5); },
      {{"num_targets", 5}});
}

// `make` takes the edges, the channels and the depth of the edges' features. Input `bad` has a
// shape that the op's message calls `shape`.
OpRow message_row(const std::string& name, const std::vector<at::ScalarType>& dtypes,
                  const std::function<Sample(int64_t, int64_t, int64_t)>& make, size_t bad,
                  const std::string& shape) {
  return {.name = name,
          .dtypes = dtypes,
          .samples =
              [=] {
                return std::vector{make(13, 8, 3), make(9, 3, 9), make(7, 16, 0), make(0, 8, 2),
                                   make(3, 0, 2)};
              },
          .bad_inputs = {{{shape}, with_input([=] { return make(4, 8, 3); }, bad, normal({7}))}}};
}

}  // namespace

std::vector<OpRow> geometry_rows() {
  const auto vectors = [] { return vectors_sample(9, true); };
  return {
      graph_row("radius_graph", std::nullopt),
      graph_row("knn_graph", 4),
      {.name = "radius",
       .samples = [] { return std::vector{two_sets_sample()}; },
       .bad_inputs = {{{"y", "[11, 2]"}, with_input(two_sets_sample, 1, normal({11, 3}))}}},
      list_row(),
      {.name = "edge_vectors",
       .dtypes = wide_floats,
       .samples =
           [=] {
             return std::vector{vectors(), vectors_sample(9, false), vectors_sample(0, true)};
           },
       .bad_inputs = {{{"shifts", "[E, 3]"}, with_input(vectors, 2, at::zeros({2, 3}, at::kInt))},
                      {{"out of range [0, 4)"},
                       with_input(vectors, 4, at::full({6}, 4, at::kLong))}}},
      {.name = "edge_lengths",
       .dtypes = wide_floats,
       .samples = [] { return std::vector{lengths_sample(9), lengths_sample(0)}; },
       .bad_inputs = {{{"at the same place"},
                       with_input([] { return lengths_sample(2); }, 0, at::zeros({2, 3}))}}},
      {.name = "cell_volumes",
       .dtypes = wide_floats,
       .samples = [] { return std::vector{volumes_sample(3), volumes_sample(0)}; },
       .bad_inputs = {{{"system 0", "singular"},
                       with_input([] { return volumes_sample(1); }, 0, at::zeros({1, 3, 3}))}}},
      message_row(
          "edge_dot", wide_floats,
          [](int64_t edges, int64_t channels, int64_t /*depth*/) {
            return dot_sample(edges, channels);
          },
          1, "[N, H, C]"),
      message_row(
          "add_edge_ends", every_float,
          [](int64_t edges, int64_t channels, int64_t /*depth*/) {
            return ends_sample(edges, channels);
          },
          2, "[N, F]"),
      message_row("additive_scores", wide_floats, scores_sample, 5, "[H C, D]"),
      message_row("gather_dot_attention", every_float, dot_attention_sample, 2, "[M, H, C]"),
      message_row("gather_additive_attention", every_float, additive_attention_sample, 2, "[H, C]"),
      message_row("tabulated_filter_conv", every_float, tabulated_sample, 2, "[R, F]"),
      message_row("radial_basis", wide_floats, radial_sample, 2, "[K]"),
      message_row("gather_relu_sum", every_float, relu_sample, 3, "[F, D]"),
      message_row("filter_conv", every_float, filter_sample, 1, "[E, K]"),
      message_row("equivariant_filter_conv", every_float, equivariant_sample, 3, "[E, 3]")};
}

}  // namespace offgrid::test
