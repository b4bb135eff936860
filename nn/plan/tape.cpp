#include <tensordict/core/support/message.h>
#include <tensordict/core/support/raw_memory.h>
#include <tensordict/nn/graph/graph.h>
#include <tensordict/nn/plan/tape.h>
#include <tensordict/nn/support/listening.h>
#include <tensordict/nn/support/scopes.h>

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>

#include <algorithm>
#include <cstring>

namespace tensordict::detail {
namespace {

// Below autograd and above the choice of a backend. LibTorch leaves it to other libraries.
constexpr c10::DispatchKey kTapeKey = c10::DispatchKey::Fake;
constexpr const char* kReadsMemory = "it reads a tensor's memory outside ATen's kernels";

thread_local Recorder* current_recorder = nullptr;

c10::StorageImpl& storage_of(const at::Tensor& tensor) { return *tensor.storage().unsafeGetStorageImpl(); }

std::vector<at::Tensor> dense_tensors(c10::ArrayRef<c10::IValue> values) {
  std::vector<at::Tensor> tensors = tensors_in(values);
  std::erase_if(tensors, [](const at::Tensor& tensor) { return !tensor.defined(); });
  for (const at::Tensor& tensor : tensors) {
    if (!tensor.is_cpu() || !has_plain_keys(tensor)) fail<Unrecordable>("it has a tensor that is not dense on the CPU");
  }
  return tensors;
}

bool is_made_of_others(const c10::OperatorHandle& op) {
  using enum c10::DispatchKey;
  return op.hasKernelForDispatchKey(CompositeImplicitAutograd) && !op.hasKernelForDispatchKey(CPU);
}

void refuse_dependence_on_values(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  const std::string& name = op.schema().name();
  const auto is_mask = [](const at::Tensor& index) {
    return index.defined() && (index.scalar_type() == at::kBool || index.scalar_type() == at::kByte);
  };
  if (name == "aten::_linalg_check_errors") fail<Unrecordable>("it may catch the failure of a factorisation");
  if ((op.hasTag(at::Tag::dynamic_output_shape) || name == "aten::_pack_padded_sequence") &&
      (name != "aten::index" || std::ranges::any_of(tensors_in(arguments[1]), is_mask))) {
    fail<Unrecordable>("the size of what ", name, " gives depends on values");
  }
  if (!returns_only_tensors(op.schema()) && !reads_no_values(op.schema())) fail<Unrecordable>("it reads a value");
}

}  // namespace

// ATen marks whatever has a dropout as random, even where that is off.
bool draws(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  if (!op.hasTag(at::Tag::nondeterministic_seeded)) return false;
  return std::ranges::all_of(std::array{"dropout", "dropout_p", "train", "training"}, [&](const char* name) {
    const std::optional<int> place = op.schema().argumentIndexWithName(name);
    return !place || !arguments[*place].isScalar() || arguments[*place].toScalar().toBool();
  });
}

bool writes_to(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments, std::size_t place) {
  const c10::Argument& argument = schema.arguments()[place];
  if (const c10::AliasInfo* alias = argument.alias_info()) return alias->isWrite();
  // The schemas of batch norms leave their writes out.
  if (!argument.name().starts_with("running_") || schema.name().ends_with("backward")) return false;
  return std::ranges::all_of(std::array{"training", "use_input_stats"}, [&](const char* name) {
    const std::optional<int> flag = schema.argumentIndexWithName(name);
    return !flag || arguments[*flag].toBool();
  });
}

std::string_view Operation::name() const {
  std::string_view text = op.schema().name();
  if (text.starts_with("aten::")) text.remove_prefix(std::strlen("aten::"));
  if (text.ends_with('_') && !text.ends_with("__")) text.remove_suffix(1);
  return text;
}

bool Operation::touches(BufferId buffer) const {
  return std::ranges::any_of(arguments, [&](const Argument& argument) {
    return std::ranges::count(argument.tensors, buffer, &Operand::buffer) > 0;
  });
}

at::Tensor Recorder::input(const at::Tensor& tensor, bool is_constant) {
  const c10::InferenceMode ordinary(false);
  const Operand layout{0, 0, tensor.scalar_type(), at::DimVector(tensor.sizes()), at::DimVector(tensor.strides())};
  // The tensor may be sealed, as one is that awaits a write.
  auto* const start = static_cast<std::byte*>(storage_of(tensor)._mutable_data_ptr_no_checks().get());
  c10::DataPtr data(
      start + tensor.storage_offset() * tensor.element_size(), new c10::Storage(tensor.storage()),
      [](void* owner) { delete static_cast<c10::Storage*>(owner); }, at::kCPU);
  const c10::Storage memory(c10::Storage::use_byte_size_t(), layout.span_bytes(), std::move(data));
  auto stand_in = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(memory),
                                                           c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
  stand_in.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides());
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) stand_in.unsafeGetTensorImpl()->set_wrapped_number(true);
  const Buffer described{layout.span_bytes(), is_constant ? tensor : at::Tensor(), is_constant ? -1 : inputs_++};
  memory_.emplace(memory.unsafeGetStorageImpl(), Memory{memory.getWeakStorageImpl(), described, kNoBuffer, true});
  seal(storage_of(stand_in), kReadsMemory);
  return stand_in;
}

