"""Playing a model as it was trained: within its action masks, and with its normalisation statistics."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import numpy as np
from sb3_contrib import MaskablePPO
from stable_baselines3.common.preprocessing import get_obs_shape
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_ext.envs import masking
from sb3_ext.envs.actions import DISCRETE_SPACES, BoxActions
from sb3_ext.envs.any_env import has_attr
from sb3_ext.envs.flattening import flat_space
from sb3_ext.envs.observations import count
from sb3_ext.envs.vec_envs import as_vec_env, observation_space_of
from sb3_ext.imitation.expert import Expert
from sb3_ext.normalization.freezing import frozen_statistics
from sb3_ext.normalization.gymnasium_wrappers import GymnasiumWrappers
from sb3_ext.normalization.statistics import already_normalized, normalization_of
from sb3_ext.utils.type_aliases import Observations


class RuleAsModel:
    """SB3's ``predict`` for an expert that is no model. It sees raw observations, and any masks that it asks for."""

    def __init__(self, expert: Expert, env: VecEnv):
        self.expert, self.env, self.observation_space = expert, env, expert.observation_space
        has_masks = expert.takes_masks and isinstance(env.action_space, DISCRETE_SPACES)
        self.reader = masking.Reader(env) if has_masks else None

    def predict(
        self, observations: Observations, episode_start: np.ndarray, **unused: object
    ) -> tuple[np.ndarray, None]:
        expert, reader, units = self.expert, self.reader, self.expert.actions
        masks = reader.read(observations) if reader is not None and reader.is_offered() else None
        answer = expert.ask(observations, masks, episode_start)
        stored = units.from_env(answer, count(observations), expert.name)
        if isinstance(units, BoxActions):  # Its own numbers, which scaling there and back would round.
            return np.asarray(answer, units.space.dtype).reshape(-1, *units.space.shape).clip(
                units.space.low, units.space.high
            ), None
        return units.to_env(stored), None


class Player:
    """Stands in for a model in any loop that steps ``venv`` and calls ``predict``, such as ``evaluate_policy``."""

    model: Any
    venv: VecEnv
    _masks: masking.Reader | None
    _normalize: Callable[[Observations], Observations] | None

    def __init__(self, model: Any, env: gym.Env | VecEnv):
        venv: Any = as_vec_env(env)
        trained_on = get_obs_shape(model.observation_space)
        # Images that VecNormalize turned into floats were never transposed.
        given = flat_space(observation_space_of(env))  # type: ignore[arg-type]
        if get_obs_shape(given) == trained_on != get_obs_shape(venv.observation_space):
            venv = venv.venv
        is_masked = getattr(model, "use_masking", isinstance(model, MaskablePPO) and has_attr(venv, "action_masks"))
        masks = masking.Reader(venv) if is_masked else None
        wrapper = unwrap_vec_normalize(venv)
        is_normalized = (wrapper is not None and wrapper.norm_obs) or GymnasiumWrappers(venv)
        normalize = None if is_normalized else normalization_of(model).normalize
        vars(self).update(model=model, venv=venv, _masks=masks, _normalize=normalize)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("model"), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.model, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For a callback that asks what its model is an instance of."""
        return type(self.model)

    def normalized(self, observations: Any) -> Any:
        """``venv``'s observations as the model's networks take them."""
        try:
            return self._normalize(observations) if self._normalize else observations
        except ValueError as error:
            raise ValueError(
                f"The model's statistics do not fit the observations of {self.venv.observation_space}. If other "
                "wrappers went outside the one that normalised, pass the environment wrapped in that same order."
            ) from error

    def predict(self, observation: object, *more: object, **options: Any) -> Any:
        if self._masks and options.get("action_masks") is None:
            options["action_masks"] = self._masks.read(observation)
        if (gaps := getattr(self.venv.unwrapped, "gaps", None)) is not None and "episode_start" in options:
            options["episode_start"] = gaps | options["episode_start"]  # The first observation comes a step late.
        with already_normalized(self.model):
            return self.model.predict(self.normalized(observation), *more, **options)


@contextmanager
def with_fixed_statistics(model: object, env: gym.Env | VecEnv) -> Iterator[Player]:
    """Give a player for which the wrappers in ``env`` learn nothing and scale no reward. See ``frozen_statistics``."""
    player = Player(model, env)
    with frozen_statistics(model, player.venv, is_rule=isinstance(model, RuleAsModel)) as still_to_apply:
        vars(player)["_normalize"] = still_to_apply
        yield player
