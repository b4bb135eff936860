#include <tensordict/models/config/forests.h>
#include <tensordict/models/fitted.h>
#include <tensordict/models/modules/flat.h>
#include <tensordict/nn/support/scopes.h>

#include <c10/util/ScopeExit.h>
#include <c10/util/accumulate.h>

#include <ranges>
#include <span>

namespace tensordict {
namespace {

void add_read_keys(const TensorDictModule& module, Keys& keys) {
  std::ranges::move(detail::keys_read_by(module), std::back_inserter(keys));
}

/// Those of `steps` that `keys` depend on, in order.
std::vector<ModulePtr> steps_behind(std::span<const ModulePtr> steps, Keys keys) {
  const auto overlap = [](const Key& a, const Key& b) { return a.starts_with(b) || b.starts_with(a); };
  std::vector<ModulePtr> needed;
  for (const ModulePtr& step : std::views::reverse(steps)) {
    if (std::ranges::find_first_of(step->out_keys(), keys, overlap) == step->out_keys().end()) continue;
    needed.push_back(step);
    add_read_keys(*step, keys);
  }
  std::ranges::reverse(needed);
  return needed;
}

void for_each_training_batch(DataSource& data, const std::function<void(const TensorDict&)>& visit) {
  constexpr int64_t kSamples = 16'384;
  constexpr int64_t kElements = 1 << 15;
  int64_t elements = 1;
  for (const auto& entry : data.specs()) elements += c10::multiply_integers(entry.second.shape);
  const int64_t rows = std::max<int64_t>(kElements / elements, 1);
  auto* const finite = dynamic_cast<FiniteSource*>(&data);
  const int64_t total = finite != nullptr ? finite->training_size() : kSamples;
  at::Generator generator = at::detail::createCPUGenerator(0);
  for (int64_t start = 0; start < total; start += rows) {
    const int64_t count = std::min(rows, total - start);
    visit(finite != nullptr ? finite->training(start, count) : data.sample(count, generator));
  }
}

}  // namespace

void FittedModule::compute(TensorDict& td) {
  if (observing_) observe(td);
  transform(td);
}

void observe(const ModulePtr& module, const TensorDict& batch) {
  std::vector<FittedModule*> observers;
  Keys keys;
  for (const ModulePtr& step : detail::flat_steps(module)) {
    for (const auto& part : step->modules()) {
      auto* const fitted = dynamic_cast<FittedModule*>(part.get());
      if (fitted == nullptr) continue;
      observers.push_back(fitted);
      keys.insert(keys.end(), step->out_keys().begin(), step->out_keys().end());
    }
  }
  const detail::Evaluating evaluating(*module);
  const auto stop = c10::make_scope_exit([&] {
    for (FittedModule* fitted : observers) fitted->observing_ = false;
  });
  for (FittedModule* fitted : observers) fitted->observing_ = true;
  const TensorDict td = batch.copy();
  for (const ModulePtr& step : steps_behind(detail::flat_steps(module), keys)) step->forward(td);
}

void fit(const std::vector<ModulePtr>& modules, DataSource& data, at::Device device) {
  std::vector<ModulePtr> steps;
  for (const ModulePtr& module : modules) std::ranges::move(detail::flat_steps(module), std::back_inserter(steps));
  // What follows the model is its loss, which sees only the labelled nodes of a forest.
  const std::size_t of_model =
      modules.empty() || !detail::are_forests(data.specs()) ? steps.size() : detail::flat_steps(modules[0]).size();
  const auto is_of_loss = [&](const ModulePtr& step) {
    return std::ranges::count(std::span(steps).first(of_model), step) == 0;
  };
  for (std::size_t i = 0; i < steps.size(); ++i) {
    for (const auto& part : steps[i]->modules()) {
      auto* const fitted = dynamic_cast<FittedModule*>(part.get());
      if (fitted == nullptr || fitted->is_fitted()) continue;
      // What reaches a module inside another is known only by running the outer one.
      const bool is_inside = part != steps[i];
      Keys keys = fitted->observed_keys();
      if (is_inside) add_read_keys(*steps[i], keys);
      std::vector<ModulePtr> needed = steps_behind(std::span(steps).first(i), keys);
      if (is_inside) needed.push_back(steps[i]);
      const at::NoGradGuard no_grad;
      const detail::KeepRandomState random_state;
      fitted->observing_ = is_inside;
      const auto stop = c10::make_scope_exit([&] { fitted->observing_ = false; });
      for_each_training_batch(data, [&](const TensorDict& rows) {
        TensorDict batch = rows.to(device).copy();
        for (const ModulePtr& step : needed) {
          if (is_of_loss(step)) batch = detail::labelled_rows(batch);
          const detail::Evaluating evaluating(*step);
          step->forward(batch);
        }
        if (!is_inside) fitted->observe(i < of_model ? batch : detail::labelled_rows(batch));
      });
    }
  }
}

}  // namespace tensordict
