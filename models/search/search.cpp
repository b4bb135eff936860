#include <tensordict/core/support/message.h>
#include <tensordict/models/search.h>
#include <tensordict/models/support/raw.h>
#include <tensordict/nn/module.h>

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <span>
#include <tuple>
#include <vector>

namespace tensordict {
namespace detail {
namespace {

constexpr int32_t kNoSlot = -1;
constexpr int32_t kIllegal = -2;
constexpr int64_t kMostVisits = std::numeric_limits<int32_t>::max() - 1;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

}  // namespace

/// The tree holds the states. The counts that a descent reads are kept beside it, in slots with all of a node's
/// actions side by side, so that choosing an action is one short scan on the CPU wherever the states are.
class Forest {
 public:
  Forest(std::shared_ptr<const Game> game, const TensorDict& roots, SearchOptions options)
      : game_(std::move(game)),
        options_(std::move(options)),
        width_(count_actions(roots)),
        tree_(roots.index({0}).apply([](const at::Tensor& leaf) { return at::zeros_like(leaf); }), roots.size(0) + 1) {
    if (!game_) fail<ConfigError>("Search: the game is null");
    if (!(options_.exploration >= 0 && options_.exploration < kInfinity && options_.noise >= 0 && options_.noise <= 1 &&
          options_.noise_alpha > 0 && options_.noise_alpha < kInfinity)) {
      fail<ConfigError>("Search: exploration must be at least 0, noise from 0 to 1 and noise_alpha above 0, not ",
                        options_.exploration, ", ", options_.noise, " and ", options_.noise_alpha);
    }
    check_states(roots, roots.size(0), "the roots");
    roots_ = open_slots(roots, tree_.add_children(tree_.root().id(), at::arange(roots.size(0), at::kLong), roots));
    drop_history();
  }

  const Tree& tree() const { return tree_; }
  at::Tensor roots() const { return ids(roots_); }

  SearchResult run(TensorDictModule& network, int64_t simulations, const std::optional<at::Generator>& generator) {
    int64_t most = kMostVisits;
    for (const int32_t root : roots_) most = std::min(most, kMostVisits - slot(root).visits);
    if (simulations < 0 || simulations > most) {
      fail<ConfigError>("Search::run: simulations must be from 0 to ", most, ", not ", simulations);
    }
    const at::NoGradGuard no_grad;
    std::vector<int32_t> fresh;
    std::ranges::copy_if(roots_, std::back_inserter(fresh),
                         [&](int32_t root) { return !slot(root).evaluated && !slot(root).final; });
    if (!fresh.empty()) store(predict(network, tree_.gather(ids(fresh))), fresh);

    const std::vector<float> priors = root_priors(generator);
    // Most simulations add a node, but not in a small game, whose tree fills up.
    constexpr int64_t kRoundsAhead = 256;
    make_room(std::ssize(roots_) * std::min(simulations, kRoundsAhead));
    for (int64_t round = 0; round < simulations; ++round) simulate(network, priors);
    return result();
  }

  void reroot(const at::Tensor& actions) {
    if (actions.dim() != 1 || actions.size(0) != std::ssize(roots_)) {
      fail<ShapeError>("Search::reroot: the actions have shape ", actions.sizes(), ", not [", roots_.size(), "]");
    }
    if (actions.scalar_type() != at::kLong) {
      fail<TypeError>("Search::reroot: the actions have dtype ", actions.scalar_type(), ", not int64");
    }
    const at::Tensor played = readable(actions, at::kLong);
    const auto* action = played.const_data_ptr<int64_t>();
    std::vector<Step> unexplored;
    for (std::size_t i = 0; i < roots_.size(); ++i) {
      if (slot(roots_[i]).final) continue;
      if (action[i] < 0 || action[i] >= width_ || !edges(roots_[i])[action[i]].legal()) {
        fail<IndexError>("Search::reroot: action ", action[i], " is not legal at root ", i);
      }
      const Step step{roots_[i], static_cast<int32_t>(action[i])};
      if (edge(step).child == kNoSlot) unexplored.push_back(step);
    }
    if (!unexplored.empty()) expand(unexplored, nullptr);

    for (std::size_t i = 0; i < roots_.size(); ++i) {
      if (slot(roots_[i]).final) continue;
      const int32_t kept = std::exchange(edges(roots_[i])[action[i]].child, kNoSlot);
      for (const Edge& other : edges(roots_[i])) {
        if (other.child >= 0) tree_.erase(slot(other.child).id);
      }
      release(std::exchange(roots_[i], kept));
      slot(kept).from = {};
    }
    drop_history();
  }

