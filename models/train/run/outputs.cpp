#include <tensordict/core/io/files.h>
#include <tensordict/core/support/message.h>
#include <tensordict/core/support/text.h>
#include <tensordict/models/config/node.h>
#include <tensordict/models/model/weights/origin.h>
#include <tensordict/models/runs.h>
#include <tensordict/models/train/run/folder.h>

#include <set>

namespace tensordict {
namespace detail {
namespace {

namespace fs = std::filesystem;

/// Without links and dots, even if its end is not there yet.
fs::path real_path(const fs::path& path) {
  constexpr int kMostLinks = 40;
  std::error_code error;
  fs::path real = fs::weakly_canonical(fs::absolute(path), error);
  // What is left is a link to nothing, or one behind a folder that is not there: "new/../link".
  for (int i = 0; i < kMostLinks && fs::is_symlink(real, error); ++i) {
    real = fs::weakly_canonical(real.parent_path() / fs::read_symlink(real, error), error);
  }
  real = fs::weakly_canonical(real, error);
  return real.has_filename() ? real : real.parent_path();
}

/// Whether `path` is `folder`, or is in it at any depth.
bool lies_in(const fs::path& path, const fs::path& folder) {
  return !folder.empty() && std::ranges::mismatch(folder, path).in1 == folder.end();
}

/// Follows what a command reads to all that belongs to it.
class OutputGuard {
 public:
  explicit OutputGuard(const fs::path& output) : shown_(output.string()), output_(real_path(output)) {}

  void check_runs() const {
    const std::string name = ascii_lower(output_.filename().string());
    if (RunFolder::keeps_file(name) && RunFolder::holds_run(output_.parent_path())) {
      refuse(output_, ", which belongs to a run");
    }
  }

  /// `role` ends the message.
  void check_source(const fs::path& given, const std::string& role, const std::vector<std::string>& overrides = {}) {
    std::error_code error;
    if (given.empty() || !fs::exists(given, error)) return;
    const fs::path source = real_path(given);
    check_file(given, role);
    if (!seen_.insert(source).second) return;
    const auto has = [&](const char* file) { return fs::exists(source / file, error); };
    if (has("meta.json") && lies_in(output_, source) && fs::exists(output_, error)) refuse(output_, role);
    // A model's folder may also hold earlier outputs, which are of other types.
    if (has("meta.json") || has("config.json") || has("tokenizer.json") || has("vocab.json") || has(kRunCheckpoint)) {
      for (fs::directory_iterator entry(source, error); entry != fs::directory_iterator(); entry.increment(error)) {
        if (is_part(entry->path(), has(kRunCheckpoint))) check_file(entry->path(), role);
      }
      if (has("config.json") && output_ == source / "model.safetensors") refuse(output_, role);
    }
    if (source.extension() == ".xml") check_includes(given, given.parent_path(), role);
    check_config(given, {});
    if (!overrides.empty()) check_config(given, overrides);
  }

 private:
  [[noreturn]] void refuse(const fs::path& lost, const std::string& role) const {
    fail<IoError>("writing ", shown_, " would replace ", lost.string(), role, "; choose another path");
  }

  void check_file(const fs::path& file, const std::string& role) const {
    std::error_code ignored;
    if (fs::equivalent(output_, file, ignored) || lies_in(real_path(file), output_)) refuse(file, role);
  }

  static bool is_part(const fs::path& file, bool of_run) {
    if (of_run) return RunFolder::keeps_file(file.filename().string());
    static const std::set<fs::path> kEndings{".json", ".safetensors", ".txt", ".jinja", ".model", ".memmap"};
    return kEndings.contains(file.extension());
  }

  void check_config(const fs::path& source, const std::vector<std::string>& overrides) {
    // Reading would use up a pipe, and data can be large.
    static const std::set<fs::path> kData{".csv", ".tsv", ".txt", ".npy", ".xml"};
    if (std::error_code ignored; fs::is_other(source, ignored) || kData.contains(source.extension())) return;
    std::optional<Config> root;
    try {
      const Origin origin(source);
      if (origin.sort() != Origin::Sort::Pretrained || !overrides.empty()) root = origin.config(overrides);
    } catch (const Error&) {
      return;  // It is no config, or whoever opens it will say what is wrong.
    }
    if (root) check_named(ConfigAccess::node(*root), source);
  }

  /// Only a type knows which of its fields are paths, and the command need not build it. So any text that looks like
  /// one counts.
  void check_named(const ConfigNode& node, const fs::path& source) {
    for (const ConfigNode& child : node.children) check_named(child, source);
    if (node.sort != ConfigNode::Sort::Scalar || node.text.empty()) return;
    const bool is_path = node.name.ends_with("path") || node.name == "init" || node.name == "tokenizer";
    std::error_code ignored;
    if (is_path || node.text.find('/') != std::string::npos || fs::is_regular_file(path_in(node), ignored)) {
      check_source(path_in(node), c10::str(", which is ", node.path(), " of ", source.string()));
    }
  }

  /// The `file` attributes of a MuJoCo model, which are relative to its main file or to the one that has them.
  void check_includes(const fs::path& model, const fs::path& main_folder, const std::string& role) {
    std::error_code ignored;
    if (!fs::is_regular_file(model, ignored)) return;
    const std::shared_ptr<Mapping> mapping = Mapping::of_file(model, false);
    const std::string_view text = mapping->text();
    for (std::size_t at = text.find("file"); at != std::string_view::npos; at = text.find("file", at + 1)) {
      const std::size_t open = text.find_first_not_of(" \t\r\n=", at + 4);
      if (open == std::string_view::npos || (text[open] != '"' && text[open] != '\'')) continue;
      const fs::path name = text.substr(open + 1, text.find(text[open], open + 1) - open - 1);
      for (const fs::path& file : {main_folder / name, model.parent_path() / name}) {
        if (!fs::is_regular_file(file, ignored)) continue;
        check_file(file, role);
        if (file.extension() == ".xml" && seen_.insert(real_path(file)).second) check_includes(file, main_folder, role);
      }
    }
  }

  std::string shown_;
  fs::path output_;
  std::set<fs::path> seen_;
};

}  // namespace
}  // namespace detail

void check_output(const std::filesystem::path& output, const std::vector<std::filesystem::path>& sources,
                  const std::vector<std::string>& overrides) {
  if (output.empty()) return;
  detail::OutputGuard guard(output);
  for (const std::filesystem::path& source : sources) guard.check_source(source, ", which is being read", overrides);
  guard.check_runs();
}

}  // namespace tensordict
