#include "decoder/plain.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "attention/plain.h"

namespace offgrid::test::plain {
namespace {

Tensor or_undefined(const std::optional<Tensor>& tensor) { return tensor.value_or(Tensor()); }

Tensor places_like(const Tensor& tokens) {
  return at::arange(tokens.size(2), tokens.options().dtype(at::kLong));
}

// For each query, [Lq, 1]: its document's keys, and its position.
struct QueryPlaces {
  QueryPlaces(const Tensor& query, const Tensor& key, const Tensor& of_queries,
              const Tensor& of_keys) {
    const auto offsets = [&](const Tensor& given, const Tensor& tokens) {
      return (given.defined() ? given : at::tensor({int64_t{0}, tokens.size(2)}))
          .to(query.device(), at::kLong);
    };
    const Tensor queries = offsets(of_queries, query);
    const Tensor keys = offsets(of_keys, key);
    const Tensor i = places_like(query).unsqueeze(1);
    const Tensor next = (i >= queries).sum(1, /*keepdim=*/true);
    const Tensor end = next.clamp_max(queries.numel() - 1);
    first_key = keys.index({next - 1});
    end_key = keys.index({end});
    position = i + end_key - queries.index({end});
  }

  Tensor first_key;
  Tensor end_key;  // no higher than first_key outside the documents
  Tensor position;
};

// For self-attention. A complete block is named by its last token.
struct BlockMeans {
  BlockMeans(const Tensor& tokens, const Tensor& cu_seqlens, int64_t block_size)
      : places(tokens, tokens, cu_seqlens, cu_seqlens), size(block_size) {
    const Tensor i = places_like(tokens).unsqueeze(1);
    // [L, L]: token j is the last of a block that is complete for query i.
    is_complete = (i.t() >= places.first_key) & (i.t() <= i) & (i < places.end_key) &
                  ((i.t() - places.first_key) % size == size - 1);
  }

  // Row j is the mean of the block that ends at j.
  [[nodiscard]] Tensor of(const Tensor& tokens) const {
    const Tensor j = places_like(tokens);
    return product(((j <= j.unsqueeze(1)) & (j > j.unsqueeze(1) - size)).to(tokens.scalar_type()),
                   tokens) /
           size;
  }

  // `scores` is [B, Hs, L, L], by the last token of a block.
  [[nodiscard]] Tensor lists(const Tensor& scores, int64_t length, bool is_nsa) const {
    const Tensor on_host = scores.cpu().flatten(0, 1);
    const Tensor starts = places.first_key.cpu();
    const Tensor ends = places.end_key.cpu();
    const Tensor result = at::full({on_host.size(0), on_host.size(1), length}, -1, at::kInt);
    auto lists = result.accessor<int, 3>();
    const auto values = on_host.accessor<double, 3>();
    for (int64_t h = 0; h < on_host.size(0); ++h) {
      for (int64_t i = 0; i < on_host.size(1) && i < ends.const_data_ptr<int64_t>()[i]; ++i) {
        const int64_t start = starts.const_data_ptr<int64_t>()[i];
        const int64_t last = (i - start) / size;
        std::vector<std::pair<double, int>> ranked;
        for (int c = 0; c <= last; ++c) {
          const bool is_forced = c == last || (is_nsa && (c == 0 || c == last - 1));
          ranked.emplace_back(is_forced ? -kInf : -values[h][i][start + (c + 1) * size - 1], c);
        }
        std::ranges::sort(ranked);
        ranked.resize(std::min(length, last + 1));
        std::ranges::sort(ranked, {}, &std::pair<double, int>::second);
        for (int64_t s = 0; s < std::ssize(ranked); ++s) {
          lists[h][i][s] = ranked[s].second;
        }
      }
    }
    return result.view({scores.size(0), scores.size(1), scores.size(2), length})
        .to(scores.device());
  }

