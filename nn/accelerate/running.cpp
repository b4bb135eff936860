// Running a program, and the autograd node that it leaves behind.

#include <tensordict/core/support/message.h>
#include <tensordict/core/support/new_memory.h>
#include <tensordict/nn/accelerate/placeholder.h>
#include <tensordict/nn/accelerate/program.h>
#include <tensordict/nn/support/scopes.h>

#include <ATen/EmptyTensor.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/cpp_hook.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>

#include <cstring>
#include <list>

namespace tensordict::detail {
namespace {

using torch::autograd::variable_list;
using AddressList = c10::SmallVector<void*, 256>;

// NOLINTNEXTLINE(*-const-cast): a plan writes only to what it says
void* address_to_read(const at::Tensor& tensor) { return const_cast<void*>(tensor.const_data_ptr()); }

at::Tensor tensor_on(c10::Storage memory, const Operand& operand, const Stretch& stretch) {
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(memory), c10::DispatchKeySet(c10::DispatchKey::CPU), c10::scalarTypeToTypeMeta(operand.dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(stretch.sizes(operand.sizes), operand.strides, operand.offset);
  return tensor;
}

}  // namespace

class Program::Node final : public torch::autograd::Node {
 public:
  /// Before the program runs.
  Node(std::shared_ptr<Program> program, const std::vector<at::Tensor>& externals, std::span<void*> addresses,
       const Stretch& stretch)
      : program_(std::move(program)), stretch_(stretch) {
    for (const int place : program_->trained_) add_next_edge(torch::autograd::impl::gradient_edge(externals[place]));
    for (const at::Tensor& tensor : externals) places_.emplace_back(tensor.storage(), tensor.storage_offset());
    for (const auto& [place, buffer] : program_->inputs_) kept_.emplace_back(buffer, addresses[buffer]);
    for (const int place : program_->written_) earlier_.push_back(externals[place].detach().clone());
    for (at::Generator generator : program_->generators_) {
      const std::scoped_lock lock(generator.mutex());
      random_states_.push_back(generator.get_state());
    }
    int64_t total = 0;
    for (const auto& [buffer, bytes] : program_->saved_) total += aligned(stretch(bytes));
    auto* next = static_cast<std::byte*>(memory_.emplace_back(new_memory(total)).mutable_data());
    for (const auto& [buffer, bytes] : program_->saved_) {
      kept_.emplace_back(buffer, addresses[buffer] = std::exchange(next, next + aligned(stretch(bytes))));
    }
  }

  /// After it has.
  void watch(const std::vector<at::Tensor>& externals, const std::vector<at::Tensor>& results) {
    for (const auto& [place, buffer] : program_->inputs_) {
      watch(externals[place], buffer, std::ranges::count(program_->written_, place) > 0);
    }
    for (std::size_t i = 0; i < results.size(); ++i) {
      const Output& output = program_->made_[i];
      if (output.viewed >= 0 || !program_->is_read_backward_[output.operand.buffer]) continue;
      kept_.emplace_back(output.operand.buffer, memory_.emplace_back(results[i].storage()).mutable_data());
      watch(results[i], output.operand.buffer, true);
    }
  }

  std::string name() const override { return "AcceleratedBackward"; }

  /// Outputs that share no history can each have a backward pass of their own.
  void release_variables() override {
    if (!program_) return;
    for (const std::size_t output : std::exchange(taken_, {})) spent_.push_back(program_->kin_[output].first);
    if (!std::ranges::all_of(program_->kin_,
                             [&](const auto& kin) { return std::ranges::count(spent_, kin.first) > 0; }))
      return;
    program_.reset();
    places_.clear();
    earlier_.clear();
    memory_.clear();
  }

 private:
  struct Watched {
    c10::VariableVersion counter;
    std::uint32_t version;
    BufferId buffer;
    bool is_made_again;  // by `play_again`
  };

