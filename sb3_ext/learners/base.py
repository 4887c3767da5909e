"""What a learner is, and what the torch ones share."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.utils import get_parameters_by_name, polyak_update
from torch import nn

from sb3_ext._spaces import Observations, Random, to_tensors
from sb3_ext.policies.layers import noise_on
from sb3_ext.replay.batch import Batch
from sb3_ext.settings import Settings


class Trained(NamedTuple):
    online: Any
    target: Any
    optimizer: th.optim.Optimizer


class Clock(NamedTuple):
    """Where training stands at an update."""

    n_updates: int
    num_timesteps: int
    pretraining: bool


# The new priorities, and the scalars to log by name.
Update = tuple[Any, dict[str, Any]]


class Learner(ABC):
    """Runs and trains a policy's networks. The torch and the fused learner of an algorithm compute the same.

    :param networks: The one that acts comes first.
    :param head: What the value network's outputs mean. NAF has none.
    """

    def __init__(self, policy: Any, networks: list[Trained], head: Any, settings: Settings):
        self.policy, self.networks, self.settings = policy, networks, settings
        self.use_head(head)

    def use_head(self, head: Any) -> None:
        self.head = head

    def begin_updates(self) -> None:  # noqa: B027
        """Called before each round of updates."""

    @abstractmethod
    def outputs(
        self, observations: Observations, perturbation: np.ndarray | None = None, rng: Random | None = None
    ) -> np.ndarray:
        """A new array of the discrete actions' scores, or of continuous actions in [-1, 1].

        ``perturbation`` is added to the weights, in their order. With ``rng``, noisy layers are on.
        """

    @abstractmethod
    def update(self, batch: Batch, clock: Clock, rng: Random) -> Update:
        """One gradient step."""

    @abstractmethod
    def update_targets(self) -> None: ...


class _Calling(nn.Module):
    """Lets ``functional_call`` swap a network's weights for the length of any function that uses the network."""

    def __init__(self, network: nn.Module):
        super().__init__()
        self.network = network

    def forward(self, function: Any, *arguments: Any) -> Any:
        return function(*arguments)


class TorchLearner(Learner):
    """A subclass gives the algorithm's ``forward``, ``q_values`` and ``step``, on tensors."""

    @abstractmethod
    def forward(self, observations: Any) -> th.Tensor:
        """As ``outputs``."""

    @abstractmethod
    def q_values(self, observations: Any, actions: Any = None) -> th.Tensor:
        """``(B, A)`` for discrete actions. ``(B,)`` for continuous ``actions``, which are in [-1, 1]."""

    @abstractmethod
    def step(self, batch: Batch, clock: Clock, rng: Random) -> Update:
        """As ``update``."""

    def evaluation_mode(self) -> None:
        if self.policy.training:
            self.policy.set_training_mode(False)

    def begin_updates(self) -> None:
        self.policy.set_training_mode(True)

    def outputs(
        self, observations: Observations, perturbation: np.ndarray | None = None, rng: Random | None = None
    ) -> np.ndarray:
        self.evaluation_mode()
        network, tensors = self.networks[0].online, to_tensors(observations, self.policy.device)
        with th.no_grad(), noise_on(network, rng):
            if perturbation is None:
                return self.forward(tensors).cpu().numpy()
            caller = _Calling(network)
            named = dict(caller.named_parameters())
            parts = th.from_numpy(perturbation).split([parameter.numel() for parameter in named.values()])
            weights = {name: p + part.view(p.shape).to(p) for (name, p), part in zip(named.items(), parts, strict=True)}
            return th.func.functional_call(caller, weights, (self.forward, tensors)).cpu().numpy()

    def update(self, batch: Batch, clock: Clock, rng: Random) -> Update:
        priorities, logged = self.step(batch.to_torch(self.policy.device), clock, rng)
        # Reading them from a GPU waits for it.
        return priorities.detach().cpu().numpy() if self.settings.prioritized else None, logged

    def descend(self, optimizer: th.optim.Optimizer, loss: th.Tensor, spared: Collection[th.Tensor] = ()) -> None:
        """Step the optimiser's parameters, apart from the ``spared`` ones."""
        parameters = [p for p in parameters_of(optimizer) if p.requires_grad and p not in spared]
        optimizer.zero_grad()
        if parameters:  # Only these: an actor's loss would otherwise also compute the critic's gradients.
            loss.backward(inputs=parameters)
        if self.settings.max_grad_norm is not None:
            nn.utils.clip_grad_norm_(parameters, self.settings.max_grad_norm)
        optimizer.step()

    def update_targets(self) -> None:
        weights: dict[th.Tensor, th.Tensor] = {}
        statistics: dict[th.Tensor, th.Tensor] = {}
        for online, target, _ in self.networks:
            weights.update(zip(target.parameters(), online.parameters(), strict=True))
            if next(online.buffers(), None) is not None:
                statistics.update(
                    zip(*(get_parameters_by_name(m, ["running_"]) for m in (target, online)), strict=True)
                )
        for sources, tau in ((weights, self.settings.tau), (statistics, 1.0)):
            # Once for a module that two targets share, and never for one that a target shares with its source.
            targets = [target for target, source in sources.items() if target.data_ptr() != source.data_ptr()]
            polyak_update([sources[target] for target in targets], targets, tau)


def parameters_of(optimizer: th.optim.Optimizer) -> list[th.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def summary(loss: th.Tensor, values: th.Tensor, targets: th.Tensor) -> dict[str, th.Tensor]:
    values = values.detach()
    return {"loss": loss.detach(), "mean_q": values.mean(), "td_error": (targets - values).abs().mean()}
