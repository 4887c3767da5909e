"""How an off-policy model chooses its actions in training: by its explorer, and with action noise."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch as th
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy

from sb3_ext.auto_scale.scaling import Scaling
from sb3_ext.envs import masking
from sb3_ext.envs.actions import Actions, BoxActions, DiscreteActions
from sb3_ext.exploration.explorer import EpsilonGreedy, Explorer, Step
from sb3_ext.exploration.param_noise import ParameterNoise
from sb3_ext.policies.base import Policy
from sb3_ext.rules.base import Rule
from sb3_ext.schedules import Schedule, _value_at
from sb3_ext.settings import Settings
from sb3_ext.training.backend import Backend
from sb3_ext.training.generators import Generators
from sb3_ext.utils.stateful import Stateful
from sb3_ext.utils.type_aliases import Observations, State

_LONGEST_HELD = 100


def missing_start(policy: BasePolicy, actions: Actions) -> int:
    """SB3's own networks count discrete actions from 0."""
    return 0 if isinstance(policy, Policy) or isinstance(actions, BoxActions) else actions.start


class Behaviour(Stateful):
    """Actions are as the buffer stores them."""

    state_names = ("had_noise_metric", "noise", "noise_uses")
    actions: DiscreteActions | BoxActions

    def __init__(self, settings: Settings, generators: Generators, backend: Backend[Rule], scaling: Scaling):
        self.settings, self.generators, self.backend, self.scaling = settings, generators, backend, scaling
        self.default_noise_std: Schedule | None = None  # Action noise for when no other exploration is set.
        self.explorer, self.is_epsilon_greedy = Explorer(), False  # Until one is chosen.
        self._may_choose_itself = True  # Whether the policy may have a `predict` of the user's.
        self.had_noise_metric = False  # So that a resumed run can tell what it lacks.
        self.noise: np.ndarray | None = None  # Of the noisy layers.
        self.noise_uses = 0

    def choose_explorer(self, network: th.nn.Module) -> None:
        discrete = isinstance(self.actions, DiscreteActions)
        if self.settings.param_noise:
            self.explorer = ParameterNoise(self.settings, network, discrete)
        else:
            self.explorer = self.settings.explorer or (EpsilonGreedy() if discrete else Explorer())
        self.is_epsilon_greedy = discrete and self.has_default_explorer()

    def check_run(self) -> None:
        if self.settings.param_noise and self.had_noise_metric and self.settings.param_noise_metric is None:
            raise ValueError(
                "This model was trained with a `param_noise_metric`, which is not saved. Pass it again when loading, "
                "or pass `param_noise_metric=None` to go on with the usual distance."
            )

    @contextmanager
    def policy_fixed(self) -> Iterator[None]:
        """In here nothing replaces the policy's methods, so they are looked at once."""
        self._may_choose_itself = self.backend.rule.chooses_itself()
        try:
            yield
        finally:
            self._may_choose_itself = True

    def has_default_explorer(self) -> bool:
        return self.settings.explorer is None and not self.settings.param_noise

    def explore(self, step: Step) -> np.ndarray:
        actions = self.explorer.act(step)
        if self.settings.explorer is None:
            return actions
        source = f"The explorer `{type(self.explorer).__name__}`"
        if isinstance(self.actions, DiscreteActions):
            actions = self.actions.from_env(actions, step.n_envs, source)
            if step.action_masks is not None:
                masking.check_allowed(self.actions.for_networks(actions), step.action_masks, source)
            return actions
        actions, shape = np.asarray(actions, np.float32), (step.n_envs, self.actions.low.size)
        if actions.shape != shape or not np.isfinite(actions).all():
            raise ValueError(f"{source} must give finite actions of shape {shape}, not {actions!r:.200}")
        return actions.clip(-1, 1)

    def add_noise(self, actions: np.ndarray, action_noise: ActionNoise | None, step: Step) -> np.ndarray:
        schedule = self.settings.action_noise_std
        if schedule is None and self.has_default_explorer():
            schedule = self.default_noise_std
        if action_noise is not None and isinstance(self.actions, BoxActions):
            noise = np.asarray(action_noise())
            noise = noise.reshape(-1, actions.shape[1]) if noise.size % actions.shape[1] == 0 else noise
        elif schedule is not None:
            step.log("action_noise_std", std := _value_at(schedule, step.progress_remaining))
            noise = step.rng.normal(0, std, actions.shape)
        else:
            return actions
        return np.minimum(np.maximum(actions + noise, -1), 1).astype(np.float32)

    # ---- What an explorer asks through its `Step`

    def outputs(self, observations: Observations, perturbation: np.ndarray | None = None) -> np.ndarray:
        return self.backend.rule.outputs(observations, perturbation)

    def greedy_actions(self, observations: Observations, masks: np.ndarray | None, n_envs: int) -> np.ndarray:
        rule = self.backend.rule
        if self._may_choose_itself and masks is None and rule.chooses_itself():
            chosen = rule.policy_predict(observations, deterministic=False)[0]
            return self.actions.from_env(chosen + missing_start(rule.policy, self.actions), n_envs, "The policy")
        noise = self._held_noise() if self.settings.noisy else None
        return self.actions.choose(rule.outputs(observations, None, noise), masks)

    def _held_noise(self) -> np.ndarray | None:
        """Until a reward tells actions apart, noise that is drawn for each step only dithers, and gets nowhere."""
        if not 0 < self.noise_uses < _LONGEST_HELD:
            self.noise, self.noise_uses = self.backend.rule.draw_noise(self.generators.own), 0
        self.noise_uses += 1
        return self.noise

    def begin_episode(self, env_index: int) -> None:
        self.explorer.reset(env_index)
        if env_index == 0:
            self.noise_uses = 0

    def epsilon_greedy(
        self, observations: Observations, masks: np.ndarray | None, n_envs: int, epsilon: float
    ) -> np.ndarray:
        coins, rng, branches = self.generators.sb3, self.generators.own, getattr(self.actions, "shape", ())
        if n_envs == 1 and not branches:  # The same draw, without an array.
            explores = coins.random() < epsilon
            return self.actions.random(rng, 1, masks) if explores else self.greedy_actions(observations, masks, 1)
        rows = coins.random((n_envs, *branches)) < epsilon
        if not (n_exploring := np.count_nonzero(rows)):
            return self.greedy_actions(observations, masks, n_envs)
        drawn = self.actions.random(rng, n_envs, masks)
        if n_exploring == rows.size:
            return drawn
        return np.where(rows, drawn, self.greedy_actions(observations, masks, n_envs))

    def q_values(self, observations: Observations) -> np.ndarray:
        return self.scaling.in_env_units(self.backend.rule.engine.run(self.backend.rule.q_values, observations))

    def get_state(self) -> State:
        return {
            **super().get_state(),
            "had_noise_metric": self.had_noise_metric or self.settings.param_noise_metric is not None,
            "explorer_class": type(self.explorer).__name__,
            "explorer_state": self.explorer.get_state(),
        }

    def set_state(self, state: State) -> None:
        super().set_state(state)
        if hasattr(self, "actions") and state.get("explorer_class") == type(self.explorer).__name__:
            self.explorer.set_state(state["explorer_state"])
