#include <tensordict/core/support/dtype.h>
#include <tensordict/core/support/message.h>
#include <tensordict/core/support/raw_memory.h>
#include <tensordict/models/modules/fields.h>
#include <tensordict/models/modules/losses.h>

#include <cmath>
#include <limits>

namespace tensordict {
namespace {

using detail::fail;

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

/// `value` where `mask` is false, so that padding of any value has no effect on losses or gradients.
at::Tensor blank(const at::Tensor& x, const at::Tensor& mask, int value = 0) {
  return mask.defined() ? x.masked_fill(~spread_mask(mask, x), value) : x;
}

at::Tensor masked_error(const TensorDict& td, const Keys& keys, const at::Tensor& mask) {
  const at::Tensor prediction = widen(td.get(keys[0]));
  return blank(prediction - align(widen(td.get(keys[1])), prediction.sizes()), mask);
}

/// Elsewhere than on the CPU this would stall the device, which has a check of its own. So has a recording's `gather`.
void check_labels(const Key& key, const at::Tensor& labels, int64_t classes) {
  if (!labels.is_cpu() || detail::is_recording || labels.numel() == 0) return;
  const auto [least, most] = labels.aminmax();
  const int64_t worst = least.item<int64_t>() < 0 ? least.item<int64_t>() : most.item<int64_t>();
  if (worst < 0 || worst >= classes) {
    fail<IndexError>(detail::quote_key(key), " holds the label ", worst, ", but there are ", classes,
                     " classes; labels count from 0, so list a table's column of other labels in data.categories");
  }
}

Keys with_mask(Keys keys, const std::optional<Key>& mask) {
  if (mask) keys.push_back(*mask);
  return keys;
}

}  // namespace

MaskedLoss::MaskedLoss(Keys inputs, const LossOptions& options)
    : TensorDictModule(with_mask(std::move(inputs), options.mask), Keys{options.out_key}), options_(options) {}

void MaskedLoss::compute(TensorDict& td) {
  at::Tensor mask = options_.mask ? td.get(*options_.mask).to(at::kBool) : at::Tensor();
  const at::Tensor each = losses(td, mask);
  const auto by_row = [&](const at::Tensor& x) { return x.unsqueeze(-1).flatten(td.dim()); };
  td.set(options_.out_key,
         mask.defined() ? by_row(blank(each, mask)).sum(-1) / by_row(spread_mask(mask, each)).sum(-1).clamp_min(1)
                        : by_row(each).mean(-1));
}

at::Tensor MeanLoss::losses(const TensorDict& td, at::Tensor& /*mask*/) const { return widen(td.get(in_keys()[0])); }

ModulePtr MeanLoss::rebuild(Cloner& /*cloner*/) const { return std::make_shared<MeanLoss>(in_keys()[0], options()); }

at::Tensor MseLoss::losses(const TensorDict& td, at::Tensor& mask) const {
  return masked_error(td, in_keys(), mask).square();
}

ModulePtr MseLoss::rebuild(Cloner& /*cloner*/) const {
  return std::make_shared<MseLoss>(in_keys()[0], in_keys()[1], options());
}

at::Tensor MaeLoss::losses(const TensorDict& td, at::Tensor& mask) const {
  return masked_error(td, in_keys(), mask).abs();
}

ModulePtr MaeLoss::rebuild(Cloner& /*cloner*/) const {
  return std::make_shared<MaeLoss>(in_keys()[0], in_keys()[1], options());
}

Fields detail::cross_entropy_fields(CrossEntropyOptions& o) {
  return {Field("label_smoothing", o.label_smoothing, "The share of the target that is spread evenly over the classes.")
              .within(0, 1),
          Field("class_weights",
                "A factor for each class's terms, as a list; or `balanced`, under which each class of the training "
                "rows weighs as much in all. The mean is still over the positions.")};
}

CrossEntropyLoss::CrossEntropyLoss(const Key& logits, const Key& target, CrossEntropyOptions options)
    : MaskedLoss(Keys{logits, target}, {options.mask, options.out_key}), options_(std::move(options)) {
  check_fields("CrossEntropyLoss", detail::cross_entropy_fields(options_));
  const at::Tensor& weights = options_.class_weights;
  if (weights.defined() && (weights.dim() != 1 || !(weights.isfinite() & (weights >= 0)).all().item<bool>())) {
    fail<ConfigError>("CrossEntropyLoss: class_weights must hold a number of at least 0 for each class");
  }
}

at::Tensor CrossEntropyLoss::losses(const TensorDict& td, at::Tensor& mask) const {
  at::Tensor scores = widen(td.get(in_keys()[0]));  // [..., classes]
  const at::Tensor target = td.get(in_keys()[1]);
  at::Tensor allowed;
  if (mask.defined() && mask.dim() == scores.dim()) {
    allowed = spread_mask(mask, scores);
    mask = allowed.any(-1);
    scores = scores.masked_fill(~allowed, -std::numeric_limits<double>::infinity());
  }
  scores = blank(scores, mask);
  if (options_.normalize) scores = scores.log_softmax(-1);
  if (const at::Tensor& weights = options_.class_weights; weights.defined()) {
    if (weights.size(0) != scores.size(-1)) {
      fail<ShapeError>("there are ", weights.size(0), " class weights for ", scores.size(-1), " classes");
    }
    // A weight of 0 would turn a class that is ruled out into NaN.
    scores = at::where(scores.isneginf(), scores, scores * weights.detach().to(scores.options()));
  }

  at::Tensor result;
  if (target.is_floating_point()) {
    const at::Tensor weights = blank(align(target, scores.sizes()), allowed.defined() ? allowed : mask);
    result = -(weights * scores.masked_fill((weights == 0) & scores.isneginf(), 0)).sum(-1);
  } else {
    const at::Tensor labels = blank(align(target, scores.sizes().slice(0, scores.dim() - 1)).to(at::kLong), mask);
    check_labels(in_keys()[1], labels, scores.size(-1));
    result = -scores.gather(-1, labels.unsqueeze(-1)).squeeze(-1);
  }
  if (const double smoothing = options_.label_smoothing; smoothing > 0) {
    const at::Tensor uniform =
        allowed.defined() ? blank(scores, allowed).sum(-1) / allowed.sum(-1).clamp_min(1) : scores.mean(-1);
    result = (1 - smoothing) * result - smoothing * uniform;
  }
  return result;
}

ModulePtr CrossEntropyLoss::rebuild(Cloner& /*cloner*/) const {
  return std::make_shared<CrossEntropyLoss>(in_keys()[0], in_keys()[1], options_);
}

NllLoss::NllLoss(const Key& loc, const Key& scale, const Key& target, const ProbabilisticOptions& distribution,
                 const LossOptions& options)
    : MaskedLoss(Keys{loc, scale, target}, options),
      family_(std::make_shared<ProbabilisticModule>(Keys{"loc", "scale"}, Keys{"action"}, distribution)) {
  if (distribution.family == Family::Categorical) {
    fail<ConfigError>("NllLoss: for a categorical distribution, use CrossEntropyLoss");
  }
  if (distribution.family == Family::TanhNormal) set_bounds({distribution.low}, {distribution.high});
}

void NllLoss::set_bounds(std::vector<double> low, std::vector<double> high) {
  const auto in_order = [](double least, double most) { return std::isfinite(most - least) && least < most; };
  if (low.empty() || !std::ranges::equal(low, high, in_order)) {
    fail<ConfigError>("NllLoss: low must be below high, and both finite");
  }
  ProbabilisticOptions distribution{.family = family(), .low = low[0], .high = high[0]};
  middle_ = radius_ = at::Tensor();
  if (low.size() > 1) {
    distribution = {.family = family()};
    radius_ = (at::tensor(high, at::kDouble) - at::tensor(low, at::kDouble)) / 2;
    middle_ = at::tensor(low, at::kDouble) + radius_;
  }
  family_ = std::make_shared<ProbabilisticModule>(Keys{"loc", "scale"}, Keys{"action"}, distribution);
  low_ = std::move(low);
  high_ = std::move(high);
}

at::Tensor NllLoss::losses(const TensorDict& td, at::Tensor& mask) const {
  const at::Tensor loc = td.get(in_keys()[0]);
  at::Tensor scale = td.get(in_keys()[1]);
  if (mask.defined()) scale = blank(at::broadcast_tensors({loc, scale})[1], mask, 1);
  const TensorDict parameters({{"loc", blank(loc, mask)}, {"scale", scale}}, td.batch_size());
  at::Tensor target = blank(align(widen(td.get(in_keys()[2])), loc.sizes()), mask);
  const at::Tensor radius = radius_.defined() ? radius_.to(target.options()) : at::Tensor();
  if (radius.defined()) target = (target - middle_.to(target.options())) / radius;
  at::Tensor each = -family_->distribution(parameters)->log_prob(target);
  if (radius.defined()) each = each + radius.log();
  return each.dim() > td.dim() ? each.sum(-1) : each;
}

ModulePtr NllLoss::rebuild(Cloner& /*cloner*/) const {
  const auto copy = std::make_shared<NllLoss>(in_keys()[0], in_keys()[1], in_keys()[2], family_->options(), options());
  copy->set_bounds(low_, high_);
  return copy;
}

at::Tensor Accuracy::losses(const TensorDict& td, at::Tensor& /*mask*/) const {
  const at::Tensor given = td.get(in_keys()[0]);
  const at::Tensor label = td.get(in_keys()[1]);
  if (label.is_floating_point() || (given.is_floating_point() && (given.dim() == td.dim() || given.size(-1) < 2))) {
    fail<TypeError>("expected labels or scores of several classes, and then labels, but got ",
                    detail::dtype_name(given.scalar_type()), " ", given.sizes(), " and ",
                    detail::dtype_name(label.scalar_type()), " ", label.sizes());
  }
  const at::Tensor prediction = given.is_floating_point() ? given.argmax(-1) : given;
  return prediction.eq(align(label, prediction.sizes())).to(at::kFloat);
}

ModulePtr Accuracy::rebuild(Cloner& /*cloner*/) const {
  return std::make_shared<Accuracy>(in_keys()[0], in_keys()[1], options());
}

}  // namespace tensordict
