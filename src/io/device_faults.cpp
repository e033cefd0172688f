#include "io/device_faults.h"

#include <ATen/core/dispatch/Dispatcher.h>

namespace offgrid::io {

void raise_device_fault(std::optional<uint64_t> thread) {
  if (const auto op =
          c10::Dispatcher::singleton().findSchema({"offgrid_runtime::raise_fault", ""})) {
    op->typed<void(std::optional<int64_t>)>().call(thread);
  }
}

}  // namespace offgrid::io
