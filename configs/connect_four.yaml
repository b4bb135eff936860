# Connect Four, learnt by self-play alone. `score` and `elo` are against a search with 1,000 random games a move.
data:
  type: self_play
  game: {type: k_in_a_row, rows: 6, columns: 7, k: 4, gravity: true}
  policy: gumbel
  c_scale: 0.2
  simulations: 32
  games: 256
  play_every: 40
  random_moves: 10
  lambda: 0.8
  buffer: 200000
  opponent: rollouts:1000

model:
  type: sequential
  modules:
    - {type: linear, name: stem, in_keys: [board], out_keys: [hidden], out_features: 128}
    - type: residual
      repeat: 3
      in_keys: [hidden]
      module: {type: mlp, in_keys: [hidden], hidden: [192], out_features: 128}
    - {type: relu, in_keys: [hidden]}
    - {type: linear, name: policy_head, in_keys: [hidden], out_keys: [logits], out_features: 7}
    - {type: linear, name: value_head, in_keys: [hidden], out_keys: [value], out_features: 1}
    - {type: tanh, in_keys: [value], out_keys: [value]}

loss:
  type: weighted_sum
  terms:
    - {type: cross_entropy, in_keys: [logits, policy, legal], out_keys: [policy_loss]}
    - {type: mse, in_keys: [value, outcome], out_keys: [value_loss]}

optimizer: {lr: 0.003, schedule: linear, final_lr: 0.00003, warmup_steps: 200, weight_decay: 0.05, clip: 1.0}

train: {steps: 24000, batch_size: 512, seed: 0, threads: 1, eval_every: 4000, checkpoint_every: 4000}
