"""Trains the agents' samples beside Stable-Baselines3, on one thread, with a new seed in each round.

This program's whole process includes its evaluations and its run folder. The peer's leaves its evaluation out.
"""

import json
import statistics
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from text import cost_of

ROOT = Path(__file__).resolve().parent.parent

Summary = dict[str, float]

SAMPLES = (
    "ppo_pendulum",
    "sac_pendulum",
    "ppo_acrobot",
    "ppo_lunar_lander",
    "sac_half_cheetah",
    "ppo_breakout",
    "ppo_simple_spread",
)


def train_here(program: Path, sample: str, frames: int | None, seed: int, more: Sequence[str] = ()) -> Summary:
    overrides = [f"train.seed={seed}", "train.threads=1", *([f"train.frames={frames}"] if frames else []), *more]
    with tempfile.TemporaryDirectory() as run:
        cost = cost_of(program, "train", ROOT / f"configs/{sample}.yaml", *overrides, "--out", run)
        return {**json.loads((Path(run) / "summary.json").read_text()), "process": cost.seconds}


def train_peer(script: str, *arguments: object) -> Summary:
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch) / "summary.json"
        cost = cost_of(sys.executable, ROOT / "bench/peers" / script, *arguments, report)
        summary = json.loads(report.read_text())
    return {**summary, "process": cost.seconds - summary.get("evaluation_seconds", 0)}


def measure_agent(program: Path, sample: str, frames: int | None, rounds: int) -> list[dict[str, Any]]:
    pairs = []
    for seed in range(rounds):
        ours = train_here(program, sample, frames, seed)
        theirs = train_peer("sb3_gymnasium.py", sample, int(ours["frames"]), seed)
        if any(abs(ours[work] / theirs[work] - 1) > 0.02 for work in ("frames", "updates")):
            sys.exit(f"the sides did different work: {ours} and {theirs}")
        pairs.append((ours, theirs))

    def row(name: str, side: int) -> dict[str, Any]:
        def median(field: str) -> float:
            return statistics.median(pair[side][field] for pair in pairs)

        def speedup(field: str) -> float:
            return statistics.median(pair[1][field] / pair[side][field] for pair in pairs)

        return {
            sample: name,
            "frames": int(median("frames")),
            "updates": int(median("updates")),
            "returns": "; ".join(f"{pair[side]['return']:.1f}" for pair in pairs),
            "process, s": median("process"),
            "process, speed-up": speedup("process"),
            "training, s": median("seconds"),
            "training, speed-up": speedup("seconds"),
        }

    return [row("tensordict", 0), row("Stable-Baselines3", 1)]
