// The op table's rows for sparse convolution and for pooling into voxels. Each sample builds its
// plan from its last input.
#include <ATen/core/dispatch/Dispatcher.h>

#include "offgrid/ops/serialize.h"

#include "support/samples.h"
#include "voxels/plain.h"

namespace offgrid::test {
namespace {

using Shape = std::vector<int64_t>;

// The tensors of a plan, from the op of that name.
c10::IValue plan_by_name(const std::string& name, c10::Stack stack) {
  c10::Dispatcher::singleton().findSchemaOrThrow(("offgrid::" + name).c_str(), "").callBoxed(stack);
  return stack.front();
}

// Without a window, the map is a submanifold one with a kernel of 3.
struct MapSetting {
  Shape shape;
  int64_t rows;
  std::optional<ops::Window> window;
  bool is_inverse = false;

  [[nodiscard]] ops::KernelMap map(const Tensor& indices) const {
    const ops::Sites sites = ops::Sites::enqueue(indices, shape, 2);
    const ops::KernelMap forward =
        window.has_value() ? sites.strided_map(*window) : sites.submanifold_map(3);
    return is_inverse ? forward.inverse() : forward;
  }

  [[nodiscard]] Tensor neighbours(const Tensor& indices) const {
    const Tensor forward = (window.has_value() ? plain::strided_map(indices, shape, *window)
                                               : plain::submanifold_map(indices, 3))
                               .neighbours;
    return is_inverse ? plain::inverse_neighbours(forward, rows) : forward;
  }

