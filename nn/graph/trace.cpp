// Listens to the dispatcher while a module runs.

#include <tensordict/core/support/message.h>
#include <tensordict/core/support/raw_memory.h>
#include <tensordict/nn/graph/trace.h>
#include <tensordict/nn/graph/tracker.h>
#include <tensordict/nn/support/attention_shortcut.h>
#include <tensordict/nn/support/call_inputs.h>
#include <tensordict/nn/support/module_access.h>
#include <tensordict/nn/support/scopes.h>

#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <list>

namespace tensordict::detail {
namespace {

bool is_recordable(const at::Tensor& tensor) {
  return tensor.is_cpu() && tensor.layout() == at::kStrided && !tensor.is_quantized() && !tensor.is_nested();
}

std::vector<at::Tensor> defined_in(c10::ArrayRef<c10::IValue> values) {
  std::vector<at::Tensor> tensors = tensors_in(values);
  std::erase_if(tensors, [](const at::Tensor& tensor) { return !tensor.defined(); });
  return tensors;
}

/// Whether the size of the result depends on the values. ATen's tag also marks the harmless uses of two operations.
bool sizes_by_value(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  if (op.schema().name() == "aten::one_hot") return arguments[1].toInt() < 0;
  return op.hasTag(at::Tag::dynamic_output_shape) && op.schema().name() != "aten::index";
}

std::unordered_set<const c10::StorageImpl*> registered_memory(const torch::nn::Module& module) {
  std::unordered_set<const c10::StorageImpl*> memory;
  for (const auto& tensors : {module.parameters(), module.buffers()}) {
    for (const at::Tensor& tensor : tensors) {
      if (tensor.has_storage()) memory.insert(tensor.storage().unsafeGetStorageImpl());
    }
  }
  return memory;
}

class Listener {
 public:
  Listener(const torch::nn::Module& module, Trace& trace)
      : trace_(trace), writer_(trace.graph), tracker_(trace.graph, registered_memory(module)), shortcut_(module) {}

  void add_input(const Key& key, const at::Tensor& tensor) {
    const ValueId value = writer_.new_value();
    trace_.graph.inputs.push_back({key, value, tensor.scalar_type(), plain_argument(tensor.sizes()).ints});
    tracker_.made(tensor, value, Source::Inputs);
    tracker_.seal(tensor, true);
  }

  void add_output(const Key& key, const at::Tensor& tensor) {
    const std::vector<SymbolicInt> sizes = plain_argument(tensor.sizes()).ints;
    guarded([&] { trace_.graph.outputs.push_back({key, tracker_.value_of(tensor), {sizes.begin(), sizes.end()}}); });
    trace_.outputs.push_back(tensor);
  }

  std::unordered_map<ValueId, at::Tensor> take_copies() { return tracker_.take_copies(); }

  void listen(const std::function<void()>& run) {
    if (is_recording) fail<Error>("a module cannot be compiled or exported from inside one that is being recorded");
    const at::RecordFunctionGuard enabled;
    const at::CallbackHandle handle = at::addThreadLocalCallback(at::RecordFunctionCallback(on_start, on_end)
                                                                     .needsInputs(true)
                                                                     .needsOutputs(true)
                                                                     .scopes({at::RecordScope::FUNCTION}));
    current = this;
    is_recording = true;
    const auto stop = c10::make_scope_exit([&] {
      is_recording = false;
      current = nullptr;
      at::removeCallback(handle);
    });
    run();
  }

 private:
  /// The outermost call, while it runs.
  struct Running {
    std::vector<at::Tensor> tensors{};
    std::optional<Call> call{};
    Source source = Source::Numbers;
    std::vector<at::Tensor> targets{};                         ///< What it writes to.
    std::vector<std::pair<at::Tensor, at::Tensor>> backups{};  ///< The weights among them, and what they held.
    bool sizes_by_value = false;
    bool is_shortcut = false;
    int exceptions = std::uncaught_exceptions();
  };

