#pragma once

#include <tensordict/core/support/message.h>

#include <c10/core/Device.h>

namespace tensordict::detail {

/// Throws ConfigError unless `name` is the CPU or a GPU. Does not check that the device exists.
inline at::Device parse_device(const std::string& name) {
  try {
    const at::Device device(name);
    if (device.is_cpu() || device.is_cuda()) return device;
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): reported below, in fewer words
  }
  fail<ConfigError>("the device must be cpu, cuda or cuda:N, not ", quote(name));
}

}  // namespace tensordict::detail
