"""A model's deterministic ``predict`` as one torch module, and that as an ONNX file."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy, BaseModel
from stable_baselines3.common.preprocessing import is_image_space
from torch import nn

from sb3_ext._spaces import BoxActions, actions_for
from sb3_ext.algorithms.inspection import observation_statistics
from sb3_ext.policies.discrete import best_columns
from sb3_ext.saving.archive import Source, atomic_writer
from sb3_ext.training.behaviour import is_users

_CHOOSING = ("predict", "_predict", "get_distribution", "_get_action_dist_from_latent")


class _Predict(nn.Module):
    """Takes a batch of raw observations, key by key, and then any masks. Gives the actions, and any Q-values."""

    def __init__(self, model: Any):
        super().__init__()
        space, self.actions = model.observation_space, actions_for(model.action_space)
        self.keys = list(space.keys()) if isinstance(space, spaces.Dict) else [None]
        self.policy, self.head = deepcopy(getattr(model.policy, "_orig_mod", model.policy)).cpu(), None
        self.policy.set_training_mode(False)
        if not isinstance(self.policy, ActorCriticPolicy) and not isinstance(self.actions, BoxActions):
            self.head = deepcopy(model._parts.backend.head).cpu()
            self.network = self.policy.get_submodule(next(iter(model._network_names)))
            scale = model._parts.scaling.scale
            self.centre_and_unit: list[float] = [0.0, 1.0] if scale is None else scale.centre_and_unit()
        self.normalization = observation_statistics(model)

    def forward(self, *inputs: th.Tensor) -> tuple[th.Tensor, ...]:
        parts: Any = {key: self._normalized(key, values) for key, values in zip(self.keys, inputs, strict=False)}
        observations, masks = parts.get(None, parts), inputs[-1] if len(inputs) > len(parts) else None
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


def export(model: Any, path: Source) -> None:
    if not all(map(find_spec, ("onnx", "onnxscript"))):
        raise ImportError("Exporting to ONNX needs the extra [onnx]: `pip install '.[onnx]'` in a checkout of sb3_ext")
    module, space = _Predict(model), deepcopy(model.observation_space)
    parts: Any = dict(space.items()) if isinstance(space, spaces.Dict) else {"observation": space}
    outputs = ["action", "q_values"][: 1 + (module.head is not None)]
    for name in parts.keys() & {*outputs, *["action_masks"] * getattr(model, "use_masking", False)}:
        raise ValueError(f"The observation's key {name!r} is the name of another value in the ONNX file: rename it")
    _refuse_own_choosing(model)
    probes = {name: np.stack([part.sample(), part.sample()]) for name, part in parts.items()}
    if getattr(model, "use_masking", False):
        probes["action_masks"] = np.ones((2, module.actions.n), bool)  # type: ignore[union-attr]
    with _quietly(), th.no_grad():
        program: Any = th.onnx.export(
            module.eval(),
            tuple(map(th.from_numpy, probes.values())),
            input_names=[f"input {index}" for index in range(len(probes))],
            output_names=outputs,
            dynamic_shapes=(({0: th.export.Dim("batch")},) * len(probes),),
            opset_version=18,
            dynamo=True,
            verbose=False,
        )
    import onnx

    from sb3_ext.algorithms import onnx_format

    # A key of the user's may be the name of a value inside, such as `linear`.
    file_model = onnx.compose.add_prefix(program.model_proto, "inside/", rename_outputs=False)
    for given, name in zip(file_model.graph.input, probes, strict=True):
        _rename(file_model.graph, given.name, name)
        given.name = name
    for name, part in parts.items():
        if is_image_space(part) and part.shape[0] != part.shape[2]:
            _take_channels_last_too(file_model.graph, name, *part.shape)
    file_model = onnx_format.portable(file_model)
    onnx.checker.check_model(file_model, full_check=True)
    with atomic_writer(path, ".onnx") as file:
        file.write(file_model.SerializeToString())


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


def _refuse_own_choosing(model: Any) -> None:
    """Such code may hold a safety rule for rare states, which no trial would show the file to lack."""
    holders = [(model, ["predict"]), *((module, _CHOOSING) for module in model.policy.modules())]
    holders.append((model.get_vec_normalize_env(), ["normalize_obs", "_normalize_obs"]))
    for holder, names in holders:
        for name in names:
            if hasattr(holder, name) and is_users(getattr(holder, name)):
                raise ValueError(
                    f"`{type(holder).__name__}.{name}` is code of your own, which an ONNX file would lack. Export the "
                    "model without it, and apply your rule to the file's actions."
                )


def _rename(graph: Any, old: str, new: str) -> None:
    for node in graph.node:
        node.input[:] = [new if value == old else value for value in node.input]


def _take_channels_last_too(graph: Any, name: str, channels: int, height: int, width: int) -> None:
    """As ``predict`` does. A model does not know which layout its environment has, since SB3 transposes images."""
    import onnx

    # An image is a matrix to transpose: a row for each pixel if channels come last, and otherwise a single row.
    nodes = onnx.parser.parse_graph(f"""layout () => () {{
        last = Shape <start = 3> (given)
        channels = Constant <value_ints = [{channels}]> ()
        is_last = Equal(last, channels)
        pixels = Constant <value_ints = [0, {height * width}, {channels}]> ()
        one_row = Constant <value_ints = [0, 1, {channels * height * width}]> ()
        matrix_shape = Where(is_last, pixels, one_row)
        matrix = Reshape(given, matrix_shape)
        transposed = Transpose <perm = [0, 2, 1]> (matrix)
        shape = Constant <value_ints = [0, {channels}, {height}, {width}]> ()
        image = Reshape(transposed, shape)
    }}""").node
    for node in nodes:
        for values in (node.input, node.output):
            values[:] = [name if value == "given" else f"{name}/{value}" for value in values]
    _rename(graph, name, f"{name}/image")
    for node in reversed(nodes):
        graph.node.insert(0, node)
    (given,) = (value for value in graph.input if value.name == name)
    for axis in (1, 2, 3):
        given.type.tensor_type.shape.dim[axis].dim_param = f"{name}_axis_{axis}"
