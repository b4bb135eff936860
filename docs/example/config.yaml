# wave, fourier and huber are the types that main.cpp adds.
data: {type: wave}

model:
  type: sequential
  modules:
    - {type: fourier, name: features, in_keys: [x], out_keys: [hidden], frequencies: 32}
    - {type: mlp, name: head, in_keys: [hidden], out_keys: [prediction], hidden: [32], out_features: 1}

loss: {type: huber, in_keys: [prediction, y], delta: 0.5}

optimizer: {lr: 0.01}
train: {steps: 300, batch_size: 64, eval_every: 100}
