#include <tensordict/models/data/tokenizer/stream.h>

#include <utility>

namespace tensordict::detail {

std::string decode_after(const Tokenizer& tokenizer, std::span<const int64_t> before, std::span<const int64_t> tokens) {
  std::vector<int64_t> all(before.begin(), before.end());
  all.insert(all.end(), tokens.begin(), tokens.end());
  const std::string start = tokenizer.decode(before);
  const std::string whole = tokenizer.decode(all);
  return whole.starts_with(start) ? whole.substr(start.size()) : tokenizer.decode(tokens);
}

std::string TextStream::add(int64_t token) {
  held_.push_back(token);
  std::string text = rest();
  // A tokenizer shows the start of a character as U+FFFD.
  if (text.empty() || text.ends_with("\uFFFD")) return {};
  before_ = std::exchange(held_, {});
  return text;
}

}  // namespace tensordict::detail
