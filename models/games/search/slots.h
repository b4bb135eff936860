#pragma once

// The counts that a search keeps for its nodes, on the CPU wherever the states are.

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>
#include <limits>
#include <vector>

namespace tensordict::detail {

constexpr int32_t kNoSlot = -1;
constexpr int32_t kIllegal = -2;
constexpr float kInfinity = std::numeric_limits<float>::infinity();
/// Actions are scanned this many at a time.
constexpr int64_t kLanes = 4;

/// An action in the state of a slot.
struct Edge {
  int32_t slot = kNoSlot;
  int32_t action = 0;
};

struct Slot {
  enum class Status : std::uint8_t { Unevaluated, Open, Final };

  Edge from{};         // no slot at a root
  int32_t visits = 0;  // of all its actions
  float value = 0;     // the network's, to the player to move
  std::int16_t player = 0;
  Status status = Status::Unevaluated;
  bool in_tree = false;

  bool is_final() const { return status == Status::Final; }
  bool is_chance() const { return player < 0; }
};

/// The actions of one slot. Each array is padded to `Slots::lanes` with actions that are not legal.
struct Edges {
  float* mean;  // of the returns, to the player who takes the action; minus infinity if it is not legal
  int32_t* visits;
  float* prior;  // or the probability of an outcome of chance
  int32_t* child;

  bool legal(int64_t action) const { return child[action] != kIllegal; }
};

/// All that belongs to a node lies in one block, of three cache lines in Connect Four.
class Slots {
 public:
  struct Sizes {
    int64_t actions;
    int64_t players;
    int64_t state;  // in bytes; 0 if the states are kept elsewhere
    int64_t state_alignment;
    bool pending;
  };
  explicit Slots(const Sizes& sizes);

  int64_t actions() const { return actions_; }
  int64_t lanes() const { return lanes_; }
  int64_t players() const { return players_; }
  /// The bytes of one slot.
  int64_t stride() const { return stride_; }

  Slot& operator[](int32_t index) const { return *part<Slot>(index, 16 * lanes_); }
  Edges edges(int32_t index) const {
    return {part<float>(index, 0), part<int32_t>(index, 4 * lanes_), part<float>(index, 8 * lanes_),
            part<int32_t>(index, 12 * lanes_)};
  }
  int32_t& child(Edge edge) const { return edges(edge.slot).child[edge.action]; }
  /// [players]: what the step that led here paid.
  float* reward(int32_t index) const { return part<float>(index, reward_at_); }
  /// [players]: the mean of what the visits found this state to be worth.
  float* worth(int32_t index) const { return reward(index) + players_; }
  /// [lanes]: the visits of each action that wait for the network.
  int32_t* pending(int32_t index) const { return part<int32_t>(index, pending_at_); }
  std::byte* state(int32_t index) const { return part<std::byte>(index, state_at_); }

  void prefetch(int32_t index) const {
    constexpr int64_t kLine = 64;
    constexpr int64_t kMost = 8 * kLine;
    for (int64_t offset = 0; offset < std::min(stride_, kMost); offset += kLine) {
      __builtin_prefetch(part<std::byte>(index, offset));
    }
  }

  /// Says about how many slots are soon to be taken, so that the memory moves once at most.
  void expect(int64_t count) { expected_ = count; }
  int64_t expected() const { return expected_; }
  /// Replaces `taken` by `count` slots of any content. Pointers into the slots are no longer valid.
  void take(int64_t count, std::vector<int32_t>& taken);
  /// Fills a slot that was taken, but for its reward and its state. `legal` is null in a final state.
  void open(int32_t index, Edge from, int64_t player, const bool* legal, const float* chance) const;
  /// Frees slots that were taken and not linked.
  void give_back(const std::vector<int32_t>& taken) { free_.insert(free_.end(), taken.begin(), taken.end()); }
  /// Frees these slots and all below them.
  void release(const std::vector<int32_t>& tops);

 private:
  template <class T>
  T* part(int32_t index, int64_t offset) const {
    return reinterpret_cast<T*>(blocks_ + index * stride_ + offset);
  }
  void grow(int64_t least);

  int64_t actions_, lanes_, players_;
  int64_t reward_at_, pending_at_, state_at_, stride_;
  bool has_pending_;
  at::Tensor memory_;
  std::byte* blocks_ = nullptr;
  int64_t capacity_ = 0;
  int64_t touched_ = 0;
  int64_t expected_ = 0;
  std::vector<int32_t> free_;
};

}  // namespace tensordict::detail
