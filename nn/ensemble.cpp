#include <tensordict/core/ops.h>
#include <tensordict/core/support/message.h>
#include <tensordict/nn/accelerate.h>
#include <tensordict/nn/ensemble.h>
#include <tensordict/nn/support/key_set.h>
#include <tensordict/nn/support/module_access.h>
#include <tensordict/nn/support/watcher.h>

#include <algorithm>

namespace tensordict {
namespace {

/// What an ensemble does.
class MembersInTurn final : public TensorDictModule {
 public:
  MembersInTurn(const std::vector<ModulePtr>& members, Keys in_keys, Keys out_keys, Keys optional_keys)
      : TensorDictModule(std::move(in_keys), std::move(out_keys), std::move(optional_keys)), members_(members) {
    for (const ModulePtr& member : members) register_module(names_.emplace_back(c10::str(names_.size())), member);
  }
  bool pure() const override { return std::ranges::all_of(members_, &TensorDictModule::pure); }

  void compute(TensorDict& td) override {
    std::vector<TensorDict> outputs;
    outputs.reserve(members_.size());
    for (std::size_t i = 0; i < members_.size(); ++i) {
      TensorDict own = td.copy();
      detail::ModuleAccess::run(*members_[i], own, &names_[i]);
      outputs.push_back(own.select(out_keys()));
    }
    // Leaf by leaf, so that the members are no batch dimension of a nested level.
    for (const auto& [key, value] : stack(outputs, td.dim()).items(Scope::Leaves)) td.set(key, value);
  }

 private:
  std::string label() const override { return "Ensemble"; }

  std::vector<ModulePtr> members_;
  std::vector<std::string> names_;
};

ModulePtr members_in_turn(const std::vector<ModulePtr>& members, const Keys& chosen) {
  if (members.empty() || std::ranges::count(members, nullptr) > 0) {
    detail::fail<TypeError>("Ensemble: expected at least one member, and none may be null");
  }
  detail::KeySet required;
  detail::KeySet optional;
  Keys written = chosen.empty() ? members[0]->out_keys() : chosen;
  for (const ModulePtr& member : members) {
    for (const Key& key : member->in_keys()) required.add(key);
    for (const Key& key : member->optional_keys()) optional.add(key);
    const detail::KeySet own(member->out_keys());
    for (const Key& key : chosen) {
      if (own.overlaps(key)) continue;
      detail::fail<KeyError>("Ensemble: member ", &member - members.data(), " does not write ", detail::quote_key(key),
                             detail::suggest(key.str(), detail::dotted_names(member->out_keys())));
    }
    std::erase_if(written, [&](const Key& key) { return !own.overlaps(key); });
  }
  if (written.empty()) detail::fail<KeyError>("Ensemble: there is no key that all members write");
  for (const Key& key : required.list()) optional.remove(key);
  return std::make_shared<MembersInTurn>(members, required.list(), std::move(written), optional.list());
}

}  // namespace

Ensemble::Ensemble(std::vector<ModulePtr> members, const Keys& out_keys)
    : Ensemble(members_in_turn(members, out_keys), std::move(members)) {}

Ensemble::Ensemble(ModulePtr in_turn, std::vector<ModulePtr>&& members)
    : TensorDictModule(in_turn->in_keys(), in_turn->out_keys(), in_turn->optional_keys()),
      members_(std::move(members)),
      in_turn_(std::move(in_turn)),
      planned_(accelerate(in_turn_)) {
  // Before the members are registered, so that they keep their own modes.
  Module::train(std::ranges::any_of(members_, &TensorDictModule::is_training));
  for (const auto& member : in_turn_->named_children()) register_module(member.key(), member.value());
}

void Ensemble::compute(TensorDict& td) {
  // A profile by modules sees the members as parts of this one.
  if (is_accelerated_ && detail::ModuleWatcher::current == nullptr)
    return detail::ModuleAccess::run(*planned_, td, nullptr);
  static_cast<MembersInTurn&>(*in_turn_).compute(td);
}

ModulePtr Ensemble::rebuild(Cloner& cloner) const {
  std::vector<ModulePtr> members = members_;
  for (ModulePtr& member : members) member = cloner(member);
  const auto made = std::make_shared<Ensemble>(std::move(members), out_keys());
  made->set_accelerated(is_accelerated_);
  return made;
}

}  // namespace tensordict
