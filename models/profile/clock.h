#pragma once

#include <tensordict/models/profile.h>

#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <chrono>

namespace tensordict::detail {

/// Microseconds since it was made, read once the device has done its work.
struct DeviceClock {
  at::Device device = at::kCPU;
  std::chrono::steady_clock::time_point origin = std::chrono::steady_clock::now();

  double now_us() const {
    if (!device.is_cpu()) c10::impl::VirtualGuardImpl(device.type()).synchronizeDevice(device.index());
    return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - origin).count();
  }
};

/// There must be a sample.
inline Profile::Timing timing_of(std::vector<double> samples) {
  std::ranges::sort(samples);
  const std::size_t count = samples.size();
  return {(samples[(count - 1) / 2] + samples[count / 2]) / 2, samples[(99 * count + 99) / 100 - 1],
          std::ssize(samples)};
}

}  // namespace tensordict::detail
