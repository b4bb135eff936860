#pragma once

#include <ATen/autocast_mode.h>

namespace tensordict::detail {

/// Runs matrix products in bfloat16 for as long as it lives. The weights stay float32.
class Autocast {
 public:
  Autocast(at::DeviceType device, bool on)
      : device_(device),
        was_on_(at::autocast::is_autocast_enabled(device)),
        old_dtype_(at::autocast::get_autocast_dtype(device)) {
    at::autocast::set_autocast_enabled(device, on);
    at::autocast::set_autocast_dtype(device, at::kBFloat16);
  }
  Autocast(const Autocast&) = delete;
  Autocast& operator=(const Autocast&) = delete;
  ~Autocast() {
    at::autocast::clear_cache();
    at::autocast::set_autocast_enabled(device_, was_on_);
    at::autocast::set_autocast_dtype(device_, old_dtype_);
  }

 private:
  at::DeviceType device_;
  bool was_on_;
  at::ScalarType old_dtype_;
};

}  // namespace tensordict::detail
