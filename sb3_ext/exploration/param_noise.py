"""Adaptive noise in parameter space (Plappert et al. 2018)."""

import math
from statistics import fmean

import numpy as np
from torch import nn

from sb3_ext.envs.observations import take
from sb3_ext.exploration.explorer import Explorer, Step
from sb3_ext.settings import Settings
from sb3_ext.utils.type_aliases import Observations, State

_ADAPT_EVERY = 50
_MAX_DRAWS = 10
# A distance near 0 says little about the scale that would be right.
_MAX_RESCALE = 100.0
# Keeps a target that cannot be reached from driving the scale to 0 or to infinity.
_STD_RANGE = (1e-8, 1e3)
_NORMALISATION = (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm, nn.modules.batchnorm._NormBase)


def epsilon_distance(epsilon: float, n_actions: int) -> float:
    """The KL divergence from a greedy policy to its epsilon-greedy twin."""
    return -math.log(1 - epsilon + epsilon / n_actions)


def action_distance(clean: np.ndarray, perturbed: np.ndarray) -> float:
    """Root-mean-square difference."""
    return math.sqrt(np.square(clean - perturbed).mean())


def softmax_distance(clean: np.ndarray, perturbed: np.ndarray) -> float:
    """Mean KL divergence from the softmax of the clean Q-values to that of the perturbed ones."""
    log_clean, log_perturbed = (
        q - np.logaddexp.reduce(q, axis=1, keepdims=True, dtype=float) for q in (clean, perturbed)
    )
    return max(float((np.exp(log_clean) * (log_clean - log_perturbed)).sum(axis=1).mean()), 0.0)


class ParameterNoise(Explorer):
    """Each environment acts with the current weights plus a perturbation that it keeps for an episode."""

    def __init__(self, settings: Settings, network: nn.Module, discrete: bool):
        self.settings, self.discrete = settings, discrete
        self.std = settings.param_noise_initial_std
        self.distance = math.nan
        self.adapted_at = 0
        in_norm_layers = {
            id(p) for module in network.modules() if isinstance(module, _NORMALISATION) for p in module.parameters()
        }
        self.movable = np.concatenate([np.full(p.numel(), id(p) not in in_norm_layers) for p in network.parameters()])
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
                self.draws[env] = self._draw(step)
            if env not in self.perturbations:
                self.perturbations[env] = self._perturbation(*self.draws[env])
            observation = take(step.observations, slice(env, env + 1))
            outputs.append(step._behaviour.outputs(observation, self.perturbations[env]))
        step.log("param_noise_std", self.std)
        return step._behaviour.actions.choose(np.concatenate(outputs), step.action_masks)

    def reset(self, env_index: int) -> None:
        self.draws.pop(env_index, None)
        self.perturbations.pop(env_index, None)

    def get_state(self) -> State:
        return {"std": self.std, "distance": self.distance, "adapted_at": self.adapted_at, "draws": dict(self.draws)}

    def set_state(self, state: State) -> None:
        self.std, self.distance, self.adapted_at = float(state["std"]), float(state["distance"]), state["adapted_at"]
        self.draws, self.perturbations = dict(state["draws"]), {}

    def _perturbation(self, seed: int, std: float) -> np.ndarray:
        return (
            np.random.default_rng(seed).standard_normal(len(self.movable), np.float32) * self.movable * np.float32(std)
        )

    def _measure(self, step: Step, probe: tuple[Observations, ...], clean: np.ndarray, seed: int, std: float) -> float:
        observations, raw_observations = probe
        with np.errstate(all="ignore"):
            perturbed = step._behaviour.outputs(observations, self._perturbation(seed, std))
            if self.settings.param_noise_metric is not None:
                pair = (
                    map(step._behaviour.scaling.in_env_units, (clean, perturbed))
                    if self.discrete
                    else (clean, perturbed)
                )
                return float(self.settings.param_noise_metric(raw_observations, *pair))
            if not self.discrete:
                return action_distance(clean, perturbed)
            ends = np.cumsum(step._behaviour.actions.sizes)[:-1]
            return fmean(map(softmax_distance, np.split(clean, ends, axis=1), np.split(perturbed, ends, axis=1)))

    def _adapt(self, step: Step) -> None:
        probe = step._noise_probe()
        self.distance = self._measure(step, probe, step._behaviour.outputs(probe[0]), _seed(step.rng), self.std)
        target, factor = step._noise_target(), self.settings.param_noise_factor
        self.std = float(np.clip(self.std * factor if self.distance <= target else self.std / factor, *_STD_RANGE))
        step.log("param_noise_distance", self.distance)
        step.log("param_noise_target", target)

    def _draw(self, step: Step) -> tuple[int, float]:
        """A perturbation whose distance is within a factor of 2 of the target, if a few tries find one."""
        target = step._noise_target()
        if target <= 0:
            return 0, 0.0
        probe = step._noise_probe()
        clean = step._behaviour.outputs(probe[0])
        # KL grows with the square of the scale, so its plain ratio would overshoot back and forth for ever.
        exponent = 0.5 if self.discrete and self.settings.param_noise_metric is None else 1.0
        std = self.std
        for _ in range(_MAX_DRAWS):
            draw = _seed(step.rng), std
            distance = self._measure(step, probe, clean, *draw)
            if target / 2 <= distance <= 2 * target:
                break
            ratio = target / max(distance, target / _MAX_RESCALE) if math.isfinite(distance) else 1 / _MAX_RESCALE
            std = min(std * ratio**exponent, _STD_RANGE[1])
        return draw if math.isfinite(distance) and distance <= 2 * target else (0, 0.0)


def _seed(rng: np.random.Generator) -> int:
    return int(rng.integers(2**53))
