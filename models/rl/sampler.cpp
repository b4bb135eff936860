#include <tensordict/core/support/message.h>
#include <tensordict/models/rl/leaf_rules.h>
#include <tensordict/models/rl/sampler.h>

#include <ATen/Functions.h>

#include <cmath>
#include <limits>

at::Tensor tensordict::detail::masked(at::Tensor logits, const TensorDict& td, const Keys& masks) {
  for (const Key& mask : masks) logits = at::where(td.get(mask), logits, -INFINITY);
  return logits;
}

namespace tensordict::rl::internal {
namespace {

using detail::fail;

/// Of an entry that no policy has.
Key own_key(const ActionLeaf& leaf, const char* name) { return leaf.under({"collector", name}); }

Keys written_by(const ProbabilisticModule& module, const Sampler::Options& options) {
  Keys keys = module.out_keys();
  keys.erase(keys.begin() + (options.writes_log_prob ? 2 : 1), keys.end());
  keys.push_back(own_key(options.leaf, "first"));
  if (module.options().family != Family::Categorical)
    keys.insert(keys.end(), {own_key(options.leaf, "scale"), options.leaf.under("raw_action")});
  return keys;
}

at::Tensor as_checked(const at::Tensor& values) { return values.to(at::kFloat).contiguous(); }

}  // namespace

void check_several(const ProbabilisticOptions& distribution, const ActionLeaf& leaf) {
  if (distribution.several == leaf.space.several) return;
  const auto describe = [](at::IntArrayRef sizes) {
    return sizes.empty() ? "one choice" : c10::str("choices among ", sizes);
  };
  fail<ConfigError>("the policy's ", detail::quote_key(leaf.key), " is ", describe(distribution.several),
                    ", but the environment takes ", describe(leaf.space.several));
}

Key Sampler::own(const char* name) const { return own_key(options_.leaf, name); }

Sampler::Sampler(const ProbabilisticModule& module, const std::vector<Column>& inputs, const Options& options)
    : TensorDictModule(module.in_keys(), written_by(module, options),
                       {own_key(options.leaf, "noise"), own_key(options.leaf, "legal"),
                        own_key(options.leaf, "is_taken"), own_key(options.leaf, "taken")}),
      distribution_(module.options()),
      options_(options),
      tanh_(detail::acting_of(module, options.bounds)) {
  if (options.acts) check_several(distribution_, options.leaf);
  const Column* legal = options.acts ? find_column(inputs, options.leaf.under("legal")) : nullptr;
  // Under a key of its own, since the policy may overwrite the environment's.
  if (legal != nullptr) legal_.emplace(own("legal"), legal->tensor);
}

void Sampler::connect(std::vector<Column>& inputs, const std::vector<Column>& outputs) {
  for (const char* name : {"first", "scale"}) {
    if (const Column* column = find_column(outputs, own(name))) checked_.push_back(*column);
  }
  if (options_.samples) noise_.emplace(own("noise"), at::empty_like(checked_[0].tensor));
  for (const std::optional<Column>& column : {noise_, legal_}) {
    if (column) inputs.push_back(*column);
  }
}

bool Sampler::connect_taken(std::vector<Column>& inputs) {
  if (taken_) return false;
  inputs.push_back(is_taken_.emplace(own("is_taken"), checked_[0].rows, Spec{.dtype = at::kBool}));
  inputs.push_back(taken_.emplace(own("taken"), checked_[0].rows, options_.leaf.space.spec()));
  return true;
}

at::Tensor Sampler::or_taken(const TensorDict& td, const at::Tensor& pick) const {
  const at::Tensor taken = td.get(own("taken"), {});
  if (!taken.defined()) return pick;
  const at::Tensor is_taken = td.get(own("is_taken"));
  return at::where(pick.dim() > 1 ? is_taken.unsqueeze(1) : is_taken, taken, pick);
}

void Sampler::choose(TensorDict& td) const {
  const at::Tensor given = td.get(in_keys()[0]);
  if (const int64_t width = options_.leaf.space.width(); options_.acts && given.size(-1) != width) {
    fail<ShapeError>("the policy picks among ", given.size(-1), " actions, but the environment has ", width);
  }
  Keys masks(in_keys().begin() + 1, in_keys().end());
  if (td.contains(own("legal"))) masks.push_back(own("legal"));
  const at::Tensor logits = detail::masked(given, td, masks);
  const auto pick_from = [&](const auto& choice) {
    const at::Tensor noise = td.get(own("noise"), {});
    const at::Tensor action = or_taken(td, noise.defined() ? choice.sample_from(-noise.log()) : choice.mode());
    td.set(out_keys()[0], action);
    if (options_.writes_log_prob) td.set(out_keys()[1], choice.log_prob(action));
  };
  if (distribution_.several.empty()) {
    pick_from(Categorical(logits, {}, /*validate=*/false));
  } else {
    pick_from(MultiCategorical(logits, distribution_.several, {}, /*validate=*/false));
  }
  td.set(own("first"), as_checked(logits));
}

void Sampler::compute(TensorDict& td) {
  if (distribution_.family == Family::Categorical) return choose(td);
  const at::Tensor first = td.get(in_keys()[0]);
  const at::Tensor noise = td.get(own("noise"), {});
  const at::Tensor scale = td.get(in_keys()[1]);
  const Normal normal(first, scale, /*validate=*/false);
  const at::Tensor raw = or_taken(td, noise.defined() ? normal.sample_from(noise) : normal.mode());
  // From the rounded sample, as an update will compute it.
  Distribution::Draw draw{raw, options_.writes_log_prob ? normal.log_prob(raw) : at::Tensor()};
  if (distribution_.family == Family::TanhNormal) {
    const TanhNormal squashed(first, scale, distribution_.low, distribution_.high, /*validate=*/false);
    draw = options_.writes_log_prob ? squashed.squash(draw) : Distribution::Draw{squashed.squash(raw), {}};
  }
  td.set(own("first"), as_checked(normal.mode()));
  td.set(own("scale"), as_checked(scale.expand_as(raw)));
  td.set(options_.leaf.under("raw_action"), raw).set(out_keys()[0], draw.value);
  if (options_.writes_log_prob) td.set(out_keys()[1], raw.dim() > 1 ? draw.log_prob.sum(-1) : draw.log_prob);
}

void Sampler::prepare(Random& random) const {
  if (is_taken_) std::ranges::fill(is_taken_->all<bool>(), false);
  if (!noise_) return;
  const bool is_uniform = distribution_.family == Family::Categorical;  // and then never 0 or 1
  for (float& x : noise_->all<float>()) {
    x = is_uniform ? (static_cast<float>(random.bits() >> 41U) + 0.5F) * 0x1p-23F : static_cast<float>(random.normal());
  }
}

void Sampler::take(int64_t i, const Column& actions) const {
  if (!taken_ || !is_taken_) return;
  is_taken_->all<bool>()[i] = true;
  std::ranges::copy(actions.row<std::byte>(i), taken_->row<std::byte>(i).begin());
  if (distribution_.family != Family::TanhNormal) return;
  constexpr double kEdge = 1 - std::numeric_limits<float>::epsilon();
  const std::span<float> row = taken_->row<float>(i);
  for (std::size_t k = 0; k < row.size(); ++k) {
    const double low = detail::at_or_only(tanh_.low, k);
    const double high = detail::at_or_only(tanh_.high, k);
    row[k] = static_cast<float>(std::atanh(std::clamp((2.0 * row[k] - high - low) / (high - low), -kEdge, kEdge)));
  }
}

void Sampler::check() const {
  const Column& first = checked_[0];
  for (int64_t i = 0; i < first.rows; ++i) {
    std::span<const float> row = first.row<float>(i);
    const auto refuse = [&](const auto&... parts) { fail<Error>(place_of(i, options_.leaf), parts...); };
    if (checked_.size() == 1) {
      const auto broken = std::ranges::find_if(row, [](float x) { return std::isnan(x) || x == INFINITY; });
      if (broken != row.end()) refuse("the policy gave a logit of ", *broken);
      for (std::size_t k = 0; !row.empty(); ++k) {
        const auto choice = distribution_.several.empty() ? row : row.first(distribution_.several[k]);
        if (std::ranges::none_of(choice, [](float x) { return x > -INFINITY; })) {
          refuse("no choice is allowed and has a logit above -inf");
        }
        row = row.subspan(choice.size());
      }
      continue;
    }
    for (std::size_t k = 0; k < row.size(); ++k) {
      const float scale = checked_[1].row<float>(i)[k];
      if (std::isfinite(row[k] * 0 + scale) && (options_.writes_log_prob ? scale > 0 : scale >= 0)) continue;
      refuse("the policy gave a loc of ", row[k], " and a scale of ", scale);
    }
  }
}

}  // namespace tensordict::rl::internal
