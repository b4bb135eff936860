#pragma once

#include <tensordict/models/profile/clock.h>

namespace tensordict::detail {

/// The samples of one thing that is timed: one for each round, however often it ran in that.
struct Series {
  std::string name;
  std::vector<double> samples{};
  int64_t round = 0;  // of the last

  Profile::Timing summary() const { return timing_of(samples); }
  std::optional<Profile::Timing> summary_if_any() const {
    return samples.empty() ? std::nullopt : std::optional(summary());
  }
};

/// Repeats rounds at one batch size, and times what they do.
class Stopwatch {
 public:
  Stopwatch(const DeviceClock& clock, int64_t batch_size, std::vector<Profile::Span>& spans)
      : clock_(clock), batch_size_(batch_size), spans_(&spans) {}

  const DeviceClock& clock() const { return clock_; }
  int64_t batch_size() const { return batch_size_; }
  bool warms_up() const { return round_ == 0; }

  template <class Action>
  void time(Series& series, const Action& action) {
    const double start = clock_.now_us();
    action();
    const double duration = clock_.now_us() - start;
    if (warms_up()) return;
    if (std::exchange(series.round, round_) != round_) series.samples.push_back(0);
    series.samples.back() += duration;
    spans_->push_back({series.name, batch_size_, start, duration});
  }

  /// One round that warms up, and then `repeats`, or as many as `seconds` allow once there are three.
  template <class Round>
  void repeat(int64_t repeats, double seconds, const Round& round) {
    constexpr int64_t kFewestSamples = 3;
    round_ = 0;
    round();
    const double deadline = clock_.now_us() + seconds * 1e6;
    for (round_ = 1; round_ <= repeats && (round_ <= kFewestSamples || clock_.now_us() < deadline); ++round_) round();
  }

 private:
  DeviceClock clock_;
  int64_t batch_size_;
  std::vector<Profile::Span>* spans_;
  int64_t round_ = 0;
};

}  // namespace tensordict::detail
