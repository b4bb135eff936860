#include <tensordict/core/support/message.h>
#include <tensordict/models/config/pipeline/steps.h>
#include <tensordict/models/modules/acting.h>
#include <tensordict/models/modules/flat.h>
#include <tensordict/models/modules/losses.h>
#include <tensordict/models/train/options.h>
#include <tensordict/models/train/wiring.h>
#include <tensordict/nn/support/module_access.h>
#include <tensordict/nn/support/scopes.h>

#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <set>
#include <span>

namespace tensordict::detail {
namespace {

bool touches(const Keys& keys, const Key& key) {
  return std::ranges::any_of(keys, [&](const Key& one) { return one.starts_with(key) || key.starts_with(one); });
}

/// What is wrong if `module` reads a key that is not `known`. Otherwise adds the keys that it writes.
std::optional<std::string> find_missing(const TensorDictModule& module, Keys& known) {
  for (const Key& key : module.in_keys()) {
    if (touches(known, key)) continue;
    return "reads " + quote_key(key) + ", which neither the data nor an earlier module gives" +
           suggest(key.str(), dotted_names(known));
  }
  known.insert(known.end(), module.out_keys().begin(), module.out_keys().end());
  return std::nullopt;
}

/// The losses that `loss` is made of: those with none inside them.
std::vector<ModulePtr> terms_of(const ModulePtr& loss) {
  const bool is_sum = dynamic_cast<const WeightedSumLoss*>(loss.get()) != nullptr;
  if (!is_sum && dynamic_cast<const SequentialTensorDict*>(loss.get()) == nullptr) return {loss};
  std::vector<ModulePtr> terms;
  for (const auto& child : loss->children()) {
    std::ranges::move(terms_of(std::dynamic_pointer_cast<TensorDictModule>(child)), std::back_inserter(terms));
  }
  return terms;
}

/// The entries of the data that the model turns into something else. Rescaling one, or changing its shape, does not.
Keys replaced_entries(const ModulePtr& model, const Specs& data) {
  std::map<Key, std::set<Key>> forms;  // for each key, the entries that it is a form of
  for (const auto& entry : data) forms[entry.first] = {entry.first};
  for (const ModulePtr& step : flat_steps(model)) {
    std::set<Key> sources;
    if (step->parameters().empty() && !ModuleAccess::label(*step).starts_with("Dropout")) {
      for (const auto& [key, own] : forms) {
        if (touches(keys_read_by(*step), key)) sources.insert(own.begin(), own.end());
      }
    }
    for (const Key& out : step->out_keys()) {
      for (auto& [key, own] : forms) {
        if (key.starts_with(out)) own = sources;
      }
      forms[out] = sources;
    }
  }
  Keys replaced;
  for (const auto& entry : data) {
    if (!forms.at(entry.first).contains(entry.first)) replaced.push_back(entry.first);
  }
  return replaced;
}

/// Whether a term takes its input at `position` for the truth. Predictions come first, by the library's convention.
bool is_target(const TensorDictModule& term, std::size_t position, const ModulePtr& model) {
  const Keys& keys = term.in_keys();
  if (dynamic_cast<const NllLoss*>(&term) != nullptr) return position >= 2;
  if (position > 0 || keys.size() == 1 || dynamic_cast<const MaskedLoss*>(&term) != nullptr) return position > 0;
  return std::ranges::all_of(keys, [&](const Key& key) { return touches(model->out_keys(), key); });
}

std::string find_replaced_target(const ModulePtr& model, const ModulePtr& loss, const char* role, const Specs& data) {
  const Keys replaced = replaced_entries(model, data);
  for (const ModulePtr& term : terms_of(loss)) {
    for (std::size_t i = 0; i < term->in_keys().size(); ++i) {
      const Key& key = term->in_keys()[i];
      if (!touches(replaced, key) || !is_target(*term, i, model)) continue;
      return c10::str("the model replaces the data's ", quote_key(key), ", so ", role,
                      " would take the model's own output for its target; give the model's another name in out_keys");
    }
  }
  return {};
}

/// Finds a result that is overwritten, where the loss would have only the later one.
class LostResults {
 public:
  explicit LostResults(const ModulePtr& loss) {
    for (const ModulePtr& term : terms_of(loss)) {
      if (dynamic_cast<const MeanLoss*>(term.get()) != nullptr || term->in_keys().size() == 1) {
        terms_.push_back(term->in_keys()[0]);
      }
    }
  }

