"""Stepping the environments, so that the stored transitions are exactly what happened in them.

Besides calling ``env.step``, the collector:

- refuses observations and rewards that are not finite, before they reach a buffer or the normalisation statistics;
- reads the action masks;
- recovers each transition as it was before ``VecNormalize``, with the true last observation of an episode;
- notices when something else, such as an evaluation callback, has stepped or reset the environments.
"""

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
from sb3_ext.envs.observations import all_finite, count_rows, map_observations, select_rows
from sb3_ext.envs.step_results import check_final_not_overwritten
from sb3_ext.envs.vec_envs import gives_copies
from sb3_ext.normalization import vec_normalize
from sb3_ext.replay.batch import Transition
from sb3_ext.settings import Settings
from sb3_ext.utils.callback_tree import callbacks_in
from sb3_ext.utils.patching import Proxy
from sb3_ext.utils.stateful import Stateful
from sb3_ext.utils.type_aliases import Infos, Observations, State

# The key in `info` under which SB3 puts an episode's last observation.
_FINAL_KEY = "terminal_observation"
# At any step or reset, SB3's vector environments put a new object under one of these attribute names.
_REPLACED_IN_VEC_ENVS = ("actions", "reset_infos", "_options")
# So do the wrappers `TimeLimit` and `Monitor`, under these.
_REPLACED_IN_WRAPPERS = ("_elapsed_steps", "total_steps")

_StepResults = tuple[Observations, np.ndarray, np.ndarray, Infos]


@dataclass(slots=True)
class Outcome:
    """The results of one vector step, as the policy and callbacks see them."""

    observations: Observations  # Where an episode has ended, the first of the next episode.
    rewards: np.ndarray
    dones: np.ndarray
    infos: Infos
    ended: list[int]  # The indices at which `dones` is true.


class _RawStep(NamedTuple):
    """The results of one vector step, as ``VecNormalize`` received them."""

    observations: Observations
    rewards: np.ndarray
    finals: list[Observations | None]  # For each environment, the last observation if its episode has ended.
    dones: np.ndarray  # The same array as the `Outcome`'s, which shows that the two belong together.


class _KeepFinals(Proxy):
    """Stands under ``VecNormalize`` for one step, to keep the final observations that it overwrites.

    Unnormalising them afterwards would not do, because ``VecNormalize`` clips and rounds them.
    """

    def step_wait(self) -> _StepResults:
        results = self.wrapped.step_wait()
        if not gives_copies(self.wrapped):
            results = _copy_results(results)
        _, _, _, infos = results
        self.finals = [info.get(_FINAL_KEY) for info in infos]
        return results


