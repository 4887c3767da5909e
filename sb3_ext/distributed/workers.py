"""A pool of Ray processes that each hold a copy of the model.

``running`` saves the learner's model, and starts a ``Worker`` in each process with a recipe for loading it. The
learner then calls ``Pool.ask`` to send an order, and ``Pool.next_result`` to get whichever result is ready. A worker
that dies is replaced by a new one from the same recipe.
"""

import io
import pickle
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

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

# Reserve next to no CPU, so that many workers can wait on one core. With none at all, Ray would place them at random.
_RAY_OPTIONS = {"num_cpus": 0.01, "scheduling_strategy": "SPREAD"}
# A worker that dies this often without a result in between is taken to have a fault that a restart will not cure.
_MAX_DEATHS_IN_A_ROW = 3
# While the learner waits for a result, it checks for Ctrl-C this often.
_POLL_SECONDS = 0.2
# How long workers get to close their environments before they are killed.
_CLOSE_SECONDS = 5.0

# Takes the worker's copy of the model, the worker's index, and the number of workers.
ActorFactory = Callable[[Any, int, int], RemoteActor]


class Recipe(NamedTuple):
    """All that a worker needs to build its copy of the model, and its actor."""

    model_class: type[Algorithm]
    model_file: bytes
    make_env: Callable[[], VecEnv]
    pickled_overrides: bytes  # Keywords for `load`, with any tensors moved to the CPU.
    make_actor: ActorFactory


class Worker:
    """The object that lives in each Ray process.

    It builds its model at the first order. Ray would report an error in the constructor only as the process's death.
    """

    def __init__(self, index: int, n_workers: int, seed: int, recipe: Recipe):
        self.index = index
        self.n_workers = n_workers
        self.seed = seed
        self.recipe = recipe
        self.model: Any = None

    def __repr__(self) -> str:
        """Name the worker. Ray shows this in tracebacks, and before whatever the worker prints."""
        return f"worker {self.index}"

    def serve(self, order: Order) -> object:
        """Carry out one order, and return its result."""
        if self.model is None:
            self._build()
        return self.actor.serve(order)

    def _build(self) -> None:
        """Load the model with this worker's seed and without logs, and make its actor."""
        recipe = self.recipe
        overrides = {"seed": self.seed, "verbose": 0, "tensorboard_log": None, **pickle.loads(recipe.pickled_overrides)}
        file = io.BytesIO(recipe.model_file)
        # Unpickling is safe, since the learner has just saved this file.
        self.model = recipe.model_class.load(file, recipe.make_env(), "cpu", allow_pickle=True, **overrides)
        self.model.set_random_seed(self.seed)  # `load` spares the global generators, but this process is the worker's.
        self.model.set_logger(Logger(None, []))
        self.actor = recipe.make_actor(self.model, self.index, self.n_workers)

    def close(self) -> None:
        """Close the worker's environment."""
        if self.model is not None:
            self.model.env.close()