  /// `needed` are the keys that the loss depends on after `module`.
  std::string find(const TensorDictModule& module, const std::string& path, Keys needed) const {
    const auto* sequence = dynamic_cast<const SequentialTensorDict*>(&module);
    if (sequence == nullptr) {
      for (const auto& child : module.named_children()) {
        const auto* inner = dynamic_cast<const TensorDictModule*>(child.value().get());
        std::string found = inner != nullptr ? find(*inner, path + "." + child.key(), needed) : std::string();
        if (!found.empty()) return found;
      }
      return {};
    }
    const std::vector<SequentialTensorDict::Step>& steps = sequence->steps();
    for (std::size_t i = steps.size(); i-- > 0;) {
      const TensorDictModule& step = *steps[i].module;
      const std::string own = path + "." + steps[i].name;
      if (std::string found = find(step, own, needed); !found.empty()) return found;
      bool is_needed = false;
      for (const Key& key : step.out_keys()) {
        if (!touches(needed, key)) continue;
        is_needed = true;
        if (const auto* earlier = overwritten(std::span(steps).first(i), step, key)) {
          return c10::str(own, " overwrites ", quote_key(key), ", which ", path, ".", earlier->name,
                          " wrote, so the loss would have only the last. Rename one in out_keys, or add each to a "
                          "total with an `add` step.");
        }
      }
      std::erase_if(needed, [&](const Key& key) { return std::ranges::count(step.out_keys(), key) > 0; });
      if (is_needed) std::ranges::move(keys_read_by(step), std::back_inserter(needed));
    }
    return {};
  }

 private:
  /// Whether anything inside `module` reads `key`.
  static bool reads_own(const TensorDictModule& module, const Key& key) {
    return std::ranges::any_of(module.modules(/*include_self=*/false), [&](const auto& part) {
      const auto* inner = dynamic_cast<const TensorDictModule*>(part.get());
      return inner != nullptr && touches(keys_read_by(*inner), key);
    });
  }

  /// The one of `before` whose `key` is lost when `step` writes it; or null.
  const SequentialTensorDict::Step* overwritten(std::span<const SequentialTensorDict::Step> before,
                                                const TensorDictModule& step, const Key& key) const {
    if (touches(keys_read_by(step), key)) return nullptr;
    // Blocks that follow one another each have a term, even if they also use it themselves.
    const bool is_term = touches(terms_, key) && std::ranges::any_of(step.in_keys(), [&](const Key& in) {
                           return touches(step.out_keys(), in);
                         });
    for (std::size_t i = before.size(); i-- > 0;) {
      const TensorDictModule& earlier = *before[i].module;
      if (std::ranges::count(earlier.out_keys(), key) > 0) {
        const bool is_twin = earlier.out_keys() == step.out_keys() && earlier.in_keys() == step.in_keys();
        return (is_term && is_twin) || !reads_own(earlier, key) ? &before[i] : nullptr;
      }
      if (touches(keys_read_by(earlier), key)) return nullptr;
    }
    return nullptr;
  }

