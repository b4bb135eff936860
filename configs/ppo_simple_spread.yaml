# PPO teaches three particles one policy that covers three landmarks. Needs: pip install mpe2
env: {type: pettingzoo, make: "mpe2.simple_spread_v4:parallel_env", count: 16}

model:
  type: sequential
  modules:
    - {type: discrete_actor, name: actor, in_keys: [obs], hidden: [64, 64], activation: tanh, init: orthogonal}
    - {type: value_head, name: critic, in_keys: [obs], hidden: [64, 64], activation: tanh, init: orthogonal}

optimizer: {lr: 0.001, schedule: linear, final_lr: 0, eps: 1.0e-5, clip: 0.5}
train:
  algorithm: {type: ppo, rollout: 100, epochs: 4, gamma: 0.95}
  frames: 960000
  batch_size: 400
  threads: 1
