// Both networks sample once. The first level's centres are in the order that they were picked, so
// sampling them again would only give their first few.
#include "offgrid/nn/pointnet2.h"

#include <ATen/ops/full_like.h>
#include <torch/nn/modules/dropout.h>
#include <torch/nn/modules/linear.h>

namespace offgrid::nn {
namespace {

using at::Tensor;
using Scales = std::vector<SetAbstractionOptions::Scale>;

torch::nn::Sequential make_head(const std::vector<int64_t>& widths, double dropout,
                                int64_t classes) {
  TORCH_CHECK(classes > 0, "PointNet2: classes must be positive, but is ", classes);
  torch::nn::Sequential head;
  for (size_t i = 1; i < widths.size(); ++i) {
    head->push_back(SharedMlp(SharedMlpOptions({widths[i - 1], widths[i]})));
    head->push_back(torch::nn::Dropout(dropout));
  }
  head->push_back(torch::nn::Linear(widths.back(), classes));
  return head;
}

// Every cloud has the same number of centres, so the levels after the first run as a batch.
std::tuple<Tensor, Tensor> abstract_to_batch(const SetAbstraction& level, const Tensor& xyz,
                                             const Tensor& xyz_cnt, const Tensor& features) {
  const auto [centres, y] = level.ptr()->forward_stacked(xyz, xyz_cnt, {}, {}, features);
  const std::vector<int64_t> sizes{xyz_cnt.numel(), level->options.npoint()};
  return {centres.unflatten(0, sizes), y.unflatten(0, sizes).transpose(1, 2)};
}

std::tuple<Tensor, Tensor> abstract_again(const SetAbstraction& level, const Tensor& centres,
                                          const Tensor& features) {
  return level.ptr()->forward(centres, features,
                              centres.slice(1, 0, level->options.npoint()).contiguous());
}

}  // namespace

PointNet2ClassifierImpl::PointNet2ClassifierImpl(const PointNet2ClassifierOptions& options_)
    : options(options_) {
  PointNet2ClassifierImpl::reset();
}

void PointNet2ClassifierImpl::reset() {
  const bool is_multi = options.multi_scale();
  int64_t in = options.in_channels();
  levels = {};
  const auto add = [&](const SetAbstractionOptions& level) {
    levels.push_back(SetAbstraction(level));
    in = levels[levels.size() - 1]->out_channels();
  };
  add({512, is_multi ? Scales{{0.1, 16, {in, 32, 32, 64}},
                              {0.2, 32, {in, 64, 64, 128}},
                              {0.4, 128, {in, 64, 96, 128}}}
                     : Scales{{0.2, 32, {in, 64, 64, 128}}}});
  add({128, is_multi ? Scales{{0.2, 32, {in, 64, 64, 128}},
                              {0.4, 64, {in, 128, 128, 256}},
                              {0.8, 128, {in, 128, 128, 256}}}
                     : Scales{{0.4, 64, {in, 128, 128, 256}}}});
  add(SetAbstractionOptions::global({in, 256, 512, 1024}));
  register_module("levels", levels.list);
  head = register_module(
      "head", make_head({1024, 512, 256}, options.dropout().value_or(is_multi ? 0.6 : 0.5),
                        options.classes()));
}

Tensor PointNet2ClassifierImpl::classify(const Tensor& centres, const Tensor& features) {
  const auto [fewer, y] = abstract_again(levels[1], centres, features);
  return head->forward(std::get<1>(levels[2](fewer, y)).squeeze(2));
}

Tensor PointNet2ClassifierImpl::forward(const Tensor& xyz, const Tensor& features) {
  const auto [centres, y] = levels[0](xyz, features);
  return classify(centres, y);
}

Tensor PointNet2ClassifierImpl::forward_stacked(const Tensor& xyz, const Tensor& xyz_cnt,
                                                const Tensor& features) {
  const auto [centres, y] = abstract_to_batch(levels[0], xyz, xyz_cnt, features);
  return classify(centres, y);
}

void PointNet2ClassifierImpl::pretty_print(std::ostream& stream) const {
  stream << std::boolalpha << "offgrid::nn::PointNet2Classifier(classes=" << options.classes()
         << ", in_channels=" << options.in_channels() << ", multi_scale=" << options.multi_scale()
         << ")";
}

PointNet2SegmenterImpl::PointNet2SegmenterImpl(const PointNet2SegmenterOptions& options_)
    : options(options_) {
  PointNet2SegmenterImpl::reset();
}

void PointNet2SegmenterImpl::reset() {
  const int64_t in = options.in_channels();
  levels = {};
  ups = {};
  const auto add = [&](int64_t npoint, double radius, const std::vector<int64_t>& down,
                       const std::vector<int64_t>& up) {
    levels.push_back(SetAbstraction(SetAbstractionOptions(npoint, {{radius, 32, down}})));
    ups.push_back(FeaturePropagation(SharedMlpOptions(up)));
  };
  add(1024, 0.1, {in, 32, 32, 64}, {128 + in, 128, 128, 128});
  add(256, 0.2, {64, 64, 64, 128}, {256 + 64, 256, 128});
  add(64, 0.4, {128, 128, 128, 256}, {256 + 128, 256, 256});
  add(16, 0.8, {256, 256, 256, 512}, {512 + 256, 256, 256});
  register_module("levels", levels.list);
  register_module("ups", ups.list);
  head = register_module("head", make_head({128, 128}, options.dropout(), options.classes()));
}

// Takes the first level's features down through the others, and back up.
Tensor PointNet2SegmenterImpl::refine(const Tensor& centres, const Tensor& features) {
  std::vector<std::tuple<Tensor, Tensor>> outputs{{centres, features}};
  for (size_t i = 1; i < levels.size(); ++i) {
    outputs.push_back(
        abstract_again(levels[i], std::get<0>(outputs.back()), std::get<1>(outputs.back())));
  }
  Tensor y = std::get<1>(outputs.back());
  for (size_t i = levels.size() - 1; i > 0; --i) {
    const auto& [finer, skip] = outputs[i - 1];
    y = ups[i](finer, std::get<0>(outputs[i]), skip, y);
  }
  return y;
}

Tensor PointNet2SegmenterImpl::forward(const Tensor& xyz, const Tensor& features) {
  const auto [centres, y] = levels[0](xyz, features);
  const Tensor rows =
      ups[0](xyz, centres, features, refine(centres, y)).transpose(1, 2).flatten(0, 1);
  return head->forward(rows).unflatten(0, {xyz.size(0), xyz.size(1)}).transpose(1, 2).contiguous();
}

Tensor PointNet2SegmenterImpl::forward_stacked(const Tensor& xyz, const Tensor& xyz_cnt,
                                               const Tensor& features) {
  const auto [centres, y] = abstract_to_batch(levels[0], xyz, xyz_cnt, features);
  return head->forward(ups[0]->forward_stacked(xyz, xyz_cnt, centres.flatten(0, 1),
                                               at::full_like(xyz_cnt, centres.size(1)), features,
                                               refine(centres, y).transpose(1, 2).flatten(0, 1)));
}

void PointNet2SegmenterImpl::pretty_print(std::ostream& stream) const {
  stream << "offgrid::nn::PointNet2Segmenter(classes=" << options.classes()
         << ", in_channels=" << options.in_channels() << ")";
}

}  // namespace offgrid::nn