  Keys terms_;  // what the loss takes as it is
};

std::string join_likelihoods(const ModulePtr& model, const ModulePtr& loss) {
  for (const ModulePtr& term : terms_of(loss)) {
    auto* const likelihood = dynamic_cast<NllLoss*>(term.get());
    const std::optional<Acting> actor =
        likelihood != nullptr ? find_acting(flat_steps(model), term->in_keys()[0]) : std::nullopt;
    if (!actor) continue;
    const auto bounds = [](const std::vector<double>& low, const std::vector<double>& high) {
      return c10::str(at::ArrayRef(low), " and ", at::ArrayRef(high));
    };
    if (actor->family != likelihood->family()) {
      return c10::str("the actor draws from a ", family_name(actor->family), ", and the loss has a ",
                      family_name(likelihood->family()), "; give the loss the actor's distribution");
    }
    if (!likelihood->has_bounds()) likelihood->set_bounds(actor->low, actor->high);
    if (!actor->has_bounds(likelihood->low(), likelihood->high())) {
      return c10::str("the actor's bounds are ", bounds(actor->low, actor->high), ", and the loss's are ",
                      bounds(likelihood->low(), likelihood->high()), "; leave the loss's out");
    }
  }
  return {};
}

}  // namespace

void check_wiring(const TensorDictModule& model, const TensorDictModule& loss, const std::vector<ModulePtr>& metrics,
                  const Specs& data) {
  Keys known;
  for (const auto& entry : data) known.push_back(entry.first);
  if (const auto missing = find_missing(model, known)) fail<ConfigError>("the model ", *missing);
  if (const auto missing = find_missing(loss, known)) fail<ConfigError>("the loss ", *missing);
  if (loss.out_keys().empty()) fail<ConfigError>("the loss has no out_keys");
  for (const ModulePtr& metric : metrics) {
    if (metric == nullptr || metric->out_keys().empty()) throw OptionError("train", "metrics", "each must write a key");
    Keys visible = known;
    if (const auto missing = find_missing(*metric, visible)) {
      throw OptionError("train", "metrics", "the metric " + quote_key(metric->out_keys()[0]) + " " + *missing);
    }
  }
}

std::string join_loss(const ModulePtr& model, const ModulePtr& loss, const std::vector<ModulePtr>& metrics,
                      const Specs& data) {
  std::vector<std::string> faults{join_likelihoods(model, loss), find_replaced_target(model, loss, "the loss", data),
                                  LostResults(loss).find(*model, "model", keys_read_by(*loss))};
  for (const ModulePtr& metric : metrics) {
    faults.push_back(join_likelihoods(model, metric));
    faults.push_back(find_replaced_target(model, metric, "a metric", data));
  }
  const auto first = std::ranges::find_if_not(faults, &std::string::empty);
  return first != faults.end() ? *first : std::string();
}

StrayWeights::StrayWeights(const at::Tensor& result, const Optimizer::Weights& weights) {
  std::unordered_set<const void*> seen;
  for (const auto& weight : weights) seen.insert(weight->unsafeGetTensorImpl());
  for (std::vector<const torch::autograd::Node*> open{result.grad_fn().get()}; !open.empty();) {
    const torch::autograd::Node* node = open.back();
    open.pop_back();
    if (node == nullptr || !seen.insert(node).second) continue;
    for (const torch::autograd::Edge& edge : node->next_edges()) open.push_back(edge.function.get());
    const auto* leaf = dynamic_cast<const torch::autograd::AccumulateGrad*>(node);
    if (leaf != nullptr && !seen.contains(leaf->variable.unsafeGetTensorImpl())) {
      found_.emplace_back(leaf->variable.getIntrusivePtr());
    }
  }
}

std::string StrayWeights::fault() const {
  for (const auto& weak : found_) {
    const auto weight = weak.lock();
    if (!weight.defined()) continue;
    return c10::str("a weight of shape ", weight->sizes(),
                    " gets a gradient but is no parameter of the model or the loss, so it would be neither trained "
                    "nor saved. A layer that a lambda captures is not registered: give it to make_module(layer, "
                    "in_keys, out_keys) itself, or call register_module or register_parameter in a subclass. If it "
                    "is to stay as it is, call requires_grad_(false) on its weights.");
  }
  return {};
}

std::string find_stray_weight(TensorDictModule& module, const TensorDict& example, const Optimizer::Weights& weights) {
  std::vector<StrayWeights> strays;
  {
    const KeepRandomState random_state;
    const LenientDistributions lenient;
    const Evaluating evaluating(module);
    const at::AutoGradMode with_grad(true);
    for (const Value& output : module.forward(example.copy()).values(Scope::Tensors))
      strays.emplace_back(output.tensor(), weights);
  }
  for (const StrayWeights& found : strays) {
    if (std::string fault = found.fault(); !fault.empty()) return fault;
  }
  return {};
}

}  // namespace tensordict::detail
