#include <tensordict/core/storage/storage.h>
#include <tensordict/models/profile/observer.h>
#include <tensordict/nn/support/call_inputs.h>
#include <tensordict/nn/support/module_access.h>

#include <ATen/SequenceNumber.h>
#include <c10/core/AutogradState.h>
#include <c10/util/ScopeExit.h>

#include <cmath>
#include <ranges>

namespace tensordict::detail {
namespace {

template <class Values, class Visit>
void for_each_tensor_in(const Values& values, const Visit& visit) {
  for (const c10::IValue& value : values) {
    if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
    if (value.isList()) for_each_tensor_in(value.toListRef(), visit);
  }
}

/// Stops at submodules that are TensorDictModules: they announce themselves, so whoever else reads their weights has
/// borrowed them.
void add_routes(const torch::nn::Module& layer, const Route& route, std::unordered_map<const void*, Route>& routes) {
  for (const auto& weights : {layer.parameters(/*recurse=*/false), layer.buffers(/*recurse=*/false)}) {
    for (const at::Tensor& weight : weights) routes.emplace(weight.unsafeGetTensorImpl(), route);
  }
  for (const auto& child : layer.named_children()) {
    Route further = route;
    further.push_back({child.key(), class_name(*child.value())});
    if (const auto* module = dynamic_cast<const TensorDictModule*>(child.value().get())) {
      routes.emplace(module, further);
    } else {
      add_routes(*child.value(), further, routes);
    }
  }
}

}  // namespace

/// Stops the observer's clock for as long as it lives.
class PassObserver::Pause {
 public:
  Pause(PassObserver& observer, double cost_us) : observer_(&observer) {
    observer.unread_us_ += observer.clock_.now_us() - observer.resumed_us_ - cost_us;
    ++observer.calls_;
  }
  Pause(const Pause&) = delete;
  Pause& operator=(const Pause&) = delete;
  ~Pause() { observer_->resumed_us_ = observer_->clock_.now_us(); }

