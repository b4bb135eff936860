#include <tensordict/core/support/dtype.h>
#include <tensordict/core/support/message.h>
#include <tensordict/models/config/document.h>
#include <tensordict/models/config/node.h>
#include <tensordict/models/config/pipeline/rekeyed.h>
#include <tensordict/models/config/support/memory_guard.h>
#include <tensordict/models/data/all_rows.h>
#include <tensordict/models/data/stored.h>
#include <tensordict/models/recipe/assembler.h>

#include <ATen/CPUGeneratorImpl.h>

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

/// The sizes of `given`, or those of `trained` where they are greater.
Specs at_least(Specs given, const Specs& trained) {
  for (auto& [key, spec] : given) {
    const auto found = trained.find(key);
    if (found == trained.end() || found->second.shape.size() != spec.shape.size()) continue;
    spec.classes = std::max(spec.classes, found->second.classes);
    std::ranges::transform(spec.shape, found->second.shape, spec.shape.begin(), std::ranges::max);
  }
  return given;
}

ConfigNode scalar(std::string name, std::string text) {
  return {.sort = ConfigNode::Sort::Scalar, .text = std::move(text), .name = std::move(name)};
}

}  // namespace

Assembler::Assembler(Config root, const Registry& registry, AssemblerOptions options)
    : root_(std::move(root)), registry_(&registry), options_(std::move(options)) {
  if (!options_.warn) options_.warn = [](const std::string&) {};
  for (const std::string& name : config_sections()) root_.has(name);
  const ConfigNode* train = ConfigAccess::node(root_).find("train");
  if (train == nullptr || train->find("algorithm") == nullptr) check_fields_read(ConfigAccess::node(root_));
  root_.child("model");
  if (root_.has("inputs")) inputs_ = read_inputs(root_.section("inputs"));
  if (options_.trained_config.empty()) return;
  trained_inputs_ = read_inputs(parse_config(options_.trained_config, "the checkpoint").section("inputs"));
  if (options_.scoring && !inputs_ && !trained_inputs_.empty()) inputs_ = trained_inputs_;
}

const std::shared_ptr<DataSource>& Assembler::data() {
  if (data_) return data_;
  const MemoryGuard guard;
  DataConfig section{root_.child("data"), options_.all_held_out, options_.tokenizer, options_.warn,
                     !options_.scoring,   options_.schema,       registry_};
  section.accelerate = root_.section("train").get<bool>("accelerate", section.accelerate);
  std::shared_ptr<DataSource> opened = open_source(section, *registry_);
  if (auto* stored = dynamic_cast<StoredSource*>(opened.get()); stored != nullptr && inputs_) {
    stored->convert_to(*inputs_);
  }
  const bool inherits = opened->tokenizer() && !options_.scoring;
  // Inputs that only record what the trained model had are no limit.
  if (inherits && inputs_ == trained_inputs_) inputs_.reset();
  set_inputs(inherits ? at_least(opened->specs(), trained_inputs_) : opened->specs());
  return data_ = std::move(opened);
}

void Assembler::set_inputs(Specs given) {
  if (options_.scoring && inputs_) return;
  inputs_ = reconcile(inputs_.value_or(Specs()), std::move(given), root_.section("inputs"));
}

const Specs& Assembler::inputs() {
  if (!inputs_ && !root_.has("data")) {
    root_.fail("the config needs an \"inputs\" section, such as inputs: {obs: {shape: [4]}}, or a \"data\" section");
  }
  if (!inputs_) data();
  return *inputs_;
}

Builder& Assembler::builder() { return builder_ ? *builder_ : builder_.emplace(*registry_, inputs()); }

ModulePtr Assembler::model() {
  const MemoryGuard guard;
  if (model_ != nullptr) return model_;
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  Builder& first = builder();
  const at::Tensor random_state = generator.get_state();
  try {
    return model_ = first.build(root_.child("model"), Role::Module);
  } catch (const ConfigError&) {
    // Only now, since a model that takes the data as it is stored must get it so.
    if (!adapt_data()) throw;
  }
  generator.set_state(random_state);
  return model_ = builder_.emplace(*registry_, *inputs_).build(root_.child("model"), Role::Module);
}

bool Assembler::adapt_data() {
  auto* stored = dynamic_cast<StoredSource*>(data_.get());
  if (stored == nullptr) return false;
  const Specs before = std::exchange(*inputs_, stored->usual_specs(*inputs_));
  stored->convert_to(*inputs_);
  return before != *inputs_;
}

ModulePtr Assembler::loss() {
  model();
  const MemoryGuard guard;
  if (loss_ == nullptr) loss_ = builder().build(root_.child("loss"), Role::Loss);
  return loss_;
}

std::vector<ModulePtr> Assembler::metrics() {
  const Config train = root_.section("train");
  if (!train.has("metrics")) return {};
  model();
  has_metrics_ = true;
  std::vector<ModulePtr> metrics;
  const Specs visible = builder().specs();
  for (const Config& section : train.child("metrics").elements()) {
    const ModulePtr module = builder().build(section, builder().role_of(section, Role::Loss));
    builder().set_specs(visible);
    if (module->out_keys().empty()) section.fail("a metric must write a key");
    Keys names = module->out_keys();
    names[0] = Key::from_dotted(logged_name(section, *module));
    metrics.push_back(with_keys(module, module->in_keys(), names));
  }
  return metrics;
}

void Assembler::check_all_used() const {
  const ConfigNode& root = ConfigAccess::node(root_);
  check_fields_read(root);
  for (const ConfigNode& section : root.children) {
    if (std::ranges::count(config_sections(), section.name) > 0 || !root.was_asked(section.name)) continue;
    if (root_.has(section.name)) check_all_read(root_.child(section.name));
  }
  const auto check_used = [](const Config& holder, const char* field, bool used) {
    if (!used && holder.has(field)) holder.fail(field, "this algorithm does not use it; leave it out");
  };
  check_used(root_, "data", has_data());
  check_used(root_, "loss", loss_ != nullptr);
  check_used(root_.section("train"), "metrics", has_metrics_);
}

void Assembler::warn_of_lost_keys() {
  for (const std::string& message : find_overwritten(builder().steps())) options_.warn(message);
}

std::string Assembler::resolved_yaml() {
  ConfigNode section{.sort = ConfigNode::Sort::Mapping, .name = "inputs"};
  for (const auto& [key, spec] : inputs()) {
    ConfigNode shape{.sort = ConfigNode::Sort::List, .name = "shape"};
    for (const int64_t size : spec.shape) shape.children.push_back(scalar({}, std::to_string(size)));
    ConfigNode entry{.sort = ConfigNode::Sort::Mapping,
                     .children = {shape, scalar("dtype", dtype_name(spec.dtype))},
                     .name = key.str()};
    if (spec.classes > 0) entry.children.push_back(scalar("classes", std::to_string(spec.classes)));
    section.children.push_back(std::move(entry));
  }
  ConfigNode copy = builder().inference().filled_in(ConfigAccess::node(root_));
  std::erase_if(copy.children, [](const ConfigNode& child) { return child.name == "inputs"; });
  copy.children.insert(copy.children.begin(), std::move(section));
  return write_yaml(copy);
}

}  // namespace tensordict::detail
