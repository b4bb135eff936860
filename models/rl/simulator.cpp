// A batch of simulators as an Environment.

#include <tensordict/core/support/memory.h>
#include <tensordict/core/support/message.h>
#include <tensordict/models/rl/column.h>
#include <tensordict/models/rl/simulator.h>

#include <ATen/Functions.h>
#include <ATen/Parallel.h>

#include <bit>
#include <chrono>
#include <cmath>

namespace tensordict::rl {
namespace {

using detail::fail;
using internal::Column;

ActionSpace actions_from(const Spaces& spaces) {
  return {spaces.choices, spaces.low, spaces.high, spaces.several, spaces.parts};
}

Specs specs_from(const Spaces& spaces) {
  Specs specs = spaces.masked ? actions_from(spaces).masks() : Specs();
  if (spaces.masked && specs.empty()) specs["legal"] = {};  // which Environment refuses
  specs["obs"] = {.shape = {spaces.observations}};
  return specs;
}

/// One number of an action, as a simulator takes it.
struct ActionElement {
  std::size_t leaf = 0;
  std::size_t place = 0;  // in that
  int64_t choices = 0;    // or else it has the bounds
  int64_t first = 0;      // of its choices in the mask
  float low = 0;
  float high = 0;
};

std::vector<ActionElement> elements_of(const ActionSpace& actions) {
  constexpr int64_t kMostChoices = 1 << 24;  // A float holds every index below this.
  std::vector<ActionElement> elements;
  int64_t first = 0;
  const std::vector<ActionLeaf> leaves = actions.leaves();
  for (std::size_t leaf = 0; leaf < leaves.size(); ++leaf) {
    const ActionSpace& space = leaves[leaf].space;
    for (std::size_t k = 0; k < space.low.size(); ++k)
      elements.push_back({.leaf = leaf, .place = k, .low = space.low[k], .high = space.high[k]});
    std::size_t place = 0;
    for (const int64_t size : space.sizes()) {
      if (size > kMostChoices)
        fail<ConfigError>("make_environment: a simulator has at most ", kMostChoices, " choices, got ", size);
      elements.push_back({leaf, place++, size, std::exchange(first, first + size)});
    }
  }
  return elements;
}

/// Repeats some work, on LibTorch's threads for as long as that saves time. Waking them takes microseconds, and far
/// longer on a busy machine, so now and then the work is timed without them.
class ThreadsIfQuicker {
 public:
  template <class Work>
  void run(int64_t count, const Work& work) {
    constexpr int64_t kTimedEvery = 256;
    constexpr int64_t kTrialRuns = 8;
    constexpr std::chrono::microseconds kWorthTrying(10);
    const bool times_alone = runs_++ % kTimedEvery == 1;  // The very first run is cold.
    if (!times_alone && credit_ <= Clock::duration::zero()) return work(0, count);
    const Clock::time_point before = Clock::now();
    if (times_alone) {
      work(0, count);
      alone_ = Clock::now() - before;
      credit_ = alone_ > kWorthTrying ? kTrialRuns * alone_ : Clock::duration::zero();
    } else {
      at::parallel_for(0, count, 1, work);
      credit_ += alone_ - (Clock::now() - before);
    }
  }

 private:
  using Clock = std::chrono::steady_clock;

  int64_t runs_ = 0;
  Clock::duration alone_{};
  Clock::duration credit_{};  // the time that the threads may still lose
};

class SimulatorBatch final : public Environment {
 public:
  SimulatorBatch(std::vector<std::unique_ptr<Simulator>> simulators, const Spaces& spaces,
                 const EnvironmentOptions& options)
      : Environment(options.count, specs_from(spaces), actions_from(spaces)),
        options_(options),
        elements_(elements_of(actions())),
        action_width_(std::ssize(elements_)),
        obs_("obs", count(), specs().at("obs")),
        reward_("reward", count(), {}),
        terminated_("terminated", count(), {.dtype = at::kBool}),
        truncated_("truncated", count(), {.dtype = at::kBool}),
        shown_(internal::share_columns({obs_, reward_, terminated_, truncated_}, count())) {
    for (const ActionLeaf& leaf : actions().leaves()) action_.emplace_back(leaf.key, count(), leaf.space.spec());
    if (spaces.masked) make_masks();
    const int64_t reserved = std::min({options.max_steps, int64_t{1} << 12, (int64_t{1} << 22) / count()});
    instances_.reserve(simulators.size());
    for (std::unique_ptr<Simulator>& simulator : simulators) {
      instances_.push_back({std::move(simulator)});
      instances_.back().taken.reserve(reserved * action_width_);
    }
  }

