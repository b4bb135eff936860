#include <tensordict/nn/compile/sized.h>
#include <tensordict/nn/plan/planner.h>

#include <algorithm>

namespace tensordict::detail {
namespace {

/// A call that reads values on its way, as for a check, is kept whole.
void record_call(Recorder& recorder, const Call& call, std::vector<at::Tensor>& tensors, c10::ArrayRef<int64_t> sizes) {
  const auto before = std::ssize(recorder.tape.operations);
  try {
    recorder.record([&] { evaluate(call, tensors, sizes); });
  } catch (const Error&) {
    recorder.tape.operations.erase(recorder.tape.operations.begin() + before, recorder.tape.operations.end());
    evaluate(call, tensors, sizes, [&](torch::jit::Stack& stack) { recorder.record_whole(call.op, stack); });
  }
}

}  // namespace

std::vector<bool> SizedTape::is_bound() const {
  std::vector<bool> flags(tape.buffers.size());
  for (const auto* operands : {&inputs, &outputs}) {
    for (const Operand& operand : *operands) flags[operand.buffer] = true;
  }
  return flags;
}

SizedTape tape_at(const Graph& graph, const Snapshot& snapshot, const std::vector<at::Tensor>& inputs,
                  c10::ArrayRef<int64_t> sizes) {
  const c10::InferenceMode ordinary(false);
  const at::NoGradGuard no_grad;
  Recorder recorder;
  Where where = std::make_shared<const std::string>();
  recorder.where = [&] { return where; };
  std::vector<at::Tensor> tensors = snapshot.tensors(), tables(tensors.size());
  for (at::Tensor& tensor : tensors) {
    if (tensor.defined()) tensor = recorder.input(tensor, /*is_constant=*/true);
  }
  std::vector<Operand> given, made;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    given.push_back(recorder.describe(tensors[graph.inputs[i].value] = recorder.input(inputs[i].contiguous())));
  }

  const std::vector<std::size_t> last = last_uses(graph);
  std::size_t table_bytes = 0;
  for (std::size_t i = 0; i < graph.calls.size(); ++i) {
    const Call& call = graph.calls[i];
    const std::vector<ValueId> operands = call.operands();
    const bool is_table =
        !call.is_random && std::ranges::all_of(operands, [&](ValueId value) { return tables[value].defined(); });
    if (graph.is_constant_call(call)) {
      // What follows from no weight stays the same after a refresh.
      for (const ValueId value : call.results) tables[value] = is_table ? snapshot.tensors()[value] : at::Tensor();
      continue;
    }
    if (is_table) {
      evaluate(call, tables, sizes);
      for (const ValueId value : call.results) {
        if (!tables[value].defined()) continue;
        tensors[value] = recorder.input(tables[value], /*is_constant=*/true);
        table_bytes += tables[value].nbytes();
      }
      continue;
    }
    if (*where != call.where) where = std::make_shared<const std::string>(call.where);
    record_call(recorder, call, tensors, sizes);
    for (const ValueId value : operands) {
      if (last[value] == i) tensors[value].reset();
    }
  }

  const auto is_taken = [&](BufferId buffer) {
    const Buffer& described = recorder.tape.buffers[buffer];
    return described.constant.defined() || described.input >= 0 ||
           std::ranges::count(made, buffer, &Operand::buffer) > 0;
  };
  for (const Graph::Output& output : graph.outputs) {
    Operand operand = recorder.describe(tensors[output.value]);
    if (is_taken(operand.buffer) || !operand.is_contiguous() ||
        operand.span_bytes() != recorder.tape.buffers[operand.buffer].bytes) {
      recorder.record([&] { operand = recorder.describe(tensors[output.value].clone(at::MemoryFormat::Contiguous)); });
    }
    made.push_back(operand);
  }
  return {std::move(recorder.tape), std::move(given), std::move(made), table_bytes};
}

SizedPlan plan_at(const Graph& graph, Snapshot& snapshot, const std::vector<at::Tensor>& inputs,
                  c10::ArrayRef<int64_t> sizes) {
  const c10::InferenceMode ordinary(false);
  const at::NoGradGuard no_grad;
  const SizedTape sized = tape_at(graph, snapshot, inputs, sizes);
  const Packer packer = [&](const at::Tensor& memory, const Operand& matrix) {
    return snapshot.packed(memory, matrix);
  };
  return {make_plan(sized.tape, 0, sized.tape.operations.size(), sized.is_bound(), packer), sized.tape.buffers.size(),
          sized.inputs, sized.outputs, sized.table_bytes};
}

}  // namespace tensordict::detail
