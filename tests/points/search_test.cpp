// Sampling and searching against brute force, exactly, on both sides of each kernel's thresholds.
#include <c10/util/ScopeExit.h>

#if OFFGRID_CUDA
#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDAGuard.h>
#endif

#include "offgrid/io/point_cloud.h"
#include "offgrid/offgrid.h"

#include "points/plain.h"

namespace offgrid::test {
namespace {

enum class Shape : uint8_t { kSphere, kLattice, kDamaged };

// A lattice is all ties and duplicates. A damaged cloud has clumps, strays, NaN and infinities.
Tensor make_cloud(Shape shape, int64_t points) {
  const Tensor xyz = at::randn({points, 3});
  if (shape == Shape::kLattice) {
    return (xyz * 3).round() / 8;
  }
  const Tensor sphere = xyz / xyz.norm(2, 1, /*keepdim=*/true);
  if (shape == Shape::kDamaged && points > 0) {
    sphere.slice(0, 0, points / 3).mul_(1e-3);
    for (const double value : {kNan, kInf, -kInf, 1e7, -3e30}) {
      sphere.view(-1).index_fill_(0, at::randint(3 * points, {1 + points / 2000}, at::kLong),
                                  value);
    }
  }
  return sphere;
}

class PointSearch : public DeviceTest {
 protected:
  static void expect_same_sampling(const Tensor& xyz, const std::vector<int64_t>& sizes,
                                   const std::vector<int64_t>& npoint) {
    size_t cloud = 0;
    const Tensors expected = plain::each_cloud(
        xyz, at::tensor(sizes), {}, {}, 0, [&](const Tensor& points, const Tensor&) {
          return Tensors{plain::farthest(points, npoint[cloud++])};
        });
    EXPECT_TRUE(same(ops::stack_farthest_point_sample(xyz.to(device()), longs(sizes), npoint),
                     expected[0]));
  }

  // In the batch layout if there are no counts.
  static void expect_same_searches(const Tensor& xyz, const Tensor& xyz_cnt, const Tensor& centres,
                                   const Tensor& new_cnt, double radius, int64_t slots) {
    const auto on = [](const Tensor& tensor) { return tensor.to(device()); };
    const bool is_stack = xyz_cnt.defined();
    const ops::BallOptions options{.min_radius = slots % 2 == 0 ? 0 : radius / 2};
    const ops::Balls balls = is_stack
                                 ? ops::stack_ball_query(radius, slots, on(xyz), on(xyz_cnt),
                                                         on(centres), on(new_cnt), options)
                                 : ops::ball_query(radius, slots, on(xyz), on(centres), options);
    Tensors expected = plain::each_cloud(
        xyz, xyz_cnt, centres, new_cnt, -1, [&](const Tensor& points, const Tensor& queries) {
          return plain::balls(points, queries, radius, slots, options.min_radius);
        });
    EXPECT_TRUE(same(balls.idx, expected[0])) << "radius " << radius << ", slots " << slots;
    EXPECT_TRUE(same(balls.count, expected[1]));
    EXPECT_TRUE(same(balls.empty, expected[2]));

    const auto [dist2, idx] =
        is_stack ? ops::stack_knn(slots, on(xyz), on(xyz_cnt), on(centres), on(new_cnt))
                 : ops::knn(slots, on(xyz), on(centres));
    expected = plain::each_cloud(xyz, xyz_cnt, centres, new_cnt, 1,
                                 [&](const Tensor& points, const Tensor& queries) {
                                   return plain::nearest(points, queries, slots);
                                 });
    EXPECT_TRUE(close(dist2, expected[0], 0, 0)) << "k " << slots;
    EXPECT_TRUE(same(idx, expected[1])) << "k " << slots;
  }

