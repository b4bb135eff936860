#pragma once

#include <tensordict/nn/distributions.h>
#include <tensordict/nn/module.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

namespace tensordict {

/// Which distribution a module's inputs describe.
enum class Family : std::uint8_t {
  Categorical,  ///< in_keys: logits, and perhaps a mask.
  Normal,       ///< in_keys: loc, scale.
  TanhNormal,   ///< in_keys: loc, scale.
};

/// How a module picks its action.
enum class Interaction : std::uint8_t {
  Auto,  ///< A sample in training, and the mode after `eval()`.
  Sample,
  Mode,
};

struct ProbabilisticOptions {
  Family family = Family::Categorical;
  Interaction interaction = Interaction::Auto;
  /// Whether gradients flow through a continuous sample. Turn it off for a policy gradient through the log-probability.
  bool reparameterize = true;
  double low = -1;  ///< The bounds of a TanhNormal.
  double high = 1;
  /// Without one, samples come from LibTorch's default generator. A clone gets a copy.
  std::optional<at::Generator> generator{};
  /// For several categorical choices at once: how many of the logits each has, as in MultiCategorical.
  std::vector<int64_t> several{};
};

/// Writes an action to its first out key, and the action's log-probability to the second, if there is one.
/// The last feature dimension of a continuous action is one event: its log-probabilities are summed.
class ProbabilisticModule : public TensorDictModule {
 public:
  /// Throws KeyError if the number of keys does not fit, and ConfigError if `several` does not fit the family.
  ProbabilisticModule(Keys in_keys, Keys out_keys, ProbabilisticOptions options = {});

  /// The distribution that the in keys of `td` describe, for its entropy or the probability of another action.
  std::unique_ptr<Distribution> distribution(const TensorDict& td) const;
  const ProbabilisticOptions& options() const { return options_; }
  void set_interaction(Interaction interaction) { options_.interaction = interaction; }
  bool pure() const override { return typeid(*this) == typeid(ProbabilisticModule); }

 protected:
  void compute(TensorDict& td) override;
  ModulePtr rebuild(Cloner& cloner) const override;

 private:
  ProbabilisticOptions options_;
};

}  // namespace tensordict
