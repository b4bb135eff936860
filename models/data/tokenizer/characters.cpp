#include <tensordict/core/io/json.h>
#include <tensordict/core/support/message.h>
#include <tensordict/models/config/support/encoding.h>
#include <tensordict/models/data/tokenizer/characters.h>
#include <tensordict/models/data/tokenizer/normalize.h>

#include <spdlog/fmt/fmt.h>

#include <algorithm>

namespace tensordict {
namespace detail {

CharacterTokenizer::CharacterTokenizer(std::u32string alphabet, bool end_token, bool composes)
    : alphabet_(std::move(alphabet)), first_(end_token ? 1 : 0), composes_(composes) {
  if (!alphabet_.empty()) tokens_.resize(std::ranges::max(alphabet_) + 1, kUnknown);
  for (int32_t i = 0; i < std::ssize(alphabet_); ++i) tokens_[alphabet_[i]] = static_cast<int32_t>(first_) + i;
}

std::string CharacterTokenizer::spelled(std::string_view text) const {
  return composes_ ? normalize(text, NormalForm::Composed) : std::string(text);
}

void CharacterTokenizer::for_each_piece(std::string_view text,
                                        const std::function<void(const std::u32string&)>& visit) const {
  while (!text.empty()) {
    const std::size_t size = normalizable_start(text, kPieceSize);
    visit(decode_utf8(spelled(text.substr(0, size)), "the text"));
    text.remove_prefix(size);
  }
}

void CharacterTokenizer::encode_pieces(std::string_view text, const TakeTokens& take) const {
  for_each_piece(text, [&](const std::u32string& codes) {
    std::vector<int64_t> tokens(codes.size());
    std::ranges::transform(codes, tokens.begin(), [&](char32_t code) {
      if (knows(code)) return tokens_[code];
      fail<ConfigError>("the character ", name_characters({code}),
                        " is not in the vocabulary, which has only the characters of the training data");
    });
    take(tokens);
  });
}

std::vector<int64_t> CharacterTokenizer::encode_known(std::string_view text, std::u32string& unknown) const {
  const auto count_unknown = [&](const std::u32string& codes) {
    return std::ranges::count_if(codes, [&](char32_t code) { return !knows(code); });
  };
  std::u32string best = decode_utf8(spelled(text), "the text");
  // An alphabet that was not normalised has its accents as its data spelled them.
  for (const NormalForm form : {NormalForm::Composed, NormalForm::Decomposed}) {
    if (composes_ || !can_normalize() || count_unknown(best) == 0) break;
    std::u32string other = decode_utf8(normalize(text, form), "the text");
    if (count_unknown(other) < count_unknown(best)) best = std::move(other);
  }
  std::vector<int64_t> tokens;
  for (const char32_t code : best) {
    if (knows(code)) {
      tokens.push_back(tokens_[code]);
    } else {
      unknown += code;
    }
  }
  return tokens;
}

std::string CharacterTokenizer::decode(std::span<const int64_t> tokens) const {
  std::u32string text;
  for (const int64_t token : tokens) {
    if (token >= first_ && token < size()) text += alphabet_[token - first_];
  }
  return encode_utf8(text);
}

std::string CharacterTokenizer::to_json() const {
  Json object{{"type", "characters"}, {"alphabet", encode_utf8(alphabet_)}, {"end_token", first_ > 0}};
  if (composes_) object["nfc"] = true;  // Never false, since a run's fingerprint covers this text.
  return dump_json(object);
}

void CharacterTokenizer::collect(std::string_view text, CharacterSet& found) const {
  for_each_piece(text, [&](const std::u32string& codes) {
    for (const char32_t code : codes) {
      if (code >= found.size()) found.resize(code + 1);
      found[code] = true;
    }
  });
}

std::shared_ptr<const CharacterTokenizer> CharacterTokenizer::grown(const CharacterSet& found) const {
  std::u32string alphabet = alphabet_;
  for (char32_t code = 0; code < found.size(); ++code) {
    if (found[code] && !knows(code)) alphabet += code;
  }
  return std::make_shared<CharacterTokenizer>(std::move(alphabet), first_ > 0, composes_);
}

std::string name_characters(std::u32string codes) {
  std::ranges::sort(codes);
  codes.erase(std::unique(codes.begin(), codes.end()), codes.end());
  std::vector<std::string> names;
  for (const char32_t code : codes) {
    names.push_back(fmt::format("{} (U+{:04X})", dump_json(encode_utf8({&code, 1})), uint32_t{code}));
  }
  return list_names(names);
}

}  // namespace detail

TokenizerPtr character_tokenizer(std::string_view text, bool end_token) {
  const detail::CharacterTokenizer empty({}, end_token, detail::can_normalize());
  detail::CharacterSet found;
  empty.collect(text, found);
  return empty.grown(found);
}

}  // namespace tensordict
