#include <tensordict/core/support/device.h>
#include <tensordict/models/config/document.h>
#include <tensordict/models/config/node.h>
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

// In the order of the enumerators.
const std::vector<std::string> kOptimizerTypes{"adamw", "sgd", "muon"};
const std::vector<std::string> kSchedules{"cosine", "linear", "constant"};

template <class T>
std::optional<T> get_optional(const Config& config, const std::string& field) {
  return config.has(field) ? std::optional(config.get<T>(field)) : std::nullopt;
}

std::vector<ParameterGroup> read_groups(const Config& optimizer) {
  if (!optimizer.has("groups")) return {};
  const Config section = optimizer.child("groups");
  if (ConfigAccess::node(section).sort != ConfigNode::Sort::Mapping) {
    section.fail("expected patterns with their settings, such as {trunk: {frozen: true}, \"*.bias\": {lr: 0.01}}");
  }
  std::vector<ParameterGroup> groups;
  for (const std::string& pattern : section.fields()) {
    if (!section.has(pattern)) continue;
    const Config group = section.section(pattern);
    groups.push_back({pattern, get_optional<double>(group, "lr"), get_optional<double>(group, "weight_decay"),
                      group.get<bool>("frozen", false)});
    if (group.has("type")) groups.back().type = get_enum<OptimizerType>(group, "type", kOptimizerTypes);
  }
  return groups;
}

/// Builds a mapping, leaving out what is not set.
struct Written {
  ConfigNode node;

  explicit Written(std::string name) : node{.sort = ConfigNode::Sort::Mapping, .name = std::move(name)} {}
  Written& add(const char* name, std::string text) {
    node.children.push_back({.sort = ConfigNode::Sort::Scalar, .text = std::move(text), .name = name});
    return *this;
  }
  Written& count(const char* name, int64_t value) { return add(name, std::to_string(value)); }
  Written& number(const char* name, std::optional<double> value) {
    return value ? add(name, spell_number(*value)) : *this;
  }
  Written& flag(const char* name, std::optional<bool> value) {
    return value ? add(name, *value ? "true" : "false") : *this;
  }
  Written& add(const Written& inner) {
    if (!inner.node.children.empty()) node.children.push_back(inner.node);
    return *this;
  }
};

const std::string& name_of(OptimizerType type) { return kOptimizerTypes.at(static_cast<std::size_t>(type)); }

Written optimizer_fields(const OptimizerOptions& options) {
  Written fields("optimizer");
  fields.add("type", name_of(options.type))
      .number("lr", options.lr)
      .add("schedule", kSchedules.at(static_cast<std::size_t>(options.schedule)))
      .number("final_lr", options.final_lr)
      .count("warmup_steps", options.warmup_steps)
      .number("weight_decay", options.weight_decay)
      .number("clip", options.clip);
  if (options.type != OptimizerType::AdamW) {
    fields.number("momentum", momentum_of(options)).flag("nesterov", is_nesterov(options));
  }
  fields.number("adamw_lr", options.adamw_lr);
  if (options.type != OptimizerType::Sgd) {
    Written betas("betas");
    betas.number("", options.beta1).number("", options.beta2).node.sort = ConfigNode::Sort::List;
    fields.add(betas).number("eps", options.eps);
  }
  Written groups("groups");
  for (const ParameterGroup& group : options.groups) {
    Written own(group.pattern);
    own.number("lr", group.lr).number("weight_decay", group.weight_decay).flag("frozen", group.frozen);
    groups.add(group.type ? own.add("type", name_of(*group.type)) : own);
  }
  return fields.add(groups);
}

}  // namespace

void Ranges::count(const char* field, int64_t value, int64_t least) const {
  if (value < least) throw OptionError(section, field, c10::str("must be at least ", least, ", got ", value));
}

void Ranges::within(const char* field, double value, double least, double most, const std::string& whose) const {
  if (value >= least && value <= most) return;
  throw OptionError(
      section, field,
      whose + "must be from " + spell_number(least) + " to " + spell_number(most) + ", got " + spell_number(value));
}

