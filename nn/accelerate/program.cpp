#include <tensordict/core/support/message.h>
#include <tensordict/nn/accelerate/program.h>
#include <tensordict/nn/plan/planner.h>
#include <tensordict/nn/support/listening.h>

#include <ATen/ScalarOps.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

namespace tensordict::detail {
namespace {

void mark_bound(std::vector<bool>& is_bound, BufferId buffer) {
  is_bound.resize(std::max<std::size_t>(is_bound.size(), buffer + 1));
  is_bound[buffer] = true;
}

void bind_inputs(std::vector<bool>& is_bound, const Tape& tape) {
  for (BufferId buffer = 0; buffer < std::ssize(tape.buffers); ++buffer) {
    if (tape.buffers[buffer].input >= 0) mark_bound(is_bound, buffer);
  }
}

}  // namespace

Program::Program(Script script, std::vector<Ref> outputs, Ref loss, Rehearsal& rehearsal)
    : script_(std::move(script)),
      outputs_(std::move(outputs)),
      loss_(loss),
      recorded_rows_(rehearsal.recorder.tape.recorded_rows) {
  try {
    plan(rehearsal);
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const std::exception& error) {
    refusal_ = plain_message(error);
    fallbacks_ = {*rehearsal.recorder.latest + "runs eagerly, as " + refusal_};
  }
}

void Program::plan(Rehearsal& rehearsal) {
  const Tape& tape = rehearsal.recorder.tape;
  std::vector<bool> is_bound;
  describe_outputs(rehearsal, is_bound);
  written_ = rehearsal.written_externals(0);
  const std::vector<at::Tensor>& externals = rehearsal.cast.externals;
  std::ranges::copy_if(written_, std::back_inserter(versioned_),
                       [&](int place) { return externals[place]._version() > 0; });
  for (int place = 0; place < std::ssize(externals); ++place) {
    if (externals[place].requires_grad()) trained_.push_back(place);
  }
  for (BufferId buffer = 0; buffer < std::ssize(tape.buffers); ++buffer) {
    if (tape.buffers[buffer].input >= 0) inputs_.emplace_back(tape.buffers[buffer].input, buffer);
  }
  buffers_ = tape.buffers.size();
  std::size_t end = tape.operations.size();
  if (loss_ != kNoRef) {
    add_gradients(rehearsal, is_bound);
    std::tie(end, buffers_) = std::pair(tape.operations.size(), tape.buffers.size());
  } else if (std::ranges::any_of(made_, &Output::hangs)) {
    keep_for_backward(rehearsal, is_bound);
  }
  bind_inputs(is_bound, tape);
  plan_ = make_plan(tape, 0, end, std::move(is_bound));
  // A call through ATen costs a copy more inside a plan than outside.
  if (plan_->share_of_fallbacks() > 0.5 && plan_->missing_kernels().size() > 2) {
    fail<Unrecordable>("most of its operations have no kernel for their dtype or size");
  }
  for (const std::string& fallback : plan_->missing_kernels()) add_once(fallbacks_, fallback);
}

void Program::describe_outputs(Rehearsal& rehearsal, std::vector<bool>& is_bound) {
  for (const Ref ref : outputs_) {
    const at::Tensor& tensor = rehearsal.cast[ref];
    const Operand operand = rehearsal.recorder.describe(tensor);
    const Buffer& buffer = rehearsal.recorder.tape.buffers[operand.buffer];
    if (buffer.constant.defined() ||
        (buffer.input >= 0 && rehearsal.cast.externals[buffer.input].dtype() != tensor.dtype())) {
      fail<Unrecordable>("an output is another view of memory that no call made");
    }
    if (!Stretch{recorded_rows_}.fits(operand)) fail<Unrecordable>("an output is a view of some of the rows");
    const auto twin =
        std::ranges::find(made_, operand.buffer, [](const Output& other) { return other.operand.buffer; });
    made_.push_back({operand, buffer.input, static_cast<int>(twin - made_.begin()), buffer.bytes,
                     loss_ == kNoRef && tensor.requires_grad() && tensor.grad_fn()});
    mark_bound(is_bound, operand.buffer);
    if (buffer.input >= 0 && made_.back().has_history &&
        !rehearsal.cast.externals[buffer.input].is_non_overlapping_and_dense()) {
      fail<Unrecordable>("an output is a view of an input whose elements overlap or lie apart");
    }
  }
  for (std::size_t i = 0; i < made_.size(); ++i) {
    const at::Tensor& tensor = rehearsal.cast[outputs_[i]];
    for (std::size_t k = 0; made_[i].hangs() && tensor.is_view() && k < made_.size(); ++k) {
      if (tensor._base().is_same(rehearsal.cast[outputs_[k]])) made_[i].base = static_cast<int>(k);
    }
  }
}

void Program::add_gradients(Rehearsal& rehearsal, std::vector<bool>& is_bound) {
  Recorder& recorder = rehearsal.recorder;
  const at::Tensor loss = rehearsal.cast[loss_];
  const at::Tensor seed = recorder.input(at::detail::scalar_tensor_static(1, at::kDouble, at::kCPU));
  seed_ = recorder.describe(seed).buffer;
  loss_count_ = loss.numel();
  // What the derivatives do not need can go.
  const auto seeds = [&] {
    for (at::Tensor& result : rehearsal.cast.results) result.reset();
    return std::vector{seed.to(loss.scalar_type()).expand(loss.sizes())};
  };
  std::vector<at::Tensor> found = rehearsal.differentiate({loss_}, seeds, trained_);
  recorder.record([&] {
    const at::NoGradGuard no_grad;
    for (std::size_t i = 0; i < found.size(); ++i) {
      if (!found[i].defined()) continue;
      const at::Tensor grad = std::move(found[i]);
      const BufferId sum = recorder.describe(grad.new_empty(grad.sizes()).add_(grad)).buffer;
      grads_.emplace_back(trained_[i], sum);
      mark_bound(is_bound, sum);
    }
  });
}

Program::Backward Program::plan_backward(Rehearsal& rehearsal, std::vector<bool> wanted) const {
  Recorder& recorder = rehearsal.recorder;
  const std::size_t begin = recorder.tape.operations.size();
  TORCH_INTERNAL_ASSERT(recorder.tape.buffers.size() == buffers_);
  Backward backward{std::move(wanted)};
  auto is_wanted = backward.wanted.begin();
  std::vector<Ref> roots;
  std::vector<at::Tensor> given;
  for (std::size_t i = 0; i < made_.size(); ++i) {
    if (!made_[i].hangs() || !*is_wanted++) continue;
    roots.push_back(outputs_[i]);
    given.push_back(recorder.input(at::zeros(made_[i].operand.sizes, made_[i].operand.dtype)));
    backward.given.push_back(recorder.describe(given.back()).buffer);
  }
  std::vector<int> places;
  std::ranges::copy_if(trained_, std::back_inserter(places), [&](int) -> bool { return *is_wanted++; });
  const std::vector<at::Tensor> found = rehearsal.differentiate(roots, [&] { return given; }, places);

  std::vector<bool> is_bound(buffers_, true);
  bind_inputs(is_bound, recorder.tape);
  recorder.record([&] {
    const at::NoGradGuard no_grad;
    for (const at::Tensor& grad : found) {
      Operand operand = recorder.describe(grad);
      if (operand) {
        const Buffer& buffer = recorder.tape.buffers[operand.buffer];
        const bool is_shared =
            (operand.buffer < std::ssize(is_bound) && is_bound[operand.buffer]) || buffer.constant.defined();
        if (is_shared || !operand.is_dense() || !Stretch{recorded_rows_}.fits(operand) ||
            operand.span_bytes() != buffer.bytes) {
          operand = recorder.describe(grad.clone(at::MemoryFormat::Contiguous));
        }
        mark_bound(is_bound, operand.buffer);
      }
      backward.found.push_back(operand);
    }
  });
  backward.buffers = recorder.tape.buffers.size();
  backward.plan = make_plan(recorder.tape, begin, recorder.tape.operations.size(), std::move(is_bound));
  return backward;
}

void Program::find_kin(Rehearsal& rehearsal) {
  using torch::autograd::Edge;
  std::vector<Edge> starts;
  for (std::size_t i = 0; i < made_.size(); ++i) {
    if (made_[i].hangs()) starts.push_back(torch::autograd::impl::gradient_edge(rehearsal.cast[outputs_[i]]));
  }
  std::unordered_map<const torch::autograd::Node*, std::size_t> first_seen_by;
  for (std::size_t i = 0; i < starts.size(); ++i) kin_.emplace_back(i, false);
  for (std::size_t i = 0; i < starts.size(); ++i) {
    for (std::vector<const torch::autograd::Node*> open{starts[i].function.get()}; !open.empty();) {
      const torch::autograd::Node& node = *open.back();
      open.pop_back();
      if (node.num_outputs() == 0) continue;  // a weight's
      const auto [seen, is_new] = first_seen_by.try_emplace(&node, i);
      const std::size_t own = kin_[i].first, other = kin_[seen->second].first;
      for (auto& kin : kin_) kin.first = kin.first == std::max(own, other) ? std::min(own, other) : kin.first;
      for (const Edge& edge : is_new ? node.next_edges() : torch::autograd::edge_list()) {
        if (const auto fed = std::ranges::find(starts, edge); fed != starts.end())
          kin_[fed - starts.begin()].second = true;
        if (edge.is_valid()) open.push_back(edge.function.get());
      }
    }
  }
}

void Program::keep_for_backward(Rehearsal& rehearsal, std::vector<bool>& is_bound) {
  for (const at::Tensor& tensor : rehearsal.cast.externals) {
    layouts_.emplace_back(tensor);
    is_number_.push_back(tensor.unsafeGetTensorImpl()->is_wrapped_number());
  }
  find_kin(rehearsal);
  const std::vector<bool> all(kin_.size() + trained_.size(), true);
  const Plan& plan = *backwards_.emplace_back(plan_backward(rehearsal, all)).plan;
  fallbacks_ = plan.missing_kernels();
  is_bound.resize(buffers_);
  is_read_backward_.resize(buffers_);
  for (const auto& [buffer, is_written] : plan.bound()) {
    if (buffer >= static_cast<BufferId>(buffers_)) continue;
    const Buffer& described = rehearsal.recorder.tape.buffers[buffer];
    if (is_written) fail<Unrecordable>("a derivative writes to what the forward pass made");
    is_read_backward_[buffer] = true;
    if (is_bound[buffer] || described.input >= 0 || described.constant.defined()) continue;
    is_bound[buffer] = true;
    saved_.emplace_back(buffer, described.bytes);
  }
  for (const auto& call : script_) {
    if (call->generator.defined() && std::ranges::count(generators_, call->generator) == 0) {
      generators_.push_back(call->generator);
    }
  }
}

const Program::Backward& Program::backward_for(const std::vector<bool>& wanted,
                                               const std::function<std::vector<at::Tensor>()>& externals) {
  const std::scoped_lock lock(backwards_mutex_);
  if (const auto found = std::ranges::find(backwards_, wanted, &Backward::wanted); found != backwards_.end())
    return *found;
  Rehearsal rehearsal(recorded_rows_);
  std::vector<at::Tensor> given = externals();
  for (std::size_t i = 0; i < given.size(); ++i) {
    if (given[i].sizes() != at::IntArrayRef(layouts_[i].sizes)) given[i] = with_repeated_rows(given[i], recorded_rows_);
  }
  rehearsal.take(given);
  try {
    rehearsal.play(script_, [&](Ref ref) { return std::ranges::count(outputs_, ref) > 0; });
    for (const Ref ref : outputs_) rehearsal.recorder.describe(rehearsal.cast[ref]);
    backwards_.emplace_back(plan_backward(rehearsal, wanted));
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const std::exception&) {
    // These values do not suit the recorded number of rows, as an index beyond it does not. Eager calls take them.
    return backwards_.emplace_back(Backward{wanted});
  }
  Backward& made = backwards_.back();
  const auto was_not_kept = [&](const Plan::Bound& bound) {
    return bound.buffer < static_cast<BufferId>(buffers_) && (!is_read_backward_[bound.buffer] || bound.is_written);
  };
  if (std::ranges::any_of(made.plan->bound(), was_not_kept)) made.plan.reset();
  return made;
}

bool Program::can_take(const std::vector<at::Tensor>& externals) const {
  const auto extent = [&](int place) {
    c10::StorageImpl& memory = *externals[place].storage().unsafeGetStorageImpl();
    const auto start = reinterpret_cast<std::uintptr_t>(memory._mutable_data_ptr_no_checks().get());
    return std::pair(start, start + memory.nbytes());
  };
  return std::ranges::none_of(written_, [&](int target) {
    return std::ranges::any_of(inputs_, [&, own = extent(target)](const auto& input) {
      const auto other = extent(input.first);
      return input.first != target && own.first < other.second && other.first < own.second;
    });
  });
}

bool Program::can_add_to_grads(const std::vector<at::Tensor>& externals) {
  return std::ranges::all_of(externals, [](const at::Tensor& tensor) {
    if (!tensor.requires_grad()) return true;
    const auto& meta = *static_cast<torch::autograd::AutogradMeta*>(tensor.unsafeGetTensorImpl()->autograd_meta());
    const auto adder = meta.grad_accumulator_.lock();
    const at::Tensor& grad = meta.grad_;
    return meta.requires_grad_ && !meta.grad_fn_ && !meta.is_view_ && meta.hooks_.empty() && !meta.cpp_hooks_list_ &&
           !meta.post_acc_grad_hooks_ && (!adder || (adder->post_hooks().empty() && adder->pre_hooks().empty())) &&
           (grad.defined() ? has_plain_keys(grad) && grad.is_contiguous() && grad.dtype() == tensor.dtype() &&
                                 grad.sizes() == tensor.sizes() && !grad.requires_grad()
                           : tensor.is_contiguous());
  });
}

}  // namespace tensordict::detail
