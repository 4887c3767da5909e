"""Python values as JSON. What JSON lacks becomes ``{":kind:": ...}``, and only names from fixed lists come back."""

import math
from collections import OrderedDict, deque
from collections.abc import Callable
from functools import cache
from pathlib import PurePath
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common import buffers, noise, torch_layers, utils
from stable_baselines3.common import policies as stock_policies
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from stable_baselines3.common.type_aliases import TrainFreq
from stable_baselines3.her import GoalSelectionStrategy, HerReplayBuffer
from torch import nn

from sb3_ext import schedules
from sb3_ext.policies import continuous, discrete, extractors
from sb3_ext.policies.base import Policy
from sb3_ext.replay.buffer import ReplayBuffer

KIND = ":kind:"
MAX_DEPTH = 32
MAX_SPACE_ENTRIES = 2**25

# Each is rebuilt from these attributes alone, without a call to its constructor.
_OBJECTS: dict[type, tuple[str, ...]] = {
    noise.NormalActionNoise: ("_mu", "_sigma", "_dtype"),
    noise.OrnsteinUhlenbeckActionNoise: ("_mu", "_sigma", "_dtype", "_theta", "_dt", "initial_noise", "noise_prev"),
    noise.VectorizedActionNoise: ("n_envs", "_base_noise", "_noises"),
    utils.FloatSchedule: ("value_schedule",),
    utils.ConstantSchedule: ("val",),
    utils.LinearSchedule: ("start", "end", "end_fraction"),
    RunningMeanStd: ("mean", "var", "count"),
}
_ACTIVATIONS = (
    "CELU ELU GELU Hardshrink Hardsigmoid Hardswish Hardtanh Identity LeakyReLU LogSigmoid Mish PReLU ReLU ReLU6 RReLU "
    "SELU SiLU Sigmoid Softplus Softshrink Softsign Tanh Tanhshrink"
)
_OPTIMIZERS = "ASGD Adadelta Adafactor Adagrad Adam AdamW Adamax NAdam RAdam RMSprop Rprop SGD"


class NotData(Exception):
    """A value that only pickle can store."""


@cache
def known_classes() -> dict[str, type]:
    """Every class that a file can name. The names are part of the format."""
    own_policies = [value for module in (discrete, continuous) for value in vars(module).values()]
    classes = [
        *(getattr(nn, name) for name in _ACTIVATIONS.split()),
        *(getattr(th.optim, name) for name in _OPTIMIZERS.split()),
        RMSpropTFLike,
        *(torch_layers.FlattenExtractor, torch_layers.NatureCNN, torch_layers.CombinedExtractor),
        *(extractors.ImpalaCNN, extractors.GridCNN, extractors.A3CCNN),
        *(value for value in own_policies if isinstance(value, type) and Policy in value.__mro__[1:]),
        *(stock_policies.ActorCriticPolicy, stock_policies.ActorCriticCnnPolicy),
        stock_policies.MultiInputActorCriticPolicy,
        *(buffers.ReplayBuffer, buffers.DictReplayBuffer, buffers.NStepReplayBuffer, HerReplayBuffer),
        *(buffers.RolloutBuffer, buffers.DictRolloutBuffer),
        *(np.float16, np.float32, np.float64),
    ]
    return {cls.__name__: cls for cls in classes} | {"sb3_ext.ReplayBuffer": ReplayBuffer}


def class_name(cls: type) -> str | None:
    return next((name for name, known in known_classes().items() if known is cls), None)


def _tagged(kind: str, value: Any, **more: Any) -> dict[str, Any]:
    return {KIND: kind, "value": value, **more}


