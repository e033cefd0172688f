// The op table's rows for exact, cached, selected and neighbourhood attention.
#include "decoder/plain.h"
#include "support/samples.h"

namespace offgrid::test {
namespace {

Tensors operands(int64_t batch, int64_t queries, int64_t keys) {
  return {normal({batch, 4, queries, 8}), normal({batch, 2, keys, 8}),
          normal({batch, 2, keys, 5}) / 2};
}

Tensors joined(Tensors first, const Tensors& rest) {
  first.insert(first.end(), rest.begin(), rest.end());
  return first;
}

Tensors both(const ops::AttentionResult& result) { return {result.output, result.lse}; }

// The inputs go on with the bias, the sinks, and perhaps the offsets of both sides and key ranges.
Sample exact_sample(const char* label, int64_t batch, int64_t queries, int64_t keys,
                    const ops::AttentionOptions& numbers, const Tensors& indices = {}) {
  const auto options = [=](const Tensors& in) {
    ops::AttentionOptions all = numbers;
    all.key_bias = in[3];
    all.sinks = in[4];
    if (!indices.empty()) {
      all.cu_seqlens_q = in[5];
      all.cu_seqlens_k = in[6];
      all.key_range = in[7];
    }
    return all;
  };
  return {.label = label,
          .inputs = joined(
              joined(operands(batch, queries, keys), {normal({1, 4, keys}), normal({4})}), indices),
          .run =
              [=](const Tensors& in) {
                return both(ops::exact_attention(in[0], in[1], in[2], options(in)));
              },
          .reference = in_float64(
              [=](const Tensors& in) { return plain::exact(in[0], in[1], in[2], options(in)); }),
          .keywords = {{"causal", numbers.causal},
                       {"window_left", numbers.window_left},
                       {"first_tokens", numbers.first_tokens},
                       {"softcap", numbers.softcap}}};
}

Sample documents_sample() {
  return exact_sample("documents", 1, 40, 50, {.causal = true},
                      {at::tensor({0, 3, 3, 38}), at::tensor({0, 9, 12, 47}),
                       at::randint(-5, 60, {1, 40, 2}, at::kLong)});
}

OpRow exact_row() {
  const auto with = [](const ops::AttentionOptions& numbers) {
    return running([=] { return exact_sample("", 1, 5, 5, numbers); });
  };
  return {
      .name = "exact_attention",
      .samples =
          [] {
            return std::vector{
                exact_sample("window", 2, 37, 45,
                             {.causal = true, .window_left = 9, .first_tokens = 2, .softcap = 2}),
                documents_sample(), exact_sample("no samples", 0, 5, 5, {}),
                exact_sample("no queries", 1, 0, 5, {}), exact_sample("no keys", 1, 5, 0, {})};
          },
      .bad_inputs = {
          {{"cu_seqlens falls: 2 at position 2 follows 3"},
           with_input(documents_sample, 5, at::tensor({0, 3, 2, 38}))},
          {{"cu_seqlens must start at 0"},
           with_input(documents_sample, 6, at::tensor({1, 9, 12, 47}))},
          {{"cu_seqlens has 51", "only 50 tokens"},
           with_input(documents_sample, 6, at::tensor({0, 9, 12, 51}))},
          {{"cu_seqlens_q has 4 entries, but cu_seqlens_k has 2"},
           with_input(documents_sample, 6, at::tensor({0, 9}))},
          {{"key_range must be [B or 1, Lq, 2]"},
           with_input(documents_sample, 7, at::zeros({40, 2}, at::kInt))},
          {{"key_bias must be [B or 1, H or 1, Lk]"},
           with_input(documents_sample, 3, normal({1, 2, 50}))},
          {{"sinks must be [H]"}, with_input(documents_sample, 4, normal({2}))},
          {{"must be -1 or more", "-2"}, with({.window_left = -2})},
          {{"softcap must be finite and not negative"}, with({.softcap = -1})},
          {{"give either cu_seqlens, or both"}, with({.cu_seqlens_q = at::tensor({0, 5})})}}};
}

// The caches are copied, so that the inputs stay as they are.
Sample cached_sample(bool appends) {
  const Tensors tokens = operands(2, 3, 40);
  const Tensors more = appends ? Tensors{normal({2, 2, 3, 8}), normal({2, 2, 3, 5})} : Tensors{};
  return {.label = appends ? "appending" : "reading",
          .inputs = joined(joined(tokens, {at::tensor({37, 4})}), more),
          .run =
              [=](const Tensors& in) {
                return both(ops::cached_attention(in[0], in[1].clone(), in[2].clone(), in[3],
                                                  appends ? in[4] : Tensor(),
                                                  appends ? in[5] : Tensor(), {.window_left = 20}));
              },
          .reference = in_float64([=](const Tensors& in) {
            Tensors outputs;
            Tensors lses;
            for (int64_t b = 0; b < 2; ++b) {
              const auto filled = [&](size_t cache) {
                const Tensor old = in[cache][b].slice(1, 0, in[3][b].item<int64_t>());
                return (appends ? at::cat({old, in[cache + 3][b]}, 1) : old).unsqueeze(0);
              };
              const Tensors results = plain::exact(in[0][b].unsqueeze(0), filled(1), filled(2),
                                                   {.causal = true, .window_left = 20});
              outputs.push_back(results[0]);
              lses.push_back(results[1]);
            }
            return Tensors{at::cat(outputs), at::cat(lses)};
          }),
          .keywords = {{"window_left", 20}}};
}

OpRow cached_row() {
  const auto appending = [] { return cached_sample(true); };
  return {
      .name = "cached_attention",
      .samples = [] { return std::vector{cached_sample(true), cached_sample(false)}; },
      .bad_inputs = {
          {{"the cache is full: sample 1 needs 41 slots, but has 40"},
           with_input(appending, 3, at::tensor({0, 38}))},
          {{"the cache is full: sample 0 needs 41"},
           with_input([] { return cached_sample(false); }, 3, at::tensor({41, 0}))},
          {{"negative length -1"}, with_input(appending, 3, at::tensor({-1, 0}))},
          {{"the new key must be [B, Hkv, Lq, D]"}, with_input(appending, 4, normal({2, 2, 4, 8}))},
          {{"cache_seqlens must be [B]"}, with_input(appending, 3, at::tensor({0}))}}};
}

Sample selected_sample(const char* label, int64_t batch, int64_t list_heads, int64_t length,
                       const ops::SelectedOptions& options) {
  return {.label = label,
          .inputs = joined(operands(batch, 30, 41),
                           {at::randint(-1, 41 / options.block_size,
                                        {batch, list_heads, 30, length}, at::kLong)}),
          .run =
              [=](const Tensors& in) {
                return both(ops::selected_attention(in[0], in[1], in[2], in[3], options));
              },
          .reference = in_float64([=](const Tensors& in) {
            return plain::selected(in[0], in[1], in[2], in[3], options);
          }),
          .keywords = {{"block_size", options.block_size}, {"causal", options.causal}}};
}

OpRow selected_row() {
  const auto usual = [] {
    return selected_sample("for each key head", 2, 2, 3, {.block_size = 7});
  };
  return {.name = "selected_attention",
          .samples =
              [=] {
                return std::vector{
                    usual(),
                    selected_sample("one long list", 1, 1, 70, {.block_size = 1, .causal = false}),
                    selected_sample("empty lists", 1, 4, 0, {.block_size = 5}),
                    selected_sample("no samples", 0, 2, 2, {.block_size = 5})};
              },
          .bad_inputs = {{{"block 6", "outside its document, which has 6 blocks"},
                          with_input(usual, 3, at::full({2, 2, 30, 1}, 6))},
                         {{"block -2", "outside its document"},
                          with_input(usual, 3, at::full({2, 2, 30, 1}, -2))},
                         {{"block_indices has 3 heads"},
                          with_input(usual, 3, at::zeros({2, 3, 30, 1}, at::kInt))}}};
}

// With so few blocks all are chosen, so that rounding cannot change the choice.
Sample nsa_sample(const char* label, int64_t length, int64_t block_counts, bool only_lists) {
  const auto options = [=](const Tensors& in) {
    return ops::NsaOptions{
        .block_size = 4, .block_counts = block_counts, .window_size = 6, .cu_seqlens = in.back()};
  };
  Tensors inputs = operands(1, length, length);
  inputs.resize(only_lists ? 2 : 3);
  for (int gate = 0; !only_lists && gate < 3; ++gate) {
    inputs.push_back(at::rand({1, 4, length}, at::kDouble));
  }
  inputs.push_back(at::tensor({int64_t{0}, length / 4, length}));
  return {.label = label,
          .inputs = inputs,
          .run =
              [=](const Tensors& in) {
                return Tensors{only_lists ? ops::nsa_block_indices(in[0], in[1], options(in))
                                          : ops::nsa_attention(in[0], in[1], in[2], in[3], in[4],
                                                               in[5], options(in))};
              },
          .reference = in_float64([=](const Tensors& in) {
            const Tensor lists = plain::nsa_lists(in[0], in[1], options(in));
            return Tensors{only_lists ? lists : plain::nsa(in, lists, options(in))};
          }),
          .keywords = {{"block_size", 4}, {"block_counts", block_counts}, {"window_size", 6}}};
}

Sample moba_sample(const char* label, int64_t length, int64_t topk, bool only_lists) {
  const ops::MobaOptions options{.moba_chunk_size = 8, .moba_topk = topk};
  Tensors inputs = operands(2, length, length);
  inputs.resize(only_lists ? 2 : 3);
  return {.label = label,
          .inputs = inputs,
          .run =
              [=](const Tensors& in) {
                return Tensors{only_lists ? ops::moba_block_indices(in[0], in[1], options)
                                          : ops::moba_attention(in[0], in[1], in[2], options)};
              },
          .reference = in_float64([=](const Tensors& in) {
            const Tensor lists = plain::moba_lists(in[0], in[1], options);
            return Tensors{only_lists
                               ? lists
                               : plain::selected(in[0], in[1], in[2], lists, {.block_size = 8})[0]};
          }),
          .keywords = {{"moba_chunk_size", 8}, {"moba_topk", topk}}};
}

OpRow choosing_row(const char* name, Sample (*make)(const char*, int64_t, int64_t, bool),
                   bool only_lists) {
  const auto usual = [=] { return make("all blocks", 35, 7, only_lists); };
  return {.name = name,
          .samples = [=] { return std::vector{usual(), make("no tokens", 0, 3, only_lists)}; },
          .bad_inputs = {{{"must be at least", "but is 0"},
                          running([=] { return make("", 9, 0, only_lists); })},
                         {{"it is self-attention", "9 queries"}, [=](at::Device device) {
                            with_input(usual, 0, usual().inputs[0].slice(2, 0, 9))(device);
                          }}}};
}

Sample neighborhood_sample(const char* label, const std::vector<int64_t>& grid,
                           const ops::NeighborhoodOptions& options) {
  const auto tokens = [&](int64_t heads, int64_t features) {
    std::vector<int64_t> sizes = grid;
    sizes.insert(sizes.end(), {heads, features});
    return normal(sizes);
  };
  return {.label = label,
          .inputs = {tokens(2, 8), tokens(1, 8), tokens(1, 5) / 2},
          .run =
              [=](const Tensors& in) {
                return both(ops::neighborhood_attention(in[0], in[1], in[2], options));
              },
          .reference = in_float64(
              [=](const Tensors& in) { return plain::neighborhood(in[0], in[1], in[2], options); }),
          .keywords = {{"kernel_size", options.kernel_size},
                       {"stride", options.stride},
                       {"dilation", options.dilation}}};
}

OpRow neighborhood_row() {
  const auto with = [](const ops::NeighborhoodOptions& options) {
    return running([=] { return neighborhood_sample("", {1, 6, 7}, options); });
  };
  return {.name = "neighborhood_attention",
          .samples =
              [] {
                return std::vector{
                    neighborhood_sample("image", {2, 6, 9}, {{3, 4}, {1, 2}, {2, 1}}),
                    neighborhood_sample("no samples", {0, 5}, {{3}})};
              },
          .bad_inputs = {
              {{"kernel_size 4 times dilation 2 exceeds the size 7 of axis 1"},
               with({{3, 4}, {1}, {2}})},
              {{"1 <= stride <= kernel_size"}, with({{3}, {4}})},
              {{"kernel_size has 3 entries"}, with({{3, 3, 3}})},
              {{"1 to 3 axes"}, running([] { return neighborhood_sample("", {2}, {{1}}); })}}};
}

}  // namespace

std::vector<OpRow> decoder_attention_rows() {
  std::vector rows{exact_row(), selected_row(), choosing_row("nsa_attention", nsa_sample, false),
                   choosing_row("moba_attention", moba_sample, false), neighborhood_row()};
  for (OpRow& row : rows) {
    // They round more than once in 16 bits, where kernels_test.cpp checks them.
    row.dtypes = {at::kFloat, at::kDouble};
    row.follows_autocast = true;
    row.has_second_derivative = false;
  }
  rows.insert(rows.end(), {cached_row(), choosing_row("nsa_block_indices", nsa_sample, true),
                           choosing_row("moba_block_indices", moba_sample, true)});
  return rows;
}

}  // namespace offgrid::test
