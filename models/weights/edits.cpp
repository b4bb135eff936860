#include <tensordict/core/io/formats.h>
#include <tensordict/core/support/message.h>
#include <tensordict/models/model.h>
#include <tensordict/models/support/patterns.h>

#include <set>

namespace tensordict {

TensorDict edit_weights(const TensorDict& weights, const WeightEdits& edits) {
  using namespace detail;
  if (edits.empty()) return weights;
  const std::vector<std::string> all = dotted_names(weights.keys(Scope::Leaves));
  for (const std::string& pattern : edits.ignore) {
    if (std::ranges::any_of(all, [&](const std::string& name) { return fits_pattern(name, pattern); })) continue;
    fail<KeyError>("ignore: ", quote(pattern), " matches no weight", suggest(pattern, all));
  }

  std::vector<NamedTensor> edited;
  std::set<std::string> taken;
  std::set<std::size_t> used;
  for (const auto& [key, value] : weights.items(Scope::Leaves)) {
    std::string name = key.str();
    if (std::ranges::any_of(edits.ignore, [&](const std::string& pattern) { return fits_pattern(name, pattern); }))
      continue;
    const auto rule = std::ranges::find_if(
        edits.rename, [&](const auto& one) { return one.first.empty() || (name + ".").starts_with(one.first + "."); });
    if (rule != edits.rename.end()) {
      used.insert(rule - edits.rename.begin());
      const auto& [from, to] = *rule;
      const std::string rest = name.substr(from.empty() ? 0 : std::min(from.size() + 1, name.size()));
      name = c10::str(to, to.empty() || rest.empty() ? "" : ".", rest);
    }
    if (name.empty() || !taken.insert(name).second) {
      fail<KeyError>("rename: ", quote_key(key), " would become ", quote(name),
                     name.empty() ? "" : ", as another weight does");
    }
    edited.push_back({name, value.tensor()});
  }
  for (std::size_t i = 0; i < edits.rename.size(); ++i) {
    const std::string& from = edits.rename[i].first;
    if (!used.contains(i))
      fail<KeyError>("rename: no weight that is left starts with ", quote(from), suggest(from, all));
  }
  return nest_at_dots(edited);
}

}  // namespace tensordict
