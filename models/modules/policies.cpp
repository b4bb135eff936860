// Actors and critics. Each is a sequence, so that select_subsequence can take it apart.

#include <tensordict/core/support/message.h>
#include <tensordict/models/modules/action_fields.h>
#include <tensordict/models/modules/builtin.h>
#include <tensordict/models/modules/heads.h>
#include <tensordict/models/modules/layers/features.h>
#include <tensordict/nn/probabilistic.h>
#include <tensordict/nn/sequential.h>

#include <c10/util/FunctionRef.h>

#include <cmath>
#include <numbers>

namespace tensordict::detail {
namespace {

using Steps = std::vector<SequentialTensorDict::Step>;

struct PolicyOptions {
  std::string distribution = "categorical";
  std::string interaction = "auto";
  bool reparameterize = true;
  MlpOptions net{};
  std::string init = "uniform";
  bool state_dependent_scale = true;
  double min_scale = 1e-3;
  double initial_scale = 1;
};

Field interaction_field(PolicyOptions& o) {
  return Field("interaction", o.interaction, "`auto` is a sample in training and the mode in evaluation.")
      .choices("auto sample mode");
}

Fields continuous_fields(PolicyOptions& o) {
  return {Field("reparameterize", o.reparameterize, "Whether gradients flow through a continuous sample."),
          Field("low",
                "One number, or one for each element. A `tanh_normal` is squashed into the bounds, and a `normal` "
                "clipped to them. For an actor with parts, it may be a mapping of these.")
              .otherwise("an environment's; else `-1` for a `tanh_normal`"),
          Field("high", "With lists, a `tanh_normal`'s `log_prob` is that of the action as it lies from -1 to 1.")
              .otherwise("likewise, `1`")};
}

Fields probabilistic_fields(PolicyOptions& o) {
  return Fields{Field("distribution", o.distribution, "").choices("categorical normal tanh_normal"),
                Field("actions", "For several choices at once, a list of their sizes.")
                    .otherwise("an environment's; else one choice"),
                interaction_field(o)} +
         continuous_fields(o);
}

Fields head_fields(PolicyOptions& o) { return hidden_fields(o.net) + Fields{init_field(o.init)}; }

Fields actor_fields(PolicyOptions& o) {
  return Fields{Field("actions",
                      "The number of choices, a list of them for several at once, or the width of a continuous action. "
                      "For an action with parts, a mapping of these.")
                    .otherwise("an environment's; else required"),
                interaction_field(o)} +
         head_fields(o);
}

Fields continuous_actor_fields(PolicyOptions& o) {
  return actor_fields(o) + continuous_fields(o) +
         Fields{Field("distribution", o.distribution,
                      "A `normal`'s `loc` and `scale` are stretched so that -1 and 1 become the bounds.")
                    .choices("tanh_normal normal"),
                Field("state_dependent_scale", o.state_dependent_scale,
                      "If false, the scale is the exponential of the weight `scale.log_scale`, for every input."),
                Field("min_scale", o.min_scale, "A scale that depends on the state is this plus a softplus.")
                    .within(0, 1e6),
                Field("initial_scale", o.initial_scale,
                      "Where one that does not begins. Both count in halves of the range between the bounds.")
                    .within(1e-6, 1e6)};
}

Family family_named(const std::string& name) {
  return name == "tanh_normal" ? Family::TanhNormal : name == "normal" ? Family::Normal : Family::Categorical;
}

void check_bounds(const Config& config, double low, double high) {
  if (!std::isfinite(high - low) || low >= high) config.fail("low", "low must be below high, and both finite");
}

/// Adds the steps that pick that part of the action, after those of an actor's network if there are any. `in` are the
/// part's own keys, and `whole` are the out keys of the whole action.
void add_sampler(Steps& steps, const ModuleConfig& config, const PolicyOptions& o, const Keys& in, const Keys& whole,
                 const ActorPart& part) {
  Keys out;
  for (const Key& key : whole) out.push_back(part.under(key));
  ProbabilisticOptions options{.family = family_named(o.distribution), .several = part.several};
  if (o.interaction != "auto")
    options.interaction = o.interaction == "sample" ? Interaction::Sample : Interaction::Mode;
  ModulePtr bounds;
  if (options.family != Family::Categorical) {
    options.reparameterize = o.reparameterize;
    std::vector<double> low = bound_of(config, "low", whole[0], part);
    std::vector<double> high = bound_of(config, "high", whole[0], part);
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
        const auto each = [&](const std::vector<double>& bound) { return at::tensor(bound).expand(part.width); };
        steps.emplace_back("units", make_cloneable<ActionUnits>(in[0], in[1], each(low), each(high)));
      }
    }
  }
  steps.emplace_back("sample", std::make_shared<ProbabilisticModule>(in, out, std::move(options)));
  if (bounds) steps.emplace_back("bound", bounds);
}

