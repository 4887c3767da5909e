"""Playing a model as it was trained: within its action masks, and with its normalisation statistics."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from sb3_contrib import MaskablePPO
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.preprocessing import get_obs_shape
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_ext.datasets.column_names import RowHistory
from sb3_ext.envs import masking
from sb3_ext.envs.any_env import has_attr
from sb3_ext.envs.flattening import flat_space
from sb3_ext.envs.observations import DISCRETE_SPACES, BoxActions, Observations, Recalled, count, take
from sb3_ext.envs.vec_envs import as_vec_env, borrowed, observation_space_of
from sb3_ext.imitation.expert import Expert
from sb3_ext.memory.traces import Filter
from sb3_ext.normalization.freezing import frozen_statistics
from sb3_ext.normalization.gymnasium_wrappers import GymnasiumWrappers
from sb3_ext.normalization.statistics import already_normalized, normalization_of
from sb3_ext.utils.patching import replaced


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


def along_history(
    predict: Callable[..., tuple[np.ndarray, Recalled]], memory: Filter, observations: Observations, history: RowHistory
) -> np.ndarray:
    """A decision for each row. ``predict`` takes the places of rows, and keywords."""
    order, starts, done, labels = history
    if done is None:
        state, actions = None, []
        for row, is_first in zip(order[:, None], starts, strict=True):
            chosen, state = predict(row, state=state, episode_start=is_first)
            actions.append(chosen)
        return np.concatenate(actions)[order.argsort()]
    some = memory.actions.from_env(done, len(done), "The table", labels)
    (stored := np.repeat(some[:1], len(order), axis=0))[:-1][~starts[1:]] = some  # No row follows from the others.
    states = memory.along(take(observations, order), stored, starts)
    return predict(order, state=(states[:-1],), episode_start=starts)[0][order.argsort()]


@contextmanager
def with_fixed_statistics(model: object, env: gym.Env | VecEnv) -> Iterator[Player]:
    """Give a player for which the wrappers in ``env`` learn nothing and scale no reward. See ``frozen_statistics``."""
    player = Player(model, env)
    with frozen_statistics(model, player.venv, is_rule=isinstance(model, RuleAsModel)) as still_to_apply:
        vars(player)["_normalize"] = still_to_apply
        yield player


@contextmanager
def in_evaluations(model: object, callback: BaseCallback) -> Iterator[None]:
    """In here each of SB3's ``EvalCallback`` plays the model as it is trained, on the callback's own environment."""
    with ExitStack() as stack:
        if (
            getattr(model, "use_masking", False)
            or getattr(model, "memory", False)
            or normalization_of(model).state() is not None
        ):
            for each in _with_children(callback):
                if isinstance(each, EvalCallback):
                    stack.enter_context(borrowed(each.eval_env))
                    step = partial(_step, model, each, each._on_step)
                    stack.enter_context(replaced(each, model=Player(model, each.eval_env), _on_step=step))
        yield


@contextmanager
def telling_of_failure(callback: BaseCallback) -> Iterator[None]:
    """SB3 has no hook for a run that Ctrl-C or an error ends. Here it is ``on_training_failure``."""
    try:
        yield
    except BaseException:
        for each in _with_children(callback):
            getattr(each, "on_training_failure", lambda: None)()
        raise


def _step(model: Any, callback: Any, on_step: Callable[[], bool]) -> bool:
    if callback.eval_freq <= 0 or callback.n_calls % callback.eval_freq:
        return on_step()
    # SB3 passes on the statistics of VecNormalize itself.
    env, is_ours = callback.eval_env, normalization_of(model).gymnasium_state() is not None
    with with_fixed_statistics(model, env) if is_ours else nullcontext(Player(model, env)) as callback.model:
        return on_step()


def _with_children(callback: BaseCallback) -> list[BaseCallback]:
    found = [callback]
    for parent in found:
        for value in vars(parent).values():
            for child in value if isinstance(value, list | tuple) else [value]:
                if isinstance(child, BaseCallback) and not any(child is each for each in found):
                    found.append(child)
    return found
