#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace tensordict {

/// Turns UTF-8 text into tokens and back.
class Tokenizer {
 public:
  /// `registry.add<Tokenizer>(type, factory)` lets runs be opened with a tokenizer of your own: the factory is given
  /// what `to_json` wrote.
  using Section = std::string;

  virtual ~Tokenizer() = default;

  /// The number of tokens.
  virtual int64_t size() const = 0;
  /// Throws ConfigError, naming the character, for text that has no tokens.
  virtual std::vector<int64_t> encode(std::string_view text) const = 0;
  virtual std::string decode(std::span<const int64_t> tokens) const = 0;
  /// The token that ends a text, if there is one.
  virtual std::optional<int64_t> end_token() const = 0;
  /// A JSON object with a "type", for checkpoints. The built-in types are "characters" and "bpe".
  virtual std::string to_json() const = 0;
};

using TokenizerPtr = std::shared_ptr<const Tokenizer>;

/// One token for each distinct character of `text`, in order of code point. With `end_token`, token 0 is kept for
/// the start and the end of a text. In a build with utf8proc, it brings every text to Unicode's NFC first.
TokenizerPtr character_tokenizer(std::string_view text, bool end_token = false);

/// The BPE of a Hugging Face folder, with its stop tokens and its settings for `generate`.
/// Throws IoError, naming the field, for any other tokenizer.
TokenizerPtr pretrained_tokenizer(const std::filesystem::path& folder);

}  // namespace tensordict
