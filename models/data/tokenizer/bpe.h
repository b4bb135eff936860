#pragma once

// Byte-pair encoding, over bytes as in GPT-2 or over characters as in Llama 2.

#include <tensordict/core/io/json.h>
#include <tensordict/models/data/tokenizer.h>
#include <tensordict/models/data/tokenizer/generation.h>

#include <map>

namespace tensordict::detail {

constexpr const char* kEndOfText = "<|endoftext|>";

/// `source` has "vocab" (token to id), "merges" (in order), "added" (tokens that are never split), and either "rules"
/// (what TextRules takes) or, for GPT-2's, "prefix_space". It may have:
/// - "model": tokenizer.json's ignore_merges, byte_fallback, unk_token and fuse_unk;
/// - "before" and "after": ids that surround every text;
/// - "normalized": the added tokens that are looked for after the normalizer;
/// - "refused": added tokens that a text must not hold, each with the field that is the cause;
/// - "generation": what `read_generation_fields` gave;
/// - "ordinary" and "config", for export: the added tokens that are not special, and fields of tokenizer_config.json.
TokenizerPtr make_bpe(const Json& source);

Json bpe_rules(const Json& source);
/// The two tokens of an entry of "merges".
std::pair<std::string, std::string> merged_pair(const Json& merge);

/// The characters of `text` that have no token, or whose bytes lack one. None for another tokenizer.
std::u32string bpe_left_out(const Tokenizer& tokenizer, std::string_view text);

/// The tokenizer.json, tokenizer_config.json and generation_config.json from which transformers makes the same
/// tokenizer. Throws ConfigError for one that is not built in.
std::map<std::string, Json> tokenizer_files(const Tokenizer& tokenizer);

/// Whether a tokenizer.json has the rules that transformers gives every model of the type qwen2.
bool has_qwen2_rules(const Json& file);

}  // namespace tensordict::detail
