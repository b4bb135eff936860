# Double DQN balances a pole on a cart. The actor's logits are the values of its actions.
env: {type: cart_pole}

model: {type: discrete_actor, in_keys: [obs], hidden: [128, 128]}

optimizer: {lr: 0.002, schedule: linear, final_lr: 0, weight_decay: 0, clip: 10}
train:
  algorithm:
    type: dqn
    warmup: 1000
    rollout: 256
    updates: 128
    n_step: 5
    target_every: 128
    tau: 1
    exploration: 0.16
    final_epsilon: 0.04
  frames: 50000
  batch_size: 64
  threads: 1
