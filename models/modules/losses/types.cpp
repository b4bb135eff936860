// The registry's types for the losses.

#include <tensordict/core/support/message.h>
#include <tensordict/models/config/node.h>
#include <tensordict/models/config/pipeline/builder.h>
#include <tensordict/models/fitted.h>
#include <tensordict/models/modules/acting.h>
#include <tensordict/models/modules/builtin.h>
#include <tensordict/models/modules/fields.h>
#include <tensordict/models/modules/flat.h>
#include <tensordict/models/modules/losses.h>

namespace tensordict::detail {
namespace {

Key loss_key(const ModuleConfig& config) {
  return expect_keys(config, "out_keys", config.out_keys(), {1}, "[loss]")[0];
}

struct LossKeys {
  Keys in;
  LossOptions options;
};

/// The `count` keys that `form` shows, with or without a mask after them.
LossKeys masked_keys(const ModuleConfig& config, std::size_t count, const std::string& form) {
  const Keys in =
      expect_keys(config, "in_keys", config.in_keys(), {count, count + 1}, "[" + form + "] or [" + form + ", mask]");
  return {in, {in.size() > count ? std::optional(in.back()) : std::nullopt, loss_key(config)}};
}

template <class Loss>
ModulePtr build_comparison(const ModuleConfig& config) {
  const auto [in, options] = masked_keys(config, 2, "prediction, target");
  return std::make_shared<Loss>(in[0], in[1], options);
}

ModulePtr build_mean(const ModuleConfig& config) {
  const auto [in, options] = masked_keys(config, 1, "term");
  return std::make_shared<MeanLoss>(in[0], options);
}

/// Cross-entropy under which each class of the training rows weighs as much in all.
class BalancedCrossEntropy : public FittedModule {
 public:
  BalancedCrossEntropy(const Keys& in_keys, CrossEntropyOptions options, int64_t classes)
      : FittedModule(in_keys, Keys{options.out_key}),
        counts_(register_buffer("counts", at::zeros({classes}, at::kDouble))),
        weights_(register_buffer("class_weights", at::ones({classes}, at::kFloat))) {
    options.class_weights = weights_;
    loss_ = register_module("loss", std::make_shared<CrossEntropyLoss>(in_keys[0], in_keys[1], std::move(options)));
  }

  bool is_fitted() const override { return counts_.any().item<bool>(); }
  Keys observed_keys() const override { return {in_keys().begin() + 1, in_keys().end()}; }

  void observe(const TensorDict& batch) override {
    const int64_t classes = counts_.size(0);
    at::Tensor target = batch.get(in_keys()[1]);
    if (in_keys().size() > 2) {
      const at::Tensor mask = batch.get(in_keys()[2]).to(at::kBool);
      // A mask of the allowed classes leaves out no label.
      if (mask.numel() <= target.numel() && !(target.is_floating_point() && mask.dim() == target.dim())) {
        target = target.index({mask});
      }
    }
    if (target.is_floating_point()) {
      counts_ += target.reshape({-1, classes}).nansum(0);
    } else {
      const at::Tensor labels = target.to(at::kLong);
      counts_ += labels.index({(labels >= 0) & (labels < classes)}).bincount({}, classes);
    }
    weights_.copy_(at::where(counts_ > 0, counts_.sum() / (counts_ * (counts_ > 0).sum()), 1));
  }

 private:
  void transform(TensorDict& td) override { loss_->forward(td); }

