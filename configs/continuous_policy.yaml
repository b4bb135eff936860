# A Gaussian policy squashed into [low, high], trained to make recorded actions likely.
# For your own recordings, with the keys obs and action (a vector):
#   tensordict train configs/continuous_policy.yaml data.path=FILE model.actions=N model.low=-2 model.high=2
data:
  type: tensordict
  path: data/forces.safetensors

model:
  type: continuous_actor
  in_keys: [obs]
  # Under policy, so that the actor's choice does not replace the recorded action.
  out_keys: [policy.action, policy.log_prob, policy.loc, policy.scale]
  hidden: [64, 64]
  activation: tanh
  actions: 2
  distribution: tanh_normal
  low: -1
  high: 1

loss:
  type: nll
  in_keys: [policy.loc, policy.scale, action]

optimizer: {lr: 0.003, clip: 1}
train: {steps: 1000, batch_size: 128, eval_every: 250}
