// The data type `self_play`.

#include <tensordict/core/support/message.h>
#include <tensordict/models/config/document.h>
#include <tensordict/models/games/builtin.h>
#include <tensordict/models/games/search/turns.h>
#include <tensordict/models/games/self_play/positions.h>
#include <tensordict/models/games/self_play/referee.h>

namespace tensordict {
namespace detail {
namespace {

Player read_opponent(const Config& config, const std::shared_ptr<const TurnBasedGame>& game, int64_t games) {
  const auto name = config.get<std::string>("opponent");
  Player opponent;
  try {
    opponent = named_player(game, name);
  } catch (const ConfigError& error) {
    config.fail("opponent", error.what());
  }
  if (!opponent) config.fail("opponent", "must be random, perfect or rollouts:N, got " + quote(name));
  if (const std::size_t colon = name.find(':'); colon != std::string::npos) {
    const int64_t simulations = std::stoll(name.substr(colon + 1));
    check_field_fits(simulations > games ? "opponent" : "test_games",
                     bytes_of_search(*game, game->start(1), games, simulations));
  }
  return opponent;
}

std::shared_ptr<DataSource> make_self_play_data(const DataConfig& config) {
  const Config rules = config.section("game");
  const auto game = config.registry != nullptr ? make_game(rules, *config.registry) : make_game(rules);
  SelfPlayOptions options = read_fields(config, self_play_fields);
  if (options.search.policy == SearchOptions::Policy::Gumbel && !config.has("noise")) options.search.noise = 0;
  options.search.accelerate = config.accelerate;
  if (config.has("opponent")) options.opponent = read_opponent(config, game, options.test_games);
  return self_play_data(game, options);
}

NamedGame named_game(const Config& section, const Registry& registry) {
  std::string rules = section.get<std::string>("type", "k_in_a_row");
  for (const auto& [field, value] : flatten_config(section)) {
    if (!field.empty() && !field.ends_with("type")) rules += c10::str(", ", field, ": ", value);
  }
  return {make_game(section, registry), rules};
}

}  // namespace

Fields self_play_fields(SelfPlayOptions& o) {
  constexpr double kMostGames = 1e6;
  constexpr double kMost = 1e9;
  return Fields{Field("game", "One of the [games](#games). Without a `type`, k in a row.").otherwise("tic-tac-toe"),
                Field("games", o.games,
                      "How many are played at once, on all ranks together. A round lasts until as many have ended.")
                    .within(1, kMostGames),
                Field("play_every", o.play_every, "The training steps from one round to the next.").within(1, kMost),
                Field("buffer", o.buffer, "How many of the latest positions are sampled from.").within(1, kMost),
                Field("simulations", o.simulations, "For each move.").within(1, kMost),
                Field("temperature", o.temperature,
                      "With `puct`, moves are drawn in proportion to their visits to the power of 1 / `temperature`; 0 "
                      "takes the most visited.")
                    .within(0, 100),
                Field("random_moves", o.random_moves, "Each game starts after from 0 to this many random moves.")
                    .within(0, kLongestGame),
                Field("lambda", o.lambda, "Below 1, the search's values are mixed into the outcomes, as in TD(lambda).")
                    .within(0, 1),
                Field("symmetries", o.symmetries, "Turns each sampled position by one of the game's symmetries."),
                Field("opponent",
                      "Or `random`, or [`perfect`](games.md#the-arena). Evaluations log `score` and `elo` against it; "
                      "a game of one player logs its `return`.")
                    .otherwise("`rollouts:100`"),
                Field("test_games", o.test_games, "Of an evaluation; 0 for none.").within(0, kMostGames),
                Field("test_simulations", o.test_simulations, "For each move of an evaluation; 0 is the network alone.")
                    .within(0, kMost)
                    .otherwise("`simulations`")} +
         search_fields(o.search);
}

void register_self_play(Registry& registry) {
  registry.add<DataSource>(
      "self_play", make_self_play_data,
      {"The model [plays a game against itself](games.md#training): it reads `board` and `legal`, and writes `logits` "
       "and `value`. "
       "A row is one position: `board`, `legal`, `player`, the search's `policy`, `outcomes` (each player's return "
       "from there on) and the `outcome` of the player to move.",
       self_play_fields, "data: {type: self_play, game: {type: othello}, policy: gumbel, simulations: 16}"});
}

}  // namespace detail

NamedGame open_game(const std::string& text, const Registry& registry) {
  const Config root =
      detail::parse_config("game: {}", "the game", {(text.starts_with('{') ? "game=" : "game.type=") + text});
  NamedGame named = detail::named_game(root.section("game"), registry);
  detail::check_all_read(root);
  return named;
}

GameAgent open_game_agent(const std::filesystem::path& path, const OpenOptions& options, const Registry& registry) {
  using namespace detail;
  Model model = open_model(path, options, registry);
  if (!model.data || model.data->get<std::string>("type", "") != "self_play") {
    fail<ConfigError>(path.string(), " plays no game: its data.type is not self_play");
  }
  const auto [game, rules] = named_game(model.data->section("game"), registry);
  SearchOptions search = without_noise(read_fields(*model.data, search_fields));
  search.unit = unit_of(*game);
  return {game, rules, std::move(model), search};
}

}  // namespace tensordict