class Encoder:
    """Turns values into JSON, and gathers their arrays in ``arrays`` by member name."""

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}

    def encode(self, value: Any) -> Any:
        """Raises ``NotData``, and then keeps none of the value's arrays."""
        before = len(self.arrays)
        try:
            return self._encode(value, 0)
        except NotData:
            self.arrays = dict(list(self.arrays.items())[:before])
            raise

    def _encode(self, value: Any, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise NotData

        def inner(item: Any) -> Any:
            return self._encode(item, depth + 1)

        kind = type(value)
        if value is None or kind in (bool, int, str):
            return value
        if kind is float:
            return value if math.isfinite(value) else _tagged("float", repr(value))
        if kind is list:
            return [inner(item) for item in value]
        if kind is tuple:
            return _tagged("tuple", [inner(item) for item in value])
        if kind is deque:
            return _tagged("deque", [inner(item) for item in value], maxlen=value.maxlen)
        if kind is dict and all(type(key) is str and not key.startswith(":") for key in value):
            return {key: inner(item) for key, item in value.items()}
        if kind in (dict, OrderedDict):
            pairs = [[inner(key), inner(item)] for key, item in value.items()]
            return _tagged("dict" if kind is dict else "ordered_dict", pairs)
        if isinstance(value, np.str_ | PurePath):
            return str(value)
        if isinstance(value, np.generic) and value.dtype.kind in "biuf":
            return _tagged("scalar", inner(value.item()), dtype=value.dtype.name)
        if kind is np.ndarray and value.dtype.kind in "biuf":
            name = f"arrays/{len(self.arrays)}.npy"
            self.arrays[name] = value
            return _tagged("array", name)
        if isinstance(value, np.dtype) and value.kind in "biuf":
            return _tagged("dtype", value.name)
        if isinstance(value, type) and (known_name := class_name(value)):
            return _tagged("class", known_name)
        if kind in (schedules.linear, schedules.sigmoid):
            return _tagged("schedule", repr(value))
        if (kind.__module__, kind.__name__) == ("rl_zoo3.utils", "SimpleLinearSchedule"):
            return inner(schedules.linear(float(value.initial_value)))
        if kind is TrainFreq:
            return inner((value.frequency, value.unit.value))
        if kind is GoalSelectionStrategy:
            return value.name.lower()
        if kind in _OBJECTS:
            return _tagged("object", {name: inner(getattr(value, name)) for name in _OBJECTS[kind]}, type=kind.__name__)
        return _tagged("space", {name: inner(part) for name, part in _space_parts(value).items()}, type=kind.__name__)


def _space_parts(space: Any) -> dict[str, Any]:
    def compact(bound: np.ndarray) -> Any:
        return bound.flat[0].item() if bound.size and (bound == bound.flat[0]).all() and bound.dtype != bool else bound

    kind = type(space)
    if kind is spaces.Box:
        return {"low": compact(space.low), "high": compact(space.high), "shape": space.shape, "dtype": space.dtype}
    if kind is spaces.Discrete:
        # Gymnasium takes a dtype only from 1.2 on, and before that has no other.
        return {
            "n": int(space.n),
            "start": int(space.start),
            **({} if space.dtype == np.int64 else {"dtype": space.dtype}),
        }
    if kind is spaces.MultiDiscrete:
        return {"nvec": space.nvec, "start": space.start, "dtype": space.dtype}
    if kind is spaces.MultiBinary:
        return {"n": space.n}
    if kind is spaces.Dict:
        return {"spaces": list(space.spaces.items())}  # Pairs, since Gymnasium would sort a dict's keys.
    raise NotData


_SPACES = {
    cls.__name__: cls for cls in (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary, spaces.Dict)
}


def _named(table: dict[str, Any], name: Any) -> Any:
    if name not in table:
        raise ValueError(f"it names {name!r:.100}, which is not on the list of what a file may name")
    return table[name]


def _number_type(name: str) -> np.dtype:
    dtype = np.dtype(str(name))
    if dtype.kind not in "biuf":
        raise ValueError(f"{name!r:.100} is not a type of number")
    return dtype


class Decoder:
    """:param read_array: Gives the array that is stored under a member name."""

    def __init__(self, read_array: Callable[[str], np.ndarray]):
        self.read_array = read_array
        self._space_entries = 0

    def decode(self, value: Any, depth: int = 0) -> Any:
        if depth > MAX_DEPTH:
            raise ValueError(f"its nesting is past the limit of {MAX_DEPTH} levels")

        def inner(item: Any) -> Any:
            return self.decode(item, depth + 1)

        if isinstance(value, list):
            return [inner(item) for item in value]
        if not isinstance(value, dict):
            return value
        if KIND not in value:
            return {key: inner(item) for key, item in value.items()}
        content = value["value"]
        match value[KIND]:
            case "float":
                return float(content)
            case "tuple":
                return tuple(map(inner, content))
            case "deque":
                return deque(map(inner, content), value["maxlen"])
            case "dict" | "ordered_dict" as kind:
                return (dict if kind == "dict" else OrderedDict)((inner(key), inner(item)) for key, item in content)
            case "scalar":
                return _number_type(value["dtype"]).type(inner(content))
            case "array":
                return self.read_array(content)
            case "dtype":
                return _number_type(content)
            case "class":
                return _named(known_classes(), content)
            case "schedule":
                return schedules._parse(content)
            case "object":
                cls = _named({cls.__name__: cls for cls in _OBJECTS}, value["type"])
                instance = object.__new__(cls)
                vars(instance).update({name: inner(content[name]) for name in _OBJECTS[cls]})
                return instance
            case "space":
                return self._space(
                    _named(_SPACES, value["type"]), {name: inner(part) for name, part in content.items()}
                )
        raise ValueError(f"{value[KIND]!r:.100} is not a kind of value")

    def _space(self, cls: type, parts: dict[str, Any]) -> spaces.Space:
        if cls is not spaces.Dict:
            sizes = np.array(
                parts["shape" if cls is spaces.Box else "nvec" if cls is spaces.MultiDiscrete else "n"], float
            )
            self._space_entries += abs(sizes).sum() if cls is spaces.MultiDiscrete else abs(sizes.prod())
            if not self._space_entries <= MAX_SPACE_ENTRIES:
                raise ValueError(f"its spaces are past the limit of {MAX_SPACE_ENTRIES:,} entries")
        return cls(**parts)