class Pool:
    """The learner's end of the workers. Each has at most one open order, so none can run ahead of the learner.

    :param model: The learner's model.
    :param n_workers: How many workers to start.
    :param start_worker: Starts the worker of the given index, and returns Ray's handle to it.
    :param write_order: Makes an order from the model's current state.
    """

    def __init__(
        self, model: Algorithm, n_workers: int, start_worker: Callable[[int], Any], write_order: Callable[[], Order]
    ):
        self.model = model
        self.start_worker = start_worker
        self.write_order = write_order
        self.ray = cluster.import_ray()
        self.handles = [start_worker(index) for index in range(n_workers)]
        self.deaths_in_a_row = [0] * n_workers
        # Ray's future for each open order, with the worker's index. The oldest is first, and Ray picks among finished
        # ones in that order, so no worker is passed over for long.
        self.open_orders: dict[object, int] = {}

    def ask(self, index: int) -> None:
        """Send a worker an order with the learner's current weights."""
        future = self.handles[index].serve.remote(self.write_order())
        self.open_orders[future] = index

    def next_result(self, interrupt: DeferredInterrupt) -> tuple[int, Any]:
        """Wait until a worker has finished, and return its index and its result. Raise whatever the worker raised."""
        errors = self.ray.exceptions
        while True:
            interrupt.check()
            finished, _ = self.ray.wait(list(self.open_orders), timeout=_POLL_SECONDS)
            if not finished:
                continue
            future = finished[0]
            index = self.open_orders.pop(future)
            try:
                result = self.ray.get(future)
            except errors.RayTaskError:
                # The worker's code raised. This clause is first, since the error also has the class of its cause.
                raise
            except (errors.RayActorError, errors.ObjectLostError, errors.OutOfMemoryError) as error:
                self._replace_worker(index, error)
            else:
                self.deaths_in_a_row[index] = 0
                return index, result

    def _replace_worker(self, index: int, error: Exception) -> None:
        """Start a new worker in place of one that has died, or raise if that keeps happening."""
        self.deaths_in_a_row[index] += 1
        if self.deaths_in_a_row[index] == _MAX_DEATHS_IN_A_ROW:
            raise RuntimeError(
                f"Worker {index} died {_MAX_DEATHS_IN_A_ROW} times in a row without a result. Check whether its "
                "environment crashes the process, and whether its node lacks RAM or a package."
            ) from error
        warnings.warn(f"Worker {index} died at step {self.model.num_timesteps}, and is replaced.", stacklevel=2)
        self.ray.kill(self.handles[index])
        self.handles[index] = self.start_worker(index)
        self.ask(index)

    def close(self) -> None:
        """Let the workers close their environments, and then kill them."""
        try:  # An environment may own a simulator's process, which killing the worker would leave behind.
            futures = [handle.close.remote() for handle in self.handles]
            self.ray.wait(futures, num_returns=len(futures), timeout=_CLOSE_SECONDS)
        finally:
            for handle in self.handles:
                self.ray.kill(handle)


@contextmanager
def running(
    make_actor: ActorFactory,
    model: Algorithm,
    make_env: Callable[[], VecEnv],
    n_workers: int,
    ray_options: Keywords,
    overrides: Keywords,
    write_order: Callable[[], Order],
) -> Iterator[Pool]:
    """Start a pool, give each worker its first order, and stop the workers afterwards.

    :param make_actor: Called in each worker, with its copy of the model, its index and ``n_workers``.
    :param model: The learner's model, of which each worker loads a copy.
    :param make_env: Called in each worker, and returns its environment.
    :param n_workers: How many workers to start.
    :param ray_options: Ray's options for each worker.
    :param overrides: The settings that a worker's copy has in place of the saved ones.
    :param write_order: Makes an order from the model's current state.
    """
    ray = cluster.import_ray()
    file = io.BytesIO()
    model.save(file)
    # The file has the user's classes only by name, which a worker's process may not know, and the user's schedules only
    # as tables. So send the objects themselves too.
    names = {*codec.BASES, *schedule_tables.SETTINGS}
    custom_objects = {name: value for name, value in vars(model).items() if name in names}
    overrides = {"custom_objects": custom_objects, **overrides}
    # The model's seed has set the global generator. Drawing from it gives each run and each replacement new episodes.
    seeds = np.random.default_rng(np.random.randint(2**31))

    with cluster.connection(n_workers):
        recipe = ray.put(Recipe(type(model), file.getvalue(), make_env, pickle_for_cpu(overrides), make_actor))
        remote_class = ray.remote(Worker).options(**{**_RAY_OPTIONS, **ray_options})

        def start_worker(index: int) -> Any:
            seed = int(seeds.integers(2**31))
            return remote_class.remote(index, n_workers, seed, recipe)

        pool = Pool(model, n_workers, start_worker, write_order)
        try:
            for index in range(n_workers):
                pool.ask(index)
            yield pool
        finally:
            pool.close()
