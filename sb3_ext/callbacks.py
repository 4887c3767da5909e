"""Callbacks for ``learn`` and ``learn_offline``."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import gymnasium as gym
import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.envs.any_env import check_is_env
from sb3_ext.envs.layers import layers_of
from sb3_ext.evaluation.copying import CopyError, faithful_copy
from sb3_ext.evaluation.episodes import Episode, checked_max_episode_steps
from sb3_ext.evaluation.measures import checked_info_keys
from sb3_ext.evaluation.scoring import as_columns, check_measured, play_same_episodes
from sb3_ext.evaluation.snapshots import Snapshot
from sb3_ext.training.callback_turns import OccasionalCallback
from sb3_ext.utils import sb3_internals
from sb3_ext.utils.checks import checked, integer

__all__ = ["KeepBest"]

# The checks in a run, unless they would cost more than the training between them.
_MOST_CHECKS = 20
# An update of a small network takes about as long as playing this many steps.
_STEPS_PER_UPDATE = 10
# How many of the best candidates are kept for the final round. Each costs a copy of the weights and optimisers.
_N_FINALISTS = 3
# The final round plays this many times the episodes of a check, so that its scores are less noisy.
_FINAL_ROUND_FACTOR = 2
# The first seed of each check's episodes. It is far from the seeds that people train and report on.
_CHECK_SEED = 2**30
# The first seed of the final round's episodes, which are new ones: the finalists were selected on those of the checks.
_FINAL_ROUND_SEED = 2**30 + 2**20


class _Candidate(NamedTuple):
    """The model as it was at one check."""

    score: float
    step: int
    snapshot: Snapshot

    def rank(self) -> tuple[float, int]:
        """Return a key that is larger for a better candidate. At equal scores, the later one is better."""
        return self.score, self.step


class KeepBest(OccasionalCallback):
    """Evaluates the model during training, and restores its best weights when training ends.

    Each check plays the same seeded episodes. At the end, the three best candidates and the final model play twice as
    many new episodes, so that a lucky check does not decide, and the winner is restored. If Ctrl-C or an error ends
    training, the candidate with the best check is restored.

    The weights are restored together with their optimisers, and with the statistics of ``auto_scale`` or
    normalisation. The replay buffer, the step count and ``history`` remain those of the whole run. The checks do not
    change the course of training. Each call of ``learn`` starts afresh, with the model as it is then as the first
    candidate.

    Afterwards, ``scores`` maps the step of each check to its score, and ``best_step`` is the step that was kept.

    :param env: The environment to evaluate in, or its id, as for ``evaluate``. If you pass the training environment, a
        copy of it is used. That is an error if it cannot be copied exactly, as MuJoCo's environments cannot.
    :param n_episodes: How many episodes each check plays.
    :param n_checks: How many checks to spread evenly over the run, besides the one at its start. By default there
        are 20, or fewer in a short run where they would take longer than the training itself.
    :param max_episode_steps: End an episode after this many steps, as for ``evaluate``.
    :param info_keys: The entries of ``info`` that ``score`` needs, as for ``evaluate_episodes``. Each is logged.
    :param score: Turns the dict that ``evaluate_episodes`` gives into a number, of which higher is better, as in
        ``lambda episodes: -episodes["cost"].mean()``. The default is the mean return.
    """

    def __init__(
        self,
        env: gym.Env | VecEnv | str,
        n_episodes: int = 10,
        n_checks: int | None = None,
        *,
        max_episode_steps: int | None = None,
        info_keys: Sequence[str] = (),
        score: Callable[[dict[str, np.ndarray]], float] | None = None,
    ):
        super().__init__()
        if not isinstance(env, str):
            check_is_env(env)
        self.env = env
        self.n_episodes = checked("n_episodes", n_episodes, integer(1))
        self.n_checks = None if n_checks is None else checked("n_checks", n_checks, integer(1))
        self.max_episode_steps = checked_max_episode_steps(max_episode_steps)
        self.info_keys = checked_info_keys(info_keys, taken=["score"])
        if score is not None and not callable(score):
            raise ValueError(f"`score` must be a function of the episodes' measures, not {score!r:.200}")
        self.score = score
        self.scores: dict[int, float] = {}
        self.best_step: int | None = None
        self._next_check = 0  # A value of `num_timesteps`.
        self._eval_env = env  # `env`, or a copy of it.
        self._finalists: list[_Candidate] = []  # The best is the last.

    def _on_training_start(self) -> None:
        self.scores = {}
        self.best_step = None
        self._finalists = []
        self._eval_env = _separate_from_training(self.env, self.model)
        self._last_step = sb3_internals.last_step(self.model)
        n_steps = self._last_step - self.model.num_timesteps
        self._cost_at_next_check = 0  # A check is left out until training has cost as much as the last check did.
        self._steps_per_check = max(math.ceil(n_steps / (self.n_checks or _MOST_CHECKS)), 1)
        self._check()

    def _next_turn(self) -> int:
        return self._next_check

    def _on_step(self) -> bool:
        # The check at the last step is left to `_on_training_end`, which comes after the last update.
        if self._next_check <= self.num_timesteps < self._last_step:
            if self._training_cost() >= self._cost_at_next_check:
                self._check()
            else:
                self._next_check = self.num_timesteps + self._steps_per_check
        return True

    def _on_training_end(self) -> None:
        last = self._check()
        try:
            finalists = list(self._finalists)
            if last is not None and not any(finalist is last for finalist in finalists):
                finalists.append(last)
            self._finalists = sorted(map(self._play_final_round, finalists), key=_Candidate.rank)
        finally:
            self.restore()

    def on_training_failure(self) -> None:
        """Restore the best candidate, with no final round. This package's models call it on Ctrl-C or an error."""
        if not self._finalists:
            return
        try:
            with suppress(Exception):  # What has failed may fail again, and must not hide the first error.
                self._check()
        finally:
            self.restore()

    def restore(self) -> None:
        """Restore the best candidate so far.

        This happens by itself, except when Ctrl-C or an error ends ``learn`` of one of SB3's own classes.
        """
        if not self._finalists:
            return
        best = self._finalists[-1]
        self._finalists = []
        best.snapshot.restore(self.model)
        self.best_step = best.step

    def _check(self) -> _Candidate | None:
        """Score the model as it is now, and keep it if it is among the best. Return None if its weights have NaN."""
        step = self.model.num_timesteps
        snapshot = Snapshot(self.model)
        self._next_check = step + self._steps_per_check
        if snapshot.has_nan():
            return None
        episodes = self._play(self.n_episodes, _CHECK_SEED)
        if self.n_checks is None:
            self._cost_at_next_check = self._training_cost() + sum(episode.length for episode in episodes)
        if not self.scores:  # Only at first, since a better policy may never meet an event again.
            check_measured(episodes, self.info_keys)
        columns = as_columns(episodes, self.info_keys)
        for key in self.info_keys:
            self.logger.record(f"keep_best/{key}", columns[key].mean())
        score = self._score(columns)
        self.scores[step] = score
        self.logger.record("keep_best/score", score)
        candidate = _Candidate(score, step, snapshot)
        self._finalists = sorted([*self._finalists, candidate], key=_Candidate.rank)[-_N_FINALISTS:]
        return candidate

    def _training_cost(self) -> int:
        """Estimate the cost of all training so far, in played steps. Unlike seconds, these repeat with the seed."""
        return self.model.num_timesteps + _STEPS_PER_UPDATE * sb3_internals.n_updates(self.model)

    def _play_final_round(self, candidate: _Candidate) -> _Candidate:
        """Load a candidate into the model, and return it with its score on the final round's episodes."""
        candidate.snapshot.restore(self.model)
        episodes = self._play(_FINAL_ROUND_FACTOR * self.n_episodes, _FINAL_ROUND_SEED)
        return candidate._replace(score=self._score(as_columns(episodes, self.info_keys)))

    def _play(self, n_episodes: int, seed: int) -> list[Episode]:
        return play_same_episodes(
            self.model, self._eval_env, n_episodes, seed, self.max_episode_steps, info_keys=self.info_keys
        )

    def _score(self, columns: dict[str, np.ndarray]) -> float:
        """Score the episodes of a check. NaN becomes minus infinity, so that it ranks last."""
        value = np.asarray(columns["return"].mean() if self.score is None else self.score(columns))
        if value.shape != () or value.dtype.kind not in "biuf":
            raise ValueError(f"`score` must return one number for all the episodes, such as a mean, not {value!r:.200}")
        return -math.inf if math.isnan(value) else float(value)


def _separate_from_training(env: gym.Env | VecEnv | str, model: BaseAlgorithm) -> gym.Env | VecEnv | str:
    """Return ``env``, or a copy of it if the model trains in it.

    Playing in the training environment would cut its episodes short, and seeding it would make them repeat.
    """
    if isinstance(env, str):
        return env
    training_layers = {id(layer) for layer in layers_of(model.env)}
    if not any(id(layer) in training_layers for layer in layers_of(env)):
        return env
    try:
        return faithful_copy(env)
    except CopyError as error:
        raise ValueError(
            f"`KeepBest` was given the training environment, and cannot play in a copy of it: {error}. "
            "Give it an environment of its own."
        ) from error
