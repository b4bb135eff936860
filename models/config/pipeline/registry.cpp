#include <tensordict/core/support/message.h>
#include <tensordict/models/config/document.h>
#include <tensordict/models/config/field_access.h>
#include <tensordict/models/config/pipeline/builder.h>
#include <tensordict/models/config/pipeline/wrapper.h>
#include <tensordict/models/registry.h>

namespace tensordict {

Keys ModuleConfig::in_keys() const {
  for (const Config& key : child("in_keys").elements()) state_->builder->require(key.as<Key>(), key);
  return *(state_->in_keys = get<Keys>("in_keys"));
}

Keys ModuleConfig::in_keys(const Keys& fallback) const {
  if (has("in_keys")) return in_keys();
  for (const Key& key : fallback) state_->builder->require(key, *this);
  return *(state_->in_keys = fallback);
}

Keys ModuleConfig::out_keys() const {
  return state_->role == detail::Role::Loss ? out_keys({"loss"}) : get<Keys>("out_keys");
}

Keys ModuleConfig::out_keys(const Keys& fallback) const { return get<Keys>("out_keys", fallback); }

const Spec& ModuleConfig::input(std::size_t position) const {
  const Keys keys = state_->in_keys ? *state_->in_keys : in_keys();
  if (position >= keys.size()) {
    fail("in_keys",
         c10::str("expected at least ", position + 1, position == 0 ? " key" : " keys", ", got ", keys.size()));
  }
  const Key& key = keys[position];
  if (const auto found = state_->before.find(key); found != state_->before.end()) return found->second;
  if (const Spec* spec = find_input(key)) return *spec;
  fail("in_keys", detail::quote_key(key) + " is a nested tensordict; name a tensor inside it");
}

int64_t ModuleConfig::input_width(std::size_t position, const std::string& field) const {
  const Spec& spec = input(position);
  const std::string name = detail::quote_key(state_->in_keys.value_or(Keys{}).at(position));
  if (spec.shape.empty()) fail("in_keys", name + " has shape [], so it has no width; give it shape [1]");
  const int64_t width = spec.shape.back();
  if (const auto given = get<int64_t>(field, width); given != width) {
    fail(field, c10::str("is ", given, ", but ", name, " has shape ", detail::describe(spec),
                         "; leave the field out and it is inferred"));
  }
  return width;
}

const Spec* ModuleConfig::find_input(const Key& key) const {
  const Specs& specs = state_->builder->specs();
  const auto found = specs.find(key);
  // A copy, since building a module inside this one replaces the builder's.
  return found == specs.end() ? nullptr : &state_->handed_out.emplace_back(found->second);
}

ModulePtr ModuleConfig::build(const Config& inner) const {
  ModulePtr module = state_->builder->build(inner, state_->role);
  state_->inner.push_back(module);
  return module;
}

std::type_index detail::RegistryAccess::kind_of(Role role) {
  struct ModuleKind {};
  struct LossKind {};
  return role == Role::Loss ? typeid(LossKind) : typeid(ModuleKind);
}

std::vector<std::string> detail::RegistryAccess::types(const Registry& registry, std::type_index kind) {
  std::vector<std::string> names;
  for (const auto& entry : registry.entries_) {
    if (entry.kind == kind) names.push_back(entry.type);
  }
  std::ranges::sort(names);
  return names;
}

void detail::add_wrapper(Registry& registry, std::type_index kind, KindWrapper wrapper) {
  registry.add<KindWrapper>(kind.name(),
                            [kept = std::make_shared<KindWrapper>(std::move(wrapper))](const Config&) { return kept; },
                            {"The field that all types of a kind have."});
}

Registry& Registry::add_module(const std::string& type, ModuleFactory factory, const TypeInfo& info) {
  return add_any(detail::RegistryAccess::kind_of(detail::Role::Module), type, std::move(factory), info);
}

Registry& Registry::add_loss(const std::string& type, ModuleFactory factory, const TypeInfo& info) {
  return add_any(detail::RegistryAccess::kind_of(detail::Role::Loss), type, std::move(factory), info);
}

Registry& Registry::add_any(std::type_index kind, const std::string& type, std::any factory, const TypeInfo& info) {
  std::erase_if(entries_, [&](const Entry& entry) { return entry.type == type && entry.kind == kind; });
  entries_.push_back({kind, type, std::move(factory), info});
  return *this;
}

const Registry::Entry* Registry::find_entry(std::type_index kind, const std::string& type) const {
  for (const Entry& entry : entries_) {
    if (entry.type == type && entry.kind == kind) return &entry;
  }
  return nullptr;
}

std::shared_ptr<void> Registry::make_any(std::type_index kind, const Config& section,
                                         const std::function<std::shared_ptr<void>(const std::any&)>& call) const {
  const auto type = section.get<std::string>("type");
  const Entry* entry = find_entry(kind, type);
  if (entry == nullptr) {
    section.fail("type", "unknown type " + detail::quote(type) +
                             detail::suggest(type, detail::RegistryAccess::types(*this, kind)));
  }
  const detail::ConfigNode& node = detail::ConfigAccess::node(section);
  node.may_change = detail::FieldAccess::changeable(entry->info.fields);
  const auto* const give_wrapper = find<detail::KindWrapper>(kind.name());
  const auto wrapper = give_wrapper != nullptr ? (*give_wrapper)(section) : nullptr;
  if (wrapper) std::erase(node.asked, wrapper->field);  // A section may be made more than once.
  std::shared_ptr<void> made;
  try {
    made = call(entry->factory);
    if (made && wrapper && !node.was_asked(wrapper->field) && section.has(wrapper->field))
      made = wrapper->wrap(made, section);
  } catch (...) {
    detail::rethrow_at(section);
  }
  if (made == nullptr) section.fail("the factory of " + detail::quote(type) + " returned nothing");
  detail::check_all_read(section);
  return made;
}

}  // namespace tensordict
