#pragma once

#include <tensordict/core/tree.h>

#include <ATen/core/Generator.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

namespace tensordict {

class TensorDictModule;

namespace detail {
class Forest;
}  // namespace detail

/// The rules of a game, or a learned model of them, on batches of states.
///
/// States are tensordicts with one batch dimension. They hold whatever the rules and the network read, and:
///  - `legal`: bool [actions], what may be played. A state with no legal action is final.
///  - `reward`: float [], what the action that led here paid the player who took it.
class Game {
 public:
  virtual ~Game() = default;

  /// New states with the same keys, after one legal action (int64, on the CPU) in each of `states`.
  virtual TensorDict step(const TensorDict& states, const at::Tensor& actions) const = 0;
  /// An action is worth its reward plus this times the value of the next state: -1 for two opponents who take turns,
  /// and from 0 to 1 for a single player.
  virtual double discount() const { return -1; }
  /// The size of a great return, such as 1 where a win pays 1; or 0, and a search goes by the returns that it meets.
  virtual double unit() const { return 0; }
};

struct SearchOptions {
  /// `Puct` is AlphaZero's rule. `Gumbel` (Danihelka et al., 2022) improves on the prior even with few simulations.
  enum class Policy : std::uint8_t { Puct, Gumbel };

  double exploration = 1.5;            ///< The weight of the prior, against values in the search's unit.
  double noise = 0;                    ///< The share of a root's prior that each run replaces by Dirichlet noise.
  double noise_alpha = 1;              ///< That noise's concentration; smaller is spikier.
  Key logits_key = "logits";           ///< Where the network writes its policy, [actions].
  Key value_key = "value";             ///< Where it writes the state's value to the player to move, [] or [1].
  std::optional<at::Device> device{};  ///< Where the network is, if the states are elsewhere.

  Policy policy = Policy::Puct;
  int64_t considered = 16;  ///< Gumbel: how many of a root's actions the sequential halving starts with.
  double c_visit = 50;      ///< Gumbel adds `(c_visit + most visits) * c_scale * Q` to an action's logit.
  double c_scale = 0.5;
  double gumbel_scale = 1;  ///< Of the noise that picks a root's actions: 1 to learn, 0 to play at full strength.
  /// Unless it is set, values count in units of the largest below their root, so the rewards' own unit does not matter.
  /// True stretches the range of Q below each root to -1 to 1, and false takes values as they are.
  std::optional<bool> normalize{};
  int64_t parallel = 1;    ///< The most leaves of one root in a call of the network, kept apart by virtual loss.
  double unit = 0;         ///< Above 0, it stands in for `Game::unit`.
  bool accelerate = true;  ///< Whether the network runs through `tensordict::accelerate`, where that pays.
};

/// What a search has found at each root. With `Gumbel`, `policy` is the improved policy, which is the one to learn
/// from, and `action` is the winner of the last run's sequential halving.
struct SearchResult {
  at::Tensor visits;  ///< int64 [roots, actions], with those of earlier runs.
  at::Tensor policy;  ///< float32 [roots, actions]: each action's share of the visits, or its prior if there are none.
  at::Tensor value;   ///< float32 [roots]: the mean return of the visits, or the network's value if there are none.
  at::Tensor action;  ///< int64 [roots]: the most visited, then the best, then the likeliest; -1 at a final state.
};

/// Tree search, as in AlphaZero, from many roots at once. The states below all of them are the nodes of one tree.
/// For dice, extra turns and more players, give it a `TurnBasedGame` of <tensordict/models/games.h>.
class Search {
 public:
  /// Copies `roots`, a batch of states.
  Search(std::shared_ptr<const Game> game, const TensorDict& roots, const SearchOptions& options = {});
  Search(Search&&) noexcept;
  Search& operator=(Search&&) noexcept;
  ~Search();

  /// Adds `simulations` visits to each root that is not final. A round of one visit for every root makes one
  /// `Game::step`, more where dice follow, and one call of `network`, without gradients. Results are on the CPU.
  /// Noise and dice are drawn from `generator`, or from LibTorch's default one.
  SearchResult run(TensorDictModule& network, int64_t simulations, const std::optional<at::Generator>& generator = {});

  /// Plays an action at each root: keeps the subtree below it, with its visits, and frees the other branches.
  /// A final root ignores its action. Throws IndexError, and changes nothing, if another's is not legal.
  void reroot(const at::Tensor& actions);

  /// float32 [roots, actions, players]: the mean return of each action's visits to each player, and 0 without any.
  /// Unless the game is a `TurnBasedGame`, there is one player: the one to move.
  at::Tensor action_values() const;
  /// A Graphviz drawing of the visited nodes down to `depth` below one root, with their visits and values.
  std::string dot(int64_t root = 0, int64_t depth = 2) const;

  /// The ids of the roots in `tree`, int64 [roots], and a copy of their states.
  at::Tensor roots() const;
  TensorDict states() const;
  /// Every state that was reached, labelled by its action. Several roots hang below one blank node, each by the line
  /// of play that led to it. Do not add or remove nodes. The search of a game of plain `Rules`
  /// fills it only from the first call on, and is slower from then on.
  const Tree& tree() const;

 private:
  std::unique_ptr<detail::Forest> forest_;
};

}  // namespace tensordict
