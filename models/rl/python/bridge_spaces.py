"""Gymnasium's spaces as columns of a tensordict: what they need, and functions that move values in and out of rows."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

Key = tuple[str, ...]
# The memory of one agent of one instance under each key.
Rows = Callable[[Key], Any]
Description = dict[str, Any]

MASK = "action_mask"
PIXEL_MAX = 255
KEPT_DTYPES = ("bool", "uint8", "int8", "int16", "int32", "int64")


def quote(key: Key) -> str:
    return '"' + ".".join(key) + '"'


def parts_of(space: Any, key: Key) -> list[tuple[Any, Key, Any]] | None:
    """The subscript, key and space of each part of a Dict or a Tuple. None for a space that has no parts."""
    if isinstance(space, Box | Discrete | MultiDiscrete | MultiBinary):
        return None
    if not isinstance(space, Dict | Tuple):
        kind = type(space)
        raise ValueError(
            f"{quote(key)} is a {kind.__name__} of {kind.__module__}, which is not supported; use Gymnasium's Box, "
            "Discrete, MultiDiscrete, MultiBinary, Dict or Tuple"
        )
    items = list(space.spaces.items() if isinstance(space, Dict) else enumerate(space.spaces))
    # A config parts nested keys by dots.
    names = [str(subscript).replace(".", "_") or "_" for subscript, _ in items]
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"two parts of {quote(key)} would both be {quote((*key, name))}; rename one")
    return [(subscript, (*key, name), part) for (subscript, part), name in zip(items, names, strict=True)]


def leaves_of(space: Any, key: Key) -> Iterator[tuple[Key, Any]]:
    parts = parts_of(space, key)
    if parts is None:
        yield key, space
    for _, inner, part in parts or ():
        yield from leaves_of(part, inner)


def choices_in(space: Any) -> list[int]:
    """How many values each number of a space other than a Box can have."""
    if isinstance(space, MultiBinary):
        return [2] * int(np.prod(space.shape))
    return [int(space.n)] if isinstance(space, Discrete) else space.nvec.ravel().tolist()


def describe_observation(space: Any) -> Description:
    shape = [int(size) for size in space.shape]
    if isinstance(space, Discrete | MultiDiscrete):
        return {"shape": shape, "dtype": "int64", "classes": max(choices_in(space))}
    dtype = "bool" if isinstance(space, MultiBinary) else space.dtype.name
    if dtype not in KEPT_DTYPES:
        dtype = "float32" if space.dtype.kind == "f" else "int64"
    elif dtype == "uint8" and (space.high < PIXEL_MAX).all():  # Not pixels, so layers must not divide it.
        dtype = "int16"
    return {"shape": shape or [1], "dtype": dtype, "classes": 0}


def describe_action(space: Any, bound: float) -> Description:
    if isinstance(space, Discrete):
        return {"choices": int(space.n)}
    if not isinstance(space, Box):
        return {"several": choices_in(space)}
    low, high = space.low.astype(float).ravel(), space.high.astype(float).ravel()
    # The greatest number of a dtype often stands for infinity.
    no_low, no_high = low < -1e18, high > 1e18
    low = np.where(no_low, np.where(high > 0, 0, high) - bound, low).astype(np.float32)
    high = np.where(no_high, np.where(low < 0, 0, low) + bound, high).astype(np.float32)
    high = np.where(low < high, high, low + np.maximum(1, abs(low)))  # A fixed number is clipped back.
    return {"low": low.tolist(), "high": high.tolist(), "unbounded": bool((no_low | no_high).any())}


def widen(key: Key, first: Description, second: Description) -> Description | None:
    """What holds both of two agents' leaves, if anything does."""
    if first == second:
        return first
    if "choices" in first and "choices" in second:
        return {"choices": max(first["choices"], second["choices"])}
    if {first.get("dtype"), second.get("dtype")} == {"uint8", "int16"}:
        first = {**first, "dtype": "int16"}
        second = {**second, "dtype": "int16"}
    if key[0] != "obs" or len({(it["dtype"], len(it["shape"]), it["classes"] > 0) for it in (first, second)}) > 1:
        return None
    shape = list(map(max, first["shape"], second["shape"]))
    return {**first, "shape": shape, "classes": max(first["classes"], second["classes"])}