  at::Tensor counts_;
  at::Tensor weights_;
  ModulePtr loss_;
};

ModulePtr build_cross_entropy(const ModuleConfig& config, bool normalize) {
  const auto [in, options] = masked_keys(config, 2, normalize ? "logits, target" : "log_probs, target");
  expect_floating(config, 0);
  const std::vector<int64_t>& shape = config.input_shape(0);
  if (shape.empty()) config.fail("in_keys", quote_key(in[0]) + " has no dimension for the classes");
  if (config.input(1).classes > shape.back()) {
    config.fail("in_keys", c10::str(quote_key(in[1]), " has ", config.input(1).classes, " classes, but ",
                                    quote_key(in[0]), " scores only ", shape.back(),
                                    "; correct a misspelled label, or widen the scores. Labels that are numbers count "
                                    "from 0, unless a table's column is listed in data.categories"));
  }
  if (at::isFloatingType(config.input(1).dtype) && config.input(1).shape.size() < shape.size() && shape.back() > 1) {
    config.fail("in_keys", quote_key(in[1]) +
                               " holds neither whole numbers nor a probability for each class; list a table's column "
                               "of labels in data.categories, or cast them");
  }
  CrossEntropyOptions all{options.mask, options.out_key, 0, normalize};
  if (normalize) read_fields(config, cross_entropy_fields(all));
  if (normalize && config.has("class_weights")) {
    const Config field = config.child("class_weights");
    if (ConfigAccess::node(field).text == "balanced")
      return make_cloneable<BalancedCrossEntropy>(in, all, shape.back());
    const bool is_list = ConfigAccess::node(field).sort == ConfigNode::Sort::List;
    const auto weights = is_list ? field.as<std::vector<double>>() : std::vector<double>();
    if (std::ssize(weights) != shape.back() || std::ranges::any_of(weights, [](double one) { return one < 0; })) {
      field.fail(
          c10::str("expected balanced, or a list of ", shape.back(), " weights of at least 0, one for each class"));
    }
    all.class_weights = at::tensor(weights, at::kDouble);
  }
  return std::make_shared<CrossEntropyLoss>(in[0], in[1], all);
}

/// How the modules that have been built draw from `key`, if they do.
std::optional<Acting> acting_on(const ModuleConfig& config, const Key& key) {
  std::vector<ModulePtr> steps;
  for (const BuiltStep& step : Builder::of(config).steps()) {
    if (step.depth == 0 && step.module) std::ranges::move(flat_steps(step.module), std::back_inserter(steps));
  }
  return find_acting(steps, key);
}

/// The negative log-likelihood of several choices. The mask says which rows count or, in the shape of the logits, which
/// choices are allowed.
class ChoicesNll final : public MaskedLoss {
 public:
  ChoicesNll(const Key& logits, const Key& target, std::vector<int64_t> sizes, const LossOptions& options)
      : MaskedLoss(Keys{logits, target}, options), sizes_(std::move(sizes)) {}
  bool pure() const override { return true; }

 private:
  at::Tensor losses(const TensorDict& td, at::Tensor& mask) const override {
    at::Tensor logits = td.get(in_keys()[0]);
    at::Tensor target = td.get(in_keys()[1]);
    const bool allows = mask.defined() && mask.sizes() == logits.sizes();
    const at::Tensor allowed = allows ? std::exchange(mask, {}) : at::Tensor();
    if (mask.defined()) {
      const at::Tensor counts = mask.dim() < logits.dim() ? mask.unsqueeze(-1) : mask;
      logits = at::where(counts, logits, 0);
      target = at::where(counts, target, 0);
    }
    return -MultiCategorical(logits, sizes_, allowed).log_prob(target);
  }

