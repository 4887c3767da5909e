"""Playing a model as it was trained: within its action masks, and with its ``VecNormalize`` statistics."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np
from sb3_contrib import MaskablePPO
from stable_baselines3.common import vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.preprocessing import get_obs_shape
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext._checks import checked, integer
from sb3_ext._vec_envs import as_vec_env
from sb3_ext.algorithms.inspection import normalizer_of
from sb3_ext.exploration import masking

# For environments with no time limit, where a deterministic agent may never finish.
MAX_EPISODE_STEPS = 100_000


def evaluate(model: Any, env: gym.Env | VecEnv | str, n_episodes: int = 10, *, seed: int | None = None) -> np.ndarray:
    """The undiscounted returns of deterministic episodes, in the environment's own units.

    Where there is a ``Monitor``, its episodes and returns count, so Atari's are whole games with unclipped scores.
    An environment with no ``TimeLimit`` is cut after 100,000 steps.

    :param model: A model of this package or of SB3. Its masks and ``VecNormalize`` statistics are applied,
        once, whether or not ``env`` has that wrapper. A model that has none uses the wrapper's.
    :param env: An environment, its id, a Gymnasium ``VectorEnv``, or a ``VecEnv`` with or without ``VecNormalize``.
        No statistics change.
    :param n_episodes: How many episodes to play, shared evenly among the environments.
    :param seed: Seeds the first reset.
    """
    n_episodes = checked("n_episodes", n_episodes, integer(1))
    if isinstance(env, str):
        with gym.make(env) as made:
            return evaluate(model, made, n_episodes, seed=seed)
    player = Player(model, env)  # type: ignore[arg-type]
    if seed is not None:
        player.venv.seed(checked("seed", seed, integer(0)))
    with _fixed_statistics(model, player.venv):
        return np.fromiter(_returns(player, n_episodes), float)


class Player:
    """Stands in for a model in any loop that steps ``venv`` and calls ``predict``, such as ``evaluate_policy``."""

    def __init__(self, model: Any, env: gym.Env | VecEnv):
        venv: Any = as_vec_env(env)
        trained_on = get_obs_shape(model.observation_space)
        # Images that VecNormalize turned into floats were never transposed.
        given = getattr(env, "single_observation_space", env.observation_space)
        if get_obs_shape(given) == trained_on != get_obs_shape(venv.observation_space):
            venv = venv.venv
        self.model, self.venv = model, venv
        self._normalize = None if vec_env.unwrap_vec_normalize(venv) else normalizer_of(model)
        self._masks = getattr(model, "use_masking", isinstance(model, MaskablePPO) and venv.has_attr("action_masks"))
        if self._masks:
            masking.check_offered(venv)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.model, name)

    def normalized(self, observations: Any) -> Any:
        """``venv``'s observations as the model takes them."""
        try:
            return self._normalize(observations) if self._normalize else observations
        except ValueError as error:
            raise ValueError(
                f"The model's VecNormalize statistics do not fit the observations of {self.venv.observation_space}. "
                "If other wrappers went outside VecNormalize, pass the environment wrapped in that same order."
            ) from error

    def predict(self, observation: Any, *more: Any, **options: Any) -> Any:
        if self._masks:
            options["action_masks"] = np.stack(self.venv.env_method("action_masks"))
        return self.model.predict(self.normalized(observation), *more, **options)


@contextmanager
def _fixed_statistics(model: Any, env: VecEnv) -> Iterator[None]:
    """Have a ``VecNormalize`` in ``env`` learn nothing, scale no reward, and use the model's statistics if any."""
    wrapper = vec_env.unwrap_vec_normalize(env)
    attributes = {} if wrapper is None else vars(wrapper)
    before = dict(attributes)
    attributes.update(training=False, norm_reward=False)
    if normalize := normalizer_of(model):
        attributes["normalize_obs"] = normalize
    elif getattr(model, "auto_scale", False):
        attributes["normalize_obs"] = deepcopy
    try:
        yield
    finally:
        attributes.pop("normalize_obs", None)
        attributes.update({name: before[name] for name in before.keys() & {"training", "norm_reward", "normalize_obs"}})


def _returns(player: Player, n_episodes: int) -> Iterator[float]:
    env, n_envs = player.venv, player.venv.num_envs
    monitored = np.logical_or(env.env_is_wrapped(Monitor), vec_env.is_vecenv_wrapped(env, vec_env.VecMonitor))
    limits = np.where(env.env_is_wrapped(gym.wrappers.TimeLimit), np.inf, MAX_EPISODE_STEPS)
    left = (n_episodes + np.arange(n_envs)) // n_envs  # Fixed shares, or short episodes would be favoured.
    while (playing := left > 0).any():  # A VecEnv resets as a whole, so one that was cut waits for the others.
        observations, state, dones = env.reset(), None, np.ones(n_envs, bool)
        totals, lengths = np.zeros((2, n_envs))
        while playing.any():
            actions, state = player.predict(observations, state=state, episode_start=dones, deterministic=True)
            observations, rewards, dones, infos = env.step(actions)
            totals, lengths = totals + rewards, lengths + 1
            for index in np.flatnonzero(playing & (dones | (lengths >= limits))):
                ended = dones[index] and (not monitored[index] or "episode" in infos[index])  # Not just a lost life.
                if ended or lengths[index] >= limits[index]:
                    yield infos[index]["episode"]["r"] if ended and monitored[index] else totals[index]
                    left[index] -= 1
                    totals[index] = lengths[index] = 0
                    playing[index] = ended and left[index] > 0
