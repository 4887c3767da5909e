"""Turning any environment into an SB3 ``VecEnv`` whose results the caller can keep.

SB3's ``DummyVecEnv`` and ``SubprocVecEnv`` reset an environment as soon as its episode ends. That loses the last action
mask, and also the last observation if the environment resets into the same array. So ``as_vec_env`` changes their
class, in place, to a subclass that *reads the episode's end* before the reset. The user's own references to the
environment and its wrappers stay valid. A Gymnasium vector environment gets the adapter ``FromVectorEnv`` instead.
"""

import copyreg
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_ext.envs import masking
from sb3_ext.envs.action_structure import STRUCTURED_SPACES, action_at
from sb3_ext.envs.actions import branch_sizes
from sb3_ext.envs.any_env import check_is_env
from sb3_ext.envs.flattening import with_flat_observations
from sb3_ext.envs.gymnasium_vector import FromVectorEnv
from sb3_ext.envs.step_results import Info, copy_action_mask, copy_info, infos_after_resets, quick_deepcopy
from sb3_ext.utils import sb3_internals

Env = TypeVar("Env")
# The instance attributes that the subclasses below add to a vector environment of SB3's.
_ADDED_ATTRIBUTES = {"_scores", "current_infos", "keeps_final_masks"}
# The adapter of each Gymnasium vector environment, by the environment's `id`. Training and evaluation get the same
# adapter, so that training can tell when an evaluation has stepped its environment.
_ADAPTERS: WeakValueDictionary[int, FromVectorEnv] = WeakValueDictionary()


def make_if_id(env: Env | str) -> Env | gym.Env:
    """Make the environment if ``env`` is a Gymnasium id, and otherwise return ``env``.

    SB3 would make it with ``render_mode="rgb_array"``, which some environments refuse, and which slows others down.
    """
    return gym.make(env) if isinstance(env, str) else env


def observation_space_of(env: object) -> gym.Space | None:
    """Return the space of one observation, and not of a batch as a Gymnasium vector has it. None if there is none."""
    if not isinstance(env, VectorEnv):
        return getattr(env, "observation_space", None)
    check_is_env(env)
    return env.single_observation_space


