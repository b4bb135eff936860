#include <tensordict/core/support/memory.h>
#include <tensordict/models/games/rules/solved_game.h>
#include <tensordict/models/games/self_play/positions.h>
#include <tensordict/models/games/self_play/referee.h>
#include <tensordict/models/games/self_play/running_games.h>
#include <tensordict/models/modules/losses.h>
#include <tensordict/models/train/options.h>
#include <tensordict/nn/accelerate.h>
#include <tensordict/nn/support/scopes.h>

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

namespace tensordict {
namespace detail {
namespace {

constexpr int64_t kUsualRollouts = 100;

/// Of a product of two sizes, the greater is named.
void check_sizes(const TurnBasedGame& game, const SelfPlayOptions& options, const TensorDict& position) {
  const TensorDict sample = game.start(1);
  const double buffer = bytes_of_row(position) * static_cast<double>(options.buffer);
  check_field_fits("buffer", buffer);
  check_field_fits(options.games > options.simulations ? "games" : "simulations",
                   buffer + bytes_of_search(game, sample, options.games, options.simulations));
  const int64_t simulations = options.test_simulations.value_or(options.simulations);
  const char* field = options.test_simulations ? "test_simulations" : "simulations";
  check_field_fits(options.test_games > simulations ? "test_games" : field,
                   buffer + bytes_of_search(game, sample, options.test_games, simulations));
  if (options.opponent) return;
  check_field_fits("test_games", buffer + bytes_of_search(game, sample, options.test_games, kUsualRollouts));
}

/// Now and then plays a round with the model under training, and leaves the learning from it to another algorithm.
class SelfPlay final : public Algorithm {
 public:
  SelfPlay(std::shared_ptr<Algorithm> learner, const std::shared_ptr<const TurnBasedGame>& game,
           const SelfPlayOptions& options, std::shared_ptr<PlayedPositions> positions, at::Device device)
      : Algorithm(learner->model()),
        learner_(std::move(learner)),
        options_(options),
        positions_(std::move(positions)),
        games_(game, options),
        device_(device),
        player_(options.search.accelerate ? accelerate(model()) : model()) {}

  Metrics step(TrainStep& step) override {
    // If learning fails after a round, the round is kept and the step is taken again without it. So the round has its
    // own randomness, and leaves the step's as it is.
    const bool has_played = step.index() == round_.step;
    if (!has_played && step.index() % options_.play_every != 0 && !positions_->is_empty()) {
      return learner_->step(step);
    }
    const auto seed = at::randint(std::numeric_limits<int64_t>::max(), {}, step.generator(), at::kLong).item<int64_t>();
    if (!has_played) {
      TrainStep own(step.index(), step.steps(), seed, device_, step.ranks());
      play(own);
    }
    Metrics metrics = learner_->step(step);
    metrics["game_length"] = round_.length;
    return metrics;
  }

  Metrics evaluate() override { return learner_->evaluate(); }

  TensorDict state() const override {
    return learner_->state().copy().set("data", positions_->state()).set("games", state_of_games());
  }
  void load_state(const TensorDict& saved) override {
    const TensorDict state = migrated(saved);
    learner_->load_state(state);
    positions_->load_state(state.get_tensordict("data"));
    const TensorDict games = state.get_tensordict("games");
    games_.load_state(games);
    ended_ = games.get("ended").item<int64_t>();
    round_ = {games.get("round_step").item<int64_t>(), games.get("round_length").item<double>()};
  }
  std::string fingerprint() const override { return learner_->fingerprint(); }
  AlgorithmTraits traits() const override {
    AlgorithmTraits traits = learner_->traits();
    traits.summary["games"] = static_cast<double>(ended_);
    return traits;
  }

 private:
  struct Round {
    int64_t step = -1;
    double length = 0;  // the mean number of moves in the games that ended
  };

  TensorDict state_of_games() const {
    return games_.state()
        .set("ended", at::scalar_tensor(ended_, at::kLong))
        .set("round_step", at::scalar_tensor(round_.step, at::kLong))
        .set("round_length", at::scalar_tensor(round_.length, at::kDouble));
  }

  /// A state of release 1 or 2 in today's form. What it lacks of the games under way is as before the first round.
  TensorDict migrated(const TensorDict& saved) const {
    TensorDict state = saved.copy();
    for (const auto& [key, value] : state_of_games().items()) {
      if (!state.contains(Key("games") / key)) state.set(Key("games") / key, value);
    }
    if (!saved.contains({"data", "outcome"})) return state;
    // Bare rows of k in a row, oldest first, and without the players.
    TensorDict rows = saved.get_tensordict("data").to_tensordict();
    const at::Tensor outcome = rows.get("outcome");
    rows.set_batch_size({outcome.size(0)});
    const at::Tensor player = rows.get("board").sum(1).to(at::kLong) % 2;
    const at::Tensor first = at::where(player == 0, outcome, -outcome);
    rows.set("player", player).set("outcomes", at::stack({first, -first}, 1));
    rl::ReplayBuffer buffer({.capacity = options_.buffer});
    if (rows.size(0) > 0) buffer.extend(rows);
    return state.set("data", buffer.state());
  }

