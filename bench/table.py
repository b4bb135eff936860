"""Loads a CSV file of 20 columns of floats with `tensordict check`, and with pandas.read_csv.

Each figure is the least of the rounds, less that of the same command on a file of ten rows.
"""

import argparse
import random
import sys
import tempfile
from pathlib import Path

from text import MEGABYTE, cost_of

COLUMNS = [f"c{i}" for i in range(20)]
SIZES = (100_000, 1_000_000)
PANDAS = """
import sys, time, pandas
start = time.perf_counter()
pandas.read_csv(sys.argv[1], dtype="float32")
print(time.perf_counter() - start)
"""


def write_table(path: Path, rows: int) -> None:
    rng = random.Random(0)
    lines = [",".join(f"{rng.gauss(0, 100):.4f}" for _ in COLUMNS) + "\n" for _ in range(min(rows, 10_000))]
    with path.open("w") as file:
        file.write(",".join(COLUMNS) + "\n")
        for _ in range(rows // len(lines)):
            file.writelines(lines)


def table(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        config = Path(scratch) / "table.yaml"
        config.write_text(
            f"data: {{type: table, columns: {{obs: [{', '.join(COLUMNS)}]}}}}\n"
            "model: {type: linear, in_keys: [obs], out_keys: [value], out_features: 1}\n"
        )
        files = {rows: Path(scratch) / f"{rows}.csv" for rows in (10, *SIZES)}
        for rows, file in files.items():
            write_table(file, rows)
        costs: dict[int, list[tuple[float, float, float, float]]] = {rows: [] for rows in files}
        for _ in range(args.rounds):
            for rows, file in files.items():
                seconds, memory, _ = cost_of(args.bin / "tensordict", "check", config, f"data.path={file}")
                _, their_memory, their_seconds = cost_of(sys.executable, "-c", PANDAS, file)
                costs[rows].append((seconds, memory / MEGABYTE, float(their_seconds), their_memory / MEGABYTE))

    least = {rows: [min(figures) for figures in zip(*costs[rows], strict=True)] for rows in costs}
    print("| Rows | Seconds | pandas | Speed-up | Memory, MB | pandas | Memory over tensors |\n" + "|---" * 7 + "|")
    for rows in SIZES:
        ours, memory, theirs, their_memory = (a - b for a, b in zip(least[rows], least[10], strict=True))
        tensors = rows * len(COLUMNS) * 4 / 1e6
        print(
            f"| {rows:,} | {ours:.3f} | {theirs:.3f} | {theirs / ours:.2f}x "
            f"| {memory:.0f} | {their_memory:.0f} | {memory / tensors:.2f}x |"
        )
