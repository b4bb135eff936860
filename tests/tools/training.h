#pragma once

// A small model with dropout, for tests of training.

#include <tensordict/core/io.h>
#include <tensordict/core/ops.h>
#include <tensordict/models/model/weights/checkpoint.h>

#include <nlohmann/json.hpp>

#include <sstream>

#include "support/cli.h"
#include "support/files.h"

namespace tensordict::testing {

/// Writes rows whose label says which half of a plane they are in, and a config that learns it. Returns the config.
inline std::string write_classifier(const TempDir& dir, uint64_t data_seed = 0) {
  at::manual_seed(data_seed);
  const at::Tensor points = at::randn({400, 2});
  save(TensorDict({{"x", points}, {"label", points.sum(1).gt(0).to(at::kLong)}}, {400}), dir / "rows.safetensors");
  return dir
      .write("classifier.yaml", R"(
data: {type: tensordict, path: rows.safetensors, accuracy: [logits, label]}
model:
  type: sequential
  modules:
    - {type: linear, name: trunk, in_keys: [x], out_keys: [h], out_features: 16}
    - {type: tanh, in_keys: [h], out_keys: [h]}
    - {type: dropout, in_keys: [h], out_keys: [h], p: 0.1}
    - {type: linear, name: head, in_keys: [h], out_keys: [logits], out_features: 2}
loss: {type: cross_entropy, in_keys: [logits, label]}
optimizer: {lr: 0.02, warmup_steps: 5, clip: 1.0}
train: {steps: 60, batch_size: 16, eval_every: 20, checkpoint_every: 25, threads: 1}
)")
      .string();
}

inline nlohmann::json read_summary(const std::filesystem::path& run) {
  return nlohmann::json::parse(read_text(run / "summary.json"));
}

inline std::vector<nlohmann::json> read_metrics(const std::filesystem::path& run) {
  std::vector<nlohmann::json> records;
  std::istringstream lines(read_text(run / "metrics.jsonl"));
  for (std::string line; std::getline(lines, line);) records.push_back(nlohmann::json::parse(line));
  return records;
}

/// The steps that the run's checkpoint has taken; 0 without one.
inline int64_t saved_step(const std::filesystem::path& run) {
  const std::filesystem::path file = run / "checkpoint.safetensors";
  return std::filesystem::exists(file) ? detail::read_checkpoint(file).step : 0;
}

inline TensorDict read_model(const std::filesystem::path& run) {
  return load(run / "checkpoint.safetensors").get_tensordict("model");
}

inline void check_same_run(const std::filesystem::path& a, const std::filesystem::path& b) {
  CHECK(equal(load(a / "checkpoint.safetensors"), load(b / "checkpoint.safetensors")));
  const auto untimed = [](const std::filesystem::path& run) {
    std::vector<nlohmann::json> records = read_metrics(run);
    for (nlohmann::json& record : records) record.erase("step_ms");
    return records;
  };
  CHECK((untimed(a) == untimed(b)));
  CHECK(read_summary(a)["val_loss"] == read_summary(b)["val_loss"]);
}

}  // namespace tensordict::testing
