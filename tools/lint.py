"""Runs the formatters and linters on the project, or on the files given. Called by `tools/dev lint`.

clang-tidy is slow, so a clean result is remembered under a hash of all that it depends on: the tool, its
configuration, the flags, and the contents of the file and of every project header that it includes. Most of a run's
time goes on loading LibTorch's headers, so the files that the build compiles as one are checked as one.
"""

import argparse
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
INCLUDE = re.compile(r'^\s*#\s*include\s*[<"]([^>"]+)[>"]', re.MULTILINE)
# Each room of models/ may include only those before it. A public header outside the rooms counts with the one named.
ROOMS = {
    "config": ["inferred.h", "registry.h"],
    "modules": ["fitted.h", "modules.h", "standardize.h", "transformer", "transformer.h"],
    "data": ["dataset.h"],
    "model": ["exported.h", "inference.h", "model.h", "predictions.h", "tree_predictions.h"],
    "train": ["runs.h", "train.h"],
    "rl": ["agents.h", "mujoco.h", "network.h", "rl.h"],
    "games": ["arena.h", "games.h", "search.h", "self_play.h"],
    "profile": ["profile.h"],
    "recipe": ["recipe.h"],
}
ORDER = ["core", "nn", *(f"models/{room}" for room in ROOMS), "tools"]
# The one private header that the program may include: it words errors, and can do nothing else.
WORDING = ROOT / "core/support/message.h"
# What core and the benchmarks begin with. The build precompiles no header for them.
TENSOR_HEADERS = "#include <ATen/TensorIndexing.h>\n#include <ATen/TensorOperators.h>\n"
PER_OPERATOR = "-DAT_PER_OPERATOR_HEADERS"
LINK = re.compile(r"\]\((?!\w+://)([^)#\s]*)#?([^)\s]*)\)")
MOST_WORDS = 3000
GCC_ONLY = {"-fpch-preprocess", "-fno-semantic-interposition", "-Winvalid-pch", "-Werror", "-fopenmp"}


def project_files() -> list[Path]:
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True).stdout.split("\0")
    return [ROOT / name for name in names if (ROOT / name).is_file()]


@cache
def direct_includes(file: Path) -> list[Path]:
    found = []
    for name in INCLUDE.findall(file.read_text(encoding="utf-8")):
        places = [ROOT / name.removeprefix("tensordict/"), file.parent / name, ROOT / "tests" / name]
        found += [place.resolve() for place in places if place.is_file()][:1]
    return found


def with_includes(file: Path) -> list[Path]:
    seen = [file]
    for current in seen:
        seen += [header for header in direct_includes(current) if header not in seen]
    return seen


def place_of(file: Path) -> str:
    layer, name, *_ = (*file.relative_to(ROOT).parts, "")
    if layer != "models":
        return layer
    return "models/" + next((room for room, beside in ROOMS.items() if name in beside), name)


@cache
def is_public(file: Path) -> bool:
    layer, *inside = file.relative_to(ROOT).parts
    listed = (ROOT / layer / "CMakeLists.txt").read_text(encoding="utf-8").split()
    return file.suffix == ".h" and "/".join(inside) in listed


def include_faults(file: Path) -> list[str]:
    place = place_of(file)
    if place not in ORDER:
        return [f"{place} has no place in ROOMS"] if place.startswith("models/") else []
    faults = []
    for header in direct_includes(file):
        name, other = header.relative_to(ROOT), place_of(header)
        if other not in ORDER[: ORDER.index(place) + 1]:
            faults.append(f"{place} may not include {name}, since {other} comes after it")
        elif (is_public(file) or (place == "tools" != other and header != WORDING)) and not is_public(header):
            faults.append(f"{name} is not a public header")
    return faults


def check_includes(files: list[Path]) -> bool:
    faults = [f"{file.relative_to(ROOT)}: {fault}\n" for file in files for fault in include_faults(file)]
    print("".join(faults), end="")
    return not faults


@cache
def prose(page: Path) -> str:
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL)


def anchors(page: Path) -> set[str]:
    """Of its headings, as GitHub names them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def page_faults(page: Path) -> list[str]:
    faults = []
    for name, anchor in LINK.findall(prose(page)):
        target = page.parent / name if name else page
        if not target.exists():
            faults.append(f"links to {name}, which does not exist")
        elif anchor and target.suffix == ".md" and anchor not in anchors(target):
            faults.append(f"links to #{anchor}, which is no heading of {target.name}")
    if page.parent == ROOT / "docs":
        if f"(docs/{page.name})" not in prose(ROOT / "README.md").partition("## Manual")[2]:
            faults.append("is missing from the README's table of pages")
        words = len(page.read_text(encoding="utf-8").split())
        if words > MOST_WORDS and page.name != "reference.md":
            faults.append(f"has {words} words, and may have {MOST_WORDS}")
    return faults


def check_pages(pages: list[Path]) -> bool:
    faults = [f"{page.relative_to(ROOT)}: {fault}\n" for page in pages for fault in page_faults(page)]
    print("".join(faults), end="")
    return not faults


def clang_flags(command: str) -> tuple[list[str], Path | None]:
    """A compile command's flags as clang takes them, and the header that it precompiles."""
    flags: list[str] = []
    precompiled = None
    words = iter(shlex.split(command)[1:])
    for word in words:
        if word in ("-o", "-c"):
            next(words)
        elif word == "-include":
            precompiled = Path(next(words))
        elif word not in GCC_ONLY and not re.fullmatch(r"-O\w|-fPI[CE]|--param=.*", word):
            flags.append(word)
    return flags, precompiled


