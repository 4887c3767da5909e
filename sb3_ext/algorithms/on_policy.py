"""What the on-policy algorithms share: collecting rollouts, the loop around the updates, and ``predict``.

The methods here are SB3's hooks, and do what SB3's do. The work of each step is in ``training/on_policy.py``. An
algorithm adds its constructor and ``train``.
"""

import math
from functools import partial
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch as th
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.utils import explained_variance, obs_as_tensor
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.algorithms import presets
from sb3_ext.algorithms.base import Algorithm
from sb3_ext.envs import masking
from sb3_ext.envs.action_structure import STRUCTURED_SPACES, has_only_choices
from sb3_ext.envs.actions import DiscreteActions, MixedActions
from sb3_ext.envs.observations import count_rows
from sb3_ext.envs.space_checks import UnsupportedSpaceError
from sb3_ext.policies import actor_critic as policies
from sb3_ext.policies.layers import modules_in
from sb3_ext.policies.scale import Scale
from sb3_ext.policies.vision.base import scales_grids
from sb3_ext.registry import Registration, check_names
from sb3_ext.replay import rollouts
from sb3_ext.rules.on_policy import OnPolicyRule
from sb3_ext.settings import OnPolicyOptions, cleaned, declared_in
from sb3_ext.training.on_policy import OnPolicyTrainer, RolloutStep
from sb3_ext.utils.checks import checked, number
from sb3_ext.utils.type_aliases import MemoryState, Observations, Starts
from sb3_ext.utils.user_code import is_overridden

SelfOnPolicy = TypeVar("SelfOnPolicy", bound="OnPolicy")


# SB3's constructors compute with these, so they need their clean values, such as 1000 for YAML's "1e3".
_USED_BY_SB3_CONSTRUCTORS = ("policy_kwargs", "n_steps", "batch_size", "use_sde", "use_rms_prop", "rms_prop_eps")


class TakesStructuredActions(OnPolicyAlgorithm):
    """Lets ``Dict`` and ``Tuple`` actions pass SB3's check. It goes after SB3's PPO or A2C, which list other spaces."""

    def __init__(self, *args: Any, **kwargs: Any):
        kwargs["supported_action_spaces"] += STRUCTURED_SPACES
        super().__init__(*args, **kwargs)


