"""Scoring a model or a rule."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import gymnasium as gym
import numpy as np
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.envs.any_env import check_is_env
from sb3_ext.envs.vec_envs import as_vec_env, borrowed
from sb3_ext.evaluation.episodes import Episode, episode_loop
from sb3_ext.evaluation.playing import Player, RuleAsModel, with_fixed_statistics
from sb3_ext.evaluation.spaces import check_spaces
from sb3_ext.loading.experts import make_expert
from sb3_ext.utils.checks import checked, integer
from sb3_ext.utils.global_generators import globals_kept


def evaluate(
    model: object,
    env: gym.Env | VecEnv | str,
    n_episodes: int = 10,
    *,
    seed: int | None = None,
    max_episode_steps: int | None = None,
) -> np.ndarray:
    """The undiscounted returns of whole, deterministic episodes, in the environment's own units.

    Where there is a ``Monitor``, its rewards count, so Atari's scores are unclipped. An episode under Atari's life
    wrapper is a whole game.

    :param model: A model of this package or of SB3. Its masks apply, and so do its statistics from ``VecNormalize`` or
        Gymnasium's ``NormalizeObservation``: once, whichever of these ``env`` has. A model that has none uses the
        wrapper's. Or a rule: anything that ``expert=`` takes, such as a function from a batch of raw observations to
        actions. It gets the masks if it has an ``action_masks`` parameter.
    :param env: An environment, its id, a Gymnasium ``VectorEnv``, or a ``VecEnv``. It must have the model's spaces.
        Wrappers that normalise scale no reward here, and their statistics do not change.
    :param n_episodes: How many episodes to play, shared evenly among the environments.
    :param seed: Seeds the first reset.
    :param max_episode_steps: Where to end an episode that the environment has not ended. Without it or a
        ``TimeLimit``, 100,000 steps with no end are an error.
    """
    n_episodes = checked("n_episodes", n_episodes, integer(1))
    if seed is not None:
        seed = checked("seed", seed, integer(0))
    with playing(model, env) as player, episode_loop(player.venv, max_episode_steps) as loop:
        episodes = loop.play(partial(player.predict, deterministic=True), n_episodes, seed)
    return returns_of(episodes)


def play_same_episodes(
    model: object,
    env: gym.Env | VecEnv | str,
    n_episodes: int,
    seed: int,
    max_episode_steps: int | None = None,
    monitor: gym.Env | None = None,
) -> list[Episode]:
    """Play as ``evaluate`` does, with a seed for each episode, so that how one is played changes no other.

    The global generators are seeded too, for an environment that draws from them, and then go on from where they were.

    :param monitor: The ``Monitor`` whose rewards count, if ``env`` is one environment that has several.
    """
    episodes: list[Episode] = []
    with globals_kept(), playing(model, env) as player, episode_loop(player.venv, max_episode_steps, monitor) as loop:
        predict = partial(player.predict, deterministic=True)
        while len(episodes) < n_episodes:
            next_seed = seed + len(episodes)
            set_random_seed(next_seed)
            episodes += loop.play_seeded(predict, n_episodes - len(episodes), next_seed)
    return episodes


def returns_of(episodes: list[Episode]) -> np.ndarray:
    return np.array([episode.total_reward for episode in episodes], float)


@contextmanager
def playing(model: object, env: gym.Env | VecEnv | str) -> Iterator[Player]:
    """Give a player for a model, the path of one, or a rule. Afterwards ``env`` is as it was."""
    with ExitStack() as stack:
        if isinstance(env, str):
            env = stack.enter_context(gym.make(env))
        check_is_env(env)
        stack.enter_context(borrowed(env))
        if not (hasattr(model, "predict") and hasattr(model, "observation_space")):
            venv = as_vec_env(env)
            expert = make_expert(model, venv.observation_space, venv.action_space)
            if isinstance(model, str | os.PathLike):
                model = expert.source
            else:
                model = RuleAsModel(expert, venv)
                env = venv
        check_spaces(model, Player(model, env).venv)
        yield stack.enter_context(with_fixed_statistics(model, env))
