"""Google DeepMind's mctx on the tic-tac-toe workload of search_bench: one search from many empty boards, on one thread.

Prints simulations per second, without the time to compile.
"""

import argparse
import os
import statistics
import time
from typing import Any

os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"

import jax
import jax.numpy as jnp
import mctx

LINES = jnp.array([[0, 1, 2], [3, 4, 5], [6, 7, 8], [0, 3, 6], [1, 4, 7], [2, 5, 8], [0, 4, 8], [2, 4, 6]])
SIZES = [18, 128, 128, 10]

Weights = list[tuple[jax.Array, jax.Array]]


def evaluate(weights: Weights, board: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A board is 1 for the player to move and -1 for the other. Gives the logits of the legal moves, and the value."""
    hidden = jnp.concatenate([board == 1, board == -1], axis=1).astype(jnp.float32)
    for layer, (weight, bias) in enumerate(weights):
        hidden = (jax.nn.relu(hidden) if layer else hidden) @ weight + bias
    return jnp.where(board == 0, hidden[:, 1:], -1e9), jnp.tanh(hidden[:, 0])


def step(weights: Weights, _key: jax.Array, action: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[Any, Any]:
    board, was_over = state
    played = jnp.where(was_over[:, None], board, board + jax.nn.one_hot(action, 9, dtype=board.dtype))
    won = (played[:, LINES] == 1).all(axis=2).any(axis=1) & ~was_over
    over = was_over | won | (played != 0).all(axis=1)
    logits, value = evaluate(weights, -played)
    output = mctx.RecurrentFnOutput(
        reward=won.astype(jnp.float32),
        discount=jnp.where(over, 0.0, -1.0),
        prior_logits=logits,
        value=jnp.where(over, 0.0, value),
    )
    return output, (-played, over)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("roots", type=int)
    parser.add_argument("simulations", type=int)
    args = parser.parse_args()
    keys = jax.random.split(jax.random.key(0), len(SIZES))
    weights = [
        (jax.random.normal(key, (inputs, outputs)) * (2 / inputs) ** 0.5, jnp.zeros(outputs))
        for key, inputs, outputs in zip(keys, SIZES, SIZES[1:], strict=False)
    ]

    @jax.jit
    def search(weights: Weights, board: jax.Array, key: jax.Array) -> jax.Array:
        logits, value = evaluate(weights, board)
        root = mctx.RootFnOutput(prior_logits=logits, value=value, embedding=(board, jnp.zeros(args.roots, bool)))
        return mctx.muzero_policy(weights, key, root, step, args.simulations, invalid_actions=board != 0).action_weights

    boards = jnp.zeros((args.roots, 9), jnp.int8)
    times = []
    for key in jax.random.split(keys[-1], 21):
        start = time.perf_counter()
        search(weights, boards, key).block_until_ready()
        times.append(time.perf_counter() - start)
    print(args.roots * args.simulations / statistics.median(times[1:]))


if __name__ == "__main__":
    main()
