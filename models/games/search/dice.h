#pragma once

#include <ATen/CPUGeneratorImpl.h>

#include <mutex>
#include <optional>

namespace tensordict::detail {

/// A number from 0 up to 1, from `generator` or LibTorch's default one.
inline double draw_uniform(const std::optional<at::Generator>& generator) {
  auto* source = at::get_generator_or_default<at::CPUGeneratorImpl>(generator, at::detail::getDefaultCPUGenerator());
  const std::scoped_lock lock(source->mutex_);
  return source->random() * 0x1p-32;
}

}  // namespace tensordict::detail
