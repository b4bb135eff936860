"""Exports the networks of architectures.py, and compares what they do here with what they do in PyTorch.

Each runs at another batch size and length than it was exported at: eagerly, accelerated, compiled and as ONNX. Then it
takes a step of SGD with the same seed, and Python loads its weights. Names after the bin folder pick some networks.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from architectures import CASES, Case
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.export import Dim
from torch.utils._pytree import tree_map

CACHE = Path(os.environ.get("TENSORDICT_CACHE", tempfile.gettempdir()))
ROWS, RATE = 5, 0.1
Tensors = dict[str, Tensor]


def provide_vision() -> None:
    """PyPI's torchvision lacks its own operators beside conda's PyTorch, so it is kept from the other checks."""
    folder = CACHE / "vision"
    if not folder.exists():
        install = ["install", "--quiet", "--no-deps", "--target", str(folder), "timm==1.0.32", "torchvision==0.29.1"]
        subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    sys.path.append(str(folder))
    try:
        torch.ops.load_library(next(folder.glob("torchvision/_C*.so")))
    except OSError:
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor boxes, Tensor scores, float threshold) -> Tensor")


def flatten(value: Any, name: str = "") -> Tensors:
    """The tensors in a value, under the keys that the manual gives them."""
    if isinstance(value, Tensor):
        return {name or "output": value}
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, (tuple, list)):
        value = {str(i) if name else f"output_{i}": part for i, part in enumerate(value)}
    parts = value.items() if isinstance(value, Mapping) else []
    return {k: v for key, part in parts for k, v in flatten(part, f"{name}.{key}" if name else key).items()}


def by_rows(tensor: Tensor) -> Tensor:
    sizes = list(tensor.shape)
    return tensor.movedim(sizes.index(ROWS), 0) if ROWS in sizes else tensor.expand(ROWS, *sizes)


def copied(tensors: Tensors) -> Tensors:
    return {name: tensor.detach().clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}


def prepare(case: Case, folder: Path) -> None:
    """Writes the program, its inputs, and PyTorch's results."""
    torch.manual_seed(0)
    model = case.make()
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.02)  # Some start as zeros, and would hide a layer.
        for _ in range(2):
            model.train()(**case.inputs(8, 6))
    example = case.inputs(3, 7)
    dims = {0: Dim.AUTO, 1: Dim.AUTO} if case.varies else {0: Dim.AUTO}
    shapes = tree_map(lambda leaf: dims if isinstance(leaf, Tensor) else None, example)
    program = torch.export.export(model.train(case.training), (), example, dynamic_shapes=shapes)
    folder.mkdir(parents=True, exist_ok=True)
    torch.export.save(program.run_decompositions() if case.decomposed else program, folder / "net.pt2")

    inputs = case.inputs(ROWS, 10)
    save_file(copied(flatten(inputs)), folder / "inputs.safetensors")
    first = copied(model.state_dict())
    with torch.no_grad():
        outputs = {name: by_rows(output) for name, output in flatten(model.eval()(**inputs)).items()}
    save_file(copied(outputs), folder / "outputs.safetensors")
    model.load_state_dict(first)
    torch.manual_seed(1)
    torch.stack([output.sin().mean() for output in flatten(model.train()(**inputs)).values()]).sum().backward()
    torch.optim.SGD(model.parameters(), lr=RATE).step()
    save_file(first, folder / "first.safetensors")
    save_file(copied(model.state_dict()), folder / "stepped.safetensors")


def distance(ours: Tensors, theirs: Tensors, start: Tensors | None = None) -> float:
    """The norm of all differences, relative to that of `theirs`, or of its way from `start`."""
    assert {k: v.shape for k, v in ours.items()} == {k: v.shape for k, v in theirs.items()}, (list(ours), list(theirs))
    apart = sum(float((ours[name] - value).double().square().sum()) for name, value in theirs.items())
    size = sum(float((value - (start[name] if start else 0)).double().square().sum()) for name, value in theirs.items())
    return float((apart / size) ** 0.5) if theirs else 0.0


def run_onnx(file: Path, inputs: Tensors) -> Tensors:
    import onnxruntime  # noqa: PLC0415

    session = onnxruntime.InferenceSession(file)
    results = session.run(None, {one.name: inputs[one.name].numpy() for one in session.get_inputs()})
    return {one.name: torch.from_numpy(result) for one, result in zip(session.get_outputs(), results, strict=True)}


def compare(case: Case, folder: Path, out: Path) -> str:
    command = [Path(sys.argv[1]) / "exported_probe", folder, out, str(RATE), "compile" if case.compiles else "plain"]
    probe = subprocess.run(command, check=False, capture_output=True, text=True)
    assert probe.returncode == 0, probe.stderr
    inputs, outputs, first, stepped = (
        load_file(folder / f"{name}.safetensors") for name in ("inputs", "outputs", "first", "stepped")
    )
    results = [load_file(file) for file in out.glob("outputs_*.safetensors")]
    if case.compiles:
        results.append(run_onnx(out / "net.onnx", inputs))
    assert len(results) == (4 if case.compiles else 2)
    apart = max(distance(result, outputs) for result in results)

    # The running statistics move much further than the parameters, and would hide them.
    statistics = {name for name in stepped if "running_" in name or "num_batches" in name or name == "centre"}
    moved = {"eager": 0.0, "accelerated": 0.0}
    for way in moved:
        ours = load_file(out / f"weights_{way}.safetensors")
        assert ours.keys() == stepped.keys(), ours.keys() ^ stepped.keys()
        for names in (statistics, stepped.keys() - statistics):
            moved[way] = max(moved[way], distance({k: ours[k] for k in names}, {k: stepped[k] for k in names}, first))
    report = f"outputs within {apart:.0e}, the step within {moved['eager']:.0e}, accelerated {moved['accelerated']:.0e}"
    # Other rounding can tip a ReLU that is at its kink, which changes a few gradients by much more.
    assert apart < 1e-4 and moved["eager"] < 1e-4 and moved["accelerated"] < 3e-2, report
    return f"{report} {probe.stdout.strip()}"


def main() -> int:
    provide_vision()
    cache = CACHE / "exported" / torch.__version__
    written = Path(__file__).with_name("architectures.py").stat().st_mtime
    failed = []
    for name in sys.argv[2:] or CASES:
        last = cache / name / "stepped.safetensors"
        try:
            if not last.exists() or last.stat().st_mtime < written:
                prepare(CASES[name], last.parent)
            with tempfile.TemporaryDirectory() as out:
                print(f"{name}: {compare(CASES[name], last.parent, Path(out))}", flush=True)
        except Exception as error:  # noqa: BLE001
            print(f"{name}: FAILED: {str(error).strip()[:1000]}", flush=True)
            failed.append(name)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
