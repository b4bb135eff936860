#include <tensordict/core/support/message.h>
#include <tensordict/models/config/pipeline/builder.h>
#include <tensordict/models/train/logged.h>
#include <tensordict/models/train/options.h>
#include <tensordict/nn/optim/quick.h>

#include <numeric>

namespace tensordict::detail {
namespace {

/// Every element at and below `key`.
at::Tensor elements_at(const TensorDict& td, const Key& key) {
  const Value value = td[key];
  if (value.is_tensor()) return value.tensor();
  std::vector<at::Tensor> parts;
  for (const Value& leaf : value.tensordict().values(Scope::Tensors))
    parts.push_back(at::real(leaf.tensor()).flatten());
  return parts.empty() ? at::empty({0}, at::kFloat) : at::cat(parts);
}

}  // namespace

void MeanTotals::reset(std::size_t count) {
  here_.assign(count, 0);
  there_.clear();
  gathered_.reset();
}

void MeanTotals::add(std::size_t position, const at::Tensor& values, double weight) {
  // ATen's two passes of set-up would show in the step of a small model.
  constexpr int64_t kFew = 4096;
  if (is_plain_floats(values) && values.numel() <= kFew) {
    const auto* const first = values.const_data_ptr<float>();
    here_[position] += weight * std::reduce(first, first + values.numel(), 0.0, std::plus<double>()) /
                       static_cast<double>(values.numel());
    return;
  }
  const at::Tensor mean = at::real(values.detach()).mean(at::kFloat);
  if (mean.is_cpu()) {
    here_[position] += weight * mean.item<double>();
    return;
  }
  if (there_.empty()) there_.assign(here_.size(), at::zeros_like(mean));
  there_[position] = there_[position].add(mean, weight);
}

void MeanTotals::gather(const Ranks& ranks, bool waits) {
  if (!there_.empty()) gathered_ = at::stack(there_).to(at::kCPU, /*non_blocking=*/!waits && ranks.size() == 1);
  if (ranks.size() == 1) return;
  const at::Tensor own = at::tensor(here_, at::kFloat);
  gathered_ = ranks.sum(gathered_.defined() ? own + gathered_ : own);
  std::ranges::fill(here_, 0);
}

double MeanTotals::operator[](std::size_t position) const {
  return here_[position] + (gathered_.defined() ? gathered_.const_data_ptr<float>()[position] : 0);
}

LoggedKeys::LoggedKeys(const TensorDictModule* loss, std::vector<ModulePtr> metrics, const DataSource* data)
    : metrics_(std::move(metrics)) {
  // Those of metrics.jsonl and summary.json.
  std::vector<std::string> taken{"step", "loss", "lr", "grad_norm", "step_ms"};
  if (data != nullptr) std::ranges::move(data->score_names(), std::back_inserter(taken));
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

void LoggedKeys::add_means(const TensorDict& outputs, double weight, MeanTotals& totals) const {
  const at::NoGradGuard no_grad;
  std::size_t position = 1;
  for (const Key& key : of_loss_) totals.add(position++, elements_at(outputs, key), weight);
  for (const ModulePtr& metric : metrics_) {
    const TensorDict results = metric->forward(outputs.copy());
    for (const Key& key : metric->out_keys()) totals.add(position++, elements_at(results, key), weight);
  }
}

}  // namespace tensordict::detail
