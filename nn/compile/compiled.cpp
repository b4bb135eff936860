#include <tensordict/core/support/dtype.h>
#include <tensordict/core/support/message.h>
#include <tensordict/core/support/raw_memory.h>
#include <tensordict/nn/compile.h>
#include <tensordict/nn/compile/plan.h>
#include <tensordict/nn/graph/record.h>

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <cstring>

namespace tensordict {

using namespace detail;

namespace {

using SymbolSizes = c10::SmallVector<int64_t, 4>;

c10::DataPtr make_arena(int64_t bytes) { return c10::GetDefaultCPUAllocator()->allocate(bytes); }

void write_input(const at::Tensor& tensor, const Operand& input, const Execution& execution) {
  if (tensor.numel() == 0) return;
  if (is_plain_memory(tensor) && tensor.is_contiguous()) {
    std::memcpy(input.place.in<std::byte>(execution), tensor.const_data_ptr(), tensor.nbytes());
  } else {
    input.tensor(execution).view(tensor.sizes()).copy_(tensor.detach());
  }
}

/// An example without a batch is recorded as a batch of one if that gives the same, so that `forward` takes batches.
Graph record_batched(TensorDictModule& module, const TensorDict& example) {
  Graph graph = record(module, example);
  if (example.dim() > 0) return graph;
  try {
    Graph batched = record(module, example.unsqueeze(0));
    return batched.flattens ? batched : graph;
  } catch (const std::exception&) {
    return graph;
  }
}

}  // namespace

struct CompiledModule::State {
  template <class Weights>
  State(std::shared_ptr<const Graph> recorded, const Weights& weights, std::vector<at::Tensor> inputs)
      : graph(std::move(recorded)),
        snapshot(weights),
        example(std::move(inputs)),
        plan(make_plan(*graph, snapshot, example, graph->example_sizes())),
        arena(make_arena(plan.arena_bytes)),
        own{static_cast<std::byte*>(arena.get()), /*may_use_threads=*/false} {
    std::memset(own.arena, 0, plan.arena_bytes);
    for (std::size_t i = 0; i < example.size(); ++i) write_input(example[i], plan.inputs[i], own);
  }

  /// The value of each symbol. `batch` is the one that the graph sees, and `given` the one that the inputs have.
  SymbolSizes measure(at::IntArrayRef batch, at::IntArrayRef given) const {
    SymbolSizes sizes(graph->symbols.size(), -1);
    const auto matches = [&](const SymbolicInt& wanted, int64_t size) {
      if (wanted.symbols.empty()) return wanted.offset == size;
      int64_t& known = sizes[wanted.symbols[0]];
      return size == (known = known < 0 ? size : known);
    };
    for (std::size_t i = 0; i < graph->symbols.size() && graph->symbols[i].is_batch; ++i) sizes[i] = batch[i];
    for (std::size_t i = 0; i < leaves.size(); ++i) {
      const Graph::Input& input = graph->inputs[i];
      const at::Tensor& tensor = leaves[i];
      if (tensor.scalar_type() != input.dtype || !tensor.is_cpu()) {
        fail<TypeError>(quote_key(input.key), " is ", dtype_name(tensor.scalar_type()), " on ", tensor.device(),
                        ", but was compiled as ", dtype_name(input.dtype), " on the CPU");
      }
      at::DimVector shape(batch);
      shape.append(tensor.sizes().begin() + given.size(), tensor.sizes().end());
      if (std::ranges::equal(input.sizes, shape, matches)) continue;
      std::vector<std::string> wanted;
      wanted.reserve(input.sizes.size());
      for (const SymbolicInt& size : input.sizes) {
        wanted.push_back(size.symbols.empty() ? std::to_string(size.offset) : graph->symbols[size.symbols[0]].name);
      }
      fail<ShapeError>(quote_key(input.key), " has shape ", tensor.sizes(), ", but was compiled for [",
                       c10::Join(", ", wanted), "]");
    }
    return sizes;
  }

  /// `leaves`, with the batch that the graph sees.
  std::vector<at::Tensor> shaped_leaves(c10::ArrayRef<int64_t> sizes) const {
    std::vector<at::Tensor> shaped;
    for (std::size_t i = 0; i < leaves.size(); ++i) {
      at::DimVector shape;
      for (const SymbolicInt& size : graph->inputs[i].sizes) shape.push_back(size.at(sizes));
      shaped.push_back(leaves[i].detach().reshape(shape));
    }
    return shaped;
  }

  const Plan& plan_for(const SymbolSizes& sizes) {
    // Enough for every batch size of a search, and a bound on what tables take.
    constexpr std::size_t kMostPlans = 1024;
    constexpr std::size_t kMostTableBytes = 64 << 20;
    if (const auto found = plans.find(sizes); found != plans.end()) return found->second;
    if (plans.size() >= kMostPlans || table_bytes > kMostTableBytes) {
      plans.clear();
      table_bytes = 0;
    }
    Plan made = make_plan(*graph, snapshot, shaped_leaves(sizes), sizes);
    for (const at::Tensor& table : made.tables) table_bytes += table.nbytes();
    if (made.arena_bytes > shared_bytes) {
      shared_arena = make_arena(made.arena_bytes);
      shared_bytes = made.arena_bytes;
    }
    return plans.emplace(sizes, std::move(made)).first->second;
  }

