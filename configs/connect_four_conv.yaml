# Connect Four, learnt by self-play with a small residual conv net, as in AlphaZero.
# `score` and `elo` are against a search with 1,000 random games a move.
data:
  type: self_play
  game: {type: k_in_a_row, rows: 6, columns: 7, k: 4, gravity: true}
  policy: gumbel
  c_scale: 0.2
  simulations: 16
  games: 128
  play_every: 25
  random_moves: 10
  lambda: 0.8
  buffer: 30000
  opponent: rollouts:1000

model:
  type: sequential
  modules:
    - {type: reshape, in_keys: [board], out_keys: [planes], shape: [2, 6, 7]}
    - {type: conv, name: stem, in_keys: [planes], out_channels: 16, padding: 1}
    - type: residual
      name: blocks
      repeat: 2
      in_keys: [planes]
      module:
        type: sequential
        repeat: 2
        modules:
          - {type: batch_norm, in_keys: [planes]}
          - {type: relu, in_keys: [planes]}
          - {type: conv, in_keys: [planes], out_channels: 16, padding: 1, bias: false}
    - {type: batch_norm, name: norm, in_keys: [planes]}
    - {type: relu, in_keys: [planes]}
    - {type: flatten, in_keys: [planes], out_keys: [hidden]}
    - {type: linear, name: policy_head, in_keys: [hidden], out_keys: [logits], out_features: 7}
    - {type: mlp, name: value_head, in_keys: [hidden], out_keys: [value], hidden: [32], out_features: 1}
    - {type: tanh, in_keys: [value], out_keys: [value]}

loss:
  type: weighted_sum
  terms:
    - {type: cross_entropy, in_keys: [logits, policy, legal], out_keys: [policy_loss]}
    - {type: mse, in_keys: [value, outcome], out_keys: [value_loss]}

optimizer: {lr: 0.005, schedule: linear, final_lr: 0.0001, warmup_steps: 50, weight_decay: 0.05, clip: 1.0}

train: {steps: 3000, batch_size: 256, seed: 0, threads: 1, eval_every: 1000, checkpoint_every: 1000}
