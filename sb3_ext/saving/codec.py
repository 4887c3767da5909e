"""Python values as JSON. What JSON lacks becomes ``{":kind:": ...}``, and nothing in it is ever called.

A value comes back as the type that it had, or is not data. A class comes back from a fixed list, or where ``BASES``
expects one, from among those that the program already has.
"""

import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Mapping
from functools import cache, partial
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common import buffers, noise, torch_layers, utils
from stable_baselines3.common import policies as stock_policies
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit
from stable_baselines3.her import GoalSelectionStrategy, HerReplayBuffer
from torch import nn

from sb3_ext import schedules
from sb3_ext.exploration.explorer import Explorer
from sb3_ext.policies import actor_critic, continuous, discrete, extractors, soft
from sb3_ext.policies.base import Policy
from sb3_ext.replay.buffer import ReplayBuffer
from sb3_ext.saving import classes, unpickling
from sb3_ext.utils.user_code import Origin, origin_of

Json: TypeAlias = "bool | int | float | str | list[Json] | dict[str, Json] | None"
Value = TypeVar("Value")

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

# What a class may be in an entry or under a key of each name, and in all that is inside it.
BASES: dict[Hashable, type] = {
    "policy_class": stock_policies.BasePolicy,
    "policy_kwargs": nn.Module,
    "features_extractor_class": torch_layers.BaseFeaturesExtractor,
    "optimizer_class": th.optim.Optimizer,
    "replay_buffer_class": buffers.BaseBuffer,
    "rollout_buffer_class": buffers.BaseBuffer,
    "explorer": Explorer,
    "action_noise": noise.ActionNoise,
}
_MAPPINGS = {"dict": dict, "ordered_dict": OrderedDict, "counter": Counter}
# A `Path` is of the kind that the system has, so that it also opens on another system.
_PATHS: dict[str, type[PurePath]] = {
    "Path": type(Path()),
    "PurePosixPath": PurePosixPath,
    "PureWindowsPath": PureWindowsPath,
}
_FACTORIES = {cls.__name__: cls for cls in (int, float, list, dict, set)}
_GENERATORS: dict[str, Callable[[], unpickling.Generator]] = {
    "PCG64": np.random.default_rng,
    "MT19937": np.random.RandomState,
}


class NotData(Exception):
    """A value that only pickle can store."""


@cache
def known_classes() -> dict[str, type]:
    """Every class that a file can name. The names are part of the format."""
    own = [value for module in (discrete, continuous, soft) for value in vars(module).values()]
    listed = [
        *(getattr(nn, name) for name in _ACTIVATIONS.split()),
        *(getattr(th.optim, name) for name in _OPTIMIZERS.split()),
        RMSpropTFLike,
        *(torch_layers.FlattenExtractor, torch_layers.NatureCNN, torch_layers.CombinedExtractor),
        *(extractors.ImpalaCNN, extractors.GridCNN, extractors.A3CCNN, extractors.SmallImagesFlat),
        *(cls for cls in own if {Policy, stock_policies.BasePolicy} < {*getattr(cls, "__mro__", ())}),
        actor_critic.ActorCriticPolicy,
        actor_critic.ActorCriticCnnPolicy,
        actor_critic.MultiInputActorCriticPolicy,
        *(buffers.ReplayBuffer, buffers.DictReplayBuffer, buffers.NStepReplayBuffer, HerReplayBuffer),
        *(buffers.RolloutBuffer, buffers.DictRolloutBuffer),
        *(np.float16, np.float32, np.float64),
    ]
    return {cls.__name__: cls for cls in listed} | {"sb3_ext.ReplayBuffer": ReplayBuffer}


def class_name(cls: type) -> str | None:
    return next((name for name, known in known_classes().items() if known is cls), None)


def _tagged(kind: str, value: Json, **more: Json) -> Json:
    return {KIND: kind, "value": value, **more}


def _may_rebuild(cls: type, base: type | None) -> bool:
    """Whether a file may give an object of this class its attributes. Another library's module might run them."""
    if base is nn.Module:
        is_of_project = origin_of(cls.__module__) is Origin.PROJECT
        return issubclass(cls, base) and (is_of_project or cls.__module__.startswith("torch.nn.modules."))
    return base in (Explorer, noise.ActionNoise) and issubclass(cls, base)


