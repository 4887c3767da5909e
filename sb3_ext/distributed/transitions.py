"""Off-policy training after Ape-X (Horgan et al. 2018): actors send transitions, and one learner replays them."""

import copy
import warnings
from typing import Any, NamedTuple, TypeVar

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import MaybeCallback, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.utils import should_collect_more_steps

from sb3_ext._checks import MAX_ENVS, checked, integer, keywords
from sb3_ext._spaces import Observations, map_observations, take
from sb3_ext.algorithms.interrupts import DeferredInterrupt
from sb3_ext.algorithms.off_policy import OffPolicy
from sb3_ext.distributed import cluster, environments, workers
from sb3_ext.replay.any_buffer import cut_episodes
from sb3_ext.replay.buffer import ReplayBuffer

Model = TypeVar("Model", bound=OffPolicy)

# An actor keeps this many transitions of its own, to measure parameter noise on.
_ACTOR_BUFFER_SIZE = 1000


class Chunk(NamedTuple):
    """Consecutive transitions of one actor, as the buffer stores them."""

    observations: Observations
    next_observations: Observations
    actions: np.ndarray
    rewards: np.ndarray
    dones: np.ndarray
    infos: list[dict[str, Any]]
    logged: dict[str, Any]


def epsilon_exponent(index: int, n_workers: int) -> float:
    """An actor's epsilon is the model's to this power: from 1/2 for the first actor to 2 for the last."""
    return 2.0 ** (2 * index / (n_workers - 1) - 1) if n_workers > 1 else 1.0


def _joined(rows: list[Any]) -> Any:
    return map_observations(lambda *arrays: np.concatenate(arrays), *rows)


