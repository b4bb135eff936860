#pragma once

#include <tensordict/models/modules/transformer/cache.h>

#include <limits>

namespace tensordict::detail {

/// Gives the logits of the next token. Where it can, it does for each token only the work that is new.
class TokenPredictor {
 public:
  /// `model` is in evaluation mode, and is to add at most `most` tokens to `prompt`.
  TokenPredictor(TensorDictModule& model, TensorDict prompt, int64_t most);

  /// `tokens` [B, T] is the whole text, one longer at each call. Gives [B, vocabulary].
  at::Tensor next(const at::Tensor& tokens);

 private:
  /// Of the latest tokens that fit the context, without those that `cache` has seen.
  at::Tensor logits_of(const TensorDict& inputs, const at::Tensor& tokens, DecodingCache* cache) const;
  bool agrees_with_cache(int64_t length) const;

  TensorDictModule* model_;
  TensorDict prompt_;
  Key output_ = "logits";
  int64_t context_ = std::numeric_limits<int32_t>::max();
  std::optional<Key> mask_;
  bool last_only_ = false;
  int64_t longest_ = 0;  // of the texts that the model will see
  int64_t tried_ = 0;    // the length up to which the cache is known to be right
  std::optional<DecodingCache> cache_;
};

}  // namespace tensordict::detail
