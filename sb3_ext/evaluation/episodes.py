"""The loop that plays episodes outside training, for evaluating, recording and plotting.

It steps a vector environment with a ``predict`` function. A ``Scorekeeper`` for each environment says when an episode
is really over, and what its return is.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.envs.any_env import seed_next_reset
from sb3_ext.envs.gymnasium_vector import FromVectorEnv
from sb3_ext.envs.step_results import Info
from sb3_ext.envs.vec_envs import borrowed
from sb3_ext.evaluation.measures import add_measures
from sb3_ext.evaluation.rewards import exact_rewards
from sb3_ext.evaluation.scorekeepers import Scorekeeper, scorekeepers_for
from sb3_ext.utils.checks import checked, integer
from sb3_ext.utils.patching import replaced
from sb3_ext.utils.type_aliases import Infos, MemoryState, Observations

# An episode that is still going after this many steps is taken to be endless, unless a `TimeLimit` allows more.
MAX_EPISODE_STEPS = 100_000


class Predict(Protocol):
    """SB3's ``predict``, for a batch of observations."""

    def __call__(
        self, observations: Any, /, *, state: MemoryState, episode_start: np.ndarray
    ) -> tuple[np.ndarray, MemoryState]: ...


@dataclass(frozen=True)
class Episode:
    """A whole episode. Under Atari's life wrapper, that is a game with all its lives."""

    total_reward: float
    length: int
    final_info: Info
    #: The measure of each of the loop's ``info_keys`` that some step of the episode had.
    measures: dict[str, float]


@dataclass(frozen=True)
class Step:
    """One step of all the environments, as the vector environment gave it."""

    actions: np.ndarray
    next_observations: Observations
    rewards: np.ndarray
    dones: np.ndarray
    infos: Infos
    #: Which environments' episodes end here only because of ``max_episode_steps``.
    is_cut: np.ndarray


def checked_max_episode_steps(max_episode_steps: int | None) -> int | None:
    """Validate the argument ``max_episode_steps``."""
    if max_episode_steps is None:
        return None
    return checked("max_episode_steps", max_episode_steps, integer(1))


