#include <tensordict/core/support/message.h>
#include <tensordict/nn/probabilistic.h>

namespace tensordict {
namespace {

using Pick = Distribution::Pick;

/// What `draw` picks, without the log-probability, which costs time and which a scale of 0 does not have.
at::Tensor action_alone(const Distribution& distribution, Pick pick, const std::optional<at::Generator>& generator) {
  if (pick == Pick::Mode) return distribution.mode();
  return pick == Pick::Sample ? distribution.sample(generator) : distribution.rsample(generator);
}

}  // namespace

ProbabilisticModule::ProbabilisticModule(Keys in_keys, Keys out_keys, ProbabilisticOptions options)
    : TensorDictModule(std::move(in_keys), std::move(out_keys)), options_(std::move(options)) {
  const std::size_t inputs = this->in_keys().size();
  const bool discrete = options_.family == Family::Categorical;
  if (inputs != 2 && !(discrete && inputs == 1)) {
    detail::fail<KeyError>("ProbabilisticModule: in_keys must be ",
                           discrete ? "[logits] or [logits, mask]" : "[loc, scale]");
  }
  if (this->out_keys().empty() || this->out_keys().size() > 2) {
    detail::fail<KeyError>("ProbabilisticModule: out_keys must be [action] or [action, log_prob]");
  }
  if (!discrete && !options_.several.empty()) {
    detail::fail<ConfigError>("ProbabilisticModule: only a categorical distribution has several choices");
  }
}

std::unique_ptr<Distribution> ProbabilisticModule::distribution(const TensorDict& td) const {
  const at::Tensor first = td.get(in_keys()[0]);
  const at::Tensor second = in_keys().size() > 1 ? td.get(in_keys()[1]) : at::Tensor();
  if (!options_.several.empty()) return std::make_unique<MultiCategorical>(first, options_.several, second);
  if (options_.family == Family::Categorical) return std::make_unique<Categorical>(first, second);
  if (options_.family == Family::Normal) return std::make_unique<Normal>(first, second);
  return std::make_unique<TanhNormal>(first, second, options_.low, options_.high);
}

void ProbabilisticModule::compute(TensorDict& td) {
  const bool samples =
      options_.interaction == Interaction::Auto ? is_training() : options_.interaction == Interaction::Sample;
  const bool continuous = options_.family != Family::Categorical;
  const Pick sampled = options_.reparameterize && continuous ? Pick::Reparameterized : Pick::Sample;
  const Pick pick = samples ? sampled : Pick::Mode;
  if (out_keys().size() == 1) {
    td.set(out_keys()[0], action_alone(*distribution(td), pick, options_.generator));
    return;
  }
  const auto [action, log_prob] = distribution(td)->draw(pick, options_.generator);
  td.set(out_keys()[0], action);
  const bool vector = continuous && log_prob.dim() > td.dim();
  td.set(out_keys()[1], vector ? log_prob.sum(-1) : log_prob);
}

ModulePtr ProbabilisticModule::rebuild(Cloner& /*cloner*/) const {
  ProbabilisticOptions options = options_;
  if (options.generator) options.generator = options.generator->clone();
  return std::make_shared<ProbabilisticModule>(in_keys(), out_keys(), std::move(options));
}

}  // namespace tensordict
