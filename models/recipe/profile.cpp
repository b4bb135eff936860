#include <tensordict/core/io/files.h>
#include <tensordict/core/support/device.h>
#include <tensordict/models/pipeline/assembler.h>
#include <tensordict/models/recipe.h>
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

/// Masks are true, and integers of an unknown range 0, which every module accepts.
TensorDict random_rows(const Specs& inputs, int64_t count) {
  TensorDict rows({}, {count});
  for (const auto& [key, spec] : inputs) {
    std::vector<int64_t> sizes{count};
    sizes.insert(sizes.end(), spec.shape.begin(), spec.shape.end());
    if (spec.dtype == at::kBool) {
      rows.set(key, at::ones(sizes, at::kBool));
    } else if (at::isIntegralType(spec.dtype, false)) {
      rows.set(key, at::randint(std::max<int64_t>(spec.classes, 1), sizes, at::kLong).to(spec.dtype));
    } else {
      rows.set(key, at::rand(sizes).to(spec.dtype));
    }
  }
  return rows;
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
void fill_data(const Dataset& data, const ModulePtr& model, int64_t seed, at::Device device) {
  const detail::Evaluating evaluating(*model);
  TrainStep step(0, 1, seed, device);
  data.source->before_step(0, *model, device, step.generator());
  if (data.producer) data.producer(std::make_shared<Idle>(model), device)->step(step);
}

}  // namespace

Profile Recipe::profile(ProfileOptions options, const std::filesystem::path& trace) const {
  const at::Device device = options_.device.value();
  detail::check_available("profile", device);
  detail::Assembler assembler = assemble({});
  const bool trains = root_.has("data") && root_.has("loss");
  if (trains) assembler.data();
  const ModulePtr model = assembler.model();
  options.loss = trains ? assembler.loss() : nullptr;
  options.bfloat16 = options_.bfloat16;
  model->to(device);
  if (options.loss) options.loss->to(device);
  if (options.batch_sizes.empty() && root_.has("train")) {
    const int64_t size = options_.batch_size;
    options.batch_sizes = {size, 4 * size};
    if (size >= 4) options.batch_sizes.insert(options.batch_sizes.begin(), size / 4);
  }
  if (options.batch_sizes.empty()) options.batch_sizes = ProfileOptions().batch_sizes;

  at::Generator generator = at::detail::createCPUGenerator(options_.seed);
  DataSource* data = assembler.has_data() ? assembler.data().source.get() : nullptr;
  if (data != nullptr) fill_data(assembler.data(), model, options_.seed, device);
  const auto choose_tree = [&] {
    if (data != nullptr && data->tree() != nullptr) {
      options.make_batch = [&](int64_t size) { return data->sample(size, generator); };
      return *data->tree();
    }
    const int64_t count = rows_to_fill(assembler.inputs());
    return tree_of(data != nullptr ? data->sample(count, generator) : random_rows(assembler.inputs(), count));
  };
  const Tree tree = choose_tree();

  Profile result = tensordict::profile(tree, *model, options);
  if (!trace.empty()) detail::write_file(trace, to_chrome_trace(result));
  return result;
}

}  // namespace tensordict
