#include <tensordict/core/support/message.h>
#include <tensordict/nn/state.h>
#include <tensordict/nn/support/later_buffers.h>

#include <map>
#include <unordered_set>

namespace tensordict {
namespace {

/// Parameters and buffers under every name they have.
torch::OrderedDict<std::string, at::Tensor> all_weights(const torch::nn::Module& module) {
  auto weights = module.named_parameters();
  weights.update(module.named_buffers());
  return weights;
}

}  // namespace

TensorDict state_dict(const torch::nn::Module& module) {
  TensorDict state({}, {});
  std::unordered_set<const void*> seen;
  for (const auto& item : all_weights(module)) {
    if (seen.insert(item->unsafeGetTensorImpl()).second) state.set(Key::from_dotted(item.key()), item->detach());
  }
  return state;
}

void load_state_dict(torch::nn::Module& module, const TensorDict& state) {
  std::vector<std::string> missing;
  std::vector<std::string> unexpected;
  std::vector<std::string> misshapen;

  std::map<std::string, at::Tensor> given;
  for (const Item& item : state.items(Scope::Tensors)) {
    if (!given.emplace(item.key.str(), item.value.tensor()).second) unexpected.push_back(item.key.str() + " (twice)");
  }

  const auto weights = all_weights(module);
  std::unordered_map<const void*, at::Tensor> sources;
  for (const auto& item : weights) {
    const auto entry = given.extract(item.key());
    if (!entry) continue;
    const at::Tensor& source = entry.mapped();
    const at::Tensor& first = sources.emplace(item->unsafeGetTensorImpl(), source).first->second;
    if (source.sizes() != item->sizes()) {
      misshapen.push_back(c10::str(item.key(), " (shape ", source.sizes(), ", expected ", item->sizes(), ")"));
    } else if (source.dtype() != item->dtype() && !(source.is_floating_point() && item->is_floating_point())) {
      misshapen.push_back(
          c10::str(item.key(), " (dtype ", source.scalar_type(), ", expected ", item->scalar_type(), ")"));
    } else if (!first.is_same(source) && !first.equal(source)) {
      unexpected.push_back(item.key() + " (differs from the weight it is tied to)");
    }
  }
  for (const auto& part : module.modules(/*include_self=*/false)) {
    const auto* later = dynamic_cast<const detail::LaterBuffers*>(part.get());
    if (later == nullptr) continue;
    for (const auto& buffer : part->named_buffers()) {
      sources.emplace(buffer->unsafeGetTensorImpl(), later->neutral_buffers().get(buffer.key()));
    }
  }
  for (const auto& item : weights) {
    if (sources.emplace(item->unsafeGetTensorImpl(), at::Tensor()).second) missing.push_back(item.key());
  }
  for (const auto& entry : given) unexpected.push_back(entry.first);

  const auto line = [](const char* title, const std::vector<std::string>& names) {
    return names.empty() ? std::string() : c10::str("\n  ", title, ": ", c10::Join(", ", names));
  };
  const std::string message = "load_state_dict: the weights do not fit the module" + line("missing", missing) +
                              line("unexpected", unexpected) + line("misshapen", misshapen);
  if (!missing.empty() || !unexpected.empty()) throw KeyError(message);
  if (!misshapen.empty()) throw ShapeError(message);

  const at::NoGradGuard no_grad;
  // A source may be another of the module's own weights, which an earlier copy would overwrite.
  std::unordered_set<const void*> own;
  for (const auto& item : weights) own.insert(item->storage().unsafeGetStorageImpl());
  // NOLINTNEXTLINE(bugprone-nondeterministic-pointer-iteration-order): each entry is handled by itself.
  for (auto& [weight, source] : sources) {
    if (own.contains(source.storage().unsafeGetStorageImpl())) source = source.clone();
  }
  for (const auto& item : weights) item->copy_(sources.at(item->unsafeGetTensorImpl()));
}

}  // namespace tensordict
