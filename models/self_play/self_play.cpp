#include <tensordict/models/losses.h>
#include <tensordict/models/self_play/players.h>
#include <tensordict/models/self_play/positions.h>
#include <tensordict/models/self_play/referee.h>
#include <tensordict/models/self_play/running_games.h>
#include <tensordict/models/self_play/sources.h>
#include <tensordict/models/train/options.h>
#include <tensordict/nn/support/scopes.h>

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

namespace tensordict {
namespace detail {
namespace {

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

/// Now and then plays a round with the model under training, and leaves the learning from it to another algorithm.
class SelfPlay final : public Algorithm {
 public:
  struct Parts {
    std::shared_ptr<const TurnBasedGame> game;
    SelfPlayOptions options;
    std::shared_ptr<PlayedPositions> positions;
    Warn warn;
  };

  SelfPlay(std::shared_ptr<Algorithm> learner, Parts parts, at::Device device)
      : Algorithm(learner->model()),
        learner_(std::move(learner)),
        parts_(std::move(parts)),
        games_(parts_.game, parts_.options),
        device_(device) {}

  Metrics step(TrainStep& step) override {
    if (step.index() % parts_.options.play_every != 0 && !parts_.positions->is_empty()) return learner_->step(step);
    const double length = play(step);
    Metrics metrics = learner_->step(step);
    metrics["game_length"] = length;
    return metrics;
  }

  Metrics evaluate() override { return learner_->evaluate(); }

  TensorDict state() const override {
    return learner_->state()
        .copy()
        .set("data", parts_.positions->state())
        .set("games", games_.state().set("ended", at::scalar_tensor(ended_, at::kLong)));
  }
  void load_state(const TensorDict& state) override {
    learner_->load_state(state);
    parts_.positions->load_state(state.get_tensordict("data"));
    games_.load_state(state.get_tensordict("games"));
    ended_ = state.get_tensordict("games").get("ended").item<int64_t>();
  }
  std::string fingerprint() const override { return learner_->fingerprint(); }
  AlgorithmTraits traits() const override {
    AlgorithmTraits traits = learner_->traits();
    traits.summary["games"] = static_cast<double>(ended_);
    return traits;
  }

 private:
  /// Returns the mean number of moves in the games that have ended.
  double play(TrainStep& step) {
    const Evaluating evaluating(*model());
    if (compiled_) {
      compiled_->refresh();
    } else if (!std::exchange(has_tried_to_compile_, true)) {
      const int64_t share = std::max<int64_t>(step.ranks().share(parts_.options.games).second, 1);
      std::string why;
      compiled_ = try_to_compile(*model(), parts_.game->start(share), {.device = device_}, &why);
      if (!why.empty() && parts_.warn) parts_.warn("Self-play is slower, since the model cannot be compiled: " + why);
    }
    const RunningGames::Round round = games_.play(compiled_ ? *compiled_ : *model(), device_, step);
    parts_.positions->add(round.positions);
    ended_ += round.games;
    return static_cast<double>(round.positions.size(0)) / static_cast<double>(round.games);
  }

  std::shared_ptr<Algorithm> learner_;
  Parts parts_;
  RunningGames games_;
  at::Device device_;
  std::shared_ptr<CompiledModule> compiled_;
  bool has_tried_to_compile_ = false;
  int64_t ended_ = 0;
};

/// Every evaluation has the same seed, and so the same openings.
Report test_match(const std::shared_ptr<const TurnBasedGame>& game, const SelfPlayOptions& options) {
  const Player opponent = options.opponent ? options.opponent : rollout_player(game, 100);
  return [=](TensorDictModule& model, at::Device device) -> Metrics {
    SearchOptions search = without_noise(options.search);
    search.device = device;
    const Player agent = search_player(game, ModulePtr(ModulePtr(), &model),
                                       options.test_simulations.value_or(options.simulations), search);
    if (game->players() > 1) {
      const ArenaResult result = play_arena(*game, agent, opponent, {.games = options.test_games});
      return {{"score", result.score.value}, {"elo", result.elo.value}};
    }
    at::Generator generator = at::detail::createCPUGenerator(0);
    const Referee referee(*game, game->start(1), generator);
    const auto choose = [&](const TensorDict& states, const at::Tensor&) { return agent(states, generator); };
    const at::Tensor returns = referee.play_out(referee.openings(at::zeros({options.test_games}, at::kLong)), choose);
    return {{"return", returns.mean().item<double>()}};
  };
}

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

Dataset self_play_data(std::shared_ptr<const TurnBasedGame> game, SelfPlayOptions options, Warn warn) {
  check_self_play(options);
  const auto positions =
      std::make_shared<PlayedPositions>(RunningGames(game, options).example(), options.buffer,
                                        options.symmetries ? game->symmetries() : TensorDict({}, {0}));
  const Search checking_its_options(game, game->start(1), options.search);
  Dataset data{positions};
  if (options.test_games > 0) data.reports[game->players() > 1 ? "score" : "return"] = test_match(game, options);
  data.producer = [parts = SelfPlay::Parts{std::move(game), std::move(options), positions, std::move(warn)}](
                      std::shared_ptr<Algorithm> learner, at::Device device) {
    return std::make_shared<SelfPlay>(std::move(learner), parts, device);
  };
  return data;
}

}  // namespace detail

std::shared_ptr<Algorithm> make_self_play(const std::shared_ptr<const TurnBasedGame>& game, ModulePtr model,
                                          ModulePtr loss, const SelfPlayOptions& options, const TrainOptions& train) {
  if (!game || !model) detail::fail<ConfigError>("make_self_play: the ", game ? "model" : "game", " is null");
  const Dataset data = detail::self_play_data(game, options, train.warn);
  const at::Device device = detail::device_for(train, model.get());
  if (train.device) model->to(device);
  if (!loss) loss = detail::usual_loss(*game, *model, options.search, device);
  return data.producer(make_supervised(std::move(model), std::move(loss), data, train), device);
}

}  // namespace tensordict
