#include <tensordict/models/profile/summary.h>

#include <spdlog/fmt/fmt.h>

#include <algorithm>

namespace tensordict::detail {
namespace {

/// One part, or the same part of several blocks.
struct Alike {
  std::string name;
  std::vector<const Profile::Part*> parts{};

  double time_us() const { return both_ways(parts).median_us; }
};

/// Numbered parts of one type that have parts themselves count as one, under `*`.
std::vector<Alike> alike_inside(const Alike& outer) {
  std::vector<Alike> groups;
  for (const Profile::Part* holder : outer.parts) {
    for (const Profile::Part& part : holder->parts) {
      const bool has_prefix = part.name.starts_with(holder->name + ".");
      std::string name = has_prefix ? part.name.substr(holder->name.size() + 1) : part.name;
      const bool is_block = !part.parts.empty() && name.find_first_not_of("0123456789") == std::string::npos &&
                            std::ranges::count(holder->parts, part.type, &Profile::Part::type) > 1;
      name = (has_prefix ? outer.name + "." : "") + (is_block ? "*" : name);
      auto group = std::ranges::find_if(
          groups, [&](const Alike& one) { return one.name == name && one.parts[0]->type == part.type; });
      if (group == groups.end()) group = groups.insert(group, {name});
      group->parts.push_back(&part);
    }
  }
  return groups;
}

/// Follows the costliest part inwards. It stops above single layers, unless one of them is most of the time there.
Alike costliest_in(const Alike& outer, bool is_top) {
  const std::vector<Alike> groups = alike_inside(outer);
  if (groups.empty()) return outer;
  const Alike inner = std::ranges::max(groups, {}, &Alike::time_us);
  const bool stands_out = is_top || !inner.parts[0]->parts.empty() || 2 * inner.time_us() > outer.time_us();
  return stands_out && inner.time_us() > both_ways(outer.parts).own_us ? costliest_in(inner, false) : outer;
}

}  // namespace

std::span<const Profile::Part> parts_in(const Profile& profile, const Profile::Pass& pass) {
  const std::size_t count = profile.parts.size() / profile.passes.size();
  return std::span(profile.parts).subspan((&pass - profile.passes.data()) * count, count);
}

std::vector<std::pair<std::string, Profile::Timing>> stages_of(const Profile::Pass& pass) {
  std::vector<std::pair<std::string, Profile::Timing>> stages{{"batch", pass.batch}, {"forward", pass.forward}};
  if (pass.backward) stages.emplace_back("backward", *pass.backward);
  if (pass.optimizer) stages.emplace_back("optimizer", *pass.optimizer);
  return stages;
}

double total_us(const Profile::Pass& pass) {
  double total = 0;
  for (const auto& stage : stages_of(pass)) total += stage.second.median_us;
  return total;
}

Profile::Work both_ways(const std::vector<const Profile::Part*>& parts) {
  Profile::Work total;
  for (const Profile::Part* part : parts) {
    add_work(total, part->forward);
    if (part->backward) add_work(total, *part->backward);
    total.own_us += part->forward.own_us + (part->backward ? part->backward->own_us : 0);
  }
  return total;
}

Profile::Work own_work(const Profile::Part& part) {
  Profile::Work own = both_ways({&part});
  for (const Profile::Part& inner : part.parts) add_work(own, both_ways({&inner}), -1);
  std::erase_if(own.operations, [](const Profile::Operation& one) { return one.calls < 0.5; });
  return own;
}

void add_work(Profile::Work& total, const Profile::Work& more, int sign) {
  total.median_us += sign * more.median_us;
  total.samples = std::max(total.samples, more.samples);
  total.flops += sign * more.flops;
  total.allocations += sign * more.allocations;
  total.allocated_bytes += sign * more.allocated_bytes;
  for (const Profile::Operation& operation : more.operations) {
    auto same = std::ranges::find(total.operations, operation.name, &Profile::Operation::name);
    if (same == total.operations.end()) same = total.operations.insert(same, {operation.name});
    same->median_us += sign * operation.median_us;
    same->calls += sign * operation.calls;
    same->flops += sign * operation.flops;
  }
  std::ranges::stable_sort(total.operations, std::greater(), &Profile::Operation::median_us);
}

std::string describe_time(double microseconds) {
  if (microseconds < 999.5) return fmt::format("{:.3g} us", microseconds);
  return microseconds < 999'500 ? fmt::format("{:.3g} ms", microseconds / 1e3)
                                : fmt::format("{:.2f} s", microseconds / 1e6);
}

std::string closing_line(const Profile& profile) {
  std::string of_steps;
  if (profile.steps) {
    std::vector<std::string> phases;
    for (const Profile::Phase& phase : profile.steps->phases) {
      phases.push_back(fmt::format("{} {:.0f}%", phase.name, 100 * phase.mean_us / profile.steps->mean_us));
    }
    of_steps = fmt::format("In training, a step takes {}{}.", describe_time(profile.steps->mean_us),
                           phases.empty() ? "" : " (" + c10::Join(", ", phases) + ")");
  }
  if (profile.parts.empty() || profile.passes.empty()) return of_steps;
  const Profile::Pass& pass = profile.passes[profile.passes.size() / 2];
  const auto percent = [&](double time_us) { return fmt::format("{:.0f}%", 100 * time_us / total_us(pass)); };
  std::vector<std::string> stages;
  for (const auto& [name, timing] : stages_of(pass)) stages.push_back(name + " " + percent(timing.median_us));
  std::string line = fmt::format("At batch size {}, a step takes {} ({})", pass.batch_size,
                                 describe_time(total_us(pass)), c10::Join(", ", stages));

  std::vector<Alike> tops;
  for (const Profile::Part& part : parts_in(profile, pass)) tops.push_back(costliest_in({part.name, {&part}}, true));
  const Alike costliest = std::ranges::max(tops, {}, &Alike::time_us);
  const Profile::Work work = both_ways(costliest.parts);
  const double optimizer_us = pass.optimizer ? pass.optimizer->median_us : 0;
  if (std::max(pass.batch.median_us, optimizer_us) > work.median_us) {
    line += pass.batch.median_us > optimizer_us ? "; building the batch" : "; the optimizer";
    line += " costs more than any part of the model";
  } else {
    line += fmt::format("; the costliest part is {} ({}", costliest.name, percent(work.median_us));
    line += work.operations.empty() ? ")" : fmt::format(", led by {})", work.operations[0].name);
  }

  const auto padded = std::ranges::max_element(pass.entries, {}, &Profile::Entry::padding);
  if (padded != pass.entries.end() && padded->padding.value_or(0) > 0) {
    line += fmt::format("; {:.0f}% of {} is padding", 100 * *padded->padding, padded->name);
  }
  if (pass.compiled) {
    const double compiled_us = pass.compiled->forward.median_us;
    line += fmt::format("; compiled, forward takes {} ({:.1f}x the speed)", describe_time(compiled_us),
                        pass.forward.median_us / compiled_us);
  }
  return line + (of_steps.empty() ? "." : ". " + of_steps);
}

}  // namespace tensordict::detail