class OnPolicy(Algorithm, OnPolicyAlgorithm):
    """The base of ``PPO``, ``MaskablePPO`` and ``A2C``. Each of them takes these further keywords.

    :param auto_scale: Scale the observations, the returns and continuous actions inside the model, so that their units
        do not matter and no ``VecNormalize`` is needed. The action noise then starts at a quarter of each action's
        range. ``None`` turns it on unless there is a ``VecNormalize``.
    :param use_masking: Choose only among the actions that the environment allows. It tells them by a method
        ``action_masks()``, or under the key ``action_mask`` in its ``Dict`` observation or in its ``info``.
    :param memory: Also give the networks the episode's past, as in the off-policy classes. Try it if the observation
        lacks something that the best action depends on, such as a speed. ``predict`` then needs ``state`` and
        ``episode_start``. It turns ``auto_scale`` on, unless you pass that.
    :param backend: ``"auto"`` uses the fused CPU path where that computes the same as ``"torch"``. ``"fused"``
        insists on it.
    """

    rule_class: ClassVar[type[OnPolicyRule]]
    registration = Registration(search=presets.SEARCHED_IN_ALL, options=(OnPolicyOptions,))
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = dict(policies.POLICIES)

    _trainer: OnPolicyTrainer
    auto_scale: bool | None
    use_masking: bool
    memory: int

    # ---- Setting up

    def __init__(
        self, policy: str | type[BasePolicy], env: GymEnv | str, _init_setup_model: bool = True, **options: Any
    ):
        check_names(type(self), options)
        if cleaned("memory", options.get("memory", False)):  # In raw units, a network hardly sees the memory traces.
            options.setdefault("auto_scale", None)
        own = {name: options.pop(name, setting.default) for name, setting in declared_in(OnPolicyOptions).items()}
        for name in options.keys() & _USED_BY_SB3_CONSTRUCTORS:
            options[name] = cleaned(name, options[name])
        super().__init__(policy, env, **options, _init_setup_model=False)
        vars(self).update(own)
        if _init_setup_model:
            self._set_up_new_model()

    def _make_trainer(self) -> OnPolicyTrainer:
        return OnPolicyTrainer(self.rule_class)

    def _setup_model(self) -> None:
        """Build the buffer and the policy. SB3's method does not know masks, nor inputs other than observations."""
        with self._setting_up():
            self._trainer.memory.set_up(self.memory, self.observation_space, self._trainer.actions)
            self._setup_lr_schedule()
            self.set_random_seed(self.seed)
            self._build_rollout_buffer()
            self._build_policy()
        self._maybe_recommend_cpu()
        self._check_backend()

    def _build_rollout_buffer(self) -> None:
        input_space = self._trainer.input_space
        if self.rollout_buffer_class is None:
            self.rollout_buffer_class = rollouts.buffer_class_for(input_space, policies.is_maskable(self.policy_class))
        self.rollout_buffer = self.rollout_buffer_class(
            self.n_steps,
            input_space,
            self._trainer.actions.space,
            device=self.device,
            gamma=self.gamma,
            gae_lambda=self.gae_lambda,
            n_envs=self.n_envs,
            **self.rollout_buffer_kwargs,
        )
        if self.use_masking and not hasattr(self.rollout_buffer, "action_masks"):
            raise ValueError(
                f"`use_masking` needs a buffer that stores masks, which {self.rollout_buffer_class.__name__} does not. "
                "Derive it from sb3-contrib's `MaskableRolloutBuffer` or `MaskableDictRolloutBuffer`."
            )

    def _build_policy(self) -> None:
        policy_kwargs = dict(self.policy_kwargs)
        if not policies.is_maskable(self.policy_class):
            policy_kwargs["use_sde"] = self.use_sde
        if self.auto_scale:
            scale = Scale(self._trainer.input_space, skips_grids=scales_grids(policy_kwargs))
            self._trainer.observation_scaling.scale = scale.observations
            self._trainer.rollout_scaling.scale = scale.returns
            policy_kwargs["auto_scale"] = scale
        actions = self._trainer.actions
        # Any other policy draws a choice's entries from a Gaussian. That is a valid policy too.
        if isinstance(actions, MixedActions) and issubclass(self.policy_class, policies.Scalable):
            policy_kwargs["choice_spans"] = actions.choice_spans
        # SB3 initialises every layer of an extractor anew, also a pretrained one that the user has passed in.
        given = [each for module in modules_in(policy_kwargs) for each in module.parameters(recurse=False)]
        given_values = [parameter.detach().clone() for parameter in given]
        policy = self.policy_class(self._trainer.input_space, actions.space, self.lr_schedule, **policy_kwargs)
        for parameter, values in zip(given, given_values, strict=True):
            parameter.data.copy_(values)
        self.policy = policy.to(self.device)  # type: ignore[assignment]

    def _complete_settings(self) -> None:
        self.policy_class = policies.built_in_for(self.policy_class, self.use_masking)
        if self.auto_scale is None:
            self.auto_scale = self._vec_normalize_env is None and issubclass(self.policy_class, policies.Scalable)
        self._apply_setting("max_grad_norm")

    def _apply_setting(self, name: str) -> None:
        super()._apply_setting(name)
        if name == "max_grad_norm" and self.max_grad_norm is None:
            self.max_grad_norm = math.inf  # SB3's `train`, which a subclass may have copied, needs a number.
        elif name in ("gamma", "gae_lambda", "device"):
            setattr(self.rollout_buffer, name, getattr(self, name))

    def _check_settings(self) -> None:
        settings = self._trainer.settings
        self._check_scaling(self.env)
        if settings.use_masking and not has_only_choices(self.action_space):
            raise UnsupportedSpaceError(
                f"The algorithm only supports discrete actions with `use_masking`, not {self.action_space}"
            )
        if settings.use_masking and not policies.is_maskable(self.policy_class):
            raise ValueError(
                f"`use_masking` needs a policy that takes masks, which {self.policy_class.__name__} does not. Pass the "
                "keyword to the constructor, and derive a policy of your own from `MaskableActorCriticPolicy`."
            )
        if settings.auto_scale and not issubclass(self.policy_class, policies.Scalable):
            raise ValueError(
                f"The policy {self.policy_class.__name__} cannot honour `auto_scale`. Derive it from "
                f"`{type(self).__name__}.policy_aliases['MlpPolicy']`."
            )
        if issubclass(self.policy_class, RecurrentActorCriticPolicy):
            raise ValueError("A recurrent policy needs sb3-contrib's RecurrentPPO. Here, use `memory=True`.")
        if callable(settings.gamma):
            raise ValueError(f"`gamma` must be a number for {type(self).__name__}, not a schedule")
        checked("ent_coef", settings.ent_coef, number())  # Only SAC takes "auto".
        if settings.normalize_advantage and settings.n_steps * self.n_envs == 1:
            raise ValueError("`normalize_advantage` needs more than one sample in a rollout: raise `n_steps`")

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        self._check_scaling(env)
        super().set_env(env, force_reset)

    # ---- Acting

    def predict(
        self,
        observation: Observations,
        state: MemoryState = None,
        episode_start: Starts = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[Any, MemoryState]:
        """Choose an action for one observation or a batch, as in SB3. Return it with the next state.

        :param observation: One observation or a batch.
        :param state: With ``memory``, the state that the last call returned. Otherwise it is returned unchanged.
        :param episode_start: With ``memory``, whether each observation is the first of its episode.
        :param deterministic: Take the likeliest action, and not one that is drawn from the policy.
        :param action_masks: True for each allowed action: one row for all observations, or a row for each. A model that
            has trained with ``use_masking`` needs them, unless the observation has an ``action_mask``.
        """
        trainer = self._trainer
        inputs, memory_states = self._network_inputs(observation, state, episode_start)
        masks = self._masks_for(inputs, action_masks)

        rule = trainer.rule()
        if rule.has_user_predict():
            options = {} if masks is None else {"action_masks": masks}
            with rule.engine.lock:
                actions, state = rule.policy.predict(inputs, state, episode_start, deterministic, **options)
        else:
            actions, is_batch = rule.run_on(rule.choose, inputs, bool(deterministic), masks)
            shape = trainer.actions.space.shape
            actions = trainer.within_bounds(actions.reshape((-1, *shape) if is_batch else shape))
        actions = trainer.from_start(actions)

        if memory_states is not None:
            state = self._next_state(memory_states, actions)
        return trainer.actions.nested(actions), state

    def _masks_for(self, inputs: Observations, given: np.ndarray | None) -> np.ndarray | None:
        """Check the masks that ``predict`` was given, or find them. Returns ``(B, choices)`` booleans, or None."""
        if given is None and self.use_masking:
            are_observed = masking.is_observed(self.observation_space, self.action_space)
            # As in sb3-contrib, a model that has not learnt anything may be tried without them.
            if are_observed or self.num_timesteps > 0:
                given = self._masks_in_observation(inputs)
        if given is None:
            return None
        if not policies.is_maskable(self.policy_class):
            raise ValueError("This model cannot take `action_masks`. Build it with `use_masking=True`.")
        is_batch = self.policy.is_vectorized_observation(inputs)
        n_rows = count_rows(inputs) if is_batch else 1
        assert isinstance(self._trainer.actions, DiscreteActions)
        return masking.as_masks(given, n_rows, self._trainer.actions, "`action_masks`")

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
        :param callback: One of SB3's callbacks, a list of them or a function, which may act at every step.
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
                if is_overridden(self, "train"):  # It may read the buffer without `prepare_update`.
                    self._trainer.leave_out_autoreset_steps(self.rollout_buffer)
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
            callback_locals.update(
                env=env,
                action_masks=step.action_masks,
                use_masking=step.action_masks is not None,
                n_steps=driver.steps - 1,
                obs_tensor=obs_as_tensor(step.inputs, self.device),
                actions=step.actions,
                clipped_actions=trainer.actions.nested(step.clipped_actions),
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
        take_idle_steps = partial(trainer.take_idle_steps, take_step, store)
        result = driver.rollout(callback, length, env.num_envs, take_step, as_locals, store, finish, take_idle_steps)
        return result.continue_training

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
