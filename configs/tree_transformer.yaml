# A Transformer reads the moves on the path to a node of the whole tic-tac-toe tree, and predicts the optimal replies.
# `accuracy` is the share of held-out positions in which its choice is optimal. No training path passes through one.
data:
  type: tree
  game: {rows: 3, columns: 3, k: 3}
  sample: paths
  keys: [move, legal, optimal]
  validation: 0.1

model:
  type: transformer
  in_keys: [path.move, mask]
  out_keys: [logits]
  encoder_layers: 3
  decoder_layers: 0
  width: 64
  heads: 4
  hidden_width: 128
  init_std: 0.1
  pool: mean
  out_features: 9

loss: {type: cross_entropy, in_keys: [logits, optimal, legal]}

optimizer: {lr: 0.003, final_lr: 0.00003, warmup_steps: 100, betas: [0.9, 0.99], weight_decay: 0.1, clip: 1.0}

train: {steps: 4000, batch_size: 128, seed: 0, eval_every: 500}
