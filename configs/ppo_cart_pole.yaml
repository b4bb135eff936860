# PPO balances a pole on a cart. The settings follow RL Baselines3 Zoo's for CartPole-v1.
env: {type: cart_pole, count: 8}

model:
  type: sequential
  modules:
    - {type: discrete_actor, name: actor, in_keys: [obs], hidden: [64, 64], activation: tanh, init: orthogonal}
    - {type: value_head, name: critic, in_keys: [obs], hidden: [64, 64], activation: tanh, init: orthogonal}

optimizer: {lr: 0.001, schedule: linear, final_lr: 0, weight_decay: 0, eps: 1.0e-5, clip: 0.5}
train:
  algorithm: {type: ppo, rollout: 32, epochs: 20, gamma: 0.98, lambda: 0.8}
  frames: 100000
  batch_size: 256
  threads: 1
