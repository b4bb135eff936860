// The games that configs can name.

#include <tensordict/models/config/document.h>
#include <tensordict/models/games/builtin.h>
#include <tensordict/models/games/rules/k_in_a_row.h>

namespace tensordict {
namespace {

constexpr int64_t kMostLineCells = 1024;

Fields k_in_a_row_fields(KInARowOptions& o) {
  return {Field("rows", o.rows, "A board has up to 1,024 cells.").within(1, kMostLineCells),
          Field("columns", o.columns, "").within(1, kMostLineCells),
          Field("k", o.k, "The stones in a line that win.").at_least(1),
          Field("gravity", o.gravity, "Whether stones fall.")};
}

}  // namespace

std::shared_ptr<TurnBasedGame> make_k_in_a_row(const KInARowOptions& options) {
  check_fields("game", k_in_a_row_fields, options);
  if (const int64_t longer = std::max(options.rows, options.columns); options.k > longer) {
    throw OptionError("game", "k", c10::str("must be from 1 to ", longer, " on this board, got ", options.k));
  }
  const int64_t cells = options.rows * options.columns;
  if (cells > kMostLineCells)
    throw OptionError("game", "rows", c10::str("a board has at most ", kMostLineCells, " cells, not ", cells));
  if (cells <= std::ssize(detail::SmallLineGame::Bits())) return std::make_shared<detail::SmallLineGame>(options);
  return std::make_shared<detail::LineGame<kMostLineCells>>(options);
}

std::shared_ptr<TurnBasedGame> detail::read_k_in_a_row(const Config& section) {
  try {
    return make_k_in_a_row(read_fields(section, k_in_a_row_fields));
  } catch (...) {
    rethrow_at(section);
  }
}

std::shared_ptr<TurnBasedGame> make_game(const Config& section, const Registry& registry) {
  return section.has("type") ? registry.make<TurnBasedGame>(section) : detail::read_k_in_a_row(section);
}

void detail::register_games(Registry& registry) {
  registry.add<TurnBasedGame>(
      "k_in_a_row", read_k_in_a_row,
      {"An action is a cell, or with gravity a column. `board` has the cells of the player to move, then those of the "
       "other.",
       k_in_a_row_fields, "data: {type: self_play, game: {type: k_in_a_row, rows: 9, columns: 9, k: 5}}"});
  registry.add<TurnBasedGame>("othello", [](const Config&) { return make_othello(); },
                              {"65 actions: the cells, and a pass. `board` is as for `k_in_a_row`.",
                               {},
                               "data: {type: self_play, game: {type: othello}}"});
  registry.add<TurnBasedGame>("pig", [](const Config& config) { return make_pig(read_fields(config, pig_fields)); },
                              {"8 actions: roll, hold, and the die's faces. `board` has the turn's sum, the scores "
                               "from the mover's on, and the mover's seat.",
                               pig_fields, "data: {type: self_play, game: {type: pig, players: 3}}"});
}

}  // namespace tensordict
