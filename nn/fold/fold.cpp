// A fold puts each entry in the order of the levels once, and cuts it there. So no level touches more than its own
// rows, in the backward pass either.

#include <tensordict/core/support/message.h>
#include <tensordict/core/support/raw_memory.h>
#include <tensordict/nn/fold/moves.h>
#include <tensordict/nn/fold/parts.h>
#include <tensordict/nn/support/eager.h>
#include <tensordict/nn/support/forest.h>

#include <ATen/ops/cat.h>
#include <ATen/ops/zeros.h>
#include <ATen/record_function.h>

#include <algorithm>

namespace tensordict {
namespace detail {
namespace {

/// An entry, level by level.
struct Sliced {
  Key key;
  std::vector<at::Tensor> levels{};
};

std::vector<Item> leaves_in(const TensorDict& td, const Wanted& wanted) {
  std::vector<Item> leaves = td.items(Scope::Leaves);
  std::erase_if(leaves, [&](const Item& leaf) { return !wanted.covers(leaf.key); });
  return leaves;
}

void hand_out(std::vector<Sliced>& entries, int64_t level, TensorDict& rows) {
  for (Sliced& entry : entries) rows.set(entry.key, std::move(entry.levels[level]));
}

/// What both directions do: one call of a fold, on levels whose cells are run in order.
class Sweep {
 public:
  Sweep(const ForestFold& fold, const FoldParts& parts, const TensorDict& forest, RowGroups levels)
      : fold_(fold),
        parts_(parts),
        forest_(forest),
        levels_(std::move(levels)),
        places_(levels_.rows.size()),
        ordered_({}, forest.batch_size(), forest.device()) {
    for (int64_t place = 0; place < std::ssize(places_); ++place) places_[levels_.rows[place]] = place;
    if (levels_.size() == 0) levels_.starts.push_back(0);  // An empty forest's outputs need shapes too.
    const RowIndex order = index(levels_.rows);
    // A step that follows "parent", such as another fold, needs the rows in the forest's order.
    const bool orders_later = parts.own && parts.entries.covers("parent");
    for (const auto& [key, value] : leaves_in(forest, parts.entries)) {
      ordered_.set(key, orders_later ? value.tensor().clone() : order.take(value.tensor()));
    }
    if (parts.own) parts.own.run(ordered_, fold.options().accelerate);
    if (orders_later) ordered_ = ordered_.apply([&](const at::Tensor& entry) { return order.take(entry); });
    for (const auto& [key, value] : ordered_.items(Scope::Leaves)) {
      const bool goes_on = is_under(key, fold.out_keys()) || parts.sent.covers(key) || parts.of_child.covers(key);
      if (!parts.cell_entries.covers(key) && !(goes_on && is_output(key))) continue;
      // Autograd lets a cell change these in place, which is safe unless something else has used all of the entry.
      std::vector<at::Tensor> slices = parts.own ? value.tensor().split_with_sizes(levels_.sizes())
                                                 : value.tensor().unsafe_split_with_sizes(levels_.sizes());
      entries_.push_back({key, std::move(slices)});
    }
  }

  const RowGroups& levels() const { return levels_; }
  RowIndex index(std::span<const int64_t> rows) const { return {rows, fold_.options().accelerate}; }
  TensorDict new_rows(int64_t count) const { return {{}, {count}, forest_.device()}; }
  int64_t place_in_level(int64_t row, int64_t level) const { return places_[row] - levels_.starts[level]; }

  /// The `wanted` entries at `rows`, cut into `sizes`; with `early_outputs`, also those of the steps that have run.
  std::vector<Sliced> entries_at(const Wanted& wanted, std::vector<int64_t> rows, at::IntArrayRef sizes,
                                 bool early_outputs) const {
    std::vector<Sliced> found;
    const auto take = [&](const TensorDict& source, const auto& is_taken) {
      const RowIndex picks = index(rows);
      for (const auto& [key, value] : leaves_in(source, wanted)) {
        if (is_taken(key)) found.push_back({key, picks.take(value.tensor()).unsafe_split_with_sizes(sizes)});
      }
    };
    const auto is_early = [&](const Key& key) {
      return is_under(key, parts_.own.out_keys()) && !(parts_.entries.covers(key) && forest_.contains(key));
    };
    take(forest_, [&](const Key& key) { return early_outputs ? !is_early(key) : !is_output(key); });
    for (int64_t& row : rows) row = places_[row];
    if (early_outputs) take(ordered_, is_early);
    return found;
  }

