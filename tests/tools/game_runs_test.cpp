// Self-play from a config, `arena` and `play`.

#include <tensordict/models/games.h>
#include <tensordict/models/recipe.h>
#include <tensordict/nn/make_module.h>

#include <random>

#include "process.h"
#include "training.h"

namespace tensordict::testing::game_runs_test {
namespace {

using Catch::Matchers::ContainsSubstring;

const Arguments kShortPig{"train",
                          "configs/pig.yaml",
                          "data.game.goal=20",
                          "data.games=15",
                          "data.play_every=4",
                          "data.buffer=300",
                          "train.steps=20",
                          "data.test_games=10",
                          "train.eval_every=10",
                          "data.simulations=4",
                          "optimizer.schedule=constant",
                          "optimizer.final_lr=null",
                          "optimizer.warmup_steps=0"};

CliResult typing(const std::string& lines, const Arguments& arguments, const Registry& registry = Registry::builtin()) {
  const std::istringstream input(lines);
  std::streambuf* const old = std::cin.rdbuf(input.rdbuf());
  CliResult result = cli(arguments, registry);
  std::cin.rdbuf(old);
  return result;
}

/// Each takes one or two matches, and whoever takes the last wins.
struct Matches : Rules<std::array<int8_t, 2>> {
  using State = std::array<int8_t, 2>;  // the matches, and the player

