#pragma once

#include <tensordict/models/data/tokenizer.h>

#include <functional>

namespace tensordict::detail {

using TakeTokens = std::function<void(std::span<const int64_t> tokens)>;

/// A tokenizer that hands its tokens over a few at a time, so that a long text is never held as int64.
class PiecewiseTokenizer : public Tokenizer {
 public:
  virtual void encode_pieces(std::string_view text, const TakeTokens& take) const = 0;

  std::vector<int64_t> encode(std::string_view text) const final {
    std::vector<int64_t> all;
    encode_pieces(text, [&](std::span<const int64_t> tokens) { all.insert(all.end(), tokens.begin(), tokens.end()); });
    return all;
  }

 protected:
  static constexpr std::size_t kPieceSize = 1U << 14U;
};

}  // namespace tensordict::detail
