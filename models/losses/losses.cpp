// Each loss writes one number for each row of the batch: its mean over the row's positions.

#include <tensordict/core/support/message.h>
#include <tensordict/models/builtin.h>
#include <tensordict/models/layers/fields.h>
#include <tensordict/models/policies/family.h>
#include <tensordict/nn/sequential.h>
#include <tensordict/nn/support/module_access.h>

#include <limits>

namespace tensordict::detail {
namespace {

at::Tensor widen(const at::Tensor& x) { return x.scalar_type() == at::kDouble ? x : x.to(at::kFloat); }

/// `mask`, which covers the leading dimensions of `x`, in the shape of `x`.
at::Tensor spread_mask(at::Tensor mask, const at::Tensor& x) {
  if (mask.dim() > x.dim() || mask.sizes() != x.sizes().slice(0, mask.dim())) {
    fail<ShapeError>("the mask has shape ", mask.sizes(), ", which is not the start of ", x.sizes());
  }
  while (mask.dim() < x.dim()) mask = mask.unsqueeze(-1);
  return mask.expand_as(x);
}

/// `target` in the shape `shape`, from which it may differ by a last dimension of 1. Broadcasting would hide mistakes.
at::Tensor align(const at::Tensor& target, at::IntArrayRef shape) {
  if (target.sizes() == shape) return target;
  if (target.unsqueeze(-1).sizes() == shape) return target.unsqueeze(-1);
  if (target.squeeze(-1).sizes() == shape) return target.squeeze(-1);
  fail<ShapeError>("the target has shape ", target.sizes(), ", expected ", shape);
}

/// Zero where `mask` is false, so that padding of any value has no effect on losses or gradients.
at::Tensor blank(const at::Tensor& x, const at::Tensor& mask) {
  return mask.defined() ? x.masked_fill(~spread_mask(mask, x), 0) : x;
}

/// The base of losses whose in keys are `inputs` tensors, and perhaps a mask.
class MaskedLoss : public TensorDictModule {
 protected:
  MaskedLoss(Keys in_keys, Keys out_keys, std::size_t inputs)
      : TensorDictModule(std::move(in_keys), std::move(out_keys)), inputs_(inputs) {}

  at::Tensor get_mask(const TensorDict& td) const {
    return in_keys().size() > inputs_ ? td.get(in_keys().back()).to(at::kBool) : at::Tensor();
  }

  /// Writes each row's mean over the positions where `mask` is true; 0 if there are none.
  void write_mean(TensorDict& td, const at::Tensor& losses, const at::Tensor& mask) const {
    const auto by_row = [&](const at::Tensor& x) { return x.unsqueeze(-1).flatten(td.dim()); };
    td.set(out_keys()[0],
           mask.defined() ? by_row(blank(losses, mask)).sum(-1) / by_row(spread_mask(mask, losses)).sum(-1).clamp_min(1)
                          : by_row(losses).mean(-1));
  }

 private:
  std::size_t inputs_;
};

class CrossEntropy : public MaskedLoss {
 public:
  /// Without `normalize`, the scores are log-probabilities already.
  CrossEntropy(Keys in_keys, Keys out_keys, bool normalize, double smoothing)
      : MaskedLoss(std::move(in_keys), std::move(out_keys), 2), normalize_(normalize), smoothing_(smoothing) {}

 private:
  void compute(TensorDict& td) override {
    at::Tensor scores = widen(td.get(in_keys()[0]));  // [..., classes]
    const at::Tensor target = td.get(in_keys()[1]);
    at::Tensor mask = get_mask(td);
    at::Tensor allowed;
    if (mask.defined() && mask.dim() == scores.dim()) {
      allowed = spread_mask(mask, scores);
      mask = allowed.any(-1);
      scores = scores.masked_fill(~allowed, -std::numeric_limits<double>::infinity());
    }
    scores = blank(scores, mask);
    if (normalize_) scores = scores.log_softmax(-1);

    at::Tensor losses;
    if (target.is_floating_point()) {
      const at::Tensor weights = blank(align(target, scores.sizes()), allowed.defined() ? allowed : mask);
      losses = -(weights * scores.masked_fill((weights == 0) & scores.isneginf(), 0)).sum(-1);
    } else {
      const at::Tensor labels = blank(align(target, scores.sizes().slice(0, scores.dim() - 1)).to(at::kLong), mask);
      check_labels(labels, scores.size(-1));
      losses = -scores.gather(-1, labels.unsqueeze(-1)).squeeze(-1);
    }
    if (smoothing_ > 0) {
      const at::Tensor uniform =
          allowed.defined() ? blank(scores, allowed).sum(-1) / allowed.sum(-1).clamp_min(1) : scores.mean(-1);
      losses = (1 - smoothing_) * losses - smoothing_ * uniform;
    }
    write_mean(td, losses, mask);
  }

  /// Elsewhere than on the CPU this would stall the device, which has a check of its own.
  void check_labels(const at::Tensor& labels, int64_t classes) const {
    if (!labels.is_cpu() || labels.numel() == 0) return;
    const auto [least, most] = labels.aminmax();
    const int64_t worst = least.item<int64_t>() < 0 ? least.item<int64_t>() : most.item<int64_t>();
    if (worst < 0 || worst >= classes) {
      fail<IndexError>(quote_key(in_keys()[1]), " holds the label ", worst, ", but there are ", classes, " classes");
    }
  }

