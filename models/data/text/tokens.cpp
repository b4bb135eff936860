#include <tensordict/core/support/message.h>
#include <tensordict/models/config/support/encoding.h>
#include <tensordict/models/data/text/tokens.h>
#include <tensordict/models/data/tokenizer/bpe.h>
#include <tensordict/models/data/tokenizer/normalize.h>

#include <ATen/ATen.h>

#include <numeric>

namespace tensordict::detail {
namespace {

at::ScalarType token_dtype(int64_t classes) {
  return classes <= 1 << 8 ? at::kByte : classes <= 1 << 15 ? at::kShort : at::kInt;
}

/// Calls `action` with a pointer of the right type to the first of `tokens`.
template <class Action>
void with_tokens(const at::Tensor& tokens, const Action& action) {
  if (tokens.scalar_type() == at::kByte) return action(tokens.data_ptr<uint8_t>());
  if (tokens.scalar_type() == at::kShort) return action(tokens.data_ptr<int16_t>());
  action(tokens.data_ptr<int32_t>());
}

const CharacterTokenizer& no_characters() {
  static const CharacterTokenizer none(std::u32string(), /*end_token=*/false, /*composes=*/false);
  return none;
}

/// The text of every token from `first` on.
std::string text_from(const Tokenizer& tokenizer, int64_t first) {
  std::vector<int64_t> tokens(tokenizer.size() - first);
  std::iota(tokens.begin(), tokens.end(), first);
  return tokenizer.decode(tokens);
}

}  // namespace

Field normalize_field() {
  return Field("normalize", "Whether a new [vocabulary of characters](text.md#vocabularies) brings its texts to NFC.")
      .otherwise("`true`, with utf8proc");
}

Vocabulary::Vocabulary(const DataConfig& config, bool end_token) {
  const bool composes = config.get<bool>("normalize", can_normalize());
  if (composes && !can_normalize()) config.fail("normalize", kInstallUtf8proc);
  // With a vocabulary of its own, data that cannot use the trained model's is refused when the weights are loaded.
  if (config.tokenizer && (!config.grows_tokenizer || !end_token || config.tokenizer->end_token() == 0)) {
    start_ = config.tokenizer;
    grows_ = config.grows_tokenizer;
    warn_ = config.warn;
  } else {
    start_ = std::make_shared<CharacterTokenizer>(std::u32string(), end_token, composes);
  }
  characters_ = dynamic_cast<const CharacterTokenizer*>(start_.get());
  grows_ = grows_ && characters_ != nullptr;
}

std::string Vocabulary::spelled(std::string_view text) const {
  return characters_ != nullptr ? characters_->spelled(text) : std::string(text);
}

void Vocabulary::add(std::string_view text) {
  if (grows_ || characters_ == nullptr) (grows_ ? *characters_ : no_characters()).collect(text, found_);
}

TokenizerPtr Vocabulary::tokenizer() const {
  if (characters_ == nullptr && warn_) {
    const std::u32string lost = bpe_left_out(*start_, text_from(*no_characters().grown(found_), 0));
    if (!lost.empty()) warn_("Left out of the data, since the vocabulary lacks them: " + name_characters(lost) + ".");
  }
  if (!grows_) return start_;
  TokenizerPtr grown = characters_->grown(found_);
  if (warn_ && grown->size() > start_->size()) {
    warn_(c10::str(
        "The data adds ", grown->size() - start_->size(), " to the ", start_->size(),
        " tokens of the trained model: ", name_characters(decode_utf8(text_from(*grown, start_->size()), "")), "."));
  }
  return grown;
}

TokenStore::TokenStore(TokenizerPtr tokenizer, std::size_t expected)
    : tokenizer_(std::move(tokenizer)),
      room_(at::empty({static_cast<int64_t>(expected)}, token_dtype(tokenizer_->size()))) {}

int64_t TokenStore::append(std::string_view text) {
  const int64_t before = size_;
  const TakeTokens take = [&](std::span<const int64_t> tokens) {
    if (const int64_t needed = size_ + std::ssize(tokens); needed > room_.numel()) room_.resize_({needed + needed / 2});
    with_tokens(room_, [&](auto* first) { std::ranges::copy(tokens, first + size_); });
    size_ += std::ssize(tokens);
  };
  if (const auto* piecewise = dynamic_cast<const BuiltinTokenizer*>(tokenizer_.get())) {
    piecewise->encode_pieces(text, take);
  } else {
    take(tokenizer_->encode(text));
  }
  return size_ - before;
}

void TokenStore::copy(int64_t start, int64_t count, int64_t* into) const {
  with_tokens(room_, [&](const auto* first) { std::copy_n(first + start, count, into); });
}

}  // namespace tensordict::detail
