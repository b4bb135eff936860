#include <tensordict/core/ops.h>
#include <tensordict/models/arena.h>
#include <tensordict/models/config/document.h>
#include <tensordict/models/model/weights/checkpoint.h>
#include <tensordict/models/modules.h>
#include <tensordict/models/recipe.h>
#include <tensordict/nn/module.h>

#include <ATen/CPUGeneratorImpl.h>

#include <bit>
#include <cmath>
#include <map>
#include <set>

#include "support/errors.h"
#include "support/files.h"

namespace tensordict::tree_data_test {

namespace {

std::shared_ptr<DataSource> open_source(const std::string& type, const std::string& fields) {
  return Registry::builtin().make<DataSource>(
      {tensordict::detail::parse_config("{type: " + type + ", " + fields + "}", "data.yaml")});
}

std::shared_ptr<DataSource> open_tree(const std::string& fields) { return open_source("tree", fields); }

std::shared_ptr<ProducedSource> open_self_play(const std::string& fields) {
  return std::dynamic_pointer_cast<ProducedSource>(open_source("self_play", fields));
}

std::vector<int64_t> list(const at::Tensor& tensor) {
  const at::Tensor flat = tensor.to(at::kLong).contiguous();
  return {flat.data_ptr<int64_t>(), flat.data_ptr<int64_t>() + flat.numel()};
}

/// Tic-tac-toe boards as numbers: 9 bits for the player to move, then 9 for the other.
std::vector<int64_t> codes(const at::Tensor& boards) { return list((boards * at::arange(18.0).exp2()).sum(-1)); }

int64_t play(int64_t board, int64_t cell) { return board / 512 + (board % 512 + (1 << cell)) * 512; }
bool is_free(int64_t board, int64_t cell) { return ((board | board / 512) >> cell & 1) == 0; }

bool is_lost(int64_t board) {
  constexpr std::array<int64_t, 8> kLines{0007, 0070, 0700, 0111, 0222, 0444, 0421, 0124};
  return std::ranges::any_of(kLines, [&](int64_t line) { return (board / 512 & line) == line; });
}

bool is_over(int64_t board) { return is_lost(board) || std::popcount(static_cast<uint64_t>(board)) == 9; }

int minimax(int64_t board) {
  static std::map<int64_t, int> known;
  if (is_over(board)) return is_lost(board) ? -1 : 0;
  if (known.contains(board)) return known[board];
  int best = -1;
  for (int64_t cell = 0; cell < 9; ++cell) {
    if (is_free(board, cell)) best = std::max(best, -minimax(play(board, cell)));
  }
  return known[board] = best;
}

bool is_optimal(int64_t board, int64_t cell) {
  return !is_over(board) && is_free(board, cell) && -minimax(play(board, cell)) == minimax(board);
}

/// Plays optimally if it is `perfect`, and otherwise in the first free cell.
class ScriptedPlayer : public TensorDictModule {
 public:
  explicit ScriptedPlayer(bool perfect) : TensorDictModule({"board"}, {"logits", "value"}), perfect_(perfect) {}

 private:
  void compute(TensorDict& td) override {
    std::vector<float> logits;
    std::vector<float> values;
    for (const int64_t board : codes(td.get("board"))) {
      for (int64_t cell = 0; cell < 9; ++cell) {
        logits.push_back(perfect_ ? (is_optimal(board, cell) ? 0.0F : -30.0F) : -0.1F * static_cast<float>(cell));
      }
      values.push_back(perfect_ ? static_cast<float>(minimax(board)) : 0);
    }
    td.set("logits", at::tensor(logits).view({-1, 9})).set("value", at::tensor(values));
  }

