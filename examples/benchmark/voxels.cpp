// The rows for sparse convolution, voxelisation and the voxel networks.
#include <memory>

#include <ATen/ATen.h>

#include "offgrid/models/point_transformer.h"
#include "offgrid/models/spunet.h"
#include "offgrid/ops/serialize.h"
#include "offgrid/train/autocast.h"

#include "benchmark/clouds.h"
#include "benchmark/rows.h"

namespace offgrid::bench {
namespace {

using at::Tensor;
using Inputs = std::vector<Tensor>;

// Four scans or rooms, and a grid that holds them. The CPU takes one.
struct Clouds {
  Clouds(const std::string& name, const Setting& setting, int64_t count = 4) {
    const bool is_lidar = name == "lidar";
    std::vector<Tensor> clouds;
    std::vector<int64_t> sizes;
    for (int64_t c = 0; c < (setting.device.is_cpu() ? 1 : count); ++c) {
      clouds.push_back(is_lidar ? scan(setting.scaled(1800 + 50 * c))
                                : room(setting.scaled(250'000)));
      sizes.push_back(clouds.back().size(0));
    }
    points = at::cat(clouds).to(setting.device);
    counts = at::tensor(sizes).to(setting.device);
    grid = is_lidar ? ops::VoxelGrid{{0.1, 0.1, 0.1}, {-80, -80, -80, 80, 80, 80}}
                    : ops::VoxelGrid{{0.04, 0.04, 0.04}, {-0.2, -0.2, -0.2, 7.4, 7.4, 7.4}};
  }

  // As (b, x, y, z), in that order.
  [[nodiscard]] Tensor sites() const {
    return ops::dynamic_voxelize(points.flip(1), counts, grid).indices;
  }
  [[nodiscard]] Tensor shuffled_sites() const {
    const Tensor sorted = sites();
    return sorted.index_select(0, at::randperm(sorted.size(0), counts.options()));
  }

  Tensor points;
  Tensor counts;
  ops::VoxelGrid grid{};
};

// For each offset, its input rows and its output rows.
using PairLists = std::vector<std::pair<Tensor, Tensor>>;

// By searching sorted keys, with no help from offgrid. The sites keep clear of the grid's edge.
PairLists plain_pairs(const Tensor& indices, int64_t side) {
  const Tensor keys =
      (indices *
       at::tensor({side * side * side, side * side, side, int64_t{1}}).to(indices.device()))
          .sum(1);
  PairLists pairs;
  for (int64_t j = 0; j < 27; ++j) {
    const Tensor wanted = keys + ((j / 9 - 1) * side + j / 3 % 3 - 1) * side + j % 3 - 1;
    const Tensor found = at::searchsorted(keys, wanted).clamp_max_(keys.numel() - 1);
    const Tensor outputs = (keys.index_select(0, found) == wanted).nonzero().squeeze(1);
    pairs.emplace_back(found.index_select(0, outputs), outputs);
  }
  return pairs;
}

// Gather, product and scatter. Its backward pass is written out, since autograd's would make a
// whole gradient of x for each offset.
struct PlainConvolution : torch::autograd::Function<PlainConvolution> {
  using Context = torch::autograd::AutogradContext;

  static Tensor forward(Context* context, const Tensor& x, const Tensor& weight,
                        const PairLists& pairs) {
    Tensor y = x.new_zeros({x.size(0), weight.size(0)});
    Inputs saved{x, weight};
    for (int64_t j = 0; j < std::ssize(pairs); ++j) {
      const auto& [inputs, outputs] = pairs[j];
      y.index_add_(0, outputs, x.index_select(0, inputs).mm(weight.select(1, j).t()));
      saved.insert(saved.end(), {inputs, outputs});
    }
    context->save_for_backward(saved);
    return y;
  }

  static Inputs backward(Context* context, const Inputs& grads) {
    const Inputs saved = context->get_saved_variables();
    const Tensor dx = at::zeros_like(saved[0]);
    Inputs of_offsets;
    for (int64_t j = 0; j < saved[1].size(1); ++j) {
      const Tensor& inputs = saved[2 + 2 * j];
      const Tensor dy = grads[0].index_select(0, saved[3 + 2 * j]);
      dx.index_add_(0, inputs, dy.mm(saved[1].select(1, j)));
      of_offsets.push_back(dy.t().mm(saved[0].index_select(0, inputs)));
    }
    return {dx, at::stack(of_offsets, 1), Tensor()};
  }
};

Contest submanifold(const std::string& name, int64_t channels, bool builds_map,
                    const Setting& setting, at::ScalarType gpu_dtype = at::kHalf) {
  const Clouds clouds(name, setting);
  const Tensor indices = clouds.sites();
  const int64_t side = clouds.grid.spatial_shape().front();
  const auto new_sites = [=, batch = clouds.counts.numel()] {
    return ops::Sites(indices, {side, side, side}, batch);
  };
  const ops::Sites sites = new_sites();
  const PairLists pairs = plain_pairs(indices, side);
  channels = setting.off(channels);
  const auto options =
      at::device(setting.device).dtype(setting.device.is_cpu() ? at::kFloat : gpu_dtype);
  const Tensor x = at::randn({indices.size(0), channels}, options);
  double flops = 0;
  for (const auto& offset : pairs) {
    flops += 2 * static_cast<double>(offset.first.numel() * channels * channels);
  }
  return {
      .inputs = {x, at::randn({channels, 3, 3, 3, channels}, options) / std::sqrt(27 * channels)},
      .ours =
          [=](const Inputs& in) {
            const ops::Sites own = builds_map ? new_sites() : sites;
            return ops::sparse_conv({in[0], own}, in[1], std::nullopt, own.submanifold_map(3))
                .features;
          },
      .rivals = {{"gather, mm, index_add",
                  [=](const Inputs& in) {
                    return PlainConvolution::apply(in[0], in[1].flatten(1, 3),
                                                   builds_map ? plain_pairs(indices, side) : pairs);
                  }}},
      .forward_bytes = 2 * bytes_of({x}),
      .train_bytes = 5 * bytes_of({x}),
      .forward_flops = flops,
      .train_flops = 3 * flops};
}

Contest voxel_pooling(const std::string& name, const std::string& reduce, int64_t channels,
                      const Setting& setting) {
  const Clouds clouds(name, setting);
  const Tensor x = at::randn({clouds.points.size(0), setting.off(channels)}, setting.device);
  const int64_t side = clouds.grid.spatial_shape().front();
  const Tensor steps = at::tensor({int64_t{1}, side, side * side}).to(setting.device);
  const Tensor firsts = at::repeat_interleave(clouds.counts) * side * side * side;
  const Tensor size = at::full({1}, clouds.grid.vsize_xyz[0], x.options());
  const Computation plain = [=](const Inputs& in) {
    const Tensor cells =
        ((clouds.points - clouds.grid.coors_range_xyz[0]) / size).floor_().to(at::kLong);
    const auto [keys, ids] =
        at::_unique((cells * steps).sum(1) + firsts, /*sorted=*/true, /*return_inverse=*/true);
    return in[0]
        .new_zeros({keys.numel(), in[0].size(1)})
        .scatter_reduce(0, ids.unsqueeze(1).expand_as(in[0]), in[0],
                        reduce == "max" ? "amax" : reduce, /*include_self=*/false);
  };
  return {.inputs = {x},
          .ours =
              [=](const Inputs& in) {
                return ops::voxel_pool(
                    in[0], ops::dynamic_voxelize(clouds.points, clouds.counts, clouds.grid),
                    reduce);
              },
          .rivals = {{"unique, scatter_reduce", plain}},
          .forward_bytes = bytes_of({x, clouds.points}),
          .train_bytes = bytes_of({x, x, clouds.points}),
          .has_ties = reduce == "max"};
}

// Bit by bit, as the definition has it.
Tensor plain_code(const Tensor& indices, const std::string& curve, int64_t depth) {
  std::vector<Tensor> c = indices.slice(1, 1).to(at::kLong).unbind(1);
  if (curve.ends_with("-trans")) {
    std::swap(c[0], c[1]);
  }
  const bool is_hilbert = curve.starts_with("hilbert");
  for (int64_t i = is_hilbert ? depth - 1 : 0; i > 0; --i) {
    const int64_t low = (int64_t{1} << i) - 1;
    for (Tensor& coordinate : c) {
      const Tensor is_set = (coordinate & (low + 1)) != 0;
      const Tensor exchanged = ((c[0] ^ coordinate) & low).masked_fill_(is_set, 0);
      coordinate = coordinate ^ exchanged;
      c[0] = c[0] ^ exchanged.masked_fill(is_set, low);
    }
  }
  Tensor code = indices.select(1, 0).to(at::kLong);
  Tensor bit = at::zeros_like(code);
  for (int64_t i = 3 * depth - 1; i >= 0; --i) {
    const Tensor own = c[2 - i % 3].bitwise_right_shift(i / 3) & 1;
    bit = is_hilbert ? bit ^ own : own;
    code = 2 * code + bit;
  }
  return code;
}

Contest serialisation(const Setting& setting) {
  const Tensor indices = Clouds("lidar", setting).shuffled_sites();
  const Computation plain = [=](const Inputs&) {
    const auto depth =
        static_cast<int64_t>(std::bit_width(indices.slice(1, 1).max().item<int>() + 1U));
    Inputs codes;
    for (const std::string& curve : ops::SerializeOptions().curves) {
      codes.push_back(plain_code(indices, curve, depth));
    }
    const Tensor order = at::stack(codes).argsort(/*dim=*/-1L);
    return at::empty_like(order).scatter_(
        1, order, at::arange(order.size(1), order.options()).expand_as(order));
  };
  return {.ours = [=](const Inputs&) { return ops::serialize(indices).inverse; },
          .rivals = {{"bitwise ops, argsort", plain}}};
}

// The one input is the factor of the loss, and the network trains if that wants a gradient. It is
// checked in eval mode, against itself in float32.
template <class Network>
Contest network(const Network& model, const Setting& setting) {
  constexpr int64_t kClasses = 20;
  model.ptr()->to(setting.device);
  const Tensor indices = Clouds("rooms", setting, 1).shuffled_sites();
  const Tensor features = at::randn({indices.size(0), 6}, setting.device);
  const Tensor labels =
      at::randint(kClasses, {indices.size(0)}, at::device(setting.device).dtype(at::kLong));
  const auto logits = [=](bool in_16_bits) {
    const train::AutocastGuard autocast(
        setting.device.type(),
        in_16_bits && setting.device.is_cuda() ? std::optional(at::kHalf) : std::nullopt);
    return model.ptr()->forward(features, indices).to(at::kFloat);
  };
  const auto set_mode = [=](bool trains) {
    if (model->is_training() != trains) {
      model.ptr()->train(trains);
    }
  };
  return {.inputs = {at::full({}, 1024.0F, setting.device)},
          .parameters = model->parameters(),
          .ours =
              [=](const Inputs& in) {
                const bool trains = in[0].requires_grad();
                const at::AutoGradMode mode(trains);
                set_mode(trains);
                return trains ? in[0] * at::cross_entropy_loss(logits(true), labels, {},
                                                               at::Reduction::None)
                                            .mean()
                              : logits(true).select(0, 0).select(0, 0);
              },
          .checked_instead =
              [=] {
                set_mode(false);
                return Contest{.parameters = model->parameters(),
                               .ours = [=](const Inputs&) { return logits(true); },
                               .reference = [=](const Inputs&) { return logits(false); },
                               .rounds_to_16_bits = true};
              }};
}

}  // namespace

std::vector<Row> voxel_rows() {
  std::vector<Row> rows;
  const auto add = [&](const std::string& workload, const char* op, const char* dtype,
                       const std::function<Contest(const Setting&)>& prepare) {
    rows.push_back({"voxels", workload, op, dtype, prepare});
  };
  for (const std::string name : {"lidar", "rooms"}) {
    for (const int64_t channels : {32, 64, 128}) {
      add(c10::str("subm_", name, "_c", channels), "subm_conv", "fp16",
          [=](const Setting& setting) {
            return submanifold(name, channels, /*builds_map=*/false, setting);
          });
    }
    add(c10::str("subm_", name, "_c32_with_map"), "subm_conv", "fp16", [=](const Setting& setting) {
      return submanifold(name, 32, /*builds_map=*/true, setting);
    });
  }
  add("voxel_mean_lidar_c4", "voxel_pool", "fp32",
      [](const Setting& s) { return voxel_pooling("lidar", "mean", 4, s); });
  add("voxel_amax_lidar_c64", "voxel_pool", "fp32",
      [](const Setting& s) { return voxel_pooling("lidar", "max", 64, s); });
  add("voxel_mean_rooms_c32", "voxel_pool", "fp32",
      [](const Setting& s) { return voxel_pooling("rooms", "mean", 32, s); });
  add("serialise_4orders_lidar", "serialize", "int64", serialisation);
  add("spunet", "network", "fp16", [](const Setting& s) {
    return network(models::SpUNet(models::SpUNetConfig{.in_channels = 6, .num_classes = 20}), s);
  });
  add("ptv3", "network", "fp16",
      [](const Setting& s) { return network(models::PointTransformerSegmenter(20), s); });
  return hiding_launches(std::move(rows));
}

Contest draw_voxels(Dice& dice) {
  const std::string op =
      dice.op({"subm_conv", "subm_conv", "subm_conv_with_map", "voxel_mean", "voxel_max"});
  const auto name = dice.named<std::string>("", {"lidar", "rooms"});
  const int64_t channels = dice.width("c", 3, 192);
  const Setting setting{dice.device, static_cast<double>(dice.size("permille", 4, 250)) / 1000};
  if (op.starts_with("voxel_")) {
    return voxel_pooling(name, op.substr(op.find('_') + 1), channels, setting);
  }
  return submanifold(name, channels, op.ends_with("map"), setting,
                     dice.dtype({at::kHalf, at::kFloat}));
}

}  // namespace offgrid::bench
