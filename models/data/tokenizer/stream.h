#pragma once

#include <tensordict/models/data/tokenizer.h>

namespace tensordict::detail {

/// The text that `tokens` add to `before`. Some tokenizers write a token in another way at the start of a text.
std::string decode_after(const Tokenizer& tokenizer, std::span<const int64_t> before, std::span<const int64_t> tokens);

/// Turns tokens into text as they come, in pieces of whole characters.
class TextStream {
 public:
  /// `before` is the end of the text that the tokens continue.
  TextStream(const Tokenizer& tokenizer, std::span<const int64_t> before)
      : tokenizer_(&tokenizer), before_(before.begin(), before.end()) {}

  /// Empty while the token ends within a character.
  std::string add(int64_t token);
  /// What is still held back.
  std::string rest() const { return decode_after(*tokenizer_, before_, held_); }

 private:
  const Tokenizer* tokenizer_;
  std::vector<int64_t> before_;
  std::vector<int64_t> held_;
};

}  // namespace tensordict::detail
