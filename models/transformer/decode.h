#pragma once

#include <tensordict/nn/module.h>

#include <ATen/core/Generator.h>

#include <cstdint>
#include <functional>
#include <optional>

namespace tensordict {

struct DecodeOptions {
  int64_t max_tokens = 100;
  /// 0 always takes the likeliest token.
  double temperature = 0;
  /// If positive, samples among that many likeliest tokens.
  int64_t top_k = 0;
  /// Ends a row, and fills it while the others go on.
  std::optional<int64_t> stop_token = std::nullopt;
  /// A CPU generator to sample from, instead of the global one.
  std::optional<at::Generator> generator = std::nullopt;
  /// Below 1, samples among the fewest of the likeliest tokens whose probabilities add up to this.
  double top_p = 1;
  /// Told of each new token as soon as it is chosen.
  std::function<void(int64_t row, int64_t token)> on_token{};
};

/// Continues each row of `prompt`, which has batch size [B] and holds `tokens` [B, T] beside the model's other inputs.
/// Returns only the new tokens, [B, at most max_tokens]. The model runs in evaluation mode, and its mode is restored.
///
/// The model is any that maps `tokens` to `logits` [B, T, vocabulary]. A Transformer encodes once and keeps a key-value
/// cache. So do the blocks inside a pipeline or a class of your own, if a trial on a random text of up to 128 tokens
/// gives the same logits that way. Any other model is run on the whole text for each token. Past the context, a model
/// sees the latest tokens that fit.
at::Tensor decode(TensorDictModule& model, const TensorDict& prompt, const DecodeOptions& options = {});

}  // namespace tensordict
