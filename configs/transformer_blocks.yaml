# An encoder-decoder on sequences of vectors, spelled out block by block. To see its steps and shapes:
#   tensordict check configs/transformer_blocks.yaml
# With a batch of 8 it reads source [8, 3, 5] and target [8, 10, 6], and writes prediction [8, 10, 6].
inputs:
  source: {shape: [3, 5]}
  target: {shape: [10, 6]}

model:
  type: sequential
  modules:
    - {type: sequence_embedding, name: source_embedding, in_keys: [source], out_keys: [memory], width: 32}
    - {type: encoder_block, name: encoder, repeat: 6, in_keys: [memory], out_keys: [memory], heads: 2}
    - {type: layer_norm, name: encoder_norm, in_keys: [memory], out_keys: [memory]}

    - {type: sequence_embedding, name: target_embedding, in_keys: [target], out_keys: [hidden], width: 32}
    - {type: decoder_block, name: decoder, repeat: 6, in_keys: [hidden, memory], out_keys: [hidden], heads: 2}
    - {type: layer_norm, name: decoder_norm, in_keys: [hidden], out_keys: [hidden]}

    - {type: linear, name: head, in_keys: [hidden], out_keys: [prediction], out_features: 6}
