#include <tensordict/models/profile.h>
#include <tensordict/models/support/table.h>

#include <nlohmann/json.hpp>
#include <spdlog/fmt/fmt.h>

namespace tensordict {
namespace {

using Json = nlohmann::ordered_json;
using detail::format_table;
using detail::TableRow;

std::string microseconds(double value) { return fmt::format("{:.{}f}", value, value < 10 ? 2 : 1); }

std::string gather_table(const Profile& profile) {
  std::vector<TableRow> rows{{"batch", "tree", "p99", "stack", "p99", "index_select", "p99", "rows/s", "GB/s"}};
  for (const Profile::Gather& gather : profile.gather) {
    TableRow& row = rows.emplace_back(TableRow{std::to_string(gather.batch_size)});
    for (const Profile::Timing& timing : {gather.tree, gather.stack, gather.index_select}) {
      row.insert(row.end(), {microseconds(timing.median_us), microseconds(timing.p99_us)});
    }
    row.insert(row.end(), {fmt::format("{:.0f}", gather.rows_per_s), fmt::format("{:.2f}", gather.gb_per_s)});
  }
  return format_table(rows, ">>>>>>>>>", "  ");
}

TableRow timed_row(const std::string& name, const std::string& type, const Profile::Timing& timing) {
  return {name, type, microseconds(timing.median_us), microseconds(timing.p99_us)};
}

Json json_of(const Profile::Timing& timing) { return {{"median_us", timing.median_us}, {"p99_us", timing.p99_us}}; }

std::string dump(const Json& json, int indent) {
  return json.dump(indent, ' ', false, Json::error_handler_t::replace) + '\n';
}

}  // namespace

std::string to_table(const Profile& profile) {
  std::string text = c10::str("Median and 99th percentile times in microseconds, on ", profile.threads,
                              profile.threads == 1 ? " thread" : " threads", "\n\nGather from ", profile.nodes,
                              " nodes\n", gather_table(profile));
  const std::size_t steps = profile.passes.empty() ? 0 : profile.modules.size() / profile.passes.size();
  auto module = profile.modules.begin();
  for (const Profile::Pass& pass : profile.passes) {
    std::vector<TableRow> rows{{"step", "type", "median", "p99", "share"}};
    for (std::size_t i = 0; i < steps; ++i, ++module) {
      rows.push_back(timed_row(module->name, module->type, module->forward));
      rows.back().push_back(fmt::format("{:.1f}%", 100 * module->share));
    }
    rows.push_back(timed_row("(forward)", "", pass.forward));
    if (pass.backward) rows.push_back(timed_row("(backward)", "", *pass.backward));
    text += c10::str("\nModules at batch size ", pass.batch_size, ", from ", pass.forward.samples, " samples\n",
                     format_table(rows, "<<>>>", "  "));
  }
  return text;
}

std::string to_json(const Profile& profile) {
  Json gathers = Json::array();
  for (const Profile::Gather& gather : profile.gather) {
    gathers.push_back({{"batch_size", gather.batch_size},
                       {"samples", gather.tree.samples},
                       {"tree", json_of(gather.tree)},
                       {"stack", json_of(gather.stack)},
                       {"index_select", json_of(gather.index_select)},
                       {"bytes", gather.bytes},
                       {"rows_per_s", gather.rows_per_s},
                       {"gb_per_s", gather.gb_per_s}});
  }
  Json modules = Json::array();
  for (const Profile::Module& module : profile.modules) {
    modules.push_back({{"batch_size", module.batch_size},
                       {"samples", module.forward.samples},
                       {"name", module.name},
                       {"type", module.type},
                       {"forward", json_of(module.forward)},
                       {"share", module.share}});
  }
  Json passes = Json::array();
  for (const Profile::Pass& pass : profile.passes) {
    passes.push_back({{"batch_size", pass.batch_size},
                      {"samples", pass.forward.samples},
                      {"forward", json_of(pass.forward)},
                      {"backward", pass.backward ? json_of(*pass.backward) : Json()}});
  }
  return dump({{"threads", profile.threads},
               {"nodes", profile.nodes},
               {"gather", gathers},
               {"modules", modules},
               {"passes", passes}},
              2);
}

std::string to_chrome_trace(const Profile& profile) {
  Json events = Json::array();
  for (const Profile::Span& span : profile.spans) {
    events.push_back({{"name", span.name},
                      {"ph", "X"},
                      {"ts", span.start_us},
                      {"dur", span.duration_us},
                      {"pid", 0},
                      {"tid", 0},
                      {"args", {{"batch_size", span.batch_size}}}});
  }
  return dump({{"traceEvents", events}}, -1);
}

}  // namespace tensordict
