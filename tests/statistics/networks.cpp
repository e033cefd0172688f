#include "statistics/networks.h"

#include <torch/nn/modules.h>

#include "offgrid/models/point_transformer.h"
#include "offgrid/models/pointnext.h"
#include "offgrid/models/spunet.h"
#include "offgrid/nn/batch_norm.h"
#include "offgrid/nn/edge_conv.h"
#include "offgrid/nn/module_tree.h"
#include "offgrid/nn/points.h"

namespace offgrid::test {
namespace {

using torch::nn::BatchNormOptions;
using torch::nn::Linear;
using torch::nn::Module;
using torch::nn::ModuleList;
using torch::nn::Sequential;
using train::Share;

// Samples differ in their mean and spread, so that local statistics are far from the right ones.
Tensor unlike_samples(at::IntArrayRef sizes) {
  const Tensor number = at::arange(kNormSamples, at::kFloat);
  std::vector<int64_t> shape = sizes.vec();
  shape.push_back(kNormSamples);
  return (at::randn(shape) * (0.5 + 0.2 * number) + 0.3 * number).movedim(-1, 0).contiguous();
}

Tensor rows_for(const Tensor& all, Share samples, const Tensor& like) {
  return all.slice(0, samples.begin, samples.end).to(like.device());
}

// A sample is one row, so a share may have a single value for each channel.
NormNetwork dense_network() {
  const Sequential model(
      Linear(3, 6), nn::SyncBatchNorm(BatchNormOptions(6).momentum(std::nullopt)),
      torch::nn::Tanh(), Linear(6, 4),
      nn::SyncBatchNorm(BatchNormOptions(4).affine(false).track_running_stats(false)),
      nn::SharedMlp(nn::SharedMlpOptions({4, 8}).activations({ops::Activation::leaky_relu(0.2)})));
  return {"dense", model.ptr(), unlike_samples({3}),
          [](Module& self, const Tensor& x, Share) { return self.as<Sequential>()->forward(x); }};
}

NormNetwork image_network() {
  return {"images", nn::SyncBatchNorm(3).ptr(), unlike_samples({3, 4, 5}),
          [](Module& self, const Tensor& x, Share) {
            return self.as<nn::SyncBatchNorm>()->forward(x).view({x.size(0), 60});
          }};
}

// Both pools, narrow and wide features, widths that need padding, and a frozen BatchNorm.
NormNetwork point_network() {
  using Options = nn::SetAbstractionOptions;
  const nn::SetAbstraction first(Options(6, {{0.4, 8, {2, 5, 12}}, {0.7, 12, {2, 8}}}));
  first->mlps[1]->norms[0]->options.momentum(std::nullopt);
  const ModuleList model(
      first, nn::SetAbstraction(Options(3, {{0.8, 4, {20, 7, 34}}}).pool(ops::SlotPool::kMean)),
      nn::FeaturePropagation(nn::SharedMlpOptions({34 + 2, 9, 6, 4})),
      nn::SetAbstraction(Options::global({4, 8})));
  nn::module_at<nn::SharedMlp>(*model, "2.mlp").norms[1]->eval();
  const Tensor clouds = at::rand({kNormSamples, 16, 3});
  return {"points", model.ptr(), unlike_samples({2, 16}),
          [=](Module& self, const Tensor& x, Share samples) {
            const auto level = [&](const char* name) -> auto& {
              return nn::module_at<nn::SetAbstraction>(self, name);
            };
            const Tensor xyz = rows_for(clouds, samples, x);
            const auto [centres, y] = level("0").forward(xyz, x);
            const auto [fewer, coarse] = level("1").forward(centres, y);
            const Tensor fine =
                nn::module_at<nn::FeaturePropagation>(self, "2").forward(xyz, fewer, x, coarse);
            return at::cat({fine.flatten(1), std::get<1>(level("3").forward(xyz, fine)).flatten(1)},
                           1);
          }};
}

NormNetwork pointnext_network() {
  const models::PointNext model(models::PointNextConfig{.in_channels = 2,
                                                        .num_classes = 3,
                                                        .width = 4,
                                                        .blocks = {1, 2},
                                                        .strides = {1, 4},
                                                        .radius = 0.5,
                                                        .nsample = 4,
                                                        .expansion = 2,
                                                        .dropout = 0});
  const Tensor clouds = at::rand({kNormSamples, 16, 3});
  return {"PointNeXt", model.ptr(), unlike_samples({2, 16}),
          [=](Module& self, const Tensor& x, Share samples) {
            return self.as<models::PointNext>()->forward(rows_for(clouds, samples, x), x);
          }};
}

template <class Holder>
NormNetwork voxel_network(const std::string& name, const Holder& model) {
  constexpr int64_t kSites = 14;
  const Tensor cells = at::rand({kNormSamples, 64}).argsort(int64_t{1}).slice(1, 0, kSites);
  const Tensor places =
      at::stack({cells.div(16, "floor"), cells.div(4, "floor") % 4, cells % 4}, 2);
  return {.name = name,
          .model = model.ptr(),
          .features = unlike_samples({kSites, 2}),
          .run =
              [=](Module& self, const Tensor& x, Share samples) {
                const Tensor own = rows_for(places, samples, x);
                const Tensor cloud = at::arange(samples.size(), own.options()).view({-1, 1, 1});
                const Tensor indices = at::cat({cloud.expand({-1, kSites, 1}), own}, 2);
                return self.as<Holder>()->forward(x.flatten(0, 1),
                                                  indices.flatten(0, 1).to(at::kInt));
              },
          .has_second_derivative = false};
}

// The first layer works on the nodes' rows alone, and the second has a row for each edge.
NormNetwork edge_network() {
  constexpr int64_t kNodes = 6;
  const ModuleList model(
      nn::EdgeConv(Sequential(Linear(6, 5), nn::SyncBatchNorm(5), torch::nn::LeakyReLU())),
      nn::EdgeConv(Sequential(Linear(10, 4), nn::SyncBatchNorm(4), torch::nn::Tanh()), "mean"));
  const Tensor ends = at::randint(kNodes, {kNormSamples, 2, 11}, at::kLong);
  return {"EdgeConv", model.ptr(), unlike_samples({kNodes, 3}),
          [=](Module& self, const Tensor& x, Share samples) {
            const Tensor own = rows_for(ends, samples, x);
            const Tensor first =
                kNodes * at::arange(samples.size(), own.options()).view({-1, 1, 1});
            const Tensor edges = (own + first).transpose(0, 1).flatten(1);
            const Tensor y = nn::module_at<nn::EdgeConv>(self, "0").forward(x.flatten(0, 1), edges);
            return nn::module_at<nn::EdgeConv>(self, "1").forward(y, edges);
          }};
}

}  // namespace

std::vector<NormNetwork> norm_networks(at::Device device, at::ScalarType dtype) {
  at::manual_seed(0);
  const models::SpUNetConfig unet{
      .in_channels = 2, .num_classes = 8, .base_channels = 4, .channels = {8, 4}, .layers = {1, 1}};
  const models::PointTransformerV3Config transformer{.in_channels = 2,
                                                     .stride = {2},
                                                     .enc_depths = {1, 1},
                                                     .enc_channels = {16, 16},
                                                     .enc_num_head = {1, 1},
                                                     .enc_patch_size = {16, 16},
                                                     .dec_depths = {1},
                                                     .dec_channels = {16},
                                                     .dec_num_head = {1},
                                                     .dec_patch_size = {16},
                                                     .drop_path = 0,
                                                     .shuffle_orders = false,
                                                     .depth = 3};
  std::vector<NormNetwork> all{dense_network(),
                               image_network(),
                               point_network(),
                               pointnext_network(),
                               voxel_network("SpUNet", models::SpUNet(unet)),
                               voxel_network("PTv3", models::PointTransformerV3(transformer)),
                               edge_network()};
  for (NormNetwork& network : all) {
    // In float32 the counts of batches stay integers, which the kernels then update.
    dtype == at::kFloat ? network.model->to(device) : network.model->to(device, dtype);
    network.features = network.features.to(device, dtype);
  }
  return all;
}

}  // namespace offgrid::test
