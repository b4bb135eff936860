#pragma once

// Taking samples of time, and summing them up.

#include <tensordict/models/profile.h>
#include <tensordict/nn/accelerate.h>

#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <chrono>

namespace tensordict::detail {

/// Microseconds since it was made, read once the device has done its work.
struct DeviceClock {
  at::Device device = at::kCPU;
  std::chrono::steady_clock::time_point origin = std::chrono::steady_clock::now();

  double now_us() const {
    if (!device.is_cpu()) c10::impl::VirtualGuardImpl(device.type()).synchronizeDevice(device.index());
    return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - origin).count();
  }
};

/// There must be a sample.
inline Profile::Timing timing_of(std::vector<double> samples) {
  std::ranges::sort(samples);
  const std::size_t count = samples.size();
  return {(samples[(count - 1) / 2] + samples[count / 2]) / 2, samples[(99 * count + 99) / 100 - 1],
          std::ssize(samples)};
}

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

/// The means over `count` steps or runs, the costliest first.
inline std::vector<Profile::Kernel> mean_kernels(const PlanProfile& plans, int64_t count) {
  const auto runs = static_cast<double>(count);
  std::vector<Profile::Kernel> kernels;
  for (const PlanProfile::Kernel& kernel : plans.kernels()) {
    std::string where = kernel.where;
    where.erase(where.find_last_not_of(": ") + 1);
    kernels.push_back({kernel.name, where, static_cast<double>(kernel.calls) / runs, 1e6 * kernel.seconds / runs,
                       kernel.flops / runs, kernel.bytes / runs});
  }
  std::ranges::stable_sort(kernels, std::greater(), &Profile::Kernel::mean_us);
  return kernels;
}

}  // namespace tensordict::detail
