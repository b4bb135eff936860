#include <tensordict/core/index/row_kernel.h>
#include <tensordict/models/games/search/nodes.h>

#include <ATen/ATen.h>

namespace tensordict::detail {
namespace {

constexpr const char* kRoots = "Search: the roots";

std::shared_ptr<const Game> not_null(std::shared_ptr<const Game> game) {
  if (!game) fail<ConfigError>("Search: the game is null");
  return game;
}

std::optional<PlainRules> plain_rules_of(const Game& game, int64_t actions) {
  const auto* const plain = dynamic_cast<const PlainGame*>(&game);
  if (plain == nullptr) return std::nullopt;
  if (actions != plain->shape().actions)
    fail<ShapeError>(kRoots, " have ", actions, " actions, and the game ", plain->shape().actions);
  return PlainRules(*plain);
}

}  // namespace

Nodes::Nodes(std::shared_ptr<const Game> game, const TensorDict& roots, bool pending)
    : game_(not_null(std::move(game))),
      reader_(*game_, roots, kRoots),
      rules_(plain_rules_of(*game_, reader_.actions())),
      discount_(static_cast<float>(game_->discount())),
      slots_({.actions = reader_.actions(),
              .players = reader_.players(),
              .state = rules_ ? rules_->size() : 0,
              .state_alignment = rules_ ? rules_->alignment() : 1,
              .pending = pending}),
      tree_(roots.index({0}).apply([](const at::Tensor& leaf) { return at::zeros_like(leaf); }), roots.size(0) + 1) {
  const at::Tensor bytes = rules_ ? rules_->bytes_in(roots) : at::Tensor();
  const Turns turns = reader_.read(roots, roots.size(0), kRoots);
  slots_.take(roots.size(0), roots_);
  for (int64_t i = 0; i < roots.size(0); ++i) {
    open(turns, i, roots_[i], {});
    if (rules_) std::copy_n(bytes_of(bytes) + i * rules_->size(), rules_->size(), slots_.state(roots_[i]));
  }
  note_ids(roots_, tree_.add_children(tree_.root().id(), at::arange(roots.size(0), at::kLong), roots));
  drop_history();
}

void Nodes::open(const Turns& turns, int64_t row, int32_t index, Edge from) {
  const int64_t actions = reader_.actions();
  const bool* legal = turns.legal.const_data_ptr<bool>() + row * actions;
  slots_.open(index, from, turns.player.defined() ? turns.player.const_data_ptr<int64_t>()[row] : 0,
              any_of({legal, static_cast<std::size_t>(actions)}) ? legal : nullptr,
              turns.chance.defined() ? turns.chance.const_data_ptr<float>() + row * actions : nullptr);
  std::copy_n(turns.reward.const_data_ptr<float>() + row * reader_.players(), reader_.players(), slots_.reward(index));
}

const std::vector<int32_t>& Nodes::expand(const std::vector<Edge>& edges) {
  latest_states_.reset();
  slots_.take(std::ssize(edges), latest_);
  try {
    rules_ ? step_bytes(edges) : step_batch(edges);
  } catch (...) {
    slots_.give_back(latest_);
    throw;
  }
  for (std::size_t i = 0; i < edges.size(); ++i) slots_.child(edges[i]) = latest_[i];
  return latest_;
}

void Nodes::step_bytes(const std::vector<Edge>& edges) {
  constexpr std::size_t kAhead = 4;
  for (std::size_t i = 0; i < edges.size(); ++i) {
    if (i + kAhead < edges.size()) slots_.prefetch(latest_[i + kAhead]);
    std::byte* state = slots_.state(latest_[i]);
    rules_->play(slots_.state(edges[i].slot), edges[i].action, state, slots_.reward(latest_[i]));
    const std::optional<int64_t> player = rules_->look(state);
    slots_.open(latest_[i], edges[i], player.value_or(0), player ? rules_->legal() : nullptr, rules_->chance());
  }
  if (is_watched_) enter(latest_, describe(latest_));
}

void Nodes::step_batch(const std::vector<Edge>& edges) {
  const int64_t count = std::ssize(edges);
  const at::Tensor parents = allocate({count}, at::kLong);
  const at::Tensor actions = allocate({count}, at::kLong);
  std::ranges::transform(edges, parents.data_ptr<int64_t>(), [&](Edge edge) { return ids_[edge.slot]; });
  std::ranges::transform(edges, actions.data_ptr<int64_t>(), &Edge::action);
  const TensorDict states = game_->step(tree_.gather(parents), actions);
  const Turns turns = reader_.read(states, count, "Search: the states from Game::step");
  for (int64_t i = 0; i < count; ++i) open(turns, i, latest_[i], edges[i]);
  enter(latest_, states);
  latest_states_ = states;
}

TensorDict Nodes::describe(const std::vector<int32_t>& list) {
  const int64_t count = std::ssize(list);
  const at::Tensor bytes = allocate({count, rules_->size()}, at::kByte);
  auto* state = static_cast<std::byte*>(bytes.mutable_data_ptr());
  for (const int32_t index : list) state = std::copy_n(slots_.state(index), rules_->size(), state);

  const at::Tensor rewards = allocate({count, slots_.players()}, at::kFloat);
  auto* reward = rewards.data_ptr<float>();
  for (const int32_t index : list) reward = std::copy_n(slots_.reward(index), slots_.players(), reward);
  return rules_->describe(bytes, rewards);
}

TensorDict Nodes::states(const std::vector<int32_t>& list) {
  if (is_at_hand(list)) return std::exchange(latest_states_, std::nullopt)->copy();
  const bool in_tree = std::ranges::all_of(list, [&](int32_t index) { return slots_[index].in_tree; });
  return in_tree ? tree_.gather(ids(list)) : describe(list);
}

void Nodes::enter(const std::vector<int32_t>& list, const TensorDict& states) {
  const int64_t count = std::ssize(list);
  const at::Tensor parents = allocate({count}, at::kLong);
  const at::Tensor actions = allocate({count}, at::kLong);
  std::ranges::transform(list, parents.data_ptr<int64_t>(), [&](int32_t at) { return ids_[slots_[at].from.slot]; });
  std::ranges::transform(list, actions.data_ptr<int64_t>(), [&](int32_t at) { return slots_[at].from.action; });
  if (const int64_t needed = tree_.size() + count; needed > tree_.capacity()) {
    // Most simulations add a node, but not in a small game, whose tree fills up.
    constexpr int64_t kRoundsAhead = 256;
    const bool takes_all = !rules_ || is_watched_;
    tree_.reserve(2 * (needed + (takes_all ? std::min(slots_.expected(), kRoundsAhead * std::ssize(roots_)) : count)));
  }
  note_ids(list, tree_.add_children(parents, actions, states));
}

void Nodes::note_ids(const std::vector<int32_t>& list, const at::Tensor& ids) {
  const auto* id = ids.const_data_ptr<NodeId>();
  for (const int32_t index : list) {
    if (index >= std::ssize(ids_)) ids_.resize(index + 1);
    ids_[index] = *id++;
    slots_[index].in_tree = true;
  }
}

at::Tensor Nodes::ids(const std::vector<int32_t>& list) const {
  const at::Tensor ids = allocate({std::ssize(list)}, at::kLong);
  std::ranges::transform(list, ids.data_ptr<NodeId>(), [&](int32_t index) { return ids_[index]; });
  return ids;
}

const Tree& Nodes::tree() {
  std::call_once(filled_, [&] {
    for (std::vector<int32_t> level = rules_ ? roots_ : std::vector<int32_t>(); !level.empty();) {
      std::vector<int32_t> below;
      std::vector<int32_t> missing;
      for (const int32_t index : level) {
        for (const int32_t child : std::span(slots_.edges(index).child, slots_.actions())) {
          if (child >= 0) below.push_back(child);
          if (child >= 0 && !slots_[child].in_tree) missing.push_back(child);
        }
      }
      if (!missing.empty()) enter(missing, describe(missing));
      level = std::move(below);
    }
    is_watched_ = true;
  });
  return tree_;
}

void Nodes::reroot(std::span<const int64_t> actions) {
  std::vector<Edge> played;
  for (std::size_t i = 0; i < roots_.size(); ++i) {
    if (slots_[roots_[i]].is_final()) continue;
    if (actions[i] < 0 || actions[i] >= slots_.actions() || !slots_.edges(roots_[i]).legal(actions[i])) {
      fail<IndexError>("Search::reroot: action ", actions[i], " is not legal at root ", i);
    }
    played.push_back({roots_[i], static_cast<int32_t>(actions[i])});
  }
  std::vector<Edge> unexplored = played;
  std::erase_if(unexplored, [&](Edge edge) { return slots_.child(edge) != kNoSlot; });
  if (!unexplored.empty()) expand(unexplored);
  latest_states_.reset();
  std::vector<int32_t> missing;
  for (const Edge edge : played) {
    if (!slots_[slots_.child(edge)].in_tree) missing.push_back(slots_.child(edge));
  }
  if (!missing.empty()) enter(missing, describe(missing));

  std::vector<int32_t> left;
  for (std::size_t i = 0; i < roots_.size(); ++i) {
    if (slots_[roots_[i]].is_final()) continue;
    const Edges edges = slots_.edges(roots_[i]);
    const int32_t kept = std::exchange(edges.child[actions[i]], kNoSlot);
    for (const int32_t other : std::span(edges.child, slots_.actions())) {
      if (other >= 0 && slots_[other].in_tree) tree_.erase(ids_[other]);
    }
    left.push_back(std::exchange(roots_[i], kept));
    slots_[kept].from = {};
  }
  slots_.release(left);
  drop_history();
}

/// Only a tree with one root in it can be rerooted; with more, each keeps the one node a move that led to it.
void Nodes::drop_history() {
  if (roots_.size() == 1) tree_.reroot(ids_[roots_[0]]);
}

}  // namespace tensordict::detail