  bool normalize_;
  double smoothing_;
};

class MeanSquaredError : public MaskedLoss {
 public:
  MeanSquaredError(Keys in_keys, Keys out_keys) : MaskedLoss(std::move(in_keys), std::move(out_keys), 2) {}

 private:
  void compute(TensorDict& td) override {
    const at::Tensor prediction = widen(td.get(in_keys()[0]));
    const at::Tensor mask = get_mask(td);
    write_mean(td, blank(prediction - align(widen(td.get(in_keys()[1])), prediction.sizes()), mask).square(), mask);
  }
};

/// Of a target under the distribution that a location and a scale describe.
class NegativeLogLikelihood : public MaskedLoss {
 public:
  NegativeLogLikelihood(const Keys& in_keys, Keys out_keys, const ProbabilisticOptions& options)
      : MaskedLoss(in_keys, std::move(out_keys), 3), family_(Keys{in_keys[0], in_keys[1]}, Keys{"action"}, options) {}

 private:
  void compute(TensorDict& td) override {
    const at::Tensor mask = get_mask(td);
    const at::Tensor target = blank(align(widen(td.get(in_keys()[2])), td.get(in_keys()[0]).sizes()), mask);
    const at::Tensor losses = -family_.distribution(td)->log_prob(target);
    write_mean(td, losses.dim() > td.dim() ? losses.sum(-1) : losses, mask);
  }

  ProbabilisticModule family_;
};

class WeightedSum : public TensorDictModule {
 public:
  WeightedSum(const std::shared_ptr<SequentialTensorDict>& terms, std::vector<double> weights, Keys out_keys)
      : TensorDictModule(terms->in_keys(), std::move(out_keys), terms->optional_keys()),
        terms_(register_module("terms", terms)),
        weights_(std::move(weights)) {}

 private:
  void compute(TensorDict& td) override {
    TensorDict scratch = td.copy();
    at::Tensor total;
    for (std::size_t i = 0; i < weights_.size(); ++i) {
      const SequentialTensorDict::Step& term = terms_->steps()[i];
      ModuleAccess::run(*term.module, scratch, &term.name);
      const at::Tensor part = weights_[i] * scratch.get(term.module->out_keys().at(0));
      total = total.defined() ? total + part : part;
    }
    td.set(out_keys()[0], total);
  }

  std::shared_ptr<SequentialTensorDict> terms_;
  std::vector<double> weights_;
};

Keys loss_key(const ModuleConfig& config) { return expect_keys(config, "out_keys", config.out_keys(), {1}, "[loss]"); }

/// The keys that `form` shows, with or without a mask after them.
Keys masked_keys(const ModuleConfig& config, std::size_t count, const std::string& form) {
  return expect_keys(config, "in_keys", config.in_keys(), {count, count + 1}, "[" + form + "] or [" + form + ", mask]");
}

ModulePtr build_cross_entropy(const ModuleConfig& config, bool normalize) {
  const Keys in = masked_keys(config, 2, normalize ? "logits, target" : "log_probs, target");
  expect_floating(config, 0);
  const std::vector<int64_t>& shape = config.input_shape(0);
  if (shape.empty()) config.fail("in_keys", quote_key(in[0]) + " has no dimension for the classes");
  if (config.input(1).classes > shape.back()) {
    config.fail("in_keys", c10::str(quote_key(in[1]), " has ", config.input(1).classes, " classes, but ",
                                    quote_key(in[0]), " scores only ", shape.back()));
  }
  const double smoothing = normalize ? config.get_within("label_smoothing", 0, 0, 1) : 0.0;
  return make_cloneable<CrossEntropy>(in, loss_key(config), normalize, smoothing);
}

ModulePtr build_nll(const ModuleConfig& config) {
  const std::string family = config.get_choice("distribution", {"categorical", "normal", "tanh_normal"});
  if (family == "categorical") return build_cross_entropy(config, /*normalize=*/false);
  return make_cloneable<NegativeLogLikelihood>(masked_keys(config, 3, "loc, scale, target"), loss_key(config),
                                               get_family(config, family));
}

ModulePtr build_weighted_sum(const ModuleConfig& config) {
  std::vector<SequentialTensorDict::Step> terms;
  std::vector<double> weights;
  for (const Config& term : config.child("terms").elements()) {
    weights.push_back(term.get<double>("weight", 1.0));
    terms.emplace_back(config.build(term));
  }
  if (terms.empty()) config.fail("terms", "terms must list at least one loss");
  return make_cloneable<WeightedSum>(std::make_shared<SequentialTensorDict>(std::move(terms)), std::move(weights),
                                     loss_key(config));
}

}  // namespace

void register_losses(Registry& registry) {
  registry.add_loss("cross_entropy",
                    [](const ModuleConfig& config) { return build_cross_entropy(config, /*normalize=*/true); });
  registry.add_loss("mse", [](const ModuleConfig& config) {
    return make_cloneable<MeanSquaredError>(masked_keys(config, 2, "prediction, target"), loss_key(config));
  });
  registry.add_loss("nll", build_nll);
  registry.add_loss("weighted_sum", build_weighted_sum);
}

}  // namespace tensordict::detail
