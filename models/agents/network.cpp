#include <tensordict/core/support/message.h>
#include <tensordict/models/agents/passes.h>
#include <tensordict/models/modules/flat.h>
#include <tensordict/nn/optim/quick.h>
#include <tensordict/nn/optim/state.h>

namespace tensordict {

struct Network::State {
  State(const ModulePtr& module, const Keys& outputs, const NetworkOptions& options, bool lags)
      : plan{detail::part_that_writes(module, outputs), outputs, options.input, plan.module->parameters()} {
    for (const at::Tensor& weight : lags ? at::TensorList(plan.parameters) : at::TensorList()) {
      plan.copies.push_back(weight.detach().clone());
    }
    autograd = detail::autograd_passes(plan);
    if (options.fuse) fused = detail::fused_passes(plan);
  }

  void run(const TensorDict& batch, bool learning) {
    latest = nullptr;
    has_way_back = false;
    const bool is_fused = fused && fused->forward(batch, learning);
    if (!is_fused) autograd->forward(batch, learning);
    latest = is_fused ? fused.get() : autograd.get();
    has_way_back = learning;
  }

  detail::Passes& with_output(std::size_t place) const {
    if (latest == nullptr) detail::fail<Error>("Network: there are no outputs before forward or predict");
    if (place >= plan.outputs.size()) {
      detail::fail<IndexError>("Network: there is no output ", place, " among ", plan.outputs.size());
    }
    return *latest;
  }

  void check_way_back(const char* function) const {
    if (!has_way_back) detail::fail<Error>("Network: ", function, " must follow a forward whose way back is not taken");
  }

  detail::NetworkPlan plan;
  std::unique_ptr<detail::Passes> autograd;
  std::unique_ptr<detail::Passes> fused;
  detail::Passes* latest = nullptr;
  bool has_way_back = false;
};

Network::Network(std::unique_ptr<State> state) : state_(std::move(state)) {}
Network::Network(const ModulePtr& module, const Keys& outputs, const NetworkOptions& options)
    : Network(std::make_unique<State>(module, outputs, options, /*lags=*/false)) {}
Network::Network(Network&&) noexcept = default;
Network& Network::operator=(Network&&) noexcept = default;
Network::~Network() = default;

void Network::forward(const TensorDict& batch) { state_->run(batch, /*learning=*/true); }
void Network::predict(const TensorDict& batch) { state_->run(batch, /*learning=*/false); }
std::span<const float> Network::output(std::size_t place) const { return state_->with_output(place).output(place); }
bool Network::is_fused() const { return state_->fused && state_->latest == state_->fused.get(); }

std::span<float> Network::gradient(std::size_t place) {
  state_->check_way_back("gradient");
  return state_->with_output(place).gradient(place);
}

void Network::backward() {
  state_->check_way_back("backward");
  state_->has_way_back = false;
  state_->latest->backward();
}

std::span<const float> Network::backward_to_input() {
  if (!state_->plan.input) detail::fail<ConfigError>("Network: backward_to_input needs the option input");
  state_->check_way_back("backward_to_input");
  state_->has_way_back = false;
  return state_->latest->backward_to_input();
}

TargetNetwork::TargetNetwork(const ModulePtr& module, const Keys& outputs, const NetworkOptions& options)
    : network_(std::make_unique<Network::State>(module, outputs, options, /*lags=*/true)) {}

void TargetNetwork::follow(double share) {
  const detail::NetworkPlan& plan = network_.state_->plan;
  for (std::size_t i = 0; i < plan.copies.size(); ++i) detail::quick_lerp(plan.copies[i], plan.parameters[i], share);
}

TensorDict TargetNetwork::state() const {
  const std::vector<at::Tensor>& copies = network_.state_->plan.copies;
  TensorDict state({}, {});
  for (std::size_t i = 0; i < copies.size(); ++i) state.set(std::to_string(i), copies[i]);
  return state;
}

void TargetNetwork::load_state(const TensorDict& state) {
  detail::load_optimizer_state("TargetNetwork", this->state(), state);
}

}  // namespace tensordict
