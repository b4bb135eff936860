"""Runs the benchmarks: `tools/dev bench [NAMES] [OPTIONS]`."""

import argparse
import json
import random
import statistics
import string
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

Summary = dict[str, float]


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


def train_here(args: argparse.Namespace, precision: str) -> Summary:
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch) / "run"
        settings = {"steps": args.steps, "threads": args.threads, "precision": precision}
        overrides = [f"data.path={args.text}", *(f"train.{name}={value}" for name, value in settings.items())]
        output_of(args.bin / "tensordict", "train", ROOT / "configs/char_gpt.yaml", *overrides, "--out", run)
        summary: Summary = json.loads((run / "summary.json").read_text())
        return summary


def train_peer(args: argparse.Namespace, mode: str) -> Summary:
    options = ["--steps", args.steps, "--threads", args.threads, "--mode", mode]
    summary: Summary = json.loads(output_of(sys.executable, ROOT / "bench/peers/char_gpt.py", args.text, *options))
    return summary


def char_gpt(args: argparse.Namespace) -> None:
    """The sides take turns, and each speed-up is the median over the rounds, since a machine's speed drifts."""
    baseline = "PyTorch, eager float32"
    sides: dict[str, Callable[[], Summary]] = {
        "tensordict, float32": partial(train_here, args, "float32"),
        baseline: partial(train_peer, args, "eager"),
        "tensordict, bfloat16": partial(train_here, args, "bfloat16"),
    }
    if args.all_peers:
        sides["PyTorch, bfloat16 autocast"] = partial(train_peer, args, "bfloat16")
        sides["PyTorch, torch.compile"] = partial(train_peer, args, "compile")
    rounds = [{name: train() for name, train in sides.items()} for _ in range(args.rounds)]
    if len({summary["parameters"] for summary in rounds[0].values()}) != 1:
        sys.exit(f"the models differ in size: {rounds[0]}")

    print(f"Character GPT: {args.rounds} rounds of {args.steps} steps on {args.threads} threads\n")
    print("| | Step, ms | Speed-up | Peak memory, MB | Validation loss |\n|---|---|---|---|---|")
    for name in sides:
        step, memory, loss = (
            statistics.median(results[name][field] for results in rounds)
            for field in ("step_ms", "peak_rss_mb", "val_loss")
        )
        ratio = statistics.median(results[baseline]["step_ms"] / results[name]["step_ms"] for results in rounds)
        print(f"| {name} | {step:.1f} | {ratio:.2f}x | {memory:.0f} | {loss:.3f} |")


def run_program(name: str, args: argparse.Namespace) -> None:
    subprocess.run([args.bin / f"{name}_bench"], cwd=ROOT, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/dev bench")
    parser.add_argument("bin", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("names", nargs="*", help="the benchmarks to run; by default, all")
    parser.add_argument("--text", type=Path, help="the character GPT's text; by default, a generated one")
    parser.add_argument("--steps", type=int, default=200, help="of each character GPT run")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--all-peers", action="store_true", help="also time torch.compile and PyTorch's autocast")
    args = parser.parse_intermixed_args()

    benchmarks: dict[str, Callable[[argparse.Namespace], None]] = {"char_gpt": char_gpt}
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
