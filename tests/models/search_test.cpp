#include <tensordict/core/ops.h>
#include <tensordict/models/arena.h>
#include <tensordict/nn/module.h>

#include <ATen/CPUGeneratorImpl.h>

#include <cmath>
#include <map>

#include "support/errors.h"

namespace tensordict::search_test {

namespace {

constexpr KInARowOptions kConnectFour{.rows = 6, .columns = 7, .k = 4, .gravity = true};

at::Tensor ints(const std::vector<int64_t>& values) { return at::tensor(values, at::kLong); }

std::vector<int64_t> list(const at::Tensor& tensor) {
  const at::Tensor flat = tensor.to(at::kLong).contiguous();
  return {flat.data_ptr<int64_t>(), flat.data_ptr<int64_t>() + flat.numel()};
}

/// A linear network whose sums are exact, so that a state's outputs do not depend on the batch that it is in.
class Network : public TensorDictModule {
 public:
  Network(int64_t inputs, int64_t actions, double scale = 1) : TensorDictModule({"board"}, {"logits", "value"}) {
    weights = at::randint(-32, 33, {inputs, actions + 1}, at::detail::createCPUGenerator(1), at::kFloat) * (scale / 64);
  }
  at::Tensor weights;
  std::vector<int64_t> batches;

 private:
  void compute(TensorDict& td) override {
    batches.push_back(td.size(0));
    const at::Tensor sums = td.get("board").mm(weights);
    td.set("logits", sums.slice(1, 1)).set("value", (sums.slice(1, 0, 1) / 2).clamp(-1, 1));
  }
};

/// One player walks right by 1, 2 or 3 and is paid by where each step lands, until 9.
class Walk : public Game {
 public:
  static TensorDict at_places(const at::Tensor& places) {
    return TensorDict({{"board", places.unsqueeze(1)},
                       {"legal", places.unsqueeze(1) + at::arange(1, 4) <= 9},
                       {"reward", (places * 5).remainder(4) / 4}},
                      places.sizes());
  }
  TensorDict step(const TensorDict& states, const at::Tensor& actions) const override {
    return at_places(states.get("board").squeeze(1) + actions + 1);
  }
  double discount() const override { return 0.75; }
};

/// Textbook PUCT from one root, with pointers and recursion.
struct Reference {
  TensorDict state;
  std::map<int64_t, double> priors;
  std::map<int64_t, std::unique_ptr<Reference>> children;
  double value = 0;
  double mean = 0;  // of the action that leads here
  int64_t visits = 0;

  Reference(TensorDict from, Network& network) : state(std::move(from)) {
    const std::vector<int64_t> legal = list(state.get("legal")[0].nonzero());
    if (legal.empty()) return;
    const TensorDict out = network.forward(state.copy());
    const at::Tensor logits = out.get("logits")[0].index_select(0, ints(legal));
    double sum = 0;
    for (std::size_t i = 0; i < legal.size(); ++i) {
      sum += priors[legal[i]] = std::exp((logits[static_cast<int64_t>(i)] - logits.max()).item<float>());
    }
    for (auto& [action, prior] : priors) prior /= sum;
    value = out.get("value").item<float>();
  }

  int64_t visits_of(int64_t action) const { return children.contains(action) ? children.at(action)->visits : 0; }

  double simulate(const Game& game, Network& network) {
    if (priors.empty()) return 0;
    int64_t total = 1;
    for (const auto& [action, child] : children) total += child->visits;
    int64_t best = -1;
    double highest = -1e9;
    for (const auto& [action, prior] : priors) {
      const double bound =
          (children.contains(action) ? children[action]->mean : 0) +
          1.5 * std::sqrt(static_cast<double>(total)) * prior / static_cast<double>(1 + visits_of(action));
      if (bound > highest) std::tie(best, highest) = std::pair(action, bound);
    }
    const bool is_new = !children.contains(best);
    if (is_new) children[best] = std::make_unique<Reference>(game.step(state, ints({best})), network);
    Reference& child = *children[best];
    // The games here that have players have two, who take turns.
    const bool has_players = state.contains("player");
    const int64_t mover = has_players ? state.get("player").item<int64_t>() : 0;
    const double gain = child.state.get("reward").flatten()[mover].item<float>() +
                        (has_players ? -1 : game.discount()) * (is_new ? child.value : child.simulate(game, network));
    child.mean += (gain - child.mean) / static_cast<double>(++child.visits);
    return gain;
  }

