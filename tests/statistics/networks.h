// Small networks with every kind of batch statistics, each with a batch of its own.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include <torch/nn/module.h>

#include "offgrid/train/process_group.h"

#include "support/testing.h"

namespace offgrid::test {

constexpr int64_t kNormSamples = 5;

struct NormNetwork {
  std::string name;
  std::shared_ptr<torch::nn::Module> model;
  Tensor features;  // [kNormSamples, ..]
  // From the features of some samples to a result whose first axis has as many rows for each.
  std::function<Tensor(torch::nn::Module& model, const Tensor& features, train::Share samples)> run;
  bool has_second_derivative = true;
};

// The same at each call, with the models and the features in `dtype` on `device`.
std::vector<NormNetwork> norm_networks(at::Device device, at::ScalarType dtype);

}  // namespace offgrid::test
