// Every op gives the same results on its slow paths, so only these tests notice a dead fast one.
#include <ATen/Version.h>
#include <c10/util/ScopeExit.h>
#include <torch/utils.h>

#include "offgrid/offgrid.h"

#include "support/kernels_run.h"

namespace offgrid::test {
namespace {

TEST(KernelChoice, UsesAvx2UnlessPortable) {
  const auto restore =
      c10::make_scope_exit([was = portable_kernels()] { set_portable_kernels(was); });
  const auto sum = [] {
    ops::scatter_sum(at::randn({500, 64}), at::randint(9, {500}, at::kLong), 0);
  };
  set_portable_kernels(true);
  EXPECT_EQ(kernels_of(sum), Names{"baseline"});
#ifdef __x86_64__
  set_portable_kernels(false);
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  EXPECT_EQ(kernels_of(sum), Names{has_avx2 ? "avx2" : "baseline"});
#endif
  EXPECT_EQ(kernels_of([] {}), Names{});
}

TEST(KernelChoice, SumsEdgesWithAvx512IfLibtorchUsesIt) {
  const Names kernels = kernels_of(
      [] { ops::gather_reduce(at::randn({9, 16}), at::randint(9, {2, 50}, at::kLong)); });
  EXPECT_EQ(static_cast<bool>(has_kernel(kernels, "avx512")),
            at::get_cpu_capability() == "AVX512" && !portable_kernels());
}

class CudaKernelChoice : public testing::Test {
 protected:
  void SetUp() override { require_device(at::kCUDA); }

  static bool is_on_hopper() { return can_run_hopper_kernels() && !portable_kernels(); }

  static Tensor values(at::IntArrayRef sizes, at::ScalarType dtype = at::kFloat) {
    return at::randn(sizes, at::TensorOptions(at::kCUDA).dtype(dtype)).requires_grad_();
  }
  static Tensor indices(int64_t count, int64_t bound) {
    return at::randint(bound, {count}, at::TensorOptions(at::kCUDA).dtype(at::kLong));
  }

  // Both directions of `forward` must start a kernel for each pattern.
  static void expect_kernels(const std::function<Tensor()>& forward, const Names& patterns) {
    const Names kernels = kernels_of([&] {
      if (const Tensor result = forward(); result.requires_grad()) {
        result.backward(at::ones_like(result));
      }
    });
    for (const std::string& pattern : patterns) {
      EXPECT_TRUE(has_kernel(kernels, pattern));
    }
  }

