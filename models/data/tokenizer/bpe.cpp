#include <tensordict/core/support/message.h>
#include <tensordict/models/config/support/encoding.h>
#include <tensordict/models/data/tokenizer/bpe.h>
#include <tensordict/models/data/tokenizer/builtin.h>
#include <tensordict/models/data/tokenizer/merges.h>
#include <tensordict/models/data/tokenizer/rules.h>

#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <array>
#include <bitset>

namespace tensordict::detail {
namespace {

constexpr int64_t kNoToken = -1;

/// Tokens that are found in a text before it is split into words.
class WholeTokens {
 public:
  void add(const std::string& text, int64_t id) {
    if (text.empty()) fail<IoError>("an added token is empty");
    first_bytes_.set(static_cast<unsigned char>(text[0]));
    const auto is_shorter = [&](const auto& token) { return token.first.size() < text.size(); };
    tokens_.emplace(std::ranges::find_if(tokens_, is_shorter), text, id);
  }

  /// Calls `take` with each token, and `between` with the texts around them and whether no token came before.
  template <class Take, class Between>
  void split(std::string_view text, const Take& take, const Between& between) const {
    std::size_t start = 0;
    for (std::size_t at = 0; at < text.size(); ++at) {
      if (!first_bytes_[static_cast<unsigned char>(text[at])]) continue;
      const auto found =
          std::ranges::find_if(tokens_, [&](const auto& token) { return text.substr(at).starts_with(token.first); });
      if (found == tokens_.end()) continue;
      between(text.substr(start, at - start), start == 0);
      take(found->second);
      start = at + found->first.size();
      at = start - 1;
    }
    between(text.substr(start), start == 0);
  }

 private:
  std::vector<std::pair<std::string, int64_t>> tokens_;  // longest first
  std::bitset<256> first_bytes_;
};

class TokenIds {
 public:
  explicit TokenIds(const Json& vocab) {
    ids_.reserve(vocab.size());
    for (const auto& [token, id] : vocab.get_ref<const Json::object_t&>()) ids_.emplace(token, id.get<int64_t>());
  }

  int64_t find(std::string_view token) const {
    const auto found = ids_.find(token);
    return found == ids_.end() ? kNoToken : found->second;
  }
  int64_t at(std::string_view token) const {
    const int64_t id = find(token);
    if (id == kNoToken) fail<IoError>("the vocabulary lacks the token ", quote(token));
    return id;
  }

 private:
  std::unordered_map<std::string_view, int64_t> ids_;
};

class Bpe final : public BuiltinTokenizer {
 public:
  explicit Bpe(const Json& source)
      : json_(source.dump()),
        rules_(bpe_rules(source)),
        before_(source.value("before", std::vector<int64_t>())),
        after_(source.value("after", std::vector<int64_t>())) {
    const TokenIds ids(source.at("vocab"));
    read_vocabulary(source.at("vocab"), source.value("model", Json::object()), ids);
    read_merges(source.at("merges"), ids);
    read_added(source, ids);
    for (const std::vector<int64_t>& side : {before_, after_}) {
      for (const int64_t id : side) {
        if (id < 0 || id >= std::ssize(texts_)) fail<IoError>("the post_processor adds ", id, ", which is no token");
      }
    }
    if (source.contains("generation")) {
      generation_ = source["generation"].dump();
      const Json& stops = source["generation"].at("eos_token_id");
      end_token_ =
          !stops.empty() && stops[0].is_number_integer() ? std::optional(stops[0].get<int64_t>()) : std::nullopt;
    }
  }

  int64_t size() const override { return std::ssize(texts_); }
  std::optional<int64_t> end_token() const override { return end_token_; }
  std::string to_json() const override { return json_; }

  bool has_generation() const { return !generation_.empty(); }
  GenerationSettings generation() const {
    GenerationSettings settings = parse_generation_fields(generation_);
    std::ranges::copy_if(settings.eos_token_id, std::back_inserter(settings.printed_stops),
                         [&](int64_t id) { return std::ranges::count(added_, id) == 0; });
    return settings;
  }

