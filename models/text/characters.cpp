#include <tensordict/core/io/json.h>
#include <tensordict/core/support/message.h>
#include <tensordict/models/support/encoding.h>
#include <tensordict/models/tokenizer.h>

#include <spdlog/fmt/fmt.h>

namespace tensordict {
namespace detail {
namespace {

class CharacterTokenizer final : public Tokenizer {
 public:
  CharacterTokenizer(std::string_view text, bool end_token) : first_(end_token ? 1 : 0) {
    for (const char32_t code : decode_utf8(text, "the text")) {
      if (code >= tokens_.size()) tokens_.resize(code + 1, kUnknown);
      tokens_[code] = 0;
    }
    for (char32_t code = 0; code < tokens_.size(); ++code) {
      if (tokens_[code] == kUnknown) continue;
      tokens_[code] = static_cast<int32_t>(size());
      alphabet_ += code;
    }
  }

  int64_t size() const override { return first_ + std::ssize(alphabet_); }
  std::optional<int64_t> end_token() const override { return first_ > 0 ? std::optional<int64_t>(0) : std::nullopt; }

  std::vector<int64_t> encode(std::string_view text) const override {
    std::vector<int64_t> tokens;
    tokens.reserve(text.size());
    for (const char32_t code : decode_utf8(text, "the text")) {
      if (code >= tokens_.size() || tokens_[code] == kUnknown) {
        fail<ConfigError>("the character ", dump_json(encode_utf8({&code, 1})),
                          fmt::format(" (U+{:04X})", uint32_t{code}),
                          " is not in the vocabulary, which has only the characters of the training data");
      }
      tokens.push_back(tokens_[code]);
    }
    return tokens;
  }

  std::string decode(std::span<const int64_t> tokens) const override {
    std::u32string text;
    for (const int64_t token : tokens) {
      if (token >= first_ && token < size()) text += alphabet_[token - first_];
    }
    return encode_utf8(text);
  }

  std::string to_json() const override {
    return dump_json({{"type", "characters"}, {"alphabet", encode_utf8(alphabet_)}, {"end_token", first_ > 0}});
  }

 private:
  static constexpr int32_t kUnknown = -1;

  int64_t first_;
  std::u32string alphabet_;
  std::vector<int32_t> tokens_;  // by code point
};

}  // namespace
}  // namespace detail

TokenizerPtr character_tokenizer(std::string_view text, bool end_token) {
  return std::make_shared<detail::CharacterTokenizer>(text, end_token);
}

}  // namespace tensordict
