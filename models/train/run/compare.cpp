#include <tensordict/core/io/files.h>
#include <tensordict/core/io/json.h>
#include <tensordict/core/support/message.h>
#include <tensordict/models/config/document.h>
#include <tensordict/models/config/support/table.h>
#include <tensordict/models/runs.h>
#include <tensordict/models/train/run/plot.h>

#include <spdlog/fmt/fmt.h>

#include <cmath>
#include <set>

namespace tensordict {

using namespace detail;

namespace {

std::string show_number(double value) {
  return value == std::trunc(value) && std::abs(value) < 1e15 ? fmt::format("{}", value) : fmt::format("{:.5g}", value);
}

std::string show_result(const SeedGroup& group, const std::string& name) {
  const Estimate estimate = group.estimate(name);
  if (estimate.count == 0) return "-";
  std::string text = show_number(estimate.mean);
  if (const double half = estimate.high - estimate.mean; half > 0) {
    text += " +- " + (half < 1000 ? fmt::format("{:.3g}", half) : show_number(std::round(half)));
  }
  return estimate.count < std::ssize(group.counted) ? fmt::format("{} (n = {})", text, estimate.count) : text;
}

std::string show_count(const SeedGroup& group) {
  const std::size_t others = group.runs.size() - group.counted.size();
  return std::to_string(group.counted.size()) + (others > 0 ? fmt::format(" (and {} unfinished)", others) : "");
}

std::string show_field(const SeedGroup& group, const std::string& path) {
  std::vector<std::string> values;
  for (const RunRecord* run : group.runs) {
    if (std::string value = value_at(run->config, path); std::ranges::count(values, value) == 0)
      values.push_back(std::move(value));
  }
  return values.size() > 3 ? values.front() + ", ..., " + values.back() : c10::Join(", ", values);
}

/// As many columns side by side as a screen takes, and then the next ones. The first is repeated.
std::string format_in_blocks(const std::vector<TableRow>& rows) {
  constexpr std::size_t kScreenWidth = 120;
  const auto width_of = [&](std::size_t column) {
    std::size_t width = 0;
    for (const TableRow& row : rows) width = std::max(width, row.empty() ? 0 : row[column].size());
    return width + 2;
  };
  std::string text;
  for (std::size_t first = 1, end = 1; first < rows[0].size(); first = end) {
    std::size_t width = width_of(0) + width_of(end++);
    while (end < rows[0].size() && (end - first < 2 || width + width_of(end) <= kScreenWidth)) width += width_of(end++);
    std::vector<TableRow> block = rows;
    for (TableRow& row : block) {
      if (row.empty()) continue;
      row.resize(end);
      row.erase(row.begin() + 1, row.begin() + static_cast<std::ptrdiff_t>(first));
    }
    text += (first > 1 ? "\n" : "") + format_table(block, std::string(end - first + 1, '<'));
  }
  return text;
}

std::set<std::string> result_names(const std::vector<const RunRecord*>& runs) {
  std::set<std::string> names;
  for (const RunRecord* run : runs) {
    for (const auto& entry : run->summary) names.insert(entry.first);
  }
  return names;
}

std::string comparison_table(const std::vector<SeedGroup>& groups, const std::vector<std::string>& differing) {
  std::vector<TableRow> rows;
  const auto add_row = [&](const std::string& title, const std::function<std::string(const SeedGroup&)>& cell) {
    TableRow& row = rows.emplace_back(TableRow{title});
    for (const SeedGroup& group : groups) row.push_back(cell(group));
  };
  add_row("", [](const SeedGroup& group) { return group.name + (group.counted[0]->finished ? "" : " (unfinished)"); });
  for (const std::string& path : differing)
    add_row(path, [&](const SeedGroup& group) { return show_field(group, path); });
  if (!differing.empty()) rows.emplace_back();
  const bool has_seeds = std::ranges::any_of(groups, [](const SeedGroup& group) { return group.runs.size() > 1; });
  if (has_seeds) add_row("n", show_count);
  std::set<std::string> names;
  for (const SeedGroup& group : groups) names.merge(result_names(group.counted));
  const auto lacks_loss = [](const SeedGroup& group) { return group.estimate("val_loss").count == 0; };
  if (names.size() > 1 && std::ranges::all_of(groups, lacks_loss)) names.erase("val_loss");
  for (const std::string& name : names) add_row(name, [&](const SeedGroup& group) { return show_result(group, name); });
  return format_in_blocks(rows) + (has_seeds ? "\nMeans over n seeds, +- their 95% intervals.\n"
                                   : differing.empty() && groups.size() > 1 ? "\nTheir configs are the same.\n"
                                                                            : "");
}

Json group_json(const SeedGroup& group) {
  Json results = Json::object();
  for (const std::string& name : result_names(group.counted)) {
    const auto [mean, low, high, count] = group.estimate(name);
    results[name] = {{"mean", mean}, {"low", low}, {"high", high}, {"n", count}};
  }
  return {{"name", repair_utf8(group.name)}, {"n", group.counted.size()}, {"results", results}};
}

std::string comparison_json(const std::vector<RunRecord>& runs, const std::vector<SeedGroup>& groups,
                            const std::vector<std::string>& differing) {
  Json list = Json::array();
  for (const RunRecord& run : runs) {
    Json config = Json::object();
    for (const std::string& path : differing)
      config[path] = run.config.contains(path) ? Json(repair_utf8(run.config.at(path))) : Json();
    list.push_back({{"run", repair_utf8(run.name)},
                    {"finished", run.finished},
                    {"config", config},
                    {"results", Json::parse(to_json(run.summary))}});
  }
  for (const SeedGroup& group : groups) {
    const Json estimates = group_json(group);
    for (const RunRecord* run : group.runs) list[run - runs.data()]["group"] = estimates;
  }
  return list.dump(2) + '\n';
}

}  // namespace

Comparison compare_runs(const std::vector<RunRecord>& runs, const std::filesystem::path& plot) {
  if (runs.empty()) fail<ConfigError>("compare_runs: there are no runs");
  std::vector<FlatConfig> configs;
  configs.reserve(runs.size());
  for (const RunRecord& run : runs) configs.push_back(run.config);
  const std::vector<std::string> differing = differing_paths(configs);
  const std::vector<SeedGroup> groups = group_by_seeds(runs);
  if (!plot.empty()) write_file(plot, comparison_svg(groups));
  return {comparison_table(groups, differing), comparison_json(runs, groups, differing)};
}

}  // namespace tensordict
