// The algorithm that minimises a loss over batches of data.

#include <tensordict/core/support/message.h>
#include <tensordict/models/config/forests.h>
#include <tensordict/models/data/checks.h>
#include <tensordict/models/data/fingerprint.h>
#include <tensordict/models/data/forests/trees.h>
#include <tensordict/models/data/scores.h>
#include <tensordict/models/data/sources.h>
#include <tensordict/models/data/stored.h>
#include <tensordict/models/fitted.h>
#include <tensordict/models/modules/forests.h>
#include <tensordict/models/train/frozen.h>
#include <tensordict/models/train/groups.h>
#include <tensordict/models/train/logged.h>
#include <tensordict/models/train/mixing.h>
#include <tensordict/models/train/model_and_loss.h>
#include <tensordict/models/train/options.h>
#include <tensordict/models/train/undo.h>
#include <tensordict/models/train/wiring.h>
#include <tensordict/nn/state.h>
#include <tensordict/nn/support/scopes.h>

#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>

#include <cmath>

namespace tensordict {
namespace detail {
namespace {

class Supervised final : public Algorithm {
 public:
  /// The modules are on `device` already.
  Supervised(ModulePtr model, ModulePtr loss, std::shared_ptr<DataSource> data, const TrainOptions& options,
             at::Device device)
      : Algorithm(std::move(model)),
        loss_(std::move(loss)),
        data_(std::move(data)),
        batch_size_(options.batch_size),
        accumulate_(options.accumulate),
        device_(device),
        is_stored_(dynamic_cast<const StoredSource*>(data_.get()) != nullptr),
        has_forests_(!is_stored_ && are_forests(data_->specs())),
        refusal_(join_loss(this->model(), loss_, options.metrics, data_->specs())),
        frozen_(*this->model(), loss_.get(), options.optimizer.groups),
        undo_({this->model(), loss_}, is_produced(*data_) ? nullptr : data_),
        objective_(this->model(), loss_, options, device, has_forests_),
        logged_(loss_.get(), options.metrics, data_.get()),
        optimizer_(weights_of(*this->model(), loss_.get()), options.optimizer) {}

  Metrics step(TrainStep& step) override {
    undo_.begin();
    try {
      return learn(step);
    } catch (const DivergedError& error) {
      undo_.restore();
      // If the batch is to blame, the steps before it are worth saving.
      if (step.ranks().size() == 1 && are_weights_sound()) throw ConfigError(error.what());
      throw;
    } catch (...) {
      undo_.restore();
      throw;
    }
  }

  Metrics evaluate() override {
    const Evaluating evaluating(*loss_);
    Metrics metrics;
    double total = 0;
    double loss = 0;
    MeanTotals totals;
    totals.reset(logged_.names().size() + 1);
    for_each_held_out(*data_, batch_size_, [&](const TensorDict& batch) {
      const auto count = static_cast<double>(counted_rows(batch));
      if (count == 0) return;
      const TensorDict outputs = objective_.forward(batch);
      const at::Tensor losses = objective_.row_losses(outputs).to(at::kFloat);
      const auto sum = losses.sum(at::kDouble).item<double>();
      // If no row of many has a finite loss, the weights are to blame.
      if (!std::isfinite(sum) && std::isfinite(loss) && (losses.numel() == 1 || losses.isfinite().any().item<bool>())) {
        fail<ConfigError>("the validation loss is ", std::isnan(sum) ? "NaN" : "infinite",
                          "; check the data for NaN and infinity");
      }
      loss += sum;
      total += count;
      logged_.add_means(outputs, count, totals);
    });
    check_finite(loss, "the validation loss");
    totals.gather();
    for (std::size_t i = 0; total > 0 && i < logged_.names().size(); ++i)
      metrics["val_" + logged_.names()[i]] = totals[i + 1] / total;
    if (total > 0) metrics["val_loss"] = loss / total;
    metrics.merge(data_->score(*model(), device_));
    return metrics;
  }

  TensorDict state() const override {
    return TensorDict({{"loss", state_dict(*loss_)}, {"optimizer", optimizer_.state()}, {"data", data_->state()}}, {});
  }

