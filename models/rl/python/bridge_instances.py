"""Makes, resets, steps and draws one process's share of the instances."""

from __future__ import annotations

import importlib
import json
import os
import struct
import sys
import traceback
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from bridge_spaces import MASK, Description, Key, Spaces, action_reader, mask_writer, observation_writer, quote, widen

Columns = dict[Key, Any]


def import_named(name: str, folder: str) -> Any:
    try:
        __import__(name)  # Unlike importlib's function, it keeps its own frames out of a traceback.
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise ValueError(
            f'there is no module "{error.name}" in {folder}, and {sys.executable} has none; name its folder in the '
            f"field `folder` or, if it is a package, install it with `{sys.executable} -m pip install`"
        ) from None
    return sys.modules[name]


def unpack(result: Any, method: str, names: str) -> Any:
    if not isinstance(result, tuple | list) or len(result) != names.count(",") + 1:
        got = f"{len(result)} values" if isinstance(result, tuple) else f"a {type(result).__name__}"
        raise ValueError(f"{method} must return ({names}), got {got}")
    return result


class Seat:
    """One agent's rows of the columns."""

    def __init__(self, spaces: Spaces, columns: Columns, index: tuple[int, ...]) -> None:
        def rows(key: Key) -> Any:
            return columns[key][(*index, ...)]

        self.action = action_reader(spaces.action, ("action",), rows)
        self.write_observation = observation_writer(spaces.observation, ("obs",), rows)
        is_masked = any(key[0] == "legal" for key in columns)
        self.write_mask = mask_writer(spaces.action, ("legal",), rows) if is_masked else None
        self.spaces = spaces
        self.reward, self.terminated, self.truncated = (
            memoryview(rows((name,)).reshape(1)) for name in ("reward", "terminated", "truncated")
        )

    def show(self, observation: Any, info: Any, reward: Any, terminated: Any, truncated: Any) -> None:
        self.write_observation(observation)
        if self.write_mask is not None:
            self.write_mask((observation if self.spaces.shows_mask else info or {}).get(MASK))
        elif info and MASK in info and self.spaces.can_be_masked:
            warnings.warn(f"the info's {MASK} is ignored, since the first reset gave none", stacklevel=1)
        self.tell(reward, terminated, truncated)

    def tell(self, reward: Any, terminated: Any, truncated: Any) -> None:
        try:
            self.reward[0] = reward
        except TypeError:
            if not isinstance(reward, np.ndarray) or reward.size != 1:
                raise ValueError(f"the reward must be a number, got {reward!r:.80}") from None
            self.reward[0] = reward.item()
        self.terminated[0] = terminated
        self.truncated[0] = truncated


class GymnasiumInstance:
    @staticmethod
    def factory(name: str, setup: dict[str, Any]) -> Callable[..., Any]:
        namespace = name.rpartition("/")[0]
        if namespace and not any(known.startswith(f"{namespace}/") for known in gymnasium.registry):
            # A package such as MinAtar counts on this, which Gymnasium leaves to the program.
            for plugin in importlib.import_module("importlib.metadata").entry_points(group="gymnasium.envs"):
                if plugin.name == namespace:
                    plugin.load()()
        limit = {"max_episode_steps": -1} if setup["has_max_steps"] else {}  # The parent counts the steps.

        def make(**arguments: Any) -> Any:
            try:
                return gymnasium.make(name, **limit | arguments)
            except (gymnasium.error.UnregisteredEnv, gymnasium.error.DeprecatedEnv) as error:
                raise ValueError(f"{error} For an id that a module registers, write module:{name}") from None

        return make

    def __init__(self, env: Any) -> None:
        if hasattr(env, "possible_agents"):
            raise ValueError("this is an environment of PettingZoo, whose type is pettingzoo")
        if hasattr(env, "single_action_space"):
            raise ValueError("this is a vector environment; make a single one, and set `count`")
        if not hasattr(env, "observation_space") or not hasattr(env, "action_space"):
            raise ValueError(f"expected an environment with observation_space and action_space, got {env!r:.80}")
        self.env = env
        self.agents: list[Any] = []
        self.spaces = [Spaces(env.observation_space, env.action_space)]

    def first_infos(self) -> list[Any]:
        return [unpack(self.env.reset(seed=0), "reset", "observation, info")[1]]

    def connect(self, columns: Columns, index: int) -> None:
        self.seat = Seat(self.spaces[0], columns, (index,))

    def reset(self, seed: int) -> None:
        observation, info = self.env.reset(seed=seed)
        self.seat.show(observation, info, 0, False, False)

    def step(self) -> None:
        seat = self.seat
        result = self.env.step(seat.action())
        if type(result) is not tuple or len(result) != 5:
            unpack(result, "step", "observation, reward, terminated, truncated, info")
        observation, reward, terminated, truncated, info = result
        seat.show(observation, info, reward, terminated, truncated)


