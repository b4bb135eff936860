#include <tensordict/core/io/files.h>
#include <tensordict/core/support/device.h>
#include <tensordict/models/config/assemble.h>
#include <tensordict/models/config/document.h>
#include <tensordict/models/profile.h>
#include <tensordict/models/train/settings.h>
#include <tensordict/tools/commands/command.h>
#include <tensordict/tools/samples.h>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Parallel.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <iostream>

namespace tensordict::detail {
namespace {

struct Arguments {
  std::string config;
  std::vector<std::string> overrides;
  std::vector<int64_t> batch_sizes;
  ProfileOptions options;
  bool json = false;
  std::string trace;
};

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

void run(const Arguments& arguments, const Registry& registry) {
  const Config root = load_config(find_config(arguments.config), arguments.overrides);
  const Settings settings = root.has("train") ? read_settings(root) : Settings{};
  check_available("profile", settings.device);
  if (settings.threads > 0) at::set_num_threads(static_cast<int>(settings.threads));
  at::manual_seed(settings.seed);
  const Assembly assembly =
      assemble(root, registry, root.has("data") && root.has("loss") ? Purpose::Training : Purpose::Inference);
  TensorDictModule& model = *assembly.model;
  model.to(settings.device);
  if (assembly.loss) assembly.loss->to(settings.device);

  ProfileOptions options = arguments.options;
  options.loss = assembly.loss;
  options.bfloat16 = settings.bfloat16;
  if (!arguments.batch_sizes.empty()) {
    options.batch_sizes = arguments.batch_sizes;
  } else if (const int64_t size = settings.batch_size; size > 0) {
    options.batch_sizes = {size, 4 * size};
    if (size >= 4) options.batch_sizes.insert(options.batch_sizes.begin(), size / 4);
  }

  at::Generator generator = at::detail::createCPUGenerator(settings.seed);
  DataSource* data = assembly.data.get();
  if (data != nullptr) {
    const torch::NoGradGuard no_grad;
    model.eval();
    data->before_step(0, model, settings.device, generator);
  }
  model.train();
  const auto choose_tree = [&] {
    if (data != nullptr && data->tree() != nullptr) {
      options.make_batch = [&](int64_t size) { return data->sample(size, generator); };
      return *data->tree();
    }
    const int64_t count = rows_to_fill(assembly.inputs);
    return tree_of(data != nullptr ? data->sample(count, generator) : random_rows(assembly.inputs, count));
  };
  const Tree tree = choose_tree();

  const Profile result = profile(tree, model, options);
  if (!arguments.trace.empty()) write_file(arguments.trace, to_chrome_trace(result));
  std::cout << (arguments.json ? to_json(result) : to_table(result));
}

}  // namespace

Command profile_command() {
  const auto arguments = std::make_shared<Arguments>();
  return {"profile",
          "Time tree gathers, and every module on batches of the same sizes",
          "profile configs/tree_transformer.yaml --batch-sizes 16,256",
          {{"config", &arguments->config, "A YAML config", true},
           {"overrides", &arguments->overrides, "Changes to it, such as train.threads=1"},
           {"--batch-sizes", &arguments->batch_sizes, "Such as 16,256; by default, around train.batch_size"},
           {"--repeats", &arguments->options.repeats, "The most samples in one measurement (200)"},
           {"--seconds", &arguments->options.seconds, "How long one measurement may take (1)"},
           {"--json", &arguments->json, "Print JSON in place of tables"},
           {"--trace", &arguments->trace, "Write the samples to this file as a Chrome trace"}},
          [arguments](const Registry& registry) { run(*arguments, registry); }};
}

}  // namespace tensordict::detail
