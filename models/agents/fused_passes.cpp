#include <tensordict/models/agents/fused_steps.h>
#include <tensordict/models/modules/flat.h>
#include <tensordict/nn/optim/quick.h>
#include <tensordict/nn/simd/learning.h>
#include <tensordict/nn/support/scopes.h>

#include <ATen/Parallel.h>

#include <deque>
#include <ranges>

namespace tensordict::detail {
namespace {

class FusedPasses final : public Passes {
 public:
  /// `steps` are the fused forms of the last of `modules`. The modules before them run as they are.
  FusedPasses(const NetworkPlan& plan, const std::vector<ModulePtr>& modules,
              std::vector<std::unique_ptr<FusedStep>> steps)
      : modules_(modules), steps_(std::move(steps)) {
    for (const at::Tensor& weight : plan.parameters) weights_ += weight.numel();
    std::map<Key, FusedEntry*> latest;
    const auto entry_at = [&](const Key& key) {
      FusedEntry*& entry = latest[key];
      if (entry == nullptr) inputs_.push_back({key, entry = &entries_.emplace_back()});
      return entry;
    };
    if (plan.input) (input_ = entry_at(*plan.input))->follows_input = true;
    for (std::size_t i = 0; i < steps_.size(); ++i) {
      const TensorDictModule& module = *modules_[unfused() + i];
      FusedEntry written{.follows_weights = !module.parameters().empty()};
      for (const Key& key : module.in_keys()) {
        const FusedEntry& read = *steps_[i]->in.emplace_back(entry_at(key));
        written.follows_weights = written.follows_weights || read.follows_weights;
        written.follows_input = written.follows_input || read.follows_input;
      }
      for (const Key& key : module.out_keys()) steps_[i]->out.push_back(latest[key] = &entries_.emplace_back(written));
    }
    for (const Key& key : plan.outputs) outputs_.push_back(entry_at(key));
  }

  bool forward(const TensorDict& batch, bool learning) override {
    // So many multiplications take milliseconds, and ATen shares them among its threads.
    constexpr int64_t kMostWork = 1 << 27;
    rows_ = batch.numel();
    if (rows_ == 0 || (rows_ * weights_ > kMostWork && at::get_num_threads() > 1)) return false;
    if (!read_inputs(unfused() == 0 ? batch : prepared(batch, learning))) return false;
    if (!std::ranges::all_of(steps_, [&](const auto& step) { return step->forward(rows_); })) return false;
    if (!learning) return true;
    for (FusedEntry& entry : entries_) {
      const bool has_gradient =
          entry.follows_weights || entry.follows_input || std::ranges::count(outputs_, &entry) > 0;
      if (has_gradient) std::fill_n(entry.gradient.take(rows_ * entry.width), rows_ * entry.width, 0.F);
    }
    return true;
  }

  std::span<const float> output(std::size_t place) const override {
    return {outputs_[place]->values, count(*outputs_[place])};
  }
  std::span<float> gradient(std::size_t place) override {
    return {outputs_[place]->gradient.data(), count(*outputs_[place])};
  }

  void backward() override { go_back({rows_, /*to_weights=*/true}); }

  std::span<const float> backward_to_input() override {
    go_back({rows_, /*to_weights=*/false});
    return {input_->gradient.data(), count(*input_)};
  }

 private:
  struct Input {
    Key key;
    FusedEntry* entry;
    at::Tensor tensor{};  // keeps the values alive
  };

  std::size_t unfused() const { return modules_.size() - steps_.size(); }
  std::size_t count(const FusedEntry& entry) const { return static_cast<std::size_t>(rows_ * entry.width); }

  TensorDict prepared(const TensorDict& batch, bool learning) const {
    const at::NoGradGuard no_grad;
    TensorDict td = batch.copy();
    for (const ModulePtr& module : std::span(modules_).first(unfused())) {
      std::optional<Evaluating> evaluating;
      if (!learning) evaluating.emplace(*module);
      module->forward(td);
    }
    return td;
  }

  bool read_inputs(const TensorDict& batch) {
    for (auto& [key, entry, tensor] : inputs_) {
      tensor = batch.get(key, {});
      if (!tensor.defined() || tensor.dim() != batch.dim() + 1) return false;
      if (!tensor.is_contiguous()) tensor = tensor.contiguous();
      if (!is_plain_floats(tensor)) return false;
      entry->values = tensor.const_data_ptr<float>();
      entry->width = tensor.size(-1);
    }
    return true;
  }

  void go_back(const WayBack& way) {
    for (const auto& step : std::views::reverse(steps_)) {
      if (way.passes(*step->out[0])) step->backward(way);
    }
  }

  std::vector<ModulePtr> modules_;
  std::vector<std::unique_ptr<FusedStep>> steps_;
  std::deque<FusedEntry> entries_;
  std::vector<Input> inputs_;
  std::vector<FusedEntry*> outputs_;
  FusedEntry* input_ = nullptr;  // whose gradient is wanted
  int64_t weights_ = 0;
  int64_t rows_ = 0;
};

}  // namespace

std::unique_ptr<Passes> fused_passes(const NetworkPlan& plan) {
  if (learning_kernels() == nullptr || !std::ranges::all_of(plan.parameters, &at::Tensor::is_cpu)) return nullptr;
  const std::vector<ModulePtr> modules = flat_steps(plan.module);
  std::vector<std::unique_ptr<FusedStep>> steps;
  for (const ModulePtr& module : std::views::reverse(modules)) {
    std::unique_ptr<FusedStep> step = fuse_step(*module, plan);
    if (step == nullptr) break;
    steps.insert(steps.begin(), std::move(step));
  }
  // No gradient goes through the others.
  for (const ModulePtr& module : std::span(modules).first(modules.size() - steps.size())) {
    const auto is_input = [&](const Key& key) { return plan.input && plan.input->starts_with(key); };
    if (!module->parameters().empty() || std::ranges::any_of(keys_read_by(*module), is_input)) return nullptr;
  }
  return steps.empty() ? nullptr : std::make_unique<FusedPasses>(plan, modules, std::move(steps));
}

}  // namespace tensordict::detail
