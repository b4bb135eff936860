#include <tensordict/models/config/support/dot.h>
#include <tensordict/models/config/support/raw.h>
#include <tensordict/models/games/builtin.h>
#include <tensordict/models/games/search/simulations.h>
#include <tensordict/nn/accelerate.h>
#include <tensordict/nn/compile.h>

#include <ATen/ATen.h>
#include <ATen/record_function.h>
#include <spdlog/fmt/fmt.h>

namespace tensordict {
namespace detail {
namespace {

SearchOptions checked_options(SearchOptions options) {
  check_fields("search", search_fields(options) + Fields{Field("gumbel_scale", options.gumbel_scale, "").at_least(0)});
  return options;
}

/// What is known of the values below a root before it is searched.
ValueRange first_range(const Game& game, const SearchOptions& options) {
  const double unit = options.unit != 0 ? options.unit : game.unit();
  if (!(unit >= 0 && unit <= std::numeric_limits<float>::max())) {
    fail<ConfigError>("Search: the unit must be finite and at least 0, not ", unit);
  }
  const auto size = static_cast<float>(unit);
  return unit > 0 && !options.normalize.has_value() ? ValueRange{-size, size, size} : ValueRange{};
}

std::string describe_node(const Nodes& nodes, int32_t index) {
  const Slots& slots = nodes.slots();
  const Slot& slot = slots[index];
  std::vector<std::string> lines;
  if (slot.is_final() || slot.is_chance()) {
    lines.emplace_back(slot.is_final() ? "end" : "chance");
  } else if (nodes.is_turn_based()) {
    lines.push_back(fmt::format("player {}", slot.player));
  }
  const int32_t visits = slot.from.slot == kNoSlot ? slot.visits : slots.edges(slot.from.slot).visits[slot.from.action];
  lines.push_back(fmt::format("{} visit{}", visits, visits == 1 ? "" : "s"));
  if (!slot.is_final() && !slot.is_chance()) lines.push_back(fmt::format("network {:+.3f}", slot.value));
  return fmt::format("  n{} [label={}{}];\n", index, dot_text(lines), slot.is_chance() ? ", shape=ellipse" : "");
}

std::string describe_edge(const Nodes& nodes, Edge edge) {
  const Edges edges = nodes.slots().edges(edge.slot);
  const Slot& slot = nodes.slots()[edge.slot];
  const auto* game = dynamic_cast<const TurnBasedGame*>(&nodes.game());
  std::vector<std::string> lines{game != nullptr ? game->action_name(edge.action) : std::to_string(edge.action),
                                 fmt::format("P {:.2f}", edges.prior[edge.action])};
  if (!slot.is_chance()) lines.push_back(fmt::format("Q {:+.3f}", edges.mean[edge.action]));
  return fmt::format("  n{} -> n{} [label={}, penwidth={:.2f}];\n", edge.slot, edges.child[edge.action],
                     dot_text(lines), 1 + 4.0 * edges.visits[edge.action] / slot.visits);
}

}  // namespace

Fields search_fields(SearchOptions& o) {
  return {
      Field("policy", o.policy, "How the [search](search.md#options) chooses.").choices("puct gumbel"),
      Field("exploration", o.exploration, "PUCT's weight of the prior.").at_least(0),
      Field("noise", o.noise, "The share of Dirichlet noise in the roots' priors.")
          .within(0, 1)
          .otherwise("`0.25`; with `gumbel`, `0`"),
      Field("noise_alpha", o.noise_alpha, "Its concentration; smaller is spikier.").above(0),
      Field("considered", o.considered, "How many actions Gumbel's halving starts with.").at_least(1),
      Field("c_visit", o.c_visit, "Gumbel adds `(c_visit + most visits) * c_scale * Q` to a logit.").at_least(0),
      Field("c_scale", o.c_scale, "").at_least(0),
      Field("normalize", o.normalize,
            "Rewards of any size need no setting. `true` stretches the range of Q below each root to -1 to 1, as "
            "MuZero does, which tells 1,001 from 1,000 sooner; `false` takes values as they are, as AlphaZero does."),
      Field("parallel", o.parallel,
            "The most leaves of one root in a call of the network, kept apart by virtual loss. For few roots and a "
            "large network.")
          .at_least(1)};
}

/// What lasts from one run to the next.
class Forest {
 public:
  Forest(std::shared_ptr<const Game> game, const TensorDict& roots, const SearchOptions& given)
      : options(checked_options(given)),
        nodes(std::move(game), roots, options.parallel > 1),
        ranges(roots.size(0), first_range(nodes.game(), options)) {}

