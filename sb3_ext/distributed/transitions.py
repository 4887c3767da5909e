"""Off-policy training after Ape-X (Horgan et al. 2018): actors send transitions, and one learner replays them."""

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
from sb3_ext.envs.observations import map_observations, take
from sb3_ext.replay.batch import Transition
from sb3_ext.replay.buffer import ReplayBuffer
from sb3_ext.settings import cleaned
from sb3_ext.training.collector import Outcome
from sb3_ext.training.off_policy import Trainer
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

    :param model: Any off-policy model of sb3_ext, with one environment or none. It is trained in place and returned.
    :param make_env: Called without arguments in each actor, and returns one environment.
    :param total_timesteps: How many environment steps to learn from, over all actors.
    :param n_workers: How many actors explore.
    :param callback: Called in this process for every step of every actor, as the learner stores it.
    :param log_interval: Episodes between two logs.
    :param tb_log_name: The run's name in TensorBoard; by default the algorithm's.
    :param reset_num_timesteps: ``False`` carries on the step count and the schedules.
    :param progress_bar: Show a progress bar (needs ``tqdm`` and ``rich``).
    :param chunk_size: The steps that an actor takes with the same weights, and sends at once; at least ``n_steps``.
        An n-step return bootstraps at the end of its chunk, so it never mixes two actors.
    :param ray_options: Ray's options for each actor, such as ``{"num_cpus": 1}``.
    """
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
    _check_options(model, chunk_size)
    overrides, actor = TransitionActor.overrides_for(model), partial(TransitionActor, chunk_size)
    for name, value in {
        **overrides,
        "explorer": model._trainer.settings.explorer,
        "action_noise": model.action_noise,
    }.items():
        environments.pickled(name, value, dumps=pickle_for_cpu)
    make_vec_env, trainer = environments.vectorized(make_env, model), model._trainer
    trainer.observations = None  # type: ignore[assignment]  # Whatever episode was open, the actors do not continue it.
    name = tb_log_name or type(model).__name__
    with model._run(total_timesteps, callback, log_interval, name, reset_num_timesteps, progress_bar) as run:
        trainer.pretrain(model.train)
        orders = TransitionActor.orders_from(model)
        with workers.running(actor, model, make_vec_env, n_workers, ray_options, overrides, orders) as pool:
            _learn_from(pool, model, *run, log_interval)
        trainer.driver.drop_rollout()
        trainer.record_logs()
    return model


@dataclass(slots=True)
class _Arrival(Outcome):
    transition: Transition
    worker: int


def _arrivals(pool: workers.Pool, trainer: Trainer) -> Generator[_Arrival, None, None]:
    """The actors' steps one by one, each counted as it is given."""
    while trainer.num_timesteps < trainer.total_timesteps:
        worker, chunk = pool.next_result(trainer.driver.interrupt)
        pool.ask(worker)  # First, so that it acts while the learner learns.
        trainer.normalization.pool_worker(worker, chunk.statistics)
        for name, value in chunk.logged.items():
            trainer.logger.record(name, value)
        # What was sent is read-only, and a callback may change a step before it is stored.
        arrays = [map_observations(np.array, array) for array in chunk.rows[:-1]]
        try:
            for row, info in enumerate(chunk.rows.infos[: trainer.total_timesteps - trainer.num_timesteps]):
                trainer.num_timesteps += 1
                trainer.history.add_step(chunk.episodes.get(row + 1))
                step = Transition._make([*(take(array, slice(row, row + 1)) for array in arrays), [info]])
                ended = step.dones.nonzero()[0].tolist()
                yield _Arrival(step.next_observations, step.rewards, step.dones, step.infos, ended, step, worker)
        finally:
            trainer.cut_episodes()  # The next row is another actor's.


def _learn_from(
    pool: workers.Pool, model: OffPolicy, callback: BaseCallback, rounds: Iterator[int], log_interval: int | None
) -> None:
    """The model's own sequence of steps, callbacks and updates, on steps that were taken elsewhere."""
    trainer = model._trainer

    def as_locals(step: _Arrival) -> dict[str, object]:
        names = dict(
            zip(("obs", "new_obs", "buffer_actions", "rewards", "dones", "infos"), step.transition, strict=True)
        )
        names["obs"], names["new_obs"] = map(trainer.memory.plain, step.transition[:2])
        return {**names, "actions": trainer.behaviour.actions.to_env(step.transition.actions), "worker": step.worker}

    def store(step: Any) -> None:
        model.replay_buffer.add(*step.transition)
        trainer.scaling.add_step(step.transition, first_env=step.worker)

    store_step = partial(model._store_step, store, None, log_interval)
    with closing(_arrivals(pool, trainer)) as steps:
        for _ in rounds:
            length = trainer.settings.train_freq
            rollout = trainer.driver.rollout(callback, length, 1, lambda: next(steps, None), as_locals, store_step)
            if not rollout.continue_training:
                break
            if gradient_steps := trainer.updates_due(rollout.episode_timesteps):
                model.train(batch_size=model.batch_size, gradient_steps=gradient_steps)


def _check_options(model: OffPolicy, chunk_size: int) -> None:
    environments.check_reproducible(model)
    if not isinstance(model.replay_buffer, ReplayBuffer):
        raise ValueError(
            f"`replay_buffer_class={type(model.replay_buffer).__name__}` does not work across actors, whose episodes "
            "arrive in pieces. Use sb3_ext's buffer, or `model.learn`."
        )
    if chunk_size < model.n_steps:
        raise ValueError(f"`chunk_size` must be at least `n_steps` ({model.n_steps}): no return spans two chunks")
