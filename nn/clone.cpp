// Cloning rebuilds a module's structure, then copies its weights by name.

#include <tensordict/core/support/message.h>
#include <tensordict/nn/module.h>
#include <tensordict/nn/support/scopes.h>

#include <typeinfo>

namespace tensordict {
namespace {

using Weights = torch::OrderedDict<std::string, at::Tensor>;

template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  detail::fail<TypeError>("clone: ", parts...);
}

void copy_weights(const Weights& sources, const Weights& targets, const std::optional<at::Device>& device) {
  if (sources.keys() != targets.keys()) {
    refuse("the rebuilt module has the weights [", detail::list_names(targets.keys()), "], not [",
           detail::list_names(sources.keys()), "]");
  }
  std::unordered_map<const void*, at::Tensor> copies;
  for (const auto& item : sources) {
    const at::Tensor& source = item.value();
    const at::Tensor& target = targets[item.key()];
    if (target.is_same(source)) refuse("the rebuilt module shares ", detail::quote(item.key()), " with the original");
    if (!copies.emplace(source.unsafeGetTensorImpl(), target).first->second.is_same(target)) {
      refuse(detail::quote(item.key()), " is tied to another weight in the original, but not in the rebuilt module");
    }
    target.set_data(source.detach().to(device.value_or(source.device()), source.scalar_type(), false, /*copy=*/true));
    target.set_requires_grad(source.requires_grad());
  }
}

using Modes = std::vector<std::pair<torch::nn::Module*, bool>>;

void list_modes(const torch::nn::Module& source, torch::nn::Module& target, Modes& modes) {
  modes.emplace_back(&target, source.is_training());
  const auto children = target.named_children();
  for (const auto& child : source.named_children()) {
    if (const auto* counterpart = children.find(child.key())) list_modes(*child.value(), **counterpart, modes);
  }
}

/// Reads every mode before it sets any, since the two may share a part that has no weights.
void copy_modes(const torch::nn::Module& source, torch::nn::Module& target) {
  Modes modes;
  list_modes(source, target, modes);
  for (const auto& [part, training] : modes) part->train(training);
}

}  // namespace

std::shared_ptr<torch::nn::Module> Cloner::counterpart(const torch::nn::Module& part) {
  if (const auto found = made_.find(&part); found != made_.end()) return found->second;
  if (const auto* module = dynamic_cast<const TensorDictModule*>(&part)) {
    const ModulePtr made = module->recipe_ ? module->recipe_(*this) : module->rebuild(*this);
    const TensorDictModule* const rebuilt = made.get();
    // A subclass that inherits `rebuild` would come back as its base.
    if (rebuilt == nullptr || typeid(*rebuilt) != typeid(*module)) {
      refuse(module->label(), " cannot be rebuilt; make it with make_cloneable, or override rebuild");
    }
    if (!made->recipe_) made->recipe_ = module->recipe_;
    copy_modes(part, *made);
    return made_[&part] = made;
  }
  try {
    auto made = part.clone();
    return made_[&part] = std::move(made);
  } catch (const c10::Error& error) {
    refuse(part.name(), " cannot be cloned: ", detail::plain_message(error));
  }
}

ModulePtr TensorDictModule::rebuild(Cloner& /*cloner*/) const { return nullptr; }

ModulePtr TensorDictModule::deep_copy(const std::optional<at::Device>& device) const {
  const detail::KeepRandomState random_state;  // Constructors draw initial weights.
  ModulePtr copy = std::static_pointer_cast<TensorDictModule>(Cloner().counterpart(*this));
  copy_weights(Module::named_parameters(), copy->Module::named_parameters(), device);
  copy_weights(named_buffers(), copy->named_buffers(), device);
  if (device) copy->to(*device);
  return copy;
}

std::shared_ptr<torch::nn::Module> TensorDictModule::clone(const std::optional<at::Device>& device) const {
  return deep_copy(device);
}

}  // namespace tensordict
