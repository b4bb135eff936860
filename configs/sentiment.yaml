# A Tree-LSTM gives each phrase of a parsed review one of five classes. `accuracy` is that of whole reviews.
# The reviews here are made up. For the Stanford Sentiment Treebank:
#   tensordict train sentiment data.path=train.txt data.validation=0 --out runs/sst
#   tensordict eval runs/sst data.path=test.txt
data:
  type: brackets
  path: data/reviews.txt
  lowercase: true

model:
  type: sequential
  modules:
    - {type: embedding, name: words, in_keys: [token], out_keys: [x], embedding_dim: 48, init_std: 0.1}
    - {type: tree_lstm, name: phrases, in_keys: [x], out_keys: [h], hidden_size: 48}
    - {type: linear, name: head, in_keys: [h], out_keys: [logits], out_features: 5}

loss: {type: cross_entropy, in_keys: [logits, label]}

# Few steps and a strong decay do as much against overfitting as dropout, in less time.
optimizer: {lr: 0.02, schedule: linear, final_lr: 0, weight_decay: 0.3}
train: {steps: 350, batch_size: 64, eval_every: 0}
