"""``Algorithm``, the base of every algorithm here.

It comes before an SB3 algorithm class in a subclass's bases, and keeps SB3's interface while a trainer does the work.
Attributes such as ``num_timesteps`` are stored in the trainer, and the model has views of them.

This file connects the model to its trainer and its environment. Three parent classes do the rest:

- ``WithSettings`` checks the settings, and makes an assignment such as ``model.gamma = 0.9`` take effect.
- ``WithRuns`` has what happens before and after every kind of training.
- ``WithFiles`` saves, loads and exports.
"""

import copy
import math
from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from gymnasium.spaces import Dict, Tuple
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_ext.algorithms import presets
from sb3_ext.algorithms.with_files import WithFiles
from sb3_ext.algorithms.with_runs import WithRuns
from sb3_ext.envs import masking, space_checks
from sb3_ext.envs.action_structure import check_same_order
from sb3_ext.envs.actions import BoxActions
from sb3_ext.envs.flattening import flat_space, flatten_observation
from sb3_ext.envs.gymnasium_vector import FromVectorEnv
from sb3_ext.envs.observation_checks import check_observation
from sb3_ext.envs.observations import all_finite, as_batch, count_rows, select_rows
from sb3_ext.envs.vec_envs import as_vec_env, make_if_id, observation_space_of
from sb3_ext.normalization.gymnasium_wrappers import GymnasiumWrappers
from sb3_ext.registry import option_names
from sb3_ext.training.base import BaseTrainer
from sb3_ext.training.views import views
from sb3_ext.utils.checks import Keywords
from sb3_ext.utils.type_aliases import MemoryState, Observations, Starts

SelfAlgorithm = TypeVar("SelfAlgorithm", bound="Algorithm")


def arguments(local_names: Keywords) -> Keywords:
    """Turn a constructor's ``locals()`` into keywords for its parent's constructor.

    This spares each class from listing its arguments twice: ``super().__init__(**arguments(locals()))``. The entries
    of ``**options`` are included, and ``*args`` is not. The constructor must have no local variables of its own.
    """
    not_keywords = ("self", "__class__", "args", "options")
    named = {name: value for name, value in local_names.items() if name not in not_keywords}
    return {**named, **local_names.get("options", {})}


class _ShadowableProperty:
    """A computed attribute that the user may replace by assigning to it, where a ``property`` would raise.

    A program written for SB3 may already keep something of its own under that name.
    """

    def __init__(self, getter: Callable[[Any], dict[str, np.ndarray]]):
        self.getter = getter
        self.__doc__ = getter.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> dict[str, np.ndarray]:
        if instance is None:
            return None  # type: ignore[return-value]
        return self.getter(instance)


