#pragma once

// GPT-2's byte-level byte-pair encoding.

#include <tensordict/core/io/json.h>
#include <tensordict/models/text/generation.h>

namespace tensordict::detail {

constexpr const char* kEndOfText = "<|endoftext|>";

/// `source` has "vocab" (token to id), "merges" (in order), "added" (tokens that are never split) and "prefix_space".
/// It may have "before" and "after" (ids that surround every text), "refused" (added tokens that a text must not hold,
/// each with the field that is the cause) and "generation" (what `read_generation_fields` gave).
TokenizerPtr make_bpe(const Json& source);

/// Nothing for another tokenizer, and for one without "generation".
std::optional<GenerationSettings> bpe_generation_settings(const Tokenizer& tokenizer);

}  // namespace tensordict::detail
