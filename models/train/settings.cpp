#include <tensordict/core/support/message.h>
#include <tensordict/models/config/document.h>
#include <tensordict/models/train/settings.h>

#include <cmath>
#include <limits>
#include <numbers>

namespace tensordict::detail {
namespace {

void read_train(const Config& train, Settings& settings) {
  constexpr int64_t kMostRows = 1 << 24;
  constexpr int64_t kMostThreads = 1024;
  settings.steps = train.get_count("steps", 1000);
  settings.batch_size = train.get_count("batch_size", 64);
  if (settings.batch_size > kMostRows) train.fail("batch_size", c10::str("a batch has at most ", kMostRows, " rows"));
  settings.seed = train.get<int64_t>("seed", 0);
  settings.threads = train.get_count("threads", 0, 0);
  if (settings.threads > kMostThreads)
    train.fail("threads", c10::str("at most ", kMostThreads, " threads are allowed"));
  const auto device = train.get<std::string>("device", "cpu");
  try {
    settings.device = parse_device(device);
  } catch (const ConfigError& error) {
    train.fail("device", error.what());
  }
  settings.bfloat16 = train.get_choice("precision", {"float32", "bfloat16"}) == "bfloat16";
  settings.eval_every = train.get_count("eval_every", 500, 0);
  settings.checkpoint_every = train.get_count("checkpoint_every", 500, 0);
  if (train.has("init")) settings.init = train.get<std::filesystem::path>("init");
  check_all_read(train);
}

void read_optimizer(const Config& optimizer, Settings& settings) {
  constexpr double kLargest = std::numeric_limits<float>::max();
  optimizer.get_choice("type", {"adamw"});
  const double peak = optimizer.get_within("lr", 1e-3, 0, kLargest);
  settings.schedule = {peak, optimizer.get_within("final_lr", peak / 10, 0, kLargest),
                       optimizer.get_count("warmup_steps", 0, 0), settings.steps};
  const auto betas = optimizer.get<std::vector<double>>("betas", {0.9, 0.999});
  if (betas.size() != 2 || !std::ranges::all_of(betas, [](double beta) { return beta >= 0 && beta < 1; })) {
    optimizer.fail("betas", "betas must be two numbers from 0 to less than 1");
  }
  settings.adamw = {.lr = peak,
                    .beta1 = betas[0],
                    .beta2 = betas[1],
                    .eps = optimizer.get_within("eps", 1e-8, 1e-30, 1),
                    .weight_decay = optimizer.get_within("weight_decay", 0.01, 0, kLargest)};
  settings.clip = optimizer.get_within("clip", 0, 0, kLargest);
  check_all_read(optimizer);
}

}  // namespace

double Schedule::rate(int64_t step) const {
  if (step < warmup_steps) return peak * static_cast<double>(step + 1) / static_cast<double>(warmup_steps);
  const double done =
      static_cast<double>(step - warmup_steps) / static_cast<double>(std::max<int64_t>(steps - 1 - warmup_steps, 1));
  return last + (peak - last) * (1 + std::cos(std::numbers::pi * done)) / 2;
}

Settings read_settings(const Config& root) {
  Settings settings;
  read_train(root.section("train"), settings);
  read_optimizer(root.section("optimizer"), settings);
  return settings;
}

at::Device parse_device(const std::string& name) {
  try {
    const at::Device device(name);
    if (device.is_cpu() || device.is_cuda()) return device;
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): reported below, in fewer words
  }
  fail<ConfigError>("the device must be cpu, cuda or cuda:N, not ", quote(name));
}

}  // namespace tensordict::detail
