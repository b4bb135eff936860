#pragma once

#include <tensordict/models/config.h>
#include <tensordict/nn/adamw.h>

#include <optional>

namespace tensordict::detail {

/// A linear warm-up to `peak`, then a cosine down to `last` at the final step.
struct Schedule {
  double peak;
  double last;
  int64_t warmup_steps;
  int64_t steps;

  /// `step` counts from 0.
  double rate(int64_t step) const;
};

/// The `train` and `optimizer` sections; docs/configs.md explains each field.
struct Settings {
  int64_t steps = 0;
  int64_t batch_size = 0;
  int64_t seed = 0;
  int64_t threads = 0;  // 0 leaves LibTorch's choice
  at::Device device = at::kCPU;
  bool bfloat16 = false;
  int64_t eval_every = 0;  // 0 for only at the end
  int64_t checkpoint_every = 0;
  std::optional<std::filesystem::path> init;

  Schedule schedule{};
  AdamWOptions adamw;
  double clip = 0;
};

/// Reports unknown fields in both sections. Does not check that the device exists.
Settings read_settings(const Config& root);

/// Throws ConfigError unless `name` is the CPU or a GPU.
at::Device parse_device(const std::string& name);

}  // namespace tensordict::detail
