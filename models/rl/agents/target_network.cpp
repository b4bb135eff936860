#include <tensordict/core/support/message.h>
#include <tensordict/models/modules/batch_statistics.h>
#include <tensordict/models/network.h>
#include <tensordict/models/rl/agents/pass.h>
#include <tensordict/nn/optim/quick.h>
#include <tensordict/nn/optim/state.h>

#include <c10/util/ScopeExit.h>

namespace tensordict {
namespace {

/// Has `tensor` share the values of `other`, and the count of their changes, by which a plan knows when to pack them.
void stand_in(const at::Tensor& tensor, const at::Tensor& other) {
  tensor.set_data(other);
  tensor.unsafeGetTensorImpl()->set_version_counter(other.unsafeGetTensorImpl()->version_counter());
}

}  // namespace

struct TargetNetwork::State {
  struct Weight {
    at::Tensor parameter;
    at::Tensor lagging;
    at::Tensor set_aside;  // the parameter's own values, during a call
  };

  detail::AgentPass pass;
  std::vector<Weight> weights{};
  std::size_t parameters = 0;  // how many of the weights come before the statistics
};

TargetNetwork::TargetNetwork(const ModulePtr& module, bool accelerated) {
  if (module == nullptr) detail::fail<TypeError>("TargetNetwork: the module is null");
  state_ = std::make_unique<State>(State{{module, accelerated}});
  // A batch norm's statistics fit only the weights that they were taken with, so they lag too.
  std::vector<at::Tensor> tensors = module->parameters();
  state_->parameters = tensors.size();
  std::ranges::move(detail::batch_statistics(*module), std::back_inserter(tensors));
  for (const at::Tensor& parameter : tensors) {
    state_->weights.push_back({parameter, parameter.detach().clone(), parameter.variable_data()});
  }
}

TargetNetwork::TargetNetwork(TargetNetwork&&) noexcept = default;
TargetNetwork& TargetNetwork::operator=(TargetNetwork&&) noexcept = default;
TargetNetwork::~TargetNetwork() = default;

TensorDict TargetNetwork::forward(const TensorDict& batch) {
  for (const State::Weight& weight : state_->weights) stand_in(weight.set_aside, weight.parameter);
  const auto put_back = c10::make_scope_exit([&] {
    for (const State::Weight& weight : state_->weights) stand_in(weight.parameter, weight.set_aside);
  });
  for (const State::Weight& weight : state_->weights) stand_in(weight.parameter, weight.lagging);
  return state_->pass.predict(batch.copy());
}

void TargetNetwork::follow(double share) {
  for (const State::Weight& weight : state_->weights) detail::quick_lerp(weight.lagging, weight.parameter, share);
}

std::vector<std::string> TargetNetwork::fallbacks() const { return state_->pass.fallbacks(); }

TensorDict TargetNetwork::state() const {
  TensorDict state({}, {});
  for (std::size_t i = 0; i < state_->weights.size(); ++i) state.set(std::to_string(i), state_->weights[i].lagging);
  return state;
}

void TargetNetwork::load_state(const TensorDict& state) {
  // A state that was saved without statistics went by the module's own.
  TensorDict whole = state.copy();
  for (std::size_t i = state_->parameters; i < state_->weights.size(); ++i) {
    if (!whole.contains(std::to_string(i))) whole.set(std::to_string(i), state_->weights[i].parameter);
  }
  detail::load_optimizer_state("TargetNetwork", this->state(), whole);
}

}  // namespace tensordict
