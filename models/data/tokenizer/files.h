#pragma once

#include <tensordict/core/io/json.h>
#include <tensordict/models/data/tokenizer.h>

#include <map>

namespace tensordict::detail {

/// The tokenizer.json, tokenizer_config.json and generation_config.json from which transformers makes the same
/// tokenizer. Throws ConfigError for one that is not built in.
std::map<std::string, Json> tokenizer_files(const Tokenizer& tokenizer);

/// Whether a tokenizer.json has the rules that transformers gives every model of the type qwen2.
bool has_qwen2_rules(const Json& file);

}  // namespace tensordict::detail
