#include "support/reference_case.h"

#include <algorithm>
#include <utility>

namespace offgrid::test {
namespace {

Tensor as_pairs(const Tensor& tensor) {
  return tensor.defined() && tensor.is_complex() ? at::view_as_real(tensor) : tensor;
}

}  // namespace

ReferenceCase::ReferenceCase(io::TensorFile file, at::Device device)
    : file_(std::move(file)),
      device_(device),
      args_(nlohmann::json::parse(file_.metadata.at("args"))) {}

Tensor ReferenceCase::input(const std::string& name) {
  const Tensor tensor = file_.tensors.at("in." + name).to(device_).clone();
  return leaves_[name] = tensor.requires_grad_(file_.tensors.contains("grad." + name));
}

std::optional<Tensor> ReferenceCase::optional_input(const std::string& name) {
  return file_.tensors.contains("in." + name) ? std::optional(input(name)) : std::nullopt;
}

Names ReferenceCase::input_names() const {
  Names names;
  for (const auto& named : file_.tensors) {
    if (named.first.starts_with("in.")) {
      names.push_back(named.first.substr(3));
    }
  }
  return names;
}

void ReferenceCase::load(torch::nn::Module& module) {
  const at::NoGradGuard no_grad;
  module.to(device_);
  module.eval();
  auto state = module.named_parameters();
  state.update(module.named_buffers());
  for (const auto& item : state) {
    const Tensor& stored = file_.tensors.at("param." + item.key());
    ASSERT_EQ(as_pairs(item.value()).sizes(), stored.sizes()) << item.key();
    as_pairs(item.value()).copy_(stored);
    leaves_[item.key()] = item.value();
  }
  const auto is_state = [](const auto& named) { return named.first.starts_with("param."); };
  EXPECT_EQ(std::ranges::count_if(file_.tensors, is_state), state.size());
}

void ReferenceCase::check(const Outputs& outputs, const std::string& main) const {
  const double rtol = std::stod(file_.metadata.at("rtol"));
  const double atol = std::stod(file_.metadata.at("atol"));
  for (const auto& [name, output] : outputs) {
    const auto cotangent = file_.tensors.find(name == main ? "cotangent" : "cotangent_" + name);
    if (cotangent != file_.tensors.end() && output.requires_grad()) {
      const Tensor given = cotangent->second.to(device_);
      output.backward(name == main ? given : given * output.isfinite(), /*retain_graph=*/true);
    }
  }
  int checked = 0;
  for (const auto& [key, expected] : file_.tensors) {
    const std::string name = key.substr(key.find('.') + 1);
    if (key.starts_with("out.") || key.starts_with("grad.")) {
      const Tensor actual =
          key.starts_with("out.") ? outputs.at(name) : as_pairs(leaves_.at(name).grad());
      EXPECT_TRUE(close(actual, expected, rtol, atol)) << key;
      EXPECT_EQ(actual.dtype(), expected.dtype()) << key;
      ++checked;
    }
  }
  EXPECT_GT(checked, 0);
}

}  // namespace offgrid::test
