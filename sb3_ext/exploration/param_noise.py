"""Exploration by adaptive noise in parameter space (Plappert et al. 2018).

Each environment acts with the network's current weights plus a Gaussian perturbation, which it keeps for an episode.
The effect of a perturbation is its *distance*: how much it changes the network's outputs on a sample of observations.
As in the paper, the standard deviation adapts slowly, so that the distance stays near a target. In addition, each
episode's perturbation is measured, and drawn again at a corrected scale if its distance is far off.
"""

import math
from statistics import fmean

import numpy as np
from torch import nn

from sb3_ext.envs.observations import select_rows
from sb3_ext.exploration.explorer import Explorer, Step
from sb3_ext.settings import Settings
from sb3_ext.utils.type_aliases import Observations, State

# The standard deviation adapts once in this many steps, since each time costs two passes over a batch.
_ADAPT_EVERY = 50
# An episode's perturbation is accepted if its distance is within this factor of the target.
_ACCEPTED_FACTOR = 2
# The search for such a perturbation ends after this many draws, which bounds its time.
_MAX_DRAWS = 10
# One correction assumes the distance to be off by at most this factor. A distance near 0 says little about the scale.
_MAX_CORRECTION = 100.0
# These keep a target that cannot be reached from driving the standard deviation to 0 or to infinity.
_MIN_STD = 1e-8
_MAX_STD = 1e3
# The parameters of these layers are not perturbed.
_NORMALISATION_LAYERS = (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm, nn.modules.batchnorm._NormBase)

# A seed and a standard deviation. A perturbation follows from these, so they are all that needs saving.
_Draw = tuple[int, float]
_NO_PERTURBATION: _Draw = (0, 0.0)
# The observations on which distances are measured: as the network takes them, and raw.
_Probe = tuple[Observations, Observations]


def epsilon_distance(epsilon: float, n_actions: int) -> float:
    """Return the KL divergence from a greedy policy to the same policy with epsilon-greedy exploration."""
    return -math.log(1 - epsilon + epsilon / n_actions)


def action_distance(clean: np.ndarray, perturbed: np.ndarray) -> float:
    """Return the root-mean-square difference between two batches of continuous actions, each ``(B, D)``."""
    return math.sqrt(np.square(clean - perturbed).mean())


def softmax_distance(clean: np.ndarray, perturbed: np.ndarray) -> float:
    """Return the mean KL divergence from the softmax of the clean Q-values ``(B, A)`` to that of the perturbed ones."""
    log_clean = clean - np.logaddexp.reduce(clean, axis=1, keepdims=True, dtype=float)
    log_perturbed = perturbed - np.logaddexp.reduce(perturbed, axis=1, keepdims=True, dtype=float)
    divergences = (np.exp(log_clean) * (log_clean - log_perturbed)).sum(axis=1)
    return max(float(divergences.mean()), 0.0)  # Rounding can take it below 0.