class EpisodeLoop:
    """Plays whole episodes in one vector environment. Get one from ``episode_loop``.

    :param scorekeepers: One for each environment.
    :param counted_rewards: Maps the rewards of the latest step to those that count. See ``exact_rewards``.
    :param max_episode_steps: Where to cut an episode. If None, an endless episode is an error.
    :param info_keys: The entries of ``info`` to measure in each episode.
    """

    def __init__(
        self,
        env: VecEnv,
        scorekeepers: list[Scorekeeper],
        counted_rewards: Callable[[np.ndarray], np.ndarray],
        max_episode_steps: int | None,
        info_keys: Sequence[str],
    ):
        self.env = env
        self._info_keys = info_keys
        self._scorekeepers = scorekeepers
        self._counted_rewards = counted_rewards
        self._max_episode_steps = max_episode_steps
        self._limits = [max_episode_steps or _endless_length(scorekeeper) for scorekeeper in scorekeepers]

    def play(
        self,
        predict: Predict,
        n_episodes: int,
        seed: int | None = None,
        on_step: Callable[[Step], None] | None = None,
    ) -> list[Episode]:
        """Play episodes, and return them in the order in which they ended.

        :param seed: Seeds the first reset.
        :param on_step: Called after each step.
        """
        # Each environment has a fixed share. Taking the first episodes to end would favour the short ones.
        n_envs = self.env.num_envs
        remaining = (n_episodes + np.arange(n_envs)) // n_envs
        episodes: list[Episode] = []
        while remaining.any():
            episodes += self._play_from_reset(predict, remaining, seed, on_step)
            seed = None
        return episodes

    def play_seeded(self, predict: Predict, n_episodes: int, seed: int) -> list[Episode]:
        """Play one episode in each of the first ``n_episodes`` environments, from ``seed``, ``seed + 1`` and so on."""
        remaining = (np.arange(self.env.num_envs) < n_episodes).astype(int)
        return list(self._play_from_reset(predict, remaining, seed, None))

    def _play_from_reset(
        self, predict: Predict, remaining: np.ndarray, seed: int | None, on_step: Callable[[Step], None] | None
    ) -> Iterator[Episode]:
        """Reset, and play until each environment has played its share or needs another reset.

        A vector environment resets only as a whole, so one that stops playing takes steps that do not count.

        :param remaining: How many episodes each environment has yet to play. It is counted down in place.
        """
        n_envs = self.env.num_envs
        observations = self._reset(seed)
        state = None
        dones = np.ones(n_envs, bool)
        lengths = [0] * n_envs
        measures: list[dict[str, float]] = [{} for _ in range(n_envs)]
        playing = remaining > 0
        # The last info of each environment that was done, until its scorekeeper says whether the episode is over.
        undecided: dict[int, Info] = {}

        while playing.any():
            actions, state = predict(observations, state=state, episode_start=dones)
            observations, rewards, dones, infos = self.env.step(actions)  # type: ignore[assignment]
            counted = self._counted_rewards(rewards)
            took_autoreset_step, awaits_reset = self._autoresets()
            is_cut = np.zeros(n_envs, bool)

            for index in playing.nonzero()[0].tolist():
                # Count the step.
                scorekeeper = self._scorekeepers[index]
                info = infos[index]
                if index not in took_autoreset_step:
                    scorekeeper.add(float(counted[index]))
                    lengths[index] += 1
                    add_measures(measures[index], info, self._info_keys)
                if dones[index]:
                    undecided[index] = info
                if index in awaits_reset and scorekeeper.needs_the_reset():
                    continue

                # Find out whether the episode has ended, or has to be cut.
                total = None
                if index in undecided:
                    info = undecided.pop(index)
                    total = scorekeeper.final_return(info)
                if total is None and lengths[index] >= self._limits[index]:
                    self._check_may_cut(lengths[index])
                    total = scorekeeper.return_so_far()
                    is_cut[index] = True
                if total is None:
                    continue

                # Report it, and go on only if this environment has begun another episode that is needed.
                yield Episode(total, lengths[index], info, measures[index])
                remaining[index] -= 1
                playing[index] = remaining[index] > 0 and scorekeeper.has_restarted and not is_cut[index]
                lengths[index] = 0
                measures[index] = {}
                scorekeeper.begin_episode()

            if on_step is not None:
                on_step(Step(actions, observations, rewards, dones, infos, is_cut))

    def _reset(self, seed: int | None) -> Observations:
        """Start a new episode in every environment, wherever it stood."""
        for scorekeeper in self._scorekeepers:
            scorekeeper.prepare_reset()
        observations = self._seeded_reset(seed)
        repaired = [  # A list, so that `any` does not stop at the first.
            scorekeeper.repair_reset(None if seed is None else seed + index)
            for index, scorekeeper in enumerate(self._scorekeepers)
        ]
        if any(repaired):
            for scorekeeper in self._scorekeepers:
                scorekeeper.prepare_reset()
            observations = self._seeded_reset(seed)
        for scorekeeper in self._scorekeepers:
            scorekeeper.begin_episode()
        return observations

    def _seeded_reset(self, seed: int | None) -> Any:
        if seed is not None:
            seed_next_reset(self.env, seed)
        return self.env.reset()

    def _autoresets(self) -> tuple[set[int], set[int]]:
        """Return the environments whose latest step was an autoreset step, and those whose next step will be."""
        core = self.env.unwrapped
        if not isinstance(core, FromVectorEnv):
            return set(), set()
        return _indices(core.gaps), _indices(core.waiting)

    def _check_may_cut(self, length: int) -> None:
        """Raise an error unless the caller has asked for long episodes to be cut."""
        if self._max_episode_steps is None:
            raise ValueError(
                f"An episode has not ended after {length:,} steps, so it has no return. Give the "
                "environment a time limit with Gymnasium's `TimeLimit` wrapper, or pass `max_episode_steps=`. On the "
                "command line, pass `--env-kwargs max_episode_steps:N`."
            )


@contextmanager
def episode_loop(
    env: VecEnv, max_episode_steps: int | None = None, monitor: gym.Env | None = None, info_keys: Sequence[str] = ()
) -> Iterator[EpisodeLoop]:
    """Give a loop that plays in ``env``, and afterwards undo what it had to change there.

    :param max_episode_steps: Where to end an episode that is still going. By default an endless one is an error.
    :param monitor: The ``Monitor`` whose rewards count, if ``env`` is one environment that has several.
    :param info_keys: The entries of ``info`` to measure in each episode.
    """
    max_episode_steps = checked_max_episode_steps(max_episode_steps)
    scorekeepers = scorekeepers_for(env, monitor)

    def before_reset(index: int) -> None:
        scorekeepers[index].before_reset()

    with ExitStack() as stack:
        stack.enter_context(borrowed(env))
        # A scorekeeper that can reach its environment reads it at an episode's end, before the automatic reset.
        if scorekeepers[0].env is not None:
            stack.enter_context(replaced(env.unwrapped, episode_end_hook=before_reset))
        counted_rewards = stack.enter_context(exact_rewards(env))
        yield EpisodeLoop(env, scorekeepers, counted_rewards, max_episode_steps, info_keys)


def _endless_length(scorekeeper: Scorekeeper) -> int:
    """Return the length at which an episode counts as endless.

    There is one even under a ``TimeLimit``, because an outer wrapper may hide the truncation.
    """
    env = scorekeeper.env
    if env is None or not env.has("_max_episode_steps"):
        return MAX_EPISODE_STEPS
    return max(MAX_EPISODE_STEPS, env.get("_max_episode_steps") or 0)


def _indices(marks: np.ndarray | None) -> set[int]:
    """Return the indices at which a boolean array is true."""
    return set() if marks is None else set(marks.nonzero()[0].tolist())