  void watch(const at::Tensor& tensor, BufferId buffer, bool is_made_again) {
    const c10::VariableVersion& counter = tensor.unsafeGetTensorImpl()->version_counter();
    if (counter.enabled()) watched_.push_back({counter, counter.current_version(), buffer, is_made_again});
  }

  /// For what `plan` reads, or without one `play_again`.
  void check_versions(const Plan* plan) const {
    for (const Watched& watched : watched_) {
      if (watched.counter.current_version() == watched.version) continue;
      if (plan != nullptr ? std::ranges::count(plan->bound(), watched.buffer, &Plan::Bound::buffer) == 0
                          : watched.is_made_again)
        continue;
      fail<Error>("backward: an input, a weight or an output of an accelerated module, which its gradient needs, ",
                  "has been modified by an inplace operation since");
    }
  }

  void refuse_hooks_on_the_way() {
    std::vector<std::size_t> hooked;
    for (const auto& entry : retains_grad_hooks()) hooked.push_back(entry.first);
    for (const auto& hook : tensor_pre_hooks()) {
      // LibTorch does not export this class, so it is told by its name.
      const torch::autograd::FunctionPreHook& any = *hook;
      if (std::string_view(typeid(any).name()).find("CppFunctionTensorPreHook") == std::string_view::npos) continue;
      hooked.push_back(static_cast<const torch::autograd::CppFunctionTensorPreHook&>(any).value_idx_);
    }
    if (std::ranges::none_of(hooked, [&](std::size_t output) { return program_->kin_[output].second; })) return;
    fail<Error>("backward: an output of an accelerated module has a hook or retains its gradient, but other outputs ",
                "follow from it inside the plan; end the accelerated module at that entry");
  }

  /// As they were, whatever has been done to their flags or with `set_data` since.
  std::vector<at::Tensor> externals_then() const {
    std::vector<at::Tensor> all;
    for (std::size_t i = 0; i < places_.size(); ++i) {
      const TensorLayout& layout = program_->layouts_[i];
      all.push_back(tensor_on(places_[i].first,
                              {0, places_[i].second, layout.dtype.toScalarType(), layout.sizes, layout.strides},
                              stretch_));
      if (program_->is_number_[i]) all.back().unsafeGetTensorImpl()->set_wrapped_number(true);
      all.back().set_requires_grad(layout.requires_grad);
    }
    return all;
  }

  variable_list apply(variable_list&& grads) override {
    if (!program_) fail<Error>("backward: this graph has been gone through already; pass retain_graph the first time");
    refuse_hooks_on_the_way();
    std::vector<bool> wanted;
    taken_.clear();
    for (const at::Tensor& grad : grads) {
      if (grad.defined()) taken_.push_back(wanted.size());
      wanted.push_back(grad.defined());
    }
    const auto outputs = static_cast<int64_t>(wanted.size());
    for (std::size_t i = 0; i < num_outputs(); ++i) wanted.push_back(task_should_compute_output(i));
    if (std::count(wanted.begin(), wanted.begin() + outputs, true) == 0 ||
        std::count(wanted.begin() + outputs, wanted.end(), true) == 0) {
      return variable_list(num_outputs());
    }
    std::erase_if(grads, [](const at::Tensor& grad) { return !grad.defined(); });
    const bool is_plain = !at::GradMode::is_enabled() && std::ranges::all_of(grads, suits_plans);
    const Backward* backward = is_plain ? &program_->backward_for(wanted, [&] { return externals_then(); }) : nullptr;
    const bool is_planned = backward != nullptr && backward->plan;
    check_versions(is_planned ? &*backward->plan : nullptr);
    const variable_list found = is_planned ? run_plan(*backward, grads) : play_again(wanted, grads);
    variable_list all(num_outputs());
    auto next = found.begin();
    for (std::size_t i = 0; i < all.size(); ++i) {
      if (wanted[outputs + i]) all[i] = *next++;
    }
    return all;
  }

