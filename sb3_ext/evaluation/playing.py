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
from sb3_ext.envs.action_structure import has_only_choices
from sb3_ext.envs.actions import BoxActions
from sb3_ext.envs.any_env import has_attr
from sb3_ext.envs.flattening import flat_space
from sb3_ext.envs.observations import count_rows
from sb3_ext.envs.vec_envs import as_vec_env, observation_space_of
from sb3_ext.imitation.expert import Expert
from sb3_ext.normalization.freezing import frozen_statistics
from sb3_ext.normalization.gymnasium_wrappers import GymnasiumWrappers
from sb3_ext.normalization.statistics import already_normalized, normalization_of
from sb3_ext.utils.type_aliases import Observations


class ControllerAsModel:
    """Gives a hand-written controller SB3's ``predict``. It sees raw observations, and masks if it asks for them."""

    def __init__(self, expert: Expert, env: VecEnv):
        self.expert = expert
        self.env = env
        self.observation_space = expert.observation_space
        wants_masks = expert.takes_masks and has_only_choices(env.action_space)
        self.mask_reader = masking.MaskReader(env) if wants_masks else None

    def predict(self, observations: Observations, episode_start: np.ndarray, **unused: object) -> tuple[Any, None]:
        """Return the controller's checked actions for a batch, in the environment's units, and no state."""
        masks = None
        if self.mask_reader is not None and self.mask_reader.is_offered():
            masks = self.mask_reader.read(observations)
        answer = self.expert.ask(observations, masks, episode_start)
        action_format = self.expert.actions
        stored = action_format.from_env(answer, count_rows(observations), self.expert.name)
        if not isinstance(action_format, BoxActions):
            return action_format.to_env(stored), None
        # Use the controller's own numbers, since scaling them to [-1, 1] and back would round them.
        structure = action_format.structure
        if structure is not None:
            return structure.join(structure.cut(structure.entries(answer, self.expert.name))), None
        space = action_format.space
        actions = np.asarray(answer, space.dtype).reshape(-1, *space.shape)
        return actions.clip(space.low, space.high), None


class Player:
    """Stands in for a model in any loop that steps ``venv`` and calls ``predict``, such as ``evaluate_policy``.

    Its ``predict`` reads the action masks from ``venv``, and normalises the observations unless ``venv`` has done so.
    Every other attribute is read from the model and written to it.
    """

    model: Any
    venv: VecEnv
    _mask_reader: masking.MaskReader | None
    _normalize: Callable[[Observations], Observations] | None

    def __init__(self, model: Any, env: gym.Env | VecEnv):
        venv = _vec_env_for(model, env)
        is_maskable_ppo = isinstance(model, MaskablePPO) and has_attr(venv, "action_masks")
        uses_masks = getattr(model, "use_masking", is_maskable_ppo)
        vec_normalize = unwrap_vec_normalize(venv)
        # Through `vars`, because `__setattr__` writes to the model.
        vars(self).update(model=model, venv=venv, _mask_reader=None, _normalize=None)
        if uses_masks:
            vars(self)["_mask_reader"] = masking.MaskReader(venv)
        env_normalizes = (vec_normalize is not None and vec_normalize.norm_obs) or GymnasiumWrappers(venv)
        if not env_normalizes:
            vars(self)["_normalize"] = normalization_of(model).normalize

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("model"), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.model, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Pass ``isinstance`` tests for the model's class, which a callback may make."""
        return type(self.model)

    def normalized(self, observations: Any) -> Any:
        """Turn observations from ``venv`` into those that the model's networks take."""
        try:
            return self._normalize(observations) if self._normalize else observations
        except ValueError as error:
            raise ValueError(
                f"The model's statistics do not fit the observations of {self.venv.observation_space}. If other "
                "wrappers went outside the one that normalised, pass the environment wrapped in that same order."
            ) from error

    def predict(self, observation: object, *args: object, **options: Any) -> Any:
        """Call the model's ``predict`` on the latest observations from ``venv``."""
        if self._mask_reader and options.get("action_masks") is None:
            options["action_masks"] = self._mask_reader.read(observation)
        # In a Gymnasium vector environment, an episode's first observation comes a step late, from the autoreset step.
        took_autoreset_step = getattr(self.venv.unwrapped, "gaps", None)
        if took_autoreset_step is not None and "episode_start" in options:
            options["episode_start"] = took_autoreset_step | options["episode_start"]
        with already_normalized(self.model):
            return self.model.predict(self.normalized(observation), *args, **options)


@contextmanager
def with_fixed_statistics(model: object, env: gym.Env | VecEnv) -> Iterator[Player]:
    """Give a player for which the wrappers in ``env`` learn nothing and scale no reward. See ``frozen_statistics``."""
    player = Player(model, env)
    with frozen_statistics(model, player.venv, is_controller=isinstance(model, ControllerAsModel)) as still_to_apply:
        vars(player)["_normalize"] = still_to_apply
        yield player


def _vec_env_for(model: Any, env: gym.Env | VecEnv) -> VecEnv:
    """Wrap ``env`` as for training, but do not transpose its images if the model's were not."""
    venv: Any = as_vec_env(env)
    model_shape = get_obs_shape(model.observation_space)
    given_shape = get_obs_shape(flat_space(observation_space_of(env)))  # type: ignore[arg-type]
    # SB3 does not transpose images that `VecNormalize` has turned into floats.
    if model_shape == given_shape and model_shape != get_obs_shape(venv.observation_space):
        return venv.venv
    return venv