  std::vector<int64_t> sizes_;
};

Fields nll_fields(Family& family) {
  return {Field("distribution", family, "")
              .choices("categorical normal tanh_normal")
              .otherwise("that of the actor that draws from the first in key; else `categorical`"),
          Field("low",
                "A bound of a `tanh_normal`: one number, or one for each element. A target beyond it counts as on it.")
              .otherwise("that actor's; else `-1`"),
          Field("high", "Likewise.").otherwise("that actor's; else `1`")};
}

ModulePtr build_nll(const ModuleConfig& config) {
  const Keys keys = config.in_keys();
  const std::optional<Acting> found = keys.empty() ? std::nullopt : acting_on(config, keys[0]);
  const Acting actor = found.value_or(Acting{Family::Categorical});
  const Family family = read_fields(config, nll_fields, actor.family);
  if (family == Family::Categorical) {
    if (actor.family != family) {
      config.fail("distribution", c10::str("the actor draws from a ", family_name(actor.family), "; leave it out"));
    }
    if (!actor.several.empty()) {
      const auto [in, options] = masked_keys(config, 2, "logits, target");
      return make_cloneable<ChoicesNll>(in[0], in[1], actor.several, options);
    }
    // What an actor draws from are logits.
    return build_cross_entropy(config, /*normalize=*/found.has_value());
  }
  const auto [in, options] = masked_keys(config, 3, "loc, scale, target");
  const auto loss = std::make_shared<NllLoss>(in[0], in[1], in[2], ProbabilisticOptions{.family = family}, options);
  if (family == Family::Normal) return loss;
  std::vector<double> low = get_numbers(config, "low", actor.low);
  std::vector<double> high = get_numbers(config, "high", actor.high);
  if (low.size() == 1 && !high.empty()) low.resize(high.size(), low[0]);
  if (high.size() == 1 && !low.empty()) high.resize(low.size(), high[0]);
  try {
    loss->set_bounds(low, high);
  } catch (const ConfigError&) {
    config.fail("low", "low must be below high, and both finite");
  }
  return loss;
}

ModulePtr build_weighted_sum(const ModuleConfig& config) {
  std::vector<WeightedSumLoss::Term> terms;
  std::vector<std::string> names;
  for (const Config& term : config.child("terms").elements()) {
    const auto weight = term.get<double>("weight", 1.0);
    const ModulePtr loss = config.build(term);
    names.push_back(unused_name(logged_name(term, *loss), names));
    terms.push_back({names.back(), loss, weight});
  }
  if (terms.empty()) config.fail("terms", "terms must list at least one loss");
  return std::make_shared<WeightedSumLoss>(terms, loss_key(config));
}

}  // namespace

void register_losses(Registry& registry) {
  registry.add_loss(
      "cross_entropy", [](const ModuleConfig& config) { return build_cross_entropy(config, true); },
      {"`in_keys` is `[logits, target]`, with the classes in the last dimension. An integer target holds labels, and a "
       "floating-point one probabilities. A mask in the shape of the logits tells which classes are allowed.",
       cross_entropy_fields,
       R"(inputs: {obs: {shape: [4]}, label: {shape: [], classes: 3}}
model: {type: linear, in_keys: [obs], out_keys: [logits], out_features: 3}
loss: {type: cross_entropy, in_keys: [logits, label]})"});
  const TypeInfo errors{"The mean squared error, and the mean absolute one. `in_keys` is `[prediction, target]`.",
                        {},
                        R"(inputs: {obs: {shape: [4]}, return: {shape: []}}
model: {type: value_head, in_keys: [obs]}
loss: {type: mse, in_keys: [value, return]})"};
  registry.add_loss("mse", build_comparison<MseLoss>, errors).add_loss("mae", build_comparison<MaeLoss>, errors);
  registry.add_loss("mean", build_mean,
                    {"The mean of an entry, which makes a loss of any term that the model computes itself. `in_keys` "
                     "is `[term]`. For a term from each copy of a `repeat`, add them up as they come.",
                     {},
                     R"(inputs: {hidden: {shape: [8]}}
model:
  type: sequential
  modules:
    - {type: softplus, in_keys: [hidden], out_keys: [total]}
    - type: sequential
      repeat: 3
      modules:
        - {type: linear, in_keys: [hidden], out_features: 8}
        - {type: softplus, in_keys: [hidden], out_keys: [activity]}
        - {type: add, in_keys: [total, activity], out_keys: [total]}
loss: {type: mean, in_keys: [total]})"});
  registry.add_loss("accuracy", build_comparison<Accuracy>,
                    {"For `train.metrics`, since it has no gradient: the share of positions that are right. `in_keys` "
                     "is `[prediction, label]`, and a prediction is labels, or scores over the last dimension."});
  registry.add_loss("nll", build_nll,
                    {"The negative log-likelihood. For `categorical`, `in_keys` is `[log_probs, target]`, as in "
                     "`cross_entropy` but normalised already, unless they are an actor's logits. Otherwise it is "
                     "`[loc, scale, target]`, and the last dimension is summed.",
                     nll_fields,
                     R"(inputs: {obs: {shape: [4]}, recorded: {shape: [2]}}
model: {type: continuous_actor, in_keys: [obs], actions: 2}
loss: {type: nll, in_keys: [loc, scale, recorded]})"});
  registry.add_loss(
      "weighted_sum", build_weighted_sum,
      {"A sum of losses, whose in keys follow from theirs.",
       {Field("terms", "A list of losses, each of which may have a `weight` (1 unless given).").required()},
       R"(inputs: {obs: {shape: [4]}, near: {shape: [2]}, far: {shape: [2]}}
model: {type: linear, in_keys: [obs], out_keys: [guess], out_features: 2}
loss:
  type: weighted_sum
  terms:
    - {type: mse, in_keys: [guess, near]}
    - {type: mse, in_keys: [guess, far], weight: 0.1})"});
}

}  // namespace tensordict::detail
