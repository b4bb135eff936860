"""Trains agents with other networks than the samples' MLP, on one thread. The times are those of the steps alone."""

import json
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from agents import train_here, train_peer

Section = dict[str, Any]
Trunk = Callable[[str, str], list[Section]]


def step(kind: str, source: str, target: str, **fields: object) -> Section:
    return {"type": kind, "in_keys": [source], "out_keys": [target], **fields}


def normed(source: str, target: str) -> list[Section]:
    rest = [step("layer_norm", target, target), step("relu", target, target)]
    first, second = (step("linear", key, target, out_features=64) for key in (source, target))
    return [first, *rest, second, *rest]


def attending(source: str, target: str) -> list[Section]:
    sizes = {"width": 16, "heads": 2, "encoder_layers": 1, "decoder_layers": 0}
    return [step("as_tokens", source, target), step("transformer", target, target, pool="mean", **sizes)]


def convolving(source: str, target: str) -> list[Section]:
    return [step("as_channel", source, target), step("convnet", target, target, channels=[16, 32], padding=1)]


def remembering(source: str, target: str) -> list[Section]:
    return [step("gru", source, target, hidden_size=64, state_keys=["h"]) | {"out_keys": [target, "next.h"]}]


TRUNKS: dict[str, Trunk] = {
    "the same MLP, as a subclass": lambda source, target: [step("own_mlp", source, target)],
    "with layer_norm": normed,
    "a GRU": remembering,
    "a Transformer": attending,
    "a conv net": convolving,
}


def sequence(*modules: Section) -> str:
    return json.dumps({"type": "sequential", "modules": modules})


def overrides_for(sample: str, trunk: Trunk) -> list[str]:
    """The actor and the critic each get a trunk, but for the GRU, which PPO's share and SAC's critics go without."""
    actor: Section = {"type": "continuous_actor", "in_keys": ["x"]}
    if sample == "ppo_pendulum":
        actor |= {"distribution": "normal", "state_dependent_scale": False, "initial_scale": 1}
        own = [] if trunk is remembering else trunk("features", "y")
        critic = step("value_head", "y" if own else "x", "value")
        scale = step("standardize", "obs", "features")
        return [f"model={sequence(scale, *trunk('features', 'x'), actor, *own, critic)}"]
    model = [f"model={sequence(*trunk('obs', 'x'), actor)}"]
    if trunk is remembering:
        return model
    both = {"type": "concat", "in_keys": ["obs", "action"], "out_keys": ["y"]}
    return [*model, f"train.algorithm.critic={sequence(both, *trunk('y', 'y'), step('value_head', 'y', 'value'))}"]


def measure_networks(program: Path, frames: int | None, rounds: int) -> list[dict[str, Any]]:
    rows: dict[str, dict[str, Any]] = {name: {"network": name} for name in ["the built-in MLP", *TRUNKS]}
    for sample in ("ppo_pendulum", "sac_pendulum"):
        sides: dict[str, list[str]] = {"the built-in MLP": []}
        sides |= {name: overrides_for(sample, trunk) for name, trunk in TRUNKS.items()}
        runs = [
            {name: train_here(program, sample, frames, seed, more) for name, more in sides.items()}
            for seed in range(rounds)
        ]
        algorithm = sample.split("_")[0].upper()
        for name, row in rows.items():
            ratios = [run[name]["seconds"] / run["the built-in MLP"]["seconds"] for run in runs]
            row[f"{algorithm}, s"] = statistics.median(run[name]["seconds"] for run in runs)
            row[f"{algorithm}, over the MLP"] = statistics.median(ratios)
            row[f"{algorithm}, return"] = round(statistics.median(run[name]["return"] for run in runs))
    return list(rows.values())


def pixel_overrides() -> list[str]:
    """The network of Mnih et al. (2015), with Stable-Baselines3's settings for Atari."""
    modules = [step("as_brightness", "obs", "x")]
    for channels, kernel, stride in ((32, 8, 4), (64, 4, 2), (64, 3, 1)):
        modules.append(step("convnet", "x", "x", channels=[channels], kernel_size=kernel, stride=stride, flatten=False))
    modules += [step("flatten", "x", "x"), step("linear", "x", "x", out_features=512), step("relu", "x", "x")]
    heads = [{"type": kind, "in_keys": ["x"]} for kind in ("discrete_actor", "value_head")]
    algorithm = {"type": "ppo", "rollout": 128, "epochs": 4, "clip": 0.1, "entropy_weight": 0.01, "eval_episodes": 1}
    settings = ["env={type: noise}", "optimizer.lr=0.00025", f"train.algorithm={json.dumps(algorithm)}"]
    return [*settings, f"model={sequence(*modules, *heads)}"]


def measure_pixels(program: Path, frames: int | None, rounds: int) -> list[dict[str, Any]]:
    pairs = []
    for seed in range(rounds):
        ours = train_here(program, "ppo_cart_pole", frames or 3072, seed, pixel_overrides())
        theirs = train_peer("sb3_pixels.py", int(ours["frames"]), seed)
        if any(ours[work] != theirs[work] for work in ("frames", "updates", "parameters")):
            sys.exit(f"the sides did different work: {ours} and {theirs}")
        pairs.append((ours["seconds"], theirs["seconds"]))
    return [
        {
            "PPO with the Atari conv net": name,
            "training, s": statistics.median(pair[side] for pair in pairs),
            "speed-up": statistics.median(pair[1] / pair[side] for pair in pairs),
        }
        for side, name in enumerate(("tensordict", "Stable-Baselines3"))
    ]