  /// The cell's inputs but for what it is sent.
  TensorDict inputs_of(int64_t level) {
    TensorDict rows = new_rows(std::ssize(levels_[level]));
    hand_out(entries_, level, rows);
    if (level == 0) add_zeros(rows);
    return rows;
  }

  /// Gives the outputs, in the same order at each level.
  std::vector<Item> run_cell(int64_t level, TensorDict& rows) {
    if (parts_.cell) parts_.cell.run(rows, fold_.options().accelerate);
    if (level == 0) find_outputs(rows);
    std::vector<Item> outputs;
    for (const auto& [key, shape] : shapes_) {
      const at::Tensor output = rows.get(key);
      if (output.sizes().slice(1) != at::IntArrayRef(shape)) {
        fail<ShapeError>("the cell's ", quote_key(key), " has shape ", at::IntArrayRef(shape),
                         " for a node of level 0, but ", output.sizes().slice(1), " for one of level ", level);
      }
      outputs.push_back({key, output});
    }
    for (Sliced& result : results_) result.levels.push_back(rows.get(result.key));
    return outputs;
  }

  void write_to(TensorDict& td) {
    RECORD_USER_SCOPE("fold: gather");
    const RowIndex back = index(places_);
    std::vector<Item> outputs;
    outputs.reserve(results_.size());
    for (Sliced& result : results_)
      outputs.push_back({result.key, back.take(at::cat(std::exchange(result.levels, {})))});
    for (const auto& [key, value] : outputs) td.set(key, value);
  }

 private:
  bool is_output(const Key& key) const { return is_under(key, fold_.cell()->out_keys()); }

  void find_outputs(const TensorDict& rows) {
    for (const auto& [key, value] : rows.items(Scope::Leaves)) {
      if (is_output(key)) shapes_.emplace_back(key, at::DimVector(value.tensor().sizes().slice(1)));
      if (is_under(key, fold_.out_keys())) results_.push_back({key});
    }
  }

  /// They are like the first weight or input of floats. Where there are only integers, they are int64.
  void add_zeros(TensorDict& rows) const {
    if (fold_.options().zeros.empty()) return;
    std::vector<at::Tensor> models = fold_.parameters();
    for (const Value& input : ordered_.values(Scope::Leaves)) models.push_back(input.tensor());
    const auto like = std::ranges::find_if(models, [](const at::Tensor& model) { return model.is_floating_point(); });
    const at::TensorOptions options = like != models.end() ? like->options()
                                      : models.empty()     ? at::TensorOptions()
                                                           : models[0].options().dtype(at::kLong);
    for (const auto& [key, shape] : fold_.options().zeros) {
      at::DimVector sizes(rows.batch_size());
      sizes.append(shape.begin(), shape.end());
      rows.set(parts_.sender / key, at::zeros(sizes, options));
    }
  }

