#pragma once

#include <tensordict/core/tensordict.h>

#include <filesystem>
#include <string>

namespace tensordict::detail {

// The files of a run folder.
constexpr const char* kRunConfig = "config.yaml";
constexpr const char* kRunCheckpoint = "checkpoint.safetensors";
constexpr const char* kRunMetrics = "metrics.jsonl";
constexpr const char* kRunSummary = "summary.json";
constexpr const char* kRunPlot = "loss.svg";

/// Everything that a run needs to go on, in one safetensors file.
struct Checkpoint {
  TensorDict tensors;         // model, loss, optimizer, random and data
  int64_t step = 0;           // steps taken
  std::string config{};       // resolved YAML
  std::string vocabulary{};   // Tokenizer::to_json; empty without text
  std::string fingerprint{};  // of the data
};

void write_checkpoint(const Checkpoint& checkpoint, const std::filesystem::path& file);
Checkpoint read_checkpoint(const std::filesystem::path& file);

/// A state dict from a run folder, a checkpoint, a Hugging Face GPT-2 folder or any stored tensordict.
TensorDict read_weights(const std::filesystem::path& path);

}  // namespace tensordict::detail