/// The `mlp` of a head, with `last_gain` for its last layer if it is orthogonal.
ModulePtr make_mlp(const PolicyOptions& o, const Key& in, int64_t in_features, const Key& out, int64_t out_features,
                   double last_gain) {
  ModulePtr net = std::make_shared<Mlp>(in, out, MlpOptions{in_features, o.net.hidden, out_features, o.net.activation});
  initialize_layers(*net, o.init, last_gain);
  return net;
}

/// The same, on the first in key. In an environment, a head has one answer for all that is seen.
ModulePtr make_net(const ModuleConfig& config, const PolicyOptions& o, const Key& out, int64_t out_features,
                   double last_gain) {
  const Key result = config.out_keys(Keys{"action"}).at(0);
  const VectorInput input(config, out, has_environment(config) && (result[0] == "action" || result == Key("value")));
  return input.feeding(make_mlp(o, input.key(), input.width(), out, out_features, last_gain));
}

/// So that an orthogonal actor begins with no preference.
constexpr double kActorGain = 0.01;

/// If the config has an environment that says which choices of that part of `action` are allowed, makes `read`, which
/// holds the logits' key, keep to them. So the model does without the environment too.
void keep_to_legal(Steps& steps, Keys& read, const ModuleConfig& config, const Key& action, const ActorPart& part) {
  if (action[0] != "action" || !has_environment(config)) return;
  const Key key = part.under(beside_action("legal", action));
  const Spec* legal = config.find_input(key);
  if (legal == nullptr || legal->dtype != at::kBool || legal->shape != std::vector{part.width}) return;
  steps.emplace_back("mask", make_cloneable<MaskOrAll>(read[0], key));
  read.push_back(key);
}

ModulePtr build_probabilistic(const ModuleConfig& config) {
  const PolicyOptions o = read_fields(config, probabilistic_fields);
  if (o.distribution == "categorical" && !o.reparameterize)
    config.fail("reparameterize", "only a continuous distribution has it");
  Keys in = o.distribution == "categorical"
                ? expect_keys(config, "in_keys", config.in_keys(), {1, 2}, "[logits] or [logits, mask]")
                : expect_keys(config, "in_keys", config.in_keys(), {2}, "[loc, scale]");
  const Keys out = expect_keys(config, "out_keys", config.out_keys({"action", "log_prob"}), {1, 2},
                               "[action] or [action, log_prob]");
  const Spec* loc = config.find_input(in[0]);
  Steps steps;
  ActorPart part{.width = loc == nullptr || loc->shape.empty() ? 1 : loc->shape.back()};
  if (o.distribution == "categorical") {
    part.several = several_of(config, out[0]);
    if (in.size() == 1) keep_to_legal(steps, in, config, out[0], part);
  } else if (config.has("actions")) {
    config.fail("actions", "only a categorical distribution has it");
  }
  add_sampler(steps, config, o, in, out, part);
  return steps.size() == 1 ? steps[0].module : std::make_shared<SequentialTensorDict>(std::move(steps));
}

/// An actor's out keys, which are `usual` unless given. If only the action's is, the others are nested as it is.
Keys actor_keys(const ModuleConfig& config, const Keys& usual, const std::string& form) {
  Keys out = expect_keys(config, "out_keys", config.out_keys(usual), {1, usual.size()}, form + " or [action]");
  while (out.size() < usual.size()) out.push_back(beside_action(usual[out.size()], out[0]));
  return out;
}

/// One network, which writes `copies` numbers at `out` for each logit or element, and then the steps that `add` adds
/// for each part.
ModulePtr make_actor(const ModuleConfig& config, const PolicyOptions& o, const Key& out,
                     const std::vector<ActorPart>& parts, uint64_t copies,
                     c10::function_ref<void(Steps&, const ActorPart&)> add) {
  Keys pieces;
  std::vector<int64_t> widths;
  uint64_t width = 0;  // Unsigned, so that an absurd count is refused by the allocation instead of overflowing.
  for (const ActorPart& part : parts) {
    pieces.push_back(part.under(out));
    widths.push_back(static_cast<int64_t>(copies * static_cast<uint64_t>(part.width)));
    width += static_cast<uint64_t>(widths.back());
  }
  Steps steps{{"net", make_net(config, o, out, static_cast<int64_t>(width), kActorGain)}};
  if (parts[0].path.empty()) {
    add(steps, parts[0]);
    return std::make_shared<SequentialTensorDict>(std::move(steps));
  }
  steps[0].module = make_cloneable<NetInParts>(steps[0].module, out, pieces, widths);
  for (std::size_t k = 0; k < parts.size(); ++k) {
    Steps own;
    add(own, parts[k]);
    steps.emplace_back(c10::str("part", k), std::make_shared<SequentialTensorDict>(std::move(own)));
  }
  return std::make_shared<SequentialTensorDict>(std::move(steps));
}

