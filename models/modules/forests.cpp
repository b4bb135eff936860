#include <tensordict/models/modules/forests.h>
#include <tensordict/models/transformer.h>
#include <tensordict/nn/fold.h>

#include <algorithm>

namespace tensordict::detail {

bool reads_forests(const TensorDictModule& module) {
  const auto follows_parents = [](const torch::nn::Module* part) {
    const auto* transformer = dynamic_cast<const Transformer*>(part);
    return dynamic_cast<const ForestFold*>(part) != nullptr ||
           (transformer != nullptr && transformer->options().attend == TransformerOptions::Attend::Ancestors);
  };
  return std::ranges::count(module.in_keys(), Key("parent")) > 0 &&
         (follows_parents(&module) ||
          std::ranges::any_of(module.modules(false), [&](const auto& part) { return follows_parents(part.get()); }));
}

}  // namespace tensordict::detail