  // `pipeline` is what follows the pass in the kernel's template arguments.
  static void expect_attention(at::ScalarType dtype, int64_t head_dim, int64_t block,
                               const std::string& kernel, const std::string& pipeline,
                               const Names& passes = {"Forward", "Dq", "Dkv"}) {
    SCOPED_TRACE(c10::str(dtype, ", heads of ", head_dim, ", blocks of ", block));
    const Tensor x = values({1, 2, 256, head_dim}, dtype);
    const auto layout = ops::BlockLayout::global_tokens({256, 256, block, at::kCUDA}, 256);
    Names patterns;
    for (const std::string& pass : passes) {
      patterns.push_back(c10::str("attention_", kernel, "<.*", pass, "Params,.*", pipeline));
    }
    expect_kernels([&] { return std::get<0>(ops::block_sparse_attention(x, x, x, layout)); },
                   patterns);
  }
};

TEST_F(CudaKernelChoice, GivesAttentionIn16BitsItsFastestPipeline) {
  for (const auto& [head_dim, padded] :
       {std::pair{32, 32}, {33, 64}, {64, 64}, {65, 96}, {97, 128}, {128, 128}, {129, 256}}) {
    const int power_of_two = padded == 96 ? 128 : padded;
    for (const int64_t block : {16, 32, 64, 128}) {
      const bool uses_tma =
          is_on_hopper() && block >= 32 && (head_dim > 32 || block == 64) && head_dim <= 128;
      const bool specializes = is_on_hopper() && block == 128 && !small_shared_memory();
      if (specializes) {
        const std::string sizes =
            c10::str(">, ", std::max(power_of_two, 64), ", true, .*Variant.0>");
        const Names passes = uses_tma ? Names{"Forward"} : Names{"Forward", "Dq", "Dkv"};
        expect_attention(at::kHalf, head_dim, block, "specialized", ":Half" + sizes, passes);
        expect_attention(at::kBFloat16, head_dim, block, "specialized", "BFloat16" + sizes, passes);
        if (!uses_tma) {
          continue;
        }
      }
      const Names passes = specializes ? Names{"Dq", "Dkv"} : Names{"Forward", "Dq", "Dkv"};
      // Two tiles to a step are what wgmma multiplies.
      const std::string sizes =
          uses_tma ? c10::str(", ", std::max(padded, 64), ", ", block >= 64 ? 2 : 1, ">")
                   : c10::str(">, ", power_of_two, ">");
      expect_attention(at::kHalf, head_dim, block, uses_tma ? "sm90" : "sm80", ":Half" + sizes,
                       passes);
      expect_attention(at::kBFloat16, head_dim, block, uses_tma ? "sm90" : "sm80",
                       "BFloat16" + sizes, passes);
    }
  }
}

TEST_F(CudaKernelChoice, GivesManySmallHeadsTheirOwnSize) {
  const Tensor x = values({8, 16, 256, 32}, at::kHalf);
  const auto layout = ops::BlockLayout::global_tokens({256, 256, 64, at::kCUDA}, 256);
  expect_kernels(
      [&] { return std::get<0>(ops::block_sparse_attention(x, x, x, layout)); },
      {"attention_sm80<.*ForwardParams,.*>, 32>", "attention_sm80<.*DkvParams,.*>, 32>"});
}

TEST_F(CudaKernelChoice, KeepsAttentionInFloat32OnTensorCores) {
  expect_attention(at::kFloat, 64, 64, "sm80", "MmaTf32<true>, 64>");
  expect_attention(at::kFloat, 80, 32, "sm80", "MmaTf32<true>, 96>");
  expect_attention(at::kFloat, 128, 32, "sm80", "MmaTf32<true>, 128>");
  expect_attention(at::kFloat, 136, 32, "simt", "float>");
  expect_attention(at::kDouble, 64, 32, "simt", "double>");
  at::globalContext().setAllowTF32CuBLAS(true);
  const auto restore = c10::make_scope_exit([] { at::globalContext().setAllowTF32CuBLAS(false); });
  expect_attention(at::kFloat, 64, 64, "sm80", "MmaTf32<false>, 64>");
}

TEST_F(CudaKernelChoice, KeepsAttentionOnTensorCoresIn99Kilobytes) {
  const auto restore =
      c10::make_scope_exit([was = small_shared_memory()] { set_small_shared_memory(was); });
  set_small_shared_memory(true);
  for (const int64_t block : {16, 32, 64, 128}) {
    expect_attention(at::kFloat, 128, block, "sm80", "MmaTf32<true>, 128>");
    expect_attention(at::kBFloat16, 256, block, "sm80", ">, 256>");
  }
}

TEST_F(CudaKernelChoice, RunsMra2OnTheAttentionCore) {
  for (const auto& [tokens, selection] :
       {std::pair{1024, "::select_small<"}, {8192, "::select<"}}) {
    const Tensor x = values({1, 2, tokens, 64}, at::kBFloat16);
    expect_kernels(
        [&] { return ops::mra2_attention(x, x, x, {}, 100, "full"); },
        {selection, "sum_coarse_gradient", is_on_hopper() ? "attention_sm90" : "attention_sm80"});
  }
}

TEST_F(CudaKernelChoice, SamplesSmallCloudsInRegistersAndLargeOnesInRounds) {
  const auto sample = [](int64_t points) {
    return kernels_of([&] { ops::farthest_point_sample(values({2, points, 3}).detach(), 64); });
  };
  const Names small = sample(4096);
  EXPECT_TRUE(has_kernel(small, "sample_in_registers"));
  EXPECT_FALSE(has_kernel(small, "sample_in_rounds"));
  const Names large = sample(4097);
  EXPECT_TRUE(has_kernel(large, "sample_in_rounds"));
  if (can_run_hopper_kernels()) {
    EXPECT_EQ(static_cast<bool>(has_kernel(large, "sample_in_rounds.* on a cluster")),
              !portable_kernels());
  }
}

TEST_F(CudaKernelChoice, SearchesOnlyLargeCloudsInABvh) {
  const auto balls = [](int64_t points, int64_t centres) {
    const Tensor xyz = values({1, points, 3}).detach();
    return kernels_of([&] { ops::ball_query(0.1, 16, xyz, xyz.slice(1, 0, centres)); });
  };
  EXPECT_FALSE(has_kernel(balls(1000, 1000), "fill_bvh"));
  EXPECT_TRUE(has_kernel(balls(20'000, 50), "fill_bvh"));
  const Names large = balls(50'000, 50'000);
  EXPECT_TRUE(has_kernel(large, "fill_bvh"));
  EXPECT_TRUE(has_kernel(large, "find_balls"));
}

TEST_F(CudaKernelChoice, FindsFewNearestInABvhIfTheCloudIsLong) {
  const auto nearest = [](int64_t points) {
    const Tensor xyz = values({1, points, 3}).detach();
    return kernels_of([&] { ops::knn(8, xyz, xyz.slice(1, 0, 50)); });
  };
  EXPECT_FALSE(has_kernel(nearest(3000), "fill_bvh"));
  EXPECT_TRUE(has_kernel(nearest(10'000), "fill_bvh"));
}

TEST_F(CudaKernelChoice, ReducesSortedRowsInVectorsWhereTheyFit) {
  const Tensor index = std::get<0>(indices(100'000, 100).sort());
  const auto sum = [&](int64_t width) {
    return [=] { return ops::segment_sum_coo(values({100'000, width}), index); };
  };
  expect_kernels(sum(64), {"reduce_wide_tiles<.*Unrolled<4>", "map_few_groups<.*Unrolled<4>"});
  expect_kernels(sum(67), {"reduce_wide_tiles<.*SpacedBy<16>"});
  expect_kernels(sum(33), {"reduce_wide_tiles<.*SpacedBy<1>"});
  expect_kernels(sum(1), {"reduce_column_tiles"});
}

TEST_F(CudaKernelChoice, ReducesFewSortedRowsInOneLaunch) {
  const Tensor indptr = at::arange(0, 3001, 20, at::TensorOptions(at::kCUDA).dtype(at::kLong));
  const Tensor x = values({3000, 64});
  const Names kernels = kernels_of([&] { ops::segment_sum_csr(x, indptr).sum().backward(); });
  EXPECT_EQ(kernels.size(), 2);
  EXPECT_TRUE(has_kernel(kernels, "reduce_groups<.*Unrolled<4>"));
  EXPECT_TRUE(has_kernel(kernels, "map_few_groups<.*Unrolled<4>"));
}

TEST_F(CudaKernelChoice, AddsTheGradientsOfFewGatheredPointsDirectly) {
  const auto group = [](int64_t centres) {
    return [=] {
      return ops::group_points(values({1, 7, 5000}), indices(16 * centres, 5000).view({1, -1, 16}));
    };
  };
  expect_kernels(group(100), {"gather_channels<.*false>", "scatter_elements"});
  expect_kernels(group(20'000), {"gather_channels<.*true>", "scatter_to_rows", "deliver"});
  expect_kernels(
      [] { return ops::group_points(values({1, 7, 20}), indices(16'000, 20).view({1, -1, 16})); },
      {"scatter_to_rows"});
}

TEST_F(CudaKernelChoice, FusesThePointMlpUpTo1024Channels) {
  if (small_shared_memory()) {
    GTEST_SKIP() << "so many channels need more shared memory";
  }
  const auto kernels = [](int64_t channels) {
    nn::SetAbstraction layer(nn::SetAbstractionOptions(32, {{0.5, 16, {8, 32, channels}}}));
    layer->to(at::kCUDA);
    return kernels_of([&] {
      std::get<1>(layer(values({2, 200, 3}).detach(), values({2, 8, 200}))).sum().backward();
    });
  };
  const Names fused = kernels(1024);
  EXPECT_TRUE(has_kernel(fused, "forward_pass<true>"));
  EXPECT_TRUE(has_kernel(fused, "backward_pass<true>"));
  EXPECT_FALSE(has_kernel(kernels(1025), "forward_pass"));
}

TEST_F(CudaKernelChoice, ConvolvesOnTheSphereOnTensorCores) {
  nn::DiscreteContinuousConvS2 layer(
      nn::DiscreteContinuousConvS2Options(64, 64, {16, 32}, {16, 32}));
  layer->to(at::kCUDA);
  expect_kernels([&] { return layer(values({2, 64, 16, 32})); },
                 {"toeplitz<.*Mma3xFp16", "::channel_gemm<.*MmaTf32<true>|wide_gemm<64, false>",
                  "weight_gradient_gemm|wide_gemm<64, true>"});
  layer->to(at::kBFloat16);
  expect_kernels([&] { return layer(values({2, 64, 16, 32}, at::kBFloat16)); },
                 {"toeplitz<.*MmaHalf", "resident_channel_gemm"});
}

}  // namespace
}  // namespace offgrid::test
