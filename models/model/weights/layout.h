#pragma once

// Which tensors of a Hugging Face folder make each weight of this project's Transformer.

#include <tensordict/models/model/weights/architecture.h>

namespace tensordict::detail {

constexpr const char* kTheirHead = "lm_head.weight";

struct StoredPart {
  std::string name;            ///< without `body_prefix`
  std::vector<int64_t> sizes;  ///< as stored
};

struct WeightLink {
  std::string name;
  std::vector<StoredPart> parts;  ///< one below the other
  bool transposed = false;
};

/// The first is the table of tokens, and an untied head is the last.
std::vector<WeightLink> weight_links(const Architecture& architecture);

/// What the names of all but the head start with, in a model that has one.
inline std::string body_prefix(const Architecture& architecture) {
  return architecture.is_gpt2 ? "transformer." : "model.";
}

}  // namespace tensordict::detail
