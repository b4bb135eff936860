"""Sends seeded random tensordicts from Python through the program and back, in both formats. Takes the bin folder.

What should come back is worked out from the Python object alone, as a `Level`: plain tensors in dictionaries.
"""

import itertools
import json
import math
import random
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import tensordict
import torch
from safetensors.torch import load_file, save_file
from tensordict import (
    MetaData,
    NonTensorData,
    NonTensorStack,
    TensorDict,
    from_safetensors,
    is_non_tensor,
    is_tensorclass,
    lazy_stack,
    set_lazy_legacy,
    tensorclass,
    to_safetensors,
)

PROGRAM = Path(sys.argv[1]) / "tensordict"
DTYPES = [
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.bool),
    *(torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8, torch.uint16, torch.uint32, torch.uint64),
    *(torch.float8_e4m3fn, torch.float8_e5m2),
]
NAMES = ["obs", "type", "a/b", "two words", "größe", "50%", '<"q">', "a:b|c?*", "back\\slash", "tab\t", "0"]
# These mean something to one of the two formats.
AWKWARD_NAMES = ["..", "x.y", "_tensordict", "_source", "index", "data", "stack_dim", "td", "non_tensor", "NaN"]
VALUES = ["text", 7, None, math.inf, math.nan, 10**400, "\ud800", [1, {"shape": [-math.inf]}], {"type": "TensorDict"}]
CLASSES: list[Any] = [
    tensorclass(type(name, (), {"__annotations__": {"first": Any, "second": Any}, "__module__": __name__}))
    for name in ("Sample", "MetaData", "ImageMetaData", "NonTensorData", "LazyStackedTensorDict", "TensorDict")
]


