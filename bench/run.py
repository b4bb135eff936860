"""Runs the benchmarks: `tools/dev bench [NAMES] [OPTIONS]`."""

import argparse
import itertools
import json
import random
import statistics
import string
import subprocess
import sys
import tempfile
import time
import venv
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from agents import SAMPLES, measure_agent
from exported import measure_exported
from folds import measure_folds
from networks import measure_networks, measure_pixels
from steps import measure_steps
from table import table
from text import measure_text

ROOT = Path(__file__).resolve().parent.parent

Summary = dict[str, float]
Row = dict[str, Any]


def generated_text() -> str:
    """About a million characters of made-up words, over 65 symbols like the text of nanoGPT's recipe."""
    rng = random.Random(0)
    symbols = string.ascii_letters + string.digits + "-"
    words = ["".join(rng.choices(symbols, k=rng.randint(1, 8))) for _ in range(500)]
    return "".join(" ".join(rng.choices(words, k=10)) + "\n" for _ in range(20_000))


def output_of(*command: object) -> str:
    done = subprocess.run([str(part) for part in command], capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"{command[0]} failed:\n{done.stderr}")
    return done.stdout


def train_here(args: argparse.Namespace, precision: str, threads: int, ranks: int = 1) -> Summary:
    launcher = ["mpiexec", "-n", ranks] if ranks > 1 else []
    settings = {"steps": args.steps, "threads": threads, "precision": precision}
    overrides = [f"data.path={args.text}", *(f"train.{name}={value}" for name, value in settings.items())]
    with tempfile.TemporaryDirectory() as run:
        output_of(*launcher, args.bin / "tensordict", "train", ROOT / "configs/char_gpt.yaml", *overrides, "--out", run)
        summary: Summary = json.loads((Path(run) / "summary.json").read_text())
        return summary


def train_peer(args: argparse.Namespace, mode: str) -> Summary:
    options = ["--steps", args.steps, "--threads", args.threads, "--mode", mode]
    summary: Summary = json.loads(output_of(sys.executable, ROOT / "bench/peers/char_gpt.py", args.text, *options))
    return summary


def char_gpt(args: argparse.Namespace) -> None:
    baseline = "PyTorch, eager float32"
    sides: dict[str, Callable[[], Summary]] = {
        "tensordict, float32": partial(train_here, args, "float32", args.threads),
        baseline: partial(train_peer, args, "eager"),
        "tensordict, bfloat16": partial(train_here, args, "bfloat16", args.threads),
    }
    if args.all_peers:
        sides["PyTorch, bfloat16 autocast"] = partial(train_peer, args, "bfloat16")
        sides["PyTorch, torch.compile"] = partial(train_peer, args, "compile")
    compare_training(args, sides, baseline)


def time_to_loss(args: argparse.Namespace) -> None:
    """Whole processes, from their start to the loss on all held-out text. The fast recipe runs with three seeds."""

    def here(seed: int) -> str:
        overrides = [f"data.path={args.text}", f"train.threads={args.threads}", f"train.seed={seed}"]
        with tempfile.TemporaryDirectory() as run:
            output_of(args.bin / "tensordict", "train", ROOT / "configs/char_gpt_fast.yaml", *overrides, "--out", run)
            return (Path(run) / "summary.json").read_text()

    def peer(script: str, *options: object) -> str:
        return output_of(sys.executable, ROOT / "bench/peers" / script, args.text, "--threads", args.threads, *options)

    baseline = "PyTorch, nanoGPT's recipe"
    sides: dict[str, Callable[[], str]] = {
        "tensordict, char_gpt_fast, seed 0": partial(here, 0),
        baseline: partial(peer, "char_gpt.py"),
        "tensordict, char_gpt_fast, seed 1": partial(here, 1),
        "PyTorch, char_gpt_fast": partial(peer, "char_gpt_fast.py"),
        "tensordict, char_gpt_fast, seed 2": partial(here, 2),
    }
    rows: dict[str, Row] = {}
    for name, train in sides.items():
        start = time.perf_counter()
        summary = json.loads(train())
        seconds = time.perf_counter() - start
        loss, parameters = f"{summary['val_loss']:.3f}", int(summary["parameters"])
        rows[name] = {"name": name, "parameters": parameters, "val_loss": loss, "seconds": seconds}
    print_tables([{**row, "speedup": rows[baseline]["seconds"] / row["seconds"]} for row in rows.values()])