class Spaces:
    """Those of one agent."""

    def __init__(self, observation: Any, action: Any) -> None:
        self.action = action
        self.can_be_masked = not all(isinstance(leaf, Box) for _, leaf in leaves_of(action, ("action",)))
        self.shows_mask = self.can_be_masked and isinstance(observation, Dict) and MASK in observation.spaces
        if self.shows_mask:
            observation = Dict([item for item in observation.spaces.items() if item[0] != MASK])
        self.observation = observation

    def describe(self, bound: float) -> dict[Key, Description]:
        shown = {key: describe_observation(leaf) for key, leaf in leaves_of(self.observation, ("obs",))}
        return shown | {key: describe_action(leaf, bound) for key, leaf in leaves_of(self.action, ("action",))}


def observation_writer(space: Any, key: Key, rows: Rows) -> Callable[[Any], None]:
    if (parts := parts_of(space, key)) is not None:
        writers = [(subscript, inner, observation_writer(part, inner, rows)) for subscript, inner, part in parts]

        def write_parts(value: Any) -> None:
            for subscript, inner, write in writers:
                try:
                    part = value[subscript]
                except (LookupError, TypeError):
                    raise ValueError(f"the observation lacks {quote(inner)}") from None
                write(part)

        return write_parts

    shape = space.shape
    row = rows(key)[(*map(slice, shape), ...)]  # Another agent's may be larger.
    start = getattr(space, "start", 0)
    is_shifted = bool(np.any(start))

    def write_leaf(value: Any) -> None:
        if getattr(value, "shape", None) != shape:
            value = np.asarray(value)
            if value.dtype.kind not in "biuf":
                raise ValueError(f"the observation {quote(key)} is not made of numbers: {value!s:.80}")
            if value.shape != shape and not value.size == row.size == 1:
                raise ValueError(f"the observation {quote(key)} has shape {value.shape}, and its space {shape}")
            value = value.reshape(shape)
        row[...] = value - start if is_shifted else value

    return write_leaf


def action_reader(space: Any, key: Key, rows: Rows) -> Callable[[], Any]:
    """The function gives a new member of the space, which an environment may keep or change."""
    if (parts := parts_of(space, key)) is not None:
        readers = [(subscript, action_reader(part, inner, rows)) for subscript, inner, part in parts]
        if isinstance(space, Tuple):
            return lambda: tuple(read() for _, read in readers)
        return lambda: {name: read() for name, read in readers}

    row, dtype = rows(key).reshape(space.shape), space.dtype
    if not isinstance(space, Box):
        start = getattr(space, "start", 0)
        if np.any(start) or dtype != row.dtype:
            return lambda: (row + start).astype(dtype)
        return partial(row.__getitem__, ()) if isinstance(space, Discrete) else row.copy
    if dtype == row.dtype and (space.low < space.high).all():
        return row.copy
    # A bound that was rounded to float32 may lie outside the space.
    low, high = space.low.astype(float), space.high.astype(float)
    if dtype.kind == "f":
        return lambda: np.array(np.minimum(np.maximum(row, low), high), dtype)
    return lambda: np.array(np.minimum(np.maximum(np.rint(row), low), high), dtype)


def flatten_mask(mask: Any) -> Any:
    if isinstance(mask, tuple | list) and len(mask) > 0 and not np.isscalar(mask[0]):
        return np.concatenate([flatten_mask(part) for part in mask])
    return np.ravel(mask)


def mask_writer(space: Any, key: Key, rows: Rows) -> Callable[[Any], None]:
    """The function takes what the space's `sample` takes as its mask. None allows everything."""
    if (parts := parts_of(space, key)) is not None:
        writers = [(subscript, mask_writer(part, inner, rows)) for subscript, inner, part in parts]
        is_tuple = isinstance(space, Tuple)

        def write_parts(mask: Any) -> None:
            if is_tuple and mask is not None and len(mask) == len(writers):
                mask = dict(enumerate(mask))
            if mask is not None and not isinstance(mask, dict):
                raise ValueError(f"the {MASK} for {quote(key)} must have a mask or None for each part of the action")
            for subscript, write in writers:
                write(mask and mask.get(subscript))

        return write_parts
    if isinstance(space, Box):
        return lambda mask: None

    size = sum(choices_in(space))
    row = rows(key)[:size]  # Another agent may have more choices.
    has_switches = isinstance(space, MultiBinary)

    def write_leaf(mask: Any) -> None:
        if mask is None:
            row[...] = True
            return
        mask = flatten_mask(mask)
        if mask.size == size:
            row[...] = mask
        elif has_switches and 2 * mask.size == size:  # 0 is off, 1 is on, and 2 is either.
            row[0::2], row[1::2] = mask != 1, mask != 0
        else:
            raise ValueError(f"the {MASK} for {quote(key)} has {mask.size} numbers, and the action {size} choices")

    return write_leaf
