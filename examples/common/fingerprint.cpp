#include "common/fingerprint.h"

#include <algorithm>
#include <cstring>

#include <c10/util/StringUtil.h>
#include <c10/util/hash.h>

namespace offgrid::examples {

void Fingerprint::mix(uint64_t word) { state_ = c10::twang_mix64(state_ ^ word); }

Fingerprint& Fingerprint::add(const at::Tensor& tensor) {
  if (!tensor.defined()) {
    return add(std::string_view());
  }
  for (const int64_t size : tensor.sizes()) {
    mix(size);
  }
  const at::Tensor dense = tensor.cpu().contiguous();
  return add(std::string_view(static_cast<const char*>(dense.const_data_ptr()), dense.nbytes()));
}

Fingerprint& Fingerprint::add(std::string_view bytes) {
  mix(bytes.size());
  for (size_t first = 0; first < bytes.size(); first += sizeof state_) {
    uint64_t word = 0;
    std::memcpy(&word, &bytes[first], std::min(sizeof word, bytes.size() - first));
    mix(word);
  }
  return *this;
}

std::string Fingerprint::text() const { return c10::str(std::hex, state_); }

}  // namespace offgrid::examples
