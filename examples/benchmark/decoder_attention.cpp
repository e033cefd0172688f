// The rows for a decoder's attention. Where libtorch's own attention has the same mask, it is the
// rival. Results are checked on a shorter sequence and one key head, against libtorch's attention
// with a dense mask.
#include <algorithm>
#include <cmath>
#include <limits>

#include <ATen/ATen.h>

#include "offgrid/ops/neighborhood_attention.h"
#include "offgrid/ops/selected_attention.h"

#include "benchmark/rows.h"

namespace offgrid::bench {
namespace {

using at::Tensor;
using Inputs = std::vector<Tensor>;

struct DecoderShape {
  int64_t batch;
  int64_t length;
  int64_t heads;
  int64_t key_heads;
  int64_t head_dim;
  at::Device device = at::kCPU;

  // Stored as [B, L, H, D].
  [[nodiscard]] Inputs operands() const {
    const auto tokens = [&](int64_t count) {
      return at::randn({batch, length, count, head_dim}, at::device(device).dtype(at::kBFloat16))
          .transpose(1, 2);
    };
    return {tokens(heads), tokens(key_heads), tokens(key_heads)};
  }
  [[nodiscard]] Tensor places() const {
    return at::arange(length, at::device(device).dtype(at::kLong));
  }

  [[nodiscard]] DecoderShape cut_to(int64_t tokens) const {
    return {1, std::min(length, tokens), heads / key_heads, 1, head_dim, device};
  }
};

// `seen` is bool, and broadcasts to [B, H, Lq, Lk]. A query that sees nothing gives 0.
Tensor masked_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                        const Tensor& seen, const Tensor& sinks = {}) {
  const int64_t group = query.size(1) / key.size(1);
  const Tensor scores =
      (query.matmul(key.repeat_interleave(group, 1).mT()) / std::sqrt(query.size(3)))
          .masked_fill(seen.logical_not(), -std::numeric_limits<double>::infinity());
  const Tensor sink = sinks.defined() ? sinks.view({-1, 1, 1}) : scores.new_full({}, -1e30);
  const Tensor logits = at::cat({scores, sink.expand_as(scores.slice(3, 0, 1))}, 3);
  return logits.softmax(3).slice(3, 0, -1).matmul(value.repeat_interleave(group, 1));
}

Rival sdpa(bool causal, const std::optional<Tensor>& seen = std::nullopt) {
  return {"scaled_dot_product_attention", [=](const Inputs& in) {
            return at::scaled_dot_product_attention(in[0], in[1], in[2], seen, 0, causal, {},
                                                    /*enable_gqa=*/true);
          }};
}

// `pairs` are those of one head. Each takes two products forward, and five backward.
Contest with_floors(Contest contest, const DecoderShape& shape, double pairs) {
  const double bytes = bytes_of(contest.inputs) + bytes_of({contest.inputs[0]});
  const double product =
      2 * pairs * static_cast<double>(shape.batch * shape.heads * shape.head_dim);
  contest.forward_bytes = bytes;
  contest.train_bytes = 3 * bytes;
  contest.forward_flops = 2 * product;
  contest.train_flops = 7 * product;
  contest.hides_launches = true;
  return contest;
}

struct ExactMask {
  bool causal = true;
  int64_t window = 0;
  bool has_sinks = false;
  int64_t shortest_document = 0;  // 0 for one document
  int64_t document_spread = 1;
  bool has_masked_rival = false;  // whose mask only a short sequence has room for
};

Contest exact(const DecoderShape& shape, const ExactMask& mask) {
  std::vector<int64_t> offsets{0};
  for (uint32_t i = 0; offsets.back() < shape.length; ++i) {
    const int64_t size = mask.shortest_document > 0
                             ? mask.shortest_document + i * 2654435761U % mask.document_spread
                             : shape.length;
    offsets.push_back(std::min(offsets.back() + size, shape.length));
  }
  const Tensor cu_seqlens = at::tensor(offsets).to(shape.device);
  const Tensor places = shape.places();
  const Tensor document = at::searchsorted(cu_seqlens, places, /*out_int32=*/false, /*right=*/true);
  const Tensor end = mask.causal ? places + 1 : cu_seqlens.index({document});
  const Tensor begin = cu_seqlens.index({document - 1})
                           .maximum(places + 1 - (mask.window > 0 ? mask.window : shape.length));
  const Tensor sinks =
      mask.has_sinks ? at::randn({shape.heads}, shape.device).requires_grad_() : Tensor();
  const ops::AttentionOptions options{
      .causal = mask.causal,
      .window_left = mask.window - 1,
      .cu_seqlens = mask.shortest_document > 0 ? cu_seqlens : Tensor(),
      .sinks = sinks};
  std::vector<Rival> rivals;
  if (mask.window == 0 && mask.shortest_document == 0) {
    rivals.push_back(sdpa(true));
  } else if (mask.has_masked_rival) {
    rivals.push_back(sdpa(false, (places >= begin.unsqueeze(1)) & (places < end.unsqueeze(1))));
  }
  return with_floors({.inputs = shape.operands(),
                      .parameters = mask.has_sinks ? Inputs{sinks} : Inputs{},
                      .ours =
                          [=](const Inputs& in) {
                            return ops::exact_attention(in[0], in[1], in[2], options).output;
                          },
                      .rivals = rivals,
                      .reference =
                          [=](const Inputs& in) {
                            return masked_attention(
                                in[0], in[1], in[2],
                                (places >= begin.unsqueeze(1)) & (places < end.unsqueeze(1)),
                                sinks);
                          }},
                     shape, (end - begin).sum().item<double>());
}

// [B, Hs, Lq, Lk], for the heads of a list.
Tensor seen_in_lists(const DecoderShape& shape, const Tensor& lists, int64_t block_size) {
  const Tensor places = shape.places();
  const Tensor listed =
      at::zeros({lists.size(0), lists.size(1), lists.size(2), shape.length / block_size + 2},
                lists.options().dtype(at::kBool))
          .scatter_(3, lists.to(at::kLong) + 1, true);
  return (listed.index_select(3, places.floor_divide(block_size) + 1) &
          (places <= places.slice(0, -lists.size(2)).unsqueeze(1)))
      .repeat_interleave(shape.heads / lists.size(1), 1);
}

// With `blocks`, of that many random ones.
Contest decode(const DecoderShape& shape, int64_t blocks) {
  constexpr int64_t kBlockSize = 64;
  const auto noise = [&](int64_t heads, int64_t tokens) {
    return at::randn({shape.batch, heads, tokens, shape.head_dim},
                     at::device(shape.device).dtype(at::kBFloat16));
  };
  const Inputs in{noise(shape.heads, 1), noise(shape.key_heads, shape.length),
                  noise(shape.key_heads, shape.length)};
  const Tensor lengths = at::full({shape.batch}, shape.length, in[0].options().dtype(at::kInt));
  const int64_t all_blocks = shape.length / kBlockSize;
  const Tensor lists =
      std::get<1>(at::rand({shape.batch, shape.key_heads, 1, all_blocks}, shape.device)
                      .topk(blocks > 0 ? std::min(blocks, all_blocks) : all_blocks))
          .to(at::kInt);
  const Rival dense{sdpa(false).name, [=](const Inputs&) { return sdpa(false).run(in); }};
  return {.ours =
              [=](const Inputs&) {
                return (blocks > 0 ? ops::selected_attention(in[0], in[1], in[2], lists)
                                   : ops::cached_attention(in[0], in[1], in[2], lengths))
                    .output;
              },
          .rivals = blocks > 0 ? std::vector<Rival>{} : std::vector{dense},
          .reference =
              [=](const Inputs&) {
                const Tensor seen = seen_in_lists(shape, lists, kBlockSize) |
                                    at::full({}, blocks == 0, lists.options().dtype(at::kBool));
                return masked_attention(in[0].to(at::kFloat), in[1].to(at::kFloat),
                                        in[2].to(at::kFloat), seen);
              },
          .forward_bytes =
              bytes_of(in) * static_cast<double>(lists.size(3)) / static_cast<double>(all_blocks),
          .hides_launches = true};
}

double selected_pairs(const DecoderShape& shape, int64_t block_size, int64_t blocks) {
  const Tensor places = shape.places();
  return (places.floor_divide(block_size).clamp_max(blocks - 1) * block_size + places % block_size +
          1)
      .sum()
      .item<double>();
}

ops::NsaOptions nsa_options() { return {.block_size = 64, .block_counts = 16, .window_size = 0}; }

Contest given_lists(const DecoderShape& shape) {
  const ops::NsaOptions nsa = nsa_options();
  const Tensor own = shape.places().floor_divide(nsa.block_size).unsqueeze(1);
  const Tensor blocks =
      at::arange(std::max(shape.length / nsa.block_size + 1, nsa.block_counts), own.options());
  const Tensor draws =
      at::rand({shape.batch, shape.key_heads, shape.length, blocks.numel()}, shape.device)
          .masked_fill_((blocks == 0) | (blocks >= own - 1), 2)
          .masked_fill_(blocks > own, -1);
  const auto [values, chosen] = draws.topk(nsa.block_counts);
  const Tensor lists = chosen.masked_fill(values < 0, -1).to(at::kInt);
  return with_floors({.inputs = shape.operands(),
                      .ours =
                          [=](const Inputs& in) {
                            return ops::selected_attention(in[0], in[1], in[2], lists).output;
                          },
                      .reference =
                          [=](const Inputs& in) {
                            return masked_attention(in[0], in[1], in[2],
                                                    seen_in_lists(shape, lists, nsa.block_size));
                          }},
                     shape, selected_pairs(shape, nsa.block_size, nsa.block_counts));
}

Contest nsa(const DecoderShape& shape) {
  const ops::NsaOptions options = nsa_options();
  const int64_t size = options.block_size;
  Inputs inputs = shape.operands();
  for (int gate = 0; gate < 2; ++gate) {
    inputs.push_back(
        at::rand({shape.batch, shape.length, shape.heads}, inputs[0].options()).transpose(1, 2));
  }
  return with_floors(
      {.inputs = inputs,
       .ours =
           [=](const Inputs& in) {
             return ops::nsa_attention(in[0], in[1], in[2], in[3], in[4], {}, options);
           },
       .reference =
           [=](const Inputs& in) {
             const auto means = [&](const Tensor& x) {
               return x.slice(2, 0, shape.length / size * size).unflatten(2, {-1, size}).mean(3);
             };
             const Tensor places = shape.places();
             const Tensor is_complete = places.slice(0, 0, shape.length / size) <
                                        (places + 1).floor_divide(size).unsqueeze(1);
             const Tensor lists = ops::nsa_block_indices(inputs[0], inputs[1], options);
             return in[3].unsqueeze(3) *
                        masked_attention(in[0], means(in[1]), means(in[2]), is_complete) +
                    in[4].unsqueeze(3) *
                        masked_attention(in[0], in[1], in[2], seen_in_lists(shape, lists, size));
           }},
      shape,
      selected_pairs(shape, size, options.block_counts) +
          shape.places().floor_divide(size).sum().item<double>());
}

Contest moba(const DecoderShape& shape, const ops::MobaOptions& options) {
  const Inputs inputs = shape.operands();
  return with_floors(
      {.inputs = inputs,
       .ours = [=](const Inputs& in) { return ops::moba_attention(in[0], in[1], in[2], options); },
       .reference =
           [=](const Inputs& in) {
             const Tensor lists = ops::moba_block_indices(inputs[0], inputs[1], options);
             return masked_attention(in[0], in[1], in[2],
                                     seen_in_lists(shape, lists, options.moba_chunk_size));
           }},
      shape, selected_pairs(shape, options.moba_chunk_size, options.moba_topk));
}

struct Grid {
  std::vector<int64_t> sizes;
  std::vector<int64_t> window;
  std::vector<int64_t> stride;
};

// A shape that is shorter than the grid shrinks the grid and its window alike.
Contest neighborhood(DecoderShape shape, Grid grid) {
  while (c10::multiply_integers(grid.sizes) > shape.length) {
    const auto axis = std::ranges::max_element(grid.sizes) - grid.sizes.begin();
    for (auto* values : {&grid.sizes, &grid.window, &grid.stride}) {
      (*values)[axis] = ((*values)[axis] + 1) / 2;
    }
  }
  shape.length = c10::multiply_integers(grid.sizes);
  const ops::NeighborhoodOptions options{.kernel_size = grid.window, .stride = grid.stride};
  return with_floors(
      {.inputs = shape.operands(),
       .ours =
           [=](const Inputs& in) {
             const auto as_grid = [&](const Tensor& x) {
               return x.transpose(1, 2).unflatten(1, grid.sizes);
             };
             return ops::neighborhood_attention(as_grid(in[0]), as_grid(in[1]), as_grid(in[2]),
                                                options)
                 .output.flatten(1, -3)
                 .transpose(1, 2);
           },
       .reference =
           [=](const Inputs& in) {
             Tensor seen = at::ones({1, 1}, in[0].options().dtype(at::kBool));
             for (size_t a = 0; a < grid.sizes.size(); ++a) {
               const int64_t stride = grid.stride[a];
               const Tensor i = shape.places().slice(0, 0, grid.sizes[a]);
               const Tensor start =
                   ((i - i % stride + stride / 2).clamp_max(grid.sizes[a] - 1) - grid.window[a] / 2)
                       .clamp(0, grid.sizes[a] - grid.window[a])
                       .unsqueeze(1);
               seen = at::kron(seen, (i >= start) & (i < start + grid.window[a]));
             }
             return masked_attention(in[0], in[1], in[2], seen);
           }},
      shape, static_cast<double>(shape.length * c10::multiply_integers(grid.window)));
}

}  // namespace