# Each of SB3's attributes, with the path in the trainer at which its value is stored.
@views(
    policy="policy",
    observation_space="observation_space",
    action_space="action_space",
    env="env",
    n_envs="n_envs",
    lr_schedule="lr_schedule",
    num_timesteps="num_timesteps",
    ep_info_buffer="episode_infos",
    ep_success_buffer="successes",
    _total_timesteps="total_timesteps",
    _current_progress_remaining="settings.progress_remaining",
    _n_updates="n_updates",
    _episode_num="n_episodes",
    _last_obs="observations",
    _last_original_obs="original_observations",
    _last_episode_starts="episode_starts",
    _vec_normalize_env="normalization.vec_normalize",
    _normalization="normalization.saved",
    _logger="logger",
)
class Algorithm(WithRuns, WithFiles):
    """A model with SB3's interface, whose work is done by a trainer."""

    def __init__(self, policy: str | type[BasePolicy], env: GymEnv | str | None, **sb3_arguments: Any):
        env = make_if_id(env)
        space = observation_space_of(env)
        # A Tuple is flattened into either an array or a Dict. The user cannot know which, so accept both names.
        if isinstance(space, Tuple) and policy in ("MlpPolicy", "MultiInputPolicy"):
            policy = "MultiInputPolicy" if isinstance(flat_space(space), Dict) else "MlpPolicy"
        super().__init__(policy, env, **sb3_arguments)

    @classmethod
    def _build_with_presets(
        cls: type[SelfAlgorithm], env: GymEnv | None, env_to_inspect: object, overrides: Keywords
    ) -> SelfAlgorithm:
        """Build a model as ``auto`` does: with the class's presets, fitted to an environment, and the user's values."""
        settings = presets.settings_for(cls.registration, option_names(cls), env_to_inspect, overrides)
        model = cls(env=env, **settings)
        if "device" not in overrides and settings.get("device") == "cpu":
            model._auto_chose_cpu = True  # So that `load` puts it there too.
        return model

    # ---- The trainer

    @cached_property
    def _trainer(self) -> BaseTrainer:  # type: ignore[override]
        """The trainer. It is made at first use, since a subclass may assign attributes before calling ``__init__``."""
        return self._make_trainer()

    @abstractmethod
    def _make_trainer(self) -> BaseTrainer:
        """Create this algorithm's kind of trainer. The settings are not known yet."""

    def __copy__(self: SelfAlgorithm) -> SelfAlgorithm:
        """Copy the trainer too, so that assigning a view such as ``env`` on the copy leaves the original alone."""
        duplicate = object.__new__(type(self))
        vars(duplicate).update(vars(self), _trainer=copy.copy(self._trainer))
        return duplicate

    @_ShadowableProperty
    def history(self) -> dict[str, np.ndarray]:
        """The episodes that training has finished, over all calls of ``learn``. It is saved with the model.

        Each array has an entry for each episode. ``"step"`` is the number of training steps so far when the episode
        ended, and ``"length"`` is its own number of steps. ``"return"`` is in the environment's units, as in
        ``evaluate``, but was earned while exploring. Each of a ``Monitor``'s ``info_keywords`` that is a number has an
        array too, with its value at the episode's last step.
        """
        return self._trainer.history.arrays()

    # ---- The environment

    @staticmethod
    def _wrap_env(env: GymEnv | str, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        """Turn an environment of any supported kind, or its id, into a ``VecEnv``."""
        env = make_if_id(env)
        space_checks.check_storable(observation_space_of(env))
        return as_vec_env(env, verbose, monitor_wrapper)

    def _check_scaling(self, env: GymEnv | None) -> None:
        """Raise if ``memory`` or ``auto_scale`` clashes with the normalising wrappers in ``env``."""
        settings = self._trainer.settings
        has_vec_normalize = isinstance(env, VecEnv) and unwrap_vec_normalize(env) is not None
        if settings.memory and isinstance(env, VecEnv) and (has_vec_normalize or GymnasiumWrappers(env)):
            raise ValueError("`memory` does not work under VecNormalize or NormalizeObservation. Use `auto_scale`.")
        if settings.auto_scale and has_vec_normalize:
            raise ValueError("`auto_scale=True` does the work of VecNormalize: pass the environment without it")

    def get_env(self) -> VecEnv | None:
        """Return the model's environment, inside the wrappers that apply its normalisation statistics, if it has any.

        Once you have called this, ``predict`` expects observations as this environment gives them.
        """
        trainer = self._trainer
        # A call during a run says nothing about the user, since SB3's callbacks make it by themselves.
        if self.env is not None and not trainer.driver.is_running:
            trainer.normalization.user_has_wrapper = True
        return self.env

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        """Replace the environment, as in SB3. A callback may do so during a run.

        If the model was trained on normalised observations, the new environment gets the same statistics.

        :param env: The new environment. Its spaces and its number of environments must be the model's.
        :param force_reset: Reset it before the next step. ``False`` if it stands where the old one stopped.
        """
        trainer = self._trainer
        trainer.driver.finish_step()
        normalization = trainer.normalization

        given = self._wrap_env(env, self.verbose)
        check_same_order(self.action_space, given.action_space)
        if normalization.saved is not None:
            env = normalization.give_to(given, resets=force_reset)
        elif self.num_timesteps > 0:
            env = normalization.give_to(given, resets=True)
        else:
            env = given

        # SB3 assigns `self.env`. While the model counts as set up, `__setattr__` would lead that back here.
        was_set_up = trainer.is_set_up
        trainer.is_set_up = False
        try:
            super().set_env(env, force_reset=False)
        finally:
            trainer.is_set_up = was_set_up

        normalization.follow(self.env, given)
        if force_reset:
            trainer.cut_episodes()
            trainer.observations = None

    # ---- The observations that a caller passes in

    def _prepare_observations(self, observation: Observations) -> Observations:
        """Check the observations that were given to ``predict``, and flatten and normalise them for the networks."""
        trainer = self._trainer
        is_from_training = observation is trainer.observations  # Those are flat and normalised already.
        if type(observation) is not np.ndarray and not is_from_training:
            if trainer.names.is_table(observation):
                rows = trainer.names.read(observation, self.observation_space)
                return self._prepare_table_observations(rows.observations)
            observation = flatten_observation(observation, trainer.observation_space)
        check_observation(observation, trainer.observation_space)  # Before normalising, which clips infinities.
        if is_from_training:
            return observation
        return trainer.normalization.for_networks(observation, self)

    def _prepare_table_observations(self, observations: Observations) -> Observations:
        """Check and normalise a table's observations. They are always raw, however the model was trained or loaded."""
        check_observation(observations, self.observation_space)
        return self._trainer.normalization.normalize(observations)

    def _network_inputs(
        self, observation: Observations, state: MemoryState, episode_start: Starts
    ) -> tuple[Observations, np.ndarray | None]:
        """Turn the arguments of ``predict`` into the networks' inputs: normalised, and with any memory traces.

        Also returns the memory's new states, ``(B, state size)``, which ``_next_state`` completes once the actions are
        known. Without ``memory`` they are ``None``.
        """
        observation = self._prepare_observations(observation)
        memory = self._trainer.memory.filter
        if memory is None:
            return observation, None

        batch, is_batch = as_batch(observation, self.observation_space)
        earlier_states, starts = memory.checked(state, episode_start, count_rows(batch))
        if not all_finite(earlier_states):
            raise ValueError("`state` has a NaN or infinite value. Pass what `predict` last gave, or None at a start.")

        # SB3's loops over `get_env()` take an episode's end for the next one's start. In a Gymnasium vector
        # environment, that start comes only after the autoreset step.
        env = self.env and self.env.unwrapped
        if isinstance(env, FromVectorEnv) and observation is env.latest and env.gaps is not None:
            starts |= env.gaps

        states = memory.advanced(earlier_states, starts, batch)
        inputs = memory.inputs(batch, states)
        return select_rows(inputs, slice(None) if is_batch else 0), states

    def _next_state(self, states: np.ndarray, actions: np.ndarray) -> MemoryState:
        """Write the chosen actions into the memory's states, and return those as ``predict``'s ``state``."""
        memory = self._trainer.memory.filter
        assert memory is not None
        stored = memory.actions.scale(actions) if isinstance(memory.actions, BoxActions) else np.asarray(actions)
        return (memory.with_actions(states, stored.reshape(len(states), -1)),)

    def _masks_in_observation(self, observation: Observations) -> np.ndarray | None:
        """Take the masks from the observation's ``action_mask``, or raise if the observation space has none."""
        if not masking.is_observed(self.observation_space, self.action_space):
            raise ValueError(
                "This model was trained with masks, so it has not learnt to avoid forbidden actions. Pass "
                "`action_masks=env.action_masks()` or `=info['action_mask']`, or play it with `sb3_ext.evaluate` "
                "or sb3-contrib's `evaluate_policy`."
            )
        if not isinstance(observation, dict):
            return None
        masks = masking.masks_in_observations(observation)
        shape = self.observation_space[masking.KEY].shape  # type: ignore[index]
        is_like_a_board = len(shape) > 1 and masks.shape[-len(shape) :] == shape
        return masks.reshape(-1, math.prod(shape)) if is_like_a_board else masks
