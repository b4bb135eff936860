#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace tensordict::detail {

/// Turns UTF-8 text into tokens and back.
class Tokenizer {
 public:
  virtual ~Tokenizer() = default;

  /// The number of tokens.
  virtual int64_t size() const = 0;
  /// Throws ConfigError, naming the character, for text that has no tokens.
  virtual std::vector<int64_t> encode(std::string_view text) const = 0;
  virtual std::string decode(std::span<const int64_t> tokens) const = 0;
  /// The token that ends a text, if there is one.
  virtual std::optional<int64_t> end_token() const = 0;
  /// A JSON object whose "type" is "characters" or "bpe", for checkpoints.
  virtual std::string to_json() const = 0;
};

using TokenizerPtr = std::shared_ptr<const Tokenizer>;

/// Reads what `to_json` wrote.
TokenizerPtr tokenizer_from_json(const std::string& json);

}  // namespace tensordict::detail