  static std::unique_ptr<at::ObserverContext> on_start(const at::RecordFunction& function) {
    if (const auto name = function.operator_name(); name && current != nullptr) {
      current->start(*c10::Dispatcher::singleton().findSchema(*name), call_inputs(function));
    }
    return nullptr;
  }

  static void on_end(const at::RecordFunction& function, at::ObserverContext* /*context*/) {
    if (function.operator_name() && current != nullptr) current->end(function.outputs());
  }

  /// For the listener's own calls.
  static void unheard(const std::function<void()>& work) {
    const auto restore = c10::make_scope_exit([outer = std::exchange(current, nullptr)] { current = outer; });
    work();
  }

  /// The dispatcher swallows what a callback throws, so the first fault is kept for later.
  void guarded(const std::function<void()>& work) {
    try {
      if (trace_.fault.empty()) unheard(work);
    } catch (const std::exception& error) {
      trace_.fault = ModuleAccess::running() + plain_message(error);
    }
  }

  void seal(const std::vector<at::Tensor>& tensors, bool sealed) const {
    for (const at::Tensor& tensor : tensors) {
      if (tensor.has_storage()) tracker_.seal(tensor, sealed);
    }
  }

  void start(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
    if (depth_++ == 0) {
      running_ = {.tensors = defined_in(arguments), .is_shortcut = shortcut_.is_asked(op, arguments)};
      seal(running_.tensors, false);
      guarded([&] { read_call(op, arguments); });
      protect(op.schema(), arguments);
    }
    running_.sizes_by_value |= sizes_by_value(op, arguments);
  }

  void end(c10::ArrayRef<c10::IValue> results) {
    if (--depth_ > 0) return;
    guarded([&] { add_call(results); });
    unheard([&] {
      for (const auto& [weight, held] : running_.backups) weight.copy_(held);
    });
    seal(running_.tensors, true);
    seal(defined_in(results), true);
    running_ = {};
  }

  /// Keeps what the call would change outside the recording.
  void protect(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments) {
    for (std::size_t i = 0; i < arguments.size(); ++i) {
      if (arguments[i].isGenerator()) unheard([&] { generators_.emplace_front(arguments[i].toGenerator()); });
      const c10::AliasInfo* alias = schema.arguments()[i].alias_info();
      if (alias == nullptr || !alias->isWrite()) continue;
      for (const at::Tensor& target : defined_in(arguments[i])) {
        running_.targets.push_back(target);
        if (!target.has_storage() || !tracker_.is_weight(target)) continue;
        unheard([&] { running_.backups.emplace_back(target, target.clone()); });
      }
    }
  }

  Argument read_argument(const c10::IValue& value) {
    const auto read = [&](const c10::IValue& part) {
      if (!part.isTensor() || !part.toTensor().defined()) return kNoValue;
      const at::Tensor& tensor = part.toTensor();
      if (!is_recordable(tensor)) {
        fail<TypeError>("only dense tensors on the CPU can be recorded, not a ", tensor.toString());
      }
      const ValueId held = tracker_.value_of(tensor);
      running_.source = std::max(running_.source, tracker_.source_of(tensor));
      return held;
    };
    if (value.isTensor()) return value.toTensor().defined() ? tensor_argument(read(value)) : Argument();
    if (!value.isTensorList() && !value.isOptionalTensorList()) return plain_argument(value);
    Argument list{.kind = Argument::Kind::Tensors, .literal = c10::impl::GenericList(value.toList().elementType())};
    for (const c10::IValue& part : value.toListRef()) list.values.push_back(read(part));
    return list;
  }

  void read_call(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
    Call& call = running_.call.emplace(Call{.op = op, .where = ModuleAccess::running()});
    for (const c10::IValue& argument : arguments) call.arguments.push_back(read_argument(argument));
    if (draws(call)) running_.source = Source::Inputs;
    if (op.hasTag(at::Tag::inplace_view) || call.name() == "as_strided") {
      fail<Error>(call.name(), " sets a tensor's strides, which cannot be recorded; make a view in another way");
    }
  }

