#include <tensordict/core/support/message.h>
#include <tensordict/models/config/support/raw.h>
#include <tensordict/models/rl/column.h>
#include <tensordict/models/rl/gae.h>

namespace tensordict::rl {

void gae(TensorDict steps, const GaeOptions& options) {
  using detail::fail;
  for (const auto& [name, factor] : {std::pair{"gamma", options.gamma}, std::pair{"lambda", options.lambda}}) {
    if (factor >= 0 && factor <= 1) continue;
    fail<ConfigError>("gae: ", name, " must be from 0 to 1, got ", factor);
  }
  if (steps.dim() == 0) fail<ShapeError>("gae: the batch size is [], so there is no dimension of time");
  const auto read = [&](const Key& key, at::ScalarType dtype) {
    const at::Tensor entry = steps.get(key);
    if (entry.numel() != steps.numel()) {
      fail<ShapeError>("gae: ", detail::quote_key(key), " has shape ", entry.sizes(),
                       ", expected one number for each step of ", steps.batch_size());
    }
    return detail::readable(entry.detach(), dtype);
  };
  const at::Tensor values = read("value", at::kFloat);
  const at::Tensor next_values = read({"next", "value"}, at::kFloat);
  const at::Tensor rewards = read({"next", "reward"}, at::kFloat);
  const at::Tensor terminations = read({"next", "terminated"}, at::kBool);
  const at::Tensor ends = read({"next", "done"}, at::kBool);
  const at::Tensor instances =
      steps.contains(internal::instance_key()) ? read(internal::instance_key(), at::kInt) : at::Tensor();
  const at::Tensor advantages = at::empty(steps.batch_size(), at::kFloat);

  const auto* value = values.const_data_ptr<float>();
  const auto* next_value = next_values.const_data_ptr<float>();
  const auto* reward = rewards.const_data_ptr<float>();
  const auto* terminated = terminations.const_data_ptr<bool>();
  const auto* done = ends.const_data_ptr<bool>();
  const int* instance = instances.defined() ? instances.const_data_ptr<int>() : nullptr;
  auto* advantage = advantages.mutable_data_ptr<float>();
  const int64_t length = steps.size(-1);
  const int64_t total = steps.numel();
  for (int64_t first = 0; first < total; first += length) {
    double later = 0;
    for (int64_t t = first + length - 1; t >= first; --t) {
      if (instance != nullptr && t + 1 < total && instance[t] != instance[t + 1]) later = 0;
      const double surprise = reward[t] + (terminated[t] ? 0 : options.gamma * next_value[t]) - value[t];
      later = surprise + (done[t] || terminated[t] ? 0 : options.gamma * options.lambda * later);
      advantage[t] = static_cast<float>(later);
    }
  }
  const at::Device device = steps.get("value").device();
  steps.update(TensorDict(
      {{"advantage", advantages.to(device)}, {"return", (advantages + values.view_as(advantages)).to(device)}},
      steps.batch_size()));
}

}  // namespace tensordict::rl
