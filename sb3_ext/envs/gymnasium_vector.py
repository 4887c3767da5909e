"""``FromVectorEnv``: a Gymnasium ``VectorEnv`` as SB3's ``VecEnv``.

The two interfaces differ in three ways, and the adapter bridges each:

- SB3 resets in the step that ends an episode. Gymnasium has three autoreset modes, which ``autoreset.py`` describes.
- SB3 has a list of infos. Gymnasium has one dict of arrays.
- SB3 expects a ``Monitor``'s return and length in the info of each episode's last step.

A mode that is stated wrongly would fill the replay buffer with steps that never happened, so the adapter checks what
it sees against the stated mode.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any, SupportsFloat, TypeVar
from weakref import WeakKeyDictionary

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorObservationWrapper
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from sb3_ext.envs import autoreset, masking
from sb3_ext.envs.actions import branch_sizes
from sb3_ext.envs.autoreset import DISABLED, NEXT_STEP, SAME_STEP, equal_parts, final_observation_in
from sb3_ext.envs.layers import layers_of
from sb3_ext.envs.observations import map_observations, select_rows
from sb3_ext.envs.step_results import (
    Info,
    check_final_not_overwritten,
    copy_action_mask,
    copy_info,
    infos_after_resets,
    quick_deepcopy,
)
from sb3_ext.utils.patching import Proxy
from sb3_ext.utils.type_aliases import Observations

Result = TypeVar("Result")
VectorStep = tuple[Observations, np.ndarray, np.ndarray, np.ndarray, Info | list[Info]]
# In an `AsyncVectorEnv` without shared memory, `reset()` does not cancel a worker's pending autoreset, so the worker's
# next step only resets. This says which workers have one pending. It is kept by environment, to outlive the adapter.
_PENDING_AUTORESETS: WeakKeyDictionary[VectorEnv, np.ndarray | None] = WeakKeyDictionary()


class _CopyingEnv(Proxy):
    """Stands in for an environment of a ``SyncVectorEnv``, and copies each observation at once.

    ``SyncVectorEnv`` reads the observations only when all its environments have stepped and reset. By then, an
    environment that reuses its array has overwritten them.
    """

    def __init__(self, env: gym.Env, keeps_final_mask: bool):
        super().__init__(env)
        self.keeps_final_mask = keeps_final_mask

    def reset(self, **arguments: object) -> tuple[object, Info]:
        observation, info = self.wrapped.reset(**arguments)
        return quick_deepcopy(observation), info

    def step(self, action: object) -> tuple[object, SupportsFloat, bool, bool, Info]:
        observation, reward, terminated, truncated, info = self.wrapped.step(action)
        if truncated and not terminated and self.keeps_final_mask:
            info = {**info, masking.FINAL_KEY: copy_action_mask(self.wrapped)}
        return quick_deepcopy(observation), reward, terminated, truncated, info


class _RewardRecorder(Proxy):
    """Stands in for the environment inside a vector wrapper, and keeps the rewards that reach that wrapper."""

    def step(self, actions: np.ndarray) -> VectorStep:
        observations, rewards, terminated, truncated, info = self.wrapped.step(actions)
        self.rewards = np.array(rewards)
        return observations, rewards, terminated, truncated, info


def _scoring_wrapper(wrappers: list[VectorEnv]) -> Any:
    """Find the vector wrapper whose incoming rewards count for an episode's return. None if there is none.

    That is the innermost one that records episode statistics or normalises rewards. Its own statistics are not used,
    because Gymnasium miscounts them in some autoreset modes.
    """
    for wrapper in reversed(wrappers):
        if hasattr(wrapper, "episode_returns") or isinstance(wrapper, gym.wrappers.vector.NormalizeReward):
            return wrapper
    return None


class FromVectorEnv(VecEnv):
    """A ``gymnasium.vector.VectorEnv`` in any autoreset mode, with a ``Monitor``'s episode statistics.

    In the mode ``NEXT_STEP``, the autoreset step of one environment cannot be hidden while the others go on, so the
    caller has to skip it. ``gaps`` ``(n_envs,)`` marks the environments for which the latest step was an autoreset
    step, and ``waiting`` those for which the next step will be. Each is None if there are no such environments.
    """

    # Whether to put what `action_masks()` gives at a time limit into the info, under `masking.FINAL_KEY`.
    keeps_final_masks = False
    # Called with the index of an environment whose episode has ended, before its reset. `SAME_STEP` never calls it.
    episode_end_hook: Callable[[int], None] | None = None
    # The info that came with each environment's present observation.
    current_infos: Sequence[Info] = ()
    # The latest step's rewards as they count for returns: not rounded to float32, nor normalised by a wrapper.
    scored_rewards: np.ndarray

    def __init__(self, vector: Any):
        core = vector.unwrapped
        self.vector = vector
        self.core = core
        self.mode = autoreset.stated_mode(vector)
        layers = self._layers()
        if self.mode == SAME_STEP and any(isinstance(layer, VectorObservationWrapper) for layer in layers):
            raise ValueError(
                "In the autoreset mode `SAME_STEP`, a vector observation wrapper misses each episode's last "
                "observation. Wrap the single environments, or use another mode."
            )
        # Whether the caller can see autoreset steps. With one environment, `step_wait` takes them itself.
        self.has_gaps = self.mode == NEXT_STEP and vector.num_envs > 1
        super().__init__(vector.num_envs, vector.single_observation_space, vector.single_action_space)

        # Which precautions this environment needs.
        self._is_mode_certain = all(map(autoreset.is_gymnasiums_own, layers))
        self._may_overwrite_finals = isinstance(core, AsyncVectorEnv)  # See `_check_for_reused_array`.
        self._may_owe_gaps = isinstance(core, AsyncVectorEnv) and not core.shared_memory  # See `_PENDING_AUTORESETS`.
        self._scorer = _scoring_wrapper(layers[:-1])
        self._needs_no_stand_in = self._scorer is None and not isinstance(core, SyncVectorEnv)

        self._score_key = self._key_of_inner_statistics()
        self._start = time.time()
        self._forget_episodes()

    def _key_of_inner_statistics(self) -> str | None:
        """Return the info key under which the single environments report their episodes, or None if they do not.

        Their statistics go before the adapter's, since they count whole games where losing a life ends an episode.
        """
        if self._single_envs_have("get_episode_rewards"):  # SB3's `Monitor`.
            return "episode"
        if self._single_envs_have("_stats_key"):  # Gymnasium's `RecordEpisodeStatistics`.
            return self.core.call("_stats_key")[0]
        return None

    def _forget_episodes(self) -> None:
        """Clear what is known of the episodes in progress."""
        self.gaps: np.ndarray | None = None
        self.waiting: np.ndarray | None = None
        self.latest: Observations | None = None  # The observations that the latest step returned.
        self._returns = np.zeros(self.num_envs)
        self._steps = 0  # Steps of the vector environment since `reset`.
        self._starts = [0] * self.num_envs  # The value of `_steps` at which each episode began.

    # ---- Resetting and stepping

    def reset(self) -> VecEnvObs:
        """Reset all environments. Gymnasium derives their seeds from the first, and gives all the same options."""
        observations, info = self._call_copying(
            self.vector.reset, seed=self._seeds[0], options=self._options[0] or None
        )
        self.reset_infos = self._split_info(info)
        self.current_infos = self.reset_infos
        self._reset_seeds()
        self._reset_options()
        self._forget_episodes()
        return map_observations(np.array, observations)

    def step_async(self, actions: np.ndarray) -> None:
        """Keep the actions for ``step_wait``."""
        self.actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        """Step all environments, and return copies of the results in SB3's form.

        A step in which no episode ends runs straight through this method, since more calls would slow it down.
        """
        step = self.vector.step(self.actions) if self._needs_no_stand_in else self._step_with_stand_ins()
        observations, rewards, terminated, truncated, info = step
        scored_rewards = rewards if self._scorer is None else self._scored
        self.scored_rewards = scored_rewards
        dones = np.logical_or(terminated, truncated)
        ended = dones.nonzero()[0].tolist()
        if ended and self.mode == SAME_STEP and not self._is_mode_certain and isinstance(info, dict):
            check_final_not_overwritten(observations, final_observation_in(info), "`final_obs`")

        # Copy the results, since the environment may reuse its arrays.
        is_array = type(observations) is np.ndarray
        observations = observations.copy() if is_array else map_observations(np.array, observations)
        infos = self._split_info(info) if info else [{} for _ in range(self.num_envs)]
        self.current_infos = infos.copy()

        # Work out which environments only reset in this step.
        self.gaps = self.waiting
        self.waiting = None
        if self._may_owe_gaps and self._steps == 0:
            self._find_autoresets_left_pending(dones, scored_rewards)
        if self.gaps is not None and not self._is_mode_certain:
            self._check_only_reset(self.gaps, rewards, dones)

        # Keep the episode statistics. The reward of an autoreset step is 0, but a wrapper may have shifted it.
        self._returns += scored_rewards if self.gaps is None else scored_rewards * ~self.gaps
        self._steps += 1
        if info:
            for index in np.flatnonzero(~dones).tolist():
                infos[index].pop("episode", None)  # It is an earlier episode's, left in a dict that is reused.
        for index in ended:
            if self.episode_end_hook is not None and self.mode != SAME_STEP:
                self.episode_end_hook(index)
            observation = select_rows(observations, index)
            observation = observation.copy() if is_array else quick_deepcopy(observation)
            infos[index] = self._final_info(index, infos[index], observation, is_truncated=not terminated[index])
        rewards = np.array(rewards, np.float32)

        # Start the next episodes, or note that the next step will.
        if ended:
            self.scored_rewards = np.array(scored_rewards)  # The reset may write into the environment's own array.
        if ended and self.mode == DISABLED:
            self._reset_ended(observations, dones)
        elif ended and self.mode == NEXT_STEP:
            if len(ended) == self.num_envs:
                observations = self._take_autoreset_step(dones)
            else:
                self.waiting = dones.copy()
        if self._may_owe_gaps:
            _PENDING_AUTORESETS[self.core] = self.waiting
        self.latest = observations
        return observations, rewards, dones, infos

    def _call_copying(self, method: Callable[..., Result], *args: object, **kwargs: object) -> Result:
        """Call the vector's ``step`` or ``reset``, with a ``_CopyingEnv`` around each part of a ``SyncVectorEnv``."""
        if not isinstance(self.core, SyncVectorEnv):
            return method(*args, **kwargs)
        envs = self.core.envs
        keeps_final_masks = self.keeps_final_masks and self.mode == SAME_STEP  # The other modes can be asked later.
        self.core.envs = [_CopyingEnv(env, keeps_final_masks) for env in envs]  # type: ignore[misc]
        try:
            return method(*args, **kwargs)
        finally:
            self.core.envs = envs

    def _step_with_stand_ins(self) -> VectorStep:
        """Step the vector environment. If it has a scoring wrapper, leave the rewards that reach it in ``_scored``."""
        if self._scorer is None:
            return self._call_copying(self.vector.step, self.actions)
        recorder = _RewardRecorder(self._scorer.env)
        self._scorer.env = recorder
        try:
            step = self._call_copying(self.vector.step, self.actions)
            self._scored = recorder.rewards
            return step
        finally:
            self._scorer.env = recorder.wrapped

    def _find_autoresets_left_pending(self, dones: np.ndarray, rewards: np.ndarray) -> None:
        """In the first step after ``reset``, mark the workers that spent it on an autoreset from before ``reset``."""
        pending = _PENDING_AUTORESETS.get(self.core)
        if pending is None:
            return
        only_reset = pending & ~dones & (rewards == 0)
        self.gaps = only_reset if only_reset.any() else None
        self._starts = only_reset.astype(int).tolist()  # Their episodes begin one step later.

    def _take_autoreset_step(self, dones: np.ndarray) -> Observations:
        """Take the next step at once, since all environments will only reset in it. Return the first observations."""
        observations, rewards, terminated, truncated, info = self._call_copying(self.vector.step, self.actions)
        self.current_infos = self._split_info(info) if info else ()
        self._check_only_reset(dones, rewards, np.logical_or(terminated, truncated))
        self._steps += 1
        return map_observations(np.array, observations)

    def _reset_ended(self, observations: Observations, dones: np.ndarray) -> None:
        """In the mode ``DISABLED``, reset the environments that are done, and write into their ``observations``."""
        after_reset, info = self._call_copying(self.vector.reset, options={"reset_mask": dones.copy()})
        self.current_infos = infos_after_resets(dones, self._split_info(info), self.current_infos)
        # A wrapper may transform the other environments' rows a second time, so they are neither checked nor used then.
        has_wrappers = self.vector is not self.core
        if not has_wrappers and not all(
            equal_parts(select_rows(after_reset, ~dones), select_rows(observations, ~dones))
        ):
            raise self._wrong_mode_error("its `reset` does not keep to `options['reset_mask']`")

        def write_first_observations(array: np.ndarray, reset_array: np.ndarray) -> None:
            array[dones] = reset_array[dones]

        map_observations(write_first_observations, observations, after_reset)

    def _final_info(self, index: int, info: Info, observation: Observations, is_truncated: bool) -> Info:
        """Return SB3's info for the step that ended an episode of environment ``index``, and restart its statistics.

        :param info: This environment's part of the step's info.
        :param observation: What the step returned for it. In the mode ``SAME_STEP``, that is from after the reset.
        """
        final = final_observation_in(info) if info else None
        if self.mode == SAME_STEP:
            if final is None:
                raise self._wrong_mode_error("an episode ended without its last observation in `info['final_obs']`")
            if self._may_overwrite_finals and any(equal_parts(final, observation)):
                self._check_for_reused_array()
            # The rest of `info` belongs to the next episode.
            final_mask = {masking.FINAL_KEY: info[masking.FINAL_KEY]} if masking.FINAL_KEY in info else {}
            info = final_mask | (info.get("final_info") or {})
            observation = quick_deepcopy(final)
        elif final is not None and not all(equal_parts(final, observation)):
            raise self._wrong_mode_error("it has reset in the step that ended an episode")
        elif is_truncated and self.keeps_final_masks:
            info[masking.FINAL_KEY] = self.env_method("action_masks")[index]
        info["terminal_observation"] = observation
        info["TimeLimit.truncated"] = is_truncated

        if self._score_key is None:
            length = self._steps - self._starts[index]
            info["episode"] = {"r": self._returns.item(index), "l": length, "t": time.time() - self._start}
        elif self._score_key in info:
            info["episode"] = info[self._score_key]
        self._returns[index] = 0
        self._starts[index] = self._steps + 1 if self.mode == NEXT_STEP else self._steps  # After the autoreset step.
        return info

    # ---- Checking that the environment does what it states

    def _wrong_mode_error(self, evidence: str) -> ValueError:
        """Make the error for an environment that does not follow its stated mode, as the clause ``evidence`` shows."""
        return ValueError(
            f"{type(self.core).__name__} states the autoreset mode {self.mode}, but {evidence}. Give it `metadata` "
            "of its own, with the `autoreset_mode` that it follows."
        )

    def _check_only_reset(self, is_autoreset: np.ndarray, rewards: np.ndarray, dones: np.ndarray) -> None:
        """Raise if an autoreset step ended an episode, or gave a reward that cannot have come from a wrapper."""
        has_wrappers = self.vector is not self.core
        if dones[is_autoreset].any() or (not has_wrappers and np.asarray(rewards)[is_autoreset].any()):
            raise self._wrong_mode_error(
                "the step after an episode's end, which should only reset, gave a reward or ended an episode"
            )

    def _check_for_reused_array(self) -> None:
        """Raise if the workers' resets overwrite each episode's last observation.

        This is called when a last observation equals the next episode's first, which may also be chance. The workers
        cannot be inspected, so one more environment is built and tried, at most once.
        """
        with closing(self.core.env_fns[0]()) as env:
            if autoreset.reset_overwrites_last_observation(env):
                raise ValueError(
                    f"{type(env.unwrapped).__name__} reuses one array for its observations, so an `AsyncVectorEnv` in "
                    "the autoreset mode `SAME_STEP` loses each episode's last. Return a copy, or use another mode."
                )
        self._may_overwrite_finals = False

    # ---- From Gymnasium's batches to SB3's lists

    def _split_info(self, info: Info | list[Info]) -> list[Info]:
        """Split Gymnasium's info into a new dict for each environment.

        In Gymnasium's dict, ``info["x"]`` has a value for each environment, and ``info["_x"]`` says which of the
        environments really gave one.
        """
        if not isinstance(info, dict):  # A wrapper such as `DictInfoToList` has split it already.
            return list(map(copy_info, info))
        infos: list[Info] = [{} for _ in range(self.num_envs)]
        for name, values in info.items():
            is_presence_mask = isinstance(name, str) and name.startswith("_") and name[1:] in info
            if is_presence_mask:
                continue
            if isinstance(values, np.ndarray):
                values = values.copy()
            values = self._split_info(values) if isinstance(values, dict) else self._one_per_env(values)
            is_present = info.get(f"_{name}", np.ones(self.num_envs))
            for index in np.flatnonzero(is_present):
                infos[index][name] = values[index]
        return infos

    def _one_per_env(self, value: Any) -> list[Any]:
        """List the entries of ``value`` if it has one for each environment. Otherwise repeat it for each."""
        is_sequence = isinstance(value, list | tuple | np.ndarray) and getattr(value, "shape", None) != ()
        if is_sequence and len(value) == self.num_envs:
            return list(value)
        return [value] * self.num_envs

    # ---- Attributes and methods of the environments

    def _layers(self) -> list[Any]:
        """List the vector environment's wrappers from the outside in, and then the vector environment itself."""
        return [layer for layer in layers_of(self.vector) if isinstance(layer, VectorEnv)]

    def _layer_with(self, name: str) -> Any:
        """Find the outermost vector layer that has this attribute. None means that the single environments have it."""
        for layer in self._layers():
            if hasattr(layer, name):
                return layer
        if not self._single_envs_have(name):
            raise AttributeError(f"{self.vector} has no attribute `{name}`")
        return None

    def _single_envs_have(self, name: str) -> bool:
        """Whether all single environments have an attribute. Ask this first: an error ends the workers' processes."""
        return hasattr(self.core, "call") and all(self.core.call("has_wrapper_attr", name))

    def has_attr(self, attr_name: str) -> bool:
        """Whether a vector layer, or else every single environment, has this attribute."""
        return any(hasattr(layer, attr_name) for layer in self._layers()) or self._single_envs_have(attr_name)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        """List an attribute's value for each environment in ``indices``."""
        layer = self._layer_with(attr_name)
        if layer is None:
            return self.env_method("get_wrapper_attr", attr_name, indices=indices)
        values = self._one_per_env(getattr(layer, attr_name))
        return [values[index] for index in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: object, indices: VecEnvIndices = None) -> None:
        """Set an attribute in all environments. ``indices`` must be None."""
        if indices is not None:
            raise ValueError("A Gymnasium vector environment sets an attribute in all its parts: leave out `indices`")
        if hasattr(self.core, "set_attr"):
            self.core.set_attr(attr_name, [value] * self.num_envs)
        else:
            setattr(self.core, attr_name, value)

    def env_method(self, method_name: str, *args: object, indices: VecEnvIndices = None, **kwargs: object) -> list[Any]:
        """Call a method in all environments. Unlike in SB3, ``indices`` only choose among the results."""
        # `layer` is the vector environment or vector wrapper that has the method. None means the single environments.
        # `get_wrapper_attr` always goes to those, because it asks about their own wrappers.
        layer = None if method_name == "get_wrapper_attr" else self._layer_with(method_name)
        if method_name == "action_masks":
            results = self._action_masks(layer)
        elif layer is None:
            results = list(self.core.call(method_name, *args, **kwargs))
        else:
            results = self._one_per_env(getattr(layer, method_name)(*args, **kwargs))
        return [results[index] for index in self._get_indices(indices)]

    def _action_masks(self, layer: Any) -> list[np.ndarray]:
        """List each environment's mask, from a vector ``layer``, or from the single environments if that is None."""
        if layer is not None:
            given = layer.action_masks()
        elif isinstance(self.core, SyncVectorEnv):
            given = list(map(copy_action_mask, self.core.envs))  # They may all write into one array.
        else:
            given = self.core.call("action_masks")

        sizes = branch_sizes(self.action_space)
        masks = masking.as_flat_masks(given, sizes)
        n_columns = sum(sizes)
        shape = (self.num_envs, n_columns)
        if masks.shape not in (shape, (self.num_envs * n_columns,)):
            raise ValueError(
                f"The mask from `action_masks()` has shape {masks.shape} where {shape} is needed: one flag for each "
                "action, for each environment"
            )
        masks = masks.reshape(shape)
        if self.waiting is not None:
            # An episode's last state may allow nothing. The action of an autoreset step is not used, so allow any.
            masks = masks | self.waiting[:, None]
        return list(masks)

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        """Report a ``Monitor``, whose statistics this adapter gives, and no other wrapper."""
        return [wrapper_class is Monitor for _ in self._get_indices(indices)]

    def get_images(self) -> Sequence[np.ndarray | None]:
        """Render each environment."""
        return self.vector.render()

    def close(self) -> None:
        """Close the vector environment."""
        self.vector.close()
