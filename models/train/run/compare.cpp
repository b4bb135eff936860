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

std::string show_result(const Metrics& summary, const std::string& name) {
  if (!summary.contains(name) || !std::isfinite(summary.at(name))) return "-";
  const double value = summary.at(name);
  return value == std::trunc(value) ? fmt::format("{}", value) : fmt::format("{:.5g}", value);
}

std::string comparison_table(const std::vector<RunRecord>& runs, const std::vector<std::string>& differing) {
  std::vector<TableRow> rows;
  const auto add_row = [&](const std::string& title, const std::function<std::string(const RunRecord&)>& cell) {
    TableRow& row = rows.emplace_back(TableRow{title});
    for (const RunRecord& run : runs) row.push_back(cell(run));
  };
  add_row("", [](const RunRecord& run) { return run.name + (run.finished ? "" : " (unfinished)"); });
  for (const std::string& path : differing)
    add_row(path, [&](const RunRecord& run) { return value_at(run.config, path); });
  if (!differing.empty()) rows.emplace_back();
  std::set<std::string> names;
  for (const RunRecord& run : runs) {
    for (const auto& entry : run.summary) names.insert(entry.first);
  }
  for (const std::string& name : names)
    add_row(name, [&](const RunRecord& run) { return show_result(run.summary, name); });
  return format_table(rows, std::string(runs.size() + 1, '<')) +
         (differing.empty() && runs.size() > 1 ? "\nTheir configs are the same.\n" : "");
}

std::string comparison_json(const std::vector<RunRecord>& runs, const std::vector<std::string>& differing) {
  Json list = Json::array();
  for (const RunRecord& run : runs) {
    Json config = Json::object();
    for (const std::string& path : differing)
      config[path] = run.config.contains(path) ? Json(run.config.at(path)) : Json();
    list.push_back({{"run", repair_utf8(run.name)},
                    {"finished", run.finished},
                    {"config", config},
                    {"results", Json::parse(to_json(run.summary))}});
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
  if (!plot.empty()) write_file(plot, comparison_svg(runs));
  return {comparison_table(runs, differing), comparison_json(runs, differing)};
}

}  // namespace tensordict
