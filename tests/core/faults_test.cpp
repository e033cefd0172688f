// When a kernel's complaint about bad data reaches the caller.
#if OFFGRID_CUDA
#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDAGuard.h>
#endif

#include "offgrid/offgrid.h"

#include "support/testing.h"

namespace offgrid::test {
namespace {

TEST(CpuFaults, ThrowAtOnceAndLeaveOutAlone) {
  const Tensor out = at::ones({2});
  EXPECT_THROW(ops::scatter_sum(at::ones({3}), at::arange(3), 0, out), c10::Error);
  EXPECT_TRUE(holds(out, {1, 1}));
}

#if OFFGRID_CUDA
class CudaFaults : public testing::Test {
 protected:
  void SetUp() override { require_device(at::kCUDA); }

  static Tensor sum_of_ones(const Tensor& index) {
    return ops::scatter_sum(at::ones({3}, at::kCUDA), index, 0, {}, 2);
  }
  static Tensor good() { return at::tensor({0, 1, 1}).cuda(); }
  static Tensor bad() { return at::tensor({0, 7, 1}).cuda(); }
};

TEST_F(CudaFaults, SynchronizeThrowsOnce) {
  EXPECT_NO_THROW(sum_of_ones(bad()));
  EXPECT_TRUE(fails_with([] {}, {"scatter_sum", "index 7 at position 1"}));
  EXPECT_NO_THROW(synchronize());
  EXPECT_TRUE(holds(sum_of_ones(good()), {1, 2}));
}

TEST_F(CudaFaults, TheNextCallThrowsAndNamesTheFaultyOp) {
  const Tensor index = good();
  sum_of_ones(bad());
  c10::cuda::device_synchronize();
  bool returned = false;
  EXPECT_TRUE(fails_with(
      [&] {
        ops::index_to_indptr(index, 2);
        returned = true;
      },
      {"scatter_sum", "index 7"}));
  EXPECT_FALSE(returned);
  EXPECT_TRUE(holds(sum_of_ones(index), {1, 2}));
}

TEST_F(CudaFaults, WaitDuringCaptureAndArriveFromReplays) {
  const c10::cuda::CUDAStreamGuard side(c10::cuda::getStreamFromPool());
  const Tensor index = good();
  sum_of_ones(bad());
  c10::cuda::device_synchronize();
  at::cuda::CUDAGraph graph;
  graph.capture_begin();
  const Tensor sum = sum_of_ones(index);
  graph.capture_end();
  EXPECT_TRUE(fails_with([] {}, {"index 7"}));

  graph.replay();
  EXPECT_TRUE(holds(sum, {1, 2}));
  index.fill_(-4);
  EXPECT_TRUE(fails_with([&] { graph.replay(); }, {"scatter_sum", "index -4"}));
}
#endif

}  // namespace
}  // namespace offgrid::test
