#include <tensordict/core/support/message.h>
#include <tensordict/nn/fold/parts.h>
#include <tensordict/nn/sequential.h>
#include <tensordict/nn/support/any_rows.h>
#include <tensordict/nn/support/discard.h>
#include <tensordict/nn/support/key_set.h>
#include <tensordict/nn/support/module_access.h>
#include <tensordict/nn/support/watcher.h>

#include <ATen/record_function.h>

#include <algorithm>

namespace tensordict::detail {
namespace {

Keys read_by(const TensorDictModule& module) {
  Keys keys = module.in_keys();
  keys.insert(keys.end(), module.optional_keys().begin(), module.optional_keys().end());
  return keys;
}

Key without_first(const Key& key) { return std::vector<std::string>(key.begin() + 1, key.end()); }

/// Parts a cell's steps into those that can run before any level, and the others.
class Hoisting {
 public:
  explicit Hoisting(const Key& sender) { written_late_.add(sender); }

  /// Either may be null.
  std::pair<ModulePtr, ModulePtr> part(const ModulePtr& module) {
    if (const auto* fast = dynamic_cast<const AcceleratedModule*>(module.get())) return part(fast->original());
    const auto* sequence = dynamic_cast<const SequentialTensorDict*>(module.get());
    if (sequence == nullptr) return is_early(*module) ? std::pair(module, ModulePtr()) : std::pair(ModulePtr(), module);
    std::vector<SequentialTensorDict::Step> early, late;
    for (const auto& [name, step] : sequence->steps()) {
      const auto [first, second] = part(step);
      if (first) early.emplace_back(name, first);
      if (second) late.emplace_back(name, second);
    }
    const auto joined = [&](std::vector<SequentialTensorDict::Step>& steps) -> ModulePtr {
      return steps.empty() ? nullptr : std::make_shared<SequentialTensorDict>(std::move(steps));
    };
    return {joined(early), joined(late)};
  }

 private:
  bool is_early(const TensorDictModule& step) {
    const Keys read = read_by(step);
    const auto is_late = [&](const Key& key) { return written_late_.overlaps(key); };
    const auto is_used_late = [&](const Key& key) { return is_late(key) || read_late_.overlaps(key); };
    if (std::ranges::none_of(read, is_late) && std::ranges::none_of(step.out_keys(), is_used_late)) return true;
    for (const Key& key : read) read_late_.add(key);
    for (const Key& key : step.out_keys()) written_late_.add(key);
    return false;
  }