  void load_state(const TensorDict& state) override {
    load_state_dict(*loss_, state.get_tensordict("loss"));
    optimizer_.load_state(state.get_tensordict("optimizer"));
    data_->load_state(state.get_tensordict("data").to_tensordict());
  }

  std::string fingerprint() const override { return fingerprint_of(*data_); }

  AlgorithmTraits traits() const override {
    Metrics summary{{"batch_size", static_cast<double>(batch_size_)}};
    for (const at::Tensor& weight : optimizer_.parameters())
      summary["parameters"] += static_cast<double>(weight.numel());
    return {.supports_ranks = true,
            .saves_after_failed_step = is_whole_,
            .tokenizer = data_->tokenizer(),
            .summary = summary,
            .schema = data_->schema(),
            .refusal = refusal_,
            .data = data_};
  }

 private:
  Metrics learn(TrainStep& step) {
    // Every rank draws the same rows, and takes its own share of them.
    const TensorDict rows = draw(step, batch_size_ * accumulate_);
    // Not earlier, since weights that are loaded bring their own statistics.
    if (!fitted_) fit({model(), loss_}, *data_, device_);
    model()->train();
    if (!loss_->is_training()) loss_->train();
    frozen_.rest();
    add_gradients(rows, step);
    objective_.check_examined();
    // A GPU is waited for once, for the norm of the gradients, and by then these have arrived.
    totals_.gather(step.ranks(), /*waits=*/false);
    if (device_.is_cpu()) check_finite(totals_[0], "the loss", step.index() + 1);
    Metrics metrics;
    try {
      metrics = optimizer_.step(step);
    } catch (const DivergedError&) {
      check_finite(totals_[0], "the loss", step.index() + 1);
      throw;
    } catch (...) {
      is_whole_ = false;
      throw;
    }
    if (std::ranges::none_of(optimizer_.parameters(),
                             [](const at::Tensor& weight) { return weight.grad().defined(); })) {
      fail_unconnected();
    }
    metrics["loss"] = totals_[0];
    for (std::size_t i = 0; i < logged_.names().size(); ++i) metrics[logged_.names()[i]] = totals_[i + 1];
    fitted_ = true;
    last_rows_ = rows;
    if (!first_loss_) first_loss_ = totals_[0];
    return metrics;
  }

  /// Whether the weights do about as well on the last rows that gave a loss as they did when the steps began.
  bool are_weights_sound() {
    constexpr double kSlack = 10;
    if (!last_rows_ || !first_loss_) return false;
    const Evaluating evaluating_model(*model());
    const Evaluating evaluating_loss(*loss_);
    try {
      const TensorDict rows = part_of(*last_rows_, 0, batch_size_);
      return objective_.row_losses(objective_.forward(data_->split_batch(rows)[0])).mean().item<double>() <=
             kSlack * (std::abs(*first_loss_) + 1);
    } catch (const Error&) {
      return false;
    }
  }

  TensorDict draw(TrainStep& step, int64_t count) {
    RECORD_USER_SCOPE("batch");
    if (is_stored_) return data_->sample(count, step.generator());
    std::optional<TensorDict> rows;
    step.alike_on_all_ranks([&] { rows = data_->sample(count, step.generator()); });
    if (rows->dim() != 1 || (!has_forests_ && rows->size(0) != count)) {
      fail<ShapeError>("the data source gave batch size ", rows->batch_size(), " when asked for ", count, " rows");
    }
    return *rows;
  }

  /// How many rows of a batch the loss sees.
  int64_t counted_rows(const TensorDict& batch) const {
    return has_forests_ ? batch.get("labelled").count_nonzero().item<int64_t>() : batch.size(0);
  }

  /// Of the rows or trees that a step has drawn, those from `begin` to `end`.
  TensorDict part_of(const TensorDict& rows, int64_t begin, int64_t end) const {
    if (end - begin == batch_size_ * accumulate_) return rows.copy();
    return has_forests_ ? forest_part(*data_, rows, begin, end, batch_size_ * accumulate_)
                        : rows.index({at::indexing::Slice(begin, end)});
  }

