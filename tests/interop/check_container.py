"""Does seeded random sequences of operations to a tensordict, here and in Python, and compares after each one.

Both sides must give the same keys, batch sizes, names, dtypes, values and texts, or both refuse. Anything else must be
one of `container_differences.py`, which docs/python.md lists. Takes the bin folder, and perhaps the first seed.
"""

import collections
import json
import math
import random
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import tensordict
import torch
from container_differences import DIFFERENCES, Case, agree
from tensordict import NonTensorData, NonTensorStack, TensorDict, is_non_tensor, lazy_stack

SEQUENCES, LENGTH = 500, 20
WORDS = ["", "Oslo", "Kyōto", 'a "b"', "two\nlines"]
KEYS = [["a"], ["b"], ["c"], ["n"], ["n", "a"], ["n", "b"], ["n", "m", "a"]]


def flat(nested):
    return [item for part in nested for item in flat(part)] if isinstance(nested, list) else [nested]


def describe(value):
    """As the probe writes it."""
    if isinstance(value, torch.Tensor):
        values = [x if math.isfinite(x) else str(x) for x in value.double().flatten().tolist()]
        return {"values": values, "shape": list(value.shape), "dtype": str(value.dtype).removeprefix("torch.")}
    if is_non_tensor(value):
        texts = flat(value.tolist()) if value.batch_size.numel() else []
        return {"texts": texts, "shape": list(value.batch_size)}
    entries = {name: describe(value.get(name)) for name in value.keys()}  # noqa: SIM118
    return {"batch": list(value.batch_size), "names": [name or "" for name in value.names], "entries": entries}


def build(value):
    if "texts" in value:
        shape, texts = value["shape"], value["texts"]
        if not shape or not texts:
            return NonTensorData(texts[0] if texts else "", batch_size=shape)
        size = len(texts) // shape[0]
        return NonTensorStack(
            *(build({"shape": shape[1:], "texts": texts[i : i + size]}) for i in range(0, len(texts), size))
        )
    if "batch" not in value:
        numbers = torch.tensor([float(x) for x in value["values"]], dtype=torch.float64)
        return numbers.to(getattr(torch, value["dtype"])).view(value["shape"])
    names = [name or None for name in value["names"]] if any(value["names"]) else None
    return TensorDict({name: build(entry) for name, entry in value["entries"].items()}, value["batch"], names=names)


def tensor(shape, dtype="float32", low=-4, high=4):
    low, high = (0, 1) if dtype == "bool" else (low, high)
    return {"values": [random.randint(low, high) for _ in range(math.prod(shape))], "shape": shape, "dtype": dtype}


def texts(shape):
    return {"texts": random.choices(WORDS, k=math.prod(shape)), "shape": shape}


def sizes(least, most):
    return random.choices([1, 2, 3], [1, 3, 3], k=random.randint(least, most))


def leaf(batch):
    return tensor(batch + sizes(0, 1), random.choices(["float32", "float64", "int64", "bool"], [12, 2, 2, 1])[0])


def level(batch, names, depth=2):
    entries = {name: leaf(batch) for name in random.sample("abc", random.randint(1, 2))}
    if random.random() < 0.3:
        entries["t"] = texts(batch)
    if depth > 0 and random.random() < 0.5:
        more = sizes(0, 1)
        entries["nm"[2 - depth]] = level(batch + more, names + [""] * len(more), depth - 1)
    return {"batch": batch, "names": names, "entries": entries}


def some_names(count):
    return [name if random.random() < 0.8 else "" for name in random.sample(["env", "time", "u", "v", "w", "z"], count)]


def like(value, dims=0, front=()):
    """Other values, with `front` in place of the first `dims` dimensions."""
    shape = [*front, *value.get("shape", value.get("batch"))[dims:]]
    if "batch" not in value:
        return texts(shape) if "texts" in value else tensor(shape, value["dtype"])
    entries = {name: like(entry, dims, front) for name, entry in value["entries"].items()}
    return {"batch": shape, "names": [""] * len(front) + value["names"][dims:], "entries": entries}


def index(batch):
    parts = []
    for size in batch[: random.randint(1, max(len(batch), 1))]:
        picks = {"values": random.sample(range(size), min(size, 2)), "shape": [min(size, 2)], "dtype": "int64"}
        cut = [random.randint(0, 1), random.randint(2, 3), random.randint(1, 2)]
        parts.append(random.choices([random.randint(-size, size), cut, picks, tensor([size], "bool")], [4, 4, 2, 1])[0])
    if random.random() < 0.2:
        parts.insert(random.randint(0, len(parts)), random.choice([None, "..."]))
    return parts


