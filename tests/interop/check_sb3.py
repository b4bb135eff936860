"""Follows the recipes of docs/weights.md, and compares the actions with those of Stable-Baselines3."""

import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from stable_baselines3 import PPO

PAGE = Path("docs/weights.md").read_text().partition("## A Stable-Baselines3 policy")[2]


def main():
    configs, commands = (re.findall(f"```{language}\n(.*?)```", PAGE, re.DOTALL) for language in ("yaml", "sh"))
    for name, config, command in zip(["CartPole-v1", "Pendulum-v1"], configs, commands, strict=True):
        model = PPO("MlpPolicy", name, n_steps=256, seed=0).learn(256)
        with torch.no_grad():
            model.policy.action_net.weight *= 300  # So that some actions reach the bounds.
        obs = np.random.default_rng(0).normal(size=(1000, *model.observation_space.shape)).astype("f4")
        expected, _ = model.predict(obs, deterministic=True)
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            save_file(model.policy.state_dict(), folder / "policy.safetensors")
            np.save(folder / "obs.npy", obs)
            (folder / "policy.yaml").write_text(config)
            program, *arguments = shlex.split(command.replace("\\\n", ""))
            subprocess.run([Path(sys.argv[1]) / program, *arguments], cwd=folder, check=True)
            got = np.load(folder / "actions.npz")["action"]
        assert len(np.unique(expected)) > 1
        np.testing.assert_allclose(got, expected, atol=1e-4)
        print(f"{name}: 1,000 actions at most {np.abs(got - expected).max():.1e} apart")


if __name__ == "__main__":
    main()