  TensorDict reset(std::span<const Start> starts) override {
    for (const Start& start : starts) {
      if (start.instance < 0 || start.instance >= count()) {
        fail<IndexError>("reset: there is no instance ", start.instance, " among ", count());
      }
      as_instance(start.instance, [&] { begin(start.instance, start.seed); });
    }
    return shown_;
  }

  TensorDict step(const TensorDict& td) override {
    for (const Column& leaf : action_) leaf.read("step", td, leaf.key);
    const auto step_range = [this](int64_t first, int64_t end) {
      for (int64_t i = first; i < end; ++i) as_instance(i, [&] { advance(i, note_action(i)); });
    };
    if (options_.parallel && count() > 1) {
      threads_.run(count(), step_range);
    } else {
      step_range(0, count());
    }
    return shown_;
  }

  at::Tensor render(int64_t instance) override {
    if (instance < 0 || instance >= count())
      fail<IndexError>("render: there is no instance ", instance, " among ", count());
    return instances_[instance].simulator->render();
  }

  TensorDict state() const override {
    std::vector<int64_t> seeds;
    std::vector<int64_t> lengths;
    int64_t total = 0;
    for (const Instance& instance : instances_) {
      seeds.push_back(static_cast<int64_t>(instance.seed));
      total += lengths.emplace_back(length_of(instance));
    }
    const at::Tensor taken = at::empty({total, action_width_}, at::kFloat);
    auto* next = taken.data_ptr<float>();
    for (const Instance& instance : instances_) next = std::ranges::copy(instance.taken, next).out;
    return TensorDict({{"seeds", at::tensor(seeds)},
                       {"lengths", at::tensor(lengths)},
                       {"actions", taken},
                       {"obs", obs_.tensor.clone()}},
                      {});
  }

  bool load_state(const TensorDict& state) override {
    const internal::SavedEpisodes saved(state, count(), at::kFloat, action_width_);
    const at::Tensor obs = internal::saved_entry(state, "obs", at::kFloat, obs_.tensor.sizes());

    bool same = true;
    int64_t next = 0;
    for (int64_t i = 0; same && i < count(); ++i) {
      as_instance(i, [&] {
        begin(i, static_cast<std::uint64_t>(saved.seeds.all<int64_t>()[i]));
        for (int64_t step = 0; same && step < saved.lengths.all<int64_t>()[i]; ++step) {
          const std::span<const float> action = saved.actions.row<float>(next++);
          same =
              !instances_[i].over && std::ranges::equal(elements_, action, [&](const ActionElement& element, float x) {
                return element.choices == 0 || is_allowed(i, element, x);
              });
          if (!same) return;
          instances_[i].taken.insert(instances_[i].taken.end(), action.begin(), action.end());
          advance(i, action);
        }
      });
    }
    if (same && obs.equal(obs_.tensor)) return true;
    TORCH_WARN("the simulators did not repeat their episodes from the same seeds and actions, so new episodes begin");
    return false;
  }

 private:
  struct Instance {
    std::unique_ptr<Simulator> simulator;
    std::uint64_t seed = 0;
    std::vector<float> taken{};  // the actions since the reset
    bool over = true;
  };

  template <class Action>
  static void as_instance(int64_t i, const Action& action) {
    try {
      action();
    } catch (const std::exception& error) {
      fail<Error>("instance ", i, ": ", detail::plain_message(error));
    }
  }

  int64_t length_of(const Instance& instance) const { return std::ssize(instance.taken) / action_width_; }

  /// Each leaf's is a view of `legal_`.
  void make_masks() {
    int64_t width = 0;
    for (const ActionElement& element : elements_) width += element.choices;
    const at::Tensor all = legal_.emplace("legal", count(), Spec{{width}, at::kBool}).tensor;
    int64_t first = 0;
    for (const ActionLeaf& leaf : actions().leaves()) {
      if (!leaf.space.is_discrete()) continue;
      shown_.set(leaf.under("legal"), all.narrow(1, first, leaf.space.width()));
      first += leaf.space.width();
    }
  }

  bool is_allowed(int64_t i, const ActionElement& element, double choice) const {
    const bool exists = choice >= 0 && choice < static_cast<double>(element.choices);
    return exists && (!legal_ || legal_->row<bool>(i)[element.first + static_cast<int64_t>(choice)]);
  }

