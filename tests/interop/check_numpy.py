"""Sends seeded random arrays from NumPy through `tensordict convert` and back."""

import random
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

TYPES = ["b1", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "c8", "c16"]
ROUNDS = 12


def random_array(rng, code):
    shape = [rng.randrange(4) for _ in range(rng.randrange(4))]
    values = np.random.default_rng(rng.getrandbits(32)).integers(0, 100, shape)
    return np.array(
        values * (1 + 2j) if code[0] == "c" else values, dtype=rng.choice("<>") + code, order=rng.choice("CF")
    )


def main():
    rng = random.Random(0)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)

        def check(source, arrays):
            subprocess.run([Path(sys.argv[1]) / "tensordict", "convert", source, folder / "back.npz"], check=True)
            with np.load(folder / "back.npz") as back:
                assert list(back) == list(arrays)
                for name, array in arrays.items():
                    np.testing.assert_array_equal(back[name], array.astype(array.dtype.newbyteorder("=")), strict=True)

        for round_ in range(ROUNDS):
            arrays = {f"größe.{code}": random_array(rng, code) for code in TYPES}
            rng.choice([np.savez, np.savez_compressed])(folder / "all.npz", **arrays)
            check(folder / "all.npz", arrays)
            array = rng.choice(list(arrays.values()))
            with (folder / "one.npy").open("wb") as file:
                np.lib.format.write_array(file, array, version=(1 + round_ % 3, 0))
            check(folder / "one.npy", {"one": array})
    print(f"{ROUNDS} rounds of {len(TYPES)} dtypes, in both byte orders and layouts, came back equal")


if __name__ == "__main__":
    main()
