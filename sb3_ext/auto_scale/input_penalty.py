"""The ``input_penalty`` option: a group lasso on the networks' first layer, for inputs that may be useless.

Standardising makes a useless input as large as a useful one, and the networks then fit its noise. There are two steps:

1. Now and then, *screen* the replay buffer for *suspects*: inputs that show no link to the actions, the rewards or the
   dynamics, alone or in pairs, and memory traces that predict nothing.
2. Every few updates, shrink each suspect's column of the first layer towards 0.

Adam moves a weight by the learning rate times its gradient over that gradient's noise in a batch. So shrinking by the
rate times ``sqrt(batch size / stored transitions)`` keeps a column at 0, unless its gradient over the whole buffer is
more than its standard error. That would also suppress an input whose use shows only late, as in Acrobot. This is why
only suspects are shrunk.
"""

import math
from collections.abc import Sequence
from itertools import islice, product
from typing import NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor
from torch import nn

from sb3_ext.envs.actions import action_vectors, actions_for, observation_vectors
from sb3_ext.memory.traces import KEY, Filter
from sb3_ext.policies.layers import NoisyLinear
from sb3_ext.policies.observation_scale import is_measurement
from sb3_ext.replay.buffer import ReplayBuffer
from sb3_ext.rules.base import Trained
from sb3_ext.settings import Settings
from sb3_ext.utils.regression import standardised
from sb3_ext.utils.stateful import Stateful
from sb3_ext.utils.type_aliases import State
from sb3_ext.utils.user_code import is_overridden

# Where no reason is given for a value below, it was found by trial.

# To save time, the columns are shrunk once in this many updates, by as many times the amount.
_SHRINK_EVERY = 16
# At `input_penalty=1`, a column stays at 0 unless its gradient is more than this many standard errors.
_STANDARD_ERRORS = 1.5
# The buffer is screened again when it has grown by this factor,
_SCREEN_GROWTH = 1.5
# or when it is full, once in this many updates.
_SCREEN_EVERY_WHEN_FULL = 4000 * _SHRINK_EVERY
# Screening samples about this many transitions, which bounds its time.
_SAMPLE_ROWS = 4096
# Its regressions need this many transitions for each input. With fewer, only the memory traces are suspects.
_MIN_ROWS_PER_INPUT = 4
# An effect counts if it is this many standard errors from 0. The bar is high because many pairs are tested.
_SIGNIFICANCE = 5.0
# A reading this many standard deviations from the mean is a rare event, or a wild reading that hides all the others.
_OUTLIER_DEVIATIONS = 10.0
# The test of pairs asks whether this many stretches of the run agree. Its statistic is at most the root of this.
_STRETCHES = 64
# That test makes at most about this many multiplications, which bounds its time where there are hundreds of inputs.
_MAX_PAIR_PRODUCTS = 10**10
# A memory trace is useful if its partial correlation with some change in the observation is above this.
_MIN_CORRELATION = 0.6
# Eigenvalues below this share of the largest count as 0 when inverting, since inputs may be constant or redundant.
_RANK_TOLERANCE = 1e-9
# The reasoning above holds only for these optimisers, which divide the gradient by its running size.
_ADAPTIVE_OPTIMIZERS = (th.optim.Adam, th.optim.AdamW, th.optim.RMSprop)
# The first of these attributes that a network has is the MLP that takes its features.
_MLP_NAMES = ("torso", "latent_pi", "mu", "q_net", "quantile_net")


