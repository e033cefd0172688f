// One file of another library's outputs, as an op's adapter sees it.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>

#include <nlohmann/json.hpp>
#include <torch/nn/module.h>

#include "offgrid/io/safetensors.h"

#include "support/testing.h"

namespace offgrid::test {

class ReferenceCase {
 public:
  // Results by name: "out" is held against "out.out".
  using Outputs = std::map<std::string, Tensor>;

  ReferenceCase(io::TensorFile file, at::Device device);

  // "in.NAME" on the device. It needs a gradient if the file has "grad.NAME".
  Tensor input(const std::string& name);
  std::optional<Tensor> optional_input(const std::string& name);
  [[nodiscard]] Names input_names() const;
  [[nodiscard]] at::Device device() const { return device_; }

  template <class T>
  [[nodiscard]] T arg(const std::string& name) const {
    return args_.at(name).get<T>();
  }
  template <class T>
  [[nodiscard]] std::optional<T> optional_arg(const std::string& name) const {
    return args_.contains(name) && !args_[name].is_null() ? std::optional(arg<T>(name))
                                                          : std::nullopt;
  }

  // Moves the module to the device in eval mode. Its state must be exactly the file's "param.*",
  // where a complex tensor has a last axis of 2.
  void load(torch::nn::Module& module);

  // Checks every "out.*" and "grad.*" in the file. "cotangent" belongs to the `main` output, and
  // "cotangent_NAME" to the finite values of that one.
  void check(const Outputs& outputs, const std::string& main) const;

 private:
  io::TensorFile file_;
  at::Device device_;
  nlohmann::json args_;
  std::map<std::string, Tensor> leaves_;
};

// A family's adapters, by the `op` in a file's metadata.
struct ReferenceFamily {
  std::string main_output;
  std::map<std::string, std::function<ReferenceCase::Outputs(ReferenceCase&)>> ops;
  std::set<std::string> need_data;  // the ops that read a file under OFFGRID_DATA_DIR
};

ReferenceFamily scatter_reference();
ReferenceFamily points_reference();
ReferenceFamily voxels_reference();
ReferenceFamily sphere_reference();
ReferenceFamily attention_reference();
ReferenceFamily decoder_reference();
ReferenceFamily geometry_reference();
ReferenceFamily weather_reference();

}  // namespace offgrid::test
