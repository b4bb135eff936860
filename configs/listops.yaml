# A child-sum Tree-LSTM works out nested expressions such as ( MAX 2 9 ( MIN 4 7 ) 0 ), from the values of whole ones.
# For other expressions, give data.path a table with the columns `label` and `tree`.
#   tensordict run RUN --input configs/data/listops.tsv --output values.csv
data:
  type: brackets
  path: data/listops.tsv
  columns: {tree: tree, label: label}
  head: token

model:
  type: sequential
  modules:
    - {type: embedding, name: symbols, in_keys: [token], out_keys: [x], embedding_dim: 128}
    - {type: tree_lstm, name: values, in_keys: [x], out_keys: [h], hidden_size: 128}
    - {type: linear, name: head, in_keys: [h], out_keys: [logits], out_features: 10}

loss: {type: cross_entropy, in_keys: [logits, label]}

optimizer: {lr: 0.003, schedule: linear, final_lr: 0}
train: {steps: 1000, batch_size: 64, eval_every: 250}
