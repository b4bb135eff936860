// Actors and critics. Each is a sequence, so that select_subsequence can take it apart.

#include <tensordict/models/builtin.h>
#include <tensordict/models/modules/family.h>
#include <tensordict/models/modules/layers/layers.h>
#include <tensordict/nn/sequential.h>

#include <cmath>

namespace tensordict::detail {
namespace {

using Steps = std::vector<SequentialTensorDict::Step>;

/// Splits its input into a location and a positive scale.
class LocScale : public TensorDictModule {
 public:
  LocScale(const Key& loc, const Key& scale, double min_scale)
      : TensorDictModule(Keys{loc}, Keys{loc, scale}), min_scale_(min_scale) {}

 private:
  void compute(TensorDict& td) override {
    const std::vector<at::Tensor> halves = td.get(in_keys()[0]).chunk(2, -1);
    td.set(out_keys()[0], halves[0]);
    td.set(out_keys()[1], at::softplus(halves[1]) + min_scale_);
  }

  double min_scale_;
};

ModulePtr make_sampler(const Config& config, const std::string& family, Keys in_keys, Keys out_keys) {
  ProbabilisticOptions options = get_family(config, family);
  const std::string interaction = config.get_choice("interaction", {"auto", "sample", "mode"});
  if (interaction != "auto") options.interaction = interaction == "sample" ? Interaction::Sample : Interaction::Mode;
  if (options.family != Family::Categorical) options.reparameterize = config.get<bool>("reparameterize", true);
  return std::make_shared<ProbabilisticModule>(std::move(in_keys), std::move(out_keys), std::move(options));
}

ModulePtr build_probabilistic(const ModuleConfig& config) {
  const std::string family = config.get_choice("distribution", {"categorical", "normal", "tanh_normal"});
  const Keys in = family == "categorical"
                      ? expect_keys(config, "in_keys", config.in_keys(), {1, 2}, "[logits] or [logits, mask]")
                      : expect_keys(config, "in_keys", config.in_keys(), {2}, "[loc, scale]");
  return make_sampler(config, family, in,
                      expect_keys(config, "out_keys", config.out_keys({"action", "log_prob"}), {1, 2},
                                  "[action] or [action, log_prob]"));
}

ModulePtr build_discrete_actor(const ModuleConfig& config) {
  Keys in = expect_keys(config, "in_keys", config.in_keys(), {1, 2}, "[input] or [input, mask]");
  const Keys out = expect_keys(config, "out_keys", config.out_keys({"action", "log_prob", "logits"}), {3},
                               "[action, log_prob, logits]");
  const ModulePtr net = make_mlp(config, in[0], out[2], config.get_count("actions"));
  in[0] = out[2];
  return std::make_shared<SequentialTensorDict>(
      Steps{{"net", net}, {"sample", make_sampler(config, "categorical", in, Keys{out[0], out[1]})}});
}

ModulePtr build_continuous_actor(const ModuleConfig& config) {
  const Keys in = expect_keys(config, "in_keys", config.in_keys(), {1}, "[input]");
  const Keys out = expect_keys(config, "out_keys", config.out_keys({"action", "log_prob", "loc", "scale"}), {4},
                               "[action, log_prob, loc, scale]");
  const std::string family = config.get_choice("distribution", {"tanh_normal", "normal"});
  // Unsigned, so that doubling an absurd count is refused by the allocation instead of overflowing.
  const auto width = static_cast<int64_t>(2 * static_cast<uint64_t>(config.get_count("actions")));
  return std::make_shared<SequentialTensorDict>(
      Steps{{"net", make_mlp(config, in[0], out[2], width)},
            {"split", make_cloneable<LocScale>(out[2], out[3], config.get_within("min_scale", 1e-3, 0, 1e6))},
            {"sample", make_sampler(config, family, Keys{out[2], out[3]}, Keys{out[0], out[1]})}});
}

ModulePtr build_value_head(const ModuleConfig& config) {
  const Keys in = expect_keys(config, "in_keys", config.in_keys(), {1}, "[input]");
  return make_mlp(config, in[0], expect_keys(config, "out_keys", config.out_keys(Keys{"value"}), {1}, "[value]")[0], 1);
}

ModulePtr build_actor_critic(const ModuleConfig& config) {
  Steps steps;
  for (const char* part : {"trunk", "actor", "critic"}) steps.emplace_back(part, config.build(config.child(part)));
  return std::make_shared<SequentialTensorDict>(std::move(steps));
}

}  // namespace

ProbabilisticOptions get_family(const Config& config, const std::string& name) {
  if (name != "tanh_normal") return {.family = name == "normal" ? Family::Normal : Family::Categorical};
  const auto low = config.get<double>("low", -1);
  const auto high = config.get<double>("high", 1);
  if (!std::isfinite(high - low) || low >= high) config.fail("low", "low must be below high, and both finite");
  return {.family = Family::TanhNormal, .low = low, .high = high};
}

void register_policies(Registry& registry) {
  registry.add_module("probabilistic", build_probabilistic);
  registry.add_module("discrete_actor", build_discrete_actor);
  registry.add_module("continuous_actor", build_continuous_actor);
  registry.add_module("value_head", build_value_head);
  registry.add_module("actor_critic", build_actor_critic);
}

}  // namespace tensordict::detail