  variable_list run_plan(const Backward& backward, variable_list& grads) const {
    AddressList addresses(backward.buffers);
    for (const auto& [buffer, address] : kept_) addresses[buffer] = address;
    for (std::size_t i = 0; i < grads.size(); ++i) {
      addresses[backward.given[i]] = address_to_read(grads[i] = grads[i].contiguous());
    }
    variable_list found;
    for (const Operand& operand : backward.found) {
      found.push_back(operand ? tensor_on(new_memory(stretch_(operand.span_bytes())), operand, stretch_)
                              : at::Tensor());
      if (operand) addresses[operand.buffer] = found.back().mutable_data_ptr();
    }
    backward.plan->run({addresses.data(), addresses.size()}, stretch_);
    return found;
  }

  /// Through eager calls, which can be differentiated again.
  variable_list play_again(const std::vector<bool>& wanted, const variable_list& grads) const {
    const Program& program = *program_;
    const bool creates_graph = at::GradMode::is_enabled();
    const at::AutoGradMode with_grad(true);
    Cast cast{externals_then(), {}, stretch_};
    for (std::size_t i = 0; i < earlier_.size(); ++i) {
      at::Tensor& target = cast.externals[program.written_[i]];
      if (!target.requires_grad()) target = earlier_[i].clone();
    }
    // One external may follow from another, and only the way through the script counts here.
    for (std::size_t i = 0; i < program.trained_.size(); ++i) {
      at::Tensor& tensor = cast.externals[program.trained_[i]];
      tensor = tensor.detach();
      torch::autograd::impl::set_gradient_edge(tensor, next_edge(i));
      tensor = tensor.view_as(tensor);
    }
    {
      std::list<KeepRandomState> now;
      for (std::size_t i = 0; i < random_states_.size(); ++i) {
        at::Generator generator = program.generators_[i];
        now.emplace_back(generator);
        const std::scoped_lock lock(generator.mutex());
        generator.set_state(random_states_[i]);
      }
      cast.play(program.script_, {[&](Ref ref) { return std::ranges::count(program.outputs_, ref) > 0; }});
    }
    auto is_wanted = wanted.begin();
    variable_list roots, leaves;
    for (std::size_t i = 0; i < program.made_.size(); ++i) {
      if (program.made_[i].hangs() && *is_wanted++) roots.push_back(cast[program.outputs_[i]]);
    }
    for (const int place : program.trained_) {
      if (*is_wanted++) leaves.push_back(cast.externals[place]);
    }
    return torch::autograd::grad(roots, leaves, grads, creates_graph, creates_graph, /*allow_unused=*/true);
  }

