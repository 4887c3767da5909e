"""Asynchronous advantage actor-critic, on Ray.

Each worker plays a rollout with its copy of the model, and sends back A2C's gradient for it. The learner applies each
gradient as it arrives, and sends that worker the new weights.
"""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, TrainFreq, TrainFrequencyUnit

from sb3_ext.algorithms.a2c import A2C
from sb3_ext.distributed import cluster, environments, workers
from sb3_ext.distributed.actors import Gradient, GradientActor, unflatten
from sb3_ext.registry import check_names, register
from sb3_ext.schedules import ScheduleLike
from sb3_ext.training.update_log import check_converging
from sb3_ext.utils.checks import Keywords

SelfA3C = TypeVar("SelfA3C", bound="A3C")


@register("a3c")
class A3C(A2C):
    """A3C (Mnih et al. 2016) on Ray. Workers send the gradients of their own rollouts, which apply as they arrive.

    ``options`` are those of ``A2C``, with an ``exploration_eps`` for each worker.

    :param policy: ``"MlpPolicy"``, ``"CnnPolicy"``, ``"MultiInputPolicy"`` or a policy class.
    :param env: One environment, or its id. Without ``make_env``, each worker gets a copy of it.
    :param learning_rate: The optimiser's step size (schedule).
    :param n_steps: The length of the rollout behind each gradient.
    :param gamma: The discount factor.
    :param gae_lambda: The weight of later steps in an advantage; 1 is the plain n-step return.
    :param n_workers: How many processes act and compute gradients.
    :param make_env: Called without arguments in each worker, and returns one environment. It is not saved.
    :param ray_options: Ray's options for each worker, such as ``{"num_cpus": 1}``. They are not saved.
    """

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str | None = None,
        learning_rate: ScheduleLike = "lin_0.002",
        n_steps: int = 20,
        gamma: float = 0.98,
        gae_lambda: float = 1.0,
        *,
        n_workers: int = 2,
        make_env: Callable[[], gym.Env] | None = None,
        ray_options: Keywords | None = None,
        **options: Any,
    ):
        check_names(type(self), options)
        options.setdefault("auto_scale", False)  # `memory` would turn it on, and the workers cannot share it.
        self.n_workers = n_workers
        self.make_env = make_env
        self.ray_options = ray_options
        if env is None and make_env is not None:
            env = environments.checked_factory(make_env)()
        super().__init__(policy, env, learning_rate, n_steps, gamma, gae_lambda, **options)  # type: ignore[arg-type]
        if isinstance(env, str):
            self._trainer.env_spec = environments.first_env(self.env).spec
        if self.env is not None:
            environments.check_reproducible(self)

    def _check_settings(self) -> None:
        super()._check_settings()
        if self._trainer.settings.auto_scale:
            raise ValueError("A3C's workers cannot share the statistics of `auto_scale`. Pass `auto_scale=False`.")

    def _n_explorers(self) -> int:
        return self._trainer.settings.n_workers

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        """As in SB3. Workers get copies of it, unless ``make_env`` is set."""
        super().set_env(env, force_reset)
        self._trainer.env_spec = None

    def learn(
        self: SelfA3C,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 100,
        tb_log_name: str = "A3C",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> SelfA3C:
        """Start the workers, train, and stop them.

        :param total_timesteps: How many environment steps to take, over all workers.
        :param callback: Called in this process for every step of every worker, when its rollout arrives.
        :param log_interval: Updates between two logs.
        :param tb_log_name: The run's name in TensorBoard.
        :param reset_num_timesteps: ``False`` carries on the step count and the schedules.
        :param progress_bar: Show a progress bar (needs ``tqdm`` and ``rich``).
        """
        make_env = self.make_env or environments.factory_like(self.env, self._trainer.env_spec)
        cluster.import_ray()
        if self.env is None:
            self.set_env(make_env())
        environments.check_reproducible(self)
        if self.exploration_eps is not None:
            self._epsilon_per_env()  # A wrong length raises here, before any worker starts.
        make_vec_env = environments.vectorized(make_env, self)
        settings = self._trainer.settings
        run = self._training_run(
            total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar
        )
        with run as (callback, rounds):
            self._trainer.driver.drop_rollout()
            orders = GradientActor.order_writer(self)
            options = settings.ray_options
            with workers.running(GradientActor, self, make_vec_env, settings.n_workers, options, {}, orders) as pool:
                self._learn_from(pool, callback, rounds, log_interval)
        return self

    def _learn_from(
        self, pool: workers.Pool, callback: BaseCallback, rounds: Iterator[int], log_interval: int | None
    ) -> None:
        """Apply the workers' gradients one by one. Callbacks first see the steps behind each, as if taken here."""
        trainer = self._trainer
        driver = trainer.driver

        def take_step() -> dict[str, object]:
            trainer.num_timesteps += 1
            trainer.history.add_step(gradient.episodes.get(driver.steps + 1))
            step = gradient.steps[driver.steps]
            self._update_info_buffer(step["infos"], step["dones"])
            return {**step, "worker": worker}

        for iteration in rounds:
            worker, gradient = pool.next_result(driver.interrupt)
            trainer.normalization.pool_worker(worker, gradient.statistics)
            length = TrainFreq(len(gradient.steps), TrainFrequencyUnit.STEP)
            # A step already is what callbacks see, and there is nothing to store.
            rollout = driver.rollout(callback, length, 1, take_step, lambda step: step, lambda step: None)
            if not rollout.continue_training:
                break
            self._apply_gradient(gradient)
            pool.ask(worker)
            if log_interval is not None and iteration % log_interval == 0:
                self.dump_logs(iteration)

    def _apply_gradient(self, gradient: Gradient) -> None:
        """Step the optimiser by a worker's gradient, and take over that worker's batch-norm statistics and logs."""
        # The loss is checked too, since clipping turns a gradient whose length overflows into zeros.
        is_finite = np.isfinite(gradient.values).all()
        check_converging(gradient.logged.get("train/value_loss", 0.0) if is_finite else np.nan, self.num_timesteps)
        policy = self.policy
        parameters = list(policy.parameters())
        tensors = [th.empty_like(parameter) for parameter in parameters]
        unflatten(tensors, gradient.values)
        for parameter, tensor in zip(parameters, tensors, strict=True):
            parameter.grad = tensor if parameter.requires_grad else None
        if gradient.buffers.size:
            unflatten(list(policy.buffers()), gradient.buffers)
        for name, value in gradient.logged.items():
            self.logger.record(name, value)
        self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
        self._update_learning_rate(policy.optimizer)
        policy.optimizer.step()
        self._n_updates += 1
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
