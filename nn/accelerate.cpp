#include <tensordict/core/support/message.h>
#include <tensordict/nn/accelerate.h>
#include <tensordict/nn/support/module_access.h>

namespace tensordict {

class detail::Accelerator {};

AcceleratedModule::AcceleratedModule(ModulePtr original)
    : TensorDictModule(original->in_keys(), original->out_keys(), original->optional_keys()),
      original_(std::move(original)) {
  for (const auto& item : original_->Module::named_parameters(/*recurse=*/false)) {
    register_parameter(item.key(), item.value(), item.value().requires_grad());
  }
  for (const auto& item : original_->named_buffers(/*recurse=*/false)) register_buffer(item.key(), item.value());
  for (const auto& item : original_->named_children()) register_module(item.key(), item.value());
}

AcceleratedModule::~AcceleratedModule() = default;

void AcceleratedModule::compute(TensorDict& td) { detail::ModuleAccess::run(*original_, td, nullptr); }

TensorDict AcceleratedModule::backward(TensorDict td, const Key& key, double scale) {
  const at::AutoGradMode with_grad(true);
  const at::Tensor loss = forward(td).get(key);
  if (!loss.requires_grad()) {
    detail::fail<Error>("backward: ", detail::quote_key(key), " depends on nothing that requires a gradient");
  }
  (loss.mean() * scale).backward();
  return td.update(td.select(out_keys()).detach());
}

std::vector<std::string> AcceleratedModule::fallbacks() const { return {}; }

ModulePtr AcceleratedModule::rebuild(Cloner& cloner) const { return accelerate(cloner(original_)); }

std::string AcceleratedModule::label() const { return detail::ModuleAccess::label(*original_); }

std::shared_ptr<AcceleratedModule> accelerate(ModulePtr module) {
  if (!module) detail::fail<TypeError>("accelerate: the module is null");
  if (auto already = std::dynamic_pointer_cast<AcceleratedModule>(module)) return already;
  return std::shared_ptr<AcceleratedModule>(new AcceleratedModule(std::move(module)));
}

struct PlanProfile::State {};
PlanProfile::PlanProfile() = default;
PlanProfile::~PlanProfile() = default;
std::vector<PlanProfile::Kernel> PlanProfile::kernels() const { return {}; }
std::vector<std::string> PlanProfile::fallbacks() const { return {}; }

}  // namespace tensordict
