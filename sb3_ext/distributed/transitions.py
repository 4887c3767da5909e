"""The off-policy learner, after Ape-X (Horgan et al. 2018): actors send transitions, and one learner trains on them.

Each actor sends its steps in chunks. The learner takes them one step at a time, as if they came from an environment of
its own. So callbacks, logs, schedules and the number of updates are the same as in ``model.learn``.
"""

from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import MaybeCallback

from sb3_ext.algorithms.off_policy import OffPolicy
from sb3_ext.distributed import cluster, environments, workers
from sb3_ext.distributed.actors import TransitionActor
from sb3_ext.envs.observations import map_observations, select_rows
from sb3_ext.replay.batch import Transition
from sb3_ext.replay.buffer import ReplayBuffer
from sb3_ext.settings import cleaned
from sb3_ext.training.collector import Outcome
from sb3_ext.training.off_policy import OffPolicyTrainer
from sb3_ext.utils.checks import Keywords, checked, integer
from sb3_ext.utils.devices import pickle_for_cpu

Model = TypeVar("Model", bound=OffPolicy)


def learn(
    model: Model,
    make_env: environments.EnvFactory,
    total_timesteps: int,
    n_workers: int = 2,
    *,
    callback: MaybeCallback = None,
    log_interval: int | None = 4,
    tb_log_name: str | None = None,
    reset_num_timesteps: bool = True,
    progress_bar: bool = False,
    chunk_size: int = 32,
    ray_options: Keywords | None = None,
) -> Model:
    """Train an off-policy model on the steps of many actors. It takes as many updates as ``model.learn`` would.

    Use it when environment steps are slow or uneven. Actors take seconds to start, so for a fast environment use
    ``model.learn``.

    :param model: Any off-policy model of sb3_ext, with one environment or none. It is trained in place and returned.
    :param make_env: Called without arguments in each actor, and returns one environment.
    :param total_timesteps: How many environment steps to learn from, over all actors.
    :param n_workers: How many actors explore.
    :param callback: Called in this process for every step of every actor, as the learner stores that step.
    :param log_interval: The number of episodes between two logs.
    :param tb_log_name: The run's name in TensorBoard; by default the algorithm's.
    :param reset_num_timesteps: ``False`` carries on the step count and the schedules.
    :param progress_bar: Show a progress bar (needs ``tqdm`` and ``rich``).
    :param chunk_size: How many steps an actor takes with the same weights, and then sends at once. It must be at least
        ``n_steps``. An n-step return bootstraps at the end of its chunk, so it never mixes two actors' steps.
    :param ray_options: Ray's options for each actor, such as ``{"num_cpus": 1}``.
    """
    # Refuse all that cannot work before any actor starts.
    if not isinstance(model, OffPolicy):
        raise TypeError(
            f"`model` must be an off-policy model of sb3_ext, not {type(model).__module__}.{type(model).__name__}. "
            "For an actor-critic, use A3C."
        )
    total_timesteps = checked("total_timesteps", total_timesteps, integer(0))
    n_workers = cleaned("n_workers", n_workers)
    chunk_size = checked("chunk_size", chunk_size, integer(1))
    ray_options = cleaned("ray_options", ray_options)
    environments.checked_factory(make_env)
    cluster.import_ray()
    if model.env is None and model.n_envs == 1:
        model.set_env(make_env())
    _check_model(model, chunk_size)
    overrides = TransitionActor.overrides_for(model)
    _check_can_be_sent(model, overrides)
    make_vec_env = environments.vectorized(make_env, model)

    trainer = model._trainer
    trainer.observations = None  # type: ignore[assignment]  # The actors do not continue an episode that was open.
    tb_log_name = tb_log_name or type(model).__name__
    run = model._training_run(total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar)
    with run as (callback, rounds):
        trainer.pretrain(model.train)
        make_actor = partial(TransitionActor, chunk_size)
        write_order = TransitionActor.order_writer(model)
        with workers.running(make_actor, model, make_vec_env, n_workers, ray_options, overrides, write_order) as pool:
            _learn_from(pool, model, callback, rounds, log_interval)
        trainer.driver.drop_rollout()
        trainer.record_logs()
    return model


