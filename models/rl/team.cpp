#include <tensordict/core/index/row_kernel.h>
#include <tensordict/core/support/message.h>
#include <tensordict/core/support/raw_memory.h>
#include <tensordict/models/config/support/raw.h>
#include <tensordict/models/modules/flat.h>
#include <tensordict/models/rl/team.h>
#include <tensordict/nn/support/key_set.h>

#include <charconv>

namespace tensordict::rl {

Specs offered_specs(const Environment& environment) {
  Specs specs = environment.specs();
  const int64_t agents = environment.agents();
  if (agents == 0) return specs;
  for (const auto& entry : specs) {
    const std::string_view name = entry.first[0];
    if (name != "active" && name != "agent" && name != "team") continue;
    detail::fail<ConfigError>("Environment: with several agents, an observation cannot be called ",
                              detail::quote(name));
  }
  specs["active"] = {.dtype = at::kBool};
  for (auto [key, spec] : Specs(specs)) {
    spec.shape.insert(spec.shape.begin(), agents);
    specs[Key("team") / key] = spec;
  }
  specs["agent"] = {.dtype = at::kLong, .classes = agents};
  return specs;
}

namespace internal {

Specs specs_for(const Environment& environment, const TensorDictModule* policy) {
  Specs specs = offered_specs(environment);
  const detail::KeySet read(policy != nullptr ? detail::keys_read_by(*policy) : Keys{});
  std::erase_if(specs, [&](const auto& entry) {
    return !environment.specs().contains(entry.first) && entry.first != Key("active") && !read.covers(entry.first);
  });
  return specs;
}

Team::Team(Environment& environment, const Specs& specs)
    : environment_(&environment), agents_(environment.agents()), rows_(rows_of(environment)) {
  for (const auto& [key, spec] : environment.specs()) own_.emplace_back(key, rows_, spec);
  std::vector<Column> all = own_;
  all.push_back(active_);
  for (const Column& own : all) {
    const auto found = specs.find(Key("team") / own.key);
    if (found != specs.end()) joined_.emplace_back(own, Column(found->first, rows_, found->second));
  }
  for (const auto& pair : joined_) all.push_back(pair.second);
  all.insert(all.end(), {reward_, terminated_, truncated_, Column("agent", at::arange(rows_).remainder(agents_))});
  shown_ = share_columns(all, rows_);
}

at::Tensor Team::entry_for(std::string_view op, const TensorDict& given, const Column& column) const {
  return detail::as_raw(column.entry_of(op, given, column.key, {environment_->count(), agents_}));
}

bool Team::is_over(int64_t instance) const {
  return std::ranges::count(active_.all<bool>().subspan(instance * agents_, agents_), true) == 0;
}

void Team::begin(std::vector<Start>& starts) {
  if (!starts.empty()) {
    const TensorDict given = environment_->reset(starts);
    const auto take = [&](const Column& column) {
      const at::Tensor first = entry_for("the environment's reset", given, column);
      const int64_t width = agents_ * column.width;
      for (const auto& [i, seed] : starts)
        std::copy_n(detail::bytes_of(first) + i * width, width, column.data + i * width);
    };
    std::ranges::for_each(own_, take);
    take(active_);
  }
  for (const auto& [i, seed] : starts) {
    if (is_over(i)) detail::fail<Error>("instance ", i, ": the episode begins without an active agent");
    for (int64_t row = i * agents_; row < (i + 1) * agents_; ++row) {
      terminated_.all<bool>()[row] = true;
      took_part_.all<bool>()[row] = false;
      earned_.all<double>()[row] = 0;
    }
  }
  starts.clear();
  std::ranges::fill(acted_.all<bool>(), false);
  for (int64_t i = 0; i < environment_->count(); ++i) {
    const std::size_t before = starts.size();
    for (int64_t row = i * agents_; row < (i + 1) * agents_; ++row) {
      const bool was_truncated = std::exchange(truncated_.all<bool>()[row], false);
      if (std::exchange(terminated_.all<bool>()[row], false) || was_truncated) starts.push_back({.instance = row});
    }
    if (starts.size() > before) show(i);
  }
}

const TensorDict& Team::step(const TensorDict& acted, std::span<Episode> running) {
  const TensorDict given = environment_->step(acted);
  acted_.read(active_.tensor);
  const auto take = [&](const Column& column) {
    const at::Tensor entry = entry_for("the environment's step", given, column);
    std::copy_n(detail::bytes_of(entry), rows_ * column.width, column.data);
  };
  std::ranges::for_each(own_, take);
  for (const Column* column : {&active_, &reward_, &terminated_, &truncated_}) take(*column);
  for (int64_t i = 0; i < environment_->count(); ++i) {
    settle(i, running[i]);
    show(i);
  }
  return shown_;
}

/// Masks the outcomes of the agents that did not act, and counts those of the others.
void Team::settle(int64_t instance, Episode& episode) {
  double earned = 0;
  int64_t players = 0;
  for (int64_t row = instance * agents_; row < (instance + 1) * agents_; ++row) {
    bool& terminated = terminated_.all<bool>()[row];
    bool& truncated = truncated_.all<bool>()[row];
    if (!acted_.all<bool>()[row]) {
      reward_.all<float>()[row] = 0;
      terminated = true;
      truncated = false;
    } else if (const bool stays = active_.all<bool>()[row]; stays == (terminated || truncated)) {
      detail::fail<Error>("instance ", instance, ", agent ", row % agents_, ": the environment says that it is ",
                          stays ? "still active, but also terminated or truncated"
                                : "no longer active, but neither terminated nor truncated");
    } else {
      took_part_.all<bool>()[row] = true;
    }
    earned += earned_.all<double>()[row] += reward_.all<float>()[row];
    players += took_part_.all<bool>()[row] ? 1 : 0;
  }
  episode.total_reward = earned / static_cast<double>(players);
  ++episode.length;
}

/// Replaces the observations that mean nothing, and puts the team's together.
void Team::show(int64_t instance) {
  const int64_t first = instance * agents_;
  const int64_t end = first + agents_;
  const auto is_known = [&](int64_t row) { return active_.all<bool>()[row] || acted_.all<bool>()[row]; };
  int64_t teammate = first;
  while (teammate + 1 < end && !is_known(teammate)) ++teammate;
  // An agent that is cut short is valued as if it went on, and so with those that are cut short beside it.
  const auto is_cut = [&](int64_t row) { return truncated_.all<bool>()[row] && !terminated_.all<bool>()[row]; };
  for (int64_t row = first; row < end; ++row) {
    if (!is_known(row)) {
      for (const Column& own : own_) std::ranges::copy(own.row<std::byte>(teammate), own.row<std::byte>(row).begin());
    }
    for (const auto& [own, team] : joined_) {
      std::byte* place = team.row<std::byte>(row).data();
      for (int64_t other = first; other < end; ++other, place += own.width) {
        const bool is_seen = active_.all<bool>()[other] || (is_cut(row) && is_cut(other));
        if (!is_seen || own.data == active_.data) {
          std::fill_n(place, own.width, static_cast<std::byte>(is_seen));
        } else {
          std::ranges::copy(own.row<std::byte>(other), place);
        }
      }
    }
  }
}

std::string Team::explain(std::string message) const {
  constexpr std::string_view kStart = "instance ";
  if (!message.starts_with(kStart)) return message;
  int64_t row = 0;
  const auto [rest, problem] = std::from_chars(message.data() + kStart.size(), message.data() + message.size(), row);
  return problem == std::errc() ? c10::str(kStart, row / agents_, ", agent ", row % agents_, rest) : message;
}

}  // namespace internal
}  // namespace tensordict::rl