def ranks(args: argparse.Namespace) -> None:
    baseline = "1 rank of 1 thread"
    sides: dict[str, Callable[[], Summary]] = {
        baseline: partial(train_here, args, "float32", 1),
        "2 ranks of 1 thread": partial(train_here, args, "float32", 1, ranks=2),
    }
    compare_training(args, sides, baseline)


def compare_training(args: argparse.Namespace, sides: dict[str, Callable[[], Summary]], baseline: str) -> None:
    """The sides take turns, and each speed-up is the median over the rounds, since a machine's speed drifts."""
    rounds = [{name: train() for name, train in sides.items()} for _ in range(args.rounds)]
    if len({summary["parameters"] for summary in rounds[0].values()}) != 1:
        sys.exit(f"the models differ in size: {rounds[0]}")

    print(f"Character GPT: {args.rounds} rounds of {args.steps} steps\n")
    print("| | Step, ms | Speed-up | Peak memory, MB | Validation loss |\n|---|---|---|---|---|")
    for name in sides:
        step, memory, loss = (
            statistics.median(results[name][field] for results in rounds)
            for field in ("step_ms", "peak_rss_mb", "val_loss")
        )
        ratio = statistics.median(results[baseline]["step_ms"] / results[name]["step_ms"] for results in rounds)
        print(f"| {name} | {step:.1f} | {ratio:.2f}x | {memory:.0f} | {loss:.3f} |")


def print_tables(rows: list[Row]) -> None:
    """One Markdown table for each run of rows with the same columns."""
    for columns, group in itertools.groupby(rows, key=list):
        print(f"| {' | '.join(columns)} |")
        print("|---" * len(columns) + "|")
        for row in group:
            cells = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in row.values())
            print(f"| {' | '.join(cells)} |")
        print()


def measure(args: argparse.Namespace, name: str, only: str) -> list[Row]:
    """The counters of a Google Benchmark program, which follow its standard fields."""
    report = output_of(args.bin / f"{name}_bench", "--benchmark_format=json", f"--benchmark_filter={only}")
    rows = []
    for result in json.loads(report)["benchmarks"]:
        if result.get("error_occurred"):
            sys.exit(f"{result['name']}: {result['error_message']}")
        counters = list(result.items())[list(result).index("time_unit") + 1 :]
        rows.append({"name": result["name"].split("/iterations:")[0], **dict(counters)})
    return rows


def run_program(name: str, args: argparse.Namespace) -> None:
    print_tables(measure(args, name, "."))


def record(args: argparse.Namespace) -> None:
    lines = output_of(sys.executable, ROOT / "bench/peers/record.py", args.bin, "--rounds", args.rounds).splitlines()
    print_tables([json.loads(line) for line in lines] + measure(args, "record", "^beside_loop/"))


def ensemble(args: argparse.Namespace) -> None:
    line = output_of(sys.executable, ROOT / "bench/peers/ensemble.py", args.bin, "--rounds", args.rounds)
    print_tables([json.loads(line)])


def bridge(args: argparse.Namespace) -> None:
    rows = []
    for name in ("MountainCar-v0", "Pendulum-v1"):
        ours, theirs = [], []
        for _ in range(args.rounds):
            ours.append(measure(args, "bridge", name.partition("-")[0])[0]["bridged_us"])
            theirs.append(float(output_of(sys.executable, ROOT / "bench/peers/gymnasium_steps.py", name)))
        bridged, alone = statistics.median(ours), statistics.median(theirs)
        rows.append({"name": name, "bridged_us": bridged, "python_us": alone, "cost_us": bridged - alone})
    print_tables(rows)


def search(args: argparse.Namespace) -> None:
    rows = measure(args, "search", "^(connect_four|compiled|growing)/")
    for roots in (16, 256):
        ours = measure(args, "search", f"^tic_tac_toe/roots:{roots}$")[0]
        theirs = float(output_of(sys.executable, ROOT / "bench/peers/mctx_search.py", roots, 32))
        rows.append({**ours, "mctx_simulations": theirs, "speedup": ours["simulations"] / theirs})
    print_tables(rows)


def agent(sample: str, args: argparse.Namespace) -> None:
    print_tables(measure_agent(args.bin / "tensordict", sample, args.frames, args.rounds))


def exported(args: argparse.Namespace) -> None:
    print_tables(measure_exported(args))


