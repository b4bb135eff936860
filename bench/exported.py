"""Training steps of two exported networks beside eager PyTorch, and an exported MLP beside the built-in one in PPO.

The sides take turns, and each figure is the median over the rounds.
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from agents import train_here
from text import cost_of

PEER = Path(__file__).resolve().parent / "peers/exported_peers.py"
STEPS = 15
Row = dict[str, Any]


def training_steps(args: argparse.Namespace, folder: Path, name: str) -> list[Row]:
    commands = {
        "tensordict": [args.bin / "exported_bench", folder / f"{name}.pt2", folder / f"{name}.safetensors"],
        "eager PyTorch": [sys.executable, PEER, name],
    }
    rounds = [
        [list(map(float, cost_of(*command, args.threads, STEPS)[2].split())) for command in commands.values()]
        for _ in range(args.rounds)
    ]
    rows = []
    for side, label in enumerate(commands):
        step, first, peak, idle = map(statistics.median, zip(*(pair[side] for pair in rounds), strict=True))
        rows.append(
            {
                "a training step": f"{name}, {label}",
                "ms": round(step),
                "speed-up": statistics.median(pair[1][0] / pair[side][0] for pair in rounds),
                "the first, ms": round(first),
                "peak memory, MB": round(peak),
                "of that, after the imports": round(peak - idle),
            }
        )
    return rows


def as_network(args: argparse.Namespace, folder: Path) -> list[Row]:
    modules = [
        {"type": "exported", "path": str(folder / "actor_critic.pt2")},
        {"type": "probabilistic", "in_keys": ["logits"], "out_keys": ["action"]},
    ]
    sides = {"built in": [], "exported": [f"model={json.dumps({'type': 'sequential', 'modules': modules})}"]}
    rounds = [
        [train_here(args.bin / "tensordict", "ppo_cart_pole", args.frames, seed, more) for more in sides.values()]
        for seed in range(args.rounds)
    ]
    if any(rounds[0][0][work] != rounds[0][1][work] for work in ("frames", "updates", "parameters")):
        sys.exit(f"the sides did different work: {rounds[0]}")
    return [
        {
            "PPO's 64-64 MLPs": label,
            "training, s": statistics.median(pair[side]["seconds"] for pair in rounds),
            "over the built-in": statistics.median(pair[side]["seconds"] / pair[0]["seconds"] for pair in rounds),
            "return": round(statistics.median(pair[side]["return"] for pair in rounds)),
        }
        for side, label in enumerate(sides)
    ]


def measure_exported(args: argparse.Namespace) -> list[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        cost_of(sys.executable, PEER, "export", folder)
        steps = [row for name in ("resnet18", "minilm") for row in training_steps(args, folder, name)]
        return steps + as_network(args, folder)
