"""The trainer of SAC and TQC, whose actor explores by drawing its own actions.

This adds the entropy coefficient (the *temperature*), and two kinds of noise that last for several steps:
``noise_repeat``, and SB3's generalised state-dependent exploration (gSDE).
"""

import math
from collections.abc import Callable

import numpy as np
import torch as th
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy

from sb3_ext.exploration.explorer import Step
from sb3_ext.rules.base import Rule
from sb3_ext.rules.sac import SACRule, draws_as_sb3
from sb3_ext.training.off_policy import ContinuousTrainer
from sb3_ext.utils.stateful import Stateful
from sb3_ext.utils.type_aliases import State

# The first temperature with `auto_scale`. At SB3's 1, the entropy bonus would outgrow the range of the scaled returns.
_SCALED_TEMPERATURE = 0.01
# The attributes in which SB3's distribution keeps gSDE's noise: one matrix for all, and one for each environment.
_SDE_MATRICES = ("exploration_mat", "exploration_matrices")


def set_temperature(policy: BasePolicy, ent_coef: float | str, is_scaled: bool, learning_rate: float) -> None:
    """Give the policy a fixed ``ent_coef_tensor``, or a learnt ``log_ent_coef`` with its ``ent_coef_optimizer``.

    :param ent_coef: As in SB3: a number, ``"auto"``, or ``"auto_0.1"`` to learn it from a first value of 0.1.
    :param is_scaled: Whether the model has ``auto_scale``.
    """
    # These go around the module's `__setattr__`, since SB3 keeps them out of the policy's weights.
    attributes = vars(policy)
    attributes.update(log_ent_coef=None, ent_coef_optimizer=None, ent_coef_tensor=None)
    if not isinstance(ent_coef, str):
        attributes["ent_coef_tensor"] = th.tensor(ent_coef, device=policy.device)
        return
    _, _, given_value = ent_coef.partition("_")
    default_value = _SCALED_TEMPERATURE if is_scaled else 1
    first_value = float(given_value or default_value)
    log_ent_coef = th.full((1,), math.log(first_value), device=policy.device, requires_grad=True)
    attributes["log_ent_coef"] = log_ent_coef
    attributes["ent_coef_optimizer"] = th.optim.Adam([log_ent_coef], lr=learning_rate)


class HeldNoise(Stateful):
    """Repeats an environment's draw for ``k`` steps, with a chance proportional to ``1 / k^2`` (Dabney et al. 2021)."""

    state_names = ("draws", "steps_left")

    def __init__(self) -> None:
        # Both are `(n_envs, D)`: the values in use, and for how many more steps each is repeated.
        self.draws: np.ndarray = np.zeros((0, 0), np.float32)
        self.steps_left: np.ndarray = np.zeros((0, 0), int)

    def __call__(self, new: np.ndarray, longest: int, rng: np.random.Generator) -> np.ndarray:
        """Return this step's values ``(n_envs, D)``: those that are being repeated, and elsewhere the ``new`` ones.

        :param longest: The most steps for which a value is used.
        """
        if longest == 1:
            return new
        if self.draws.shape != new.shape:
            self.draws = new
            self.steps_left = np.zeros(new.shape, int)
        self.draws = np.where(self.steps_left > 0, self.draws, new)
        for steps_left in self.steps_left:
            if steps_left.max() <= 0:
                self._start_repeat(steps_left, longest, rng)
        self.steps_left -= 1
        return self.draws.copy()

    def _start_repeat(self, steps_left: np.ndarray, longest: int, rng: np.random.Generator) -> None:
        """Write into one environment's ``steps_left``, ``(D,)``, for how long to use each entry of its new draw."""
        length = rng.zipf(2)
        while length > longest:
            length = rng.zipf(2)
        steps_left[:] = length


class HeldEntry(HeldNoise):
    """Repeats one entry at a time, for the warm-up. Repeating a whole random action throws a legged robot over."""

    def _start_repeat(self, steps_left: np.ndarray, longest: int, rng: np.random.Generator) -> None:
        length = 1 + rng.integers(longest)
        entry = rng.integers(len(steps_left))
        steps_left[entry] = length


