# SAC swings a pendulum up. This is the workload of RLtools' benchmark.
env: {type: pendulum}

model: {type: continuous_actor, in_keys: [obs], hidden: [64, 64]}

optimizer: {lr: 0.001, schedule: constant, weight_decay: 0}
train:
  algorithm:
    type: sac
    critic: {type: value_head, in_keys: [obs, action], hidden: [64, 64]}
    warmup: 100
    gamma: 0.99
    tau: 0.005
    temperature: 0.5
  frames: 10000
  batch_size: 100
  threads: 1