  Matches() : Rules({.actions = 2, .board = {5}}) {}
  State first() const override { return {4, 0}; }
  int64_t player(const State& state) const override { return state[1]; }
  void legal(const State& state, std::span<bool> allowed) const override {
    allowed[0] = state[0] >= 1;
    allowed[1] = state[0] >= 2;
  }
  void play(State& state, int64_t action, std::span<float> reward) const override {
    state = {static_cast<int8_t>(state[0] - action - 1), static_cast<int8_t>(1 - state[1])};
    if (state[0] == 0) reward[state[1]] = -(reward[1 - state[1]] = 1);
  }
  void observe(const State& state, std::span<float> board) const override { board[state[0]] = 1; }
  std::string action_name(int64_t action) const override { return action == 0 ? "one" : "two"; }
};

}  // namespace

TEST_CASE("self-play logs and plots its strength, and resumes exactly with games under way") {
  const TempDir dir;
  REQUIRE(cli(kShortPig + Arguments{"--out", dir / "whole"}).err.empty());
  CHECK(read_metrics(dir / "whole")[9].contains("elo"));
  CHECK(read_summary(dir / "whole")["games"] >= 5 * 15);
  CHECK_THAT(read_text(dir / "whole/loss.svg"), ContainsSubstring("score"));

  REQUIRE(cli(kShortPig + Arguments{"train.steps=10", "--out", dir / "broken"}).err.empty());
  CHECK(load(dir / "broken/checkpoint.safetensors").get({"games", "turns", "game"}).numel() > 0);
  REQUIRE(cli({"train", dir / "broken", "--extend", "10"}).err.empty());
  check_same_run(dir / "whole", dir / "broken");

  const CliResult other = cli({"eval", dir / "whole", "data.games=3", "data.buffer=10", "data.opponent=random"});
  CHECK(other.err.empty());
  CHECK_THAT(other.out, ContainsSubstring("elo"));
}

TEST_CASE("a user's game is trained, matched and played by its name") {
  const TempDir dir;
  Registry registry = Registry::builtin();
  registry.add<TurnBasedGame>("matches", [](const Config&) { return std::make_shared<Matches>(); });
  const std::string run = dir / "run";
  REQUIRE(cli({"train", "configs/pig.yaml", "data.game.type=matches", "model.modules.1.out_features=2",
               "train.steps=100", "--out", run},
              registry)
              .err.empty());

  // Whoever starts can win, and against random moves the other often does.
  const auto match = [&](const std::string& rival) {
    return nlohmann::json::parse(
        cli({"arena", run, rival, "--simulations", "0", "--random-moves", "0", "--json"}, registry).out);
  };
  CHECK(match(run)["wins"] == 50);
  CHECK(match("rollouts:50")["score"] == 0.5);
  CHECK(match("random")["score_low"] > 0.5);

  const CliResult won = typing("three\n one \ntwo\none\n", {"play", run, "--dot", dir / "search.dot"}, registry);
  CHECK_THAT(won.out, ContainsSubstring("not one of the moves") && ContainsSubstring("You win."));
  CHECK_THAT(read_text(dir / "search.dot"), ContainsSubstring("1000 visits"));
  CHECK_THAT(typing("two\n", {"play", run}, registry).out, ContainsSubstring("You lose."));
  CHECK_THAT(typing("", {"play", run, "--seat", "1"}, registry).out,
             ContainsSubstring("Player 0 plays one") && ContainsSubstring("unfinished"));
  check_refused(cli({"play", run}), "matches");
}

TEST_CASE("the samples of games build, and a run of tic-tac-toe enters the arena") {
  for (const char* sample : {"connect_four", "connect_four_conv", "pig"}) CHECK(cli({"check", sample}).status == 0);
  const TempDir dir;
  REQUIRE(cli({"train", "self_play", "train.steps=2", "--out", dir / "run"}).err.empty());
  CHECK_THAT(cli({"arena", dir / "run", "random", "--games", "10"}).out, ContainsSubstring("Elo"));
  CHECK_THAT(cli({"eval", dir / "run", "data.opponent=random"}).out, ContainsSubstring("elo"));
  const CliResult sweep = cli({"arena", "rollouts:200", "random", "--game", "connect_four", "--games", "4", "--json"});
  CHECK(nlohmann::json::parse(sweep.out)["wins"] == 4);
}

TEST_CASE("arena and play take a game by its name or its section") {
  const auto match = [](const std::string& first, const std::string& game,
                        const Registry& registry = Registry::builtin()) {
    return nlohmann::json::parse(
        cli({"arena", first, first, "--game", game, "--games", "6", "--random-moves", "0", "--json"}, registry).out);
  };
  CHECK(match("random", "othello")["games"] == 6);
  CHECK(match("perfect", "k_in_a_row")["draws"] == 6);
  // Whoever starts wins.
  CHECK(match("perfect", "{rows: 3, columns: 4}")["wins"] == 3);
  Registry registry = Registry::builtin();
  registry.add<TurnBasedGame>("matches", [](const Config&) { return std::make_shared<Matches>(); });
  CHECK(match("rollouts:50", "matches", registry)["wins"] == 3);
  CHECK_THAT(typing("two\n", {"play", "matches"}, registry).out,
             ContainsSubstring("Player 1 plays two") && ContainsSubstring("You lose."));
  CHECK_THAT(typing("0\n", {"play", "perfect", "--game", "k_in_a_row"}).out, ContainsSubstring("Player 1 plays 4"));
}

TEST_CASE("the commands of games refuse bad arguments and configs") {
  check_refused(cli({"arena", "random", "random"}), "--game");
  check_refused(cli({"arena", "random", "rollouts:0", "--game", "pig"}), "rollouts:100");
  check_refused(cli({"arena", "pig", "random", "--games", "0"}), "games must be from 1");
  check_refused(cli({"arena", "actor_critic", "random"}), "plays no game");
  check_refused(cli({"arena", "pig", "randon"}), "a player is a run, random, perfect or rollouts:N");
  check_refused(cli({"arena", "pig", "connect_four"}), "connect_four was made for");
  check_refused(cli({"check", "self_play", "data.simulation=3"}), "simulations");
  check_refused(cli({"play", "pig", "--seat", "2"}), "--seat must be from 0 to 1");
  check_refused(cli({"check", "pig", "data.game.type=othelo"}), "othello");
  check_refused(cli({"check", "pig", "data.game.goals=5"}), "goal");
  check_refused(cli({"check", "pig", "data.game.players=1"}), "players: must be from 2");
  check_refused(cli({"check", "pig", "data.opponent=best"}), "random, perfect or rollouts:N");
  check_refused(cli({"check", "pig", "data.opponent=perfect"}), "data.opponent: perfect play is known only for");
  check_refused(cli({"arena", "random", "random", "--game", "othelo"}), "--game takes a game's name");
  check_refused(cli({"arena", "random", "random", "--game", "{row: 4}"}), "rows");
  check_refused(cli({"play", "pig", "--game", "othello"}), "pig was made for");
  check_refused(cli({"play"}), "--game");
  check_refused(cli({"check", "pig", "data.lambda=2"}), "data.lambda");
}

TEST_CASE("a size of search or self-play that cannot be met is refused by its field") {
  for (const std::string field : {"simulations", "test_simulations"}) {
    check_refused(cli({"check", "connect_four", "data." + field + "=1000000000"}), "data." + field + ": it needs");
  }
  const Arguments large{"check", "self_play", "data.game={rows: 32, columns: 32}"};
  check_refused(cli(large + Arguments{"data.buffer=1000000000"}), "data.buffer: it needs");
  check_refused(cli(large + Arguments{"data.games=1000000", "data.simulations=999"}), "data.games: it needs");
  check_refused(cli(large + Arguments{"data.test_games=1000000"}), "data.test_games: it needs");
  check_refused(cli({"check", "pig", "data.opponent=rollouts:2000000000"}), "data.opponent: it needs");
  check_refused(cli({"arena", "pig", "random", "--simulations", "2000000000"}), "2000000000 simulations in each of");
  check_refused(cli({"play", "connect_four", "--simulations", "2000000000"}), "2000000000 simulations in each of");
  check_refused(cli({"arena", "rollouts:2000000000", "random", "--game", "pig"}), "2000000000 simulations in each of");
}

TEST_CASE("self-play loses no step to a failure in the model, the game or a write, and then ends as if unbroken") {
  // The call of that number throws.
  int64_t calls = 0;
  int64_t failing = -1;
  std::function<void()> failure;
  const auto count = [&] {
    if (calls++ == failing) failure();
  };
  struct Fragile : Matches {
    std::function<void()> count;
    void play(State& state, int64_t action, std::span<float> reward) const override {
      count();
      Matches::play(state, action, reward);
    }
  };
  std::string place;
  Registry registry = Registry::builtin();
  registry.add<TurnBasedGame>("matches", [&](const Config&) {
    const auto game = std::make_shared<Fragile>();
    game->count = [&] { place == "game" ? count() : void(); };
    return game;
  });
  registry.add_module("fragile", [&](const ModuleConfig& config) {
    const auto pass = [&](const at::Tensor& x) {
      if (place == "write" || place == (at::GradMode::is_enabled() ? "learning" : "acting")) count();
      return x + 0;
    };
    return make_module(pass, config.in_keys(), config.in_keys());
  });

  const TempDir dir;
  const auto train = [&](const Arguments& game, const std::filesystem::path& run) {
    const Arguments small{"train.steps=6",
                          "train.eval_every=3",
                          "train.checkpoint_every=4",
                          "data.play_every=2",
                          "data.simulations=3",
                          "data.test_games=2",
                          "data.opponent=random",
                          "model.modules.3={type: fragile, in_keys: [value]}"};
    Trainer trainer =
        Recipe("tests/fixtures/release_2/configs/self_play_rounds.yaml", {.overrides = small + game}, registry)
            .trainer({.out = run, .resume = true});
    calls = 0;
    try {
      trainer.run();
    } catch (const std::exception&) {
      return trainer.steps_done();
    }
    return int64_t{-1};
  };
  const Arguments matches{"data.game={type: matches}", "model.modules.1.out_features=2"};
  std::mt19937 random(0);
  for (const auto& [where, game] : std::vector<std::pair<std::string, Arguments>>{
           {"game", matches}, {"acting", {}}, {"learning", {}}, {"learning", matches}, {"write", matches}}) {
    place = where;
    failing = -1;
    const TempDir runs;
    REQUIRE(train(game, runs / "whole") == -1);
    const int64_t all = calls;
    for (int64_t trial = 0; trial < 6; ++trial) {
      const std::filesystem::path run = runs / std::to_string(trial);
      // A folder in the checkpoint's place fails its write.
      const std::filesystem::path checkpoint = run / "checkpoint.safetensors";
      failure = [&] {
        if (place != "write") throw std::runtime_error("a failure");
        if (exists(checkpoint)) rename(checkpoint, dir / "kept");
        create_directories(checkpoint / "in the way");
      };
      const int64_t call = trial * all / 6 + static_cast<int64_t>(random() % (all / 6));
      CAPTURE(place, call);
      // Building the model calls it too.
      calls = all;
      failing = call;
      const int64_t done = train(game, run);
      if (place == "write") {
        remove_all(checkpoint);
        if (exists(dir / "kept")) rename(dir / "kept", checkpoint);
      } else {
        REQUIRE(done >= 0);
        CHECK(saved_step(run) == done);
      }
      failing = -1;
      REQUIRE(train(game, run) == -1);
      check_same_run(runs / "whole", run);
    }
  }
}

#ifdef TENSORDICT_MPIEXEC
TEST_CASE("ranks play different games, and resume exactly") {
  const TempDir dir;
  const auto run = [&](const Arguments& arguments) {
    return Process(Arguments{TENSORDICT_MPIEXEC, "-n", "2", TENSORDICT_PROGRAM} + arguments, dir / "log").end(0);
  };
  REQUIRE(run(kShortPig + Arguments{"--out", dir / "whole"}) == 0);
  REQUIRE(run(kShortPig + Arguments{"train.steps=10", "--out", dir / "broken"}) == 0);
  REQUIRE(run({"train", dir / "broken", "--extend", "10", "--resume"}) == 0);
  check_same_run(dir / "whole", dir / "broken");

  // With no dice and no random openings, only each rank's own noise tells its games from the other's.
  REQUIRE(run({"train", "configs/connect_four.yaml", "data.games=16", "data.random_moves=0", "data.simulations=2",
               "data.test_games=0", "train.steps=1", "--out", dir / "four"}) == 0);
  const at::Tensor boards = load(dir / "four/checkpoint.safetensors").get({"games", "states", "board"});
  CHECK_FALSE(boards.slice(0, 0, 8).equal(boards.slice(0, 8)));
}
#endif

}  // namespace tensordict::testing::game_runs_test
