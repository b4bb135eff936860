# PPO swings a pendulum up. This is the workload of RLtools' benchmark.
env: {type: pendulum, count: 4}

model:
  type: sequential
  modules:
    - {type: standardize, name: normalize, in_keys: [obs], out_keys: [features]}
    - type: continuous_actor
      name: actor
      in_keys: [features]
      hidden: [64, 64]
      distribution: normal
      state_dependent_scale: false
      initial_scale: 1  # half the range of the torque, which is 2
    - {type: value_head, name: critic, in_keys: [features], hidden: [64, 64]}

optimizer: {lr: 0.001, schedule: constant, weight_decay: 0}
train:
  algorithm: {type: ppo, rollout: 1024, epochs: 2, gamma: 0.9, lambda: 0.95, clip: 0.2}
  frames: 300000
  batch_size: 256
  threads: 1
