#include <tensordict/core/support/device.h>
#include <tensordict/core/support/hash.h>
#include <tensordict/core/support/message.h>
#include <tensordict/models/train/autocast.h>
#include <tensordict/models/train/learner.h>
#include <tensordict/nn/state.h>

#include <ATen/CPUGeneratorImpl.h>

#include <chrono>
#include <cmath>

namespace tensordict::detail {
namespace {

// The streams of randomness in one step. Each rank's dropout has its own, from kFirstRank on.
constexpr std::uint64_t kData = 0;
constexpr std::uint64_t kDataModel = 1;
constexpr std::uint64_t kEvaluation = 2;
constexpr std::uint64_t kFirstRank = 3;

std::uint64_t seed_of(int64_t seed, int64_t index, std::uint64_t stream) {
  return mix_bits(mix_bits(mix_bits(static_cast<std::uint64_t>(seed) + 1) + static_cast<std::uint64_t>(index)) +
                  stream);
}

Assembly assemble_on_device(const Config& root, const Registry& registry, const Settings& settings) {
  try {
    check_available(settings.device.str(), settings.device);
  } catch (const TypeError& error) {
    root.section("train").fail("device", error.what());
  }
  at::manual_seed(static_cast<std::uint64_t>(settings.seed));
  Assembly parts = assemble(root, registry, Purpose::Training);
  parts.model->to(settings.device);
  parts.loss->to(settings.device);
  return parts;
}

std::vector<at::Tensor> trainable(const Config& root, const Assembly& parts) {
  std::vector<at::Tensor> parameters = parts.model->parameters();
  for (const at::Tensor& parameter : parts.loss->parameters()) {
    if (std::ranges::none_of(parameters, [&](const at::Tensor& known) { return known.is_same(parameter); })) {
      parameters.push_back(parameter);
    }
  }
  std::erase_if(parameters, [](const at::Tensor& parameter) { return !parameter.requires_grad(); });
  if (parameters.empty()) root.fail("model", "the model has no parameters to train");
  return parameters;
}

void check_finite(double value, std::string_view what, int64_t step) {
  if (std::isfinite(value)) return;
  fail<ConfigError>(what, std::isnan(value) ? " became NaN" : " became infinite", " at step ", step,
                    "; lower optimizer.lr, and check the data for NaN and infinity");
}

}  // namespace

Learner::Learner(const Config& root, const Registry& registry, const Settings& settings, const Cluster& cluster)
    : settings_(settings),
      cluster_(cluster),
      parts_(assemble_on_device(root, registry, settings)),
      parameters_(trainable(root, parts_)),
      optimizer_(parameters_, settings.adamw),
      data_generator_(at::detail::createCPUGenerator()) {
  if (settings.batch_size < cluster.size()) {
    root.section("train").fail("batch_size",
                               c10::str("each of the ", cluster.size(), " ranks needs a row of the batch"));
  }
}

int64_t Learner::parameter_count() const {
  int64_t count = 0;
  for (const at::Tensor& parameter : parameters_) count += parameter.numel();
  return count;
}

void Learner::reseed(int64_t index, std::uint64_t stream) {
  at::Generator generator = at::globalContext().defaultGenerator(at::kCPU);
  generator.set_current_seed(seed_of(settings_.seed, index, stream));
  if (settings_.device.is_cpu()) return;
  generator = at::globalContext().defaultGenerator(settings_.device);
  generator.set_current_seed(seed_of(settings_.seed, index, stream));
}

void Learner::set_training(bool on) {
  parts_.model->train(on);
  parts_.loss->train(on);
}

at::Tensor Learner::row_losses(const TensorDict& batch) {
  const Autocast autocast(settings_.device.type(), settings_.bfloat16);
  const TensorDict outputs = parts_.loss->forward(parts_.model->forward(batch.to(settings_.device)));
  return outputs.get(parts_.loss->out_keys().front()).to(at::kFloat);
}

StepRecord Learner::step(int64_t index, bool& stop) {
  const auto start = std::chrono::steady_clock::now();
  data_generator_.set_current_seed(seed_of(settings_.seed, index, kData));
  {
    const at::NoGradGuard no_grad;
    set_training(false);
    reseed(index, kDataModel);
    parts_.data->before_step(index, *parts_.model, settings_.device, data_generator_);
  }
  // Every rank draws the same batch, and takes its own rows of it.
  TensorDict batch = parts_.data->sample(settings_.batch_size, data_generator_);
  if (batch.dim() != 1 || batch.size(0) != settings_.batch_size) {
    fail<ShapeError>("the data source gave batch size ", batch.batch_size(), " when asked for ", settings_.batch_size,
                     " rows");
  }
  const auto [first, rows] = cluster_.share(settings_.batch_size);
  if (cluster_.size() > 1) batch = batch.index({at::indexing::Slice(first, first + rows)});

  set_training(true);
  reseed(index, kFirstRank + static_cast<std::uint64_t>(cluster_.rank()));
  optimizer_.zero_grad();
  const at::Tensor loss = row_losses(batch).sum() / settings_.batch_size;
  if (!loss.requires_grad()) fail<ConfigError>("the loss does not depend on any parameter; check its in_keys");
  loss.backward();

  StepRecord record{.step = index + 1, .loss = loss.item<double>(), .lr = settings_.schedule.rate(index)};
  if (cluster_.size() > 1) combine(record.loss, stop);
  check_finite(record.loss, "the loss", record.step);
  optimizer_.set_lr(record.lr);
  record.grad_norm = optimizer_.step(settings_.clip);
  check_finite(record.grad_norm, "the gradient of the loss", record.step);
  record.step_ms = std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count();
  return record;
}

void Learner::combine(double& loss, bool& stop) {
  const at::NoGradGuard no_grad;
  // The buffer holds the gradients, then for each parameter whether it has one, then the loss and the flag.
  const int64_t values = parameter_count();
  const int64_t count = std::ssize(parameters_);
  if (!exchanged_.defined()) exchanged_ = at::empty({values + count + 2}, at::kFloat);
  float* const tail = exchanged_.data_ptr<float>() + values;
  std::vector<at::Tensor> slots;
  for (int64_t i = 0, offset = 0; i < count; offset += parameters_[i++].numel()) {
    const at::Tensor& grad = parameters_[i].grad();
    slots.push_back(exchanged_.narrow(0, offset, parameters_[i].numel()).view(parameters_[i].sizes()));
    grad.defined() ? slots[i].copy_(grad) : slots[i].zero_();
    tail[i] = grad.defined() ? 1 : 0;
  }
  tail[count] = static_cast<float>(loss);
  tail[count + 1] = stop ? 1 : 0;
  cluster_.sum(exchanged_);
  for (int64_t i = 0; i < count; ++i) {
    if (tail[i] > 0) parameters_[i].mutable_grad() = slots[i].to(parameters_[i].options());
  }
  loss = tail[count];
  stop = tail[count + 1] > 0;
}

void Learner::evaluate(StepRecord& record) {
  const at::NoGradGuard no_grad;
  set_training(false);
  reseed(record.step, kEvaluation);
  if (const int64_t total = parts_.data->validation_size(); total > 0) {
    double sum = 0;
    for (int64_t start = 0; start < total; start += settings_.batch_size) {
      const TensorDict batch = parts_.data->validation(start, std::min(settings_.batch_size, total - start));
      sum += row_losses(batch).sum(at::kDouble).item<double>();
    }
    record.val_loss = sum / static_cast<double>(total);
    check_finite(*record.val_loss, "the validation loss", record.step);
  }
  record.accuracy = parts_.data->accuracy(*parts_.model, settings_.device);
}

TensorDict Learner::state() const {
  return TensorDict({{"model", state_dict(*parts_.model)},
                     {"loss", state_dict(*parts_.loss)},
                     {"optimizer", optimizer_.state()},
                     {{"random", "seed"}, at::scalar_tensor(settings_.seed, at::kLong)},
                     {"data", parts_.data->state()}},
                    {});
}

void Learner::load_state(const TensorDict& state) {
  load_state_dict(*parts_.model, state.get_tensordict("model"));
  load_state_dict(*parts_.loss, state.get_tensordict("loss"));
  optimizer_.load_state(state.get_tensordict("optimizer"));
  parts_.data->load_state(state.get_tensordict("data").to_tensordict());
}

}  // namespace tensordict::detail