class TransitionWorker(workers.Worker):
    """Runs the model's own collection loop, and stands in for its buffer."""

    def start(self) -> None:
        model = self.model
        super().start()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This model was trained with")  # What it lacks is the learner's.
            model._before_first_step()
        if hasattr(model, "exploration_schedule"):
            shared, exponent = model.exploration_schedule, epsilon_exponent(self.index, self.n_workers)
            model.exploration_schedule = lambda progress: shared(progress) ** exponent

    def work(self, weights: np.ndarray, chunk_size: int) -> Chunk:
        model = self.model
        workers.assign(workers.weights_of(model._networks()[0][0]), weights)
        if hasattr(model, "exploration_schedule"):
            model.exploration_rate = model.exploration_schedule(model._current_progress_remaining)
        self.rows: list[list[Any]] = []
        self.infos: list[dict[str, Any]] = []
        length = TrainFreq(chunk_size, TrainFrequencyUnit.STEP)
        model.collect_rollouts(model.env, self.callback, length, self, model.action_noise, model.learning_starts)
        logged = dict(model.logger.name_to_value)
        model._expert_choices = model._all_choices = 0
        return Chunk._make([*map(_joined, zip(*self.rows, strict=True)), self.infos, logged])  # type: ignore[arg-type]

    def add(self, *transition: Any) -> None:
        *arrays, infos = transition
        self.rows.append([map_observations(np.array, array) for array in arrays])
        self.infos += infos
        if self.model.param_noise:
            self.model.replay_buffer.add(*transition)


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
    ray_options: dict[str, Any] | None = None,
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
    :param chunk_size: The steps that an actor takes with the same weights, and sends at once.
    :param ray_options: Ray's options for each actor, such as ``{"num_cpus": 1}``.
    """
    if not isinstance(model, OffPolicy):
        raise TypeError(
            f"`model` must be an off-policy model of sb3_ext, not {type(model).__module__}.{type(model).__name__}. "
            "For an actor-critic, use A3C."
        )
    total_timesteps = checked("total_timesteps", total_timesteps, integer(0))
    n_workers = checked("n_workers", n_workers, integer(1, MAX_ENVS))
    chunk_size = checked("chunk_size", chunk_size, integer(1))
    ray_options = checked("ray_options", ray_options, keywords)
    environments.checked_factory(make_env)
    cluster.import_ray()
    if model.env is None and model.n_envs == 1:
        model.set_env(make_env())
    _check_options(model, chunk_size)
    make_vec_env, overrides = environments.vectorized(make_env, model), _actor_overrides(model)

    def request() -> tuple[np.ndarray, int]:
        return workers.flatten(workers.weights_of(model._networks()[0][0])), chunk_size

    with DeferredInterrupt() as model._interrupt:
        model._last_obs = None  # Whatever episode was open, the actors do not continue it.
        total_timesteps, callback = model._setup_learn(
            total_timesteps, callback, reset_num_timesteps, tb_log_name or type(model).__name__, progress_bar
        )
        callback.on_training_start({**locals(), "self": model}, globals())
        model._before_first_step()
        learner, goes_on = _Learner(model, callback, log_interval), True
        with workers.running(TransitionWorker, model, make_vec_env, n_workers, ray_options, request, overrides) as pool:
            while goes_on and model.num_timesteps < total_timesteps:
                worker, chunk = pool.next_result(model._interrupt)
                pool.ask(worker)  # First, so that it acts while the learner learns.
                goes_on = learner.take(worker, chunk)
        callback.on_training_end()
    return model


def _check_options(model: OffPolicy, chunk_size: int) -> None:
    environments.check_reproducible(model)
    if not isinstance(model.replay_buffer, ReplayBuffer):
        raise ValueError(
            f"`replay_buffer_class={type(model.replay_buffer).__name__}` does not work across actors, whose episodes "
            "arrive in pieces. Use sb3_ext's buffer, or `model.learn`."
        )
    if chunk_size < model.n_steps:
        raise ValueError(f"`chunk_size` must be at least `n_steps` ({model.n_steps}): no return spans two chunks")


def _actor_overrides(model: OffPolicy) -> dict[str, Any]:
    """What an actor needs that a saved model lacks, and what it can do without."""
    expert = None if (current := model._current_expert()) is None else current.source
    if isinstance(expert, BaseAlgorithm):
        expert = copy.copy(expert)
        vars(expert).update(dict.fromkeys(["env", "_logger", "replay_buffer", "rollout_buffer"]))
    overrides = {"expert": expert, "param_noise_metric": model.param_noise_metric}
    for name, value in {**overrides, "explorer": model.explorer, "action_noise": model.action_noise}.items():
        environments.pickled(name, value)
    return {**overrides, "buffer_size": _ACTOR_BUFFER_SIZE, "prioritized": False}


class _Learner:
    """The model's own sequence of steps, callbacks and updates, on steps that were taken elsewhere."""

    def __init__(self, model: OffPolicy, callback: BaseCallback, log_interval: int | None):
        self.model, self.callback, self.log_interval = model, callback, log_interval
        # Since the last round of updates.
        self.steps = self.episodes = 0

    def take(self, worker: int, chunk: Chunk) -> bool:
        """Learn from a chunk. False if the callback stops training."""
        model = self.model
        for name, value in chunk.logged.items():
            model.logger.record(name, value)
        # Ray's arrays are read-only, and a callback may change a step before it is stored.
        arrays = [map_observations(np.array, array) for array in chunk[:5]]
        try:
            for row, info in enumerate(chunk.infos[: model._total_timesteps - model.num_timesteps]):
                model._interrupt.check()
                if not self._step(worker, *(take(array, slice(row, row + 1)) for array in arrays), infos=[info]):
                    return False
                if not should_collect_more_steps(model.train_freq, self.steps, self.episodes):
                    self._update()
        finally:
            cut_episodes(model.replay_buffer)  # The next row is another actor's.
        return True

    def _step(self, worker: int, *arrays: Any, infos: list[dict[str, Any]]) -> bool:
        model, callback = self.model, self.callback
        _, new_obs, buffer_actions, rewards, dones = arrays
        if not self.steps:
            callback.on_rollout_start()
        model.num_timesteps += 1
        self.steps += 1
        shown = {"new_obs": new_obs, "rewards": rewards, "dones": dones, "infos": infos, "worker": worker}
        callback.update_locals(
            {**shown, "buffer_actions": buffer_actions, "actions": model._actions.to_env(buffer_actions)}
        )
        try:
            return callback.on_step()
        finally:
            model.replay_buffer.add(*arrays, infos)
            model._update_info_buffer(infos, dones)
            model._update_current_progress_remaining(model.num_timesteps, model._total_timesteps)
            model._on_step()
            if dones[0]:
                self.episodes += 1
                model._episode_num += 1
                if self.log_interval is not None and model._episode_num % self.log_interval == 0:
                    model.dump_logs()

    def _update(self) -> None:
        model = self.model
        self.callback.on_rollout_end()
        gradient_steps = model.gradient_steps if model.gradient_steps >= 0 else self.steps
        self.steps = self.episodes = 0
        if gradient_steps > 0 and model._is_warm():
            model.train(batch_size=model.batch_size, gradient_steps=gradient_steps)
