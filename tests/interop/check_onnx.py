"""Exports the models of docs/reference.md and configs/, and compares ONNX Runtime's outputs with those of `run`."""

import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import gymnasium
import numpy as np
import onnx
import onnxruntime
from safetensors.numpy import load_file, save_file

BIN = Path(sys.argv[1])
PAGE = Path("docs/reference.md")
# A model of forests cannot be exported.
FORESTS = re.compile(r"type: (fold_up|fold_down|tree_lstm)\b|attend: ancestors")
MUJOCO_MODELS = Path(gymnasium.__file__).parent / "envs/mujoco/assets"


def call(program: str, *arguments: str | Path) -> None:
    result = subprocess.run([BIN / program, *arguments], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


def dimensions(port: onnx.ValueInfoProto) -> list[str | int]:
    return [dim.dim_param or dim.dim_value for dim in port.type.tensor_type.shape.dim]


def random_inputs(model: onnx.ModelProto, rows: int) -> dict[str, np.ndarray]:
    """Sequences differ in length from one another, and from one batch size to the next."""
    generator = np.random.default_rng(rows)
    written = {output.name for output in model.graph.output}
    sizes = {"batch": rows}
    inputs = {}
    for port in model.graph.input:
        assert dimensions(port)[0] == "batch", f"{port.name} has a fixed batch size"
        shape = [
            dim if isinstance(dim, int) else sizes.setdefault(dim, 1 + (len(sizes) + rows) % 3)
            for dim in dimensions(port)
        ]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(port.type.tensor_type.elem_type)
        if f"next.{port.name}" in written:
            values = np.zeros(shape)  # A state, which `run` starts from zeros.
        elif dtype.kind == "b":
            values = generator.random(shape) < 0.7
            values.reshape(rows, -1)[:, 0] = True
        elif dtype.kind == "f":
            values = generator.uniform(0.1 if port.name == "scale" else -2, 2, shape)
        else:
            values = generator.integers(0, 3, shape)
        inputs[port.name] = values.astype(dtype)
    return inputs


def missing_paths(text: str) -> list[str]:
    """Overrides for the files that a config leaves to its user."""
    if re.search(r"^data:\n  type: text\n(?!  path: \S)", text, re.MULTILINE):
        return [f"data.path={PAGE}"]
    if robot := re.search(r"^env:\n  type: (\w+)\n  path: *(#.*)?$", text, re.MULTILINE):
        return [f"env.path={MUJOCO_MODELS / robot[1]}.xml"]
    return []


def disturbed_weights(opened: list[str | Path], path: Path) -> list[str | Path]:
    """The options that load them. Initial weights would hide mistakes, since many are zeros or ones."""
    call("weights_probe", path, *opened)
    weights = load_file(path)
    if not weights:
        return []
    generator = np.random.default_rng(0)
    for values in weights.values():
        if values.dtype.kind == "f":
            values += generator.uniform(-0.05, 0.05, values.shape)
    save_file(weights, path)
    return ["--weights", path]


def check(config: Path, folder: Path) -> str:
    text = config.read_text()
    opened: list[str | Path] = [config, *missing_paths(text)]
    opened += disturbed_weights(opened, folder / "weights.safetensors")
    call("tensordict", "export", *opened, "--output", folder / "model.onnx")
    model = onnx.load(folder / "model.onnx")
    onnx.checker.check_model(model, full_check=True)
    ports = {port.name: dimensions(port) for port in model.graph.input}
    if re.search(r"type: (transformer|sequence_embedding|encoder_block|decoder_block|attention)\b", text):
        assert any(str(dim).endswith("_length") for shape in ports.values() for dim in shape), "no length is dynamic"

    session = onnxruntime.InferenceSession(folder / "model.onnx")
    worst = 0.0
    for rows in (1, 8):
        inputs = random_inputs(model, rows)
        np.savez(folder / "in.npz", **inputs)
        call("tensordict", "run", *opened, "--input", folder / "in.npz", "--output", folder / "out.npz")
        with np.load(folder / "out.npz") as stored:
            expected = {f"{key}_out" if key in inputs else key: value for key, value in stored.items()}
        assert set(expected) == {output.name for output in model.graph.output}
        for (name, wanted), got in zip(expected.items(), session.run(list(expected), inputs), strict=True):
            np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5, err_msg=name, strict=True)
            finite = np.isfinite(wanted)
            worst = max(worst, np.abs(got[finite].astype("f8") - wanted[finite]).max(initial=0))
    return f"{len(model.graph.node)} nodes, at most {worst:.1e} apart, from {ports}"


def configs(folder: Path) -> Iterator[tuple[str, Path]]:
    """Each one's name and file. An example of a single section, such as `data`, has nothing to export."""
    page = PAGE.read_text()
    for block in re.finditer("```yaml\n(.*?)```", page, re.DOTALL):
        if re.search("^model:", block[1], re.MULTILINE):
            line = page.count("\n", 0, block.start()) + 1
            (folder / f"{line}.yaml").write_text(block[1])
            yield f"{PAGE}:{line}", folder / f"{line}.yaml"
    for sample in sorted(Path("configs").rglob("*.yaml")):
        yield str(sample), sample


def main() -> int:
    failed = 0
    with tempfile.TemporaryDirectory() as scratch:
        found = [(name, config) for name, config in configs(Path(scratch)) if not FORESTS.search(config.read_text())]
        for name, config in found:
            try:
                print(f"{name}: {check(config, Path(scratch))}", flush=True)
            except Exception as error:  # The others are still checked.
                failed += 1
                print(f"{name}: FAILED: {error!r}", flush=True)
    print(f"{len(found) - failed} of {len(found)} models agree")
    return 1 if failed or not found else 0


if __name__ == "__main__":
    sys.exit(main())
