// The table of bytes in docs/training.md, against the counter.
#include <numbers>

#include "offgrid/nn/decoder.h"
#include "offgrid/nn/spectral.h"
#include "offgrid/nn/sphere_attention.h"
#include "offgrid/train/sharded.h"

#include "split/split_test.h"

namespace offgrid::test {
namespace {

constexpr int64_t kMembers = 4;
constexpr int64_t kBatch = 2;
constexpr int64_t kFloatBytes = 4;

// Rank 1, which has two neighbours, must send `bytes` in the forward pass. The backward pass sends
// them back.
template <class Holder, class Call>
void expect_exchanges(const Holder& whole, at::IntArrayRef sizes, int64_t bytes, const Call& call) {
  as_processes(kMembers, [&](const train::Rendezvous& place) {
    const train::ProcessGroup group(place, at::kCPU);
    const std::shared_ptr<torch::nn::Module> layer = whole->clone();
    train::split_sample(*layer, group);
    const Tensor y = call(*layer->as<Holder>(), at::ones(sizes).requires_grad_());
    const int64_t forward = group.traffic().exchanged;
    y.sum().backward();
    if (group.rank() == 1) {
      EXPECT_EQ(forward, bytes) << whole->name();
      EXPECT_EQ(group.traffic().exchanged, 2 * bytes) << whole->name();
    }
  });
}

// Of a tensor that the members hold together.
int64_t all_to_all_bytes(int64_t bytes) { return bytes * (kMembers - 1) / (kMembers * kMembers); }

TEST_F(Gloo, CountsTheBytesOfBands) {
  constexpr int64_t kChannels = 6;
  constexpr int64_t kHalo = 2;
  const nn::GridShape grid{16, 24};
  const double cutoff = kHalo * std::numbers::pi / 15;
  const std::vector<int64_t> band{kBatch, kChannels, 4, 24};
  const int64_t row = kBatch * kChannels * 24 * kFloatBytes;
  const auto forward = [](auto& layer, const Tensor& x) { return layer.forward(x); };
  expect_exchanges(
      nn::DiscreteContinuousConvS2(
          nn::DiscreteContinuousConvS2Options(kChannels, 2, grid, grid).theta_cutoff(cutoff)),
      band, 2 * kHalo * row, forward);
  expect_exchanges(nn::NeighborhoodAttentionS2(
                       nn::AttentionS2Options(kChannels, grid, grid).theta_cutoff(cutoff)),
                   band, 2 * kHalo * 2 * row, forward);
  const int64_t transform =
      all_to_all_bytes(16 * row + kBatch * kChannels * 8 * 8 * 2 * kFloatBytes);
  expect_exchanges(nn::RealSHT(16, 24), band, transform,
                   [](auto& layer, const Tensor& x) { return layer.forward(x).abs(); });
  expect_exchanges(nn::SpectralConvS2(nn::SpectralConvS2Options(grid, grid, kChannels, kChannels)),
                   band, 2 * transform, forward);
}

TEST_F(Gloo, CountsTheBytesOfASequence) {
  const auto forward = [](auto& layer, const Tensor& x) {
    return layer.forward(x, {.length = 40});
  };
  const auto options = [] { return nn::CausalSelfAttentionOptions(32, 8).num_kv_heads(2); };
  const int64_t token_of_head = kBatch * 4 * kFloatBytes;
  expect_exchanges(nn::CausalSelfAttention(options().sliding_window(7)), {kBatch, 10, 32},
                   token_of_head * 6 * 2 * 2, forward);
  // Each key head is copied once, so that all four members have one.
  expect_exchanges(nn::CausalSelfAttention(options()), {kBatch, 10, 32},
                   all_to_all_bytes(token_of_head * 40 * 2 * (8 + 4)), forward);
}

TEST_F(Gloo, CountsTheBytesOfGradientsAndShards) {
  as_processes(kMembers, [](const train::Rendezvous& place) {
    const train::ProcessGroup group(place, at::kCPU);
    const train::DataParallel world(group);
    Tensors parameters(8);
    for (Tensor& parameter : parameters) {
      parameter = at::ones({100}).requires_grad_();
    }
    train::Sharded<torch::optim::SGD> optimizer(group, parameters, 0.1);
    const train::Traffic before = group.traffic();
    world.backward(at::stack(parameters).sum(), parameters);
    optimizer.step();
    const train::Traffic after = group.traffic();
    EXPECT_EQ(after.summed - before.summed, 8 * (100 * kFloatBytes + 4));
    EXPECT_EQ(after.broadcast, kFloatBytes * 8 * 100 / kMembers);
    EXPECT_EQ(after.exchanged, 0);
  });
}

}  // namespace
}  // namespace offgrid::test
