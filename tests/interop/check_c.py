"""Exports samples as C, cross-compiles them with zig for a Cortex-M4 and for WebAssembly, and runs the latter."""

import re
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import wasmtime
from safetensors.numpy import load_file, save_file

BIN = Path(sys.argv[1])
SAMPLES = ["ppo_pendulum", "sac_pendulum", "dqn_cart_pole", "actor_critic", "self_play", "transformer"]
STRICT = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Wdouble-promotion", "-Werror", "-O2"]
FIELD = re.compile(r'  (\w+) \w+\[\d+\]; /\* "(.*)" of shape \[(.*)\] \*/')
DTYPES = {"float": "<f4", "double": "<f8", "int64_t": "<i8", "uint8_t": "u1", "bool": "?"}
ROWS = 5


def call(*command: str | Path) -> None:
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


def compile_c(*arguments: str | Path) -> None:
    call(sys.executable, "-m", "ziglang", "cc", *STRICT, *arguments)


def struct_of(declaration: str) -> np.dtype:
    fields = FIELD.findall(declaration)
    shapes = [tuple(int(size) for size in re.findall(r"\d+", shape)) for _, _, shape in fields]
    return np.dtype([(key, DTYPES[kind], shape) for (kind, key, _), shape in zip(fields, shapes, strict=True)], True)


def random_rows(layout: np.dtype) -> np.ndarray:
    generator = np.random.default_rng(0)
    rows = np.zeros(ROWS, layout)
    for key in layout.names or ():
        shape, kind = rows[key].shape, rows[key].dtype.kind
        rows[key] = generator.normal(size=shape) if kind == "f" else generator.integers(1, 2 + (kind != "b"), shape)
    return rows


def check_cortex_m4(folder: Path, weight_bytes: int) -> None:
    """The weights stay in flash, and nothing is written but the stack."""
    target = ["-target", "thumb-linux-musleabihf", "-mcpu=cortex_m4+vfp4d16sp", "-fno-pic", "-g0"]
    compile_c(*target, "-c", folder / "net.c", "-o", folder / "net.o")
    elf = (folder / "net.o").read_bytes()
    assert struct.unpack_from("<H", elf, 18) == (40,), "the machine is not ARM"
    (table,), (size, count) = struct.unpack_from("<I", elf, 32), struct.unpack_from("<HH", elf, 46)
    sections = [struct.unpack_from("<6I", elf, table + i * size) for i in range(count)]
    writes, allocated, executes = 1, 2, 4
    sizes = [(flags & (writes | executes), length) for _, _, flags, _, _, length in sections if flags & allocated]
    assert not any(length for kind, length in sizes if kind & writes), "it has a mutable global"
    constants = sum(length for kind, length in sizes if kind == 0)
    assert 0.9 * weight_bytes - 256 <= constants <= weight_bytes + 4096, (constants, weight_bytes)


def run_webassembly(folder: Path, rows: np.ndarray, layout: np.dtype) -> np.ndarray:
    flags = ["-target", "wasm32-wasi", "-msimd128", "-mexec-model=reactor", "-Wl,--export=net_run"]
    compile_c(*flags, folder / "net.c", "-o", folder / "net.wasm")
    store = wasmtime.Store()
    exports = wasmtime.Instance(store, wasmtime.Module.from_file(store.engine, folder / "net.wasm"), []).exports(store)
    memory, run = exports["memory"], exports["net_run"]
    assert isinstance(memory, wasmtime.Memory)
    assert isinstance(run, wasmtime.Func)
    page = 1 << 16
    given, made = (memory.grow(store, size // page + 1) * page for size in (rows.itemsize, layout.itemsize))
    results = []
    for row in rows:
        memory.write(store, row.tobytes(), given)
        run(store, given, made)
        results.append(bytes(memory.read(store, made, made + layout.itemsize)))
    return np.frombuffer(b"".join(results), layout)


def check(sample: str, folder: Path) -> None:
    config = f"configs/{sample}.yaml"
    call(BIN / "tensordict", "export", config, "--output", folder / "net.c")
    header = (folder / "net.h").read_text()
    inputs, outputs = map(struct_of, header.split("typedef struct")[1:])
    check_cortex_m4(folder, int(re.findall(r"Weights: (\d+)", header)[0]))

    rows = random_rows(inputs)
    given, made = folder / "in.safetensors", folder / "out.safetensors"
    save_file({key: rows[key].copy() for key in inputs.names or ()}, given)
    call(BIN / "tensordict", "run", config, "--input", given, "--output", made)
    found, wanted = run_webassembly(folder, rows, outputs), load_file(made)
    for key in outputs.names or ():
        np.testing.assert_allclose(found[key], wanted[key], rtol=1e-4, atol=1e-5, err_msg=key)
    print(f"{sample}: compiles for a Cortex-M4, and agrees in WebAssembly on {', '.join(outputs.names or ())}")


for name in SAMPLES:
    with tempfile.TemporaryDirectory() as scratch:
        check(name, Path(scratch))
