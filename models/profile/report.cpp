#include <tensordict/models/config/support/table.h>
#include <tensordict/models/profile/summary.h>

#include <spdlog/fmt/fmt.h>

#include <ranges>

namespace tensordict {

using namespace detail;

namespace {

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

std::string percent_of(double time_us, double whole_us) { return fmt::format("{:.1f}%", 100 * time_us / whole_us); }

std::string share_of(double time_us, const Profile::Pass& pass) { return percent_of(time_us, total_us(pass)); }

std::string describe_bytes(int64_t count) {
  const auto bytes = static_cast<double>(count);
  if (count < 1000) return c10::str(count, " B");
  if (count < 1'000'000) return fmt::format("{:.1f} kB", bytes / 1e3);
  return count < 1'000'000'000 ? fmt::format("{:.1f} MB", bytes / 1e6) : fmt::format("{:.1f} GB", bytes / 1e9);
}

/// Blank for work that is not counted in FLOPs.
std::string describe_rate(double flops, double time_us) {
  return flops >= 1 && time_us > 0 ? fmt::format("{:.1f}", flops / time_us / 1e3) : "";
}

std::string kernel_table(const std::vector<Profile::Kernel>& kernels) {
  constexpr std::size_t kShownKernels = 30;
  if (kernels.empty()) return {};
  double total = 0;
  for (const Profile::Kernel& kernel : kernels) total += kernel.mean_us;
  std::vector<TableRow> rows{{"kernel", "calls", "time", "share", "GFLOP/s", "GB/s", "module"}};
  double rest = total;
  for (const Profile::Kernel& kernel : kernels | std::views::take(kShownKernels)) {
    rows.push_back({kernel.name, fmt::format("{:.4g}", kernel.calls), microseconds(kernel.mean_us),
                    percent_of(kernel.mean_us, total), describe_rate(kernel.flops, kernel.mean_us),
                    describe_rate(kernel.bytes, kernel.mean_us), kernel.where});
    rest -= kernel.mean_us;
  }
  if (kernels.size() > kShownKernels) {
    rows.push_back(
        {c10::str("(", kernels.size() - kShownKernels, " more)"), "", microseconds(rest), percent_of(rest, total)});
  }
  rows.push_back({"(all)", "", microseconds(total)});
  return "\n" + format_table(rows, "<>>>>><", "  ");
}

void add_phase_rows(const std::vector<Profile::Phase>& phases, double outer_us, double step_us,
                    const std::string& indent, std::vector<TableRow>& rows) {
  for (const Profile::Phase& phase : phases) {
    rows.push_back({indent + phase.name, fmt::format("{:.4g}", phase.calls), microseconds(phase.mean_us),
                    percent_of(phase.mean_us, step_us)});
    add_phase_rows(phase.phases, phase.mean_us, step_us, indent + " ", rows);
    outer_us -= phase.mean_us;
  }
  if (!phases.empty()) rows.push_back({indent + "(rest)", "", microseconds(outer_us), percent_of(outer_us, step_us)});
}

std::string steps_tables(const Profile::Steps& steps) {
  std::vector<TableRow> rows{{"phase", "calls", "time", "share"}, {"step", "1", microseconds(steps.mean_us), "100.0%"}};
  add_phase_rows(steps.phases, steps.mean_us, steps.mean_us, " ", rows);
  const char* const all_planned = steps.kernels.empty() ? "  No plan ran\n" : "  Nothing stayed eager\n";
  return c10::str(
      "\nA step of training, as the mean of ", steps.samples, "; the ", steps.first_steps, " before them took ",
      describe_time(steps.first_us), " with their planning\n", format_table(rows, "<>>>", "  "),
      kernel_table(steps.kernels),
      steps.fallbacks.empty() ? all_planned : "  Stayed eager:\n    " + c10::Join("\n    ", steps.fallbacks) + "\n");
}

std::string stage_table(const Profile::Pass& pass) {
  std::vector<TableRow> rows{{"stage", "median", "p99", "share"}};
  const auto add = [&](const std::string& name, const Profile::Timing& timing, const std::string& last) {
    rows.push_back({"(" + name + ")", microseconds(timing.median_us), microseconds(timing.p99_us), last});
  };
  for (const auto& [name, timing] : stages_of(pass)) add(name, timing, share_of(timing.median_us, pass));
  if (!pass.compiled) return format_table(rows, "<>>>", "  ");
  add("compiled forward", pass.compiled->forward, "");
  add("compiled run", pass.compiled->run, "");
  const std::vector<std::string>& fallbacks = pass.compiled->fallbacks;
  return format_table(rows, "<>>>", "  ") + kernel_table(pass.compiled->kernels) +
         (fallbacks.empty() ? "  No fallbacks\n"
                            : "  Fallbacks to ATen:\n    " + c10::Join("\n    ", fallbacks) + "\n");
}

std::string entry_table(const Profile::Pass& pass) {
  std::vector<TableRow> rows{{"entry", "shape", "dtype"}};
  if (pass.pieces > 1) rows[0][1] = c10::str("shape in the last of ", pass.pieces, " pieces");
  for (const Profile::Entry& entry : pass.entries) {
    rows.push_back({entry.name, c10::str(at::IntArrayRef(entry.shape)), entry.dtype,
                    entry.padding ? fmt::format("{:.1f}% padding", 100 * *entry.padding) : ""});
  }
  return c10::str(format_table(rows, "<<<>", "  "), "  Memory: ", describe_bytes(pass.memory.weights), " of weights, ",
                  describe_bytes(pass.memory.batch), " of batch, and ", describe_bytes(pass.memory.peak),
                  " more at the peak\n");
}

/// The arguments of a long type are left out.
std::string short_type(const std::string& type) {
  constexpr std::size_t kLongest = 20;
  return type.size() <= kLongest ? type : type.substr(0, type.find_first_of("(<", 1));
}

void add_part_rows(const Profile::Part& part, const Profile::Pass& pass, const std::string& indent,
                   std::vector<TableRow>& rows) {
  const auto add = [&](TableRow row, double Profile::Work::* time, const Profile::Work& work) {
    row.insert(row.end(), {microseconds(part.forward.*time), part.backward ? microseconds((*part.backward).*time) : "",
                           share_of(work.median_us, pass), describe_rate(work.flops, work.median_us),
                           std::to_string(work.allocations), describe_bytes(work.allocated_bytes),
                           work.operations.empty() ? "" : work.operations[0].name});
    rows.push_back(std::move(row));
  };
  add({indent + part.name, short_type(part.type), c10::str(at::IntArrayRef(part.shape))}, &Profile::Work::median_us,
      both_ways({&part}));
  for (const Profile::Part& inner : part.parts) add_part_rows(inner, pass, indent + " ", rows);
  constexpr double kLeastShown = 0.005;
  if (const Profile::Work own = own_work(part); !part.parts.empty() && own.median_us >= kLeastShown * total_us(pass)) {
    add({indent + " (rest)", "", ""}, &Profile::Work::own_us, own);
  }
}

std::string part_tables(std::span<const Profile::Part> parts, const Profile::Pass& pass) {
  std::vector<TableRow> rows{{"part", "type", "output", "forward", pass.backward ? "backward" : "", "share", "GFLOP/s",
                              "allocs", "bytes", "costliest"}};
  std::vector<const Profile::Part*> all;
  for (const Profile::Part& part : parts) {
    add_part_rows(part, pass, "", rows);
    all.push_back(&part);
  }
  constexpr int kShownOperations = 6;
  std::vector<TableRow> operations{{"operation", "calls", "time", "share", "GFLOP/s"}};
  const Profile::Work work = both_ways(all);
  for (const Profile::Operation& one : work.operations | std::views::take(kShownOperations)) {
    operations.push_back({one.name, fmt::format("{:.0f}", one.calls), microseconds(one.median_us),
                          share_of(one.median_us, pass), describe_rate(one.flops, one.median_us)});
  }
  return format_table(rows, "<<<>>>>>><", "  ") + "\n" + format_table(operations, "<>>>>", "  ");
}

}  // namespace

std::string to_table(const Profile& profile) {
  std::string text = c10::str("Median and 99th percentile times in microseconds, on ", profile.threads,
                              profile.threads == 1 ? " thread\n" : " threads\n");
  if (!profile.gather.empty()) text += c10::str("\nGather from ", profile.nodes, " nodes\n", gather_table(profile));
  for (const Profile::Pass& pass : profile.passes) {
    text += c10::str("\nA step at batch size ", pass.batch_size, ", from ", pass.forward.samples, " samples\n",
                     stage_table(pass), "\n", entry_table(pass), "\n", part_tables(parts_in(profile, pass), pass));
  }
  if (profile.steps) text += steps_tables(*profile.steps);
  return text + "\n" + closing_line(profile) + "\n";
}

}  // namespace tensordict
