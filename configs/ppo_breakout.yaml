# PPO plays MinAtar's Breakout with that paper's conv net (Young and Tian, 2019). Needs: pip install minatar
env: {type: gymnasium, make: "minatar.gym:BaseEnv", args: {game: breakout, use_minimal_action_set: true}, count: 16}

model:
  type: sequential
  modules:
    - {type: convnet, in_keys: [obs], out_keys: [x], channels: [16], init: orthogonal}
    - {type: mlp, in_keys: [x], out_features: 128, activate_last: true, init: orthogonal}
    - {type: discrete_actor, name: actor, in_keys: [x], init: orthogonal}
    - {type: value_head, name: critic, in_keys: [x], init: orthogonal}

optimizer: {lr: 0.002, schedule: linear, final_lr: 0, eps: 1.0e-5, clip: 0.5}
train:
  algorithm: {type: ppo, rollout: 128, epochs: 4, entropy_weight: 0.01}
  frames: 1000000
  batch_size: 256
  threads: 1
