"""Scoring a model or a rule."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import gymnasium as gym
import numpy as np
from stable_baselines3.common import vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext._checks import checked, integer
from sb3_ext._random import globals_kept
from sb3_ext._vec_envs import as_vec_env
from sb3_ext.algorithms.playing import Player, RuleAsModel, with_fixed_statistics
from sb3_ext.algorithms.rebuild import make_expert

# For environments with no time limit, where a deterministic agent may never finish.
MAX_EPISODE_STEPS = 100_000


def evaluate(
    model: object, env: gym.Env | VecEnv | str, n_episodes: int = 10, *, seed: int | None = None
) -> np.ndarray:
    """The undiscounted returns of deterministic episodes, in the environment's own units.

    Where there is a ``Monitor``, its episodes and returns count, so Atari's are whole games with unclipped scores.
    An environment with no ``TimeLimit`` is cut after 100,000 steps.

    :param model: A model of this package or of SB3. Its masks apply, and so do its statistics from ``VecNormalize`` or
        Gymnasium's ``NormalizeObservation``: once, whichever of these ``env`` has. A model that has none uses the
        wrapper's. Or a rule: anything that ``expert=`` takes, such as a function from a batch of raw observations to
        actions. It gets the masks if it has an ``action_masks`` parameter.
    :param env: An environment, its id, a Gymnasium ``VectorEnv``, or a ``VecEnv``. Wrappers that normalise scale no
        reward here, and their statistics do not change.
    :param n_episodes: How many episodes to play, shared evenly among the environments.
    :param seed: Seeds the first reset.
    """
    n_episodes = checked("n_episodes", n_episodes, integer(1))
    with _playing(model, env) as player:
        if seed is not None:
            player.venv.seed(checked("seed", seed, integer(0)))
        return np.fromiter(_returns(player, n_episodes, MAX_EPISODE_STEPS), float)


def on_same_episodes(
    model: object, env: gym.Env | VecEnv | str, n_episodes: int, seed: int, max_steps: int = MAX_EPISODE_STEPS
) -> np.ndarray:
    """As ``evaluate``, with a seed for each episode, so that how one is played changes no other.

    The global generators are seeded too, for an environment that draws from them, and then go on from where they were.
    """
    returns: list[float] = []
    with globals_kept(), _playing(model, env) as player:
        while len(returns) < n_episodes:
            set_random_seed(seed + len(returns))
            player.venv.seed(seed + len(returns))
            returns += _returns(player, player.venv.num_envs, max_steps)
    return np.array(returns, float)


@contextmanager
def _playing(model: object, env: gym.Env | VecEnv | str) -> Iterator[Player]:
    if isinstance(env, str):
        with gym.make(env) as made, _playing(model, made) as player:
            yield player
        return
    if not (hasattr(model, "predict") and hasattr(model, "observation_space")):
        venv = as_vec_env(env)
        expert = make_expert(model, venv.observation_space, venv.action_space)
        is_saved = isinstance(model, str | os.PathLike)
        model, env = (expert.source, env) if is_saved else (RuleAsModel(expert, venv), venv)
    with with_fixed_statistics(model, env) as player:
        yield player


def _returns(player: Player, n_episodes: int, max_steps: int) -> Iterator[float]:
    env, n_envs = player.venv, player.venv.num_envs
    monitored = np.logical_or(env.env_is_wrapped(Monitor), vec_env.is_vecenv_wrapped(env, vec_env.VecMonitor))
    limits = np.where(env.env_is_wrapped(gym.wrappers.TimeLimit), np.inf, max_steps)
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
