#include <tensordict/core/support/message.h>
#include <tensordict/models/config/pipeline/builder.h>
#include <tensordict/models/config/support/raw.h>
#include <tensordict/models/modules/flat.h>
#include <tensordict/models/rl/agents/pass.h>
#include <tensordict/nn/sequential.h>
#include <tensordict/nn/support/key_set.h>

#include <numeric>

namespace tensordict::detail {
namespace {

class PureStep final : public TensorDictModule {
 public:
  PureStep(const char* label, Keys in_keys, Keys out_keys, std::function<void(TensorDict&)> compute)
      : TensorDictModule(std::move(in_keys), std::move(out_keys)), label_(label), compute_(std::move(compute)) {}
  bool pure() const override { return true; }

 private:
  void compute(TensorDict& td) override { compute_(td); }
  std::string label() const override { return label_; }

  const char* label_;
  std::function<void(TensorDict&)> compute_;
};

/// A batch's mask, under a key that no model overwrites.
Key counted_key() { return {"collector", "counted"}; }

ModulePtr checked_chain(ModuleList steps, const Keys& further, const Keys& given, const Objective::Options& options) {
  if (options.mask) {
    const Key key = options.minimized;
    steps.push_back(pure_step("Mask", Keys{key, counted_key()}, Keys{key}, [=](TensorDict& td) {
      td.set(key, at::where(td.get(counted_key()), td.get(key).reshape({td.size(0)}), 0));
    }));
  }
  Keys outputs = options.outputs;
  outputs.push_back(options.minimized);
  outputs.insert(outputs.end(), further.begin(), further.end());
  for (const auto& entry : options.logged) outputs.push_back(entry.second);
  const ModulePtr whole = chained(steps, outputs);
  const KeySet known(given);
  for (const Key& key : whole->in_keys()) {
    if (known.overlaps(key) || key == counted_key()) continue;
    Keys visible = given;
    for (const ModulePtr& step : steps) visible.insert(visible.end(), step->out_keys().begin(), step->out_keys().end());
    fail<ConfigError>("the loss reads ", quote_key(key), ", which neither the algorithm nor the model gives",
                      suggest(key.str(), dotted_names(visible)));
  }
  return whole;
}

}  // namespace

ModulePtr pure_step(const char* label, Keys in_keys, Keys out_keys, std::function<void(TensorDict&)> compute) {
  return std::make_shared<PureStep>(label, std::move(in_keys), std::move(out_keys), std::move(compute));
}

ModulePtr chained(const ModuleList& modules, const Keys& outputs) {
  std::vector<SequentialTensorDict::Step> steps;
  std::vector<std::string> names;
  for (const ModulePtr& module : modules) {
    for (const auto& [name, step] : named_steps(module, "algorithm"))
      steps.emplace_back(names.emplace_back(unused_name(name, names)), step);
  }
  return chain(steps, outputs);
}

AgentPass::AgentPass(const ModulePtr& module, bool accelerated)
    : module_(module),
      accelerated_(accelerated ? accelerate(module) : nullptr),
      modes_(module),
      device_(device_of(*module)) {}

TensorDict AgentPass::placed(const TensorDict& batch) const {
  return device_.is_cpu() ? batch : batch.to(device_).copy();
}

TensorDict AgentPass::predict(const TensorDict& batch) {
  const at::NoGradGuard no_grad;
  const Modes::Held evaluating = modes_.evaluating();
  return (accelerated_ ? *accelerated_ : *module_).forward(placed(batch));
}

TensorDict AgentPass::backward(const TensorDict& batch, const Key& key, double scale) {
  if (accelerated_) return accelerated_->backward(placed(batch), key, scale);
  const at::AutoGradMode with_grad(true);
  const TensorDict td = module_->forward(placed(batch));
  (td.get(key).mean() * scale).backward();
  return td.detach();
}

std::vector<std::string> AgentPass::fallbacks() const {
  return accelerated_ ? accelerated_->fallbacks() : std::vector<std::string>();
}

Objective::Objective(const ModuleList& steps, const TensorDictModule& loss, const Keys& given, const Options& options)
    : minimized_(options.minimized),
      mask_(options.mask),
      unlisted_(loss.out_keys().begin() + 1, loss.out_keys().end()),
      pass_(checked_chain(steps, unlisted_, given, options), options.accelerated) {
  for (const auto& [name, key] : options.logged) means_.push_back({name, key});
}

TensorDict Objective::backward(const TensorDict& batch, double scale) {
  const at::Tensor mask = mask_ ? readable(batch.get(*mask_), at::kBool) : at::Tensor();
  const TensorDict td = pass_.backward(mask_ ? batch.copy().set(counted_key(), mask) : batch, minimized_, scale);
  if (!unlisted_.empty()) {
    for (const Key& key : td.select(std::exchange(unlisted_, {})).keys(Scope::Tensors)) {
      const std::string name = key[0] == kLossTerms ? key[key.size() - 1] : key.str();
      if (std::ranges::count(means_, name, &Mean::name) == 0) means_.push_back({name, key});
    }
  }
  for (Mean& mean : means_) {
    const at::Tensor values = readable(td.get(mean.key), at::kFloat);
    const auto* const first = values.const_data_ptr<float>();
    const int64_t parts = mask_ && values.dim() > 0 && values.size(0) == mask.size(0) ? mask.size(0) : 1;
    const int64_t width = values.numel() / parts;
    for (int64_t i = 0; i < parts; ++i) {
      if (mask_ && parts == mask.size(0) && !mask.const_data_ptr<bool>()[i]) continue;
      mean.sum += std::reduce(first + i * width, first + (i + 1) * width, 0.0);
      mean.count += width;
    }
  }
  return td;
}

Metrics Objective::take_means() {
  Metrics metrics;
  for (Mean& mean : means_) {
    if (mean.count > 0)
      metrics[mean.name] = std::exchange(mean.sum, 0) / static_cast<double>(std::exchange(mean.count, 0));
  }
  return metrics;
}

}  // namespace tensordict::detail
