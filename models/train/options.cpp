#include <tensordict/core/support/device.h>
#include <tensordict/models/config/document.h>
#include <tensordict/models/config/field_access.h>
#include <tensordict/models/config/support/device_name.h>
#include <tensordict/models/train/options.h>
#include <tensordict/nn/kernels/product.h>
#include <tensordict/nn/optim/muon.h>

#include <torch/cuda.h>

#include <cmath>
#include <limits>

namespace tensordict {
namespace detail {
namespace {

constexpr const char* kOptimizerTypes = "adamw sgd muon";

/// The options, with the fields that a config spells otherwise.
struct OptimizerSection {
  OptimizerOptions options{};
  std::vector<double> betas{options.beta1, options.beta2};
};

struct TrainSection {
  TrainOptions options{};
  std::string precision = options.bfloat16 ? "bfloat16" : "float32";
  std::string device = "cpu";
  int64_t threads = 0;
};

Fields rule_fields(OptimizerOptions& o) {
  return {
      Field("type", o.type, "`sgd` is that of `torch::optim`. [Training](training.md#the-optimizer) explains `muon`.")
          .choices(kOptimizerTypes),
      Field("lr", o.lr, "The rate after the warm-up.").at_least(0),
      Field("schedule", o.schedule, "From then to the last step.").choices("cosine linear constant"),
      Field("final_lr", o.final_lr, "The rate at the last step. A `constant` schedule has none.")
          .at_least(0)
          .otherwise("`lr` / 10"),
      Field("warmup_steps", o.warmup_steps, "Over these the rate rises linearly.").at_least(0),
      Field("weight_decay", o.weight_decay,
            "`adamw` decays weights of two or more dimensions, so not biases and norms. `sgd` decays all.")
          .at_least(0)
          .otherwise("`0.01`; for `sgd`, 0; for Muon's matrices, 0.1"),
      Field("clip", o.clip, "The greatest joint norm of the gradients; 0 for none.").at_least(0),
      Field("momentum", o.momentum, "For `sgd` and `muon`.").within(0, 1).otherwise("0; for `muon`, 0.95"),
      Field("nesterov", o.nesterov, "Likewise.").otherwise("false; for `muon`, true"),
      Field("adamw_lr", o.adamw_lr, "For `muon`: the rate of the weights that it leaves to AdamW.")
          .at_least(0)
          .otherwise("`lr`"),
      Field("groups",
            "[Patterns of weights' names](training.md#the-optimizer), each with its own `lr`, `weight_decay` or "
            "`type`, or `frozen: true`.")};
}

Fields optimizer_fields(OptimizerSection& s) {
  const Fields adam{Field("betas", s.betas, "For the weights that AdamW takes.").at_least(0).below(1),
                    Field("eps", s.options.eps, "Likewise.").within(1e-30, 1)};
  return s.options.type == OptimizerType::Sgd ? rule_fields(s.options) : rule_fields(s.options) + adam;
}

Fields group_fields(ParameterGroup& o) {
  return {Field("lr", o.lr, "").at_least(0), Field("weight_decay", o.weight_decay, "").at_least(0),
          Field("frozen", o.frozen, ""), Field("type", o.type, "").choices(kOptimizerTypes)};
}

/// Those that all ranks share, and that a run without a config records.
Fields course_fields(TrainSection& s) {
  TrainOptions& o = s.options;
  return {Field("steps", o.steps, "").at_least(1),
          Field("frames", o.frames,
                "For an [agent](agents.md), in place of `steps`: the run ends with the step that reaches this many.")
              .at_least(1)
              .otherwise("none"),
          Field("batch_size", o.batch_size, "").at_least(1),
          Field("accumulate", o.accumulate,
                "Batches whose gradients make one step. Together they have at most 16,777,216 rows.")
              .at_least(1),
          Field("seed", o.seed, "For the initial weights, the batches and dropout."),
          Field("precision", s.precision, "`auto` is [the faster of the two](training.md#precision-and-devices).")
              .choices("float32 bfloat16 auto"),
          Field("eval_every", o.eval_every, "In steps; 0 for only at the end.").at_least(0).may_change(),
          Field("checkpoint_every", o.checkpoint_every, "Likewise.").at_least(0).may_change(),
          Field("patience", o.patience,
                "Ends the run after this many evaluations in a row without a better `monitor`; 0 for never.")
              .at_least(0)
              .may_change(),
          Field("keep_best", o.keep_best, "Whether the run's model is that of the best evaluation, and not the last."),
          Field("monitor", o.monitor, "The result of an evaluation that those two go by."),
          Field("maximize", o.maximize,
                "Whether higher is better: true for `score` and a name that ends in `accuracy`, `return` or `elo`, "
                "false for `loss`, `error`, `mse` or `mae`, and otherwise required.")
              .otherwise("by the name")};
}

Fields train_fields(TrainSection& s) {
  TrainOptions& o = s.options;
  return course_fields(s) +
         Fields{
             Field("checkpoint_seconds", o.checkpoint_seconds,
                   "A checkpoint also comes after this long without one; 0 for never.")
                 .at_least(0)
                 .may_change(),
             Field("threads", s.threads, "0 for LibTorch's choice.").within(0, 1024).may_change(),
             Field("device", s.device, "Or `cuda`, or `cuda:N`.").may_change(),
             Field(
                 "accelerate", o.accelerate,
                 "Whether modules run as [planned kernels](accelerate.md). It changes only the speed and the rounding.")
                 .may_change(),
             Field("tensorboard", o.tensorboard, "Whether to write event files into the run folder.").may_change(),
             Field("init", o.init,
                   "Weights to start from: a run folder, a checkpoint, a stored state dict or a Hugging Face folder.")
                 .may_change(),
             Field("metrics", "A list of losses or modules to [log](training.md#metrics).").may_change(),
             Field("algorithm",
                   "One of the [algorithms](#algorithms), or [one of your own](toolkit.md#an-algorithm-of-your-own).")
                 .otherwise("`{type: supervised}`")};
}

std::vector<ParameterGroup> read_groups(const Config& optimizer) {
  if (!optimizer.has("groups")) return {};
  const Config section = optimizer.child("groups");
  if (ConfigAccess::node(section).sort != ConfigNode::Sort::Mapping) {
    section.fail("expected patterns with their settings, such as {trunk: {frozen: true}, \"*.bias\": {lr: 0.01}}");
  }
  std::vector<ParameterGroup> groups;
  for (const std::string& pattern : section.fields()) {
    if (section.has(pattern)) groups.push_back(read_fields(section.section(pattern), group_fields, {pattern}));
  }
  return groups;
}

ConfigNode optimizer_node(const OptimizerOptions& options) {
  OptimizerSection section{options};
  const bool has_momentum = options.type != OptimizerType::AdamW;
  section.options.momentum = has_momentum ? std::optional(momentum_of(options)) : std::nullopt;
  section.options.nesterov = has_momentum ? std::optional(is_nesterov(options)) : std::nullopt;
  ConfigNode node = FieldAccess::mapping("optimizer", optimizer_fields(section));
  if (!options.groups.empty()) node.children.push_back(FieldAccess::mapping("groups", {}));
  for (ParameterGroup& group : section.options.groups) {
    node.children.back().children.push_back(FieldAccess::mapping(group.pattern, group_fields(group)));
  }
  return node;
}

}  // namespace

FieldList optimizer_field_list() { return optimizer_fields; }

FieldList train_field_list() { return train_fields; }

void check_finite(double value, std::string_view what, std::optional<int64_t> step) {
  if (std::isfinite(value)) return;
  fail<DivergedError>(what, std::isnan(value) ? " became NaN" : " became infinite",
                      step ? " at step " + std::to_string(*step) : "",
                      "; lower optimizer.lr, and check the data for NaN and infinity");
}

double momentum_of(const OptimizerOptions& options) {
  return options.momentum.value_or(options.type == OptimizerType::Muon ? MuonOptions().momentum : 0);
}

bool is_nesterov(const OptimizerOptions& options) {
  return options.nesterov.value_or(options.type == OptimizerType::Muon && momentum_of(options) > 0);
}

void check_options(const OptimizerOptions& options) {
  check_fields("optimizer", optimizer_fields, {options});
  const auto refuse = [](bool is_wrong, const char* field, const std::string& reason) {
    if (is_wrong) throw OptionError("optimizer", field, reason);
  };
  const bool is_muon = options.type == OptimizerType::Muon;
  const double momentum = momentum_of(options);
  refuse(momentum > 0 && options.type == OptimizerType::AdamW, "momentum",
         "only the types sgd and muon have it; AdamW's is the first of its betas");
  refuse(is_muon && momentum == 1, "momentum", "must be below 1, or Muon never sees a gradient");
  refuse(options.adamw_lr && !is_muon, "adamw_lr", "only the type muon has it; use lr");
  refuse(is_nesterov(options) && momentum == 0, "nesterov", "needs a momentum above 0");
  refuse(options.final_lr && options.schedule == OptimizerOptions::Schedule::Constant, "final_lr",
         "a constant schedule has none; leave it out, or set it to null");
  for (const ParameterGroup& group : options.groups) {
    const std::string name = quote(group.pattern);
    check_fields("optimizer.groups." + name, group_fields, group);
    refuse(group.type && (!is_muon || group.type == OptimizerType::Sgd || group.frozen), "groups",
           name + " has a type, but only under muon may a trained group choose adamw or muon");
    refuse(group.frozen && (group.lr || group.weight_decay), "groups",
           name + " is frozen, so it has no lr or weight_decay");
  }
}

void check_options(const TrainOptions& options) {
  constexpr int64_t kMostRows = 1 << 24;
  check_fields("train", train_fields, {options});
  if (options.batch_size > kMostRows / options.accumulate) {
    throw OptionError("train", options.batch_size > kMostRows ? "batch_size" : "accumulate",
                      c10::str("the batches of a step have at most ", kMostRows, " rows"));
  }
  if (options.patience > 0 && options.eval_every == 0) {
    throw OptionError("train", "patience", "counts evaluations, so eval_every must be above 0");
  }
  check_options(options.optimizer);
}

int64_t planned_steps(const TrainOptions& options, const AlgorithmTraits& traits) {
  if (options.frames == 0) return options.steps;
  if (traits.frames_per_step > 0) return (options.frames - 1) / traits.frames_per_step + 1;
  throw OptionError("train", "frames", "this algorithm does not act in an environment; give steps instead");
}

TrainOptions read_train_options(const Config& root) {
  const Config train = root.section("train");
  auto [options, precision, device, threads] = read_fields(train, train_fields);
  if (train.has("frames") && train.has("steps")) train.fail("steps", "give steps or frames, and set the other to null");
  try {
    options.device = parse_device(device);
  } catch (const ConfigError& error) {
    train.fail("device", error.what());
  }
  const bool is_supervised = train.section("algorithm").get<std::string>("type", "supervised") == "supervised";
  const bool bfloat16_pays = is_supervised && (!options.device->is_cpu() || processor_has_bfloat16());
  options.bfloat16 = precision == "bfloat16" || (precision == "auto" && bfloat16_pays);
  for (const char* read_later : {"metrics", "algorithm"}) train.has(read_later);
  check_fields_read(ConfigAccess::node(train));
  options.optimizer = read_optimizer(root.section("optimizer"));
  try {
    check_options(options);
    if (!train.has("algorithm")) planned_steps(options, {});
  } catch (const OptionError& error) {
    error.rethrow_in(train);
  }
  return std::move(options);
}

int64_t read_threads(const Config& root) { return read_fields(root.section("train"), train_fields).threads; }

std::string options_yaml(const TrainOptions& options) {
  TrainSection section{options};
  ConfigNode train = FieldAccess::mapping("train", course_fields(section));
  std::erase_if(train.children, [&](const ConfigNode& field) { return field.name == "steps" && options.frames > 0; });
  return write_yaml({.sort = ConfigNode::Sort::Mapping, .children = {optimizer_node(options.optimizer), train}});
}

at::Device device_for(const TrainOptions& options, const TensorDictModule* model) {
  if (!options.device) {
    const std::vector<at::Tensor> weights = model != nullptr ? model->parameters() : std::vector<at::Tensor>();
    return weights.empty() ? at::kCPU : weights[0].device();
  }
  try {
    check_available(options.device->str(), *options.device);
  } catch (const TypeError& error) {
    throw OptionError("train", "device", error.what());
  }
  if (!options.device->is_cuda() || options.device->has_index() || options.ranks.size() == 1) return *options.device;
  return {at::kCUDA, static_cast<c10::DeviceIndex>(options.ranks.local_rank() % torch::cuda::device_count())};
}

}  // namespace detail

OptimizerOptions read_optimizer(const Config& section) {
  using namespace detail;
  auto [options, betas] = read_fields(section, optimizer_fields);
  for (const char* field : {"betas", "eps"}) {
    if (options.type == OptimizerType::Sgd && section.has(field))
      section.fail(field, "only AdamW has it; leave it out, or set it to null");
  }
  if (betas.size() != 2) section.fail("betas", "betas must be two numbers from 0 to less than 1");
  options.beta1 = betas[0];
  options.beta2 = betas[1];
  options.groups = read_groups(section);
  check_all_read(section);
  try {
    check_options(options);
  } catch (const OptionError& error) {
    error.rethrow_in(section);
  }
  return std::move(options);
}

}  // namespace tensordict
