"""Heads: what a value network's ``K`` outputs for an action mean, and how they learn."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
import torch as th
from torch import nn

from sb3_ext import losses
from sb3_ext.fused import operators
from sb3_ext.utils.type_aliases import Random, Tensors

_SPREAD = 0.5  # The usual width of a return's distribution, in the units of `auto_scale`.


class Learned(NamedTuple):
    """What a head makes of a batch.

    :param loss: ``(B,)``, before the importance weights.
    :param priorities: ``(B,)``, without gradient and not negative.
    :param logged: ``(B,)`` values whose means are logged under their names.
    """

    loss: th.Tensor
    priorities: th.Tensor
    logged: dict[str, th.Tensor] | None = None


class Head(nn.Module, ABC):
    """Subclass this, and return it from an algorithm's ``make_head``.

    Double Q-learning, dueling, masks, n-step returns, priorities and imitation are applied around a head.
    It is shared by the online and the target network, so it has no weights and keeps nothing between calls.

    :param n_outputs: ``K``, the number of outputs for each action.
    """

    # A model sets these as it makes the head, and makes a new head if they change.
    cvar_alpha = 1.0
    uses_kernels = False

    def __new__(cls, *args: object, **kwargs: object) -> "Head":
        # Here, for a subclass that calls `__init__` late or never, and for a head that format 1 pickled.
        head = super().__new__(cls)
        nn.Module.__init__(head)
        return head

    def __init__(self, n_outputs: int):
        self.n_outputs = n_outputs

    @property
    def fits_sb3_networks(self) -> bool:
        return type(self) in (ScalarHead, QuantileHead)

    @property
    def acts_as_sb3(self) -> bool:
        """Whether it chooses actions as SB3's and sb3-contrib's networks do."""
        return self.fits_sb3_networks and self.cvar_alpha == 1

    def draw(self, batch_size: int, rng: Random) -> dict[str, Any]:
        """Random arrays for one pass of an update, which ``outputs`` and ``learn`` get as tensors, by keyword."""
        return {}

    def outputs(self, network: nn.Module, observations: Tensors, rng: Random | None = None) -> th.Tensor:
        """``(B, A, K)``. Networks give ``(B, A)`` or ``(B, K, A)``, as SB3's and sb3-contrib's do."""
        outputs = network(observations)
        return outputs.unsqueeze(2) if outputs.ndim == 2 else outputs.transpose(1, 2).contiguous()

    @abstractmethod
    def q_values(self, outputs: th.Tensor) -> th.Tensor:
        """The expected return. ``(..., K) -> (...)``."""

    @abstractmethod
    def learn(self, outputs: th.Tensor, next_outputs: th.Tensor, rewards: th.Tensor, discounts: th.Tensor) -> Learned:
        """Compare the taken action's outputs ``(B, K)`` with the target made from the next action's ``(B, K)``."""

    def _joint(self, outputs: th.Tensor) -> th.Tensor:
        """The mean of ``N`` critics, or of an action's branches (Seyde et al. 2023). ``(B, N, K) -> (B, K)``."""
        return outputs.mean(dim=1)

    def _slope(self, error: float, unit: float) -> float:
        """How hard its loss pulls at a value that is off by ``error``, where returns spread over several ``unit``."""
        return 2 * error

    def distribution(self, outputs: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """Returns and their probabilities, each ``(B, A, K)``."""
        raise TypeError(
            "This model learns only the mean return. C51, QRDQN, IQN, Rainbow, TQC and D4PG learn its distribution, "
            "and so do SAC, DDPG and TD3 with `n_atoms`."
        )

    def scores(self, outputs: th.Tensor) -> th.Tensor:
        """What actions are chosen by. ``(B, A, K) -> (B, A)``."""
        if self.cvar_alpha == 1:
            return self.q_values(outputs)
        return losses.cvar(*self.distribution(outputs), self.cvar_alpha)

    def network_scores(self, network: nn.Module, observations: Tensors, outputs: th.Tensor | None = None) -> th.Tensor:
        """A network's scores; ``outputs`` are its outputs for these observations, if they are at hand."""
        return self.scores(self.outputs(network, observations) if outputs is None else outputs)


class ScalarHead(Head):
    """The mean return (Mnih et al. 2015)."""

    def __init__(self, huber_delta: float | None = 1.0):
        super().__init__(1)
        self.huber_delta = huber_delta

    def q_values(self, outputs: th.Tensor) -> th.Tensor:
        return outputs.squeeze(-1)

    def _slope(self, error: float, unit: float) -> float:
        return 2 * error if self.huber_delta is None else error * min(self.huber_delta / (_SPREAD * unit), 1)

    def learn(self, outputs: th.Tensor, next_outputs: th.Tensor, rewards: th.Tensor, discounts: th.Tensor) -> Learned:
        values, targets = outputs.squeeze(1), rewards + discounts * next_outputs.squeeze(1)
        return Learned(losses.td_loss(values, targets, self.huber_delta), (targets - values.detach()).abs())


class CategoricalHead(Head):
    """Logits over evenly spaced returns (Bellemare et al. 2017)."""

    atoms: th.Tensor

    def __init__(self, n_atoms: int, v_min: float, v_max: float):
        if v_min >= v_max:
            raise ValueError(f"`v_min` must be below `v_max`, not {v_min:g} and {v_max:g}")
        super().__init__(n_atoms)
        self.v_min, self.v_max = v_min, v_max
        self.register_buffer("atoms", th.linspace(v_min, v_max, n_atoms), persistent=False)

    def q_values(self, outputs: th.Tensor) -> th.Tensor:
        return outputs.softmax(dim=-1) @ self.atoms.to(outputs)

    def _joint(self, outputs: th.Tensor) -> th.Tensor:
        return outputs.log_softmax(dim=2).logsumexp(dim=1)  # The value is linear in the probabilities, not the logits.

    def _slope(self, error: float, unit: float) -> float:
        return error / (_SPREAD * unit) ** 2

    def distribution(self, outputs: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        return self.atoms.to(outputs).expand_as(outputs), outputs.softmax(dim=-1)

    def learn(self, outputs: th.Tensor, next_outputs: th.Tensor, rewards: th.Tensor, discounts: th.Tensor) -> Learned:
        project = (operators if self.uses_kernels else losses).categorical_projection
        targets, clipped = project(next_outputs.softmax(dim=1), rewards, discounts, self.v_min, self.v_max)
        return Learned(*losses.categorical_loss(outputs, targets), {"clipped_mass": clipped})


class QuantileHead(Head):
    """Quantiles at the midpoints of equal shares (Dabney et al. 2018)."""

    midpoints: th.Tensor

    def __init__(self, n_quantiles: int, kappa: float = 1.0):
        super().__init__(n_quantiles)
        self.kappa = kappa
        self.register_buffer("midpoints", (th.arange(n_quantiles) + 0.5) / n_quantiles, persistent=False)

    def q_values(self, outputs: th.Tensor) -> th.Tensor:
        return outputs.mean(dim=-1)

    def _slope(self, error: float, unit: float) -> float:
        return self.n_outputs / 2 * error / max(self.kappa, _SPREAD * unit)

    def distribution(self, outputs: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        return outputs, th.full_like(outputs, 1 / self.n_outputs)

    def learn(
        self,
        outputs: th.Tensor,
        next_outputs: th.Tensor,
        rewards: th.Tensor,
        discounts: th.Tensor,
        fractions: th.Tensor | None = None,
    ) -> Learned:
        fractions = (self.midpoints if fractions is None else fractions).to(outputs).expand_as(outputs)
        targets = rewards[:, None] + discounts[:, None] * next_outputs
        loss_of = (operators if self.uses_kernels else losses).quantile_loss
        loss = loss_of(outputs, targets, fractions, self.kappa)
        return Learned(loss, loss.detach())


class ImplicitQuantileHead(QuantileHead):
    """Quantiles at fractions that are inputs of the network (Dabney et al. 2018): drawn ones, or the midpoints."""

    def draw(self, batch_size: int, rng: Random) -> dict[str, Any]:
        # One in each equal share, and the same for all samples: no more bias, and one embedding in place of many.
        shares = np.arange(self.n_outputs, dtype=np.float32) + rng.random((1, self.n_outputs), np.float32)
        return {"fractions": shares / self.n_outputs}

    def outputs(
        self, network: nn.Module, observations: Tensors, rng: Random = None, fractions: th.Tensor | None = None
    ) -> th.Tensor:
        return network(observations, fractions).transpose(1, 2)

    def network_scores(self, network: nn.Module, observations: Tensors, outputs: th.Tensor | None = None) -> th.Tensor:
        # The worst share is the mean over fractions in [0, alpha], which the network can be asked for directly.
        return network(observations, self.midpoints[None] * self.cvar_alpha).mean(dim=1)