class Encoder:
    """Turns values into JSON, and gathers their arrays in ``arrays`` by member name.

    :param names_classes: Give a user's classes by name, and gather them in ``named``. Otherwise they are not data.
    """

    def __init__(self, names_classes: bool = False) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self.names_classes = names_classes
        self.named: set[type] = set()
        self._shared: set[int] = set()

    def encode(self, value: object, entry: str = "") -> Json:
        """Raises ``NotData``, and then keeps none of the value's arrays."""
        before, self._shared = len(self.arrays), set()
        try:
            return self._encode(value, 0, BASES.get(entry))
        except NotData:
            self.forget_arrays(before)
            raise

    def forget_arrays(self, kept: int) -> None:
        self.arrays = dict(list(self.arrays.items())[:kept])

    def _encode(self, value: Any, depth: int, base: type | None) -> Json:
        if depth > MAX_DEPTH:
            raise NotData

        def inner(item: object, key: Hashable = None) -> Json:
            return self._encode(item, depth + 1, BASES.get(key, base))

        kind = type(value)
        if value is None or kind in (bool, int, str):
            return value
        if kind is float:
            return value if math.isfinite(value) else _tagged("float", repr(value))
        if kind is list:
            return [inner(item) for item in value]
        if kind in (tuple, set):
            return _tagged(kind.__name__, [inner(item) for item in value])
        if kind is bytes:
            return _tagged("bytes", value.hex())
        if kind is deque:
            return _tagged("deque", [inner(item) for item in value], maxlen=value.maxlen)
        if kind is dict and all(type(key) is str and not key.startswith(":") for key in value):
            return {key: inner(item, key) for key, item in value.items()}
        if kind in _MAPPINGS.values():
            pairs: list[Json] = [[inner(key), inner(item, key)] for key, item in value.items()]
            return _tagged(next(name for name in _MAPPINGS if _MAPPINGS[name] is kind), pairs)
        if kind is defaultdict and value.default_factory in _FACTORIES.values():
            return _tagged("default_dict", inner(dict(value)), factory=value.default_factory.__name__)
        if kind is np.str_:
            return _tagged("numpy_text", str(value))
        if kind in _PATHS.values():
            return _tagged("path", value.as_posix(), type=next(name for name in _PATHS if _PATHS[name] is kind))
        if isinstance(value, np.generic) and value.dtype.kind in "biuf":
            return _tagged("scalar", inner(value.item()), dtype=value.dtype.name)
        if kind is np.ndarray and value.dtype.kind in "biuf":
            name = f"arrays/{len(self.arrays)}.npy"
            self.arrays[name] = value
            return _tagged("array", name)
        if isinstance(value, np.dtype) and value.kind in "biuf" and value.isnative:
            return _tagged("dtype", value.name)
        if isinstance(value, type) and (known_name := class_name(value)):
            return _tagged("class", known_name)
        if kind is partial and isinstance(value.func, type) and value.func in _activations():
            return _tagged("activation", inner([value.args, value.keywords]), type=value.func.__name__)
        if kind is th.device:
            return _tagged("device", str(value))
        if kind is np.random.Generator and type(value.bit_generator) is np.random.PCG64:
            return _tagged("generator", inner(value.bit_generator.state))
        if kind is np.random.RandomState and (state := value.get_state(legacy=False))["bit_generator"] == "MT19937":
            return _tagged("generator", inner(state))
        if kind is schedules._Table:
            return _tagged("table", inner([value.progress, value.values]))
        if kind in (schedules.linear, schedules.sigmoid):
            return _tagged("schedule", repr(value))
        if kind is TrainFreq:
            return _tagged("train_freq", inner([value.frequency, value.unit.value]))
        if kind is GoalSelectionStrategy:
            return _tagged("goal_selection", value.name)
        if kind in _OBJECTS:
            return _tagged("object", {name: inner(getattr(value, name)) for name in _OBJECTS[kind]}, type=kind.__name__)
        if isinstance(value, spaces.Space):
            parts = _space_parts(value)
            return _tagged("space", {name: inner(part) for name, part in parts.items()}, type=kind.__name__)
        if not self.names_classes:
            raise NotData
        if isinstance(value, type) and base is not None and issubclass(value, base):
            self.named.add(value)
            return _tagged("own_class", classes.name_of(value))
        if id(value) in self._shared:  # Such as tied weights, which would come back as two.
            raise NotData
        self._shared.add(id(value))
        if kind in (th.Tensor, nn.Parameter) and (value.is_cpu or base is nn.Module):  # A policy moves its modules.
            try:
                numbers = value.detach().cpu().numpy()
            except (TypeError, RuntimeError):
                raise NotData from None
            return _tagged("tensor", inner(numbers), is_parameter=kind is nn.Parameter, has_grad=value.requires_grad)
        if _may_rebuild(kind, base) and (attributes := classes.state_of(value)) is not None:
            self.named.add(kind)
            return _tagged("own_object", inner(attributes), type=classes.name_of(kind))
        raise NotData


def _activations() -> list[type]:
    """Those whose arguments cannot ask for memory."""
    return [getattr(nn, name) for name in _ACTIVATIONS.split() if name != "PReLU"]


def _space_parts(space: spaces.Space) -> dict[str, object]:
    def compact(bound: np.ndarray) -> float | np.ndarray:
        return bound.flat[0].item() if bound.size and (bound == bound.flat[0]).all() and bound.dtype != bool else bound

    if type(space) is spaces.Box:
        return {"low": compact(space.low), "high": compact(space.high), "shape": space.shape, "dtype": space.dtype}
    if type(space) is spaces.Discrete:
        # Gymnasium takes a dtype only from 1.2 on, and before that has no other.
        dtype = {} if space.dtype == np.int64 else {"dtype": space.dtype}
        return {"n": int(space.n), "start": int(space.start), **dtype}
    if type(space) is spaces.MultiDiscrete:
        return {"nvec": space.nvec, "start": space.start, "dtype": space.dtype}
    if type(space) is spaces.MultiBinary:
        return {"n": space.n}
    if type(space) is spaces.Dict:
        return {"spaces": list(space.spaces.items())}  # Pairs, since Gymnasium would sort a dict's keys.
    raise NotData


