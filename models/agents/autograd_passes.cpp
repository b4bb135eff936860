#include <tensordict/models/agents/passes.h>
#include <tensordict/models/support/raw.h>
#include <tensordict/nn/support/scopes.h>

#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>

namespace tensordict::detail {
namespace {

class AutogradPasses final : public Passes {
 public:
  explicit AutogradPasses(NetworkPlan plan) : plan_(std::move(plan)) {}

  bool forward(const TensorDict& batch, bool learning) override {
    TensorDict td = (plan_.parameters.empty() ? batch : batch.to(plan_.parameters[0].device())).copy();
    const at::AutoGradMode with_grad(learning);
    if (learning && plan_.input) td.set(*plan_.input, input_ = td.get(*plan_.input).detach().requires_grad_());
    learning ? static_cast<void>(plan_.module->forward(td)) : predict(td);
    values_.clear();
    gradients_.clear();
    for (const Key& key : plan_.outputs) {
      values_.push_back(readable(td.get(key), at::kFloat));
      if (learning) gradients_.push_back(at::zeros(values_.back().sizes(), at::kFloat));
    }
    return true;
  }

  std::span<const float> output(std::size_t place) const override { return floats_in(values_[place]); }
  std::span<float> gradient(std::size_t place) override { return floats_in(gradients_[place]); }

  void backward() override {
    const auto [values, gradients] = differentiable();
    std::vector<at::Tensor> weights = plan_.parameters;
    std::erase_if(weights, [](const at::Tensor& weight) { return !weight.requires_grad(); });
    if (!values.empty() && !weights.empty()) torch::autograd::backward(values, gradients, false, false, weights);
  }

  std::span<const float> backward_to_input() override {
    const auto [values, gradients] = differentiable();
    at::Tensor found;
    if (!values.empty()) found = torch::autograd::grad(values, {input_}, gradients, false, false, true)[0];
    input_ = found.defined() ? readable(found, at::kFloat) : at::zeros(input_.sizes(), at::kFloat);
    return floats_in(input_);
  }

 private:
  void predict(const TensorDict& td) {
    const Evaluating evaluating(*plan_.module);
    std::vector<at::Tensor> own;
    const auto restore = c10::make_scope_exit([&] {
      for (std::size_t i = 0; i < own.size(); ++i) plan_.parameters[i].set_data(own[i]);
    });
    for (std::size_t i = 0; i < plan_.copies.size(); ++i) {
      own.push_back(plan_.parameters[i].variable_data());
      plan_.parameters[i].set_data(plan_.copies[i]);
    }
    plan_.module->forward(td);
  }

  /// The outputs that have a graph, and their gradients.
  std::pair<std::vector<at::Tensor>, std::vector<at::Tensor>> differentiable() const {
    std::pair<std::vector<at::Tensor>, std::vector<at::Tensor>> found;
    for (std::size_t i = 0; i < values_.size(); ++i) {
      if (!values_[i].requires_grad()) continue;
      found.first.push_back(values_[i]);
      found.second.push_back(gradients_[i]);
    }
    return found;
  }

  NetworkPlan plan_;
  at::Tensor input_;  // and after the way back, its gradient
  std::vector<at::Tensor> values_;
  std::vector<at::Tensor> gradients_;
};

}  // namespace

std::unique_ptr<Passes> autograd_passes(const NetworkPlan& plan) { return std::make_unique<AutogradPasses>(plan); }

}  // namespace tensordict::detail