def as_vec_env(env: Any, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
    """Wrap any environment as SB3 would, with flat observations, and make it read each episode's end before the reset.

    :param monitor_wrapper: Whether to give a single environment a ``Monitor``, if it has none.
    """
    if isinstance(env, VectorEnv):
        adapter = _ADAPTERS.get(id(env))
        if adapter is None:
            adapter = FromVectorEnv(with_flat_observations(env))
            _ADAPTERS[id(env)] = adapter
        env = adapter
    wrapped = sb3_internals.wrap_env(with_flat_observations(env), verbose, monitor_wrapper)
    core = wrapped.unwrapped
    core.__class__ = _class_that_reads_ends(type(core))
    return wrapped


@contextmanager
def borrowed(env: object) -> Iterator[None]:
    """Make the user's ``VecEnv`` read its episodes' ends during a ``with`` block, and then put it back as it was."""
    if not isinstance(env, VecEnv):
        yield
        return
    core = env.unwrapped
    original_class = type(core)
    new_attributes = _ADDED_ATTRIBUTES - vars(core).keys()
    core.__class__ = _class_that_reads_ends(original_class)
    try:
        yield
    finally:
        if type(core) is not original_class:
            core.__class__ = original_class
            for name in new_attributes:
                vars(core).pop(name, None)


def gives_copies(env: VecEnv) -> bool:
    """Whether it is certain that no later step or reset changes the arrays that ``env`` returns."""
    return type(env) in (InThisProcess, InOtherProcesses, FromVectorEnv)


@cache
def _class_that_reads_ends(env_class: type[VecEnv]) -> type[VecEnv]:
    """Return the subclass of ``env_class`` that reads episodes' ends, or ``env_class`` if there can be none."""
    if issubclass(env_class, _ReadsEnds):
        return env_class
    if env_class is DummyVecEnv:
        return InThisProcess
    if env_class is SubprocVecEnv:
        return InOtherProcesses
    if issubclass(env_class, DummyVecEnv):
        return _subclass_of_both(env_class, InThisProcess)
    if issubclass(env_class, SubprocVecEnv):
        # A subclass that steps in its own way expects the replies that SB3's messages get from the workers.
        sends_as_sb3 = env_class.step_async == SubprocVecEnv.step_async
        receives_as_sb3 = env_class.step_wait == SubprocVecEnv.step_wait
        if sends_as_sb3 and receives_as_sb3:
            return _subclass_of_both(env_class, InOtherProcesses)
    return env_class


def _subclass_of_both(users_class: type[VecEnv], built_in_class: type[VecEnv]) -> type[VecEnv]:
    """Make a class in which the user's methods come first, and their ``super()`` calls reach ``built_in_class``."""

    def reduce(self: VecEnv, protocol: int) -> Any:
        """Pickle an instance under the user's class, since pickle cannot look up the new class by its name."""
        recipe: Any = users_class.__reduce_ex__(self, max(protocol, 2))
        constructor, _arguments, *state = recipe
        if constructor is copyreg.__newobj__:  # type: ignore[attr-defined]
            return _new_reading_ends, (users_class,), *state
        return recipe  # The user's class has its own way to be pickled.

    return type(users_class.__name__, (users_class, built_in_class), {"__reduce_ex__": reduce})


def _new_reading_ends(users_class: type[VecEnv]) -> VecEnv:
    """Make the blank instance that unpickling fills. Pickles hold this function's name."""
    return object.__new__(_class_that_reads_ends(users_class))


class _ReadsEnds:
    """What the two subclasses below share. No constructor runs when a class is swapped, so all have defaults."""

    # Whether to put what `action_masks()` gives at a time limit into the info, under `masking.FINAL_KEY`.
    keeps_final_masks = False
    # Called with the index of an environment whose episode has ended, before the environment is reset.
    episode_end_hook: Callable[[int], None] | None = None
    # The `repr` of the latest `info["episode"]` of each environment.
    _scores: Mapping[int, str] = {}

    def _action_of_each(self: Any, actions: Any) -> Any:
        """Turn a batch of ``Dict`` or ``Tuple`` actions into a list of them. SB3 takes only that, or an array."""
        if isinstance(self.action_space, STRUCTURED_SPACES) and isinstance(actions, Mapping | tuple):
            return [action_at(actions, index) for index in range(self.num_envs)]
        return actions

    def _drop_stale_score(self, index: int, info: Info, done: bool) -> None:
        """Remove ``info["episode"]`` if it only repeats an earlier episode's.

        A ``Monitor`` writes that entry into the environment's own dict, so it stays if the environment reuses the dict.
        """
        score = repr(info["episode"])
        if score in self._scores.values() and not done:
            del info["episode"]
        else:
            self._scores = {**self._scores, index: score}  # A new dict, since the default belongs to the class.


class InThisProcess(DummyVecEnv, _ReadsEnds):
    """A ``DummyVecEnv`` that reads each episode's end before the reset."""

    def reset(self) -> VecEnvObs:
        """Reset all environments."""
        self.buf_dones[:] = True  # So that `current_infos` gives the infos of this reset.
        return super().reset()

    @property
    def current_infos(self) -> list[Info]:
        """The info that came with each environment's present observation."""
        return infos_after_resets(self.buf_dones, self.reset_infos, self.buf_infos)

    def step_wait(self) -> VecEnvStepReturn:
        """Step each environment as SB3 does, but copy the results before any reset, and without ``deepcopy``."""
        # SB3 keeps observations under the key None, unless they are dicts. Writing there directly is quicker.
        observation_array = self.buf_obs.get(None)  # type: ignore[call-overload]
        infos = self.buf_infos
        actions = self.actions
        if type(actions) is not np.ndarray:
            actions = self._action_of_each(actions)
        for index, env in enumerate(self.envs):
            observation, reward, terminated, truncated, info = env.step(actions[index])
            done = terminated or truncated
            self.buf_rews[index] = reward
            self.buf_dones[index] = done
            info = copy_info(info) if info else {}
            infos[index] = info
            if "episode" in info:
                self._drop_stale_score(index, info, done)
            info["TimeLimit.truncated"] = truncated and not terminated

            if done:
                info["terminal_observation"] = quick_deepcopy(observation)
                if self.keeps_final_masks and not terminated:
                    info[masking.FINAL_KEY] = copy_action_mask(env)
                if self.episode_end_hook is not None:
                    self.episode_end_hook(index)
                observation, self.reset_infos[index] = env.reset()

            if observation_array is None:
                self._save_obs(index, observation)
            else:
                observation_array[index] = observation
        observations = self._obs_from_buf() if observation_array is None else observation_array.copy()
        return observations, self.buf_rews.copy(), self.buf_dones.copy(), infos.copy()


class InOtherProcesses(SubprocVecEnv, _ReadsEnds):
    """A ``SubprocVecEnv`` that reads each episode's end before the reset.

    SB3's workers reset at once when they get the command "step". So this class calls the environments' ``step`` and
    ``reset`` through the command "env_method", which works with workers that are running already.
    """

    current_infos: Sequence[Info] = ()  # The info that came with each environment's present observation.

    def reset(self) -> VecEnvObs:
        """Reset all environments."""
        observations = super().reset()
        self.current_infos = self.reset_infos
        return observations

    def step_async(self, actions: np.ndarray) -> None:
        """Send each worker its action."""
        for remote, action in zip(self.remotes, self._action_of_each(actions), strict=True):
            remote.send(("env_method", ("step", (action,), {})))
        self.waiting = True

    def step_wait(self) -> VecEnvStepReturn:
        """Collect the workers' results, and then reset the environments whose episodes have ended."""
        results = [remote.recv() for remote in self.remotes]
        self.waiting = False
        observations, rewards, terminated, truncated, infos = map(list, zip(*results, strict=True))
        dones = np.logical_or(terminated, truncated)
        for index, info in enumerate(infos):
            if "episode" in info:
                self._drop_stale_score(index, info, dones[index])
            info["TimeLimit.truncated"] = truncated[index] and not terminated[index]
            if self.keeps_final_masks and info["TimeLimit.truncated"]:
                (mask,) = self.env_method("action_masks", indices=index)
                info[masking.FINAL_KEY] = masking.as_flat_masks(mask, branch_sizes(self.action_space))

        reset_infos = list(self.reset_infos)
        ended = dones.nonzero()[0].tolist()
        if ended:
            if self.episode_end_hook is not None:
                for index in ended:
                    self.episode_end_hook(index)
            resets = self.env_method("reset", indices=ended)
            for index, (first_observation, reset_info) in zip(ended, resets, strict=True):
                infos[index]["terminal_observation"] = observations[index]
                observations[index] = first_observation
                reset_infos[index] = reset_info
        self.reset_infos = reset_infos
        self.current_infos = infos_after_resets(dones, reset_infos, infos)
        return sb3_internals.stack_observations(observations, self.observation_space), np.stack(rewards), dones, infos
