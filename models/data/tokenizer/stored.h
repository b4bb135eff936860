#pragma once

// Tokenizers as checkpoints hold them.

#include <tensordict/models/data/tokenizer.h>
#include <tensordict/models/registry.h>

namespace tensordict::detail {

/// Reads what `to_json` wrote. Null if the type is neither built in nor registered.
TokenizerPtr tokenizer_from_json(const std::string& json, const Registry& registry);
TokenizerPtr bpe_from_json(const std::string& json);

/// Whether each token of `old` means the same text to `tokenizer`, which may have more.
bool keeps_tokens(const Tokenizer& tokenizer, const Tokenizer& old);

}  // namespace tensordict::detail
