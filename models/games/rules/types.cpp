// The games that configs can name.

#include <tensordict/models/config/document.h>
#include <tensordict/models/games.h>
#include <tensordict/models/games/builtin.h>
#include <tensordict/models/games/rules/solved_game.h>

namespace tensordict {

void detail::register_games(Registry& registry) {
  registry
      .add<TurnBasedGame>("k_in_a_row",
                          [](const Config& config) { return make_k_in_a_row(read_game(config).options()); })
      .add<TurnBasedGame>("othello", [](const Config&) { return make_othello(); })
      .add<TurnBasedGame>("pig", [](const Config& config) {
        const PigOptions usual;
        return make_pig({config.get_count("players", usual.players), config.get_count("goal", usual.goal)});
      });
}

std::shared_ptr<TurnBasedGame> make_game(const Config& section, const Registry& registry) {
  if (section.has("type")) return registry.make<TurnBasedGame>(section);
  try {
    return make_k_in_a_row(detail::read_game(section).options());
  } catch (...) {
    detail::rethrow_at(section);
  }
}

}  // namespace tensordict