class PettingZooInstance:
    @staticmethod
    def factory(name: str, setup: dict[str, Any]) -> Callable[..., Any]:
        if "." in name and "/" not in name:
            return import_named(name, setup["folder"]).parallel_env
        return partial(sys.modules["pettingzoo"].make, "parallel", name)

    def __init__(self, env: Any) -> None:
        if isinstance(env, sys.modules["pettingzoo"].AECEnv):
            if not env.metadata.get("is_parallelizable"):
                raise ValueError("the agents of this AEC environment take turns, and only parallel ones are supported")
            env = importlib.import_module("pettingzoo.utils").aec_to_parallel(env)
        if not getattr(env, "possible_agents", None):
            raise ValueError(f"expected a parallel environment with possible_agents, got {env!r:.80}")
        self.env = env
        self.agents = list(env.possible_agents)
        self.spaces = [Spaces(env.observation_space(agent), env.action_space(agent)) for agent in self.agents]

    def first_infos(self) -> list[Any]:
        infos = unpack(self.env.reset(seed=0), "reset", "observations, infos")[1]
        return [infos.get(agent) for agent in self.agents]

    def connect(self, columns: Columns, index: int) -> None:
        self.seats = [(agent, Seat(self.spaces[k], columns, (index, k))) for k, agent in enumerate(self.agents)]
        self.active = memoryview(columns[("active",)][index])
        self.shown = [column[index] for key, column in columns.items() if key[0] in ("obs", "legal", "active")]

    def reset(self, seed: int) -> None:
        observations, infos = self.env.reset(seed=seed)
        for rows in self.shown:
            rows[...] = 0
        self.show(observations, {}, {}, {}, infos)
        if not any(self.active):
            raise ValueError("`agents` is empty after a reset")

    def step(self) -> None:
        actions = {agent: seat.action() for k, (agent, seat) in enumerate(self.seats) if self.active[k]}
        self.show(*unpack(self.env.step(actions), "step", "observations, rewards, terminations, truncations, infos"))

    def show(self, observations: Any, rewards: Any, terminations: Any, truncations: Any, infos: Any) -> None:
        present = set(self.env.agents)
        if strangers := present.difference(self.agents):
            raise ValueError(f"the agent {strangers.pop()!r} is not among possible_agents")
        for k, (agent, seat) in enumerate(self.seats):
            terminated, truncated = terminations.get(agent, False), truncations.get(agent, False)
            stays = agent in present and not terminated and not truncated
            acted = self.active[k]
            # One that is gone without a word has terminated.
            outcome = (rewards.get(agent, 0), terminated or not (stays or truncated), truncated) if acted else (0, 0, 0)
            if agent in observations and (acted or stays):
                seat.show(observations[agent], infos.get(agent), *outcome)
            elif stays:
                raise ValueError(f"the agent {agent!r} is in `agents`, and has no observation")
            else:
                seat.tell(*outcome)
            self.active[k] = stays


def describe(instance: Any, bound: float) -> Description:
    """The leaves that hold what any of the agents sees and does."""
    each = [spaces.describe(bound) for spaces in instance.spaces]
    leaves = dict(each[0])
    for agent, own in zip(instance.agents, each, strict=False):
        for key in leaves | own:
            wider = widen(key, leaves[key], own[key]) if key in leaves and key in own else None
            if wider is None:
                raise ValueError(
                    f"the agents {instance.agents[0]!r} and {agent!r} share a policy, and differ in {quote(key)}; "
                    "only the sizes of observations and of Discrete actions may differ"
                )
            leaves[key] = wider
    has_fewer_choices = any(own[key] != leaves[key] for own in each for key in own if key[0] == "action")
    return {
        "agents": len(instance.agents),
        "leaves": [{"key": key, **leaf} for key, leaf in leaves.items()],
        "masked": has_fewer_choices or any(spaces.shows_mask for spaces in instance.spaces),
    }


