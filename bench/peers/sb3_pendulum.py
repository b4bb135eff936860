"""Stable-Baselines3 at the settings of configs/ppo_pendulum.yaml or sac_pendulum.yaml, on one thread.

Writes JSON: the frames, the updates, the seconds of training, and the return with the seconds that it took to measure.
"""

import argparse
import json
import math
import time
from pathlib import Path

import torch
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

NETWORKS = {"net_arch": [64, 64], "activation_fn": torch.nn.ReLU}


def ppo(seed: int) -> BaseAlgorithm:
    return PPO(
        "MlpPolicy",
        VecNormalize(make_vec_env("Pendulum-v1", 4), norm_reward=False),
        learning_rate=1e-3,
        n_steps=1024,
        batch_size=256,
        n_epochs=2,
        gamma=0.9,
        gae_lambda=0.95,
        clip_range=0.2,
        ent_coef=0,
        policy_kwargs={**NETWORKS, "log_std_init": math.log(2)},
        seed=seed,
        device="cpu",
    )


def sac(seed: int) -> BaseAlgorithm:
    return SAC(
        "MlpPolicy",
        "Pendulum-v1",
        learning_rate=1e-3,
        buffer_size=10_000,
        learning_starts=100,
        batch_size=100,
        tau=0.005,
        gamma=0.99,
        ent_coef="auto_0.5",
        policy_kwargs={**NETWORKS},
        seed=seed,
        device="cpu",
    )


def main() -> None:
    makers = {"ppo_pendulum": ppo, "sac_pendulum": sac}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sample", choices=list(makers))
    parser.add_argument("frames", type=int)
    parser.add_argument("seed", type=int)
    parser.add_argument("report", type=Path)
    args = parser.parse_args()
    torch.set_num_threads(1)
    model = makers[args.sample](args.seed)
    updates: list[None] = []
    optimizer = model.actor.optimizer if isinstance(model, SAC) else model.policy.optimizer
    optimizer.register_step_post_hook(lambda *_: updates.append(None))

    start = time.perf_counter()
    model.learn(args.frames)
    trained = time.perf_counter()
    tests = make_vec_env("Pendulum-v1", 100, seed=10_000)
    if (learnt := model.get_vec_normalize_env()) is not None:
        tests = VecNormalize(tests, training=False, norm_reward=False)
        tests.obs_rms = learnt.obs_rms
    score, _ = evaluate_policy(model, tests, n_eval_episodes=100)
    summary = {"frames": model.num_timesteps, "updates": len(updates), "seconds": trained - start, "return": score}
    args.report.write_text(json.dumps({**summary, "evaluation_seconds": time.perf_counter() - trained}))


if __name__ == "__main__":
    main()
