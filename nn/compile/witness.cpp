#include <tensordict/core/support/message.h>
#include <tensordict/nn/compile/witness.h>
#include <tensordict/nn/graph/record.h>
#include <tensordict/nn/sequential.h>
#include <tensordict/nn/support/module_access.h>
#include <tensordict/nn/support/scopes.h>

namespace tensordict::detail {

Witness::Witness(TensorDictModule& module) {
  const KeepRandomState random_state;
  try {
    module_ = module.deep_copy();
  } catch (const Error&) {
    const auto* sequence = dynamic_cast<const SequentialTensorDict*>(&module);
    module_ = sequence != nullptr ? std::make_shared<SequentialTensorDict>(sequence->steps())
                                  : std::static_pointer_cast<TensorDictModule>(module.weak_from_this().lock());
    if (module_) return;
    module_ = ModulePtr(ModulePtr(), &module);
    borrowed_ = ModuleAccess::presence(module);
    return;
  }
  for (const auto& [copies, originals] :
       {std::pair(module_->parameters(), module.parameters()), std::pair(module_->buffers(), module.buffers())}) {
    for (std::size_t i = 0; i < copies.size(); ++i) {
      if (!copies[i].defined()) continue;
      weights_.emplace_back(copies[i], originals[i]);
      copies[i].set_data(originals[i].detach());
    }
  }
}

void Witness::confirm(const Graph& graph, const TensorDict& inputs, c10::ArrayRef<int64_t> sizes) {
  if (borrowed_ && borrowed_->expired()) {
    fail<Error>("other sizes and weights than the example's are checked against the original, which is gone; ",
                "hold it in a shared_ptr when it is compiled");
  }
  const std::scoped_lock lock(mutex_);
  for (const auto& [copy, original] : weights_) {
    if (!copy.is_set_to(original)) copy.set_data(original.detach());
  }
  check_recording(*module_, graph, inputs, sizes);
}

}  // namespace tensordict::detail
