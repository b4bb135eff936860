#include <tensordict/core/support/memory.h>
#include <tensordict/core/support/message.h>
#include <tensordict/models/config/document.h>
#include <tensordict/models/config/field_access.h>
#include <tensordict/models/config/pipeline/builder.h>
#include <tensordict/nn/sequential.h>
#include <tensordict/nn/support/scopes.h>

#include <algorithm>
#include <ranges>

namespace tensordict::detail {
namespace {

/// Two rows show up a module that squeezes or broadcasts the batch; long sequences get one, to stay quick.
int64_t trial_rows(const Entries& inputs) {
  constexpr int64_t kLong = 256;
  const auto is_long = [](const auto& entry) { return !entry.second.shape.empty() && entry.second.shape[0] >= kLong; };
  return std::ranges::any_of(inputs, is_long) ? 1 : 2;
}

/// Runs the module on zeros and true masks, and enters what it writes in `specs`.
void follow(const ModulePtr& module, Specs& specs) {
  const Entries inputs = inputs_of(*module, specs);
  const int64_t rows = trial_rows(inputs);
  TensorDict td({}, {rows});
  for (const auto& [key, spec] : inputs) {
    std::vector<int64_t> sizes{rows};
    sizes.insert(sizes.end(), spec.shape.begin(), spec.shape.end());
    // A mask that allows nothing would be refused.
    td.set(key, at::full(sizes, spec.dtype == at::kBool ? 1 : 0, spec.dtype));
  }
  const TensorDict given = td.copy();
  const KeepRandomState random_state;
  const Evaluating evaluating(*module);
  const LenientDistributions lenient;
  module->forward(td);
  for (const Key& out : module->out_keys()) {
    std::erase_if(specs,
                  [&](const auto& entry) { return entry.first.starts_with(out) || out.starts_with(entry.first); });
    for (const Key& key : td.keys(Scope::Tensors)) {
      if (!key.starts_with(out)) continue;
      const at::Tensor tensor = td.get(key);
      specs[key] = {tensor.sizes().slice(1).vec(), tensor.scalar_type()};
      // What is only passed on keeps its classes.
      for (const auto& [from, spec] : inputs) {
        if (given.get(from).is_same(tensor)) specs[key].classes = spec.classes;
      }
    }
  }
}

bool only_runs(const TensorDictModule& module, const std::vector<ModulePtr>& inner) {
  const auto* sequence = dynamic_cast<const SequentialTensorDict*>(&module);
  return sequence != nullptr && std::ranges::equal(sequence->steps(), inner, {}, &SequentialTensorDict::Step::module);
}

void check_loss(const BuiltStep& step, const Config& section) {
  if (step.outputs.empty()) section.fail("a loss must write one number for each row, and this one has no out_keys");
  const auto& [key, spec] = step.outputs.front();
  if (!spec.shape.empty() || !at::isFloatingType(spec.dtype)) {
    section.fail(c10::str("a loss must write one floating-point number for each row, and ", quote_key(key), " has ",
                          describe(spec), " for each"));
  }
}

}  // namespace

ModulePtr Builder::build(const Config& section, Role role, const std::string& place) {
  const std::string path = ConfigAccess::node(section).path();
  const auto name = section.get<std::string>("name", place.empty() ? path.substr(path.rfind('.') + 1) : place);
  if (name.empty() || name.find('.') != std::string::npos) section.fail("name", "a name is one word, without dots");
  return role == Role::Module && section.has("repeat") ? build_repeated(section, name) : build_one(section, name, role);
}

Role Builder::role_of(const Config& section, Role preferred) const {
  const auto type = section.get<std::string>("type");
  const bool is_loss = knows(Role::Loss, type);
  if (is_loss == knows(Role::Module, type)) return preferred;
  return is_loss ? Role::Loss : Role::Module;
}

ModulePtr Builder::build_repeated(const Config& section, const std::string& name) {
  int64_t count = 1;
  read_fields(section, {Field("repeat", count, "").within(1, kMaxDepth)});
  const Specs before = specs_;
  const std::size_t index = begin_step(section, name, false);
  try {
    std::vector<SequentialTensorDict::Step> copies;
    for (int64_t i = 0; i < count; ++i) {
      copies.emplace_back(build_one(section, std::to_string(i), Role::Module));
      if (i != 1) continue;
      // What the second copy does not share with the first is what each further one costs.
      const auto first = copies[0].module->parameters();
      double bytes = 0;
      for (const at::Tensor& weight : copies[1].module->parameters()) {
        const bool shared = std::ranges::any_of(first, [&](const at::Tensor& other) { return other.is_same(weight); });
        bytes += shared ? 0 : static_cast<double>(weight.nbytes());
      }
      check_memory(bytes * static_cast<double>(count - 2));
    }
    steps_[index].is_sequence = steps_[index].is_repeat = true;
    end_step(index, std::make_shared<SequentialTensorDict>(std::move(copies)), before);
  } catch (...) {
    rethrow_at(section.child("repeat"));
  }
  return steps_[index].module;
}

ModulePtr Builder::build_one(const Config& section, const std::string& name, Role role) {
  const bool is_loss = role == Role::Loss;
  const Registry::ModuleFactory& factory = factory_for(section, role);
  const std::size_t index = begin_step(section, name, is_loss);
  const std::string type = steps_[index].type;
  const auto state = std::make_shared<StepState>(StepState{this, role, specs_});
  ModulePtr module;
  try {
    module = factory(ModuleConfig(section, state));
  } catch (...) {
    rethrow_at(section, type + ": ");
  }
  if (module == nullptr) section.fail("the factory of " + quote(type) + " returned no module");
  check_all_read(section);

  if (type == "shared" && section.has("module")) steps_[index].type += " " + section.get<std::string>("module");
  steps_[index].is_sequence = only_runs(*module, state->inner);
  if (!steps_[index].is_sequence) {
    specs_ = state->before;
    for (const Key& key : module->in_keys()) require(key, section);
    try {
      follow(module, specs_);
    } catch (...) {
      std::vector<std::string> given;
      for (const auto& [key, spec] : inputs_of(*module, state->before))
        given.push_back(key.str() + " " + describe(spec));
      rethrow_at(section, type + " cannot run on " + list_names(given) + ": ");
    }
  }
  end_step(index, module, state->before);
  if (is_loss) check_loss(steps_[index], section);
  return module;
}

bool Builder::knows(Role role, const std::string& type) const {
  return RegistryAccess::find(*registry_, RegistryAccess::kind_of(role), type) != nullptr;
}

const Registry::ModuleFactory& Builder::factory_for(const Config& section, Role role) const {
  const std::type_index kind = RegistryAccess::kind_of(role);
  const auto type = section.get<std::string>("type");
  if (const auto* found = RegistryAccess::find(*registry_, kind, type)) {
    ConfigAccess::node(section).may_change = FieldAccess::changeable(found->info.fields);
    return std::any_cast<const Registry::ModuleFactory&>(found->factory);
  }
  const std::vector<std::string> types = RegistryAccess::types(*registry_, kind);
  if (knows(Role::Module, type))
    section.fail("type", quote(type) + " is a module, not a loss; the losses are " + list_names(types));
  if (knows(Role::Loss, type)) section.fail("type", quote(type) + " is a loss, which belongs in the loss section");
  section.fail("type", "unknown type " + quote(type) + suggest(type, types));
}

std::size_t Builder::begin_step(const Config& section, const std::string& name, bool is_loss) {
  if (steps_.size() >= kMaxModules)
    section.fail("the config makes more than " + std::to_string(kMaxModules) + " modules");
  steps_.push_back({name, section.get<std::string>("type"),
                    open_.empty() ? name : steps_[open_.back()].path + "." + name, static_cast<int>(open_.size()),
                    is_loss});
  return open_.emplace_back(steps_.size() - 1);
}

void Builder::end_step(std::size_t index, const ModulePtr& module, const Specs& before) {
  BuiltStep& step = steps_[index];
  step.module = module;
  step.inputs = inputs_of(*module, before);
  step.outputs = entries_at(specs_, module->out_keys());
  // Each term is a step of its own.
  if (step.is_loss) std::erase_if(step.outputs, [](const auto& entry) { return entry.first.starts_with(kLossTerms); });
  finished_.push_back(index);
  open_.pop_back();
}

ModulePtr Builder::find(const Config& reference) const {
  const auto name = reference.as<std::string>();
  std::vector<std::string> known;
  for (const std::size_t index : std::views::reverse(finished_)) {
    const BuiltStep& step = steps_[index];
    if (step.path == name || step.path.ends_with("." + name)) return step.module;
    if (step.name.find_first_not_of("0123456789") != std::string::npos) known.push_back(step.name);
  }
  reference.fail("no module before this one is named " + quote(name) + suggest(name, known));
}

void Builder::require(const Key& key, const Config& where) const {
  if (!entries_at(specs_, {key}).empty()) return;
  const bool is_sent = key.size() > 1 && (key[0] == "children" || key[0] == "parent");
  where.fail("no input or earlier module produces " + quote_key(key) +
             (is_sent ? "; if a fold sends it to its cell, give its shape in zeros" : "") +
             suggest(key.str(), dotted_names(specs_)));
}

std::string logged_name(const Config& section, const TensorDictModule& module) {
  const std::string key = module.out_keys().at(0).str();
  return section.get<std::string>("name", key == "loss" ? section.get<std::string>("type") : key);
}

std::string unused_name(const std::string& name, const std::vector<std::string>& taken) {
  std::string unused = name;
  for (int number = 2; std::ranges::count(taken, unused) > 0; ++number) unused = name + "_" + std::to_string(number);
  return unused;
}

}  // namespace tensordict::detail
