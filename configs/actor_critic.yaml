# A discrete actor and a critic on one trunk, trained to imitate recorded actions and to predict returns.
# For your own recordings, with the keys obs, action (integers) and return:
#   tensordict train configs/actor_critic.yaml data.path=FILE model.actor.actions=N
data:
  type: tensordict
  path: data/thrusters.safetensors
  accuracy: [policy.action, action]

model:
  type: actor_critic
  trunk:
    {type: mlp, in_keys: [obs], out_keys: [hidden], hidden: [64], out_features: 64, activation: tanh, activate_last: true}
  actor:
    type: discrete_actor
    in_keys: [hidden]
    # Under policy, so that the actor's choice does not replace the recorded action.
    out_keys: [policy.action, policy.log_prob, policy.logits]
    actions: 4
  critic: {type: value_head, in_keys: [hidden], out_keys: [value], hidden: [64]}

loss:
  type: weighted_sum
  terms:
    - {type: cross_entropy, in_keys: [policy.logits, action]}
    - {type: mse, in_keys: [value, return], weight: 0.5}

optimizer: {lr: 0.005}
train: {steps: 1000, batch_size: 128, eval_every: 250}
