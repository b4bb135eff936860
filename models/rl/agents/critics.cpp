#include <tensordict/models/modules/flat.h>
#include <tensordict/models/rl/agents/critics.h>
#include <tensordict/models/rl/agents/pass.h>
#include <tensordict/nn/ensemble.h>
#include <tensordict/nn/support/key_set.h>

namespace tensordict::detail {
namespace {

/// Writes one critic's value as a number for each row.
class CriticValue final : public TensorDictModule {
 public:
  CriticValue(const ModulePtr& critic, bool judges)
      : TensorDictModule(critic->in_keys(), {"q_values"}, critic->optional_keys()),
        critic_(register_module("critic", critic)),
        judges_(judges) {}
  bool pure() const override { return critic_->pure(); }

 private:
  void compute(TensorDict& td) override {
    td.set("q_values", (judges_ ? judge(td) : critic_->forward(td)).get("value").reshape({td.size(0)}));
  }

  TensorDict judge(const TensorDict& td) const {
    TensorDict seen({}, td.batch_size());
    for (const Key& key : keys_read_by(*critic_)) {
      if (td.contains(key)) seen.update(key == Key("action") ? td.select({"action"}) : td.select(Keys{key}).detach());
    }
    // A step before the action comes in may be one that the actor shares.
    KeySet follows_action(Keys{"action"});
    for (const ModulePtr& step : flat_steps(critic_)) {
      const bool follows =
          std::ranges::any_of(keys_read_by(*step), [&](const Key& key) { return follows_action.overlaps(key); });
      const at::AutoGradMode mode(follows && at::GradMode::is_enabled());
      step->forward(seen);
      for (const Key& key : follows ? step->out_keys() : Keys{}) follows_action.add(key);
    }
    return seen;
  }

  ModulePtr critic_;
  bool judges_;
};

std::shared_ptr<Ensemble> critic_ensemble(std::vector<ModulePtr> critics, bool judges) {
  for (ModulePtr& critic : critics) critic = std::make_shared<CriticValue>(critic, judges);
  auto ensemble = std::make_shared<Ensemble>(std::move(critics));
  ensemble->set_accelerated(false);  // The agent plans each pass as a whole, or none.
  return ensemble;
}

void take_least_value(TensorDict& td) { td.set("q_value", std::get<0>(td.get("q_values").min(-1))); }

}  // namespace

Critics::Critics(const std::vector<ModulePtr>& critics, bool judges)
    : SequentialTensorDict(critic_ensemble(critics, judges),
                           pure_step("LeastValue", {"q_values"}, {"q_value"}, take_least_value)) {}

}  // namespace tensordict::detail
