"""The mathematics of the updates, as pure tensor functions. Each loss gives one value per sample.

Shapes: ``B`` samples, ``A`` actions, ``K`` atoms or quantiles, ``D`` entries of a continuous action.
``discounts`` is gamma^k for the k steps summed, and 0 after termination.
"""

import math

import torch as th
import torch.nn.functional as F

# The weight of Munchausen's bonus, and the temperature of its softmax policy. Both are the paper's values.
MUNCHAUSEN_ALPHA = 0.9
MUNCHAUSEN_TEMPERATURE = 0.03
# Bounds NAF's log-diagonal, and its exponential the other entries of L, so that P stays finite in float32.
MAX_LOG_SCALE = 8.0
MAX_SCALE = math.exp(MAX_LOG_SCALE)
# A target counts as clipped when it is this many atom spacings outside the support; less is rounding.
CLIP_TOLERANCE = 1e-3


def check_shapes(**arguments: tuple[th.Tensor, str]) -> None:
    """Refuse what would broadcast silently: each letter must stand for one size throughout."""
    sizes: dict[str, int] = {}
    for name, (tensor, letters) in arguments.items():
        # The first tensor that has a letter sets its size.
        fits = tensor.ndim == len(letters) and all(
            sizes.setdefault(letter, size) == size for letter, size in zip(letters, tensor.shape, strict=True)
        )
        if not fits:
            raise ValueError(f"`{name}` must have shape ({', '.join(letters)}) with {sizes}, not {tuple(tensor.shape)}")


def td_loss(values: th.Tensor, targets: th.Tensor, huber_delta: float | None) -> th.Tensor:
    """Huber loss (Mnih et al. 2015), or the squared error for ``None``. ``(B,), (B,) -> (B,)``."""
    check_shapes(values=(values, "B"), targets=(targets, "B"))
    if huber_delta is None:
        return F.mse_loss(values, targets, reduction="none")
    return F.huber_loss(values, targets, reduction="none", delta=huber_delta)


def low_value_weights(values: th.Tensor) -> th.Tensor:
    """Weights for squared errors: 1 for a value of 0 or more, and ``1 / (1 - value)^2`` below. ``(B,) -> (B,)``.

    Under ``auto_scale``, 0 is the policy's usual value. Errors grow with the distance below it, and would otherwise
    take most of a network's capacity. A weight depends on the prediction and not on the target, so the value that is
    learnt is still the mean of the targets.
    """
    check_shapes(values=(values, "B"))
    return 1 / (1 - values.detach().clamp(max=0)).square()


def dueling(value: th.Tensor, advantages: th.Tensor, mode: str) -> th.Tensor:
    """Join the two streams (Wang et al. 2016), atom by atom. ``(B, K), (B, A, K) -> (B, A, K)``."""
    check_shapes(value=(value, "BK"), advantages=(advantages, "BAK"))
    if mode == "avg":
        value = value - advantages.mean(dim=1)
    elif mode == "max":
        value = value - advantages.max(dim=1).values
    elif mode != "naive":
        raise ValueError(f"`mode` must be 'avg', 'max' or 'naive', not {mode!r}")
    return value.unsqueeze(1) + advantages


def categorical_projection(
    probabilities: th.Tensor, rewards: th.Tensor, discounts: th.Tensor, v_min: float, v_max: float
) -> tuple[th.Tensor, th.Tensor]:
    """Shift a distribution on evenly spaced atoms, and put it back on them (Bellemare et al. 2017).

    ``(B, K), (B,), (B,)`` -> the projection ``(B, K)`` and the mass that fell outside the support ``(B,)``.
    """
    check_shapes(probabilities=(probabilities, "BK"), rewards=(rewards, "B"), discounts=(discounts, "B"))
    # Autocast gives probabilities in half precision, which is too coarse for the atoms.
    probabilities = probabilities.to(th.promote_types(probabilities.dtype, rewards.dtype))
    last = probabilities.shape[1] - 1
    atoms = th.linspace(v_min, v_max, last + 1, dtype=probabilities.dtype, device=probabilities.device)
    shifted = (rewards[:, None] + discounts[:, None] * atoms - v_min) * (last / (v_max - v_min))
    # Share each shifted atom's mass between the two atoms around it. Positions are in atom spacings from `v_min`.
    position = shifted.clamp(0, last)
    lower = position.floor().long().clamp(0, last - 1)
    upper_share = position - lower
    projection = th.zeros_like(probabilities)
    projection.scatter_add_(1, lower, probabilities * (1 - upper_share))
    projection.scatter_add_(1, lower + 1, probabilities * upper_share)
    is_clipped = (shifted - position).abs() > CLIP_TOLERANCE
    return projection, (probabilities * is_clipped).sum(dim=1)


