#include <tensordict/models/data/tokenizer/merges.h>

#include <queue>

namespace tensordict::detail {
namespace {

uint64_t pair_key(int64_t left, int64_t right) {
  return static_cast<uint64_t>(left) << 32U | static_cast<uint32_t>(right);
}

}  // namespace

void Merges::add(int64_t left, int64_t right, int64_t joined) { merges_[pair_key(left, right)] = {count_++, joined}; }

// The heap keeps a very long word cheap.
void Merges::apply(std::span<const int64_t> word, std::vector<int64_t>& tokens) const {
  struct Piece {
    int64_t token;  // -1 once joined to the piece before
    int64_t previous;
    int64_t next;
  };
  const int64_t end = std::ssize(word);
  std::vector<Piece> pieces(end);
  for (int64_t i = 0; i < end; ++i) pieces[i] = {word[i], i - 1, i + 1};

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

}  // namespace tensordict::detail
