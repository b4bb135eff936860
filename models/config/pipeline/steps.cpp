#include <tensordict/core/support/dtype.h>
#include <tensordict/core/support/message.h>
#include <tensordict/models/config/pipeline/steps.h>

#include <algorithm>

namespace tensordict::detail {
namespace {

/// Follows the steps that run on one tensordict.
class OverwriteSearch {
 public:
  /// `found` keeps a message for each key, so that the copies of a `repeat` are reported once.
  explicit OverwriteSearch(std::map<Key, std::string>& found) : found_(&found) {}

  void visit(StepFamily family) {
    const BuiltStep& step = family[0];
    if (step.is_loss) return;
    for (const StepFamily part : split_families(family.subspan(1))) {
      // What any other module does with the results of those inside it is not known.
      step.is_sequence ? visit(part) : OverwriteSearch(*found_).visit(part);
    }
    if (step.is_sequence) return;
    for (const auto& entry : step.inputs) unread_.erase(entry.first);
    for (const auto& [key, spec] : step.outputs) {
      if (const BuiltStep* earlier = std::exchange(unread_[key], &step)) {
        found_->try_emplace(key, c10::str(step.path, " overwrites ", quote_key(key), ", which ", earlier->path,
                                          " wrote and nothing has read. To keep both, rename one in out_keys, or add "
                                          "each to a total with an `add` step."));
      }
    }
  }

 private:
  std::map<Key, std::string>* found_;
  std::map<Key, const BuiltStep*> unread_;
};

}  // namespace

std::vector<StepFamily> split_families(std::span<const BuiltStep> steps) {
  std::vector<StepFamily> families;
  while (!steps.empty()) {
    std::size_t size = 1;
    while (size < steps.size() && steps[size].depth > steps[0].depth) ++size;
    families.push_back(steps.first(size));
    steps = steps.subspan(size);
  }
  return families;
}

std::vector<std::string> find_overwritten(std::span<const BuiltStep> steps) {
  std::map<Key, std::string> found;
  for (const StepFamily family : split_families(steps)) OverwriteSearch(found).visit(family);
  std::vector<std::string> messages;
  messages.reserve(found.size());
  for (auto& entry : found) messages.push_back(std::move(entry.second));
  return messages;
}

Entries entries_at(const Specs& specs, const Keys& keys) {
  Entries entries;
  for (const Key& key : keys) {
    for (auto at = specs.lower_bound(key); at != specs.end() && at->first.starts_with(key); ++at) {
      if (std::ranges::count(entries, at->first, &Entries::value_type::first) == 0) entries.emplace_back(*at);
    }
  }
  return entries;
}

Entries inputs_of(const TensorDictModule& module, const Specs& specs) {
  Keys keys = module.in_keys();
  keys.insert(keys.end(), module.optional_keys().begin(), module.optional_keys().end());
  return entries_at(specs, keys);
}

Specs specs_of(const TensorDict& rows) {
  Specs specs;
  for (const auto& [key, value] : rows.items(Scope::Tensors)) {
    specs[key] = {value.tensor().sizes().slice(1).vec(), value.tensor().scalar_type()};
  }
  return specs;
}

std::vector<std::string> dotted_names(const Specs& specs) {
  std::vector<std::string> names;
  names.reserve(specs.size());
  for (const auto& entry : specs) names.push_back(entry.first.str());
  return names;
}

std::string describe(const Spec& spec) {
  return c10::str(at::IntArrayRef(spec.shape), spec.dtype == at::kFloat ? "" : " " + dtype_name(spec.dtype));
}

}  // namespace tensordict::detail
