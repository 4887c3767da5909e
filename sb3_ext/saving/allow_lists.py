"""What a file may name: the classes that ``codec`` writes by name and hands back when it reads one.

The names in these tables are part of the file format, so an entry can be added but never renamed or removed.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from functools import cache
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath

import numpy as np
import torch as th
from gymnasium import spaces
from sb3_contrib.common.maskable.buffers import MaskableDictRolloutBuffer, MaskableRolloutBuffer
from stable_baselines3.common import buffers, noise, torch_layers, utils
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from stable_baselines3.her import HerReplayBuffer
from torch import nn

from sb3_ext.exploration.explorer import Explorer
from sb3_ext.policies import actor_critic, byte_images, continuous, discrete, extractors, soft
from sb3_ext.policies.base import Policy
from sb3_ext.policies.vision import boards, dicts, frames
from sb3_ext.replay.buffer import ReplayBuffer
from sb3_ext.utils.user_code import Origin, origin_of

# Where the user's classes may stand. In an entry or under a key of each name, and in all that is inside it, a file
# may name any subclass of this base that the program has.
BASES: dict[Hashable, type] = {
    "policy_class": BasePolicy,
    "policy_kwargs": nn.Module,
    "features_extractor_class": torch_layers.BaseFeaturesExtractor,
    "optimizer_class": th.optim.Optimizer,
    "replay_buffer_class": buffers.BaseBuffer,
    "rollout_buffer_class": buffers.BaseBuffer,
    "explorer": Explorer,
    "action_noise": noise.ActionNoise,
}

# SB3's small objects. Each is rebuilt from these attributes alone, without a call to its constructor.
OBJECT_ATTRIBUTES: dict[type, tuple[str, ...]] = {
    noise.NormalActionNoise: ("_mu", "_sigma", "_dtype"),
    noise.OrnsteinUhlenbeckActionNoise: ("_mu", "_sigma", "_dtype", "_theta", "_dt", "initial_noise", "noise_prev"),
    noise.VectorizedActionNoise: ("n_envs", "_base_noise", "_noises"),
    utils.FloatSchedule: ("value_schedule",),
    utils.ConstantSchedule: ("val",),
    utils.LinearSchedule: ("start", "end", "end_fraction"),
    RunningMeanStd: ("mean", "var", "count"),
}
OBJECTS = {cls.__name__: cls for cls in OBJECT_ATTRIBUTES}

_ACTIVATION_NAMES = (
    "CELU ELU GELU Hardshrink Hardsigmoid Hardswish Hardtanh Identity LeakyReLU LogSigmoid Mish PReLU ReLU ReLU6 RReLU "
    "SELU SiLU Sigmoid Softplus Softshrink Softsign Tanh Tanhshrink"
)
_OPTIMIZER_NAMES = "ASGD Adadelta Adafactor Adagrad Adam AdamW Adamax NAdam RAdam RMSprop Rprop SGD"
# The activations that may come with arguments, as a `partial`. PReLU's argument is a size, which could be any.
PARTIAL_ACTIVATIONS = {name: getattr(nn, name) for name in _ACTIVATION_NAMES.split() if name != "PReLU"}

SPACES = {
    cls.__name__: cls
    for cls in (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary, spaces.Dict, spaces.Tuple)
}
MAPPINGS = {"dict": dict, "ordered_dict": OrderedDict, "counter": Counter}
# What a `defaultdict` may make for a missing key.
DEFAULT_FACTORIES = {cls.__name__: cls for cls in (int, float, list, dict, set)}
# A `Path` comes back as the kind that the reading system has, so that the file also opens on another system.
PATHS: dict[str, type[PurePath]] = {
    "Path": type(Path()),
    "PurePosixPath": PurePosixPath,
    "PureWindowsPath": PureWindowsPath,
}
# NumPy's random generators, by the name of the bit generator in their state.
GENERATORS: dict[str, Callable[[], np.random.Generator | np.random.RandomState]] = {
    "PCG64": np.random.default_rng,
    "MT19937": np.random.RandomState,
}


@cache
def known_classes() -> dict[str, type]:
    """Return the classes that a file may name in any place, by their names in the file."""
    listed = [getattr(nn, name) for name in _ACTIVATION_NAMES.split()]
    listed += [getattr(th.optim, name) for name in _OPTIMIZER_NAMES.split()]
    listed += [RMSpropTFLike]
    listed += [torch_layers.FlattenExtractor, torch_layers.NatureCNN, torch_layers.CombinedExtractor]
    listed += [extractors.ImpalaCNN, extractors.GridCNN, extractors.A3CCNN, extractors.SmallImagesFlat]
    listed += [byte_images.LogGridCNN, byte_images.LogSmallImagesFlat]
    listed += [frames.FrameCNN, boards.BoardCNN, dicts.GridsInDict]
    listed += _off_policy_policies()
    listed += [*actor_critic.POLICIES.values(), *actor_critic.MASKABLE_POLICIES.values()]
    listed += [buffers.ReplayBuffer, buffers.DictReplayBuffer, buffers.NStepReplayBuffer, HerReplayBuffer]
    listed += [buffers.RolloutBuffer, buffers.DictRolloutBuffer, MaskableRolloutBuffer, MaskableDictRolloutBuffer]
    listed += [np.float16, np.float32, np.float64]

    known = {cls.__name__: cls for cls in listed}
    known["sb3_ext.ReplayBuffer"] = ReplayBuffer  # SB3's class has the plain name.
    return known


def _off_policy_policies() -> list[type]:
    """List the built-in policy classes of the off-policy algorithms."""
    members = [member for module in (discrete, continuous, soft) for member in vars(module).values()]
    return [member for member in members if {Policy, BasePolicy} < set(getattr(member, "__mro__", ()))]


def may_rebuild(cls: type, base: type | None) -> bool:
    """Whether a file may make an object of ``cls`` and set its attributes, in a place that expects ``base``.

    That is allowed for explorers, action noise, and the modules of torch and of the user's project. A module of
    another library might run its attributes as code.
    """
    if base is nn.Module:
        is_of_project = origin_of(cls.__module__) is Origin.PROJECT
        return issubclass(cls, base) and (is_of_project or cls.__module__.startswith("torch.nn.modules."))
    return base in (Explorer, noise.ActionNoise) and issubclass(cls, base)
