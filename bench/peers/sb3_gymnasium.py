"""Stable-Baselines3 at the settings of the agents' samples, on Python's environments and one thread.

Writes JSON: the frames, the updates, the seconds of training, and the return with the seconds that it took to measure.
"""

import argparse
import json
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from mpe2 import simple_spread_v4
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecMonitor, VecNormalize


class Board(BaseFeaturesExtractor):
    """MinAtar's network (Young and Tian, 2019), for its channels-last boards."""

    def __init__(self, space: gymnasium.spaces.Box) -> None:
        super().__init__(space, 128)
        self.conv = torch.nn.Conv2d(space.shape[-1], 16, 3)
        self.linear = torch.nn.Linear(16 * 8 * 8, 128)

    def forward(self, boards: torch.Tensor) -> torch.Tensor:
        return self.linear(self.conv(boards.permute(0, 3, 1, 2)).relu().flatten(1)).relu()


class Spread(DummyVecEnv):
    """Each agent of each simple_spread as one environment, so that all share the policy. They end together."""

    def __init__(self, count: int, seed: int) -> None:
        self.worlds = [simple_spread_v4.parallel_env() for _ in range(count)]
        self.agents = self.worlds[0].possible_agents
        self.first_seed = seed
        spaces = self.worlds[0].observation_space(self.agents[0]), self.worlds[0].action_space(self.agents[0])
        VecEnv.__init__(self, count * len(self.agents), *spaces)

    def get_attr(self, *_: object) -> list[Any]:
        return [None] * self.num_envs

    def reset(self) -> np.ndarray:
        seen = [world.reset(seed=self.first_seed + i)[0] for i, world in enumerate(self.worlds)]
        return np.array([obs[agent] for obs in seen for agent in self.agents])

    def step_wait(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        rows = []
        for world, actions in zip(self.worlds, self.actions.reshape(len(self.worlds), -1), strict=True):
            last, rewards, *_ = world.step(dict(zip(self.agents, actions, strict=True)))
            done = not world.agents
            obs = world.reset()[0] if done else last
            for agent in self.agents:
                info = {"TimeLimit.truncated": True, "terminal_observation": last[agent]} if done else {}
                rows.append((obs[agent], rewards[agent], done, info))
        seen, paid, ended, infos = zip(*rows, strict=True)
        return np.array(seen), np.array(paid, np.float32), np.array(ended), list(infos)


def by_id(name: str) -> Callable[[int, int], VecEnv]:
    return lambda count, seed: make_vec_env(lambda: gymnasium.make(name), count, seed=seed)


def breakout(count: int, seed: int) -> VecEnv:
    from minatar.gym import BaseEnv  # noqa: PLC0415  # It takes a second to import.

    return make_vec_env(lambda: BaseEnv("breakout", use_minimal_action_set=True), count, seed=seed)


def spread(count: int, seed: int) -> VecEnv:
    return VecMonitor(Spread(count, seed))


ENVIRONMENTS = {
    "ppo_pendulum": by_id("Pendulum-v1"),
    "sac_pendulum": by_id("Pendulum-v1"),
    "ppo_acrobot": by_id("Acrobot-v1"),
    "ppo_lunar_lander": by_id("LunarLander-v3"),
    "sac_half_cheetah": by_id("HalfCheetah-v5"),
    "ppo_breakout": breakout,
    "ppo_simple_spread": spread,
}
PENDULUM_NETWORKS = {"net_arch": [64, 64], "activation_fn": torch.nn.ReLU}
# The first two follow RL Baselines3 Zoo, as SAC on HalfCheetah does.
PPO_SETTINGS: dict[str, dict[str, Any]] = {
    "ppo_acrobot": {"n_steps": 256, "gae_lambda": 0.94},
    "ppo_lunar_lander": {"n_steps": 1024, "gae_lambda": 0.98, "gamma": 0.999, "ent_coef": 0.01},
    "ppo_breakout": {
        "n_steps": 128,
        "batch_size": 256,
        "ent_coef": 0.01,
        "learning_rate": lambda left: 2e-3 * left,
        "policy_kwargs": {"features_extractor_class": Board, "net_arch": []},
    },
    "ppo_simple_spread": {"n_steps": 100, "batch_size": 400, "gamma": 0.95, "learning_rate": lambda left: 1e-3 * left},
}


def ppo_pendulum(seed: int) -> BaseAlgorithm:
    return PPO(
        "MlpPolicy",
        VecNormalize(ENVIRONMENTS["ppo_pendulum"](4, seed), norm_reward=False),
        learning_rate=1e-3,
        n_steps=1024,
        batch_size=256,
        n_epochs=2,
        gamma=0.9,
        policy_kwargs={**PENDULUM_NETWORKS, "log_std_init": math.log(2)},
        seed=seed,
        device="cpu",
    )


def sac_pendulum(seed: int) -> BaseAlgorithm:
    return SAC(
        "MlpPolicy",
        ENVIRONMENTS["sac_pendulum"](1, seed),
        learning_rate=1e-3,
        buffer_size=10_000,
        batch_size=100,
        ent_coef="auto_0.5",
        policy_kwargs={**PENDULUM_NETWORKS},
        seed=seed,
        device="cpu",
    )


def make(sample: str, seed: int) -> BaseAlgorithm:
    if sample.endswith("pendulum"):
        return ppo_pendulum(seed) if sample == "ppo_pendulum" else sac_pendulum(seed)
    if sample not in PPO_SETTINGS:
        return SAC("MlpPolicy", ENVIRONMENTS[sample](1, seed), learning_starts=10_000, seed=seed, device="cpu")
    environment = ENVIRONMENTS[sample](16, 16 * seed)
    if sample == "ppo_acrobot":
        environment = VecNormalize(environment)
    return PPO("MlpPolicy", environment, n_epochs=4, seed=16 * seed, device="cpu", **PPO_SETTINGS[sample])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sample", choices=list(ENVIRONMENTS))
    parser.add_argument("frames", type=int)
    parser.add_argument("seed", type=int)
    parser.add_argument("report", type=Path)
    args = parser.parse_args()
    torch.set_num_threads(1)
    model = make(args.sample, args.seed)
    updates: list[None] = []
    optimizer = model.actor.optimizer if isinstance(model, SAC) else model.policy.optimizer
    optimizer.register_step_post_hook(lambda *_: updates.append(None))

    start, start_cpu = time.perf_counter(), time.process_time()
    model.learn(args.frames)
    trained = time.perf_counter()
    summary = {"frames": model.num_timesteps, "updates": len(updates), "seconds": trained - start}
    summary |= {"cpu_seconds": time.process_time() - start_cpu}
    tests = ENVIRONMENTS[args.sample](10, 10_000)
    if (learnt := model.get_vec_normalize_env()) is not None:
        tests = VecNormalize(tests, training=False, norm_reward=False)
        tests.obs_rms = learnt.obs_rms
    episodes = 10 if args.sample == "sac_half_cheetah" else 10 * tests.num_envs
    score, _ = evaluate_policy(model, tests, n_eval_episodes=episodes)
    args.report.write_text(
        json.dumps({**summary, "return": float(np.mean(score)), "evaluation_seconds": time.perf_counter() - trained})
    )


if __name__ == "__main__":
    main()