  /// Throws and changes nothing, or plays a whole round.
  void play(TrainStep& step) {
    const Evaluating evaluating(*model());
    RunningGames games = games_;
    const RunningGames::Round round = games.play(*player_, device_, step);
    positions_->add(round.positions);
    games_ = std::move(games);
    ended_ += round.games;
    round_ = {step.index(), static_cast<double>(round.positions.size(0)) / static_cast<double>(round.games)};
  }

  std::shared_ptr<Algorithm> learner_;
  SelfPlayOptions options_;
  std::shared_ptr<PlayedPositions> positions_;
  RunningGames games_;
  at::Device device_;
  ModulePtr player_;  // the model, or the same accelerated
  Round round_;       // the latest
  int64_t ended_ = 0;
};

class SelfPlayData final : public PlayedPositions, public std::enable_shared_from_this<SelfPlayData> {
 public:
  SelfPlayData(std::shared_ptr<const TurnBasedGame> game, SelfPlayOptions options, const TensorDict& example)
      : PlayedPositions(example, options.buffer, options.symmetries ? game->symmetries() : TensorDict({}, {0})),
        game_(std::move(game)),
        options_(std::move(options)) {
    if (options_.test_games > 0) solved_ = solve(*game_);
    if (!options_.opponent) options_.opponent = rollout_player(game_, kUsualRollouts);
  }

  std::shared_ptr<Algorithm> producer(std::shared_ptr<Algorithm> learner, at::Device device) override {
    return std::make_shared<SelfPlay>(std::move(learner), game_, options_, shared_from_this(), device);
  }

  /// Every evaluation has the same seed, and so the same openings.
  Metrics score(TensorDictModule& model, at::Device device) override {
    if (options_.test_games == 0) return {};
    SearchOptions search = without_noise(options_.search);
    search.device = device;
    const Player agent = search_player(game_, ModulePtr(ModulePtr(), &model),
                                       options_.test_simulations.value_or(options_.simulations), search);
    if (game_->players() > 1) {
      const ArenaResult result = play_arena(*game_, agent, options_.opponent, {.games = options_.test_games});
      Metrics metrics{{"score", result.score.value}, {"elo", result.elo.value}};
      if (solved_) metrics["accuracy"] = accuracy_against_perfect_play(*solved_, agent);
      return metrics;
    }
    at::Generator generator = at::detail::createCPUGenerator(0);
    const Referee referee(*game_, game_->start(1), generator);
    const auto choose = [&](const TensorDict& states, const at::Tensor&) { return agent(states, generator); };
    const at::Tensor returns = referee.play_out(referee.openings(at::zeros({options_.test_games}, at::kLong)), choose);
    return {{"return", returns.mean().item<double>()}};
  }
  std::vector<std::string> score_names() const override {
    if (options_.test_games == 0) return {};
    std::vector<std::string> names{game_->players() > 1 ? "score" : "return"};
    if (solved_) names.emplace_back("accuracy");
    return names;
  }

 private:
  std::shared_ptr<const TurnBasedGame> game_;
  SelfPlayOptions options_;
  std::optional<SolvedGame> solved_;
};

ModulePtr usual_loss(const TurnBasedGame& game, TensorDictModule& model, const SearchOptions& search,
                     at::Device device) {
  const Evaluating evaluating(model);
  const bool is_for_each = model.forward(game.start(1).to(device).copy()).get(search.value_key).numel() > 1;
  const CrossEntropyOptions policy{.mask = "legal", .out_key = "policy_loss"};
  const LossOptions value{.out_key = "value_loss"};
  return std::make_shared<WeightedSumLoss>(std::vector<WeightedSumLoss::Term>{
      {"policy_loss", std::make_shared<CrossEntropyLoss>(search.logits_key, "policy", policy)},
      {"value_loss", std::make_shared<MseLoss>(search.value_key, is_for_each ? "outcomes" : "outcome", value)}});
}

}  // namespace

void check_field_fits(const char* field, double bytes) {
  try {
    check_memory(bytes);
  } catch (const ConfigError& error) {
    throw OptionError("data", field, error.what());
  }
}

std::shared_ptr<ProducedSource> self_play_data(std::shared_ptr<const TurnBasedGame> game, SelfPlayOptions options) {
  check_fields("data", self_play_fields(options));
  const TensorDict example = RunningGames(game, options).example();
  check_sizes(*game, options, example);
  if (options.search.unit == 0) options.search.unit = unit_of(*game);
  const Search checking_its_options(game, game->start(1), options.search);
  return std::make_shared<SelfPlayData>(std::move(game), std::move(options), example);
}

}  // namespace detail

std::shared_ptr<Algorithm> make_self_play(const std::shared_ptr<const TurnBasedGame>& game, ModulePtr model,
                                          ModulePtr loss, const SelfPlayOptions& options, const TrainOptions& train) {
  if (!game || !model) detail::fail<ConfigError>("make_self_play: the ", game ? "model" : "game", " is null");
  SelfPlayOptions playing = options;
  playing.search.accelerate = options.search.accelerate && train.accelerate;
  const auto data = detail::self_play_data(game, playing);
  const at::Device device = detail::device_for(train, model.get());
  if (train.device) model->to(device);
  if (!loss) loss = detail::usual_loss(*game, *model, options.search, device);
  return data->producer(make_supervised(std::move(model), std::move(loss), data, train), device);
}

}  // namespace tensordict
