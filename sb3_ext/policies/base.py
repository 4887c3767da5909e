"""The bases of the built-in policies and networks: what they add to SB3's.

Each built-in class inherits from a base here and then from its SB3 twin, as in ``DQNPolicy(Policy, sb3.DQNPolicy)``.
The base takes the constructor arguments that SB3 lacks, such as ``layer_norm``, and keeps them in ``options``. A
``Policy`` hands all its options to each ``Network`` that it builds, and the network changes the layers that SB3 made.
"""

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
from sb3_ext.policies.extractors import A3CCNN, ImpalaCNN, add_layer_norm_to_cnns
from sb3_ext.policies.layers import modules_in
from sb3_ext.policies.observation_scale import ObservationScale
from sb3_ext.policies.scale import Scale, observation_scales_in, upgrade_weights
from sb3_ext.policies.vision.frames import takes_raw_bytes
from sb3_ext.utils.devices import in_supported_precision
from sb3_ext.utils.type_aliases import Observations, Tensors

# The extractors that are known to accept images stored channels-last. The user's may call `view` on a convolution's
# output, which fails in that layout.
_ACCEPT_CHANNELS_LAST = (NatureCNN, ImpalaCNN, A3CCNN)
# The index of `features_extractor_class` among the positional arguments of SB3's off-policy policies.
_FEATURES_EXTRACTOR_POSITION = 5

SelfModule = TypeVar("SelfModule", bound="LoadsAsData")


class LoadsAsData(BaseModel):
    """A policy or network whose ``load`` runs no code from the file, where SB3's unpickles the file."""

    # Reads a file's constructor arguments and weights. `sb3_ext.saving` sets this, because importing that package
    # from here would be circular.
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

        :param path: The file that the module's ``save`` wrote.
        :param device: Where to put the module.
        :param allow_pickle: Unpickle the file as SB3 does, which can run any code. Only for a file that you trust.
        """
        if allow_pickle:
            saved = th.load(path, map_location="cpu", weights_only=False)
            arguments = saved["data"]
            weights = saved["state_dict"]
        else:
            arguments, weights = cls.read_file(path)
        module = cls(**arguments)
        # Earlier releases saved a network's observation scale only among its arguments.
        for name, layer in observation_scales_in(module).items():
            for key, tensor in layer.state_dict(prefix=f"{name}.").items():
                weights.setdefault(key, tensor)
        module.load_state_dict(weights)
        return module.to(get_device(device))


class HasOptions(LoadsAsData):
    """A module that keeps the constructor arguments that SB3 lacks, so that it can be saved and loaded alone."""

    options: dict[str, Any]

    def obs_to_tensor(self, observation: Observations) -> tuple[Tensors, bool]:
        """Convert an observation as SB3 does, after narrowing float64 if the device lacks that type."""
        device = self.device
        if device.type != "cpu":
            observation = map_observations(lambda part: in_supported_precision(part, device), observation)
        return super().obs_to_tensor(observation)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        """Add the options in use to what SB3 saves. If none is in use, the SB3 twin can load the file."""
        in_use = {
            name: value
            for name, value in self.options.items()
            if value is not None and value is not False and not getattr(value, "acts_as_sb3", False)
        }
        return {**super()._get_constructor_parameters(), **in_use}


class Network(HasOptions):
    """A network that reads observations: an actor, a critic or a Q-network.

    :param auto_scale: The policy's statistics. Those of the observations become the network's first layer,
        ``observation_scale``, so its ``state_dict`` has them. All the networks of a policy share that layer.
    """

    observation_scale: ObservationScale | None

    def __init__(self, *args: Any, auto_scale: Scale | None = None, **kwargs: Any):
        super().__init__(*args, **kwargs)
        self.options = {"auto_scale": auto_scale}
        self._set_first_layer(auto_scale)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "observation_scale"):  # An earlier release's pickle.
            self._set_first_layer(self.options.get("auto_scale"))

    def _set_first_layer(self, scale: Scale | None) -> None:
        """Set ``observation_scale``, and list it ahead of SB3's layers, in the order in which they run."""
        if scale is None:
            self.observation_scale = None
        else:
            vars(self).pop("observation_scale", None)
            self._modules = {"observation_scale": scale.observations, **self._modules}

    @cached_property
    def _is_image(self) -> bool:
        """Whether observations are images that SB3 would divide by 255."""
        return self.normalize_images and is_image_space(self.observation_space)

    @cached_property
    def _starts(self) -> Observations | None:
        """The ``start`` of discrete observations, by key for a ``Dict``. None if all count from 0, as SB3 assumes."""
        space = self.observation_space
        if isinstance(space, spaces.Dict):
            starts = {key: np.asarray(getattr(part, "start", 0)) for key, part in space.spaces.items()}
            return starts if any(start.any() for start in starts.values()) else None
        start = np.asarray(getattr(space, "start", 0))
        return start if start.any() else None

    def extract_features(self, obs: Tensors, features_extractor: BaseFeaturesExtractor) -> th.Tensor:
        """Preprocess a batch of observations, and return the extractor's features ``(B, features_dim)``."""
        if self.normalize_images and takes_raw_bytes(features_extractor, obs):
            return features_extractor(obs)
        accepts_channels_last = self._is_image and type(features_extractor) in _ACCEPT_CHANNELS_LAST
        if accepts_channels_last and isinstance(obs, th.Tensor) and obs.dtype == th.uint8:
            # CPU convolutions work channels-last. Converting the bytes once spares each layer a conversion of floats.
            images = obs.contiguous(memory_format=th.channels_last)
            return features_extractor(images.float().div_(255.0))

        scale = self.observation_scale
        if scale is not None:
            obs = scale(obs)
        if self._starts is not None:
            obs = map_observations(lambda part, start: part - th.as_tensor(start).to(part.device), obs, self._starts)
        return super().extract_features(obs, features_extractor)


class Policy(HasOptions):
    """A policy that hands its options on to its networks.

    A subclass lists its options in ``option_names``. Its CNN and multi-input variants differ only in
    ``default_extractor``.
    """

    default_extractor: ClassVar[type[BaseFeaturesExtractor]] = FlattenExtractor
    option_names: ClassVar[tuple[str, ...]] = ()

    def __init__(self, *args: Any, **kwargs: Any):
        # The options are set first, because SB3's constructor builds the networks.
        self.options = {name: kwargs.pop(name) for name in (*self.option_names, "auto_scale") if name in kwargs}
        if len(args) <= _FEATURES_EXTRACTOR_POSITION:
            kwargs.setdefault("features_extractor_class", self.default_extractor)
        super().__init__(*args, **kwargs)
        if "auto_scale" in self.options:
            self.auto_scale = self.options["auto_scale"]  # As a submodule, it is saved and moved with the weights.

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """Accept the keys under which earlier releases kept the statistics of ``auto_scale``."""
        if "auto_scale" in self.options:
            upgrade_weights(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _network_arguments(
        self, arguments: dict[str, Any], extractor: BaseFeaturesExtractor | None = None
    ) -> dict[str, Any]:
        """Return a network's constructor arguments: SB3's ``arguments``, a features extractor and the options.

        :param extractor: An extractor to share with another network. By default a new one is built.
        """
        arguments = self._update_features_extractor(arguments, extractor)
        extractor = arguments["features_extractor"]
        users_modules = modules_in(self.features_extractor_kwargs)
        if self.options.get("layer_norm"):
            add_layer_norm_to_cnns(extractor, users_modules)
        if users_modules:
            # Tell the network which layers it must not make noisy.
            vars(extractor)["_given_by_user"] = users_modules
        return {**arguments, **self.options}
