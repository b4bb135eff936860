"""One training step of five models of a user's own, beside PyTorch and JAX, on one thread.

The sides take turns. Each time is the median over the rounds, and so is each speed-up.
"""

import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

PEERS = {"eager": "eager PyTorch", "compile": "torch.compile", "jax": "jax.jit"}
SCRIPT = Path(__file__).resolve().parent / "peers/step_peers.py"

Run = Callable[..., str]
Figures = dict[tuple[str, ...], float]


def take_turns(program: Path, output_of: Run) -> Figures:
    """By what is measured and the workload: ("ours", "mlp"), ("first", "mlp"), ("jax", "mlp"); and ("peak",)."""
    figures: Figures = {}
    for line in output_of(program).splitlines():
        *words, value = line.split()
        figures[tuple(words) if words[0] in ("first", "flops", "peak") else ("ours", *words)] = float(value)
    for peer in PEERS:
        for line in output_of(sys.executable, SCRIPT, peer).splitlines():
            name, microseconds, _, _, first, _ = line.split()
            figures[peer, name], figures[f"first {peer}", name] = float(microseconds), float(first)
    return figures


def measure_steps(program: Path, count: int, output_of: Run) -> list[dict[str, Any]]:
    rounds = [take_turns(program, output_of) for _ in range(count)]
    names = [key[1] for key in rounds[0] if key[0] == "ours"]
    peak = max(one["peak",] for one in rounds)
    rivals = {f"over {label}": [peer] for peer, label in PEERS.items()} | {
        "over the faster compiler": ["compile", "jax"]
    }

    def median(what: str, name: str) -> float:
        return statistics.median(one[what, name] for one in rounds)

    def speedup(peers: list[str], name: str) -> float:
        return statistics.median(min(one[peer, name] for peer in peers) / one["ours", name] for one in rounds)

    times: list[dict[str, Any]] = [
        {"a step, us": name, "tensordict": round(median("ours", name))}
        | {label: round(median(peer, name)) for peer, label in PEERS.items()}
        | {f"share of {peak / 1e9:.0f} GFLOP/s": f"{median('flops', name) / median('ours', name) * 1e6 / peak:.0%}"}
        for name in names
    ]
    ratios: list[dict[str, Any]] = [
        {"speed-up": name} | {label: speedup(peers, name) for label, peers in rivals.items()} for name in names
    ]
    means = {label: statistics.geometric_mean(row[label] for row in ratios) for label in rivals}
    # A later round may find the compilers' caches filled.
    starts: list[dict[str, Any]] = [
        {"start, s": name, "tensordict, 5 steps": rounds[0]["first", name]}
        | {f"{label}, 1 step": rounds[0][f"first {peer}", name] for peer, label in PEERS.items()}
        for name in names
    ]
    return [*times, *ratios, {"speed-up": "geometric mean", **means}, *starts]
