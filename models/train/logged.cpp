#include <tensordict/core/support/message.h>
#include <tensordict/models/pipeline/builder.h>
#include <tensordict/models/support/raw.h>
#include <tensordict/models/train/logged.h>
#include <tensordict/models/train/options.h>

#include <numeric>

namespace tensordict::detail {
namespace {

at::Tensor mean_of(const at::Tensor& values) {
  // ATen's two passes of set-up would show in the step of a small model.
  constexpr int64_t kFew = 4096;
  if (!values.is_cpu() || values.scalar_type() != at::kFloat || values.numel() > kFew)
    return at::real(values).mean(at::kFloat);
  const at::Tensor plain = readable(values, at::kFloat);
  const float* const first = plain.const_data_ptr<float>();
  return at::scalar_tensor(std::accumulate(first, first + plain.numel(), 0.0) / static_cast<double>(plain.numel()),
                           at::kFloat);
}

/// Of every element at and below `key`.
at::Tensor mean_at(const TensorDict& td, const Key& key) {
  const Value value = td[key];
  if (value.is_tensor()) return mean_of(value.tensor());
  std::vector<at::Tensor> parts{at::empty({0}, at::kFloat)};
  for (const Value& leaf : value.tensordict().values(Scope::Leaves)) parts.push_back(at::real(leaf.tensor()).flatten());
  return at::cat(parts).mean(at::kFloat);
}

}  // namespace

LoggedKeys::LoggedKeys(const TensorDictModule* loss, std::vector<ModulePtr> metrics, const Dataset& data)
    : metrics_(std::move(metrics)) {
  // Those of metrics.jsonl and summary.json.
  std::vector<std::string> taken{"step", "loss", "lr", "grad_norm", "step_ms"};
  for (const auto& score : data.scores) taken.push_back(score.first);
  for (const auto& report : data.reports) taken.push_back(report.first);
  std::vector<std::string> of_metrics;
  for (const ModulePtr& metric : metrics_) {
    for (const Key& key : metric->out_keys()) {
      const std::string& name = of_metrics.emplace_back(key.str());
      if (std::ranges::count(taken, name) > 0 || name.starts_with("val_")) {
        throw OptionError("train", "metrics", "the name " + quote(name) + " is taken; give the metric another");
      }
      taken.push_back(name);
    }
  }
  for (const Key& key : loss != nullptr ? loss->out_keys() : Keys()) {
    if (key == loss->out_keys().front() && key == Key("loss")) continue;
    std::string name = key.starts_with(kLossTerms) ? key.back() : key.str();
    if (name.starts_with("val_")) name.insert(0, "loss_");
    of_loss_.push_back(key);
    names_.push_back(taken.emplace_back(unused_name(name, taken)));
  }
  names_.insert(names_.end(), of_metrics.begin(), of_metrics.end());
}

std::vector<at::Tensor> LoggedKeys::means(const TensorDict& outputs) const {
  const at::NoGradGuard no_grad;
  std::vector<at::Tensor> means;
  means.reserve(names_.size() + 1);
  for (const Key& key : of_loss_) means.push_back(mean_at(outputs, key));
  for (const ModulePtr& metric : metrics_) {
    const TensorDict results = metric->forward(outputs.copy());
    for (const Key& key : metric->out_keys()) means.push_back(mean_at(results, key));
  }
  return means;
}

}  // namespace tensordict::detail
