"""What a worker does with its copy of the model.

The learner sends an ``Order``. An actor brings its copy up to date from that, and then takes a few steps through the
model's own methods. ``TransitionActor`` returns those steps, and ``GradientActor`` returns their gradient. Nothing here
knows about Ray: ``workers.py`` carries the messages.
"""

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
from sb3_ext.utils.type_aliases import Infos, Observations, State

Model = TypeVar("Model", bound=Algorithm)

# An actor's own replay buffer serves only to measure parameter noise on recent observations, so it can be small.
_ACTOR_BUFFER_SIZE = 1000
# Assigning one of these settings during a run does not reach the workers.
_ONLY_FOR_THE_LEARNER = {"demonstrations", "prioritized", "verbose", "tensorboard_log", "n_workers", "make_env"}


class Order(NamedTuple):
    """What the learner sends to a worker when it asks for more work."""

    num_timesteps: int
    total_timesteps: int
    weights: np.ndarray  # The tensors of `weights_of`, flattened.
    warm_up: State  # The state of an off-policy trainer's warm-up. Empty for A3C.
    assigned: dict[str, bytes]  # The pickled value of each setting that was assigned since the run began.


def flatten(tensors: Iterable[th.Tensor]) -> np.ndarray:
    """Join tensors into one flat array, which is sent far faster than many tensors."""
    parts = [tensor.detach().reshape(-1).cpu() for tensor in tensors]
    return th.cat([th.zeros(0), *parts]).numpy()  # `cat` refuses an empty list.


@th.no_grad()
def unflatten(tensors: list[th.Tensor], flat: np.ndarray) -> None:
    """Copy the result of ``flatten`` back into tensors. In place, as the fused backend shares their storage."""
    parts = th.tensor(flat).split([tensor.numel() for tensor in tensors])
    for tensor, part in zip(tensors, parts, strict=True):
        tensor.copy_(part.view(tensor.shape))


def _without_env(value: object) -> object:
    """Prepare a setting for pickling. An expert that is a model is copied without its environment, log and buffer."""
    if not isinstance(value, BaseAlgorithm):
        return value
    expert = copy.copy(value)
    set_attributes(expert, {"env": None, "_logger": None, "replay_buffer": None, "rollout_buffer": None})
    return expert


class RemoteActor(ABC, Generic[Model]):
    """Carries out the learner's orders with a copy of the model.

    :param model: The worker's own copy.
    :param index: The worker's number, from 0.
    :param n_workers: How many workers there are.
    """

    def __init__(self, model: Model, index: int, n_workers: int):
        self.model = model
        self.index = index
        self.n_workers = n_workers
        self._last_assigned: dict[str, bytes] = {}

    @classmethod
    def order_writer(cls, model: Model) -> Callable[[], Order]:
        """Make the function that the learner calls to write an order from its model's current state."""
        trainer = model._trainer
        settings = trainer.settings
        shared_names = set(setting_names(type(model))) - _ONLY_FOR_THE_LEARNER
        at_start = {name: getattr(settings, name) for name in shared_names}
        # A name stays in here even if the setting is changed back, since workers may have the other value by then.
        ever_changed: set[str] = set()

        def write_order() -> Order:
            ever_changed.update(name for name, value in at_start.items() if getattr(settings, name) is not value)
            assigned = {name: pickle_for_cpu(_without_env(getattr(settings, name))) for name in ever_changed}
            weights = flatten(cls.weights_of(model))
            warm_up = trainer.warm_up.get_state() if hasattr(trainer, "warm_up") else {}
            return Order(model.num_timesteps, trainer.total_timesteps, weights, warm_up, assigned)

        return write_order

    def serve(self, order: Order) -> object:
        """Bring the model up to date with the order, and return the result of ``work``."""
        model = self.model
        trainer = model._trainer
        newly_assigned = order.assigned.items() - self._last_assigned.items()
        for name, pickled_value in newly_assigned:
            self.assign(name, pickle.loads(pickled_value))
        self._last_assigned = order.assigned

        trainer.num_timesteps = order.num_timesteps
        trainer.total_timesteps = order.total_timesteps
        trainer.update_progress(order.num_timesteps, order.total_timesteps)
        unflatten(self.weights_of(model), order.weights)
        if hasattr(trainer, "warm_up"):
            trainer.warm_up.set_state(order.warm_up)
        trainer.history = History()  # So that its steps count from the start of this order.
        with trainer.normalization.learning(model.env):
            return self.work()

    def assign(self, name: str, value: object) -> None:
        """Follow an assignment that was made to the learner's model."""
        setattr(self.model, name, value)

    @staticmethod
    @abstractmethod
    def weights_of(model: Model) -> list[th.Tensor]:
        """List the tensors that a worker needs from the learner. Both sides call this, each on its own model."""

    @abstractmethod
    def work(self) -> object:
        """Take the steps of one order, and return what goes to the learner."""


