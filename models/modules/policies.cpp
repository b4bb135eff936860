// Actors and critics. Each is a sequence, so that select_subsequence can take it apart.

#include <tensordict/models/config/node.h>
#include <tensordict/models/inferred.h>
#include <tensordict/models/modules/builtin.h>
#include <tensordict/models/modules/heads.h>
#include <tensordict/models/modules/layers/layers.h>
#include <tensordict/models/modules/mlp.h>
#include <tensordict/nn/probabilistic.h>
#include <tensordict/nn/sequential.h>

#include <cmath>
#include <numbers>

namespace tensordict::detail {
namespace {

using Steps = std::vector<SequentialTensorDict::Step>;

Family family_named(const std::string& name) {
  return name == "tanh_normal" ? Family::TanhNormal : name == "normal" ? Family::Normal : Family::Categorical;
}

void check_bounds(const Config& config, double low, double high) {
  if (!std::isfinite(high - low) || low >= high) config.fail("low", "low must be below high, and both finite");
}

/// The field `low` or `high`: one number, or one for each of the `width` elements. Empty if it is not there.
std::vector<double> get_bound(const ModuleConfig& config, const std::string& field, const Key& action, int64_t width) {
  const Config section = action == Key("action") ? inferring(config, field) : Config(config);
  if (!section.has(field)) return {};
  if (ConfigAccess::node(section.child(field)).sort != ConfigNode::Sort::List) return {section.get<double>(field)};
  auto bound = section.get<std::vector<double>>(field);
  if (std::ssize(bound) != width) {
    config.fail(field, c10::str(field, " has ", bound.size(), " numbers, but the action has ", width));
  }
  return bound;
}

/// Adds the steps that pick an action of `width` elements, after those of an actor's network if there are any.
void add_sampler(Steps& steps, const ModuleConfig& config, const std::string& family, const Keys& in, const Keys& out,
                 int64_t width = 0) {
  ProbabilisticOptions options{.family = family_named(family)};
  const std::string interaction = config.get_choice("interaction", {"auto", "sample", "mode"});
  if (interaction != "auto") options.interaction = interaction == "sample" ? Interaction::Sample : Interaction::Mode;
  ModulePtr bounds;
  if (options.family != Family::Categorical) {
    options.reparameterize = config.get<bool>("reparameterize", true);
    std::vector<double> low = get_bound(config, "low", out[0], width);
    std::vector<double> high = get_bound(config, "high", out[0], width);
    const std::size_t count = std::max(low.size(), high.size());
    low.resize(count, low.empty() ? options.low : low[0]);
    high.resize(count, high.empty() ? options.high : high[0]);
    for (std::size_t i = 0; i < count; ++i) check_bounds(config, low[i], high[i]);
    if (const bool squashed = options.family == Family::TanhNormal; squashed && count == 1) {
      options.low = low[0];
      options.high = high[0];
    } else if (count > 0) {
      bounds = make_cloneable<ActionBounds>(out[0], low, high, squashed);
      if (!squashed && !steps.empty()) {
        const auto each = [&](const std::vector<double>& bound) { return at::tensor(bound).expand(width); };
        steps.emplace_back("units", make_cloneable<ActionUnits>(in[0], in[1], each(low), each(high)));
      }
    }
  }
  steps.emplace_back("sample", std::make_shared<ProbabilisticModule>(in, out, std::move(options)));
  if (bounds) steps.emplace_back("bound", bounds);
}

/// Draws the weights of `net` anew if the `init` field says so, with `last_gain` for its last layer.
ModulePtr initialized(ModulePtr net, const Config& config, double last_gain) {
  if (config.get_choice("init", {"uniform", "orthogonal"}) == "uniform") return net;
  const at::NoGradGuard no_grad;
  const auto layers = net->children();
  for (const auto& child : layers) {
    const auto& layer = dynamic_cast<const Linear&>(*child);
    const bool is_wide = layer.weight.size(0) < layer.weight.size(1);
    const at::Tensor tall = is_wide ? layer.weight.t() : layer.weight;
    const auto [q, r] = at::linalg_qr(at::randn(tall.sizes()));
    // Those signs make every orthogonal matrix equally likely (Mezzadri, 2007).
    tall.copy_(q * r.diagonal().sign() * (child == layers.back() ? last_gain : std::numbers::sqrt2));
    layer.bias.zero_();
  }
  return net;
}

/// So that an orthogonal actor begins with no preference.
constexpr double kActorGain = 0.01;

ModulePtr build_probabilistic(const ModuleConfig& config) {
  const std::string family = config.get_choice("distribution", {"categorical", "normal", "tanh_normal"});
  const Keys in = family == "categorical"
                      ? expect_keys(config, "in_keys", config.in_keys(), {1, 2}, "[logits] or [logits, mask]")
                      : expect_keys(config, "in_keys", config.in_keys(), {2}, "[loc, scale]");
  const Keys out = expect_keys(config, "out_keys", config.out_keys({"action", "log_prob"}), {1, 2},
                               "[action] or [action, log_prob]");
  const Spec* loc = config.find_input(in[0]);
  Steps steps;
  add_sampler(steps, config, family, in, out, loc == nullptr || loc->shape.empty() ? 1 : loc->shape.back());
  return steps.size() == 1 ? steps[0].module : std::make_shared<SequentialTensorDict>(std::move(steps));
}

/// Whether the config has an environment that says which of the `actions` are allowed.
bool is_shown_legal(const ModuleConfig& config, int64_t actions) {
  const ConfigNode* root = &ConfigAccess::node(config);
  while (root->parent != nullptr) root = root->parent;
  const Spec* legal = config.find_input("legal");
  return root->find("env") != nullptr && legal != nullptr && legal->dtype == at::kBool &&
         legal->shape == std::vector{actions};
}

ModulePtr build_discrete_actor(const ModuleConfig& config) {
  Keys in = expect_keys(config, "in_keys", config.in_keys(), {1, 2}, "[input] or [input, mask]");
  const Keys out = expect_keys(config, "out_keys", config.out_keys({"action", "log_prob", "logits"}), {3},
                               "[action, log_prob, logits]");
  const int64_t actions = inferring(config, "actions").get_count("actions");
  Steps steps{{"net", initialized(make_mlp(config, in[0], out[2], actions), config, kActorGain)}};
  in[0] = out[2];
  if (in.size() == 1 && out[0] == Key("action") && is_shown_legal(config, actions)) {
    steps.emplace_back("mask", make_cloneable<MaskOrAll>(out[2], in.emplace_back("legal")));
  }
  add_sampler(steps, config, "categorical", in, Keys{out[0], out[1]});
  return std::make_shared<SequentialTensorDict>(std::move(steps));
}

ModulePtr build_continuous_actor(const ModuleConfig& config) {
  const Keys in = expect_keys(config, "in_keys", config.in_keys(), {1}, "[input]");
  const Keys out = expect_keys(config, "out_keys", config.out_keys({"action", "log_prob", "loc", "scale"}), {4},
                               "[action, log_prob, loc, scale]");
  const std::string family = config.get_choice("distribution", {"tanh_normal", "normal"});
  const int64_t actions = inferring(config, "actions").get_count("actions");
  const bool from_state = config.get<bool>("state_dependent_scale", true);
  const double usual = from_state ? 1 : 1e-3;
  if (const char* other = from_state ? "initial_scale" : "min_scale"; config.get<double>(other, usual) != usual) {
    config.fail(other, c10::str("it needs state_dependent_scale: ", from_state ? "false" : "true"));
  }
  // Unsigned, so that doubling an absurd count is refused by the allocation instead of overflowing.
  const auto width = from_state ? static_cast<int64_t>(2 * static_cast<uint64_t>(actions)) : actions;
  Steps steps{{"net", initialized(make_mlp(config, in[0], out[2], width), config, kActorGain)}};
  if (from_state) {
    steps.emplace_back("split", make_cloneable<LocScale>(out[2], out[3], config.get_within("min_scale", 1e-3, 0, 1e6)));
  } else {
    const double initial = config.get_within("initial_scale", 1, 1e-6, 1e6);
    steps.emplace_back("scale", make_cloneable<SharedScale>(out[2], out[3], actions, initial));
  }
  add_sampler(steps, config, family, Keys{out[2], out[3]}, Keys{out[0], out[1]}, actions);
  return std::make_shared<SequentialTensorDict>(std::move(steps));
}

ModulePtr build_value_head(const ModuleConfig& config) {
  const Keys in = config.in_keys();
  const Keys out = expect_keys(config, "out_keys", config.out_keys(Keys{"value"}), {1}, "[value]");
  int64_t width = 0;
  for (std::size_t i = 0; i < in.size(); ++i) width += config.input_shape(i).empty() ? 1 : config.input_shape(i).back();
  if (in.empty()) config.fail("in_keys", "in_keys must have a key or more");
  if (in.size() == 1) return initialized(make_mlp(config, in[0], out[0], 1), config, 1);
  const auto net =
      std::make_shared<Mlp>(out[0], out[0], MlpOptions{width, get_counts(config, "hidden"), 1, get_activation(config)});
  return std::make_shared<SequentialTensorDict>(
      Steps{{"concat", make_cloneable<Concat>(in, out, -1)}, {"net", initialized(net, config, 1)}});
}

ModulePtr build_actor_critic(const ModuleConfig& config) {
  Steps steps;
  for (const char* part : {"trunk", "actor", "critic"}) steps.emplace_back(part, config.build(config.child(part)));
  return std::make_shared<SequentialTensorDict>(std::move(steps));
}

}  // namespace

void register_policies(Registry& registry) {
  registry.add_module("probabilistic", build_probabilistic);
  registry.add_module("discrete_actor", build_discrete_actor);
  registry.add_module("continuous_actor", build_continuous_actor);
  registry.add_module("value_head", build_value_head);
  registry.add_module("actor_critic", build_actor_critic);
}

}  // namespace tensordict::detail
