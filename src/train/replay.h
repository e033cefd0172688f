// What a function reads besides its arguments, so that it can be run again to the same effect.
#pragma once

#include <functional>
#include <optional>
#include <utility>
#include <vector>

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

namespace offgrid::train {

class Replay {
 public:
  // Runs `body`, and notes the random states, autocast's settings and the tensors that it changes.
  static Replay record(const std::function<void()>& body);

  // Runs `body` with all those as they were before the first run, and then puts them back.
  void run(const std::function<void()>& body) const;

 private:
  struct AutocastState {
    c10::DeviceType device;
    bool is_enabled;
    at::ScalarType dtype;
  };

  // The same things, with the values that they have now.
  [[nodiscard]] Replay current() const;
  void restore() const;

  std::vector<std::pair<at::Generator, at::Tensor>> random_states_;
  std::vector<AutocastState> autocast_;
  std::vector<std::pair<at::Tensor, at::Tensor>> changed_;  // with a copy of its values
};

}  // namespace offgrid::train
