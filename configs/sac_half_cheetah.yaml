# SAC teaches Gymnasium's HalfCheetah to run, with RL Baselines3 Zoo's settings. Needs: pip install 'gymnasium[mujoco]'
env: {type: gymnasium, id: HalfCheetah-v5}

model: {type: continuous_actor, in_keys: [obs], hidden: [256, 256]}

optimizer: {lr: 0.0003, schedule: constant}
train:
  algorithm: {type: sac, warmup: 10000, eval_episodes: 10}
  frames: 100000
  batch_size: 256
  threads: 1
