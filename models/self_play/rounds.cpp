// Release 1's `self_play`, whose runs must go on exactly: k in a row in rounds of whole games, and a match against
// perfect play.

#include <tensordict/core/ops.h>
#include <tensordict/core/support/message.h>
#include <tensordict/models/algorithm.h>
#include <tensordict/models/pipeline/steps.h>
#include <tensordict/models/search/solved_game.h>
#include <tensordict/models/self_play/sources.h>
#include <tensordict/nn/support/scopes.h>

#include <ATen/CPUGeneratorImpl.h>

#include <algorithm>

namespace tensordict::detail {
namespace {

struct RoundOptions {
  std::shared_ptr<const KInARow> game;
  int64_t games, play_every, simulations, random_moves;
  double temperature;
  SearchOptions search;
};

RoundOptions read_rounds(const Config& config) {
  return {.game = std::make_shared<KInARow>(read_game(config.section("game"))),
          .games = config.get_count("games", 128),
          .play_every = config.get_count("play_every", 50),
          .simulations = config.get_count("simulations", 32),
          .random_moves = config.get_count("random_moves", 0, 0),
          .temperature = config.get_within("temperature", 1, 0, 100),
          .search = {.exploration = config.get_within("exploration", SearchOptions{}.exploration, 0, 1000),
                     .noise = config.get_within("noise", 0.25, 0, 1),
                     .noise_alpha = config.get_within("noise_alpha", SearchOptions{}.noise_alpha, 0.001, 1000)}};
}

/// The latest positions that were played.
class Positions final : public DataSource {
 public:
  Positions(const KInARow& game, int64_t capacity)
      : capacity_(capacity),
        rules_(describe(game)),
        rows_(game.start(0)
                  .exclude({"reward"})
                  .set("policy", at::zeros({0, game.actions()}, at::kFloat))
                  .set("outcome", at::zeros({0}, at::kFloat))) {}

  bool is_empty() const { return rows_.size(0) == 0; }
  void add(const TensorDict& rows) {
    const TensorDict all = cat({rows_, rows});
    rows_ = all.index({at::indexing::Slice(std::max<int64_t>(all.size(0) - capacity_, 0))});
  }

  Specs specs() const override { return specs_of(rows_); }
  TensorDict sample(int64_t batch_size, at::Generator& generator) override {
    if (is_empty()) fail<ConfigError>("self_play has no games to sample until it has played with a model");
    return rows_.index({at::randint(rows_.size(0), {batch_size}, generator, at::kLong)});
  }

  TensorDict state() const override { return rows_.copy().set_batch_size({}); }
  void load_state(const TensorDict& state) override {
    TensorDict rows = state.to_tensordict();
    // Joining checks the keys, shapes and dtypes.
    rows_ = cat({rows_.index({at::indexing::Slice(0, 0)}), rows.set_batch_size({state.get("outcome").size(0)})});
  }
  std::string fingerprint() const override { return rules_; }

 private:
  int64_t capacity_;
  std::string rules_;
  TensorDict rows_;  // oldest first
};

/// Now and then plays games with the model under training, and leaves the learning from them to another algorithm.
class Rounds final : public Algorithm {
 public:
  Rounds(std::shared_ptr<Algorithm> learner, std::shared_ptr<Positions> positions, RoundOptions options,
         at::Device device)
      : Algorithm(learner->model()),
        learner_(std::move(learner)),
        positions_(std::move(positions)),
        options_(std::move(options)),
        device_(device) {}

  Metrics step(TrainStep& step) override {
    if (step.index() % options_.play_every == 0 || positions_->is_empty()) {
      const Evaluating evaluating(*model());
      if (step.ranks().size() == 1) {
        step.alike_on_all_ranks([&] { positions_->add(play(options_.games, step.generator())); });
      } else {
        play_shares(step.ranks());
      }
    }
    return learner_->step(step);
  }

  Metrics evaluate() override { return learner_->evaluate(); }
  TensorDict state() const override { return learner_->state().copy().set("data", positions_->state()); }
  void load_state(const TensorDict& state) override {
    learner_->load_state(state);
    positions_->load_state(state.get_tensordict("data"));
  }
  std::string fingerprint() const override { return learner_->fingerprint(); }
  AlgorithmTraits traits() const override { return learner_->traits(); }

