// The data type `self_play`.

#include <tensordict/core/support/message.h>
#include <tensordict/models/config/document.h>
#include <tensordict/models/games/builtin.h>
#include <tensordict/models/games/rules/solved_game.h>
#include <tensordict/models/games/self_play/players.h>
#include <tensordict/models/games/self_play/sources.h>
#include <tensordict/models/train/options.h>

namespace tensordict {
namespace detail {
namespace {

SearchOptions read_search(const Config& config) {
  SearchOptions search;
  search.policy = get_enum<SearchOptions::Policy>(config, "policy", {"puct", "gumbel"});
  const double noise = search.policy == SearchOptions::Policy::Puct ? SelfPlayOptions{}.search.noise : 0;
  search.exploration = config.get_within("exploration", search.exploration, 0, 1000);
  search.noise = config.get_within("noise", noise, 0, 1);
  search.noise_alpha = config.get_within("noise_alpha", search.noise_alpha, 0, 1000);
  if (search.noise_alpha == 0) config.fail("noise_alpha", "must be above 0");
  search.considered = config.get_count("considered", search.considered);
  search.c_visit = config.get_within("c_visit", search.c_visit, 0, 1e6);
  search.c_scale = config.get_within("c_scale", search.c_scale, 0, 1000);
  if (config.has("normalize")) search.normalize = config.get<bool>("normalize");
  search.parallel = config.get_count("parallel", search.parallel);
  return search;
}

SelfPlayOptions read_options(const DataConfig& config, const std::shared_ptr<const TurnBasedGame>& game) {
  SelfPlayOptions options{.search = read_search(config)};
  options.search.accelerate = config.accelerate;
  for (const auto& [field, value] : {std::pair{"games", &options.games},
                                     {"play_every", &options.play_every},
                                     {"simulations", &options.simulations},
                                     {"random_moves", &options.random_moves},
                                     {"buffer", &options.buffer},
                                     {"test_games", &options.test_games}}) {
    *value = config.get(field, *value);
  }
  options.temperature = config.get("temperature", options.temperature);
  options.lambda = config.get("lambda", options.lambda);
  options.symmetries = config.get("symmetries", options.symmetries);
  if (config.has("test_simulations")) options.test_simulations = config.get<int64_t>("test_simulations");
  if (!config.has("opponent")) return options;
  const auto name = config.get<std::string>("opponent");
  try {
    options.opponent = named_player(game, name);
  } catch (const ConfigError& error) {
    config.fail("opponent", error.what());
  }
  if (!options.opponent) config.fail("opponent", "must be random or rollouts:N, got " + quote(name));
  if (name != "random") {
    const int64_t simulations = std::stoll(name.substr(name.find(':') + 1));
    check_field_fits(simulations > options.test_games ? "opponent" : "test_games",
                     bytes_of_search(*game, game->start(1), options.test_games, simulations));
  }
  return options;
}

}  // namespace

std::shared_ptr<DataSource> make_self_play_data(const DataConfig& config) {
  const Config rules = config.section("game");
  const auto game = config.registry != nullptr ? make_game(rules, *config.registry) : make_game(rules);
  try {
    const SelfPlayOptions options = read_options(config, game);
    if (rules.get<std::string>("type", "k_in_a_row") != "k_in_a_row") return self_play_data(game, options);
    return self_play_data(game, options,
                          against_perfect_play(read_game(rules), options.test_simulations.value_or(options.simulations),
                                               without_noise(options.search)));
  } catch (const OptionError& error) {
    error.rethrow_in(config);
  }
}

void register_self_play(Registry& registry) { registry.add<DataSource>("self_play", make_self_play_data); }

}  // namespace detail

GameAgent open_game_agent(const std::filesystem::path& path, const OpenOptions& options, const Registry& registry) {
  Model model = open_model(path, options, registry);
  if (!model.data || model.data->get<std::string>("type", "") != "self_play") {
    detail::fail<ConfigError>(path.string(), " plays no game: its data.type is not self_play");
  }
  const Config data = *model.data;
  const Config game = data.section("game");
  std::string rules = game.get<std::string>("type", "k_in_a_row");
  for (const auto& [field, value] : detail::flatten_config(game)) {
    if (!field.empty() && !field.ends_with("type")) rules += c10::str(", ", field, ": ", value);
  }
  GameAgent agent{make_game(game, registry), rules, std::move(model), detail::without_noise(detail::read_search(data))};
  agent.search.unit = detail::unit_of(*agent.game);
  return agent;
}

}  // namespace tensordict
