"""Cases for the models and controllers that a program hands to ``compare`` or ``tune``.

All that runs with one seed is scored on the same episodes. A model is usually scored on a new environment. But a
candidate may add wrappers that change what its model sees or does. Such a model plays through those wrappers, and a
``Monitor`` underneath them counts the rewards of the environment itself.
"""

import pickle
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, SupportsFloat

import cloudpickle
import gymnasium as gym
from gymnasium.envs.registration import load_env_creator
from stable_baselines3.common import vec_env
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext import wrappers
from sb3_ext.envs.layers import layers_of
from sb3_ext.evaluation.episodes import checked_max_episode_steps
from sb3_ext.evaluation.scoring import play_same_episodes, returns_of
from sb3_ext.study import curve
from sb3_ext.study.cases import Case, Result
from sb3_ext.utils.checks import checked, integer
from sb3_ext.utils.user_code import is_built_in

MakeEnv = Callable[[], GymEnv]
# Called as `make_model(env, seed=...)`.
MakeModel = Callable[..., BaseAlgorithm]

# A run's score is its mean return over this many episodes.
EPISODES = 20
# The seeds of scored episodes start here, far from the seeds that train.
_FIRST_SCORING_SEED = 2**29
# How far apart the scoring seeds of two runs start. It is well above EPISODES, so that they share no episode.
_SCORING_SEEDS_PER_RUN = 1000
# Scoring does without these wrappers, or applies them itself.
_NEUTRAL_WRAPPERS = (Monitor, vec_env.VecMonitor, vec_env.VecNormalize, vec_env.VecTransposeImage, vec_env.VecCheckNan)


@dataclass
class Task:
    """An environment and a number of steps, for which cases can be made. Create one with ``checked``."""

    make_env: MakeEnv
    steps: int
    max_episode_steps: int | None = None
    _pickled_specs: dict[str, bytes] = field(default_factory=dict)

    @classmethod
    def checked(cls, make_env: MakeEnv | str, steps: int, max_episode_steps: int | None = None) -> "Task":
        """Make a task from the user's arguments. One environment is made and closed, so that mistakes show at once."""
        if isinstance(make_env, str):
            make_env = partial(gym.make, make_env)
        expectation = "`make_env` must be an id, or a function or class that makes a new environment"
        if not callable(make_env):
            raise ValueError(f"{expectation}, not {make_env!r:.200}")
        steps = checked("steps", steps, integer(1))
        max_episode_steps = checked_max_episode_steps(max_episode_steps)
        env = make_env()
        if not isinstance(env, gym.Env | VecEnv | gym.vector.VectorEnv):
            raise ValueError(f"{expectation}, but it gave {env!r:.200}")
        env.close()
        return cls(make_env, steps, max_episode_steps, _pickle_users_specs())

    def new_env(self) -> GymEnv:
        """Make an environment. In a worker, first register the ids that the user's program had registered."""
        for env_id in self._pickled_specs.keys() - gym.registry.keys():
            with suppress(ImportError):  # If this id is needed, `gym.make` will say that it is missing.
                gym.registry.setdefault(env_id, pickle.loads(self._pickled_specs[env_id]))
        return self.make_env()

    def model_case(self, name: str, make_model: MakeModel, seeds: Sequence[int]) -> Case:
        """Make the case that trains and scores a new model for each seed."""
        return Case(env="", algo=name, variant="", seeds=seeds, settings={}, train=partial(self._train, make_model))

    def controller_case(self, name: str, controller: object, seeds: Sequence[int]) -> Case:
        """Make the case that scores a controller, or anything else that ``evaluate`` takes, without training."""
        return Case(env="", algo=name, variant="", seeds=seeds, settings={}, train=partial(self._play, controller))

    def _play(self, controller: object, seed: int) -> Result:
        score = self._score_on_new_env(controller, seed)
        return {"score": score, "steps": self.steps, "curve": [score] * curve.POINTS}

    def _train(self, make_model: MakeModel, seed: int) -> Result:
        set_random_seed(seed)
        with closing(self.new_env()) as env:
            model = make_model(env, seed=seed)
            if not isinstance(model, BaseAlgorithm):
                raise TypeError(
                    f"A candidate must return a model, not {model!r:.200}. Pass a controller under `rules=`."
                )
            with closing(model.env or env):
                holder = _holder_under_candidates_wrappers(model, env)  # Before training, since it may raise.
                points = curve.learn(model, self.steps)
                if holder is None:
                    score = self._score_on_new_env(model, seed)
                else:
                    score = self._mean_return(model, model.env or env, seed, _monitored(env, holder))
        return {"score": score, "steps": model.num_timesteps, "curve": points}

    def _score_on_new_env(self, player: object, seed: int) -> float:
        with closing(self.new_env()) as env:
            return self._mean_return(player, env, seed)

    def _mean_return(self, player: object, env: GymEnv, seed: int, monitor: gym.Env | None = None) -> float:
        """Play the episodes that belong to a run's seed. With ``monitor``, the returns are those that it counts."""
        first_seed = _FIRST_SCORING_SEED + _SCORING_SEEDS_PER_RUN * seed
        episodes = play_same_episodes(player, env, EPISODES, first_seed, self.max_episode_steps, monitor)
        return float(returns_of(episodes).mean())


