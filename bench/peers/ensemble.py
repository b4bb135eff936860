"""Times Python's vmap over the stacked weights of ten MLPs, taking turns with ensemble_bench. Prints a JSON object."""

import argparse
import json
import math
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import torch
from tensordict import TensorDict
from torch import nn

SECONDS = 0.3


def wave(shape: tuple[int, ...], phase: int) -> torch.Tensor:
    return ((torch.arange(math.prod(shape), dtype=torch.float32) + phase).sin() / 8).view(shape)


def member(phase: int) -> nn.Module:
    net = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))
    for weight in net.parameters():
        weight.detach().copy_(wave(weight.shape, phase))
    return net


def median_us(step: Callable[[], torch.Tensor]) -> float:
    times: list[float] = []
    while sum(times) < SECONDS:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bin", type=Path, help="the folder of ensemble_bench")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    members = [member(phase) for phase in range(10)]
    stacked = TensorDict.from_modules(*members)
    weights = list(stacked.values(True, True))
    obs = wave((32, 16), 0)

    def call(own: TensorDict) -> torch.Tensor:
        with own.to_module(members[0], preserve_module_state=False):
            value: torch.Tensor = members[0](obs)
        return value

    def step() -> torch.Tensor:
        for weight in weights:
            weight.grad = None
        loss: torch.Tensor = torch.vmap(call, out_dims=1)(stacked).square().mean()
        torch.autograd.backward(loss)
        return loss

    checksum = step().item() + sum(weight.grad.abs().sum().item() for weight in weights)
    command = [arguments.bin / "ensemble_bench", "--benchmark_format=json", f"--benchmark_min_time={SECONDS}s"]
    times = []
    for _ in range(arguments.rounds):
        plain, pure = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)["benchmarks"]
        if not all(math.isclose(ours["checksum"], checksum, rel_tol=1e-3) for ours in (plain, pure)):
            raise SystemExit("ensemble: the sides differ")
        times.append((median_us(step), plain["baseline_us"], plain["tensordict_us"], pure["tensordict_us"]))
    python, eager, cpp, pure_cpp = map(statistics.median, zip(*times, strict=True))
    row = {"name": "ensemble", "python_us": python, "eager_us": eager, "tensordict_us": cpp, "speedup": python / cpp}
    print(json.dumps(row | {"pure_us": pure_cpp, "pure_speedup": python / pure_cpp}))


if __name__ == "__main__":
    main()
