#include <tensordict/core/ops.h>
#include <tensordict/models/games/self_play/referee.h>
#include <tensordict/models/games/self_play/running_games.h>

#include <ATen/ATen.h>
#include <ATen/record_function.h>

namespace tensordict::detail {
namespace {

TensorDict no_rows(const TensorDict& rows) { return rows.index({at::indexing::Slice(0, 0)}); }

TensorDict first_state(const TurnBasedGame& game) {
  constexpr const char* kSource = "the states from TurnBasedGame::start";
  const TensorDict state = game.start(1);
  TurnReader(game, state, kSource).read(state, 1, kSource);
  return state;
}

/// Rows that were saved with batch size [], checked against the keys, shapes and dtypes of `like`.
TensorDict restored_rows(const TensorDict& saved, const TensorDict& like) {
  TensorDict rows = saved.clone();
  return cat({no_rows(like), rows.set_batch_size({rows.get("reward").size(0)})});
}

}  // namespace

RunningGames::RunningGames(std::shared_ptr<const TurnBasedGame> game, SelfPlayOptions options)
    : game_(std::move(game)), options_(std::move(options)), states_(no_rows(first_state(*game_))), turns_({}, {0}) {
  const at::Tensor for_each_player = at::zeros({0, game_->players()}, at::kFloat);
  turns_.set("position", kept_entries(states_).set("policy", at::zeros(states_.get("legal").sizes(), at::kFloat)))
      .set("value", for_each_player)
      .set("reward", for_each_player)
      .set("game", at::zeros({0}, at::kLong))
      .set("last", at::zeros({0}, at::kBool));
}

TensorDict RunningGames::kept_entries(const TensorDict& states) const {
  Keys dropped{"reward", "chance"};
  if (dynamic_cast<const PlainGame*>(game_.get()) != nullptr) dropped.emplace_back("state");
  return states.exclude(dropped).apply([](const at::Tensor& leaf) { return leaf.cpu(); });
}

TensorDict RunningGames::example() const {
  TensorDict none = no_rows(turns_);
  return close(none);
}

TensorDict RunningGames::search(const TensorDict& states, TensorDictModule& network, at::Device device,
                                TrainStep& step) const {
  const int64_t actions = states.get("legal").size(1);
  const at::Tensor all = at::zeros({options_.games, actions + game_->players() + 1}, at::kFloat);
  if (const auto [first, count] = step.ranks().share(options_.games); count > 0) {
    SearchOptions options = options_.search;
    options.device = device.is_cpu() && states.get("legal").is_cpu() ? std::nullopt : std::optional(device);
    Search search(game_, states.index({at::indexing::Slice(first, first + count)}), options);
    // The default generator is the rank's own.
    const SearchResult found = search.run(network, options_.simulations);
    const at::Tensor weights = ((found.policy + 1e-20) * (found.visits > 0)).unsqueeze(2);
    const at::Tensor values = (weights * search.action_values()).sum(1) / weights.sum(1);
    all.narrow(0, first, count).copy_(at::cat({found.policy, values, found.action.unsqueeze(1)}, 1));
  }
  const std::vector<at::Tensor> parts = step.ranks().sum(all).split_with_sizes({actions, game_->players(), 1}, 1);
  at::Tensor chosen = parts[2].squeeze(1).to(at::kLong);
  if (options_.search.policy == SearchOptions::Policy::Puct && options_.temperature > 0) {
    const at::Tensor shares = parts[0].to(at::kDouble);
    chosen = draw_places((shares / shares.amax(1, true)).pow(1 / options_.temperature), step.generator());
  }
  return TensorDict({{"policy", parts[0]}, {"value", parts[1]}, {"action", chosen}}, {options_.games});
}

RunningGames::Round RunningGames::play(TensorDictModule& network, at::Device device, TrainStep& step) {
  RECORD_USER_SCOPE("playing");
  const int64_t games = options_.games;
  const bool is_first = states_.size(0) == 0;
  std::optional<Referee> referee;
  std::optional<TensorDict> fresh;
  step.alike_on_all_ranks([&] {
    referee.emplace(*game_, game_->start(1), step.generator());
    // Fewer than twice as many can end in a round.
    const int64_t count = (is_first ? 3 : 2) * games;
    fresh = referee->openings(at::randint(options_.random_moves + 1, {count}, step.generator(), at::kLong));
  });
  // One game shows that there is no end far sooner than a whole batch of searches does.
  if (is_first) referee->roll_out(fresh->index({at::indexing::Slice(0, 1)}));

  TensorDict states = is_first ? fresh->index({at::indexing::Slice(2 * games)}) : states_;
  const at::Tensor numbers = at::arange(games, at::kLong);
  const at::Tensor lengths = at::bincount(turns_.get("game"), {}, games);
  std::vector<TensorDict> turns{turns_};
  int64_t ended = 0;
  while (ended < games) {
    if (lengths.add_(1).max().item<int64_t>() > kLongestGame) fail_endless();
    const TensorDict found = search(states, network, device, step);
    const TensorDict position = kept_entries(states).set("policy", found.get("policy"));
    states = referee->advance(states, found.get("action"));
    const Turns after = referee->read(states);
    const at::Tensor last = ~after.legal.any(1);
    turns.push_back(TensorDict({{"position", position},
                                {"value", found.get("value")},
                                {"reward", after.reward},
                                {"game", numbers},
                                {"last", last}},
                               {games}));
    const at::Tensor over = places_of(last);
    if (over.numel() == 0) continue;
    states = states.clone();
    states.index_put_({over}, fresh->index({at::indexing::Slice(ended, ended + over.numel())}));
    lengths.index_fill_(0, over, 0);
    ended += over.numel();
  }
  TensorDict open = cat(turns);
  const TensorDict positions = close(open);
  states_ = states;
  turns_ = open;
  return {positions, ended};
}

TensorDict RunningGames::close(TensorDict& turns) const {
  const int64_t count = turns.size(0);
  const int64_t players = game_->players();
  const auto discount = static_cast<float>(game_->discount());
  const auto lambda = static_cast<float>(options_.lambda);
  const at::Tensor outcomes = at::zeros({count, players}, at::kFloat);
  const at::Tensor closed = at::zeros({count}, at::kBool);
  const auto* game = turns.get("game").const_data_ptr<int64_t>();
  const auto* last = turns.get("last").const_data_ptr<bool>();
  const auto* reward = turns.get("reward").const_data_ptr<float>();
  const auto* value = turns.get("value").const_data_ptr<float>();
  auto* outcome = outcomes.data_ptr<float>();
  auto* is_closed = closed.data_ptr<bool>();
  std::vector<const float*> later(options_.games);  // each game's next outcome, once it is known
  for (int64_t i = count - 1; i >= 0; --i) {
    const float* next = later.at(game[i]);
    if (!last[i] && next == nullptr) continue;
    for (int64_t p = 0, at = i * players; p < players; ++p, ++at) {
      outcome[at] = lambda * (reward[at] + (last[i] ? 0 : discount * next[p])) + (1 - lambda) * value[at];
    }
    later[game[i]] = outcome + i * players;
    is_closed[i] = true;
  }
  TensorDict positions = turns.get_tensordict("position").copy();
  positions.set("outcomes", outcomes)
      .set("outcome", outcomes.gather(1, positions.get("player").unsqueeze(1)).squeeze(1));
  turns = turns.index({places_of(~closed)});
  return positions.index({places_of(closed)});
}

TensorDict RunningGames::state() const {
  return TensorDict({{"states", states_.copy().set_batch_size({})}, {"turns", turns_.copy().set_batch_size({})}}, {});
}

void RunningGames::load_state(const TensorDict& state) {
  const TensorDict states = restored_rows(state.get_tensordict("states").to(states_.get("legal").device()), states_);
  if (states.size(0) != 0 && states.size(0) != options_.games) {
    fail<ShapeError>("self-play was saved with ", states.size(0), " games, and now has ", options_.games);
  }
  turns_ = restored_rows(state.get_tensordict("turns"), turns_);
  states_ = states;
}

}  // namespace tensordict::detail
