#include <tensordict/core/support/message.h>
#include <tensordict/models/config/support/autocast.h>
#include <tensordict/models/profile/gathers.h>
#include <tensordict/models/profile/ledger.h>
#include <tensordict/models/profile/observer.h>
#include <tensordict/nn/compile.h>
#include <tensordict/nn/sequential.h>
#include <tensordict/nn/support/module_access.h>
#include <tensordict/nn/support/scopes.h>

#include <ATen/Parallel.h>
#include <torch/csrc/autograd/autograd.h>

#include <cmath>

namespace tensordict {

using namespace detail;

namespace {

constexpr int64_t kMostRows = 1 << 24;
constexpr int64_t kMostObservedRounds = 30;

struct Step {
  std::string name;
  Route route;
  TensorDictModule* module;
};

void list_steps(const std::string& name, const Route& route, TensorDictModule& module, std::vector<Step>& steps) {
  const auto* sequence = dynamic_cast<const SequentialTensorDict*>(&module);
  if (sequence == nullptr) return steps.push_back({name.empty() ? "model" : name, route, &module});
  for (const SequentialTensorDict::Step& step : sequence->steps()) {
    Route further = route;
    further.push_back({step.name, ModuleAccess::label(*step.module)});
    list_steps(name.empty() ? step.name : name + "." + step.name, further, *step.module, steps);
  }
}

/// The sum of the outputs' means, for the backward pass to start from; undefined if none has a gradient.
at::Tensor objective_of(const TensorDict& batch, const Keys& outputs) {
  at::Tensor total;
  for (const auto& [key, value] : batch.items(Scope::Tensors)) {
    const bool is_output = std::ranges::any_of(outputs, [&key = key](const Key& out) { return key.starts_with(out); });
    if (!is_output || !value.tensor().requires_grad() || !value.tensor().is_floating_point()) continue;
    total = total.defined() ? total + value.tensor().mean() : value.tensor().mean();
  }
  return total;
}

/// Times a model and its loss, first undisturbed and step by step, and then under an observer that looks inside.
class Profiler {
 public:
  Profiler(TensorDictModule& model, ProfileOptions options, at::Device data_device)
      : model_(model), options_(std::move(options)), outputs_((options_.loss ? *options_.loss : model).out_keys()) {
    add_module("", "model", model);
    if (options_.loss) add_module("loss", "loss", *options_.loss);
    device_ = model_device_.value_or(data_device);
    if (options_.compiled && !device_.is_cpu()) {
      fail<ConfigError>("profile: a compiled model runs on the CPU, and this one is on ", device_);
    }
  }
  Profiler(const Profiler&) = delete;
  Profiler& operator=(const Profiler&) = delete;
  /// A layer in training mode may keep statistics of what it sees.
  ~Profiler() {
    for (const auto& [buffer, saved] : buffers_) {
      if (!buffer.equal(saved)) buffer.detach().copy_(saved);
    }
  }

  at::Device device() const { return device_; }

  void measure(Stopwatch& watch, Profile& result) {
    std::vector<Series> steps;
    steps.reserve(steps_.size());
    for (const Step& step : steps_) steps.push_back({step.name});
    Profile::Pass pass = time_passes(watch, steps);
    Ledger ledger(watch.batch_size());
    observe_passes(watch, ledger, pass);

    double total = 0;
    for (const Series& step : steps) total += step.summary().median_us;
    for (std::size_t i = 0; i < steps_.size(); ++i) {
      const Profile::Timing timing = steps[i].summary();
      result.modules.push_back(
          {pass.batch_size, steps_[i].name, steps_[i].route.back().type, timing, timing.median_us / total});
      ledger.fit_forward(steps_[i].route, timing.median_us);
    }
    if (pass.backward) ledger.fit_backward(pass.backward->median_us);
    std::ranges::move(ledger.parts(), std::back_inserter(result.parts));
    std::ranges::copy(ledger.spans(), std::back_inserter(result.nested_spans));
    result.passes.push_back(std::move(pass));
  }

