"""The part of ``Algorithm`` that starts and ends a run of training.

``learn``, ``learn_offline`` and the distributed learners differ only in their loops. Each puts its loop inside
``_training_run``, which sets up the counters, the logger and the callbacks, and tells the trainer whether any of the
user's code can run. If none can, the trainer takes shortcuts.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.utils import set_random_seed

from sb3_ext.algorithms.with_settings import SB3_HOOKS, WithSettings
from sb3_ext.envs.any_env import seed_next_reset
from sb3_ext.evaluation import eval_callbacks
from sb3_ext.utils.user_code import is_built_in, is_overridden


class WithRuns(WithSettings):
    """A model that can start a run of training, or carry on where the last one stopped."""

    def set_random_seed(self, seed: int | None = None) -> None:
        """Seed the global generators, the action space and the environment, as in SB3.

        After ``load``, this seed takes the place of the one in the file.
        """
        if seed is None:
            return
        set_random_seed(seed, using_cuda=self.device.type == "cuda")
        self.action_space.seed(seed)
        if self.env is not None:
            seed_next_reset(self.env, seed)  # SB3 calls `env.seed`, which SuperSuit's environments lack.
        self._trainer.generators.forget_load()

    def _has_users_hooks(self) -> bool:
        """Whether the model is of the user's own class, or the user has replaced one of SB3's hooks."""
        return not is_built_in(type(self)) or is_overridden(self, *SB3_HOOKS)

    @contextmanager
    def _training_run(
        self,
        total_timesteps: int,
        callback: MaybeCallback,
        log_interval: int | None,
        tb_log_name: str,
        reset_num_timesteps: bool,
        progress_bar: bool,
        set_up: Callable[..., tuple[int, BaseCallback]] | None = None,
    ) -> Iterator[tuple[BaseCallback, Iterator[int]]]:
        """Wrap a training loop. The arguments are those of ``learn``, and callbacks see them in their ``locals``.

        Yields the initialised callback, and an iterator that counts rounds from 1 until no steps are left. In each
        round, the loop should collect one rollout and take the updates that follow it.

        :param set_up: Called in place of ``_setup_learn``, with the same arguments.
        """
        trainer = self._trainer
        calls_hooks = self._has_users_hooks()
        has_callbacks = callback is not None or progress_bar
        has_other_user_code = calls_hooks or type(self.logger) is not Logger
        user_code_may_run = has_callbacks or has_other_user_code

        # Refuse an impossible run before it has changed anything.
        if self.env is not None:
            steps_at_start = 0 if reset_num_timesteps else self.num_timesteps
            progress_remaining = 1 - steps_at_start / max(steps_at_start + total_timesteps, 1)
            trainer.check_run(steps_at_start, progress_remaining)

        with trainer.running(user_code_may_run, calls_hooks):
            total_timesteps, callback = (set_up or self._setup_learn)(
                total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
            )
            callback_locals = dict(locals())
            if has_callbacks and not has_other_user_code:
                trainer.driver.follow_turns_of(callback)
            try:
                with (
                    eval_callbacks.evaluating_as_trained(self, callback),
                    eval_callbacks.reporting_failure_to(callback),
                ):
                    callback.on_training_start(callback_locals, globals())
                    with trainer.backend.running(trainer.plain_policy(), user_code_may_run):
                        yield callback, trainer.rounds(total_timesteps)
                    callback.on_training_end()
            finally:
                # The callback holds this dict, which holds the callback. That cycle would keep a dropped model and its
                # buffer alive until the garbage collector runs.
                del callback_locals["callback"]

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        """Prepare a run as SB3 does, and connect the trainer to the environment.

        Returns the step count at which the run ends, and the initialised callback.
        """
        trainer = self._trainer
        continues_episodes = trainer.continues_run(reset_num_timesteps)
        self._apply_changed_settings()
        if not continues_episodes:
            trainer.driver.drop_rollout()
        # Before the reset, since an environment may draw from the global generators.
        trainer.generators.start_run(continues_episodes, is_seeded=self.seed is not None)

        # SB3's method resets the environment, unless the open episodes go on.
        with nullcontext() if continues_episodes else trainer.resetting():
            total_timesteps, callback = super()._setup_learn(
                total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
            )
        trainer.join(self.env, callback)  # type: ignore[arg-type]
        return total_timesteps, callback

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        """Set the share of the run that remains, which all schedules read."""
        self._trainer.update_progress(num_timesteps, total_timesteps)
