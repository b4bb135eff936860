#include <tensordict/core/support/message.h>
#include <tensordict/models/modules/flat.h>
#include <tensordict/models/rl/stage.h>
#include <tensordict/models/train/seeding.h>
#include <tensordict/nn/probabilistic.h>
#include <tensordict/nn/support/key_set.h>
#include <tensordict/nn/support/scopes.h>

#include <ATen/Dispatch.h>

#include <cstring>

namespace tensordict::rl::internal {
namespace {

at::Device device_of(const TensorDictModule& module) {
  for (const auto& tensors : {module.parameters(), module.buffers()}) {
    if (!tensors.empty()) return tensors[0].device();
  }
  return at::kCPU;
}

/// Training mode for the steps that write the action, but not for LibTorch's own layers in them, such as dropout.
void let_explore(const ModulePtr& policy) {
  for (const ModulePtr& step : detail::flat_steps(policy)) {
    const bool samples = dynamic_cast<const ProbabilisticModule*>(step.get()) != nullptr;
    if (!samples && !detail::KeySet(step->out_keys()).covers("action")) continue;
    step->train();
    for (const auto& part : step->modules(/*include_self=*/false)) {
      if (part->name().starts_with("torch::nn::") && part->children().empty()) part->eval();
    }
  }
}

void* compiled_input(CompiledModule& compiled, const Column& column) {
  return AT_DISPATCH_ALL_TYPES_AND(at::kBool, column.tensor.scalar_type(), "an input",
                                   [&] { return static_cast<void*>(compiled.input<scalar_t>(column.key).data()); });
}

const void* compiled_output(const CompiledModule& compiled, const Column& column) {
  return AT_DISPATCH_ALL_TYPES_AND(at::kBool, column.tensor.scalar_type(), "an output", [&] {
    return static_cast<const void*>(compiled.output<scalar_t>(column.key).data());
  });
}

}  // namespace

Stage::Stage(ModulePtr module, Mode mode, int64_t count, Visible& visible)
    : module_(std::move(module)), mode_(mode), count_(count), device_(device_of(*module_)) {
  detail::KeySet read(module_->in_keys());
  for (const Key& key : module_->optional_keys()) read.add(key);
  for (const auto& [key, column] : visible) {
    if (read.covers(key)) inputs_.push_back(column);
  }
  for (const Key& key : module_->in_keys()) {
    if (std::ranges::any_of(inputs_, [&](const Column& input) { return input.key.starts_with(key); })) continue;
    std::vector<std::string> known;
    for (const auto& entry : visible) known.push_back(entry.first.str());
    detail::fail<KeyError>("the policy reads ", detail::quote_key(key), ", which the environment does not show",
                           detail::suggest(key.str(), known));
  }
  for (const auto& [key, value] : forward(0, false).select(module_->out_keys()).items(Scope::Leaves)) {
    outputs_.emplace_back(key, at::empty(value.tensor().sizes(), value.tensor().scalar_type()).copy_(value.tensor()));
    visible.insert_or_assign(key, outputs_.back());
  }
  if (mode == Mode::Compiled && device_.is_cpu()) try_compiling();
}

void Stage::try_compiling() {
  try {
    compiled_ = compile(*module_, share_columns(inputs_, count_));
    for (const Column& column : inputs_) {
      copies_in_.push_back({compiled_input(*compiled_, column), column.data, column.tensor.nbytes()});
    }
    for (const Column& column : outputs_) {
      copies_out_.push_back({column.data, compiled_output(*compiled_, column), column.tensor.nbytes()});
    }
  } catch (const std::exception&) {
    compiled_ = nullptr;  // `forward` serves every module, and has just run.
  }
}

TensorDict Stage::forward(std::uint64_t seed, bool training) const {
  const detail::SeededGenerators seeded(seed, device_);
  const detail::Evaluating evaluating(*module_);
  if (training) let_explore(module_);
  TensorDict td({}, {count_});
  // Copies, which the module is free to change or to keep.
  for (const Column& column : inputs_) {
    td.set(column.key, column.tensor.to(device_, column.tensor.scalar_type(), false, /*copy=*/true));
  }
  return module_->forward(td).detach();
}

void Stage::run(std::uint64_t seed) {
  if (compiled_ == nullptr) {
    const TensorDict td = forward(seed, mode_ == Mode::Training);
    for (const Column& column : outputs_) column.read("the policy", td, column.key);
    return;
  }
  for (const Copy& copy : copies_in_) std::memcpy(copy.to, copy.from, copy.bytes);
  if (compiled_->fallbacks().empty()) {
    compiled_->run();
  } else {
    const detail::SeededGenerators seeded(seed, device_);  // Whatever draws is a fallback.
    compiled_->run();
  }
  for (const Copy& copy : copies_out_) std::memcpy(copy.to, copy.from, copy.bytes);
}

void Stage::refresh() {
  if (compiled_ != nullptr) compiled_->refresh();
}

}  // namespace tensordict::rl::internal
