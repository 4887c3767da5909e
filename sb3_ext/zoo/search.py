"""Sample hyperparameters for the zoo's ``--optimize``, from the search space in an algorithm's registration.

Optuna draws *parameters*, and the constructor takes *options*. Most parameters are named after their option.
``convert`` expands the others, such as ``exploration``, which sets several options at once. An option that the user
has given is *pinned*, and is not searched.
"""

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field

import optuna
from optuna.distributions import CategoricalChoiceType, CategoricalDistribution

from sb3_ext.registry import Candidates
from sb3_ext.utils.checks import Keywords
from sb3_ext.zoo.settings import evaluated

_EXPLORATION_OPTIONS = ("noisy", "param_noise", "explorer", "noise_type", "action_noise", "action_noise_std")
_BUFFER_OPTIONS = ("replay_buffer_class", "optimize_memory_usage")
# A parameter is not searched if one of these options is pinned, because it would set that option or clash with it.
_CONFLICTS = {
    "updates_per_step": ("train_freq", "gradient_steps"),
    "huber_delta": ("n_atoms",),
    "target": ("double_q", "munchausen"),
    "exploration": _EXPLORATION_OPTIONS,
    "noise": _EXPLORATION_OPTIONS,
    "noise_scale": _EXPLORATION_OPTIONS,
    "n_steps": _BUFFER_OPTIONS,
    "prioritized": _BUFFER_OPTIONS,
    "priority_alpha": _BUFFER_OPTIONS,
    "recency": _BUFFER_OPTIONS,
}
# No search space offers these options, so they also count as pinned when it is the config that sets them.
_PINNED_BY_CONFIG = ("explorer", "noise_type", "action_noise", *_BUFFER_OPTIONS)


@dataclass
class Baseline:
    """What a trial starts from: the config's entry, and the part of it that ``--hyperparams`` gave."""

    entry: Keywords = field(default_factory=dict)
    given: Keywords = field(default_factory=dict)

    def pinned(self) -> set[str]:
        """Give the names of the options that are not searched, including keys of a given ``policy_kwargs``."""
        by_config = [name for name in _PINNED_BY_CONFIG if self.entry.get(name)]
        return {*self.given, *_policy_kwargs(self.given), *by_config}

    def changes(self, sampled: Keywords) -> Keywords:
        """Give the options that a trial sets: the sampled ones that the user has not given.

        Sampled ``policy_kwargs`` add to the configured ones, where the zoo would replace them.
        """
        policy_kwargs = _policy_kwargs(self.entry)
        if "n_quantiles" in sampled:  # It can be set in either place.
            policy_kwargs.pop("n_quantiles", None)
        policy_kwargs.update(sampled.get("policy_kwargs", {}))
        policy_kwargs.update(_policy_kwargs(self.given))
        changes = {name: value for name, value in sampled.items() if name not in self.given}
        changes["policy_kwargs"] = policy_kwargs
        return changes


def _policy_kwargs(options: Keywords) -> Keywords:
    """Give the ``policy_kwargs`` among some options as a new dict. A config may have them as text."""
    return dict(evaluated("policy_kwargs", options.get("policy_kwargs")) or {})


# The baseline of the running trial. The zoo tells a sampler nothing of the config, and may run trials in threads.
BASELINE: ContextVar[Baseline] = ContextVar("BASELINE")


def sample(space: Mapping[str, Candidates], trial: optuna.Trial, *unused: object) -> Keywords:
    """Draw the options of one trial. With ``space`` bound, this is a sampler for the zoo's table.

    :param space: For each parameter, a list of choices, or a range ``(low, high)`` to draw from on a log scale.
    """
    baseline = BASELINE.get(Baseline())
    pinned = baseline.pinned()
    earlier_choices = _earlier_choices(trial.study)
    params = {}
    for name, candidates in space.items():
        if name in pinned or pinned.intersection(_CONFLICTS.get(name, ())):
            continue
        if isinstance(candidates, list):
            params[name] = trial.suggest_categorical(name, earlier_choices.get(name, candidates))
        else:
            params[name] = trial.suggest_float(name, *candidates, log=True)
    return baseline.changes(convert(params))


def _earlier_choices(study: optuna.Study) -> dict[str, Sequence[CategoricalChoiceType]]:
    """Give the choices that a study's trials have drawn from, by parameter. Optuna refuses to change them.

    They differ from today's if an earlier version began the study.
    """
    choices: dict[str, Sequence[CategoricalChoiceType]] = {}
    for trial in study.get_trials(deepcopy=False):
        for name, distribution in trial.distributions.items():
            if isinstance(distribution, CategoricalDistribution):
                choices.setdefault(name, distribution.choices)
    return choices


def convert(sampled_params: Keywords) -> Keywords:
    """Turn a trial's parameters into the constructor's options."""
    options = dict(sampled_params)

    widths = options.pop("net_arch", None)  # Text such as "64,64", since Optuna stores only plain values.
    if widths:
        options["policy_kwargs"] = {"net_arch": [int(width) for width in widths.split(",")]}

    updates_per_step = options.pop("updates_per_step", None)
    if updates_per_step:
        options["gradient_steps"] = max(round(updates_per_step * options["train_freq"]), 1)

    target = options.pop("target", None)
    if target:
        options["double_q"] = target == "double"
        options["munchausen"] = target == "munchausen"

    exploration = options.pop("exploration", None)
    if exploration:
        options["noisy"] = exploration == "noisy"
        options["param_noise"] = exploration == "param_noise"
        if exploration == "noisy":  # Noisy networks take the place of epsilon-greedy.
            options["exploration_initial_eps"] = 0.0
            options["exploration_final_eps"] = 0.0
        else:
            options["exploration_initial_eps"] = 1.0

    noise = options.pop("noise", None)
    if noise:
        scale = options.pop("noise_scale")
        options["param_noise"] = noise == "param"
        if noise == "param":
            options["action_noise_std"] = None
            options["param_noise_distance"] = scale
        else:
            options["action_noise_std"] = scale
    return options
