#include <tensordict/models/config/support/patterns.h>
#include <tensordict/models/fitted.h>
#include <tensordict/models/train/frozen.h>

namespace tensordict::detail {

FrozenParts::FrozenParts(torch::nn::Module& model, torch::nn::Module* loss, const std::vector<ParameterGroup>& groups) {
  if (std::ranges::none_of(groups, &ParameterGroup::frozen)) return;
  find(model, "", groups);
  if (loss != nullptr) find(*loss, "loss.", groups);
}

void FrozenParts::find(torch::nn::Module& module, const std::string& prefix,
                       const std::vector<ParameterGroup>& groups) {
  const auto is_frozen = [&](const std::string& name) {
    const auto group = std::ranges::find_if(
        groups, [&](const ParameterGroup& one) { return fits_pattern(prefix + name, one.pattern); });
    return group != groups.end() && group->frozen;
  };
  // A layer goes by its weights, so that a group may leave one norm of a frozen trunk to be trained.
  const std::vector<std::string> buffers = module.named_buffers(/*recurse=*/false).keys();
  const std::vector<std::string> weights = module.named_parameters(/*recurse=*/false).keys();
  if (!buffers.empty() && std::ranges::all_of(weights.empty() ? buffers : weights, is_frozen)) {
    parts_.push_back({&module, dynamic_cast<const FittedModule*>(&module)});
  }
  for (const auto& child : module.named_children()) find(*child.value(), prefix + child.key() + ".", groups);
}

void FrozenParts::rest() const {
  for (const Part& part : parts_) {
    if (!part.module->is_training()) continue;
    part.module->eval();
    for (const auto& child : part.module->children()) child->train();
  }
}

FrozenParts::Hold FrozenParts::hold() {
  if (parts_.empty()) return nullptr;
  rest();
  std::vector<at::Tensor> buffers;
  for (const Part& part : parts_) {
    if (part.fitted != nullptr && !part.fitted->is_fitted()) continue;
    std::ranges::move(part.module->buffers(/*recurse=*/false), std::back_inserter(buffers));
  }
  buffers_.take(buffers);
  return Hold(&buffers_);
}

}  // namespace tensordict::detail
