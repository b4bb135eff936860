#include <tensordict/core/support/message.h>
#include <tensordict/models/data/fingerprint.h>
#include <tensordict/models/data/padding.h>
#include <tensordict/models/data/sources.h>
#include <tensordict/models/games/builtin.h>
#include <tensordict/models/games/rules/solved_game.h>
#include <tensordict/models/games/trees/sources.h>
#include <tensordict/models/games/trees/tree_split.h>
#include <tensordict/nn/module.h>

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>
#include <string_view>

namespace tensordict::detail {
namespace {

constexpr int64_t kOrdersPerHeldOutPosition = 4;
constexpr int64_t kRowsAtOnce = 1024;

using Sample = TreeRows::Sample;

/// Nodes in groups, such as the move orders of one position. A draw picks a group, then one of its nodes.
class Pool {
 public:
  Pool(const at::Tensor& ids, const at::Tensor& groups) {
    const auto [sorted, order] = groups.sort(/*stable=*/true, 0, false);
    ids_ = ids.index_select(0, order);
    sizes_ = std::get<2>(at::unique_consecutive(sorted, false, /*return_counts=*/true));
    starts_ = sizes_.cumsum(0) - sizes_;
  }

  int64_t groups() const { return sizes_.numel(); }
  at::Tensor draw_from(const at::Tensor& groups, at::Generator& generator) const {
    const at::Tensor within = at::rand(groups.sizes(), generator, at::kDouble) * sizes_.index_select(0, groups);
    return ids_.index_select(0, starts_.index_select(0, groups) + within.to(at::kLong));
  }

