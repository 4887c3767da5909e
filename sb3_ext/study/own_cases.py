"""Cases that train or play what a program hands in."""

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
from sb3_ext.evaluation.episodes import checked_limit
from sb3_ext.evaluation.scoring import play_same_episodes, returns_of
from sb3_ext.study import curve
from sb3_ext.study.cases import Case, Result
from sb3_ext.utils.checks import checked, integer
from sb3_ext.utils.user_code import is_built_in

MakeEnv = Callable[[], GymEnv]
MakeModel = Callable[..., BaseAlgorithm]
EPISODES = 20
# Scoring does without these wrappers, or applies them itself.
_NEUTRAL = (Monitor, vec_env.VecMonitor, vec_env.VecNormalize, vec_env.VecTransposeImage, vec_env.VecCheckNan)


@dataclass
class Task:
    """An environment and a number of steps. Whatever runs with one seed is scored on the same episodes."""

    make_env: MakeEnv
    steps: int
    max_episode_steps: int | None = None
    _specs: dict[str, bytes] = field(default_factory=dict)

    @classmethod
    def checked(cls, make_env: MakeEnv | str, steps: int, max_episode_steps: int | None = None) -> "Task":
        make_env = partial(gym.make, make_env) if isinstance(make_env, str) else make_env
        wanted = "`make_env` must be an id, or a function or class that makes a new environment"
        if not callable(make_env):
            raise ValueError(f"{wanted}, not {make_env!r:.200}")
        steps = checked("steps", steps, integer(1))
        max_episode_steps = checked_limit(max_episode_steps)
        if not isinstance(env := make_env(), gym.Env | VecEnv | gym.vector.VectorEnv):
            raise ValueError(f"{wanted}, but it gave {env!r:.200}")
        env.close()
        return cls(make_env, steps, max_episode_steps, _own_specs())

    def env(self) -> GymEnv:
        for name in self._specs.keys() - gym.registry.keys():
            with suppress(ImportError):  # If that one is needed, `gym.make` says that it is missing.
                gym.registry.setdefault(name, pickle.loads(self._specs[name]))
        return self.make_env()

    def of_model(self, name: str, make_model: MakeModel, seeds: Sequence[int]) -> Case:
        return Case("", name, "", seeds, {}, partial(self._train, make_model))

    def of_rule(self, name: str, rule: object, seeds: Sequence[int]) -> Case:
        return Case("", name, "", seeds, {}, partial(self._play, rule))

    def _play(self, rule: object, seed: int) -> Result:
        score = self._score(rule, seed)
        return {"score": score, "steps": self.steps, "curve": [score] * curve.POINTS}

    def _train(self, make_model: MakeModel, seed: int) -> Result:
        set_random_seed(seed)
        with closing(self.env()) as env:
            model = make_model(env, seed=seed)
            if not isinstance(model, BaseAlgorithm):
                raise TypeError(f"A candidate must return a model, not {model!r:.200}. Rules go under `rules=`.")
            with closing(model.env or env):
                holder = _holder_under_own_wrappers(model, env)  # First, since it may refuse.
                points = curve.learn(model, self.steps)
                if holder is None:
                    score = self._score(model, seed)
                else:  # The model plays through its wrappers, and the rewards count from before them.
                    score = self._mean_return(model, model.env or env, seed, _monitored(env, holder))
        return {"score": score, "steps": model.num_timesteps, "curve": points}

    def _score(self, model: object, seed: int) -> float:
        with closing(self.env()) as env:
            return self._mean_return(model, env, seed)

    def _mean_return(self, model: object, env: GymEnv, seed: int, monitor: gym.Env | None = None) -> float:
        episodes = play_same_episodes(model, env, EPISODES, _first_episode(seed), self.max_episode_steps, monitor)
        return float(returns_of(episodes).mean())


def _first_episode(seed: int) -> int:
    """Far from the seeds that train."""
    return 2**29 + 1000 * seed


def _is_added_by_the_model(wrapper_class: type) -> bool:
    """Whether a model wraps its environment in this class by itself. Only the public wrappers are the user's choice."""
    return is_built_in(wrapper_class) and wrapper_class.__module__ != wrappers.__name__


def _own_specs() -> dict[str, bytes]:
    """The ids that this program has registered, which another process would not know."""
    specs = {}
    for name, spec in gym.registry.items():
        if not str(spec.entry_point).startswith("gymnasium."):
            with suppress(pickle.PicklingError, TypeError, AttributeError):  # As for a missing module.
                is_in_main = str(spec.entry_point).startswith("__main__:")
                maker = load_env_creator(str(spec.entry_point)) if is_in_main else spec.entry_point
                specs[name] = cloudpickle.dumps(replace(spec, entry_point=maker))  # type: ignore[arg-type]
    return specs


def _holder_under_own_wrappers(model: BaseAlgorithm, env: GymEnv) -> object | None:
    """The layer around ``env``, if the candidate has added wrappers that may change what its model sees or does."""
    layers, own = layers_of(model.env), {*map(type, layers_of(env))}
    added = [type(layer) for layer in layers if isinstance(layer, gym.Wrapper | vec_env.VecEnvWrapper)]
    added = [cls for cls in added if cls not in _NEUTRAL and not _is_added_by_the_model(cls)]
    if model.n_envs == 1 and isinstance(env, gym.Env) and env in layers:
        outer = layers[: layers.index(env)]
        holder = outer[-1]
        holds_it = vars(holder).get("env") is env or vars(holder).get("envs") == [env]
        if holds_it and any(type(layer) in added for layer in outer):
            return holder
    for cls in (cls for cls in added if cls not in own):
        raise ValueError(
            f"The candidate trains under {cls.__name__}, so it must be scored under that too. That takes a model on "
            "the one environment that it is given. Wrap only that, or put the wrapper in `make_env`."
        )
    return None


def _monitored(env: Any, holder: object) -> gym.Env:
    """Return ``env`` with a ``Monitor``. If it has none, put one between it and the layer that holds it."""
    if is_wrapped(env, Monitor):
        return env
    monitor = _SilentMonitor(env)
    if vars(holder).get("env") is env:
        vars(holder)["env"] = monitor
    else:
        vars(holder)["envs"] = [monitor]
    return monitor


class _SilentMonitor(Monitor):
    """Leaves ``info`` alone, since a ``RecordEpisodeStatistics`` outside it would refuse a second record there."""

    def step(self, action: object) -> tuple[object, SupportsFloat, bool, bool, dict[str, object]]:
        observation, reward, terminated, truncated, info = super().step(action)
        if terminated or truncated:
            del info["episode"]
        return observation, reward, terminated, truncated, info
