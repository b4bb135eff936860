"""Reads a run's event files with TensorBoard's own readers, after the run was killed, resumed and extended."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator
from tensorboard.util.tensor_util import make_ndarray


def main():
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch) / "run"
        metrics = run / "metrics.jsonl"
        train = [Path(sys.argv[1]) / "tensordict", "train", "actor_critic", "--out", run, "train.checkpoint_every=300"]
        train += ["train.steps=3000", "train.threads=1"]
        # The first part has no events, so they are made from metrics.jsonl; the second logs steps that are lost.
        for tensorboard, steps in [("false", 400), ("true", 1000)]:
            process = subprocess.Popen([*train, f"train.tensorboard={tensorboard}", "--resume"])
            while not metrics.exists() or metrics.read_text().count("\n") < steps:
                time.sleep(0.001)
            process.kill()
            process.wait()
        subprocess.run([*train, "train.tensorboard=true", "--resume"], check=True)
        subprocess.run([*train, "train.tensorboard=true", "--extend", "10"], check=True)

        expected = {}
        for line in map(json.loads, metrics.read_text().splitlines()):
            for name in line.keys() - {"step"}:
                expected.setdefault(name, []).append((line["step"], np.float32(line[name])))
        scalars = event_accumulator.EventAccumulator(str(run), size_guidance={"scalars": 0}).Reload()
        tensors = plugin_event_accumulator.EventAccumulator(str(run), tensor_size_guidance={"scalars": 0}).Reload()
        assert set(scalars.Tags()["scalars"]) == expected.keys()
        for name, points in expected.items():
            assert [(event.step, event.value) for event in scalars.Scalars(name)] == points, name
            assert [(event.step, make_ndarray(event.tensor_proto)) for event in tensors.Tensors(name)] == points, name
        print(
            f"{len(expected)} curves and {sum(map(len, expected.values()))} points equal metrics.jsonl in both readers"
        )


if __name__ == "__main__":
    main()
