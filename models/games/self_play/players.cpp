#include <tensordict/core/index/row_kernel.h>
#include <tensordict/core/support/memory.h>
#include <tensordict/models/arena.h>
#include <tensordict/models/games/search/slots.h>
#include <tensordict/models/games/self_play/referee.h>
#include <tensordict/models/train/seeding.h>
#include <tensordict/nn/accelerate.h>
#include <tensordict/nn/compile.h>
#include <tensordict/nn/support/scopes.h>

#include <ATen/ATen.h>

#include <charconv>
#include <ranges>

namespace tensordict {
namespace detail {
namespace {

/// Has no preference among the actions, and values a state by one game of random moves.
class Rollouts final : public TensorDictModule {
 public:
  explicit Rollouts(const Referee& referee) : TensorDictModule({"legal"}, {"logits", "value"}), referee_(referee) {}

 private:
  void compute(TensorDict& td) override {
    const at::Tensor returns = referee_.roll_out(td);
    td.set("logits", at::zeros(td.get("legal").sizes(), at::kFloat)).set("value", returns);
  }

  const Referee& referee_;
};

void check_searcher(const char* name, const TurnBasedGame* game, int64_t simulations, int64_t least) {
  if (game == nullptr) fail<ConfigError>(name, ": the game is null");
  if (simulations < least) fail<ConfigError>(name, ": simulations must be at least ", least, ", not ", simulations);
}

}  // namespace

double unit_of(const TurnBasedGame& game) {
  if (game.unit() != 0) return game.unit();
  constexpr int64_t kGames = 32;
  constexpr std::size_t kMostMoves = 1000;
  const SeededGenerators seeded(0, at::kCPU);
  at::Generator generator = at::detail::createCPUGenerator(0);
  const Referee referee(game, game.start(1), generator);
  at::Tensor rows = at::arange(kGames, at::kLong);
  TensorDict states = referee.openings(at::zeros_like(rows));
  std::vector<std::pair<at::Tensor, at::Tensor>> moves;  // the games that were going, and their rewards
  while (rows.numel() > 0 && moves.size() < kMostMoves) {
    states = referee.advance(states, draw_places(states.get("legal"), generator));
    const Turns after = referee.read(states);
    moves.emplace_back(rows, after.reward);
    const at::Tensor going = places_of(after.legal.any(1));
    rows = rows.index_select(0, going);
    states = states.index({going});
  }
  const at::Tensor returns = at::zeros({kGames, game.players()}, at::kFloat);
  double largest = 0;
  for (const auto& [games, rewards] : std::views::reverse(moves)) {
    largest = std::max(largest, returns.mul_(game.discount()).index_add_(0, games, rewards).abs().max().item<double>());
  }
  return largest;
}

double bytes_of_row(const TensorDict& rows) {
  double bytes = 0;
  for (const Value& leaf : rows.values(Scope::Leaves))
    bytes += static_cast<double>(row_bytes(leaf.tensor(), rows.dim()));
  return bytes;
}

double bytes_of_search(const TurnBasedGame& game, const TensorDict& sample, int64_t roots, int64_t simulations) {
  const Slots slots({sample.get("legal").size(1), game.players(), 0, 1, false});
  const double row = bytes_of_row(sample);
  const double state = dynamic_cast<const PlainGame*>(&game) != nullptr ? bytes_of_row(sample.select({"state"})) : row;
  const double node = static_cast<double>(slots.stride()) + state;
  // Each root is also a row of the tree, of its caller's batch and of the network's.
  return static_cast<double>(roots) * (3 * row + (static_cast<double>(simulations) + 1) * node);
}

}  // namespace detail

void check_search_fits(const TurnBasedGame& game, const TensorDict& states, int64_t simulations) {
  // Counting the bytes would slow a small search down.
  constexpr double kFewNodes = 1e5;
  if (static_cast<double>(states.size(0)) * static_cast<double>(simulations) < kFewNodes) return;
  detail::check_memory(detail::bytes_of_search(game, states, states.size(0), simulations),
                       c10::str("a search of ", simulations, " simulations in each of ", states.size(0), " games"));
}

Player random_player() {
  return [](const TensorDict& states, at::Generator& generator) {
    return detail::draw_places(states.get("legal"), generator);
  };
}

Player rollout_player(std::shared_ptr<const TurnBasedGame> game, int64_t simulations) {
  detail::check_searcher("rollout_player", game.get(), simulations, 1);
  return [game = std::move(game), simulations](const TensorDict& states, at::Generator& generator) {
    const detail::Referee referee(*game, states, generator);
    check_search_fits(*game, states, simulations);
    detail::Rollouts network(referee);
    // With a uniform prior, fewer actions need less weight; this suits about ten, and rewards of any size.
    const SearchOptions options{.exploration = 4, .normalize = true, .accelerate = false};
    return Search(game, states, options).run(network, simulations, generator).action;
  };
}

Player search_player(std::shared_ptr<const TurnBasedGame> game, ModulePtr network, int64_t simulations,
                     const SearchOptions& options) {
  detail::check_searcher("search_player", game.get(), simulations, 0);
  if (!network) detail::fail<ConfigError>("search_player: the network is null");
  const bool is_left = !options.accelerate || dynamic_cast<CompiledModule*>(network.get()) != nullptr;
  const ModulePtr called = is_left ? network : accelerate(network);
  return [game = std::move(game), network = std::move(network), called, simulations, options](
             const TensorDict& states, at::Generator& generator) {
    const detail::Evaluating evaluating(*network);
    Search search(game, states, options);
    check_search_fits(*game, states, simulations);
    return search.run(*called, simulations, generator).action;
  };
}

Player named_player(std::shared_ptr<const TurnBasedGame> game, const std::string& name) {
  constexpr std::string_view kRollouts = "rollouts:";
  if (name == "random") return random_player();
  if (name == "perfect" && game) return perfect_player(*game);
  if (!name.starts_with(kRollouts)) return {};
  int32_t simulations = 0;
  const char* const last = name.data() + name.size();
  if (std::from_chars(name.data() + kRollouts.size(), last, simulations).ptr != last || simulations < 1) {
    detail::fail<ConfigError>(detail::quote(name), " must end in a number of simulations, as in rollouts:100");
  }
  return rollout_player(std::move(game), simulations);
}

}  // namespace tensordict
