"""The behaviour policy: how an off-policy model chooses its actions in training, by an explorer and with noise.

Actions here are in the form that the replay buffer stores: discrete ones as the environment numbers them, and
continuous ones as ``(n_envs, D)`` in [-1, 1].
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch as th
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy

from sb3_ext.auto_scale.return_scaling import ReturnScaling
from sb3_ext.envs import masking
from sb3_ext.envs.actions import Actions, BoxActions, DiscreteActions
from sb3_ext.exploration.explorer import EpsilonGreedy, Explorer, Step
from sb3_ext.exploration.param_noise import ParameterNoise
from sb3_ext.policies.base import Policy
from sb3_ext.rules.base import Rule
from sb3_ext.schedules import Schedule, schedule_value
from sb3_ext.settings import Settings
from sb3_ext.training.backend import Backend
from sb3_ext.training.generators import Generators
from sb3_ext.utils.stateful import Stateful
from sb3_ext.utils.type_aliases import Observations, State

# Noisy layers keep one draw of noise for at most this many steps, so that a long episode tries several. Found by trial.
_MAX_NOISE_USES = 100


def action_offset(policy: BasePolicy, actions: Actions) -> int:
    """Return what to add to the actions from ``policy.predict``: SB3's policies ignore a ``Discrete``'s ``start``."""
    if isinstance(policy, Policy) or isinstance(actions, BoxActions):
        return 0
    return actions.start


class Behaviour(Stateful):
    """Holds the explorer, checks its actions and adds action noise. It also answers what explorers ask a ``Step``."""

    state_names = ("had_noise_metric", "noise", "noise_uses")
    actions: DiscreteActions | BoxActions  # Assigned when the model is set up.

    def __init__(
        self, settings: Settings, generators: Generators, backend: Backend[Rule], return_scaling: ReturnScaling
    ):
        self.settings = settings
        self.generators = generators
        self.backend = backend
        self.return_scaling = return_scaling
        self.default_noise_std: Schedule | None = None  # Action noise for when no other exploration is set.
        self.explorer = Explorer()  # Until `choose_explorer` is called.
        self.is_epsilon_greedy = False  # Whether the explorer is the default one for discrete actions.
        self._may_have_user_predict = True  # False only while `policy_fixed` has ruled that out.
        self.had_noise_metric = False  # Files do not hold `param_noise_metric`, so they say whether there was one.
        self.noise: np.ndarray | None = None  # The noisy layers' current draw.
        self.noise_uses = 0  # The steps for which that draw has been used.

    def choose_explorer(self, network: th.nn.Module) -> None:
        """Set the explorer that the settings ask for. ``network`` is the acting one, which parameter noise perturbs."""
        is_discrete = isinstance(self.actions, DiscreteActions)
        if self.settings.param_noise:
            self.explorer = ParameterNoise(self.settings, network, is_discrete)
        else:
            default = EpsilonGreedy() if is_discrete else Explorer()
            self.explorer = self.settings.explorer or default
        self.is_epsilon_greedy = is_discrete and self.has_default_explorer()

    def has_default_explorer(self) -> bool:
        """Return whether the user has set neither ``explorer`` nor ``param_noise``."""
        return self.settings.explorer is None and not self.settings.param_noise

    def check_run(self) -> None:
        """Raise if a loaded model lacks the ``param_noise_metric`` that it was trained with."""
        if self.settings.param_noise and self.had_noise_metric and self.settings.param_noise_metric is None:
            raise ValueError(
                "This model was trained with a `param_noise_metric`, which is not saved. Pass it again when loading, "
                "or pass `param_noise_metric=None` to go on with the usual distance."
            )

    @contextmanager
    def policy_fixed(self) -> Iterator[None]:
        """Enclose code that never replaces the policy's methods, so that one look for the user's overrides will do."""
        self._may_have_user_predict = self.backend.rule.has_user_predict()
        try:
            yield
        finally:
            self._may_have_user_predict = True

    def begin_episode(self, env_index: int) -> None:
        """Tell the explorer of a new episode. The noisy layers, which all environments share, follow the first one."""
        self.explorer.reset(env_index)
        if env_index == 0:
            self.noise_uses = 0

    def explore(self, step: Step) -> np.ndarray:
        """Return the explorer's actions. Those of the user's explorer are checked, and continuous ones clipped."""
        actions = self.explorer.act(step)
        if self.settings.explorer is None:
            return actions
        source = f"The explorer `{type(self.explorer).__name__}`"
        if isinstance(self.actions, DiscreteActions):
            actions = self.actions.flat.from_env(actions, step.n_envs, source)
            if step.action_masks is not None:
                masking.check_allowed(self.actions.for_networks(actions), step.action_masks, source)
            return actions
        actions = np.asarray(actions, np.float32)
        shape = (step.n_envs, self.actions.low.size)
        if actions.shape != shape or not np.isfinite(actions).all():
            raise ValueError(f"{source} must give finite actions of shape {shape}, not {actions!r:.200}")
        return actions.clip(-1, 1)

    def add_noise(self, actions: np.ndarray, action_noise: ActionNoise | None, step: Step) -> np.ndarray:
        """Add SB3's ``action_noise``, or else Gaussian noise of ``action_noise_std``, and clip to [-1, 1]."""
        std_schedule = self.settings.action_noise_std
        if std_schedule is None and self.has_default_explorer():
            std_schedule = self.default_noise_std
        if action_noise is not None and isinstance(self.actions, BoxActions):
            noise = np.asarray(action_noise())
            action_dim = actions.shape[1]
            if noise.size % action_dim == 0:  # The noise may have the space's shape, and these actions are flat.
                noise = noise.reshape(-1, action_dim)
            elif noise.shape[-1:] not in ((), (1,)):
                raise ValueError(
                    f"`action_noise` has shape {noise.shape}, where {action_dim} entries are needed: one for each "
                    "entry of an amount, and one for each option of a choice. `action_noise_std` needs no shape."
                )
        elif std_schedule is not None:
            std = schedule_value(std_schedule, step.progress_remaining)
            step.log("action_noise_std", std)
            noise = step.rng.normal(0, std, actions.shape)
        else:
            return actions
        return np.minimum(np.maximum(actions + noise, -1), 1).astype(np.float32)

    # ---- What an explorer asks through its `Step`

    def outputs(self, observations: Observations, perturbation: np.ndarray | None = None) -> np.ndarray:
        """Return the acting network's scores or actions, with ``perturbation`` added to its flattened weights."""
        return self.backend.rule.outputs(observations, perturbation)

    def q_values(self, observations: Observations) -> np.ndarray:
        """Return the values of discrete actions, ``(n_envs, A)``, in the units of the environment's rewards."""
        rule = self.backend.rule
        return self.return_scaling.in_env_units(rule.engine.run(rule.q_values, observations))

    def greedy_actions(self, observations: Observations, masks: np.ndarray | None, n_envs: int) -> np.ndarray:
        """Return the policy's own choice among the allowed actions, with the noise of any noisy layers."""
        rule = self.backend.rule
        if self._may_have_user_predict and masks is None and rule.has_user_predict():
            chosen, _ = rule.policy_predict(observations, deterministic=False)
            return self.actions.flat.from_env(chosen + action_offset(rule.policy, self.actions), n_envs, "The policy")
        noise = self._noise_for_layers() if self.settings.noisy else None
        return self.actions.choose(rule.outputs(observations, None, noise), masks)

    def _noise_for_layers(self) -> np.ndarray | None:
        """Return the noisy layers' noise for this step. A draw is kept for an episode, up to ``_MAX_NOISE_USES``.

        Until a reward tells actions apart, noise that is drawn anew for each step only dithers, and gets nowhere.
        """
        if not 0 < self.noise_uses < _MAX_NOISE_USES:
            self.noise = self.backend.rule.draw_noise(self.generators.own)
            self.noise_uses = 0
        self.noise_uses += 1
        return self.noise

    def epsilon_greedy(
        self, observations: Observations, masks: np.ndarray | None, n_envs: int, epsilon: float | np.ndarray
    ) -> np.ndarray:
        """Act at random with probability ``epsilon``, and else greedily. Each environment and branch decides apart.

        :param epsilon: One for all environments, or ``(n_envs,)``.
        """
        coin_rng = self.generators.sb3
        action_rng = self.generators.own
        branches = getattr(self.actions, "shape", ())
        if n_envs == 1 and not branches:  # The same draw as below, without the cost of an array.
            if coin_rng.random() < epsilon:
                return self.actions.random(action_rng, 1, masks)
            return self.greedy_actions(observations, masks, 1)

        if branches and isinstance(epsilon, np.ndarray):
            epsilon = epsilon.reshape(n_envs, *(1 for _ in branches))
        explores = coin_rng.random((n_envs, *branches)) < epsilon
        n_exploring = np.count_nonzero(explores)
        if n_exploring == 0:
            return self.greedy_actions(observations, masks, n_envs)
        random_actions = self.actions.random(action_rng, n_envs, masks)
        if n_exploring == explores.size:
            return random_actions
        return np.where(explores, random_actions, self.greedy_actions(observations, masks, n_envs))

    # ---- Saving

    def get_state(self) -> State:
        """Return this part's own state, and that of the explorer with the name of its class."""
        return {
            **super().get_state(),
            "had_noise_metric": self.had_noise_metric or self.settings.param_noise_metric is not None,
            "explorer_class": type(self.explorer).__name__,
            "explorer_state": self.explorer.get_state(),
        }

    def set_state(self, state: State) -> None:
        """Restore this part's own state, and the explorer's if the saved explorer was of the same class."""
        super().set_state(state)
        is_set_up = hasattr(self, "actions")
        if is_set_up and state.get("explorer_class") == type(self.explorer).__name__:
            self.explorer.set_state(state["explorer_state"])
