#include <tensordict/core/index/row_kernel.h>
#include <tensordict/models/games/search/simulations.h>

#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>

#include <tuple>

namespace tensordict::detail {
namespace {

/// Numbers in proportion to a draw from Dirichlet's distribution over the legal actions of each root: [roots, actions].
at::Tensor dirichlet_weights(const Nodes& nodes, double alpha, const std::optional<at::Generator>& generator) {
  const Slots& slots = nodes.slots();
  const at::Tensor alphas = at::full({std::ssize(nodes.roots()), slots.actions()}, alpha, at::kDouble);
  constexpr double kNeverUnderflows = 0.1;
  if (alpha >= kNeverUnderflows) return at::_standard_gamma(alphas, generator);
  // Gamma(alpha) is Gamma(alpha + 1) * uniform ^ (1 / alpha). These are its logarithms, times alpha.
  const at::Tensor logs = at::_standard_gamma(alphas + 1, generator).log_().mul_(alpha);
  logs.sub_(at::empty_like(logs).exponential_(1, generator));
  auto* log = logs.data_ptr<double>();
  for (const int32_t root : nodes.roots()) {
    for (int64_t a = 0; a < slots.actions(); ++a, ++log) *log = slots.edges(root).legal(a) ? *log : -kInfinity;
  }
  return logs.sub_(logs.amax(1, true)).div_(alphas).exp_();
}

}  // namespace

Simulations::Simulations(Nodes& nodes, std::vector<ValueRange>& ranges, TensorDictModule& network,
                         const SearchOptions& options, const std::optional<at::Generator>& generator)
    : nodes_(nodes),
      slots_(nodes.slots()),
      ranges_(ranges),
      options_(options),
      generator_(generator),
      evaluate_(network, nodes, options),
      selector_(slots_, options),
      returns_(slots_.players()) {}

SearchResult Simulations::run(int64_t simulations) {
  std::ranges::copy_if(nodes_.roots(), std::back_inserter(leaves_),
                       [&](int32_t root) { return slots_[root].status == Slot::Status::Unevaluated; });
  evaluate_(leaves_);
  prepare_roots(simulations);
  slots_.expect(std::ssize(roots_) * simulations);
  while (take_round()) {
  }
  return result();
}

void Simulations::prepare_roots(int64_t simulations) {
  for (const int32_t index : nodes_.roots()) {
    const Edges edges = slots_.edges(index);
    const int64_t legal = slots_.lanes() - std::count(edges.child, edges.child + slots_.lanes(), kIllegal);
    if (legal > 0 && !slots_[index].is_chance()) {
      ValueRange& range = ranges_[roots_.size()];
      options_.normalize.has_value() ? range.add(slots_[index].value) : range.add_size(slots_[index].value);
    }
    roots_.push_back({legal > 0 ? simulations : 0, Halving(std::min(legal, options_.considered), simulations)});
    preferences_.insert(preferences_.end(), edges.prior, edges.prior + slots_.lanes());
  }
  if (options_.noise > 0) add_dirichlet_noise();
  if (is_gumbel()) add_gumbel_noise();
}

void Simulations::add_dirichlet_noise() {
  const int64_t actions = slots_.actions();
  const at::Tensor gammas = dirichlet_weights(nodes_, options_.noise_alpha, generator_);
  const auto* gamma = gammas.const_data_ptr<double>();
  float* prior = preferences_.data();
  for (const int32_t index : nodes_.roots()) {
    const Edges edges = slots_.edges(index);
    double sum = 0;
    for (int64_t a = 0; a < actions; ++a) sum += edges.legal(a) ? gamma[a] : 0;
    for (int64_t a = 0; a < actions; ++a) {
      if (edges.legal(a)) prior[a] += static_cast<float>(options_.noise * (gamma[a] / sum - prior[a]));
    }
    gamma += actions;
    prior += slots_.lanes();
  }
}

void Simulations::add_gumbel_noise() {
  counts_.resize(preferences_.size());
  float* score = preferences_.data();
  for (const int32_t index : nodes_.roots()) {
    for (int64_t a = 0; a < slots_.lanes(); ++a, ++score) {
      if (!slots_.edges(index).legal(a)) continue;  // Its scaled value rules it out.
      *score = std::log(std::max(*score, std::numeric_limits<float>::min()));
      if (options_.gumbel_scale == 0) continue;
      *score -= static_cast<float>(options_.gumbel_scale * std::log(-std::log(draw_uniform(generator_) + 0x1p-33)));
    }
  }
}

bool Simulations::take_round() {
  const auto unclaim = c10::make_scope_exit([&] {
    for (const Edge edge : claimed_) slots_.pending(edge.slot)[edge.action] = 0;
    claimed_.clear();
  });
  ends_.clear();
  leaves_.clear();
  for (Root& root : roots_) root.waits = root.left == 0;
  for (int64_t wave = 0; wave < options_.parallel && start_descents(); ++wave) descend();
  if (ends_.empty() && frontier_.empty()) return false;
  expand_frontier();
  evaluate_(leaves_);
  // The network's numbers have pushed the paths out of the nearest caches.
  constexpr std::size_t kAhead = 4;
  for (std::size_t i = 0; i < ends_.size(); ++i) {
    if (i + kAhead < ends_.size()) {
      slots_.prefetch(slots_[ends_[i + kAhead].at.slot].from.slot);
      slots_.prefetch(nodes_.roots()[ends_[i + kAhead].root]);
    }
    back_up(ends_[i].root, ends_[i].at.slot);
  }
  return true;
}

bool Simulations::start_descents() {
  for (int32_t i = 0; i < std::ssize(roots_); ++i) {
    if (roots_[i].waits) continue;
    roots_[i].first_action = choose_at_root(i);
    level_.push_back({i, {nodes_.roots()[i], roots_[i].first_action}});
  }
  return !level_.empty();
}

/// All roots go down a level at a time, so that their waits for memory overlap.
void Simulations::descend() {
  while (!level_.empty()) {
    std::size_t kept = 0;
    for (const Descent descent : level_) {
      const int32_t child = slots_.child(descent.at);
      const bool is_first = claim(descent.at);
      if (child >= 0) {
        slots_.prefetch(child);
        level_[kept++] = {descent.root, {child, 0}};
      } else if (child == kIllegal) {
        fail<Error>("Search: the returns are not finite; make the rewards and the values smaller");
      } else if (is_first) {
        frontier_.push_back(descent);
        count_descent(descent.root);
      } else {
        roots_[descent.root].waits = true;  // Another descent has found this leaf, so the network must speak first.
      }
    }
    level_.resize(std::exchange(kept, 0));
    for (const Descent descent : level_) {
      const int32_t index = descent.at.slot;
      if (slots_[index].status == Slot::Status::Open) {
        level_[kept++] = {descent.root, {index, choose(descent.root, index)}};
        continue;
      }
      if (!slots_[index].is_final()) leaves_.push_back(index);  // An error has left it unevaluated.
      ends_.push_back(descent);
      count_descent(descent.root);
    }
    level_.resize(kept);
  }
}

int32_t Simulations::choose_at_root(int32_t root) {
  const int32_t index = nodes_.roots()[root];
  const int64_t row = root * slots_.lanes();
  if (slots_[index].is_chance()) return choose(root, index);
  if (!is_gumbel()) return selector_.by_puct(index, &preferences_[row], ranges_[root]);
  return selector_.by_halving(index, &preferences_[row], &counts_[row], roots_[root].halving.level(), ranges_[root]);
}

int32_t Simulations::choose(int32_t root, int32_t index) {
  if (slots_[index].is_chance()) return selector_.by_chance(index, draw_uniform(generator_));
  return is_gumbel() ? selector_.by_improved_policy(index, ranges_[root])
                     : selector_.by_puct(index, slots_.edges(index).prior, ranges_[root]);
}

bool Simulations::claim(Edge edge) {
  if (options_.parallel == 1) return true;
  claimed_.push_back(edge);
  return slots_.pending(edge.slot)[edge.action]++ == 0;
}

void Simulations::count_descent(int32_t root) {
  Root& run = roots_[root];
  run.waits = --run.left == 0;
  if (!is_gumbel()) return;
  ++counts_[root * slots_.lanes() + run.first_action];
  run.halving.advance();
  // Which half goes on depends on the values that are pending.
  run.waits = run.waits || run.halving.has_just_halved();
}

/// Dice are thrown at once, so that every leaf is a player's turn or the end.
void Simulations::expand_frontier() {
  for (int64_t throws = 0; !frontier_.empty(); ++throws) {
    if (throws > kLongestGame) {
      fail<Error>("Search: the game has no end: chance has moved ", kLongestGame, " times in a row");
    }
    edges_.resize(frontier_.size());
    std::ranges::transform(frontier_, edges_.begin(), &Descent::at);
    const std::vector<int32_t>& children = nodes_.expand(edges_);
    std::size_t kept = 0;
    for (std::size_t i = 0; i < children.size(); ++i) {
      const int32_t root = frontier_[i].root;
      if (slots_[children[i]].is_chance()) {
        frontier_[kept++] = {root, {children[i], choose(root, children[i])}};
      } else {
        ends_.push_back({root, {children[i], 0}});
        leaves_.push_back(children[i]);
      }
    }
    frontier_.resize(kept);
  }
}

/// Every player's return counts, so that among opponents the middle of the range is a draw.
void Simulations::note_leaf(ValueRange& range, int32_t leaf) const {
  const float discount = nodes_.discount(slots_[slots_[leaf].from.slot]);
  for (int64_t p = 0; p < slots_.players(); ++p) {
    const float gain = slots_.reward(leaf)[p] + discount * slots_.worth(leaf)[p];
    range.add_size(slots_.worth(leaf)[p]);
    range.add(gain);
    if (discount < 0) range.add(-gain);
  }
}

void Simulations::back_up(int32_t root, int32_t leaf) {
  ValueRange range = ranges_[root];
  if (!options_.normalize.has_value()) note_leaf(range, leaf);
  const std::span<float> returns = returns_;
  std::copy_n(slots_.worth(leaf), returns.size(), returns.begin());
  for (int32_t index = leaf; slots_[index].from.slot != kNoSlot;) {
    const Edge from = slots_[index].from;
    Slot& parent = slots_[from.slot];
    const Edges edges = slots_.edges(from.slot);
    const auto visits = static_cast<float>(++edges.visits[from.action]);
    ++parent.visits;
    const float discount = nodes_.discount(parent);
    const float* reward = slots_.reward(index);
    float* worth = slots_.worth(index);
    for (std::size_t p = 0; p < returns.size(); ++p) {
      worth[p] += (returns[p] - worth[p]) / visits;
      returns[p] = reward[p] + discount * returns[p];
    }
    float& mean = edges.mean[from.action];
    mean += (returns[std::max<int>(parent.player, 0)] - mean) / visits;
    if (parent.is_chance()) {
      weigh_outcomes(from.slot);
    } else {
      range.add(mean);
    }
    index = from.slot;
  }
  ranges_[root] = range;
}

/// Replaces the returns of a chance node's latest visit by those that bring its mean to the expectation over the
/// outcomes that have been seen. The luck of which were visited more often then counts for nothing.
void Simulations::weigh_outcomes(int32_t index) {
  const Edges edges = slots_.edges(index);
  std::ranges::fill(returns_, 0);
  float seen = 0;
  for (int64_t a = 0; a < slots_.actions(); ++a) {
    if (edges.visits[a] == 0) continue;
    seen += edges.prior[a];
    for (std::size_t p = 0; p < returns_.size(); ++p) {
      returns_[p] += edges.prior[a] * (slots_.reward(edges.child[a])[p] + slots_.worth(edges.child[a])[p]);
    }
  }
  const float* before = slots_.worth(index);
  for (std::size_t p = 0; p < returns_.size(); ++p) {
    returns_[p] = before[p] + static_cast<float>(slots_[index].visits) * (returns_[p] / seen - before[p]);
  }
}

int32_t Simulations::best_action(int32_t root) {
  const int32_t index = nodes_.roots()[root];
  if (slots_[index].is_final()) return -1;
  if (is_gumbel() && !slots_[index].is_chance()) {
    const std::span counts(&counts_[root * slots_.lanes()], slots_.lanes());
    return selector_.by_halving(index, &preferences_[root * slots_.lanes()], counts.data(), std::ranges::max(counts),
                                ranges_[root]);
  }
  const Edges edges = slots_.edges(index);
  const auto rank = [&](int32_t a) {
    return std::tuple(edges.legal(a), edges.visits[a], edges.mean[a], edges.prior[a]);
  };
  int32_t best = 0;
  for (int32_t a = 1; a < slots_.actions(); ++a) best = rank(a) > rank(best) ? a : best;
  return best;
}

SearchResult Simulations::result() {
  const int64_t count = std::ssize(roots_);
  const int64_t actions = slots_.actions();
  SearchResult found{.visits = allocate({count, actions}, at::kLong),
                     .policy = allocate({count, actions}, at::kFloat),
                     .value = allocate({count}, at::kFloat),
                     .action = allocate({count}, at::kLong)};
  auto* visits = found.visits.data_ptr<int64_t>();
  auto* policy = found.policy.data_ptr<float>();
  auto* value = found.value.data_ptr<float>();
  auto* best = found.action.data_ptr<int64_t>();
  for (int32_t root = 0; root < count; ++root, visits += actions, policy += actions) {
    const int32_t index = nodes_.roots()[root];
    const Slot& slot = slots_[index];
    const Edges edges = slots_.edges(index);
    double mean = 0;
    for (int64_t a = 0; a < actions; ++a) {
      const double share = slot.visits > 0 ? edges.visits[a] / static_cast<double>(slot.visits) : edges.prior[a];
      visits[a] = edges.visits[a];
      policy[a] = static_cast<float>(share);
      if (edges.visits[a] > 0) mean += share * edges.mean[a];
    }
    if (is_gumbel() && !slot.is_final() && !slot.is_chance()) {
      std::copy_n(selector_.improved_policy(index, ranges_[root]), actions, policy);
    }
    value[root] = slot.visits > 0 ? static_cast<float>(mean) : slot.value;
    best[root] = best_action(root);
  }
  return found;
}

}  // namespace tensordict::detail
