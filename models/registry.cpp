#include <tensordict/core/support/message.h>
#include <tensordict/models/config/builder.h>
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

Keys ModuleConfig::out_keys() const { return state_->is_loss ? out_keys({"loss"}) : get<Keys>("out_keys"); }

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
  ModulePtr module = state_->builder->build(inner, state_->is_loss);
  state_->inner.push_back(module);
  return module;
}

Registry& Registry::add_module(const std::string& type, ModuleFactory factory) {
  modules_[type] = std::move(factory);
  return *this;
}

Registry& Registry::add_loss(const std::string& type, ModuleFactory factory) {
  losses_[type] = std::move(factory);
  return *this;
}

Registry& Registry::add_data(const std::string& type, DataFactory factory) {
  data_[type] = std::move(factory);
  return *this;
}

}  // namespace tensordict
