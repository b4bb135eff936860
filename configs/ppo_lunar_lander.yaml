# PPO lands Gymnasium's LunarLander, with RL Baselines3 Zoo's settings. Needs: pip install 'gymnasium[box2d]'
env: {type: gymnasium, id: LunarLander-v3, count: 16}

model:
  type: sequential
  modules:
    - {type: discrete_actor, name: actor, in_keys: [obs], hidden: [64, 64], activation: tanh, init: orthogonal}
    - {type: value_head, name: critic, in_keys: [obs], hidden: [64, 64], activation: tanh, init: orthogonal}

optimizer: {lr: 0.0003, schedule: constant, eps: 1.0e-5, clip: 0.5}
train:
  algorithm: {type: ppo, rollout: 1024, epochs: 4, gamma: 0.999, lambda: 0.98, entropy_weight: 0.01}
  frames: 1000000
  batch_size: 64
  threads: 1
