#pragma once

// What the sources of text share: which vocabulary they use, and how they hold its tokens.

#include <tensordict/models/config/fields.h>
#include <tensordict/models/data/tokenizer/characters.h>
#include <tensordict/models/dataset.h>

namespace tensordict::detail {

Field normalize_field();

/// Gives the tokenizer of a data section: the trained model's if it has one, grown if it may be, and otherwise one
/// token for each character of the texts that are added.
class Vocabulary {
 public:
  /// Reads the field `normalize`. With `end_token`, token 0 must be the end of a text.
  Vocabulary(const DataConfig& config, bool end_token);

  /// `text` as the tokenizer reads it.
  std::string spelled(std::string_view text) const;
  void add(std::string_view text);
  /// Warns of the characters that are new to a trained model, or that its tokenizer leaves out.
  TokenizerPtr tokenizer() const;

 private:
  TokenizerPtr start_;
  const CharacterTokenizer* characters_ = nullptr;  // `start_`, if it is one
  bool grows_ = true;
  Warn warn_;  // null unless `start_` is inherited
  CharacterSet found_;
};

/// The tokens of texts, one after another, in the narrowest integers that hold them.
class TokenStore {
 public:
  /// Room for `expected` tokens costs no memory until it is used.
  TokenStore(TokenizerPtr tokenizer, std::size_t expected);

  /// Returns how many tokens `text` has.
  int64_t append(std::string_view text);
  void copy(int64_t start, int64_t count, int64_t* into) const;
  int64_t size() const { return size_; }
  /// [size], sharing the memory.
  at::Tensor tokens() const { return room_.narrow(0, 0, size_); }

 private:
  TokenizerPtr tokenizer_;
  at::Tensor room_;
  int64_t size_ = 0;
};

}  // namespace tensordict::detail