 private:
  struct Step {
    int32_t slot = kNoSlot;
    int32_t action = 0;
  };
  struct Slot {
    NodeId id = kNoNode;
    Step from{};         // no slot at a root
    int32_t visits = 0;  // of all its actions
    float reward = 0;
    float value = 0;  // the network's; 0 if final
    bool final = false;
    bool evaluated = false;
  };
  struct Edge {
    float mean = 0;  // of the returns, to the player who takes the action
    float prior = 0;
    int32_t visits = 0;
    int32_t child = kNoSlot;

    bool legal() const { return child != kIllegal; }
  };
  struct Prediction {
    std::vector<float> priors;
    at::Tensor values;
  };

  Slot& slot(int32_t index) { return slots_[index]; }
  std::span<Edge> edges(int32_t index) { return {edges_.data() + index * width_, static_cast<std::size_t>(width_)}; }
  Edge& edge(Step step) { return edges(step.slot)[step.action]; }

  at::Tensor ids(const std::vector<int32_t>& slots) const {
    std::vector<int64_t> ids(slots.size());
    std::ranges::transform(slots, ids.begin(), [&](int32_t index) { return slots_[index].id; });
    return at::tensor(ids, at::kLong);
  }

  static int64_t count_actions(const TensorDict& roots) {
    if (roots.dim() != 1 || roots.size(0) == 0) {
      fail<ShapeError>("Search: the roots have batch size ", roots.batch_size(), ", not one dimension of at least 1");
    }
    return roots.get("legal").size(-1);
  }

  void check_states(const TensorDict& states, int64_t count, const char* source) const {
    const at::Tensor legal = states.get("legal");
    const at::Tensor reward = states.get("reward");
    if (states.dim() != 1 || legal.sizes() != at::IntArrayRef{count, width_} || reward.dim() != 1) {
      fail<ShapeError>("Search: ", source, " have batch size ", states.batch_size(), ", \"legal\" ", legal.sizes(),
                       " and \"reward\" ", reward.sizes(), ", not [", count, "], [", count, ", ", width_, "] and [",
                       count, "]");
    }
    if (legal.scalar_type() != at::kBool) {
      fail<TypeError>("Search: ", source, " have \"legal\" of dtype ", legal.scalar_type(), ", not bool");
    }
    const at::Tensor rewards = readable(reward, at::kFloat);
    if (!std::ranges::all_of(std::span(rewards.const_data_ptr<float>(), count),
                             [](float r) { return std::isfinite(r); })) {
      fail<Error>("Search: ", source, " have a \"reward\" that is not finite");
    }
  }

  /// Only a tree with one root in it can be rerooted; with more, each keeps the one node a move that led to it.
  void drop_history() {
    if (roots_.size() == 1) tree_.reroot(slot(roots_[0]).id);
  }

  void make_room(int64_t nodes) {
    if (tree_.size() + nodes <= tree_.capacity()) return;
    tree_.reserve(2 * (tree_.size() + nodes));
    slots_.reserve(tree_.capacity());
    edges_.reserve(tree_.capacity() * width_);
  }

  std::vector<int32_t> open_slots(const TensorDict& states, const at::Tensor& new_ids) {
    const at::Tensor legal = readable(states.get("legal"), at::kBool);
    const at::Tensor rewards = readable(states.get("reward"), at::kFloat);
    const auto* is_legal = legal.const_data_ptr<bool>();
    const auto* reward = rewards.const_data_ptr<float>();
    const auto* id = new_ids.const_data_ptr<int64_t>();
    std::vector<int32_t> opened(new_ids.numel());
    for (int32_t& index : opened) {
      if (free_.empty()) {
        index = static_cast<int32_t>(slots_.size());
        slots_.emplace_back();
        edges_.resize(edges_.size() + width_);
      } else {
        index = free_.back();
        free_.pop_back();
      }
      slot(index) = {
          .id = *id++, .reward = *reward++, .final = std::find(is_legal, is_legal + width_, true) == is_legal + width_};
      for (Edge& action : edges(index)) action = {.child = *is_legal++ ? kNoSlot : kIllegal};
    }
    return opened;
  }

  /// Frees a slot and all below it.
  void release(int32_t top) {
    free_.push_back(top);
    for (std::size_t next = free_.size() - 1; next < free_.size(); ++next) {
      for (const Edge& action : edges(free_[next])) {
        if (action.child >= 0) free_.push_back(action.child);
      }
    }
  }

