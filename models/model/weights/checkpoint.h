#pragma once

#include <tensordict/core/tensordict.h>

#include <filesystem>
#include <string>

namespace tensordict::detail {

// The files of a run folder.
constexpr const char* kRunConfig = "config.yaml";
constexpr const char* kRunCheckpoint = "checkpoint.safetensors";
constexpr const char* kRunParts = "checkpoint.parts";  // a folder
constexpr const char* kRunBest = "best.safetensors";
constexpr const char* kRunMetrics = "metrics.jsonl";
constexpr const char* kRunSummary = "summary.json";
constexpr const char* kRunPlot = "loss.svg";

/// Everything that a run needs to go on, in one safetensors file. Any parts (see parts.h) lie in a folder beside it.
struct Checkpoint {
  TensorDict tensors;         // model, random, and the algorithm's state
  int64_t step = 0;           // steps taken
  std::string config{};       // resolved YAML
  std::string vocabulary{};   // Tokenizer::to_json; empty without text
  std::string fingerprint{};  // of the data
  int64_t extended_from = 0;  // the steps taken when the run was last extended, if it was,
  int64_t extended_to = 0;    // and those that it is to take in all
  std::string schema{};       // DataSource::schema
  std::string unlogged{};     // the last step's line of the metrics, if that could not be written
  std::string files{};        // the digests of those that the config names
  std::string lacking{};      // why its parts could not be read, if so; the model needs none
};

void write_checkpoint(const Checkpoint& checkpoint, const std::filesystem::path& file);
Checkpoint read_checkpoint(const std::filesystem::path& file);
/// Removes the parts that neither the checkpoint nor the best one of this run has.
void remove_unused_parts(const std::filesystem::path& run);
/// Whether a safetensors file is one.
bool is_checkpoint(const std::filesystem::path& file);

}  // namespace tensordict::detail
