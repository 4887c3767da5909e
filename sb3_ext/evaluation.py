"""Scoring a model."""

from collections.abc import Iterator

import gymnasium as gym
import numpy as np
from stable_baselines3.common import vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext._checks import checked, integer
from sb3_ext.algorithms.playing import Player, with_fixed_statistics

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
        wrapper's.
    :param env: An environment, its id, a Gymnasium ``VectorEnv``, or a ``VecEnv``. Wrappers that normalise scale no
        reward here, and their statistics do not change.
    :param n_episodes: How many episodes to play, shared evenly among the environments.
    :param seed: Seeds the first reset.
    """
    n_episodes = checked("n_episodes", n_episodes, integer(1))
    if isinstance(env, str):
        with gym.make(env) as made:
            return evaluate(model, made, n_episodes, seed=seed)
    with with_fixed_statistics(model, env) as player:  # type: ignore[arg-type]
        if seed is not None:
            player.venv.seed(checked("seed", seed, integer(0)))
        return np.fromiter(_returns(player, n_episodes), float)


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
