#pragma once

#include <tensordict/models/rl/column.h>

#include <map>

namespace tensordict::rl::internal {

struct Stepper;

/// Keeps the steps that are taken side by side, and gives them back episode by episode, and in each agent by agent.
class EpisodeSteps {
 public:
  /// `stepper` outlives this.
  explicit EpisodeSteps(const Stepper& stepper);

  /// As Stepper's `record`. `playing` has each instance's episode; those from `episodes` on are left out.
  void record(std::size_t first, std::size_t end, const std::vector<int64_t>& playing, int64_t episodes);
  /// All steps, with batch size [steps]. It keeps none of them.
  TensorDict take();

 private:
  const Stepper* stepper_;
  std::vector<bool> is_kept_;  // for each of its columns
  int64_t step_width_ = 0;     // of those together
  double bytes_ = 0;
  double checked_bytes_ = 0;
  /// By episode and agent: step after step, each with a row of every kept column.
  std::map<std::pair<int64_t, int64_t>, std::vector<std::byte>> tracks_;
  std::vector<std::vector<std::byte>*> targets_;  // of each row in this step, or null
};

}  // namespace tensordict::rl::internal
