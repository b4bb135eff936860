# An encoder-decoder Transformer that rewrites dates: "25th of December 2026" becomes "2026-12-25".
# To train on your own tab-separated source and target lines instead, add data.path=FILE to the command.
data:
  type: pairs
  sample: dates

model:
  type: transformer
  in_keys: [source, source_mask, tokens]
  out_keys: [logits]
  width: 64
  heads: 4
  encoder_layers: 2
  decoder_layers: 2
  init_std: 0.08

loss:
  type: cross_entropy
  in_keys: [logits, targets, target_mask]

optimizer:
  lr: 3.0e-3
  final_lr: 1.0e-5
  warmup_steps: 100
  betas: [0.9, 0.98]
  clip: 1.0

train:
  steps: 1500
  batch_size: 64
  eval_every: 250
