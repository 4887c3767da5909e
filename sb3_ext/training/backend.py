"""Holding a model's update rule, and finding out whether it runs on the fused backend or on torch."""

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
from sb3_ext.rules.base import BaseRule
from sb3_ext.settings import Settings
from sb3_ext.utils.network_copies import detached_copy

AnyRule = TypeVar("AnyRule", bound=BaseRule)

# A trial of the fused backend takes two updates, because the first may only fill caches.
_TRIAL_UPDATES = 2


def is_faster_on_the_cpu(policy: nn.Module) -> bool:
    """Return whether the policy has no convolutions, whose time the fused backend hardly shortens."""
    return not any(isinstance(module, nn.modules.conv._ConvNd) for module in policy.modules())


class ObstacleReporter:
    """Tells the user of each *obstacle*: a reason, in words, why a model cannot use the fused backend."""

    def __init__(self, settings: Settings):
        self.settings = settings
        self.reported: set[str] = set()
        self.advises_the_cpu = False  # Whether to warn if the obstacle is a GPU that the user did not ask for.

    def __call__(self, obstacle: str) -> None:
        """Raise if the user demanded the fused backend, and else report the obstacle, once."""
        if self.settings.backend == "fused":
            raise ValueError(f"`backend='fused'` cannot be used: {obstacle}. Use `backend='auto'`.")
        if obstacle in self.reported:
            return
        if self.settings.verbose >= 1:
            print(f"Using the torch backend, not the fused one: {obstacle}.")
        if obstacle == NOT_ON_THE_CPU and self.advises_the_cpu:
            warnings.warn(
                f'`device="auto"` chose {self.settings.device}, which rules out the fused backend. With '
                '`device="cpu"`, this model would run on it, which is the faster way for small networks.',
                stacklevel=2,
            )
        self.reported.add(obstacle)


class Backend(Generic[AnyRule]):
    """Holds the update rule, and builds it anew whenever the model's policy has been replaced."""

    def __init__(self, settings: Settings, rule_class: type[AnyRule]):
        self.settings = settings
        self.rule_class = rule_class
        self.report = ObstacleReporter(settings)
        self.head: Head | None = None
        self.device_was_chosen = True  # False for `device="auto"`.
        self.rule: AnyRule = None  # type: ignore[assignment]  # Until `rule_for` is called.

    def __getstate__(self) -> dict[str, object]:
        """Leave the rule out of a copy or a pickle: its recordings hold the addresses of this model's tensors."""
        return {**vars(self), "rule": None}

    def use_head(self, head: Head | None) -> None:
        """Give this head to the current rule, and to any later one."""
        self.head = head
        if self.rule is not None:
            self.rule.head = head

    def rule_for(self, policy: BasePolicy) -> AnyRule:
        """Return the update rule for ``policy``, which is built if the last one was for another policy."""
        if self.rule is None or self.rule.policy is not policy:
            self.rule = self.rule_class(policy, self.head, self.settings, self.report)
            self.report.advises_the_cpu = not self.device_was_chosen and is_faster_on_the_cpu(policy)
        return self.rule

    @contextmanager
    def running(self, policy: BasePolicy, user_code_may_run: bool) -> Iterator[None]:
        """Enclose a run. Check that the recordings are still valid: once, or at each use if the user's code may run."""
        engine = self.rule_for(policy).engine
        engine.check()
        engine.checks_guards = user_code_may_run
        try:
            yield
        finally:
            engine.checks_guards = True

    def is_fused(self, policy: BasePolicy) -> bool:
        """Return whether the next update will run on the fused backend, and report each obstacle to that."""
        if self.settings.backend == "torch":
            return False
        # One result for each loss that has run: its obstacle, or None.
        obstacles = self.rule_for(policy).engine.obstacles()
        if not obstacles:
            obstacles = [obstacle_in(list(policy.modules())) or self._obstacle_in_trial(policy)]
        for obstacle in obstacles:
            if obstacle:
                self.report(obstacle)
        return not any(obstacles)

    def _obstacle_in_trial(self, policy: BasePolicy) -> str | None:
        """Update a copy of the policy on made-up data, and return the first obstacle. No global generator moves."""
        try:
            policy_copy, head_copy = detached_copy((policy, self.head))
        except (RuntimeError, TypeError):
            return None  # The first real update will tell.
        space = deepcopy(policy_copy.observation_space)
        python_state = random.getstate()
        numpy_state = np.random.get_state()
        observations = map_observations(lambda *rows: np.stack(rows), space.sample(), space.sample())
        rule = self.rule_class(policy_copy, head_copy, self.settings, lambda obstacle: None)
        rule.engine.is_trial = True
        with th.random.fork_rng([]):
            for _ in range(_TRIAL_UPDATES):
                rule.try_update(observations, np.random.default_rng(0))
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        return next((obstacle for obstacle in rule.engine.obstacles() if obstacle), None)
