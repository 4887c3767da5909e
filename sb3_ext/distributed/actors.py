"""What a worker does with its copy of a model. Nothing here knows how the learner reaches it."""

import copy
import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit

from sb3_ext.algorithms.a2c import A2C
from sb3_ext.algorithms.base import Algorithm
from sb3_ext.algorithms.off_policy import OffPolicy
from sb3_ext.envs.observations import map_observations
from sb3_ext.registry import setting_names
from sb3_ext.replay.batch import Transition
from sb3_ext.rules import a2c
from sb3_ext.training.history import Episode, History
from sb3_ext.training.off_policy import DiscreteTrainer
from sb3_ext.training.views import set_attributes
from sb3_ext.utils.checks import Keywords
from sb3_ext.utils.devices import pickle_for_cpu
from sb3_ext.utils.stateful import Stateful
from sb3_ext.utils.type_aliases import Infos, Observations, State

# An actor keeps this many transitions of its own, to measure parameter noise on.
_ACTOR_BUFFER_SIZE = 1000
_ONLY_FOR_THE_LEARNER = {"demonstrations", "prioritized", "verbose", "tensorboard_log", "n_workers", "make_env"}


class Order(NamedTuple):
    """What the learner sends when it asks for more work."""

    num_timesteps: int
    total_timesteps: int
    weights: np.ndarray
    warm_up: State  # Its state, in an off-policy model.
    assigned: dict[str, bytes]  # The settings that have changed since the run began.


Model = TypeVar("Model", bound=Algorithm)


def flatten(tensors: Iterable[th.Tensor]) -> np.ndarray:
    """One array, which is sent far faster than many tensors."""
    return th.cat([th.zeros(0), *(tensor.detach().reshape(-1).cpu() for tensor in tensors)]).numpy()