class InputPenalty(Stateful):
    """Keeps the list of suspects, and shrinks their weights after updates."""

    state_names = ("suspects", "next_screen")

    def __init__(self, settings: Settings):
        self.settings = settings
        self.suspects = np.zeros(0, bool)  # A flag for each entry of the flattened input.
        self.next_screen = 0.0  # The number of stored transitions at which to screen again.

    def get_state(self) -> State:
        """Return the state, or nothing before the first screening."""
        return super().get_state() if self.next_screen else {}

    def after_update(
        self, n_updates: int, networks: Sequence[Trained], buffer: buffers.ReplayBuffer, memory: Filter | None
    ) -> None:
        """Screen the buffer and shrink the suspects' weights in ``networks``, each if it is due."""
        if n_updates % _SHRINK_EVERY or not self.settings.input_penalty or not isinstance(buffer, ReplayBuffer):
            return
        sources = [source for source in (buffer, buffer.demonstrations) if source is not None and source.size()]
        n_stored = sum(source.size() * source.n_envs for source in sources)
        if n_stored >= self.next_screen or (buffer.full and n_updates % _SCREEN_EVERY_WHEN_FULL == 0):
            self.suspects = _find_suspects(sources, n_stored, memory)
            self.next_screen = _SCREEN_GROWTH * n_stored
        if not self.suspects.any():
            return

        # A run may resume without its buffer, while the networks still know what the old one held.
        n_learnt_from = max(n_stored, self.next_screen / _SCREEN_GROWTH)
        strength = self.settings.input_penalty * _STANDARD_ERRORS * math.sqrt(self.settings.batch_size / n_learnt_from)
        for trained in networks:
            if not isinstance(trained.optimizer, _ADAPTIVE_OPTIMIZERS):
                continue
            # The last network gives values. Any other is an actor, which may be stepped less often.
            updates_per_step = 1 if trained is networks[-1] else self.settings.policy_delay
            n_steps = _SHRINK_EVERY / updates_per_step
            learning_rate = float(trained.optimizer.param_groups[0]["lr"])
            for layer in _first_layers(trained.online):
                self._shrink(layer, strength * n_steps * learning_rate)

    @th.no_grad()
    def _shrink(self, layer: nn.Linear, amount: float) -> None:
        """Lower the root mean square of each suspect's column by ``amount``, but not below 0."""
        weights = [layer.weight]
        if isinstance(layer, NoisyLinear):
            weights.append(layer.weight_sigma)
        for weight in weights:
            columns = weight[:, : len(self.suspects)]  # A critic has further columns, for the action.
            norm_reductions = th.as_tensor(self.suspects * (amount * math.sqrt(len(weight)))).to(weight)
            norms = columns.norm(dim=0).clamp(min=1e-12)
            columns *= (1 - norm_reductions / norms).clamp(min=0)


def _first_layers(network: nn.Module) -> list[nn.Linear]:
    """List the trainable layers whose first columns are known to take the observation's entries."""
    extractor = getattr(network, "features_extractor", None)
    if is_overridden(network, "forward") or type(extractor) not in (FlattenExtractor, CombinedExtractor):
        return []
    mlps = getattr(network, "q_networks", None)  # One for each critic.
    if not mlps:
        mlps = [getattr(network, name) for name in _MLP_NAMES if hasattr(network, name)][:1]
    layers = []
    for mlp in mlps:
        first = next((module for module in mlp if isinstance(module, nn.Linear)), None)
        if first is not None and first.weight.requires_grad:
            layers.append(first)
    return layers


# ---- Screening


class _Sample(NamedTuple):
    """Transitions in the order in which they are stored, with a row for each in every array."""

    traces: np.ndarray  # The memory traces.
    states: np.ndarray  # The other entries of the flattened observation.
    changes: np.ndarray  # What the transition added to `states`.
    actions: np.ndarray
    outcomes: np.ndarray  # The reward, and whether the episode terminated.


def _find_suspects(sources: list[ReplayBuffer], n_stored: int, memory: Filter | None) -> np.ndarray:
    """Return a flag for each entry of the flattened input; or no flags, if that is not what the first layer gets."""
    space = sources[0].observation_space
    parts = dict(space.items()) if isinstance(space, spaces.Dict) else {"": space}
    if any(len(part.shape or ()) > 2 for part in parts.values()):
        return np.zeros(0, bool)
    sizes = [spaces.flatdim(part) for part in parts.values()]

    # Memory traces have a key of their own in a Dict, and otherwise follow the observation's entries.
    is_trace = np.repeat([memory is not None and key == KEY for key in parts], sizes)
    if memory is not None and KEY not in parts:
        is_trace[memory.traces] = True

    n_rows = min(n_stored, _SAMPLE_ROWS)
    action_size = spaces.flatdim(actions_for(sources[0].action_space).space)
    n_inputs = np.count_nonzero(~is_trace) + action_size + 1
    if n_rows < _MIN_ROWS_PER_INPUT * n_inputs:
        return is_trace
    traces, states, changes, actions, outcomes = _sample(sources, n_rows / n_stored, is_trace)
    is_linked = linked_entries(states, changes, actions, outcomes)

    # Suspect only measurements that vary. A category, a flag or an outlier may matter in one state out of thousands,
    # which no regression would show. A constant may yet begin to vary.
    is_measured = np.repeat([is_measurement(part) for part in parts.values()], sizes)[~is_trace]
    varies = np.ptp(states, axis=0) > 0
    is_flag = np.isin(states, (0, 1)).all(axis=0)
    has_outliers = abs(standardised(states)).max(axis=0) > _OUTLIER_DEVIATIONS
    suspects = np.zeros_like(is_trace)
    suspects[~is_trace] = is_measured & varies & ~is_flag & ~has_outliers & ~is_linked
    suspects[is_trace] = ~predictive_features(traces, np.hstack([states, actions]), changes[:, is_linked])
    return suspects