# ---- Off-policy, after Ape-X: actors send transitions


class Chunk(NamedTuple):
    """A ``TransitionActor``'s result: consecutive transitions from its environment."""

    rows: Transition  # The first axis of each field is the step, where it is usually the environment.
    logged: dict[str, float]
    statistics: State | None  # Of Gymnasium's normalising wrappers in the actor's environment.
    episodes: dict[int, Episode]  # The episodes that ended, by the step of this chunk that ended each, from 1.


def epsilon_exponent(index: int, n_workers: int) -> float:
    """Give the power to which an actor raises the model's epsilon, so that some actors explore more than others.

    The powers are spread geometrically, from 1/2 for the first actor to 2 for the last.
    """
    if n_workers == 1:
        return 1.0
    return 2.0 ** (2 * index / (n_workers - 1) - 1)


class TransitionActor(RemoteActor[OffPolicy]):
    """Collects ``chunk_size`` transitions for each order.

    It calls the model's ``collect_rollouts`` with itself in place of the replay buffer, so the steps arrive in ``add``.
    """

    def __init__(self, chunk_size: int, model: OffPolicy, index: int, n_workers: int):
        super().__init__(model, index, n_workers)
        self.chunk_length = TrainFreq(chunk_size, TrainFrequencyUnit.STEP)
        _, self.callback = self.model._setup_learn(1)  # This resets the environment. The callback does nothing.
        self._own_epsilon_schedule: Callable[[float], float] | None = None
        # The chunk so far: for each step, the fields of its `Transition` apart from the infos; and those infos.
        self.steps: list[list[Observations]] = []
        self.infos: Infos = []

    @staticmethod
    def overrides_for(model: OffPolicy) -> Keywords:
        """Give the overrides with which an actor loads its copy: what the file lacks, and a minimal replay buffer."""
        expert = model._trainer.imitation.expert
        return {
            "expert": None if expert is None else _without_env(expert.source),
            "param_noise_metric": model._trainer.settings.param_noise_metric,
            "buffer_size": _ACTOR_BUFFER_SIZE,
            "prioritized": False,
        }

    @staticmethod
    def weights_of(model: OffPolicy) -> list[th.Tensor]:
        """List the tensors of the network that acts, which include its observation scale, and the return scale."""
        network = model._trainer.rule().networks[0].online
        tensors = [*network.parameters(), *network.buffers()]
        scale = model._trainer.return_scaling.scale
        if scale is not None:
            tensors += scale.buffers()
        return tensors

    def work(self) -> Chunk:
        model = self.model
        trainer = model._trainer
        if isinstance(trainer, DiscreteTrainer):
            self._use_own_epsilon(trainer)

        self.steps = []
        self.infos = []
        model.collect_rollouts(
            model.env,  # type: ignore[arg-type]
            self.callback,
            self.chunk_length,
            self,  # type: ignore[arg-type]
            model.action_noise,
            model.learning_starts,
        )
        trainer.imitation.restart_counts()

        # Join the steps, field by field.
        fields = zip(*self.steps, strict=True)
        arrays = [map_observations(lambda *parts: np.concatenate(parts), *field) for field in fields]
        return Chunk(
            rows=Transition._make([*arrays, self.infos]),
            logged=dict(model.logger.name_to_value),
            statistics=trainer.normalization.gymnasium_state(),
            episodes=trainer.history.by_step(),
        )

    def _use_own_epsilon(self, trainer: DiscreteTrainer) -> None:
        """Raise the model's epsilon to this actor's power, again after each assignment that rebuilds its schedule."""
        if trainer.epsilon_schedule is not self._own_epsilon_schedule:
            shared_schedule = trainer.epsilon_schedule
            exponent = epsilon_exponent(self.index, self.n_workers)
            self._own_epsilon_schedule = lambda progress: shared_schedule(progress) ** exponent
            trainer.epsilon_schedule = self._own_epsilon_schedule
        trainer.epsilon = trainer.epsilon_schedule(trainer.settings.progress_remaining)

    def add(self, *transition: Any) -> None:
        """Take one step, with the arguments of a replay buffer's ``add``."""
        *arrays, infos = transition
        self.steps.append([map_observations(np.array, array) for array in arrays])  # Copies, as arrays may be reused.
        self.infos += infos
        if self.model._trainer.settings.param_noise:
            self.model.replay_buffer.add(*transition)


