#include <tensordict/core/ops.h>
#include <tensordict/models/games/rules/solved_game.h>

#include <ATen/ATen.h>

#include <algorithm>
#include <map>
#include <unordered_map>

namespace tensordict::detail {
namespace {

// These keep either table within a few hundred megabytes.
constexpr int64_t kMostPositions = 200'000;
constexpr int64_t kMostCells = 32;
constexpr double kMostNodes = 2'000'000;

uint64_t bits(const float* board, int64_t length) {
  uint64_t result = 0;
  for (int64_t i = 0; i < length; ++i) result = result << 1U | (board[i] != 0 ? 1U : 0U);
  return result;
}

void back_up_values(SolvedGame& solved) {
  const at::Tensor rewards = solved.states.get("reward");
  solved.value = at::empty_like(rewards);
  solved.optimal = at::zeros(solved.next.sizes(), at::kBool);
  const auto reward = rewards.accessor<float, 1>();
  const auto next = solved.next.accessor<int64_t, 2>();
  auto value = solved.value.accessor<float, 1>();
  auto optimal = solved.optimal.accessor<bool, 2>();
  for (int64_t position = next.size(0); position-- > 0;) {
    std::optional<float> lowest;  // for the opponent
    for (int64_t a = 0; a < next.size(1); ++a) {
      if (next[position][a] >= 0) lowest = std::min(lowest.value_or(1), value[next[position][a]]);
    }
    value[position] = 0 - lowest.value_or(reward[position]);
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

KInARow read_game(const Config& section) {
  const KInARowOptions usual;
  const KInARowOptions options{.rows = section.get_count("rows", usual.rows),
                               .columns = section.get_count("columns", usual.columns),
                               .k = section.get_count("k", usual.k),
                               .gravity = section.get<bool>("gravity", usual.gravity)};
  try {
    return KInARow(options);
  } catch (const ConfigError& error) {
    section.fail(error.what());
  }
}

std::string describe(const KInARow& game) {
  const KInARowOptions& rules = game.options();
  return c10::str(rules.rows, "x", rules.columns, ", ", rules.k, " in a row", rules.gravity ? ", with gravity" : "");
}

std::optional<SolvedGame> solve(const KInARow& game) {
  const int64_t cells = game.options().rows * game.options().columns;
  if (cells > kMostCells) return std::nullopt;
  std::vector<TensorDict> levels{game.start(1)};
  std::vector<at::Tensor> links;
  int64_t total = 1;
  while (levels.back().size(0) > 0) {
    if (total > kMostPositions) return std::nullopt;
    const at::Tensor legal = levels.back().get("legal");
    const std::vector<at::Tensor> moves = at::where(legal);
    // A position is reached in at most as many ways as its last mover has stones.
    if (total + moves[0].numel() / ((std::ssize(levels) + 1) / 2) > kMostPositions) return std::nullopt;
    const TensorDict after = game.step(levels.back().index({moves[0]}), moves[1]);
    const at::Tensor boards = after.get("board");
    std::unordered_map<uint64_t, int64_t> seen;
    std::vector<int64_t> firsts;
    std::vector<int64_t> targets;
    for (int64_t i = 0; i < after.size(0); ++i) {
      const auto [entry, is_new] = seen.emplace(bits(boards.const_data_ptr<float>() + i * 2 * cells, 2 * cells), total);
      targets.push_back(entry->second);
      if (!is_new) continue;
      firsts.push_back(i);
      ++total;
    }
    links.push_back(at::full(legal.sizes(), -1, at::kLong).masked_scatter_(legal, at::tensor(targets, at::kLong)));
    levels.push_back(after.index({at::tensor(firsts, at::kLong)}));
  }
  SolvedGame solved{.states = cat(levels), .next = at::cat(links), .value = {}, .optimal = {}};
  back_up_values(solved);
  return solved;
}

std::optional<GameTree> whole_tree(const SolvedGame& solved) {
  const double size = count_nodes(solved);
  if (size > kMostNodes) return std::nullopt;
  const at::Tensor optimal = solved.optimal.to(at::kFloat);
  TensorDict fields = solved.states.exclude({"reward"});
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

MatchScore play_perfect_opponent(const SolvedGame& solved, const std::function<at::Tensor(const TensorDict&)>& player) {
  const auto next = solved.next.accessor<int64_t, 2>();
  const auto optimal = solved.optimal.accessor<bool, 2>();
  const auto value = solved.value.accessor<float, 1>();
  const at::Tensor playable = solved.states.get("legal").any(1);
  const auto goes_on = playable.accessor<bool, 1>();
  MatchScore score;
  for (const bool player_starts : {true, false}) {
    const float due = player_starts ? value[0] : -value[0];
    std::map<int64_t, double> games{{0, 1}};  // how many have reached each position
    for (bool players_turn = player_starts; !games.empty(); players_turn = !players_turn) {
      std::vector<int64_t> positions;
      for (const auto& [position, count] : games) {
        if (goes_on[position]) {
          positions.push_back(position);
        } else {
          score.games += count;
          score.spoiled += (players_turn ? value[position] : -value[position]) < due ? count : 0;
        }
      }
      if (positions.empty()) break;
      const at::Tensor chosen =
          players_turn ? player(solved.states.index({at::tensor(positions, at::kLong)})) : at::Tensor();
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
  return score;
}

}  // namespace tensordict::detail