def _sample(sources: list[ReplayBuffer], share: float, is_trace: np.ndarray) -> _Sample:
    """Sample this share of each buffer's transitions, with a generator that leaves the run's own untouched."""
    space = sources[0].observation_space
    action_kind = actions_for(sources[0].action_space)
    rng = np.random.default_rng(0)
    samples = []
    for source in sources:
        batch = source._sample_without_replacement(share, rng)
        before = observation_vectors(space, batch.observations).astype(float)
        after = observation_vectors(space, batch.next_observations).astype(float)
        stored_actions = source.actions.reshape(-1, source.action_dim)[batch.indices]
        shuffled = _Sample(
            traces=before[:, is_trace],
            states=before[:, ~is_trace],
            changes=(after - before)[:, ~is_trace],
            actions=action_vectors(action_kind, stored_actions),
            outcomes=np.stack([batch.rewards, batch.discounts == 0], axis=1),
        )
        steps, envs = np.divmod(np.asarray(batch.indices), source.n_envs)
        order = np.lexsort((steps, envs))
        samples.append([array[order] for array in shuffled])
    return _Sample(*(np.vstack(arrays) for arrays in zip(*samples, strict=True)))


def linked_entries(states: np.ndarray, changes: np.ndarray, actions: np.ndarray, outcomes: np.ndarray) -> np.ndarray:
    """Return which entries of the state a chain of effects, in either direction, joins to the actions or outcomes.

    ``(N, S), (N, S), (N, D), (N, 2) -> (S,)``, where ``changes`` is the next state less the state. The rows are in
    the order of time.
    """
    size = states.shape[1]
    affects, residuals = _significant_effects(np.hstack([states, actions]), np.hstack([changes, outcomes]))
    is_moved_by_action = affects[size:, :size].any(axis=0)
    affects_outcome = affects[:size, size:].any(axis=1)
    are_neighbours = affects[:size, :size] | affects[:size, :size].T
    is_linked = _with_all_neighbours(np.asarray(is_moved_by_action | affects_outcome), are_neighbours)

    # Two entries may matter only together. Were both their columns 0, neither would have a gradient to grow back by.
    unexplained = np.hstack([residuals[:, size:], residuals[:, :size][:, is_linked]])
    is_linked = is_linked | _matter_in_pairs(states, ~is_linked, actions, unexplained)
    return _with_all_neighbours(is_linked, are_neighbours)


def _with_all_neighbours(is_linked: np.ndarray, are_neighbours: np.ndarray) -> np.ndarray:
    """Spread the flags ``(S,)`` along the effects between entries ``(S, S)``, until nothing new is reached."""
    while True:
        newly_reached = are_neighbours[is_linked].any(axis=0) & ~is_linked
        if not newly_reached.any():
            return is_linked
        is_linked = is_linked | newly_reached


