#include <tensordict/core/support/message.h>
#include <tensordict/models/config/pipeline/steps.h>
#include <tensordict/models/inference.h>
#include <tensordict/models/model/forest_predictions.h>
#include <tensordict/nn/support/scopes.h>

namespace tensordict {
namespace {

/// Values that any module takes: a scale must be positive, and a mask must allow something.
at::Tensor made_up(const Spec& spec, int64_t rows, const at::Generator& generator) {
  std::vector<int64_t> sizes = spec.shape;
  sizes.insert(sizes.begin(), rows);
  if (spec.dtype == at::kBool) return at::ones(sizes, at::kBool);
  if (at::isFloatingType(spec.dtype)) return at::empty(sizes).uniform_(0.1, 1, generator).to(spec.dtype);
  return at::randint(std::max<int64_t>(spec.classes, 1), sizes, generator, at::kLong).to(spec.dtype);
}

}  // namespace

TensorDict example_inputs(const Model& model, int64_t rows) {
  if (rows < 1) detail::fail<ConfigError>("example_inputs: there must be at least 1 row, got ", rows);
  const at::Generator generator = at::detail::createCPUGenerator(0);
  TensorDict example({}, {rows});
  for (const auto& [key, spec] : detail::inputs_of(*model.module, model.inputs)) {
    example.set(key, made_up(spec, rows, generator));
  }
  if (detail::takes_forests(model)) example.set("parent", at::full({rows}, -1, at::kLong));
  Keys states = model.module->optional_keys();
  std::erase_if(states, [&](const Key& key) { return example.contains(key); });
  if (states.empty()) return example;

  const detail::KeepRandomState random_state;
  const detail::Evaluating evaluating(*model.module);
  const TensorDict written = model.module->forward(example, example.empty());
  for (const Key& state : states) {
    const Key next = Key("next") / state;
    const Key& source = written.contains(next) ? next : state;
    if (written.contains(source)) example.set(state, written[source]);
  }
  return example;
}

}  // namespace tensordict
