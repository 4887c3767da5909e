"""A model's deterministic ``predict`` as one torch module, and that as an ONNX file."""

import json
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy, BaseModel
from stable_baselines3.common.preprocessing import is_image_space
from torch import nn

from sb3_ext import _extras
from sb3_ext._spaces import BoxActions, actions_for, branch_sizes
from sb3_ext._user_code import is_overridden
from sb3_ext.exploration import masking
from sb3_ext.exploration.memory import DECAYS, KEY, Filter
from sb3_ext.normalization.statistics import normalization_of
from sb3_ext.policies.base import Network
from sb3_ext.policies.discrete import best_columns
from sb3_ext.saving.archive import Source, atomic_writer
from sb3_ext.tables.layout import Layout

_CHOOSING = ("predict", "_predict", "get_distribution", "_get_action_dist_from_latent")


class _Predict(nn.Module):
    """Takes a batch of raw observations, key by key, any state and masks. Gives actions, any Q-values and state."""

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
        parts: Any = {
            key: self._normalized(key, _as_stored(values, space))
            for (key, space), values in zip(self.parts.items(), inputs, strict=False)
        }
        observations, masks = parts.get(None, parts), inputs[-1] if self.takes_masks else None
        if self.observes_masks:
            masks = inputs[list(parts).index(masking.KEY)].flatten(1).float() > 0
        if (memory := self.memory) is None:
            return self._choose(observations, masks)
        watched = memory.watched.items() if isinstance(memory.watched, spaces.Dict) else [(None, memory.watched)]
        state, starts = inputs[len(parts) : len(parts) + 2]
        seen = th.cat([state[:, :0], *(_flat(space, parts[key]).to(state.dtype) for key, space in watched)], 1)
        traces = th.where(starts[:, None], 0, _traces(memory, state, seen))
        outputs = self._choose(th.cat([seen, traces], 1) if None in parts else {**parts, KEY: traces}, masks)
        taken = _flat(space := self.actions.space, outputs[0])
        if isinstance(actions := self.actions, BoxActions):
            taken = (taken - th.tensor(actions.centre)) / th.tensor(actions.half_range)
        elif isinstance(space, spaces.MultiBinary):
            taken = th.stack([1 - taken, taken], 2).flatten(1)
        return *outputs, th.cat([seen, traces, taken.to(state.dtype)], 1)

    def _choose(self, observations: Any, masks: th.Tensor | None) -> tuple[th.Tensor, ...]:
        if self.head is not None:
            outputs = self.head.outputs(self.network, observations)
            scores = self.head.network_scores(self.network, observations, outputs)
            centre, unit = self.centre_and_unit
            return self._best(scores, masks), centre + unit * self.head.q_values(outputs)
        if not isinstance(policy := self.policy, ActorCriticPolicy):
            return (self._unsquashed(policy._predict(observations, deterministic=True)),)
        # Not through its distribution, whose checks depend on the values.
        features = BaseModel.extract_features(policy, observations, policy.pi_features_extractor)
        outputs, space = policy.action_net(policy.mlp_extractor.forward_actor(features)), self.actions.space
        if isinstance(space, spaces.Box):
            return (self._unsquashed(outputs.tanh()) if policy.squash_output else self._within_bounds(outputs),)
        return ((outputs > 0).long() if isinstance(space, spaces.MultiBinary) else self._best(outputs, None),)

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
    _extras.require("onnx", "Exporting to ONNX", "onnx", "onnxscript")
    from sb3_ext.algorithms import onnx_format

    module, space = _Predict(model, memory), deepcopy(model.observation_space)
    parts: Any = dict(space.items()) if isinstance(space, spaces.Dict) else {"observation": space}
    outputs = ["action", "q_values"][: 1 + (module.head is not None)] + ["next_state"] * (memory is not None)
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