  bool perfect_;
};

int64_t first_free(int64_t board) { return std::countr_one(static_cast<uint64_t>(board | board / 512) % 512); }

/// Counts the games and the losses of taking the first free cell, against every optimal reply.
void count_games(int64_t board, bool my_turn, double& games, double& losses) {
  if (is_over(board)) {
    games += 1;
    losses += my_turn && is_lost(board) ? 1 : 0;
    return;
  }
  for (int64_t cell = 0; cell < 9; ++cell) {
    if (my_turn ? cell == first_free(board) : is_optimal(board, cell))
      count_games(play(board, cell), !my_turn, games, losses);
  }
}

/// Node n has the children 2n and 2n + 1, from 1 to 20, and a batch size of its own.
std::string save_heap(const std::filesystem::path& path, int64_t offset = 0) {
  const auto fields = [&](int64_t n) {
    return TensorDict({{"n", at::full({2}, n, at::kLong)}, {{"next", "x"}, at::full({2, 3}, n + offset, at::kFloat)}},
                      {2});
  };
  Tree tree(fields(1), 20);
  std::vector<NodeId> ids{kNoNode, tree.root().id()};
  for (int64_t n = 2; n <= 20; ++n) ids.push_back(tree.add_child(ids[n / 2], n % 2, fields(n)));
  save(tree, path);
  return "path: '" + path.string() + "'";
}

Trainer trainer_of(const std::string& config, const std::vector<std::string>& overrides, const Recipe::Run& run = {}) {
  return Recipe(config, {.overrides = overrides}).trainer(run);
}

/// Lets `player` make the data for a step, and learns nothing from it.
void play(const std::shared_ptr<ProducedSource>& data, const ModulePtr& player, int64_t index) {
  struct Watcher : Algorithm {
    explicit Watcher(const ModulePtr& model) : Algorithm(model) {}
    Metrics step(TrainStep& /*step*/) override { return {}; }
  };
  TrainStep step(index, index + 1);
  data->producer(std::make_shared<Watcher>(player), at::kCPU)->step(step);
}

}  // namespace

TEST_CASE("the sample game's tree holds every game, with minimax targets") {
  const auto data = open_tree("sample: paths");
  CHECK(data->tree()->size() == 549'946);
  CHECK(data->tree()->leaves().numel() == 255'168);
  CHECK(data->specs().at({"path", "move"}) == Spec{.shape = {10}, .dtype = at::kLong, .classes = 10});

  at::Generator generator = at::detail::createCPUGenerator(0);
  const TensorDict batch = data->sample(300, generator);
  const std::vector<int64_t> boards = codes(batch.get("board"));
  for (int64_t row = 0; row < 300; ++row) {
    const std::vector<int64_t> moves = list(batch.get({"path", "move"})[row].masked_select(batch.get("mask")[row]));
    int64_t board = 0;
    for (std::size_t i = 1; i < moves.size(); ++i) board = play(board, moves[i]);
    REQUIRE(board == boards[row]);
    std::vector<int64_t> optimal(9);
    for (int64_t cell = 0; cell < 9; ++cell) optimal[cell] = is_optimal(board, cell) ? 1 : 0;
    CHECK(list(batch.get("optimal")[row] > 0) == optimal);
    CHECK(batch.get("value")[row].item<int>() == minimax(board));
  }
  CHECK(at::allclose(batch.get("optimal").sum(1), at::ones({300})));

  ScriptedPlayer perfect(true);
  ScriptedPlayer naive(false);
  double hits = 0;
  for (const int64_t board : codes(data->validation(0, data->validation_size()).get("board"))) {
    hits += is_optimal(board, first_free(board)) ? 1 : 0;
  }
  CHECK(data->score(perfect, at::kCPU).at("accuracy") == 1.0);
  CHECK(data->score(naive, at::kCPU).at("accuracy") == hits / static_cast<double>(data->validation_size()));
}

TEST_CASE("a held-out position is nowhere in a training row, by any move order") {
  for (const auto& [sample, key] : std::map<std::string, Key>{
           {"nodes", "board"}, {"paths", {"path", "board"}}, {"children", {"children", "board"}}}) {
    const auto data = open_tree("keys: [board], sample: " + sample);
    const std::vector<int64_t> rows = codes(data->validation(0, data->validation_size()).get("board"));
    const std::set<int64_t> held(rows.begin(), rows.end());
    CHECK(held.size() == 452);
    at::Generator generator = at::detail::createCPUGenerator(0);
    const TensorDict batch = data->sample(20'000, generator);
    for (const Key& boards : {Key("board"), key}) {
      CHECK(std::ranges::none_of(codes(batch.get(boards)), [&](int64_t board) { return held.contains(board); }));
    }
    const std::vector<int64_t> trained = codes(batch.get("board"));
    CHECK(std::set(trained.begin(), trained.end()).size() > 3000);
  }
}

TEST_CASE("a saved tree gives nodes, paths and children") {
  const testing::TempDir folder;
  const std::string heap = save_heap(folder / "heap.safetensors");
  at::Generator generator = at::detail::createCPUGenerator(0);
  const auto numbers = [](const TensorDict& batch) { return list(batch.get("n").select(1, 0)); };

  SECTION("each node is either trained on or held out") {
    const auto data = open_tree(heap + ", validation: 0.25");
    CHECK((data->specs() == Specs{{"n", {{2}, at::kLong, 21}}, {{"next", "x"}, {{2, 3}, at::kFloat}}}));
    const TensorDict batch = data->sample(500, generator);
    CHECK(batch.batch_size() == at::IntArrayRef{500});
    const std::vector<int64_t> trained = numbers(batch);
    std::set<int64_t> seen(trained.begin(), trained.end());
    CHECK(seen.size() == 15);
    for (const int64_t n : numbers(data->validation(0, 5))) seen.insert(n);
    CHECK(seen.size() == 20);
    CHECK(data->fingerprint() == open_tree(heap)->fingerprint());
    CHECK(data->fingerprint() != open_tree(save_heap(folder / "other.safetensors", 1))->fingerprint());
  }
  SECTION("paths and children are those of the sampled node") {
    for (const std::string key : {"path", "children"}) {
      const auto data = open_tree(heap + ", keys: [n], sample: " + (key == "path" ? "paths" : key));
      CHECK(data->specs().at("mask").shape[0] == (key == "path" ? 5 : 2));
      const TensorDict batch = data->sample(60, generator);
      CHECK_FALSE(batch.contains("next"));
      for (int64_t row = 0; row < 60; ++row) {
        const int64_t n = numbers(batch)[row];
        std::vector<int64_t> expected;
        for (int64_t up = n; key == "path" && up > 0; up /= 2) expected.insert(expected.begin(), up);
        for (int64_t child = 2 * n; key != "path" && child <= std::min<int64_t>(2 * n + 1, 20); ++child)
          expected.push_back(child);
        REQUIRE_FALSE(expected.empty());
        CHECK(list(batch.get({key, "n"})[row].select(1, 0).masked_select(batch.get("mask")[row])) == expected);
      }
    }
  }
  SECTION("mistakes are named") {
    CHECK_ERROR(ConfigError, "no field \"next.y\"", open_tree(heap + ", keys: [next.y]"));
    CHECK_ERROR(ConfigError, "no node is left", open_tree(heap + ", validation: 1"));
    CHECK_ERROR(ConfigError, "not both", open_tree(heap + ", game: {k: 3}"));
    CHECK_ERROR(ConfigError, "too large", open_tree("game: {rows: 6, columns: 7, k: 4, gravity: true}"));
    CHECK_ERROR(ConfigError, "too large", open_tree("game: {rows: 4, columns: 4}"));
    CHECK_ERROR(ConfigError, "k: must be from 1 to 3", open_tree("game: {k: 5}"));
    save(Tree(TensorDict({{"mask", at::ones({})}}, {}), 1), folder / "masked");
    CHECK_ERROR(ConfigError, "collides",
                open_tree("sample: paths, validation: 0, path: '" + (folder / "masked").string() + "'"));
  }
}

TEST_CASE("self-play records the search's policy and the outcome for the player to move") {
  const auto data = open_self_play("games: 64, simulations: 8, random_moves: 5, noise: 0");
  at::Generator generator = at::detail::createCPUGenerator(0);
  play(data, std::make_shared<ScriptedPlayer>(true), 0);
  const TensorDict rows = data->sample(2000, generator);
  const std::vector<int64_t> boards = codes(rows.get("board"));
  std::vector<int64_t> values(boards.size());
  std::ranges::transform(boards, values.begin(), minimax);
  CHECK(std::set(values.begin(), values.end()).size() == 3);
  // A player who is lost looks at every move; one who is not keeps to the optimal ones, so each game keeps its value.
  CHECK(list(rows.get("outcome")) == values);
  CHECK(at::allclose((rows.get("policy") * rows.get("legal")).sum(1), at::ones({std::ssize(boards)})));
  CHECK(data->sample(7, generator).get("policy").sizes() == at::IntArrayRef{7, 9});
}

TEST_CASE("self-play keeps the newest positions, and goes on exactly from its state") {
  const std::string fields = "games: 8, simulations: 4, play_every: 2, buffer: 100";
  const auto data = open_self_play(fields);
  const auto naive = std::make_shared<ScriptedPlayer>(false);
  at::Generator generator = at::detail::createCPUGenerator(0);
  CHECK_ERROR(ConfigError, "no games", data->sample(1, generator));
  play(data, naive, 0);
  const TensorDict first = data->state().clone();

  const auto resumed = open_self_play(fields);
  resumed->load_state(first);
  at::Generator copy = generator.clone();
  for (const int64_t step : {2, 4}) {
    play(data, naive, step);
    play(resumed, naive, step);
    CHECK(equal(data->sample(50, generator), resumed->sample(50, copy)));
  }
  CHECK(data->state().get({"rows", "board"}).size(0) == 100);
  CHECK_THROWS_AS(open_self_play("buffer: 99")->load_state(first), ShapeError);
}

TEST_CASE("self-play's accuracy counts every game against perfect play, as either side") {
  ScriptedPlayer perfect(true);
  ScriptedPlayer naive(false);
  double games = 0;
  double losses = 0;
  count_games(0, true, games, losses);
  count_games(0, false, games, losses);
  CHECK(open_self_play("test_simulations: 0")->score(naive, at::kCPU).at("accuracy") == 1 - losses / games);
  CHECK(open_self_play("simulations: 200")->score(naive, at::kCPU).at("accuracy") > 1 - losses / games);
  CHECK(open_self_play("")->score(perfect, at::kCPU).at("accuracy") == 1.0);
  const auto guess = parse_module(
      "{type: sequential, modules: [{type: linear, in_keys: [board], out_keys: [logits], out_features: 7}, "
      "{type: linear, in_keys: [board], out_keys: [value], out_features: 1}]}",
      {{"board", {.shape = {84}}}});
  const at::NoGradGuard no_grad;
  CHECK_FALSE(open_self_play("test_games: 2, game: {rows: 6, columns: 7, k: 4, gravity: true}")
                  ->score(*guess, at::kCPU)
                  .contains("accuracy"));
}

TEST_CASE("the perfect player takes every optimal move, and no other") {
  const auto game = make_k_in_a_row();
  const Player perfect = perfect_player(*game);
  at::Generator generator = at::detail::createCPUGenerator(0);
  const std::vector<int64_t> openings = list(perfect(game->start(200), generator));
  CHECK(std::set(openings.begin(), openings.end()).size() == 9);
  for (TensorDict states = game->start(100); states.size(0) > 0; states = states.index({states.get("legal").any(1)})) {
    const std::vector<int64_t> boards = codes(states.get("board"));
    const std::vector<int64_t> moves = list(perfect(states, generator));
    for (std::size_t i = 0; i < boards.size(); ++i) REQUIRE(is_optimal(boards[i], moves[i]));
    states = game->step(states, random_player()(states, generator));
  }
  CHECK_ERROR(ConfigError, "200000 positions", perfect_player(*make_k_in_a_row({4, 4, 4})));

  ScriptedPlayer sound(true);
  const Metrics drawn = open_self_play("opponent: perfect, test_simulations: 0")->score(sound, at::kCPU);
  CHECK(drawn.at("score") == 0.5);
  CHECK(drawn.at("accuracy") == 1);
}

TEST_CASE("a self-play run that is stopped between two rounds resumes bit for bit") {
  const testing::TempDir folder;
  const std::vector<std::string> small{"train.steps=12", "data.games=16", "data.play_every=4"};
  trainer_of("configs/self_play.yaml", small, {.out = folder / "whole"}).run();
  Trainer stopped = trainer_of("configs/self_play.yaml", small, {.out = folder / "parts"});
  stopped.run([](int64_t step, const Metrics&) { return step < 6; });
  REQUIRE_FALSE(stopped.finished());
  trainer_of("configs/self_play.yaml", small, {.out = folder / "parts", .resume = true}).run();
  const auto tensors = [&](const char* run) {
    return tensordict::detail::read_checkpoint(folder / run / tensordict::detail::kRunCheckpoint)
        .tensors.select({"model", "data"});
  };
  CHECK(equal(tensors("whole"), tensors("parts")));
}

TEST_CASE("both ready configs learn within a few hundred steps") {
  // A random legal move is optimal in 58% of positions.
  CHECK(trainer_of("configs/tree_transformer.yaml", {"train.steps=250"}).run().at("accuracy") > 0.8);
  CHECK(trainer_of("configs/self_play.yaml", {"train.steps=1000", "data.test_simulations=0"}).run().at("accuracy") >
        0.9);
}

}  // namespace tensordict::tree_data_test
