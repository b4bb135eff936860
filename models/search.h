#pragma once

#include <tensordict/core/tree.h>

#include <ATen/core/Generator.h>

#include <cstdint>
#include <memory>
#include <optional>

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
};

/// The defaults are tic-tac-toe. Connect Four is `{.rows = 6, .columns = 7, .k = 4, .gravity = true}`.
struct KInARowOptions {
  int64_t rows = 3;
  int64_t columns = 3;
  int64_t k = 3;
  bool gravity = false;  ///< An action names a column, which fills from row 0, rather than `row * columns + column`.
};

/// Two players take turns to place a stone. The first with `k` in a line gets a reward of 1.
/// A state's `board` is float32 [2 * rows * columns]: 1 for each stone of the player to move, then of the other.
class KInARow : public Game {
 public:
  /// Throws ConfigError unless both sides are from 1 to 1024 and a line of `k` fits.
  explicit KInARow(const KInARowOptions& options = {});

  const KInARowOptions& options() const { return options_; }
  int64_t actions() const { return options_.gravity ? options_.columns : options_.rows * options_.columns; }
  /// `count` empty boards, on the CPU.
  TensorDict start(int64_t count) const;
  /// Throws IndexError for an action that is not legal.
  TensorDict step(const TensorDict& states, const at::Tensor& actions) const override;

 private:
  KInARowOptions options_;
};

struct SearchOptions {
  double exploration = 1.5;            ///< The weight of the prior. Scale it with the rewards; this suits -1 to 1.
  double noise = 0;                    ///< The share of a root's prior that each run replaces by Dirichlet noise.
  double noise_alpha = 1;              ///< That noise's concentration; smaller is spikier.
  Key logits_key = "logits";           ///< Where the network writes its policy, [actions].
  Key value_key = "value";             ///< Where it writes the state's value to the player to move, [] or [1].
  std::optional<at::Device> device{};  ///< Where the network is, if the states are elsewhere.
};

/// What a search has found at each root.
struct SearchResult {
  at::Tensor visits;  ///< int64 [roots, actions], with those of earlier runs.
  at::Tensor policy;  ///< float32 [roots, actions]: each action's share of the visits, or its prior if there are none.
  at::Tensor value;   ///< float32 [roots]: the mean return of the visits, or the network's value if there are none.
  at::Tensor action;  ///< int64 [roots]: the most visited, then the best, then the likeliest; -1 at a final state.
};

/// PUCT search, as in AlphaZero, from many roots at once. The states below all of them are the nodes of one tree.
class Search {
 public:
  /// Copies `roots`, a batch of states.
  Search(std::shared_ptr<const Game> game, const TensorDict& roots, const SearchOptions& options = {});
  Search(Search&&) noexcept;
  Search& operator=(Search&&) noexcept;
  ~Search();

  /// Adds `simulations` visits to each root that is not final. A round of one visit for every root makes one gather,
  /// one `Game::step`, one call of `network` (without gradients) and one write to the tree. Results are on the CPU.
  /// Noise is drawn from `generator`, or from LibTorch's default one.
  SearchResult run(TensorDictModule& network, int64_t simulations, const std::optional<at::Generator>& generator = {});

  /// Plays an action at each root: keeps the subtree below it, with its visits, and frees the other branches.
  /// A final root ignores its action. Throws IndexError, and changes nothing, if another's is not legal.
  void reroot(const at::Tensor& actions);

  /// The ids of the roots in `tree`, int64 [roots], and a copy of their states.
  at::Tensor roots() const;
  TensorDict states() const { return tree().gather(roots()); }
  /// Every state that was reached, labelled by its action. Several roots hang below one blank node, each by the line
  /// of play that led to it. Do not add or remove nodes.
  const Tree& tree() const;

 private:
  std::unique_ptr<detail::Forest> forest_;
};

}  // namespace tensordict
