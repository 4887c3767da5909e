"""A model's deterministic ``predict`` as one torch module, and that as an ONNX file."""

import json
import logging
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from functools import reduce
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy, BaseModel
from stable_baselines3.common.preprocessing import is_image_space
from torch import nn

from sb3_ext.datasets.tables.layout import Layout
from sb3_ext.envs import masking
from sb3_ext.envs.actions import BoxActions, actions_for, branch_sizes
from sb3_ext.memory.traces import DECAYS, KEY, Filter
from sb3_ext.normalization.statistics import normalization_of
from sb3_ext.policies.base import Network
from sb3_ext.policies.discrete import best_columns
from sb3_ext.saving.archive import Source, atomic_writer
from sb3_ext.utils import extras
from sb3_ext.utils.user_code import is_overridden

_CHOOSING = ("predict", "_predict", "get_distribution", "_get_action_dist_from_latent")


class _Predict(nn.Module):
    """The computation of an ONNX file.

    It takes a batch of raw observations, key by key, and any state and masks. It gives the actions, any Q-values, any
    next state, and ``valid``. A file cannot raise an error, so ``valid`` is false where ``predict`` would raise one.
    """

    def __init__(self, model: Any, memory: Filter | None):
        super().__init__()
        self.memory = memory
        space, self.actions = model.observation_space, actions_for(model.action_space)
        self.parts: dict[str | None, spaces.Space] = (
            dict(space.items()) if isinstance(space, spaces.Dict) else {None: space}
        )
        self.policy, self.head = deepcopy(getattr(model.policy, "_orig_mod", model.policy)).cpu(), None
        self.policy.set_training_mode(False)
        if not isinstance(self.policy, ActorCriticPolicy) and not isinstance(self.actions, BoxActions):
            self.network = self.policy.quantile_net if hasattr(self.policy, "quantile_net") else self.policy.q_net
            self.head = (self.network.options["head"] if isinstance(self.network, Network) else model.make_head()).cpu()
            scale = getattr(self.policy, "auto_scale", None)
            self.centre_and_unit: list[float] = [0.0, 1.0] if scale is None else scale.centre_and_unit()
        self.normalization = normalization_of(model).observation_state()
        uses_masks = getattr(model, "use_masking", False)
        self.observes_masks = uses_masks and masking.is_observed(space, model.action_space)
        self.takes_masks = uses_masks and not self.observes_masks

    def forward(self, *inputs: th.Tensor) -> tuple[th.Tensor, ...]:
        parts: Any = {}
        checks = []
        for (key, space), values in zip(self.parts.items(), inputs, strict=False):
            usable, is_valid = _checked(values, space)
            parts[key] = self._normalized(key, _as_stored(usable, space))
            checks.append(is_valid)
        valid = reduce(th.logical_and, checks)

        masks = inputs[-1] if self.takes_masks else None
        if self.observes_masks:
            masks = inputs[list(parts).index(masking.KEY)].flatten(1).float() > 0
        if self.memory is None:
            outputs, is_finite = self._choose(parts.get(None, parts), masks)
            return *outputs, valid & is_finite

        memory = self.memory
        watched = memory.watched.items() if isinstance(memory.watched, spaces.Dict) else [(None, memory.watched)]
        state, starts = inputs[len(parts) : len(parts) + 2]
        seen = th.cat([state[:, :0], *(_flat(space, parts[key]).to(state.dtype) for key, space in watched)], 1)
        traces = th.where(starts[:, None], 0, _traces(memory, state, seen))
        observations = th.cat([seen, traces], 1) if None in parts else {**parts, KEY: traces}
        outputs, is_finite = self._choose(observations, masks)
        next_state = th.cat([seen, traces, self._encoded(outputs[0]).to(state.dtype)], 1)
        valid = valid & is_finite & _in_all_entries(_is_finite(next_state))
        return *outputs, th.where(valid[:, None], next_state, state), valid

    def _encoded(self, actions: th.Tensor) -> th.Tensor:
        """Encode actions as the memory holds them: scaled to [-1, 1], or one-hot."""
        flat = _flat(self.actions.space, actions)
        if isinstance(self.actions, BoxActions):
            # Not a division by the range, which is 0 for an entry with low == high.
            return (flat - th.tensor(self.actions.centre)) * th.tensor(self.actions.inverse)
        if isinstance(self.actions.space, spaces.MultiBinary):
            return th.stack([1 - flat, flat], 2).flatten(1)
        return flat

    def _choose(self, observations: Any, masks: th.Tensor | None) -> tuple[list[th.Tensor], th.Tensor]:
        """Compute the actions and any Q-values, and whether the network's outputs were finite in each row.

        A finite observation can still overflow inside the network.
        """
        if self.head is not None:
            outputs = self.head.outputs(self.network, observations)
            scores, is_finite = _finite_or_zero(self.head.network_scores(self.network, observations, outputs))
            centre, unit = self.centre_and_unit
            q_values, has_values = _finite_or_zero(centre + unit * self.head.q_values(outputs))
            return [self._best(scores, masks), q_values], is_finite & has_values

        policy = self.policy
        if not isinstance(policy, ActorCriticPolicy):
            outputs, is_finite = _finite_or_zero(policy._predict(observations, deterministic=True))
            return [self._unsquashed(outputs)], is_finite

        # Not through its distribution, whose checks depend on the values.
        features = BaseModel.extract_features(policy, observations, policy.pi_features_extractor)
        outputs, is_finite = _finite_or_zero(policy.action_net(policy.mlp_extractor.forward_actor(features)))
        if isinstance(self.actions.space, spaces.MultiBinary):
            actions = (outputs > 0).long()
        elif not isinstance(self.actions.space, spaces.Box):
            actions = self._best(outputs, None)
        elif policy.squash_output:
            actions = self._unsquashed(outputs.tanh())
        else:
            actions = self._within_bounds(outputs)
        return [actions], is_finite

    def _normalized(self, key: str | None, values: th.Tensor) -> th.Tensor:
        state = self.normalization
        if state is None or (key is not None and key not in state["obs_rms"]):
            return values
        seen = state["obs_rms"] if key is None else state["obs_rms"][key]
        standard = (values.double() - th.tensor(seen.mean)) / th.tensor(np.sqrt(seen.var + state["epsilon"]))
        return standard.float().clamp(-state["clip_obs"], state["clip_obs"])

    def _best(self, scores: th.Tensor, masks: th.Tensor | None) -> th.Tensor:
        actions: Any = self.actions
        return best_columns(scores, actions, masks) + th.tensor(actions.start)

    def _unsquashed(self, outputs: th.Tensor) -> th.Tensor:
        actions: Any = self.actions
        return self._within_bounds(th.tensor(actions.centre).float() + outputs * th.tensor(actions.half_range).float())

    def _within_bounds(self, flat: th.Tensor) -> th.Tensor:
        space: Any = self.actions.space
        return flat.reshape(-1, *space.shape).clamp(th.tensor(space.low).float(), th.tensor(space.high).float())


