#pragma once

// The config.json of Hugging Face's GPT-2, Llama and Qwen2, in the terms of this project's Transformer.

#include <tensordict/core/io/json.h>
#include <tensordict/models/transformer.h>

namespace tensordict::detail {

struct Architecture {
  bool is_gpt2 = false;  ///< or else Llama, of which Qwen2 differs only in its biases
  /// A config's `model` section. It states the vocabulary size and the context.
  nlohmann::ordered_json model;
};

/// Throws IoError, naming the field, for one that changes the result and is not supported.
Architecture read_architecture(Json config);

/// The config.json of a model that can compute the same. It has every bias that the options have, and maybe more.
/// Throws ConfigError, naming the option, if there is none.
Json write_architecture(const TransformerOptions& options, bool may_be_qwen2);

}  // namespace tensordict::detail
