# A character-level GPT, after nanoGPT's CPU recipe. Name any text file with data.path=FILE.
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
  decoder_layers: 4
  bias: false

loss:
  type: cross_entropy
  in_keys: [logits, targets]

optimizer:
  lr: 1.0e-3
  final_lr: 1.0e-4
  warmup_steps: 100
  betas: [0.9, 0.99]
  weight_decay: 0.1
  clip: 1.0

train:
  steps: 2000
  batch_size: 12
  eval_every: 500
