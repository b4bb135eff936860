#include <tensordict/core/support/message.h>
#include <tensordict/models/support/encoding.h>
#include <tensordict/models/text/bpe.h>
#include <tensordict/models/text/piecewise.h>
#include <tensordict/models/text/stored.h>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <array>
#include <queue>
#include <unordered_map>

namespace tensordict::detail {
namespace {

// GPT-2's pattern, with White_Space because PCRE2's \s also takes U+180E.
constexpr std::string_view kWords = R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\p{White_Space}\p{L}\p{N}]+)"
                                    R"(|\p{White_Space}+(?!\P{White_Space})|\p{White_Space}+)";

PCRE2_SPTR units(std::string_view text) { return reinterpret_cast<PCRE2_SPTR>(text.data()); }

// Calls `visit` with each word of the text. The pattern matches at every position, so nothing is skipped.
template <class Visit>
void for_each_word(std::string_view text, const Visit& visit) {
  static const std::unique_ptr<pcre2_code, decltype(&pcre2_code_free)> pattern = [] {
    int error = 0;
    PCRE2_SIZE offset = 0;
    pcre2_code* code =
        pcre2_compile(units(kWords), kWords.size(), PCRE2_UTF | PCRE2_ANCHORED, &error, &offset, nullptr);
    if (code == nullptr) fail<Error>("tokenizer: needs PCRE2 10.40 or newer, with Unicode support");
    pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);  // Without a JIT, matching is only slower.
    return std::unique_ptr<pcre2_code, decltype(&pcre2_code_free)>(code, &pcre2_code_free);
  }();
  const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> match(pcre2_match_data_create(1, nullptr),
                                                                                  &pcre2_match_data_free);
  for (std::size_t start = 0; start < text.size();) {
    // The first call checks all of the text.
    const uint32_t flags = start == 0 ? 0 : PCRE2_NO_UTF_CHECK;
    const int status = pcre2_match(pattern.get(), units(text), text.size(), start, flags, match.get(), nullptr);
    if (status <= PCRE2_ERROR_UTF8_ERR1 && status >= PCRE2_ERROR_UTF8_ERR21) fail<ConfigError>("the text is not UTF-8");
    if (status < 0) fail<Error>("tokenizer: PCRE2 failed with code ", status, " at byte ", start);
    const std::size_t end = pcre2_get_ovector_pointer(match.get())[1];
    visit(text.substr(start, end - start));
    start = end;
  }
}

// The visible character that stands for each byte in a vocabulary.
std::array<char32_t, 256> byte_symbols() {
  std::array<char32_t, 256> symbols{};
  char32_t spare = 256;
  for (char32_t byte = 0; byte < 256; ++byte) {
    const bool visible = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    symbols[byte] = visible ? byte : spare++;
  }
  return symbols;
}

class Bpe final : public PiecewiseTokenizer {
 public:
  explicit Bpe(const Json& source)
      : json_(source.dump()),
        prefix_space_(source.at("prefix_space").get<bool>()),
        before_(source.value("before", std::vector<int64_t>())),
        after_(source.value("after", std::vector<int64_t>())) {
    const auto ids = source.at("vocab").get<std::unordered_map<std::string, int64_t>>();
    const auto id_of = [&](const std::string& token) {
      const auto found = ids.find(token);
      if (found == ids.end()) fail<IoError>("the vocabulary lacks the token ", quote(token));
      return found->second;
    };

    std::unordered_map<char32_t, char> bytes;
    const std::array<char32_t, 256> symbols = byte_symbols();
    for (std::size_t byte = 0; byte < symbols.size(); ++byte) {
      bytes[symbols[byte]] = static_cast<char>(byte);
      byte_tokens_[byte] = id_of(encode_utf8({&symbols[byte], 1}));
    }
    texts_.resize(ids.size());
    for (const auto& [token, id] : ids) {
      if (id < 0 || id >= std::ssize(texts_)) fail<IoError>("the id ", id, " of ", quote(token), " leaves a gap");
      for (const char32_t symbol : decode_utf8(token, "the vocabulary")) {
        const auto byte = bytes.find(symbol);
        texts_[id] += byte == bytes.end() ? encode_utf8({&symbol, 1}) : std::string(1, byte->second);
      }
    }
    for (const std::string& token : source.at("added").get<std::vector<std::string>>()) {
      if (token.empty()) fail<IoError>("an added token is empty");
      texts_[added_.emplace_back(id_of(token))] = token;
      if (token == kEndOfText) end_token_ = added_.back();
    }
    const Json refused = source.value("refused", Json::object());
    for (const auto& entry : refused.items()) refused_[id_of(entry.key())] = entry.value().get<std::string>();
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
    std::ranges::stable_sort(added_, std::greater(), [&](int64_t id) { return texts_[id].size(); });

    int64_t rank = 0;
    for (const Json& merge : source.at("merges")) {
      const std::string line = merge.is_array() ? merge.at(0).get<std::string>() + ' ' + merge.at(1).get<std::string>()
                                                : merge.get<std::string>();
      const std::size_t space = line.find(' ');
      if (space == std::string::npos) fail<IoError>("the merge ", quote(line), " is not two tokens");
      const std::string left = line.substr(0, space);
      const std::string right = line.substr(space + 1);
      merges_[pair_key(id_of(left), id_of(right))] = {rank++, id_of(left + right)};
    }
  }