  KeySet read_late_;
  KeySet written_late_;
};

/// Whether it runs a fold on the forest of which its rows are a part.
bool folds_its_rows(const TensorDictModule& module) {
  const auto is_fold = [](const torch::nn::Module* part) { return dynamic_cast<const ForestFold*>(part) != nullptr; };
  return std::ranges::count(module.in_keys(), Key("parent")) > 0 &&
         (is_fold(&module) ||
          std::ranges::any_of(module.modules(false), [&](const auto& part) { return is_fold(part.get()); }));
}

void check_messages(std::string_view op, const FoldParts& parts, const TensorDictModule& cell,
                    const FoldOptions& options) {
  const Keys& written = (options.edge ? *options.edge : cell).out_keys();
  const KeySet messages(written);
  const auto is_written = [&](const Key& key) { return messages.overlaps(key); };
  for (const Key& key : parts.sent.keys) {
    // A cell may be written for several edges, as long as this one sends it something.
    if (is_written(key) || (!options.zeros.contains(key) && std::ranges::any_of(parts.sent.keys, is_written))) continue;
    fail<KeyError>(op, ": the cell reads ", quote_key(parts.sender / key), ", but ", options.edge ? "the edge " : "",
                   "does not write ", quote_key(key), suggest(key.str(), dotted_names(written)));
  }
  KeySet zeros;
  for (const auto& [key, shape] : options.zeros) {
    if (!parts.sent.covers(key))
      fail<KeyError>(op, ": zeros has ", quote_key(key), ", but the cell does not read ",
                     quote_key(parts.sender / key));
    if (std::ranges::any_of(shape, [](int64_t size) { return size < 0; }))
      fail<ShapeError>(op, ": the zeros at ", quote_key(key), " cannot have the shape ", at::IntArrayRef(shape));
    zeros.add(parts.sender / key);
  }
  for (const Key& key : cell.in_keys()) {
    if (!key.starts_with(parts.sender) || zeros.overlaps(key)) continue;
    fail<KeyError>(op, ": the cell requires ", quote_key(key), ", which a ", parts.sender == "parent" ? "root" : "leaf",
                   " lacks; make it an optional key, or give its shape in zeros");
  }
}

}  // namespace

FoldPart::FoldPart(std::string name, ModulePtr module)
    : name_(std::move(name)),
      module_(std::move(module)),
      fast_(module_ ? accelerate_any_rows(module_, name_) : nullptr) {}

const Keys& FoldPart::out_keys() const {
  static const Keys none;
  return module_ ? module_->out_keys() : none;
}

void FoldPart::run(TensorDict& rows, bool is_accelerated) const {
  // A profile by modules lists it under its own name.
  if (ModuleWatcher::current != nullptr) return ModuleAccess::run(*module_, rows, &name_);
  RECORD_USER_SCOPE(name_ == "edge" ? "fold: edge" : "fold: cell");
  is_accelerated ? ModuleAccess::run(*fast_, rows, nullptr) : ModuleAccess::run(*module_, rows, &name_);
}

std::vector<std::string> FoldPart::fallbacks() const { return fast_ ? fast_->fallbacks() : std::vector<std::string>(); }

void Wanted::add_under(const Key& prefix, const TensorDictModule& module) {
  for (const Key& key : read_by(module)) {
    if (key == prefix) {
      is_all = true;
    } else if (key.starts_with(prefix)) {
      keys.push_back(without_first(key));
    }
  }
}

void Wanted::add_beside(const Key& prefix, const TensorDictModule& module) {
  for (const Key& key : read_by(module)) {
    if (!key.starts_with(prefix)) keys.push_back(key);
  }
}

bool Wanted::covers(const Key& leaf) const { return is_all || is_under(leaf, keys); }

bool is_under(const Key& leaf, const Keys& keys) {
  return std::ranges::any_of(keys, [&](const Key& key) { return leaf.starts_with(key); });
}

FoldParts::FoldParts(bool goes_up, const ModulePtr& whole_cell, const FoldOptions& options)
    : sender(goes_up ? "children" : "parent") {
  const std::string_view op = goes_up ? "FoldUp" : "FoldDown";
  if (!whole_cell) fail<TypeError>(op, ": the cell is null");
  if (!goes_up && (options.edge || options.reduce != Reduce::Sum))
    fail<ConfigError>(op, ": a node has one parent, so there is no edge and nothing to reduce");
  const auto [early, late] = Hoisting(sender).part(whole_cell);
  if (late && folds_its_rows(*late)) {
    fail<ConfigError>(op, ": a fold in the cell would get one level at a time; put it before or after this fold");
  }
  own = {"cell", early};
  cell = {"cell", late};
  edge = {"edge", options.edge};
  entries.add_beside(sender, *whole_cell);
  sent.add_under(sender, *whole_cell);
  if (late) cell_entries.add_beside(sender, *late);
  check_messages(op, *this, *whole_cell, options);

  const KeySet outputs(whole_cell->out_keys()), early_outputs(own.out_keys());
  if (outputs.overlaps("parent") || outputs.overlaps(sender))
    fail<KeyError>(op, ": the cell must not write at \"parent\"", goes_up ? " or \"children\"" : "");
  out_keys = options.out_keys.empty() ? without_discards(whole_cell->out_keys()) : options.out_keys;
  for (const Key& key : out_keys) {
    if (outputs.covers(key)) continue;
    fail<KeyError>(op, ": out_keys has ", quote_key(key), ", which the cell does not write",
                   suggest(key.str(), dotted_names(outputs.list())));
  }

  KeySet required, optional;
  const auto add_inputs = [&](const TensorDictModule& module, const auto& entry_for) {
    for (const Key& key : read_by(module)) {
      const std::optional<Key> entry = entry_for(key);
      if (entry) (std::ranges::count(module.in_keys(), key) > 0 ? required : optional).add(*entry);
    }
  };
  add_inputs(*whole_cell, [&](const Key& key) { return key.starts_with(sender) ? std::nullopt : std::optional(key); });
  if (options.edge) {
    of_child.add_beside("parent", *options.edge);
    of_parent.add_under("parent", *options.edge);
    if (of_parent.is_all) fail<KeyError>(op, ": the edge must name the entries that it reads under \"parent\"");
    add_inputs(*options.edge, [&](const Key& key) {
      const bool is_above = key.starts_with("parent");
      const Key entry = is_above ? without_first(key) : key;
      return (is_above ? early_outputs : outputs).covers(entry) ? std::nullopt : std::optional(entry);
    });
  }
  required.add("parent");
  in_keys = required.list();
  for (const Key& key : in_keys) optional.remove(key);
  optional_keys = optional.list();
}

}  // namespace tensordict::detail