  int64_t size() const {
    int64_t nodes = 1;
    for (const auto& [action, child] : children) nodes += child->size();
    return nodes;
  }
};

/// Plays random moves from each root, and compares every search on the way with the reference.
void check_against_reference(const std::shared_ptr<const Game>& game, const TensorDict& roots, int64_t simulations) {
  const int64_t actions = roots.get("legal").size(1);
  Network network(roots.get("board").size(1), actions);
  at::Generator generator = at::detail::createCPUGenerator(2);
  Search search(game, roots, {.normalize = false});
  std::vector<std::unique_ptr<Reference>> references;
  for (const TensorDict& root : roots.split(1)) references.push_back(std::make_unique<Reference>(root, network));
  int64_t history = roots.size(0) > 1 ? 1 : 0;
  for (int move = 0; move < 9; ++move) {
    const SearchResult found = search.run(network, simulations);
    int64_t nodes = history;
    const at::Tensor played = (at::rand({roots.size(0), actions}, generator) + search.states().get("legal")).argmax(1);
    for (int64_t i = 0; i < roots.size(0); ++i) {
      Reference& reference = *references[i];
      REQUIRE(equal(search.states().split(1)[i], reference.state));
      for (int64_t s = 0; s < simulations; ++s) reference.simulate(*game, network);
      std::vector<int64_t> visits(actions);
      double total = 0;
      for (int64_t a = 0; a < actions; ++a) visits[a] = reference.visits_of(a);
      for (const auto& [a, child] : reference.children) total += child->mean * static_cast<double>(child->visits);
      REQUIRE(list(found.visits[i]) == visits);
      CHECK(std::abs((found.value[i] * found.visits[i].sum()).item<double>() - total) < 1e-4);
      nodes += reference.size();
      const auto action = played[i].item<int64_t>();
      if (reference.priors.empty()) {
        CHECK(found.action[i].item<int64_t>() == -1);
        continue;
      }
      CHECK(visits[found.action[i].item<int64_t>()] == std::ranges::max(visits));
      auto next = reference.children.contains(action)
                      ? std::move(reference.children[action])
                      : std::make_unique<Reference>(game->step(reference.state, ints({action})), network);
      references[i] = std::move(next);
      history += roots.size(0) > 1 ? 1 : 0;
    }
    CHECK(search.tree().size() == nodes);
    search.reroot(played);
  }
}

TensorDict after(const TurnBasedGame& game, const std::vector<int64_t>& moves) {
  TensorDict state = game.start(1);
  for (const int64_t move : moves) state = game.step(state, ints({move}));
  return state;
}

/// Counts the nodes, leaves and wins below a position by looking for a line at every cell.
struct BruteForce {
  KInARowOptions rules;
  std::vector<int> board = std::vector<int>(rules.rows * rules.columns);
  std::vector<int64_t> counts = {0, 0, 0};

  bool has_line(int player) const {
    const int* cell = board.data();
    const int64_t directions[4][2] = {{0, 1}, {1, 0}, {1, 1}, {-1, 1}};  // NOLINT(*-c-arrays): fast unoptimised
    for (int64_t start = 0; start < rules.rows * rules.columns; ++start) {
      for (const auto& [up, right] : directions) {
        int64_t length = 0;
        for (int64_t r = start / rules.columns, c = start % rules.columns;
             r >= 0 && r < rules.rows && c < rules.columns && cell[r * rules.columns + c] == player;
             r += up, c += right) {
          if (++length == rules.k) return true;
        }
      }
    }
    return false;
  }

