#include <tensordict/core/io/files.h>
#include <tensordict/core/support/device.h>
#include <tensordict/models/config/support/memory_guard.h>
#include <tensordict/models/data/sources.h>
#include <tensordict/models/model/predict.h>
#include <tensordict/models/modules/forests.h>
#include <tensordict/models/recipe.h>
#include <tensordict/models/recipe/assembler.h>
#include <tensordict/models/train/groups.h>
#include <tensordict/models/train/options.h>
#include <tensordict/nn/state.h>
#include <tensordict/nn/support/scopes.h>

#include <ATen/CPUGeneratorImpl.h>
#include <c10/util/accumulate.h>

namespace tensordict {
namespace {

/// As many rows as fit in some tens of megabytes, which is more than most caches hold.
int64_t rows_to_fill(const Specs& inputs) {
  constexpr int64_t kMostBytes = 64 << 20;
  constexpr int64_t kMostRows = 100'000;
  int64_t bytes = 1;
  for (const auto& [key, spec] : inputs) {
    bytes += c10::multiply_integers(spec.shape) * static_cast<int64_t>(c10::elementSize(spec.dtype));
  }
  return std::clamp<int64_t>(kMostBytes / bytes, 1, kMostRows);
}

Tree tree_of(const TensorDict& rows) {
  Tree tree(rows.index({0}), rows.size(0));
  tree.add_children(tree.root().id(), at::arange(1, rows.size(0)), rows.index({at::indexing::Slice(1)}));
  return tree;
}

/// Learns nothing.
struct Idle final : Algorithm {
  explicit Idle(ModulePtr model) : Algorithm(std::move(model)) {}
  Metrics step(TrainStep& /*step*/) override { return {}; }
};

/// Lets data that the model makes have its first rows.
void fill_data(DataSource& data, const ModulePtr& model, int64_t seed, at::Device device) {
  const detail::Evaluating evaluating(*model);
  TrainStep step(0, 1, seed, device);
  detail::with_producer(std::make_shared<Idle>(model), data, device)->step(step);
}

/// False if there is none. Data that is not `needed`, such as a trained model's, may have gone.
bool open_data(detail::Assembler& assembler, bool needed, const Warn& warn) {
  if (!assembler.root().has("data")) return false;
  try {
    assembler.data();
    return true;
  } catch (const Error& error) {
    if (needed) throw;
    warn(std::string("The inputs are random and there is no loss, since the data did not open: ") + error.what());
    return false;
  }
}

/// A step of the optimizer on copies of the weights; null if none is trained. Those that it freezes lose their
/// gradient, as in training.
std::function<void()> update_of_copies(const Optimizer::Weights& weights, const OptimizerOptions& options) {
  std::unordered_map<const void*, at::Tensor> copies;
  Optimizer::Weights named;
  for (const auto& weight : weights) {
    if (!weight->requires_grad()) continue;
    at::Tensor& copy = copies[weight->unsafeGetTensorImpl()];
    if (!copy.defined()) copy = weight->detach().clone().requires_grad_();
    named.insert(weight.key(), copy);
  }
  if (named.is_empty()) return nullptr;
  const auto optimizer = std::make_shared<Optimizer>(named, options);
  for (const at::Tensor& copy : optimizer->parameters()) copy.mutable_grad() = at::randn_like(copy).mul_(1e-3);
  for (const auto& copy : named) weights[copy.key()].requires_grad_(copy->grad().defined());
  return [optimizer] { optimizer->step(0, 1); };
}

}  // namespace

Profile Recipe::profile(ProfileOptions options, const std::filesystem::path& trace) const {
  using namespace detail;
  const at::Device device = options_.device.value();
  check_available("profile", device);
  const bool is_config = origin_->sort() == Origin::Sort::Config;
  const std::optional<Origin> trained = !open_.weights.empty() ? Origin(open_.weights)
                                        : is_config            ? std::optional<Origin>()
                                                               : *origin_;
  if (!trained) refuse_edits(open_.edits);
  Assembler assembler = assemble(trained ? as_trained(trained, registry_) : AssemblerOptions());
  const bool data_is_named =
      std::ranges::any_of(open_.overrides, [](const auto& one) { return one.starts_with("data."); });
  const bool is_needed = data_is_named || (is_config && (root_.has("loss") || !root_.has("inputs")));
  const bool has_data = open_data(assembler, is_needed, open_.warn);
  const bool has_algorithm = root_.section("train").has("algorithm");
  TrainOptions train = options_;
  train.warn = [](const std::string&) {};  // The tables say what stayed eager.
  std::shared_ptr<Algorithm> algorithm;
  if (const std::optional<Specs> inputs = origin_->inputs(); inputs && !has_data) {
    assembler.set_inputs(*inputs);
  } else if (has_algorithm && (has_data || (is_config && !root_.has("data")))) {
    algorithm = build_algorithm(assembler, train);  // which may give the model its inputs
  }
  const ModulePtr model = assembler.model();
  if (trained) load_state_dict(*model, edit_weights(trained->weights(), open_.edits));
  model->to(device);
  options.loss = has_data && root_.has("loss") ? assembler.loss() : nullptr;
  if (options.loss) options.loss->to(device);
  const Optimizer::Weights weights = weights_of(*model, options.loss.get());
  std::vector<at::Tensor> learning = weights.values();
  std::erase_if(learning, [](const at::Tensor& weight) { return !weight.requires_grad(); });
  if (options.loss && !options.compiled) options.update = update_of_copies(weights, options_.optimizer);
  options.bfloat16 = options_.bfloat16;
  const char* sized_by = options.batch_sizes.empty() ? "train.batch_size" : "--batch-sizes";
  if (options.batch_sizes.empty() && root_.has("train")) {
    const int64_t size = options_.batch_size;
    options.batch_sizes = {size, 4 * size};
    if (size >= 4) options.batch_sizes.insert(options.batch_sizes.begin(), size / 4);
  }
  if (options.batch_sizes.empty()) options.batch_sizes = ProfileOptions().batch_sizes;

  at::Generator generator = at::detail::createCPUGenerator(options_.seed);
  DataSource* data = has_data ? assembler.data().get() : nullptr;
  if (data != nullptr) {
    fill_data(*data, model, options_.seed, device);
    options.make_batch = [&](int64_t size) { return data->sample(size, generator); };
    options.split = [&](const TensorDict& batch) { return data->split_batch(batch); };
  }
  if (data == nullptr && reads_forests(*model)) {
    // One binary tree of that many nodes.
    options.make_batch = [&](int64_t size) {
      return made_up_rows(assembler.inputs(), size).set("parent", at::arange(-1, size - 1).div(2, "floor"));
    };
  }
  const auto choose_tree = [&] {
    if (data != nullptr && data->tree() != nullptr) return *data->tree();
    const int64_t count = rows_to_fill(assembler.inputs());
    if (data == nullptr) return tree_of(made_up_rows(assembler.inputs(), count));
    // A source may be slow, or unable to give that many rows at once.
    const TensorDict rows = data->sample(options_.batch_size, generator);
    return tree_of(rows.index({at::arange(count).remainder(rows.size(0))}));
  };
  const Tree tree = choose_tree();

  // A guard would disturb the times, so a batch that may not fit is tried first.
  constexpr int64_t kManyRows = 1024;
  constexpr int64_t kMostRows = 1 << 24;  // More are refused anyway.
  if (const int64_t size = std::ranges::max(options.batch_sizes); size > kManyRows && size <= kMostRows) {
    const MemoryGuard guard(c10::str("a batch of ", size, " rows (", sized_by, ")"));
    const KeepRandomState random_state;
    const Evaluating evaluating(*model);
    const at::AutoGradMode with_grad(!options.compiled);
    model->forward((options.make_batch ? options.make_batch(size) : made_up_rows(assembler.inputs(), size)).to(device));
  }
  Profile result = tensordict::profile(tree, *model, options);
  // Last, since these steps change the weights.
  if (!options.compiled && (algorithm || options.update || (has_algorithm && !root_.has("data")))) {
    options.update = nullptr;
    for (const at::Tensor& weight : learning) weight.requires_grad_();
    try {
      if (!algorithm) algorithm = build_algorithm(assembler, train);
      result.steps = tensordict::profile(*algorithm, options, planned_steps(train, algorithm->traits()), device).steps;
    } catch (const Error& error) {
      open_.warn(std::string("The steps of training are left out: ") + error.what());
    }
  }
  if (!trace.empty()) write_file(trace, to_chrome_trace(result));
  return result;
}

}  // namespace tensordict
