#pragma once

// Decoding in full: prompts of unequal length, and rules for choosing a token. `decode` is its simplest case.

#include <tensordict/nn/module.h>

#include <ATen/core/Generator.h>

namespace tensordict::detail {

/// Each rule is that of transformers.
struct TokenChoice {
  double temperature = 0;  // 0 takes the likeliest token
  int64_t top_k = 0;
  double top_p = 1;
  double repetition_penalty = 1;
  int64_t no_repeat_ngram_size = 0;
  std::vector<int64_t> stop_tokens{};
  std::optional<at::Generator> generator{};
  std::function<void(int64_t row, int64_t token)> on_token{};  // told of each as it is chosen
};

struct RowPlan {
  int64_t given = 0;  // the length of its prompt
  int64_t least = 0;  // new tokens before it may stop
  int64_t most = 0;
};

/// The new tokens of each row, with the stop token if one came. `tokens` in `prompt` is int64, padded at the end.
/// All rows advance together from the shortest prompt, and a longer one supplies its own tokens while it has any. So
/// each token has the position, and the window, that it would have alone.
std::vector<std::vector<int64_t>> continue_rows(TensorDictModule& model, const TensorDict& prompt,
                                                const std::vector<RowPlan>& rows, const TokenChoice& choice);

}  // namespace tensordict::detail
