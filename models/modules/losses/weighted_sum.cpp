#include <tensordict/core/support/message.h>
#include <tensordict/models/config/pipeline/builder.h>
#include <tensordict/models/modules/losses.h>
#include <tensordict/nn/support/module_access.h>

#include <set>

namespace tensordict {
namespace {

/// Numbered and not named, so that naming a term does not rename its weights.
std::shared_ptr<SequentialTensorDict> steps_of(const std::vector<WeightedSumLoss::Term>& terms) {
  if (terms.empty()) detail::fail<ConfigError>("WeightedSumLoss: there must be at least one term");
  std::vector<SequentialTensorDict::Step> steps;
  std::set<std::string> names;
  for (const WeightedSumLoss::Term& term : terms) {
    if (term.name.empty() || !names.insert(term.name).second || !term.loss || term.loss->out_keys().empty()) {
      detail::fail<ConfigError>("WeightedSumLoss: term ", steps.size(), " (", detail::quote(term.name),
                                ") needs a name of its own and a loss that writes a key");
    }
    steps.emplace_back(term.loss);
  }
  return std::make_shared<SequentialTensorDict>(std::move(steps));
}

/// Where the sum shows the `position`th result of a term. Further results, such as a sum's own terms, follow its name.
Key term_key(const WeightedSumLoss::Term& term, std::size_t position) {
  const std::string name = position == 0 ? term.name : term.name + "." + term.loss->out_keys()[position].back();
  return {detail::kLossTerms, name};
}

Keys sum_keys(const std::vector<WeightedSumLoss::Term>& terms, const Key& out_key) {
  Keys keys{out_key};
  for (const WeightedSumLoss::Term& term : terms) {
    for (std::size_t i = 0; i < term.loss->out_keys().size(); ++i) {
      if (std::ranges::count(keys, term_key(term, i)) == 0) keys.push_back(term_key(term, i));
    }
  }
  return keys;
}

}  // namespace

WeightedSumLoss::WeightedSumLoss(const std::vector<Term>& terms, const Key& out_key)
    : WeightedSumLoss(terms, out_key, steps_of(terms)) {}

WeightedSumLoss::WeightedSumLoss(std::vector<Term> terms, const Key& out_key,
                                 const std::shared_ptr<SequentialTensorDict>& steps)
    : TensorDictModule(steps->in_keys(), sum_keys(terms, out_key), steps->optional_keys()),
      terms_(std::move(terms)),
      steps_(register_module("terms", steps)) {}

void WeightedSumLoss::compute(TensorDict& td) {
  TensorDict scratch = td.copy();
  at::Tensor total;
  for (std::size_t i = 0; i < terms_.size(); ++i) {
    const Term& term = terms_[i];
    detail::ModuleAccess::run(*term.loss, scratch, &steps_->steps()[i].name);
    const Keys& results = term.loss->out_keys();
    for (std::size_t k = 0; k < results.size(); ++k) td.set(term_key(term, k), scratch[results[k]]);
    const at::Tensor part = term.weight * scratch.get(results[0]);
    total = total.defined() ? total + part : part;
  }
  td.set(out_keys()[0], total);
}

ModulePtr WeightedSumLoss::rebuild(Cloner& cloner) const {
  std::vector<Term> terms = terms_;
  for (Term& term : terms) term.loss = cloner(term.loss);
  return std::make_shared<WeightedSumLoss>(terms, out_keys()[0]);
}

}  // namespace tensordict
