"""A model's rule, kept in step with its policy, and whether that rule is replayed or runs on torch."""

import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Generic, TypeVar

import numpy as np
import torch as th
from stable_baselines3.common.policies import BasePolicy
from torch import nn

from sb3_ext.envs.observations import map_observations
from sb3_ext.fused.guards import NOT_ON_THE_CPU, obstacle_in
from sb3_ext.policies.heads import Head
from sb3_ext.rules.base import Replayed
from sb3_ext.settings import Settings

AnyRule = TypeVar("AnyRule", bound=Replayed)


def is_faster_on_the_cpu(policy: nn.Module) -> bool:
    """Without convolutions, whose time a replay hardly shortens."""
    return not any(isinstance(module, nn.modules.conv._ConvNd) for module in policy.modules())


class Reporter:
    """Says once why a model runs on torch, or refuses that."""

    def __init__(self, settings: Settings):
        self.settings, self.said = settings, set[str]()
        self.advises_the_cpu = False

    def __call__(self, obstacle: str) -> None:
        if self.settings.backend == "fused":
            raise ValueError(f"`backend='fused'` cannot be used: {obstacle}. Use `backend='auto'`.")
        if obstacle not in self.said and self.settings.verbose >= 1:
            print(f"Using the torch backend, not the fused one: {obstacle}.")
        if obstacle not in self.said and obstacle == NOT_ON_THE_CPU and self.advises_the_cpu:
            warnings.warn(
                f'`device="auto"` chose {self.settings.device}, which rules out the fused backend. With '
                '`device="cpu"`, this model would run on it, which is the faster way for small networks.',
                stacklevel=2,
            )
        self.said.add(obstacle)


class Backend(Generic[AnyRule]):
    def __init__(self, settings: Settings, rule_class: type[AnyRule]):
        self.settings, self.rule_class, self.report = settings, rule_class, Reporter(settings)
        self.head: Head | None = None
        self.device_was_chosen = True
        self.rule: AnyRule = None  # type: ignore[assignment]  # Until `rule_for` is called.

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "rule": None}  # Its recordings point into this model's memory.

    def use_head(self, head: Head | None) -> None:
        self.head = head
        if self.rule is not None:
            self.rule.head = head

    def rule_for(self, policy: BasePolicy) -> AnyRule:
        if self.rule is None or self.rule.policy is not policy:
            self.rule = self.rule_class(policy, self.head, self.settings, self.report)
            self.report.advises_the_cpu = not self.device_was_chosen and is_faster_on_the_cpu(policy)
        return self.rule

    @contextmanager
    def running(self, policy: BasePolicy, user_code_may_run: bool) -> Iterator[None]:
        """Goes around a run. Where nothing can change the model unasked, nothing checks it."""
        (engine := self.rule_for(policy).engine).check()
        engine.is_watchful = user_code_may_run
        try:
            yield
        finally:
            engine.is_watchful = True

    def is_fused(self, policy: BasePolicy) -> bool:
        """Whether the next update is replayed."""
        if self.settings.backend == "torch":
            return False
        obstacles = self.rule_for(policy).engine.obstacles() or [
            obstacle_in(list(policy.modules())) or self._try(policy)
        ]
        for obstacle in filter(None, obstacles):
            self.report(obstacle)
        return not any(obstacles)

    def _try(self, policy: BasePolicy) -> str | None:
        """Watch a copy of the policy take two updates, of which the first may fill caches."""
        try:
            policy, head = deepcopy((policy, self.head))
        except (RuntimeError, TypeError):
            return None  # The first real update will tell.
        space, states = deepcopy(policy.observation_space), (random.getstate(), np.random.get_state())
        observations = map_observations(lambda *rows: np.stack(rows), space.sample(), space.sample())
        rule = self.rule_class(policy, head, self.settings, lambda obstacle: None)
        rule.engine.is_trial = True
        with th.random.fork_rng([]):
            for _ in range(2):
                rule.try_update(observations, np.random.default_rng(0))
        random.setstate(states[0])
        np.random.set_state(states[1])
        return next(filter(None, rule.engine.obstacles()), None)
