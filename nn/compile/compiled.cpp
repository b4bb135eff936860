#include <tensordict/core/support/dtype.h>
#include <tensordict/core/support/message.h>
#include <tensordict/core/support/raw_memory.h>
#include <tensordict/nn/compile.h>
#include <tensordict/nn/compile/sized.h>
#include <tensordict/nn/compile/witness.h>
#include <tensordict/nn/graph/record.h>

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>

namespace tensordict {

using namespace detail;

namespace {

using SymbolSizes = c10::SmallVector<int64_t, 4>;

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
  State(std::shared_ptr<const Graph> recorded, const Weights& weights, std::shared_ptr<Witness> original,
        TensorDict inputs)
      : graph(std::move(recorded)),
        snapshot(weights),
        witness(std::move(original)),
        example(std::move(inputs)),
        own(plan_at(*graph, snapshot, leaves_in(example), graph->example_sizes())),
        arena(c10::GetDefaultCPUAllocator()->allocate(own.plan.arena_bytes())),
        addresses(own.buffers) {
    const auto keep = [&](const Operand& operand, const at::Tensor& tensor) {
      addresses[operand.buffer] = memory.emplace_back(tensor).data_ptr();
    };
    for (std::size_t i = 0; i < own.inputs.size(); ++i) {
      keep(own.inputs[i], example.get(graph->inputs[i].key).clone(at::MemoryFormat::Contiguous));
    }
    for (const Operand& output : own.outputs) keep(output, at::zeros(output.sizes, output.dtype));
  }

  std::vector<at::Tensor> leaves_in(const TensorDict& td) const {
    std::vector<at::Tensor> found;
    for (const Graph::Input& input : graph->inputs) found.push_back(td.get(input.key));
    return found;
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

  const SizedPlan& plan_for(const SymbolSizes& sizes, const TensorDict& td, const Keys& in_keys) {
    // Enough for every batch size of a search, and a bound on what tables take.
    constexpr std::size_t kMostPlans = 1024;
    constexpr std::size_t kMostTableBytes = 64 << 20;
    if (sizes == own_sizes) return own;
    if (const auto found = plans.find(sizes); found != plans.end()) return found->second;
    if (plans.size() >= kMostPlans || table_bytes > kMostTableBytes) {
      plans.clear();
      table_bytes = 0;
    }
    SizedPlan made = plan_at(*graph, snapshot, shaped_leaves(sizes), sizes);
    const TensorDict inputs = td.select(in_keys).detach();
    witness->confirm(*graph, td.dim() == graph->batch_dims ? inputs : inputs.reshape({td.numel()}), sizes);
    table_bytes += made.table_bytes;
    return plans.emplace(sizes, std::move(made)).first->second;
  }

  std::shared_ptr<const Graph> graph;
  Snapshot snapshot;
  std::shared_ptr<Witness> witness;
  TensorDict example;
  // For `run`.
  SizedPlan own;
  SymbolSizes own_sizes{c10::ArrayRef<int64_t>(graph->example_sizes())};
  c10::DataPtr arena;
  std::vector<void*> addresses;
  std::vector<at::Tensor> memory;
  // For `forward`, which leaves the inputs and outputs of `run` alone.
  std::map<SymbolSizes, SizedPlan> plans;
  std::size_t table_bytes = 0;
  std::vector<at::Tensor> leaves;
};

std::shared_ptr<CompiledModule> compile(TensorDictModule& module, const TensorDict& example) {
  const auto graph = std::make_shared<const Graph>(record_batched(module, example));
  Keys required = module.in_keys(), absent;
  for (const Key& key : module.optional_keys()) (example.contains(key) ? required : absent).push_back(key);
  const TensorDict inputs = example.select(required).detach().to_tensordict();
  auto state =
      std::make_unique<CompiledModule::State>(graph, graph, std::make_shared<Witness>(module),
                                              graph->batch_dims > example.dim() ? inputs.reshape({1}) : inputs);
  return std::shared_ptr<CompiledModule>(
      new CompiledModule(std::move(required), module.out_keys(), std::move(absent), std::move(state)));
}

CompiledModule::CompiledModule(Keys in_keys, Keys out_keys, Keys optional_keys, std::unique_ptr<State> state)
    : TensorDictModule(std::move(in_keys), std::move(out_keys), std::move(optional_keys)), state_(std::move(state)) {
  eval();
}

CompiledModule::~CompiledModule() = default;

ModulePtr CompiledModule::rebuild(Cloner& /*cloner*/) const {
  return std::shared_ptr<CompiledModule>(
      new CompiledModule(in_keys(), out_keys(), optional_keys(),
                         std::make_unique<State>(state_->graph, state_->snapshot, state_->witness, state_->example)));
}

void CompiledModule::run() {
  state_->snapshot.check_whole();
  state_->own.plan.run(state_->addresses, state_->arena.get(), /*may_use_threads=*/false);
}

void CompiledModule::refresh() {
  state_->snapshot.refresh([&] { state_->witness->confirm(*state_->graph, state_->example, state_->own_sizes); });
}

const std::vector<std::string>& CompiledModule::fallbacks() const { return state_->own.plan.fallbacks(); }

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
    return {state_->addresses[operand.buffer], static_cast<std::size_t>(operand.numel())};
  };
  return is_input ? among(state_->graph->inputs, state_->own.inputs, "input")
                  : among(state_->graph->outputs, state_->own.outputs, "output");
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

  const SizedPlan& sized = state.plan_for(sizes, td, in_keys());
  c10::SmallVector<void*, 128> addresses(sized.buffers);
  for (std::size_t i = 0; i < sized.inputs.size(); ++i) {
    at::Tensor& leaf = state.leaves[i];
    if (!is_plain_memory(leaf) || !leaf.is_contiguous())
      leaf = at::empty(leaf.sizes(), leaf.dtype()).copy_(leaf.detach());
    addresses[sized.inputs[i].buffer] = const_cast<void*>(leaf.const_data_ptr());  // NOLINT(*-const-cast): only read
  }
  for (const Operand& output : sized.outputs) {
    addresses[output.buffer] =
        state.leaves.emplace_back(at::detail::empty_cpu(shape_for(output.sizes), output.dtype)).data_ptr();
  }
  sized.plan.run({addresses.data(), addresses.size()});
  for (std::size_t i = 0; i < sized.outputs.size(); ++i)
    td.set(graph.outputs[i].key, state.leaves[sized.inputs.size() + i]);
}

}  // namespace tensordict