def _pickle_users_specs() -> dict[str, bytes]:
    """Pickle, by id, the registrations that are not Gymnasium's own. Another process would not know them."""
    pickled = {}
    for env_id, spec in gym.registry.items():
        entry_point_name = str(spec.entry_point)
        if entry_point_name.startswith("gymnasium."):
            continue
        # One that cannot be pickled is left out, like one whose module is missing.
        with suppress(pickle.PicklingError, TypeError, AttributeError):
            if entry_point_name.startswith("__main__:"):  # A worker has another `__main__`, so send the class itself.
                spec = replace(spec, entry_point=load_env_creator(entry_point_name))  # type: ignore[arg-type]
            pickled[env_id] = cloudpickle.dumps(spec)
    return pickled


def _affects_scoring(layer: object) -> bool:
    """Whether a layer of a model's environment is a wrapper that the model must also be scored under."""
    cls = type(layer)
    if not isinstance(layer, gym.Wrapper | vec_env.VecEnvWrapper) or cls in _NEUTRAL_WRAPPERS:
        return False
    # Of the built-in wrappers, only the public ones are the user's choice. A model adds the others by itself.
    return not is_built_in(cls) or cls.__module__ == wrappers.__name__


def _holder_under_candidates_wrappers(model: BaseAlgorithm, env: GymEnv) -> object | None:
    """Give the layer directly around ``env``, if the candidate has added wrappers that affect scoring. Else None.

    Raise if it has added such wrappers, but the model does not train on just this one environment.
    """
    layers = layers_of(model.env)  # From the outside in.
    if model.n_envs == 1 and isinstance(env, gym.Env) and env in layers:
        added_layers = layers[: layers.index(env)]
        holder = added_layers[-1]
        holds_env = vars(holder).get("env") is env or vars(holder).get("envs") == [env]
        if holds_env and any(_affects_scoring(layer) for layer in added_layers):
            return holder
    classes_from_make_env = {type(layer) for layer in layers_of(env)}
    for layer in layers:
        if _affects_scoring(layer) and type(layer) not in classes_from_make_env:
            raise ValueError(
                f"The candidate trains under {type(layer).__name__}, so it must be scored under that too. That takes a "
                "model on the one environment that it is given. Wrap only that, or put the wrapper in `make_env`."
            )
    return None


def _monitored(env: Any, holder: object) -> gym.Env:
    """Return ``env`` with a ``Monitor``. If it has none, put one between it and the layer that holds it."""
    if is_wrapped(env, Monitor):
        return env
    monitor = _SilentMonitor(env)
    if vars(holder).get("env") is env:  # A wrapper.
        vars(holder)["env"] = monitor
    else:  # A vector environment.
        vars(holder)["envs"] = [monitor]
    return monitor


class _SilentMonitor(Monitor):
    """A ``Monitor`` that adds nothing to ``info``, where a ``RecordEpisodeStatistics`` outside it would object."""

    def step(self, action: object) -> tuple[object, SupportsFloat, bool, bool, dict[str, object]]:
        observation, reward, terminated, truncated, info = super().step(action)
        if terminated or truncated:
            del info["episode"]
        return observation, reward, terminated, truncated, info
