// From the attention family's reference files to calls.
#include "offgrid/nn/attention.h"
#include "offgrid/ops/mra.h"

#include "support/reference_case.h"

namespace offgrid::test {
namespace {

using Case = ReferenceCase;
using Outputs = ReferenceCase::Outputs;

int64_t rows(const Case& c) { return c.arg<int64_t>("A_num_block"); }
int64_t columns(const Case& c) { return c.arg<int64_t>("B_num_block"); }
int64_t first_blocks(const Case& c) { return c.arg<int64_t>("initial_prior_first_n_blocks"); }
int64_t diagonal_blocks(const Case& c) { return c.arg<int64_t>("initial_prior_diagonal_n_blocks"); }

Outputs index_max(Case& c) {
  const auto [maxima, spread] =
      ops::mra::index_max(c.input("index_vals"), c.input("indices"), rows(c), columns(c));
  return {{"max_vals", maxima}, {"max_vals_scatter", spread}};
}

Outputs mm_to_sparse(Case& c) {
  return {{"output",
           ops::mra::mm_to_sparse(c.input("dense_A"), c.input("dense_B"), c.input("indices"))}};
}

Outputs sparse_dense_mm(Case& c) {
  return {{"output", ops::mra::sparse_dense_mm(c.input("sparse_A"), c.input("indices"),
                                               c.input("dense_B"), rows(c))}};
}

Outputs reduce_sum(Case& c) {
  return {{"output",
           ops::mra::reduce_sum(c.input("sparse_A"), c.input("indices"), rows(c), columns(c))}};
}

Outputs scatter(Case& c) {
  return {{"output", ops::mra::scatter(c.input("dense_A"), c.input("indices"), columns(c))}};
}

Outputs mra2(Case& c) {
  const Tensor query = c.input("query");
  const Tensor key = c.input("key");
  const std::optional<Tensor> mask = c.optional_input("mask");
  const auto budget = c.arg<int64_t>("num_blocks");
  return {
      {"output",
       ops::mra2_attention(query, key, c.input("value"), mask, budget,
                           c.arg<std::string>("approx_mode"), first_blocks(c), diagonal_blocks(c))},
      {"selected", ops::mra2_layout(query, key, mask, budget, first_blocks(c), diagonal_blocks(c))
                       .block_mask()}};
}

Outputs self_attention(Case& c) {
  nn::MraSelfAttention layer(nn::MraOptions()
                                 .hidden_size(c.arg<int64_t>("hidden_size"))
                                 .num_attention_heads(c.arg<int64_t>("num_attention_heads"))
                                 .max_position_embeddings(c.arg<int64_t>("max_position_embeddings"))
                                 .block_per_row(c.arg<int64_t>("block_per_row"))
                                 .approx_mode(c.arg<std::string>("approx_mode"))
                                 .initial_prior_first_n_blocks(first_blocks(c))
                                 .initial_prior_diagonal_n_blocks(diagonal_blocks(c)));
  c.load(*layer);
  return {{"output", layer(c.input("hidden_states"), c.optional_input("mask").value_or(Tensor()))}};
}

Outputs block_sparse(Case& c) {
  const auto [output, lse] = ops::block_sparse_attention(
      c.input("query"), c.input("key"), c.input("value"),
      ops::BlockLayout::from_mask(c.input("block_mask"), c.arg<int64_t>("block_size")),
      {.key_mask = c.optional_input("key_mask"),
       .causal = c.arg<bool>("causal"),
       .scale = c.optional_arg<double>("scale")});
  return {{"output", output}, {"lse", lse}};
}

}  // namespace

ReferenceFamily attention_reference() {
  return {.main_output = "output",
          .ops = {{"index_max", index_max},
                  {"mm_to_sparse", mm_to_sparse},
                  {"sparse_dense_mm", sparse_dense_mm},
                  {"reduce_sum", reduce_sum},
                  {"scatter", scatter},
                  {"mra2_attention", mra2},
                  {"mra_self_attention", self_attention},
                  {"block_sparse_attention", block_sparse}}};
}

}  // namespace offgrid::test