  int64_t size() const override { return std::ssize(texts_); }
  std::optional<int64_t> end_token() const override { return end_token_; }
  std::string to_json() const override { return json_; }

  std::optional<GenerationSettings> generation() const {
    if (generation_.empty()) return std::nullopt;
    GenerationSettings settings = parse_generation_fields(generation_);
    std::ranges::copy_if(settings.eos_token_id, std::back_inserter(settings.printed_stops),
                         [&](int64_t id) { return std::ranges::count(added_, id) == 0; });
    return settings;
  }

  void encode_pieces(std::string_view text, const TakeTokens& take) const override {
    take(before_);
    std::size_t start = 0;
    for (std::size_t at = 0; at < text.size();) {
      const auto added =
          std::ranges::find_if(added_, [&](int64_t id) { return text.substr(at).starts_with(texts_[id]); });
      if (added == added_.end()) {
        ++at;
        continue;
      }
      if (const auto field = refused_.find(*added); field != refused_.end()) {
        fail<ConfigError>("the text holds the token ", quote(texts_[*added]), ", for which the tokenizer sets ",
                          field->second, ", and that is not supported");
      }
      encode_plain(text.substr(start, at - start), take);
      take({&*added, 1});
      start = at += texts_[*added].size();
    }
    encode_plain(text.substr(start), take);
    take(after_);
  }

  std::string decode(std::span<const int64_t> tokens) const override {
    std::string bytes;
    for (const int64_t token : tokens) {
      // A model's vocabulary may be padded with ids that have no text.
      if (token >= 0 && token < size()) bytes += texts_[token];
    }
    return repair_utf8(bytes);  // A model may stop in the middle of a character.
  }

 private:
  struct Merge {
    int64_t rank;
    int64_t token;
  };

  static uint64_t pair_key(int64_t left, int64_t right) {
    return static_cast<uint64_t>(left) << 32U | static_cast<uint32_t>(right);
  }

  void encode_plain(std::string_view text, const TakeTokens& take) const {
    const bool prefix = prefix_space_ && !text.empty() && text.front() != ' ';
    const std::string spaced = prefix ? ' ' + std::string(text) : std::string();
    std::vector<int64_t> tokens;
    for_each_word(prefix ? spaced : text, [&](std::string_view word) {
      encode_word(word, tokens);
      if (tokens.size() >= kPieceSize) take(std::exchange(tokens, {}));
    });
    take(tokens);
  }

  // Joins the best-ranked neighbours first, leftmost among equals. The heap keeps a very long word cheap.
  void encode_word(std::string_view word, std::vector<int64_t>& tokens) const {
    struct Piece {
      int64_t token;  // -1 once joined to the piece before
      int64_t previous;
      int64_t next;
    };
    const int64_t end = std::ssize(word);
    std::vector<Piece> pieces(end);
    for (int64_t i = 0; i < end; ++i) pieces[i] = {byte_tokens_[static_cast<unsigned char>(word[i])], i - 1, i + 1};

    const auto merge_at = [&](int64_t i) -> const Merge* {
      if (i < 0 || pieces[i].token < 0 || pieces[i].next == end) return nullptr;
      const auto found = merges_.find(pair_key(pieces[i].token, pieces[pieces[i].next].token));
      return found == merges_.end() ? nullptr : &found->second;
    };
    using Candidate = std::pair<int64_t, int64_t>;  // rank, position
    std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> candidates;
    const auto offer = [&](int64_t i) {
      if (const Merge* merge = merge_at(i)) candidates.emplace(merge->rank, i);
    };

    for (int64_t i = 0; i < end; ++i) offer(i);
    while (!candidates.empty()) {
      const auto [rank, i] = candidates.top();
      candidates.pop();
      const Merge* merge = merge_at(i);
      if (merge == nullptr || merge->rank != rank) continue;
      Piece& right = pieces[pieces[i].next];
      right.token = -1;
      pieces[i].token = merge->token;
      pieces[i].next = right.next;
      if (right.next != end) pieces[right.next].previous = i;
      offer(pieces[i].previous);
      offer(i);
    }
    for (int64_t i = 0; i != end; i = pieces[i].next) tokens.push_back(pieces[i].token);
  }

  std::string json_;
  bool prefix_space_;
  std::vector<int64_t> before_;
  std::vector<int64_t> after_;
  std::vector<std::string> texts_;  // the bytes of each token
  std::array<int64_t, 256> byte_tokens_{};
  std::unordered_map<uint64_t, Merge> merges_;
  std::vector<int64_t> added_;  // longest first
  std::unordered_map<int64_t, std::string> refused_;
  std::optional<int64_t> end_token_;
  std::string generation_;
};

}  // namespace

TokenizerPtr make_bpe(const Json& source) { return std::make_shared<Bpe>(source); }

std::optional<GenerationSettings> bpe_generation_settings(const Tokenizer& tokenizer) {
  const auto* bpe = dynamic_cast<const Bpe*>(&tokenizer);
  return bpe != nullptr ? bpe->generation() : std::nullopt;
}

TokenizerPtr bpe_from_json(const std::string& json) {
  try {
    return make_bpe(parse_json_object(json).value);
  } catch (const std::exception& error) {
    fail<IoError>("the stored tokenizer is damaged: ", error.what());
  }
}

}  // namespace tensordict::detail
