"""Callbacks for ``learn`` and ``learn_offline``."""

import math
from contextlib import suppress
from typing import NamedTuple

import gymnasium as gym
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.envs.any_env import check_is_env
from sb3_ext.envs.layers import layers_of
from sb3_ext.evaluation.copying import CopyError, faithful_copy
from sb3_ext.evaluation.episodes import checked_limit
from sb3_ext.evaluation.scoring import play_same_episodes, returns_of
from sb3_ext.evaluation.snapshots import Snapshot
from sb3_ext.utils import sb3_internals
from sb3_ext.utils.checks import checked, integer

__all__ = ["KeepBest"]

_FINALISTS = 3
# Far from the seeds that people train and report on.
_SEED, _FINAL_SEED = 2**30, 2**30 + 2**20


class _Candidate(NamedTuple):
    score: float
    step: int
    snapshot: Snapshot


def _rank(candidate: _Candidate) -> tuple[float, int]:
    """Among equals, the one that has learnt longest."""
    return candidate.score, candidate.step


class KeepBest(BaseCallback):
    """Scores the model now and then, and leaves it at its best when ``learn`` ends, also by Ctrl-C or an error.

    Every check plays the same whole episodes. The three best and the last then play twice as many new ones, so that
    luck does not decide. The weights come back with their optimisers and their statistics of ``auto_scale`` or
    normalisation. The buffer, the step count and ``history`` stay those of the whole run, which goes as it would
    without this callback. Each call of ``learn`` starts afresh, and the model that it finds is the first candidate.

    Afterwards ``scores`` has each check's mean return by step, and ``best_step`` is the one that was kept.

    :param env: An environment or its id, as for ``evaluate``. If it is the one that trains, a copy plays. One whose
        copy may differ from it, as MuJoCo's does, is refused.
    :param n_episodes: Episodes in a check.
    :param n_checks: How many checks are spread over the run, after the one at its start.
    :param max_episode_steps: Where to end an episode that the environment has not ended, as for ``evaluate``.
    """

    def __init__(
        self,
        env: gym.Env | VecEnv | str,
        n_episodes: int = 10,
        n_checks: int = 20,
        *,
        max_episode_steps: int | None = None,
    ):
        super().__init__()
        if not isinstance(env, str):
            check_is_env(env)
        self.env = self._played = env
        self.n_episodes = checked("n_episodes", n_episodes, integer(1))
        self.n_checks = checked("n_checks", n_checks, integer(1))
        self.max_episode_steps = checked_limit(max_episode_steps)
        self.scores: dict[int, float] = {}
        self.best_step: int | None = None
        self._best: list[_Candidate] = []

    def _on_training_start(self) -> None:
        self.scores, self.best_step, self._best = {}, None, []
        self._played = _apart(self.env, self.model)
        self._last_step = sb3_internals.last_step(self.model)
        self._every = max(math.ceil((self._last_step - self.model.num_timesteps) / self.n_checks), 1)
        self._check()

    def _on_step(self) -> bool:
        if self._due <= self.num_timesteps < self._last_step:  # The last one waits for the last update.
            self._check()
        return True

    def _on_training_end(self) -> None:
        last = self._check()
        try:
            finalists = {id(each): each for each in (*self._best, last) if each is not None}.values()
            self._best = sorted(map(self._rescored, finalists), key=_rank)
        finally:
            self.restore()

    def on_training_failure(self) -> None:
        """There is no final round. What has failed may fail again, and must not hide the first error."""
        if self._best:
            try:
                with suppress(Exception):
                    self._check()
            finally:
                self.restore()

    def restore(self) -> None:
        """Put back the best so far. Needed only when ``learn`` of one of SB3's own classes did not reach its end."""
        if self._best:
            best, self._best = self._best[-1], []
            best.snapshot.restore(self.model)
            self.best_step = best.step

    def _check(self) -> _Candidate | None:
        step, snapshot = self.model.num_timesteps, Snapshot(self.model)
        self._due = step + self._every
        if snapshot.has_nan():
            return None
        self.scores[step] = score = self._score(self.n_episodes, _SEED)
        self.logger.record("keep_best/score", score)
        candidate = _Candidate(score, step, snapshot)
        self._best = sorted([*self._best, candidate], key=_rank)[-_FINALISTS:]
        return candidate

    def _rescored(self, candidate: _Candidate) -> _Candidate:
        candidate.snapshot.restore(self.model)
        return candidate._replace(score=self._score(2 * self.n_episodes, _FINAL_SEED))

    def _score(self, n_episodes: int, seed: int) -> float:
        episodes = play_same_episodes(self.model, self._played, n_episodes, seed, self.max_episode_steps)
        score = float(returns_of(episodes).mean())
        return -math.inf if math.isnan(score) else score


def _apart(env: gym.Env | VecEnv | str, model: BaseAlgorithm) -> gym.Env | VecEnv | str:
    """Playing in the training environment would cut its episodes, and seeding it would repeat them."""
    if isinstance(env, str) or not {*map(id, layers_of(env))} & {*map(id, layers_of(model.env))}:
        return env
    try:
        return faithful_copy(env)
    except CopyError as error:
        raise ValueError(
            f"`KeepBest` was given the training environment, and cannot play in a copy of it: {error}. "
            "Give it an environment of its own."
        ) from error
