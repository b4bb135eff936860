#include <tensordict/models/modules/flat.h>
#include <tensordict/models/rl/agents/critics.h>
#include <tensordict/nn/support/key_set.h>

#include <ATen/Functions.h>

namespace tensordict::detail {
namespace {

Keys keys_of_all(const std::vector<ModulePtr>& critics, const Keys& (TensorDictModule::*keys)() const) {
  KeySet all;
  for (const ModulePtr& critic : critics) {
    for (const Key& key : ((*critic).*keys)()) all.add(key);
  }
  return all.list();
}

}  // namespace

Critics::Critics(const std::vector<ModulePtr>& critics, bool judges)
    : TensorDictModule(keys_of_all(critics, &TensorDictModule::in_keys), Keys{Key("q_values"), Key("q_value")},
                       keys_of_all(critics, &TensorDictModule::optional_keys)),
      critics_(critics),
      judges_(judges) {
  for (std::size_t i = 0; i < critics.size(); ++i) register_module(std::to_string(i), critics[i]);
}

bool Critics::pure() const { return std::ranges::all_of(critics_, &TensorDictModule::pure); }

void Critics::compute(TensorDict& td) {
  std::vector<at::Tensor> values;
  at::Tensor least;
  for (const ModulePtr& critic : critics_) {
    const at::Tensor value =
        (judges_ ? judge(critic, td) : critic->forward(td.copy()).get("value")).reshape({td.size(0), 1});
    least = values.empty() ? value : at::where(value < least, value, least);
    values.push_back(value);
  }
  td.set("q_values", at::cat(values, -1)).set("q_value", least.squeeze(-1));
}

at::Tensor Critics::judge(const ModulePtr& critic, const TensorDict& td) const {
  TensorDict seen({}, td.batch_size());
  for (const Key& key : keys_read_by(*critic)) {
    if (td.contains(key)) seen.update(key == Key("action") ? td.select({"action"}) : td.select(Keys{key}).detach());
  }
  // A step before the action comes in may be one that the actor shares.
  KeySet follows_action(Keys{"action"});
  for (const ModulePtr& step : flat_steps(critic)) {
    const bool follows =
        std::ranges::any_of(keys_read_by(*step), [&](const Key& key) { return follows_action.overlaps(key); });
    const at::AutoGradMode mode(follows && at::GradMode::is_enabled());
    step->forward(seen);
    for (const Key& key : follows ? step->out_keys() : Keys{}) follows_action.add(key);
  }
  return seen.get("value");
}

}  // namespace tensordict::detail
