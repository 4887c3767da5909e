"""A pool of Ray actors that each hold a copy of the model, and that are replaced when they die."""

import io
import pickle
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.algorithms.base import Algorithm
from sb3_ext.distributed import cluster
from sb3_ext.distributed.actors import Order, RemoteActor
from sb3_ext.saving import codec, schedule_tables
from sb3_ext.utils.checks import Keywords
from sb3_ext.utils.devices import pickle_for_cpu
from sb3_ext.utils.interrupts import DeferredInterrupt

# Next to no CPU, so that many workers can wait on one core. With none at all, Ray would place them at random.
_RAY_OPTIONS = {"num_cpus": 0.01, "scheduling_strategy": "SPREAD"}
_MAX_DEATHS_IN_A_ROW = 3
_POLL_SECONDS = 0.2
_CLOSE_SECONDS = 5.0


class Worker:
    """What runs in a Ray actor.

    It builds its model at the first order, because Ray reports an error in a constructor as the actor's death.
    """

    model: Any = None

    def __init__(self, index: int, n_workers: int, seed: int, recipe: tuple):
        self.index, self.n_workers, self.seed, self.recipe = index, n_workers, seed, recipe

    def __repr__(self) -> str:  # Ray puts it in tracebacks, and before what the worker prints.
        return f"worker {self.index}"

    def serve(self, order: Order) -> object:
        if self.model is None:
            cls, file, make_env, pickled_overrides, make_actor = self.recipe
            overrides = {"seed": self.seed, "verbose": 0, "tensorboard_log": None, **pickle.loads(pickled_overrides)}
            # The learner has just saved this file.
            self.model = cls.load(io.BytesIO(file), make_env(), "cpu", allow_pickle=True, **overrides)
            self.model.set_random_seed(self.seed)  # The process is the worker's own, global generators included.
            self.model.set_logger(Logger(None, []))
            self.actor = make_actor(self.model, self.index, self.n_workers)
        return self.actor.serve(order)

    def close(self) -> None:
        if self.model is not None:
            self.model.env.close()


class Pool:
    """Each worker has at most one order open, so none can run ahead of the learner."""

    def __init__(self, model: Algorithm, n_workers: int, create: Callable[[int], Any], order: Callable[[], Order]):
        self.model, self.create, self.order = model, create, order
        self.ray = cluster.import_ray()
        self.actors = [create(index) for index in range(n_workers)]
        self.deaths = [0] * n_workers
        # Oldest first, which is the order in which Ray picks among finished ones.
        self.open: dict[object, int] = {}

    def ask(self, index: int) -> None:
        """Set a worker going with the learner's current weights."""
        self.open[self.actors[index].serve.remote(self.order())] = index

    def next_result(self, interrupt: DeferredInterrupt) -> tuple[int, Any]:
        """The index of a worker that has finished, and its result. Raises what the worker raised."""
        while True:
            interrupt.check()
            for finished in self.ray.wait(list(self.open), timeout=_POLL_SECONDS)[0]:
                index = self.open.pop(finished)
                try:
                    result = self.ray.get(finished)
                except self.ray.exceptions.RayTaskError:  # First, since it also takes the class of its cause.
                    raise
                except self._losses() as error:
                    self._replace(index, error)
                else:
                    self.deaths[index] = 0
                    return index, result

    def _losses(self) -> tuple[type[Exception], ...]:
        errors = self.ray.exceptions
        return errors.RayActorError, errors.ObjectLostError, errors.OutOfMemoryError

    def _replace(self, index: int, error: Exception) -> None:
        self.deaths[index] += 1
        if self.deaths[index] == _MAX_DEATHS_IN_A_ROW:
            raise RuntimeError(
                f"Worker {index} died {_MAX_DEATHS_IN_A_ROW} times in a row without a result. Its environment may "
                "crash the process, or its node may lack memory or a package."
            ) from error
        warnings.warn(f"Worker {index} died at step {self.model.num_timesteps}, and is replaced.", stacklevel=2)
        self.ray.kill(self.actors[index])
        self.actors[index] = self.create(index)
        self.ask(index)

    def close(self) -> None:
        try:  # An environment may own a simulator's process, which killing the worker would leave behind.
            closing = [actor.close.remote() for actor in self.actors]
            self.ray.wait(closing, num_returns=len(closing), timeout=_CLOSE_SECONDS)
        finally:
            for actor in self.actors:
                self.ray.kill(actor)


@contextmanager
def running(
    make_actor: Callable[[Any, int, int], RemoteActor],
    model: Algorithm,
    make_env: Callable[[], VecEnv],
    n_workers: int,
    ray_options: Keywords,
    overrides: Keywords,
    order: Callable[[], Order],
) -> Iterator[Pool]:
    """A pool whose workers have their first order.

    :param overrides: What a worker's copy of the model has in place of the saved settings.
    """
    ray, file = cluster.import_ray(), io.BytesIO()
    model.save(file)
    # The file has only the names of the user's classes, which a worker's process may lack.
    own = {name: value for name, value in vars(model).items() if name in {*codec.BASES, *schedule_tables.SETTINGS}}
    overrides = {"custom_objects": own, **overrides}
    # From the generator that the model's seed has set, so that each `learn` and each replacement plays new episodes.
    seeds = np.random.default_rng(np.random.randint(2**31))
    with cluster.connection(n_workers):
        recipe = ray.put((type(model), file.getvalue(), make_env, pickle_for_cpu(overrides), make_actor))
        remote = ray.remote(Worker).options(**{**_RAY_OPTIONS, **ray_options})
        pool = Pool(
            model, n_workers, lambda index: remote.remote(index, n_workers, int(seeds.integers(2**31)), recipe), order
        )
        try:
            for index in range(n_workers):
                pool.ask(index)
            yield pool
        finally:
            pool.close()
