#pragma once

#include <tensordict/models/search.h>
#include <tensordict/nn/compile.h>

namespace tensordict::detail {

/// `network` compiled for states like `example`, or null if it is on another device or cannot be recorded.
/// Then `why` gets the reason for the latter.
std::shared_ptr<CompiledModule> try_to_compile(TensorDictModule& network, const TensorDict& example,
                                               const SearchOptions& options, std::string* why = nullptr);

inline SearchOptions without_noise(SearchOptions options) {
  options.noise = options.gumbel_scale = 0;
  return options;
}

}  // namespace tensordict::detail
