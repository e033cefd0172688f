// The rows for sparse attention. libtorch has none, so the rival is its dense attention, and
// results are checked against the dense formula with the same pairs, on one head.
#include "offgrid/ops/attention.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include <ATen/ATen.h>

#include "offgrid/ops/mra.h"

#include "benchmark/rows.h"

namespace offgrid::bench {
namespace {

using at::Tensor;
using Inputs = std::vector<Tensor>;

constexpr int64_t kBlock = 32;

struct AttentionWorkload {
  std::string name;
  int64_t batch;
  int64_t heads;
  int64_t length;
  int64_t depth;
  int64_t blocks_per_row;
  int64_t first_blocks = 0;
  int64_t diagonal_blocks = 0;
  bool is_ragged = false;  // the last block is cut short, and each sample masked to its own length

  [[nodiscard]] int64_t budget() const { return blocks_per_row * length / kBlock; }
  [[nodiscard]] double scale() const { return 1 / std::sqrt(static_cast<double>(depth)); }
};

AttentionWorkload workload_named(const std::string& name, const Setting& setting) {
  const std::vector<AttentionWorkload> all{
      {"short512_4", 32, 12, 512, 64, 4},    {"doc4k_4", 4, 12, 4096, 64, 4},
      {"doc4k_16", 4, 12, 4096, 64, 16},     {"doc4k_16_priors", 4, 12, 4096, 64, 16, 5, 3},
      {"long32k_32", 1, 16, 32768, 128, 32}, {"long256k_32", 1, 8, 262144, 64, 32},
      {"short512_16", 32, 12, 512, 64, 16},  {"doc1k_4", 16, 12, 1024, 64, 4},
      {"doc1k_16", 16, 12, 1024, 64, 16},    {"doc2k_4", 8, 12, 2048, 64, 4},
      {"doc2k_16", 8, 12, 2048, 64, 16}};
  AttentionWorkload workload = *std::ranges::find(all, name, &AttentionWorkload::name);
  if (setting.device.is_cpu()) {
    workload.batch = 1;
    workload.heads = workload.length > 4096 ? 2 : workload.heads;
    workload.length = std::min<int64_t>(workload.length, 8192);
  }
  workload.heads = setting.scaled(workload.heads);
  if (setting.is_odd) {
    workload.depth = workload.depth == 64 ? 80 : 112;
  }
  workload.is_ragged = setting.is_odd;
  return workload;
}

Inputs operands(const AttentionWorkload& w, at::ScalarType dtype, at::Device device) {
  Inputs tensors(3);
  for (Tensor& tensor : tensors) {
    const Tensor themes = at::randn({w.batch, w.heads, w.length / kBlock, 1, w.depth}, device);
    tensor = (0.6 * themes +
              0.8 * at::randn({w.batch, w.heads, w.length / kBlock, kBlock, w.depth}, device))
                 .flatten(2, 3)
                 .to(dtype);
  }
  return tensors;
}

Tensor coarse_logits(const AttentionWorkload& w, const Inputs& in, int64_t block) {
  const auto means = [&](const Tensor& x) {
    return x.to(at::kFloat).unflatten(2, {-1, block}).mean(3);
  };
  return means(in[0]).matmul(means(in[1]).mT()) * w.scale();
}

// [B, H, P]: MRA-2's choice among blocks of any size, at the workload's density.
Tensor chosen_pairs(const AttentionWorkload& w, const Inputs& in, int64_t block) {
  const Tensor logits = coarse_logits(w, in, block);
  const Tensor columns = at::arange(logits.size(3), logits.options());
  const Tensor rows = columns.unsqueeze(1);
  const Tensor is_near =
      (rows - columns).abs() <= (w.diagonal_blocks > 0 ? w.diagonal_blocks / 2 : -1);
  const Tensor priors = (rows < w.first_blocks) * 1.0 + (columns < w.first_blocks) + is_near;
  const Tensor scores = logits - logits.amax(3, /*keepdim=*/true) + 5000 * priors;
  return std::get<1>(scores.flatten(2).topk(w.budget() * kBlock * kBlock / (block * block)));
}

// Pairs outside the layout have the score of their blocks' means, or none.
Tensor dense_formula(const AttentionWorkload& w, const Inputs& in, const ops::BlockLayout& layout,
                     bool has_coarse) {
  const int64_t block = layout.block_size();
  const auto by_token = [](const Tensor& table) { return table.unsqueeze(3).unsqueeze(5); };
  const Tensor scores =
      (in[0] * w.scale()).matmul(in[1].mT()).unflatten(3, {-1, block}).unflatten(2, {-1, block});
  const Tensor others =
      has_coarse ? by_token(coarse_logits(w, in, block)) : scores.new_full({}, -1e30);
  const Tensor listed = layout.block_mask();
  const Tensor output =
      at::where(by_token(listed), scores, others).flatten(4).flatten(2, 3).softmax(3).matmul(in[2]);
  return has_coarse ? output : output * listed.any(3, /*keepdim=*/true).repeat_interleave(block, 2);
}

// `block` is 0 for MRA-2.
Contest attention(const AttentionWorkload& w, int64_t block, at::ScalarType dtype,
                  at::Device device) {
  Inputs inputs = operands(w, dtype, device);
  const ops::BlockLayout layout =
      block == 0 ? ops::mra2_layout(inputs[0], inputs[1], {}, w.budget(), w.first_blocks,
                                    w.diagonal_blocks)
                 : ops::BlockLayout::from_indices(chosen_pairs(w, inputs, block), w.length / block,
                                                  w.length / block, block);
  std::optional<Tensor> mask;
  if (w.is_ragged) {
    const int64_t length = w.length - 13;
    for (Tensor& input : inputs) {
      input = input.slice(2, 0, length).contiguous();
    }
    mask = at::arange(length, device) < at::linspace(0.9, 1, w.batch, device).unsqueeze(1) * length;
  }
  const Computation ours = [=](const Inputs& in) {
    return block == 0 ? ops::mra2_attention(in[0], in[1], in[2], mask, w.budget(), "full",
                                            w.first_blocks, w.diagonal_blocks)
                      : std::get<0>(ops::block_sparse_attention(in[0], in[1], in[2], layout,
                                                                {.key_mask = mask}));
  };
  // Two products forward, and five backward.
  const double product = 2 * layout.block_mask().count_nonzero().item<double>() *
                         static_cast<double>(layout.block_size() * layout.block_size() * w.depth);
  const double operand = bytes_of({inputs[0]});
  return {.inputs = inputs,
          .ours = ours,
          .rivals = {{"dense attention",
                      [](const Inputs& in) {
                        return at::scaled_dot_product_attention(in[0], in[1], in[2]);
                      }}},
          .reference = [=](const Inputs& in) { return dense_formula(w, in, layout, block == 0); },
          .forward_bytes = 4 * operand,
          .train_bytes = 12 * operand,
          .forward_flops = 2 * product,
          .train_flops = 7 * product,
          .hides_launches = true};
}

Row attention_row(const std::string& name, int64_t block, const std::string& dtype) {
  return {"attention", name,
          block == 0 ? "mra2_attention" : "block_sparse_" + std::to_string(block), dtype,
          [=](const Setting& setting) {
            const at::Device device = setting.device;
            const at::ScalarType type = dtype == "bf16" ? at::kBFloat16 : at::kFloat;
            AttentionWorkload w = workload_named(name, setting);
            Contest contest = attention(w, block, type, device);
            w.batch = w.heads = 1;
            w.is_ragged = false;
            w.length = std::min<int64_t>(w.length, 32768);
            contest.checked_instead = [=] { return attention(w, block, type, device); };
            return contest;
          }};
}

// Each head sees a random `share` of its pairs of blocks. The rival is given the mask of tokens.
Contest random_blocks(const AttentionWorkload& w, int64_t block, double share, at::ScalarType dtype,
                      at::Device device) {
  const int64_t blocks = (w.length + block - 1) / block;
  const Tensor ranks = at::rand({w.batch, w.heads, blocks * blocks}, device).argsort(/*dim=*/-1L);
  const Tensor listed = (ranks < std::ceil(share * static_cast<double>(blocks * blocks)))
                            .unflatten(2, {blocks, blocks});
  const Tensor block_of = at::arange(w.length, ranks.options()).floor_divide(block);
  const Tensor seen = listed.index_select(2, block_of).index_select(3, block_of);
  const auto tokens = [&] {
    return at::randn({w.batch, w.heads, w.length, w.depth}, at::device(device).dtype(dtype));
  };
  return {.inputs = {tokens(), tokens(), tokens()},
          .ours =
              [layout = ops::BlockLayout::from_mask(listed, block)](const Inputs& in) {
                return std::get<0>(ops::block_sparse_attention(in[0], in[1], in[2], layout));
              },
          .rivals = {{"masked attention",
                      [=](const Inputs& in) {
                        return at::scaled_dot_product_attention(in[0], in[1], in[2], seen);
                      }}},
          .reference =
              [=](const Inputs& in) {
                const Tensor scores = (in[0] * w.scale()).matmul(in[1].mT());
                return (at::where(seen, scores, -1e30).softmax(3) * seen).matmul(in[2]);
              }};
}

Contest primitive(const std::string& op, const Setting& setting) {
  const at::Device device = setting.device;
  const AttentionWorkload w = workload_named("doc4k_16", setting);
  const Inputs tokens = operands(w, at::kFloat, device);
  const int64_t n = w.length / kBlock;
  const Tensor indices = chosen_pairs(w, tokens, kBlock).flatten(0, 1).to(at::kInt);
  const Tensor first_blocks =
      at::arange(indices.size(0), indices.options().dtype(at::kLong)).unsqueeze(1) * n;
  const Tensor rows = (indices.floor_divide(n) + first_blocks).flatten();
  const Tensor columns = (indices % n + first_blocks).flatten();
  const auto blocked = [&](const Tensor& x) {
    return x.flatten(0, 1).unflatten(1, {n, kBlock}).mT().contiguous();
  };
  const Tensor a = blocked(tokens[0]);
  const Tensor b = blocked(tokens[1]);
  const Tensor sparse = at::randn({indices.size(0), indices.size(1), kBlock, kBlock}, device);
  const auto pick = [](const Tensor& blocks, const Tensor& which) {
    return blocks.flatten(0, 1).index_select(0, which);
  };
  const auto by_row = [=](const Tensor& entries, const Tensor& like) {
    return at::zeros_like(like).flatten(0, 1).index_add_(0, rows, entries).view_as(like);
  };
  const auto contest = [](const Inputs& read, const std::function<Tensor()>& ours, const char* name,
                          const std::function<Tensor()>& rival) {
    return Contest{.ours = [=](const Inputs&) { return ours(); },
                   .rivals = {{name, [=](const Inputs&) { return rival(); }}},
                   .forward_bytes = bytes_of(read) + bytes_of({ours()}),
                   .hides_launches = true};
  };
  const Tensor lines = a.select(2, 0).contiguous();
  if (op == "mm_to_sparse") {
    return contest(
        {a, b}, [=] { return ops::mra::mm_to_sparse(a, b, indices); }, "index_select and bmm",
        [=] { return pick(b, columns).mT().bmm(pick(a, rows)).view_as(sparse); });
  }
  if (op == "sparse_dense_mm") {
    return contest(
        {sparse, b}, [=] { return ops::mra::sparse_dense_mm(sparse, indices, b, n); },
        "bmm and index_add_",
        [=] { return by_row(pick(b, columns).bmm(sparse.flatten(0, 1)), a); });
  }
  if (op == "reduce_sum") {
    return contest(
        {sparse}, [=] { return ops::mra::reduce_sum(sparse, indices, n, n); }, "sum and index_add_",
        [=] { return by_row(sparse.sum(2).flatten(0, 1), lines); });
  }
  if (op == "scatter") {
    return contest(
        {lines}, [=] { return ops::mra::scatter(lines, indices, n); }, "index_select and expand",
        [=] {
          return pick(lines, rows)
              .view({sparse.size(0), -1, 1, kBlock})
              .expand_as(sparse)
              .contiguous();
        });
  }
  const Tensor values = sparse.select(2, 0).mT().contiguous();
  const Tensor owners = indices.floor_divide(n).to(at::kLong).unsqueeze(1).expand_as(values);
  return contest(
      {values}, [=] { return std::get<1>(ops::mra::index_max(values, indices, n, n)); },
      "scatter_reduce_ and gather",
      [=] {
        const Tensor lowest =
            values.new_full({values.size(0), kBlock, n}, -std::numeric_limits<double>::infinity());
        return lowest.scatter_reduce_(2, owners, values, "amax").gather(2, owners);
      });
}

}  // namespace

std::vector<Row> attention_rows() {
  std::vector<Row> rows;
  const auto add = [&](const std::vector<std::string>& names, int64_t block, const char* dtype) {
    for (const std::string& name : names) {
      rows.push_back(attention_row(name, block, dtype));
    }
  };
  // Up to 4096, each length has as many tokens in all, which shows where MRA-2 starts to pay.
  for (const char* dtype : {"bf16", "fp32"}) {
    add({"short512_4", "short512_16", "doc1k_4", "doc1k_16", "doc2k_4", "doc2k_16", "doc4k_4",
         "doc4k_16", "long32k_32"},
        0, dtype);
  }
  add({"long256k_32"}, 0, "bf16");
  add({"doc4k_4", "doc4k_16", "doc4k_16_priors", "long32k_32"}, 32, "bf16");
  add({"doc4k_16", "long32k_32"}, 64, "bf16");
  add({"long32k_32"}, 128, "bf16");
  for (const char* op : {"mm_to_sparse", "sparse_dense_mm", "index_max", "reduce_sum", "scatter"}) {
    rows.push_back({"attention", "doc4k_16", op, "fp32",
                    [=](const Setting& setting) { return primitive(op, setting); }});
  }
  return rows;
}

std::vector<Row> attention_shape_rows() {
  return {{"shapes", "random1000_d32", "block_sparse_64", "bf16", [](const Setting& setting) {
             return random_blocks(
                 {.batch = 2, .heads = setting.scaled(4), .length = 1000, .depth = setting.off(32)},
                 64, 0.25, at::kBFloat16, setting.device);
           }}};
}

Contest draw_attention(Dice& dice) {
  dice.op({"block_sparse"});
  const at::ScalarType dtype = dice.dtype({at::kBFloat16, at::kHalf, at::kFloat});
  const int64_t length = dice.count("l", 256, dice.device.is_cpu() ? 1024 : 4096);
  const AttentionWorkload workload{
      .batch = 1,
      .heads = dice.size("h", 2, std::min<int64_t>(dice.most(200'000'000) / (length * length), 96)),
      .length = length,
      .depth = dice.named<int64_t>("d", {16, 32, 40, 48, 64, 80, 96, 128})};
  const auto block = dice.named<int64_t>("block", {32, 64, 128});
  return random_blocks(workload, block, 1 / static_cast<double>(dice.count("one_in", 3, 16)), dtype,
                       dice.device);
}

}  // namespace offgrid::bench
