// The tables of the agents' options.

#include <tensordict/models/rl/agents/agent.h>

namespace tensordict::detail {
namespace {

Fields shared_agent_fields(auto& o) {
  return {Field("rollout", o.rollout, "Steps of each instance between updates.").at_least(1),
          Field("gamma", o.gamma, "The discount.").within(0, 1),
          Field("normalize_reward", o.normalize_reward,
                "Divides rewards by the spread of the discounted returns so far, and keeps them within 10 of zero."),
          Field("eval_episodes", o.eval_episodes, "How many episodes an evaluation plays.")
              .within(1, rl::EvaluationOptions::kMostEpisodes)};
}

Fields clip_and_weights(auto& o) {
  return {Field("clip", o.clip, "How far from 1 a ratio of probabilities is still rewarded.").at_least(0),
          Field("value_weight", o.value_weight, "Of the value's mean squared error.").at_least(0),
          Field("entropy_weight", o.entropy_weight, "Of the entropy.").at_least(0)};
}

Field replaced_loss(const char* name, const char* usual) {
  return Field(name, "[Another loss](agents.md#a-loss-of-your-own). `optimizer.groups` knows its weights by this name.")
      .otherwise(usual);
}

Fields off_policy_fields(rl::OffPolicyOptions& o) {
  return shared_agent_fields(o) +
         Fields{Field("updates", o.updates, "From the replay buffer, after each rollout. The two make a round.")
                    .at_least(1),
                Field("rounds", o.rounds, "In a step.").at_least(0).otherwise("as many as fit in 250 frames, or one"),
                Field("warmup", o.warmup, "Frames of random actions before the first update.").at_least(0),
                Field("capacity", o.capacity, "Of the buffer, in frames; at least `env.count`."),
                Field("n_step", o.n_step, "How many rewards a target adds up.").at_least(1),
                Field("priority_alpha", o.priority_alpha, "Above 0, rows are drawn by their last error to this power.")
                    .within(0, 1),
                Field("priority_beta", o.priority_beta, "How much of that bias is undone at first. It rises to 1.")
                    .within(0, 1),
                Field("tau", o.tau, "The share by which the targets move.").within(0, 1),
                Field("target_every", o.target_every, "After how many updates they do.").at_least(1)};
}

}  // namespace

Fields ppo_loss_fields(rl::PpoLossOptions& o) { return clip_and_weights(o); }

Fields ppo_fields(rl::PpoOptions& o) {
  return shared_agent_fields(o) + clip_and_weights(o) +
         Fields{Field("epochs", o.epochs, "Passes over a rollout.").at_least(1),
                Field("lambda", o.lambda, "Of generalised advantage estimation.").within(0, 1),
                Field("normalize_advantage", o.normalize_advantage, "In each batch of more than one row."),
                Field("sequence_length", o.sequence_length,
                      "Through how many steps a recurrent policy's gradient goes. It must divide a longer `rollout`.")
                    .at_least(1),
                replaced_loss("loss", "`ppo_loss`, with `clip` and the two weights")};
}

Fields sac_fields(rl::SacOptions& o) {
  return off_policy_fields(o.off_policy) +
         Fields{Field("critic",
                      "A module that writes `value`, which is built twice. It sees what the model writes, and `action` "
                      "as it lies from -1 to 1. For `optimizer.groups`, the two are `critics`.")
                    .otherwise("`{type: value_head, in_keys: [obs, action], hidden: [256, 256]}`"),
                Field("temperature", o.temperature, "The weight of the entropy, at the start.").within(1e-12, 1e6),
                Field("learn_temperature", o.learn_temperature, "For `optimizer.groups`, it is `log_temperature`."),
                Field("target_entropy", o.target_entropy, "Of the action as it lies from -1 to 1.")
                    .within(-1e6, 1e6)
                    .otherwise("minus the action's width"),
                replaced_loss("critic_loss", "`sac_critic_loss`"),
                replaced_loss("actor_loss", "`sac_actor_loss`")};
}

Fields dqn_fields(rl::DqnOptions& o) {
  return off_policy_fields(o.off_policy) +
         Fields{
             Field("final_epsilon", o.final_epsilon, "The share of random actions falls from 1 to this.").within(0, 1),
             Field("exploration", o.exploration, "The share of the run over which it falls.").within(0, 1),
             replaced_loss("loss", "`dqn_loss`")};
}

}  // namespace tensordict::detail