def python_index(parts):
    convert = {list: lambda part: slice(*part), dict: build, str: lambda _: ...}
    return tuple(convert.get(type(part), lambda same: same)(part) for part in parts)


def entry_at(state, key):
    for name in key:
        state = state.get("entries", {}).get(name, {})
    return state


def choose(state):
    """An operation, with arguments that mostly fit."""
    batch = state["batch"]
    rank = len(batch)
    dim, other, new = (random.randint(-n, max(n - 1, 0)) for n in (rank, rank, rank + 1))
    length = batch[dim] if batch else 1
    key, keys, flag = random.choice(KEYS), random.sample(KEYS, 2), random.random() < 0.5
    where = index(batch)
    try:
        chosen = list(torch.empty(batch)[python_index(where)].shape)
    except (IndexError, RuntimeError):
        chosen = batch
    operand = random.choice([like(state), tensor(batch), random.randint(-2, 3), 0.5])
    gathered = [2 if d == dim % max(rank, 1) else size for d, size in enumerate(batch)]
    ragged = [{"batch": [], "names": [], "entries": {"x": tensor([n, 2])}} for n in sizes(2, 2)]
    options = {
        "set": [key, random.choice([leaf(batch), leaf(batch), texts(batch), level(batch, state["names"], 1)])],
        "set_": [key, like(entry_at(state, key) or leaf(batch))],
        "set_default": [key, leaf(batch)],
        "erase": [key],
        "rename_key": keys,
        "select": [keys + [["t"]] * flag, flag and random.random() < 0.3],
        "exclude": [keys],
        "update": [level(batch, state["names"]), keys],
        "update_": [like(state)],
        "set_names": [some_names(min(rank, 6))],
        "index": [where],
        "index_put_": [where, like(state, rank, chosen)],
        "reshape": [random.choice([[-1], batch[::-1], [1, -1]])],
        "flatten": sorted([dim % max(rank, 1), other % max(rank, 1)]),
        "unflatten": [dim, random.choice([[1, length], [2, -1]])],
        "permute": [random.sample(range(rank), rank)],
        "transpose": [dim, other],
        "squeeze": [dim],
        "unsqueeze": [new],
        "expand": [[2] * flag + [2 if size == 1 else size for size in batch]],
        "unbind": [dim],
        "split": [2, dim],
        "chunk": [2, dim],
        "gather": [dim, tensor(gathered, "int64", 0, max(length - 1, 0))],
        "repeat_interleave": [tensor([length], "int64", 1, 2), dim],
        "masked_select": [tensor(batch, "bool")],
        "stack": [like(state), new],
        "lazy_stack": [like(state), new],
        "cat": [like(state), dim],
        "pad": [[1, 0, 0, 1][: 2 * rank]],
        "lerp_": [like(state), 0.25],
        "clamp": [-1, 2],
        "where": [tensor(batch, "bool"), like(state)],
        "masked_fill_": [tensor(batch, "bool"), 1],
        "get_padded": ragged,
        **{name: [operand] for name in ("add", "subtract", "multiply", "divide", "add_", "multiply_")},
        **{name: [dim, flag] for name in ("sum", "mean", "std", "amin", "amax")},
        **{name: [] for name in ("flatten_keys", "unflatten_keys", "zeros_like", "clone", "named_apply")},
    }
    name = random.choice(list(options))
    return [name, *options[name]]


def paths(keys):
    return [tuple(key) for key in keys]


def put(td, where, value):
    td[python_index(where)] = value
    return td


def name_dims(td, names):
    td.names = [name or None for name in names]
    return td


IN_PYTHON = {
    "set": lambda td, key, value: td.set(tuple(key), value),
    "set_": lambda td, key, value: td.set_(tuple(key), value),
    "set_default": lambda td, key, value: (td.setdefault(tuple(key), value), td)[1],
    "erase": lambda td, key: td.del_(tuple(key)),
    "rename_key": lambda td, old, new: td.rename_key_(tuple(old), tuple(new)),
    "select": lambda td, keys, strict: td.select(*paths(keys), strict=strict),
    "exclude": lambda td, keys: td.exclude(*paths(keys)),
    "update": lambda td, other, keys: td.update(other, keys_to_update=paths(keys)),
    "flatten_keys": lambda td: td.flatten_keys("/"),
    "unflatten_keys": lambda td: td.unflatten_keys("/"),
    "set_names": name_dims,
    "index": lambda td, where: td[python_index(where)],
    "index_put_": put,
    "expand": lambda td, batch: td.expand(batch).to_tensordict(),
    "unbind": lambda td, dim: td.unbind(dim)[-1],
    "split": lambda td, size, dim: td.split(size, dim)[-1],
    "chunk": lambda td, count, dim: td.chunk(count, dim)[-1],
    "stack": lambda td, other, dim: torch.stack([td, other], dim),
    "lazy_stack": lambda td, other, dim: lazy_stack([td, other], dim),
    "cat": lambda td, other, dim: torch.cat([td, other], dim),
    "pad": tensordict.pad,
    "add": lambda td, other: td + other,
    "subtract": lambda td, other: td - other,
    "multiply": lambda td, other: td * other,
    "divide": lambda td, other: td / other,
    "multiply_": lambda td, other: td.mul_(other),
    "zeros_like": torch.zeros_like,
    "named_apply": lambda td: td.named_apply(
        lambda key, x: x * (len(key) if isinstance(key, tuple) else 1), nested_keys=True, filter_empty=False
    ),
    "get_padded": lambda _, *members: TensorDict(held=lazy_stack(members).get("x", as_padded_tensor=True)),
    **{
        name: lambda td, dim, keep, name=name: getattr(td, name)(dim=dim, keepdim=keep)
        for name in ("sum", "mean", "std", "amin", "amax")
    },
}


