"""A Gymnasium ``VectorEnv``, in any autoreset mode, as SB3's ``VecEnv``."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from copy import deepcopy
from typing import Any, SupportsFloat, TypeVar
from weakref import WeakKeyDictionary

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorObservationWrapper
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from sb3_ext.envs import masking
from sb3_ext.envs.actions import branch_sizes
from sb3_ext.envs.layers import layers_of
from sb3_ext.envs.observations import arrays_of, map_observations, take
from sb3_ext.envs.step_results import Info, check_apart, copied, copied_info, current, mask_of
from sb3_ext.utils.patching import Proxy
from sb3_ext.utils.type_aliases import Observations

Value = TypeVar("Value")
VectorStep = tuple[Observations, np.ndarray, np.ndarray, np.ndarray, Info | list[Info]]
_MODES = _NEXT_STEP, _SAME_STEP, _DISABLED = "NextStep", "SameStep", "Disabled"
# Without shared memory, a worker of an `AsyncVectorEnv` whose episode has ended still owes its gap after a reset.
_OWED_GAPS: WeakKeyDictionary[VectorEnv, np.ndarray | None] = WeakKeyDictionary()


class _Copying(Proxy):
    """In a ``SyncVectorEnv``, which reads observations only once all its environments have stepped and reset."""

    def __init__(self, env: gym.Env, keeps_final_mask: bool):
        super().__init__(env)
        self.keeps_final_mask = keeps_final_mask

    def reset(self, **arguments: object) -> tuple[object, Info]:
        observation, info = self.wrapped.reset(**arguments)
        return copied(observation), info

    def step(self, action: object) -> tuple[object, SupportsFloat, bool, bool, Info]:
        observation, reward, terminated, truncated, info = self.wrapped.step(action)
        if truncated and not terminated and self.keeps_final_mask:
            info = {**info, masking.FINAL_KEY: mask_of(self.wrapped)}
        return copied(observation), reward, terminated, truncated, info


class _KeepingRewards(Proxy):
    def step(self, actions: np.ndarray) -> VectorStep:
        result = self.wrapped.step(actions)
        self.rewards = np.array(result[1])
        return result


def _stated_mode(vector: VectorEnv) -> str:
    core = vector.unwrapped
    # A wrapper with metadata of its own may change the mode. A class's metadata may tell of another instance.
    mode = vector.metadata.get("autoreset_mode") if vector.metadata is not core.metadata else None
    mode = mode or getattr(core, "autoreset_mode", None) or core.metadata.get("autoreset_mode")
    if mode is None and (isinstance(core, SyncVectorEnv | AsyncVectorEnv) or _is_gymnasiums(core)):
        return _NEXT_STEP  # The only one in Gymnasium 1.0.
    if (name := getattr(mode, "value", mode)) not in _MODES:
        raise ValueError(
            f"{type(core).__name__} does not say when it resets an episode that has ended, and a wrong guess would "
            f"store steps that never happened. Set its `metadata = {{'autoreset_mode': ...}}` to an `AutoresetMode`, "
            f"or to one of {_MODES}, not {mode!r}."
        )
    return name


def _is_gymnasiums(layer: VectorEnv) -> bool:
    return type(layer).__module__.startswith("gymnasium.")


def _final_in(info: Info) -> Any:
    return info.get("final_obs", info.get("final_observation"))


def _equal_parts(first: object, second: object) -> list[bool]:
    return arrays_of(map_observations(np.array_equal, first, second))  # type: ignore[return-value]


def _resets_over_its_last_observation(env: gym.Env) -> bool:
    """Tries it, after episodes of a few lengths."""
    observation, info = env.reset(seed=0)
    for length in range(1, 9):
        for _ in range(length):
            action = masking.random_action(env.action_space, masking.of_env(env, observation, info))
            observation, _, terminated, truncated, info = env.step(action)
            if terminated or truncated:
                break
        kept = deepcopy(observation)
        first, info = env.reset()
        if not all(_equal_parts(kept, observation)):
            return True
        observation = first
    return False


class FromVectorEnv(VecEnv):
    """A ``gymnasium.vector.VectorEnv`` in any autoreset mode, with a ``Monitor``'s episode statistics.

    In the default mode, an environment spends the step after its episode's end on the reset, while the others go on.
    That is a gap: ``gaps`` marks those of the latest step, and is None if it had none.
    """

    keeps_final_masks = False
    # Called with the index of an environment that is done, except in the mode that has reset it by then.
    episode_end_hook: Callable[[int], None] | None = None
    current_infos: Sequence[Info] = ()
    scored_rewards: np.ndarray  # The latest step's, unrounded and from before a wrapper scaled them.

    def __init__(self, vector: Any):
        self.vector, self.core, self.mode = vector, vector.unwrapped, _stated_mode(vector)
        core, layers = self.core, list(self._layers())
        if self.mode == _SAME_STEP and any(isinstance(layer, VectorObservationWrapper) for layer in layers):
            raise ValueError(
                "In the autoreset mode `SAME_STEP`, a vector observation wrapper misses each episode's last "
                "observation. Wrap the single environments, or use another mode."
            )
        self.has_gaps = self.mode == _NEXT_STEP and vector.num_envs > 1
        super().__init__(vector.num_envs, vector.single_observation_space, vector.single_action_space)
        self._is_mode_certain = all(map(_is_gymnasiums, layers))
        self._may_overwrite_finals = isinstance(core, AsyncVectorEnv)
        self._may_owe_gaps = isinstance(core, AsyncVectorEnv) and not core.shared_memory
        # Gymnasium's vector statistics miscount in some modes, so they only mark which rewards are the true ones.
        scorers = [
            layer
            for layer in layers[:-1]
            if hasattr(layer, "episode_returns") or isinstance(layer, gym.wrappers.vector.NormalizeReward)
        ]
        self._scorer = scorers[-1] if scorers else None
        self._needs_no_stand_in = not scorers and not isinstance(core, SyncVectorEnv)
        # A single environment's statistics are trusted: they know of whole games, where a life ends an episode.
        self._score_key = "episode" if self._inner_ones_have("get_episode_rewards") else None
        if self._score_key is None and self._inner_ones_have("_stats_key"):
            self._score_key = core.call("_stats_key")[0]
        self._start = time.time()
        self._begin()

    def _begin(self) -> None:
        self.gaps: np.ndarray | None = None
        self.waiting: np.ndarray | None = None  # The next step's gaps.
        self.latest: Observations | None = None
        self._returns, self._starts, self._steps = np.zeros(self.num_envs), [0] * self.num_envs, 0

    def _call(self, method: Callable[..., Value], *args: object, **kwargs: object) -> Value:
        if not isinstance(self.core, SyncVectorEnv):
            return method(*args, **kwargs)
        envs, keeps_final_masks = self.core.envs, self.keeps_final_masks and self.mode == _SAME_STEP
        self.core.envs = [_Copying(env, keeps_final_masks) for env in envs]  # type: ignore[misc]
        try:
            return method(*args, **kwargs)
        finally:
            self.core.envs = envs

    def reset(self) -> VecEnvObs:
        observations, info = self._call(self.vector.reset, seed=self._seeds[0], options=self._options[0] or None)
        self.reset_infos = self.current_infos = self._unbatched(info)
        self._reset_seeds()
        self._reset_options()
        self._begin()
        return map_observations(np.array, observations)

    def step_async(self, actions: np.ndarray) -> None:
        self.actions = actions

    def _step(self) -> VectorStep:
        """With a scorer, it leaves the rewards that count for the returns in ``_scored``."""
        if self._scorer is None:
            return self._call(self.vector.step, self.actions)
        self._scorer.env = keeper = _KeepingRewards(self._scorer.env)
        try:
            step, self._scored = self._call(self.vector.step, self.actions), keeper.rewards
            return step
        finally:
            self._scorer.env = keeper.wrapped

    def step_wait(self) -> VecEnvStepReturn:
        step = self.vector.step(self.actions) if self._needs_no_stand_in else self._step()
        observations, rewards, terminated, truncated, info = step
        scored = rewards if self._scorer is None else self._scored
        self.scored_rewards = scored
        dones = np.logical_or(terminated, truncated)
        if self.mode == _SAME_STEP and not self._is_mode_certain and isinstance(info, dict) and dones.any():
            check_apart(observations, _final_in(info), "`final_obs`")
        is_array = type(observations) is np.ndarray  # The usual case, which is worth sparing a few calls.
        observations = observations.copy() if is_array else map_observations(np.array, observations)
        infos = self._unbatched(info) if info else [{} for _ in range(self.num_envs)]
        self.current_infos = infos.copy()
        self.gaps, self.waiting, ended = self.waiting, None, dones.nonzero()[0].tolist()
        if self._may_owe_gaps and not self._steps and (owed := _OWED_GAPS.get(self.core)) is not None:
            owed = owed & ~dones & (scored == 0)
            self.gaps, self._starts = owed if owed.any() else None, owed.astype(int).tolist()
        if self.gaps is not None and not self._is_mode_certain:
            self._check_gaps(self.gaps, rewards, dones)
        # A wrapper may have shifted the reward of a gap.
        self._returns += scored if self.gaps is None else scored * ~self.gaps
        self._steps += 1
        for index in (
            np.flatnonzero(~dones).tolist() if info else ()
        ):  # An earlier episode's, in a dict that is used again.
            infos[index].pop("episode", None)
        for index in ended:
            if self.episode_end_hook is not None and self.mode != _SAME_STEP:
                self.episode_end_hook(index)
            last = take(observations, index).copy() if is_array else copied(take(observations, index))
            infos[index] = self._final_info(index, infos[index], last, not terminated[index])
        rewards = np.array(rewards, np.float32)
        if ended and self.mode == _DISABLED:
            self._reset_some(observations, dones)
        elif self.mode == _NEXT_STEP and len(ended) == self.num_envs:  # None of them needs an action.
            observations, paid, terminated, truncated, info = self._call(self.vector.step, self.actions)
            self.current_infos = self._unbatched(info) if info else ()
            self._check_gaps(dones, paid, np.logical_or(terminated, truncated))
            observations, self._steps = map_observations(np.array, observations), self._steps + 1
        elif ended and self.mode == _NEXT_STEP:
            self.waiting = dones.copy()
        if self._may_owe_gaps:
            _OWED_GAPS[self.core] = self.waiting
        self.latest = observations
        return observations, rewards, dones, infos

    def _wrong_mode(self, evidence: str) -> ValueError:
        return ValueError(
            f"{type(self.core).__name__} states the autoreset mode {self.mode}, but {evidence}. Give it `metadata` "
            "of its own, with the `autoreset_mode` that it follows."
        )

    def _check_gaps(self, gaps: np.ndarray, rewards: np.ndarray, dones: np.ndarray) -> None:
        if dones[gaps].any() or (self.vector is self.core and np.asarray(rewards)[gaps].any()):
            raise self._wrong_mode("the step after an episode's end, which should only reset, gave a reward or an end")

    def _reset_some(self, observations: Observations, dones: np.ndarray) -> None:
        firsts, info = self._call(self.vector.reset, options={"reset_mask": dones.copy()})
        self.current_infos = current(dones, self._unbatched(info), self.current_infos)
        if self.vector is self.core and not all(_equal_parts(take(firsts, ~dones), take(observations, ~dones))):
            raise self._wrong_mode("its `reset` does not keep to `options['reset_mask']`")
        # A wrapper may have changed the other rows a second time.
        map_observations(lambda array, rows: array.__setitem__(dones, rows), observations, take(firsts, dones))

    def _final_info(self, index: int, info: Info, observation: Observations, is_truncated: bool) -> Info:
        final = _final_in(info) if info else None
        if self.mode == _SAME_STEP:
            if final is None:
                raise self._wrong_mode("an episode ended without its last observation in `info['final_obs']`")
            if self._may_overwrite_finals and any(_equal_parts(final, observation)):
                self._refuse_reused_array()
            kept = {name: info[name] for name in info.keys() & {masking.FINAL_KEY}}
            info, observation = kept | (info.get("final_info") or {}), copied(final)
        elif final is not None and not all(_equal_parts(final, observation)):
            raise self._wrong_mode("it has reset in the step that ended an episode")
        elif is_truncated and self.keeps_final_masks:
            info[masking.FINAL_KEY] = self.env_method("action_masks")[index]
        if self._score_key is None:
            seconds = time.time() - self._start
            info["episode"] = {"r": self._returns.item(index), "l": self._steps - self._starts[index], "t": seconds}
        elif self._score_key in info:
            info["episode"] = info[self._score_key]
        self._returns[index], self._starts[index] = 0, self._steps + (self.mode == _NEXT_STEP)
        info["terminal_observation"], info["TimeLimit.truncated"] = observation, is_truncated
        return info

    def _refuse_reused_array(self) -> None:
        """An episode has ended where the next begins. The workers cannot be asked why, so try another environment."""
        with closing(self.core.env_fns[0]()) as env:
            if _resets_over_its_last_observation(env):
                raise ValueError(
                    f"{type(env.unwrapped).__name__} reuses one array for its observations, so an `AsyncVectorEnv` in "
                    "the autoreset mode `SAME_STEP` loses each episode's last. Return a copy, or use another mode."
                )
        self._may_overwrite_finals = False

    def _unbatched(self, info: Info | list[Info]) -> list[Info]:
        """A key has a value for each environment, and the same key after "_" says which of them gave one."""
        if not isinstance(info, dict):
            return list(map(copied_info, info))
        infos: list[Info] = [{} for _ in range(self.num_envs)]
        for name, values in info.items():
            if not (isinstance(name, str) and name.startswith("_") and name[1:] in info):
                values = values.copy() if isinstance(values, np.ndarray) else values
                values = self._unbatched(values) if isinstance(values, dict) else self._each(values)
                for index in np.flatnonzero(info.get(f"_{name}", np.ones(self.num_envs))):
                    infos[index][name] = values[index]
        return infos

    def _each(self, value: Any) -> list[Any]:
        is_batch = isinstance(value, list | tuple | np.ndarray) and getattr(value, "shape", None) != ()
        return list(value) if is_batch and len(value) == self.num_envs else [value] * self.num_envs

    def _layers(self) -> list[Any]:
        """The vector environment's wrappers from the outside in, and then the vector environment itself."""
        return [layer for layer in layers_of(self.vector) if isinstance(layer, VectorEnv)]

    def _owner(self, name: str) -> Any:
        """The vector environment or wrapper that has this attribute. None leaves it to the environments inside."""
        owner = next((layer for layer in self._layers() if hasattr(layer, name)), None)
        if owner is None and not self._inner_ones_have(name):
            raise AttributeError(f"{self.vector} has no attribute `{name}`")
        return owner

    def _inner_ones_have(self, name: str) -> bool:
        # Asked first, since an error ends the processes of an `AsyncVectorEnv`.
        return hasattr(self.core, "call") and all(self.core.call("has_wrapper_attr", name))

    def has_attr(self, attr_name: str) -> bool:
        return any(hasattr(layer, attr_name) for layer in self._layers()) or self._inner_ones_have(attr_name)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if (owner := self._owner(attr_name)) is None:
            return self.env_method("get_wrapper_attr", attr_name, indices=indices)
        values = self._each(getattr(owner, attr_name))
        return [values[index] for index in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: object, indices: VecEnvIndices = None) -> None:
        if indices is not None:
            raise ValueError("A Gymnasium vector environment sets an attribute for all: leave out `indices`")
        if hasattr(self.core, "set_attr"):
            self.core.set_attr(attr_name, [value] * self.num_envs)
        else:
            setattr(self.core, attr_name, value)

    def env_method(self, method_name: str, *args: object, indices: VecEnvIndices = None, **kwargs: object) -> list[Any]:
        """It is called in all the environments; ``indices`` only choose among the results."""
        owner = None if method_name == "get_wrapper_attr" else self._owner(method_name)
        if method_name == "action_masks":
            results = self._masks(owner)
        elif owner is None:
            results = list(self.core.call(method_name, *args, **kwargs))
        else:
            results = self._each(getattr(owner, method_name)(*args, **kwargs))
        return [results[index] for index in self._get_indices(indices)]

    def _masks(self, owner: Any) -> list[np.ndarray]:
        if owner is not None:
            given = owner.action_masks()
        elif isinstance(self.core, SyncVectorEnv):
            given = list(map(mask_of, self.core.envs))  # Each is copied before the next is asked.
        else:
            given = self.core.call("action_masks")
        sizes = branch_sizes(self.action_space)
        masks, shape = masking.joined(given, sizes), (self.num_envs, sum(sizes))
        if masks.shape not in (shape, (shape[0] * shape[1],)):
            raise ValueError(f"The mask from `action_masks()` has shape {masks.shape} where {shape} is needed")
        masks = masks.reshape(shape)
        return list(masks if self.waiting is None else masks | self.waiting[:, None])  # An end may allow nothing.

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        return [wrapper_class is Monitor for _ in self._get_indices(indices)]

    def get_images(self) -> Sequence[np.ndarray | None]:
        return self.vector.render()

    def close(self) -> None:
        self.vector.close()
