#include <tensordict/core/support/message.h>

#include <c10/util/Exception.h>

#include <algorithm>
#include <numeric>

namespace tensordict::detail {
namespace {

/// Edit distance in which swapping two neighbours counts as one edit.
std::size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<std::size_t> older(b.size() + 1);
  std::vector<std::size_t> previous(b.size() + 1);
  std::vector<std::size_t> current(b.size() + 1);
  std::iota(current.begin(), current.end(), 0);
  for (std::size_t i = 1; i <= a.size(); ++i) {
    older.swap(previous);
    previous.swap(current);
    current[0] = i;
    for (std::size_t j = 1; j <= b.size(); ++j) {
      current[j] = std::min({previous[j] + 1, current[j - 1] + 1, previous[j - 1] + (a[i - 1] == b[j - 1] ? 0 : 1)});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1]) {
        current[j] = std::min(current[j], older[j - 2] + 1);
      }
    }
  }
  return current.back();
}

}  // namespace

std::string list_names(const std::vector<std::string>& names) {
  constexpr std::size_t kShown = 40;
  if (names.empty()) return "none";
  std::string text = names[0];
  for (std::size_t i = 1; i < std::min(names.size(), kShown); ++i) text.append(", ").append(names[i]);
  if (names.size() > kShown) text += c10::str(" and ", names.size() - kShown, " more");
  return text;
}

std::vector<std::string> dotted_names(const Keys& keys) {
  std::vector<std::string> names;
  names.reserve(keys.size());
  for (const Key& key : keys) names.push_back(key.str());
  return names;
}

std::string suggest(std::string_view name, const std::vector<std::string>& known) {
  constexpr std::size_t kCompared = 200;  // Keeps the quadratic comparison quick on absurd names.
  const std::string* nearest = nullptr;
  std::size_t least = std::max<std::size_t>(name.size() / 3, 1) + 1;
  for (const std::string& candidate : known) {
    const std::size_t distance =
        edit_distance(name.substr(0, kCompared), std::string_view(candidate).substr(0, kCompared));
    if (distance < least) {
      least = distance;
      nearest = &candidate;
    }
  }
  if (nearest == nullptr) return "; known: " + list_names(known);
  if (*nearest == name) return "; in C++ the string \"a.b\" is one name, and {\"a\", \"b\"} is a nested key";
  return c10::str("; did you mean ", quote(*nearest), "?");
}

std::string plain_message(const std::exception& error) {
  const auto* torch_error = dynamic_cast<const c10::Error*>(&error);
  return torch_error != nullptr ? torch_error->what_without_backtrace() : error.what();
}

}  // namespace tensordict::detail
