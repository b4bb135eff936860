#include <tensordict/core/ops.h>
#include <tensordict/models/agents/unrolled.h>
#include <tensordict/models/modules/flat.h>

namespace tensordict::detail {
namespace {

class Unrolled final : public TensorDictModule {
 public:
  Unrolled(const ModulePtr& policy, const Keys& outputs, std::map<Key, Key> state)
      : TensorDictModule(policy->in_keys(), outputs, policy->optional_keys()),
        policy_(register_module("policy", policy)),
        state_(std::move(state)) {}

 private:
  void compute(TensorDict& td) override {
    std::vector<TensorDict> results;
    TensorDict carried({}, {td.size(0)});
    for (const TensorDict& moment : td.unbind(1)) {
      const TensorDict now = policy_->forward(moment.copy().update(carried.where(~moment.get("is_init"), 0)));
      for (const auto& [key, written] : state_) carried.set(key, now[written]);
      results.push_back(now.select(out_keys()));
    }
    td.update(stack(results, 1));
  }

  ModulePtr policy_;
  std::map<Key, Key> state_;
};

}  // namespace

ModulePtr make_unrolled(const ModulePtr& policy, const Keys& outputs, const std::map<Key, Key>& state) {
  Keys needed = outputs;
  for (const auto& entry : state) needed.push_back(entry.second);
  return std::make_shared<Unrolled>(part_that_writes(policy, needed), outputs, state);
}

}  // namespace tensordict::detail
