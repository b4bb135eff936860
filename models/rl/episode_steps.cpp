#include <tensordict/models/rl/episode_steps.h>
#include <tensordict/models/rl/stepper.h>

namespace tensordict::rl::internal {

EpisodeSteps::EpisodeSteps(const Stepper& stepper) : stepper_(&stepper), targets_(stepper.count) {
  for (const Column& column : stepper.columns) {
    const bool is_state = std::ranges::any_of(stepper.actor->carried(), [&](const Actor::Carried& part) {
      return column.key == part.before.key || column.key == part.after.key;
    });
    is_kept_.push_back(!is_state && column.key != instance_key());
    if (is_kept_.back()) step_width_ += column.width;
  }
}

void EpisodeSteps::record(std::size_t first, std::size_t end, const std::vector<int64_t>& playing, int64_t episodes) {
  const Stepper& s = *stepper_;
  if (first == 0) {
    const Column* const active = s.team ? find_column(s.observations, "active") : nullptr;
    const int64_t agents = s.count / s.instances;
    for (int64_t row = 0; row < s.count; ++row) {
      const int64_t episode = playing[row / agents];
      const bool counts = episode < episodes && (active == nullptr || active->row<bool>(row)[0]);
      targets_[row] = counts ? &tracks_[{episode, row % agents}] : nullptr;
      if (counts) bytes_ += static_cast<double>(step_width_);
    }
    if (bytes_ > 1.1 * checked_bytes_)
      check_room(2 * (checked_bytes_ = bytes_), "keeping the steps of so many episodes");
  }
  for (int64_t row = 0; row < s.count; ++row) {
    for (std::size_t k = first; k < end && targets_[row] != nullptr; ++k) {
      const std::span<std::byte> bytes = s.columns[k].row<std::byte>(row);
      if (is_kept_[k]) targets_[row]->insert(targets_[row]->end(), bytes.begin(), bytes.end());
    }
  }
}

TensorDict EpisodeSteps::take() {
  const int64_t steps = static_cast<int64_t>(bytes_) / step_width_;
  std::vector<Column> kept;
  for (std::size_t k = 0; k < is_kept_.size(); ++k) {
    if (is_kept_[k]) kept.emplace_back(stepper_->columns[k].key, steps, stepper_->columns[k].spec());
  }
  const std::span<float> rewards = find_column(kept, stepper_->reward.key)->all<float>();
  const Column episodes("episode", steps, {.dtype = at::kLong});
  const Column returns("return", steps, {});
  int64_t row = 0;
  for (const auto& [place, track] : std::exchange(tracks_, {})) {
    const int64_t start = row;
    for (auto next = track.begin(); next != track.end(); ++row) {
      for (const Column& column : kept) {
        std::copy_n(next, column.width, column.row<std::byte>(row).begin());
        next += column.width;
      }
    }
    double later = 0;
    for (int64_t i = row - 1; i >= start; --i) {
      later += rewards[i];
      returns.all<float>()[i] = static_cast<float>(later);
      episodes.all<int64_t>()[i] = place.first;
    }
  }
  bytes_ = 0;
  TensorDict all = share_columns(kept, steps);
  for (const Column& added : {episodes, returns}) {
    if (!all.contains(added.key)) all.set(added.key, added.tensor);  // An observation of that name has precedence.
  }
  return all;
}

}  // namespace tensordict::rl::internal
