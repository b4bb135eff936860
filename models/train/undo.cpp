#include <tensordict/models/train/undo.h>

namespace tensordict::detail {

StepUndo::StepUndo(const std::vector<ModulePtr>& modules, std::shared_ptr<DataSource> source)
    : source_(std::move(source)) {
  for (const ModulePtr& module : modules) std::ranges::move(module->buffers(), std::back_inserter(buffers_));
  std::erase_if(buffers_, [](const at::Tensor& buffer) { return !buffer.defined(); });
}

void StepUndo::begin() {
  of_buffers_.take(buffers_);
  if (!source_) return;
  state_ = source_->state();
  if (state_->is_empty()) return;
  state_ = state_->copy();
  std::vector<at::Tensor> leaves;
  for (const auto& [key, leaf] : state_->items(Scope::Leaves)) {
    if (leaf.is_texts()) {
      state_->set(key, leaf.texts());  // a copy
    } else {
      leaves.push_back(leaf.tensor());
    }
  }
  of_state_.take(leaves);
}

void StepUndo::restore() const {
  of_buffers_.restore();
  if (!state_ || (state_->is_empty() && source_->state().is_empty())) return;
  TensorDict earlier = state_->copy();
  std::size_t position = 0;
  for (const Key& key : state_->keys(Scope::Tensors)) earlier.set(key, of_state_[position++].clone());
  source_->load_state(earlier);
}

}  // namespace tensordict::detail
