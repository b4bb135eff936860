#pragma once

#include <functional>
#include <memory>
#include <string_view>

namespace tensordict::detail {

using TakeText = std::function<void(std::string_view text)>;

/// Throws ConfigError if `text` is not UTF-8.
void check_utf8(std::string_view text);

/// A regular expression of a tokenizer.json, with the meaning that Oniguruma gives it there.
class WordPattern {
 public:
  /// Throws IoError for one that is malformed, that can match an empty text, or that PCRE2 might read in another way.
  explicit WordPattern(std::string_view expression);
  static WordPattern literal(std::string_view text);

  /// Hands over each match and, with `keep_gaps`, what lies between them. `text` must be UTF-8.
  void split(std::string_view text, bool keep_gaps, const TakeText& take) const;

 private:
  std::shared_ptr<const void> code_;
};

}  // namespace tensordict::detail