class Collector(Stateful):
    """Steps a trainer's environments, and turns the results into transitions."""

    def __init__(self, settings: Settings):
        self.settings = settings
        self.env: VecEnv | None = None  # The environment that was last joined.
        self.adapter: FromVectorEnv | None = None  # Its core, if that adapts a Gymnasium vector environment.
        # `(n_envs,)`, true where the latest step was an autoreset step; or None if it was for no environment.
        self.autoresets: np.ndarray | None = None
        self._raw_step: _RawStep | None = None  # The latest step, if there is a `VecNormalize`.

        # With `use_masking`: the allowed actions now, and those before and after the latest step.
        self.masks: np.ndarray | None = None
        self.reads_final_masks = True  # Whether the masks after a step are needed even where it ended an episode.
        self._transition_masks = np.zeros(0, bool)
        self._mask_reader: masking.MaskReader

        # For `was_moved`. Each watched attribute is an object's `vars`, and a name at the same index.
        self._evaluation_envs: list[VecEnv] = []
        self._watched_vars: list[dict[str, Any]] = []
        self._watched_names: list[str] = []
        self._noted_values: list[object] = []
        self._noted_at = -1  # The `num_timesteps` at which those values were noted.

    def __getstate__(self) -> dict[str, object]:
        """Keep only the masks in a copy or a pickle. The rest refers to live environments, and ``join`` renews it."""
        state = vars(Collector(self.settings))
        return {
            **state,
            "masks": self.masks,
            "reads_final_masks": self.reads_final_masks,
            "_transition_masks": self._transition_masks,
        }

    def get_state(self) -> State:
        """Return the current masks, since an environment that gives them in ``info`` cannot be asked again."""
        return {} if self.masks is None else {"masks": self.masks}

    def set_state(self, state: State) -> None:
        """Restore the current masks."""
        self.masks = state.get("masks")

    def join(
        self, env: VecEnv, observations: Observations | None, num_timesteps: int, callback: BaseCallback | None = None
    ) -> None:
        """Start to collect from ``env``, whose current ``observations`` are given, without a reset.

        :param callback: The run's callback. Its evaluation environments are watched, if they share a part of ``env``.
        """
        if callback is not None:
            candidates = [getattr(each, "eval_env", None) for each in callbacks_in(callback)]
            self._evaluation_envs = [candidate for candidate in candidates if isinstance(candidate, VecEnv)]
        if self.settings.use_masking:
            self._start_reading_masks(env, observations, num_timesteps)
        else:
            self.masks = None
        self.adapter = env.unwrapped if isinstance(env.unwrapped, FromVectorEnv) else None
        self._choose_watched_attributes(env)
        self.env = env
        self._noted_at = -1
        self.note_position(num_timesteps)

    def _start_reading_masks(self, env: VecEnv, observations: Observations | None, num_timesteps: int) -> None:
        reader = masking.MaskReader(env)
        self._mask_reader = reader
        if self.reads_final_masks:
            masking.keep_final_masks(reader)
        if reader.is_offered() or self.masks is None:
            self.masks = reader.read(observations, num_timesteps)
        else:  # A loaded model goes on in mid-episode, and the last `info` is gone.
            self.masks = masking.as_masks(self.masks, env.num_envs, reader.actions, "The saved mask")

    # ---- Noticing that something else has used the environments

    def _choose_watched_attributes(self, env: VecEnv) -> None:
        """Find attributes that get a new object whenever one of the environments in ``env`` is stepped or reset."""
        single_envs = [layer for layer in layers_of(env) if isinstance(layer, gym.Env)]
        core_ids = {id(single_env.unwrapped) for single_env in single_envs}
        # An evaluation may step the same environments through another vector environment.
        sharing = [other for other in self._evaluation_envs if any(id(layer) in core_ids for layer in layers_of(other))]

        watched = [(vars(each.unwrapped), name) for each in (env, *sharing) for name in _REPLACED_IN_VEC_ENVS]
        for layer in single_envs:
            if isinstance(layer, gym.Wrapper):
                watched += [(vars(layer), name) for name in _REPLACED_IN_WRAPPERS if name in vars(layer)]
        self._watched_vars = [attributes for attributes, _ in watched]
        self._watched_names = [name for _, name in watched]

    def note_position(self, num_timesteps: int) -> None:
        """Note the environments' state once per step, to detect later whether something else has stepped them."""
        if num_timesteps != self._noted_at:
            self._noted_values = list(map(dict.get, self._watched_vars, self._watched_names))
            self._noted_at = num_timesteps

    def was_moved(self, env: VecEnv | None, num_timesteps: int) -> bool:
        """Return whether something else has stepped or reset ``env`` since ``note_position`` at this step."""
        if env is not self.env or num_timesteps != self._noted_at:
            return False
        current_values = map(dict.get, self._watched_vars, self._watched_names)
        return not all(map(is_, self._noted_values, current_values))

    # ---- Resetting and stepping

    @contextmanager
    def resetting(self, normalizer: VecNormalize | None) -> Iterator[None]:
        """Enclose a reset, after which ``join`` is due. If it fails, put the normalisation statistics back."""
        statistics = vec_normalize.checkpoint(normalizer)
        self.env = None
        self.masks = None
        try:
            yield
        except BaseException:
            vec_normalize.roll_back(statistics)
            raise

    def step(self, env: Any, normalizer: VecNormalize | None, actions: np.ndarray, num_timesteps: int) -> Outcome:
        """Call ``env.step``, check its results and read the masks. If that fails, put the statistics back.

        :param normalizer: The ``VecNormalize`` among the wrappers of ``env``, if there is one.
        :param num_timesteps: The count of steps including this one, for error messages.
        """
        # This runs at every step, so its two cases are written out here and cost no call.
        statistics = [] if normalizer is None else vec_normalize.checkpoint(normalizer)
        try:
            if normalizer is None:
                results = env.step(actions)
                observations, rewards, dones, infos = results if gives_copies(env) else _copy_results(results)
                ended = dones.nonzero()[0].tolist()
                is_finite = all_finite(observations) and all_finite(rewards)
                if ended and is_finite and not self._observations_are_final():
                    is_finite = all(_is_finite(infos[index].get(_FINAL_KEY)) for index in ended)
                if not is_finite:  # Only now take the time to find the culprit.
                    check_finite(num_timesteps, observations, rewards, [info.get(_FINAL_KEY) for info in infos])
            else:
                keeper = _KeepFinals(normalizer.venv)
                normalizer.venv = keeper  # type: ignore[assignment]
                try:
                    results = env.step(actions)
                finally:
                    normalizer.venv = keeper.wrapped
                observations, rewards, dones, infos = results if env is normalizer else _copy_results(results)
                ended = dones.nonzero()[0].tolist()
                # Check the raw values, since clipping turns an infinite one into a finite one.
                raw = _RawStep(normalizer.get_original_obs(), normalizer.old_reward, keeper.finals, dones)
                self._raw_step = raw
                if ended or not (all_finite(raw.observations) and all_finite(raw.rewards)):
                    check_finite(num_timesteps, raw.observations, raw.rewards, raw.finals)

            if self.masks is not None:
                reader = self._mask_reader if env is self.env else masking.MaskReader(env)
                masks_before = self.masks
                self.masks = reader.read(observations, num_timesteps)
                if self.reads_final_masks:
                    self._transition_masks = reader.of_transitions(masks_before, self.masks, dones, infos)
        except BaseException:
            vec_normalize.roll_back(statistics)
            raise
        self.autoresets = self.adapter.gaps if self.adapter is not None and env is self.env else None
        return Outcome(observations, rewards, dones, infos, ended)

    def _observations_are_final(self) -> bool:
        """Return whether ended episodes still show their last observation, because an autoreset step comes next."""
        return self.adapter is not None and self.adapter.waiting is not None

    def transition(
        self, before: Observations, actions: np.ndarray, outcome: Outcome, normalizer: VecNormalize | None
    ) -> tuple[Transition, Observations]:
        """Turn a step into what the replay buffer takes, with all values as they were before ``VecNormalize``.

        :param before: The raw observations on which ``actions`` were chosen.
        :return: The transition, and the raw current observations. The latter differ from the transition's next
            observations where an episode has ended and a new one has begun.
        """
        after = outcome.observations
        rewards = outcome.rewards
        infos = outcome.infos
        raw = self._raw_step
        if raw is not None and raw.dones is not outcome.dones:  # A subclass has stepped the environments itself.
            raw = None
        if normalizer is not None:
            rewards = normalizer.get_original_reward() if raw is None else raw.rewards
            after = vec_normalize.raw_observations(normalizer, after, None if raw is None else raw.observations)

        # Where an episode has ended, the transition leads to its last observation.
        next_observations = after
        if outcome.ended and (normalizer is not None or not self._observations_are_final()):
            for index in outcome.ended:
                final = infos[index].get(_FINAL_KEY)
                if final is None:
                    continue
                if normalizer is not None:
                    original = normalizer.unnormalize_obs(final) if raw is None else raw.finals[index]
                    final = vec_normalize.raw_observations(normalizer, final, original)
                if next_observations is after:  # Copy before the first write.
                    next_observations = map_observations(np.array, after)
                _set_row(next_observations, index, final)

        if self.masks is not None:
            pairs = zip(infos, self._transition_masks, strict=True)
            infos = [{**info, "transition_masks": masks} for info, masks in pairs]
        return Transition(before, next_observations, actions, rewards, outcome.dones, infos), after


