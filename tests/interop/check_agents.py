"""Trains each sample agent with five seeds, exports it to ONNX, and lets ONNX Runtime play it in Gymnasium."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import onnxruntime
from check_environments import HOPPER_MODEL

# The task, the return that the median seed must reach, and overrides.
SAMPLES = {
    "ppo_cart_pole": ("CartPole-v1", 475, []),
    "dqn_cart_pole": ("CartPole-v1", 450, []),
    "ppo_pendulum": ("Pendulum-v1", -220, []),
    "sac_pendulum": ("Pendulum-v1", -190, []),
    "ppo_hopper": ("Hopper-v5", 1800, [f"env.path={HOPPER_MODEL}"]),
}
SEEDS = range(5)
EPISODE_SEEDS = range(10_000, 10_100)


def call(*command):
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{done.stderr}")


def mean_return(policy, task):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(policy, options)
    env = gymnasium.make(task)
    total = 0.0
    for seed in EPISODE_SEEDS:
        obs, _ = env.reset(seed=seed)
        over = False
        while not over:
            action = session.run(["action"], {"obs": obs[None].astype(np.float32)})[0][0]
            assert env.action_space.contains(action), f"{task} does not accept {action!r}"
            obs, reward, terminated, truncated, _ = env.step(action)
            total += float(reward)
            over = terminated or truncated
    return total / len(EPISODE_SEEDS)


def train_and_play(program, sample, seed):
    task, _, overrides = SAMPLES[sample]
    with tempfile.TemporaryDirectory() as scratch:
        run, policy = Path(scratch) / "run", Path(scratch) / "policy.onnx"
        settings = [f"train.seed={seed}", "train.threads=1", *overrides]
        call(program, "train", f"configs/{sample}.yaml", *settings, "--out", run)
        call(program, "export", run, "--output", policy, "--keys", "action")
        return mean_return(policy, task)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bin", type=Path)
    parser.add_argument("samples", nargs="*", choices=list(SAMPLES), help="by default, all")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="how many seeds train at once")
    args = parser.parse_args()
    missed = []
    with ProcessPoolExecutor(args.jobs) as pool:
        for sample in args.samples or SAMPLES:
            returns = list(pool.map(partial(train_and_play, args.bin / "tensordict", sample), SEEDS))
            median, target = statistics.median(returns), SAMPLES[sample][1]
            each = ", ".join(f"{value:.0f}" for value in returns)
            print(f"{sample}: median return {median:.0f} (seeds: {each}), target {target}", flush=True)
            if median < target:
                missed.append(sample)
    if missed:
        sys.exit(f"below the target: {', '.join(missed)}")


if __name__ == "__main__":
    main()
