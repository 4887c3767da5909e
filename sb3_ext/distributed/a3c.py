"""Asynchronous advantage actor-critic."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import gymnasium as gym
import numpy as np
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback

from sb3_ext.algorithms import remote
from sb3_ext.algorithms.a2c import A2C
from sb3_ext.algorithms.inspection import check_names, register
from sb3_ext.distributed import cluster, environments, workers
from sb3_ext.rules import actor_critic
from sb3_ext.schedules import ScheduleLike

SelfA3C = TypeVar("SelfA3C", bound="A3C")


@register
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
        ray_options: dict[str, Any] | None = None,
        **options: Any,
    ):
        check_names(type(self), options)
        self.n_workers, self.make_env, self.ray_options = n_workers, make_env, ray_options
        if env is None and make_env is not None:
            env = environments.checked_factory(make_env)()
        super().__init__(policy, env, learning_rate, n_steps, gamma, gae_lambda, **options)  # type: ignore[arg-type]
        if isinstance(env, str):
            self._parts.env_spec = environments.first_env(self.env).spec
        if self.env is not None:
            environments.check_reproducible(self)

    def _epsilon_per_env(self) -> np.ndarray:
        return actor_critic.spread(self._parts.settings.exploration_eps, self._parts.settings.n_workers)

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        """As in SB3. Workers get copies of it, unless ``make_env`` is set."""
        super().set_env(env, force_reset)
        self._parts.env_spec = None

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
        make_env = self.make_env or environments.factory_like(self.env, self._parts.env_spec)
        cluster.import_ray()
        if self.env is None:
            self.set_env(make_env())
        environments.check_reproducible(self)
        if self.exploration_eps is not None:
            self._epsilon_per_env()
        make_vec_env, settings = environments.vectorized(make_env, self), self._parts.settings
        pool = partial(
            workers.running, remote.GradientActor, self, make_vec_env, settings.n_workers, settings.ray_options, {}
        )
        run = total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar
        remote.learn_from_gradients(self, pool, log_interval, run)
        return self
