#include <tensordict/models/arena.h>
#include <tensordict/models/self_play/players.h>
#include <tensordict/models/self_play/referee.h>
#include <tensordict/nn/support/scopes.h>

#include <ATen/ATen.h>

#include <charconv>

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

std::shared_ptr<CompiledModule> try_to_compile(TensorDictModule& network, const TensorDict& example,
                                               const SearchOptions& options, std::string* why) {
  if (options.device && !options.device->is_cpu()) return nullptr;
  try {
    return compile(network, example);
  } catch (const Error& error) {
    if (why != nullptr) *why = error.what();
    return nullptr;
  }
}

}  // namespace detail

Player random_player() {
  return [](const TensorDict& states, at::Generator& generator) {
    return detail::draw_places(states.get("legal"), generator);
  };
}

Player rollout_player(std::shared_ptr<const TurnBasedGame> game, int64_t simulations) {
  detail::check_searcher("rollout_player", game.get(), simulations, 1);
  return [game = std::move(game), simulations](const TensorDict& states, at::Generator& generator) {
    const detail::Referee referee(*game, states, generator);
    detail::Rollouts network(referee);
    // With a uniform prior, fewer actions need less weight; this suits about ten, and rewards of any size.
    return Search(game, states, {.exploration = 4, .normalize = true}).run(network, simulations, generator).action;
  };
}

Player search_player(std::shared_ptr<const TurnBasedGame> game, ModulePtr network, int64_t simulations,
                     const SearchOptions& options) {
  detail::check_searcher("search_player", game.get(), simulations, 0);
  if (!network) detail::fail<ConfigError>("search_player: the network is null");
  if (dynamic_cast<CompiledModule*>(network.get()) == nullptr) {
    if (ModulePtr compiled = detail::try_to_compile(*network, game->start(1), options)) network = std::move(compiled);
  }
  return [game = std::move(game), network = std::move(network), simulations, options](const TensorDict& states,
                                                                                      at::Generator& generator) {
    const detail::Evaluating evaluating(*network);
    return Search(game, states, options).run(*network, simulations, generator).action;
  };
}

Player named_player(std::shared_ptr<const TurnBasedGame> game, const std::string& name) {
  constexpr std::string_view kRollouts = "rollouts:";
  if (name == "random") return random_player();
  if (!name.starts_with(kRollouts)) return {};
  int32_t simulations = 0;
  const char* const last = name.data() + name.size();
  if (std::from_chars(name.data() + kRollouts.size(), last, simulations).ptr != last || simulations < 1) {
    detail::fail<ConfigError>(detail::quote(name), " must end in a number of simulations, as in rollouts:100");
  }
  return rollout_player(std::move(game), simulations);
}

}  // namespace tensordict
