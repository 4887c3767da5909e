"""Any environment as SB3's ``VecEnv``, Gymnasium's vector ones too. What a step gives is the caller's to keep."""

import copyreg
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any
from weakref import WeakValueDictionary

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_ext.envs import masking
from sb3_ext.envs.actions import branch_sizes
from sb3_ext.envs.any_env import check_is_env
from sb3_ext.envs.flattening import flattened
from sb3_ext.envs.gymnasium_vector import FromVectorEnv, Value
from sb3_ext.envs.step_results import Info, copied, copied_info, current, mask_of
from sb3_ext.utils import sb3_internals

# What the classes below add to a vector environment of SB3's.
_OUR_ATTRIBUTES = {"_scores", "current_infos", "keeps_final_masks"}
# One adapter for each environment, so that training knows when an evaluation has moved it.
_ADAPTERS: WeakValueDictionary[int, "FromVectorEnv"] = WeakValueDictionary()


def made(env: Value | str) -> Value | gym.Env:
    """SB3 would ask an id for ``render_mode="rgb_array"``, which some environments refuse and others pay for."""
    return gym.make(env) if isinstance(env, str) else env


def observation_space_of(env: object) -> gym.Space | None:
    """For one environment, also of a Gymnasium vector."""
    if not isinstance(env, VectorEnv):
        return getattr(env, "observation_space", None)
    check_is_env(env)
    return env.single_observation_space


