// The combinations of a sweep, and its folder.

#include <tensordict/core/io/json.h>
#include <tensordict/core/support/text.h>
#include <tensordict/models/config/support/paths.h>
#include <tensordict/models/runs.h>
#include <tensordict/models/train/run/folder.h>

#include <algorithm>
#include <cctype>
#include <set>

namespace tensordict {
namespace detail {
namespace {

namespace fs = std::filesystem;
using Overrides = std::vector<std::string>;

constexpr std::string_view kSweepList = "sweep.json";
constexpr std::size_t kMostCombinations = 10'000;

/// Where the value that starts at `first` ends. As in an override, only one that starts as YAML's do is read as such.
std::size_t end_of_value(const std::string& text, std::size_t first) {
  if (text.find_first_of("[{\"'", first) != first) return std::min(text.find(',', first), text.size());
  int depth = 0;
  char open_quote = 0;
  for (std::size_t i = first; i < text.size(); ++i) {
    const char letter = text[i];
    if (open_quote != 0) {
      if (letter == open_quote) open_quote = 0;
      if (letter == '\\' && open_quote == '"') ++i;
    } else if (letter == '"' || letter == '\'') {
      if (std::string_view("=[{,:' ").find(text[i - 1]) != std::string_view::npos) open_quote = letter;
    } else if (letter == ',' && depth == 0) {
      return i;
    } else {
      depth += letter == '[' || letter == '{' ? 1 : letter == ']' || letter == '}' ? -1 : 0;
    }
  }
  if (depth != 0 || open_quote != 0) fail<ConfigError>(text, ": a bracket or a quote has no partner");
  return text.size();
}

std::string key_of_override(const std::string& text) { return text.substr(0, text.find('=')); }

std::vector<Overrides> all_combinations(const std::vector<std::string>& fields) {
  std::vector<Overrides> combinations(1);
  std::set<std::string> keys;
  for (const std::string& field : fields) {
    const Overrides values = split_override(field);
    if (!keys.insert(key_of_override(field)).second) {
      fail<ConfigError>(key_of_override(field), " is given twice; part its values by commas");
    }
    if (combinations.size() * values.size() > kMostCombinations) {
      fail<ConfigError>("a sweep has at most ", kMostCombinations, " combinations");
    }
    for (const Overrides& earlier : std::exchange(combinations, {})) {
      for (const std::string& value : values) combinations.emplace_back(earlier).push_back(value);
    }
  }
  return combinations;
}

/// What a combination is known by, in whatever order the fields come.
Overrides identity_of(Overrides overrides) {
  for (std::string& one : overrides) one = repair_utf8(one);
  std::ranges::sort(overrides);
  return overrides;
}

/// Short, and made of what every shell and file system takes.
std::string folder_name_for(const Overrides& overrides) {
  constexpr std::size_t kLongest = 100;
  std::string name = overrides.empty() ? "default" : c10::Join(",", overrides).substr(0, kLongest);
  for (char& letter : name) {
    const bool is_plain = letter > 0 && letter < 127 && std::isalnum(letter) != 0;
    if (!is_plain && std::string_view("=,.+-").find(letter) == std::string_view::npos) letter = '_';
  }
  return name[0] == '.' || name[0] == '-' ? "_" + name : name;
}

std::vector<Combination> read_sweep(const fs::path& folder) {
  const fs::path file = folder / kSweepList;
  std::vector<Combination> listed;
  if (!is_there(file)) return listed;
  try {
    const Json list = Json::parse(read_file(file, kMaxHeaderBytes));
    if (list.at("version") != 1) fail<IoError>(file.string(), " is of a later version; update this program");
    for (const Json& entry : list.at("combinations")) {
      const auto name = entry.at("folder").get<std::string>();
      if (name.empty() || name[0] == '.' || name.find('/') != std::string::npos) {
        fail<IoError>(file.string(), " is damaged: ", quote(name), " is no folder's name");
      }
      listed.push_back({entry.at("overrides").get<Overrides>(), folder / name});
    }
  } catch (const Json::exception& error) {
    fail<IoError>(file.string(), " is damaged: ", error.what());
  }
  return listed;
}

void check_is_sweep(const fs::path& folder) {
  if (!is_there(folder)) return;
  if (!fs::is_directory(folder)) fail<IoError>(folder.string(), " is a file; choose another folder with --out");
  if (is_there(folder / kSweepList)) return;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    // A kill during the first write can leave a hidden one.
    if (entry.path().filename().string().starts_with(c10::str('.', kSweepList, '.'))) continue;
    fail<IoError>(folder.string(), " holds other files than a sweep's; choose another folder with --out");
  }
}

/// The combinations of `fields`. Those that are not `listed` yet are added there.
std::vector<Combination> place_combinations(const fs::path& folder, const std::vector<std::string>& fields,
                                            std::vector<Combination>& listed) {
  const std::vector<Overrides> wanted = all_combinations(fields);
  std::map<Overrides, fs::path> places;
  std::set<std::string> taken;  // in lower case, as some file systems ignore it
  for (const Combination& one : listed) {
    places.emplace(identity_of(one.overrides), one.folder);
    taken.insert(ascii_lower(one.folder.filename().string()));
  }
  for (const Overrides& overrides : wanted) places.try_emplace(identity_of(overrides));
  std::map<std::string, std::size_t> uses;
  for (const auto& place : places) {
    for (const std::string& one : place.first) ++uses[one];
  }

  std::vector<Combination> combinations;
  for (const Overrides& overrides : wanted) {
    fs::path& place = places.at(identity_of(overrides));
    if (place.empty()) {
      Overrides telling = overrides;
      std::erase_if(telling, [&](const std::string& one) { return uses[repair_utf8(one)] == places.size(); });
      const std::string stem = folder_name_for(telling.empty() ? overrides : telling);
      std::string name = stem;
      for (int number = 2; !taken.insert(ascii_lower(name)).second || is_there(folder / name); ++number) {
        name = c10::str(stem, '~', number);
      }
      listed.push_back({identity_of(overrides), place = folder / name});
    }
    combinations.push_back({overrides, place});
  }
  return combinations;
}

}  // namespace
}  // namespace detail

