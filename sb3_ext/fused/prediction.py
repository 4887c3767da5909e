"""``predict`` for an MLP: the products that torch would compute, without the Python that SB3 puts around them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from torch import nn

from sb3_ext.fused import support
from sb3_ext.fused.network import mlps_of

_ACTIVATIONS: dict[type, Any] = {nn.ReLU: th.relu_, nn.Tanh: th.tanh_}
Layer = Callable[[th.Tensor], th.Tensor]


class Shortcut:
    """It holds no intermediate values, so threads can share it. Its weights share their memory with the policy's."""

    def __init__(self, policy: Any, name: str, head: Any):
        self.policy, self.head = policy, head
        self.network = network = getattr(policy, name)
        self._watch = support.ModuleWatch(network, around=policy)
        space = policy.observation_space
        is_flat = isinstance(space, spaces.Box) and not is_image_space(space) and space.shape
        self._layers: list[Layer] = []
        if is_flat and support.module_obstacle(policy, [network], head) is None and support.is_on_the_cpu(policy):
            self._shape, self._scale = space.shape, network.options.get("auto_scale")
            self._layers = [_call_of(module) for module in mlps_of(network)[0]]

    def fits(self, policy: Any, head: Any) -> bool:
        return policy is self.policy and head is self.head and self._watch.unchanged()

    def outputs(self, observation: Any) -> tuple[th.Tensor, bool] | None:
        """The last layer's, and whether a batch was given. None leaves the work, and any error, to SB3."""
        if not self._layers or type(observation) is not np.ndarray or observation.dtype.kind not in "fiu":
            return None
        is_batch = observation.shape != self._shape
        if is_batch and (observation.shape[1:] != self._shape or not observation.size):
            return None
        if self.policy.training:
            self.policy.set_training_mode(False)
        rows = observation.reshape(len(observation) if is_batch else 1, -1)
        if self._scale is not None:
            rows = self._scale.standardise(rows)
        values = th.from_numpy(np.array(rows, np.float32, order="C"))
        for layer in self._layers:
            values = layer(values)
        return values, is_batch


def _call_of(module: Any) -> Layer:
    if isinstance(module, nn.Linear):
        weight, bias = module.weight.detach().T, module.bias.detach()
        return lambda rows: th.addmm(bias, rows, weight)
    if isinstance(module, nn.LayerNorm):
        arguments = module.normalized_shape, module.weight.detach(), module.bias.detach(), module.eps
        return lambda rows: th.layer_norm(rows, *arguments)
    return _ACTIVATIONS[type(module)]