  static void for_each_kind(const std::function<void(Shape, at::ScalarType)>& check) {
    for (const Shape shape : {Shape::kSphere, Shape::kLattice, Shape::kDamaged}) {
      for (const at::ScalarType dtype : {at::kFloat, at::kDouble}) {
        SCOPED_TRACE(c10::str("shape ", static_cast<int>(shape), " in ", dtype));
        check(shape, dtype);
      }
    }
  }
};

TEST_P(PointSearch, SamplesBatchesOfEverySize) {
  for_each_kind([](Shape shape, at::ScalarType dtype) {
    for (const int64_t points : {1, 33, 257, 513, 4096, 4097}) {
      const Tensor xyz = make_cloud(shape, 2 * points).view({2, points, 3}).to(dtype);
      const int64_t npoint = points > 1000 ? 150 : points + 2;
      const Tensor picks =
          ops::farthest_point_sample(xyz.to(device()), npoint, longs({0, points / 2}));
      EXPECT_TRUE(same(picks, at::stack({plain::farthest(xyz[0], npoint),
                                         plain::farthest(xyz[1], npoint, points / 2)})))
          << points;
    }
  });
}

// The small clouds here take the kernel for large ones, which thus runs until no point is left.
TEST_P(PointSearch, SamplesRaggedStacks) {
  for_each_kind([](Shape shape, at::ScalarType dtype) {
    expect_same_sampling(make_cloud(shape, 30'702).to(dtype), {701, 30'000, 0, 1},
                         {703, 200, 0, 2});
  });
  expect_same_sampling(make_cloud(Shape::kSphere, 9300), {100, 9000, 0, 0, 0, 0, 200},
                       {20, 300, 0, 0, 0, 0, 200});
  expect_same_sampling(make_cloud(Shape::kSphere, 140'077), {77, 140'000}, {5, 150});
  expect_same_sampling(make_cloud(Shape::kSphere, 1800), std::vector<int64_t>(600, 3),
                       std::vector<int64_t>(600, 2));
}

// Few enough rounds to run under a race checker.
TEST_P(PointSearch, SamplesALargeCloudBriefly) {
  expect_same_sampling(make_cloud(Shape::kSphere, 4500), {4500}, {14});
}

// The more clouds there are, the fewer blocks each gets.
TEST_P(PointSearch, SamplesLargeCloudsAmongManyOthers) {
  for (const size_t clouds : {20, 40, 100}) {
    std::vector<int64_t> sizes(clouds, 10);
    std::vector<int64_t> npoint(clouds, 3);
    sizes[7] = 5000;
    npoint[7] = 600;
    expect_same_sampling(make_cloud(Shape::kDamaged, 4990 + 10 * std::ssize(sizes)), sizes, npoint);
  }
}

TEST_P(PointSearch, SamplingAgainGivesAPrefix) {
  const Tensor xyz = make_cloud(Shape::kLattice, 900).unsqueeze(0).to(device());
  const Tensor ordered = xyz.index_select(1, ops::farthest_point_sample(xyz, 700)[0]);
  EXPECT_TRUE(same(ops::farthest_point_sample(ordered, 650)[0], at::arange(650, at::kInt)));
}

TEST_P(PointSearch, SearchesSmallClouds) {
  for_each_kind([](Shape shape, at::ScalarType dtype) {
    const Tensor xyz = make_cloud(shape, 700).to(dtype);
    const Tensor centres = at::cat({make_cloud(shape, 20), xyz.slice(0, 0, 6)}).to(dtype);
    for (const auto& [radius, slots] : {std::pair{0.25, 1}, {0.5, 32}, {0.75, 33}, {kInf, 200}}) {
      expect_same_searches(xyz.view({2, -1, 3}), {}, centres.view({2, -1, 3}), {}, radius, slots);
      expect_same_searches(xyz, at::tensor({2, 0, 665, 33, 0}), centres,
                           at::tensor({3, 2, 14, 7, 0}), radius, slots);
    }
  });
}

TEST_P(PointSearch, FillsBallsAcrossPartsOfAScan) {
  const Tensor xyz = make_cloud(Shape::kSphere, 6200).view({2, -1, 3});
  for (const double radius : {0.1, 0.25, 0.7}) {
    expect_same_searches(xyz, {}, xyz.slice(1, 0, 11), {}, radius, 40);
  }
}

TEST_P(PointSearch, SearchesLargeClouds) {
  for_each_kind([](Shape shape, at::ScalarType dtype) {
    const Tensor xyz = make_cloud(shape, 40'000).to(dtype);
    const Tensor centres = at::cat({make_cloud(shape, 30), xyz.slice(0, -10)}).to(dtype);
    for (const auto& [radius, slots] : {std::pair{0.02, 3}, {0.125, 64}, {0.25, 33}, {3.0, 171}}) {
      expect_same_searches(xyz, at::tensor({1030, 0, 2, 38'968}), centres,
                           at::tensor({9, 2, 3, 26}), radius, slots);
    }
  });
  expect_same_searches(make_cloud(Shape::kSphere, 70'000).view({2, -1, 3}), {},
                       make_cloud(Shape::kSphere, 60).view({2, -1, 3}), {}, 0.05, 16);
}

// CUDA orders points by buckets, except in clouds that are very large, or tiny on average.
TEST_P(PointSearch, SearchesCloudsThatBucketsDoNotSuit) {
  expect_same_searches(make_cloud(Shape::kDamaged, 270'000).unsqueeze(0), {},
                       make_cloud(Shape::kSphere, 12).unsqueeze(0), {}, 0.03, 16);
  std::vector<int64_t> sizes(100, 2);
  std::vector<int64_t> npoint(100, 1);
  sizes[40] = 9000;
  npoint[40] = 100;
  expect_same_sampling(make_cloud(Shape::kLattice, 9198), sizes, npoint);
}

// Each of these crowds the cells of the curve, or ties thousands of points.
TEST_P(PointSearch, SearchesCloudsOfDuplicatesAndOfSeveralScales) {
  const std::vector<void (*)(const Tensor&)> changes{
      [](const Tensor& xyz) { xyz.slice(0, xyz.size(0) / 2).zero_(); },
      [](const Tensor& xyz) { xyz.slice(0, 0, -40).fill_(0.125); },
      [](const Tensor& xyz) { xyz.slice(1, 1).zero_(); },
      [](const Tensor& xyz) { xyz.slice(0, 0, xyz.size(0), 2).add_(1e5); },
      [](const Tensor& xyz) { xyz.slice(0, 0, xyz.size(0), 3).fill_(kNan); }};
  const int64_t large = device().is_cuda() ? 300'000 : 3000;  // for the radix sort and the trunks
  for (size_t i = 0; i < changes.size(); ++i) {
    for (const auto& [points, dtype] : {std::pair<int64_t, at::ScalarType>{35'000, at::kFloat},
                                        {large, i % 2 == 0 ? at::kFloat : at::kDouble}}) {
      SCOPED_TRACE(c10::str("change ", i, " of ", points, " points"));
      const Tensor xyz = make_cloud(Shape::kSphere, points).to(dtype);
      changes[i](xyz);
      const Tensor centres =
          at::cat({xyz.slice(0, 0, 4), xyz.slice(0, -6), xyz.slice(0, -46, -40) + 0.01});
      for (const auto& [radius, slots] : {std::pair{0.03, 16}, {0.1, 41}, {0.002, 2}}) {
        expect_same_searches(xyz.unsqueeze(0), {}, centres.unsqueeze(0), {}, radius, slots);
      }
      expect_same_sampling(xyz, {points}, {100});
    }
  }
}

// CUDA gives each of these centres a thread, and takes the larger clouds in parts.
TEST_P(PointSearch, FindsThreeNeighboursOfManyCentres) {
  for_each_kind([](Shape shape, at::ScalarType dtype) {
    expect_same_searches(make_cloud(shape, 9000).to(dtype), at::tensor({4500, 2, 0, 70, 4428}),
                         make_cloud(shape, 17'000).to(dtype),
                         at::tensor({300, 5000, 5000, 6600, 100}), 0.1,
                         dtype == at::kFloat ? 3 : 2);
  });
}

TEST_P(PointSearch, GivesTheSameIndicesWithPortableKernels) {
  set_portable_kernels(true);
  const auto restore = c10::make_scope_exit([] { set_portable_kernels(false); });
  const Tensor xyz = make_cloud(Shape::kDamaged, 6000);
  expect_same_sampling(xyz, {6000}, {300});
  expect_same_searches(xyz.unsqueeze(0), {}, xyz.slice(0, -50).unsqueeze(0), {}, 0.25, 16);
}

// With this many centres, CUDA searches through a tree.
TEST_P(PointSearch, EqualsBruteForceOnAKittiScan) {
  const std::string data = environment("OFFGRID_DATA_DIR");
  if (data.empty()) {
    GTEST_SKIP() << "set OFFGRID_DATA_DIR to a folder with kitti/000008.bin";
  }
  const Tensor scan = io::read_point_cloud(data + "/kitti/000008.bin").xyz;
  const Tensor picks = plain::farthest(scan, 4096);
  EXPECT_TRUE(same(ops::farthest_point_sample(scan.unsqueeze(0).to(device()), 4096)[0], picks));
  const Tensor centres = scan.index({picks});
  expect_same_searches(scan.unsqueeze(0), {}, centres.unsqueeze(0), {}, 0.8, 32);
  expect_same_searches(centres.unsqueeze(0), {}, scan.unsqueeze(0), {}, 0.8, 3);
}

OFFGRID_ON_EACH_DEVICE(PointSearch);

#if OFFGRID_CUDA
class CudaPointSearch : public testing::Test {
 protected:
  void SetUp() override { require_device(at::kCUDA); }
};

// The op table's clouds are too small for a tree.
TEST_F(CudaPointSearch, CanBeCapturedWithATree) {
  const c10::cuda::CUDAStreamGuard side(c10::cuda::getStreamFromPool());
  const Tensor xyz = make_cloud(Shape::kSphere, 40'000).unsqueeze(0).cuda();
  const auto search = [&] {
    return ops::ball_query(0.05, 8, xyz,
                           xyz.index_select(1, ops::farthest_point_sample(xyz, 50)[0]))
        .idx;
  };
  const Tensor before = search();
  at::cuda::CUDAGraph graph;
  graph.capture_begin();
  const Tensor captured = search();
  graph.capture_end();
  xyz.copy_(make_cloud(Shape::kSphere, 40'000));
  graph.replay();
  EXPECT_TRUE(same(captured, search()));
  EXPECT_FALSE(same(captured, before));
}
#endif

}  // namespace
}  // namespace offgrid::test
