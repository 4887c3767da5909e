"""A model's two sides when others act for it: an actor's copy that takes steps, and the learner that is given them.

Nothing here knows how the two reach each other. That is ``sb3_ext.distributed``.
"""

import copy
import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, closing
from typing import Any, NamedTuple, Protocol

import cloudpickle
import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit

from sb3_ext._spaces import map_observations, take
from sb3_ext.algorithms.inspection import setting_names
from sb3_ext.rules import actor_critic
from sb3_ext.saving import gym_statistics
from sb3_ext.training.driver import Locals
from sb3_ext.training.interrupts import DeferredInterrupt
from sb3_ext.training.state import Stateful
from sb3_ext.training.update_log import check_converging

# An actor keeps this many transitions of its own, to measure parameter noise on.
_ACTOR_BUFFER_SIZE = 1000
_ONLY_FOR_THE_LEARNER = {"demonstrations", "prioritized", "verbose", "tensorboard_log", "n_workers", "make_env"}


class Request(NamedTuple):
    num_timesteps: int
    total_timesteps: int
    weights: np.ndarray
    warm_up: dict[str, Any]  # Its state, in an off-policy model.
    assigned: dict[str, bytes]  # The settings that have changed since the run began.


class Pool(Protocol):
    def ask(self, index: int) -> None: ...
    def next_result(self, interrupt: DeferredInterrupt) -> tuple[int, Any]: ...


# Given what makes a request, it starts the actors and stops them afterwards.
OpenPool = Callable[[Callable[[], Request]], AbstractContextManager[Pool]]


def _flatten(tensors: Iterable[th.Tensor]) -> np.ndarray:
    """One array, which is sent far faster than many tensors."""
    return th.cat([th.zeros(0), *(tensor.detach().reshape(-1).cpu() for tensor in tensors)]).numpy()