void Ranges::positive(const char* field, std::optional<double> value, const std::string& whose) const {
  constexpr double kLargest = std::numeric_limits<float>::max();
  if (!value) return;
  if (*value < 0) throw OptionError(section, field, whose + "must be at least 0, got " + spell_number(*value));
  within(field, *value, 0, kLargest, whose);
}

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
  const bool is_muon = options.type == OptimizerType::Muon;
  const Ranges check{"optimizer"};
  check.positive("lr", options.lr);
  check.positive("final_lr", options.final_lr);
  check.count("warmup_steps", options.warmup_steps, 0);
  check.positive("weight_decay", options.weight_decay);
  check.positive("clip", options.clip);
  if (!(options.beta1 >= 0 && options.beta1 < 1 && options.beta2 >= 0 && options.beta2 < 1)) {
    throw OptionError("optimizer", "betas", "betas must be two numbers from 0 to less than 1");
  }
  check.within("eps", options.eps, 1e-30, 1);
  check.within("momentum", momentum_of(options), 0, 1);
  if (momentum_of(options) > 0 && options.type == OptimizerType::AdamW) {
    throw OptionError("optimizer", "momentum",
                      "only the types sgd and muon have it; AdamW's is the first of its betas");
  }
  if (is_muon && momentum_of(options) == 1) {
    throw OptionError("optimizer", "momentum", "must be below 1, or Muon never sees a gradient");
  }
  check.positive("adamw_lr", options.adamw_lr);
  if (options.adamw_lr && !is_muon) throw OptionError("optimizer", "adamw_lr", "only the type muon has it; use lr");
  if (is_nesterov(options) && momentum_of(options) == 0)
    throw OptionError("optimizer", "nesterov", "needs a momentum above 0");
  if (options.final_lr && options.schedule == OptimizerOptions::Schedule::Constant) {
    throw OptionError("optimizer", "final_lr", "a constant schedule has none; leave it out, or set it to null");
  }
  for (const ParameterGroup& group : options.groups) {
    check.positive("groups", group.lr, "the lr of " + quote(group.pattern) + " ");
    check.positive("groups", group.weight_decay, "the weight_decay of " + quote(group.pattern) + " ");
    if (group.type && (!is_muon || group.type == OptimizerType::Sgd || group.frozen)) {
      throw OptionError(
          "optimizer", "groups",
          quote(group.pattern) + " has a type, but only under muon may a trained group choose adamw or muon");
    }
    if (group.frozen && (group.lr || group.weight_decay)) {
      throw OptionError("optimizer", "groups", quote(group.pattern) + " is frozen, so it has no lr or weight_decay");
    }
  }
}

