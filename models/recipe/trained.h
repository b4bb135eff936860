#pragma once

#include <tensordict/models/model/weights/origin.h>
#include <tensordict/models/recipe/assembler.h>

namespace tensordict::detail {

/// How to build a model that takes the weights of `trained`, if any, and reads its data as they did.
inline AssemblerOptions as_trained(const std::optional<Origin>& trained, const Registry& registry) {
  const Checkpoint* saved = trained ? trained->checkpoint() : nullptr;
  AssemblerOptions how{.scoring = true, .tokenizer = trained ? trained->tokenizer(registry) : nullptr};
  if (how.tokenizer && saved != nullptr) how.trained_config = saved->config;
  if (saved != nullptr) how.schema = saved->schema;
  return how;
}

}  // namespace tensordict::detail
