#pragma once

#include <tensordict/nn/module.h>

#include <ATen/core/Generator.h>

#include <cstdint>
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
};

/// Continues each row of `prompt`, which has batch size [B] and holds `tokens` [B, T] beside the model's other inputs.
/// Returns only the new tokens, [B, at most max_tokens]. The model runs in evaluation mode, and its mode is restored.
///
/// A Transformer, alone or as a pipeline's only step, encodes once and keeps a key-value cache. Any other model that
/// maps `tokens` to `logits` [B, T, vocabulary] is run again for each token. Past a Transformer's context, it sees the
/// latest tokens that fit.
at::Tensor decode(TensorDictModule& model, const TensorDict& prompt, const DecodeOptions& options = {});

}  // namespace tensordict
