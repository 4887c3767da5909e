"""The steps of on-policy training: act, step the environments, store, and compute the advantages of a full rollout."""

from typing import NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.rules.on_policy import OnPolicyRule
from sb3_ext.training.base import BaseTrainer
from sb3_ext.training.collector import Outcome
from sb3_ext.training.open_rollout import OpenRollout


class RolloutStep(NamedTuple):
    """One step of all environments. The names are those of SB3's ``collect_rollouts``."""

    actions: np.ndarray  # As the policy drew them, and as the buffer stores them.
    clipped_actions: np.ndarray  # Within the bounds of a Box.
    values: np.ndarray  # (n_envs, 1)
    log_probs: np.ndarray  # (n_envs,)
    outcome: Outcome


class OnPolicyTrainer(BaseTrainer[OnPolicyRule]):
    """Fills a ``RolloutBuffer`` step by step."""

    policy: ActorCriticPolicy
    env_spec: EnvSpec | None = None  # How A3C's environment was made, if from an id.

    def __init__(self, rule_class: type[OnPolicyRule]):
        super().__init__(rule_class)
        self.open_rollout = OpenRollout()

    def what_cannot_skip_autoresets(self) -> str:
        return "A2C"

    # ---- Acting

    def act_and_step(self, env: VecEnv) -> RolloutStep:
        """Draw actions from the policy, and step the environments with them."""
        if self.settings.use_sde:
            self._draw_sde_noise_if_due(env.num_envs)
        rule = self.rule()
        actions, values, log_probs = rule.engine.run(rule.act, self.observations)
        epsilons = self.open_rollout.epsilons
        if epsilons is not None:
            assert isinstance(self.action_space, spaces.Discrete)
            explores = np.random.random(len(actions)) < epsilons
            actions[explores] = np.random.randint(self.action_space.n, size=explores.sum())
        clipped_actions = self.within_bounds(actions)
        outcome = self.step(env, self.from_start(clipped_actions))
        return RolloutStep(actions, clipped_actions, values, log_probs, outcome)

    def _draw_sde_noise_if_due(self, n_envs: int) -> None:
        """Draw gSDE's noise whenever SB3 does, even twice at a rollout's start, so that a seed gives SB3's run."""
        n_steps = self.driver.steps
        interval = self.settings.sde_sample_freq
        if n_steps == 0:
            self.policy.reset_noise(n_envs)
        if interval > 0 and n_steps % interval == 0:
            self.policy.reset_noise(n_envs)

    def within_bounds(self, actions: np.ndarray) -> np.ndarray:
        """Bring a policy's continuous actions into the ``Box``: unscale squashed ones, and clip any others."""
        space = self.action_space
        if not isinstance(space, spaces.Box):
            return actions
        if self.policy.squash_output:
            return self.policy.unscale_action(actions)
        return actions.clip(space.low, space.high)

    def from_start(self, actions: np.ndarray) -> np.ndarray:
        """Count discrete actions from the space's ``start``. SB3's policies count them from 0."""
        start = getattr(self.action_space, "start", None)
        return actions if start is None else np.asarray(actions + start)

    # ---- Storing

    def store(self, buffer: RolloutBuffer, step: RolloutStep) -> None:
        """Add a step to the buffer, and move on to where it led."""
        outcome = step.outcome
        for index in outcome.dones.nonzero()[0].tolist():  # Not `outcome.ended`: a callback may have changed them.
            info = outcome.infos[index]
            final_observation = info.get("terminal_observation")
            if final_observation is not None and info.get("TimeLimit.truncated"):
                # A time limit is no termination, so the return goes on with the value of where the episode was cut.
                rule = self.rule()
                final_value = rule.run_on(rule.values, final_observation)[0].item()
                outcome.rewards[index] += self.settings.discount * final_value
        values = th.from_numpy(step.values)
        log_probs = th.from_numpy(step.log_probs)
        buffer.add(self.observations, step.actions, outcome.rewards, self.episode_starts, values, log_probs)  # type: ignore[arg-type]
        self.observations = outcome.observations
        self.episode_starts = outcome.dones

    def finish_rollout(self, buffer: RolloutBuffer) -> th.Tensor:
        """Compute the returns and advantages of a full buffer. Returns the values that they bootstrap from."""
        last_values = th.from_numpy(self._current_values())
        buffer.compute_returns_and_advantage(last_values=last_values, dones=self.episode_starts)
        self.open_rollout.close()
        return last_values

    def cut_episodes(self) -> None:
        if self.driver.steps:
            discounted_values = self.settings.discount * self._current_values().ravel()
            self.open_rollout.bootstrap_last_step(discounted_values * ~self.episode_starts)
        self.episode_starts = np.ones(self.n_envs, bool)

    def _current_values(self) -> np.ndarray:
        """``(n_envs, 1)``: the values of the states that the environments stand in, or 0 if those are unknown."""
        if self.observations is None:
            return np.zeros((self.n_envs, 1), np.float32)
        rule = self.rule()
        return rule.engine.run(rule.values, self.observations)
