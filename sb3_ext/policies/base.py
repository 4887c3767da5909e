"""What all our networks and policies add to SB3's."""

import os
from collections.abc import Callable
from functools import cached_property
from typing import IO, Any, ClassVar, TypeVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BaseModel
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.common.utils import get_device

from sb3_ext.envs.observations import map_observations
from sb3_ext.policies.extractors import A3CCNN, ImpalaCNN, normalize_features
from sb3_ext.policies.layers import modules_in
from sb3_ext.policies.scale import Scale
from sb3_ext.utils.devices import in_supported_precision
from sb3_ext.utils.type_aliases import Observations, Tensors

# Known to take any memory layout; a user's extractor may call `view` on a convolution's output.
_CHANNELS_LAST = (NatureCNN, ImpalaCNN, A3CCNN)
_FEATURES_EXTRACTOR_POSITION = 5

SelfModule = TypeVar("SelfModule", bound="LoadsAsData")


class LoadsAsData(BaseModel):
    """Replaces SB3's ``load``, which unpickles the file."""

    # Gives a file's constructor arguments and weights. `sb3_ext.saving` sets it, as that imports these classes.
    read_file: ClassVar[Callable[..., tuple[dict[str, Any], dict[str, th.Tensor]]]]

    @classmethod
    def load(
        cls: type[SelfModule],
        path: str | os.PathLike | IO[bytes],
        device: th.device | str = "auto",
        *,
        allow_pickle: bool = False,
    ) -> SelfModule:
        """Load a policy or a network that was saved alone, without running code from the file.

        :param path: What its ``save`` wrote.
        :param device: Where to put it.
        :param allow_pickle: Unpickle the file as SB3 does, which can run any code. Only for a file that you trust.
        """
        if allow_pickle:
            return super().load(path, device)  # type: ignore[arg-type]
        arguments, weights = cls.read_file(path)
        module = cls(**arguments)
        module.load_state_dict(weights)
        return module.to(get_device(device))


class HasOptions(LoadsAsData):
    """Keeps the constructor arguments that SB3 lacks, so that the module can be saved and loaded alone."""

    options: dict[str, Any]

    def obs_to_tensor(self, observation: Observations) -> tuple[Tensors, bool]:
        """As in SB3, and also for float64 on a device that lacks it."""
        device = self.device
        if device.type != "cpu":
            observation = map_observations(lambda part: in_supported_precision(part, device), observation)
        return super().obs_to_tensor(observation)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        # Without what is at its default, so that SB3's own classes can load a module that uses no option.
        needed = {
            name: value
            for name, value in self.options.items()
            if value is not None and value is not False and not getattr(value, "acts_as_sb3", False)
        }
        return {**super()._get_constructor_parameters(), **needed}


class Network(HasOptions):
    """A network that reads observations."""

    def __init__(self, *args: Any, auto_scale: Scale | None = None, **kwargs: Any):
        super().__init__(*args, **kwargs)
        self.options = {"auto_scale": auto_scale}  # Not a submodule, since it is the policy's.

    @cached_property
    def _is_image(self) -> bool:
        return self.normalize_images and is_image_space(self.observation_space)

    @cached_property
    def _starts(self) -> Any:
        """Where discrete observations count from, or None if all do from 0, as SB3 assumes."""
        space = self.observation_space
        parts = space.spaces if isinstance(space, spaces.Dict) else {None: space}
        starts = {key: np.asarray(getattr(part, "start", 0)) for key, part in parts.items()}
        return starts.get(None, starts) if any(start.any() for start in starts.values()) else None

    def extract_features(self, obs: Tensors, features_extractor: BaseFeaturesExtractor) -> th.Tensor:
        takes_any_layout = self._is_image and type(features_extractor) in _CHANNELS_LAST
        if takes_any_layout and isinstance(obs, th.Tensor) and obs.dtype == th.uint8:
            # The layout that CPU convolutions work in, so that no layer has to convert its input or output.
            return features_extractor(obs.contiguous(memory_format=th.channels_last).float().div_(255.0))
        if (scale := self.options.get("auto_scale")) is not None:
            obs = scale(obs)
        if self._starts is not None:
            obs = map_observations(lambda part, start: part - th.as_tensor(start).to(part.device), obs, self._starts)
        return super().extract_features(obs, features_extractor)


class Policy(HasOptions):
    """A policy that hands its options on to its networks.

    The CNN and multi-input variants differ only in ``default_extractor``.
    """

    default_extractor: ClassVar[type[BaseFeaturesExtractor]] = FlattenExtractor
    option_names: ClassVar[tuple[str, ...]] = ()

    def __init__(self, *args: Any, **kwargs: Any):
        self.options = {name: kwargs.pop(name) for name in (*self.option_names, "auto_scale") if name in kwargs}
        if len(args) <= _FEATURES_EXTRACTOR_POSITION:
            kwargs.setdefault("features_extractor_class", self.default_extractor)
        super().__init__(*args, **kwargs)
        if "auto_scale" in self.options:
            self.auto_scale = self.options["auto_scale"]

    def _network_arguments(
        self, arguments: dict[str, Any], extractor: BaseFeaturesExtractor | None = None
    ) -> dict[str, Any]:
        arguments = self._update_features_extractor(arguments, extractor)
        extractor, spared = arguments["features_extractor"], modules_in(self.features_extractor_kwargs)
        if self.options.get("layer_norm"):
            normalize_features(extractor, spared)
        if spared:  # For the network, which makes its layers noisy.
            vars(extractor)["_given_by_user"] = spared
        return {**arguments, **self.options}
