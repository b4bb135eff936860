#include <tensordict/core/ops.h>
#include <tensordict/core/support/message.h>
#include <tensordict/models/search/solved_game.h>
#include <tensordict/models/search/sources.h>
#include <tensordict/nn/module.h>

#include <ATen/ATen.h>

#include <algorithm>

namespace tensordict::detail {
namespace {

/// Plays games against itself with the model under training, and samples the latest positions from them.
class SelfPlay final : public DataSource {
 public:
  explicit SelfPlay(const Config& config)
      : game_(std::make_shared<KInARow>(read_game(config.section("game")))),
        games_(config.get_count("games", 128)),
        every_(config.get_count("play_every", 50)),
        simulations_(config.get_count("simulations", 32)),
        test_simulations_(config.get_count("test_simulations", simulations_, 0)),
        opening_(config.get_count("random_moves", 0, 0)),
        capacity_(config.get_count("buffer", 20'000)),
        temperature_(config.get_within("temperature", 1, 0, 100)),
        options_{.exploration = config.get_within("exploration", SearchOptions{}.exploration, 0, 1000),
                 .noise = config.get_within("noise", 0.25, 0, 1),
                 .noise_alpha = config.get_within("noise_alpha", SearchOptions{}.noise_alpha, 0.001, 1000)},
        buffer_(no_rows()) {}

  Specs specs() const override {
    Specs specs;
    for (const Item& item : buffer_.items()) {
      specs[item.key] = {.shape = item.value.tensor().sizes().slice(1).vec(),
                         .dtype = item.value.tensor().scalar_type()};
    }
    return specs;
  }

  void before_step(int64_t step, TensorDictModule& model, at::Device device, at::Generator& generator) override {
    if (step % every_ != 0 && buffer_.size(0) > 0) return;
    const TensorDict all = cat({buffer_, play(model, device, generator)});
    buffer_ = all.index({at::indexing::Slice(std::max<int64_t>(all.size(0) - capacity_, 0))});
  }

  TensorDict sample(int64_t batch_size, at::Generator& generator) override {
    if (buffer_.size(0) == 0) fail<ConfigError>("self_play has no games to sample until it has played with a model");
    return buffer_.index({at::randint(buffer_.size(0), {batch_size}, generator, at::kLong)});
  }

  std::optional<double> accuracy(TensorDictModule& model, at::Device device) override {
    if (!std::exchange(tried_to_solve_, true)) solved_ = solve(*game_);
    if (!solved_) return std::nullopt;
    const MatchScore score = play_perfect_opponent(*solved_, [&](const TensorDict& states) {
      Search search(game_, states, {.exploration = options_.exploration, .device = device});
      return search.run(model, test_simulations_).action;
    });
    return 1 - score.spoiled / score.games;
  }

  TensorDict state() const override { return buffer_.copy().set_batch_size({}); }

  void load_state(const TensorDict& state) override {
    TensorDict rows = state.to_tensordict();
    // Joining checks the keys, shapes and dtypes.
    buffer_ = cat({no_rows(), rows.set_batch_size({state.get("outcome").size(0)})});
  }

  std::string fingerprint() const override { return describe(*game_); }

 private:
  TensorDict no_rows() const {
    return game_->start(0)
        .exclude({"reward"})
        .set("policy", at::zeros({0, game_->actions()}, at::kFloat))
        .set("outcome", at::zeros({0}, at::kFloat));
  }

  /// Each game starts after up to `opening_` random moves, stopping short of one that would end it.
  TensorDict openings(at::Generator& generator) const {
    const int64_t most = std::min(opening_, game_->options().rows * game_->options().columns);
    const at::Tensor lengths = at::randint(most + 1, {games_}, generator, at::kLong);
    TensorDict states = game_->start(games_);
    for (int64_t move = 0; move < most; ++move) {
      const TensorDict after =
          game_->step(states, states.get("legal").to(at::kFloat).multinomial(1, false, generator).squeeze(1));
      states = after.where((lengths > move) & after.get("legal").any(1), states);
    }
    return states;
  }

  at::Tensor choose(const SearchResult& found, at::Generator& generator) const {
    if (temperature_ == 0) return found.action;
    // The largest of these is a draw in proportion to visits ^ (1 / temperature).
    const at::Tensor gumbel = -at::empty(found.visits.sizes(), at::kDouble).exponential_(1, generator).log();
    return (found.visits.to(at::kDouble).log() + temperature_ * gumbel).argmax(1);
  }

  /// Every position of `games_` new games, with the search's policy and the outcome for the player to move.
  TensorDict play(TensorDictModule& model, at::Device device, at::Generator& generator) const {
    SearchOptions options = options_;
    options.device = device;
    Search search(game_, openings(generator), options);
    std::vector<TensorDict> turns;
    std::vector<at::Tensor> rewards;
    for (TensorDict states = search.states(); states.get("legal").any().item<bool>();) {
      const SearchResult found = search.run(model, simulations_, generator);
      turns.push_back(states.exclude({"reward"}).set("policy", found.policy));
      search.reroot(choose(found, generator));
      states = search.states();
      rewards.push_back(states.get("reward") * turns.back().get("legal").any(1));
    }
    at::Tensor outcome = at::zeros({games_}, at::kFloat);
    for (std::size_t turn = turns.size(); turn-- > 0;) {
      outcome = rewards[turn] - outcome;
      turns[turn].set("outcome", outcome);
    }
    const TensorDict rows = stack(turns, 1);
    return rows.masked_select(rows.get("legal").any(2));
  }

  std::shared_ptr<const KInARow> game_;
  int64_t games_, every_, simulations_, test_simulations_, opening_, capacity_;
  double temperature_;
  SearchOptions options_;
  TensorDict buffer_;  // oldest first
  std::optional<SolvedGame> solved_;
  bool tried_to_solve_ = false;
};

}  // namespace

std::shared_ptr<DataSource> make_self_play_source(const Config& config) { return std::make_shared<SelfPlay>(config); }

}  // namespace tensordict::detail