 private:
  PassObserver* observer_;
};

Event PassObserver::forward(const std::function<void()>& action, MemoryCensus* census) {
  is_backward_ = false;
  return watch(action, census);
}

Event PassObserver::backward(const std::function<void()>& action, MemoryCensus* census) {
  is_backward_ = true;
  // Autograd would run an accelerator's nodes on another thread.
  c10::AutogradState& state = c10::AutogradState::get_tls_state();
  const auto restore = c10::make_scope_exit(
      [&state, before = state.get_multithreading_enabled()] { state.set_multithreading_enabled(before); });
  state.set_multithreading_enabled(false);
  return watch(action, census);
}

Event PassObserver::watch(const std::function<void()>& action, MemoryCensus* census) {
  // LibTorch hands its callbacks on to some other threads, which have no observer.
  const auto on_start = [](const at::RecordFunction& call) -> std::unique_ptr<at::ObserverContext> {
    if (active == nullptr) return nullptr;
    call.scope() == at::RecordScope::BACKWARD_FUNCTION ? active->start_node(call) : active->start_call(call);
    return nullptr;
  };
  const auto on_end = [](const at::RecordFunction& call, at::ObserverContext* /*context*/) {
    if (active != nullptr) active->end_call(call);
  };
  const at::CallbackHandle calls =
      at::addThreadLocalCallback(at::RecordFunctionCallback(on_start, on_end)
                                     .needsInputs(true)
                                     .needsOutputs(true)
                                     .scopes({at::RecordScope::FUNCTION, at::RecordScope::USER_SCOPE}));
  const at::CallbackHandle nodes =
      at::addThreadLocalCallback(at::RecordFunctionCallback(on_start).scopes({at::RecordScope::BACKWARD_FUNCTION}));
  const auto stop = c10::make_scope_exit([&, outer = active, watcher = current] {
    at::removeCallback(calls);
    at::removeCallback(nodes);
    active = outer;
    current = watcher;
  });
  active = this;
  current = this;
  census_ = census;
  open_.clear();
  events_.assign(1, Event());
  open_event(&events_, Event());
  resumed_us_ = clock_.now_us();
  action();
  const Pause pause(*this, 0);
  close(&events_);
  return std::move(events_[0].inner[0]);
}

void PassObserver::enter(const TensorDictModule& module, const std::string* step) {
  const Pause pause(*this, 0);
  if (is_backward_ || in_operation()) return;
  Event event{.label = {step != nullptr ? *step : class_name(module), ModuleAccess::label(module)}};
  if (step == nullptr) event.route = route_to(&module);
  if (event.route && !event.route->empty()) {
    event.label.name = event.route->back().name;
    event.route->pop_back();
  }
  open_event(&module, std::move(event), &module);
}

void PassObserver::leave(const TensorDictModule& module, const TensorDict& td) {
  const Pause pause(*this, 0);
  if (find_open(&module) == nullptr) return;
  if (census_ != nullptr && !module.out_keys().empty() && td.contains(module.out_keys()[0])) {
    const Value output = td[module.out_keys()[0]];
    events_.back().shape = (output.is_leaf() ? Access::tensor(output).sizes() : output.tensordict().batch_size()).vec();
  }
  close(&module);
}

void PassObserver::start_call(const at::RecordFunction& call) {
  const Pause pause(*this, cost_.call_us);
  const std::string_view name = call.name();
  const c10::ArrayRef<const c10::IValue> inputs = call_inputs(call);
  const bool is_dispatched = name.starts_with("aten::") || call.operator_name().has_value();
  const bool is_kernel = !is_dispatched && !inputs.empty() && inputs.back().isDouble();
  if (!is_dispatched && !is_kernel) {
    if (is_backward_ || in_operation() || name.starts_with("autograd::")) return;
    return open_event(&call, {.label = {std::string(name), scope_type(std::string(name))}});
  }
  if (in_operation()) {
    open_.push_back({&call, false});
  } else {
    open_event(&call, {.is_operation = true, .label = {std::string(name)}, .route = route_to_weights(inputs)});
  }
  // What an operation passes on to others, and was not given, it has allocated itself.
  if (census_ != nullptr && std::ranges::none_of(open_, &Open::is_dispatched)) {
    for_each_tensor_in(inputs, [&](const at::Tensor& input) { census_->note_input(input); });
  }
  open_.back().is_dispatched = is_dispatched;
  open_.back().is_kernel = is_kernel;
  if (std::ranges::any_of(open_, [](const Open& outer) { return outer.flops.has_value(); })) return;
  if (is_dispatched) open_.back().flops = flops_of(name, inputs);
  if (is_kernel && inputs.back().toDouble() > 0) open_.back().flops = Flops{inputs.back().toDouble()};
}

void PassObserver::end_call(const at::RecordFunction& call) {
  const Pause pause(*this, cost_.call_us);
  const Open* open = find_open(&call);
  if (open == nullptr) return;
  Event& event = events_.back();
  if (open->flops) event.flops += open->flops->fixed;
  const auto kernel = std::ranges::find_if(open_.rbegin(), open_.rend(), &Open::is_kernel);
  const bool is_scratch = kernel != open_.rend() && kernel->has_result;
  if (kernel != open_.rend() && &*kernel + 1 == open) {
    kernel->has_result |= std::string_view(call.name()).find("empty") != std::string_view::npos;
  }
  bool is_first = true;
  for_each_tensor_in(call.outputs(), [&](const at::Tensor& output) {
    if (std::exchange(is_first, false)) {
      if (open->flops) event.flops += open->flops->per_output * static_cast<double>(output.numel());
      if (census_ != nullptr && !is_scratch && !output.is_nested()) event.shape = output.sizes().vec();
    }
    const int64_t bytes = census_ != nullptr ? census_->note_output(output) : 0;
    event.allocations += bytes > 0 ? 1 : 0;
    event.allocated_bytes += bytes;
  });
  close(&call);
}

void PassObserver::start_node(const at::RecordFunction& node) {
  const Pause pause(*this, cost_.node_us);
  if (!is_backward_ || in_operation()) return;
  if (find_open(&open_) != nullptr) close(&open_);
  open_event(&open_, {.node = static_cast<std::uint64_t>(node.seqNr())});
}

const PassObserver::Open* PassObserver::find_open(const void* key) const {
  const auto found = std::ranges::find(open_.rbegin(), open_.rend(), key, &Open::key);
  return found != open_.rend() ? &*found : nullptr;
}

void PassObserver::open_event(const void* key, Event event, const TensorDictModule* module) {
  event.start_us = read_clock();
  event.first_node = at::sequence_number::peek();
  open_.push_back({key, true, module});
  events_.push_back(std::move(event));
}

void PassObserver::close(const void* key) {
  for (bool closed = false; !closed; open_.pop_back()) {
    closed = open_.back().key == key;
    if (!open_.back().has_event) continue;
    Event event = std::move(events_.back());
    events_.pop_back();
    event.end_us = read_clock();
    event.end_node = at::sequence_number::peek();
    if (open_.back().module == nullptr && !event.inner.empty()) event.shape = event.inner.back().shape;
    events_.back().inner.push_back(std::move(event));
  }
}

double PassObserver::read_clock() {
  // Whole ticks add exactly, so that spans in a trace nest to the last digit.
  constexpr double kTicksPerMicrosecond = 1024;
  const double passed = std::max(std::exchange(unread_us_, 0), 0.0);
  return now_us_ = std::round((now_us_ + passed) * kTicksPerMicrosecond) / kTicksPerMicrosecond;
}

std::string PassObserver::scope_type(const std::string& name) const {
  const auto running = std::ranges::find_if(open_.rbegin(), open_.rend(), &Open::module);
  if (running == open_.rend()) return "scope";
  auto layers = running->module->named_children();
  for (const Event& scope : events_ | std::views::drop(std::ssize(events_) - (running - open_.rbegin()))) {
    if (layers.contains(scope.label.name)) layers = layers[scope.label.name]->named_children();
  }
  return layers.contains(name) ? class_name(*layers[name]) : "scope";
}

std::optional<Route> PassObserver::route_to(const void* member) {
  const auto running = std::ranges::find_if(open_.rbegin(), open_.rend(), &Open::module);
  if (running == open_.rend()) return std::nullopt;
  const auto [routes, is_new] = routes_.try_emplace(running->module);
  if (is_new) add_routes(*running->module, {}, routes->second);
  const auto found = routes->second.find(member);
  if (found == routes->second.end()) return std::nullopt;
  // A scope that is named after a layer stands for it.
  Route route = found->second;
  for (const Event& scope : events_ | std::views::drop(std::ssize(events_) - (running - open_.rbegin()))) {
    const auto same = std::ranges::find(route, scope.label.name, &PartLabel::name);
    if (same != route.end()) route.erase(route.begin(), same + 1);
  }
  return route;
}

std::optional<Route> PassObserver::route_to_weights(c10::ArrayRef<const c10::IValue> inputs) {
  std::optional<Route> shared;
  for_each_tensor_in(inputs, [&](const at::Tensor& input) {
    std::optional<Route> route = route_to(input.unsafeGetTensorImpl());
    if (!route && input.is_view()) route = route_to(input._base().unsafeGetTensorImpl());
    if (route) shared = shared ? shared_route(*shared, *route) : *route;
  });
  return shared;
}

}  // namespace tensordict::detail
