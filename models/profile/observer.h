#pragma once

#include <tensordict/models/profile/census.h>
#include <tensordict/models/profile/event.h>
#include <tensordict/models/profile/timing.h>
#include <tensordict/nn/support/watcher.h>

#include <ATen/record_function.h>

namespace tensordict::detail {

/// What LibTorch spends on each call to an observer, outside the observer itself.
struct ObserverCost {
  double call_us = 0;
  double node_us = 0;
};

/// Times trivial work with an observer and without. It takes some milliseconds.
ObserverCost measure_observer_cost();

/// Follows the modules, user scopes and operations that this thread runs. Its clock stands still outside `forward` and
/// `backward` and while it takes its notes, and leaves out the `cost` of being called.
class PassObserver final : ModuleWatcher {
 public:
  PassObserver(const DeviceClock& clock, ObserverCost cost) : clock_(clock), cost_(cost), now_us_(clock.now_us()) {}

  /// One event around all that `action` does. Only with a census do events have shapes and allocations.
  Event forward(const std::function<void()>& action, MemoryCensus* census = nullptr);
  /// The same, with an event for each of autograd's nodes, which lasts until the next one starts.
  Event backward(const std::function<void()>& action, MemoryCensus* census = nullptr);

  int64_t calls() const { return calls_; }

 private:
  /// Something that has started and not ended. An operation inside another has no event.
  struct Open {
    const void* key;
    bool has_event;
    const TensorDictModule* module = nullptr;
    std::optional<Flops> flops{};
    bool is_dispatched = false;
    bool is_kernel = false;
    bool has_result = false;  ///< Of a kernel: the first empty tensor that it made. Later ones are scratch memory.
  };
  using Routes = std::unordered_map<const void*, Route>;
  class Pause;

  Event watch(const std::function<void()>& action, MemoryCensus* census);
  void enter(const TensorDictModule& module, const std::string* step) override;
  void leave(const TensorDictModule& module, const TensorDict& td) override;
  void start_call(const at::RecordFunction& call);
  void end_call(const at::RecordFunction& call);
  void start_node(const at::RecordFunction& node);

  bool in_operation() const { return events_.back().is_operation; }
  const Open* find_open(const void* key) const;
  void open_event(const void* key, Event event, const TensorDictModule* module = nullptr);
  /// Ends what is open under `key`, and anything that was left open inside it.
  void close(const void* key);
  double read_clock();
  /// That of the running module's layer of this name, for which the scope stands, or else "scope".
  std::string scope_type(const std::string& name) const;
  /// To a weight or a submodule of the running module, from the innermost event.
  std::optional<Route> route_to(const void* member);
  std::optional<Route> route_to_weights(c10::ArrayRef<const c10::IValue> inputs);

  static inline thread_local PassObserver* active = nullptr;
  DeviceClock clock_;
  ObserverCost cost_;
  double now_us_;
  double unread_us_ = 0;   // what has passed since `now_us_`; negative if the costs have come to more
  double resumed_us_ = 0;  // on `clock_`
  int64_t calls_ = 0;
  bool is_backward_ = false;
  MemoryCensus* census_ = nullptr;
  std::vector<Open> open_;
  std::vector<Event> events_;  // those that are open, inside one that stands for the whole
  std::unordered_map<const TensorDictModule*, Routes> routes_;
};

}  // namespace tensordict::detail
