"""The process that steps Python environments for the library, which carries this text. `process.h` is the other end.

It imports only the standard library before it can report an error.
"""

from __future__ import annotations

import sys

# Python has put the working directory first, where any file could stand in for a library.
# ruff: noqa: E402
sys.path[:] = filter(None, sys.path)

import contextlib
import gc
import importlib
import json
import mmap
import os
import select
import struct
import time
import traceback
import types
from typing import Any

# What the parent has opened. It closes the lifeline by ending, at which the kernel kills this process's group.
CHANNEL, LIFELINE, PROGRESS, COLUMNS = 3, 4, 5, 6
# Each message has its length in front. A reply's is negative for an error.
LENGTH = struct.Struct("q")
DONE = LENGTH.pack(0)
SECONDS_AWAKE = 300e-6


def read(size: int) -> bytes:
    data = b""
    while len(data) < size:
        data += os.read(CHANNEL, size - len(data)) or sys.exit()
    return data


def receive() -> Any:
    return json.loads(read(*LENGTH.unpack(read(LENGTH.size))))


def reply(data: bytes, sign: int = 1) -> None:
    rest = memoryview(LENGTH.pack(sign * len(data)) + data)
    while rest:
        rest = rest[os.write(CHANNEL, rest) :]


def load(setup: dict[str, Any]) -> Any:
    """Imports the libraries, then the rest of the bridge, and gives its last module."""
    if sys.hexversion < 0x030A0000:
        raise ValueError(f"{sys.executable} is older than Python 3.10; name another in the field `python`")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    library = setup["library"]
    for name in ("numpy", "gymnasium", library):
        try:
            importlib.import_module(name)
        except ModuleNotFoundError as error:
            raise ValueError(
                f"{sys.executable} has no {error.name}. Install it with `{sys.executable} -m pip install {library}`, "
                "or name another Python in the field `python`"
            ) from None
    for name, source in setup["modules"]:
        module = sys.modules[name] = types.ModuleType(name)
        exec(compile(source, f"<{name}>", "exec"), module.__dict__)
    return module


def explain(error: BaseException) -> str:
    """What went wrong, then the traceback, unless that would show nothing but the bridge."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith(("<stdin>", "<bridge_")):
        frames = frames.tb_next
    if frames is None and isinstance(error, ValueError):
        return str(error)
    text = f"{type(error).__name__}: {error}"
    if isinstance(error, ModuleNotFoundError):
        text += f". Install the package that has it, with `{sys.executable} -m pip install`"
    return "".join([text, "\n", *traceback.format_exception(type(error), error, frames)]).rstrip() if frames else text


def serve(batch: Any) -> None:
    """Does the parent's orders, of one letter each. After a capital, the next is so near that sleep would delay it."""
    channel = select.poll()
    channel.register(CHANNEL, select.POLLIN)
    awake_until = 0.0
    while True:
        while not channel.poll(0 if time.perf_counter() < awake_until else None):
            pass
        order = os.read(CHANNEL, 1)
        if order in (b"s", b"S"):
            batch.step()
            os.write(CHANNEL, DONE)
        elif order in (b"r", b"R"):
            batch.reset()
            os.write(CHANNEL, DONE)
        elif order == b"m":
            reply(json.dumps(batch.make()).encode())
        elif order == b"c":
            batch.connect(mmap.mmap(COLUMNS, 0), receive())
            gc.freeze()
            os.write(CHANNEL, DONE)
        elif order == b"p":
            reply(batch.picture(receive()))
        else:
            return
        awake_until = time.perf_counter() + SECONDS_AWAKE if order.isupper() else 0.0


def main() -> None:
    # An environment's own subprocesses must neither hold these open nor look for this text in a file.
    for descriptor in (CHANNEL, LIFELINE, PROGRESS, COLUMNS):
        os.set_inheritable(descriptor, False)
    globals().pop("__file__", None)
    setup = receive()
    batch = None
    try:
        batch = load(setup).Batch(setup, memoryview(mmap.mmap(PROGRESS, 0)).cast("q"))
        serve(batch)
    except BaseException as error:  # An environment may call sys.exit.
        with contextlib.suppress(OSError):
            reply(explain(error).encode(errors="replace") or b"ValueError", -1)
    if batch is not None:
        batch.close()


if __name__ == "__main__":
    main()