def as_vec_env(env: Any, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
    """SB3's own vector environments are changed in place, so that they read an episode's end before they reset."""
    if isinstance(env, VectorEnv):
        env = _ADAPTERS.get(id(env)) or _ADAPTERS.setdefault(id(env), FromVectorEnv(flattened(env)))
    wrapped = sb3_internals.wrap_env(flattened(env), verbose, monitor_wrapper)
    wrapped.unwrapped.__class__ = _reading_ends(type(wrapped.unwrapped))
    return wrapped


@contextmanager
def borrowed(env: object) -> Iterator[None]:
    """Let a ``VecEnv`` of the user's read its episodes' ends as after ``as_vec_env``, and then be as it was."""
    if not isinstance(env, VecEnv):
        yield
        return
    core = env.unwrapped
    own_class = type(core)
    added = _OUR_ATTRIBUTES - vars(core).keys()
    core.__class__ = _reading_ends(own_class)
    try:
        yield
    finally:
        if type(core) is not own_class:
            core.__class__ = own_class
            for name in added:
                vars(core).pop(name, None)


@cache
def _reading_ends(kind: type[VecEnv]) -> type[VecEnv]:
    """The class with our steps where SB3's were, also under a subclass that calls them."""
    if issubclass(kind, _ReadsEnds):
        return kind
    if issubclass(kind, DummyVecEnv):
        return InThisProcess if kind is DummyVecEnv else _combined(kind, InThisProcess)
    if not issubclass(kind, SubprocVecEnv):
        return kind
    # A subclass with steps of its own expects the answers that SB3's get from the workers.
    if (kind.step_async, kind.step_wait) == (SubprocVecEnv.step_async, SubprocVecEnv.step_wait):
        return InOtherProcesses if kind is SubprocVecEnv else _combined(kind, InOtherProcesses)
    return kind


def _combined(users_class: type[VecEnv], ours: type[VecEnv]) -> type[VecEnv]:
    """A subclass of both. Pickle cannot look it up by name, so its instances are pickled under the user's class."""

    def reduce(self: VecEnv, protocol: int) -> Any:
        recipe: Any = users_class.__reduce_ex__(self, max(protocol, 2))
        make, _, *state = recipe
        if make is copyreg.__newobj__:  # type: ignore[attr-defined]
            return _new_reading_ends, (users_class,), *state
        return recipe

    return type(users_class.__name__, (users_class, ours), {"__reduce_ex__": reduce})


def _new_reading_ends(users_class: type[VecEnv]) -> VecEnv:
    return object.__new__(_reading_ends(users_class))


def gives_copies(env: VecEnv) -> bool:
    """Whether no later step or reset can change the arrays that this one hands out."""
    return type(env) in (InThisProcess, InOtherProcesses, FromVectorEnv)


class _ReadsEnds:
    """SB3 keeps the last observation of an episode without a copy, and an environment may reset into that array."""

    keeps_final_masks = False
    episode_end_hook: Callable[[int], None] | None = None  # Called with the index of an environment that is done.
    _scores: Mapping[int, str] = {}  # Each environment's latest.

    def _drop_old_score(self, index: int, info: Info, done: bool) -> None:
        """A ``Monitor`` writes into the environment's dict, so one that is used again keeps the last episode's."""
        if (score := repr(info["episode"])) in self._scores.values() and not done:
            del info["episode"]
        else:
            self._scores = {**self._scores, index: score}


class InThisProcess(DummyVecEnv, _ReadsEnds):
    def reset(self) -> VecEnvObs:
        self.buf_dones[:] = True
        return super().reset()

    @property
    def current_infos(self) -> list[Info]:
        """Those that came with the observations at which the environments stand."""
        return current(self.buf_dones, self.reset_infos, self.buf_infos)

    def step_wait(self) -> VecEnvStepReturn:
        rows, infos = self.buf_obs.get(None), self.buf_infos  # type: ignore[call-overload]
        for index, env in enumerate(self.envs):
            observation, self.buf_rews[index], terminated, truncated, info = env.step(self.actions[index])
            self.buf_dones[index] = done = terminated or truncated
            infos[index] = info = copied_info(info) if info else {}
            if "episode" in info:
                self._drop_old_score(index, info, done)
            info["TimeLimit.truncated"] = truncated and not terminated
            if done:
                info["terminal_observation"] = copied(observation)
                if self.keeps_final_masks and not terminated:
                    info[masking.FINAL_KEY] = mask_of(env)
                if self.episode_end_hook is not None:
                    self.episode_end_hook(index)
                observation, self.reset_infos[index] = env.reset()
            if rows is None:
                self._save_obs(index, observation)
            else:
                rows[index] = observation
        observations = self._obs_from_buf() if rows is None else rows.copy()
        return observations, self.buf_rews.copy(), self.buf_dones.copy(), infos.copy()


class InOtherProcesses(SubprocVecEnv, _ReadsEnds):
    """Asks the workers for ``step`` and ``reset`` as for any other method, since their own step resets at once."""

    current_infos: Sequence[Info] = ()

    def reset(self) -> VecEnvObs:
        observations = super().reset()
        self.current_infos = self.reset_infos
        return observations

    def step_async(self, actions: np.ndarray) -> None:
        for remote, action in zip(self.remotes, actions, strict=True):
            remote.send(("env_method", ("step", (action,), {})))
        self.waiting = True

    def step_wait(self) -> VecEnvStepReturn:
        results = [remote.recv() for remote in self.remotes]
        self.waiting = False
        observations, rewards, terminated, truncated, infos = map(list, zip(*results, strict=True))
        dones, reset_infos = np.logical_or(terminated, truncated), list(self.reset_infos)
        for index, info in enumerate(infos):
            if "episode" in info:
                self._drop_old_score(index, info, dones[index])
            info["TimeLimit.truncated"] = truncated[index] and not terminated[index]
            if self.keeps_final_masks and info["TimeLimit.truncated"]:
                (mask,) = self.env_method("action_masks", indices=index)
                info[masking.FINAL_KEY] = masking.joined(mask, branch_sizes(self.action_space))
        if ended := dones.nonzero()[0].tolist():
            if self.episode_end_hook is not None:
                for index in ended:
                    self.episode_end_hook(index)
            for index, first in zip(ended, self.env_method("reset", indices=ended), strict=True):
                infos[index]["terminal_observation"] = observations[index]
                observations[index], reset_infos[index] = first
        self.reset_infos, self.current_infos = reset_infos, current(dones, reset_infos, infos)
        return sb3_internals.stack_observations(observations, self.observation_space), np.stack(rewards), dones, infos
