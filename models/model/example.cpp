#include <tensordict/core/support/message.h>
#include <tensordict/models/config/pipeline/steps.h>
#include <tensordict/models/inference.h>
#include <tensordict/models/model/predict.h>
#include <tensordict/nn/support/scopes.h>

namespace tensordict {

TensorDict detail::made_up_rows(const Specs& specs, int64_t count) {
  const at::Generator generator = at::detail::createCPUGenerator(0);
  TensorDict rows({}, {count});
  for (const auto& [key, spec] : specs) {
    std::vector<int64_t> sizes = spec.shape;
    sizes.insert(sizes.begin(), count);
    const at::Tensor values = spec.dtype == at::kBool ? at::ones(sizes)
                              : at::isIntegralType(spec.dtype, false)
                                  ? at::randint(std::max<int64_t>(spec.classes, 1), sizes, generator, at::kLong)
                                  : at::empty(sizes).uniform_(0.1, 1, generator);
    rows.set(key, values.to(spec.dtype));
  }
  return rows;
}

TensorDict example_inputs(const Model& model, int64_t rows) {
  if (rows < 1) detail::fail<ConfigError>("example_inputs: there must be at least 1 row, got ", rows);
  const detail::Entries read = detail::inputs_of(*model.module, model.inputs);
  TensorDict example = detail::made_up_rows({read.begin(), read.end()}, rows);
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
