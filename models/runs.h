#pragma once

// Reads run folders, and keeps outputs from replacing their files.

#include <tensordict/models/dataset.h>

#include <filesystem>

namespace tensordict {

/// An object with whole numbers as integers, and null for what is not finite.
std::string to_json(const Metrics& metrics);

struct CurvePoint {
  int64_t step;  ///< Counts from 1.
  double value;
};

/// Every logged value, by name and in order of the steps.
using History = std::map<std::string, std::vector<CurvePoint>>;

struct RunRecord {
  std::string name;                           ///< The path, as it was given.
  std::map<std::string, std::string> config;  ///< Each value under its dotted path.
  History history;
  Metrics summary;  ///< Of summary.json; for an unfinished run, `steps` and the latest evaluation.
  bool finished = false;
};

/// Throws IoError unless `folder` holds a run, which may be going on.
RunRecord read_run(const std::filesystem::path& folder);

struct Comparison {
  std::string table;  ///< The fields in which the configs differ, and the results.
  std::string json;   ///< The same, as docs/training.md describes it.
};

/// With a `plot` path, also writes an SVG there with the curves of all the runs.
Comparison compare_runs(const std::vector<RunRecord>& runs, const std::filesystem::path& plot = {});

/// Throws IoError if writing `output` would replace a file of any run, one of `sources`, or a part of one. Links are
/// followed. A source that is a config, a run or a checkpoint also stands for the files that its config names, with
/// `overrides` and without. Empty and missing sources are passed over, and so is an empty `output`.
void check_output(const std::filesystem::path& output, const std::vector<std::filesystem::path>& sources,
                  const std::vector<std::string>& overrides = {});

}  // namespace tensordict