# ---- A3C: actors send gradients


class Gradient(NamedTuple):
    """A ``GradientActor``'s result: the gradient of one rollout, and what happened in that rollout."""

    values: np.ndarray  # The gradients of the policy's parameters, flattened.
    buffers: np.ndarray  # Batch normalisation's statistics, flattened. They move only in workers, which have the data.
    steps: list[Keywords]  # What the learner's callbacks see of each step.
    logged: dict[str, float]
    statistics: State | None  # Of Gymnasium's normalising wrappers in the actor's environment.
    episodes: dict[int, Episode]  # The episodes that ended, by the step of this rollout that ended each, from 1.


class _StepRecorder(BaseCallback):
    """Keeps what the learner's callbacks will see of the latest rollout. Observations are not sent."""

    def _on_rollout_start(self) -> None:
        self.steps: list[Keywords] = []

    def _on_step(self) -> bool:
        # Copy them, since the value after a time limit is added to the rewards next.
        self.steps.append({name: self.locals[name].copy() for name in ("actions", "rewards", "dones", "infos")})
        return True


class _KeepGradient(th.optim.Optimizer):
    """An optimiser that changes nothing, so that ``train`` only leaves its gradient on the parameters."""

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Leave the step to the learner."""


class GradientActor(RemoteActor[A2C]):
    """Runs one iteration of A2C for each order, without the optimiser's step."""

    def __init__(self, model: A2C, index: int, n_workers: int):
        super().__init__(model, index, n_workers)
        self.assign("exploration_eps", model.exploration_eps)
        model.policy.optimizer = _KeepGradient(model.policy.parameters(), {"lr": 0.0})
        self.callback = _StepRecorder()
        model._setup_learn(1, self.callback)  # This resets the environment.

    @staticmethod
    def weights_of(model: A2C) -> list[th.Tensor]:
        """List all of the policy's tensors, since the gradient needs the value network too."""
        return [*model.policy.parameters(), *model.policy.buffers()]

    def assign(self, name: str, value: Any) -> None:
        """Follow an assignment. Of ``exploration_eps``, which describes all workers, keep this worker's own."""
        if name == "exploration_eps" and value is not None:
            own_epsilon = float(a2c.epsilon_per_env(value, self.n_workers)[self.index])
            super().assign("exploration_eps", own_epsilon)
            super().assign("n_workers", 1)  # Or the copy would spread that epsilon over the workers once more.
        else:
            super().assign(name, value)

    def work(self) -> Gradient:
        model = self.model
        policy = model.policy
        model.collect_rollouts(model.env, self.callback, model.rollout_buffer, model.n_steps)  # type: ignore[arg-type]
        model.train()
        gradients = [th.zeros_like(weight) if weight.grad is None else weight.grad for weight in policy.parameters()]
        return Gradient(
            values=flatten(gradients),
            buffers=flatten(policy.buffers()),
            steps=self.callback.steps,
            logged={name: float(value) for name, value in model.logger.name_to_value.items()},
            statistics=model._trainer.normalization.gymnasium_state(),
            episodes=model._trainer.history.by_step(),
        )