 private:
  void add_module(const std::string& prefix, const std::string& name, TensorDictModule& module) {
    list_steps(prefix, {{name, ModuleAccess::label(module)}}, module, steps_);
    for (const at::Tensor& parameter : module.parameters()) {
      if (!parameter.defined()) continue;
      if (!model_device_) model_device_ = parameter.device();
      if (parameter.requires_grad()) weights_.push_back(parameter);
      weight_bytes_ += bytes_in(parameter);
    }
    for (const at::Tensor& buffer : module.buffers()) {
      if (!buffer.defined()) continue;
      buffers_.emplace_back(buffer, buffer.detach().clone());
      weight_bytes_ += bytes_in(buffer);
    }
  }

  /// The pieces of one batch.
  std::vector<TensorDict> build_batch(int64_t size) const {
    const TensorDict batch = options_.make_batch(size);
    std::vector<TensorDict> pieces = options_.split ? options_.split(batch) : std::vector<TensorDict>(1, batch);
    if (pieces.empty()) fail<ConfigError>("profile: split gave no piece of a batch of ", size);
    for (TensorDict& piece : pieces) piece = (model_device_ ? piece.to(*model_device_) : piece).copy();
    return pieces;
  }

  /// Null if there is nothing to differentiate. Unlike `backward`, it leaves the weights' own gradients alone.
  std::function<void()> backward_of(const TensorDict& outputs) const {
    const at::Tensor objective = objective_of(outputs, outputs_);
    if (!objective.defined() || weights_.empty()) return nullptr;
    return [this, objective] { torch::autograd::grad({objective}, weights_, {}, false, false, /*allow_unused=*/true); };
  }

  Profile::Pass time_passes(Stopwatch& watch, std::vector<Series>& steps) {
    Series batch{"batch"};
    Series forward{"forward"};
    Series backward{"backward"};
    Series optimizer{"optimizer"};
    Series compiled_forward{"compiled forward"};
    Series compiled_run{"compiled run"};
    const std::shared_ptr<CompiledModule> compiled =
        options_.compiled ? compile(model_, build_batch(watch.batch_size())[0]) : nullptr;
    watch.repeat(options_.repeats, options_.seconds, [&] {
      std::vector<TensorDict> pieces;
      watch.time(batch, [&] { pieces = build_batch(watch.batch_size()); });
      for (const TensorDict& piece : pieces) {
        // A copy, since either may work in place.
        if (const TensorDict same = compiled ? piece.clone() : piece; compiled) {
          watch.time(compiled_forward, [&] { compiled->forward(same); });
        }
        watch.time(forward, [&] {
          const Autocast autocast(device_.type(), options_.bfloat16);
          for (std::size_t i = 0; i < steps_.size(); ++i)
            watch.time(steps[i], [&] { steps_[i].module->forward(piece); });
        });
        if (const auto differentiate = backward_of(piece)) watch.time(backward, differentiate);
      }
      if (options_.update) watch.time(optimizer, options_.update);
    });
    Profile::Pass pass{watch.batch_size(), forward.summary(), backward.summary_if_any(), batch.summary(),
                       optimizer.summary_if_any()};
    if (!compiled) return pass;
    watch.repeat(options_.repeats, options_.seconds / 2, [&] { watch.time(compiled_run, [&] { compiled->run(); }); });
    pass.compiled = {compiled_forward.summary(), compiled_run.summary(), compiled->fallbacks()};
    const PlanProfile plans;
    for (int64_t run = 0; run < pass.compiled->run.samples; ++run) compiled->run();
    pass.compiled->kernels = mean_kernels(plans, pass.compiled->run.samples);
    return pass;
  }