  /// The network's values, and its softmax over the legal actions. Changes nothing, so it may throw.
  Prediction predict(TensorDictModule& network, const TensorDict& states) const {
    const int64_t count = states.size(0);
    TensorDict outputs = options_.device ? states.to(*options_.device).copy() : states.copy();
    network.forward(outputs);
    const at::Tensor logits = readable(outputs.get(options_.logits_key), at::kFloat);
    const at::Tensor values = readable(outputs.get(options_.value_key), at::kFloat);
    if (logits.sizes() != at::IntArrayRef{count, width_} || values.numel() != count) {
      fail<ShapeError>("Search: the network's ", quote_key(options_.logits_key), " and ", quote_key(options_.value_key),
                       " have shapes ", logits.sizes(), " and ", values.sizes(), ", not [", count, ", ", width_,
                       "] and [", count, "]");
    }
    const at::Tensor legal = readable(states.get("legal"), at::kBool);
    const auto* is_legal = legal.const_data_ptr<bool>();
    const auto* logit = logits.const_data_ptr<float>();
    const auto* value = values.const_data_ptr<float>();
    std::vector<float> priors(count * width_);
    float* prior = priors.data();
    for (int64_t i = 0; i < count; ++i, is_legal += width_, logit += width_, prior += width_) {
      if (std::find(is_legal, is_legal + width_, true) == is_legal + width_) continue;
      float largest = -kInfinity;
      for (int64_t a = 0; a < width_; ++a) largest = is_legal[a] ? std::max(largest, logit[a]) : largest;
      float sum = 0;
      for (int64_t a = 0; a < width_; ++a) sum += prior[a] = is_legal[a] ? std::exp(logit[a] - largest) : 0;
      if (!std::isfinite(sum) || !std::isfinite(value[i])) {
        fail<Error>("Search: the network's ", quote_key(std::isfinite(sum) ? options_.value_key : options_.logits_key),
                    " is not finite");
      }
      for (int64_t a = 0; a < width_; ++a) prior[a] /= sum;
    }
    return {std::move(priors), values};
  }

  void store(const Prediction& prediction, const std::vector<int32_t>& slots) {
    const float* prior = prediction.priors.data();
    const auto* value = prediction.values.const_data_ptr<float>();
    for (std::size_t i = 0; i < slots.size(); ++i) {
      Slot& node = slot(slots[i]);
      node.value = node.final ? 0 : value[i];
      node.evaluated = true;
      for (Edge& action : edges(slots[i])) action.prior = *prior++;
    }
  }

  /// Adds the state after each step, evaluated if there is a network.
  void expand(const std::vector<Step>& steps, TensorDictModule* network) {
    const int64_t count = std::ssize(steps);
    const at::Tensor parents = at::empty({count}, at::kLong);
    const at::Tensor actions = at::empty({count}, at::kLong);
    std::ranges::transform(steps, parents.data_ptr<int64_t>(), [&](Step step) { return slot(step.slot).id; });
    std::ranges::transform(steps, actions.data_ptr<int64_t>(), &Step::action);

    const TensorDict states = game_->step(tree_.gather(parents), actions);
    check_states(states, count, "the states from Game::step");
    const Prediction prediction = network != nullptr ? predict(*network, states) : Prediction{};
    make_room(count);
    const std::vector<int32_t> children = open_slots(states, tree_.add_children(parents, actions, states).contiguous());
    if (network != nullptr) store(prediction, children);
    for (std::size_t i = 0; i < steps.size(); ++i) {
      edge(steps[i]).child = children[i];
      slot(children[i]).from = steps[i];
    }
  }

  /// [roots, actions], kept apart from the edges so that noise does not pile up over runs.
  std::vector<float> root_priors(const std::optional<at::Generator>& generator) {
    std::vector<float> priors;
    for (const int32_t root : roots_) std::ranges::transform(edges(root), std::back_inserter(priors), &Edge::prior);
    if (options_.noise == 0) return priors;
    const at::Tensor gammas =
        at::_standard_gamma(at::full({std::ssize(priors)}, options_.noise_alpha, at::kDouble), generator);
    const auto* gamma = gammas.const_data_ptr<double>();
    float* prior = priors.data();
    for (const int32_t root : roots_) {
      double sum = 0;
      for (int64_t a = 0; a < width_; ++a) sum += edges(root)[a].legal() ? gamma[a] : 0;
      for (int64_t a = 0; a < width_; ++a) {
        if (edges(root)[a].legal()) prior[a] += static_cast<float>(options_.noise * (gamma[a] / sum - prior[a]));
      }
      gamma += width_;
      prior += width_;
    }
    return priors;
  }

  /// The legal action with the highest bound; the first of equals.
  int32_t choose(int32_t index, const float* priors) {
    const float weight =
        static_cast<float>(options_.exploration) * std::sqrt(static_cast<float>(slot(index).visits + 1));
    const std::span<const Edge> actions = edges(index);
    int32_t best = 0;
    float highest = -kInfinity;
    for (int32_t a = 0; a < width_; ++a) {
      const Edge& action = actions[a];
      const float prior = priors != nullptr ? priors[a] : action.prior;
      const float bound =
          action.legal() ? action.mean + weight * prior / static_cast<float>(action.visits + 1) : -kInfinity;
      best = bound > highest ? a : best;
      highest = std::max(highest, bound);
    }
    return best;
  }

