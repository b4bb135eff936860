#pragma once

#include <tensordict/models/games/search/plain_rules.h>
#include <tensordict/models/games/search/slots.h>

#include <mutex>

namespace tensordict::detail {

/// The nodes of a search: their slots, their states, and the game that makes them.
///
/// A state is a row of the tree. That of a game of plain rules is some bytes in its slot, and enters the tree only if
/// it becomes a root or someone has asked for the tree.
class Nodes {
 public:
  /// `pending` as in Slots.
  Nodes(std::shared_ptr<const Game> game, const TensorDict& roots, bool pending);

  const Game& game() const { return *game_; }
  bool is_turn_based() const { return reader_.is_turn_based(); }
  /// Null unless the states are bytes.
  const PlainRules* rules() const { return rules_ ? &*rules_ : nullptr; }
  Slots& slots() { return slots_; }
  const Slots& slots() const { return slots_; }
  const std::vector<int32_t>& roots() const { return roots_; }
  /// The factor of what follows a move from `slot`.
  float discount(const Slot& slot) const { return slot.is_chance() ? 1 : discount_; }

  /// Adds the node after each edge and returns them, or throws and adds none.
  const std::vector<int32_t>& expand(const std::vector<Edge>& edges);
  /// Whether the states of these slots are a batch already, as `Game::step` gave it.
  bool is_at_hand(const std::vector<int32_t>& list) const { return latest_states_ && list == latest_; }
  /// A tensordict that the caller may add keys to.
  TensorDict states(const std::vector<int32_t>& list);

  /// Makes each root's child at its action the root. A final root stays.
  void reroot(std::span<const int64_t> actions);

  at::Tensor ids(const std::vector<int32_t>& list) const;
  /// With every node, from now on.
  const Tree& tree();
  TensorDict root_states() const { return tree_.gather(ids(roots_)); }

 private:
  void step_bytes(const std::vector<Edge>& edges);
  void step_batch(const std::vector<Edge>& edges);
  void open(const Turns& turns, int64_t row, int32_t index, Edge from);
  TensorDict describe(const std::vector<int32_t>& list);
  /// Adds slots whose parents are in the tree to it.
  void enter(const std::vector<int32_t>& list, const TensorDict& states);
  void note_ids(const std::vector<int32_t>& list, const at::Tensor& ids);
  void drop_history();

  std::shared_ptr<const Game> game_;
  TurnReader reader_;
  std::optional<PlainRules> rules_;
  float discount_;
  Slots slots_;
  Tree tree_;
  std::vector<NodeId> ids_;  // by slot, for those in the tree
  std::vector<int32_t> roots_;
  std::vector<int32_t> latest_;
  std::optional<TensorDict> latest_states_;
  std::once_flag filled_;
  bool is_watched_ = false;
};

}  // namespace tensordict::detail
