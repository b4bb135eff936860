# The task of char_gpt.yaml, with a recipe that reaches its loss in far fewer steps: today's block, and Muon.
data:
  type: text
  context: 64
  validation: 0.1

model:
  type: transformer
  in_keys: [tokens]
  out_keys: [logits]
  width: 128
  heads: 4
  decoder_layers: 2
  positions: rotary
  rotary_base: 1000
  norm: rms
  norm_weights: false
  qk_norm: true
  embedding_norm: true
  activation: squared_relu
  bias: false
  tie_head: false
  zero_init: true
  init_std: 0.05
  embedding_std: 1

loss:
  type: cross_entropy
  in_keys: [logits, targets]

optimizer:
  type: muon
  lr: 0.025
  momentum: 0.9
  schedule: linear
  final_lr: 0
  weight_decay: 0
  betas: [0.8, 0.95]
  adamw_lr: 0.1
  groups:
    head: {lr: 0.006}

train:
  steps: 350
  batch_size: 12
  precision: auto