def check_finite(
    step: int, observations: Observations, rewards: Iterable[float] = (), finals: Iterable[object] = ()
) -> None:
    """Raise if the results of a step or a reset hold a NaN or an infinity, and name the environment and the value.

    :param step: The count of steps, for the message.
    :param finals: For each environment, the last observation of its episode, or None.
    """
    values_by_name: dict[str, Iterable[object]] = {
        "reward": rewards,
        "observation": [select_rows(observations, index) for index in range(count_rows(observations))],
        "final observation": finals,
    }
    for name, values in values_by_name.items():
        for index, value in enumerate(values):
            if not _is_finite(value):
                raise ValueError(
                    f"Environment {index} gave a NaN or infinite {name} at step {step}. Nothing of that step was "
                    "stored, and the model can still be saved."
                )


def _is_finite(value: object) -> bool:
    """Return whether a number, an array or a dict of those is finite throughout. None counts as finite."""
    if value is None:
        return True
    if type(value) is np.ndarray:
        return all_finite(value)
    return all_finite(map_observations(np.asarray, value))


def _copy_results(results: _StepResults) -> _StepResults:
    """Copy a step's arrays. ``VecFrameStack``, for one, hands out an array that it later overwrites."""
    observations, rewards, dones, infos = results
    for index in dones.nonzero()[0].tolist():
        check_final_not_overwritten(observations, infos[index].get(_FINAL_KEY), f"`{_FINAL_KEY}`")
    return map_observations(np.array, observations), rewards.copy(), dones.copy(), infos


def _set_row(batch: Observations, index: int, observation: Any) -> None:
    """Write one environment's observation into a batch."""
    if isinstance(batch, dict):
        for key, array in batch.items():
            array[index] = observation[key]
    else:
        batch[index] = observation
