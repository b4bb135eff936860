// The data type `tree` without a path: every move order of a small game, with the targets of perfect play.

#include <tensordict/models/config/forests.h>
#include <tensordict/models/data/sources.h>
#include <tensordict/models/data/trees/source.h>
#include <tensordict/models/games/builtin.h>
#include <tensordict/models/games/rules/k_in_a_row.h>
#include <tensordict/models/games/rules/solved_game.h>

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include <cmath>

namespace tensordict::detail {
namespace {

constexpr int64_t kOrdersPerHeldOutPosition = 4;

class GameTreeSource final : public TreeSource {
 public:
  using TreeSource::TreeSource;

  /// The share of the held-out positions in which the legal move with the highest of the `logits` is optimal.
  Metrics score(TensorDictModule& model, at::Device device) override {
    constexpr int64_t kRowsAtOnce = 1024;
    const int64_t total = validation_size();
    if (total == 0) return {};
    double hits = 0;
    const bool has_forests = are_forests(specs());
    for (int64_t start = 0; start < total; start += kRowsAtOnce) {
      const int64_t count = std::min(kRowsAtOnce, total - start);
      const TensorDict batch = validation(start, count);
      const TensorDict truth = tree()->gather(
          has_forests ? labelled_rows(batch).get("id") : held_out().narrow(0, start, count), {"legal", "optimal"});
      const TensorDict outputs = model.forward(batch.to(device));
      const at::Tensor logits = (has_forests ? labelled_rows(outputs) : outputs).get("logits", {});
      if (!logits.defined() || logits.sizes() != truth.get("legal").sizes()) return {};
      const at::Tensor moves =
          logits.to(at::kCPU, at::kFloat).masked_fill(~truth.get("legal"), -INFINITY).argmax(1, true);
      hits += truth.get("optimal").gather(1, moves).count_nonzero().item<double>();
    }
    return {{"accuracy", hits / static_cast<double>(total)}};
  }
  std::vector<std::string> score_names() const override { return {"accuracy"}; }
};

/// Holds out positions. One that is held out is nowhere in a training row: neither its node, nor on its path, nor
/// among its children, nor in its subtree.
std::shared_ptr<DataSource> make_game_tree_data(const DataConfig& config) {
  const TreeRows rows = read_tree_rows(config);
  at::Generator generator = at::detail::createCPUGenerator(rows.seed);
  const std::optional<SolvedGame> solved = solve(*read_k_in_a_row(config.section("game")));
  const std::optional<GameTree> whole = solved ? whole_tree(*solved) : std::nullopt;
  if (!solved || !whole) {
    config.fail("game",
                "the whole tree of this game is too large; choose a smaller board, or give the `path` of a saved tree");
  }
  const at::Tensor playable = solved->states.get("legal").any(1);
  // The empty board is on every path, so it always trains.
  const at::Tensor candidates = at::where(playable)[0].slice(0, 1);
  const at::Tensor held_positions =
      at::zeros_like(playable).index_put_({candidates}, hold_out(candidates.numel(), rows.validation, generator));
  const at::Tensor held = held_positions.index_select(0, whole->positions);

  const at::Tensor barred = held.clone();
  const auto parent = whole->parents.accessor<int64_t, 1>();
  const auto is_held = held.accessor<bool, 1>();
  auto is_barred = barred.accessor<bool, 1>();
  for (int64_t node = 1; node < parent.size(0); ++node) {
    if (rows.looks_up() && is_barred[parent[node]]) is_barred[node] = true;
    if (rows.sample == TreeRows::Sample::Children && is_held[node]) is_barred[parent[node]] = true;
  }
  for (int64_t node = parent.size(0) - 1; rows.sample == TreeRows::Sample::Subtrees && node > 0; --node) {
    if (is_barred[node]) is_barred[parent[node]] = true;
  }
  const auto pool = [&](const at::Tensor& mask) {
    return NodePool(whole->ids.masked_select(mask), whole->positions.masked_select(mask));
  };
  const NodePool validation = pool(held);
  const at::Tensor drawn =
      at::arange(validation.groups(), at::kLong).repeat({rows.looks_up() ? kOrdersPerHeldOutPosition : 1});
  NodeSplit split{pool(playable.index_select(0, whole->positions) & ~barred), validation.draw_from(drawn, generator)};
  // A forest has a node once, however often it is drawn.
  if (rows.is_forest()) split.held_out = std::get<0>(at::_unique(split.held_out));
  return std::make_shared<GameTreeSource>(config, whole->tree, rows, std::move(split), solved->name);
}

}  // namespace

void register_game_trees(Registry& registry) {
  registry.add<DataSource>(
      "tree",
      [](const DataConfig& config) {
        if (!config.has("path")) return make_game_tree_data(config);
        if (config.has("game")) config.fail("game", "give either `path` or `game`, not both");
        return make_tree_data(config);
      },
      tree_info());
}

}  // namespace tensordict::detail
