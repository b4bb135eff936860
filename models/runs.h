#pragma once

// Reads and compares run folders, lays out sweeps, and keeps outputs from replacing their files.

#include <tensordict/models/dataset.h>

#include <filesystem>
#include <span>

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

/// The runs of a sweep's folder that have begun, or else just `folder`.
std::vector<std::filesystem::path> find_runs(const std::filesystem::path& folder);

/// A mean and its 95% confidence interval, by Student's t. One value has no interval, and none no mean: they are NaN.
struct Estimate {
  double mean = 0;
  double low = 0;
  double high = 0;
  int64_t count = 0;
};
Estimate estimate_mean(std::span<const double> values);

struct Comparison {
  std::string table;  ///< The fields in which the configs differ, and the results.
  std::string json;   ///< The same, as docs/experiments.md describes it.
};

/// Runs that differ only in fields named `seed` are a group, whose results are estimates. With a `plot` path, also
/// writes an SVG there with each group's mean curves and their intervals.
Comparison compare_runs(const std::vector<RunRecord>& runs, const std::filesystem::path& plot = {});

/// One choice among the values of a sweep.
struct Combination {
  std::vector<std::string> overrides;
  std::filesystem::path folder;

  std::filesystem::path run(int64_t seed) const { return folder / ("seed=" + std::to_string(seed)); }
};

/// "key=a,[b,c]" as "key=a" and "key=[b,c]". Commas within brackets or quotes do not part values.
std::vector<std::string> split_override(const std::string& text);
/// Every combination of `fields` such as "key=a,b", each with the place in `folder` that it has from an earlier sweep,
/// or a new one. Writes nothing. Throws ConfigError for a mistake in them, and IoError if `folder` holds other files.
std::vector<Combination> plan_sweep(const std::filesystem::path& folder, const std::vector<std::string>& fields);
/// The same, and then makes the folders and lists them in sweep.json.
std::vector<Combination> begin_sweep(const std::filesystem::path& folder, const std::vector<std::string>& fields);

/// Throws IoError if writing `output` would replace a file of any run, one of `sources`, or a part of one. Links are
/// followed. A source that is a config, a run or a checkpoint also stands for the files that its config names, with
/// `overrides` and without. Empty and missing sources are passed over, and so is an empty `output`.
void check_output(const std::filesystem::path& output, const std::vector<std::filesystem::path>& sources,
                  const std::vector<std::string>& overrides = {});

}  // namespace tensordict
