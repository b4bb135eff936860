#include <tensordict/models/profile/summary.h>

#include <nlohmann/json.hpp>

#include <ranges>

namespace tensordict {
namespace {

using OrderedJson = nlohmann::ordered_json;

OrderedJson json_of(const Profile::Timing& timing) {
  return {{"median_us", timing.median_us}, {"p99_us", timing.p99_us}};
}

OrderedJson json_of(const Profile::Work& work) {
  constexpr int kListedOperations = 5;
  OrderedJson operations = OrderedJson::array();
  for (const Profile::Operation& one : work.operations | std::views::take(kListedOperations)) {
    operations.push_back(
        {{"name", one.name}, {"median_us", one.median_us}, {"calls", one.calls}, {"flops", one.flops}});
  }
  return {{"median_us", work.median_us},
          {"p99_us", work.p99_us},
          {"own_us", work.own_us},
          {"flops", work.flops},
          {"gflop_per_s", work.gflop_per_s()},
          {"allocations", work.allocations},
          {"allocated_bytes", work.allocated_bytes},
          {"operations", operations}};
}

OrderedJson json_of(const std::vector<Profile::Kernel>& kernels) {
  OrderedJson list = OrderedJson::array();
  for (const Profile::Kernel& kernel : kernels) {
    list.push_back({{"name", kernel.name},
                    {"module", kernel.where},
                    {"calls", kernel.calls},
                    {"mean_us", kernel.mean_us},
                    {"flops", kernel.flops},
                    {"bytes", kernel.bytes}});
  }
  return list;
}

OrderedJson json_of(const std::vector<Profile::Phase>& phases) {
  OrderedJson list = OrderedJson::array();
  for (const Profile::Phase& phase : phases) {
    list.push_back(
        {{"name", phase.name}, {"calls", phase.calls}, {"mean_us", phase.mean_us}, {"phases", json_of(phase.phases)}});
  }
  return list;
}

OrderedJson json_of(const Profile::Steps& steps) {
  return {{"samples", steps.samples},    {"mean_us", steps.mean_us},        {"first_steps", steps.first_steps},
          {"first_us", steps.first_us},  {"phases", json_of(steps.phases)}, {"kernels", json_of(steps.kernels)},
          {"fallbacks", steps.fallbacks}};
}

OrderedJson json_of(const Profile::Compiled& compiled) {
  return {{"forward", json_of(compiled.forward)},
          {"run", json_of(compiled.run)},
          {"fallbacks", compiled.fallbacks},
          {"kernels", json_of(compiled.kernels)}};
}

template <class T>
OrderedJson json_of(const std::optional<T>& value) {
  return value ? json_of(*value) : OrderedJson();
}

OrderedJson json_of(const std::vector<Profile::Part>& parts) {
  OrderedJson list = OrderedJson::array();
  for (const Profile::Part& part : parts) {
    list.push_back({{"batch_size", part.batch_size},
                    {"samples", part.forward.samples},
                    {"name", part.name},
                    {"type", part.type},
                    {"shape", part.shape},
                    {"forward", json_of(part.forward)},
                    {"backward", json_of(part.backward)},
                    {"parts", json_of(part.parts)}});
  }
  return list;
}

OrderedJson json_of(const Profile::Pass& pass) {
  OrderedJson entries = OrderedJson::array();
  for (const Profile::Entry& entry : pass.entries) {
    entries.push_back({{"name", entry.name},
                       {"shape", entry.shape},
                       {"dtype", entry.dtype},
                       {"padding", entry.padding ? OrderedJson(*entry.padding) : OrderedJson()}});
  }
  return {{"batch_size", pass.batch_size},
          {"samples", pass.forward.samples},
          {"batch", json_of(pass.batch)},
          {"forward", json_of(pass.forward)},
          {"backward", json_of(pass.backward)},
          {"optimizer", json_of(pass.optimizer)},
          {"compiled", json_of(pass.compiled)},
          {"entries", entries},
          {"pieces", pass.pieces},
          {"memory", {{"weights", pass.memory.weights}, {"batch", pass.memory.batch}, {"peak", pass.memory.peak}}}};
}

std::string dump(const OrderedJson& json, int indent) {
  return json.dump(indent, ' ', false, OrderedJson::error_handler_t::replace) + '\n';
}

}  // namespace

std::string to_json(const Profile& profile) {
  OrderedJson gathers = OrderedJson::array();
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
  OrderedJson modules = OrderedJson::array();
  for (const Profile::Module& module : profile.modules) {
    modules.push_back({{"batch_size", module.batch_size},
                       {"samples", module.forward.samples},
                       {"name", module.name},
                       {"type", module.type},
                       {"forward", json_of(module.forward)},
                       {"share", module.share}});
  }
  OrderedJson passes = OrderedJson::array();
  for (const Profile::Pass& pass : profile.passes) passes.push_back(json_of(pass));
  return dump({{"threads", profile.threads},
               {"nodes", profile.nodes},
               {"gather", gathers},
               {"modules", modules},
               {"passes", passes},
               {"parts", json_of(profile.parts)},
               {"steps", json_of(profile.steps)},
               {"summary", detail::closing_line(profile)}},
              2);
}

std::string to_chrome_trace(const Profile& profile) {
  OrderedJson events = OrderedJson::array();
  const auto add = [&](const Profile::Span& span, int track) {
    events.push_back({{"name", span.name},
                      {"ph", "X"},
                      {"ts", span.start_us},
                      {"dur", span.duration_us},
                      {"pid", 0},
                      {"tid", track},
                      {"args", {{"batch_size", span.batch_size}}}});
  };
  for (const Profile::Span& span : profile.spans) add(span, 0);
  for (const Profile::Span& span : profile.nested_spans) add(span, 1);
  return dump({{"traceEvents", events}}, -1);
}

}  // namespace tensordict
