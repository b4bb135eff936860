#pragma once

#include <tensordict/models/data/tokenizer/builtin.h>

namespace tensordict::detail {

/// Whether each code point occurs.
using CharacterSet = std::vector<bool>;

/// One token for each character of an alphabet.
class CharacterTokenizer final : public BuiltinTokenizer {
 public:
  /// With `end_token`, token 0 is no character. With `composes`, every text is brought to NFC first.
  CharacterTokenizer(std::u32string alphabet, bool end_token, bool composes);

  int64_t size() const override { return first_ + std::ssize(alphabet_); }
  std::optional<int64_t> end_token() const override { return first_ > 0 ? std::optional<int64_t>(0) : std::nullopt; }
  void encode_pieces(std::string_view text, const TakeTokens& take) const override;
  std::string decode(std::span<const int64_t> tokens) const override;
  std::string to_json() const override;

  /// `text` as this tokenizer reads it.
  std::string spelled(std::string_view text) const;
  /// Adds the characters of `text` to `found`.
  void collect(std::string_view text, CharacterSet& found) const;
  /// Has the same tokens, and after them the other characters of `found`, in order of code point.
  std::shared_ptr<const CharacterTokenizer> grown(const CharacterSet& found) const;

  /// The tokens of the spelling of `text` that has the fewest unknown characters. Those are added to `unknown`.
  std::vector<int64_t> encode_known(std::string_view text, std::u32string& unknown) const;

 private:
  static constexpr int32_t kUnknown = -1;

  bool knows(char32_t code) const { return code < tokens_.size() && tokens_[code] != kUnknown; }
  void for_each_piece(std::string_view text, const std::function<void(const std::u32string&)>& visit) const;

  std::u32string alphabet_;
  int64_t first_;
  bool composes_;
  std::vector<int32_t> tokens_;  // by code point
};

/// Such as `"é" (U+00E9), "ß" (U+00DF)`, each once, and cut short if there are many.
std::string name_characters(std::u32string codes);

}  // namespace tensordict::detail
