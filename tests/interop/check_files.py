"""Sends tensordicts from Python through the program and back, in both formats. Takes the bin folder."""

import json
import math
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import safetensors
import tensordict
import torch
from safetensors.torch import load_file, save_file
from tensordict import TensorDict, TensorDictBase, lazy_stack, tensorclass

PROGRAM = Path(sys.argv[1]) / "tensordict"
DTYPES = [
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.bool),
    *(torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8, torch.uint16, torch.uint32, torch.uint64),
    *(torch.float8_e4m3fn, torch.float8_e5m2),
]
NAMES = ["obs", "type", "a/b", "two words", "größe", "50%", '<"q">', "a:b|c?*", "back\\slash", "tab\t", "0"]
ROUNDS = 8


def run(*arguments: str | Path) -> str:
    return subprocess.run([PROGRAM, *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout


def random_tensor(shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    """Random bits, so NaNs and subnormals are among them."""
    count = math.prod(shape) * dtype.itemsize
    bits = torch.randint(2 if dtype == torch.bool else 256, (count,), dtype=torch.uint8)
    return bits.view(dtype).reshape(shape) if count else torch.empty(shape, dtype=dtype)


def random_shape() -> list[int]:
    return random.choices([0, 1, 2, 3], weights=[1, 4, 5, 5], k=random.randint(0, 2))


def random_tensordict(batch: list[int], names: list[str], depth: int = 2) -> TensorDict:
    td = TensorDict({str(dtype)[6:]: random_tensor(batch + random_shape(), dtype) for dtype in DTYPES}, batch)
    for name in random.sample(names, 4):
        if depth > 0 and random.random() < 0.5:
            td[name] = random_tensordict(batch + random_shape()[:1], names, depth - 1)
        else:
            td[name] = random_tensor(batch + random_shape(), random.choice(DTYPES))
    return td


def bits(tensor: torch.Tensor) -> list[int]:
    return tensor.flatten().clone().view(torch.uint8).tolist() if tensor.numel() else []


def assert_same(got: TensorDictBase | torch.Tensor, wanted: TensorDictBase | torch.Tensor, where: str = "") -> None:
    assert got.shape == wanted.shape, f"{where}: shape {got.shape}, not {wanted.shape}"
    if isinstance(wanted, torch.Tensor):
        assert got.dtype == wanted.dtype and bits(got) == bits(wanted), f"{where}: other values"
        return
    assert set(got.keys()) == set(wanted.keys()), f"{where}: keys {list(got.keys())}"
    for key, value in wanted.items():
        assert_same(got.get(key), value, f"{where}/{key}")


def folder_round_trip(folder: Path) -> None:
    td = random_tensordict(random_shape(), [*NAMES, "..", "a.b"])
    td["no entries"] = TensorDict({}, td.batch_size)
    td.memmap(folder / "python")
    run("convert", folder / "python", folder / "between.safetensors")
    run("convert", folder / "between.safetensors", folder / "back")
    assert_same(TensorDict.load_memmap(folder / "back"), td)


def file_round_trip(folder: Path) -> None:
    flat = random_tensordict(random_shape(), NAMES).flatten_keys(".").to_dict()
    save_file(flat, folder / "python.safetensors")
    run("convert", folder / "python.safetensors", folder / "between")
    run("convert", folder / "between", folder / "back.safetensors")
    assert_same(TensorDict(load_file(folder / "back.safetensors"), []), TensorDict(flat, []))


def lazy_stack_stays_lazy(folder: Path) -> None:
    members = [TensorDict({("next", "tokens"): torch.randn(2, width)}, [2]) for width in (3, 4, 5)]
    lazy_stack(members, 1).memmap(folder / "python")
    assert json.loads(run("inspect", folder / "python", "--json"))["entries"][1]["shape"] == [2, 3, -1]
    run("convert", folder / "python", folder / "back")
    for got, wanted in zip(TensorDict.load_memmap(folder / "back").unbind(1), members, strict=True):
        assert_same(got, wanted)


@tensorclass
class Sample:
    image: torch.Tensor
    label: str


def python_objects_are_named(folder: Path) -> None:
    image = torch.randn(2, 3)
    td = TensorDict({"text": "cat", "sample": Sample(image=image, label="dog", batch_size=[2])}, [2], names=["row"])
    td.memmap(folder / "python")
    skipped = json.loads(run("inspect", folder / "python", "--json"))["skipped"]
    assert skipped == ["text", "sample.label"], skipped
    run("convert", folder / "python", folder / "back")
    assert_same(TensorDict.load_memmap(folder / "back"), TensorDict({("sample", "image"): image}, [2]))


def main() -> None:
    random.seed(0)
    torch.manual_seed(0)
    print(f"tensordict {tensordict.__version__}, safetensors {safetensors.__version__}, {len(DTYPES)} dtypes")
    checks = {folder_round_trip: ROUNDS, file_round_trip: ROUNDS, lazy_stack_stays_lazy: 1, python_objects_are_named: 1}
    for check, rounds in checks.items():
        for _ in range(rounds):
            with tempfile.TemporaryDirectory() as folder:
                check(Path(folder))
        print(f"{check.__name__}: passed {rounds} of {rounds}")


if __name__ == "__main__":
    main()