  /// Memory is counted in the round that warms up, since that disturbs the times.
  void observe_passes(Stopwatch& watch, Ledger& ledger, Profile::Pass& pass) {
    PassObserver observer(watch.clock(), observer_cost_);
    MemoryCensus memory;
    BatchCensus batches;
    watch.repeat(std::min(options_.repeats, kMostObservedRounds), options_.seconds / 2, [&] {
      MemoryCensus* const census = watch.warms_up() ? &memory : nullptr;
      if (!watch.warms_up()) ledger.next_round();
      const std::vector<TensorDict> pieces = build_batch(watch.batch_size());
      batches.add(pieces);
      if (watch.warms_up()) pass.pieces = std::ssize(pieces);
      for (const TensorDict& piece : pieces) {
        std::vector<Event> events;
        {
          const Autocast autocast(device_.type(), options_.bfloat16);
          for (const Step& step : steps_) {
            events.push_back(observer.forward([&] { step.module->forward(piece); }, census));
          }
        }
        for (std::size_t i = 0; i < steps_.size(); ++i) {
          ledger.add_forward(steps_[i].route, *std::ranges::find(events[i].inner, false, &Event::is_operation));
        }
        if (const auto differentiate = backward_of(piece))
          ledger.add_backward(observer.backward(differentiate, census));
      }
    });
    pass.entries = batches.entries();
    pass.memory = {weight_bytes_, batches.bytes(), memory.peak_bytes()};
  }

  TensorDictModule& model_;
  ProfileOptions options_;
  Keys outputs_;
  std::vector<Step> steps_;
  std::vector<at::Tensor> weights_;
  std::vector<std::pair<at::Tensor, at::Tensor>> buffers_;  // each with its values
  int64_t weight_bytes_ = 0;
  std::optional<at::Device> model_device_;
  at::Device device_ = at::kCPU;
  ObserverCost observer_cost_ = measure_observer_cost();
};

void check(const ProfileOptions& options) {
  if (options.batch_sizes.empty() || std::ranges::min(options.batch_sizes) < 1 ||
      std::ranges::max(options.batch_sizes) > kMostRows) {
    fail<ConfigError>("profile: the batch sizes are ", at::IntArrayRef(options.batch_sizes),
                      ", but there must be at least one, and each must be from 1 to ", kMostRows);
  }
  if (options.repeats < 1) fail<ConfigError>("profile: repeats is ", options.repeats, ", but must be at least 1");
  if (std::isnan(options.seconds) || options.seconds < 0) {
    fail<ConfigError>("profile: seconds is ", options.seconds, ", but must be at least 0");
  }
  if (!options.make_batch) fail<ConfigError>("profile: without a tree, make_batch is needed");
}

Profile profile_with(const Tree* tree, TensorDictModule& model, ProfileOptions options) {
  std::optional<Gathers> gathers;
  if (tree != nullptr) gathers.emplace(*tree);
  if (gathers && !options.make_batch) {
    options.make_batch = [&](int64_t size) { return tree->gather(gathers->draw_ids(size)); };
  }
  check(options);
  std::optional<Evaluating> evaluating;
  if (options.compiled) {
    evaluating.emplace(model);
    options.loss = nullptr;
    options.update = nullptr;
    options.bfloat16 = false;
  }
  Profiler profiler(model, options, gathers ? gathers->device() : at::kCPU);
  Profile result;
  result.threads = at::get_num_threads();
  result.nodes = tree != nullptr ? tree->size() : 0;
  const auto origin = std::chrono::steady_clock::now();
  for (const int64_t batch_size : options.batch_sizes) {
    if (gathers) {
      Stopwatch watch({gathers->device(), origin}, batch_size, result.spans);
      result.gather.push_back(gathers->measure(watch, options));
    }
    Stopwatch watch({profiler.device(), origin}, batch_size, result.spans);
    profiler.measure(watch, result);
  }
  return result;
}

}  // namespace

Profile profile(const Tree& tree, TensorDictModule& model, const ProfileOptions& options) {
  return profile_with(&tree, model, options);
}

Profile profile(TensorDictModule& model, const ProfileOptions& options) {
  return profile_with(nullptr, model, options);
}

}  // namespace tensordict