/// Users write a second key for a second input, as a `value_head` takes it.
void check_is_mask(const ModuleConfig& config, const Key& key, int64_t choices) {
  const char* const hint = "; to read several entries, name the level that holds them, or concat them first";
  const Spec* mask = config.find_input(key);
  if (mask != nullptr && !mask->shape.empty() && mask->shape.back() != choices && mask->shape.back() != 1) {
    config.fail("in_keys", c10::str("the second key is a mask of ", choices, " choices, and ", quote_key(key),
                                    " has shape ", at::IntArrayRef(mask->shape), hint));
  }
  if (key[0] == "obs" && has_environment(config)) {
    TORCH_WARN("the actor takes ", quote_key(key), " as the mask of its allowed actions", hint);
  }
}

ModulePtr build_discrete_actor(const ModuleConfig& config) {
  const Keys in = expect_keys(config, "in_keys", config.in_keys(), {1, 2}, "[input] or [input, mask]");
  const Keys out = actor_keys(config, {"action", "log_prob", "logits"}, "[action, log_prob, logits]");
  const std::vector<ActorPart> parts = actor_parts(config, out[0], /*continuous=*/false);
  const PolicyOptions o = read_fields(config, actor_fields);
  const auto has_mask = [&](const ActorPart& part) {
    return in.size() == 2 && (part.path.empty() || config.find_input(part.under(in[1])) != nullptr);
  };
  if (in.size() == 2 && std::ranges::none_of(parts, has_mask)) {
    config.fail("in_keys",
                "the mask must be nested as the action is, with an entry such as " + parts[0].under(in[1]).str());
  }
  return make_actor(config, o, out[2], parts, 1, [&](Steps& steps, const ActorPart& part) {
    Keys read{part.under(out[2])};
    if (has_mask(part)) {
      read.push_back(part.under(in[1]));
      check_is_mask(config, read[1], part.width);
    } else {
      keep_to_legal(steps, read, config, out[0], part);
    }
    add_sampler(steps, config, o, read, Keys{out[0], out[1]}, part);
  });
}

ModulePtr build_continuous_actor(const ModuleConfig& config) {
  expect_keys(config, "in_keys", config.in_keys(), {1}, "[input]");
  const Keys out = actor_keys(config, {"action", "log_prob", "loc", "scale"}, "[action, log_prob, loc, scale]");
  const PolicyOptions o = read_fields(config, continuous_actor_fields, {"tanh_normal"});
  const std::vector<ActorPart> parts = actor_parts(config, out[0], /*continuous=*/true);
  const bool from_state = o.state_dependent_scale;
  if (const PolicyOptions usual; from_state ? o.initial_scale != usual.initial_scale : o.min_scale != usual.min_scale) {
    config.fail(from_state ? "initial_scale" : "min_scale",
                c10::str("it needs state_dependent_scale: ", from_state ? "false" : "true"));
  }
  return make_actor(config, o, out[2], parts, from_state ? 2 : 1, [&](Steps& steps, const ActorPart& part) {
    const Key loc = part.under(out[2]);
    const Key scale = part.under(out[3]);
    if (from_state) {
      steps.emplace_back("split", make_cloneable<LocScale>(loc, scale, o.min_scale));
    } else {
      steps.emplace_back("scale", make_cloneable<SharedScale>(loc, scale, part.width, o.initial_scale));
    }
    add_sampler(steps, config, o, Keys{loc, scale}, Keys{out[0], out[1]}, part);
  });
}