 private:
  at::Tensor ids_, sizes_, starts_;
};

struct Split {
  Tree tree;
  Pool training;
  at::Tensor held_out;  // ids
  std::string origin;   // changes when the tree does
};

/// A hash of the structure and of every value.
std::string digest(const Tree& tree) {
  BulkHash hash;
  for (const at::Tensor& ids : tree.nodes().split(16 * kRowsAtOnce)) {
    const at::Tensor parents = ids.clone(at::MemoryFormat::Contiguous);
    for (int64_t& id : std::span(parents.data_ptr<int64_t>(), parents.numel())) id = tree.parent(id);
    hash.add(TensorDict({{"id", ids}, {"parent", parents}}, {})).add(tree.gather(ids));
  }
  return hash.str();
}

/// What saved runs may have, which then held out single nodes: it covers the values of evenly spread ones.
std::string sampled_digest(const Tree& tree) {
  const at::Tensor ids = tree.nodes().contiguous();
  Fingerprint fingerprint;
  for (const NodeId id : at::IntArrayRef(ids.const_data_ptr<int64_t>(), ids.numel())) {
    fingerprint.add(std::to_string(id)).add("<").add(std::to_string(tree.parent(id))).add(",");
  }
  for (const Value& leaf : tree.gather(ids.slice(0, 0, {}, ids.numel() / kRowsAtOnce + 1)).values(Scope::Leaves)) {
    const at::Tensor bytes = leaf.tensor().contiguous();
    fingerprint.add({static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes()});
  }
  return fingerprint.str();
}

Split split_of(const Tree& tree, const NodeSplit& nodes, std::string origin) {
  return {tree, Pool(nodes.training, at::zeros_like(nodes.training)), nodes.held_out, std::move(origin)};
}

Split split_saved(const Config& config, Sample sample, double share, at::Generator& generator) {
  if (config.has("game")) config.fail("game", "give either `path` or `game`, not both");
  const Tree tree = load_tree(config.get<std::filesystem::path>("path"));
  return split_of(tree, split_by_rows(tree, sample, share, generator), digest(tree));
}

/// Holds out positions. One that is held out is nowhere in a training row: neither its node, nor on its path, nor
/// among its children.
Split split_game(const Config& config, Sample sample, double share, at::Generator& generator) {
  const KInARow game = read_game(config.section("game"));
  const std::optional<SolvedGame> solved = solve(game);
  const std::optional<GameTree> whole = solved ? whole_tree(*solved) : std::nullopt;
  if (!solved || !whole) {
    config.fail("game", "the whole tree of this game (" + describe(game) +
                            ") is too large; choose a smaller board, or give the `path` of a saved tree");
  }
  const at::Tensor playable = solved->states.get("legal").any(1);
  // The empty board is on every path, so it always trains.
  const at::Tensor candidates = at::where(playable)[0].slice(0, 1);
  const at::Tensor held_positions =
      at::zeros_like(playable).index_put_({candidates}, hold_out(candidates.numel(), share, generator));
  const at::Tensor held = held_positions.index_select(0, whole->positions);

  const at::Tensor barred = held.clone();
  const auto parent = whole->parents.accessor<int64_t, 1>();
  const auto is_held = held.accessor<bool, 1>();
  auto is_barred = barred.accessor<bool, 1>();
  for (int64_t node = 1; node < parent.size(0); ++node) {
    if (sample == Sample::Paths && is_barred[parent[node]]) is_barred[node] = true;
    if (sample == Sample::Children && is_held[node]) is_barred[parent[node]] = true;
  }
  const auto pool = [&](const at::Tensor& mask) {
    return Pool(whole->ids.masked_select(mask), whole->positions.masked_select(mask));
  };
  const Pool validation = pool(held);
  const at::Tensor rows =
      at::arange(validation.groups(), at::kLong).repeat({sample == Sample::Paths ? kOrdersPerHeldOutPosition : 1});
  return {whole->tree, pool(playable.index_select(0, whole->positions) & ~barred),
          validation.draw_from(rows, generator), describe(game)};
}

std::vector<PaddedKeys> lists_to_split(const Config& config, const TreeRows& rows) {
  if (!config.get<bool>("by_length", config.has("path")) || rows.sample == Sample::Nodes) return {};
  return {{"mask", Keys(1, rows.list_key())}};
}

/// Depths are spread more evenly than the lengths of texts, so each cut saves less.
constexpr LeastSaving kLeastTreeSaving{.share = 1.0 / 16, .positions = 64};

class TreeSource final : public PaddedSource {
 public:
  TreeSource(const DataConfig& config, TreeRows rows, Split split)
      : PaddedSource(lists_to_split(config, rows), kLeastTreeSaving),
        rows_(std::move(rows)),
        split_(std::move(split)),
        share_(held_out_share(config, 1)),
        seed_(config.get_count("seed", 0, 0)) {
    rows_.keys = config.get<Keys>("keys", split_.tree.keys(Scope::Leaves));
    if (split_.training.groups() == 0 && !config.all_held_out) config.fail("validation", "no node is left to train on");
    if (rows_.keys.empty()) config.fail("keys", "there is no field to read");
    const Node root = split_.tree.root();
    const TensorDict fields = root.tensordict();
    for (const Key& key : rows_.keys) {
      if (!fields.contains(key)) {
        config.fail("keys", "the tree has no field " + quote_key(key) +
                                suggest(key.str(), dotted_names(split_.tree.keys(Scope::Leaves))));
      }
      if (rows_.sample != Sample::Nodes && (key.starts_with("mask") || key.starts_with(rows_.list_key()))) {
        config.fail("keys", "the field " + quote_key(key) +
                                " collides with an entry that this source adds; list the others in `keys`");
      }
    }
    // A model that is sized for the cap also takes the deeper trees that it may be run on.
    const int64_t longest =
        config.get_count("max_path", std::max<int64_t>(std::ranges::max(rows_.list_lengths(split_.tree)), 1));
    for (const Item& field : fields.select(rows_.keys).items(Scope::Leaves)) {
      Spec spec{.shape = field.value.tensor().sizes().vec(),
                .dtype = field.value.tensor().scalar_type(),
                .classes = count_classes(field)};
      specs_[field.key] = spec;
      if (rows_.sample == Sample::Nodes) continue;
      spec.shape.insert(spec.shape.begin(), longest);
      specs_[rows_.list_key() / field.key] = spec;
    }
    if (rows_.sample != Sample::Nodes) specs_["mask"] = {.shape = {longest}, .dtype = at::kBool};
  }

