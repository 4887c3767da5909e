"""``evaluate`` and ``evaluate_episodes``, and their variant with fixed episodes that ``KeepBest`` and ``study`` use."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import gymnasium as gym
import numpy as np
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.envs.actions import actions_for
from sb3_ext.envs.any_env import check_is_env
from sb3_ext.envs.vec_envs import as_vec_env, borrowed
from sb3_ext.evaluation.episodes import Episode, episode_loop
from sb3_ext.evaluation.measures import checked_info_keys
from sb3_ext.evaluation.playing import ControllerAsModel, Player, with_fixed_statistics
from sb3_ext.evaluation.spaces import check_spaces
from sb3_ext.loading.experts import make_expert
from sb3_ext.utils.checks import checked, integer, nearest
from sb3_ext.utils.global_generators import globals_kept


def evaluate(
    model: object,
    env: gym.Env | VecEnv | str,
    n_episodes: int = 10,
    *,
    seed: int | None = None,
    max_episode_steps: int | None = None,
) -> np.ndarray:
    """Play whole episodes with deterministic actions, and return the undiscounted return of each.

    The returns are in the environment's own units: wrappers that normalise do not scale the rewards here, and their
    statistics do not change. If there is a ``Monitor``, the rewards count as it sees them, so Atari's scores are not
    clipped. Under Atari's life wrapper, an episode is a whole game.

    A model plays as it was trained. It gets its action masks, and its observations are normalised exactly once with its
    own statistics, whether or not ``env`` has ``VecNormalize`` or Gymnasium's ``NormalizeObservation``. A model that
    has no statistics uses those of the wrapper in ``env``.

    :param model: A model of this package or of SB3, or anything else that ``expert=`` takes, such as a controller: a
        function from a batch of raw observations to actions. A controller gets the action masks if it has a parameter
        named ``action_masks``. If it has a method ``reset``, that is called before each episode, and each environment
        of a vector environment gets a copy of its own.
    :param env: An environment, its id, a Gymnasium ``VectorEnv``, or a ``VecEnv``. It must have the model's spaces.
    :param n_episodes: How many episodes to play. A vector environment shares them evenly among its environments.
    :param seed: The seed of the first reset.
    :param max_episode_steps: End an episode after this many steps. Without this or a ``TimeLimit`` wrapper, an episode
        that has not ended after 100,000 steps raises an error.
    :return: An array of ``n_episodes`` returns.
    """
    return evaluate_episodes(model, env, n_episodes, seed=seed, max_episode_steps=max_episode_steps)["return"]


def evaluate_episodes(
    model: object,
    env: gym.Env | VecEnv | str,
    n_episodes: int = 10,
    *,
    seed: int | None = None,
    info_keys: Sequence[str] = (),
    max_episode_steps: int | None = None,
) -> dict[str, np.ndarray]:
    """Play episodes as ``evaluate`` does, and measure each by your own yardsticks, such as its cost or its violations.

    The arguments ``model``, ``env``, ``n_episodes``, ``seed`` and ``max_episode_steps`` are those of ``evaluate``.

    :param info_keys: Names of numbers in the environment's ``info``. Each is summed over an episode's steps, except
        ``is_success``, which has the last step's value. A step that lacks one counts as 0, and a name that no step
        has is an error.
    :return: The arrays ``return`` and ``length``, and one for each of ``info_keys``, with an entry for each episode.
    """
    info_keys = checked_info_keys(info_keys)
    n_episodes = checked("n_episodes", n_episodes, integer(1))
    if seed is not None:
        seed = checked("seed", seed, integer(0))
    with playing(model, env) as player, episode_loop(player.venv, max_episode_steps, None, info_keys) as loop:
        episodes = loop.play(partial(player.predict, deterministic=True), n_episodes, seed)
    check_measured(episodes, info_keys)
    return as_columns(episodes, info_keys)


def play_same_episodes(
    model: object,
    env: gym.Env | VecEnv | str,
    n_episodes: int,
    seed: int,
    max_episode_steps: int | None = None,
    monitor: gym.Env | None = None,
    info_keys: Sequence[str] = (),
) -> list[Episode]:
    """Play as ``evaluate`` does, with a seed for each episode, so that how one is played changes no other.

    The global generators are seeded too, for an environment that draws from them, and then go on from where they were.

    :param monitor: The ``Monitor`` whose rewards count, if ``env`` is one environment that has several.
    """
    episodes: list[Episode] = []
    with (
        globals_kept(),
        playing(model, env) as player,
        episode_loop(player.venv, max_episode_steps, monitor, info_keys) as loop,
    ):
        predict = partial(player.predict, deterministic=True)
        while len(episodes) < n_episodes:
            next_seed = seed + len(episodes)
            set_random_seed(next_seed)
            episodes += loop.play_seeded(predict, n_episodes - len(episodes), next_seed)
    return episodes


def returns_of(episodes: list[Episode]) -> np.ndarray:
    """Collect the episodes' returns in an array."""
    return np.array([episode.total_reward for episode in episodes], float)


def as_columns(episodes: list[Episode], info_keys: Sequence[str]) -> dict[str, np.ndarray]:
    """Arrange episodes as ``evaluate_episodes`` returns them."""
    columns = {"return": returns_of(episodes), "length": np.array([episode.length for episode in episodes])}
    for key in info_keys:
        columns[key] = np.array([episode.measures.get(key, 0.0) for episode in episodes])
    return columns


def check_measured(episodes: list[Episode], info_keys: Sequence[str]) -> None:
    """Raise if no step of these episodes had one of the keys, which is then most likely misspelt."""
    for key in info_keys:
        if not any(key in episode.measures for episode in episodes):
            known = [str(name) for name in episodes[-1].final_info]
            raise ValueError(
                f"`info_keys` has {key!r}, but no step's `info` had it. The last step's had {known!s:.500}."
                f"{nearest(key, known)} If it marks a rare event, give it as 0 at the other steps."
            )


@contextmanager
def playing(model: object, env: gym.Env | VecEnv | str) -> Iterator[Player]:
    """Give a player for a model, the path of one, or a controller. Afterwards ``env`` is as it was."""
    with ExitStack() as stack:
        if isinstance(env, str):
            env = stack.enter_context(gym.make(env))
        check_is_env(env)
        stack.enter_context(borrowed(env))
        is_model = hasattr(model, "predict") and hasattr(model, "observation_space")
        if not is_model:
            venv = as_vec_env(env)
            expert = make_expert(model, venv.observation_space, actions_for(venv.action_space))
            if isinstance(model, str | os.PathLike):
                model = expert.source  # The model that was loaded from this path.
            else:
                model = ControllerAsModel(expert, venv)
                env = venv
        check_spaces(model, Player(model, env).venv)
        yield stack.enter_context(with_fixed_statistics(model, env))
