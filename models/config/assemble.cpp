#include <tensordict/core/support/dtype.h>
#include <tensordict/core/support/message.h>
#include <tensordict/models/config/builder.h>
#include <tensordict/models/config/document.h>
#include <tensordict/models/config/memory_guard.h>
#include <tensordict/models/config/node.h>
#include <tensordict/models/train/checkpoint.h>

#include <spdlog/spdlog.h>

#include <algorithm>

namespace tensordict::detail {
namespace {

Spec read_spec(const Config& entry) {
  if (ConfigAccess::node(entry).sort != ConfigNode::Sort::Mapping)
    entry.fail("expected a mapping such as {shape: [4]}");
  Spec spec{.shape = entry.get<std::vector<int64_t>>("shape"), .classes = entry.get_count("classes", 0)};
  spec.dtype = entry.get("dtype", spec.classes > 0 ? at::kLong : at::kFloat);
  if (std::ranges::any_of(spec.shape, [](int64_t size) { return size < 0; })) {
    entry.fail("shape", "a size cannot be negative; leave the batch out, and give a sequence its greatest length");
  }
  check_all_read(entry);
  return spec;
}

Specs read_inputs(const Config& inputs) {
  Specs specs;
  for (const std::string& name : inputs.fields()) {
    const Config entry = inputs.child(name);
    try {
      const Key key = Key::from_dotted(name);
      for (const auto& other : specs) {
        if (key.starts_with(other.first) || other.first.starts_with(key)) {
          entry.fail("this input and " + quote_key(other.first) + " cannot lie one inside the other");
        }
      }
      specs[key] = read_spec(entry);
    } catch (...) {
      rethrow_at(entry);
    }
  }
  return specs;
}

/// What the data gives, once the declared inputs are found to agree with it.
Specs reconcile(const Specs& declared, Specs given, const Config& inputs) {
  for (const auto& [key, spec] : declared) {
    const auto found = given.find(key);
    if (found == given.end()) {
      inputs.fail(key.str(), "the data has no such entry" + suggest(key.str(), dotted_names(given)));
    }
    Spec& actual = found->second;
    if (spec.shape != actual.shape || spec.dtype != actual.dtype) {
      inputs.fail(key.str(),
                  c10::str("is ", at::IntArrayRef(spec.shape), " ", dtype_name(spec.dtype), ", but the data has ",
                           at::IntArrayRef(actual.shape), " ", dtype_name(actual.dtype)));
    }
    if (spec.classes != 0 && spec.classes < actual.classes) {
      inputs.fail(key.str(), c10::str("has ", spec.classes, " classes, but the data has ", actual.classes));
    }
    actual.classes = std::max(actual.classes, spec.classes);
  }
  return given;
}

std::shared_ptr<DataSource> open_data(const Config& section, const Registry& registry) {
  const auto& factories = RegistryAccess::data(registry);
  const auto type = section.get<std::string>("type");
  const auto found = factories.find(type);
  if (found == factories.end())
    section.fail("type", "unknown type " + quote(type) + suggest(type, type_names(factories)));
  std::shared_ptr<DataSource> data;
  try {
    data = found->second(section);
  } catch (...) {
    rethrow_at(section);
  }
  if (data == nullptr) section.fail("the factory of " + quote(type) + " returned no data source");
  check_all_read(section);
  return data;
}

/// An actor's `action` beside the data's is a slip as often as a fresh `value` beside a recorded one is meant.
Keys replaced_for_loss(const Assembly& made) {
  const Keys& read = made.model->in_keys();
  Keys replaced;
  for (const Key& key : made.loss->in_keys()) {
    const bool written = std::ranges::count(made.model->out_keys(), key) > 0;
    if (written && made.inputs.contains(key) && std::ranges::count(read, key) == 0) replaced.push_back(key);
  }
  return replaced;
}

ConfigNode scalar(std::string name, std::string text) {
  return {.sort = ConfigNode::Sort::Scalar, .text = std::move(text), .name = std::move(name)};
}

}  // namespace

Assembly assemble(const Config& root, const Registry& registry, Purpose purpose) {
  for (const std::string& name : config_sections()) root.has(name);
  check_fields_read(ConfigAccess::node(root));
  const Config model = root.child("model");
  const bool declared = root.has("inputs");
  const bool training = purpose == Purpose::Training;
  const bool checking = purpose == Purpose::Checking;
  if (!training && !declared && !root.has("data")) {
    root.fail("the config needs an \"inputs\" section, such as inputs: {obs: {shape: [4]}}, or a \"data\" section");
  }
  if (training) root.child("loss");  // Before the data is opened, which can take a while.

  const MemoryGuard guard;
  Assembly made;
  if (declared) made.inputs = read_inputs(root.section("inputs"));
  if (training || !declared || (checking && root.has("data"))) {
    try {
      made.data = open_data(root.child("data"), registry);
      made.inputs = reconcile(made.inputs, made.data->specs(), root.section("inputs"));
    } catch (const BlankFieldError& error) {
      if (!checking || !declared) throw;
      made.left_out = error.what();
    }
  }
  Builder builder(registry, made.inputs);
  made.model = builder.build(model, false);
  made.outputs = builder.specs();
  if (training || (checking && root.has("loss") && made.left_out.empty())) {
    made.loss = builder.build(root.child("loss"), true);
    for (const Key& key : replaced_for_loss(made)) {
      spdlog::warn(
          "The model replaces the data's {} before the loss reads it. If that is the target, rename the "
          "model's in out_keys.",
          quote_key(key));
    }
  }
  made.steps = builder.steps();
  return made;
}

std::string resolved_yaml(const Config& root, const Specs& inputs) {
  ConfigNode section{.sort = ConfigNode::Sort::Mapping, .name = "inputs"};
  for (const auto& [key, spec] : inputs) {
    ConfigNode shape{.sort = ConfigNode::Sort::List, .name = "shape"};
    for (const int64_t size : spec.shape) shape.children.push_back(scalar({}, std::to_string(size)));
    ConfigNode entry{.sort = ConfigNode::Sort::Mapping,
                     .children = {shape, scalar("dtype", dtype_name(spec.dtype))},
                     .name = key.str()};
    if (spec.classes > 0) entry.children.push_back(scalar("classes", std::to_string(spec.classes)));
    section.children.push_back(std::move(entry));
  }
  ConfigNode copy = ConfigAccess::node(root);
  std::erase_if(copy.children, [](const ConfigNode& child) { return child.name == "inputs"; });
  copy.children.insert(copy.children.begin(), std::move(section));
  return write_yaml(copy);
}

std::filesystem::path config_file(const std::filesystem::path& config_or_run) {
  std::error_code ignored;
  if (!std::filesystem::is_directory(config_or_run, ignored)) return config_or_run;
  std::filesystem::path file = config_or_run / kRunConfig;
  if (!std::filesystem::exists(file, ignored)) {
    fail<ConfigError>(config_or_run.string(), " is a folder without ", kRunConfig, "; give a config or a run folder");
  }
  return file;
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