void check_options(const TrainOptions& options) {
  constexpr int64_t kMostRows = 1 << 24;
  const Ranges check{"train"};
  check.count("steps", options.steps, 1);
  check.count("frames", options.frames, 0);
  check.count("batch_size", options.batch_size, 1);
  check.count("accumulate", options.accumulate, 1);
  if (options.batch_size > kMostRows / options.accumulate) {
    throw OptionError("train", options.batch_size > kMostRows ? "batch_size" : "accumulate",
                      c10::str("the batches of a step have at most ", kMostRows, " rows"));
  }
  check.count("eval_every", options.eval_every, 0);
  check.count("checkpoint_every", options.checkpoint_every, 0);
  check.positive("checkpoint_seconds", options.checkpoint_seconds);
  check.count("patience", options.patience, 0);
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
  TrainOptions options;
  for (const auto& [field, value] : {std::pair{"steps", &options.steps},
                                     {"batch_size", &options.batch_size},
                                     {"accumulate", &options.accumulate},
                                     {"seed", &options.seed},
                                     {"eval_every", &options.eval_every},
                                     {"checkpoint_every", &options.checkpoint_every},
                                     {"patience", &options.patience}}) {
    *value = train.get<int64_t>(field, *value);
  }
  options.frames = train.get_count("frames", 0);
  if (train.has("frames") && train.has("steps")) train.fail("steps", "give steps or frames, and set the other to null");
  const auto device = train.get<std::string>("device", "cpu");
  try {
    options.device = parse_device(device);
  } catch (const ConfigError& error) {
    train.fail("device", error.what());
  }
  const std::string precision = train.get_choice("precision", {"float32", "bfloat16", "auto"});
  const bool is_supervised = train.section("algorithm").get<std::string>("type", "supervised") == "supervised";
  const bool bfloat16_pays = is_supervised && (!options.device->is_cpu() || processor_has_bfloat16());
  options.bfloat16 = precision == "bfloat16" || (precision == "auto" && bfloat16_pays);
  options.accelerate = train.get<bool>("accelerate", options.accelerate);
  options.checkpoint_seconds = train.get<double>("checkpoint_seconds", options.checkpoint_seconds);
  options.keep_best = train.get<bool>("keep_best", options.keep_best);
  options.monitor = train.get<std::string>("monitor", options.monitor);
  options.maximize = get_optional<bool>(train, "maximize");
  options.tensorboard = train.get<bool>("tensorboard", options.tensorboard);
  options.init = train.get<std::filesystem::path>("init", {});
  for (const char* read_later : {"threads", "metrics", "algorithm"}) train.has(read_later);
  check_fields_read(ConfigAccess::node(train));
  options.optimizer = read_optimizer(root.section("optimizer"));
  try {
    check_options(options);
    if (!train.has("algorithm")) planned_steps(options, {});
  } catch (const OptionError& error) {
    error.rethrow_in(train);
  }
  return options;
}

int64_t read_threads(const Config& root) {
  constexpr int64_t kMostThreads = 1024;
  const Config train = root.section("train");
  const int64_t threads = train.get_count("threads", 0, 0);
  if (threads > kMostThreads) train.fail("threads", c10::str("at most ", kMostThreads, " threads are allowed"));
  return threads;
}

std::string options_yaml(const TrainOptions& options) {
  Written train("train");
  (options.frames > 0 ? train.count("frames", options.frames) : train.count("steps", options.steps))
      .count("batch_size", options.batch_size)
      .count("accumulate", options.accumulate)
      .count("seed", options.seed)
      .add("precision", options.bfloat16 ? "bfloat16" : "float32")
      .count("eval_every", options.eval_every)
      .count("checkpoint_every", options.checkpoint_every)
      .count("patience", options.patience)
      .flag("keep_best", options.keep_best)
      .add("monitor", options.monitor)
      .flag("maximize", options.maximize);
  return write_yaml(Written("").add(optimizer_fields(options.optimizer)).add(train).node);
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
  OptimizerOptions options{.type = get_enum<OptimizerOptions::Type>(section, "type", kOptimizerTypes)};
  options.lr = section.get<double>("lr", options.lr);
  options.schedule = get_enum<OptimizerOptions::Schedule>(section, "schedule", kSchedules);
  options.final_lr = get_optional<double>(section, "final_lr");
  options.warmup_steps = section.get<int64_t>("warmup_steps", options.warmup_steps);
  options.weight_decay = get_optional<double>(section, "weight_decay");
  options.clip = section.get<double>("clip", options.clip);
  options.momentum = get_optional<double>(section, "momentum");
  options.nesterov = get_optional<bool>(section, "nesterov");
  options.adamw_lr = get_optional<double>(section, "adamw_lr");
  if (options.type == OptimizerOptions::Type::Sgd) {
    for (const char* field : {"betas", "eps"}) {
      if (section.has(field)) section.fail(field, "only AdamW has it; leave it out, or set it to null");
    }
  } else {
    const auto betas = section.get<std::vector<double>>("betas", {options.beta1, options.beta2});
    if (betas.size() != 2) section.fail("betas", "betas must be two numbers from 0 to less than 1");
    options.beta1 = betas[0];
    options.beta2 = betas[1];
    options.eps = section.get<double>("eps", options.eps);
  }
  options.groups = read_groups(section);
  check_all_read(section);
  try {
    check_options(options);
  } catch (const OptionError& error) {
    error.rethrow_in(section);
  }
  return options;
}

}  // namespace tensordict
