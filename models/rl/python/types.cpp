// Python's environments as configs name them.

#include <tensordict/core/io/json.h>
#include <tensordict/core/support/message.h>
#include <tensordict/models/config/node.h>
#include <tensordict/models/rl/python/types.h>

#include <algorithm>
#include <charconv>

namespace tensordict::detail {
namespace {

Fields python_fields(rl::PythonOptions& o) {
  constexpr double kMostInstances = 1 << 20;
  constexpr double kMostWorkers = 1024;
  return {
      Field("id", o.id, "A registered name, such as `CartPole-v1`. `module:` in front imports that module first.")
          .otherwise("none"),
      Field("make", o.make, "In place of `id`: `module:name` of a class or a function that makes one instance.")
          .otherwise("none"),
      Field("args", "The keyword arguments of either."),
      Field("folder", o.folder, "Where modules are looked for first.").otherwise("the config's").may_change(),
      Field("python", o.python, "The interpreter.").otherwise("`python` or `python3` on the PATH").may_change(),
      Field("count", o.count, "How many instances act at once.").within(1, kMostInstances),
      Field("workers", o.workers, "How many processes share them.").within(1, kMostWorkers).may_change(),
      Field("max_steps", o.max_steps, "The time limit of an episode; 0 for none. It replaces Gymnasium's for an `id`.")
          .at_least(0)
          .otherwise("the environment's own"),
      Field("timeout", o.timeout, "After so many seconds in one call, an instance has hung; 0 for no limit.")
          .at_least(0)
          .may_change(),
      Field("action_bound", o.action_bound, "How far an action reaches where its Box has no bound.").above(0)};
}

/// A scalar without quotes as Python's `json` reads it: a number, a bool or None if it is spelled as one, or else a
/// text.
std::string bare_json(const std::string& text) {
  static const std::map<std::string, std::string> kWords{
      {"true", "true"},       {"True", "true"},   {"TRUE", "true"},     {"false", "false"},
      {"False", "false"},     {"FALSE", "false"}, {".inf", "Infinity"}, {"+.inf", "Infinity"},
      {"-.inf", "-Infinity"}, {".nan", "NaN"},    {"None", "null"}};
  if (const auto word = kWords.find(text); word != kWords.end()) return word->second;
  const std::string sign = text.starts_with('-') ? "-" : "";
  const std::string digits = text.substr(text.find_first_of("+-") == 0 ? 1 : 0);
  const auto is_digit = [](char letter) { return letter >= '0' && letter <= '9'; };
  const bool begins_as_number = !digits.empty() && (is_digit(digits[0]) || digits[0] == '.');
  if (!begins_as_number || (digits[0] == '0' && is_digit(digits[1]))) return dump_json(text);
  if (std::ranges::all_of(digits, is_digit)) return sign + digits;
  double number = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), number);
  return error == std::errc() && end == digits.data() + digits.size() ? sign + dump_json(number) : dump_json(text);
}

std::string json_of(const Config& value) {
  const ConfigNode& node = ConfigAccess::node(value);
  if (node.sort == ConfigNode::Sort::Null) return "null";
  if (node.sort == ConfigNode::Sort::Scalar) return node.quoted ? dump_json(node.text) : bare_json(node.text);
  if (node.sort == ConfigNode::Sort::List) {
    std::vector<std::string> elements;
    for (const Config& element : value.elements()) elements.push_back(json_of(element));
    return "[" + c10::Join(",", elements) + "]";
  }
  ObjectWriter object;
  for (const std::string& name : value.fields()) {
    object.add_text(name, value.has(name) ? json_of(value.child(name)) : "null");
  }
  return object.text();
}

/// A path as it holds from any working directory. Links stay, since a virtual environment's Python is one.
std::string settle_path(const Config& config, const char* field, const std::filesystem::path& path) {
  return ConfigAccess::node(config).settled[field] = std::filesystem::absolute(path / "").parent_path();
}

rl::PythonOptions read_python_options(const Config& config) {
  rl::PythonOptions options = read_fields(config, python_fields);
  options.args = json_of(config.section("args"));
  if (options.python.find('/') != std::string::npos) {
    options.python = settle_path(config, "python", path_in(ConfigAccess::node(config.child("python"))));
  }
  const ConfigNode* root = &ConfigAccess::node(config);
  while (root->parent != nullptr) root = root->parent;
  const std::filesystem::path folder =
      config.has("folder") ? path_in(ConfigAccess::node(config.child("folder"))) : root->place.source->folder;
  options.folder = settle_path(config, "folder", std::filesystem::weakly_canonical(folder.empty() ? "." : folder));
  return options;
}

}  // namespace

void check_python_options(const rl::PythonOptions& options) {
  check_fields("env", python_fields, options);
  if (options.id.empty() == options.make.empty()) {
    throw OptionError("env", options.id.empty() ? "id" : "make",
                      "give either an id, such as CartPole-v1, or make, such as my_module:make_env");
  }
  const std::string module = options.make.substr(0, options.make.find(':'));
  if (options.id.empty() &&
      (module.empty() || module == options.make || module.find('/') != std::string::npos || module.ends_with(".py"))) {
    throw OptionError("env", "make",
                      c10::str("expected module:name, such as my_module:make_env for my_module.py in `folder`, got ",
                               quote(options.make)));
  }
}

void register_python_environments(Registry& registry) {
  const TypeInfo info{
      "An environment of [Gymnasium, or a parallel one of PettingZoo](gymnasium.md), stepped by Python.",
      python_fields};
  registry.add<rl::Environment>(
      "gymnasium", [](const Config& config) { return rl::make_gymnasium(read_python_options(config)); }, info);
  registry.add<rl::Environment>(
      "pettingzoo", [](const Config& config) { return rl::make_pettingzoo(read_python_options(config)); }, info);
}

}  // namespace tensordict::detail