  void encode_pieces(std::string_view text, const TakeTokens& take) const override {
    check_utf8(text);
    std::vector<int64_t> tokens = before_;
    std::vector<int64_t> symbols;
    const auto take_whole = [&](int64_t id) {
      if (const auto field = refused_.find(id); field != refused_.end()) {
        fail<ConfigError>("the text holds the token ", quote(texts_[id]), ", for which the tokenizer sets ",
                          field->second, ", and that is not supported");
      }
      tokens.push_back(id);
    };
    const TakeText take_word = [&](std::string_view word) {
      while (!word.empty()) {
        const std::size_t size = unmerged_start(word);
        encode_word(word.substr(0, size), symbols, tokens);
        word.remove_prefix(size);
        if (tokens.size() >= kPieceSize) take(std::exchange(tokens, {}));
      }
    };
    whole_.split(text, take_whole, [&](std::string_view part, bool is_start) {
      const std::string normal = rules_.normalizes() ? rules_.normalized(part) : std::string();
      whole_once_normalized_.split(
          rules_.normalizes() ? normal : part, take_whole,
          [&](std::string_view plain, bool is_first) { rules_.split(plain, is_start && is_first, take_word); });
    });
    take(tokens);
    take(after_);
  }

  std::u32string left_out(std::string_view text) const {
    std::u32string lost;
    if (unknown_ != kNoToken || std::ranges::count(byte_tokens_, kNoToken) == 0) return lost;
    const auto lacks_byte = [&](unsigned char byte) { return byte_tokens_[byte] == kNoToken; };
    rules_.split(rules_.normalized(text), true, [&](std::string_view word) {
      for (const char32_t code : decode_utf8(word, "the text")) {
        const std::string bytes = encode_utf8({&code, 1});
        const bool is_token = !rules_.is_byte_level() && find_word(bytes) != kNoToken;
        if (!is_token && std::ranges::any_of(bytes, lacks_byte)) lost += code;
      }
    });
    return lost;
  }

  std::string decode(std::span<const int64_t> tokens) const override {
    std::string bytes;
    for (const int64_t token : tokens) {
      // A model's vocabulary may be padded with ids that have no text.
      if (token >= 0 && token < size()) bytes += texts_[token];
    }
    if (rules_.strips_space() && bytes.starts_with(' ')) bytes.erase(0, 1);
    return repair_utf8(bytes);  // A model may stop in the middle of a character.
  }

 private:
  void read_vocabulary(const Json& vocab, const Json& model, const TokenIds& ids) {
    takes_whole_words_ = model.value("ignore_merges", false);
    fuses_unknown_ = model.value("fuse_unk", false);
    if (model.contains("unk_token")) unknown_ = ids.find(model["unk_token"].get<std::string>());
    byte_tokens_.fill(kNoToken);
    texts_.resize(vocab.size());
    for (const auto& [token, number] : vocab.get_ref<const Json::object_t&>()) {
      const auto id = number.get<int64_t>();
      if (id < 0 || id >= std::ssize(texts_)) fail<IoError>("the id ", id, " of ", quote(token), " leaves a gap");
      const std::string& text = texts_[id] = rules_.text_of(token);
      const auto characters = std::ranges::count_if(token, starts_character);
      if (!rules_.is_byte_level()) {
        if (takes_whole_words_ || characters == 1) words_.emplace(token, id);
        continue;
      }
      // An added token may be written as it is, and not as the signs of its bytes.
      const auto is_blank = [](unsigned char byte) { return byte <= ' ' || byte == 0x7F; };
      if (characters != std::ssize(text) || std::ranges::any_of(token, is_blank)) continue;
      if (characters == 1) byte_tokens_[static_cast<unsigned char>(text[0])] = id;
      if (takes_whole_words_) words_.emplace(text, id);
    }
    if (rules_.is_byte_level() || !model.value("byte_fallback", false)) return;
    for (std::size_t byte = 0; byte < byte_tokens_.size(); ++byte) {
      byte_tokens_[byte] = ids.find(fmt::format("<0x{:02X}>", byte));
    }
  }

  void read_merges(const Json& merges, const TokenIds& ids) {
    ends_at_spaces_ = !rules_.is_byte_level() && !takes_whole_words_ && ids.find(kSpaceSign) != kNoToken;
    for (const Json& merge : merges) {
      const auto [left, right] = merged_pair(merge);
      merges_.add(ids.at(left), ids.at(right), ids.at(left + right));
      if (right.starts_with(kSpaceSign) && !left.ends_with(kSpaceSign)) ends_at_spaces_ = false;
    }
  }

