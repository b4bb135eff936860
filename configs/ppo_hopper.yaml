# PPO teaches MuJoCo's one-legged robot to hop, with CleanRL's settings. The model file is Gymnasium's:
#   tensordict train configs/ppo_hopper.yaml env.path=.../gymnasium/envs/mujoco/assets/hopper.xml
env:
  type: hopper
  path:

model:
  type: sequential
  modules:
    - {type: standardize, name: normalize, in_keys: [obs], out_keys: [features]}
    - {type: clamp, name: limit, in_keys: [features], low: -10, high: 10}
    - type: continuous_actor
      name: actor
      in_keys: [features]
      hidden: [64, 64]
      activation: tanh
      init: orthogonal
      distribution: normal
      state_dependent_scale: false
    - {type: value_head, name: critic, in_keys: [features], hidden: [64, 64], activation: tanh, init: orthogonal}

optimizer: {lr: 0.0003, schedule: linear, final_lr: 0, weight_decay: 0, eps: 1.0e-5, clip: 0.5}
train:
  algorithm: {type: ppo, rollout: 2048, epochs: 10, value_weight: 0.25, normalize_reward: true}
  frames: 1000000
  batch_size: 64
  checkpoint_every: 50
  threads: 1