  void show_legal(int64_t i) {
    if (!legal_) return;
    const std::span<bool> allowed = legal_->row<bool>(i);
    std::ranges::fill(allowed, true);
    instances_[i].simulator->legal(allowed);
  }

  void begin(int64_t i, std::uint64_t seed) {
    Instance& instance = instances_[i];
    instance.seed = seed;
    instance.taken.clear();
    instance.simulator->reset(seed, obs_.row<float>(i));
    instance.over = false;
    show_legal(i);
  }

  /// Checks the action, adds it to those taken, and returns it as the simulator takes it.
  std::span<const float> note_action(int64_t i) {
    std::vector<float>& taken = instances_[i].taken;
    if (instances_[i].over) fail<Error>("it is in no episode; reset it first");
    for (const ActionElement& element : elements_) {
      const Column& given = action_[element.leaf];
      if (element.choices == 0) {
        const float x = given.row<float>(i)[element.place];
        if (std::isnan(x)) fail<Error>("the ", given.key.str(), " is NaN");
        taken.push_back(std::clamp(x, element.low, element.high));
        continue;
      }
      const int64_t choice = given.row<int64_t>(i)[element.place];
      if (!is_allowed(i, element, static_cast<double>(choice))) {
        const bool exists = choice >= 0 && choice < element.choices;
        fail<Error>("the ", given.key.str(), " ", choice,
                    exists ? " is not allowed now" : c10::str(" is none of the ", element.choices, " choices"));
      }
      taken.push_back(static_cast<float>(choice));
    }
    return std::span(taken).last(action_width_);
  }

  void advance(int64_t i, std::span<const float> action) {
    Instance& instance = instances_[i];
    const Outcome outcome = instance.simulator->step(action, obs_.row<float>(i));
    const bool truncated = outcome.truncated || length_of(instance) == options_.max_steps;
    reward_.all<float>()[i] = outcome.reward;
    terminated_.all<bool>()[i] = outcome.terminated;
    truncated_.all<bool>()[i] = truncated;
    instance.over = outcome.terminated || truncated;
    show_legal(i);
  }

  EnvironmentOptions options_;
  std::vector<ActionElement> elements_;
  int64_t action_width_;
  std::vector<Instance> instances_;
  std::vector<Column> action_;  // its leaves
  Column obs_;
  Column reward_;
  Column terminated_;
  Column truncated_;
  std::optional<Column> legal_;
  TensorDict shown_;
  ThreadsIfQuicker threads_;
};

}  // namespace

std::shared_ptr<Environment> make_environment(const std::function<std::unique_ptr<Simulator>()>& make,
                                              const EnvironmentOptions& options) {
  const auto refuse = [](const auto&... parts) { fail<ConfigError>("make_environment: ", parts...); };
  constexpr int64_t kMostInstances = 1 << 20;
  if (options.count < 1 || options.count > kMostInstances) {
    refuse("count must be from 1 to ", kMostInstances, ", got ", options.count);
  }
  if (options.max_steps < 0) refuse("max_steps must be at least 0, got ", options.max_steps);

  const std::string subject = c10::str("a count of ", options.count, " instances");
  std::vector<std::unique_ptr<Simulator>> simulators;
  Spaces spaces;
  double with_one = 0;  // the memory in use; the first may have loaded what all of them share
  for (int64_t i = 0; i < options.count; ++i) {
    if (i == 1) with_one = detail::memory_in_use();
    if (i > 1 && std::has_single_bit(static_cast<std::uint64_t>(i))) {
      const double grown = detail::memory_in_use() - with_one;
      const double to_come = grown / static_cast<double>(i - 1) * static_cast<double>(options.count - i);
      if (grown > detail::kBytesWorthChecking) detail::check_memory(to_come, subject);
    }
    try {
      if (simulators.emplace_back(make()) == nullptr) refuse("the simulator is null");
    } catch (const std::bad_alloc&) {
      simulators.clear();
      refuse(subject, " needs more memory than there is, which ran out after ", i);
    }
    const Spaces own = simulators.back()->spaces();
    if (i == 0) spaces = own;
    if (own.observations < 1) refuse("a simulator needs at least 1 observation, got ", own.observations);
    if (i > 0 && own != spaces) refuse("the spaces of instance ", i, " differ from the first one's");
    if (i > 0) continue;
    internal::check_room(static_cast<double>(options.count) * static_cast<double>(own.observations) * sizeof(float),
                         subject);
  }
  return std::make_shared<SimulatorBatch>(std::move(simulators), spaces, options);
}

}  // namespace tensordict::rl