// What no call made, such as the tensor that wraps a number, is a constant.
Recorder::Memory& Recorder::memory_of(const at::Tensor& tensor, bool is_result) {
  const c10::Storage& storage = tensor.storage();
  const auto [found, is_new] = memory_.try_emplace(storage.unsafeGetStorageImpl(), storage.getWeakStorageImpl());
  Memory& memory = found->second;
  if (is_new && !is_result) {
    memory.described.constant = at::detail::empty_cpu({static_cast<int64_t>(storage.nbytes())}, at::kByte);
    if (storage.nbytes() > 0) std::memcpy(memory.described.constant.data_ptr(), storage.data(), storage.nbytes());
  }
  if (memory.buffer == kNoBuffer) {
    memory.buffer = static_cast<BufferId>(tape.buffers.size());
    tape.buffers.push_back(memory.described);
  }
  int64_t& bytes = tape.buffers[memory.buffer].bytes;
  bytes = std::max(bytes, static_cast<int64_t>(storage.nbytes()));
  return memory;
}

Operand Recorder::describe(const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  return {memory_of(tensor, false).buffer,
          tensor.storage_offset(),
          tensor.scalar_type(),
          at::DimVector(tensor.sizes()),
          at::DimVector(tensor.strides()),
          tensor.unsafeGetTensorImpl()->is_wrapped_number()};
}

Operation::Argument Recorder::describe(const c10::IValue& value) {
  if (value.isTensor() && value.toTensor().defined()) return {{}, {describe(value.toTensor())}};
  if (!value.isTensorList() && !value.isOptionalTensorList()) return {value};
  Operation::Argument list{c10::impl::GenericList(value.toList().elementType())};
  for (const c10::IValue& part : value.toListRef()) {
    list.tensors.push_back(part.isTensor() ? describe(part.toTensor()) : Operand());
  }
  return list;
}

void Recorder::note(const c10::OperatorHandle& op, torch::jit::Stack& stack, const std::function<void()>& run) {
  const c10::impl::ExcludeDispatchKeyGuard unheard(kTapeKey);
  const c10::FunctionSchema& schema = op.schema();
  const auto count = static_cast<int64_t>(schema.arguments().size());
  const std::vector<c10::IValue> arguments(stack.end() - count, stack.end());
  const std::vector<at::Tensor> given = dense_tensors(arguments);
  Operation operation{.op = op, .is_random = draws(op, arguments), .grad_mode = at::GradMode::is_enabled()};

  for (const at::Tensor& tensor : given) {
    if (!tape.buffers[memory_of(tensor, false).buffer].constant.defined() || memory_of(tensor, false).is_borrowed) {
      seal(storage_of(tensor), nullptr);
    }
  }
  const auto seal_all = [&](const std::vector<at::Tensor>& tensors) {
    for (const at::Tensor& tensor : tensors) {
      const Memory& memory = memory_of(tensor, true);
      if (!memory.described.constant.defined() || memory.is_borrowed) seal(storage_of(tensor), kReadsMemory);
    }
  };
  const bool moves_only_strides = op.hasTag(at::Tag::inplace_view);
  std::vector<bool> written(count);
  std::optional<KeepRandomState> random_state;
  if (operation.is_random) random_state.emplace(generator_among(arguments));
  for (int64_t i = 0; i < count; ++i) {
    written[i] = !moves_only_strides && writes_to(schema, arguments, i);
    for (const at::Tensor& target : written[i] ? dense_tensors(arguments[i]) : std::vector<at::Tensor>()) {
      Memory& memory = memory_of(target, false);
      if (memory.described.constant.defined()) fail<Unrecordable>(schema.name(), " writes to a constant");
      if (!std::exchange(memory.is_borrowed, false)) continue;
      c10::StorageImpl& storage = storage_of(target);
      storage.set_data_ptr_noswap(c10::GetDefaultCPUAllocator()->clone(storage.data(), storage.nbytes()));
    }
  }
  try {
    run();
  } catch (...) {
    seal_all(given);
    throw;
  }

  const auto returned = torch::jit::last(stack, schema.returns().size());
  const std::size_t known = tape.buffers.size();
  seal_all(dense_tensors(returned));
  seal_all(given);
  const bool makes_something = tape.buffers.size() > known;
  const bool writes = std::ranges::count(written, true) > 0;
  const std::string_view name = operation.name();
  if ((!makes_something && !writes && !schema.returns().empty()) || name.starts_with("empty") ||
      name.starts_with("new_empty")) {
    return;
  }
  for (int64_t i = 0; i < count; ++i) operation.arguments.emplace_back(describe(arguments[i])).is_written = written[i];
  for (const at::Tensor& result : tensors_in(returned)) operation.results.push_back(describe(result));
  operation.where = where();
  tape.operations.push_back(std::move(operation));
}

void Recorder::hear(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const auto pass_on = [&] {
    op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kTapeKey), stack);
  };
  if (current_recorder == nullptr) return pass_on();
  if (is_made_of_others(op)) return op.callBoxedForDispatchKey(c10::DispatchKey::CPU, *stack);
  current_recorder->latest = current_recorder->where();
  refuse_dependence_on_values(op, torch::jit::last(*stack, op.schema().arguments().size()));
  current_recorder->note(op, *stack, pass_on);
}

void Recorder::record(const std::function<void()>& work) {
  [[maybe_unused]] static const auto registration = listen_at<&Recorder::hear>(kTapeKey);
  const c10::InferenceMode ordinary(false);
  const Listening listening(kTapeKey);
  const Setting recorder(current_recorder, this);
  const Setting recording(is_recording, true);
  work();
}

void Recorder::record_whole(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const c10::InferenceMode ordinary(false);
  note(op, stack, [&] { op.callBoxed(stack); });
}

}  // namespace tensordict::detail
