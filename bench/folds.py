"""A Tree-LSTM's training step, on one thread: on ListOps beside PyTorch, and on one tree as it grows tenfold.

The sides take turns. Each figure is the median over the rounds.
"""

import math
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

SCRIPT = Path(__file__).resolve().parent / "peers/listops_peer.py"
TREES = 55 * 64

Run = Callable[..., str]


def two_numbers(output: str) -> tuple[float, float]:
    first, second = map(float, output.split())
    return first, second


def listops(program: Path, count: int, output_of: Run) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch) / "listops.tsv"
        output_of(sys.executable, SCRIPT, "write", file, TREES, 0)
        sides = {
            "tree_lstm": [program, "listops", file, "tree_lstm"],
            "a cell of one's own": [program, "listops", file, "own_cell"],
            "the same algorithm in eager PyTorch": [sys.executable, SCRIPT, "time", file, "levels"],
            "pytorch-tree-lstm": [sys.executable, SCRIPT, "time", file, "treelstm"],
        }
        rounds = [{name: two_numbers(output_of(*command)) for name, command in sides.items()} for _ in range(count)]
    if not all(math.isclose(loss, rounds[0]["tree_lstm"][1], rel_tol=1e-3) for _, loss in rounds[0].values()):
        sys.exit(f"the sides learn differently: {rounds[0]}")
    return [
        {
            "ListOps, 64 trees": name,
            "step, ms": median(one[name][0] for one in rounds),
            "over tree_lstm's": median(one[name][0] / one["tree_lstm"][0] for one in rounds),
        }
        for name in sides
    ]


def growth(program: Path, shape: str, width: int, count: int, output_of: Run) -> dict[str, Any]:
    sizes = (10_000, 100_000)
    rounds = [[two_numbers(output_of(program, shape, nodes, width)) for nodes in sizes] for _ in range(count)]
    return {
        "100,000 nodes": f"a {shape} of width {width}",
        "step, s": median(large[0] for _, large in rounds),
        "time over 10,000's": median(large[0] / small[0] for small, large in rounds),
        "memory, MB": round(median(large[1] for _, large in rounds)),
        "memory over 10,000's": median(large[1] / small[1] for small, large in rounds),
    }


def measure_folds(program: Path, count: int, output_of: Run) -> list[dict[str, Any]]:
    trees = [growth(program, shape, width, count, output_of) for shape in ("chain", "star") for width in (32, 128)]
    return listops(program, count, output_of) + trees
