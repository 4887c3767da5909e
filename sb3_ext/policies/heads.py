"""Heads: what a value network's ``K`` outputs for an action mean, and how they learn.

DQN, C51, QR-DQN and IQN share one update rule, and differ in their head. So do the critics of continuous actions. A
head turns outputs into Q-values, and compares them with a target to give a loss. The mathematics is in ``losses.py``.

Shapes: ``B`` samples, ``A`` actions, ``K`` outputs for each action (1, or the number of atoms or quantiles).
"""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
import torch as th
from torch import nn

from sb3_ext import losses
from sb3_ext.fused import operators
from sb3_ext.utils.type_aliases import Random, Tensors

# The usual width of a return's distribution, in the units of `auto_scale`. It is a rough figure, which only serves
# to estimate how steep each head's loss is.
_USUAL_SPREAD = 0.5


class Learned(NamedTuple):
    """The result of a head's ``learn``, with one value for each sample.

    :param loss: ``(B,)``, before the importance weights.
    :param priorities: ``(B,)``, for prioritized replay: without gradient, and not negative.
    :param logged: ``(B,)`` values whose means are logged under their names.
    """

    loss: th.Tensor
    priorities: th.Tensor
    logged: dict[str, th.Tensor] | None = None


class Head(nn.Module, ABC):
    """The meaning and the loss of a value network's outputs. Return your subclass from an algorithm's ``make_head``.

    A subclass defines ``q_values`` and ``learn``. The update rule applies double Q-learning, dueling, masks, n-step
    returns, priorities and imitation around them. The online and the target network share one head, so a head has no
    weights and keeps nothing between calls.

    :param n_outputs: ``K``, the number of outputs for each action.
    """

    # A model sets these as it makes the head, and makes a new head if they change.
    cvar_alpha = 1.0  # Actions are chosen by the mean of this worst share of their returns.
    uses_kernels = False  # Whether the loss calls the compiled `operators` in place of `losses`.
    lowest_target: float | None = None  # Under `auto_scale`, the bottom of the range of values.

    def __new__(cls, *args: object, **kwargs: object) -> "Head":
        # Torch's constructor runs here, so that it also runs for a subclass that calls `__init__` late or never, and
        # for a pickled head of file format 1, when heads were not yet modules.
        head = super().__new__(cls)
        nn.Module.__init__(head)
        return head

    def __init__(self, n_outputs: int):
        self.n_outputs = n_outputs

    @property
    def fits_sb3_networks(self) -> bool:
        """Whether SB3's or sb3-contrib's own networks give the outputs that this head needs."""
        return type(self) in (ScalarHead, QuantileHead)

    @property
    def acts_as_sb3(self) -> bool:
        """Whether this head chooses actions as SB3's and sb3-contrib's networks do."""
        return self.fits_sb3_networks and self.cvar_alpha == 1

    def draw(self, batch_size: int, rng: Random) -> dict[str, Any]:
        """Draw the random arrays for one pass of an update. ``outputs`` and ``learn`` get them as keyword tensors."""
        return {}

    def outputs(self, network: nn.Module, observations: Tensors, rng: Random | None = None) -> th.Tensor:
        """Run ``network``, and arrange its outputs as ``(B, A, K)``.

        Networks themselves give ``(B, A)`` or ``(B, K, A)``, as SB3's and sb3-contrib's do.
        """
        outputs = network(observations)
        if outputs.ndim == 2:
            return outputs.unsqueeze(2)
        return outputs.transpose(1, 2).contiguous()

    @abstractmethod
    def q_values(self, outputs: th.Tensor) -> th.Tensor:
        """Compute the expected return. ``(..., K) -> (...)``."""

    @abstractmethod
    def learn(self, outputs: th.Tensor, next_outputs: th.Tensor, rewards: th.Tensor, discounts: th.Tensor) -> Learned:
        """Compute the loss of each sample.

        :param outputs: ``(B, K)``, the online network's outputs for the action that was taken.
        :param next_outputs: ``(B, K)``, the outputs for the next action, from which the target is made.
        :param rewards: ``(B,)``, the discounted sum over the ``k`` steps of each transition.
        :param discounts: ``(B,)``, ``gamma ** k``, or 0 after termination.
        """

    def _mean_over_branches(self, outputs: th.Tensor) -> th.Tensor:
        """Average over the ``N`` branches of an action (Seyde et al. 2023). ``(B, N, K) -> (B, K)``."""
        return outputs.mean(dim=1)

    def _loss_slope(self, error: float, unit: float) -> float:
        """Estimate the slope of the loss with respect to a Q-value that is off by ``error``.

        The conservative penalty of offline training is scaled by this, so that it weighs the same with any head.
        The default is the slope of the squared error.

        :param error: In the units of returns.
        :param unit: The size of return that ``auto_scale`` would map to 1.
        """
        return 2 * error

    def _clipped(self, targets: th.Tensor) -> th.Tensor:
        """Raise targets to ``lowest_target``, so that the errors in hopeless states do not swamp all others."""
        return targets if self.lowest_target is None else targets.clamp(min=self.lowest_target)

    def distribution(self, outputs: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """Give the possible returns and their probabilities. ``(B, A, K) -> (B, A, K), (B, A, K)``."""
        raise TypeError(
            "This model learns only the mean return. C51, QRDQN, IQN, Rainbow, TQC and D4PG learn its distribution, "
            "and so do SAC, DDPG and TD3 with `n_atoms`."
        )

    def scores(self, outputs: th.Tensor) -> th.Tensor:
        """Compute the values by which actions are chosen: Q-values, or the CVaR. ``(B, A, K) -> (B, A)``."""
        if self.cvar_alpha == 1:
            return self.q_values(outputs)
        returns, probabilities = self.distribution(outputs)
        return losses.cvar(returns, probabilities, self.cvar_alpha)

    def network_scores(self, network: nn.Module, observations: Tensors, outputs: th.Tensor | None = None) -> th.Tensor:
        """Compute the ``scores`` ``(B, A)`` that ``network`` gives to the actions.

        :param outputs: The network's outputs for these observations, if the caller has them already.
        """
        if outputs is None:
            outputs = self.outputs(network, observations)
        return self.scores(outputs)


class ScalarHead(Head):
    """DQN's head: one output, the mean return (Mnih et al. 2015).

    :param huber_delta: The error at which the Huber loss turns linear. None gives the squared error.
    """

    def __init__(self, huber_delta: float | None = 1.0):
        super().__init__(1)
        self.huber_delta = huber_delta

    def q_values(self, outputs: th.Tensor) -> th.Tensor:
        """Return the single output. ``(..., 1) -> (...)``."""
        return outputs.squeeze(-1)

    def _loss_slope(self, error: float, unit: float) -> float:
        if self.huber_delta is None:
            return 2 * error
        # Only the targets that lie within `huber_delta` pull in proportion to the error.
        quadratic_share = min(self.huber_delta / (_USUAL_SPREAD * unit), 1)
        return error * quadratic_share

    def learn(self, outputs: th.Tensor, next_outputs: th.Tensor, rewards: th.Tensor, discounts: th.Tensor) -> Learned:
        """Compute the TD loss. The priority is the absolute TD error."""
        values = outputs.squeeze(1)
        targets = self._clipped(rewards + discounts * next_outputs.squeeze(1))
        loss = losses.td_loss(values, targets, self.huber_delta)
        return Learned(loss, (targets - values.detach()).abs())


class CategoricalHead(Head):
    """C51's head: logits over ``n_atoms`` evenly spaced returns from ``v_min`` to ``v_max`` (Bellemare et al. 2017)."""

    atoms: th.Tensor

    def __init__(self, n_atoms: int, v_min: float, v_max: float):
        if v_min >= v_max:
            raise ValueError(f"`v_min` must be below `v_max`, not {v_min:g} and {v_max:g}")
        super().__init__(n_atoms)
        self.v_min = v_min
        self.v_max = v_max
        self.register_buffer("atoms", th.linspace(v_min, v_max, n_atoms), persistent=False)

    def q_values(self, outputs: th.Tensor) -> th.Tensor:
        """Weight the atoms by their probabilities. ``(..., K) -> (...)``."""
        return outputs.softmax(dim=-1) @ self.atoms.to(outputs)

    def _mean_over_branches(self, outputs: th.Tensor) -> th.Tensor:
        # Mix the probabilities, because the Q-value is linear in them and not in the logits.
        return outputs.log_softmax(dim=2).logsumexp(dim=1)

    def _loss_slope(self, error: float, unit: float) -> float:
        # The cross-entropy of two normal distributions whose means are `error` apart has the slope error / variance.
        return error / (_USUAL_SPREAD * unit) ** 2

    def distribution(self, outputs: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """Give the atoms and their probabilities, each ``(B, A, K)``."""
        return self.atoms.to(outputs).expand_as(outputs), outputs.softmax(dim=-1)

    def learn(self, outputs: th.Tensor, next_outputs: th.Tensor, rewards: th.Tensor, discounts: th.Tensor) -> Learned:
        """Compute the cross-entropy to the projected target distribution. The priority is the KL divergence."""
        project = operators.categorical_projection if self.uses_kernels else losses.categorical_projection
        targets, clipped_mass = project(next_outputs.softmax(dim=1), rewards, discounts, self.v_min, self.v_max)
        cross_entropy, kl_divergence = losses.categorical_loss(outputs, targets)
        return Learned(cross_entropy, kl_divergence, {"clipped_mass": clipped_mass})


class QuantileHead(Head):
    """QR-DQN's head: the return's quantiles at the midpoints of equal shares of [0, 1] (Dabney et al. 2018).

    :param n_quantiles: ``K``, the number of shares.
    :param kappa: The error at which the quantile Huber loss turns linear. 0 gives plain quantile regression.
    """

    midpoints: th.Tensor

    def __init__(self, n_quantiles: int, kappa: float = 1.0):
        super().__init__(n_quantiles)
        self.kappa = kappa
        self.register_buffer("midpoints", (th.arange(n_quantiles) + 0.5) / n_quantiles, persistent=False)

    def q_values(self, outputs: th.Tensor) -> th.Tensor:
        """Average the quantiles. ``(..., K) -> (...)``."""
        return outputs.mean(dim=-1)

    def _loss_slope(self, error: float, unit: float) -> float:
        # The loss sums over the K quantiles, whose mean weight is a half.
        return self.n_outputs / 2 * error / max(self.kappa, _USUAL_SPREAD * unit)

    def distribution(self, outputs: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """Give the quantiles and their equal probabilities, each ``(B, A, K)``."""
        return outputs, th.full_like(outputs, 1 / self.n_outputs)

    def learn(
        self,
        outputs: th.Tensor,
        next_outputs: th.Tensor,
        rewards: th.Tensor,
        discounts: th.Tensor,
        fractions: th.Tensor | None = None,
    ) -> Learned:
        """Compute the quantile Huber loss, which is also the priority.

        :param fractions: ``(1, K)``, the places in [0, 1] of the quantiles in ``outputs``. By default, the midpoints.
        """
        if fractions is None:
            fractions = self.midpoints
        fractions = fractions.to(outputs).expand_as(outputs)
        targets = self._clipped(rewards[:, None] + discounts[:, None] * next_outputs)
        quantile_loss = operators.quantile_loss if self.uses_kernels else losses.quantile_loss
        loss = quantile_loss(outputs, targets, fractions, self.kappa)
        return Learned(loss, loss.detach())


class ImplicitQuantileHead(QuantileHead):
    """IQN's head: quantiles at fractions that are inputs of the network (Dabney et al. 2018).

    An update draws the fractions at random. Everything else uses the midpoints.
    """

    def draw(self, batch_size: int, rng: Random) -> dict[str, Any]:
        """Draw ``fractions`` ``(1, K)``, one from each equal share of [0, 1].

        The paper draws them for each sample. Sharing them adds no bias, and needs one embedding in place of ``B``.
        """
        positions = np.arange(self.n_outputs, dtype=np.float32) + rng.random((1, self.n_outputs), np.float32)
        return {"fractions": positions / self.n_outputs}

    def outputs(
        self, network: nn.Module, observations: Tensors, rng: Random = None, fractions: th.Tensor | None = None
    ) -> th.Tensor:
        """Run ``network``, and return its quantiles ``(B, A, K)`` at ``fractions``, or else at the midpoints."""
        return network(observations, fractions).transpose(1, 2)

    def network_scores(self, network: nn.Module, observations: Tensors, outputs: th.Tensor | None = None) -> th.Tensor:
        """Compute the CVaR ``(B, A)``, as the mean of the quantiles at fractions spread over [0, ``cvar_alpha``].

        ``outputs`` are not used, since they belong to other fractions.
        """
        fractions = self.midpoints[None] * self.cvar_alpha
        return network(observations, fractions).mean(dim=1)
