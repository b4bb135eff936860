# PPO swings up Gymnasium's Acrobot, with RL Baselines3 Zoo's settings. Needs: pip install gymnasium
env: {type: gymnasium, id: Acrobot-v1, count: 16}

model:
  type: sequential
  modules:
    - {type: standardize, in_keys: [obs]}
    - {type: discrete_actor, name: actor, in_keys: [obs], hidden: [64, 64], activation: tanh, init: orthogonal}
    - {type: value_head, name: critic, in_keys: [obs], hidden: [64, 64], activation: tanh, init: orthogonal}

optimizer: {lr: 0.0003, schedule: constant, eps: 1.0e-5, clip: 0.5}
train:
  algorithm: {type: ppo, rollout: 256, epochs: 4, lambda: 0.94, normalize_reward: true}
  frames: 200000
  batch_size: 64
  threads: 1
