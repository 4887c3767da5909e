"""Cases for the models and controllers that a program hands to ``compare`` or ``tune``.

All that runs with one seed is scored on the same episodes. A model is usually scored on a new environment. But a
candidate may add wrappers that change what its model sees or does. Such a model plays through those wrappers, and a
``Monitor`` underneath them counts the rewards of the environment itself.
"""

import hashlib
import json
import pickle
import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, SupportsFloat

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
from sb3_ext.evaluation.episodes import Episode, checked_max_episode_steps
from sb3_ext.evaluation.scoring import as_columns, check_measured, play_same_episodes
from sb3_ext.study import code, curve, definitions, sending
from sb3_ext.study.cases import Case, Result
from sb3_ext.utils.global_generators import globals_kept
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
# In characters.
_LONGEST_NAME_IN_A_PATH = 40
# Scoring does without these wrappers, or applies them itself.
_NEUTRAL_WRAPPERS = (Monitor, vec_env.VecMonitor, vec_env.VecNormalize, vec_env.VecTransposeImage, vec_env.VecCheckNan)


@dataclass
class Task:
    """An environment, and how to score and keep runs on it. Create one with ``checked``, and make cases with it.

    :param info_keys: The entries of ``info`` to measure in the scored episodes.
    :param n_evaluations: How often to score a model in the course of its run, the final score included.
    :param folder: Where the models are saved. With one, a case's settings identify its definition.
    """

    make_env: MakeEnv
    max_episode_steps: int | None = None
    info_keys: Sequence[str] = ()
    n_evaluations: int = 0
    folder: Path | None = None
    _pickled_specs: dict[str, bytes] = field(default_factory=dict)
    _registered_as: object = None  # What Gymnasium's registry holds for the environment, if it came from there.

    @classmethod
    def checked(cls, make_env: MakeEnv | str, max_episode_steps: int | None = None) -> "Task":
        """Make a task from the user's arguments. One environment is made and closed, so that mistakes show at once."""
        if isinstance(make_env, str):
            make_env = partial(gym.make, make_env)
        expectation = "`make_env` must be an id, or a function or class that makes a new environment"
        if not callable(make_env):
            raise ValueError(f"{expectation}, not {make_env!r:.200}")
        max_episode_steps = checked_max_episode_steps(max_episode_steps)
        env = make_env()
        if not isinstance(env, gym.Env | VecEnv | gym.vector.VectorEnv):
            raise ValueError(f"{expectation}, but it gave {env!r:.200}")
        specs = [layer.spec for layer in layers_of(env) if isinstance(layer, gym.Env) and layer.unwrapped is layer]
        registered_as = [_registration_of(spec.id) for spec in specs if spec is not None]
        env.close()
        return cls(make_env, max_episode_steps, _pickled_specs=_pickle_users_specs(), _registered_as=registered_as)

    def new_env(self) -> GymEnv:
        """Make an environment. In a worker, first register the ids that the user's program had registered."""
        for env_id in self._pickled_specs.keys() - gym.registry.keys():
            with suppress(ImportError):  # If this id is needed, `gym.make` will say that it is missing.
                gym.registry.setdefault(env_id, pickle.loads(self._pickled_specs[env_id]))
        return self.make_env()

    # ---- Making cases

    def model_case(self, name: str, make_model: MakeModel, steps: int, seeds: Sequence[int]) -> Case:
        """Make the case that trains and scores a new model for each seed."""
        settings = self._settings(name, make_model, steps=steps, n_evaluations=self.n_evaluations)
        model_folder = None if self.folder is None else _model_folder(name, settings)
        train = partial(self._train, make_model, steps, model_folder)
        return Case(env="", algo=name, variant="", seeds=seeds, settings=settings, train=train)

    def controller_case(self, name: str, controller: object, seeds: Sequence[int]) -> Case:
        """Make the case that scores a controller, or anything else that ``evaluate`` takes, without training."""
        return Case(env="", algo=name, variant="", seeds=seeds, settings={}, train=partial(self._play, controller))

    def _settings(self, name: str, make_model: MakeModel, **numbers: int) -> dict[str, object]:
        """Describe all that decides a candidate's results, by which a folder's stored runs are found again."""
        if self.folder is None:
            return {}
        try:
            definition = definitions.fingerprint([make_model, self.make_env, self._registered_as])
        except Exception as error:
            raise ValueError(
                f"With `folder`, {name!r} and `make_env` must be recognised in a later run, and pickle cannot describe "
                f"them: {error}. Create what they need inside them."
            ) from error
        scoring = {"max_episode_steps": self.max_episode_steps, "info_keys": sorted(self.info_keys)}
        return {"definition": definition, **numbers, **scoring}

    # ---- Doing a run

    def _play(self, controller: object, seed: int) -> Result:
        with closing(self.new_env()) as env:
            episodes = self._episodes(controller, env, seed)
        check_measured(episodes, self.info_keys)
        # It has no entry `model`, so a folder never reuses it. Scoring costs little, and the rule may have changed.
        return self._scored(episodes)

    def _train(self, make_model: MakeModel, steps: int, model_folder: str | None, seed: int) -> Result:
        set_random_seed(seed)
        with closing(self.new_env()) as env, ExitStack() as envs_to_close:
            model = _checked_model(make_model(env, seed=seed))
            envs_to_close.enter_context(closing(model.env or env))
            holder = _holder_under_candidates_wrappers(model, env)  # Before training, since it may raise.
            if self.folder is not None:
                code.in_use(())  # Takes the digests now, since a file may be edited during the run.

            # Prepare to play during the run, in an environment that training does not use.
            evaluations = None
            if self.info_keys or self.n_evaluations:
                side_env, monitor = self._side_env(make_model if holder else None, seed)
                envs_to_close.enter_context(closing(side_env))
                play = partial(self._episodes, model, side_env, seed, monitor)
                if self.info_keys:  # A misspelt key must not cost a whole run.
                    check_measured(play(n_episodes=1), self.info_keys)
                if self.n_evaluations:
                    evaluations = curve.Evaluations(steps, self.n_evaluations, lambda: self._scored(play())["score"])

            points = curve.learn(model, steps, evaluations)
            result: Result = {"steps": model.num_timesteps, "curve": points}
            if self.folder is not None:  # Before scoring, which may use the training environment.
                result["model"] = f"{model_folder}/seed_{seed}.zip"
                model_path = self.folder / result["model"]
                model_path.parent.mkdir(parents=True, exist_ok=True)
                model.save(model_path)
                result["code"] = code.in_use(())

            if holder is None:
                scoring_env = envs_to_close.enter_context(closing(self.new_env()))
                episodes = self._episodes(model, scoring_env, seed)
            else:
                episodes = self._episodes(model, model.env or env, seed, _monitored(env, holder))
            result |= self._scored(episodes)
        if evaluations is not None:
            result["evaluations"] = [*evaluations.points, (model.num_timesteps, evaluations.seconds, result["score"])]
        return result

    def _side_env(self, make_model: MakeModel | None, seed: int) -> tuple[GymEnv, gym.Env | None]:
        """Make an environment for scoring during a run. Return it, and any monitor whose rewards count.

        :param make_model: The candidate, if it adds wrappers. It is called again, only to wrap the new environment.
        """
        with globals_kept():
            env = self.new_env()
            if make_model is None:
                return env, None
            twin = make_model(env, seed=seed)
        return twin.env or env, _monitored(env, _holder_under_candidates_wrappers(twin, env))

    def _episodes(
        self, player: object, env: GymEnv, seed: int, monitor: gym.Env | None = None, n_episodes: int | None = None
    ) -> list[Episode]:
        """Play the episodes that belong to a run's seed. With ``monitor``, the returns are those that it counts."""
        n_episodes = n_episodes or EPISODES
        first_seed = _FIRST_SCORING_SEED + _SCORING_SEEDS_PER_RUN * seed
        return play_same_episodes(player, env, n_episodes, first_seed, self.max_episode_steps, monitor, self.info_keys)

    def _scored(self, episodes: list[Episode]) -> Result:
        columns = as_columns(episodes, self.info_keys)
        measures = {key: float(columns[key].mean()) for key in self.info_keys}
        return {"score": float(columns["return"].mean()), "measures": measures}


def _checked_model(model: object) -> BaseAlgorithm:
    if not isinstance(model, BaseAlgorithm):
        raise TypeError(f"A candidate must return a model, not {model!r:.200}. Pass a controller under `rules=`.")
    return model


def _model_folder(name: str, settings: dict[str, object]) -> str:
    """Name the folder of a candidate's models. Other settings get another, so that no stored run loses its model."""
    safe_name = re.sub(r"[^A-Za-z0-9_-]+", "_", name)[:_LONGEST_NAME_IN_A_PATH]
    digest = hashlib.sha256(json.dumps([name, settings], sort_keys=True).encode()).hexdigest()
    return f"models/{safe_name}_{digest[:8]}"


def _registration_of(env_id: str) -> object:
    """Return what decides the environment that an id makes, with the class itself if it is in the running script."""
    spec = gym.registry.get(env_id)
    if spec is None:
        return None
    is_in_script = str(spec.entry_point).startswith("__main__:")
    creator = load_env_creator(str(spec.entry_point)) if is_in_script else spec.entry_point
    return creator, spec.kwargs, spec.max_episode_steps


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
            pickled[env_id] = sending.pickled(spec)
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
