#pragma once

// What the Transformer's parts keep from one token to the next. They find it by themselves, wherever in a model they
// are, so the modules around them need not pass it on.

#include <tensordict/nn/module.h>

#include <deque>
#include <unordered_map>

namespace tensordict::detail {

/// The keys and values that an attention layer has seen, each [B, heads, at least `length`, head width].
struct AttentionCache {
  /// `mask` is bool [B, T], or undefined at every call.
  void append(const at::Tensor& new_keys, const at::Tensor& new_values, const at::Tensor& new_mask);

  int64_t length = 0;
  at::Tensor keys{};
  at::Tensor values{};
  at::Tensor mask{};
};

struct BlockCache {
  AttentionCache self;
  AttentionCache cross;
  at::Tensor output;  ///< Of an encoder, which does not read the tokens.
};

class DecodingCache {
 public:
  /// With `last_only`, a Transformer writes the output of its last position alone.
  explicit DecodingCache(bool last_only) : last_only_(last_only) {}

  /// Runs `model` on `td`, whose `tokens` are the start of a text, or the one token that follows those seen.
  void run(TensorDictModule& model, TensorDict& td);
  /// How many tokens it has seen.
  int64_t length() const { return length_; }
  /// Forgets the tokens, and keeps what follows from the other inputs.
  void restart();

  // For the modules that `run` reaches. Outside it, they give null, 0 and false.

  /// A module that serves in several steps gets another for each, so it must ask once a call.
  static BlockCache* of(const TensorDictModule& module);
  static int64_t position() { return running != nullptr ? running->length_ : 0; }
  static bool wants_last_only() { return running != nullptr && running->last_only_; }

 private:
  struct Uses {
    std::deque<BlockCache> caches;
    std::size_t next = 0;
  };

  static inline thread_local DecodingCache* running = nullptr;

  bool last_only_;
  int64_t length_ = 0;
  std::unordered_map<const TensorDictModule*, Uses> uses_;
};

}  // namespace tensordict::detail
