// The attention family's rows of the op table.
#include "offgrid/ops/mra.h"

#include "attention/plain.h"
#include "support/op_table.h"

namespace offgrid::test {
namespace {

namespace mra = ops::mra;

Tensor noise(at::IntArrayRef sizes) { return at::randn(sizes, at::kDouble); }

struct Blocks {
  const char* label;
  int64_t matrices;
  int64_t count;
  int64_t rows;
  int64_t columns;
  int64_t features;
  at::ScalarType index_type = at::kInt;

  [[nodiscard]] Tensor indices() const {
    return at::randint(rows * columns, {matrices, count}, index_type);
  }
  [[nodiscard]] Tensor sparse() const { return noise({matrices, count, 32, 32}) / 16; }
  [[nodiscard]] Tensor dense(int64_t blocks) const {
    return noise({matrices, blocks, features, 32}) / 16;
  }

  // One-hot [N, P, blocks].
  [[nodiscard]] Tensor row_of(const Tensor& indices) const {
    return indices.floor_divide(columns).unsqueeze(2).eq(at::arange(rows)).to(at::kDouble);
  }
  [[nodiscard]] Tensor column_of(const Tensor& indices) const {
    return (indices % columns).unsqueeze(2).eq(at::arange(columns)).to(at::kDouble);
  }
};

// The MRA kernels go wrong at the first three of these sizes.
std::function<std::vector<Sample>()> on_blocks(Sample (*make)(const Blocks&)) {
  return [make] {
    std::vector<Sample> samples;
    for (const Blocks& blocks :
         {Blocks{"6 entries of 32 features", 2, 6, 3, 2, 32},
          Blocks{"12 entries of 96", 2, 12, 4, 5, 96, at::kLong},
          Blocks{"5 features, over 12,288 tokens", 1, 7, 385, 3, 5},
          Blocks{"no entries", 2, 0, 2, 2, 4}, Blocks{"no matrices", 0, 3, 2, 2, 4}}) {
      samples.push_back(make(blocks));
      samples.back().label = blocks.label;
      samples.back().keywords = {{"A_num_block", blocks.rows}, {"B_num_block", blocks.columns}};
    }
    return samples;
  };
}

Tensor picked(const Tensor& choice, const Tensor& blocks) {
  return at::einsum("npa,nadi->npdi", {choice, blocks.to(at::kDouble)});
}

Sample to_sparse(const Blocks& b) {
  return {.inputs = {b.dense(b.rows), b.dense(b.columns), b.indices()},
          .run = [](const Tensors& in) { return Tensors{mra::mm_to_sparse(in[0], in[1], in[2])}; },
          .reference =
              [=](const Tensors& in) {
                return Tensors{
                    picked(b.column_of(in[2]), in[1]).mT().matmul(picked(b.row_of(in[2]), in[0]))};
              }};
}

Sample to_dense(const Blocks& b) {
  return {
      .inputs = {b.sparse(), b.indices(), b.dense(b.columns)},
      .run =
          [=](const Tensors& in) {
            return Tensors{mra::sparse_dense_mm(in[0], in[1], in[2], b.rows)};
          },
      .reference =
          [=](const Tensors& in) {
            return Tensors{picked(b.row_of(in[1]).mT(),
                                  picked(b.column_of(in[1]), in[2]).matmul(in[0].to(at::kDouble)))};
          }};
}

Sample reduce_sum(const Blocks& b) {
  return {
      .inputs = {b.sparse(), b.indices()},
      .run =
          [=](const Tensors& in) {
            return Tensors{mra::reduce_sum(in[0], in[1], b.rows, b.columns)};
          },
      .reference =
          [=](const Tensors& in) { return Tensors{picked(b.row_of(in[1]).mT(), in[0]).sum(2)}; }};
}

Sample scatter(const Blocks& b) {
  return {
      .inputs = {noise({b.matrices, b.rows, 32}), b.indices()},
      .run = [=](const Tensors& in) { return Tensors{mra::scatter(in[0], in[1], b.columns)}; },
      .reference =
          [=](const Tensors& in) {
            return Tensors{picked(b.row_of(in[1]), in[0].unsqueeze(2)).expand({-1, -1, 32, -1})};
          }};
}

Sample index_max(const Blocks& b) {
  return {.inputs = {noise({b.matrices, 32, b.count}), b.indices()},
          .run =
              [=](const Tensors& in) {
                const auto [maxima, spread] = mra::index_max(in[0], in[1], b.rows, b.columns);
                return Tensors{maxima, spread};
              },
          .reference =
              [=](const Tensors& in) {
                const Tensor owners =
                    in[1].floor_divide(b.columns).to(at::kLong).unsqueeze(1).expand_as(in[0]);
                const Tensor maxima = in[0]
                                          .new_full({b.matrices, 32, b.rows}, -kInf)
                                          .scatter_reduce(2, owners, in[0], "amax");
                return Tensors{maxima.mT().flatten(1), maxima.gather(2, owners)};
              }};
}

std::vector<BadInput> bad_blocks(Sample (*make)(const Blocks&)) {
  const auto with = [make](int64_t rows, const std::function<Tensor(const Tensor&)>& spoil,
                           bool spoils_indices) {
    return [=](at::Device device) {
      const Sample sample = make({"", 2, 3, rows, 2, 8});
      Tensors inputs;
      for (const Tensor& input : sample.inputs) {
        inputs.push_back(
            (input.is_floating_point() != spoils_indices ? spoil(input) : input).to(device));
      }
      sample.run(inputs);
    };
  };
  const auto put = [](int value) {
    return [=](const Tensor& indices) {
      return indices.index_put({at::tensor(1), at::tensor(2)}, at::tensor(value));
    };
  };
  return {{{"index 6 at position 5", "[0, 6)"}, with(3, put(6), true)},
          {{"index -1 at position 5", "[0, 600)"}, with(300, put(-1), true)},
          {{"indices must be [N, P]"},
           with(
               3, [](const Tensor& indices) { return indices[0]; }, true)},
          {{"must be [N, ", "but has shape"},
           with(3, [](const Tensor& values) { return values.slice(-1, 1); }, false)}};
}

std::vector<Sample> fused_samples() {
  const auto sample = [](const char* label, int64_t batch, int64_t queries, int64_t keys,
                         int64_t block, bool causal) -> Sample {
    const ops::BlockGrid grid{.query_length = queries, .key_length = keys, .block_size = block};
    return {.label = label,
            .inputs = {noise({batch, 2, queries, 8}), noise({batch, 1, keys, 8}),
                       noise({batch, 1, keys, 5}) / 2,
                       at::rand({1, 2, grid.query_blocks(), grid.key_blocks()}) < 0.7,
                       (at::rand({batch, keys}) < 0.8).to(causal ? at::kLong : at::kBool)},
            .run =
                [=](const Tensors& in) {
                  const auto [output, lse] = ops::block_sparse_attention(
                      in[0], in[1], in[2], ops::BlockLayout::from_mask(in[3], block),
                      {.key_mask = in[4], .causal = causal});
                  return Tensors{output, lse};
                },
            .reference =
                [=](const Tensors& in) {
                  return plain::attention(in[0].to(at::kDouble), in[1].to(at::kDouble),
                                          in[2].to(at::kDouble), in[3], block,
                                          {.key_mask = in[4], .causal = causal});
                },
            .keywords = {{"block_size", block}, {"causal", causal}}};
  };
  return {sample("ragged", 2, 45, 70, 32, false), sample("causal", 1, 40, 35, 16, true),
          sample("no samples", 0, 5, 5, 32, false), sample("no queries", 1, 0, 5, 32, false),
          sample("no keys", 1, 5, 0, 64, true)};
}

std::vector<BadInput> bad_fusions() {
  const auto with = [](const Tensor& key, const Tensor& value, int64_t blocks = 2,
                       const ops::AttentionOptions& options = {}) {
    return [=](at::Device device) {
      ops::AttentionOptions placed = options;
      placed.key_mask = options.key_mask.value_or(at::ones({1, 40}, at::kBool)).to(device);
      ops::block_sparse_attention(
          at::ones({1, 4, 40, 8}, device), key.to(device), value.to(device),
          ops::BlockLayout::from_mask(at::ones({1, 1, 2, blocks}, at::kBool).to(device)), placed);
    };
  };
  const Tensor good = at::ones({1, 2, 40, 8});
  return {
      {{"the layout is [1, 1, 2, 3]", "need [1 or 1, 4 or 1, 2, 2]"}, with(good, good, 3)},
      {{"head size of value is 257", "1 to 256"}, with(good, at::ones({1, 2, 40, 257}))},
      {{"key must be [B, Hkv, Lk, D]"}, with(at::ones({1, 2, 40, 9}), good)},
      {{"value must be [B, Hkv, Lk, Dv]"}, with(good, at::ones({1, 2, 41, 8}))},
      {{"4 heads of query must be a multiple of the 3"},
       with(at::ones({1, 3, 40, 8}), at::ones({1, 3, 40, 8}))},
      {{"key is Double, but query is Float"}, with(good.to(at::kDouble), good)},
      {{"key_mask must be [B, L]"}, with(good, good, 2, {.key_mask = at::ones({40}, at::kBool)})},
      {{"scale must be finite"}, with(good, good, 2, {.scale = kInf})},
      {{"dropout_p must lie in [0, 1)"}, with(good, good, 2, {.dropout_p = 1})}};
}

std::vector<Sample> mra_samples() {
  const auto sample = [](const char* label, int64_t batch, int64_t length,
                         const plain::Mra& m) -> Sample {
    const auto tokens = [&] { return plain::clustered({batch, 2, length, 6}); };
    return {.label = label,
            .inputs = {tokens(), tokens(), tokens() / 2, at::rand({batch, length}) < 0.9},
            .run =
                [=](const Tensors& in) {
                  return Tensors{ops::mra2_attention(in[0], in[1], in[2], in[3], m.num_blocks,
                                                     m.mode, m.first_blocks, m.diagonal_blocks)};
                },
            .reference =
                [=](const Tensors& in) {
                  return Tensors{plain::mra2(in[0].to(at::kDouble), in[1].to(at::kDouble),
                                             in[2].to(at::kDouble), in[3], m)};
                },
            .keywords = {{"num_blocks", m.num_blocks},
                         {"approx_mode", m.mode},
                         {"initial_prior_first_n_blocks", m.first_blocks},
                         {"initial_prior_diagonal_n_blocks", m.diagonal_blocks}}};
  };
  // The priors fill these budgets, so rounding to 16 bits cannot change the choice.
  return {sample("full", 2, 90, {3, "full", 0, 1}), sample("sparse", 1, 100, {10, "sparse", 1, 1}),
          sample("no samples", 0, 40, {2}), sample("no tokens", 1, 0, {2})};
}

std::vector<BadInput> bad_mras() {
  const auto with = [](int64_t depth, int64_t keys, int64_t budget, const char* mode) {
    return [=](at::Device device) {
      const Tensor query = at::ones({1, 1, 40, depth}, device);
      ops::mra2_attention(query, query.slice(2, 0, keys), query, {}, budget, mode);
    };
  };
  return {{{"head size of query is 300"}, with(300, 40, 1, "full")},
          {{"key must be [B, H, L, D]"}, with(8, 39, 1, "full")},
          {{"num_blocks must not be negative"}, with(8, 40, -1, "full")},
          {{"approx_mode must be full or sparse", "'dense'"}, with(8, 40, 1, "dense")}};
}

}  // namespace

std::vector<OpRow> attention_rows() {
  const std::vector all{at::kHalf, at::kBFloat16, at::kFloat, at::kDouble};
  // These round more than once in 16 bits, where fused_test.cpp checks them.
  const std::vector wide{at::kFloat, at::kDouble};
  const auto primitive = [](const char* name, const std::vector<at::ScalarType>& dtypes,
                            Sample (*make)(const Blocks&)) {
    return OpRow{
        .name = name, .dtypes = dtypes, .samples = on_blocks(make), .bad_inputs = bad_blocks(make)};
  };
  return {primitive("mra_mm_to_sparse", all, to_sparse),
          primitive("mra_sparse_dense_mm", all, to_dense),
          primitive("mra_reduce_sum", all, reduce_sum),
          primitive("mra_scatter", all, scatter),
          primitive("mra_index_max", {}, index_max),
          {.name = "block_sparse_attention",
           .dtypes = wide,
           .samples = fused_samples,
           .bad_inputs = bad_fusions(),
           .follows_autocast = true,
           .has_second_derivative = false},
          {.name = "mra2_attention",
           .dtypes = wide,
           .samples = mra_samples,
           .bad_inputs = bad_mras(),
           .follows_autocast = true,
           .has_second_derivative = false}};
}

}  // namespace offgrid::test
