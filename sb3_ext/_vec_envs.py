"""Any environment as SB3's ``VecEnv``, Gymnasium's vector ones too."""

import time
from collections.abc import Iterator
from copy import deepcopy
from typing import Any
from weakref import WeakValueDictionary

import gymnasium as gym
import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_ext._spaces import map_observations, take
from sb3_ext.wrappers import FinalActionMask

_NEXT_STEP, _SAME_STEP, _DISABLED = "NextStep", "SameStep", "Disabled"
_ATOMS = {bool, int, float, str, np.bool_, np.float32, np.float64, np.int64}
# One adapter for each environment, so that training knows when an evaluation has moved it.
_ADAPTERS: WeakValueDictionary[int, "FromVectorEnv"] = WeakValueDictionary()


def as_vec_env(env: Any, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
    if isinstance(env, gym.vector.VectorEnv):
        env = _ADAPTERS.get(id(env)) or _ADAPTERS.setdefault(id(env), FromVectorEnv(env))
    wrapped = BaseAlgorithm._wrap_env(env, verbose, monitor_wrapper)
    if not isinstance(env, VecEnv):
        wrapped.unwrapped.__class__ = OneEnv
    return wrapped


class OneEnv(DummyVecEnv):
    """The same steps, without the deep copies that take as long as a small environment does."""

    def step_wait(self) -> Any:
        observation, self.buf_rews[0], terminated, truncated, info = self.envs[0].step(self.actions[0])
        self.buf_dones[0], self.buf_infos[0] = terminated or truncated, info
        info["TimeLimit.truncated"] = truncated and not terminated
        if terminated or truncated:
            info["terminal_observation"] = observation
            observation, self.reset_infos[0] = self.envs[0].reset()
        if (rows := self.buf_obs.get(None)) is None:  # type: ignore[call-overload]
            self._save_obs(0, observation)
        else:
            rows[0] = observation
        info = info.copy() if len(info) == 1 or _ATOMS.issuperset(map(type, info.values())) else deepcopy(info)
        return (
            self._obs_from_buf() if rows is None else rows.copy(),
            self.buf_rews.copy(),
            self.buf_dones.copy(),
            [info],
        )


class FromVectorEnv(VecEnv):
    """A ``gymnasium.vector.VectorEnv`` in any autoreset mode, with a ``Monitor``'s episode statistics.

    In the default mode, an environment spends the step after its episode's end on the reset, while the others go on.
    That is a gap: ``gaps`` marks those of the latest step, and is None if it had none.
    """

    def __init__(self, vector: Any):
        self.vector, core = vector, vector.unwrapped
        # Environments of one class share their `metadata`, so that may tell of another one.
        mode = getattr(core, "autoreset_mode", None) or vector.metadata.get("autoreset_mode", _NEXT_STEP)
        self.mode = getattr(mode, "value", mode)
        self.has_gaps = self.mode == _NEXT_STEP and vector.num_envs > 1
        super().__init__(vector.num_envs, vector.single_observation_space, vector.single_action_space)
        self._has_statistics = self.has_attr("episode_returns")  # Whose episodes and returns are then the true ones.
        self._has_masks, self._start = self.has_attr("action_masks"), time.time()
        self._begin()

    def _begin(self) -> None:
        self.gaps: np.ndarray | None = None
        self.waiting: np.ndarray | None = None  # The next step's gaps.
        self._returns, self._starts, self._steps = np.zeros(self.num_envs), [0] * self.num_envs, 0

    def reset(self) -> Any:
        observations, info = self.vector.reset(seed=self._seeds[0], options=self._options[0] or None)
        self.reset_infos = self._unbatched(info)
        self._reset_seeds()
        self._reset_options()
        self._begin()
        return map_observations(np.array, observations)

    def step_async(self, actions: np.ndarray) -> None:
        self.actions = actions

    def step_wait(self) -> Any:
        observations, rewards, terminated, truncated, info = self.vector.step(self.actions)
        observations, dones = map_observations(np.array, observations), np.logical_or(terminated, truncated)
        infos = self._unbatched(info) if info else [{} for _ in range(self.num_envs)]
        self.gaps, self.waiting, ended = self.waiting, None, dones.nonzero()[0].tolist()
        # A wrapper may have shifted the reward of a gap.
        self._returns += rewards if self.gaps is None else rewards * ~self.gaps
        self._steps += 1
        for index in ended:
            infos[index] = self._final_info(index, infos[index], observations, not terminated[index])
        rewards = np.array(rewards, np.float32)
        if ended and self.mode == _DISABLED:
            observations = map_observations(np.array, self.vector.reset(options={"reset_mask": dones.copy()})[0])
        elif self.mode == _NEXT_STEP and len(ended) == self.num_envs:  # None of them needs an action.
            observations = map_observations(np.array, self.vector.step(self.actions)[0])
            self._steps += 1
        elif ended and self.mode == _NEXT_STEP:
            self.waiting = dones.copy()
        return observations, rewards, dones, infos

    def _final_info(self, index: int, info: dict[str, Any], observations: Any, is_truncated: bool) -> dict[str, Any]:
        final = info["final_obs"] if self.mode == _SAME_STEP else take(observations, index)
        if self.mode == _SAME_STEP:
            info = {name: info[name] for name in info.keys() & {"episode"}} | info.get("final_info", {})
        elif is_truncated and self._has_masks:
            info[FinalActionMask.KEY] = self.env_method("action_masks")[index]
        if not self._has_statistics:
            seconds = time.time() - self._start
            info["episode"] = {"r": self._returns.item(index), "l": self._steps - self._starts[index], "t": seconds}
        self._returns[index], self._starts[index] = 0, self._steps + (self.mode == _NEXT_STEP)
        info["terminal_observation"], info["TimeLimit.truncated"] = final, is_truncated
        return info

    def _unbatched(self, info: dict[str, Any]) -> list[dict[str, Any]]:
        """A key has a value for each environment, and the same key after "_" says which of them gave one."""
        infos: list[dict[str, Any]] = [{} for _ in range(self.num_envs)]
        for name, values in info.items():
            if not (isinstance(name, str) and name.startswith("_") and name[1:] in info):
                values = self._unbatched(values) if isinstance(values, dict) else self._each(values)
                for index in np.flatnonzero(info.get(f"_{name}", np.ones(self.num_envs))):
                    infos[index][name] = values[index]
        return infos

    def _each(self, value: Any) -> list[Any]:
        is_batch = isinstance(value, list | tuple | np.ndarray) and getattr(value, "shape", None) != ()
        return list(value) if is_batch and len(value) == self.num_envs else [value] * self.num_envs

    def _layers(self) -> Iterator[Any]:
        yield (layer := self.vector)
        while isinstance(layer, gym.vector.VectorWrapper):
            yield (layer := layer.env)

    def _owner(self, name: str) -> Any:
        """The vector environment or wrapper that has this attribute. None leaves it to the environments inside."""
        owner = next((layer for layer in self._layers() if hasattr(layer, name)), None)
        if owner is None and not self._inner_ones_have(name):
            raise AttributeError(f"{self.vector} has no attribute `{name}`")
        return owner

    def _inner_ones_have(self, name: str) -> bool:
        # Asked first, since an error ends the processes of an `AsyncVectorEnv`.
        return hasattr(core := self.vector.unwrapped, "call") and all(core.call("has_wrapper_attr", name))

    def has_attr(self, attr_name: str) -> bool:
        return any(hasattr(layer, attr_name) for layer in self._layers()) or self._inner_ones_have(attr_name)

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        if (owner := self._owner(attr_name)) is None:
            return self.env_method("get_wrapper_attr", attr_name, indices=indices)
        values = self._each(getattr(owner, attr_name))
        return [values[index] for index in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        if indices is not None:
            raise ValueError("A Gymnasium vector environment sets an attribute for all: leave out `indices`")
        if hasattr(core := self.vector.unwrapped, "set_attr"):
            core.set_attr(attr_name, [value] * self.num_envs)
        else:
            setattr(core, attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: Any = None, **kwargs: Any) -> list[Any]:
        """It is called in all the environments; ``indices`` only choose among the results."""
        is_inner = method_name == "get_wrapper_attr" or (owner := self._owner(method_name)) is None
        if is_inner:
            results = list(self.vector.unwrapped.call(method_name, *args, **kwargs))
        elif method_name == "action_masks":
            results = list(np.reshape(getattr(owner, method_name)(), (self.num_envs, -1)))
        else:
            results = self._each(getattr(owner, method_name)(*args, **kwargs))
        if method_name == "action_masks" and self.waiting is not None:  # An ended episode may allow nothing.
            results = [np.logical_or(masks, waits) for masks, waits in zip(results, self.waiting, strict=True)]
        return [results[index] for index in self._get_indices(indices)]

    def env_is_wrapped(self, wrapper_class: type, indices: Any = None) -> list[bool]:
        return [wrapper_class is Monitor for _ in self._get_indices(indices)]

    def get_images(self) -> Any:
        return self.vector.render()

    def close(self) -> None:
        self.vector.close()