ModulePtr build_value_head(const ModuleConfig& config) {
  const Keys in = config.in_keys();
  const Keys out = expect_keys(config, "out_keys", config.out_keys(Keys{"value"}), {1}, "[value]");
  if (in.empty()) config.fail("in_keys", "in_keys must have a key or more");
  const PolicyOptions o = read_fields(config, head_fields);
  if (in.size() == 1) return make_net(config, o, out[0], 1, 1);
  const auto needs_features = [&](const Key& key) {
    return is_nested(config, key) || (has_environment(config) && config.find_input(key)->shape.size() > 1);
  };
  const auto is_floating = [&](const Key& key) { return at::isFloatingType(config.find_input(key)->dtype); };
  if (std::ranges::any_of(in, needs_features) || (has_environment(config) && std::ranges::none_of(in, is_floating)) ||
      (has_python_spaces(config) && !std::ranges::all_of(in, is_floating))) {
    const VectorInput input(config, in, out[0], "in_features");
    return input.feeding(make_mlp(o, out[0], input.width(), out[0], 1, 1));
  }
  int64_t width = 0;
  for (std::size_t i = 0; i < in.size(); ++i) width += config.input_shape(i).empty() ? 1 : config.input_shape(i).back();
  return std::make_shared<SequentialTensorDict>(
      Steps{{"concat", make_cloneable<Concat>(in, out, -1)}, {"net", make_mlp(o, out[0], width, out[0], 1, 1)}});
}

ModulePtr build_actor_critic(const ModuleConfig& config) {
  Steps steps;
  for (const char* part : {"trunk", "actor", "critic"}) steps.emplace_back(part, config.build(config.child(part)));
  return std::make_shared<SequentialTensorDict>(std::move(steps));
}

}  // namespace

void register_policies(Registry& registry) {
  registry.add_module("probabilistic", build_probabilistic,
                      {"Picks an action from a [distribution](modules.md#distributions). `in_keys` is `[logits]` or "
                       "`[logits, mask]` for `categorical`, and otherwise `[loc, scale]`. Without a mask, it keeps to "
                       "the `legal` of the config's `env`. `out_keys` is `[action, "
                       "log_prob]` unless given, and may be just the first.",
                       probabilistic_fields,
                       "inputs: {loc: {shape: [2]}, scale: {shape: [2]}}\nmodel: {type: probabilistic, in_keys: [loc, "
                       "scale], distribution: tanh_normal}"});
  registry.add_module(
      "discrete_actor", build_discrete_actor,
      {"An [`mlp`](#mlp), named `net`, and a [`probabilistic`](#probabilistic) step. It reads `[input]` or `[input, "
       "mask]`, where the bool mask is true for allowed actions; without one, it keeps to the `legal` of the config's "
       "`env`. It writes `[action, log_prob, logits]`, and the logits are not masked. To imitate recorded actions, "
       "give `out_keys` other names than the data's. For an action with [parts](agents.md#several-actions), each is "
       "nested as the action is.",
       actor_fields,
       "inputs: {obs: {shape: [4]}}\nmodel: {type: discrete_actor, in_keys: [obs], hidden: [64, 64], actions: 2}"});
  registry.add_module(
      "continuous_actor", build_continuous_actor,
      {"The same for continuous actions. It reads `[input]` and writes `[action, log_prob, loc, scale]`.",
       {continuous_actor_fields, {"tanh_normal"}},
       "inputs: {obs: {shape: [4]}}\nmodel: {type: continuous_actor, in_keys: [obs], hidden: [64, 64], actions: 2, "
       "low: -2, high: 2}"});
  registry.add_module(
      "value_head", build_value_head,
      {"An [`mlp`](#mlp) with an output of shape `[1]`. `out_keys` is `[value]` unless given. Several `in_keys`, such "
       "as `[obs, action]`, are concatenated, and the `mlp` is then named `net`.",
       head_fields, "inputs: {obs: {shape: [4]}}\nmodel: {type: value_head, in_keys: [obs], hidden: [64]}"});
  registry.add_module("actor_critic", build_actor_critic,
                      {"A sequence of three named modules, whose keys follow from theirs. In C++, "
                       "`dynamic_cast<SequentialTensorDict&>(*model).select_subsequence({\"action\"})` gives the trunk "
                       "and the actor alone.",
                       {Field("trunk", "").required(), Field("actor", "").required(), Field("critic", "").required()},
                       R"(inputs: {obs: {shape: [4]}, legal: {shape: [3], dtype: bool}}
model:
  type: actor_critic
  trunk: {type: mlp, in_keys: [obs], out_keys: [hidden], out_features: 64, activate_last: true}
  actor: {type: discrete_actor, in_keys: [hidden, legal], actions: 3}
  critic: {type: value_head, in_keys: [hidden]})"});
}

}  // namespace tensordict::detail
