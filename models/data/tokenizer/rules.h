#pragma once

// What a tokenizer.json does to a text before and after byte-pair encoding, as the `tokenizers` library does it.

#include <tensordict/core/io/json.h>
#include <tensordict/models/data/tokenizer/pattern.h>

namespace tensordict::detail {

/// SentencePiece's sign for a space.
constexpr std::string_view kSpaceSign = "\u2581";

// The "normalizer", "pre_tokenizer" and "decoder" of transformers' classes.
Json gpt2_rules(bool prefix_space);
Json qwen2_rules();
Json llama_rules(const std::string& prepend_scheme);

/// The steps of a normalizer, a pre_tokenizer or a decoder, without the Sequences around them.
std::vector<Json> rule_steps(const Json& rule);

/// `text` with `to` for each `from`, which is not empty.
std::string replace_each(std::string_view text, std::string_view from, std::string_view to);

class TextRules {
 public:
  /// Throws IoError, naming the rule, for one that is not supported.
  explicit TextRules(const Json& rules);

  /// Whether the vocabulary spells bytes, and not characters.
  bool is_byte_level() const { return byte_level_; }
  bool normalizes() const { return !normalizers_.empty(); }
  std::string normalized(std::string_view text) const;
  /// Hands over the words, across which nothing is merged. `text` is UTF-8, and `is_start` if no token precedes it.
  void split(std::string_view text, bool is_start, const TakeText& take) const { split_from(0, text, is_start, take); }

  /// The bytes that a token of the vocabulary stands for.
  std::string text_of(const std::string& token) const;
  /// Whether decoding drops a space at the start.
  bool strips_space() const { return strips_space_; }

 private:
  using Splitter = std::function<void(std::string_view text, bool is_start, const TakeText& take)>;

  void add_normalizer(const Json& step);
  void add_splitter(const Json& step);
  void split_at(const WordPattern& pattern, bool keep_gaps = true);
  void read_decoder(const Json& decoder);
  void split_from(std::size_t step, std::string_view text, bool is_start, const TakeText& take) const;

  std::vector<std::function<std::string(std::string_view)>> normalizers_;
  std::vector<Splitter> splitters_;
  bool byte_level_ = false;
  bool reads_space_sign_ = false;
  bool reads_byte_tokens_ = false;
  bool strips_space_ = false;
};

}  // namespace tensordict::detail