def sources_in(compiled: Path) -> list[Path]:
    if compiled.parent.name != "Unity":
        return [compiled.resolve()]
    return [(compiled.parent / name).resolve() for name in INCLUDE.findall(compiled.read_text(encoding="utf-8"))]


class Tidy:
    def __init__(self, build: Path, scratch: Path) -> None:
        entries = json.loads((build / "compile_commands.json").read_text(encoding="utf-8"))
        self.units = {source: entry for entry in entries for source in sources_in(Path(entry["file"]))}
        self.commands = {source: clang_flags(entry["command"]) for source, entry in self.units.items()}
        self.scratch = scratch
        self.tensor_headers = scratch / "tensor.h"
        self.tensor_headers.write_text(TENSOR_HEADERS, encoding="utf-8")
        self.results = Path(os.environ.get("TENSORDICT_CACHE", build)) / "lint"
        self.results.mkdir(parents=True, exist_ok=True)
        self.version = subprocess.run(["clang-tidy", "--version"], check=True, capture_output=True).stdout
        self.precompiled: dict[Path, Path] = {}

    def flags_of(self, file: Path) -> tuple[list[str], Path | None]:
        """A file that this build does not compile, such as an example, gets the program's flags."""
        flags, header = self.commands[ROOT / "tools" / "cli.cpp"]
        flags, header = self.commands.get(file, ([*flags, f"-I{ROOT / 'tests'}"], header))
        return flags, header or (self.tensor_headers if PER_OPERATOR in flags else None)

    def stamp(self, file: Path) -> Path:
        digest = hashlib.sha256(self.version.split(b"Host CPU")[0])
        digest.update(" ".join(self.flags_of(file)[0]).replace(str(ROOT), "").encode())
        configs = [folder / ".clang-tidy" for folder in file.parents if folder.is_relative_to(ROOT)]
        for part in with_includes(file) + [config for config in configs if config.exists()]:
            digest.update(str(part.relative_to(ROOT)).encode() + part.read_bytes())
        return self.results / digest.hexdigest()

    def precompile(self, file: Path) -> None:
        """Parsing LibTorch's headers once, rather than for each file, saves most of the time."""
        flags, header = self.flags_of(file)
        if header is None or header in self.precompiled:
            return
        self.precompiled[header] = self.scratch / f"{len(self.precompiled)}.pch"
        plain = [flag for flag in flags if not flag.startswith("-D") or flag in ("-DNDEBUG", PER_OPERATOR)]
        command = ["clang", *plain, "-c", "-w", "-fpch-instantiate-templates", "-x", "c++-header", str(header)]
        subprocess.run([*command, "-o", str(self.precompiled[header])], check=True)

    def groups(self, files: list[Path]) -> list[list[Path]]:
        """Largest first, so that no core is left with a long one at the end."""
        by_unit: dict[str, list[Path]] = {}
        for file in files:
            unit = self.units[file]["file"] if file in self.units else str(file)
            by_unit.setdefault(unit, []).append(file)
        return sorted(by_unit.values(), key=len, reverse=True)

    def commands_for(self, files: list[Path], flags: list[str]) -> list[list[str]]:
        *others, last = map(str, files)
        commands = [["clang-tidy", "--quiet", last, "--", *flags, *(f"-include{other}" for other in others)]]
        # A file of the library must not lean on what its neighbours include.
        singly = [file for file in files[1:] if not file.is_relative_to(ROOT / "tests")]
        return commands + [["clang", "-fsyntax-only", "-w", *flags, str(file)] for file in singly]

    def check(self, files: list[Path]) -> bool:
        flags, header = self.flags_of(files[0])
        if header is not None:
            flags = [*flags, "-include-pch", str(self.precompiled[header])]
        stamps = [self.stamp(file) for file in files]
        commands = self.commands_for(files, flags)
        results = [subprocess.run(command, check=False, capture_output=True, text=True) for command in commands]
        faults = [result.stdout or result.stderr for result in results if result.returncode != 0]
        print("".join(faults), end="", flush=True)
        if not faults:
            for stamp in stamps:
                stamp.touch()
        return not faults


def tidy(build: Path, files: list[Path]) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        tool = Tidy(build, Path(scratch))
        stale = [file for file in files if not tool.stamp(file).exists()]
        print(f"clang-tidy: {len(stale)} of {len(files)} files changed since they were last clean", flush=True)
        for file in stale:
            tool.precompile(file)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            return all(list(pool.map(tool.check, tool.groups(stale))))


def run(command: list[str], files: list[Path]) -> bool:
    return not files or subprocess.run([*command, *map(str, files)], cwd=ROOT, check=False).returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("files", type=Path, nargs="*")
    arguments = parser.parse_args()
    files = [file.resolve() for file in arguments.files] or project_files()
    python = [file for file in files if file.suffix == ".py"]
    shell = [file for file in files if file.read_bytes().startswith(b"#!/usr/bin/env bash")]
    subprocess.run(["ninja", "-C", str(arguments.build), "--quiet", "build.ninja"], check=True)
    cpp = [file for file in files if file.suffix in (".h", ".cpp")]
    clean = [
        check_includes(cpp),
        check_pages([file for file in files if file.suffix == ".md"]),
        run(["clang-format", "--dry-run", "--Werror"], cpp),
        run(["shellcheck"], shell),
        run(["ruff", "check", "--quiet"], python),
        run(["ruff", "format", "--check", "--quiet"], python),
        run(["mypy", "--no-error-summary"], [file for file in python if not file.is_relative_to(ROOT / "tests")]),
        tidy(arguments.build, [file for file in files if file.suffix == ".cpp"]),
    ]
    return 0 if all(clean) else 1


if __name__ == "__main__":
    sys.exit(main())