  QueryPlaces places;
  int64_t size;
  Tensor is_complete;
};

Tensor dots(const Tensor& query, const Tensor& key) {
  return product(query, key.repeat_interleave(query.size(1) / key.size(1), 1).mT());
}

double scale_of(std::optional<double> scale, const Tensor& query) {
  return scale.value_or(1 / std::sqrt(query.size(3)));
}

}  // namespace

Tensors exact(const Tensor& query, const Tensor& key, const Tensor& value,
              const ops::AttentionOptions& options, const Tensor& listed, const Tensor& kept) {
  const Tensor both = or_undefined(options.cu_seqlens);
  const QueryPlaces places(query, key, options.cu_seqlens_q.value_or(both),
                           options.cu_seqlens_k.value_or(both));
  const Tensor j = places_like(key);
  const Tensor ahead = j - places.position;
  Tensor seen = (j >= places.first_key) & (j < places.end_key);
  seen = options.causal ? seen & (ahead <= 0) : seen;
  seen = options.window_right >= 0 ? seen & (ahead <= options.window_right) : seen;
  if (options.window_left >= 0) {
    seen = seen & ((-ahead <= options.window_left) | (j - places.first_key < options.first_tokens));
  }
  if (const Tensor range = or_undefined(options.key_range); range.defined()) {
    seen = seen & (j >= range.slice(2, 0, 1).unsqueeze(1)) & (j < range.slice(2, 1).unsqueeze(1));
  }
  if (const Tensor mask = or_undefined(options.key_mask); mask.defined()) {
    seen = seen & mask.ne(0).unsqueeze(1).unsqueeze(2);
  }
  seen = listed.defined() ? seen & listed : seen;

  Tensor scores = dots(query, key) * scale_of(options.scale, query);
  scores = options.softcap > 0 ? (scores / options.softcap).tanh() * options.softcap : scores;
  if (const Tensor slopes = or_undefined(options.alibi_slopes); slopes.defined()) {
    scores = scores - (slopes.unsqueeze(-1).unsqueeze(-1) * ahead.abs()).to(scores.scalar_type());
  }
  if (const Tensor bias = or_undefined(options.key_bias); bias.defined()) {
    scores = scores + bias.unsqueeze(2).to(scores.scalar_type());
  }
  seen = seen.expand_as(scores);
  if (const Tensor sinks = or_undefined(options.sinks); sinks.defined()) {
    const Tensor column = sinks.to(scores.scalar_type())
                              .view({-1, 1, 1})
                              .expand({query.size(0), -1, query.size(2), 1});
    scores = at::cat({scores, column}, 3);
    seen = at::cat({seen, at::ones_like(column, at::kBool)}, 3);
  }
  auto [weights, lse] = softmax(scores, seen);
  weights = weights.slice(3, 0, key.size(2));
  return {product(kept.defined() ? weights * kept : weights,
                  value.repeat_interleave(query.size(1) / key.size(1), 1)),
          lse};
}

Tensors selected(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& lists,
                 const ops::SelectedOptions& options) {
  const Tensor offsets = or_undefined(options.cu_seqlens);
  const Tensor block = (places_like(key) - QueryPlaces(query, key, offsets, offsets).first_key)
                           .floor_divide(options.block_size);
  const Tensor listed = (lists.unsqueeze(4) == block.unsqueeze(1)).any(3);
  return exact(query, key, value,
               {.causal = options.causal, .scale = options.scale, .cu_seqlens = offsets},
               listed.repeat_interleave(query.size(1) / lists.size(1), 1));
}

Tensor nsa_lists(const Tensor& query, const Tensor& key, const ops::NsaOptions& options) {
  const BlockMeans blocks(key, or_undefined(options.cu_seqlens), options.block_size);
  const Tensor scores =
      dots(query.to(at::kDouble), blocks.of(key.to(at::kDouble))) * scale_of(options.scale, query);
  return blocks.lists(softmax(scores, blocks.is_complete.expand_as(scores))
                          .first.unflatten(1, {key.size(1), -1})
                          .sum(2),
                      options.block_counts, /*is_nsa=*/true);
}

Tensor moba_lists(const Tensor& query, const Tensor& key, const ops::MobaOptions& options) {
  const BlockMeans blocks(key, or_undefined(options.cu_seqlens), options.moba_chunk_size);
  return blocks.lists(dots(query.to(at::kDouble), blocks.of(key.to(at::kDouble))),
                      options.moba_topk,
                      /*is_nsa=*/false);
}

Tensor nsa(const Tensors& in, const Tensor& lists, const ops::NsaOptions& options) {
  const BlockMeans blocks(in[1], or_undefined(options.cu_seqlens), options.block_size);
  const Tensor compressed = exact(in[0], blocks.of(in[1]), blocks.of(in[2]),
                                  {.scale = options.scale}, blocks.is_complete)[0];
  const Tensor chosen = selected(in[0], in[1], in[2], lists,
                                 {options.block_size, true, options.scale, options.cu_seqlens})[0];
  const Tensor windowed = exact(in[0], in[1], in[2],
                                {.causal = true,
                                 .scale = options.scale,
                                 .window_left = options.window_size - 1,
                                 .cu_seqlens = options.cu_seqlens})[0];
  return in[3].unsqueeze(3) * compressed + in[4].unsqueeze(3) * chosen +
         in[5].unsqueeze(3) * windowed * (options.window_size > 0 ? 1 : 0);
}

Tensors neighborhood(const Tensor& query, const Tensor& key, const Tensor& value,
                     const ops::NeighborhoodOptions& options) {
  const at::IntArrayRef shape = query.sizes().slice(1, query.dim() - 3);
  Tensor seen = at::ones({1, 1}, at::kBool);
  for (size_t a = 0; a < shape.size(); ++a) {
    const auto along = [&](const auto& values) -> int64_t {
      return values[values.size() == 1 ? 0 : a];
    };
    const int64_t k = along(options.kernel_size);
    const int64_t s = along(options.stride);
    const int64_t d = along(options.dilation);
    const bool is_causal = along(options.is_causal) == 1;
    const Tensor of_axis = at::zeros({shape[a], shape[a]}, at::kBool);
    for (int64_t x = 0; x < shape[a]; ++x) {
      const int64_t i = x / d;
      const int64_t n = (shape[a] - x % d + d - 1) / d;
      const int64_t g = std::min(i / s * s + (is_causal ? s - 1 : s / 2), n - 1);
      const int64_t start =
          is_causal ? std::max<int64_t>(g - k + 1, 0) : std::clamp<int64_t>(g - k / 2, 0, n - k);
      of_axis[x].slice(0, x % d, {}, d).slice(0, start, is_causal ? i + 1 : start + k).fill_(true);
    }
    seen = at::kron(seen, of_axis);
  }
  const auto as_sequence = [](const Tensor& grid) { return grid.flatten(1, -3).transpose(1, 2); };
  Tensors results = exact(as_sequence(query), as_sequence(key), as_sequence(value),
                          {.scale = options.scale}, seen.to(query.device()));
  for (Tensor& result : results) {
    result = result.transpose(1, 2).unflatten(1, shape);
  }
  return results;
}

Tensor rotary(const Tensor& x, const Tensor& position_ids, const ops::RotaryOptions& options) {
  const int64_t turned = options.rotary_dim.value_or(x.size(3));
  Tensor frequencies =
      at::pow(options.theta, -at::arange(0, turned, 2, x.options().dtype(at::kDouble)) / turned);
  if (const auto& scaling = options.scaling; scaling.has_value()) {
    const Tensor u =
        ((frequencies * scaling->original_max_position_embeddings / (2 * std::numbers::pi) -
          scaling->low_freq_factor) /
         (scaling->high_freq_factor - scaling->low_freq_factor))
            .clamp(0, 1);
    frequencies = frequencies * (u + (1 - u) / scaling->factor);
  }
  const Tensor angles = position_ids.unsqueeze(1).unsqueeze(3) * frequencies;
  const int64_t axis = options.interleaved ? 4 : 3;
  const Tensor wide = x.to(at::kDouble);
  const Tensors pair = wide.slice(3, 0, turned)
                           .unflatten(3, options.interleaved ? std::vector<int64_t>{turned / 2, 2}
                                                             : std::vector<int64_t>{2, turned / 2})
                           .unbind(axis);
  const Tensor rotated = at::stack({pair[0] * angles.cos() - pair[1] * angles.sin(),
                                    pair[1] * angles.cos() + pair[0] * angles.sin()},
                                   axis);
  return at::cat({rotated.flatten(3), wide.slice(3, turned)}, 3);
}

}  // namespace offgrid::test::plain