std::vector<Row> decoder_attention_rows() {
  std::vector<Row> rows;
  const auto add = [&](const char* workload, const char* op, DecoderShape shape, auto make,
                       const auto&... more) {
    rows.push_back(
        {"decoder", workload, op, "bf16", [=](const Setting& setting) {
           constexpr int64_t kCheckedTokens = 5000;
           constexpr int64_t kCpuTokens = 2048;
           DecoderShape sized = setting.device.is_cpu() ? shape.cut_to(kCpuTokens) : shape;
           sized.length = setting.off(setting.scaled(sized.length));
           sized.device = setting.device;
           Contest contest = make(sized, more...);
           contest.checked_instead = [=] { return make(sized.cut_to(kCheckedTokens), more...); };
           return contest;
         }});
  };
  const auto add_exact = [&](const char* workload, DecoderShape shape, ExactMask mask) {
    add(workload, "attention", shape, exact, mask);
  };
  add_exact("causal4k", {4, 4096, 32, 8, 128}, {});
  add_exact("causal2k_d64", {16, 2048, 16, 16, 64}, {});
  add_exact("swa32k_w4096", {1, 32768, 32, 8, 128}, {.window = 4096});
  add_exact("swa8k_w1024", {4, 8192, 32, 8, 128}, {.window = 1024});
  add_exact("swa32k_w128_sinks", {1, 32768, 64, 8, 64}, {.window = 128, .has_sinks = true});
  add_exact("docs32k_causal", {1, 32768, 32, 8, 128},
            {.shortest_document = 64, .document_spread = 4033});
  add_exact("docs64k_short_bidir", {1, 65536, 12, 12, 64},
            {.causal = false, .shortest_document = 16, .document_spread = 481});
  add_exact("causal4k_d256", {2, 4096, 8, 8, 256}, {});
  add("decode128k_b1_dense", "decode", {1, 131072, 64, 4, 128}, decode, 0);
  add("decode128k_b16_dense", "decode", {16, 131072, 64, 4, 128}, decode, 0);
  add("decode128k_b16", "selected_attention", {16, 131072, 64, 4, 128}, decode, 64);
  add("nsa_selected_32k", "selected_attention", {1, 32768, 64, 4, 128}, given_lists);
  add("nsa_cmp_topk_selected_32k", "nsa", {1, 32768, 64, 4, 128}, nsa);
  add("moba32k_b128_top8", "moba", {1, 32768, 16, 16, 128}, moba, ops::MobaOptions{128, 8});
  add("moba32k_b512_top4", "moba", {1, 32768, 16, 16, 128}, moba, ops::MobaOptions{512, 4});
  const auto add_grid = [&](const char* workload, DecoderShape shape, const Grid& grid) {
    shape.length = c10::multiply_integers(grid.sizes);
    add(workload, "neighborhood_attention", shape, neighborhood, grid);
  };
  add_grid("na2d_128_k13", {8, 0, 8, 8, 64}, {{128, 128}, {13, 13}, {1, 1}});
  add_grid("na2d_256_k33", {1, 0, 16, 16, 64}, {{256, 256}, {33, 33}, {1, 1}});
  add_grid("na3d_video", {1, 0, 24, 24, 128}, {{30, 48, 80}, {18, 24, 24}, {1, 1, 1}});
  add_grid("sta3d_video", {1, 0, 24, 24, 128}, {{30, 48, 80}, {18, 24, 24}, {6, 8, 8}});
  return rows;
}

// Dense attention has bars of its own, so each draw has a window or documents.
Contest draw_decoder(Dice& dice) {
  const bool has_window = dice.op({"window_attention", "document_attention"}) == "window_attention";
  dice.dtype({at::kBFloat16});
  const int64_t length = dice.count("l", 256, dice.device.is_cpu() ? 1024 : 4096);
  const auto group = dice.named<int64_t>("group", {1, 1, 2, 4});
  const int64_t key_heads =
      dice.size("h", 1, std::min<int64_t>(dice.most(200'000'000) / (length * length), 96) / group);
  const DecoderShape shape{1,
                           length,
                           group * key_heads,
                           key_heads,
                           dice.named<int64_t>("d", {32, 48, 64, 80, 96, 128}),
                           dice.device};
  const int64_t reach = dice.count("reach", 16, length / 2);
  return exact(shape, {.window = has_window ? reach : 0,
                       .shortest_document = has_window ? 0 : reach / 2,
                       .document_spread = reach,
                       .has_masked_rival = true});
}

}  // namespace offgrid::bench