def _matter_in_pairs(states: np.ndarray, is_tested: np.ndarray, actions: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return which tested entries, times some other entry, affect a target or change what an action does to one.

    ``(N, S), (S,), (N, D), (N, T) -> (S,)``. The rows are in the order of time. The most important targets come first.

    Entries that drift slowly would correlate with a target by chance, and there are very many pairs. So the covariance
    is measured in each stretch of the run, and counts only if the stretches agree.
    """
    matters = np.zeros_like(is_tested)
    n_rows = len(states) // _STRETCHES * _STRETCHES
    if n_rows == 0 or not is_tested.any():
        return matters
    states = standardised(states[:n_rows])
    actions = standardised(actions[:n_rows])
    # A useless entry that the policy follows would seem to have the action's effects, so that part of it is removed.
    tested = states[:, is_tested]
    tested = tested - actions @ np.linalg.lstsq(actions, tested, rcond=math.sqrt(_RANK_TOLERANCE))[0]
    tested_by_stretch = _by_stretch(tested)
    partners_by_stretch = _by_stretch(states)
    is_pair = ~np.eye(len(is_tested), dtype=bool)[is_tested]

    factors = [np.ones(n_rows), *actions.T]
    max_tests = max(_MAX_PAIR_PRODUCTS // (n_rows * is_pair.size), 1)
    for target, factor in islice(product(targets[:n_rows].T, factors), max_tests):
        weights = target * factor
        weighted = tested_by_stretch * _by_stretch(weights - weights.mean())
        covariances = weighted.transpose(0, 2, 1) @ partners_by_stretch  # (stretches, tested, S), summed over rows.
        # With the floor, rounding is no effect where a target is exactly linear.
        variances = np.maximum(np.square(covariances).sum(axis=0), 1e-6 * n_rows)
        is_significant = np.square(covariances.sum(axis=0)) > _SIGNIFICANCE**2 * variances
        matters[is_tested] |= (is_significant & is_pair).any(axis=1)
    return matters


def _by_stretch(rows: np.ndarray) -> np.ndarray:
    """Split rows into equal stretches, in float32 for speed. ``(N, ...) -> (stretches, N / stretches, columns)``."""
    return rows.astype(np.float32).reshape(_STRETCHES, len(rows) // _STRETCHES, -1)


def _significant_effects(causes: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Test by linear regression which causes affect which targets, and return the standardised targets' residuals too.

    ``(N, C), (N, T) -> (C, T), (N, T)``.

    An effect is that of a cause's value or its size, on a target's mean or its spread. Once a column of weights is 0,
    its gradient would show only the effect of a value on a mean.
    """
    causes = standardised(causes)
    targets = standardised(targets)
    inputs = np.hstack([causes, standardised(abs(causes))])
    inverse = np.linalg.pinv(inputs.T @ inputs, _RANK_TOLERANCE, hermitian=True)
    degrees_of_freedom = len(inputs) - len(inverse)

    def regress(outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return which causes have a significant coefficient ``(C, T)``, and the residuals ``(N, T)``."""
        coefficients = inverse @ (inputs.T @ outputs)
        residuals = outputs - inputs @ coefficients
        # With these two floors, rounding is no effect where a target is exactly linear, or an input constant.
        residual_variances = np.maximum(np.square(residuals).sum(axis=0) / degrees_of_freedom, 1e-6)
        coefficient_variances = np.outer(inverse.diagonal().clip(1e-9), residual_variances)
        is_significant = np.square(coefficients) > _SIGNIFICANCE**2 * coefficient_variances
        by_value, by_size = np.vsplit(is_significant, 2)
        return by_value | by_size, residuals

    affects_mean, residuals = regress(targets)
    affects_spread, _ = regress(abs(residuals) - abs(residuals).mean(axis=0))
    return affects_mean | affects_spread, residuals


def predictive_features(traces: np.ndarray, known: np.ndarray, changes: np.ndarray) -> np.ndarray:
    """Return which memory traces predict a part of some change that the ``known`` values leave unexplained.

    For example, where a speed is hidden, the last change in position predicts the next one.
    ``(N, M), (N, K), (N, S) -> (M,)``.
    """
    # Remove from the traces and the changes whatever is linear in the known values.
    inputs = standardised(known)
    outputs = standardised(np.hstack([traces, changes]))
    inverse = np.linalg.pinv(inputs.T @ inputs, _RANK_TOLERANCE, hermitian=True)
    residuals = outputs - inputs @ (inverse @ (inputs.T @ outputs))

    # Correlate what is left. The floor keeps a column that is almost fully explained from being magnified.
    norms = np.linalg.norm(residuals, axis=0).clip(1e-2 * len(residuals) ** 0.5)
    trace_residuals, change_residuals = np.hsplit(residuals / norms, [traces.shape[1]])
    correlations = trace_residuals.T @ change_residuals
    return abs(correlations).max(axis=1, initial=0) > _MIN_CORRELATION