def _check_model(model: OffPolicy, chunk_size: int) -> None:
    """Raise if the model's environment, buffer or ``n_steps`` does not work with steps that arrive in chunks."""
    environments.check_reproducible(model)
    if not isinstance(model.replay_buffer, ReplayBuffer):
        raise ValueError(
            f"`replay_buffer_class={type(model.replay_buffer).__name__}` does not work across actors, whose episodes "
            "arrive in pieces. Use sb3_ext's buffer, or `model.learn`."
        )
    if chunk_size < model.n_steps:
        raise ValueError(
            f"`chunk_size` must be at least `n_steps` ({model.n_steps}), since an n-step return cannot span two chunks"
        )


def _check_can_be_sent(model: OffPolicy, overrides: Keywords) -> None:
    """Raise an error that names the setting, if an object of the user's that actors need cannot be pickled."""
    needed = {**overrides, "explorer": model._trainer.settings.explorer, "action_noise": model.action_noise}
    for name, value in needed.items():
        environments.pickled(name, value, dumps=pickle_for_cpu)


@dataclass(slots=True)
class _RemoteStep(Outcome):
    """One step that an actor took, with the whole transition, since the learner did not see it start."""

    transition: Transition
    worker: int


def _remote_steps(pool: workers.Pool, trainer: OffPolicyTrainer) -> Generator[_RemoteStep, None, None]:
    """Yield the actors' steps one by one until the run has enough, and count each in the trainer."""
    while trainer.num_timesteps < trainer.total_timesteps:
        worker, chunk = pool.next_result(trainer.driver.interrupt)
        pool.ask(worker)  # At once, so that the actor works while the learner learns.
        trainer.normalization.pool_worker(worker, chunk.statistics)
        for name, value in chunk.logged.items():
            trainer.logger.record(name, value)

        # Copy the arrays. Ray's are read-only, and a callback may change a step before it is stored.
        *received_arrays, infos = chunk.rows
        arrays = [map_observations(np.array, array) for array in received_arrays]
        steps_left = trainer.total_timesteps - trainer.num_timesteps
        try:
            for row, info in enumerate(infos[:steps_left]):
                trainer.num_timesteps += 1
                trainer.history.add_step(chunk.episodes.get(row + 1))
                fields = [select_rows(array, slice(row, row + 1)) for array in arrays]
                step = Transition._make([*fields, [info]])
                ended = step.dones.nonzero()[0].tolist()
                yield _RemoteStep(step.next_observations, step.rewards, step.dones, step.infos, ended, step, worker)
        finally:
            trainer.cut_episodes()  # The buffer's next row may be another actor's, so no return may run on into it.


def _learn_from(
    pool: workers.Pool, model: OffPolicy, callback: BaseCallback, rounds: Iterator[int], log_interval: int | None
) -> None:
    """Alternate between storing the actors' steps and training, as ``model.learn`` does with steps of its own."""
    trainer = model._trainer

    def as_locals(step: _RemoteStep) -> dict[str, object]:
        """Describe the step to callbacks, under SB3's names, and without any memory traces."""
        transition = step.transition
        return {
            "obs": trainer.memory.plain(transition.observations),
            "new_obs": trainer.memory.plain(transition.next_observations),
            "buffer_actions": transition.actions,
            "rewards": transition.rewards,
            "dones": transition.dones,
            "infos": transition.infos,
            "actions": trainer.behaviour.actions.to_env(transition.actions),
            "worker": step.worker,
        }

    def add_to_buffer(step: Any) -> None:
        model.replay_buffer.add(*step.transition)
        trainer.observation_scaling.add_step(step.transition)

    action_noise = None  # Each actor resets its own.
    finish_step = partial(model._finish_step_through_hooks, add_to_buffer, action_noise, log_interval)
    with closing(_remote_steps(pool, trainer)) as steps:
        take_step = partial(next, steps, None)  # None ends the rollout, and the run.
        for _ in rounds:
            train_freq = trainer.settings.train_freq
            rollout = trainer.driver.rollout(callback, train_freq, 1, take_step, as_locals, finish_step)
            if not rollout.continue_training:
                break
            gradient_steps = trainer.updates_due(rollout.episode_timesteps)
            if gradient_steps > 0:
                model.train(batch_size=model.batch_size, gradient_steps=gradient_steps)
