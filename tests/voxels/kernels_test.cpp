// Kernel maps and products on sizes that cross every tile and path, against float64.
#include <c10/util/ScopeExit.h>

#if OFFGRID_CUDA
#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDAGuard.h>
#endif

#include "offgrid/ops/voxelize.h"
#include "offgrid/runtime.h"
#include "offgrid/train/autocast.h"

#include "support/kernels_run.h"
#include "voxels/plain.h"

namespace offgrid::test {
namespace {

using SparseKernels = DeviceTest;

TEST_P(SparseKernels, FindEveryPairOfRandomWindows) {
  const auto draw = [](int64_t dims, int64_t low, int64_t high) {
    const Tensor values = at::randint(low, high + 1, {dims}, at::kLong);
    return std::vector(values.const_data_ptr<int64_t>(), values.const_data_ptr<int64_t>() + dims);
  };
  for (int64_t trial = 0; trial < 24; ++trial) {
    SCOPED_TRACE(trial);
    const int64_t dims = 2 + trial % 2;
    const std::vector<int64_t> shape = draw(dims, 10, 14);
    Tensor indices = plain::random_sites(draw(1, 1, 300)[0], 3, shape);
    if (trial % 3 == 0) {
      indices = std::get<0>(at::unique_dim(indices, 0));  // in raster order, which skips the sort
    }
    const ops::Sites sites(indices.to(device(), trial % 4 == 0 ? at::kLong : at::kInt), shape, 3);
    ops::Window window{draw(dims, 1, 4), draw(dims, 1, 4), draw(dims, 0, 3), draw(dims, 1, 3)};
    const ops::KernelMap map = sites.strided_map(window);
    const plain::SparseMap expected = plain::strided_map(indices, shape, window);
    ASSERT_TRUE(same(map.output().indices(), expected.output_sites));
    EXPECT_TRUE(same(map.neighbours().to(at::kLong), expected.neighbours));
    EXPECT_TRUE(same(map.inverse().neighbours().to(at::kLong),
                     plain::inverse_neighbours(expected.neighbours, indices.size(0))));

    for (int64_t& size : window.kernel_size.values) {
      size |= 1;
    }
    const ops::KernelMap centred = sites.submanifold_map(window.kernel_size, window.dilation);
    const Tensor neighbours =
        plain::submanifold_map(indices, window.kernel_size, window.dilation).neighbours;
    EXPECT_TRUE(same(centred.neighbours().to(at::kLong), neighbours));
    EXPECT_TRUE(same(centred.inverse().neighbours().to(at::kLong),
                     plain::inverse_neighbours(neighbours, indices.size(0))));
  }
}

struct ConvSetting {
  int64_t rows;
  int64_t in;
  int64_t out;
  int64_t kernel = 3;  // an even one has a stride of 2
};

// The result and the three gradients must be right to a few roundings of their own size, and repeat
// bit for bit. Returns the kernels that ran.
Names check_conv(const ConvSetting& s, at::ScalarType dtype, at::Device device) {
  SCOPED_TRACE(
      c10::str(s.rows, " rows, ", s.in, " to ", s.out, ", kernel ", s.kernel, ", ", dtype));
  const auto side = static_cast<int64_t>(std::cbrt(2 * s.rows)) + 2;
  const ops::Sites sites(plain::random_sites(s.rows, 2, {side, side, side}).to(device),
                         {side, side, side}, 2);
  const ops::KernelMap map =
      s.kernel % 2 == 1 ? sites.submanifold_map(s.kernel) : sites.strided_map({s.kernel, 2});
  const auto random = [&](at::IntArrayRef sizes) {
    return at::randn(sizes, at::device(device).dtype(dtype));
  };
  const Tensors inputs{random({s.rows, s.in}),
                       random({s.out, s.kernel, s.kernel, s.kernel, s.in}) / 16, random({s.out})};
  const Tensor dy = random({map.output().rows(), s.out});
  const auto run = [&](bool is_exact) {
    Tensors x;
    for (const Tensor& input : inputs) {
      x.push_back(input.detach().to(is_exact ? at::kDouble : dtype).requires_grad_());
    }
    const Tensor y = is_exact ? plain::sparse_conv(x[0], x[1], x[2], map.neighbours())
                              : ops::sparse_conv({x[0], sites}, x[1], x[2], map).features;
    y.backward(dy.to(y.scalar_type()));
    return Tensors{y, x[0].grad(), x[1].grad(), x[2].grad()};
  };
  const BackwardOnThisThread in_order;
  Tensors ours;
  const Names kernels = kernels_of([&] { ours = run(false); });
  const Tensors exact = run(true);
  const Tensors again = run(false);
  const double half_rounding = dtype == at::kBFloat16 ? 0x1p-8 : 0x1p-11;
  const double rounding = at::isReducedFloatingType(dtype) ? half_rounding : 0;
  for (size_t i = 0; i < ours.size(); ++i) {
    const double sums = (dtype == at::kDouble ? 1e-13 : 1e-5) * exact[i].abs().max().item<double>();
    EXPECT_TRUE(close(ours[i], exact[i], rounding, sums)) << "result " << i;
    EXPECT_TRUE(same(ours[i], again[i])) << "result " << i;
  }
  return kernels;
}

TEST_P(SparseKernels, MatchFloat64AtEveryWidth) {
  for (const auto dtype : {at::kHalf, at::kBFloat16, at::kFloat, at::kDouble}) {
    for (const ConvSetting& setting : std::vector<ConvSetting>{{1, 1, 1},
                                                               {31, 6, 32, 5},
                                                               {129, 32, 33},
                                                               {257, 40, 64},
                                                               {300, 96, 72, 2},
                                                               {700, 130, 136, 2},
                                                               {2049, 16, 24},
                                                               {70, 3, 40, 7}}) {
      check_conv(setting, dtype, device());
    }
  }
}

OFFGRID_ON_EACH_DEVICE(SparseKernels);

class SparseKernelsOnCuda : public testing::Test {
 protected:
  void SetUp() override { require_device(at::kCUDA); }
};

TEST_F(SparseKernelsOnCuda, TakeWideTilesWhereThereAreRowsForThem) {
  for (const bool is_portable : {false, true}) {
    set_portable_kernels(is_portable);
    set_small_shared_memory(is_portable);
    const auto restore = c10::make_scope_exit([] {
      set_portable_kernels(false);
      set_small_shared_memory(false);
    });
    const bool on_hopper = !is_portable && can_run_hopper_kernels();
    for (const int64_t width : {32, 64, 96, 128, 256}) {
      for (const auto dtype : {at::kHalf, at::kBFloat16, at::kFloat}) {
        const Names kernels =
            check_conv({width > 128 ? 12'001 : 40'001, width, width}, dtype, at::kCUDA);
        EXPECT_TRUE(has_kernel(kernels,
                               on_hopper && dtype != at::kFloat && width > 32
                                   ? c10::str("sparse_conv_sm90.*, ", std::min<int64_t>(width, 128))
                                   : "sparse_conv_sm80"));
        EXPECT_TRUE(has_kernel(kernels, "sparse_weight_gradient"));
      }
    }
  }
}

// An offset then has several blocks in the weight gradient, and each of those several lists.
TEST_F(SparseKernelsOnCuda, ShareOutOffsetsOfUnequalSizes) {
  check_conv({9001, 7, 33, 5}, at::kHalf, at::kCUDA);
  check_conv({20'003, 136, 70, 2}, at::kBFloat16, at::kCUDA);
  check_conv({5001, 40, 70}, at::kDouble, at::kCUDA);
  check_conv({300'001, 8, 5}, at::kFloat, at::kCUDA);
}

// Tensor cores truncate their sums, which positive terms show. The middle offset has the longest.
TEST_F(SparseKernelsOnCuda, KeepLongSumsWithinTheRoundingOfTheirTerms) {
  const auto on_gpu = at::device(at::kCUDA);
  const Tensor indices = (at::rand({1, 130, 130, 130}, on_gpu) < 0.5).nonzero();
  const ops::Sites sites(indices, {130, 130, 130}, 1);
  const Tensor x = at::rand({sites.rows(), 72}, on_gpu.dtype(at::kHalf));
  const Tensor weight = at::zeros({72, 3, 3, 3, 72}, on_gpu).requires_grad_();
  const Tensor y = [&] {
    const train::AutocastGuard autocast(at::kCUDA, at::kHalf);
    return ops::sparse_conv({x, sites}, weight, std::nullopt, sites.submanifold_map(3)).features;
  }();
  y.backward(x);
  const Tensor wide = x.to(at::kDouble);
  EXPECT_TRUE(close(weight.grad().flatten(1, 3).select(1, 13), wide.t().mm(wide), 0x1p-11, 0));
}

// The sizes cross a warp, a block and a wave, and the grids give one to seven passes. The keys of
// the largest leave no room for their positions.
TEST_F(SparseKernelsOnCuda, SortAsTheCpuDoes) {
  for (const auto& [count, side] : std::vector<std::pair<int64_t, double>>{{1, 1},
                                                                           {33, 7},
                                                                           {200, 0x1p18},
                                                                           {2049, 60},
                                                                           {5000, 0x1p20},
                                                                           {70'001, 1},
                                                                           {300'001, 1500},
                                                                           {1'000'003, 300},
                                                                           {1'300'000, 50}}) {
    SCOPED_TRACE(c10::str(count, " points in ", side, "^3 cells"));
    const Tensor points = at::rand({count, 3}).square_() * 1.1 * side;
    const auto voxels_on = [&](at::Device device) {
      const ops::Voxels voxels =
          ops::dynamic_voxelize(points.to(device), at::tensor({count}).to(device),
                                {{1, 1, 1}, {0, 0, 0, side, side, side}});
      return Tensors{voxels.indices, voxels.indptr, voxels.order};
    };
    Tensors actual;
    const Names kernels = kernels_of([&] { actual = voxels_on(at::kCUDA); });
    EXPECT_TRUE(count > 100'000 ||
                static_cast<bool>(has_kernel(kernels, "sort_in_one_wave")) == (side < 0x1p20));
    const Tensors expected = voxels_on(at::kCPU);
    for (size_t i = 0; i < actual.size(); ++i) {
      EXPECT_TRUE(same(actual[i], expected[i])) << i;
    }
  }
}

TEST_F(SparseKernelsOnCuda, BuildTheMapsOfTheCpu) {
  const Tensor indices = plain::random_sites(150'000, 3, {70, 60, 50});
  const auto maps = [&](at::Device device) {
    const ops::Sites sites(indices.to(device), {70, 60, 50}, 3);
    const ops::KernelMap strided = sites.strided_map({3, 2, 1});
    return Tensors{sites.submanifold_map(3).neighbours(), strided.output().indices(),
                   strided.neighbours(), strided.inverse().neighbours()};
  };
  const Tensors expected = maps(at::kCPU);
  const Tensors actual = maps(at::kCUDA);
  for (size_t i = 0; i < actual.size(); ++i) {
    EXPECT_TRUE(same(actual[i], expected[i])) << i;
  }
}

#if OFFGRID_CUDA
TEST_F(SparseKernelsOnCuda, MapTheSitesOfTheLatestReplay) {
  const c10::cuda::CUDAStreamGuard side(c10::cuda::getStreamFromPool());
  const std::vector<int64_t> shape{16, 16, 16};
  const Tensor indices = plain::random_sites(50, 1, shape).to(at::kCUDA);
  at::cuda::CUDAGraph graph;
  graph.capture_begin();
  const ops::Sites sites = ops::Sites::enqueue(indices, shape, 1);
  graph.capture_end();
  std::vector<ops::KernelMap> alive;
  for (int turn = 0; turn < 2; ++turn) {
    const Tensor next = plain::random_sites(50, 1, shape);
    indices.copy_(next);
    graph.replay();
    alive.push_back(sites.strided_map({2, 2}));
    EXPECT_TRUE(same(alive.back().output().indices().cpu(),
                     ops::Sites(next, shape, 1).strided_map({2, 2}).output().indices()));
  }
}
#endif

}  // namespace
}  // namespace offgrid::test