  std::shared_ptr<const Graph> graph;
  Snapshot snapshot;
  std::vector<at::Tensor> example;
  // For `run`.
  Plan plan;
  c10::DataPtr arena;
  Execution own;
  // For `forward`, which leaves the inputs and outputs of `run` alone.
  std::map<SymbolSizes, Plan> plans;
  std::size_t table_bytes = 0;
  c10::DataPtr shared_arena;
  int64_t shared_bytes = 0;
  std::vector<at::Tensor> leaves;
};

std::shared_ptr<CompiledModule> compile(TensorDictModule& module, const TensorDict& example) {
  const auto graph = std::make_shared<const Graph>(record_batched(module, example));
  std::vector<at::Tensor> inputs;
  for (const Graph::Input& input : graph->inputs) {
    const at::Tensor given = example.get(input.key).detach().clone();
    inputs.push_back(graph->batch_dims > example.dim() ? given.unsqueeze(0) : given);
  }
  Keys required = module.in_keys(), absent;
  for (const Key& key : module.optional_keys()) (example.contains(key) ? required : absent).push_back(key);
  return std::shared_ptr<CompiledModule>(
      new CompiledModule(std::move(required), module.out_keys(), std::move(absent),
                         std::make_unique<CompiledModule::State>(graph, graph, inputs)));
}

CompiledModule::CompiledModule(Keys in_keys, Keys out_keys, Keys optional_keys, std::unique_ptr<State> state)
    : TensorDictModule(std::move(in_keys), std::move(out_keys), std::move(optional_keys)), state_(std::move(state)) {
  eval();
}

CompiledModule::~CompiledModule() = default;

ModulePtr CompiledModule::rebuild(Cloner& /*cloner*/) const {
  return std::shared_ptr<CompiledModule>(
      new CompiledModule(in_keys(), out_keys(), optional_keys(),
                         std::make_unique<State>(state_->graph, state_->snapshot, state_->example)));
}

void CompiledModule::run() {
  state_->snapshot.check_whole();
  state_->plan.run(state_->own);
}

void CompiledModule::refresh() { state_->snapshot.refresh(); }

const std::vector<std::string>& CompiledModule::fallbacks() const { return state_->plan.fallbacks; }

CompiledModule::Memory CompiledModule::find(const Key& key, at::ScalarType dtype, bool is_input) const {
  const auto among = [&](const auto& entries, const std::vector<Operand>& operands, const char* what) -> Memory {
    const auto found = std::ranges::find_if(entries, [&](const auto& entry) { return entry.key == key; });
    if (found == entries.end()) {
      std::vector<std::string> known;
      known.reserve(entries.size());
      for (const auto& entry : entries) known.push_back(entry.key.str());
      fail<KeyError>(what, ": the compiled module has no ", what, " ", quote_key(key), suggest(key.str(), known));
    }
    const Operand& operand = operands[found - entries.begin()];
    if (operand.dtype != dtype) {
      fail<TypeError>(what, ": ", quote_key(key), " holds ", dtype_name(operand.dtype), ", not ", dtype_name(dtype));
    }
    return {operand.place.in<std::byte>(state_->own), static_cast<std::size_t>(operand.numel())};
  };
  return is_input ? among(state_->graph->inputs, state_->plan.inputs, "input")
                  : among(state_->graph->outputs, state_->plan.outputs, "output");
}

void CompiledModule::compute(TensorDict& td) {
  State& state = *state_;
  const Graph& graph = *state.graph;
  state.snapshot.check_whole();
  for (const Key& key : optional_keys()) {
    if (td.contains(key)) fail<KeyError>(quote_key(key), " was not in the example; compile with it to pass it");
  }
  const at::DimVector given(td.batch_size());
  const bool flattened = td.dim() != graph.batch_dims;
  if (flattened && !graph.flattens) {
    fail<ShapeError>("the batch size is ", td.batch_size(), ", but it was compiled for ", graph.batch_dims,
                     " batch dimensions");
  }
  const auto forget = c10::make_scope_exit([&] { state.leaves.clear(); });
  for (const Graph::Input& input : graph.inputs) state.leaves.push_back(td.get(input.key));
  const SymbolSizes sizes = state.measure(flattened ? at::DimVector{td.numel()} : given, given);
  const auto shape_for = [&](at::IntArrayRef planned) {
    at::DimVector shape = given;
    shape.append(planned.begin() + graph.batch_dims, planned.end());
    return shape;
  };

  if (is_recording) {  // as part of something else that is compiled or exported
    std::vector<at::Tensor> tensors = state.snapshot.tensors();
    const std::vector<at::Tensor> inputs = state.shaped_leaves(sizes);
    for (std::size_t i = 0; i < inputs.size(); ++i) tensors[graph.inputs[i].value] = inputs[i];
    for (const Call& call : graph.calls) {
      if (!graph.is_constant_call(call)) evaluate(call, tensors, sizes);
    }
    for (const Graph::Output& output : graph.outputs) {
      td.set(output.key, tensors[output.value].reshape(shape_for(tensors[output.value].sizes())));
    }
    return;
  }

  const Plan& plan = state.plan_for(sizes);
  const Execution execution{static_cast<std::byte*>(state.shared_arena.get()), /*may_use_threads=*/true};
  for (std::size_t i = 0; i < plan.inputs.size(); ++i) write_input(state.leaves[i], plan.inputs[i], execution);
  plan.run(execution);
  for (std::size_t i = 0; i < plan.outputs.size(); ++i) {
    const Operand& output = plan.outputs[i];
    const at::Tensor tensor = at::detail::empty_cpu(shape_for(output.sizes), output.dtype);
    if (tensor.numel() > 0) std::memcpy(tensor.data_ptr(), output.place.in<std::byte>(execution), tensor.nbytes());
    td.set(graph.outputs[i].key, tensor);
  }
}

}  // namespace tensordict
