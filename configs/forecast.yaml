# A Transformer reads the last 24 hours of a site, and forecasts its demand for each of the next six.
# For your own series, change data.path, data.columns and data.group; docs/tables.md explains them.
#   tensordict run RUN --input configs/data/demand.csv --output forecast.csv
data:
  type: table
  path: data/demand.csv
  columns: {past: [temperature, demand], future: [demand]}
  windows: {past: [-23, 0], future: [1, 6]}
  group: site

model:
  type: sequential
  modules:
    - {type: standardize, in_keys: [past]}
    - type: transformer
      in_keys: [past]
      out_keys: [forecast]
      width: 32
      encoder_layers: 2
      decoder_layers: 0
      pool: last
      out_features: 6
      init_std: 0.08
    # From about -1 to 1 back to the units of the file.
    - {type: standardize, in_keys: [forecast], restore: future}

loss: {type: mae, in_keys: [forecast, future]}

optimizer: {lr: 5.0e-3, final_lr: 1.0e-4, warmup_steps: 50}
train: {steps: 800, batch_size: 32, eval_every: 200}
