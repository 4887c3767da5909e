"""Sampling a registration's search space. A parameter is named after its option, unless ``convert`` expands it."""

from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field

import optuna

from sb3_ext.registry import Candidates
from sb3_ext.utils.checks import Keywords
from sb3_ext.zoo.settings import evaluated

# Parameters that are left out when one of these options is pinned, as they would set it or clash with it.
_EXPLORATION = ("noisy", "param_noise", "explorer", "noise_type", "action_noise", "action_noise_std")
_YIELDS_TO = {
    "updates_per_step": ("train_freq", "gradient_steps"),
    "huber_delta": ("n_atoms",),
    "target": ("double_q", "munchausen"),
    **dict.fromkeys(["exploration", "noise", "noise_scale"], _EXPLORATION),
    **dict.fromkeys(
        ["n_steps", "prioritized", "priority_alpha", "recency"], ("replay_buffer_class", "optimize_memory_usage")
    ),
}
# Choices that no space offers. A config that makes one keeps it.
_ALWAYS_PINNED = ("explorer", "noise_type", "action_noise", "replay_buffer_class", "optimize_memory_usage")


@dataclass
class Baseline:
    """What a trial starts from: the config's entry, and the part of it that ``--hyperparams`` gave."""

    entry: Keywords = field(default_factory=dict)
    given: Keywords = field(default_factory=dict)

    def pinned(self) -> set[str]:
        inner = evaluated("policy_kwargs", self.given.get("policy_kwargs")) or {}
        return {*self.given, *inner, *(name for name in _ALWAYS_PINNED if self.entry.get(name))}

    def changes(self, sampled: Keywords) -> Keywords:
        """What a trial sets. Its ``policy_kwargs`` add to the configured ones, where the zoo would replace them."""
        configured = dict(evaluated("policy_kwargs", self.entry.get("policy_kwargs")) or {})
        if "n_quantiles" in sampled:
            configured.pop("n_quantiles", None)
        given = evaluated("policy_kwargs", self.given.get("policy_kwargs")) or {}
        changes = {name: value for name, value in sampled.items() if name not in self.given}
        return {**changes, "policy_kwargs": {**configured, **sampled.get("policy_kwargs", {}), **given}}


# The zoo tells a sampler nothing of the config, and may run trials in several threads.
BASELINE: ContextVar[Baseline] = ContextVar("BASELINE")


def sample(space: Mapping[str, Candidates], trial: optuna.Trial, *unused: object) -> Keywords:
    """An entry of the zoo's sampler table, once given its space."""
    baseline = BASELINE.get(Baseline())
    pinned, params = baseline.pinned(), {}
    for name, values in space.items():
        if pinned.isdisjoint((name, *_YIELDS_TO.get(name, ()))):
            if isinstance(values, list):
                params[name] = trial.suggest_categorical(name, values)
            else:
                params[name] = trial.suggest_float(name, *values, log=True)
    return baseline.changes(convert(params))


def convert(sampled_params: Keywords) -> Keywords:
    """A trial's parameters as options."""
    options = dict(sampled_params)
    if widths := options.pop("net_arch", None):
        options["policy_kwargs"] = {"net_arch": [int(width) for width in widths.split(",")]}
    if ratio := options.pop("updates_per_step", None):
        options["gradient_steps"] = max(round(ratio * options["train_freq"]), 1)
    if target := options.pop("target", None):
        options.update(double_q=target == "double", munchausen=target == "munchausen")
    if exploration := options.pop("exploration", None):
        noisy = exploration == "noisy"
        options.update(noisy=noisy, param_noise=exploration == "param_noise", exploration_initial_eps=float(not noisy))
        if noisy:
            options["exploration_final_eps"] = 0.0
    if noise := options.pop("noise", None):
        options.update(param_noise=noise == "param", action_noise_std=None)
        options["param_noise_distance" if noise == "param" else "action_noise_std"] = options.pop("noise_scale")
    return options