class ParameterNoise(Explorer):
    """The explorer for ``param_noise=True``.

    :param settings: The model's settings.
    :param network: The network that acts.
    :param discrete: Whether its outputs are the scores of discrete actions, and not continuous actions.
    """

    def __init__(self, settings: Settings, network: nn.Module, discrete: bool):
        self.settings = settings
        self.discrete = discrete
        self.std = settings.param_noise_initial_std
        self.distance = math.nan  # As measured at the latest adaptation.
        self.adapted_at = 0  # When that was, in units of `_ADAPT_EVERY` steps.

        norm_layers = [module for module in network.modules() if isinstance(module, _NORMALISATION_LAYERS)]
        fixed_ids = {id(parameter) for layer in norm_layers for parameter in layer.parameters()}
        flags = [np.full(parameter.numel(), id(parameter) not in fixed_ids) for parameter in network.parameters()]
        self.movable = np.concatenate(flags)  # For each entry of the flattened parameters, whether it is perturbed.

        # By the environment's index: the draw for its current episode, and the perturbation that follows from it.
        self.draws: dict[int, _Draw] = {}
        self.perturbations: dict[int, np.ndarray] = {}

    def act(self, step: Step) -> np.ndarray:
        """Return the greedy action of each environment's own perturbed network."""
        period = step.num_timesteps // _ADAPT_EVERY
        if period != self.adapted_at:
            self.adapted_at = period
            self._adapt_std(step)

        outputs = []
        for index in range(step.n_envs):
            if index not in self.draws:
                self.draws[index] = self._draw_near_target(step)
            if index not in self.perturbations:
                self.perturbations[index] = self._perturbation(self.draws[index])
            observation = select_rows(step.observations, slice(index, index + 1))
            outputs.append(step._behaviour.outputs(observation, self.perturbations[index]))
        step.log("param_noise_std", self.std)
        return step._behaviour.actions.choose(np.concatenate(outputs), step.action_masks)

    def reset(self, env_index: int) -> None:
        """Drop the environment's perturbation, so that its new episode gets another."""
        self.draws.pop(env_index, None)
        self.perturbations.pop(env_index, None)

    def get_state(self) -> State:
        """Return the state of the adaptation, and each environment's draw."""
        return {"std": self.std, "distance": self.distance, "adapted_at": self.adapted_at, "draws": dict(self.draws)}

    def set_state(self, state: State) -> None:
        """Take back what ``get_state`` gave. The perturbations are computed again when they are needed."""
        self.std = float(state["std"])
        self.distance = float(state["distance"])
        self.adapted_at = state["adapted_at"]
        self.draws = dict(state["draws"])
        self.perturbations = {}

    def _perturbation(self, draw: _Draw) -> np.ndarray:
        """Return what a draw adds to the network's flattened parameters."""
        seed, std = draw
        noise = np.random.default_rng(seed).standard_normal(len(self.movable), np.float32)
        return noise * self.movable * np.float32(std)

    def _distance_of(self, draw: _Draw, step: Step, probe: _Probe, clean: np.ndarray) -> float:
        """Measure a draw's distance from the ``clean`` outputs on ``probe``. It may be NaN or infinite."""
        behaviour = step._behaviour
        observations, raw_observations = probe
        with np.errstate(all="ignore"):
            perturbed = behaviour.outputs(observations, self._perturbation(draw))
            if self.settings.param_noise_metric is not None:
                if self.discrete:  # The user's metric gets values in the environment's units.
                    clean = behaviour.return_scaling.in_env_units(clean)
                    perturbed = behaviour.return_scaling.in_env_units(perturbed)
                return float(self.settings.param_noise_metric(raw_observations, clean, perturbed))
            if not self.discrete:
                return action_distance(clean, perturbed)
            borders = np.cumsum(behaviour.actions.sizes)[:-1]
            clean_by_branch = np.split(clean, borders, axis=1)
            perturbed_by_branch = np.split(perturbed, borders, axis=1)
            return fmean(map(softmax_distance, clean_by_branch, perturbed_by_branch))

    def _adapt_std(self, step: Step) -> None:
        """Measure a fresh draw, and move the standard deviation towards the target by ``param_noise_factor``."""
        probe = step._noise_probe()
        observations, _ = probe
        clean = step._behaviour.outputs(observations)
        draw = (_new_seed(step.rng), self.std)
        self.distance = self._distance_of(draw, step, probe, clean)

        target = step._noise_target()
        factor = self.settings.param_noise_factor
        std = self.std * factor if self.distance <= target else self.std / factor
        self.std = float(np.clip(std, _MIN_STD, _MAX_STD))
        step.log("param_noise_distance", self.distance)
        step.log("param_noise_target", target)

    def _draw_near_target(self, step: Step) -> _Draw:
        """Search for a draw whose distance is near the target. Failing that, accept a smaller one, but no larger."""
        target = step._noise_target()
        if target <= 0:
            return _NO_PERTURBATION
        probe = step._noise_probe()
        observations, _ = probe
        clean = step._behaviour.outputs(observations)
        # KL grows with the square of the scale, so correcting by the plain ratio would overshoot back and forth.
        is_kl = self.discrete and self.settings.param_noise_metric is None
        exponent = 0.5 if is_kl else 1.0

        std = self.std
        for _ in range(_MAX_DRAWS):
            draw = (_new_seed(step.rng), std)
            distance = self._distance_of(draw, step, probe, clean)
            if target / _ACCEPTED_FACTOR <= distance <= _ACCEPTED_FACTOR * target:
                break
            ratio = 1 / _MAX_CORRECTION
            if math.isfinite(distance):
                ratio = target / max(distance, target / _MAX_CORRECTION)
            std = min(std * ratio**exponent, _MAX_STD)

        if math.isfinite(distance) and distance <= _ACCEPTED_FACTOR * target:
            return draw
        return _NO_PERTURBATION


def _new_seed(rng: np.random.Generator) -> int:
    """Draw a seed that a float64, and so any reader of JSON, holds exactly."""
    return int(rng.integers(2**53))
