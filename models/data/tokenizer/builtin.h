#pragma once

// What the built-in tokenizers have beyond the public interface, and tokenizers as checkpoints hold them.

#include <tensordict/models/data/tokenizer.h>
#include <tensordict/models/registry.h>

#include <functional>

namespace tensordict::detail {

inline bool starts_character(char byte) { return (static_cast<unsigned char>(byte) & 0xC0U) != 0x80; }

using TakeTokens = std::function<void(std::span<const int64_t> tokens)>;

class BuiltinTokenizer : public Tokenizer {
 public:
  /// Hands the tokens over a few at a time, so that a long text is never held as int64.
  virtual void encode_pieces(std::string_view text, const TakeTokens& take) const = 0;

  std::vector<int64_t> encode(std::string_view text) const final {
    std::vector<int64_t> all;
    encode_pieces(text, [&](std::span<const int64_t> tokens) { all.insert(all.end(), tokens.begin(), tokens.end()); });
    return all;
  }

 protected:
  static constexpr std::size_t kPieceSize = 1U << 14U;
};

/// Reads what `to_json` wrote. Null if the type is neither built in nor registered.
TokenizerPtr tokenizer_from_json(const std::string& json, const Registry& registry);

/// Whether each token of `old` means the same text to `tokenizer`, which may have more.
bool keeps_tokens(const Tokenizer& tokenizer, const Tokenizer& old);

}  // namespace tensordict::detail