  void read_added(const Json& source, const TokenIds& ids) {
    const auto normalized = source.value("normalized", std::vector<std::string>());
    for (const std::string& token : source.at("added").get<std::vector<std::string>>()) {
      const int64_t id = added_.emplace_back(ids.at(token));
      texts_[id] = token;
      if (token == kEndOfText) end_token_ = id;
      std::ranges::count(normalized, token) > 0 ? whole_once_normalized_.add(rules_.normalized(token), id)
                                                : whole_.add(token, id);
    }
    const Json refused = source.value("refused", Json::object());
    for (const auto& entry : refused.items()) refused_[ids.at(entry.key())] = entry.value().get<std::string>();
  }

  // How much of `word` no merge joins to the rest. To Llama's tokenizer a whole book is one word.
  std::size_t unmerged_start(std::string_view word) const {
    if (!ends_at_spaces_) return word.size();
    std::size_t signs = 0;
    while (word.substr(signs).starts_with(kSpaceSign)) signs += kSpaceSign.size();
    return std::min(word.find(kSpaceSign, signs), word.size());
  }

  int64_t find_word(std::string_view word) const {
    const auto found = words_.empty() ? words_.end() : words_.find(std::string(word));
    return found == words_.end() ? kNoToken : found->second;
  }

  // `symbols` is room to work in.
  void encode_word(std::string_view word, std::vector<int64_t>& symbols, std::vector<int64_t>& tokens) const {
    if (const int64_t whole = takes_whole_words_ ? find_word(word) : kNoToken; whole != kNoToken) {
      tokens.push_back(whole);
      return;
    }
    const auto of_byte = [&](unsigned char byte) { return byte_tokens_[byte]; };
    const bool by_bytes = rules_.is_byte_level();
    symbols.clear();
    for (std::size_t at = 0, end = 1; at < word.size(); at = end++) {
      while (!by_bytes && end < word.size() && !starts_character(word[end])) ++end;
      const std::string_view symbol = word.substr(at, end - at);
      if (const int64_t own = by_bytes ? of_byte(symbol[0]) : find_word(symbol); own != kNoToken) {
        symbols.push_back(own);
      } else if (std::ranges::count(symbol, kNoToken, of_byte) == 0) {
        std::ranges::transform(symbol, std::back_inserter(symbols), of_byte);
      } else if (unknown_ != kNoToken && !(fuses_unknown_ && !symbols.empty() && symbols.back() == unknown_)) {
        symbols.push_back(unknown_);
      }
    }
    merges_.apply(symbols, tokens);
  }

  std::string json_;
  TextRules rules_;
  std::vector<int64_t> before_;
  std::vector<int64_t> after_;
  std::vector<std::string> texts_;  // the bytes of each token
  std::array<int64_t, 256> byte_tokens_{};
  std::unordered_map<std::string, int64_t> words_;  // the tokens that are looked up by their text
  Merges merges_;
  bool takes_whole_words_ = false;
  bool ends_at_spaces_ = false;
  int64_t unknown_ = kNoToken;  // without one, what has no token is left out
  bool fuses_unknown_ = false;
  std::vector<int64_t> added_;
  WholeTokens whole_;
  WholeTokens whole_once_normalized_;
  std::unordered_map<int64_t, std::string> refused_;
  std::optional<int64_t> end_token_;
  std::string generation_;
};

}  // namespace

Json bpe_rules(const Json& source) {
  return source.contains("rules") ? source["rules"] : gpt2_rules(source.at("prefix_space").get<bool>());
}

std::pair<std::string, std::string> merged_pair(const Json& merge) {
  if (merge.is_array()) return {merge.at(0).get<std::string>(), merge.at(1).get<std::string>()};
  const auto line = merge.get<std::string>();
  const std::size_t space = line.find(' ');
  if (space == std::string::npos) fail<IoError>("the merge ", quote(line), " is not two tokens");
  return {line.substr(0, space), line.substr(space + 1)};
}

TokenizerPtr make_bpe(const Json& source) { return std::make_shared<Bpe>(source); }

std::u32string bpe_left_out(const Tokenizer& tokenizer, std::string_view text) {
  const auto* bpe = dynamic_cast<const Bpe*>(&tokenizer);
  return bpe != nullptr ? bpe->left_out(text) : std::u32string();
}

GenerationSettings generation_settings(const Tokenizer& tokenizer) {
  if (const auto* bpe = dynamic_cast<const Bpe*>(&tokenizer); bpe != nullptr && bpe->has_generation())
    return bpe->generation();
  const std::optional<int64_t> end = tokenizer.end_token();
  return {.eos_token_id = end ? std::vector{*end} : std::vector<int64_t>()};
}

}  // namespace tensordict::detail