 private:
  /// Each rank plays its share of the games by its own generator, and all of them get every position.
  void play_shares(const Ranks& ranks) {
    at::Generator own = at::detail::getDefaultCPUGenerator();
    const int64_t games = std::max<int64_t>(ranks.share(options_.games).second, 1);
    const TensorDict mine = play(games, own);
    const at::Tensor counts = at::zeros({ranks.size()}, at::kDouble);
    counts[ranks.rank()] = mine.size(0);
    const at::Tensor ends = ranks.sum(counts).cumsum(0).to(at::kLong);
    const int64_t first = ends[ranks.rank()].item<int64_t>() - mine.size(0);
    const auto total = ends[-1].item<int64_t>();
    TensorDict all({}, {total});
    for (const auto& [key, value] : mine.items()) {
      at::DimVector shape(value.tensor().sizes());
      shape[0] = total;
      const at::Tensor padded = at::zeros(shape, at::kFloat);
      padded.narrow(0, first, mine.size(0)).copy_(value.tensor());
      all.set(key, ranks.sum(padded).to(value.tensor().scalar_type()));
    }
    positions_->add(all);
  }

  /// Each game starts after up to `random_moves` random moves, stopping short of one that would end it.
  TensorDict openings(int64_t games, at::Generator& generator) const {
    const int64_t most =
        std::min(options_.random_moves, options_.game->options().rows * options_.game->options().columns);
    const at::Tensor lengths = at::randint(most + 1, {games}, generator, at::kLong);
    TensorDict states = options_.game->start(games);
    for (int64_t move = 0; move < most; ++move) {
      const TensorDict after =
          options_.game->step(states, states.get("legal").to(at::kFloat).multinomial(1, false, generator).squeeze(1));
      states = after.where((lengths > move) & after.get("legal").any(1), states);
    }
    return states;
  }

  at::Tensor choose(const SearchResult& found, at::Generator& generator) const {
    if (options_.temperature == 0) return found.action;
    // The largest of these is a draw in proportion to visits ^ (1 / temperature).
    const at::Tensor gumbel = -at::empty(found.visits.sizes(), at::kDouble).exponential_(1, generator).log();
    return (found.visits.to(at::kDouble).log() + options_.temperature * gumbel).argmax(1);
  }

  /// Every position of `games` new games, with the search's policy and the outcome for the player to move.
  TensorDict play(int64_t games, at::Generator& generator) const {
    SearchOptions options = options_.search;
    options.device = device_;
    Search search(options_.game, openings(games, generator), options);
    std::vector<TensorDict> turns;
    std::vector<at::Tensor> rewards;
    for (TensorDict states = search.states(); states.get("legal").any().item<bool>();) {
      const SearchResult found = search.run(*model(), options_.simulations, generator);
      turns.push_back(states.exclude({"reward"}).set("policy", found.policy));
      search.reroot(choose(found, generator));
      states = search.states();
      rewards.push_back(states.get("reward") * turns.back().get("legal").any(1));
    }
    at::Tensor outcome = at::zeros({games}, at::kFloat);
    for (std::size_t turn = turns.size(); turn-- > 0;) {
      outcome = rewards[turn] - outcome;
      turns[turn].set("outcome", outcome);
    }
    const TensorDict rows = stack(turns, 1);
    return rows.masked_select(rows.get("legal").any(2));
  }

  std::shared_ptr<Algorithm> learner_;
  std::shared_ptr<Positions> positions_;
  RoundOptions options_;
  at::Device device_;
};

/// The share of all games against perfect play that end as well as they can. The game is solved at the first call.
Score against_perfect_play(const RoundOptions& options, int64_t simulations) {
  const auto solved = std::make_shared<std::optional<std::optional<SolvedGame>>>();
  return [=](TensorDictModule& model, at::Device device) -> std::optional<double> {
    if (!solved->has_value()) solved->emplace(solve(*options.game));
    if (!**solved) return std::nullopt;
    const MatchScore score = play_perfect_opponent(***solved, [&](const TensorDict& states) {
      Search search(options.game, states, {.exploration = options.search.exploration, .device = device});
      return search.run(model, simulations).action;
    });
    return 1 - score.spoiled / score.games;
  };
}

}  // namespace

std::shared_ptr<Dataset> make_rounds_data(const DataConfig& config) {
  const RoundOptions options = read_rounds(config);
  const auto positions = std::make_shared<Positions>(*options.game, config.get_count("buffer", 20'000));
  auto data = std::make_shared<Dataset>(Dataset{positions});
  data->scores["accuracy"] =
      against_perfect_play(options, config.get_count("test_simulations", options.simulations, 0));
  data->producer = [=](std::shared_ptr<Algorithm> learner, at::Device device) {
    return std::make_shared<Rounds>(std::move(learner), positions, options, device);
  };
  return data;
}

}  // namespace tensordict::detail
