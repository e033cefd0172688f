// A short name for the content of a data set, wherever its files lie.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include <ATen/core/Tensor.h>

namespace offgrid::examples {

// A 64-bit hash, which guards against mistakes and not against forgery. Feed it values as they were
// read: the results of floating-point arithmetic differ between machines.
class Fingerprint {
 public:
  // The shape and the bytes. An undefined tensor counts too.
  Fingerprint& add(const at::Tensor& tensor);
  Fingerprint& add(std::string_view bytes);

  [[nodiscard]] std::string text() const;

 private:
  void mix(uint64_t word);

  uint64_t state_ = 0;
};

}  // namespace offgrid::examples
