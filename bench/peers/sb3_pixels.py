"""Stable-Baselines3's PPO with its Atari conv net, on frames of noise and one thread.

Writes JSON: the frames, the updates, the parameters and the seconds of training.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env


class Noise(gymnasium.Env[Any, Any]):
    def __init__(self) -> None:
        self.observation_space = gymnasium.spaces.Box(0, 255, (4, 84, 84), np.uint8)
        self.action_space = gymnasium.spaces.Discrete(3)
        self.frames = np.random.default_rng(0).integers(256, size=(16, 4, 84, 84), dtype=np.uint8)
        self.time = 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed, options=options)
        return self.frames[self.time % 16], {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.time += 1
        return self.frames[self.time % 16], float(action == 1), self.time % 100 == 0, False, {}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("frames", type=int)
    parser.add_argument("seed", type=int)
    parser.add_argument("report", type=Path)
    args = parser.parse_args()
    torch.set_num_threads(1)
    model = PPO(
        "CnnPolicy",
        make_vec_env(Noise, 8),
        learning_rate=2.5e-4,
        n_steps=128,
        batch_size=256,
        n_epochs=4,
        clip_range=0.1,
        ent_coef=0.01,
        seed=args.seed,
        device="cpu",
    )
    updates: list[None] = []
    model.policy.optimizer.register_step_post_hook(lambda *_: updates.append(None))

    start = time.perf_counter()
    model.learn(args.frames)
    summary = {"frames": model.num_timesteps, "updates": len(updates), "seconds": time.perf_counter() - start}
    parameters = sum(weight.numel() for weight in model.policy.parameters())
    args.report.write_text(json.dumps({**summary, "parameters": parameters}))


if __name__ == "__main__":
    main()
