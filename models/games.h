#pragma once

// Games of any number of players, with turns in any order and dice. docs/games.md goes from the rules to an opponent.

#include <tensordict/models/registry.h>
#include <tensordict/models/search.h>

#include <cstddef>
#include <new>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

namespace tensordict {

/// A game whose states say whose turn it is. They hold whatever the rules and the network read, and:
///  - `player`: int64 [], who moves, from 0, or `kChance`.
///  - `legal`: bool [actions], what may be played, or what chance may choose. A state with none is final.
///  - `reward`: float [players], what the step that led here paid each player.
///  - `chance`: float [actions], each outcome's probability where chance moves. A game without dice needs none.
///
/// The network sees only states in which a player moves. Its `value` is [players], in the players' order, or for two
/// opponents one number for the player to move. `registry.add<TurnBasedGame>(type, factory)` gives a game a name.
class TurnBasedGame : public Game {
 public:
  static constexpr int64_t kChance = -1;

  virtual int64_t players() const = 0;
  /// `count` states before the first move.
  virtual TensorDict start(int64_t count) const = 0;
  /// What follows a player's move counts this much, for every player.
  double discount() const override { return 1; }

  /// Reorderings that change nothing about the game, of batch size [symmetries]; the identity should be among them.
  /// Each int64 entry says from where each element of the state's flattened entry of that key is taken.
  /// The one of `legal` reorders the policy too.
  virtual TensorDict symmetries() const;
  /// Lines of text that show a person one state, of batch size [].
  virtual std::string show(const TensorDict& state) const;
  /// What a person calls an action or an outcome of chance.
  virtual std::string action_name(int64_t action) const { return std::to_string(action); }
};

/// The reflections and rotations of a grid, as orders of its cells: int64 [4, rows * columns], or 8 for a square.
/// The first is the identity, and the second swaps left and right.
at::Tensor grid_symmetries(int64_t rows, int64_t columns);

struct GameShape {
  int64_t players = 2;
  int64_t actions = 0;           ///< Enough for the players' moves, and for the outcomes of chance.
  std::vector<int64_t> board{};  ///< The shape of what the network reads.
};

namespace detail {

/// `Rules` without the type of its state, whose bytes are aligned for it.
class PlainGame : public TurnBasedGame {
 public:
  int64_t players() const final { return shape_.players; }
  TensorDict start(int64_t count) const final;
  /// Throws IndexError for an action that is not legal.
  TensorDict step(const TensorDict& states, const at::Tensor& actions) const final;
  std::string show(const TensorDict& state) const final;
  const GameShape& shape() const { return shape_; }

 protected:
  PlainGame(GameShape shape, std::size_t size, std::size_t alignment);
  TensorDict from_bytes(std::span<const std::byte> states) const;

 private:
  friend class PlainRules;

  virtual void first_bytes(std::byte* state) const = 0;
  virtual void play_bytes(const std::byte* from, int64_t action, std::byte* to, std::span<float> reward) const = 0;
  /// Gives the player.
  virtual int64_t turn_bytes(const std::byte* state, std::span<bool> legal) const = 0;
  virtual void chance_bytes(const std::byte* state, std::span<float> chance) const = 0;
  virtual void observe_bytes(const std::byte* state, std::span<float> board) const = 0;
  virtual std::string draw_bytes(const std::byte* state) const = 0;

  GameShape shape_;
  std::size_t size_;
  std::size_t alignment_;
};

}  // namespace detail

/// A `TurnBasedGame` written for one plain `State` at a time, which `Search` plays with no tensors in between.
/// Its tensordicts have `board`, `player`, `legal`, `reward`, `chance`, and the bytes of the struct as `state`.
template <class State>
class Rules : public detail::PlainGame {
  static_assert(std::is_trivially_copyable_v<State> && alignof(State) <= 16,
                "A State is copied as bytes: use numbers and std::array, not std::vector or std::string.");

 public:
  /// Throws ConfigError for a size below 1.
  explicit Rules(GameShape shape) : PlainGame(std::move(shape), sizeof(State), alignof(State)) {}

  virtual State first() const = 0;
  /// Who moves, or `kChance`.
  virtual int64_t player(const State& state) const = 0;
  /// Sets what may be played, or what chance may choose; nothing once the game is over. `allowed` comes all false.
  virtual void legal(const State& state, std::span<bool> allowed) const = 0;
  /// Makes a legal move, and sets what it pays each player. `reward` comes all 0.
  virtual void play(State& state, int64_t action, std::span<float> reward) const = 0;
  /// Writes what the network reads. `board` comes all 0.
  virtual void observe(const State& state, std::span<float> board) const = 0;
  /// Where chance moves, each outcome's probability. They come equal among the legal ones.
  virtual void chance(const State& /*state*/, std::span<float> /*probabilities*/) const {}
  /// Lines of text that show a person the state.
  virtual std::string draw(const State& /*state*/) const { return {}; }

  /// Positions of your own as a batch, to search from.
  TensorDict states(const std::vector<State>& list) const { return from_bytes(std::as_bytes(std::span(list))); }

 private:
  static const State& typed(const std::byte* state) { return *reinterpret_cast<const State*>(state); }

  void first_bytes(std::byte* state) const final { new (state) State(first()); }
  void play_bytes(const std::byte* from, int64_t action, std::byte* to, std::span<float> reward) const final {
    play(*new (to) State(typed(from)), action, reward);
  }
  int64_t turn_bytes(const std::byte* state, std::span<bool> allowed) const final {
    legal(typed(state), allowed);
    return player(typed(state));
  }
  void chance_bytes(const std::byte* state, std::span<float> out) const final { chance(typed(state), out); }
  void observe_bytes(const std::byte* state, std::span<float> board) const final { observe(typed(state), board); }
  std::string draw_bytes(const std::byte* state) const final { return draw(typed(state)); }
};

/// The defaults are tic-tac-toe. Connect Four is `{.rows = 6, .columns = 7, .k = 4, .gravity = true}`.
struct KInARowOptions {
  int64_t rows = 3;
  int64_t columns = 3;
  int64_t k = 3;
  bool gravity = false;  ///< An action names a column, which fills from row 0, rather than `row * columns + column`.
};

/// Two players take turns to place a stone, on up to 1,024 cells. The first with `k` in a line gets 1, and the other
/// -1. `board` is float32 [2 * rows * columns]: 1 for each stone of the player to move, then of the other.
std::shared_ptr<TurnBasedGame> make_k_in_a_row(const KInARowOptions& options = {});

/// Othello on 8 by 8 cells, which pays 1 and -1. An action is `8 * row + column`, or 64 to pass when nothing else can
/// be played. `board` is float32 [2 * 64]: the discs of the player to move, then those of the other.
std::shared_ptr<TurnBasedGame> make_othello();

struct PigOptions {
  int64_t players = 2;
  int64_t goal = 100;
};

/// Pig: roll a die (action 0) as often as you dare, then hold (1) to bank its sum; a one loses that sum and the turn.
/// Chance chooses from 2 to 7, for the faces. The first to reach the goal gets 1, and the others share -1.
/// `board` has the turn's sum and the scores from the mover's on, all over the goal, and then a 1 for the mover.
std::shared_ptr<TurnBasedGame> make_pig(const PigOptions& options = {});

/// The game that a section such as `data.game` names by its `type`, or k in a row if it has none.
std::shared_ptr<TurnBasedGame> make_game(const Config& section, const Registry& registry = Registry::builtin());

}  // namespace tensordict
