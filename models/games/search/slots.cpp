#include <tensordict/core/index/row_kernel.h>
#include <tensordict/core/support/memory.h>
#include <tensordict/core/support/message.h>
#include <tensordict/models/games/search/slots.h>

#include <algorithm>
#include <cstring>

namespace tensordict::detail {
namespace {

int64_t round_up(int64_t number, int64_t unit) { return (number + unit - 1) / unit * unit; }

}  // namespace

Slots::Slots(const Sizes& sizes)
    : actions_(sizes.actions),
      lanes_(round_up(sizes.actions, kLanes)),
      players_(sizes.players),
      reward_at_(16 * lanes_ + static_cast<int64_t>(sizeof(Slot))),
      pending_at_(reward_at_ + 8 * players_),
      state_at_(round_up(pending_at_ + (sizes.pending ? 4 * lanes_ : 0), sizes.state_alignment)),
      stride_(round_up(state_at_ + sizes.state, 16)),
      has_pending_(sizes.pending) {}

void Slots::grow(int64_t least) {
  constexpr int64_t kMostSlots = std::numeric_limits<int32_t>::max();
  // Memory that is never touched costs nothing, but the tree of a small game fills up long before its simulations end.
  constexpr int64_t kMostBytesAhead = int64_t{256} << 20;
  if (least > kMostSlots) fail<TreeError>("Search: there is room for at most ", kMostSlots, " nodes");
  const int64_t ahead = std::min(2 * expected_, kMostBytesAhead / stride_);
  const int64_t capacity = std::min(std::max(2 * capacity_, least + ahead), kMostSlots);
  if (const int64_t bytes = capacity * stride_; bytes > 2 * kMostBytesAhead) {
    check_memory(static_cast<double>(bytes), c10::str("Search: a tree of over ", touched_, " nodes"));
  }
  const at::Tensor memory = allocate({capacity * stride_}, at::kByte);
  advise_huge_pages(memory);
  auto* blocks = static_cast<std::byte*>(memory.mutable_data_ptr());
  std::copy_n(blocks_, touched_ * stride_, blocks);
  memory_ = memory;
  blocks_ = blocks;
  capacity_ = capacity;
}

void Slots::take(int64_t count, std::vector<int32_t>& taken) {
  const int64_t reused = std::min<int64_t>(count, std::ssize(free_));
  if (touched_ + count - reused > capacity_) grow(touched_ + count - reused);
  taken.assign(free_.end() - reused, free_.end());
  free_.resize(free_.size() - reused);
  while (std::ssize(taken) < count) taken.push_back(static_cast<int32_t>(touched_++));
}

void Slots::open(int32_t index, Edge from, int64_t player, const bool* legal, const float* chance) const {
  using Status = Slot::Status;
  const bool is_chance = legal != nullptr && player < 0;
  (*this)[index] = {.from = from,
                    .player = static_cast<std::int16_t>(legal != nullptr ? player : 0),
                    .status = legal == nullptr ? Status::Final
                              : is_chance      ? Status::Open
                                               : Status::Unevaluated};
  const Edges actions = edges(index);
  const int64_t known = legal != nullptr ? actions_ : 0;
  for (int64_t a = 0; a < lanes_; ++a) {
    const bool allowed = a < known && legal[a];
    actions.mean[a] = allowed ? 0 : -kInfinity;
    actions.visits[a] = 0;
    actions.prior[a] = 0;
    actions.child[a] = allowed ? kNoSlot : kIllegal;
  }
  std::fill_n(worth(index), players_, 0);
  if (is_chance) std::copy_n(chance, actions_, actions.prior);
  if (has_pending_) std::fill_n(pending(index), lanes_, 0);
}

void Slots::release(const std::vector<int32_t>& tops) {
  std::size_t next = free_.size();
  free_.insert(free_.end(), tops.begin(), tops.end());
  std::size_t end = free_.size();
  // Room for every slot, and for one write past the last, so that the scan needs no branch.
  free_.resize(touched_ + 1);
  constexpr std::size_t kAhead = 16;
  for (; next < end; ++next) {
    if (next + kAhead < end) __builtin_prefetch(edges(free_[next + kAhead]).child);
    const int32_t* children = edges(free_[next]).child;
    for (int64_t a = 0; a < actions_; ++a) {
      free_[end] = children[a];
      end += children[a] >= 0 ? 1 : 0;
    }
  }
  free_.resize(end);
}

}  // namespace tensordict::detail