def categorical_loss(logits: th.Tensor, targets: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
    """``(B, K), (B, K)`` -> the cross-entropy and, without gradient, the KL divergence, each ``(B,)``."""
    check_shapes(logits=(logits, "BK"), targets=(targets, "BK"))
    cross_entropy = -(targets * logits.log_softmax(dim=1)).sum(dim=1)
    divergence = cross_entropy.detach() + th.xlogy(targets, targets).sum(dim=1)
    return cross_entropy, divergence.clamp(min=0)


def quantile_loss(quantiles: th.Tensor, targets: th.Tensor, fractions: th.Tensor, kappa: float) -> th.Tensor:
    """Quantile Huber loss (Dabney et al. 2018): the mean over targets, summed over quantiles.

    ``(B, K), (B, M), (B, K) -> (B,)``. With ``kappa=0`` it is the plain quantile regression loss.
    """
    check_shapes(quantiles=(quantiles, "BK"), targets=(targets, "BM"), fractions=(fractions, "BK"))
    errors = targets[:, None, :] - quantiles[:, :, None]
    size = errors.abs()
    if kappa > 0:
        size = th.where(size > kappa, size - 0.5 * kappa, (0.5 / kappa) * errors**2)
    weights = (fractions[:, :, None] - (errors < 0).to(errors.dtype)).abs()
    return (weights * size).mean(dim=2).sum(dim=1)


def cvar(values: th.Tensor, probabilities: th.Tensor, alpha: float) -> th.Tensor:
    """The mean of the worst ``alpha`` share of each distribution. ``(B, A, K), (B, A, K) -> (B, A)``."""
    check_shapes(values=(values, "BAK"), probabilities=(probabilities, "BAK"))
    values, order = values.sort(dim=2)
    probabilities = probabilities.gather(2, order)
    mass_below = probabilities.cumsum(dim=2) - probabilities
    return (values * th.minimum(probabilities, (alpha - mass_below).clamp(min=0))).sum(dim=2) / alpha


def _soft_policy(scores: th.Tensor, masks: th.Tensor | None) -> th.Tensor:
    """log pi, for pi = softmax(scores / T) over the allowed actions."""
    if masks is not None:
        scores = scores.masked_fill(~masks, -math.inf)
    return (scores / MUNCHAUSEN_TEMPERATURE).log_softmax(dim=1)


def munchausen_bonuses(scores: th.Tensor, masks: th.Tensor | None = None) -> th.Tensor:
    """``alpha * clip(T log pi(a|s), -1, 0)`` for each action (Vieillard et al. 2020). ``(B, A), (B, A) -> (B, A)``."""
    return MUNCHAUSEN_ALPHA * (MUNCHAUSEN_TEMPERATURE * _soft_policy(scores, masks)).clamp(-1, 0)


def munchausen_bonus(scores: th.Tensor, actions: th.Tensor, masks: th.Tensor | None = None) -> th.Tensor:
    """The bonus of the action that was taken. ``(B, A), (B,), (B, A) -> (B,)``."""
    check_shapes(scores=(scores, "BA"), actions=(actions, "B"))
    return munchausen_bonuses(scores, masks).gather(1, actions[:, None]).squeeze(1)


def soft_value(values: th.Tensor, scores: th.Tensor, masks: th.Tensor | None = None) -> th.Tensor:
    """``sum_a pi(a) * (values(a) - T log pi(a))``, per quantile. ``(B, A, K), (B, A), (B, A) -> (B, K)``."""
    check_shapes(values=(values, "BAK"), scores=(scores, "BA"))
    policy = _soft_policy(scores, masks).exp()
    entropy = -th.xlogy(policy, policy).sum(dim=1, keepdim=True)
    return (policy[:, :, None] * values).sum(dim=1) + MUNCHAUSEN_TEMPERATURE * entropy


def margin_loss(
    q_values: th.Tensor, expert_actions: th.Tensor, margin: float, masks: th.Tensor | None = None
) -> th.Tensor:
    """How far the expert's action is from leading by ``margin`` (Hester et al. 2018). ``(B, A), (B,) -> (B,)``."""
    check_shapes(q_values=(q_values, "BA"), expert_actions=(expert_actions, "B"))
    is_expert = th.zeros_like(q_values).scatter(1, expert_actions[:, None], 1.0).bool()
    rivals = q_values + margin * ~is_expert
    if masks is not None:
        rivals = rivals.masked_fill(~(masks | is_expert), -math.inf)
    return rivals.max(dim=1).values - q_values.gather(1, expert_actions[:, None]).squeeze(1)


def conservative_loss(q_values: th.Tensor, actions: th.Tensor, masks: th.Tensor | None = None) -> th.Tensor:
    """The allowed actions' soft maximum less the logged one's value (Kumar et al. 2020). ``(B, A), (B,) -> (B,)``."""
    check_shapes(q_values=(q_values, "BA"), actions=(actions, "B"))
    if masks is not None:
        q_values = q_values.masked_fill(~masks, -math.inf)
    return F.cross_entropy(q_values, actions, reduction="none")


def cloning_loss(actions: th.Tensor, expert_actions: th.Tensor) -> th.Tensor:
    """Squared error to the expert's action, averaged over its entries. ``(B, D), (B, D) -> (B,)``."""
    check_shapes(actions=(actions, "BD"), expert_actions=(expert_actions, "BD"))
    return (actions - expert_actions).square().mean(dim=1)


def quadratic_advantage(offsets: th.Tensor, entries: th.Tensor) -> th.Tensor:
    """NAF's ``-1/2 (a - mu)' L L' (a - mu)`` (Gu et al. 2016). ``(B, D), (B, E) -> (B,)``.

    ``offsets`` is ``a - mu``. ``entries`` holds the logarithm of L's diagonal and then, unless L is diagonal,
    the entries below it row by row.
    """
    check_shapes(offsets=(offsets, "BD"), entries=(entries, "BE"))
    size = offsets.shape[1]
    projected = offsets * entries[:, :size].clamp(-MAX_LOG_SCALE, MAX_LOG_SCALE).exp()
    if entries.shape[1] > size:
        rows, columns = th.tril_indices(size, size, -1, device=offsets.device)
        below = entries[:, size:].clamp(-MAX_SCALE, MAX_SCALE)
        projected = projected.index_add(1, columns, offsets[:, rows] * below)
    return -0.5 * projected.square().sum(dim=1)


def without_largest(values: th.Tensor, count: int) -> th.Tensor:
    """Each row, in any order, less its ``count`` largest entries. ``(B, K) -> (B, K - count)``."""
    check_shapes(values=(values, "BK"))
    return values.sort(dim=1).values[:, : values.shape[1] - count]


def clipped_surrogate(ratios: th.Tensor, advantages: th.Tensor, clip_range: th.Tensor) -> th.Tensor:
    """Compute PPO's objective (Schulman et al. 2017, eq. 7), which is to be maximised.

    It is ``min(ratio * advantage, clip(ratio, 1 - clip_range, 1 + clip_range) * advantage)``. Where the clipped term
    is the smaller one, there is no gradient.

    :param ratios: ``(B,)``: each action's probability under the new policy, over that under the old one.
    :param advantages: ``(B,)``.
    :param clip_range: A scalar, or ``(1,)``.
    """
    unclipped = advantages * ratios
    clipped = advantages * ratios.detach().maximum(1 - clip_range).minimum(1 + clip_range)
    return th.where(unclipped <= clipped, unclipped, clipped)
