#include <tensordict/core/tree/state.h>
#include <tensordict/models/profile.h>
#include <tensordict/models/support/autocast.h>
#include <tensordict/nn/sequential.h>
#include <tensordict/nn/support/module_access.h>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Parallel.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>

#include <algorithm>
#include <chrono>
#include <cmath>

namespace tensordict {

using namespace detail;

namespace {

constexpr int64_t kFewestSamples = 3;
constexpr int64_t kMostRows = 1 << 24;
constexpr double kMicrosecondsPerSecond = 1e6;

/// The samples of one thing that is timed.
struct Series {
  std::string name;
  std::vector<double> samples{};

  Profile::Timing summary() const {
    std::vector<double> sorted = samples;
    std::ranges::sort(sorted);
    const std::size_t count = sorted.size();
    return {(sorted[(count - 1) / 2] + sorted[count / 2]) / 2, sorted[(99 * count + 99) / 100 - 1], std::ssize(sorted)};
  }
};

struct Step {
  std::string name;
  TensorDictModule* module;
};

void list_steps(const std::string& name, TensorDictModule& module, std::vector<Step>& steps) {
  const auto* sequence = dynamic_cast<const SequentialTensorDict*>(&module);
  if (sequence == nullptr) return steps.push_back({name.empty() ? "model" : name, &module});
  for (const SequentialTensorDict::Step& step : sequence->steps()) {
    list_steps(name.empty() ? step.name : name + "." + step.name, *step.module, steps);
  }
}

/// The sum of the outputs' means, for the backward pass to start from; undefined if none has a gradient.
at::Tensor objective_of(const TensorDict& batch, const Keys& outputs) {
  at::Tensor total;
  for (const auto& [key, value] : batch.items(Scope::Leaves)) {
    const bool is_output = std::ranges::any_of(outputs, [&key = key](const Key& out) { return key.starts_with(out); });
    if (!is_output || !value.tensor().requires_grad() || !value.tensor().is_floating_point()) continue;
    total = total.defined() ? total + value.tensor().mean() : value.tensor().mean();
  }
  return total;
}

class Profiler {
 public:
  Profiler(const Tree& tree, TensorDictModule& model, const ProfileOptions& options)
      : tree_(tree), options_(options), outputs_((options.loss ? *options.loss : model).out_keys()) {
    for (const Value& field : wrap(TreeAccess::state(tree).source).values(Scope::Leaves)) {
      fields_.push_back(field.tensor());
    }
    list_steps("", model, steps_);
    if (options.loss) list_steps("loss", *options.loss, steps_);
    for (const at::Tensor& parameter : model.parameters()) {
      if (!model_device_) model_device_ = parameter.device();
      if (parameter.requires_grad()) weights_.push_back(parameter);
    }
  }

  Profile run() {
    result_.threads = at::get_num_threads();
    result_.nodes = tree_.size();
    for (const int64_t batch_size : options_.batch_sizes) {
      batch_size_ = batch_size;
      measure_gather();
      measure_model();
    }
    return std::move(result_);
  }

 private:
  double now_us() const {
    if (!device_.is_cpu()) c10::impl::VirtualGuardImpl(device_.type()).synchronizeDevice(device_.index());
    return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - origin_).count();
  }

  template <class Action>
  void time(Series& series, const Action& action) {
    const double start = now_us();
    action();
    const double duration = now_us() - start;
    if (!recording_) return;
    series.samples.push_back(duration);
    result_.spans.push_back({series.name, batch_size_, start, duration});
  }

  /// The first round only warms up.
  template <class Round>
  void repeat(const Round& round) {
    recording_ = false;
    round();
    recording_ = true;
    const double deadline = now_us() + options_.seconds * kMicrosecondsPerSecond;
    for (int64_t done = 0; done < options_.repeats && (done < kFewestSamples || now_us() < deadline); ++done) round();
  }

  at::Tensor draw_ids() {
    return nodes_.index_select(0, at::randint(tree_.size(), {batch_size_}, generator_, at::kLong));
  }