_SPACES = {
    cls.__name__: cls for cls in (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary, spaces.Dict)
}


def _named(table: Mapping[str, Value], name: str) -> Value:
    if name not in table:
        raise ValueError(f"it names {name!r:.100}, which is not on the list of what a file may name")
    return table[name]


def _number_type(name: str) -> np.dtype:
    dtype = np.dtype(str(name))
    if dtype.kind not in "biuf":
        raise ValueError(f"{name!r:.100} is not a type of number")
    return dtype


class Decoder:
    """Turns that JSON back into values.

    :param read_array: Gives the array that is stored under a member name.
    :param find_class: Gives the class for a name and a base. Without it, a user's class or object is only its name.
    """

    def __init__(self, read_array: Callable[[str], np.ndarray], find_class: Callable[[str, type], type] | None = None):
        self.read_array, self.find_class = read_array, find_class
        self._space_entries = 0

    def decode(self, value: object, entry: str = "") -> Any:
        return self._decode(value, 0, BASES.get(entry))

    def _decode(self, value: object, depth: int, base: type | None) -> object:
        if depth > MAX_DEPTH:
            raise ValueError(f"its nesting is past the limit of {MAX_DEPTH} levels")

        def inner(item: object, key: object = None) -> Any:
            return self._decode(item, depth + 1, BASES.get(key, base) if isinstance(key, str) else base)

        if isinstance(value, list):
            return [inner(item) for item in value]
        if not isinstance(value, dict):
            return value
        if KIND not in value:
            return {key: inner(item, key) for key, item in value.items()}
        content = value["value"]
        match value[KIND]:
            case "float":
                return float(content)
            case "tuple":
                return tuple(map(inner, content))
            case "set":
                return set(map(inner, content))
            case "bytes":
                return bytes.fromhex(content)
            case "numpy_text":
                return np.str_(str(content))
            case "path":
                return _named(_PATHS, value["type"])(content)
            case "train_freq":
                frequency, unit = inner(content)
                return TrainFreq(frequency, TrainFrequencyUnit(unit))
            case "goal_selection":
                return _named(GoalSelectionStrategy.__members__, content)
            case "deque":
                return deque(map(inner, content), value["maxlen"])
            case "dict" | "ordered_dict" | "counter" as kind:
                return _MAPPINGS[kind]({inner(key): inner(item, key) for key, item in content})
            case "default_dict":
                return defaultdict(_named(_FACTORIES, value["factory"]), inner(content))
            case "device":
                return th.device(str(content))
            case "generator":
                generator = _named(_GENERATORS, content["bit_generator"])()
                unpickling.set_generator_state(generator, inner(content))
                return generator
            case "tensor":
                tensor, has_grad = th.from_numpy(inner(content)), bool(value["has_grad"])
                return nn.Parameter(tensor, has_grad) if value["is_parameter"] else tensor.requires_grad_(has_grad)
            case "activation":
                arguments, keywords = inner(content)
                return partial(_named({c.__name__: c for c in _activations()}, value["type"]), *arguments, **keywords)
            case "table":
                return schedules._Table(*inner(content))
            case "own_class":
                return self._own_class(content, base)
            case "own_object":
                if isinstance(cls := self._own_class(value["type"], base), classes.Named):
                    return cls
                if not _may_rebuild(cls, base):
                    raise ValueError(f"it holds an object of {cls.__name__}, which a file may not make")
                instance: object = object.__new__(cls)
                classes.set_state(instance, inner(content))
                return instance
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
                classes.set_state(instance, {name: inner(content[name]) for name in _OBJECTS[cls]})
                return instance
            case "space":
                return self.space(_named(_SPACES, value["type"]), {name: inner(part) for name, part in content.items()})
        raise ValueError(f"{value[KIND]!r:.100} is not a kind of value")

    def _own_class(self, name: str, base: type | None) -> type | classes.Named:
        if base is None:
            raise ValueError(f"it names {name!r:.100} where no class belongs")
        return classes.Named(name) if self.find_class is None else self.find_class(name, base)

    def space(self, cls: type, parts: Mapping[str, object]) -> spaces.Space:
        if cls is not spaces.Dict:
            sizes = np.array(
                parts["shape" if cls is spaces.Box else "nvec" if cls is spaces.MultiDiscrete else "n"], float
            )
            self._space_entries += abs(sizes).sum() if cls is spaces.MultiDiscrete else abs(sizes.prod())
            if not self._space_entries <= MAX_SPACE_ENTRIES:
                raise ValueError(f"its spaces are past the limit of {MAX_SPACE_ENTRIES:,} entries")
        return cls(**parts)
