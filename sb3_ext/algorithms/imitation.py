"""Where an expert and demonstrations enter training."""

import os
import warnings
from typing import Any

import numpy as np
from stable_baselines3.common.type_aliases import TrainFrequencyUnit

from sb3_ext._spaces import take
from sb3_ext.algorithms.rollouts import Rollouts
from sb3_ext.exploration.expert import Expert, mark_cloning, mark_targets
from sb3_ext.replay.batch import Batch
from sb3_ext.saving import normalization
from sb3_ext.schedules import Schedule, _value_at, linear

# The expert hands over during the first half of training, and the second half is the agent's own.
DEFAULT_EXPERT_PROB = linear(0.5, 0.0, until=0.5)
DEFAULT_BC_WEIGHT = linear(1.0, 0.0, until=0.5)
_STATISTICS_SAMPLE = 10_000


def make_expert(source: Any, observation_space: Any, action_space: Any) -> Expert:
    """An :class:`Expert` from a function, an object with ``predict`` or the path of a saved model."""
    from sb3_ext.loading import _load_expert  # It imports every algorithm, and so this module.

    name = getattr(source, "__qualname__", type(source).__name__)
    if isinstance(source, str | os.PathLike):
        name = os.fspath(source)
        source = _load_expert(source, observation_space, action_space)
    return Expert(source, observation_space, action_space, name, normalization.normalizer_of(source))


class Imitation(Rollouts):
    expert: Any
    expert_prob: Schedule | None
    expert_target_prob: Schedule | None
    bc_weight: Schedule | None
    demonstrations: Any
    demo_ratio: float
    pretrain_steps: int
    target_update_interval: int
    _rng: np.random.Generator

    # Saved, so that a resumed run can tell what it lacks.
    _had_expert = False
    _had_demonstrations = False
    _pretrained_steps = 0
    _pretraining = False
    _expert: Expert | None = None
    _expert_source: Any = None
    # Decisions since the last log: the expert's, and all.
    _expert_choices = 0
    _all_choices = 0

    def _check_arguments(self) -> None:
        super()._check_arguments()
        has = self._sources()
        needs = {
            "expert_prob": ("expert",),
            "expert_target_prob": ("expert",),
            "bc_weight": ("expert", "demonstrations"),
            "q_filter": ("expert", "demonstrations"),
            "pretrain_steps": ("demonstrations",),
        }
        for option, sources in needs.items():
            if getattr(self, option) and not any(has[source] for source in sources):
                raise ValueError(f"`{option}` has no effect without {' or '.join(f'`{name}=`' for name in sources)}")

    def _sources(self) -> dict[str, bool]:
        """What the model has, or had before saving left it behind."""
        return {
            "expert": self._had_expert or self.expert is not None,
            "demonstrations": self._had_demonstrations or self.demonstrations is not None,
        }

    def _current_expert(self) -> Expert | None:
        if self.expert is not self._expert_source:
            spaces = self.observation_space, self.action_space
            self._expert = None if self.expert is None else make_expert(self.expert, *spaces)
            self._expert_source = self.expert
        return self._expert

    def _has_demonstrations(self) -> bool:
        return getattr(self.replay_buffer, "demonstrations", None) is not None

    def _scheduled(self, *choices: Schedule | None) -> float:
        """The current value of the first schedule that is set."""
        return _value_at(next(s for s in choices if s is not None), self._current_progress_remaining)

    def _acting_probability(self) -> float:
        return self._scheduled(self.expert_prob, DEFAULT_EXPERT_PROB)

    def _target_probability(self) -> float:
        return self._scheduled(self.expert_target_prob, self.expert_prob, DEFAULT_EXPERT_PROB)

    def _cloning_weight(self) -> float:
        return self._scheduled(self.bc_weight, DEFAULT_BC_WEIGHT)

    def _let_expert_act(self, expert: Expert, actions: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        probability = self._acting_probability()
        rows = self._rng.random(len(actions)) < probability
        n_chosen = int(np.count_nonzero(rows))
        if n_chosen:
            actions = actions.copy()
            actions[rows] = expert(take(self._raw_observations(), rows), None if masks is None else masks[rows])
        self._expert_choices += n_chosen
        self._all_choices += len(actions)
        self.logger.record("rollout/expert_prob", probability)
        self.logger.record("rollout/expert_share", self._expert_choices / self._all_choices)
        return actions

    def _mark_imitation(self, batch: Batch) -> None:
        expert = self._current_expert()
        if expert is None and not self._has_demonstrations():
            return
        if expert is not None and (probability := self._target_probability()) > 0:
            mark_targets(batch, expert, probability, self._rng)
        if (weight := self._cloning_weight()) > 0:
            mark_cloning(batch, expert, weight)

    def dump_logs(self) -> None:
        super().dump_logs()
        self._expert_choices = self._all_choices = 0

    def _before_first_step(self) -> None:
        schedules = self._acting_probability, self._target_probability, self._cloning_weight
        in_use, has_expert = any(value() > 0 for value in schedules), self._current_expert() is not None
        if has_expert and not self._had_expert and self.num_timesteps and not in_use:
            warnings.warn(
                "The new expert's schedules are at zero this far into training. Set `expert_prob` and `bc_weight`, or "
                "start them anew with `reset_num_timesteps=True`.",
                stacklevel=2,
            )
        self._had_expert = self._had_expert or has_expert
        if self._had_expert and not has_expert and in_use:
            warnings.warn(
                "This model was trained with an expert whose schedule is still above zero, and now goes on without "
                "it. Experts are not saved: pass `expert=` when loading.",
                stacklevel=2,
            )
        if self._has_demonstrations():
            self._had_demonstrations = True
            self._pretrain()
        elif self._had_demonstrations and self.demo_ratio > 0:
            warnings.warn(
                "This model was trained with demonstrations, and now goes on without them. "
                "Call `load_replay_buffer`, or pass `demonstrations=` when loading.",
                stacklevel=2,
            )

    def _pretrain(self) -> None:
        if self._pretrained_steps >= self.pretrain_steps:
            return
        normalizer, shown = self._vec_normalize_env, self.replay_buffer.demonstrations
        if normalizer is not None and normalizer.training and not self._pretrained_steps:
            # Otherwise the statistics would know one observation, and jump as soon as acting begins.
            slots = np.arange(0, shown.size(), max(shown.size() // _STATISTICS_SAMPLE, 1))
            normalization.absorb(normalizer, shown._observations_at(slots), shown.rewards, shown.dones)
            self._last_obs = normalizer.normalize_obs(self._raw_observations())
        self._pretraining = True
        try:
            while self._pretrained_steps < self.pretrain_steps:
                self._interrupt.check()
                self.train(gradient_steps=1, batch_size=self.batch_size)
                self._pretrained_steps += 1
                self._after_pretraining_step()
        finally:
            self._pretraining = False

    def _after_pretraining_step(self) -> None:
        """For whatever normally follows the environment's steps."""

    def _updates_per_step(self) -> float:
        """The configured ratio of gradient steps to environment steps."""
        if self.gradient_steps < 0 or self.train_freq.unit == TrainFrequencyUnit.EPISODE:
            return 1.0
        return self.gradient_steps / (self.train_freq.frequency * self.n_envs)

    def _saved_attributes(self) -> dict[str, Any]:
        return {**super()._saved_attributes(), **{f"_had_{name}": has for name, has in self._sources().items()}}

    def _excluded_save_params(self) -> list[str]:
        return [
            *super()._excluded_save_params(),
            "expert",
            "_expert",
            "_expert_source",
            "demonstrations",
            "_pretraining",
        ]
