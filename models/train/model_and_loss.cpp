#include <tensordict/core/support/message.h>
#include <tensordict/models/config/forests.h>
#include <tensordict/models/config/support/autocast.h>
#include <tensordict/models/train/groups.h>
#include <tensordict/models/train/model_and_loss.h>
#include <tensordict/nn/ensemble.h>
#include <tensordict/nn/fold.h>
#include <tensordict/nn/sequential.h>
#include <tensordict/nn/support/any_rows.h>

#include <algorithm>

namespace tensordict::detail {
namespace {

void keep_parts_eager(torch::nn::Module& module) {
  if (auto* const fold = dynamic_cast<ForestFold*>(&module)) fold->set_accelerated(false);
  if (auto* const ensemble = dynamic_cast<Ensemble*>(&module)) ensemble->set_accelerated(false);
  if (const auto* fast = dynamic_cast<const AcceleratedModule*>(&module)) return keep_parts_eager(*fast->original());
  for (const auto& part : module.children()) keep_parts_eager(*part);
}

}  // namespace

void fail_unconnected() {
  fail<ConfigError>("the loss does not depend on any parameter that is trained; check its in_keys");
}

ModelAndLoss::ModelAndLoss(ModulePtr model, ModulePtr loss, const TrainOptions& options, at::Device device,
                           bool has_forests)
    : model_(std::move(model)),
      loss_(std::move(loss)),
      device_(device),
      bfloat16_(options.bfloat16),
      has_forests_(has_forests),
      warn_(options.ranks.is_leader() ? options.warn : nullptr) {
  if (!options.accelerate) {
    keep_parts_eager(*model_);
    keep_parts_eager(*loss_);
  }
  if (!options.accelerate || !device.is_cpu()) return;
  if (has_forests) {
    fast_ = accelerate_any_rows(model_, "model");
    fast_loss_ = accelerate_any_rows(loss_, "loss");
    return;
  }
  fast_ = accelerate(std::make_shared<SequentialTensorDict>(
      std::vector<SequentialTensorDict::Step>{{"model", model_}, {"loss", loss_}}));
}

TensorDict ModelAndLoss::on_device(const TensorDict& batch) const {
  return batch.to(device_, /*non_blocking=*/!device_.is_cpu());
}

TensorDict ModelAndLoss::forward(const TensorDict& batch) const {
  const Autocast autocast(device_.type(), bfloat16_);
  const TensorDict outputs = model_->forward(on_device(batch));
  return loss_->forward(has_forests_ ? labelled_rows(outputs) : outputs);
}

TensorDict ModelAndLoss::backward(const TensorDict& batch, double share, bool examines) {
  const bool is_fast = fast_ && !examines;
  if (is_fast && !bfloat16_ && !has_forests_) {
    TensorDict outputs = fast_->backward(on_device(batch), loss_->out_keys().front(), share);
    tell_of_fallbacks();
    return outputs;
  }
  // The backward pass must not run under autocast, which would lower what the forward pass kept in float32.
  TensorDict outputs = [&] {
    if (!is_fast) return forward(batch);
    const Autocast autocast(device_.type(), bfloat16_);
    const TensorDict computed = fast_->forward(on_device(batch));
    return has_forests_ ? fast_loss_->forward(labelled_rows(computed)) : computed;
  }();
  const at::Tensor loss = row_losses(outputs).to(at::kFloat).mean();
  if (!loss.requires_grad()) fail_unconnected();
  if (examines) strays_.emplace_back(loss, weights_of(*model_, loss_.get()));
  (share == 1 ? loss : loss * share).backward();
  if (is_fast) tell_of_fallbacks();
  return outputs;
}

void ModelAndLoss::check_examined() {
  for (const StrayWeights& found : std::exchange(strays_, {})) {
    if (const std::string fault = found.fault(); !fault.empty()) throw ConfigError(fault);
  }
}

at::Tensor ModelAndLoss::row_losses(const TensorDict& outputs) const {
  const Key& key = loss_->out_keys().front();
  at::Tensor losses = outputs.get(key);
  if (losses.numel() != outputs.size(0) || !losses.is_floating_point()) {
    fail<ShapeError>("a loss must write one floating-point number for each row, and ", quote_key(key), " is ",
                     losses.scalar_type(), " ", losses.sizes());
  }
  return losses;
}

void ModelAndLoss::tell_of_fallbacks() {
  news_.tell(warn_, [&] {
    std::vector<std::string> all = fast_->fallbacks();
    if (fast_loss_) std::ranges::move(fast_loss_->fallbacks(), std::back_inserter(all));
    return all;
  });
}

}  // namespace tensordict::detail