  [[nodiscard]] Keywords keywords(const Tensor& indices) const {
    if (!window.has_value()) {
      return {{"map", plan_by_name("submanifold_map", {indices, shape, 2, Shape{3}, Shape{1}})},
              {"inverse", is_inverse}};
    }
    return {{"map", plan_by_name("strided_map", {indices, shape, 2, window->kernel_size.values,
                                                 window->stride.values, window->padding.values,
                                                 window->dilation.values})},
            {"inverse", is_inverse}};
  }
};

Sample conv_sample(const char* label, const MapSetting& setting, int64_t in, int64_t out) {
  const Tensor indices = plain::random_sites(setting.rows, 2, setting.shape);
  const ops::KernelMap map = setting.map(indices);
  Shape sizes = map.kernel_size();
  sizes.insert(sizes.begin(), out);
  sizes.push_back(in);
  return {.label = label,
          .inputs = {normal({map.input().rows(), in}), normal(sizes) / 4, normal({out}), indices},
          .run =
              [=](const Tensors& x) {
                const ops::KernelMap own = setting.map(x[3]);
                return Tensors{ops::sparse_conv({x[0], own.input()}, x[1], x[2], own).features};
              },
          .reference = in_float64([=](const Tensors& x) {
            return Tensors{plain::sparse_conv(x[0], x[1], x[2], setting.neighbours(x[3]))};
          }),
          .keywords_from_inputs = [=](const Tensors& x) { return setting.keywords(x[3]); },
          .reads_size_from_data = setting.window.has_value()};
}

// No two values round alike, so that 16 bits have the same winners.
Tensor distinct_values(int64_t rows, int64_t channels) {
  return (at::rand({rows, channels}).argsort(0L).to(at::kDouble) - 10) / 8;
}

Sample max_pool_sample(const char* label, const MapSetting& setting) {
  return {.label = label,
          .inputs = {distinct_values(setting.rows, 3),
                     plain::random_sites(setting.rows, 2, setting.shape)},
          .run =
              [=](const Tensors& x) {
                const ops::KernelMap map = setting.map(x[1]);
                return Tensors{ops::sparse_max_pool({x[0], map.input()}, map).features};
              },
          .reference = in_float64([=](const Tensors& x) {
            return Tensors{plain::sparse_max_pool(x[0], setting.neighbours(x[1]))};
          }),
          .keywords_from_inputs = [=](const Tensors& x) { return setting.keywords(x[1]); },
          .reads_size_from_data = setting.window.has_value()};
}

// One cloud of integer points in [0, 4)^3. The grid drops those with an x of 3.
constexpr ops::VoxelGrid kCoarseGrid{{1, 2, 4}, {0, 0, 0, 3, 4, 4}};

Tensor one_count(const Tensor& cells) { return cells.new_full({1}, cells.size(0)); }

ops::Voxels coarse_voxels(const Tensor& cells) {
  return ops::dynamic_voxelize(cells.slice(1, 1).to(at::kFloat), one_count(cells), kCoarseGrid);
}

Keywords coarse_voxels_by_name(const Tensors& in) {
  return {{"voxels", plan_by_name("dynamic_voxelize",
                                  {in[1].slice(1, 1).to(at::kFloat), one_count(in[1]),
                                   at::ArrayRef<double>(kCoarseGrid.vsize_xyz).vec(),
                                   at::ArrayRef<double>(kCoarseGrid.coors_range_xyz).vec()})}};
}

// [6, points]: which points each of that grid's voxels has.
Tensor coarse_members(const Tensor& cells) {
  const Tensor x = cells.select(1, 1);
  return (cells.select(1, 2).floor_divide(2) * 3 + x == at::arange(6).unsqueeze(1)) & (x < 3);
}

Tensor all_cells() { return plain::random_sites(64, 1, {4, 4, 4}); }

Sample voxel_pool_sample(const std::string& reduce) {
  return {.label = reduce,
          .inputs = {distinct_values(64, 2), all_cells()},
          .run =
              [=](const Tensors& in) {
                return Tensors{ops::voxel_pool(in[0], coarse_voxels(in[1]), reduce)};
              },
          .reference = in_float64([=](const Tensors& in) {
            const Tensor members = coarse_members(in[1]).unsqueeze(2);
            return Tensors{reduce == "max" ? at::where(members, in[0], -kInf).amax(1)
                                           : (members * in[0]).sum(1) / members.sum(1)};
          }),
          .keywords = {{"reduce", reduce}},
          .keywords_from_inputs = coarse_voxels_by_name,
          .reads_size_from_data = true};
}

Sample cluster_sample() {
  return {.label = "clusters along a curve",
          .inputs = {normal({64, 2}), all_cells()},
          .run =
              [](const Tensors& in) {
                const ops::Clusters clusters = ops::serialized_clusters(
                    in[1], ops::serialize(in[1], {.curves = {"z", "hilbert"}}), 2);
                return Tensors{ops::voxel_pool(in[0], clusters, "sum")};
              },
          .reference = in_float64([](const Tensors& in) {
            const Tensor octants = (in[1].floor_divide(2) * at::tensor({0, 4, 2, 1})).sum(1);
            return Tensors{in[0].new_zeros({8, 2}).index_add(0, octants, in[0])};
          }),
          .callable_by_name = false,
          .reads_size_from_data = true};
}

Sample voxel_unpool_sample() {
  return {
      .label = "some points are dropped",
      .inputs = {normal({6, 3}), all_cells()},
      .run =
          [](const Tensors& in) { return Tensors{ops::voxel_unpool(in[0], coarse_voxels(in[1]))}; },
      .reference = in_float64([](const Tensors& in) {
        return Tensors{coarse_members(in[1]).t().to(at::kDouble).mm(in[0])};
      }),
      .keywords_from_inputs = coarse_voxels_by_name,
      .reads_size_from_data = true};
}

}  // namespace

std::vector<OpRow> voxel_rows() {
  const std::vector all{at::kHalf, at::kBFloat16, at::kFloat, at::kDouble};
  const ops::Window halving{.kernel_size = 3, .stride = 2, .padding = 1};
  const auto conv = [] { return conv_sample("submanifold", {{3, 4, 3}, 37}, 3, 2); };
  const auto pool = [=] { return max_pool_sample("strided", {{5, 4, 3}, 40, halving}); };
  const auto mean = [] { return voxel_pool_sample("mean"); };
  return {
      {.name = "sparse_conv",
       .dtypes = all,
       .samples =
           [=] {
             return std::vector{
                 conv(), conv_sample("a plane", {{5, 6}, 20}, 8, 3),
                 conv_sample("no sites", {{5, 6}, 0}, 2, 3),
                 conv_sample("strided", {{7, 6}, 30, halving}, 2, 8),
                 conv_sample("inverse", {{5, 4, 3}, 30, ops::Window{2, 2}, true}, 3, 2)};
           },
       .bad_inputs = {{{"features must be [sites, channels]"},
                       with_input(conv, 0, normal({36, 3}))},
                      {{"weight must be", "Cin = 3"}, with_input(conv, 1, normal({2, 3, 3, 3, 4}))},
                      {{"kernel_size [3, 3, 3]"}, with_input(conv, 1, normal({2, 27, 3}))},
                      {{"at least 1"}, with_input(conv, 1, normal({0, 3, 3, 3, 3}))},
                      {{"bias"}, with_input(conv, 2, normal({3}))}},
       .follows_autocast = true},
      {.name = "sparse_max_pool",
       .dtypes = all,
       .samples = [=] { return std::vector{pool(), max_pool_sample("submanifold", {{5, 6}, 25})}; },
       .bad_inputs = {{{"features must be [sites, channels]"}, with_input(pool, 0, normal({40}))}},
       .has_second_derivative = false},
      {.name = "voxel_pool",
       .dtypes = all,
       .samples = [=] { return std::vector{mean(), voxel_pool_sample("max"), cluster_sample()}; },
       .bad_inputs = {{{"a row for each of the 64 points"}, with_input(mean, 0, normal({6, 2}))}}},
      {.name = "voxel_unpool",
       .dtypes = all,
       .samples = [] { return std::vector{voxel_unpool_sample()}; },
       .bad_inputs = {{{"a row for each of the 6 voxels"},
                       with_input(voxel_unpool_sample, 0, normal({64, 3}))}}}};
}

}  // namespace offgrid::test
