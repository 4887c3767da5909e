"""The steps of on-policy training: act, step the environments, store, and compute the advantages of a full rollout."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.auto_scale.observation_scaling import ObservationScaling
from sb3_ext.auto_scale.rollout_scaling import RolloutScaling
from sb3_ext.envs.actions import BoxActions
from sb3_ext.replay import rollouts
from sb3_ext.rules.on_policy import OnPolicyRule
from sb3_ext.training.base import BaseTrainer
from sb3_ext.training.collector import Outcome
from sb3_ext.training.open_rollout import OpenRollout
from sb3_ext.utils.type_aliases import Observations


class RolloutStep(NamedTuple):
    """One step of all environments. The names are those of SB3's ``collect_rollouts``."""

    inputs: Observations  # What the policy saw: the observations, with any memory traces.
    action_masks: np.ndarray | None
    actions: np.ndarray  # As the policy drew them, and as the buffer stores them.
    clipped_actions: np.ndarray  # Within the bounds of a Box. Discrete ones count from the space's `start`.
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
        self.observation_scaling = ObservationScaling()
        self.rollout_scaling = RolloutScaling()
        self.collector.reads_final_masks = False  # A state's value does not depend on its mask here.

    def begin_episodes(self) -> None:
        self.memory.restart()
        scaling = self.observation_scaling
        if scaling.scale is not None and scaling.n_steps == 0 and self.observations is not None:
            # Without any statistics, the first rollout would act on raw values, however large they are.
            scaling.scale.add_observations(self.memory.inputs(self.observations))

    # ---- Acting

    def act_and_step(self, env: VecEnv) -> RolloutStep:
        """Draw actions from the policy, and step the environments with them."""
        if self.settings.use_sde:
            self._draw_sde_noise_if_due(env.num_envs)
        rule = self.rule()
        assert self.observations is not None
        inputs = self.memory.inputs(self.observations)
        masks = self.collector.masks
        actions, values, log_probs = rule.engine.run(rule.act, inputs, masks)
        values = self.rollout_scaling.in_env_units(values)
        epsilons = self.open_rollout.epsilons
        if epsilons is not None:
            assert isinstance(self.action_space, spaces.Discrete)
            explores = np.random.random(len(actions)) < epsilons
            actions[explores] = np.random.randint(self.action_space.n, size=explores.sum())
        clipped_actions = self.from_start(self.within_bounds(actions))
        outcome = self.step(env, self.actions.nested(clipped_actions))
        return RolloutStep(inputs, masks, actions, clipped_actions, values, log_probs, outcome)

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
        converter = self.actions.flat
        if not isinstance(converter, BoxActions):
            return actions
        if self.policy.squash_output:
            return self.policy.unscale_action(actions)
        return converter.clip(actions)

    def from_start(self, actions: np.ndarray) -> np.ndarray:
        """Count discrete actions from the space's ``start``. SB3's policies count them from 0."""
        return actions if self._action_start is None else np.asarray(actions + self._action_start)

    @cached_property
    def _action_start(self) -> np.ndarray | None:
        """The first value of each entry of a discrete action, or None if there is nothing to add."""
        start = np.asarray(getattr(self.actions.space, "start", 0))
        return start if start.any() else None

    # ---- Storing

    def store(self, buffer: RolloutBuffer, step: RolloutStep) -> None:
        """Add a step to the buffer, and move on to where it led."""
        outcome = step.outcome
        autoresets = self.collector.autoresets
        if self.memory.filter is not None:
            self._remember(step)
        for env_index in outcome.dones.nonzero()[0].tolist():  # Not `outcome.ended`: a callback may have changed them.
            info = outcome.infos[env_index]
            final_observation = info.get("terminal_observation")
            if final_observation is not None and info.get("TimeLimit.truncated"):
                # A time limit is no termination, so the return goes on with the value of where the episode was cut.
                outcome.rewards[env_index] += self.settings.discount * self._final_value(env_index, final_observation)

        episode_starts = self.episode_starts
        self.observations = outcome.observations
        self.episode_starts = outcome.dones
        if autoresets is not None:  # Each such step becomes an episode of its own, which the update leaves out.
            self.open_rollout.note_autoreset_steps(buffer.pos, autoresets)
            self.episode_starts = outcome.dones | autoresets
        rollouts.add_step(
            buffer,
            step.inputs,
            step.actions,
            outcome.rewards,
            episode_starts,
            step.values,
            step.log_probs,
            step.action_masks,
            self.open_rollout.has_users_add,
        )

    def _remember(self, step: RolloutStep) -> None:
        """Move the memory on by the actions that the environments got."""
        assert self.memory.filter is not None and self.observations is not None
        actions = step.clipped_actions
        units = self.memory.filter.actions
        stored_actions = units.scale(actions) if isinstance(units, BoxActions) else actions
        self.memory.advance(self.observations, stored_actions, step.outcome.dones, self.collector.autoresets)

    def _final_value(self, env_index: int, final_observation: Observations) -> float:
        """Give the value of an episode's last observation."""
        rule = self.rule()
        inputs = self.memory.final_inputs(env_index, final_observation)
        values, _ = rule.run_on(rule.values, inputs)
        return self.rollout_scaling.in_env_units(values).item()

    def finish_rollout(self, buffer: RolloutBuffer) -> th.Tensor:
        """Compute the returns and advantages of a full buffer. Returns the values that they bootstrap from."""
        last_values = self._current_values()
        if self.settings.backend == "torch":  # It gives SB3's numbers to the last bit.
            buffer.compute_returns_and_advantage(th.from_numpy(last_values), self.episode_starts)
        else:
            rollouts.compute_advantages(buffer, last_values, self.episode_starts)
        self.open_rollout.close()
        # The statistics rest while a rollout is collected, so that all its steps come from one policy.
        self.observation_scaling.add_rollout(buffer)
        return th.from_numpy(last_values)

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
        values = rule.engine.run(rule.values, self.memory.inputs(self.observations))
        return self.rollout_scaling.in_env_units(values)

    # ---- Updating

    def leave_out_autoreset_steps(self, buffer: RolloutBuffer) -> None:
        """Replace the autoreset steps in a full buffer, which are no transitions. This breaks up its episodes."""
        if self.open_rollout.autoreset_slots:
            rollouts.replace_steps(buffer, self.open_rollout.autoreset_slots)
            self.open_rollout.autoreset_slots = []

    def prepare_update(self, buffer: RolloutBuffer) -> None:
        """Call this once before the minibatches of a rollout, when its returns are final."""
        self.leave_out_autoreset_steps(buffer)
        self.rollout_scaling.follow_returns(buffer.returns, self.policy.value_net)

    def minibatches(self, buffer: RolloutBuffer, batch_size: int | None) -> Iterator[rollouts.RolloutBatch]:
        """Go once through a full buffer, in the networks' units. A ``batch_size`` of None gives a single batch."""
        batches = rollouts.minibatches(buffer, batch_size, with_masks=self.settings.use_masking)
        return map(self.rollout_scaling.in_network_units, batches)
