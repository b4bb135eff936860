# The task of tree_transformer.yaml, on forests: a batch is the paths to some nodes of the tic-tac-toe tree, with each
# node in it once. A node attends to the moves that led to it, and every node learns its optimal replies.
data:
  type: tree
  game: {rows: 3, columns: 3, k: 3}
  sample: ancestors
  keys: [move, legal, optimal]
  validation: 0.1

model:
  type: transformer
  attend: ancestors
  in_keys: [move]
  out_keys: [logits]
  context: 10
  decoder_layers: 3
  width: 64
  heads: 4
  hidden_width: 128
  init_std: 0.1
  out_features: 9

loss: {type: cross_entropy, in_keys: [logits, optimal, legal]}

optimizer: {lr: 0.003, final_lr: 0.00003, warmup_steps: 100, betas: [0.9, 0.99], weight_decay: 0.1, clip: 1.0}

train: {steps: 2000, batch_size: 128, seed: 0, eval_every: 500}
