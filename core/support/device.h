#pragma once

#include <c10/core/Device.h>

#include <string_view>

namespace tensordict::detail {

/// Throws TypeError if `device` is a GPU that this machine or this LibTorch lacks.
void check_available(std::string_view op, at::Device device);

/// Whether `actual` is `wanted`, which need not name an index.
inline bool is_on(at::Device actual, at::Device wanted) {
  return actual.type() == wanted.type() && (!wanted.has_index() || actual.index() == wanted.index());
}

}  // namespace tensordict::detail
