"""Adaptive noise in parameter space (Plappert et al. 2018)."""

import math
from typing import Any, Protocol

import numpy as np
import torch as th
from torch import nn

from sb3_ext._spaces import Observations, take
from sb3_ext.exploration.explorer import Explorer, Step

_ADAPT_EVERY = 50
_MAX_DRAWS = 10
# A distance near 0 says little about the scale that would be right.
_MAX_RESCALE = 100.0
# Keeps a target that cannot be reached from driving the scale to 0 or to infinity.
_STD_RANGE = (1e-8, 1e3)
_NORMALISATION = (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm, nn.modules.batchnorm._NormBase)


class Perturbable(Protocol):
    """What parameter noise needs from a model."""

    param_noise_factor: float
    param_noise_metric: Any

    def _policy_outputs(self, observations: Observations, perturbation: np.ndarray | None = None) -> np.ndarray: ...
    def _choose(self, outputs: np.ndarray, masks: np.ndarray | None) -> np.ndarray: ...
    def _probe_observations(self) -> tuple[Observations, Observations]: ...
    def _target_distance(self) -> float: ...


def action_distance(clean: np.ndarray, perturbed: np.ndarray) -> float:
    """Root-mean-square difference."""
    return math.sqrt(np.square(clean - perturbed).mean())


def softmax_distance(clean: np.ndarray, perturbed: np.ndarray) -> float:
    """Mean KL divergence from the softmax of the clean Q-values to that of the perturbed ones."""
    log_clean, log_perturbed = (
        q - np.logaddexp.reduce(q, axis=1, keepdims=True, dtype=float) for q in (clean, perturbed)
    )
    return max(float((np.exp(log_clean) * (log_clean - log_perturbed)).sum(axis=1).mean()), 0.0)


def perturbed_parameters(network: nn.Module, perturbation: np.ndarray) -> dict[str, th.Tensor]:
    """The network's parameters by name, plus a flat vector laid out in their order."""
    named = dict(network.named_parameters())
    parts = th.from_numpy(perturbation).split([parameter.numel() for parameter in named.values()])
    return {name: p + part.view(p.shape).to(p) for (name, p), part in zip(named.items(), parts, strict=True)}


class ParameterNoise(Explorer):
    """Each environment acts with the current weights plus a perturbation that it keeps for an episode."""

    def __init__(self, model: Perturbable, network: nn.Module, initial_std: float, discrete: bool):
        self.model, self.discrete = model, discrete
        self.std = initial_std
        self.distance = math.nan
        self.adapted_at = 0
        spared = {
            id(p) for module in network.modules() if isinstance(module, _NORMALISATION) for p in module.parameters()
        }
        self.movable = np.concatenate([np.full(p.numel(), id(p) not in spared) for p in network.parameters()])
        # A perturbation follows from its seed and scale, which are all that needs saving.
        self.draws: dict[int, tuple[int, float]] = {}
        self.perturbations: dict[int, np.ndarray] = {}

    def act(self, step: Step) -> np.ndarray:
        if step.num_timesteps // _ADAPT_EVERY != self.adapted_at:
            self.adapted_at = step.num_timesteps // _ADAPT_EVERY
            self._adapt(step)
        outputs = []
        for env in range(step.n_envs):
            if env not in self.draws:
                self.draws[env] = self._draw(step.rng)
            if env not in self.perturbations:
                self.perturbations[env] = self._perturbation(*self.draws[env])
            observation = take(step.observations, slice(env, env + 1))
            outputs.append(self.model._policy_outputs(observation, self.perturbations[env]))
        step.log("param_noise_std", self.std)
        return self.model._choose(np.concatenate(outputs), step.action_masks)

    def reset(self, env_index: int) -> None:
        self.draws.pop(env_index, None)
        self.perturbations.pop(env_index, None)

    def get_state(self) -> dict[str, Any]:
        return {"std": self.std, "distance": self.distance, "adapted_at": self.adapted_at, "draws": dict(self.draws)}

    def set_state(self, state: dict[str, Any]) -> None:
        self.std, self.distance, self.adapted_at = float(state["std"]), float(state["distance"]), state["adapted_at"]
        self.draws, self.perturbations = dict(state["draws"]), {}

    def _perturbation(self, seed: int, std: float) -> np.ndarray:
        return (
            np.random.default_rng(seed).standard_normal(len(self.movable), np.float32) * self.movable * np.float32(std)
        )

    def _measure(self, probe: tuple[Observations, Observations], clean: np.ndarray, seed: int, std: float) -> float:
        observations, raw_observations = probe
        with np.errstate(all="ignore"):
            perturbed = self.model._policy_outputs(observations, self._perturbation(seed, std))
            if self.model.param_noise_metric is not None:
                return float(self.model.param_noise_metric(raw_observations, clean, perturbed))
            return (softmax_distance if self.discrete else action_distance)(clean, perturbed)

    def _adapt(self, step: Step) -> None:
        probe = self.model._probe_observations()
        self.distance = self._measure(probe, self.model._policy_outputs(probe[0]), _seed(step.rng), self.std)
        target, factor = self.model._target_distance(), self.model.param_noise_factor
        self.std = float(np.clip(self.std * factor if self.distance <= target else self.std / factor, *_STD_RANGE))
        step.log("param_noise_distance", self.distance)
        step.log("param_noise_target", target)

    def _draw(self, rng: np.random.Generator) -> tuple[int, float]:
        """A perturbation whose distance is within a factor of 2 of the target, if a few tries find one."""
        target = self.model._target_distance()
        if target <= 0:
            return 0, 0.0
        probe = self.model._probe_observations()
        clean = self.model._policy_outputs(probe[0])
        # KL grows with the square of the scale, so its plain ratio would overshoot back and forth for ever.
        exponent = 0.5 if self.discrete and self.model.param_noise_metric is None else 1.0
        std = self.std
        for _ in range(_MAX_DRAWS):
            draw = _seed(rng), std
            distance = self._measure(probe, clean, *draw)
            if target / 2 <= distance <= 2 * target:
                break
            ratio = target / max(distance, target / _MAX_RESCALE) if math.isfinite(distance) else 1 / _MAX_RESCALE
            std = min(std * ratio**exponent, _STD_RANGE[1])
        return draw if math.isfinite(distance) and distance <= 2 * target else (0, 0.0)


def _seed(rng: np.random.Generator) -> int:
    return int(rng.integers(2**53))
