#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

namespace tensordict::detail {

/// Makes `kFunction` an operator, `tensordict::NAME`. `accelerate` then notes it as one call, and so can still take its
/// tuned path if it has to finish eagerly.
template <auto kFunction>
const auto& as_one_call(const char* name) {
  static const auto op = [&] {
    static auto* const library =
        new torch::Library(torch::Library::FRAGMENT, "tensordict", std::nullopt, __FILE__, __LINE__);
    library->def(name, kFunction);
    return c10::Dispatcher::singleton()
        .findSchemaOrThrow(c10::str("tensordict::", name).c_str(), "")
        .typed<std::remove_pointer_t<decltype(kFunction)>>();
  }();
  return op;
}

}  // namespace tensordict::detail
