"""The twin of bridge_bench: prints the microseconds of a bare loop that steps 8 instances of the id given."""

import statistics
import sys
import time

import gymnasium
import numpy as np

CALLS_IN_TURN = 32


def main() -> None:
    instances = [gymnasium.make(sys.argv[1], max_episode_steps=-1) for _ in range(8)]
    for seed, instance in enumerate(instances):
        instance.reset(seed=seed)
    space = instances[0].action_space
    action = np.ones(space.shape or (), space.dtype)[()]
    turns = []
    for _ in range(201):
        start = time.perf_counter()
        for _ in range(CALLS_IN_TURN):
            for instance in instances:
                instance.step(action)
        turns.append((time.perf_counter() - start) / CALLS_IN_TURN)
    print(1e6 * statistics.median(turns))


if __name__ == "__main__":
    main()
