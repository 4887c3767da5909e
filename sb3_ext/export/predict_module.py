"""A model's deterministic ``predict`` as one torch module, which an exporter can trace.

``predict`` does part of its work in NumPy: it checks and normalises observations, updates the memory traces, and
scales actions. All that is written again here in torch, without any branch on the values.

Shapes: ``B`` rows in the batch, ``A`` discrete actions.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BaseModel
from stable_baselines3.common.preprocessing import is_image_space
from torch import nn

from sb3_ext.envs import masking
from sb3_ext.envs.actions import Actions, BoxActions, MixedActions, branch_sizes
from sb3_ext.losses import munchausen_bonuses
from sb3_ext.memory.traces import DECAYS, KEY, Filter
from sb3_ext.normalization.statistics import normalization_of
from sb3_ext.policies.actor_critic import ScalesObservations, is_actor_critic, is_maskable
from sb3_ext.policies.base import Network
from sb3_ext.policies.discrete import best_columns
from sb3_ext.policies.mixed_distribution import MixedDistribution, marked_option
from sb3_ext.rules.q_learning import has_known_bonus
from sb3_ext.utils.network_copies import detached_copy
from sb3_ext.utils.type_aliases import Tensors

# The parts of an observation by key. Where the space is not a Dict, the only part has the key None.
Parts = dict[Any, th.Tensor]


class PredictModule(nn.Module):
    """The computation of an exported file, on a CPU copy of the model's policy.

    The inputs are, in order: a batch of raw observations, one tensor for each key; with ``memory``, the state and the
    episode starts; and the action masks, if ``takes_masks``. ``output_names`` lists the outputs.

    A file cannot raise an error, so the last output, ``valid``, is false for each row where ``predict`` would raise.

    :param actions: The converter for the model's actions.
    :param memory: What computes the memory traces, for a model with ``memory``.
    """

    def __init__(self, model: Any, actions: Actions, memory: Filter | None):
        super().__init__()
        self.memory = memory
        self.observed = _spaces_by_key(model.observation_space)
        self.actions: Any = actions
        self.normalization = normalization_of(model).observation_state()

        uncompiled = getattr(model.policy, "_orig_mod", model.policy)
        self.policy = detached_copy(uncompiled).cpu()
        self.policy.set_training_mode(False)

        self.head = None  # Only a Q-learning model has one.
        if not is_actor_critic(type(self.policy)) and not isinstance(self.actions, BoxActions):
            self.network = self.policy.quantile_net if hasattr(self.policy, "quantile_net") else self.policy.q_net
            head = self.network.options["head"] if isinstance(self.network, Network) else model.make_head()
            self.head = head.cpu()
            self.removes_bonus = has_known_bonus(model._trainer.settings)
            # With `auto_scale`, a Q-value in the environment's units is `centre + unit * output`.
            scale = getattr(self.policy, "auto_scale", None)
            self.centre_and_unit: list[float] = [0.0, 1.0] if scale is None else scale.returns.centre_and_unit()

        # The masks are either a key of the observation, or an input of their own.
        uses_masks = getattr(model, "use_masking", False)
        self.observes_masks = uses_masks and masking.is_observed(model.observation_space, model.action_space)
        self.takes_masks = uses_masks and not self.observes_masks

    def output_names(self) -> list[str]:
        """List the names of what ``forward`` returns, in order."""
        structure = self.actions.structure
        names = ["action"] if structure is None else [f"action/{key}" for key in structure.parts]
        if self.head is not None:
            names.append("q_values")
        if self.memory is not None:
            names.append("next_state")
        return [*names, "valid"]

    def forward(self, *inputs: th.Tensor) -> tuple[th.Tensor, ...]:
        """Compute the outputs for a batch. The class's docstring lists the inputs."""
        n_parts = len(self.observed)
        raw_parts = dict(zip(self.observed, inputs[:n_parts], strict=True))
        parts, valid = self._prepare(raw_parts)

        masks = None
        if self.takes_masks:
            masks = inputs[-1]
        elif self.observes_masks:
            masks = raw_parts[masking.KEY].flatten(1).float() > 0
        if masks is not None:
            for options in masks.split(self.actions.sizes, 1):  # Each choice needs an option that is allowed.
                valid = valid & ~_all_in_row(~options)

        if self.memory is not None:
            state = inputs[n_parts]
            episode_starts = inputs[n_parts + 1]
            return self._act_with_memory(self.memory, parts, masks, valid, state, episode_starts)
        observations = parts.get(None, parts)
        (actions, *q_values), is_finite = self._act(observations, masks)
        return *self._parts_of(actions), *q_values, valid & is_finite

    # ---- From raw observations to the networks' inputs

    def _prepare(self, raw_parts: Parts) -> tuple[Parts, th.Tensor]:
        """Return the parts as the networks take them, and whether each row ``(B,)`` was valid in all of them."""
        parts = {}
        validities = []
        for key, space in self.observed.items():
            usable, is_valid = _replace_invalid(raw_parts[key], space)
            parts[key] = self._normalize(key, _channels_first(usable, space))
            validities.append(is_valid)
        return parts, reduce(th.logical_and, validities)

    def _normalize(self, key: str | None, values: th.Tensor) -> th.Tensor:
        """Apply the model's statistics to one part, in float64 as ``VecNormalize`` does."""
        state = self.normalization
        if state is None or (key is not None and key not in state["obs_rms"]):
            return values
        moments = state["obs_rms"] if key is None else state["obs_rms"][key]
        centred = values.double() - th.tensor(moments.mean)
        standardised = centred / th.tensor(np.sqrt(moments.var + state["epsilon"]))
        return standardised.float().clamp(-state["clip_obs"], state["clip_obs"])

    # ---- Memory

    def _act_with_memory(
        self,
        memory: Filter,
        parts: Parts,
        masks: th.Tensor | None,
        valid: th.Tensor,
        state: th.Tensor,
        episode_starts: th.Tensor,
    ) -> tuple[th.Tensor, ...]:
        """Update the memory traces, act on them, and return all the outputs.

        A row of ``state`` holds the last observation, the traces, and the last action, in that order.
        """
        watched = _spaces_by_key(memory.watched)
        no_columns = state[:, :0]  # So that there is something to join even if no part is watched.
        columns = [_flatten(space, parts[key]).to(state.dtype) for key, space in watched.items()]
        current = th.cat([no_columns, *columns], 1)
        traces = th.where(episode_starts[:, None], 0, _next_traces(memory, state, current))

        observations = th.cat([current, traces], 1) if None in parts else {**parts, KEY: traces}
        (actions, *q_values), is_finite = self._act(observations, masks)

        next_state = th.cat([current, traces, self._encode_actions(actions).to(state.dtype)], 1)
        valid = valid & is_finite & _all_in_row(_is_finite(next_state))
        next_state = th.where(valid[:, None], next_state, state)  # An invalid row keeps its state.
        return *self._parts_of(actions), *q_values, next_state, valid

    def _encode_actions(self, actions: th.Tensor) -> th.Tensor:
        """Encode actions as the memory holds them: scaled to [-1, 1], or one-hot."""
        flat = _flatten(self.actions.space, actions)
        if isinstance(self.actions, MixedActions):
            flat = _mark_options(flat, self.actions.choice_spans)
        if isinstance(self.actions, BoxActions):
            # Not a division by the range, which is 0 for an entry with low == high.
            return (flat - th.tensor(self.actions.centre)) * th.tensor(self.actions.inverse)
        if isinstance(self.actions.space, spaces.MultiBinary):
            return th.stack([1 - flat, flat], 2).flatten(1)
        return flat

    # ---- Choosing the action

    def _parts_of(self, actions: th.Tensor) -> list[th.Tensor]:
        """Turn flat actions into one tensor for each part of a ``Dict`` or ``Tuple``. Any other action has one part."""
        structure = self.actions.structure
        if structure is None:
            return [actions]
        parts = list(structure.parts.values())
        if isinstance(self.actions, MixedActions):
            spans = zip(parts, self.actions.spans, strict=True)
            columns = [_entries_of_part(part, actions[:, span]) for part, span in spans]
        else:
            columns = list(actions.split(structure.sizes, 1))
        return [values.reshape(-1, *part.shape) for part, values in zip(parts, columns, strict=True)]

    def _act(self, observations: Tensors, masks: th.Tensor | None) -> tuple[list[th.Tensor], th.Tensor]:
        """Return the actions and any Q-values, and whether the network's outputs were finite in each row ``(B,)``.

        A finite observation can still overflow inside the network.
        """
        if self.head is not None:
            return self._act_on_q_values(self.head, observations, masks)
        if is_actor_critic(type(self.policy)):
            return self._act_as_actor_critic(observations, masks)
        squashed, is_finite = finite_or_zero(self.policy._predict(observations, deterministic=True))
        return [self._scale_to_bounds(squashed)], is_finite

    def _act_on_q_values(
        self, head: Any, observations: Tensors, masks: th.Tensor | None
    ) -> tuple[list[th.Tensor], th.Tensor]:
        """Do ``_act`` for Q-learning. The scores that decide may differ from the Q-values, as with a risk measure."""
        outputs = head.outputs(self.network, observations)
        scores, has_scores = finite_or_zero(head.network_scores(self.network, observations, outputs))
        values = head.q_values(outputs)
        if self.removes_bonus:
            values = values - munchausen_bonuses(scores)
        centre, unit = self.centre_and_unit
        q_values, has_q_values = finite_or_zero(centre + unit * values)
        return [self._best_actions(scores, masks), q_values], has_scores & has_q_values

    def _act_as_actor_critic(self, observations: Tensors, masks: th.Tensor | None) -> tuple[list[th.Tensor], th.Tensor]:
        """Do ``_act`` for SB3's ``ActorCriticPolicy``: take the mode of its distribution.

        The distribution itself is not built, because its checks branch on the values.
        """
        policy = self.policy
        # The policy's own method would also run the critic's extractor.
        base: Any = ScalesObservations if isinstance(policy, ScalesObservations) else BaseModel
        features = base.extract_features(policy, observations, policy.pi_features_extractor)
        latent = policy.mlp_extractor.forward_actor(features)
        outputs, is_finite = finite_or_zero(policy.action_net(latent))
        if isinstance(policy.action_dist, MixedDistribution):  # Clipping its logits to the bounds would make ties.
            outputs = _mark_options(outputs, policy.action_dist.choice_spans)
        # A maskable policy has two logits for each binary entry, and SB3's has one.
        if isinstance(self.actions.space, spaces.MultiBinary) and not is_maskable(type(policy)):
            actions = (outputs > 0).long()
        elif not isinstance(self.actions.space, spaces.Box):
            actions = self._best_actions(outputs, masks)
        elif policy.squash_output:
            has_tanh = getattr(policy.action_dist, "bijector", None) is not None  # Only gSDE squashes.
            actions = self._scale_to_bounds(outputs.tanh() if has_tanh else outputs)
        else:
            actions = self._clip_to_bounds(outputs)
        return [actions], is_finite

    def _best_actions(self, scores: th.Tensor, masks: th.Tensor | None) -> th.Tensor:
        """Return the allowed discrete actions with the highest scores ``(B, A)``, as the environment numbers them."""
        return best_columns(scores, self.actions, masks) + th.tensor(self.actions.start)

    def _scale_to_bounds(self, squashed: th.Tensor) -> th.Tensor:
        """Map flat continuous actions from [-1, 1] to the action space."""
        centre = th.tensor(self.actions.centre).float()
        half_range = th.tensor(self.actions.half_range).float()
        return self._clip_to_bounds(centre + squashed * half_range)

    def _clip_to_bounds(self, flat: th.Tensor) -> th.Tensor:
        """Give flat continuous actions the action space's shape, and clip them to its bounds."""
        space = self.actions.space
        return flat.reshape(-1, *space.shape).clamp(th.tensor(space.low).float(), th.tensor(space.high).float())


