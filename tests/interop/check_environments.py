"""Plays whole episodes in Gymnasium, and the same seeds and actions in the built-in environments."""

import subprocess
import sys
import tempfile
from pathlib import Path

import gymnasium
import numpy as np
from safetensors.numpy import load_file, save_file

HOPPER_MODEL = Path(gymnasium.__file__).parent / "envs/mujoco/assets/hopper.xml"
EPISODES = 30


def balance(obs, seed, rng):
    """By the seed: falls at once, runs off the track, or lasts until the time limit."""
    return [rng.integers(2), int(obs[2] + obs[3] > 0.1), int(obs @ [0.1, 0.5, 5, 1] > 0)][seed % 3]


def swing(obs, seed, rng):
    """Beyond the bounds at random, or with the motion, up to the greatest speed."""
    return np.float32([rng.uniform(-3, 3) if seed % 2 else 2 * np.sign(obs[2])])


def twitch(_obs, seed, rng):
    return np.float32(rng.uniform(-1, 1, 3) * seed / EPISODES)


TASKS = {
    "CartPole-v1": ("{type: cart_pole}", balance),
    "Pendulum-v1": ("{type: pendulum}", swing),
    "Hopper-v5": (f"{{type: hopper, path: '{HOPPER_MODEL}'}}", twitch),
}


def play(name, policy, seed):
    env = gymnasium.make(name)
    rng = np.random.default_rng(seed)
    first, _ = env.reset(seed=seed)
    obs, actions, steps = first, [], []
    while not steps or not any(steps[-1][2:]):
        actions.append(policy(obs, seed, rng))
        steps.append(env.step(actions[-1])[:4])
        obs = steps[-1][0]
    columns = zip(("obs", "reward", "terminated", "truncated"), zip(*steps, strict=True), strict=True)
    return np.array(actions), {"first": first[None], **{f"steps.{key}": np.array(values) for key, values in columns}}


def main():
    for name, (config, policy) in TASKS.items():
        episodes = [play(name, policy, seed) for seed in range(EPISODES)]
        with tempfile.TemporaryDirectory() as scratch:
            given, taken = Path(scratch) / "actions.safetensors", Path(scratch) / "episodes.safetensors"
            save_file({str(seed): actions for seed, (actions, _) in enumerate(episodes)}, given)
            subprocess.run([Path(sys.argv[1]) / "environment_probe", config, given, taken], check=True)
            ours = load_file(taken)
        furthest = 0.0
        for seed, (_, theirs) in enumerate(episodes):
            for key, expected in theirs.items():
                got = ours[f"{seed}.{key}"].astype("f8")
                np.testing.assert_allclose(got, expected, rtol=1e-6, atol=1e-6, err_msg=f"{name}, seed {seed}, {key}")
                furthest = max(furthest, np.abs(got - expected).max())
        steps = sum(len(actions) for actions, _ in episodes)
        cut = sum(theirs["steps.truncated"][-1] for _, theirs in episodes)
        print(f"{name}: {steps} steps of {EPISODES} episodes ({cut} truncated), at most {furthest:.1e} apart")


if __name__ == "__main__":
    main()
