// The arena, and self-play from C++.

#include <tensordict/core/ops.h>
#include <tensordict/models/games/self_play/positions.h>
#include <tensordict/models/modules/mlp.h>
#include <tensordict/models/self_play.h>
#include <tensordict/nn/sequential.h>

#include "games.h"

namespace tensordict::testing::self_play_test {
namespace {

using Places = std::vector<TabledGame::Place>;
constexpr int64_t kChance = TurnBasedGame::kChance;
const SearchOptions kGumbel{.policy = SearchOptions::Policy::Gumbel};

Player always(int64_t action) {
  return [=](const TensorDict& states, at::Generator&) { return at::full({states.size(0)}, action, at::kLong); };
}

ModulePtr small_network(const TurnBasedGame& game, int64_t values) {
  at::manual_seed(0);
  const TensorDict state = game.start(1);
  return std::make_shared<SequentialTensorDict>(
      std::make_shared<Mlp>("board", "hidden", MlpOptions{state.get("board").size(1), {64}, 64, "relu", true}),
      std::make_shared<Mlp>("hidden", "logits", MlpOptions{64, {}, state.get("legal").size(1)}),
      std::make_shared<Mlp>("hidden", "value", MlpOptions{64, {}, values}));
}

/// Learns nothing, so that a test's own network can play.
struct Idle : Algorithm {
  explicit Idle(ModulePtr model) : Algorithm(std::move(model)) {}
  Metrics step(TrainStep&) override { return {}; }
};

/// A sample of the positions of one round.
TensorDict positions_of(const std::shared_ptr<TurnBasedGame>& game, const ModulePtr& network,
                        const SelfPlayOptions& options) {
  const auto data = detail::self_play_data(game, options);
  TrainStep step(0, 1);
  data->producer(std::make_shared<Idle>(network), at::kCPU)->step(step);
  return data->sample(500, step.generator());
}

}  // namespace

TEST_CASE("the arena gives each player each seat, and its interval is Wilson's") {
  // The first to move wins, draws or loses by its own choice.
  const TabledGame game(2, 3, {{0, {1, 2, 3}}, {.reward = {1, -1}}, {}, {.reward = {-1, 1}}});
  const auto match = [&](int64_t first, int64_t second) {
    return play_arena(game, always(first), always(second), {.games = 100, .random_moves = 0});
  };
  const ArenaResult ahead = match(0, 1);
  CHECK(std::tuple(ahead.wins, ahead.draws, ahead.losses) == std::tuple(50, 50, 0));
  CHECK(ahead.score.value == 0.75);
  // The ends of Wilson's interval are the scores from which 0.75 is 1.96 deviations away.
  for (const double end : {ahead.score.low, ahead.score.high}) {
    CHECK(std::abs(std::abs(0.75 - end) / std::sqrt(end * (1 - end) / 100) - 1.96) < 1e-3);
  }
  CHECK(std::abs(1 / (1 + std::pow(10, -ahead.elo.value / 400)) - 0.75) < 1e-9);
  CHECK(match(0, 0).elo.value == 0);
  const ArenaResult sweep = match(0, 2);
  CHECK((sweep.wins == 100 && std::isfinite(sweep.elo.value) && std::isinf(sweep.elo.high)));
}

TEST_CASE("the arena throws dice, adds up rewards, and compares with each rival") {
  // Player 0 gets 2 from its move; then the die gives player 1 either 3 or nothing.
  const auto game = std::make_shared<TabledGame>(
      3, 2, Places{{0, {1}}, {kChance, {2, 3}, {2, 0, 0}, {0.25, 0.75}}, {.reward = {0, 3, 0}}, {}});
  const ArenaResult result = play_arena(*game, always(0), always(0), {.games = 3000});
  CHECK(std::abs(result.wins - 1000) < 60);
  CHECK(result.draws == 0);
  CHECK(std::abs(result.score.value - 0.5) < 0.015);

  at::Generator generator = seeded(0);
  const at::Tensor rewards = advance(*game, game->start(4000), at::zeros({4000}, at::kLong), generator).get("reward");
  CHECK(rewards.mean(0).allclose(at::tensor({2.F, 0.75F, 0.F}), 0, 0.06));
}

TEST_CASE("rollouts beat random moves, with plain rules and with tensordicts") {
  const auto plain = make_k_in_a_row();
  for (const auto& game : {plain, std::shared_ptr<TurnBasedGame>(std::make_shared<ByTensors>(plain))}) {
    const ArenaResult result = play_arena(*game, rollout_player(game, 200), random_player(), {60, 0});
    CHECK(result.losses == 0);
    CHECK(result.score.value > 0.85);
  }
}

TEST_CASE("the arena names a bad player, a bad option and a game with no end") {
  const auto game = make_k_in_a_row();
  CHECK_ERROR(IndexError, "chose action 0, which is not legal", play_arena(*game, always(0), always(0)));
  const Player silent = [](const TensorDict&, at::Generator&) { return at::Tensor(); };
  CHECK_ERROR(ShapeError, "must give an int64 action", play_arena(*game, silent, silent));
  CHECK_ERROR(ConfigError, "games must be from 1", play_arena(*game, silent, silent, {.games = 0}));
  CHECK_ERROR(ConfigError, "as in rollouts:100", named_player(game, "rollouts:many"));
  CHECK_ERROR(ConfigError, "no rival", play_arena(TabledGame(1, 1, {{0, {1}}, {}}), silent, silent));
  CHECK_ERROR(Error, "has no end", play_arena(TabledGame(2, 1, {{0, {0}}}), always(0), always(0), {.games = 1}));
}

TEST_CASE("a position's outcomes are the discounted rewards that follow it, mixed by lambda with the search's") {
  // One line of play: player 0 moves twice, a die follows, and player 2 ends it.
  const auto game = std::make_shared<TabledGame>(
      3, 1, Places{{0, {1}}, {0, {2}, {1, 0, 0}}, {kChance, {3}}, {2, {4}, {0, 2, 0}}, {.reward = {0, 0, 4}}}, 0.5);
  const auto check = [&](double lambda, const std::vector<float>& by_place) {
    const TensorDict rows = positions_of(game, blank_network(3), {.games = 4, .simulations = 1, .lambda = lambda});
    const at::Tensor places = rows.get("board").squeeze(1).to(at::kLong);
    const at::Tensor expected = at::tensor(by_place).view({4, 3}).index_select(0, places);
    CHECK(at::bincount(places).gt(0).equal(at::tensor({1, 1, 0, 1}).gt(0)));
    CHECK(rows.get("outcomes").allclose(expected));
    CHECK(rows.get("outcome").allclose(at::where(places == 3, expected.select(1, 2), expected.select(1, 0))));
  };
  check(1, {1, 1, 1, 0, 2, 2, 0, 0, 0, 0, 0, 4});
  // One simulation sees only the next move's rewards, and those of the die at the discount.
  check(0, {1, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 4});
}

TEST_CASE("every batch of self-play is full, although games differ in length") {
  // The game ends at each move with a chance of a half.
  const auto game = std::make_shared<TabledGame>(2, 2, Places{{0, {1}}, {kChance, {0, 2}}, {}});
  std::vector<int64_t> batches;
  const ModulePtr network = make_module(
      [&](const at::Tensor& legal) {
        batches.push_back(legal.sum().item<int64_t>());
        return std::pair(at::zeros(legal.sizes()), at::zeros({legal.size(0)}));
      },
      {"legal"}, {"logits", "value"});
  const auto data =
      detail::self_play_data(game, {.games = 32, .play_every = 1, .simulations = 1, .search = {.accelerate = false}});
  const auto algorithm = data->producer(std::make_shared<Idle>(network), at::kCPU);
  for (int64_t index = 0; index < 10; ++index) {
    TrainStep step(index, 10);
    batches.clear();
    algorithm->step(step);
    // Each move asks for all the roots, and then for the leaves that go on.
    for (std::size_t call = 0; call < batches.size(); call += 2) CHECK(batches[call] == 32);
  }
  CHECK(algorithm->traits().summary.at("games") >= 320);
}

TEST_CASE("symmetries turn a position's board, legal actions and policy together") {
  const TensorDict rows = positions_of(make_k_in_a_row(), blank_network(1), {.games = 1, .search = kGumbel});
  CHECK(rows.get("legal").equal(rows.get("board").view({-1, 2, 9}).sum(1) == 0));
  CHECK((rows.get("policy") * rows.get("legal")).sum(1).allclose(at::ones({500})));
  // One game has at most nine positions.
  CHECK(std::get<0>(at::unique_dim(rows.get("board"), 0)).size(0) > 18);
}

TEST_CASE("self-play teaches the network alone to play tic-tac-toe, by either policy") {
  const auto game = make_k_in_a_row();
  for (const SearchOptions& search : {SearchOptions{.noise = 0.25}, kGumbel}) {
    const ModulePtr network = small_network(*game, 1);
    const TrainOptions train{.steps = 600, .batch_size = 128, .optimizer = {.lr = 0.01}, .eval_every = 0};
    const SelfPlayOptions options{.play_every = 25, .search = search, .random_moves = 4, .test_simulations = 0};
    Trainer trainer(make_self_play(game, network, nullptr, options, train), train);
    CHECK(trainer.evaluate().at("score") < 0.3);
    const Metrics metrics = trainer.run();
    CHECK(metrics.at("score") > 0.42);
    CHECK(metrics.at("elo") > -60);
  }
}

TEST_CASE("a single player learns to take the better gamble, and its return is logged") {
  const auto game = std::make_shared<TabledGame>(
      1, 2, Places{{0, {1, 2}}, {.reward = {10}}, {kChance, {3, 4}}, {.reward = {50}}, {.reward = {-10}}});
  const TrainOptions train{.steps = 60, .optimizer = {.lr = 0.01}};
  const SelfPlayOptions options{.test_games = 1000, .test_simulations = 0};
  const Metrics metrics = Trainer(make_self_play(game, small_network(*game, 1), nullptr, options, train), train).run();
  CHECK(std::abs(metrics.at("return") - 20) < 3);
}

TEST_CASE("self-play plays the same games in any unit of rewards") {
  const auto policies = [](float scale, const SearchOptions& search) {
    const auto game = std::make_shared<ByTensors>(
        make_k_in_a_row(), [=](TensorDict& states) { states.set("reward", states.get("reward") * scale); });
    return positions_of(game, blank_network(1, 0.125F * scale), {.games = 8, .search = search}).get("policy");
  };
  for (const SearchOptions& search : {SearchOptions{.noise = 0.25}, kGumbel}) {
    for (const float scale : {1.F / 1024, 128.F}) CHECK(policies(scale, search).equal(policies(1, search)));
  }
}

TEST_CASE("a player follows its network's weights") {
  const auto game = make_k_in_a_row();
  const ModulePtr network = small_network(*game, 1);
  const Player player = search_player(game, network, 0);
  at::Generator generator = seeded(0);
  for (const int64_t action : {3, 7}) {
    const at::NoGradGuard no_grad;
    network->parameters()[5][action] = 10 * action;  // The policy's bias.
    CHECK(player(game->start(1), generator).item<int64_t>() == action);
  }
}

TEST_CASE("self-play names a bad option, bad symmetries and a game with no end") {
  const ModulePtr network = blank_network(1);
  CHECK_ERROR(ConfigError, "lambda", positions_of(make_pig(), network, {.lambda = 2}));
  CHECK_ERROR(Error, "has no end", positions_of(std::make_shared<TabledGame>(2, 1, Places{{0, {0}}}), network, {}));
  CHECK_ERROR(Error, "over before its first move",
              positions_of(std::make_shared<TabledGame>(2, 1, Places(1)), network, {}));
  struct Twisted : ByTensors {
    using ByTensors::ByTensors;
    TensorDict symmetries() const override { return TensorDict({{"legal", at::zeros({1, 8}, at::kLong)}}, {1}); }
  };
  CHECK_ERROR(IndexError, "each of its elements once",
              positions_of(std::make_shared<Twisted>(make_pig()), network, {}));
}

}  // namespace tensordict::testing::self_play_test
