"""Training with an actor that draws its own actions: the noise that it acts with, and its temperature."""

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

_TEMPERATURE = ("log_ent_coef", "ent_coef_optimizer", "ent_coef_tensor")
_SCALED_TEMPERATURE = 0.01  # At 1, the bonus for entropy would outgrow the whole range of the scaled returns.
_MATRICES = ("exploration_mat", "exploration_matrices")


def set_temperature(policy: BasePolicy, ent_coef: float | str, is_scaled: bool, learning_rate: float) -> None:
    """As plain attributes, since SB3 keeps them out of the policy's weights."""
    vars(policy).update(dict.fromkeys(_TEMPERATURE))
    if isinstance(ent_coef, str):
        first = float(ent_coef.partition("_")[2] or (_SCALED_TEMPERATURE if is_scaled else 1))
        start = th.full((1,), math.log(first), device=policy.device)
        optimizer = th.optim.Adam([start.requires_grad_()], lr=learning_rate)
        vars(policy).update(log_ent_coef=start, ent_coef_optimizer=optimizer)
    else:
        vars(policy).update(ent_coef_tensor=th.tensor(ent_coef, device=policy.device))


class HeldNoise(Stateful):
    """Keeps an environment's draw for ``k`` steps, at a chance that goes as ``1 / k^2`` (Dabney et al. 2021)."""

    state_names = ("draws", "steps_left")

    def __init__(self) -> None:
        self.draws: np.ndarray = np.zeros((0, 0), np.float32)
        self.steps_left: np.ndarray = np.zeros((0, 0), int)

    def __call__(self, new: np.ndarray, longest: int, rng: np.random.Generator) -> np.ndarray:
        if longest == 1:
            return new
        if self.draws.shape != new.shape:
            self.draws, self.steps_left = new, np.zeros(new.shape, int)
        self.draws = np.where(self.steps_left > 0, self.draws, new)
        for steps_left in self.steps_left:
            if steps_left.max() <= 0:
                self._hold(steps_left, longest, rng)
        self.steps_left -= 1
        return self.draws.copy()

    def _hold(self, steps_left: np.ndarray, longest: int, rng: np.random.Generator) -> None:
        while (length := rng.zipf(2)) > longest:
            pass
        steps_left[:] = length


class HeldEntry(HeldNoise):
    """Pushes with one entry at a time. Holding all of a random action throws a legged robot over."""

    def _hold(self, steps_left: np.ndarray, longest: int, rng: np.random.Generator) -> None:
        steps_left[rng.integers(len(steps_left))] = 1 + rng.integers(longest)


class StateDependentNoise(Stateful):
    """When gSDE's matrices are drawn, as in SB3. The actor holds them."""

    def __init__(self) -> None:
        self.matrices: dict[str, th.Tensor] = {}

    def prepare(self, policy: BasePolicy, n_envs: int, steps_in_rollout: int, every: int) -> None:
        distribution = policy.actor.action_dist  # type: ignore[union-attr]
        is_due = (steps_in_rollout % every if every > 0 else steps_in_rollout) == 0
        if is_due or len(self.matrices.get("exploration_matrices", ())) != n_envs:
            with th.no_grad():
                policy.reset_noise(n_envs)  # type: ignore[operator]
            self.matrices = {name: getattr(distribution, name) for name in _MATRICES}
        vars(distribution).update({name: matrix.to(policy.device) for name, matrix in self.matrices.items()})

    def get_state(self) -> State:
        return {name: matrix.numpy(force=True) for name, matrix in self.matrices.items()}

    def set_state(self, state: State) -> None:
        self.matrices = {name: th.tensor(state[name]) for name in _MATRICES if name in state}


class SoftTrainer(ContinuousTrainer):
    def __init__(self, rule_class: type[Rule]):
        super().__init__(rule_class)
        self.held_noise, self.held_actions, self.sde = HeldNoise(), HeldEntry(), StateDependentNoise()

    def act(
        self,
        learning_starts: int,
        action_noise: ActionNoise | None,
        n_envs: int,
        choose: Callable[[Step], np.ndarray] | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        settings = self.settings
        if settings.use_sde:
            self.sde.prepare(self.rule().policy, n_envs, self.driver.steps, settings.sde_sample_freq)
            learning_starts = 0 if settings.use_sde_at_warmup else learning_starts
        if choose is None and self.behaviour.has_default_explorer():
            choose = self._drawn_actions
        return super().act(learning_starts, action_noise, n_envs, choose)

    def after_step(self) -> None:
        if not self.n_updates:
            self.warm_up.wait_for_episodes(
                self.settings.learning_starts, self.num_timesteps, self.n_episodes, self.n_envs
            )

    def warm_up_actions(self, step: Step) -> np.ndarray:
        return self.held_actions(step.random_actions(), self.settings.noise_repeat, step.rng)

    def _drawn_actions(self, step: Step) -> np.ndarray:
        rule, actions = self.backend.rule, self.behaviour.actions
        assert isinstance(rule, SACRule)
        if self.settings.use_sde or not draws_as_sb3(rule.policy._modules["actor"]) or rule.chooses_itself():
            chosen = rule.policy_predict(step.observations, deterministic=False)[0]
            return actions.from_env(chosen, step.n_envs, "The policy")
        noise = rule.normal(step.n_envs)
        return rule.explore(step.observations, self.held_noise(noise, self.settings.noise_repeat, step.rng))

    def optimizers(self) -> list[th.optim.Optimizer]:
        return [*super().optimizers(), *filter(None, [self.rule().policy.ent_coef_optimizer])]

    def are_targets_due(self, is_from_logs: bool) -> bool:
        return (self.n_updates - 1) % self.settings.target_update_interval == 0
