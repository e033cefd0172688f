// The indptr conversions' rows of the op table.
#include <optional>

#include "offgrid/ops/indptr.h"

#include "scatter/plain.h"
#include "support/op_table.h"

namespace offgrid::test {
namespace {

using Expansion = decltype(&ops::expand_indptr);
using Dtype = std::optional<at::ScalarType>;

Tensor indptr_of(const Tensor& lengths) { return at::constant_pad_nd(lengths.cumsum(0), {1, 0}); }

// Short groups around a hub and a run of empty groups, each longer than any tile.
Tensor few_skewed_lengths() {
  return at::cat({at::randint(4, {3000}, at::kLong), at::tensor({int64_t{40'000}}),
                  at::zeros({30'000}, at::kLong), at::randint(40, {700}, at::kLong),
                  at::zeros({2500}, at::kLong)});
}

Sample expansion(const std::string& label, Expansion op, const Tensors& inputs, Dtype dtype,
                 bool gives_size) {
  const auto rows = inputs[0][-1].item<int64_t>();
  const std::optional<int64_t> size = gives_size ? std::optional(rows) : std::nullopt;
  const auto run = [=](const Tensors& in) {
    return Tensors{op(in[0], dtype, in.size() > 1 ? std::optional(in[1]) : std::nullopt, size)};
  };
  const auto reference = [=](const Tensors& in) {
    const Tensor group = plain::index_of(in[0], rows);
    const Tensor given = in.size() > 1 ? in[1].to(at::kLong).index({group}) : Tensor();
    const Tensor ranks = at::arange(rows) - in[0].to(at::kLong).index({group});
    const bool gives_ranks = op == &ops::indptr_edge_ids;
    Tensor result = gives_ranks ? ranks : group;
    if (given.defined()) {
      result = gives_ranks ? ranks + given : given;
    }
    return Tensors{result.to(dtype.value_or(in.back().scalar_type()))};
  };
  return {.label = label,
          .inputs = inputs,
          .run = run,
          .reference = reference,
          .keywords = {{"dtype", dtype}, {"output_size", size}},
          .reads_size_from_data = !gives_size};
}

std::vector<Sample> expansions(Expansion op) {
  const Tensor small = indptr_of(at::randint(5, {12}, at::kLong));
  const Tensor skewed = indptr_of(few_skewed_lengths());
  const Tensor ids = at::randint(-50, 50, {12}, at::kLong);
  return {expansion("small", op, {small}, {}, true),
          expansion("size from data", op, {small}, at::kInt, false),
          expansion("with ids", op, {small.to(at::kInt), ids}, {}, true),
          expansion("narrow types", op, {small.to(at::kByte), ids.to(at::kShort)}, at::kChar, true),
          expansion("16 bits", op, {small}, at::kShort, true),
          expansion("skewed", op, {skewed}, at::kInt, true),
          expansion("skewed with ids", op, {skewed, at::randperm(skewed.numel() - 1)}, {}, true),
          expansion("no rows", op, {at::zeros({4}, at::kLong)}, {}, true),
          expansion("no groups", op, {at::zeros({1}, at::kInt)}, {}, false)};
}

Tensor on(at::Device device, const std::vector<int64_t>& values) {
  return at::tensor(values).to(device);
}

std::vector<BadInput> bad_expansions(Expansion op) {
  const auto with = [op](const std::vector<int64_t>& indptr, std::optional<int64_t> size) {
    return [=](at::Device device) { op(on(device, indptr), {}, {}, size); };
  };
  return {
      {{"output_size is 3, but indptr ends at 4"}, with({0, 1, 4}, 3)},
      {{"output_size is 9, but indptr ends at 4"}, with({0, 1, 4}, 9)},
      {{"output_size is 0, but indptr ends at 4"}, with({0, 1, 4}, 0)},
      {{"output_size must not be negative"}, with({0, 1, 4}, -1)},
      {{"must start at 0, but starts at 2"}, with({2, 4, 5}, {})},
      {{"indptr decreases", "1 at position 2 follows 3"}, with({0, 3, 1, 4}, 4)},
      {{"at least one entry"}, with({}, {})},
      {{"must have 2 entries", "has 3"},
       [op](at::Device d) { op(on(d, {0, 1, 4}), {}, on(d, {7, 8, 9}), {}); }},
      {{"dtype must be an integer type"},
       [op](at::Device d) { op(on(d, {0, 1}), at::kFloat, {}, {}); }},
      {{"indptr must be 1-D"}, [op](at::Device d) { op(on(d, {0, 1}).view({1, 2}), {}, {}, {}); }}};
}

Sample inversion(const std::string& label, const Tensor& lengths, at::ScalarType index_type,
                 Dtype dtype) {
  const int64_t size = lengths.numel();
  const Tensor indptr = indptr_of(lengths);
  return {
      .label = label,
      .inputs = {plain::index_of(indptr, lengths.sum().item<int64_t>()).to(index_type)},
      .run = [=](const Tensors& in) { return Tensors{ops::index_to_indptr(in[0], size, dtype)}; },
      .reference = [=](const Tensors&) { return Tensors{indptr.to(dtype.value_or(index_type))}; },
      .keywords = {{"size", size}, {"dtype", dtype}}};
}

std::vector<Sample> inversions() {
  return {inversion("small", at::randint(5, {12}, at::kLong), at::kLong, {}),
          inversion("16 bits", at::randint(5, {12}, at::kLong), at::kShort, {}),
          inversion("skewed", few_skewed_lengths(), at::kInt, at::kLong),
          inversion("skewed, mirrored", few_skewed_lengths().flip(0), at::kLong, at::kInt),
          inversion("gaps near a page", (at::rand({60'000}) < 0.001).to(at::kLong), at::kLong, {}),
          inversion("no rows", at::zeros({5000}, at::kLong), at::kInt, {}),
          inversion("no groups", at::zeros({0}, at::kLong), at::kLong, {})};
}

std::vector<BadInput> bad_inversions() {
  const auto with = [](const std::vector<int64_t>& index, int64_t size, Dtype dtype = {}) {
    return [=](at::Device device) { ops::index_to_indptr(on(device, index), size, dtype); };
  };
  return {{{"not sorted", "1 at position 2 follows 2"}, with({0, 2, 1}, 3)},
          {{"index 3 at position 1", "[0, 3)"}, with({0, 3}, 3)},
          {{"index -2 at position 0"}, with({-2, 1}, 3)},
          {{"size must not be negative"}, with({}, -1)},
          {{"128 does not fit"}, with(std::vector<int64_t>(128), 1, at::kChar)}};
}

}  // namespace

std::vector<OpRow> indptr_rows() {
  std::vector<BadInput> bad_numbers = bad_expansions(ops::expand_indptr);
  bad_numbers.push_back({{"128 does not fit"}, [](at::Device device) {
                           ops::expand_indptr(at::arange(130).to(device), at::kChar);
                         }});
  return {{.name = "expand_indptr",
           .samples = [] { return expansions(ops::expand_indptr); },
           .bad_inputs = bad_numbers},
          {.name = "indptr_edge_ids",
           .samples = [] { return expansions(ops::indptr_edge_ids); },
           .bad_inputs = bad_expansions(ops::indptr_edge_ids)},
          {.name = "index_to_indptr", .samples = inversions, .bad_inputs = bad_inversions()}};
}

}  // namespace offgrid::test
