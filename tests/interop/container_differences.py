"""Where this library and Python's tensordict part, for check_container.py. Each is named as docs/python.md words it."""

import math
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
        same = all(math.isclose(x, y, rel_tol=1e-4, abs_tol=1e-4) or (math.isnan(x) and math.isnan(y)) for x, y in pairs)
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
    is_lazy: bool

    def __str__(self):
        found = self.ours.get("error") or self.theirs.get("error") or first_difference(self.ours, self.theirs)
        side = "refused here" if "error" in self.ours else "refused in Python" if "error" in self.theirs else "differs"
        return f"{self.operation[0]} {side}{' (lazy)' * self.is_lazy}: {found!r:.200} | {self.before['batch']} {self.before['names']} {str(self.operation[1:]):.120}"


DIFFERENCES = {}
