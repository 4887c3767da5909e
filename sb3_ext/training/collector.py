"""Stepping the environments, so that what is learnt from is what happened in them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from operator import is_
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_ext.envs import masking
from sb3_ext.envs.gymnasium_vector import FromVectorEnv
from sb3_ext.envs.layers import layers_of
from sb3_ext.envs.observations import all_finite, count, map_observations, take
from sb3_ext.envs.step_results import check_apart
from sb3_ext.envs.vec_envs import gives_copies
from sb3_ext.normalization import vec_normalize
from sb3_ext.replay.batch import Transition
from sb3_ext.settings import Settings
from sb3_ext.utils.callback_tree import callbacks_in
from sb3_ext.utils.patching import Proxy
from sb3_ext.utils.stateful import Stateful
from sb3_ext.utils.type_aliases import Infos, Observations, State

_FINAL = "terminal_observation"
# SB3's vector environments, and two common wrappers, put a new object under one of these names at any step or reset.
_REPLACED_IN_VEC_ENVS = ("actions", "reset_infos", "_options")
_REPLACED_IN_WRAPPERS = ("_elapsed_steps", "total_steps")


@dataclass(slots=True)
class Outcome:
    """What a step of the environments gave, as the policy and callbacks see it."""

    observations: Observations  # Where an episode has ended, the next one's first.
    rewards: np.ndarray
    dones: np.ndarray
    infos: Infos
    ended: list[int]  # Where `dones` is true.


class _Raw(NamedTuple):
    """A step as ``VecNormalize`` received it."""

    observations: Observations
    rewards: np.ndarray
    finals: list[Observations | None]
    dones: np.ndarray


class _KeepFinals(Proxy):
    """Stands under ``VecNormalize`` for one step. It clips and rounds final observations, and keeps no originals."""

    def step_wait(self) -> tuple:
        result = self.wrapped.step_wait()
        result = result if gives_copies(self.wrapped) else _kept(result)
        self.finals = [info.get(_FINAL) for info in result[3]]
        return result


class Collector(Stateful):
    """Refuses what is not finite, reads action masks, and notices when something else has used the environments."""

    def __init__(self, settings: Settings):
        self.settings = settings
        self.env: VecEnv | None = None
        self.masks: np.ndarray | None = None
        self.gaps: np.ndarray | None = None  # The environments that spent the latest step on a reset, if any.
        self.adapter: FromVectorEnv | None = None
        self._transition_masks = np.zeros(0, bool)
        self._reader: masking.Reader
        self._raw: _Raw | None = None
        self._evaluation_envs: list[VecEnv] = []
        self._watched: list[Any] = [(), ()]  # Objects' attributes, and a name in each.
        self._position: list[object] = []
        self._noted_at = -1

    def __getstate__(self) -> dict[str, object]:
        return {**vars(Collector(self.settings)), "masks": self.masks, "_transition_masks": self._transition_masks}

    def get_state(self) -> State:
        return {} if self.masks is None else {"masks": self.masks}

    def set_state(self, state: State) -> None:
        self.masks = state.get("masks")

    def join(
        self, env: VecEnv, observations: Observations | None, num_timesteps: int, callback: BaseCallback | None = None
    ) -> None:
        """Go on with these environments from where they stand."""
        if callback is not None:
            offered = [getattr(each, "eval_env", None) for each in callbacks_in(callback)]
            self._evaluation_envs = [each for each in offered if isinstance(each, VecEnv)]
        if self.settings.use_masking:
            reader = self._reader = masking.Reader(env)
            masking.keep_final_masks(reader)
            if reader.is_offered() or self.masks is None:
                self.masks = reader.read(observations, num_timesteps)
            else:  # A loaded model goes on in mid-episode, and the last `info` is gone.
                self.masks = masking.as_masks(self.masks, env.num_envs, reader.actions, "The saved mask")
        else:
            self.masks = None
        self.adapter = env.unwrapped if isinstance(env.unwrapped, FromVectorEnv) else None
        layers = [layer for layer in layers_of(env) if isinstance(layer, gym.Env)]
        cores = {id(layer.unwrapped) for layer in layers}
        rivals = [other for other in self._evaluation_envs if any(id(layer) in cores for layer in layers_of(other))]
        holders = [vector.unwrapped for vector in (env, *rivals)]
        watched = [(vars(holder), name) for holder in holders for name in _REPLACED_IN_VEC_ENVS]
        wrappers = [layer for layer in layers if isinstance(layer, gym.Wrapper)]
        watched += [(vars(layer), name) for layer in wrappers for name in _REPLACED_IN_WRAPPERS if name in vars(layer)]
        self._watched = list(zip(*watched, strict=True))
        self.env, self._noted_at = env, -1
        self.note_position(num_timesteps)

    def note_position(self, num_timesteps: int) -> None:
        """The first note at a step count stands."""
        if num_timesteps != self._noted_at:
            self._position, self._noted_at = list(map(dict.get, *self._watched)), num_timesteps

    def was_moved(self, env: VecEnv | None, num_timesteps: int) -> bool:
        """Whether something else has stepped or reset the environments since the note, as an evaluation does."""
        is_noted = env is self.env and num_timesteps == self._noted_at
        return is_noted and not all(map(is_, self._position, map(dict.get, *self._watched)))

    @contextmanager
    def resetting(self, normalizer: VecNormalize | None) -> Iterator[None]:
        """A reset that fails in here leaves no trace in the statistics."""
        self.env, self.masks, statistics = None, None, vec_normalize.checkpoint(normalizer)
        try:
            yield
        except BaseException:
            vec_normalize.roll_back(statistics)
            raise

    def step(self, env: Any, normalizer: VecNormalize | None, actions: np.ndarray, num_timesteps: int) -> Outcome:
        """``env.step``, which is step number ``num_timesteps``. One that fails leaves no trace in the statistics."""
        statistics = [] if normalizer is None else vec_normalize.checkpoint(normalizer)
        try:
            if normalizer is None:
                results = env.step(actions)
                observations, rewards, dones, infos = results if gives_copies(env) else _kept(results)
                ended = dones.nonzero()[0].tolist()
                is_finite = all_finite(observations) and all_finite(rewards)
                if ended and is_finite and not self._stands_at_ends():
                    is_finite = all(_is_finite(infos[index].get(_FINAL)) for index in ended)
                if not is_finite:
                    check_finite(num_timesteps, observations, rewards, [info.get(_FINAL) for info in infos])
            else:
                normalizer.venv = keeper = _KeepFinals(normalizer.venv)  # type: ignore[assignment]
                try:
                    results = env.step(actions)
                finally:
                    normalizer.venv = keeper.wrapped
                observations, rewards, dones, infos = results if env is normalizer else _kept(results)
                ended = dones.nonzero()[0].tolist()
                raw = self._raw = _Raw(normalizer.get_original_obs(), normalizer.old_reward, keeper.finals, dones)
                if ended or not (all_finite(raw.observations) and all_finite(raw.rewards)):
                    check_finite(num_timesteps, *raw[:3])
            if self.masks is not None:
                reader = self._reader if env is self.env else masking.Reader(env)
                before, self.masks = self.masks, reader.read(observations, num_timesteps)
                self._transition_masks = reader.of_transitions(before, self.masks, dones, infos)
        except BaseException:
            vec_normalize.roll_back(statistics)
            raise
        self.gaps = self.adapter.gaps if self.adapter is not None and env is self.env else None
        return Outcome(observations, rewards, dones, infos, ended)

    def _stands_at_ends(self) -> bool:
        """An environment whose next step is a gap has given its final observation as the current one."""
        return self.adapter is not None and self.adapter.waiting is not None

    def transition(
        self, before: Observations, actions: np.ndarray, outcome: Outcome, normalizer: VecNormalize | None
    ) -> tuple[Transition, Observations]:
        """A step as the buffer takes it, and where the environments now stand. Both are before ``VecNormalize``."""
        after, rewards, infos = outcome.observations, outcome.rewards, outcome.infos
        raw = (
            self._raw if self._raw is not None and self._raw.dones is outcome.dones else None
        )  # Or a subclass stepped.
        if normalizer is not None:
            rewards = normalizer.get_original_reward() if raw is None else raw.rewards
            after = vec_normalize.raw_observations(normalizer, after, None if raw is None else raw.observations)
        ends = after
        for index in () if not outcome.ended or (normalizer is None and self._stands_at_ends()) else outcome.ended:
            if (final := infos[index].get(_FINAL)) is not None:
                if normalizer is not None:
                    original = normalizer.unnormalize_obs(final) if raw is None else raw.finals[index]
                    final = vec_normalize.raw_observations(normalizer, final, original)
                ends = map_observations(np.array, ends) if ends is after else ends
                map_observations(lambda array, value, row=index: array.__setitem__(row, value), ends, final)
        if self.masks is not None:
            pairs = zip(infos, self._transition_masks, strict=True)
            infos = [{**info, "transition_masks": masks} for info, masks in pairs]
        return Transition(before, ends, actions, rewards, outcome.dones, infos), after


def _kept(results: Any) -> tuple[Observations, np.ndarray, np.ndarray, Infos]:
    """A step's results in arrays of their own. ``VecFrameStack``, for one, hands out an array that a reset wipes."""
    observations, rewards, dones, infos = results
    for index in dones.nonzero()[0].tolist():
        check_apart(observations, infos[index].get(_FINAL), f"`{_FINAL}`")
    return map_observations(np.array, observations), rewards.copy(), dones.copy(), infos


def _is_finite(value: object) -> bool:
    return value is None or all_finite(value if type(value) is np.ndarray else map_observations(np.asarray, value))


def check_finite(
    step: int, observations: Observations, rewards: Iterable[float] = (), finals: Iterable[object] = ()
) -> None:
    """Name the environment and the value if a step's or a reset's results hold a NaN or an infinity."""
    rows = range(count(observations))
    found: dict[str, Iterable[object]] = {
        "reward": rewards,
        "observation": [take(observations, row) for row in rows],
        "final observation": finals,
    }
    for name, values in found.items():
        for index, value in enumerate(values):
            if not _is_finite(value):
                raise ValueError(
                    f"Environment {index} gave a NaN or infinite {name} at step {step}. Nothing of that step was "
                    "stored, and the model can still be saved."
                )
