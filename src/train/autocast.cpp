#include "offgrid/train/autocast.h"

#include <ATen/autocast_mode.h>

namespace offgrid::train {

AutocastGuard::AutocastGuard(c10::DeviceType device, std::optional<c10::ScalarType> dtype)
    : device_(device),
      was_enabled_(at::autocast::is_autocast_enabled(device)),
      earlier_dtype_(at::autocast::get_autocast_dtype(device)) {
  if (dtype.has_value()) {
    TORCH_CHECK(*dtype == at::kBFloat16 || *dtype == at::kHalf,
                "AutocastGuard: dtype must be BFloat16 or Half, but is ", *dtype);
    at::autocast::set_autocast_dtype(device, *dtype);
  }
  at::autocast::set_autocast_enabled(device, dtype.has_value());
  // The cache knows a weight by its address, whatever dtype an outer guard cast it to.
  at::autocast::clear_cache();
}

AutocastGuard::~AutocastGuard() {
  at::autocast::clear_cache();
  at::autocast::set_autocast_enabled(device_, was_enabled_);
  at::autocast::set_autocast_dtype(device_, earlier_dtype_);
}

}  // namespace offgrid::train