  /// All roots go down and up a level at a time, so that their waits for memory overlap.
  void simulate(TensorDictModule& network, const std::vector<float>& priors) {
    std::vector<Step> level;
    level.reserve(roots_.size());
    for (std::size_t i = 0; i < roots_.size(); ++i) {
      if (!slot(roots_[i]).final) level.push_back({roots_[i], choose(roots_[i], &priors[i * width_])});
    }
    std::vector<Step> frontier;
    std::vector<std::pair<int32_t, float>> returns;  // a slot, and its value in this simulation
    while (!level.empty()) {
      for (const Step step : level) {
        if (const int32_t child = edge(step).child; child != kNoSlot) prefetch(child);
      }
      std::size_t kept = 0;
      for (const Step step : level) {
        const int32_t child = edge(step).child;
        if (child == kNoSlot) {
          frontier.push_back(step);
        } else if (slot(child).final) {
          returns.emplace_back(child, 0);
        } else {
          level[kept++] = {child, choose(child, nullptr)};
        }
      }
      level.resize(kept);
    }

    if (!frontier.empty()) expand(frontier, &network);
    for (const Step step : frontier) returns.emplace_back(edge(step).child, slot(edge(step).child).value);

    const auto discount = static_cast<float>(game_->discount());
    while (!returns.empty()) {
      std::size_t kept = 0;
      for (const auto& [index, value] : returns) {
        const Step from = slot(index).from;
        const float gain = slot(index).reward + discount * value;
        Edge& taken = edge(from);
        taken.mean += (gain - taken.mean) / static_cast<float>(++taken.visits);
        ++slot(from.slot).visits;
        if (slot(from.slot).from.slot != kNoSlot) returns[kept++] = {from.slot, gain};
      }
      returns.resize(kept);
    }
  }

  void prefetch(int32_t index) {
    __builtin_prefetch(&slot(index));
    __builtin_prefetch(&edges(index).front());
    __builtin_prefetch(&edges(index)[width_ / 2]);
    __builtin_prefetch(&edges(index).back());
  }

  SearchResult result() {
    const int64_t count = std::ssize(roots_);
    SearchResult found{.visits = at::empty({count, width_}, at::kLong),
                       .policy = at::empty({count, width_}, at::kFloat),
                       .value = at::empty({count}, at::kFloat),
                       .action = at::empty({count}, at::kLong)};
    auto* visits = found.visits.data_ptr<int64_t>();
    auto* policy = found.policy.data_ptr<float>();
    auto* value = found.value.data_ptr<float>();
    auto* best = found.action.data_ptr<int64_t>();
    for (const int32_t root : roots_) {
      const Slot& node = slot(root);
      const std::span<const Edge> actions = edges(root);
      double mean = 0;
      for (const Edge& action : actions) {
        const double share =
            node.visits > 0 ? static_cast<double>(action.visits) / static_cast<double>(node.visits) : action.prior;
        *visits++ = action.visits;
        *policy++ = static_cast<float>(share);
        mean += share * action.mean;
      }
      *value++ = node.visits > 0 ? static_cast<float>(mean) : node.value;
      const auto rank = [](const Edge& e) { return std::tuple(e.legal(), e.visits, e.mean, e.prior); };
      *best++ = node.final ? -1 : std::ranges::max_element(actions, {}, rank) - actions.begin();
    }
    return found;
  }

  std::shared_ptr<const Game> game_;
  SearchOptions options_;
  int64_t width_;  // the number of actions
  Tree tree_;
  std::vector<Slot> slots_;
  std::vector<Edge> edges_;  // [slots, actions]
  std::vector<int32_t> free_;
  std::vector<int32_t> roots_;
};

}  // namespace detail

Search::Search(std::shared_ptr<const Game> game, const TensorDict& roots, const SearchOptions& options)
    : forest_(std::make_unique<detail::Forest>(std::move(game), roots, options)) {}
Search::Search(Search&&) noexcept = default;
Search& Search::operator=(Search&&) noexcept = default;
Search::~Search() = default;

SearchResult Search::run(TensorDictModule& network, int64_t simulations,
                         const std::optional<at::Generator>& generator) {
  return forest_->run(network, simulations, generator);
}

void Search::reroot(const at::Tensor& actions) { forest_->reroot(actions); }

at::Tensor Search::roots() const { return forest_->roots(); }

const Tree& Search::tree() const { return forest_->tree(); }

}  // namespace tensordict
