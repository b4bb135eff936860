"""Where this library and Python's tensordict part, for check_container.py. Each is named as docs/python.md words it."""

import math
from collections.abc import Callable
from dataclasses import dataclass


def first_difference(a, b, path=""):
    """Of two descriptions of a result; None if they agree."""
    if isinstance(a, dict) and isinstance(b, dict):
        if a.keys() != b.keys():
            return f"{path}: {sorted(a)} and {sorted(b)}"
        order = sorted(a, key=lambda name: name in ("entries", "values", "texts"))
        return next(filter(None, (first_difference(a[name], b[name], f"{path}.{name}") for name in order)), None)
    if path.endswith(".values"):
        pairs = ((float(x), float(y)) for x, y in zip(a, b, strict=True))
        same = all(
            math.isclose(x, y, rel_tol=1e-4, abs_tol=1e-4) or (math.isnan(x) and math.isnan(y)) for x, y in pairs
        )
    else:
        same = a == b
    return None if same else f"{path}: {a} and {b}"


def agree(a, b):
    return first_difference(a, b) is None


@dataclass
class Case:
    before: dict
    operation: list
    ours: dict
    theirs: dict
    afresh: Callable[[], dict]  # Python's result on a dense copy of the input, whose rows share nothing

    def __str__(self):
        found = self.ours.get("error") or self.theirs.get("error") or first_difference(self.ours, self.theirs)
        side = "refused here" if "error" in self.ours else "refused in Python" if "error" in self.theirs else "differs"
        given = f"{self.before['batch']} {self.before['names']} {self.operation[1:]!s:.120}"
        return f"{self.operation[0]} {side}: {found!r:.200} | {given}"


def rewritten(value, change):
    """With `change` of each level's entries, from the leaves up. It gives those that stay."""
    if "entries" not in value:
        return value
    entries = {name: rewritten(entry, change) for name, entry in value["entries"].items()}
    return value | {"entries": {name: kept for name, entry in entries.items() if (kept := change(entry)) is not None}}


def tensors_in(value, path=""):
    if "entries" not in value:
        return {path: value} if "values" in value else {}
    return {
        key: leaf
        for name, entry in value["entries"].items()
        for key, leaf in tensors_in(entry, f"{path}.{name}").items()
    }


def agree_but_for(case, change):
    return "error" not in case.ours and agree(rewritten(case.ours, change), rewritten(case.theirs, change))


def is_hollow(entry):
    return entry.get("entries") == {} or entry.get("texts") == []


def blank_for_none(entry):
    return entry | {"texts": [text or "" for text in entry["texts"]]} if "texts" in entry else entry


def unnamed(value):
    level = rewritten(value, lambda entry: entry | {"names": []} if "names" in entry else entry)
    return level | {"names": []}


def refused(case, side, operations, words=""):
    return case.operation[0] in operations.split() and "error" in side and words in side["error"]


def has_key_and_one_below(keys):
    return any(key != other and other[: len(key)] == key for key in keys for other in keys)


def has_level(value, path):
    return "entries" in value and (not path or has_level(value["entries"].get(path[0], {}), path[1:]))


def is_below_texts(value, path):
    return bool(path) and ("texts" in value or is_below_texts(value.get("entries", {}).get(path[0], {}), path[1:]))


DIFFERENCES = {
    # Refused here.
    "`rename_key` to a key that is taken": lambda c: refused(c, c.ours, "rename_key", "which is taken"),
    "`set_` of a nested key that is missing": lambda c: refused(c, c.ours, "set_", "there is no key"),
    "`set_default` where there is no tensor": lambda c: refused(c, c.ours, "set_default", "use get_te"),
    "A value that lacks a nested level's own batch dimensions": lambda c: refused(
        c, c.ours, "set set_default update rename_key", "does not start with batch size"
    ),
    # Refused in Python.
    "Python raises": lambda c: "error" in c.theirs,
    # Neither refuses.
    "Python's result depends on how its input was made": lambda c: agree(c.ours, c.afresh()),
    "Padding of texts": lambda c: c.operation[0] == "pad" and agree_but_for(c, blank_for_none),
    "Nested levels without entries": lambda c: agree_but_for(c, lambda entry: None if is_hollow(entry) else entry),
    "`amin` and `amax` of nested levels and texts": lambda c: (
        c.operation[0] in ("amin", "amax")
        and agree(*({"tensors": tensors_in(side), "names": side.get("names")} for side in (c.ours, c.theirs)))
    ),
    "`masked_select` on one batch dimension": lambda c: (
        c.operation[0] == "masked_select" and len(c.before["batch"]) == 1 and agree(unnamed(c.ours), unnamed(c.theirs))
    ),
    "`select` and `update` with a key and another below it": lambda c: (
        c.operation[0] in ("select", "update")
        and "error" not in c.ours
        and has_key_and_one_below(c.operation[1 if c.operation[0] == "select" else 2])
    ),
    "`select` of a key below texts": lambda c: (
        c.operation[0] == "select"
        and "error" not in c.ours
        and any(is_below_texts(c.before, key) for key in c.operation[1])
    ),
    "`update` of a key below a level that is missing": lambda c: (
        c.operation[0] == "update"
        and "error" not in c.ours
        and any(not has_level(c.before, key[:-1]) for key in c.operation[2])
    ),
}
