#include <tensordict/core/support/message.h>
#include <tensordict/core/support/raw_memory.h>
#include <tensordict/nn/support/eager.h>
#include <tensordict/nn/support/stand_ins.h>
#include <tensordict/nn/weights.h>

#include <unordered_map>
#include <unordered_set>

namespace tensordict {
namespace {

struct Substitutes {
  std::vector<std::string> names;
  std::vector<at::Tensor> own;
  std::vector<at::Tensor> given;
};

void check_substitute(const std::string& name, const at::Tensor& own, const at::Tensor& given) {
  if (given.sizes() != own.sizes()) {
    detail::fail<ShapeError>("call_with: ", detail::quote(name), " has shape ", given.sizes(), ", expected ",
                             own.sizes());
  }
  if (given.dtype() != own.dtype() || given.device() != own.device()) {
    detail::fail<TypeError>("call_with: ", detail::quote(name), " is ", given.scalar_type(), " on ", given.device(),
                            ", expected ", own.scalar_type(), " on ", own.device());
  }
}

Substitutes find_substitutes(const torch::nn::Module& module, const TensorDict& weights) {
  auto all = module.named_parameters();
  all.update(module.named_buffers());
  Substitutes found;
  std::unordered_map<const void*, std::pair<std::string, at::Tensor>> seen;
  for (const Key& key : weights.keys(Scope::Tensors)) {
    const std::string name = key.str();
    const at::Tensor* const own = all.find(name);
    if (own == nullptr) {
      detail::fail<KeyError>("call_with: the module has no weight ", detail::quote(name),
                             detail::suggest(name, all.keys()));
    }
    const at::Tensor given = weights.get(key);
    check_substitute(name, *own, given);
    const auto [first, is_new] = seen.try_emplace(own->unsafeGetTensorImpl(), name, given);
    if (!first->second.second.is_same(given)) {
      detail::fail<KeyError>("call_with: ", detail::quote(name), " is tied to ", detail::quote(first->second.first),
                             "; give only one of them");
    }
    if (!is_new || given.is_same(*own)) continue;
    found.names.push_back(name);
    found.own.push_back(*own);
    found.given.push_back(given);
  }
  return found;
}

}  // namespace

TensorDict parameter_dict(const torch::nn::Module& module) {
  TensorDict parameters({}, {});
  std::unordered_set<const void*> seen;
  for (const auto& item : module.named_parameters()) {
    if (seen.insert(item->unsafeGetTensorImpl()).second) parameters.set(Key::from_dotted(item.key()), *item);
  }
  return parameters;
}

TensorDict call_with(TensorDictModule& module, const TensorDict& weights, TensorDict td) {
  detail::stay_eager("it runs a module on other weights", /*the_rest=*/false);
  if (detail::is_recording) {
    detail::fail<Error>("call_with cannot be compiled or exported; load the weights into a copy of the module");
  }
  const auto [names, own, given] = find_substitutes(module, weights);
  std::vector<std::size_t> holders;
  holders.reserve(own.size());
  TensorDict out = td.empty();
  {
    const detail::StandIns stand_ins(own, given, /*with_history=*/at::GradMode::is_enabled());
    for (const at::Tensor& weight : own) holders.push_back(weight.use_count());
    module.forward(td, out);
    // An output may be a weight itself.
    for (const auto& [key, value] : out.items(Scope::Tensors)) {
      for (std::size_t i = 0; i < own.size(); ++i) {
        if (value.is_tensor() && value.tensor().is_same(own[i])) out.set(key, given[i]);
      }
    }
    for (std::size_t i = 0; at::GradMode::is_enabled() && i < own.size(); ++i) {
      if (own[i].use_count() <= holders[i]) continue;
      detail::fail<Error>("call_with: the module has kept ", detail::quote(names[i]),
                          " itself, as a custom autograd function does, and would later find its own values there; ",
                          "hand that weight.alias()");
    }
  }
  return td.update(out);
}

}  // namespace tensordict
