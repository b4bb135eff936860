#include <tensordict/core/io/formats.h>
#include <tensordict/core/storage/storage.h>
#include <tensordict/core/support/message.h>
#include <tensordict/models/config/support/patterns.h>
#include <tensordict/models/model/weights/origin.h>

#include <set>

namespace tensordict {
namespace detail {
namespace {

bool is_ignored(const std::string& name, const WeightEdits& edits) {
  return std::ranges::any_of(edits.ignore, [&](const std::string& pattern) { return fits_pattern(name, pattern); });
}

bool fits_any(const std::vector<std::string>& names, const std::string& pattern) {
  return std::ranges::any_of(names, [&](const std::string& name) { return fits_pattern(name, pattern); });
}

/// The new name, and the place of the renaming that gives it, which is past the end if none does.
std::pair<std::string, std::size_t> renamed(const std::string& name, const WeightEdits& edits) {
  const auto rule = std::ranges::find_if(
      edits.rename, [&](const auto& one) { return one.first.empty() || (name + ".").starts_with(one.first + "."); });
  if (rule == edits.rename.end()) return {name, edits.rename.size()};
  const auto& [from, to] = *rule;
  const std::string rest = name.substr(from.empty() ? 0 : std::min(from.size() + 1, name.size()));
  return {c10::str(to, to.empty() || rest.empty() ? "" : ".", rest), rule - edits.rename.begin()};
}

}  // namespace

TensorDict edit_initial_weights(const TensorDict& stored, const WeightEdits& edits, const TensorDict& fresh) {
  if (edits.ignore.empty()) return edit_weights(stored, edits);
  const std::vector<std::string> theirs = dotted_names(stored.keys(Scope::Tensors));
  const std::vector<std::string> ours = dotted_names(fresh.keys(Scope::Tensors));
  WeightEdits of_stored = edits;
  std::erase_if(of_stored.ignore,
                [&](const std::string& one) { return !fits_any(theirs, one) && fits_any(ours, one); });

  std::vector<NamedTensor> weights;
  std::set<std::string> given;
  for (const auto& [key, value] : edit_weights(stored, of_stored).items(Scope::Tensors)) {
    weights.push_back({*given.insert(key.str()).first, value.tensor()});
  }
  std::set<std::string> left_out;
  for (const std::string& name : theirs) {
    if (is_ignored(name, edits)) left_out.insert(renamed(name, edits).first);
  }
  for (const auto& [key, value] : fresh.items(Scope::Tensors)) {
    const std::string name = key.str();
    if (!given.contains(name) && (left_out.contains(name) || is_ignored(name, edits))) {
      weights.push_back({name, value.tensor()});
    }
  }
  return nest_at_dots(weights);
}

}  // namespace detail

TensorDict edit_weights(const TensorDict& weights, const WeightEdits& edits) {
  using namespace detail;
  if (edits.empty()) return weights;
  const std::vector<std::string> all = dotted_names(weights.keys(Scope::Leaves));
  for (const std::string& pattern : edits.ignore) {
    if (!fits_any(all, pattern))
      fail<KeyError>("ignore: ", quote(pattern), " matches no weight", suggest(pattern, all));
  }

  std::vector<NamedTensor> edited;
  std::set<std::string> taken;
  std::set<std::size_t> used;
  for (const auto& [key, value] : weights.items(Scope::Leaves)) {
    if (is_ignored(key.str(), edits)) continue;
    const auto [name, rule] = renamed(key.str(), edits);
    used.insert(rule);
    if (name.empty() || !taken.insert(name).second) {
      fail<KeyError>("rename: ", quote_key(key), " would become ", quote(name),
                     name.empty() ? "" : ", as another weight does");
    }
    edited.push_back({name, Access::tensor(value)});
  }
  for (std::size_t i = 0; i < edits.rename.size(); ++i) {
    const std::string& from = edits.rename[i].first;
    if (!used.contains(i))
      fail<KeyError>("rename: no weight that is left starts with ", quote(from), suggest(from, all));
  }
  return nest_at_dots(edited);
}

}  // namespace tensordict