def in_python(td, name, *arguments):
    """The result and its description, or the error."""
    try:
        built = [build(argument) if isinstance(argument, dict) else argument for argument in arguments]
        result = IN_PYTHON.get(name, lambda td, *given: getattr(td, name)(*given))(td, *built)
        return result, describe(result)
    except Exception as error:
        return None, {"error": f"{type(error).__name__}: {error}"}


def afresh(state, operation):
    return in_python(build(state), *operation)[1]


class Probe:
    def __init__(self, program):
        self.process = subprocess.Popen(
            [program],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            stderr=subprocess.DEVNULL,
        )

    def __call__(self, *operation):
        print(json.dumps(operation), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())


def fresh():
    batch = sizes(1, 3)
    return level(batch, some_names(len(batch)) if random.random() < 0.6 else [""] * len(batch))


def run_sequence(here, counts, unlisted):
    state, td = fresh(), None
    for _ in range(LENGTH):
        is_dull = not state["entries"] or not state["batch"] or 0 in state["batch"]
        if (is_dull and random.random() < 0.6) or math.prod(state["batch"]) > 60 or len(state["batch"]) > 4:
            state, td = fresh(), None
        if td is None:
            state, td = here("start", state), build(state)
        operation = choose(state)
        ours, (td, theirs) = here(*operation), in_python(td, *operation)
        case = Case(state, operation, ours, theirs, partial(afresh, state, operation))
        if "error" in ours and "error" in theirs:
            counts["both refuse"] += 1
        elif agree(ours, theirs):
            counts["equal"] += 1
        else:
            td = None
            reason = next((reason for reason, applies in DIFFERENCES.items() if applies(case)), None)
            counts[reason] += 1
            unlisted += [case] * (reason is None)
        state = state if "error" in ours else ours


def check_files(here, folder):
    """Texts and names, from each side to the other. Python's safetensors files hold one text for a whole batch."""
    state = fresh()
    here("start", state)
    here("save", str(folder / "ours"))
    assert agree(describe(TensorDict.load_memmap(folder / "ours")), state)
    build(state).memmap(folder / "theirs")
    assert agree(here("load", str(folder / "theirs")), state)

    td = build(state).apply(lambda x: x).exclude("t", "n").set("t", NonTensorData("Kyōto", batch_size=state["batch"]))
    tensordict.to_safetensors(td, folder / "theirs.safetensors")
    assert agree(here("load", str(folder / "theirs.safetensors")), describe(td))
    here("save", str(folder / "ours.safetensors"))
    assert agree(describe(tensordict.from_safetensors(folder / "ours.safetensors")), describe(td))


def main():
    warnings.simplefilter("ignore")
    here = Probe(Path(sys.argv[1]) / "container_probe")
    first = int(sys.argv[2]) if len(sys.argv) > 2 else 0
    counts, unlisted = collections.Counter(), []
    for seed in range(first, first + SEQUENCES):
        random.seed(seed)
        run_sequence(here, counts, unlisted)
    print(f"tensordict {tensordict.__version__}, {counts.total()} operations")
    for outcome, count in counts.most_common():
        print(f"{count:6} {outcome or 'NOT LISTED'}")
    for case in unlisted:
        print(case)
    for seed in range(50):
        random.seed(seed)
        with tempfile.TemporaryDirectory() as folder:
            check_files(here, Path(folder))
    print("50 tensordicts with texts and names pass both ways, in both formats")
    manual = " ".join(Path("docs/python.md").read_text(encoding="utf-8").split())
    assert not [reason for reason in DIFFERENCES if reason not in manual]
    return 1 if unlisted else 0


if __name__ == "__main__":
    sys.exit(main())