  void visit(int player) {
    ++counts[0];
    const bool won = has_line(-player);
    bool moved = false;
    for (int64_t cell = 0; !won && cell < std::ssize(board); ++cell) {
      if (board[cell] != 0 || (rules.gravity && cell >= rules.columns && board[cell - rules.columns] == 0)) continue;
      board[cell] = player;
      visit(-player);
      board[cell] = 0;
      moved = true;
    }
    counts[1] += moved ? 0 : 1;
    counts[2] += won ? 1 : 0;
  }
};

std::vector<int64_t> count_games(const TurnBasedGame& game) {
  std::vector<int64_t> counts{0, 0, 0};
  for (TensorDict level = game.start(1); level.size(0) > 0;) {
    counts[0] += level.size(0);
    counts[1] += (~level.get("legal").any(1)).sum().item<int64_t>();
    counts[2] += (level.get("reward") > 0).sum().item<int64_t>();
    const std::vector<at::Tensor> moves = at::where(level.get("legal"));
    level = game.step(level.index({moves[0]}), moves[1]);
  }
  return counts;
}

}  // namespace

TEST_CASE("k in a row has the nodes, leaves and wins that brute force finds") {
  CHECK(count_games(*make_k_in_a_row()) == std::vector<int64_t>{549'946, 255'168, 209'088});
  for (const KInARowOptions& rules : std::vector<KInARowOptions>{
           {}, {3, 4, 3, true}, {4, 3, 4, true}, {2, 4, 3, false}, {3, 2, 2, false}, {1, 1, 1, true}}) {
    BruteForce oracle{rules};
    oracle.visit(1);
    CHECK(count_games(*make_k_in_a_row(rules)) == oracle.counts);
  }
}

TEST_CASE("random games of k in a row, also on large boards, end when brute force finds a line") {
  at::Generator generator = at::detail::createCPUGenerator(0);
  for (const KInARowOptions& rules : std::vector<KInARowOptions>{
           {}, {6, 7, 4, true}, {8, 8, 4}, {9, 11, 4}, {12, 6, 3, true}, {1, 5, 2}, {4, 1, 1}}) {
    const auto game = make_k_in_a_row(rules);
    for (int repeat = 0; repeat < 10; ++repeat) {
      BruteForce oracle{rules};
      TensorDict state = game->start(1);
      for (int player = 1; state.get("legal").any().item<bool>(); player = -player) {
        const at::Tensor action = random_player()(state, generator);
        auto cell = action.item<int64_t>();
        while (oracle.board.at(cell) != 0) cell += rules.columns;
        oracle.board[cell] = player;
        state = game->step(state, action);
        const at::Tensor stones = at::tensor(oracle.board, at::kInt);
        const int64_t won = oracle.has_line(player) ? player : 0;
        REQUIRE(list(state.get("board")) == list(at::cat({stones == -player, stones == player})));
        REQUIRE(list(state.get("legal")) ==
                list((stones.slice(0, rules.gravity ? -rules.columns : 0) == 0) * (won == 0)));
        REQUIRE(list(state.get("reward")) == std::vector{won, -won});
      }
    }
  }
}

TEST_CASE("stones fall in Connect Four, and the board is seen by the player to move") {
  const auto game = make_k_in_a_row(kConnectFour);
  CHECK(list(after(*game, {3, 3, 4}).get("board")[0].nonzero()) == std::vector<int64_t>{10, 42 + 3, 42 + 4});
  CHECK(list(after(*game, {0, 0, 0, 0, 0, 0}).get("legal")) == std::vector<int64_t>{0, 1, 1, 1, 1, 1, 1});
  CHECK(list(after(*game, {0, 1, 1, 2, 2, 3, 2, 3, 3, 6, 3}).get("reward")) == std::vector<int64_t>{1, -1});
}

TEST_CASE("the game refuses impossible boards and illegal moves") {
  const auto game = make_k_in_a_row();
  CHECK_ERROR(ConfigError, "k: must be from 1 to 3", make_k_in_a_row({.k = 4}));
  CHECK_ERROR(ConfigError, "rows: must be from 1", make_k_in_a_row({.rows = 0}));
  CHECK_ERROR(ConfigError, "at most 1024 cells", make_k_in_a_row({.rows = 33, .columns = 32}));
  CHECK_ERROR(IndexError, "action 4 is not legal", after(*game, {4, 4}));
  CHECK_ERROR(IndexError, "action 9 is not legal", after(*game, {9}));
  CHECK_ERROR(IndexError, "action 8 is not legal", after(*game, {0, 3, 1, 4, 2, 8}));
  CHECK_ERROR(ShapeError, "not [2]", game->step(game->start(2), ints({1})));
  CHECK_ERROR(ShapeError, "not this game's", game->step(make_k_in_a_row({9, 9, 5})->start(1), ints({1})));
}

TEST_CASE("batched search agrees visit for visit with a one-root reference, also after rerooting") {
  const auto small = make_k_in_a_row();
  const auto large = make_k_in_a_row(kConnectFour);
  SECTION("tic-tac-toe, with a finished game among the roots") {
    check_against_reference(
        small, cat({small->start(1), after(*small, {4}), after(*small, {0, 3, 1, 4, 2}), after(*small, {0, 1, 2, 4})}),
        60);
  }
  SECTION("Connect Four") { check_against_reference(large, cat({large->start(1), after(*large, {3, 3, 2, 3})}), 40); }
  SECTION("one root") { check_against_reference(small, small->start(1), 50); }
  SECTION("moves that were never explored") { check_against_reference(small, small->start(3), 2); }
  SECTION("one player, with rewards on the way") {
    check_against_reference(std::make_shared<Walk>(), Walk::at_places(at::arange(3, at::kFloat)), 30);
  }
}

TEST_CASE("a round of simulations is one call of the network") {
  const auto game = make_k_in_a_row(kConnectFour);
  Network network(84, 7);
  Search(game, game->start(5)).run(network, 6);
  CHECK(network.batches == std::vector<int64_t>(7, 5));
}

TEST_CASE("search wins and blocks with a network that knows nothing") {
  const auto game = make_k_in_a_row();
  Network blank(18, 9, 0);
  Search search(game, cat({after(*game, {0, 3, 1, 4}), after(*game, {8, 4, 7})}));
  CHECK(at::allclose(search.run(blank, 0).policy[0], search.states().get("legal")[0] / 5.0));
  const SearchResult found = search.run(blank, 200);
  CHECK(list(found.action) == std::vector<int64_t>{2, 6});
  CHECK(found.value[0].item<float>() > 0.8);
}

TEST_CASE("root noise follows its generator, differs between roots and stays on legal actions") {
  const auto game = make_k_in_a_row();
  Network blank(18, 9, 0);
  const auto visits = [&](uint64_t seed) {
    Search search(game, after(*game, {4, 0}).expand({8}), {.noise = 1, .noise_alpha = 0.3});
    return search.run(blank, 20, at::detail::createCPUGenerator(seed)).visits;
  };
  const at::Tensor first = visits(1);
  CHECK(at::equal(first, visits(1)));
  CHECK_FALSE(at::equal(first, visits(2)));
  CHECK_FALSE(at::equal(first[0], first[1]));
  CHECK(list(first.sum(1)) == std::vector<int64_t>(8, 20));
  CHECK(first.index_select(1, ints({0, 4})).sum().item<int64_t>() == 0);
}

TEST_CASE("search names what is wrong, and can go on afterwards") {
  const auto game = make_k_in_a_row();
  Network network(18, 9);
  Network narrow(18, 8);
  Network broken(18, 9, NAN);
  CHECK_ERROR(ShapeError, "batch size [0]", Search(game, game->start(0)));
  CHECK_ERROR(KeyError, "legal", Search(game, game->start(1).exclude({"legal"})));
  CHECK_ERROR(ConfigError, "noise: must be from 0 to 1", Search(game, game->start(1), {.noise = 2}));
  CHECK_ERROR(ConfigError, "null", Search(nullptr, game->start(1)));

  const TensorDict roots = cat({game->start(1), after(*game, {4})});
  Search search(game, roots);
  search.run(network, 5);
  CHECK_ERROR(ShapeError, "not [2, 9]", search.run(narrow, 1));
  CHECK_ERROR(Error, "\"logits\" is not finite", search.run(broken, 1));
  CHECK_ERROR(IndexError, "action 4 is not legal at root 1", search.reroot(ints({4, 4})));
  CHECK_ERROR(ShapeError, "not [2]", search.reroot(ints({4})));
  CHECK(at::equal(search.run(network, 5).visits, Search(game, roots).run(network, 10).visits));
}

}  // namespace tensordict::search_test
