"""TorchRL on the workload of replay_bench: 256 rows from a million, on one thread. Prints microseconds a sample."""

import argparse
import statistics
import timeit

import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, PrioritizedSampler, RandomSampler, ReplayBuffer

ROWS = 1_000_000
BATCH = 256


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("observations", type=int)
    parser.add_argument("actions", type=int)
    parser.add_argument("prioritised", type=int)
    args = parser.parse_args()
    torch.set_num_threads(1)
    obs = torch.rand(ROWS, args.observations)
    flags = torch.zeros(ROWS, dtype=torch.bool)
    after = {"obs": obs + 1, "reward": torch.rand(ROWS), "terminated": flags, "truncated": flags, "done": flags}
    rows = TensorDict({"obs": obs, "action": torch.rand(ROWS, args.actions), "is_init": flags, "next": after}, [ROWS])
    # The plain class is quicker than TensorDictReplayBuffer, which copies the indices into the sample.
    sampler = PrioritizedSampler(ROWS, alpha=0.6, beta=0.4) if args.prioritised else RandomSampler()
    buffer = ReplayBuffer(storage=LazyTensorStorage(ROWS), sampler=sampler, batch_size=BATCH)
    buffer.extend(rows)
    sample = buffer.sample()
    assert sample.batch_size == (BATCH,) and torch.equal(sample["next", "obs"], sample["obs"] + 1)
    print(statistics.median(timeit.repeat(buffer.sample, number=500, repeat=7)) / 500 * 1e6)


if __name__ == "__main__":
    main()