@th.no_grad()
def _assign(tensors: list[th.Tensor], flat: np.ndarray) -> None:
    """The inverse. It writes in place, as the fused backend shares the tensors' memory."""
    for tensor, part in zip(tensors, th.tensor(flat).split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.copy_(part.view(tensor.shape))


def _without_env(value: Any) -> Any:
    if isinstance(value, BaseAlgorithm):  # An expert.
        value = copy.copy(value)
        vars(value).update(dict.fromkeys(["env", "_logger", "replay_buffer", "rollout_buffer"]))
    return value


class Actor(ABC):
    """Drives a copy of the model."""

    def __init__(self, model: Any, index: int, n_workers: int):
        self.model, self.index, self.n_workers = model, index, n_workers
        self._assigned: dict[str, bytes] = {}

    @classmethod
    def requests_from(cls, model: Any) -> Callable[[], Request]:
        settings = model._parts.settings
        first = {name: getattr(settings, name) for name in {*setting_names(model.__class__)} - _ONLY_FOR_THE_LEARNER}

        def request() -> Request:
            changed = {name: value for name in first if (value := getattr(settings, name)) is not first[name]}
            first.update(dict.fromkeys(changed, ...))  # Also sent if it is changed back.
            assigned = {name: cloudpickle.dumps(_without_env(value)) for name, value in changed.items()}
            weights, warm_up = _flatten(cls.weights_of(model)), getattr(model._parts, "warm_up", Stateful()).get_state()
            return Request(model.num_timesteps, model._total_timesteps, weights, warm_up, assigned)

        return request

    def serve(self, request: Request) -> Any:
        model = self.model
        for name, value in request.assigned.items() - self._assigned.items():
            self.assign(name, pickle.loads(value))
        self._assigned = request.assigned
        model.num_timesteps, model._total_timesteps = request[:2]
        model._update_current_progress_remaining(*request[:2])
        _assign(self.weights_of(model), request.weights)
        model._parts.set_state({"warm_up": request.warm_up})
        with gym_statistics.training(model.env), model._parts.gym_watch.running(model.env):
            return self.work()

    def assign(self, name: str, value: Any) -> None:
        setattr(self.model, name, value)

    @staticmethod
    @abstractmethod
    def weights_of(model: Any) -> list[th.Tensor]: ...

    @abstractmethod
    def work(self) -> Any: ...


# ---- Off-policy, after Ape-X: actors send transitions


class Chunk(NamedTuple):
    """Consecutive transitions of one actor."""

    arrays: list[Any]  # What a buffer's `add` takes before the infos.
    infos: list[dict[str, Any]]
    logged: dict[str, Any]
    statistics: dict[str, Any] | None  # Of Gymnasium's wrappers in the actor's environment.


def epsilon_exponent(index: int, n_workers: int) -> float:
    """An actor's epsilon is the model's to this power: from 1/2 for the first actor to 2 for the last."""
    return 2.0 ** (2 * index / (n_workers - 1) - 1) if n_workers > 1 else 1.0


class TransitionActor(Actor):
    """Runs the model's own collection, and stands in for its buffer."""

    def __init__(self, chunk_size: int, *arguments: Any):
        super().__init__(*arguments)
        self.length = TrainFreq(chunk_size, TrainFrequencyUnit.STEP)
        self.callback = self.model._setup_learn(1)[1]
        self._own_schedule: Any = None

    @staticmethod
    def overrides_for(model: Any) -> dict[str, Any]:
        """What an actor needs that a saved model lacks, and what it can do without."""
        expert = model._parts.imitation.expert
        needed = {"expert": _without_env(expert and expert.source), "param_noise_metric": model.param_noise_metric}
        return {**needed, "buffer_size": _ACTOR_BUFFER_SIZE, "prioritized": False}

    @staticmethod
    def weights_of(model: Any) -> list[th.Tensor]:
        network, scale = model._networks()[0].online, model._parts.scaling.scale
        return [*network.parameters(), *network.buffers(), *(() if scale is None else scale.buffers())]

    def work(self) -> Chunk:
        model = self.model
        if hasattr(model, "exploration_schedule"):
            if model.exploration_schedule is not self._own_schedule:
                shared, exponent = model.exploration_schedule, epsilon_exponent(self.index, self.n_workers)
                model.exploration_schedule = self._own_schedule = lambda progress: shared(progress) ** exponent
            model.exploration_rate = model.exploration_schedule(model._current_progress_remaining)
        self.rows: list[list[Any]] = []
        self.infos: list[dict[str, Any]] = []
        model.collect_rollouts(model.env, self.callback, self.length, self, model.action_noise, model.learning_starts)
        model._parts.imitation.restart_counts()
        arrays = [
            map_observations(lambda *parts: np.concatenate(parts), *rows) for rows in zip(*self.rows, strict=True)
        ]
        return Chunk(arrays, self.infos, dict(model.logger.name_to_value), model._parts.gym_watch.state())

    def add(self, *transition: Any) -> None:
        *arrays, infos = transition
        self.rows.append([map_observations(np.array, array) for array in arrays])
        self.infos += infos
        if self.model.param_noise:
            self.model.replay_buffer.add(*transition)


def learn_from_transitions(model: Any, open_pool: OpenPool, log_interval: int | None, run: tuple) -> None:
    """The model's own sequence of steps, callbacks and updates, on steps that were taken elsewhere."""
    driver, to_env = model._parts.driver, model._parts.behaviour.actions.to_env

    def arriving(pool: Pool) -> Iterator[Locals]:
        while model.num_timesteps < model._total_timesteps:
            worker, chunk = pool.next_result(driver.interrupt)
            pool.ask(worker)  # First, so that it acts while the learner learns.
            model._parts.gym_watch.hear(worker, chunk.statistics)
            for name, value in chunk.logged.items():
                model.logger.record(name, value)
            # What was sent is read-only, and a callback may change a step before it is stored.
            arrays = [map_observations(np.array, array) for array in chunk.arrays]
            try:
                for row, info in enumerate(chunk.infos[: model._total_timesteps - model.num_timesteps]):
                    model.num_timesteps += 1
                    values = [take(array, slice(row, row + 1)) for array in arrays]
                    step = dict(zip(("obs", "new_obs", "buffer_actions", "rewards", "dones"), values, strict=True))
                    yield {**step, "actions": to_env(step["buffer_actions"]), "infos": [info], "worker": worker}
            finally:
                model._cut_episodes()  # The next row is another actor's.

    def store(step: Locals) -> None:
        model.replay_buffer.add(*map(step.get, ("obs", "new_obs", "buffer_actions", "rewards", "dones", "infos")))
        model._parts.scaling.add_step(*map(step.get, ("obs", "rewards", "dones", "infos", "worker")))
        model._update_info_buffer(step["infos"], step["dones"])
        model._after_step(step["dones"], None, log_interval)

    model._last_obs = None  # Whatever episode was open, the actors do not continue it.
    with model._run(*run) as (callback, rounds):
        model._before_first_step()
        with open_pool(TransitionActor.requests_from(model)) as pool, closing(arriving(pool)) as steps:  # type: ignore[type-var]
            for _ in rounds:
                rollout = driver.rollout(
                    callback, model._parts.settings.train_freq, 1, lambda: next(steps, None), store
                )
                if not rollout.continue_training:
                    break
                model._train_after(rollout)
        driver.drop_rollout()
        model._parts.update_log.record(model.logger, model.num_timesteps)


# ---- A3C: actors send gradients


class Gradient(NamedTuple):
    values: np.ndarray
    buffers: np.ndarray  # Batch normalisation's statistics, which move only where the data is.
    steps: list[Locals]
    logged: dict[str, Any]
    statistics: dict[str, Any] | None  # Of Gymnasium's wrappers in the actor's environment.


class _Recorder(BaseCallback):
    def _on_rollout_start(self) -> None:
        self.steps: list[Locals] = []

    def _on_step(self) -> bool:
        # Copies, since a time limit's bootstrap is added to the rewards next. Observations stay in the actor.
        self.steps.append({name: self.locals[name].copy() for name in ("actions", "rewards", "dones", "infos")})
        return True


class _KeepGradient(th.optim.Optimizer):
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Leave the step to the learner."""


class GradientActor(Actor):
    """Runs one iteration of A2C for each request, short of the optimiser's step."""

    def __init__(self, *arguments: Any):
        super().__init__(*arguments)
        model = self.model
        self.assign("exploration_eps", model.exploration_eps)
        model.policy.optimizer = _KeepGradient(model.policy.parameters(), {"lr": 0.0})
        self.callback = model._setup_learn(1, _Recorder())[1]

    @staticmethod
    def weights_of(model: Any) -> list[th.Tensor]:
        return [*model.policy.parameters(), *model.policy.buffers()]

    def assign(self, name: str, value: Any) -> None:
        model = self.model
        if name == "exploration_eps" and value is not None:
            model.exploration_eps, model.n_workers = float(actor_critic.spread(value, self.n_workers)[self.index]), 1
        else:
            super().assign(name, value)

    def work(self) -> Gradient:
        model, policy = self.model, self.model.policy
        model.collect_rollouts(model.env, self.callback, model.rollout_buffer, model.n_steps)
        model.train()
        gradient = _flatten(th.zeros_like(p) if p.grad is None else p.grad for p in policy.parameters())
        logged = {name: float(value) for name, value in model.logger.name_to_value.items()}
        return Gradient(
            gradient, _flatten(policy.buffers()), self.callback.steps, logged, model._parts.gym_watch.state()
        )


def learn_from_gradients(model: Any, open_pool: OpenPool, log_interval: int | None, run: tuple) -> None:
    driver = model._parts.driver

    def take_step() -> Locals:
        model.num_timesteps += 1
        step = gradient.steps[driver.steps]
        model._update_info_buffer(step["infos"], step["dones"])
        return {**step, "worker": worker}

    with model._run(*run) as (callback, rounds):
        driver.drop_rollout()
        with open_pool(GradientActor.requests_from(model)) as pool:
            for iteration in rounds:
                worker, gradient = pool.next_result(driver.interrupt)
                model._parts.gym_watch.hear(worker, gradient.statistics)
                length = TrainFreq(len(gradient.steps), TrainFrequencyUnit.STEP)
                if not driver.rollout(callback, length, 1, take_step, lambda step: None).continue_training:
                    break
                _apply(model, gradient)
                pool.ask(worker)
                if log_interval is not None and iteration % log_interval == 0:
                    model.dump_logs(iteration)


def _apply(model: Any, gradient: Gradient) -> None:
    # The loss too, since clipping turns a gradient whose length overflows into zeros.
    is_finite = np.isfinite(gradient.values).all()
    check_converging(gradient.logged.get("train/value_loss", 0.0) if is_finite else np.nan, model.num_timesteps)
    policy, parameters = model.policy, list(model.policy.parameters())
    tensors = [th.empty_like(parameter) for parameter in parameters]
    _assign(tensors, gradient.values)
    for parameter, tensor in zip(parameters, tensors, strict=True):
        parameter.grad = tensor if parameter.requires_grad else None
    if gradient.buffers.size:
        _assign(list(policy.buffers()), gradient.buffers)
    for name, value in gradient.logged.items():
        model.logger.record(name, value)
    model._update_current_progress_remaining(model.num_timesteps, model._total_timesteps)
    model._update_learning_rate(policy.optimizer)
    policy.optimizer.step()
    model._n_updates += 1
    model.logger.record("train/n_updates", model._n_updates, exclude="tensorboard")
