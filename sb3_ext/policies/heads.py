"""Heads: what a discrete network's ``K`` outputs per action mean, and how they learn."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch as th
from torch import nn

from sb3_ext import losses
from sb3_ext._spaces import Random, count
from sb3_ext.fused import autograd


class Learned(NamedTuple):
    """What a head makes of a batch.

    :param loss: ``(B,)``, before the importance weights.
    :param priorities: ``(B,)``, without gradient and not negative.
    :param logged: ``(B,)`` values whose means are logged under their names.
    """

    loss: th.Tensor
    priorities: th.Tensor
    logged: dict[str, th.Tensor] | None = None


class Head(ABC):
    """Subclass this, and return it from an algorithm's ``make_head``.

    Double Q-learning, dueling, masks, n-step returns, priorities and imitation are applied around a head.

    :param n_outputs: ``K``, the number of outputs for each action.
    """

    cvar_alpha = 1.0
    # Whether losses may run as compiled kernels. The model sets it.
    _compiled = False

    def __init__(self, n_outputs: int):
        self.n_outputs = n_outputs

    @property
    def _acts_as_default(self) -> bool:
        """Whether it chooses actions as SB3's and sb3-contrib's networks do."""
        return type(self) in (ScalarHead, QuantileHead) and self.cvar_alpha == 1

    def outputs(self, network: nn.Module, observations: Any, rng: Random | None = None) -> th.Tensor:
        """``(B, A, K)``. Networks give ``(B, A)`` or ``(B, K, A)``, as SB3's and sb3-contrib's do."""
        outputs = network(observations)
        return outputs.unsqueeze(2) if outputs.ndim == 2 else outputs.transpose(1, 2)

    @abstractmethod
    def q_values(self, outputs: th.Tensor) -> th.Tensor:
        """The expected return. ``(..., K) -> (...)``."""

    @abstractmethod
    def learn(self, outputs: th.Tensor, next_outputs: th.Tensor, rewards: th.Tensor, discounts: th.Tensor) -> Learned:
        """Compare the taken action's outputs ``(B, K)`` with the target made from the next action's ``(B, K)``."""

    def distribution(self, outputs: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """Returns and their probabilities, each ``(B, A, K)``."""
        raise TypeError("This model learns only the mean return. C51, QRDQN, IQN and Rainbow learn its distribution.")

    def scores(self, outputs: th.Tensor) -> th.Tensor:
        """What actions are chosen by. ``(B, A, K) -> (B, A)``."""
        if self.cvar_alpha == 1:
            return self.q_values(outputs)
        return losses.cvar(*self.distribution(outputs), self.cvar_alpha)

    def _evaluate(self, network: nn.Module, observations: Any, known: th.Tensor | None = None) -> th.Tensor:
        """A network's scores; ``known`` are its outputs for these observations, if they are at hand."""
        return self.scores(self.outputs(network, observations) if known is None else known)


class ScalarHead(Head):
    """The mean return (Mnih et al. 2015)."""

    def __init__(self, huber_delta: float | None = 1.0):
        super().__init__(1)
        self.huber_delta = huber_delta

    def q_values(self, outputs: th.Tensor) -> th.Tensor:
        return outputs.squeeze(-1)

    def learn(self, outputs: th.Tensor, next_outputs: th.Tensor, rewards: th.Tensor, discounts: th.Tensor) -> Learned:
        values, targets = outputs.squeeze(1), rewards + discounts * next_outputs.squeeze(1)
        return Learned(losses.td_loss(values, targets, self.huber_delta), (targets - values.detach()).abs())


class CategoricalHead(Head):
    """Logits over evenly spaced returns (Bellemare et al. 2017)."""

    def __init__(self, n_atoms: int, v_min: float, v_max: float):
        super().__init__(n_atoms)
        self.v_min, self.v_max = v_min, v_max
        self.atoms = th.linspace(v_min, v_max, n_atoms)

    def _atoms_beside(self, outputs: th.Tensor) -> th.Tensor:
        self.atoms = self.atoms.to(outputs)
        return self.atoms

    def q_values(self, outputs: th.Tensor) -> th.Tensor:
        return outputs.softmax(dim=-1) @ self._atoms_beside(outputs)

    def distribution(self, outputs: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        return self._atoms_beside(outputs).expand_as(outputs), outputs.softmax(dim=-1)

    def learn(self, outputs: th.Tensor, next_outputs: th.Tensor, rewards: th.Tensor, discounts: th.Tensor) -> Learned:
        project = autograd.categorical_projection if self._compiled else losses.categorical_projection
        targets, clipped = project(next_outputs.softmax(dim=1), rewards, discounts, self.v_min, self.v_max)
        return Learned(*losses.categorical_loss(outputs, targets), {"clipped_mass": clipped})


class QuantileHead(Head):
    """Quantiles at the midpoints of equal shares (Dabney et al. 2018)."""

    def __init__(self, n_quantiles: int, kappa: float = 1.0):
        super().__init__(n_quantiles)
        self.kappa = kappa
        self.midpoints = (th.arange(n_quantiles) + 0.5) / n_quantiles

    def q_values(self, outputs: th.Tensor) -> th.Tensor:
        return outputs.mean(dim=-1)

    def distribution(self, outputs: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        return outputs, th.full_like(outputs, 1 / self.n_outputs)

    def _fractions(self, outputs: th.Tensor) -> th.Tensor:
        self.midpoints = self.midpoints.to(outputs)
        return self.midpoints.expand_as(outputs)

    def learn(self, outputs: th.Tensor, next_outputs: th.Tensor, rewards: th.Tensor, discounts: th.Tensor) -> Learned:
        targets = rewards[:, None] + discounts[:, None] * next_outputs
        loss_of = autograd.quantile_loss if self._compiled else losses.quantile_loss
        loss = loss_of(outputs, targets, self._fractions(outputs), self.kappa)
        return Learned(loss, loss.detach())


class ImplicitQuantileHead(QuantileHead):
    """Quantiles at fractions that are inputs of the network (Dabney et al. 2018).

    With a generator the fractions are drawn, and :meth:`learn` uses the latest; without, they are the midpoints.
    """

    def outputs(self, network: nn.Module, observations: Any, rng: Random | None = None) -> th.Tensor:
        fractions = self.midpoints[None]
        if rng is not None:
            fractions = self._drawn = th.from_numpy(rng.random((count(observations), self.n_outputs))).float()
        return network(observations, fractions).transpose(1, 2)

    def _fractions(self, outputs: th.Tensor) -> th.Tensor:
        return self._drawn.to(outputs)

    def _evaluate(self, network: nn.Module, observations: Any, known: th.Tensor | None = None) -> th.Tensor:
        # The worst share is the mean over fractions in [0, alpha], which the network can be asked for directly.
        return network(observations, self.midpoints[None] * self.cvar_alpha).mean(dim=1)