class Batch:
    """`progress` tells the parent which instance is at work, for it to name if that raises, dies or hangs."""

    def __init__(self, setup: dict[str, Any], progress: Any) -> None:
        self.setup = setup
        self.progress = progress
        self.instances: dict[int, Any] = {}
        self.kind: Any = PettingZooInstance if setup["library"] == "pettingzoo" else GymnasiumInstance
        sys.dont_write_bytecode = True
        sys.path.insert(0, setup["folder"])
        module_name, _, name = (setup["make"] or setup["id"]).rpartition(":")
        module = import_named(module_name, setup["folder"]) if module_name else None
        self.factory: Any = self.kind.factory(name, setup) if setup["id"] else getattr(module, name, None)
        if not callable(self.factory):
            raise ValueError(f'{module!r} has no function or class "{name}"')

    def make(self) -> Description:
        first = self.setup["first"]
        for index in range(first, self.setup["end"]):
            self.progress[0] = index
            instance = self.instances[index] = self.kind(self.factory(**json.loads(self.setup["args"])))
            own = describe(instance, self.setup["action_bound"])
            if index == first:
                spaces = own
            elif own != spaces:
                raise ValueError(f"its spaces differ from those of instance {first}")
        if first > 0:
            return {"spaces": spaces}
        self.progress[0] = 0
        instance = self.instances[0]
        infos = zip(instance.spaces, instance.first_infos(), strict=True)
        has_mask = any(spaces.can_be_masked and info and MASK in info for spaces, info in infos)
        rate = getattr(instance.env, "metadata", {}).get("render_fps") or 30
        return {"spaces": spaces, "info_has_mask": has_mask, "pictures_per_second": float(rate)}

    def connect(self, memory: Any, layout: list[Description]) -> None:
        columns: Columns = {
            tuple(it["key"]): np.ndarray(it["shape"], it["dtype"], memory, it["offset"]) for it in layout
        }
        self.chosen, self.seeds = memoryview(columns[("chosen",)]), memoryview(columns[("seed",)])
        for index, instance in self.instances.items():
            instance.connect(columns, index)

    def reset(self) -> None:
        for index, instance in self.instances.items():
            if self.chosen[index]:
                self.progress[0] = index
                instance.reset(self.seeds[index])

    def step(self) -> None:
        chosen, progress = self.chosen, self.progress
        for index, instance in self.instances.items():
            if chosen[index]:
                progress[0] = index
                instance.step()

    def picture(self, index: int) -> bytes:
        """The height, the width and the pixels, or nothing. Only here is the mode set, so that steps never draw."""
        self.progress[0] = index
        env = self.instances[index].env
        inner = getattr(env, "unwrapped", env)
        mode = getattr(inner, "render_mode", None)
        if mode != "rgb_array" and "rgb_array" not in getattr(env, "metadata", {}).get("render_modes", ()):
            return b""
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
        inner.render_mode = "rgb_array"
        pixels = np.asarray(env.render())
        inner.render_mode = mode
        if pixels.ndim != 3 or pixels.shape[2] not in (3, 4):
            raise ValueError(
                f"render gave shape {pixels.shape}, expected (height, width, 3); if the environment must be made "
                "ready to draw, add `render_mode: rgb_array` to `args`"
            )
        if pixels.dtype.kind == "f" and pixels.max() <= 1:
            pixels = np.rint(pixels * 255)
        return struct.pack("qq", *pixels.shape[:2]) + pixels[:, :, :3].astype(np.uint8).tobytes()

    def close(self) -> None:
        for instance in self.instances.values():
            try:
                if hasattr(instance.env, "close"):
                    instance.env.close()
            except Exception:
                traceback.print_exc()
