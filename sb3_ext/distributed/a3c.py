"""Asynchronous advantage actor-critic."""

from collections.abc import Callable
from typing import Any, TypeVar

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback

from sb3_ext._checks import MAX_ENVS, checked, integer, keywords
from sb3_ext.algorithms.a2c import A2C
from sb3_ext.distributed import environments, gradients
from sb3_ext.schedules import ScheduleLike

SelfA3C = TypeVar("SelfA3C", bound="A3C")


class A3C(A2C):
    """A3C (Mnih et al. 2016) on Ray. Workers send the gradients of their own rollouts, which apply as they arrive.

    ``options`` are those of :class:`A2C`, with an ``exploration_eps`` for each worker.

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

    # How the environment was made, if from an id.
    _env_spec: EnvSpec | None = None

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
        self._check_names(options)
        self.n_workers, self.make_env, self.ray_options = n_workers, make_env, ray_options
        if env is None and make_env is not None:
            env = environments.checked_factory(make_env)()
        super().__init__(policy, env, learning_rate, n_steps, gamma, gae_lambda, **options)  # type: ignore[arg-type]
        if isinstance(env, str):
            self._env_spec = environments.first_env(self.env).spec
        if self.env is not None:
            environments.check_reproducible(self)

    def _check_arguments(self) -> None:
        self.n_workers = checked("n_workers", self.n_workers, integer(1, MAX_ENVS))
        self.ray_options = checked("ray_options", self.ray_options, keywords)
        if self.make_env is not None:
            environments.checked_factory(self.make_env)
        super()._check_arguments()

    def _n_explorers(self) -> int:
        return self.n_workers

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        """As in SB3. Workers get copies of it, unless ``make_env`` is set."""
        super().set_env(env, force_reset)
        self._env_spec = None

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
        make_env = self.make_env or environments.factory_like(self.env, self._env_spec)
        gradients.learn(
            self, make_env, total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar
        )
        return self

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "make_env", "ray_options", "_env_spec"]
