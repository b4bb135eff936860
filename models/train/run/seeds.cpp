#include <tensordict/models/config/document.h>
#include <tensordict/models/train/run/seeds.h>

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

namespace tensordict {
namespace detail {
namespace {

/// The chance that Student's t lies within sqrt(freedom) * tan(angle) of 0: Abramowitz and Stegun, 26.7.3 and 26.7.4.
double t_coverage(double angle, int64_t freedom) {
  const bool odd = freedom % 2 == 1;
  const double cosine = std::cos(angle);
  double sum = 0;
  double term = odd ? cosine : 1;
  for (int64_t power = odd ? 1 : 0; power <= freedom - 2; power += 2) {
    sum += term;
    term *= cosine * cosine * static_cast<double>(power + 1) / static_cast<double>(power + 2);
  }
  return odd ? (angle + std::sin(angle) * sum) * 2 / std::numbers::pi : std::sin(angle) * sum;
}

/// The 97.5th percentile of Student's t.
double t_for_95_percent(int64_t freedom) {
  const auto n = static_cast<double>(freedom);
  if (freedom > 1000) {  // Their 26.7.5, which is then right to eight digits.
    constexpr double z = 1.959963984540054;
    return z + (std::pow(z, 3) + z) / (4 * n) + (5 * std::pow(z, 5) + 16 * std::pow(z, 3) + 3 * z) / (96 * n * n);
  }
  double low = 0;
  double high = std::numbers::pi / 2;
  for (int halving = 0; halving < 50; ++halving) {
    const double middle = std::midpoint(low, high);
    (t_coverage(middle, freedom) < 0.95 ? low : high) = middle;
  }
  return std::sqrt(n) * std::tan(low);
}

/// Its seeds, and the rest.
std::pair<FlatConfig, FlatConfig> part_seeds(FlatConfig config) {
  const auto is_seed = [](const auto& field) { return field.first == "seed" || field.first.ends_with(".seed"); };
  FlatConfig seeds;
  std::ranges::copy_if(config, std::inserter(seeds, seeds.end()), is_seed);
  std::erase_if(config, is_seed);
  std::erase_if(seeds, [](const auto& field) { return field.second == "0"; });  // as if it were left out
  return {std::move(seeds), std::move(config)};
}

/// The folder that holds this group and no other run, as in a sweep; or else by its first run.
std::string name_of_group(const SeedGroup& group, const std::vector<RunRecord>& all) {
  if (group.runs.size() == 1) return group.runs[0]->name;
  std::string folder = std::filesystem::path(group.runs[0]->name).parent_path().string();
  const auto lies_there = [&](const RunRecord& run) { return run.name.starts_with(folder + "/"); };
  if (!folder.empty() && std::ranges::count_if(all, lies_there) == std::ssize(group.runs) &&
      std::ranges::all_of(group.runs, [&](const RunRecord* run) { return lies_there(*run); })) {
    return folder;
  }
  return c10::str(group.runs[0]->name, " and ", group.runs.size() - 1, " more");
}

}  // namespace

Estimate SeedGroup::estimate(const std::string& result) const {
  std::vector<double> values;
  for (const RunRecord* run : counted) {
    const auto found = run->summary.find(result);
    if (found != run->summary.end() && std::isfinite(found->second)) values.push_back(found->second);
  }
  return estimate_mean(values);
}

std::vector<SeedGroup> group_by_seeds(const std::vector<RunRecord>& runs) {
  std::vector<SeedGroup> groups;
  std::map<std::pair<FlatConfig, FlatConfig>, int64_t> repeats;
  std::map<std::pair<FlatConfig, int64_t>, std::size_t> places;
  for (const RunRecord& run : runs) {
    const auto parts = part_seeds(run.config);
    const auto [place, is_new] = places.try_emplace({parts.second, repeats[parts]++}, groups.size());
    if (is_new) groups.emplace_back();
    SeedGroup& group = groups[place->second];
    group.runs.push_back(&run);
    if (run.finished) group.counted.push_back(&run);
  }
  for (SeedGroup& group : groups) {
    if (group.counted.empty()) group.counted = group.runs;
    group.name = name_of_group(group, runs);
  }
  return groups;
}

}  // namespace detail

Estimate estimate_mean(std::span<const double> values) {
  const int64_t count = std::ssize(values);
  if (count < 2) return {count == 1 ? values[0] : NAN, NAN, NAN, count};
  // From the first value, so that equal ones give exactly that.
  double shift = 0;
  for (const double value : values) shift += value - values[0];
  const double mean = values[0] + shift / static_cast<double>(count);
  double squares = 0;
  for (const double value : values) squares += (value - mean) * (value - mean);
  const double error = std::sqrt(squares / static_cast<double>(count - 1) / static_cast<double>(count));
  const double half = detail::t_for_95_percent(count - 1) * error;
  return {mean, mean - half, mean + half, count};
}

}  // namespace tensordict