  Specs specs() const override { return specs_; }
  const Tree* tree() const override { return &split_.tree; }
  std::string fingerprint() const override { return split_.origin; }
  void recognize(const std::string& fingerprint) override {
    if (!is_bulk_hash(split_.origin) || is_bulk_hash(fingerprint) || fingerprint != sampled_digest(split_.tree)) return;
    at::Generator generator = at::detail::createCPUGenerator(seed_);
    split_ = split_of(split_.tree, split_by_nodes(split_.tree, rows_.sample, share_, generator), fingerprint);
  }

  TensorDict sample(int64_t batch_size, at::Generator& generator) override {
    const Pool& pool = split_.training;
    return gather(pool.draw_from(at::randint(pool.groups(), {batch_size}, generator, at::kLong), generator));
  }

  int64_t validation_size() const override { return split_.held_out.numel(); }
  TensorDict validation(int64_t start, int64_t count) override {
    return gather(split_.held_out.narrow(0, start, count));
  }

  const at::Tensor& held_out() const { return split_.held_out; }

 private:
  TensorDict gather(const at::Tensor& ids) const { return rows_.gather(split_.tree, ids); }

  /// An int64 field with no negative value may hold tokens or labels.
  int64_t count_classes(const Item& field) const {
    if (field.value.tensor().scalar_type() != at::kLong || field.value.tensor().numel() == 0) return 0;
    int64_t largest = 0;
    for (const at::Tensor& ids : split_.tree.nodes().split(16 * kRowsAtOnce)) {
      const auto [least, most] = split_.tree.gather(ids, Keys(1, field.key)).get(field.key).aminmax();
      if (least.item<int64_t>() < 0 || most.item<int64_t>() == INT64_MAX) return 0;
      largest = std::max(largest, most.item<int64_t>());
    }
    return largest + 1;
  }

  TreeRows rows_;
  Split split_;
  double share_;
  int64_t seed_;
  Specs specs_;
};

/// The share of a game's held-out positions in which the legal move with the highest of the `logits` is optimal.
std::optional<double> optimal_share(TreeSource& source, TensorDictModule& model, at::Device device) {
  const int64_t total = source.validation_size();
  if (total == 0) return std::nullopt;
  double hits = 0;
  for (int64_t start = 0; start < total; start += kRowsAtOnce) {
    const int64_t count = std::min(kRowsAtOnce, total - start);
    const TensorDict truth = source.tree()->gather(source.held_out().narrow(0, start, count), {"legal", "optimal"});
    const at::Tensor logits = model.forward(source.validation(start, count).to(device)).get("logits", {});
    if (!logits.defined() || logits.sizes() != truth.get("legal").sizes()) return std::nullopt;
    const at::Tensor moves =
        logits.to(at::kCPU, at::kFloat).masked_fill(~truth.get("legal"), -INFINITY).argmax(1, true);
    hits += truth.get("optimal").gather(1, moves).count_nonzero().item<double>();
  }
  return hits / static_cast<double>(total);
}

}  // namespace

std::shared_ptr<Dataset> make_tree_data(const DataConfig& config) {
  const TreeRows rows = read_tree_rows(config);
  const double share = held_out_share(config, 1);
  at::Generator generator = at::detail::createCPUGenerator(config.get_count("seed", 0, 0));
  const bool is_game = !config.has("path");
  const auto source = std::make_shared<TreeSource>(
      config, rows, (is_game ? split_game : split_saved)(config, rows.sample, share, generator));
  auto data = std::make_shared<Dataset>(Dataset{source});
  data->locate = [source](int64_t row) { return c10::str("node ", source->held_out()[row].item<int64_t>()); };
  data->split = [source](const TensorDict& batch) { return source->parts(batch); };
  if (is_game)
    data->scores["accuracy"] = [source](TensorDictModule& model, at::Device device) {
      return optimal_share(*source, model, device);
    };
  return data;
}

void register_tree_data(Registry& registry) { registry.add<Dataset>("tree", make_tree_data); }

}  // namespace tensordict::detail
