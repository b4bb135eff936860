# Pig, a game of dice and extra turns, learnt by self-play. `score` and `elo` are against a search with random games.
data:
  type: self_play
  game: {type: pig}
  policy: gumbel
  simulations: 32
  games: 128
  play_every: 50
  lambda: 0.7
  buffer: 50000
  opponent: rollouts:20

model:
  type: sequential
  modules:
    - {type: mlp, name: trunk, in_keys: [board], out_keys: [hidden], hidden: [64], out_features: 64,
       activate_last: true}
    - {type: linear, name: policy_head, in_keys: [hidden], out_keys: [logits], out_features: 8}
    - {type: linear, name: value_head, in_keys: [hidden], out_keys: [value], out_features: 1}
    - {type: tanh, in_keys: [value], out_keys: [value]}

loss:
  type: weighted_sum
  terms:
    - {type: cross_entropy, in_keys: [logits, policy, legal], out_keys: [policy_loss]}
    - {type: mse, in_keys: [value, outcome], out_keys: [value_loss]}

optimizer: {lr: 0.01, final_lr: 0.0001, warmup_steps: 50}

train: {steps: 3000, batch_size: 256, seed: 0, threads: 1, eval_every: 500, checkpoint_every: 500}
