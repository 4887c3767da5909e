"""The Optuna search spaces. A parameter is named after its option, unless ``convert`` expands it."""

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import optuna

from sb3_ext.zoo.settings import evaluated

# A list is a choice. A pair is a range of floats, searched on a log scale.
_BOOL = [False, True]
_COMMON: dict[str, Any] = {
    "learning_rate": (5e-5, 5e-3),
    "gamma": [0.9, 0.95, 0.98, 0.99, 0.995, 0.999],
    "net_arch": ["64,64", "128,128", "256,256"],
}
_OFF_POLICY = {
    **_COMMON,
    "batch_size": [32, 64, 128, 256],
    "train_freq": [1, 4, 16, 64],
    "updates_per_step": [0.25, 0.5, 1.0],
    "n_steps": [1, 2, 3, 5],
    "prioritized": _BOOL,
    "priority_alpha": (0.3, 0.8),
    "layer_norm": _BOOL,
}
_DISCRETE = {
    **_OFF_POLICY,
    "target_update_interval": [10, 50, 250, 1000, 5000],
    "target": ["plain", "double", "munchausen"],
    "dueling": [None, "avg", "max"],
    "exploration": ["epsilon", "noisy", "param_noise"],
    "exploration_fraction": (0.02, 0.5),
    "exploration_final_eps": (0.005, 0.2),
}
_CONTINUOUS = {
    **_OFF_POLICY,
    "tau": (0.001, 0.05),
    "huber_delta": [None, 1.0, 10.0],
    "noise": ["action", "param"],
    "noise_scale": (0.02, 0.6),
}
_DDPG = {**_CONTINUOUS, "critic_learning_rate": (1e-4, 5e-3)}
_TD3 = {**_DDPG, "policy_delay": [1, 2, 4], "target_policy_noise": (0.02, 0.4), "target_actor": _BOOL}
_ATOMS = {"n_atoms": [21, 51, 101]}
_ACTOR_CRITIC = {
    **_COMMON,
    "n_steps": [5, 8, 16, 32, 64],
    "gae_lambda": [0.9, 0.95, 1.0],
    "ent_coef": (1e-6, 0.05),
    "vf_coef": (0.1, 1.0),
    "max_grad_norm": (0.3, 5.0),
    "normalize_advantage": _BOOL,
}
_SPACES = {
    "ext_dqn": {**_DISCRETE, "huber_delta": [None, 1.0, 10.0]},
    "c51": {**_DISCRETE, **_ATOMS, "target": ["plain", "double"]},
    "ext_qrdqn": {**_DISCRETE, "n_quantiles": [10, 25, 50, 100], "kappa": [0.0, 1.0]},
    "iqn": {**_DISCRETE, "n_quantiles": [8, 16, 32], "kappa": [0.0, 1.0]},
    # The switches that make it Rainbow stay on.
    "rainbow": {name: _DISCRETE[name] for name in (*_OFF_POLICY, "target_update_interval") if name != "prioritized"}
    | _ATOMS,
    "naf": {**_CONTINUOUS, "covariance": ["full", "diag"]},
    "ext_ddpg": _DDPG,
    "ext_td3": _TD3,
    "d4pg": {name: values for name, values in _TD3.items() if name != "huber_delta"} | _ATOMS,
    "ext_a2c": _ACTOR_CRITIC,
    "a3c": _ACTOR_CRITIC,
}

# Parameters that are left out when one of these options is pinned, as they would set it or clash with it.
_EXPLORATION = ("noisy", "param_noise", "explorer", "noise_type", "action_noise", "action_noise_std")
_YIELDS_TO = {
    "updates_per_step": ("train_freq", "gradient_steps"),
    "huber_delta": ("n_atoms",),
    "target": ("double_q", "munchausen"),
    **dict.fromkeys(["exploration", "noise", "noise_scale"], _EXPLORATION),
    **dict.fromkeys(["n_steps", "prioritized", "priority_alpha"], ("replay_buffer_class", "optimize_memory_usage")),
}
# Choices that no space offers. A config that makes one keeps it.
_ALWAYS_PINNED = ("explorer", "noise_type", "action_noise", "replay_buffer_class", "optimize_memory_usage")


@dataclass
class Baseline:
    """What a trial starts from: the config's entry, and the part of it that ``--hyperparams`` gave."""

    entry: dict[str, Any] = field(default_factory=dict)
    given: dict[str, Any] = field(default_factory=dict)

    def pinned(self) -> set[str]:
        inner = evaluated("policy_kwargs", self.given.get("policy_kwargs")) or {}
        return {*self.given, *inner, *(name for name in _ALWAYS_PINNED if self.entry.get(name))}

    def changes(self, sampled: dict[str, Any]) -> dict[str, Any]:
        """What a trial sets. Its ``policy_kwargs`` add to the configured ones, where the zoo would replace them."""
        configured = dict(evaluated("policy_kwargs", self.entry.get("policy_kwargs")) or {})
        if "n_quantiles" in sampled:
            configured.pop("n_quantiles", None)
        given = evaluated("policy_kwargs", self.given.get("policy_kwargs")) or {}
        changes = {name: value for name, value in sampled.items() if name not in self.given}
        return {**changes, "policy_kwargs": {**configured, **sampled.get("policy_kwargs", {}), **given}}


# The zoo tells a sampler nothing of the config, and may run trials in several threads.
BASELINE: ContextVar[Baseline] = ContextVar("BASELINE")


def sample(algo: str, trial: optuna.Trial, *unused: Any) -> dict[str, Any]:
    """An entry of the zoo's sampler table, once given its id."""
    baseline = BASELINE.get(Baseline())
    pinned, params = baseline.pinned(), {}
    for name, values in _SPACES[algo].items():
        if pinned.isdisjoint((name, *_YIELDS_TO.get(name, ()))):
            is_choice = isinstance(values, list)
            params[name] = (
                trial.suggest_categorical(name, values) if is_choice else trial.suggest_float(name, *values, log=True)
            )
    return baseline.changes(convert(params))


def convert(sampled_params: dict[str, Any]) -> dict[str, Any]:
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
