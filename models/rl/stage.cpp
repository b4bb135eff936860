#include <tensordict/core/index/row_kernel.h>
#include <tensordict/core/support/message.h>
#include <tensordict/models/modules/flat.h>
#include <tensordict/models/rl/stage.h>
#include <tensordict/models/train/seeding.h>
#include <tensordict/nn/support/key_set.h>

#include <ATen/CPUGeneratorImpl.h>

namespace tensordict::rl::internal {
namespace {

at::Device device_of(const TensorDictModule& module) {
  for (const auto& tensors : {module.parameters(), module.buffers()}) {
    if (!tensors.empty()) return tensors[0].device();
  }
  return at::kCPU;
}

}  // namespace

Stage::Stage(const ModulePtr& module, bool accelerated, int64_t count, Visible& visible)
    : module_(module), device_(device_of(*module)), is_pure_(module->pure()), td_({}, {count}) {
  const detail::KeySet read(detail::keys_read_by(*module));
  for (const auto& [key, column] : visible) {
    if (!read.covers(key)) continue;
    inputs_.push_back(column);
    copies_.emplace_back(key, count, column.spec());
  }
  for (const Key& key : module->in_keys()) {
    if (std::ranges::any_of(inputs_, [&](const Column& input) { return input.key.starts_with(key); })) continue;
    std::vector<std::string> known;
    for (const auto& entry : visible) known.push_back(entry.first.str());
    detail::fail<KeyError>("the policy reads ", detail::quote_key(key), ", which the environment does not show",
                           detail::suggest(key.str(), known));
  }

  const at::NoGradGuard no_grad;
  const detail::SeededGenerators seeded(0, device_);
  const at::Tensor undrawn = at::detail::getDefaultCPUGenerator().get_state();
  fill_inputs();
  for (const auto& [key, value] : module->forward(td_.copy()).select(module->out_keys()).items(Scope::Leaves)) {
    const at::Tensor first = value.tensor().detach();
    visible.insert_or_assign(key,
                             outputs_.emplace_back(key, at::empty(first.sizes(), first.scalar_type()).copy_(first)));
  }
  // Seeding costs more than a small network, so a module that draws nothing goes without.
  draws_ = !device_.is_cpu() || !at::detail::getDefaultCPUGenerator().get_state().equal(undrawn);
  if (accelerated) module_ = accelerate(module);
}

void Stage::fill_inputs() {
  for (std::size_t k = 0; k < inputs_.size(); ++k) {
    const Column& input = inputs_[k];
    // A copy serves again unless the module has kept it.
    Column& copy = copies_[k];
    const bool is_set = td_.get(input.key, {}).is_same(copy.tensor);
    const bool is_kept =
        !is_pure_ && (copy.tensor.use_count() > (is_set ? 2U : 1U) || copy.tensor.storage().use_count() > 1);
    if (is_kept) copy = Column(input.key, detail::allocate(input.tensor.sizes(), input.tensor.scalar_type()));
    std::copy_n(input.data, input.tensor.nbytes(), detail::bytes_for_writing(copy.tensor));
    if (is_set && !is_kept) continue;
    td_.set(input.key, device_.is_cpu() ? copy.tensor : copy.tensor.to(device_));
  }
}

void Stage::run(std::uint64_t seed) {
  const at::NoGradGuard no_grad;
  std::optional<detail::SeededGenerators> seeded;
  if (draws_) seeded.emplace(seed, device_);
  if (repetition_ && repeat()) return;
  fill_inputs();
  // A few runs do not repay setting a repetition up.
  constexpr int64_t kRunsBeforeRepeating = 4;
  auto* const accelerated =
      ++runs_ == kRunsBeforeRepeating && is_pure_ ? dynamic_cast<AcceleratedModule*>(module_.get()) : nullptr;
  if (accelerated != nullptr) repetition_ = detail::forward_to_repeat(*accelerated, td_);
  const TensorDict td = accelerated != nullptr ? td_ : module_->forward(is_pure_ ? td_ : td_.copy());
  for (const Column& column : outputs_) column.read("the policy", td, column.key);
  for (std::size_t k = 0; repetition_ && k < outputs_.size(); ++k) {
    const at::Tensor output = td.get(outputs_[k].key);
    const bool is_alike = output.is_contiguous() && output.dtype() == outputs_[k].tensor.dtype();
    repeated_.push_back(is_alike ? static_cast<const std::byte*>(output.const_data_ptr()) : nullptr);
  }
}

void Stage::begin() {
  runs_ = 0;
  repetition_ = nullptr;
  repeated_.clear();
}

/// False if it fails, as the module itself then says better why.
bool Stage::repeat() {
  for (std::size_t k = 0; k < inputs_.size(); ++k)
    std::copy_n(inputs_[k].data, inputs_[k].width * td_.size(0), copies_[k].data);
  try {
    repetition_();
  } catch (const Error&) {
    repetition_ = nullptr;
    return false;
  }
  for (std::size_t k = 0; k < outputs_.size(); ++k) {
    const Column& column = outputs_[k];
    repeated_[k] != nullptr ? void(std::copy_n(repeated_[k], column.width * td_.size(0), column.data))
                            : column.read("the policy", td_, column.key);
  }
  return true;
}

std::vector<std::string> Stage::fallbacks() const {
  const auto* accelerated = dynamic_cast<const AcceleratedModule*>(module_.get());
  return accelerated != nullptr ? accelerated->fallbacks() : std::vector<std::string>();
}

}  // namespace tensordict::rl::internal
