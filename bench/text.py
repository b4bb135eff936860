"""What text costs: memory and time to load it, one long line among short ones, and many prompts."""

import os
import random
import statistics
import string
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

Row = dict[str, Any]

MEGABYTE = 1_000_000
TINY = ["model.width=8", "model.heads=1", "model.decoder_layers=1", "train.steps=1", "data.validation=0"]


class Cost(NamedTuple):
    seconds: float
    peak_bytes: int
    output: str


def cost_of(*command: object) -> Cost:
    """Of the whole process. Only one thread works, so that the figures hold on a busy machine."""
    with tempfile.TemporaryFile() as log, tempfile.TemporaryFile() as out:
        arguments = [str(part) for part in command]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        process = subprocess.Popen(arguments, stdout=out, stderr=log, env=environment)
        start = time.perf_counter()
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        if status != 0:
            log.seek(0)
            sys.exit(f"{' '.join(arguments)} failed:\n{log.read().decode()}")
        out.seek(0)
        return Cost(seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024), out.read().decode())


def cost_of_training(program: Path, config: str, data: Path, *overrides: str) -> Cost:
    with tempfile.TemporaryDirectory() as run:
        return cost_of(program, "train", config, f"data.path={data}", *overrides, "--out", run)


def pair_lines(count: int, shortest: int, longest: int) -> str:
    rng = random.Random(0)
    words = ("".join(rng.choices(string.ascii_lowercase, k=rng.randint(shortest, longest))) for _ in range(count))
    return "".join(f"{word}\t{word[::-1]}\n" for word in words)


def loading(program: Path, scratch: Path, text: str) -> list[Row]:
    """The cost beyond that of the same command on a small file."""
    rows = []
    kinds = {
        "text": ("char_gpt", text),
        "Cyrillic text": ("char_gpt", text.translate({ord("a") + i: 0x430 + i for i in range(26)})),
        "pairs": ("transformer", pair_lines(10_000, 20, 60)),
    }
    file = scratch / "data.txt"
    for name, (config, sample) in kinds.items():
        piece = sample[: sample.rfind("\n", 0, 100_000) + 1].encode()
        file.write_bytes(piece)
        base = cost_of_training(program, config, file, *TINY)
        for megabytes in (10, 100):
            with file.open("wb") as out:
                out.writelines(piece for _ in range(megabytes * MEGABYTE // len(piece)))
            cost = cost_of_training(program, config, file, *TINY)
            per_byte = (cost.peak_bytes - base.peak_bytes) / file.stat().st_size
            rows.append({"data": name, "MB": megabytes, "bytes a byte": per_byte, "s": cost.seconds - base.seconds})
    return rows


def long_line(program: Path, scratch: Path, rounds: int) -> list[Row]:
    short, mixed = scratch / "short.tsv", scratch / "mixed.tsv"
    short.write_text(pair_lines(4000, 5, 12))
    mixed.write_text(short.read_text() + pair_lines(1, 400, 400))
    costs = [
        [cost_of_training(program, "transformer", file, "train.steps=300") for file in (short, mixed)]
        for _ in range(rounds)
    ]
    return [
        {
            "data": "one line of 400 among 4,000 short ones",
            "time, against without": statistics.median(b.seconds / a.seconds for a, b in costs),
            "memory, against without": statistics.median(b.peak_bytes / a.peak_bytes for a, b in costs),
        }
    ]


def many_prompts(program: Path, scratch: Path, text: Path) -> list[Row]:
    """The time of 200 calls is ten times that of every tenth."""
    rng = random.Random(0)
    dates = [f"{rng.randint(1, 28)} {rng.choice(['May', 'December'])} {rng.randint(1900, 2099)}" for _ in range(200)]
    starts = [line[: rng.randint(5, 20)] for line in text.read_text().splitlines() if line][:200]
    cost_of(program, "train", "transformer", "train.steps=150", "--out", scratch / "dates")
    cost_of(
        program,
        "train",
        "char_gpt",
        f"data.path={text}",
        "data.validation=0",
        "train.steps=1",
        "--out",
        scratch / "gpt",
    )
    rows = []
    for name, run, prompts, tokens in (
        ("dates", "dates", dates, 11),
        ("character GPT, within its context", "gpt", starts, 40),
    ):
        file = scratch / "prompts.txt"
        file.write_text("\n".join(prompts))
        command = [program, "generate", scratch / run, "--max-tokens", tokens]
        calls = 10 * sum(cost_of(*command, f"--prompt={prompt}").seconds for prompt in prompts[::10])
        together = cost_of(*command, "--prompts", file).seconds
        rows.append({"model": name, "200 calls, s": calls, "--prompts, s": together, "speed-up": calls / together})
    return rows


def measure_text(program: Path, text: Path, rounds: int) -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        return (
            loading(program, scratch, text.read_text())
            + long_line(program, scratch, rounds)
            + many_prompts(program, scratch, text)
        )