def _checked(values: th.Tensor, space: spaces.Space) -> tuple[th.Tensor, th.Tensor]:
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
        return _finite_or_zero(values)
    else:
        return values, th.ones(values.shape[0], dtype=th.bool)
    indices = values.long()
    is_inside = (indices >= first) & (indices < first + count)
    return th.where(is_inside, indices, first), _in_all_entries(is_inside)


def _finite_or_zero(values: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
    """Replace NaN and infinite entries with 0, and tell which rows had none."""
    is_finite = _is_finite(values)
    return th.where(is_finite, values, 0), _in_all_entries(is_finite)


def _is_finite(values: th.Tensor) -> th.Tensor:
    """Compute ``th.isfinite`` with one comparison, which is false for NaN too."""
    return values.abs() < math.inf


def _in_all_entries(holds: th.Tensor) -> th.Tensor:
    """Tell for each row of a batch whether all its entries are true."""
    return holds.reshape(holds.shape[0], -1).all(dim=1)


def _flat(space: spaces.Space, values: th.Tensor) -> th.Tensor:
    """Discrete entries are one-hot."""
    values = values.reshape(values.shape[0], -1)
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return values
    sizes, values = branch_sizes(space), values.long() - th.tensor(np.ravel(space.start))
    return th.cat([values[:, [index]] == th.arange(size) for index, size in enumerate(sizes)], 1)


def _traces(memory: Filter, state: th.Tensor, seen: th.Tensor) -> th.Tensor:
    """``Filter.advanced``, in mid-episode."""
    latest = th.cat([seen - state[:, : memory.size], state[:, memory.traces.stop :]], 1)
    earlier = state[:, memory.traces].split(memory.width, 1)
    averages = (decay * old + (1 - decay) * latest for decay, old in zip(DECAYS, earlier[memory.steps :], strict=True))
    return th.cat([latest, *earlier[: memory.steps - 1], *averages], 1)


def _has_two_layouts(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box) and is_image_space(space) and space.shape[0] != space.shape[2]


def _as_stored(values: th.Tensor, space: spaces.Space) -> th.Tensor:
    """Images may have their channels last, as in ``predict``. A model does not know its environment's layout."""
    if not _has_two_layouts(space):
        return values
    (channels, *size), flat = space.shape or (), values.flatten(1)
    is_last = th.scalar_tensor(values.shape[3]) == channels
    return th.where(is_last, flat.reshape(-1, *size, channels).permute(0, 3, 1, 2), flat.reshape(-1, channels, *size))


def export(model: BaseAlgorithm, path: Source, layout: Layout | None, memory: Filter | None) -> None:
    extras.require("onnx", "Exporting to ONNX", "onnx", "onnxscript")
    from sb3_ext.export import onnx_format

    module, space = _Predict(model, memory), deepcopy(model.observation_space)
    parts: Any = dict(space.items()) if isinstance(space, spaces.Dict) else {"observation": space}
    outputs = ["action"]
    if module.head is not None:
        outputs.append("q_values")
    if memory is not None:
        outputs.append("next_state")
    outputs.append("valid")
    more = {} if memory is None else {"state": memory.blank(2), "episode_start": np.ones(2, bool)}
    if module.takes_masks:
        more["action_masks"] = np.ones((2, module.actions.n), bool)  # type: ignore[union-attr]
    for name in parts.keys() & {*outputs, *more}:
        raise ValueError(f"The observation's key {name!r} is the name of another value in the ONNX file: rename it")
    _refuse_own_choosing(model)
    probes = {name: np.stack([part.sample(), part.sample()]) for name, part in parts.items()} | more
    free = {name: range(1, 4) for name, part in parts.items() if _has_two_layouts(part)}
    batch = {0: th.export.Dim("batch")}
    with _quietly(), th.no_grad():
        program = th.onnx.export(
            module.eval(),
            tuple(map(th.from_numpy, probes.values())),
            output_names=outputs,
            dynamic_shapes=(tuple(batch | dict.fromkeys(free.get(name, ()), th.export.Dim.AUTO) for name in probes),),
            opset_version=18,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    columns = {} if layout is None else layout.as_data()
    metadata = {role: json.dumps(each, ensure_ascii=False) for role, each in columns.items() if each}
    with atomic_writer(path, ".onnx") as file:
        file.write(onnx_format.portable(program.model, list(probes), metadata).SerializeToString())


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter speaks of its own insides, and of packages that no model here needs."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)


def _refuse_own_choosing(model: BaseAlgorithm) -> None:
    """Such code may hold a safety rule for rare states, which no trial would show the file to lack."""
    holders: list[tuple[object, Sequence[str]]] = [
        (model, ["predict"]),
        *((module, _CHOOSING) for module in model.policy.modules()),
    ]
    holders.append((model.get_vec_normalize_env(), ["normalize_obs", "_normalize_obs"]))
    for holder, names in holders:
        for name in names:
            if holder is not None and is_overridden(holder, name):
                raise ValueError(
                    f"`{type(holder).__name__}.{name}` is code of your own, which an ONNX file would lack. Export the "
                    "model without it, and apply your rule to the file's actions."
                )