std::vector<std::string> split_override(const std::string& text) {
  using namespace detail;
  const std::size_t equals = text.find('=');
  if (equals == std::string::npos) fail<ConfigError>("expected path=a,b,c such as optimizer.lr=0.1,0.01, got ", text);
  Overrides overrides;
  for (std::size_t end = equals; end < text.size();) {
    const std::size_t first = std::min(text.find_first_not_of(' ', end + 1), text.size());
    end = end_of_value(text, first);
    if (end == first) fail<ConfigError>(text, ": a value is empty; write null to leave the field out");
    std::string one = text.substr(0, equals + 1) + text.substr(first, end - first);
    if (std::ranges::count(overrides, one) > 0) fail<ConfigError>(one, " is given twice");
    overrides.push_back(std::move(one));
  }
  return overrides;
}

std::vector<Combination> plan_sweep(const std::filesystem::path& folder, const std::vector<std::string>& fields) {
  detail::check_is_sweep(folder);
  std::vector<Combination> listed = detail::read_sweep(folder);
  return detail::place_combinations(folder, fields, listed);
}

std::vector<Combination> begin_sweep(const std::filesystem::path& folder, const std::vector<std::string>& fields) {
  using namespace detail;
  const auto make = [](const fs::path& path) {
    if (std::error_code error; !fs::create_directories(path, error) && error) fail_on("write", path, error.value());
  };
  plan_sweep(folder, fields);
  make(folder);
  const ReplacementLock lock(folder);  // against another sweep that adds its values now
  std::vector<Combination> listed = read_sweep(folder);
  std::vector<Combination> combinations = place_combinations(folder, fields, listed);
  Json entries = Json::array();
  for (const Combination& one : listed) {
    entries.push_back({{"folder", one.folder.filename().string()}, {"overrides", one.overrides}});
  }
  write_file(folder / kSweepList, Json{{"version", 1}, {"combinations", entries}}.dump(2) + '\n');
  for (const Combination& one : combinations) make(one.folder);
  return combinations;
}

std::vector<std::filesystem::path> find_runs(const std::filesystem::path& folder) {
  using namespace detail;
  if (std::error_code ignored; !fs::exists(folder / kSweepList, ignored)) return {folder};
  std::vector<fs::path> runs;
  for (const Combination& one : read_sweep(folder)) {
    std::set<std::pair<std::size_t, fs::path>> seeds;  // 9 comes before 10
    std::error_code ignored;
    for (const fs::directory_entry& entry : fs::directory_iterator(one.folder, ignored)) {
      if (entry.is_directory() && RunFolder::holds_run(entry))
        seeds.emplace(entry.path().native().size(), entry.path());
    }
    for (const auto& seed : seeds) runs.push_back(seed.second);
  }
  return runs;
}

}  // namespace tensordict