def _mark_options(flat: th.Tensor, choice_spans: Sequence[tuple[int, int]]) -> th.Tensor:
    """Give each choice's largest entry 1, and its others -1. The entries of amounts stay."""
    pieces = []
    previous_end = 0
    for start, end in choice_spans:
        pieces.append(flat[:, previous_end:start])
        pieces.append(marked_option(flat[:, start:end].argmax(dim=1), end - start))
        previous_end = end
    pieces.append(flat[:, previous_end:])
    return th.cat([piece for piece in pieces if piece.shape[1]], 1)


def _entries_of_part(part: spaces.Space, columns: th.Tensor) -> th.Tensor:
    """Read one part from its columns of flat actions, in which a choice has a column for each option."""
    if isinstance(part, spaces.Box):
        return columns
    chosen = [options.argmax(dim=1) for options in columns.split(branch_sizes(part), 1)]
    return th.stack(chosen, 1) + th.tensor(np.ravel(getattr(part, "start", 0))).long()


def _spaces_by_key(space: spaces.Space) -> dict[Any, spaces.Space]:
    """Return the parts of a Dict by key, or any other space under the key None."""
    return dict(space.items()) if isinstance(space, spaces.Dict) else {None: space}


def _replace_invalid(values: th.Tensor, space: spaces.Space) -> tuple[th.Tensor, th.Tensor]:
    """Replace the entries that ``predict`` would refuse, and tell which rows had none.

    Without the replacement, one index that is out of range could make the runtime fail for the whole batch.
    """
    if isinstance(space, spaces.Discrete):
        first = th.tensor(int(space.start))
        count = th.tensor(int(space.n))
    elif isinstance(space, spaces.MultiDiscrete):
        first = th.tensor(space.start).long()
        count = th.tensor(space.nvec).long()
    elif isinstance(space, spaces.MultiBinary):
        first = th.tensor(0)
        count = th.tensor(2)
    elif values.is_floating_point():
        return finite_or_zero(values)
    else:
        return values, th.ones(values.shape[0], dtype=th.bool)
    indices = values.long()
    is_inside = (indices >= first) & (indices < first + count)
    return th.where(is_inside, indices, first), _all_in_row(is_inside)