@th.no_grad()
def unflatten(tensors: list[th.Tensor], flat: np.ndarray) -> None:
    """The inverse. It writes in place, as the fused backend shares the tensors' memory."""
    for tensor, part in zip(tensors, th.tensor(flat).split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.copy_(part.view(tensor.shape))


def _without_env(value: object) -> object:
    if isinstance(value, BaseAlgorithm):  # An expert.
        value = copy.copy(value)
        set_attributes(value, dict.fromkeys(["env", "_logger", "replay_buffer", "rollout_buffer"]))
    return value


class RemoteActor(ABC, Generic[Model]):
    """Drives a copy of the model."""

    def __init__(self, model: Model, index: int, n_workers: int):
        self.model, self.index, self.n_workers = model, index, n_workers
        self._assigned: dict[str, bytes] = {}

    @classmethod
    def orders_from(cls, model: Model) -> Callable[[], Order]:
        settings = model._trainer.settings
        first = {name: getattr(settings, name) for name in {*setting_names(model.__class__)} - _ONLY_FOR_THE_LEARNER}

        def order() -> Order:
            changed = {name: value for name in first if (value := getattr(settings, name)) is not first[name]}
            first.update(dict.fromkeys(changed, ...))  # Also sent if it is changed back.
            assigned = {name: pickle_for_cpu(_without_env(value)) for name, value in changed.items()}
            weights, warm_up = (
                flatten(cls.weights_of(model)),
                getattr(model._trainer, "warm_up", Stateful()).get_state(),
            )
            return Order(model.num_timesteps, model._trainer.total_timesteps, weights, warm_up, assigned)

        return order

    def serve(self, order: Order) -> object:
        model, trainer = self.model, self.model._trainer
        for name, value in order.assigned.items() - self._assigned.items():
            self.assign(name, pickle.loads(value))
        self._assigned = order.assigned
        trainer.num_timesteps, trainer.total_timesteps = order[:2]
        trainer.update_progress(*order[:2])
        unflatten(self.weights_of(model), order.weights)
        trainer.set_state({"warm_up": order.warm_up})
        trainer.history = History()  # Its steps then count from the start of this work.
        with trainer.normalization.learning(model.env):
            return self.work()

    def assign(self, name: str, value: object) -> None:
        setattr(self.model, name, value)

    @staticmethod
    @abstractmethod
    def weights_of(model: Model) -> list[th.Tensor]: ...

    @abstractmethod
    def work(self) -> object: ...


# ---- Off-policy, after Ape-X: actors send transitions


class Chunk(NamedTuple):
    """Consecutive transitions of one actor."""

    rows: Transition  # With a row for each step, in place of each environment.
    logged: dict[str, float]
    statistics: State | None  # Of Gymnasium's wrappers in the actor's environment.
    episodes: dict[int, Episode]  # By the step that ended each, from 1.


def epsilon_exponent(index: int, n_workers: int) -> float:
    """An actor's epsilon is the model's to this power: from 1/2 for the first actor to 2 for the last."""
    return 2.0 ** (2 * index / (n_workers - 1) - 1) if n_workers > 1 else 1.0


class TransitionActor(RemoteActor[OffPolicy]):
    """Runs the model's own collection, and stands in for its buffer."""

    def __init__(self, chunk_size: int, model: OffPolicy, index: int, n_workers: int):
        super().__init__(model, index, n_workers)
        self.length = TrainFreq(chunk_size, TrainFrequencyUnit.STEP)
        self.callback = self.model._setup_learn(1)[1]
        self._own_schedule: Callable[[float], float] | None = None

    @staticmethod
    def overrides_for(model: OffPolicy) -> Keywords:
        """What an actor needs that a saved model lacks, and what it can do without."""
        expert = model._trainer.imitation.expert
        needed = {
            "expert": _without_env(expert and expert.source),
            "param_noise_metric": model._trainer.settings.param_noise_metric,
        }
        return {**needed, "buffer_size": _ACTOR_BUFFER_SIZE, "prioritized": False}

    @staticmethod
    def weights_of(model: OffPolicy) -> list[th.Tensor]:
        network, scale = model._trainer.rule().networks[0].online, model._trainer.scaling.scale
        return [*network.parameters(), *network.buffers(), *(() if scale is None else scale.buffers())]

    def work(self) -> Chunk:
        model, trainer = self.model, self.model._trainer
        if isinstance(trainer, DiscreteTrainer):
            if trainer.epsilon_schedule is not self._own_schedule:
                shared, exponent = trainer.epsilon_schedule, epsilon_exponent(self.index, self.n_workers)
                trainer.epsilon_schedule = self._own_schedule = lambda progress: shared(progress) ** exponent
            trainer.epsilon = trainer.epsilon_schedule(trainer.settings.progress_remaining)
        self.rows: list[list[Observations]] = []
        self.infos: Infos = []
        model.collect_rollouts(model.env, self.callback, self.length, self, model.action_noise, model.learning_starts)  # type: ignore[arg-type]
        trainer.imitation.restart_counts()
        arrays = [
            map_observations(lambda *parts: np.concatenate(parts), *rows) for rows in zip(*self.rows, strict=True)
        ]
        rows = Transition._make([*arrays, self.infos])
        return Chunk(
            rows, dict(model.logger.name_to_value), trainer.normalization.gymnasium_state(), trainer.history.by_step()
        )

    def add(self, *transition: Any) -> None:
        *arrays, infos = transition
        self.rows.append([map_observations(np.array, array) for array in arrays])
        self.infos += infos
        if self.model._trainer.settings.param_noise:
            self.model.replay_buffer.add(*transition)


# ---- A3C: actors send gradients


class Gradient(NamedTuple):
    values: np.ndarray
    buffers: np.ndarray  # Batch normalisation's statistics, which move only where the data is.
    steps: list[Keywords]
    logged: dict[str, float]
    statistics: State | None  # Of Gymnasium's wrappers in the actor's environment.
    episodes: dict[int, Episode]  # By the step that ended each, from 1.


class _Recorder(BaseCallback):
    def _on_rollout_start(self) -> None:
        self.steps: list[Keywords] = []

    def _on_step(self) -> bool:
        # Copies, since a time limit's bootstrap is added to the rewards next. Observations stay in the actor.
        self.steps.append({name: self.locals[name].copy() for name in ("actions", "rewards", "dones", "infos")})
        return True


class _KeepGradient(th.optim.Optimizer):
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Leave the step to the learner."""


class GradientActor(RemoteActor[A2C]):
    """Runs one iteration of A2C for each order, short of the optimiser's step."""

    def __init__(self, model: A2C, index: int, n_workers: int):
        super().__init__(model, index, n_workers)
        self.assign("exploration_eps", model.exploration_eps)
        model.policy.optimizer = _KeepGradient(model.policy.parameters(), {"lr": 0.0})
        self.callback = _Recorder()
        model._setup_learn(1, self.callback)

    @staticmethod
    def weights_of(model: A2C) -> list[th.Tensor]:
        return [*model.policy.parameters(), *model.policy.buffers()]

    def assign(self, name: str, value: object) -> None:
        if name == "exploration_eps" and value is not None:
            super().assign(name, float(a2c.spread(value, self.n_workers)[self.index]))
            name, value = "n_workers", 1
        super().assign(name, value)

    def work(self) -> Gradient:
        model, policy = self.model, self.model.policy
        model.collect_rollouts(model.env, self.callback, model.rollout_buffer, model.n_steps)  # type: ignore[arg-type]
        model.train()
        gradient = flatten(th.zeros_like(p) if p.grad is None else p.grad for p in policy.parameters())
        logged = {name: float(value) for name, value in model.logger.name_to_value.items()}
        statistics, episodes = model._trainer.normalization.gymnasium_state(), model._trainer.history.by_step()
        return Gradient(gradient, flatten(policy.buffers()), self.callback.steps, logged, statistics, episodes)
