"""ListOps (Nangia and Bowman, 2018), and what a training step of a Tree-LSTM on it costs in PyTorch.

write FILE N SEED   writes N lines "label<TAB>( MAX 2 9 ( MIN 4 7 ) 0 )" under the header "label<TAB>tree"
time FILE PEER      prints the mean CPU milliseconds of a step on one thread, and the mean loss. PEER is `treelstm`,
                    the package pytorch-tree-lstm, or `levels`, the algorithm of this library's folds.
"""

import random
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

OPERATORS: dict[str, Callable[[list[int]], int]] = {
    "MIN": min,
    "MAX": max,
    "MED": lambda values: int(statistics.median(values)),
    "SM": lambda values: sum(values) % 10,
}
TOKENS = {token: number for number, token in enumerate([*"0123456789", *OPERATORS])}
OPERATOR_PROBABILITY, MOST_ARGUMENTS, MOST_LEVELS = 0.25, 5, 20
HIDDEN, BATCH, WARM_STEPS, TIMED_STEPS = 128, 64, 5, 50


def expression(rng: random.Random, level: int = 1) -> tuple[int, str]:
    """A value and its text. The root is always an operator, and the last level holds only digits."""
    if level > 1 and (level == MOST_LEVELS or rng.random() >= OPERATOR_PROBABILITY):
        digit = rng.randrange(10)
        return digit, str(digit)
    name = rng.choice(list(OPERATORS))
    arguments = [expression(rng, level + 1) for _ in range(rng.randint(2, MOST_ARGUMENTS))]
    return OPERATORS[name]([value for value, _ in arguments]), f"( {name} {' '.join(t for _, t in arguments)} )"


def write(path: Path, count: int, seed: int) -> None:
    rng = random.Random(seed)
    rows = (expression(rng) for _ in range(count))
    path.write_text("label\ttree\n" + "".join(f"{label}\t{text}\n" for label, text in rows))


def parse(text: str) -> tuple[list[int], list[tuple[int, int]]]:
    """The tokens, root first, and the (parent, child) edges. The peer needs these sorted by parent."""
    tokens: list[int] = []
    edges: list[tuple[int, int]] = []
    above: list[int] = []
    for word in text.split():
        if word == ")":
            above.pop()
        elif word != "(":
            if above:
                edges.append((above[-1], len(tokens)))
            if word in OPERATORS:
                above.append(len(tokens))
            tokens.append(TOKENS[word])
    return tokens, sorted(edges)


def states_by_levels(cell: Any, embedding: Any, batch: dict[str, Any]) -> Any:
    """Each entry is put in order once and then only sliced, so that no level touches more than its own rows."""
    import torch

    height, (above, below) = batch["node_order"], batch["adjacency_list"].T
    count = int(height.max()) + 1
    parent = torch.zeros_like(height).index_copy(0, below, above)
    target = torch.zeros_like(height).index_copy(0, below, height[above])  # The parent's level; 0 for a root.
    order = (height * count + target).argsort(stable=True)
    place = order.argsort()
    sent = (height * count + target).bincount(minlength=count * count).view(count, count)
    sizes, received = sent.sum(1).tolist(), sent.sum(0).tolist()
    receivers = place[parent[order[target[order].argsort(stable=True)]]].split(received)

    x = embedding(batch["features"][order])
    inputs = zip(cell.W_iou(x).split(sizes), cell.W_f(x).split(sizes), strict=True)
    mail: list[list[tuple[Any, Any]]] = [[] for _ in range(count)]
    states = []
    for level, (gates, forget) in enumerate(inputs):
        if level > 0:
            h, c = (torch.cat(parts) for parts in zip(*mail[level], strict=True))
            to, zeros = receivers[level] - sum(sizes[:level]), torch.zeros_like(forget)
            kept = zeros.index_add(0, to, (forget.index_select(0, to) + cell.U_f(h)).sigmoid() * c)
            gates = gates + cell.U_iou(zeros.index_add(0, to, h))
        i, o, u = gates.chunk(3, 1)
        c = i.sigmoid() * u.tanh()
        if level > 0:
            c = c + kept
        states.append(o.sigmoid() * c.tanh())
        targets = sent[level].nonzero()[:, 0].tolist()
        shares = sent[level, targets].tolist()
        for later, *slices in zip(targets, states[-1].split(shares), c.split(shares), strict=True):
            mail[later].append((slices[0], slices[1]))
    return torch.cat(states).index_select(0, place)


def time_steps(path: Path, peer: str) -> tuple[float, float]:
    """Batching is timed. Parsing and each tree's evaluation order, which can be kept between epochs, are not."""
    import torch  # Here, so that `write` needs only the standard library.
    import treelstm

    def prepare(line: str) -> dict[str, torch.Tensor]:
        label, text = line.split("\t")
        tokens, edges = parse(text)
        node_order, edge_order = treelstm.calculate_evaluation_orders(edges, len(tokens))
        parts = {"features": tokens, "adjacency_list": edges, "node_order": node_order, "edge_order": edge_order}
        return {key: torch.tensor(value) for key, value in {**parts, "label": int(label)}.items()}

    torch.set_num_threads(1)
    torch.manual_seed(0)
    lines = path.read_text().splitlines()[1:]
    # The file's rows in order, so that another program can be timed on the same batches.
    trees = [prepare(lines[row % len(lines)]) for row in range((WARM_STEPS + TIMED_STEPS) * BATCH)]
    embedding = torch.nn.Embedding(len(TOKENS), HIDDEN)
    cell = treelstm.TreeLSTM(HIDDEN, HIDDEN)
    head = torch.nn.Linear(HIDDEN, 10)
    weights = list(torch.nn.ModuleList([embedding, cell, head]).parameters())
    for weight in weights:  # Every side starts from these, so the losses can be compared.
        weight.detach().copy_((torch.arange(weight.numel()).square() % 1009 / 1009 - 0.5).view_as(weight) / 4)
    optimizer = torch.optim.Adam(weights, 1e-3, fused=True)
    losses = []

    def step(number: int) -> None:
        chosen = trees[number * BATCH : (number + 1) * BATCH]
        batch = treelstm.batch_tree_input(chosen)
        if peer == "levels":
            states = states_by_levels(cell, embedding, batch)
        else:
            orders = batch["node_order"], batch["adjacency_list"], batch["edge_order"]
            states, _ = cell(embedding(batch["features"]), *orders)
        sizes = torch.tensor(batch["tree_sizes"])
        logits = head(states[sizes.cumsum(0) - sizes])
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(logits, torch.stack([tree["label"] for tree in chosen]))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

    for number in range(WARM_STEPS):
        step(number)
    start = time.process_time()
    for number in range(WARM_STEPS, WARM_STEPS + TIMED_STEPS):
        step(number)
    return 1000 * (time.process_time() - start) / TIMED_STEPS, statistics.mean(losses)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["write", file, count, seed]:
            write(Path(file), int(count), int(seed))
        case ["time", file, "treelstm" | "levels" as side]:
            print(*time_steps(Path(file), side))
        case _:
            sys.exit(__doc__)