def finite_or_zero(values: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
    """Replace NaN and infinite entries with 0, and tell which rows had none."""
    is_finite = _is_finite(values)
    return th.where(is_finite, values, 0), _all_in_row(is_finite)


def _is_finite(values: th.Tensor) -> th.Tensor:
    """Compute ``th.isfinite`` with one comparison, which is false for NaN too."""
    return values.abs() < math.inf


def _all_in_row(flags: th.Tensor) -> th.Tensor:
    """Tell for each row of a batch whether all its entries are true. ``(B, ...) -> (B,)``."""
    return flags.reshape(flags.shape[0], -1).all(dim=1)


def _flatten(space: spaces.Space, values: th.Tensor) -> th.Tensor:
    """Flatten a batch from a space to two dimensions, with each discrete entry one-hot."""
    values = values.reshape(values.shape[0], -1)
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return values
    indices = values.long() - th.tensor(np.ravel(space.start))
    one_hots = [indices[:, [column]] == th.arange(size) for column, size in enumerate(branch_sizes(space))]
    return th.cat(one_hots, 1)


def _next_traces(memory: Filter, state: th.Tensor, current: th.Tensor) -> th.Tensor:
    """Compute the memory traces after one more step of an episode, as ``Filter`` does in NumPy.

    :param current: The new observations, flattened.
    """
    change = current - state[:, : memory.size]
    last_action = state[:, memory.traces.stop :]
    newest_step = th.cat([change, last_action], 1)

    # The traces are the latest steps, newest first, and then a running average of the steps for each decay.
    blocks = state[:, memory.traces].split(memory.width, 1)
    kept_steps = blocks[: memory.steps - 1]
    old_averages = blocks[memory.steps :]
    averages = [decay * old + (1 - decay) * newest_step for decay, old in zip(DECAYS, old_averages, strict=True)]
    return th.cat([newest_step, *kept_steps, *averages], 1)


def has_two_layouts(space: spaces.Space) -> bool:
    """Whether a space holds images for which the shape tells channels first from channels last."""
    return isinstance(space, spaces.Box) and is_image_space(space) and space.shape[0] != space.shape[2]


def _channels_first(values: th.Tensor, space: spaces.Space) -> th.Tensor:
    """Move the channels of images ``(B, H, W, C)`` to the front. Leave any other batch as it is.

    ``predict`` takes both layouts, and a model does not know that of its environment. A graph cannot branch on a
    shape, so both readings of the numbers are computed, and one is selected.
    """
    if not has_two_layouts(space):
        return values
    channels, height, width = space.shape or ()
    flat = values.flatten(1)
    has_channels_last = th.scalar_tensor(values.shape[3]) == channels
    if_last = flat.reshape(-1, height, width, channels).permute(0, 3, 1, 2)
    if_first = flat.reshape(-1, channels, height, width)
    return th.where(has_channels_last, if_last, if_first)