def networks(args: argparse.Namespace) -> None:
    print_tables(measure_networks(args.bin / "networks_bench", args.frames, args.rounds))


def pixels(args: argparse.Namespace) -> None:
    print_tables(measure_pixels(args.bin / "networks_bench", args.frames, args.rounds))


def torchrl_python() -> Path:
    """TorchRL asks for an older tensordict than the other peers, so it gets a thin environment on top of theirs."""
    folder = Path(sys.prefix) / "torchrl"
    python, ready = folder / "bin/python", folder / ".ready"
    if not ready.exists():
        venv.create(folder, system_site_packages=True, clear=True, symlinks=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", "torchrl"], stdout=sys.stderr, check=True)
        ready.touch()
    return python


def replay(args: argparse.Namespace) -> None:
    peer = [torchrl_python(), ROOT / "bench/peers/torchrl_replay.py"]

    def take_turns(observations: int, actions: int, prioritised: int) -> Row:
        ours = measure(args, "replay", f"/observations:{observations}/.*/prioritised:{prioritised}/")[0]
        theirs = float(output_of(*peer, observations, actions, prioritised).split()[-1])  # It logs there too.
        return {**ours, "torchrl_us": theirs, "speedup": theirs / ours["sample_us"]}

    rows = []
    for widths, prioritised in itertools.product([(3, 1), (11, 3)], (0, 1)):
        rounds = [take_turns(*widths, prioritised) for _ in range(args.rounds)]
        figures = [field for field in rounds[0] if field != "name"]
        rows.append(rounds[0] | {field: statistics.median(row[field] for row in rounds) for field in figures})
    print_tables(rows)


def connect_four(args: argparse.Namespace) -> None:
    if args.positions is None:
        print("Left out, since it needs --positions.")
        return
    with tempfile.TemporaryDirectory() as scratch:
        if args.run is None:
            output_of(args.bin / "tensordict", "train", ROOT / "configs/connect_four.yaml", "--out", scratch)
        print(output_of(args.bin / "connect_four_bench", args.run or scratch, args.positions))


def steps(args: argparse.Namespace) -> None:
    print_tables(measure_steps(args.bin / "steps_bench", args.rounds, output_of))


def folds(args: argparse.Namespace) -> None:
    print_tables(measure_folds(args.bin / "folds_bench", args.rounds, output_of))


def text(args: argparse.Namespace) -> None:
    print_tables(measure_text(args.bin / "tensordict", args.text, args.rounds))


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/dev bench")
    parser.add_argument("bin", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("names", nargs="*", help="the benchmarks to run; by default, all")
    parser.add_argument(
        "--text",
        type=Path,
        help="the character GPT's text; by default, a generated one",
    )
    parser.add_argument("--steps", type=int, default=200, help="of each character GPT run")
    parser.add_argument("--frames", type=int, help="of each agent's run; by default, its sample's")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--all-peers", action="store_true", help="also time torch.compile and PyTorch's autocast")
    parser.add_argument("--positions", type=Path, help="a CSV file of solved Connect Four positions")
    parser.add_argument("--run", type=Path, help="a trained Connect Four agent; by default, one is trained")
    args = parser.parse_intermixed_args()

    benchmarks: dict[str, Callable[[argparse.Namespace], None]] = {
        run.__name__: run
        for run in (bridge, char_gpt, time_to_loss, connect_four, ranks, record, replay, search, steps, table, text)
    }
    benchmarks |= {sample: partial(agent, sample) for sample in SAMPLES}
    benchmarks |= {"ensemble": ensemble, "exported": exported, "folds": folds, "networks": networks, "pixels": pixels}
    for source in sorted(ROOT.glob("bench/*/*_bench.cpp")):
        name = source.stem.removesuffix("_bench")
        benchmarks.setdefault(name, partial(run_program, name))
    if unknown := [name for name in args.names if name not in benchmarks]:
        parser.error(f"there is no benchmark {unknown[0]}; there are {', '.join(benchmarks)}")

    with tempfile.TemporaryDirectory() as scratch:
        if args.text is None:
            args.text = Path(scratch) / "text.txt"
            args.text.write_text(generated_text())
        for name in args.names or benchmarks:
            print(f"\n## {name}\n", flush=True)
            benchmarks[name](args)
            sys.stdout.flush()


if __name__ == "__main__":
    main()