  void add_call(c10::ArrayRef<c10::IValue> results) {
    const Call& call = *running_.call;
    if (std::uncaught_exceptions() > running_.exceptions) {
      fail<Error>(call.name(), " failed and the module went on, which cannot be recorded");
    }
    if (!running_.targets.empty()) return add_write(call);
    if (running_.is_shortcut && (!results[0].toBool() || running_.tensors[0].is_set_to(running_.tensors[1]))) return;
    const auto is_tensors = [](const c10::IValue& result) { return result.isTensor() || result.isTensorList(); };
    const bool gives_number = !std::ranges::all_of(results, is_tensors);
    if (gives_number || running_.sizes_by_value) pin_arguments(gives_number);
    if (gives_number) return;

    const std::vector<at::Tensor> made = tensors_in(results);
    const auto is_result = [&](const at::Tensor& tensor) { return tensor.is_same(made[0]); };
    if (made.size() == 1 && std::ranges::any_of(running_.tensors, is_result)) return;
    const std::vector<ValueId> values = writer_.append_plain(call, made.size());
    for (std::size_t i = 0; i < made.size(); ++i) {
      if (!made[i].defined()) continue;
      if (!is_recordable(made[i]))
        fail<TypeError>(call.name(), " gives a ", made[i].toString(), ", which cannot be recorded");
      tracker_.made(made[i], values[i], running_.source);
      trace_.elements += made[i].numel();
    }
  }

  void add_write(const Call& call) {
    if (!running_.backups.empty()) {
      fail<Error>(call.name(), " changes a tensor that outlives the call, which cannot be recorded; ",
                  "pass state through keys");
    }
    const at::Tensor& target = running_.targets[0];
    const auto value = running_.targets.size() == 1 ? writer_.append_twin(call, target.scalar_type()) : std::nullopt;
    if (!value) fail<Error>(call.name(), " works in place and has no twin that does not, so it cannot be recorded");
    tracker_.written(target, *value, running_.source);
  }

  /// The module's code may now branch on the call's arguments, so the recording holds for their present values only.
  void pin_arguments(bool gives_number) {
    const Call& call = *running_.call;
    for (const at::Tensor& tensor : running_.tensors) {
      // A mask's count decides the size of what it selects, and the values that it selects from do not.
      const bool selects = call.name() == "index" || call.name() == "masked_select";
      if (selects && tensor.is_same(running_.tensors[0])) continue;
      if (tracker_.source_of(tensor) == Source::Inputs) {
        fail<Error>(call.name(), gives_number ? " reads a value" : " gives a size",
                    " that depends on the input, as a branch on it would, which cannot be recorded; use torch::where");
      }
      if (tracker_.source_of(tensor) == Source::Numbers) continue;
      writer_.expect(
          tracker_.value_of(tensor), tensor,
          c10::str("a weight that ", call.name(), " read into the module's code has changed; compile again"));
    }
  }

  static inline thread_local Listener* current = nullptr;

  Trace& trace_;
  GraphWriter writer_;
  Tracker tracker_;
  AttentionShortcut shortcut_;
  std::list<KeepRandomState> generators_;  // The earliest state is last, and so is the one that stays.
  int depth_ = 0;
  Running running_;
};

}  // namespace

Trace trace(TensorDictModule& module, const TensorDict& inputs) {
  const KeepRandomState random_state;
  const c10::impl::ExcludeDispatchKeyGuard full_precision(c10::autocast_dispatch_keyset);
  Trace result;
  TensorDict td =
      inputs.apply([](const at::Tensor& leaf) { return leaf.detach().clone(at::MemoryFormat::Contiguous); });
  Listener listener(module, result);
  for (const Item& item : td.items(Scope::Tensors)) listener.add_input(item.key, item.value.tensor());
  listener.listen([&] { module.forward(td); });
  for (const Item& item : td.select(module.out_keys()).items(Scope::Tensors)) {
    listener.add_output(item.key, item.value.tensor());
  }
  result.copies = listener.take_copies();
  return result;
}

}  // namespace tensordict::detail