  const ForestFold& fold_;
  const FoldParts& parts_;
  const TensorDict& forest_;
  RowGroups levels_;
  std::vector<int64_t> places_;  // of the forest's rows among the levels'
  TensorDict ordered_;
  std::vector<Sliced> entries_;
  std::vector<std::pair<Key, at::DimVector>> shapes_;  // of the cell's outputs
  std::vector<Sliced> results_;
};

/// Within a level, the nodes whose parents are of one level lie together, so that they can be sent there as a slice.
class Ascent {
 public:
  Ascent(const ForestFold& fold, const FoldParts& parts, const TensorDict& forest, const ForestLevels& shape)
      : options_(fold.options()),
        parts_(parts),
        count_(shape.height.empty() ? 1 : std::ranges::max(shape.height) + 1),
        targets_(targets_of(shape)),
        sweep_(fold, parts, forest, RowGroups(RowGroups(targets_).rows, shape.height, count_)),
        children_(sweep_.levels().rows, targets_, count_) {
    // The roots are the children of level 0.
    const std::vector<int64_t> rows(children_.rows.begin() + children_.starts[1], children_.rows.end());
    std::vector<int64_t> parents, places, sizes = children_.sizes();
    sizes[0] = 0;
    for (const int64_t row : rows) {
      parents.push_back(shape.parent[row]);
      places.push_back(sweep_.place_in_level(parents.back(), targets_[row]));
    }
    receivers_ = sweep_.index(places);
    if (!parts.edge) return;
    edge_entries_ = sweep_.entries_at(parts.of_child, rows, sizes, /*early_outputs=*/false);
    for (Sliced& entry : sweep_.entries_at(parts.of_parent, parents, sizes, /*early_outputs=*/true)) {
      edge_entries_.push_back({Key("parent") / entry.key, std::move(entry.levels)});
    }
  }

  void run(TensorDict& td) {
    for (int64_t level = 0; level < count_; ++level) {
      TensorDict rows = sweep_.inputs_of(level);
      if (level > 0) receive(level, rows);
      send(level, sweep_.run_cell(level, rows));
    }
    sweep_.write_to(td);
  }

 private:
  /// An output that goes up, as the slices that wait at each level.
  struct Mail {
    Key key;
    std::size_t output;
    std::vector<std::vector<at::Tensor>> waiting;
  };

  /// The level of each row's parent, and 0 for a root.
  static std::vector<int64_t> targets_of(const ForestLevels& shape) {
    std::vector<int64_t> targets = shape.parent;
    for (int64_t& target : targets) target = target < 0 ? 0 : shape.height[target];
    return targets;
  }

  void send(int64_t level, const std::vector<Item>& outputs) {
    RECORD_USER_SCOPE("fold: gather");
    for (std::size_t i = 0; level == 0 && i < outputs.size(); ++i) {
      const Key& key = outputs[i].key;
      if ((parts_.edge ? parts_.of_child : parts_.sent).covers(key)) {
        mail_.push_back({key, i, std::vector<std::vector<at::Tensor>>(count_)});
      }
    }
    std::vector<int64_t> targets, sizes;
    for (const int64_t row : sweep_.levels()[level]) {
      if (targets.empty() || targets.back() != targets_[row]) {
        targets.push_back(targets_[row]);
        sizes.push_back(0);
      }
      ++sizes.back();
    }
    for (Mail& mail : mail_) {
      const at::Tensor& output = outputs[mail.output].value.tensor();
      std::vector<at::Tensor> slices = sizes.size() > 1 ? output.split_with_sizes(sizes) : std::vector{output};
      for (std::size_t i = 0; i < targets.size(); ++i) {
        if (targets[i] > 0) mail.waiting[targets[i]].push_back(std::move(slices[i]));
      }
    }
  }

  void receive(int64_t level, TensorDict& rows) {
    TensorDict children = sweep_.new_rows(std::ssize(children_[level]));
    {
      RECORD_USER_SCOPE("fold: gather");
      for (Mail& mail : mail_) {
        const std::vector<at::Tensor> slices = std::exchange(mail.waiting[level], {});
        // An edge gets a copy, which it may change.
        children.set(mail.key, slices.size() == 1 && !parts_.edge ? slices[0] : at::cat(slices));
      }
      hand_out(edge_entries_, level, children);
    }
    if (parts_.edge) parts_.edge.run(children, options_.accelerate);
    RECORD_USER_SCOPE("fold: gather");
    const RowIndex receivers = receivers_->part(children_.starts[level] - children_.starts[1], children.size(0));
    for (const auto& [key, message] : leaves_in(children, parts_.sent)) {
      if (parts_.edge && !is_under(key, parts_.edge.out_keys())) continue;
      rows.set(parts_.sender / key, receivers.reduce(message.tensor(), rows.size(0), options_.reduce));
    }
  }

