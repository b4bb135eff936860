#pragma once

// What a Hugging Face folder says about generating. It is kept with the tokenizer, so that fine-tuned runs have it too.

#include <tensordict/models/data/tokenizer.h>

namespace tensordict::detail {

/// The fields of transformers' GenerationConfig that are honoured, under their names there.
struct GenerationSettings {
  std::vector<int64_t> eos_token_id{};
  std::optional<int64_t> max_new_tokens{};
  std::optional<int64_t> max_length{};
  std::optional<int64_t> min_new_tokens{};
  int64_t min_length = 0;
  bool do_sample = false;
  double temperature = 1;
  int64_t top_k = 0;
  double top_p = 1;
  double repetition_penalty = 1;
  int64_t no_repeat_ngram_size = 0;

  /// Those of `eos_token_id` that are ordinary text, which the result keeps.
  std::vector<int64_t> printed_stops{};
  /// Other fields that would change the result, with their values: always, and only when sampling.
  std::vector<std::string> unsupported{};
  std::vector<std::string> unsupported_in_sampling{};
};

/// A JSON object of the folder's fields that bear on generating. It never throws, as the model has other uses.
/// Nothing if the folder holds no model.
std::optional<std::string> read_generation_fields(const std::filesystem::path& folder);

/// Throws ConfigError, naming the field, if `eos_token_id` is not made of tokens.
GenerationSettings parse_generation_fields(const std::string& json);

/// Those of the folder that the tokenizer came from, or else only its end token.
GenerationSettings generation_settings(const Tokenizer& tokenizer);

}  // namespace tensordict::detail
