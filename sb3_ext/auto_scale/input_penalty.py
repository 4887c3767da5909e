"""``input_penalty``: a group lasso on the first layer, for the inputs that may be useless."""

import math
from collections.abc import Sequence

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor
from torch import nn

from sb3_ext.envs.actions import actions_for, encoded, flat
from sb3_ext.memory.traces import KEY, Filter
from sb3_ext.policies.layers import NoisyLinear
from sb3_ext.policies.scale import is_measurement
from sb3_ext.replay.buffer import ReplayBuffer
from sb3_ext.rules.base import Trained
from sb3_ext.settings import Settings
from sb3_ext.utils.regression import standardised
from sb3_ext.utils.stateful import Stateful
from sb3_ext.utils.type_aliases import State
from sb3_ext.utils.user_code import is_overridden

_EVERY, _STANDARD_ERRORS = 16, 1.5
_SCREEN_GROWTH, _SAMPLE_ROWS, _ROWS_PER_ENTRY, _SIGNIFICANT = 1.5, 4096, 4, 5.0
_CORRELATED, _SCREEN_WHEN_FULL = 0.6, 4000 * _EVERY
_ADAPTIVE = (th.optim.Adam, th.optim.AdamW, th.optim.RMSprop)
_MLPS = ("torso", "latent_pi", "mu", "q_net", "quantile_net")  # A network's first is the first of these that it has.


def linked(states: np.ndarray, changes: np.ndarray, actions: np.ndarray, outcomes: np.ndarray) -> np.ndarray:
    """Which entries a chain of effects, in either direction, joins to the actions or the outcomes.

    An effect is that of a value or its size, on a target or its spread. Once a column is 0, the gradient would show
    only those of the first kind.
    """
    values, targets = standardised(np.hstack([states, actions])), standardised(np.hstack([changes, outcomes]))
    inputs, size = np.hstack([values, standardised(abs(values))]), states.shape[1]
    inverse = np.linalg.pinv(inputs.T @ inputs, 1e-9, hermitian=True)
    acts_on = np.zeros((values.shape[1], targets.shape[1]), bool)
    for _ in range(2):
        errors = targets - inputs @ (effects := inverse @ (inputs.T @ targets))
        # With the floors, rounding is no effect where a target is exactly linear, or an input constant.
        variances = np.maximum(np.square(errors).sum(axis=0) / (len(inputs) - len(inverse)), 1e-6)
        is_significant = np.square(effects) > _SIGNIFICANT**2 * np.outer(inverse.diagonal().clip(1e-9), variances)
        acts_on |= is_significant.reshape(2, *acts_on.shape).any(axis=0)
        targets = abs(errors) - abs(errors).mean(axis=0)
    is_linked = np.asarray(acts_on[size:, :size].any(axis=0) | acts_on[:size, size:].any(axis=1))
    links = acts_on[:size, :size] | acts_on[:size, :size].T
    while (found := links[is_linked].any(axis=0) & ~is_linked).any():
        is_linked |= found
    return is_linked


def foretelling(traces: np.ndarray, known: np.ndarray, changes: np.ndarray) -> np.ndarray:
    """Which traces tell much of a change that what is known leaves open, as the last one does for a hidden speed."""
    inputs, both = standardised(known), standardised(np.hstack([traces, changes]))
    rest = both - inputs @ (np.linalg.pinv(inputs.T @ inputs, 1e-9, hermitian=True) @ (inputs.T @ both))
    news, open_changes = np.hsplit(rest / np.linalg.norm(rest, axis=0).clip(1e-2 * len(rest) ** 0.5), [traces.shape[1]])
    return abs(news.T @ open_changes).max(axis=1, initial=0) > _CORRELATED


def _first_layers(network: nn.Module) -> list[nn.Linear]:
    """Those whose first columns are known to take the observation's entries."""
    extractor = getattr(network, "features_extractor", None)
    if is_overridden(network, "forward") or type(extractor) not in (FlattenExtractor, CombinedExtractor):
        return []
    mlps = getattr(network, "q_networks", None) or [getattr(network, n) for n in _MLPS if hasattr(network, n)][:1]
    layers = (next((each for each in mlp if isinstance(each, nn.Linear)), None) for mlp in mlps)
    return [layer for layer in layers if layer is not None and layer.weight.requires_grad]