  std::shared_ptr<Program> program_;
  Stretch stretch_;
  std::vector<std::pair<c10::Storage, int64_t>> places_;  // of the externals
  std::vector<std::size_t> taken_;                        // the outputs of the last pass
  std::vector<std::size_t> spent_;                        // the first of each group that has had its last
  std::vector<at::Tensor> earlier_;                       // what the externals that it writes held
  std::vector<at::Tensor> random_states_;
  std::vector<c10::Storage> memory_;
  std::vector<std::pair<BufferId, void*>> kept_;
  std::vector<Watched> watched_;
};

Rerun Program::repetition(const std::vector<at::Tensor>& externals, const std::vector<at::Tensor>& results,
                          const std::vector<Value>& inputs) {
  if (loss_ != kNoRef || !kin_.empty() || !written_.empty()) return {};
  std::vector<bool> changes(buffers_);
  for (const auto& [place, buffer] : inputs_) {
    changes[buffer] = std::ranges::any_of(
        inputs, [&, own = place](const Value& input) { return shares_memory(input.tensor(), externals[own]); });
  }
  if (!split_ || changes != changes_) split_ = std::make_shared<const Plan::Split>(plan_->split(changes_ = changes));
  std::vector<void*> addresses(split_->buffers);
  std::vector<c10::Storage> memory;
  for (const auto& [place, buffer] : inputs_) {
    addresses[buffer] = address_to_read(externals[place]);
    memory.push_back(externals[place].storage());
  }
  for (std::size_t i = 0; i < made_.size(); ++i) {
    if (made_[i].viewed < 0)
      addresses[made_[i].operand.buffer] = memory.emplace_back(results[i].storage()).mutable_data();
  }
  for (const auto& [buffer, bytes] : split_->kept)
    addresses[buffer] = memory.emplace_back(new_memory(bytes)).mutable_data();
  split_->once.run(addresses);
  return [split = split_, addresses = std::move(addresses), memory = std::move(memory)](bool whole) {
    if (whole) split->once.run(addresses);
    split->again.run(addresses);
  };
}

void Program::run(const std::vector<at::Tensor>& externals, const Stretch& stretch, double scale,
                  std::vector<at::Tensor>& results) {
  AddressList addresses(buffers_);
  for (const int place : written_) externals[place].mutable_data_ptr();  // which ends a sharing until the first write
  for (const auto& [place, buffer] : inputs_) addresses[buffer] = address_to_read(externals[place]);
  results.clear();
  for (const Output& output : made_) {
    const Operand& operand = output.operand;
    if (output.viewed >= 0) {
      const at::AutoGradMode grad_mode(output.has_history);
      const at::Tensor& base = externals[output.viewed];
      const at::Tensor& source = output.has_history || !base.requires_grad() ? base : base.detach();
      results.push_back(
          source.as_strided(stretch.sizes(operand.sizes), operand.strides, base.storage_offset() + operand.offset));
    } else if (output.twin == std::ssize(results)) {
      c10::Storage memory = new_memory(stretch(output.bytes));
      addresses[operand.buffer] = memory.mutable_data();
      results.push_back(tensor_on(std::move(memory), operand, stretch));
    } else {
      c10::TensorImpl& twin = *results[output.twin].unsafeGetTensorImpl();
      results.push_back(tensor_on(twin.storage(), operand, stretch));
      if (!twin.is_inference()) results.back().unsafeGetTensorImpl()->set_version_counter(twin.version_counter());
    }
  }

  double seed = scale / static_cast<double>(stretch(loss_count_));
  if (seed_ != kNoBuffer) addresses[seed_] = &seed;
  for (const auto& [place, buffer] : grads_) {
    at::Tensor& grad = externals[place].mutable_grad();
    if (!grad.defined()) {
      grad = at::detail::empty_cpu(externals[place].sizes(), externals[place].scalar_type());
      if (grad.numel() > 0) std::memset(grad.mutable_data_ptr(), 0, grad.nbytes());
    }
    addresses[buffer] = grad.mutable_data_ptr();
    grad.unsafeGetTensorImpl()->bump_version();
  }

  const std::span<void*> all(addresses.data(), addresses.size());
  const auto node = is_read_backward_.empty() ? decltype(make_node<Node>(nullptr, externals, all, stretch))()
                                              : make_node<Node>(shared_from_this(), externals, all, stretch);
  plan_->run(all, stretch);
  for (const int place : versioned_) {
    if (!externals[place].is_inference()) externals[place].unsafeGetTensorImpl()->bump_version();
  }
  if (!node) return;
  node->watch(externals, results);
  for (std::size_t i = 0; i < made_.size(); ++i) {
    if (made_[i].hangs()) torch::autograd::set_history(results[i], node);
  }
  const at::AutoGradMode with_grad(true);
  for (std::size_t i = 0; i < made_.size(); ++i) {
    const Operand& view = made_[i].operand;
    if (made_[i].base >= 0)
      results[i] = results[made_[i].base].as_strided(stretch.sizes(view.sizes), view.strides, view.offset);
  }
}

}  // namespace tensordict::detail