  const FoldOptions& options_;
  const FoldParts& parts_;
  int64_t count_;  // of levels
  std::vector<int64_t> targets_;
  Sweep sweep_;
  RowGroups children_;                 // of each level's nodes, in the order in which their slices arrive
  std::optional<RowIndex> receivers_;  // for each of those, its parent's place in the level
  std::vector<Sliced> edge_entries_;
  std::vector<Mail> mail_;
};

ForestLevels begin_fold(const TensorDict& td) {
  if (is_sketching()) stay_eager("it has a fold, which plans its own cell", /*the_rest=*/false);
  if (is_recording)
    fail<Error>("a fold cannot be compiled or exported, as its calls depend on the values of \"parent\"");
  RECORD_USER_SCOPE("fold: levels");
  return levels_of(td);
}

}  // namespace
}  // namespace detail

ForestFold::ForestFold(std::unique_ptr<detail::FoldParts> parts, ModulePtr&& cell, FoldOptions&& options)
    : TensorDictModule(parts->in_keys, parts->out_keys, parts->optional_keys),
      parts_(std::move(parts)),
      cell_(std::move(cell)),
      options_(std::move(options)) {
  Module::train(cell_->is_training());  // before the parts are registered, so that they keep their own modes
  register_module("cell", cell_);
  if (options_.edge) register_module("edge", options_.edge);
}

ForestFold::~ForestFold() = default;

std::vector<std::string> ForestFold::fallbacks() const {
  std::vector<std::string> all;
  for (const detail::FoldPart* part : {&parts_->own, &parts_->cell, &parts_->edge}) {
    std::ranges::move(part->fallbacks(), std::back_inserter(all));
  }
  return all;
}

FoldOptions ForestFold::cloned_options(Cloner& cloner) const {
  FoldOptions options = options_;
  options.edge = cloner(options.edge);
  return options;
}

FoldUp::FoldUp(ModulePtr cell, FoldOptions options)
    : ForestFold(std::make_unique<detail::FoldParts>(/*goes_up=*/true, cell, options), std::move(cell),
                 std::move(options)) {}

void FoldUp::compute(TensorDict& td) { detail::Ascent(*this, *parts_, td, detail::begin_fold(td)).run(td); }

ModulePtr FoldUp::rebuild(Cloner& cloner) const {
  return std::make_shared<FoldUp>(cloner(cell_), cloned_options(cloner));
}

FoldDown::FoldDown(ModulePtr cell, FoldOptions options)
    : ForestFold(std::make_unique<detail::FoldParts>(/*goes_up=*/false, cell, options), std::move(cell),
                 std::move(options)) {}

void FoldDown::compute(TensorDict& td) {
  using namespace detail;
  const ForestLevels shape = begin_fold(td);
  Sweep sweep(*this, *parts_, td, RowGroups(shape.depth));
  const RowGroups& levels = sweep.levels();
  std::vector<int64_t> places = levels.rows;
  for (int64_t& row : places)
    row = shape.depth[row] == 0 ? 0 : sweep.place_in_level(shape.parent[row], shape.depth[row] - 1);
  const RowIndex senders = sweep.index(places);
  std::vector<Item> above;
  for (int64_t level = 0; level < levels.size(); ++level) {
    TensorDict rows = sweep.inputs_of(level);
    for (const auto& [key, output] : above) {
      if (!parts_->sent.covers(key)) continue;
      RECORD_USER_SCOPE("fold: gather");
      rows.set(parts_->sender / key, senders.part(levels.starts[level], rows.size(0)).take(output.tensor()));
    }
    above = sweep.run_cell(level, rows);
  }
  sweep.write_to(td);
}

ModulePtr FoldDown::rebuild(Cloner& cloner) const {
  return std::make_shared<FoldDown>(cloner(cell_), cloned_options(cloner));
}

}  // namespace tensordict
