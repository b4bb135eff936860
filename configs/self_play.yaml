# A policy-value network learns tic-tac-toe from its own searches, as in AlphaZero.
# `accuracy` is the share of all games against perfect play, as either side, that it does not lose.
data:
  type: self_play
  game: {rows: 3, columns: 3, k: 3}
  games: 256
  play_every: 50
  simulations: 32
  random_moves: 5
  temperature: 0.5
  buffer: 20000

model:
  type: sequential
  modules:
    - {type: mlp, name: trunk, in_keys: [board], out_keys: [hidden], hidden: [128], out_features: 128,
       activation: relu, activate_last: true}
    - {type: linear, name: policy_head, in_keys: [hidden], out_keys: [logits], out_features: 9}
    - {type: linear, name: value_head, in_keys: [hidden], out_keys: [value], out_features: 1}
    - {type: tanh, in_keys: [value], out_keys: [value]}

loss:
  type: weighted_sum
  terms:
    - {type: cross_entropy, in_keys: [logits, policy, legal], out_keys: [policy_loss]}
    - {type: mse, in_keys: [value, outcome], out_keys: [value_loss]}

optimizer: {lr: 0.003, final_lr: 0.0001, warmup_steps: 50, weight_decay: 0.01, clip: 1.0}

train: {steps: 10000, batch_size: 256, seed: 0, threads: 1, eval_every: 1000, checkpoint_every: 1000}
