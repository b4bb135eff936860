// What self-play learns, on one thread: Pig against "hold at 20", and Gumbel against PUCT in equal time.

#include <tensordict/models/arena.h>
#include <tensordict/models/recipe.h>

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <benchmark/benchmark.h>

#include <ctime>

namespace {

using namespace tensordict;

struct Trained {
  ModulePtr network;
  double seconds;  // of the processor
};

Trained train(const std::string& config, int64_t seed, std::vector<std::string> overrides) {
  at::set_num_threads(1);
  overrides.insert(overrides.end(), {"data.test_games=0", "train.seed=" + std::to_string(seed)});
  Trainer trainer = Recipe(TENSORDICT_CONFIGS "/" + config + ".yaml", {.overrides = overrides}).trainer({});
  const std::clock_t start = std::clock();
  trainer.run();
  return {trainer.model(), static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC};
}

void pig(benchmark::State& state) {
  const auto game = make_pig();
  // The game ends by itself once the turn's sum is enough to win.
  const Player hold_at_20 = [](const TensorDict& states, at::Generator&) {
    return (states.get("board").select(1, 0) * PigOptions{}.goal).round().ge(20).to(at::kLong);
  };
  for ([[maybe_unused]] auto iteration : state) {
    const Trained agent = train("pig", state.range(0), {});
    state.counters["seconds"] = agent.seconds;
    for (const int64_t simulations : {0, 32}) {
      const Player player =
          search_player(game, agent.network, simulations, {.policy = SearchOptions::Policy::Gumbel, .gumbel_scale = 0});
      state.counters["wins_with_" + std::to_string(simulations)] =
          play_arena(*game, player, hold_at_20, {.games = 4000, .random_moves = 0}).score.value;
    }
  }
}

BENCHMARK(pig)->ArgName("seed")->DenseRange(0, 2)->Iterations(1);

/// Connect Four with 8 simulations a move. Both sides then play with the same search, so the networks are compared.
void gumbel_against_puct(benchmark::State& state) {
  constexpr int64_t kSteps = 1500;
  const auto game = make_k_in_a_row({.rows = 6, .columns = 7, .k = 4, .gravity = true});
  const auto train_with = [&](const std::string& policy, int64_t steps) {
    return train("connect_four", state.range(0),
                 {"data.simulations=8", "data.policy=" + policy, "data.buffer=50000", "data.play_every=10",
                  "model.modules.1.repeat=1", "train.batch_size=256", "train.steps=" + std::to_string(steps)});
  };
  for ([[maybe_unused]] auto iteration : state) {
    const Trained gumbel = train_with("gumbel", kSteps);
    // A shorter run tells how many steps PUCT can take in that time.
    const double steps_a_second = kSteps / 5.0 / train_with("puct", kSteps / 5).seconds;
    const Trained puct = train_with("puct", std::llround(steps_a_second * gumbel.seconds));
    state.counters["gumbel_seconds"] = gumbel.seconds;
    state.counters["puct_seconds"] = puct.seconds;
    for (const int64_t simulations : {0, 8, 100}) {
      const ArenaResult result =
          play_arena(*game, search_player(game, gumbel.network, simulations),
                     search_player(game, puct.network, simulations), {.games = 600, .random_moves = 4});
      state.counters["score_with_" + std::to_string(simulations)] = result.score.value;
    }
  }
}

BENCHMARK(gumbel_against_puct)->ArgName("seed")->DenseRange(0, 2)->Iterations(1);

}  // namespace

BENCHMARK_MAIN();