class StateDependentNoise(Stateful):
    """Draws gSDE's noise matrices at the same steps as SB3, and keeps them so that a saved run resumes with them."""

    def __init__(self) -> None:
        self.matrices: dict[str, th.Tensor] = {}

    def prepare(self, policy: BasePolicy, n_envs: int, steps_in_rollout: int, sample_freq: int) -> None:
        """Give the actor the matrices for the next step.

        They are drawn at the start of a rollout and, if ``sample_freq`` is positive, once in that many steps.
        """
        distribution = policy.actor.action_dist  # type: ignore[union-attr]
        is_due = steps_in_rollout == 0 or (sample_freq > 0 and steps_in_rollout % sample_freq == 0)
        if is_due or len(self.matrices.get("exploration_matrices", ())) != n_envs:
            with th.no_grad():
                policy.reset_noise(n_envs)  # type: ignore[operator]
            self.matrices = {name: getattr(distribution, name) for name in _SDE_MATRICES}
        vars(distribution).update({name: matrix.to(policy.device) for name, matrix in self.matrices.items()})

    def get_state(self) -> State:
        """Return the matrices as arrays."""
        return {name: matrix.numpy(force=True) for name, matrix in self.matrices.items()}

    def set_state(self, state: State) -> None:
        """Restore the matrices. The actor gets them at the next ``prepare``."""
        self.matrices = {name: th.tensor(state[name]) for name in _SDE_MATRICES if name in state}


class SACTrainer(ContinuousTrainer):
    """The trainer of SAC and TQC."""

    def __init__(self, rule_class: type[Rule]):
        super().__init__(rule_class)
        self.held_noise = HeldNoise()  # Repeats the actor's noise.
        self.held_actions = HeldEntry()  # Repeats the warm-up's random actions.
        self.sde = StateDependentNoise()

    def act(
        self,
        learning_starts: int,
        action_noise: ActionNoise | None,
        n_envs: int,
        choose: Callable[[Step], np.ndarray] | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Choose actions as the base class does, but by default draw them from the actor's distribution."""
        settings = self.settings
        if settings.use_sde:
            self.sde.prepare(self.rule().policy, n_envs, self.driver.steps, settings.sde_sample_freq)
            if settings.use_sde_at_warmup:
                learning_starts = 0
        if choose is None and self.behaviour.has_default_explorer():
            choose = self._draw_from_actor
        return super().act(learning_starts, action_noise, n_envs, choose)

    def _draw_from_actor(self, step: Step) -> np.ndarray:
        rule = self.backend.rule
        assert isinstance(rule, SACRule)
        # gSDE and the user's actors draw their noise themselves, so they go through SB3's `predict`.
        if self.settings.use_sde or not draws_as_sb3(rule.policy._modules["actor"]) or rule.has_user_predict():
            chosen, _ = rule.policy_predict(step.observations, deterministic=False)
            return self.behaviour.actions.flat.from_env(chosen, step.n_envs, "The policy")
        noise = self.held_noise(rule.standard_normal(step.n_envs), self.settings.noise_repeat, step.rng)
        return rule.explore(step.observations, noise)

    def warm_up_actions(self, step: Step) -> np.ndarray:
        """Return random actions, of which one entry at a time is repeated if ``warm_up_repeat`` is above 1."""
        longest = self.settings.warm_up_repeat or self.settings.noise_repeat
        return self.held_actions(step.random_actions(), longest, step.rng)

    def after_step(self) -> None:
        """Extend ``auto``'s warm-up while it has seen too few episodes."""
        if not self.n_updates:
            self.warm_up.wait_for_episodes(
                self.settings.learning_starts, self.num_timesteps, self.n_episodes, self.n_envs
            )

    def optimizers(self) -> list[th.optim.Optimizer]:
        """List the networks' optimisers, and the temperature's if that is learnt."""
        optimizers = super().optimizers()
        temperature_optimizer = self.rule().policy.ent_coef_optimizer
        if temperature_optimizer is not None:
            optimizers.append(temperature_optimizer)
        return optimizers

    def are_targets_due(self, is_from_logs: bool) -> bool:
        """Return true after the first update, and then once in ``target_update_interval`` updates."""
        return (self.n_updates - 1) % self.settings.target_update_interval == 0