  /// Each side draws its own nodes, so that none finds them in the cache because another has just read them.
  void measure_gather() {
    device_ = fields_.empty() ? at::kCPU : fields_[0].device();
    Series tree{"gather"};
    Series stack{"stack"};
    Series select{"index_select"};
    repeat([&] {
      const at::Tensor ids = draw_ids();
      time(tree, [&] { tree_.gather(ids); });

      const at::Tensor rows = Ids("profile", draw_ids()).row_tensor();
      time(select, [&] {
        std::vector<at::Tensor> batch;
        batch.reserve(fields_.size());
        for (const at::Tensor& field : fields_) batch.push_back(field.index_select(0, rows.to(field.device())));
      });

      const std::vector<std::vector<at::Tensor>> columns = separate_tensors(Ids("profile", draw_ids()));
      time(stack, [&] {
        std::vector<at::Tensor> batch;
        batch.reserve(columns.size());
        for (const std::vector<at::Tensor>& column : columns) batch.push_back(at::stack(column));
      });
    });
    int64_t bytes = 0;
    for (const at::Tensor& field : fields_) bytes += batch_size_ * row_bytes(field, 1);
    const Profile::Timing timing = tree.summary();
    const double seconds = timing.median_us / kMicrosecondsPerSecond;
    result_.gather.push_back({batch_size_, bytes, timing, stack.summary(), select.summary(),
                              static_cast<double>(batch_size_) / seconds, static_cast<double>(bytes) / seconds / 1e9});
  }

  /// For each field, the tensor of each node.
  std::vector<std::vector<at::Tensor>> separate_tensors(const Ids& ids) const {
    std::vector<std::vector<at::Tensor>> columns;
    for (const at::Tensor& field : fields_) {
      std::vector<at::Tensor>& column = columns.emplace_back();
      for (const NodeId id : ids.list()) column.push_back(field.select(0, Topology::row_of(id)));
    }
    return columns;
  }

  void measure_model() {
    device_ = model_device_.value_or(device_);
    Series forward{"forward"};
    Series backward{"backward"};
    std::vector<Series> parts;
    parts.reserve(steps_.size());
    for (const Step& step : steps_) parts.push_back({step.name});
    repeat([&] {
      const TensorDict given = options_.make_batch ? options_.make_batch(batch_size_) : tree_.gather(draw_ids());
      const TensorDict batch = model_device_ ? given.to(*model_device_) : given.copy();
      time(forward, [&] {
        const Autocast autocast(device_.type(), options_.bfloat16);
        for (std::size_t i = 0; i < steps_.size(); ++i) time(parts[i], [&] { steps_[i].module->forward(batch); });
      });
      const at::Tensor objective = objective_of(batch, outputs_);
      if (!objective.defined() || weights_.empty()) return;
      // Unlike `backward`, this leaves the weights' own gradients alone.
      time(backward, [&] { torch::autograd::grad({objective}, weights_, {}, false, false, /*allow_unused=*/true); });
    });

    double total = 0;
    for (const Series& part : parts) total += part.summary().median_us;
    for (std::size_t i = 0; i < steps_.size(); ++i) {
      const Profile::Timing timing = parts[i].summary();
      result_.modules.push_back(
          {batch_size_, steps_[i].name, ModuleAccess::label(*steps_[i].module), timing, timing.median_us / total});
    }
    result_.passes.push_back(
        {batch_size_, forward.summary(), backward.samples.empty() ? std::nullopt : std::optional(backward.summary())});
  }

  const Tree& tree_;
  const ProfileOptions& options_;
  Keys outputs_;
  at::Tensor nodes_ = tree_.nodes();
  std::vector<at::Tensor> fields_;
  std::vector<Step> steps_;
  std::vector<at::Tensor> weights_;
  std::optional<at::Device> model_device_;
  at::Generator generator_ = at::detail::createCPUGenerator();
  std::chrono::steady_clock::time_point origin_ = std::chrono::steady_clock::now();

  Profile result_;
  int64_t batch_size_ = 0;
  at::Device device_ = at::kCPU;  // whose work is waited for
  bool recording_ = false;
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
}

}  // namespace

Profile profile(const Tree& tree, TensorDictModule& model, const ProfileOptions& options) {
  check(options);
  // A layer in training mode may keep statistics of what it sees.
  std::vector<std::pair<at::Tensor, at::Tensor>> buffers;
  for (const at::Tensor& buffer : model.buffers()) {
    if (buffer.defined()) buffers.emplace_back(buffer, buffer.detach().clone());
  }
  const auto restore = c10::make_scope_exit([&] {
    for (const auto& [buffer, saved] : buffers) {
      if (!buffer.equal(saved)) buffer.detach().copy_(saved);
    }
  });
  return Profiler(tree, model, options).run();
}

}  // namespace tensordict
