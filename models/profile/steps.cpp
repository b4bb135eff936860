// Profiles the steps of an algorithm, as training takes them.

#include <tensordict/models/profile/timing.h>
#include <tensordict/models/train/algorithm.h>

#include <ATen/Parallel.h>
#include <ATen/record_function.h>
#include <c10/core/DeviceGuard.h>

#include <set>

namespace tensordict {
namespace detail {
namespace {

/// While it lives, it adds up the time of this thread's user scopes, but for those of single kernels.
class PhaseTimer {
 public:
  explicit PhaseTimer(const DeviceClock& clock) : clock_(clock) {
    handle_ =
        at::addThreadLocalCallback(at::RecordFunctionCallback(enter, leave).scopes({at::RecordScope::USER_SCOPE}));
  }
  PhaseTimer(const PhaseTimer&) = delete;
  PhaseTimer& operator=(const PhaseTimer&) = delete;
  ~PhaseTimer() {
    at::removeCallback(handle_);
    current = outer_;
  }

  /// Those so far, which it then forgets.
  std::vector<Profile::Phase> take() { return std::exchange(phases_, {}); }

 private:
  struct Open {
    Profile::Phase* phase;
    double start_us;
  };

  static bool counts(const at::RecordFunction& scope) {
    return current != nullptr && !std::string_view(scope.name()).starts_with("tensordict::");
  }
  static std::unique_ptr<at::ObserverContext> enter(const at::RecordFunction& scope) {
    if (!counts(scope)) return nullptr;
    std::vector<Profile::Phase>& level =
        current->open_.empty() ? current->phases_ : current->open_.back().phase->phases;
    auto phase = std::ranges::find(level, std::string_view(scope.name()), &Profile::Phase::name);
    if (phase == level.end()) phase = level.insert(phase, {scope.name()});
    current->open_.push_back({&*phase, current->clock_.now_us()});
    return nullptr;
  }
  static void leave(const at::RecordFunction& scope, at::ObserverContext* /*context*/) {
    if (!counts(scope) || current->open_.empty()) return;
    const auto [phase, start_us] = current->open_.back();
    current->open_.pop_back();
    phase->mean_us += current->clock_.now_us() - start_us;
    ++phase->calls;
  }

  static inline thread_local PhaseTimer* current = nullptr;
  PhaseTimer* outer_ = std::exchange(current, this);
  DeviceClock clock_;
  at::CallbackHandle handle_;
  std::vector<Profile::Phase> phases_;
  std::vector<Open> open_;
};

void add_phases(std::vector<Profile::Phase>& total, const std::vector<Profile::Phase>& more, double weight) {
  for (const Profile::Phase& phase : more) {
    auto same = std::ranges::find(total, phase.name, &Profile::Phase::name);
    if (same == total.end()) same = total.insert(same, {phase.name});
    same->calls += weight * phase.calls;
    same->mean_us += weight * phase.mean_us;
    add_phases(same->phases, phase.phases, weight);
  }
}

bool has_phase(const std::vector<Profile::Phase>& phases, const std::string& name) {
  return std::ranges::any_of(
      phases, [&](const Profile::Phase& one) { return one.name == name || has_phase(one.phases, name); });
}

/// Steps that were taken one after another.
struct Stretch {
  int64_t count = 0;
  double total_us = 0;
  std::vector<Profile::Phase> phases{};
};

class StepTaker {
 public:
  StepTaker(Algorithm& algorithm, const ProfileOptions& options, int64_t steps, at::Device device)
      : algorithm_(&algorithm), options_(&options), steps_(steps), clock_{device} {}

  /// Until the optimizer has run in two steps, by when the passes are planned. An agent may first only act.
  Stretch warm_up() {
    Stretch stretch;
    for (int updated = 0; updated < 2 && !is_overdue(stretch);) {
      const std::vector<Profile::Phase> phases = take(stretch);
      updated += has_phase(phases, "optimizer") || phases.empty() ? 1 : 0;
      if (stretch.count == 1) first_ = {1, stretch.total_us, phases};
    }
    return stretch;
  }

  /// Ends with a step that does all that the first one did, so that a search in every 50th counts with its true share.
  Stretch measure() {
    constexpr int64_t kFewestSteps = 3;
    Stretch stretch;
    for (bool is_done = false; !is_done;) {
      const std::vector<Profile::Phase> phases = take(stretch);
      const bool is_enough = stretch.count >= options_->repeats ||
                             (stretch.count >= kFewestSteps && stretch.total_us >= 1e6 * options_->seconds);
      const auto recurs = [&](const Profile::Phase& phase) { return has_phase(phases, phase.name); };
      is_done = is_enough && (std::ranges::all_of(first_.phases, recurs) || is_overdue(stretch));
    }
    return stretch;
  }

 private:
  bool is_overdue(const Stretch& stretch) const {
    constexpr double kPatience = 20;
    return stretch.count >= steps_ || stretch.total_us > kPatience * (first_.total_us + 1e6 * options_->seconds);
  }

  std::vector<Profile::Phase> take(Stretch& stretch) {
    const c10::DeviceGuard on_device(clock_.device);
    const at::AutoGradMode with_grad(true);
    if (!algorithm_->model()->is_training()) algorithm_->model()->train();
    const double start_us = clock_.now_us();
    TrainStep step(index_++, steps_, 0, clock_.device);
    algorithm_->step(step);
    stretch.total_us += clock_.now_us() - start_us;
    ++stretch.count;
    std::vector<Profile::Phase> phases = timer_.take();
    add_phases(stretch.phases, phases, 1);
    return phases;
  }

  Algorithm* algorithm_;
  const ProfileOptions* options_;
  int64_t steps_;
  DeviceClock clock_;
  PhaseTimer timer_{clock_};
  int64_t index_ = 0;
  Stretch first_;
};

}  // namespace
}  // namespace detail

Profile profile(Algorithm& algorithm, const ProfileOptions& options, int64_t steps, at::Device device) {
  using namespace detail;
  if (options.repeats < 1 || steps < 1 || !(options.seconds >= 0)) {
    throw ConfigError("profile: repeats and steps must be at least 1, and seconds at least 0");
  }
  StepTaker taker(algorithm, options, steps, device);
  const Stretch first = taker.warm_up();
  const Stretch timed = taker.measure();
  const auto count = static_cast<double>(timed.count);
  Profile result;
  result.threads = at::get_num_threads();
  Profile::Steps& found =
      result.steps.emplace(Profile::Steps{timed.count, timed.total_us / count, first.count, first.total_us});
  add_phases(found.phases, timed.phases, 1 / count);
  // In steps of their own, since timing each kernel slows them.
  const PlanProfile plans;
  found.kernels = mean_kernels(plans, taker.measure().count);
  found.fallbacks = plans.fallbacks();
  return result;
}

}  // namespace tensordict
