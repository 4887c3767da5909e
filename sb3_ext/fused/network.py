"""A torch network run through ``sb3_ext.fused.mlp.Pass``: its inputs, its noise and its optimiser."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from torch import nn

from sb3_ext._jit import kernel
from sb3_ext._spaces import Observations, Random, map_observations
from sb3_ext.fused.flat import FlatAdam, FlatParameters
from sb3_ext.fused.matmul import aligned_zeros
from sb3_ext.fused.mlp import Pass, layers_of
from sb3_ext.policies.layers import NoisyLinear, draw_noise

_MAX_PASSES = 16


@kernel
def _add_noise(values: np.ndarray, noise: np.ndarray, layout: np.ndarray, noisy: np.ndarray) -> None:
    """``layout`` has a row for each noisy layer: where its parameters start, its inputs and its outputs."""
    at = 0
    for start, n_in, n_out in layout:
        size = (n_in + 1) * n_out
        mean, sigma, out = values[start:], values[start + size :], noisy[start:]
        noise_in = noise[at : at + n_in]
        for i in range(n_out):
            noise_out, bias = noise[at + n_in + i], n_in * n_out + i
            row_mean, row_sigma, row = mean[i * n_in :], sigma[i * n_in :], out[i * n_in :]
            for j in range(len(noise_in)):
                row[j] = row_mean[j] + row_sigma[j] * (noise_out * noise_in[j])
            out[bias] = mean[bias] + sigma[bias] * noise_out
        at += n_in + n_out


@kernel
def _sigma_gradients(grads: np.ndarray, noise: np.ndarray, layout: np.ndarray) -> None:
    at = 0
    for start, n_in, n_out in layout:
        mean, sigma = grads[start:], grads[start + (n_in + 1) * n_out :]
        noise_in = noise[at : at + n_in]
        for i in range(n_out):
            noise_out, bias = noise[at + n_in + i], n_in * n_out + i
            row_mean, row = mean[i * n_in :], sigma[i * n_in :]
            for j in range(len(noise_in)):
                row[j] = row_mean[j] * (noise_out * noise_in[j])
            sigma[bias] = mean[bias] * noise_out
        at += n_in + n_out


@kernel
def _side_by_side(features: np.ndarray, actions: np.ndarray, inputs: np.ndarray) -> None:
    if len(actions) != len(inputs) or features.shape[1] + actions.shape[1] != inputs.shape[1]:
        raise ValueError("A batch's observations and actions do not have the shapes that the critic takes")
    for b in range(len(inputs)):
        for j in range(features.shape[1]):
            inputs[b, j] = features[b, j]
        for j in range(actions.shape[1]):
            inputs[b, features.shape[1] + j] = actions[b, j]


def mlps_of(network: nn.Module) -> list[nn.Sequential]:
    return [child for child in network.children() if isinstance(child, nn.Sequential)]


class FusedNetwork:
    """:param network: One of our networks with a flattening extractor; a critic may hold several MLPs."""

    def __init__(self, network: Any, optimizer: th.optim.Optimizer | None = None):
        self.network = network
        self.flat = FlatParameters(network)
        self.adam = None if optimizer is None else FlatAdam(optimizer, self.flat)
        self.mlps = [layers_of(mlp) for mlp in mlps_of(network)]
        space = network.observation_space
        self._only_flattens = isinstance(space, spaces.Box | spaces.MultiBinary) and not is_image_space(space)
        self._scale = network.options.get("auto_scale")
        self._passes: dict[tuple, Pass] = {}

        self.shifted = aligned_zeros(len(self.flat.values))
        noisy = [module for module in network.modules() if isinstance(module, NoisyLinear)]
        rows = [(self.flat.start(layer.weight), layer.in_features, layer.out_features) for layer in noisy]
        self._noise_layout = np.array(rows, np.int64).reshape(-1, 3)
        self._noise = np.zeros(self._noise_layout[:, 1:].sum(), np.float32)
        self._all_noisy = 4 * len(noisy) == len(self.flat.parameters)
        self.is_shifted = False

    def features(self, observations: Observations) -> np.ndarray:
        if self._only_flattens:
            rows: Any = observations
            rows = rows if rows.ndim == 2 else rows.reshape(len(rows), -1)
            return np.asarray(rows, np.float32) if self._scale is None else self._scale.standardise(rows)
        tensors = map_observations(lambda array: th.from_numpy(np.ascontiguousarray(array)), observations)
        return self.network.extract_features(tensors, self.network.features_extractor).numpy()

    def perturb(self, perturbation: np.ndarray | None, rng: Random | None = None) -> None:
        """Until the next call, add ``perturbation`` to the weights, or with ``rng`` the noisy layers' noise."""
        self.is_shifted = True
        if perturbation is not None:
            np.add(self.flat.values, perturbation, self.shifted)
        elif rng is not None and len(self._noise):
            if not self._all_noisy:
                self.shifted[:] = self.flat.values
            self._noise = draw_noise(len(self._noise), rng)
            _add_noise(self.flat.values, self._noise, self._noise_layout, self.shifted)
        else:
            self.is_shifted = False

    def run(
        self, features: np.ndarray, actions: np.ndarray | None = None, mlp: int = 0, end: int | None = None
    ) -> Pass:
        """A forward pass up to the layer ``end``, whose arrays hold until the next one of the same size."""
        key = len(features), self.is_shifted, mlp, end
        run = self._passes.get(key)
        if run is None:
            if len(self._passes) >= _MAX_PASSES * len(self.mlps):
                self._passes.clear()
            weights = self.shifted if self.is_shifted else self.flat.values
            shape = len(features), self.mlps[mlp][0].linear.in_features
            run = self._passes[key] = Pass(self.mlps[mlp][:end], self.flat, weights, shape)
        if actions is None:
            run.inputs[...] = features
        else:
            _side_by_side(features, actions, run.inputs)
        run.forward()
        return run

    def step(self, max_norm: float | None) -> None:
        """Apply the gradients that the backward passes left."""
        assert self.adam is not None
        if len(self._noise):
            _sigma_gradients(self.flat.grads, self._noise, self._noise_layout)
        self.adam.step(max_norm)
