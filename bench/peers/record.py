"""Times Python tensordict on the record, taking turns with record_bench. Prints one JSON object for each operation."""

import argparse
import json
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import torch
from tensordict import NonTensorStack, TensorDict

BATCH = 256
BUFFER = 100_000
TEXT_ROWS = 10_000
CALLS_IN_TURN = 64
SECONDS = 0.1

Operation = Callable[[int], TensorDict | torch.Tensor]


def record(rows: int) -> TensorDict:
    step = torch.arange(rows)

    def floats(width: int) -> torch.Tensor:
        return step[:, None] + torch.arange(width, dtype=torch.float32)

    later = {"obs": floats(64), "reward": step.float(), "done": step % 2 == 1, "step": step}
    leaves = {"obs": floats(64), "action": floats(8), "logp": step.float(), "value": step.float(), "next": later}
    return TensorDict(leaves, [rows])


def small_leaves(first: int) -> TensorDict:
    return TensorDict({f"leaf{i}": torch.arange(32.0).view(4, 8) + first + i for i in range(50)}, [4])


def gather_texts() -> Operation:
    rows = torch.arange(TEXT_ROWS)
    table = TensorDict({"name": NonTensorStack(*map(str, range(TEXT_ROWS))), "size": rows.float()}, [TEXT_ROWS])
    picks = rows.square() * 7919 % 999_983 % TEXT_ROWS
    return lambda _: table[picks]


def operations() -> dict[str, Operation]:
    """The twins of record_bench's `alone` benchmarks. Each takes the number of its calls so far."""
    td, buffer, rows = record(BATCH), record(BUFFER), record(64).unbind(0)
    leaves, logp, rebound, target, row = td.to_dict(), td["logp"], td.copy(), td.clone(), td[7].clone()
    a, b, moved = small_leaves(0), small_leaves(1), small_leaves(1)

    def write_row(call: int) -> TensorDict:
        target[call % BATCH] = row
        return target

    def gather(count: int) -> Operation:
        picks = (torch.arange(4096 * count).square() * 7919 % 999_983 % BUFFER).split(count)
        return lambda call: buffer[picks[call % len(picks)]]

    return {
        "construct": lambda _: TensorDict(leaves, [BATCH]),
        "get": lambda _: td.get("action"),
        "nested_get": lambda _: td.get(("next", "reward")),
        "set": lambda _: rebound.set("value", logp),
        "select": lambda _: td.select("obs", "action"),
        "write_row": write_row,
        "stack_64": lambda _: torch.stack(rows),
        "gather_16": gather(16),
        "gather_256": gather(256),
        "add_50": lambda _: a + b,
        "scale_50": lambda _: a * 0.5,
        "lerp_50": lambda _: moved.lerp_(b, 0.25),
        "gather_texts_10000": gather_texts(),
    }


def median_us(operation: Operation) -> float:
    times: list[float] = []
    while sum(times) < SECONDS or len(times) < 4:
        done = len(times) * CALLS_IN_TURN
        start = time.perf_counter()
        for call in range(done, done + CALLS_IN_TURN):
            operation(call)
        times.append(time.perf_counter() - start)
    return statistics.median(times) / CALLS_IN_TURN * 1e6


def checksum(result: TensorDict | torch.Tensor) -> float:
    if isinstance(result, torch.Tensor):
        return result.sum(dtype=torch.float64).item()
    names = result.get("name").tolist() if "name" in result else []
    return sum(map(checksum, result.exclude("name").values(True, True))) + sum(map(float, names))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bin", type=Path, help="the folder of record_bench")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    command = [arguments.bin / "record_bench", "--benchmark_filter=^alone/", "--benchmark_format=json"]
    twins = operations()
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in twins}
    for _ in range(arguments.rounds):
        output = subprocess.run([*command, f"--benchmark_min_time={SECONDS}s"], check=True, stdout=subprocess.PIPE)
        for ours in json.loads(output.stdout)["benchmarks"]:
            name = ours["name"].removeprefix("alone/")
            times[name].append((median_us(twins[name]), ours["tensordict_us"]))
            if checksum(twins[name](0)) != ours["checksum"]:
                raise SystemExit(f"{name}: the sides differ")
    for name, pairs in times.items():
        python, cpp = map(statistics.median, zip(*pairs, strict=True))
        print(json.dumps({"name": name, "python_us": python, "tensordict_us": cpp, "speedup": python / cpp}))


if __name__ == "__main__":
    main()