def run(*arguments: str | Path) -> str:
    result = subprocess.run([PROGRAM, *arguments], check=False, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def random_tensor(shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    """Random bits, so NaNs and subnormals are among them."""
    count = math.prod(shape) * dtype.itemsize
    bits = torch.randint(2 if dtype == torch.bool else 256, (count,), dtype=torch.uint8)
    return bits.view(dtype).reshape(shape) if count else torch.empty(shape, dtype=dtype)


def random_shape(least: int = 0, zeros: int = 1) -> list[int]:
    return random.choices([0, 1, 2, 3], weights=[zeros, 4, 5, 5], k=random.randint(least, 2))


def randomised(value: Any) -> Any:
    """Other values under the same keys and shapes."""
    return value.apply(lambda leaf: random_tensor(list(leaf.shape), leaf.dtype), filter_empty=False)


def random_stack(batch: list[int], make_member: Callable[[list[int]], Any], alike: bool) -> Any:
    dim = random.randrange(len(batch))
    inner = batch[:dim] + batch[dim + 1 :]
    first = make_member(inner)
    return lazy_stack([randomised(first) if alike else make_member(inner) for _ in range(batch[dim])], dim)


def random_tensors(batch: list[int]) -> TensorDict:
    names = random.sample(NAMES[:3], 2)
    return TensorDict({name: random_tensor(batch + random_shape(), torch.int32) for name in names}, batch)


def random_entry(batch: list[int], depth: int, folder: bool) -> Any:
    choice = random.random()
    if choice < 0.15:
        return NonTensorData(random.choice(VALUES), batch_size=batch)
    if choice < 0.2 and folder and len(batch) == 1 and batch[0] > 0:
        return NonTensorStack(*(NonTensorData(value) for value in random.choices([*VALUES, {1}], k=batch[0])))
    if choice < 0.25 and folder:
        return MetaData(random.choice([*VALUES, {1}]), batch_size=batch)
    if choice < 0.6 and depth > 0:
        return random_container(batch + random_shape()[:1], depth - 1, folder)
    return random_tensor(batch + random_shape(), random.choice(DTYPES))


def random_container(batch: list[int], depth: int, folder: bool) -> Any:
    """A tensordict, a tensorclass or a lazy stack of like members. With `folder`, also what only a folder can hold."""
    choice = random.random()
    if choice < 0.25:
        first, second = (random_entry(batch, depth, folder=False) for _ in range(2))
        return random.choice(CLASSES)(first=first, second=second, batch_size=batch)
    if choice < 0.45 and batch and 0 not in batch:
        return random_stack(batch, random_tensors, alike=True)
    names = random.sample(NAMES + AWKWARD_NAMES, random.randint(0, 5))
    return TensorDict({name: random_entry(batch, depth, folder) for name in names}, batch)


@dataclass
class Level:
    batch: list[int]
    entries: dict[str, "Level | Leaf"]


@dataclass
class Leaf:
    dtype: torch.dtype | type[str]
    shape: list[int]
    bits: list[int] | list[str]


def texts_in(entry: Any) -> list[str] | None:
    """In row-major order. None if it holds another object, or a string that UTF-8 cannot."""
    if isinstance(entry, NonTensorStack):
        rows = [texts_in(row) for row in entry.tensordicts]
        return None if None in rows else list(itertools.chain(*rows))
    is_text = isinstance(entry.data, str) and entry.data != "\ud800"
    return [entry.data] * math.prod(entry.batch_size) if is_text else None


def summarise(value: Any, skipped: list[str] | None = None, prefix: str = "") -> Level | Leaf:
    """The tensors and texts of `value`. The keys of other entries are added to `skipped`."""
    if isinstance(value, torch.Tensor):
        flat = torch.empty(value.numel(), dtype=value.dtype).copy_(value.flatten())
        return Leaf(value.dtype, list(value.shape), flat.view(torch.uint8).tolist() if value.numel() else [])
    level = Level(list(value.batch_size), {})
    for name, entry in (value._tensordict if is_tensorclass(value) else value).items():
        if not is_non_tensor(entry):
            level.entries[name] = summarise(entry, skipped, f"{prefix}{name}.")
        elif (texts := texts_in(entry)) is not None:
            level.entries[name] = Leaf(str, list(entry.batch_size), texts)
        elif skipped is not None:
            skipped.append(prefix + name)
    return level


def elements(value: Any) -> list[Level | Leaf]:
    """Each element of the batch on its own, as lazy stacks whose members differ can only be read."""
    return [summarise(value[place]) for place in itertools.product(*map(range, value.batch_size))]


def check_both_ways(source: Path, original: Any) -> None:
    """Each of the program's formats must read in Python as the original, less what was reported as left out."""
    skipped: list[str] = []
    wanted = summarise(original, skipped)
    report = json.loads(run("inspect", source, "--json"))
    assert report["skipped"] == skipped, f"left out {report['skipped']}, not {skipped}"
    run("convert", source, source.parent / "back.safetensors")
    assert summarise(from_safetensors(source.parent / "back.safetensors")) == wanted
    run("convert", source.parent / "back.safetensors", source.parent / "back")
    assert summarise(TensorDict.load_memmap(source.parent / "back")) == wanted


def folders(folder: Path) -> None:
    original = random_container(random_shape(), 2, folder=True)
    original.memmap(folder / "python")
    check_both_ways(folder / "python", original)


def files(folder: Path) -> None:
    original = random_container(random_shape(), 2, folder=False)
    to_safetensors(original, folder / "python.safetensors")
    check_both_ways(folder / "python.safetensors", original)


def files_without_a_layout(folder: Path) -> None:
    flat = {f"{random.choice(NAMES)}.{str(dtype)[6:]}": random_tensor(random_shape(), dtype) for dtype in DTYPES}
    save_file(flat, folder / "python.safetensors")
    run("convert", folder / "python.safetensors", folder / "between")
    run("convert", folder / "between", folder / "back.safetensors")
    assert summarise(TensorDict(load_file(folder / "back.safetensors"), [])) == summarise(TensorDict(flat, []))


def saves_over_others(folder: Path) -> None:
    """Python leaves the files of the earlier save that it does not replace."""
    for count in (random.randint(1, 5), random.randint(1, 3)):
        member = random_tensors([])
        stack = lazy_stack([randomised(member) for _ in range(count)])
        wrapped = random.choice(CLASSES)(first=stack, second=random_tensor([count], torch.int8), batch_size=[count])
        original = random.choice([stack, wrapped, TensorDict({"0": stack}, [])])
        original.memmap(folder / "python")
    check_both_ways(folder / "python", original)


def ragged_stacks(folder: Path) -> None:
    def member(batch: list[int]) -> Any:
        return random_stack(batch, member, alike=False) if batch and random.random() < 0.5 else random_tensors(batch)

    batch = random_shape(least=1, zeros=0)
    original = random_stack(batch, member, alike=False)
    for _ in range(random.randint(0, 2)):
        original = TensorDict({"child": original, "beside": random_tensors(batch)}, batch)
    original.memmap(folder / "python")
    run("convert", folder / "python", folder / "back")
    assert elements(TensorDict.load_memmap(folder / "back")) == elements(original)


def ragged_stacks_below_the_batch(folder: Path) -> None:
    batch = random_shape(zeros=0)
    members = [random_tensors(batch).set("own", torch.randn(*batch, width)) for width in (1, 2, 3)]
    TensorDict({"agents": lazy_stack(members, len(batch))}, batch).memmap(folder / "python")
    numbered = TensorDict({"agents": {str(i): member for i, member in enumerate(members)}}, batch)
    check_both_ways(folder / "python", numbered)


def rows_and_views(folder: Path) -> None:
    source = TensorDict({"x": torch.randn(3, 1, 4, 2)}, [3, 1, 4])
    indices = [1, slice(1, None), [2, 0], range(2), (..., 2), (None, 0), (torch.tensor([[0], [2]]), 0, slice(0, 4, 2))]
    with set_lazy_legacy(True):
        views = [source.view(-1), source.permute(2, 0, 1), source.transpose(0, 2), source.squeeze(1).unsqueeze(0)]
    subs = [source._get_sub_tensordict(index) for index in [*indices, torch.tensor([True, False, True])]]
    for number, original in enumerate(views + subs):
        original.memmap(folder / str(number))
        check_both_ways(folder / str(number), original)


def main() -> None:
    warnings.simplefilter("ignore", DeprecationWarning)
    print(f"tensordict {tensordict.__version__}, safetensors {safetensors.__version__}, {len(DTYPES)} dtypes")
    checks = {
        folders: 25,
        files: 25,
        files_without_a_layout: 3,
        saves_over_others: 12,
        ragged_stacks: 15,
        ragged_stacks_below_the_batch: 3,
        rows_and_views: 1,
    }
    for check, rounds in checks.items():
        for seed in range(rounds):
            random.seed(seed)
            torch.manual_seed(seed)
            with tempfile.TemporaryDirectory() as folder:
                try:
                    check(Path(folder))
                except Exception as error:
                    error.add_note(f"in {check.__name__}, with seed {seed}")
                    raise
        print(f"{check.__name__}: passed {rounds} of {rounds}", flush=True)


if __name__ == "__main__":
    main()
