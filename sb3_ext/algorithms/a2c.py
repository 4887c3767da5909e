"""Advantage actor-critic."""

import math
from collections.abc import Sequence
from functools import partial
from typing import ClassVar, NamedTuple, TypeVar

import numpy as np
import stable_baselines3 as sb3
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.utils import explained_variance, obs_as_tensor
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.algorithms import presets
from sb3_ext.algorithms.base import Algorithm, arguments
from sb3_ext.policies import actor_critic as policies
from sb3_ext.policies.layers import modules_in
from sb3_ext.registry import Registration, register
from sb3_ext.rules import a2c
from sb3_ext.schedules import ScheduleLike
from sb3_ext.settings import cleaned
from sb3_ext.training.collector import Outcome
from sb3_ext.training.on_policy import OnPolicyTrainer
from sb3_ext.training.update_log import check_converging
from sb3_ext.utils.checks import Keywords, checked, number
from sb3_ext.utils.type_aliases import Observations

SelfA2C = TypeVar("SelfA2C", bound="A2C")


class _Choice(NamedTuple):
    """What the policy gave for a step, under SB3's names."""

    actions: np.ndarray
    clipped_actions: np.ndarray
    values: th.Tensor
    log_probs: th.Tensor


@register(
    "ext_a2c",
    search={
        "n_steps": [5, 8, 16, 32, 64],
        "gae_lambda": [0.9, 0.95, 1.0],
        "ent_coef": (1e-6, 0.05),
        "vf_coef": (0.1, 1.0),
        "max_grad_norm": (0.3, 5.0),
        "normalize_advantage": [False, True],
    },
)
class A2C(Algorithm, sb3.A2C):
    """A2C (Mnih et al. 2016), with the arguments and defaults of SB3's.

    Random actions would bias the policy gradient, so with ``exploration_eps`` each step is weighted by
    ``ratio = pi(a) / ((1 - epsilon) * pi(a) + epsilon / n_actions)``, as in V-trace without clipping:
    ``advantage[t] = ratio[t] * (td_error[t] + gamma * gae_lambda * advantage[t + 1])``. Ratios multiply along a
    rollout, so keep ``n_steps`` short when epsilon is large. ``predict`` never uses epsilon.

    :param policy: ``"MlpPolicy"``, ``"CnnPolicy"``, ``"MultiInputPolicy"`` or a policy class.
    :param env: The environment, or its id.
    :param learning_rate: The optimiser's step size (schedule).
    :param n_steps: Steps in each environment between two updates.
    :param gamma: The discount factor.
    :param gae_lambda: From one-step advantages at 0 to those of the whole rollout at 1.
    :param ent_coef: The weight of the entropy bonus.
    :param vf_coef: The weight of the value loss.
    :param max_grad_norm: The gradient is shortened to this length; ``None`` leaves it alone.
    :param rms_prop_eps: Added to RMSprop's denominator.
    :param use_rms_prop: Optimise with RMSprop and not Adam, unless ``policy_kwargs`` names an optimiser.
    :param use_sde: Explore with noise that depends on the state (gSDE). For a Box action space.
    :param sde_sample_freq: Steps between two draws of that noise; -1 draws once for each rollout.
    :param rollout_buffer_class: Another buffer than the one that SB3 picks for the observation space.
    :param rollout_buffer_kwargs: Keywords for the buffer's class.
    :param normalize_advantage: Give each batch's advantages a mean of 0 and a standard deviation of 1.
    :param stats_window_size: How many of the latest episodes the logged means cover.
    :param tensorboard_log: A folder for TensorBoard's files; ``None`` writes none.
    :param policy_kwargs: Keywords for the policy class, such as ``net_arch`` or ``optimizer_class``.
    :param verbose: 0 prints nothing, and 1 prints the logs.
    :param seed: Seeds the weights, the exploration, the sampling and the environment.
    :param device: A torch device; ``"auto"`` takes a GPU if there is one.
    :param exploration_eps: Each environment's probability of a uniformly random action: a list, or a number to spread
        them evenly from 0 up to it. A single environment gets the number itself. For a Discrete action space.
    :param exploration_eps_jitter: The standard deviation of Gaussian noise on each epsilon, drawn for each rollout.
    :param backend: ``"auto"`` replays torch's work in compiled code where it can, ``"fused"`` insists on that, and
        ``"torch"`` never does.
    """

    registration = Registration(search=presets.SEARCHED_IN_ALL)
    _trainer: OnPolicyTrainer

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": policies.ActorCriticPolicy,
        "CnnPolicy": policies.ActorCriticCnnPolicy,
        "MultiInputPolicy": policies.MultiInputActorCriticPolicy,
    }

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str,
        learning_rate: ScheduleLike = 7e-4,
        n_steps: int = 5,
        gamma: float = 0.99,
        gae_lambda: float = 1.0,
        ent_coef: float = 0.0,
        vf_coef: float = 0.5,
        max_grad_norm: float = 0.5,
        rms_prop_eps: float = 1e-5,
        use_rms_prop: bool = True,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        rollout_buffer_class: type[RolloutBuffer] | None = None,
        rollout_buffer_kwargs: Keywords | None = None,
        normalize_advantage: bool = False,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: Keywords | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        exploration_eps: float | Sequence[float] | None = None,
        exploration_eps_jitter: float = 0.0,
        backend: str = "auto",
    ):
        stock = arguments(locals())
        del stock["exploration_eps"], stock["exploration_eps_jitter"], stock["backend"]
        for name in ("policy_kwargs", "rms_prop_eps", "use_rms_prop", "use_sde"):  # SB3's constructor uses these.
            stock[name] = cleaned(name, stock[name])
        super().__init__(**{**stock, "_init_setup_model": False})
        self.exploration_eps, self.exploration_eps_jitter = exploration_eps, exploration_eps_jitter
        self.backend = backend
        if _init_setup_model:
            self._set_up_new_model()

    def _make_trainer(self) -> OnPolicyTrainer:
        return OnPolicyTrainer()

    def _setup_model(self) -> None:
        with self._setting_up():
            given = [p for module in modules_in(self.policy_kwargs) for p in module.parameters(recurse=False)]
            weights = [parameter.detach().clone() for parameter in given]
            super()._setup_model()
            for parameter, values in zip(given, weights, strict=True):  # SB3 initialises all of an extractor anew.
                parameter.data.copy_(values)
        self._check_backend()

    def _complete_settings(self) -> None:
        self._apply_setting("max_grad_norm")

    def _apply_setting(self, name: str) -> None:
        super()._apply_setting(name)
        if name == "max_grad_norm" and self.max_grad_norm is None:
            self.max_grad_norm = math.inf
        elif name in ("gamma", "gae_lambda", "device"):
            setattr(self.rollout_buffer, name, getattr(self, name))

    def _apply_override(self, name: str) -> None:
        super()._apply_override(name)
        # Only the constructor reads these two, to fill in `policy_kwargs`.
        optimizer = self.policy.optimizer
        is_rms_prop = isinstance(optimizer, th.optim.RMSprop | RMSpropTFLike)
        settings = self._trainer.settings
        changes_class = name == "use_rms_prop" and settings.use_rms_prop != is_rms_prop
        changes_eps = name == "rms_prop_eps" and is_rms_prop and settings.rms_prop_eps != optimizer.defaults["eps"]
        if changes_class or changes_eps:
            raise ValueError(
                f"`{name}` cannot change a saved model's optimiser. Pass `policy_kwargs` with `optimizer_class` or "
                "`optimizer_kwargs`."
            )

    def _check_settings(self) -> None:
        settings = self._trainer.settings
        if callable(settings.gamma):
            raise ValueError(f"`gamma` must be a number for {type(self).__name__}, not a schedule")
        checked("ent_coef", settings.ent_coef, number())  # Only SAC learns it.
        if settings.normalize_advantage and settings.n_steps * self.n_envs == 1:
            raise ValueError("`normalize_advantage` needs more than one sample in a rollout: raise `n_steps`")
        if settings.exploration_eps is None:
            if settings.exploration_eps_jitter:
                raise ValueError("`exploration_eps_jitter` has no effect without `exploration_eps=`")
        elif not isinstance(self.action_space, spaces.Discrete):
            raise ValueError(f"`exploration_eps` needs a Discrete action space, not {self.action_space}")
        elif not self.num_timesteps:  # A trained model may be loaded with any number of environments, to predict.
            self._epsilon_per_env()

    def _epsilon_per_env(self) -> np.ndarray:
        return a2c.spread(self._trainer.settings.exploration_eps, self.n_envs)

    def _to_env(self, actions: np.ndarray) -> np.ndarray:
        """SB3's policies count discrete actions from 0."""
        start = getattr(self.action_space, "start", None)
        return actions if start is None else np.asarray(actions + start)

    def predict(
        self,
        observation: Observations,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """As in SB3. ``exploration_eps`` applies only while training."""
        observation, rule, space = self._observed(observation), self._trainer.rule(), self.action_space
        if rule.chooses_itself():
            with rule.engine.lock:
                actions, state = super().predict(observation, state, episode_start, deterministic)
        else:
            actions, is_batch = rule.run_on(rule.choose, observation, bool(deterministic))
            actions = self._within_bounds(actions.reshape((-1, *space.shape) if is_batch else space.shape))  # type: ignore[misc]
        return self._to_env(actions), state

    def _within_bounds(self, actions: np.ndarray) -> np.ndarray:
        if not isinstance(space := self.action_space, spaces.Box):
            return actions
        return self.policy.unscale_action(actions) if self.policy.squash_output else actions.clip(space.low, space.high)

    def learn(
        self: SelfA2C,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 100,
        tb_log_name: str = "A2C",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> SelfA2C:
        """Train, as in SB3."""
        run = self._run(total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar)
        with run as (callback, rounds):
            for iteration in rounds:
                length = self._trainer.settings.n_steps
                if not self.collect_rollouts(self.env, callback, self.rollout_buffer, n_rollout_steps=length):  # type: ignore[arg-type]
                    break
                self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
                if log_interval is not None and iteration % log_interval == 0:
                    self.dump_logs(iteration)
                self.train()
        return self

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: RolloutBuffer, n_rollout_steps: int
    ) -> bool:
        """Fill the buffer as SB3 does, with epsilon, and going on with a rollout that was stopped."""
        given, is_own_env = dict(locals()), env is self.env
        trainer = self._trainer
        driver, settings, rollout = trainer.driver, trainer.settings, trainer.open_rollout
        if not rollout.open(rollout_buffer, self.policy, n_rollout_steps, driver.steps):
            driver.drop_rollout()
            rollout.epsilons = None
            if settings.exploration_eps is not None:
                rollout.epsilons = np.random.normal(self._epsilon_per_env(), settings.exploration_eps_jitter).clip(0, 1)

        def take_step() -> tuple[_Choice, Outcome]:
            nonlocal env
            env, n_steps = trainer.env_to_step() if is_own_env else env, driver.steps
            if settings.use_sde and (n_steps % self.sde_sample_freq if self.sde_sample_freq > 0 else n_steps) == 0:
                for _ in range(1 + (n_steps == 0 < self.sde_sample_freq)):  # SB3 draws twice at such a start.
                    self.policy.reset_noise(env.num_envs)
            choice = self._act(rollout.epsilons)
            return choice, trainer.step(env, self._to_env(choice.clipped_actions))

        def as_locals(step: tuple[_Choice, Outcome]) -> dict[str, object]:
            (choice, outcome), seen = step, obs_as_tensor(trainer.observations, self.policy.device)  # type: ignore[arg-type]
            given.update(choice._asdict(), env=env, n_steps=driver.steps - 1, obs_tensor=seen)
            given.update(
                new_obs=outcome.observations, rewards=outcome.rewards, dones=outcome.dones, infos=outcome.infos
            )
            return given

        def finish() -> None:
            values = trainer.last_values()
            rollout_buffer.compute_returns_and_advantage(last_values=values, dones=trainer.episode_starts)
            rollout.close()
            callback.update_locals({"values": values, "n_steps": driver.steps})

        length, store = (
            TrainFreq(rollout_buffer.buffer_size, TrainFrequencyUnit.STEP),
            partial(self._store, rollout_buffer),
        )
        return driver.rollout(callback, length, env.num_envs, take_step, as_locals, store, finish).continue_training

    def _act(self, epsilons: np.ndarray | None) -> _Choice:
        rule = self._trainer.rule()
        actions, values, log_probs = rule.engine.run(rule.act, self._trainer.observations)
        if epsilons is not None:
            explores = np.random.random(len(actions)) < epsilons
            actions[explores] = np.random.randint(self.action_space.n, size=explores.sum())  # type: ignore[attr-defined]
        return _Choice(actions, self._within_bounds(actions), th.from_numpy(values), th.from_numpy(log_probs))

    def _store(self, buffer: RolloutBuffer, step: tuple[_Choice, Outcome]) -> None:
        trainer, (choice, outcome) = self._trainer, step
        rewards, dones, infos = outcome.rewards, outcome.dones, outcome.infos
        self._update_info_buffer(infos, dones)
        for index in dones.nonzero()[0].tolist():
            final = infos[index].get("terminal_observation")
            if final is not None and infos[index].get("TimeLimit.truncated"):
                rule = trainer.rule()
                rewards[index] += trainer.settings.discount * rule.run_on(rule.values, final)[0].item()
        before, starts = trainer.observations, trainer.episode_starts
        buffer.add(before, choice.actions, rewards, starts, choice.values, choice.log_probs)  # type: ignore[arg-type]
        trainer.observations, trainer.episode_starts = outcome.observations, dones

    def train(self) -> None:
        """One gradient step, on advantages and returns that are corrected for the random actions."""
        buffer, policy, logger = self.rollout_buffer, self.policy, self.logger
        epsilons, normalizes = self._trainer.open_rollout.epsilons, self._trainer.settings.normalize_advantage
        if epsilons is not None:
            a2c.correct_for_epsilon(buffer, policy, epsilons, normalizes)
        self._update_learning_rate(policy.optimizer)
        for samples in buffer.get(batch_size=None):
            logged = {
                name: float(value)
                for name, value in self._trainer.rule().update(samples, normalizes and epsilons is None).items()
            }
        check_converging(sum(logged.values()), self.num_timesteps)
        self._n_updates += 1
        logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        logged["explained_variance"] = explained_variance(buffer.values.ravel(), buffer.returns.ravel())
        if "log_std" in policy._parameters:
            logged["std"] = policy.log_std.exp().mean().item()
        for name, value in logged.items():
            logger.record(f"train/{name}", value)
