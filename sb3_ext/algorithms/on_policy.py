"""What the on-policy algorithms share: collecting rollouts, the loop around the updates, and ``predict``.

The methods here are SB3's hooks, and do what SB3's do. The work of each step is in ``training/on_policy.py``. An
algorithm adds its constructor and ``train``.
"""

import math
from functools import partial
from typing import ClassVar, TypeVar

import numpy as np
import torch as th
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import MaybeCallback, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.utils import explained_variance, obs_as_tensor
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.algorithms import presets
from sb3_ext.algorithms.base import Algorithm
from sb3_ext.policies import actor_critic as policies
from sb3_ext.policies.layers import modules_in
from sb3_ext.registry import Registration
from sb3_ext.rules.on_policy import OnPolicyRule
from sb3_ext.training.on_policy import OnPolicyTrainer, RolloutStep
from sb3_ext.utils.checks import checked, number
from sb3_ext.utils.type_aliases import Observations

SelfOnPolicy = TypeVar("SelfOnPolicy", bound="OnPolicy")


class OnPolicy(Algorithm, OnPolicyAlgorithm):
    """The base of every on-policy algorithm here. A drop-in names its SB3 twin as a second base."""

    rule_class: ClassVar[type[OnPolicyRule]]
    registration = Registration(search=presets.SEARCHED_IN_ALL)
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": policies.ActorCriticPolicy,
        "CnnPolicy": policies.ActorCriticCnnPolicy,
        "MultiInputPolicy": policies.MultiInputActorCriticPolicy,
    }
    _trainer: OnPolicyTrainer

    # ---- Setting up

    def _make_trainer(self) -> OnPolicyTrainer:
        return OnPolicyTrainer(self.rule_class)

    def _setup_model(self) -> None:
        with self._setting_up():
            # SB3 initialises every layer of an extractor anew, also a pretrained one that the user has passed in.
            given = [each for module in modules_in(self.policy_kwargs) for each in module.parameters(recurse=False)]
            given_values = [parameter.detach().clone() for parameter in given]
            super()._setup_model()
            for parameter, values in zip(given, given_values, strict=True):
                parameter.data.copy_(values)
        self._check_backend()

    def _complete_settings(self) -> None:
        self._apply_setting("max_grad_norm")

    def _apply_setting(self, name: str) -> None:
        super()._apply_setting(name)
        if name == "max_grad_norm" and self.max_grad_norm is None:
            self.max_grad_norm = math.inf  # SB3's `train`, which a subclass may have copied, needs a number.
        elif name in ("gamma", "gae_lambda", "device"):
            setattr(self.rollout_buffer, name, getattr(self, name))

    def _check_settings(self) -> None:
        settings = self._trainer.settings
        if callable(settings.gamma):
            raise ValueError(f"`gamma` must be a number for {type(self).__name__}, not a schedule")
        checked("ent_coef", settings.ent_coef, number())  # Only SAC takes "auto".
        if settings.normalize_advantage and settings.n_steps * self.n_envs == 1:
            raise ValueError("`normalize_advantage` needs more than one sample in a rollout: raise `n_steps`")

    # ---- Acting

    def predict(
        self,
        observation: Observations,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """Choose an action for one observation or a batch, as in SB3.

        :param observation: One observation or a batch.
        :param state: Returned as it is.
        :param episode_start: Not used.
        :param deterministic: Take the likeliest action, and not one that is drawn from the policy.
        """
        trainer = self._trainer
        observation = self._prepare_observations(observation)
        rule = trainer.rule()
        if rule.has_user_predict():
            actions, state = rule.policy_predict(observation, state, episode_start, deterministic)
        else:
            actions, is_batch = rule.run_on(rule.choose, observation, bool(deterministic))
            shape = self.action_space.shape or ()
            actions = trainer.within_bounds(actions.reshape((-1, *shape) if is_batch else shape))
        return trainer.from_start(actions), state

    # ---- Training

    def learn(
        self: SelfOnPolicy,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 1,
        tb_log_name: str = "run",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> SelfOnPolicy:
        """Collect a rollout and learn from it, again and again, as in SB3.

        :param total_timesteps: How many environment steps to take. The last rollout is finished, so there may be more.
        :param callback: Called at every step.
        :param log_interval: Rollouts between two logs.
        :param tb_log_name: The run's name in TensorBoard.
        :param reset_num_timesteps: ``False`` carries on where the last call stopped, schedules included.
        :param progress_bar: Show a progress bar (needs ``tqdm`` and ``rich``).
        """
        run = self._training_run(
            total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar
        )
        with run as (callback, rounds):
            for iteration in rounds:
                assert self.env is not None
                n_steps = self._trainer.settings.n_steps
                if not self.collect_rollouts(self.env, callback, self.rollout_buffer, n_rollout_steps=n_steps):
                    break
                self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
                if log_interval is not None and iteration % log_interval == 0:
                    self.dump_logs(iteration)
                self.train()
        return self

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: RolloutBuffer, n_rollout_steps: int
    ) -> bool:
        """Fill the buffer as SB3 does, or go on with a rollout that was stopped. False if a callback stops the run."""
        callback_locals = dict(locals())
        trainer = self._trainer
        driver = trainer.driver
        is_own_env = env is self.env
        if not trainer.open_rollout.open(rollout_buffer, self.policy, n_rollout_steps, driver.steps):
            driver.drop_rollout()
            trainer.open_rollout.epsilons = self._draw_epsilons()

        def take_step() -> RolloutStep:
            nonlocal env
            if is_own_env:  # A callback may have replaced it.
                env = trainer.env_to_step()
            return trainer.act_and_step(env)

        def as_locals(step: RolloutStep) -> dict[str, object]:
            assert trainer.observations is not None
            callback_locals.update(
                env=env,
                n_steps=driver.steps - 1,
                obs_tensor=obs_as_tensor(trainer.observations, self.policy.device),
                actions=step.actions,
                clipped_actions=step.clipped_actions,
                values=th.from_numpy(step.values),
                log_probs=th.from_numpy(step.log_probs),
                new_obs=step.outcome.observations,
                rewards=step.outcome.rewards,
                dones=step.outcome.dones,
                infos=step.outcome.infos,
            )
            return callback_locals

        def finish() -> None:
            last_values = trainer.finish_rollout(rollout_buffer)
            callback.update_locals({"values": last_values, "n_steps": driver.steps})

        length = TrainFreq(rollout_buffer.buffer_size, TrainFrequencyUnit.STEP)
        store = partial(self._store_step, rollout_buffer)
        return driver.rollout(callback, length, env.num_envs, take_step, as_locals, store, finish).continue_training

    def _draw_epsilons(self) -> np.ndarray | None:
        """Give each environment's probability of a random action for a new rollout, or None if there are none."""
        return None

    def _store_step(self, buffer: RolloutBuffer, step: RolloutStep) -> None:
        self._update_info_buffer(step.outcome.infos, step.outcome.dones)
        self._trainer.store(buffer, step)

    def _record_update(self, logged: dict[str, float]) -> None:
        """Log what an update reports under ``train/``, with the figures that SB3 adds for every on-policy class."""
        buffer = self.rollout_buffer
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        for name, value in logged.items():
            self.logger.record(f"train/{name}", value)
        self.logger.record(
            "train/explained_variance", explained_variance(buffer.values.ravel(), buffer.returns.ravel())
        )
        if "log_std" in self.policy._parameters:
            self.logger.record("train/std", self.policy.log_std.exp().mean().item())