class InputPenalty(Stateful):
    """Adam moves a weight by the learning rate times its gradient over that gradient's noise in a batch.

    So shrinking by the rate times ``sqrt(batch / stored)`` holds a column at 0, unless its gradient over the whole
    buffer is more than its standard error. That would also hold back an entry whose use shows only late, as in
    Acrobot. So an entry is spared as soon as it is seen to take part in the dynamics.
    """

    state_names = ("suspects", "next_screen")

    def __init__(self, settings: Settings):
        self.settings, self.suspects, self.next_screen = settings, np.zeros(0, bool), 0.0

    def get_state(self) -> State:
        return super().get_state() if self.next_screen else {}

    def after_update(
        self, n_updates: int, networks: Sequence[Trained], buffer: buffers.ReplayBuffer, memory: Filter | None
    ) -> None:
        if n_updates % _EVERY or not self.settings.input_penalty or not isinstance(buffer, ReplayBuffer):
            return
        sources = [each for each in (buffer, buffer.demonstrations) if each is not None and each.size()]
        stored = sum(each.size() * each.n_envs for each in sources)
        if stored >= self.next_screen or (buffer.full and n_updates % _SCREEN_WHEN_FULL == 0):
            self.next_screen, self.suspects = _SCREEN_GROWTH * stored, _suspects(sources, stored, memory)
        if not self.suspects.any():
            return
        known = max(stored, self.next_screen / _SCREEN_GROWTH)  # A run may go on without its buffer.
        strength = self.settings.input_penalty * _STANDARD_ERRORS * math.sqrt(self.settings.batch_size / known)
        for trained in networks:
            n_steps = _EVERY / (1 if trained is networks[-1] else self.settings.policy_delay)
            for layer in _first_layers(trained.online) if isinstance(trained.optimizer, _ADAPTIVE) else ():
                self._shrink(layer, strength * n_steps * float(trained.optimizer.param_groups[0]["lr"]))

    @th.no_grad()
    def _shrink(self, layer: nn.Linear, step: float) -> None:
        """By ``step`` for each weight, in the mean square."""
        for weight in (layer.weight, layer.weight_sigma) if isinstance(layer, NoisyLinear) else (layer.weight,):
            columns = weight[:, : len(self.suspects)]
            steps = th.as_tensor(self.suspects * (step * math.sqrt(len(weight)))).to(weight)
            columns *= (1 - steps / columns.norm(dim=0).clamp(min=1e-12)).clamp(min=0)


def _suspects(sources: list[ReplayBuffer], stored: int, memory: Filter | None) -> np.ndarray:
    """A flag for each entry of the flattened input; or none, if that is not what the first layer gets."""
    space, rng = sources[0].observation_space, np.random.default_rng(0)
    parts = dict(space.items()) if isinstance(space, spaces.Dict) else {"": space}
    if any(len(part.shape or ()) > 2 for part in parts.values()):
        return np.zeros(0, bool)
    sizes = [spaces.flatdim(part) for part in parts.values()]
    is_trace = np.repeat([memory is not None and key == KEY for key in parts], sizes)
    if memory is not None and KEY not in parts:
        is_trace[memory.traces] = True
    kind, n_rows = actions_for(sources[0].action_space), min(stored, _SAMPLE_ROWS)
    if n_rows < _ROWS_PER_ENTRY * (np.count_nonzero(~is_trace) + spaces.flatdim(kind.space) + 1):
        return is_trace
    columns = []
    for each in sources:
        batch = each._distinct(n_rows / stored, rng)
        before, after = (flat(space, seen).astype(float) for seen in (batch.observations, batch.next_observations))
        taken = encoded(kind, each.actions.reshape(-1, each.action_dim)[batch.indices])
        outcomes = np.stack([batch.rewards, batch.discounts == 0], axis=1)
        columns.append((before[:, is_trace], before[:, ~is_trace], (after - before)[:, ~is_trace], taken, outcomes))
    traces, states, changes, actions, outcomes = (np.vstack(both) for both in zip(*columns, strict=True))
    is_linked, suspects = linked(states, changes, actions, outcomes), is_trace.copy()
    # A category or a flag may matter in one state out of thousands, and a constant may yet begin to vary.
    is_measured = np.repeat([*map(is_measurement, parts.values())], sizes)[~is_trace] & (np.ptp(states, axis=0) > 0)
    suspects[~is_trace] = is_measured & ~np.isin(states, (0, 1)).all(axis=0) & ~is_linked
    suspects[is_trace] = ~foretelling(traces, np.hstack([states, actions]), changes[:, is_linked])
    return suspects