  /// A model that mixes rows would learn something else from parts, so it gets the whole batch.
  std::vector<TensorDict> training_parts(const TensorDict& batch) {
    if (mixes_rows_ == true) return std::vector<TensorDict>(1, batch);
    std::vector<TensorDict> parts = data_->split_batch(batch);
    if (parts.size() == 1 || has_forests_ || mixes_rows_.has_value()) return parts;
    const TensorDict& most = *std::ranges::max_element(parts, {}, [](const TensorDict& part) { return part.size(0); });
    mixes_rows_ = mixes_rows(*model(), most.size(0) > 1 ? most : batch, device_);
    return *mixes_rows_ ? std::vector<TensorDict>(1, batch) : parts;
  }

  /// Those of this rank's share in the mean loss of `rows`. The run's first step is examined for mistakes.
  void add_gradients(const TensorDict& rows, const TrainStep& step) {
    RECORD_USER_SCOPE("forward and backward");
    optimizer_.zero_grad();
    totals_.reset(logged_.names().size() + 1);
    // This leaves out the work for their gradients.
    for (const at::Tensor& weight : optimizer_.frozen()) weight.set_requires_grad(false);
    const auto thaw = c10::make_scope_exit([&] {
      for (const at::Tensor& weight : optimizer_.frozen()) weight.set_requires_grad(true);
    });
    const int64_t total = counted_rows(rows);
    if (total == 0) fail<ConfigError>("the data source gave a batch in which no node is labelled");
    const auto [first, count] = step.ranks().share(batch_size_ * accumulate_);
    for (int64_t i = 0; i < accumulate_; ++i) {
      const TensorDict part = part_of(rows, first + count * i / accumulate_, first + count * (i + 1) / accumulate_);
      for (const TensorDict& batch : training_parts(part)) {
        const double share = static_cast<double>(counted_rows(batch)) / static_cast<double>(total);
        if (share == 0) continue;
        const TensorDict outputs = objective_.backward(batch, share, /*examines=*/step.index() == 0);
        totals_.add(0, objective_.row_losses(outputs), share);
        logged_.add_means(outputs, share, totals_);
      }
    }
  }

  ModulePtr loss_;
  std::shared_ptr<DataSource> data_;
  int64_t batch_size_;
  int64_t accumulate_;
  at::Device device_;
  bool is_stored_;  // such a source does not use the default generators
  bool has_forests_;
  bool fitted_ = false;
  bool is_whole_ = true;            // false once an update has been left half done
  std::optional<bool> mixes_rows_;  // found out when a batch first comes in parts
  std::optional<TensorDict> last_rows_;
  std::optional<double> first_loss_;  // of this process
  std::string refusal_;
  FrozenParts frozen_;
  StepUndo undo_;
  ModelAndLoss objective_;
  LoggedKeys logged_;
  MeanTotals totals_;  // of the step: the loss, and then what is logged
  Optimizer optimizer_;
};

}  // namespace
}  // namespace detail

std::shared_ptr<Algorithm> make_supervised(ModulePtr model, ModulePtr loss, std::shared_ptr<DataSource> data,
                                           const TrainOptions& options) {
  using namespace detail;
  if (!model || !loss || !data) fail<ConfigError>("the ", !model ? "model" : !loss ? "loss" : "data", " is null");
  check_options(options);
  if (options.batch_size < options.ranks.size()) {
    throw OptionError("train", "batch_size",
                      c10::str("each of the ", options.ranks.size(), " ranks needs a row of the batch"));
  }
  if (reads_forests(*model) && (!are_forests(data->specs()) || dynamic_cast<StoredSource*>(data.get()) != nullptr)) {
    fail<ConfigError>("the model reads forests, but the data draws single rows; use the data type forest or brackets, ",
                      "a tree's sample: subtrees or ancestors, make_forest_data, or a source of your own that gives ",
                      "whole trees with \"parent\" and \"labelled\"");
  }
  check_wiring(*model, *loss, options.metrics, data->specs());
  const at::Device device = device_for(options, model.get());
  if (options.device) model->to(device);
  loss->to(device);
  for (const ModulePtr& metric : options.metrics) {
    metric->to(device);
    metric->eval();
  }
  check_gaps(*model, *loss, *data, device);
  return std::make_shared<Supervised>(std::move(model), std::move(loss), std::move(data), options, device);
}

}  // namespace tensordict
