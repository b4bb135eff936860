#include <tensordict/core/support/memory.h>
#include <tensordict/models/games/self_play/players.h>
#include <tensordict/models/games/self_play/positions.h>
#include <tensordict/models/games/self_play/referee.h>
#include <tensordict/models/games/self_play/running_games.h>
#include <tensordict/models/games/self_play/sources.h>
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

void check_self_play(const SelfPlayOptions& options) {
  const auto within = [](const char* field, auto value, double least, double most) {
    if (static_cast<double>(value) >= least && static_cast<double>(value) <= most) return;
    throw OptionError("data", field,
                      c10::str("must be from ", least, " to ", static_cast<int64_t>(most), ", got ", value));
  };
  constexpr double kMostGames = 1e6;
  constexpr double kMost = 1e9;
  within("games", options.games, 1, kMostGames);
  within("play_every", options.play_every, 1, kMost);
  within("simulations", options.simulations, 1, kMost);
  within("temperature", options.temperature, 0, 100);
  within("random_moves", options.random_moves, 0, kLongestGame);
  within("lambda", options.lambda, 0, 1);
  within("buffer", options.buffer, 1, kMost);
  within("test_games", options.test_games, 0, kMostGames);
  within("test_simulations", options.test_simulations.value_or(0), 0, kMost);
}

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
  struct Parts {
    std::shared_ptr<const TurnBasedGame> game;
    SelfPlayOptions options;
    std::shared_ptr<PlayedPositions> positions;
  };

  SelfPlay(std::shared_ptr<Algorithm> learner, Parts parts, at::Device device)
      : Algorithm(learner->model()),
        learner_(std::move(learner)),
        parts_(std::move(parts)),
        games_(parts_.game, parts_.options),
        device_(device),
        player_(parts_.options.search.accelerate ? accelerate(model()) : model()) {}

  Metrics step(TrainStep& step) override {
    // If learning fails after a round, the round is kept and the step is taken again without it. So the round has its
    // own randomness, and leaves the step's as it is.
    const bool has_played = step.index() == round_.step;
    if (!has_played && step.index() % parts_.options.play_every != 0 && !parts_.positions->is_empty()) {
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
    TensorDict games = games_.state();
    games.set("ended", at::scalar_tensor(ended_, at::kLong))
        .set("round_step", at::scalar_tensor(round_.step, at::kLong))
        .set("round_length", at::scalar_tensor(round_.length, at::kDouble));
    return learner_->state().copy().set("data", parts_.positions->state()).set("games", games);
  }
  void load_state(const TensorDict& state) override {
    learner_->load_state(state);
    parts_.positions->load_state(state.get_tensordict("data"));
    // A run that played its rounds in whole games has none under way.
    if (!state.contains("games")) return;
    const TensorDict games = state.get_tensordict("games");
    games_.load_state(games);
    ended_ = games.get("ended").item<int64_t>();
    round_ = games.contains("round_step")
                 ? Round{games.get("round_step").item<int64_t>(), games.get("round_length").item<double>()}
                 : Round{};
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

  /// Throws and changes nothing, or plays a whole round.
  void play(TrainStep& step) {
    const Evaluating evaluating(*model());
    RunningGames games = games_;
    const RunningGames::Round round = games.play(*player_, device_, step);
    parts_.positions->add(round.positions);
    games_ = std::move(games);
    ended_ += round.games;
    round_ = {step.index(), static_cast<double>(round.positions.size(0)) / static_cast<double>(round.games)};
  }

  std::shared_ptr<Algorithm> learner_;
  Parts parts_;
  RunningGames games_;
  at::Device device_;
  ModulePtr player_;  // the model, or the same accelerated
  Round round_;       // the latest
  int64_t ended_ = 0;
};

class SelfPlayData final : public PlayedPositions, public std::enable_shared_from_this<SelfPlayData> {
 public:
  SelfPlayData(std::shared_ptr<const TurnBasedGame> game, SelfPlayOptions options, const TensorDict& example,
               Score accuracy)
      : PlayedPositions(example, options.buffer, options.symmetries ? game->symmetries() : TensorDict({}, {0})),
        game_(std::move(game)),
        options_(std::move(options)),
        accuracy_(std::move(accuracy)) {
    if (!options_.opponent) options_.opponent = rollout_player(game_, kUsualRollouts);
  }

  std::shared_ptr<Algorithm> producer(std::shared_ptr<Algorithm> learner, at::Device device) override {
    return std::make_shared<SelfPlay>(std::move(learner), SelfPlay::Parts{game_, options_, shared_from_this()}, device);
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
      if (const auto value = accuracy_ ? accuracy_(model, device) : std::nullopt) metrics["accuracy"] = *value;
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
    if (accuracy_) names.emplace_back("accuracy");
    return names;
  }

 private:
  std::shared_ptr<const TurnBasedGame> game_;
  SelfPlayOptions options_;
  Score accuracy_;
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

std::shared_ptr<ProducedSource> self_play_data(std::shared_ptr<const TurnBasedGame> game, SelfPlayOptions options,
                                               Score accuracy) {
  check_self_play(options);
  const TensorDict example = RunningGames(game, options).example();
  check_sizes(*game, options, example);
  if (options.search.unit == 0) options.search.unit = unit_of(*game);
  const Search checking_its_options(game, game->start(1), options.search);
  return std::make_shared<SelfPlayData>(std::move(game), std::move(options), example, std::move(accuracy));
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
