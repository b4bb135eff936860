#include <tensordict/core/support/message.h>
#include <tensordict/models/modules/batch_statistics.h>
#include <tensordict/models/network.h>
#include <tensordict/models/rl/agents/pass.h>
#include <tensordict/nn/optim/quick.h>
#include <tensordict/nn/optim/state.h>
#include <tensordict/nn/support/stand_ins.h>

namespace tensordict {

struct TargetNetwork::State {
  detail::AgentPass pass;
  std::vector<at::Tensor> own{};
  std::vector<at::Tensor> lagging{};
  std::size_t parameters = 0;  // how many of the weights come before the statistics
};

TargetNetwork::TargetNetwork(const ModulePtr& module, bool accelerated) {
  if (module == nullptr) detail::fail<TypeError>("TargetNetwork: the module is null");
  state_ = std::make_unique<State>(State{{module, accelerated}, module->parameters()});
  state_->parameters = state_->own.size();
  // A batch norm's statistics fit only the weights that they were taken with, so they lag too.
  std::ranges::move(detail::batch_statistics(*module), std::back_inserter(state_->own));
  for (const at::Tensor& weight : state_->own) state_->lagging.push_back(weight.detach().clone());
}

TargetNetwork::TargetNetwork(TargetNetwork&&) noexcept = default;
TargetNetwork& TargetNetwork::operator=(TargetNetwork&&) noexcept = default;
TargetNetwork::~TargetNetwork() = default;

TensorDict TargetNetwork::forward(const TensorDict& batch) {
  // As `call_with`, without looking up the names at each call.
  const detail::StandIns stand_ins(state_->own, state_->lagging, /*with_history=*/false);
  return state_->pass.predict(batch.copy());
}

void TargetNetwork::follow(double share) {
  for (std::size_t i = 0; i < state_->own.size(); ++i) detail::quick_lerp(state_->lagging[i], state_->own[i], share);
}

std::vector<std::string> TargetNetwork::fallbacks() const { return state_->pass.fallbacks(); }

TensorDict TargetNetwork::state() const {
  TensorDict state({}, {});
  for (std::size_t i = 0; i < state_->own.size(); ++i) state.set(std::to_string(i), state_->lagging[i]);
  return state;
}

void TargetNetwork::load_state(const TensorDict& state) {
  // A state that was saved without statistics went by the module's own.
  TensorDict whole = state.copy();
  for (std::size_t i = state_->parameters; i < state_->own.size(); ++i) {
    if (!whole.contains(std::to_string(i))) whole.set(std::to_string(i), state_->own[i]);
  }
  detail::load_optimizer_state("TargetNetwork", this->state(), whole);
}

}  // namespace tensordict
