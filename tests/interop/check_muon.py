"""Trains one network with the program's Muon and with torch.optim.Muon, and compares how far each weight moved."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import nn

STEPS, LR, ADAMW_LR = 10, 0.02, 0.003


def make_network() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(24, 96), nn.Tanh(), nn.Linear(96, 96), nn.Tanh(), nn.Linear(96, 16))


def train_there(x: torch.Tensor, y: torch.Tensor, options: dict[str, Any]) -> dict[str, torch.Tensor]:
    network = make_network()
    optimizers = [
        torch.optim.Muon([p for p in network.parameters() if p.dim() == 2], lr=LR, **options),
        torch.optim.AdamW([p for p in network.parameters() if p.dim() < 2], lr=ADAMW_LR, weight_decay=0),
    ]
    for _ in range(STEPS):
        network.zero_grad()
        nn.functional.mse_loss(network(x), y).backward()
        for optimizer in optimizers:
            optimizer.step()
    return network.state_dict()


def train_here(x: torch.Tensor, y: torch.Tensor, options: dict[str, Any]) -> dict[str, torch.Tensor]:
    layers = {"hidden": [96, 96], "out_features": 16, "activation": "tanh"}
    config = {
        "data": {"type": "tensordict", "path": "rows.safetensors"},
        "model": {"type": "mlp", "in_keys": ["x"], "out_keys": ["guess"], **layers},
        "loss": {"type": "mse", "in_keys": ["guess", "y"]},
        "optimizer": {"type": "muon", "lr": LR, "adamw_lr": ADAMW_LR, "schedule": "constant", **options},
        "train": {"steps": STEPS, "batch_size": 1, "init": "first.safetensors"},
    }
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        # Each row holds all of the data, so it does not matter which one a step draws.
        save_file({"x": x.repeat(10, 1, 1), "y": y.repeat(10, 1, 1)}, folder / "rows.safetensors")
        save_file(make_network().state_dict(), folder / "first.safetensors")
        (folder / "config.yaml").write_text(json.dumps(config))
        command = [Path(sys.argv[1]) / "tensordict", "train", "config.yaml", "--out", "run"]
        subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
        saved = load_file(folder / "run/checkpoint.safetensors")
        return {name.removeprefix("model."): weight for name, weight in saved.items()}


def main() -> None:
    first = make_network().state_dict()
    x, y = torch.randn(400, 24), torch.randn(400, 16)
    settings: list[dict[str, Any]] = [{}, {"momentum": 0.5, "nesterov": False, "weight_decay": 0.0}]
    for options in settings:
        ours, theirs = train_here(x, y, options), train_there(x, y, options)
        apart = max(float((ours[name] - end).norm() / (end - first[name]).norm()) for name, end in theirs.items())
        print(f"{options or 'defaults'}: after {STEPS} steps, the changes of a weight differ by at most {apart:.1%}")
        assert apart < 0.05  # Both round to bfloat16, at different points.


if __name__ == "__main__":
    main()
