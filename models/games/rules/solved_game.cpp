#include <tensordict/models/config/support/raw.h>
#include <tensordict/models/games/rules/k_in_a_row.h>
#include <tensordict/models/games/rules/solved_game.h>

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include <algorithm>
#include <map>
#include <unordered_map>

namespace tensordict::detail {
namespace {

// These keep either table within a few hundred megabytes.
constexpr int64_t kMostPositions = 200'000;
constexpr std::size_t kMostCells = 32;
constexpr double kMostNodes = 2'000'000;

std::uint64_t code_of(const SmallLineGame::State& stones) {
  return stones.mine.to_ullong() << kMostCells | stones.theirs.to_ullong();
}

/// `value` comes with those of the final positions.
void back_up_values(SolvedGame& solved) {
  solved.optimal = at::zeros(solved.next.sizes(), at::kBool);
  const auto next = solved.next.accessor<int64_t, 2>();
  auto value = solved.value.accessor<float, 1>();
  auto optimal = solved.optimal.accessor<bool, 2>();
  for (int64_t position = next.size(0); position-- > 0;) {
    std::optional<float> lowest;  // for the opponent
    for (int64_t a = 0; a < next.size(1); ++a) {
      if (next[position][a] >= 0) lowest = std::min(lowest.value_or(1), value[next[position][a]]);
    }
    if (lowest) value[position] = 0 - *lowest;
    for (int64_t a = 0; a < next.size(1); ++a) {
      optimal[position][a] = next[position][a] >= 0 && value[next[position][a]] == lowest;
    }
  }
}

double count_nodes(const SolvedGame& solved) {
  const auto next = solved.next.accessor<int64_t, 2>();
  std::vector<double> nodes(next.size(0), 1);
  for (int64_t position = next.size(0); position-- > 0;) {
    for (int64_t a = 0; a < next.size(1); ++a) nodes[position] += next[position][a] >= 0 ? nodes[next[position][a]] : 0;
  }
  return nodes[0];
}

}  // namespace

std::optional<SolvedGame> solve(const TurnBasedGame& game) {
  const auto* const rules = dynamic_cast<const SmallLineGame*>(&game);
  if (rules == nullptr) return std::nullopt;
  const auto [rows, columns, k, gravity] = rules->options();
  if (std::cmp_greater(rows * columns, kMostCells)) return std::nullopt;
  const int64_t actions = rules->shape().actions;
  std::vector<SmallLineGame::State> positions{rules->first()};
  std::unordered_map<std::uint64_t, int64_t> places;
  std::vector<int64_t> next;
  std::vector<float> values;
  for (std::size_t place = 0; place < positions.size(); ++place) {
    if (std::ssize(positions) > kMostPositions) return std::nullopt;
    std::array<bool, kMostCells> legal{};
    rules->legal(positions[place], std::span(legal).first(actions));
    values.push_back(positions[place].won ? -1 : 0);
    for (int64_t action = 0; action < actions; ++action) {
      next.push_back(-1);
      if (!legal[action]) continue;
      SmallLineGame::State after = positions[place];
      std::array<float, 2> reward{};
      rules->play(after, action, reward);
      next.back() = places.emplace(code_of(after), std::ssize(positions)).first->second;
      if (next.back() == std::ssize(positions)) positions.push_back(after);
    }
  }
  SolvedGame solved{c10::str(rows, "x", columns, ", ", k, " in a row", gravity ? ", with gravity" : ""),
                    rules->states(positions),
                    at::tensor(next, at::kLong).view({-1, actions}),
                    at::tensor(values, at::kFloat),
                    {}};
  back_up_values(solved);
  return solved;
}

std::optional<GameTree> whole_tree(const SolvedGame& solved) {
  const double size = count_nodes(solved);
  if (size > kMostNodes) return std::nullopt;
  const at::Tensor optimal = solved.optimal.to(at::kFloat);
  TensorDict fields = solved.states.select({"board", "legal"});
  fields.set("optimal", optimal / optimal.sum(1, true).clamp_min(1)).set("value", solved.value);

  // No move leads to the root, so it has a token of its own.
  Tree tree(fields.index({0}).set("move", at::scalar_tensor(solved.next.size(1), at::kLong)),
            static_cast<int64_t>(size));
  std::vector<at::Tensor> ids{at::full({1}, tree.root().id(), at::kLong)};
  std::vector<at::Tensor> positions{at::zeros({1}, at::kLong)};
  std::vector<at::Tensor> parents{at::full({1}, -1, at::kLong)};
  while (tree.size() < static_cast<int64_t>(size)) {
    const at::Tensor next = solved.next.index_select(0, positions.back());
    const std::vector<at::Tensor> moves = at::where(next >= 0);
    parents.push_back(moves[0] + (tree.size() - ids.back().numel()));
    positions.push_back(next.index({moves[0], moves[1]}));
    ids.push_back(tree.add_children(ids.back().index_select(0, moves[0]), moves[1],
                                    fields.index({positions.back()}).set("move", moves[1])));
  }
  return GameTree{.tree = tree, .ids = at::cat(ids), .positions = at::cat(positions), .parents = at::cat(parents)};
}

double accuracy_against_perfect_play(const SolvedGame& solved, const Player& player) {
  const auto next = solved.next.accessor<int64_t, 2>();
  const auto optimal = solved.optimal.accessor<bool, 2>();
  const auto value = solved.value.accessor<float, 1>();
  const at::Tensor playable = solved.states.get("legal").any(1);
  const auto goes_on = playable.accessor<bool, 1>();
  at::Generator generator = at::detail::createCPUGenerator(0);
  double ended = 0;
  double spoiled = 0;
  for (const bool player_starts : {true, false}) {
    const float due = player_starts ? value[0] : -value[0];
    std::map<int64_t, double> games{{0, 1}};  // how many have reached each position
    for (bool players_turn = player_starts; !games.empty(); players_turn = !players_turn) {
      std::vector<int64_t> positions;
      for (const auto& [position, count] : games) {
        if (goes_on[position]) {
          positions.push_back(position);
        } else {
          ended += count;
          spoiled += (players_turn ? value[position] : -value[position]) < due ? count : 0;
        }
      }
      if (positions.empty()) break;
      const at::Tensor chosen =
          players_turn ? player(solved.states.index({at::tensor(positions, at::kLong)}), generator) : at::Tensor();
      std::map<int64_t, double> reached;
      for (int64_t i = 0; i < std::ssize(positions); ++i) {
        for (int64_t a = 0; a < next.size(1); ++a) {
          if (players_turn ? a == chosen.accessor<int64_t, 1>()[i] : optimal[positions[i]][a]) {
            reached[next[positions[i]][a]] += games[positions[i]];
          }
        }
      }
      games = std::move(reached);
    }
  }
  return 1 - spoiled / ended;
}

}  // namespace tensordict::detail

tensordict::Player tensordict::perfect_player(const TurnBasedGame& game) {
  using namespace detail;
  const std::optional<SolvedGame> solved = solve(game);
  if (!solved)
    throw ConfigError(c10::str("perfect play is known only for k in a row with up to ", kMostPositions, " positions"));
  const auto codes_of = [](const TensorDict& states) {
    const at::Tensor boards = readable(states.get("board"), at::kLong);
    return boards.bitwise_left_shift(at::arange(boards.size(1), at::kLong)).sum(1);
  };
  const auto [codes, places] = codes_of(solved->states).sort();
  return [codes_of, codes, optimal = solved->optimal.index_select(0, places)](const TensorDict& states,
                                                                              at::Generator& generator) {
    const at::Tensor wanted = codes_of(states);
    const at::Tensor found = at::searchsorted(codes, wanted).clamp_max(codes.numel() - 1);
    if (!codes.index_select(0, found).equal(wanted))
      throw ConfigError("perfect_player: no game reaches one of these states");
    return random_player()(states.copy().set("legal", optimal.index_select(0, found)), generator);
  };
}