  /// What to call in place of `network` in a run of about that many calls. Valid until the next run.
  TensorDictModule& faster(TensorDictModule& network, int64_t calls) {
    if (!options.accelerate || dynamic_cast<CompiledModule*>(&network) != nullptr ||
        dynamic_cast<AcceleratedModule*>(&network) != nullptr) {
      return network;
    }
    // Only a network that is kept alive can be known again by its address.
    const std::shared_ptr<torch::nn::Module> owner = network.weak_from_this().lock();
    if (owner == nullptr || owner != network_) {
      network_ = owner;
      accelerated_.reset();
      calls_ = 0;
    }
    // A shorter search is over before a plan has paid for itself.
    constexpr int64_t kCallsWorthPlanning = 64;
    calls_ += calls;
    if (!accelerated_ && calls_ >= kCallsWorthPlanning) accelerated_ = accelerate(ModulePtr(owner, &network));
    return accelerated_ ? *accelerated_ : network;
  }

  SearchOptions options;
  Nodes nodes;
  std::vector<ValueRange> ranges;

 private:
  std::shared_ptr<torch::nn::Module> network_;
  ModulePtr accelerated_;
  int64_t calls_ = 0;
};

}  // namespace detail

using detail::fail;

Search::Search(std::shared_ptr<const Game> game, const TensorDict& roots, const SearchOptions& options)
    : forest_(std::make_unique<detail::Forest>(std::move(game), roots, options)) {}
Search::Search(Search&&) noexcept = default;
Search& Search::operator=(Search&&) noexcept = default;
Search::~Search() = default;

SearchResult Search::run(TensorDictModule& network, int64_t simulations,
                         const std::optional<at::Generator>& generator) {
  RECORD_USER_SCOPE("search");
  constexpr int64_t kMostVisits = std::numeric_limits<int32_t>::max() - 1;
  detail::Nodes& nodes = forest_->nodes;
  int64_t most = kMostVisits;
  for (const int32_t root : nodes.roots()) most = std::min(most, kMostVisits - nodes.slots()[root].visits);
  if (simulations < 0 || simulations > most) {
    fail<ConfigError>("Search::run: simulations must be from 0 to ", most, ", not ", simulations);
  }
  const at::NoGradGuard no_grad;
  TensorDictModule& called = forest_->faster(network, simulations / forest_->options.parallel);
  return detail::Simulations(nodes, forest_->ranges, called, forest_->options, generator).run(simulations);
}

void Search::reroot(const at::Tensor& actions) {
  const std::size_t count = forest_->nodes.roots().size();
  if (actions.dim() != 1 || actions.size(0) != static_cast<int64_t>(count)) {
    fail<ShapeError>("Search::reroot: the actions have shape ", actions.sizes(), ", not [", count, "]");
  }
  if (actions.scalar_type() != at::kLong) {
    fail<TypeError>("Search::reroot: the actions have dtype ", actions.scalar_type(), ", not int64");
  }
  forest_->nodes.reroot({detail::readable(actions, at::kLong).const_data_ptr<int64_t>(), count});
}

at::Tensor Search::action_values() const {
  const detail::Nodes& nodes = forest_->nodes;
  const detail::Slots& slots = nodes.slots();
  const int64_t players = nodes.is_turn_based() ? slots.players() : 1;
  const at::Tensor values = at::zeros({std::ssize(nodes.roots()), slots.actions(), players}, at::kFloat);
  auto* value = values.data_ptr<float>();
  for (const int32_t root : nodes.roots()) {
    const detail::Edges edges = slots.edges(root);
    for (int64_t a = 0; a < slots.actions(); ++a, value += players) {
      const int32_t child = edges.child[a];
      for (int64_t p = 0; edges.visits[a] > 0 && p < players; ++p) {
        value[p] =
            players == 1 ? edges.mean[a] : slots.reward(child)[p] + nodes.discount(slots[root]) * slots.worth(child)[p];
      }
    }
  }
  return values;
}

std::string Search::dot(int64_t root, int64_t depth) const {
  const detail::Nodes& nodes = forest_->nodes;
  if (root < 0 || root >= std::ssize(nodes.roots()) || depth < 0) {
    fail<IndexError>("Search::dot: the root must be from 0 to ", nodes.roots().size() - 1,
                     " and the depth at least 0, not ", root, " and ", depth);
  }
  std::string text = "digraph search {\n  node [shape=box];\n";
  for (std::vector<int32_t> level{nodes.roots()[root]}; !level.empty(); --depth) {
    for (const int32_t index : std::exchange(level, {})) {
      text += detail::describe_node(nodes, index);
      const detail::Edges edges = nodes.slots().edges(index);
      for (int32_t a = 0; depth > 0 && a < nodes.slots().actions(); ++a) {
        if (edges.visits[a] == 0) continue;
        text += detail::describe_edge(nodes, {index, a});
        level.push_back(edges.child[a]);
      }
    }
  }
  return text + "}\n";
}

at::Tensor Search::roots() const { return forest_->nodes.ids(forest_->nodes.roots()); }

TensorDict Search::states() const { return forest_->nodes.root_states(); }

const Tree& Search::tree() const { return forest_->nodes.tree(); }

}  // namespace tensordict
