"""Every built-in setting, declared once, and the object that holds the values in effect.

A setting is a constructor argument that stays as an attribute of the model. Its declaration here gives its check,
whether it can be assigned later, and whether it is saved. The constructor, ``load``, assignment, ``save`` and the zoo
all go by that. What a setting means is described in the docstring of the algorithm that takes it.

To add a setting, declare it in one of the three classes below. If that is ``Settings``, also name it in an algorithm's
constructor. The trainer's parts then read it as ``settings.name``.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from operator import is_
from typing import Any

import torch as th
from stable_baselines3.common.buffers import ReplayBuffer, RolloutBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import TrainFreq
from stable_baselines3.common.utils import get_device

from sb3_ext.schedules import Schedule
from sb3_ext.utils import checks
from sb3_ext.utils.checks import Check, Keywords, checked, choice, flag, integer, keywords, number, optional, schedule

# Upper limits far above any real use. They keep a mistyped or damaged value from taking all of the RAM.
MAX_ENVS = 65_536
MAX_ATOMS = 10_000  # Also for quantiles.
MAX_MEMORY = 1000  # The number of steps in `memory=`.
_MAX_STEPS_OR_SAMPLES = 2**24  # For `n_steps` and `batch_size`.
_MAX_SEED = 2**32 - 1  # The largest that NumPy's global generator takes.

# The moments after which some settings cannot be assigned. Each completes the message "it is fixed once ...".
NETWORKS = "the networks are built"
BUFFER = "the replay buffer is built"
SET_UP = "the model is set up"

_SHARE = number(0, 1)
_POSITIVE = number(0, above=True)


@dataclass(frozen=True)
class Setting:
    """The declaration of one setting.

    :param check: Converts a value as a user or YAML gives it to its clean form, or raises a ``ValueError``.
    :param default: The value if none is given. A constructor that names the setting has its own default instead.
    :param fixed_once: The moment after which it cannot be assigned, or ``None`` if it always can.
    :param saved: Whether a model's file holds it.
    """

    check: Check
    default: object
    fixed_once: str | None
    saved: bool


def _unchecked(value: object) -> object:
    return value


def _setting(
    check: Check = _unchecked, default: object = None, *, fixed_once: str | None = None, saved: bool = True
) -> Any:
    """Declare a setting. The result is typed ``Any``, so that the attribute can be annotated with its value's type."""
    return Setting(check, default, fixed_once, saved)


class OffPolicyOptions:
    """The settings that every off-policy class takes as ``**options``."""

    # The networks' inputs and outputs
    auto_scale: bool | None = _setting(optional(flag), False, fixed_once=NETWORKS)
    memory: int = _setting(checks.flag_or(integer(0, MAX_MEMORY)), False, fixed_once=NETWORKS)
    input_penalty: float = _setting(number(0), 1.0)

    # Experience replay
    replay_buffer_class: type[ReplayBuffer] | None = _setting(fixed_once=BUFFER)
    replay_buffer_kwargs: Keywords = _setting(keywords, fixed_once=BUFFER)
    optimize_memory_usage: bool = _setting(flag, False, fixed_once=BUFFER)
    prioritized: bool = _setting(flag, False)
    priority_alpha: float = _setting(number(0), 0.6)
    priority_beta: Schedule = _setting(schedule(0, 1), 0.4)
    priority_eps: float = _setting(number(0), 1e-6)
    recency: float = _setting(number(0), 0.0)

    # Exploration
    param_noise: bool = _setting(flag, False)
    param_noise_distance: Schedule | None = _setting(optional(schedule(0)))
    param_noise_initial_std: float = _setting(_POSITIVE, 0.1)
    param_noise_factor: float = _setting(number(1), 1.01)
    param_noise_metric: Callable | None = _setting(optional(checks.function), saved=False)
    layer_norm: bool | None = _setting(optional(flag), fixed_once=NETWORKS)
    explorer: Any = _setting(checks.explorer)

    # Imitation, and learning from logs
    expert: object = _setting(saved=False)
    expert_prob: Schedule | None = _setting(optional(schedule(0, 1)))
    expert_target_prob: Schedule | None = _setting(optional(schedule(0, 1)))
    bc_weight: Schedule | None = _setting(optional(schedule(0)))
    q_filter: bool = _setting(flag, False)
    expert_margin: float = _setting(number(0), 0.8)
    demonstrations: object = _setting(saved=False)
    demo_ratio: float = _setting(_SHARE, 0.25)
    pretrain_steps: int = _setting(integer(0), 0)
    conservatism: float = _setting(number(0), 1.0)

    # Running and logging
    backend: str = _setting(choice("auto", "torch", "fused"), "auto")
    # SB3's own attribute for this, `_stats_window_size`, is the one that is saved.
    stats_window_size: int | None = _setting(optional(integer(0)), 100, saved=False)
    tensorboard_log: str | None = _setting()
    verbose: int = _setting(default=0)
    policy_kwargs: Keywords = _setting(keywords, fixed_once=NETWORKS)
    seed: int | None = _setting(optional(integer(0, _MAX_SEED)))
    device: th.device = _setting(get_device, "auto", saved=False)


class DiscreteOptions:
    """The further settings that the off-policy classes for discrete actions take as ``**options``."""

    double_q: bool = _setting(flag, False)
    dueling: str | None = _setting(optional(checks.dueling), fixed_once=NETWORKS)
    noisy: bool = _setting(flag, False, fixed_once=NETWORKS)
    munchausen: bool = _setting(flag, False)
    center_returns: bool = _setting(flag, True, fixed_once=NETWORKS)
    use_masking: bool = _setting(flag, False, fixed_once=BUFFER)


class OnPolicyOptions:
    """The settings that every on-policy class takes as ``**options``. They mean what they do in the other classes."""

    auto_scale = OffPolicyOptions.auto_scale
    memory = OffPolicyOptions.memory
    use_masking = DiscreteOptions.use_masking
    backend = OffPolicyOptions.backend


class Settings(OffPolicyOptions, DiscreteOptions):
    """The checked values that are in effect in one model. The trainer's parts share this object, and read it.

    On the class, each attribute is a declaration. On an instance it is the value, which the model's attribute of the
    same name holds too. An algorithm has one of the settings below only if its constructor names it. The others keep
    their declared defaults, so that shared code can read any setting.
    """

    # All algorithms
    learning_rate: Schedule = _setting(schedule(0))
    gamma: Schedule = _setting(schedule(0, 1))
    n_steps: int = _setting(integer(1, _MAX_STEPS_OR_SAMPLES))
    max_grad_norm: float | None = _setting(optional(number(0, above=True, finite=False)))

    # Off-policy algorithms
    buffer_size: int = _setting(integer(1), fixed_once=BUFFER)
    learning_starts: int = _setting(checks.steps_or_never)
    batch_size: int = _setting(integer(1, _MAX_STEPS_OR_SAMPLES))
    tau: float = _setting(_SHARE)
    train_freq: TrainFreq = _setting(checks.train_freq)
    gradient_steps: int = _setting(integer(-1))
    target_update_interval: int = _setting(integer(1))
    huber_delta: float | None = _setting(optional(_POSITIVE))

    # Epsilon-greedy exploration
    exploration_fraction: float = _setting(number(0))
    exploration_initial_eps: float = _setting(_SHARE)
    exploration_final_eps: float = _setting(_SHARE)

    # Distributions of returns
    n_atoms: Any = _setting(optional(integer(2, MAX_ATOMS)), fixed_once=NETWORKS)
    v_min: float = _setting(number(), fixed_once=NETWORKS)
    v_max: float = _setting(number(), fixed_once=NETWORKS)
    n_quantiles: Any = _setting(optional(integer(1, MAX_ATOMS)), fixed_once=NETWORKS)
    kappa: float = _setting(number(0))
    cvar_alpha: float = _setting(number(0, 1, above=True))

    # Continuous actions
    action_noise: ActionNoise | None = _setting(optional(checks.action_noise))
    action_noise_std: Schedule | None = _setting(optional(schedule(0)))
    covariance: str = _setting(choice("full", "diag"), fixed_once=NETWORKS)
    critic_learning_rate: Schedule | None = _setting(optional(schedule(0)))
    actor_learning_starts: int = _setting(integer(0))
    saturation_penalty: float = _setting(number(0))

    # TD3. DDPG shares its update rule and does not take these, so their defaults here turn that rule into DDPG's.
    policy_delay: int = _setting(integer(1), 1)
    target_policy_noise: float = _setting(number(0), 0.0)
    target_noise_clip: float = _setting(number(0, finite=False), 0.0)
    twin_objective: str = _setting(choice("first", "mean", "min"), "first")
    target_actor: bool = _setting(flag, True)

    # SAC and TQC
    target_entropy: float = _setting(checks.number_or_auto)
    top_quantiles_to_drop_per_net: int = _setting(integer(0))
    batch_norm: bool = _setting(flag, False, fixed_once=NETWORKS)
    noise_repeat: int = _setting(integer(1))
    warm_up_repeat: int | None = _setting(optional(integer(1)))
    use_sde_at_warmup: bool = _setting(flag)

    # On-policy algorithms. SAC has `ent_coef`, `use_sde` and `sde_sample_freq` too.
    gae_lambda: float = _setting(_SHARE)
    ent_coef: float = _setting(checks.number_or_auto)
    vf_coef: float = _setting(number(0))
    normalize_advantage: bool = _setting(flag)
    rms_prop_eps: float = _setting(number(0), fixed_once=NETWORKS, saved=False)
    use_rms_prop: bool = _setting(flag, fixed_once=NETWORKS, saved=False)
    use_sde: bool = _setting(flag, fixed_once=NETWORKS)
    sde_sample_freq: int = _setting(integer(-1))
    rollout_buffer_class: type[RolloutBuffer] | None = _setting(fixed_once=SET_UP)
    rollout_buffer_kwargs: Keywords = _setting(keywords, fixed_once=SET_UP)
    exploration_eps: float | list[float] | None = _setting(optional(checks.one_or_each(_SHARE)))
    exploration_eps_jitter: float = _setting(number(0))

    # PPO, which also has `batch_size`
    n_epochs: int = _setting(integer(1))
    clip_range: Schedule = _setting(schedule(0))
    clip_range_vf: Schedule | None = _setting(optional(schedule(0)))
    target_kl: float | None = _setting(optional(number(0)))

    # A3C
    n_workers: int = _setting(integer(1, MAX_ENVS))
    make_env: Callable | None = _setting(optional(checks.function), saved=False)
    ray_options: Keywords = _setting(keywords, saved=False)

    def __init__(self) -> None:
        vars(self).update({name: setting.default for name, setting in DECLARED.items()})
        # The last accepted value of each setting that the model's class has. A change is found by comparing with it.
        self._assigned: dict[str, object] = {}
        # The argument of all schedules. It falls from 1 to 0 over a run.
        self.progress_remaining = 1.0

    @property
    def discount(self) -> float:
        """The value of ``gamma`` at this point of the run."""
        if callable(self.gamma):
            return checked("gamma", self.gamma(self.progress_remaining), _SHARE)
        return self.gamma

    def read(self, attributes: dict[str, object], declared: Mapping[str, Setting]) -> None:
        """Check all of a model's settings, and put them into effect. This is for a model that is being set up.

        :param attributes: ``vars(model)``. Its values are replaced by their clean forms.
        :param declared: The settings of the model's class.
        """
        for name, setting in declared.items():
            if name not in attributes:
                continue
            is_clean = name in self._assigned and attributes[name] is self._assigned[name]
            if not is_clean:
                attributes[name] = checked(name, attributes[name], setting.check)
        self._assigned = {name: attributes.get(name) for name in declared}
        vars(self).update(self._assigned)

    def follow(
        self,
        attributes: dict[str, object],
        declared: Mapping[str, Setting],
        check: Callable[[str], None],
        apply: Callable[[str], None],
    ) -> None:
        """Put into effect each setting that was assigned since the last call, or raise and restore its old value.

        :param attributes: ``vars(model)``. Its values are replaced by their clean forms.
        :param declared: The settings of the model's class.
        :param check: Given a setting's name, raises a ``ValueError`` if its new value does not suit the model.
        :param apply: Given a setting's name, updates whatever was built from it.
        """
        # With a callback this runs before every round of updates, so the usual case of no change is found in C.
        if all(map(is_, map(attributes.get, self._assigned), self._assigned.values())):
            return

        changed = [name for name, value in self._assigned.items() if attributes.get(name) is not value]
        for name in changed:
            old_value = self._assigned[name]
            try:
                new_value = checked(name, attributes.get(name), declared[name].check)
                if is_unchanged(new_value, old_value):
                    self._store(attributes, name, old_value)
                else:
                    self._store(attributes, name, new_value)
                    check(name)
                    apply(name)
            except BaseException as error:
                self._store(attributes, name, old_value)
                if type(error) is ValueError:
                    raise ValueError(f"Cannot assign `{name}`: {error}") from error
                raise

    def _store(self, attributes: dict[str, object], name: str, value: object) -> None:
        """Write a value to the model's attributes, to the record of accepted values, and to this object."""
        attributes[name] = value
        self._assigned[name] = value
        vars(self)[name] = value


def is_unchanged(value: object, before: object) -> bool:
    """Whether ``value`` is no change from ``before``. An equal object that may hold state counts as a change."""
    if value is before:
        return True
    # By `repr`, which tells 1 from 1.0 and True.
    return isinstance(value, int | float | str | th.device) and repr(value) == repr(before)


def declared_in(*groups: type) -> dict[str, Setting]:
    """Collect the settings that these classes declare in their own bodies, by name."""
    return {name: value for group in groups for name, value in vars(group).items() if isinstance(value, Setting)}


# All built-in settings. Those that the user's algorithm adds are in its registration.
DECLARED = declared_in(*Settings.__mro__)


def registered_setting(check: Check, inherited: Setting | None) -> Setting:
    """Declare a setting that the user's algorithm passes to ``register``.

    :param check: The user's check.
    :param inherited: The built-in setting of that name, if the algorithm's parent has it. The parent's code relies
        on its own check, so a value must then pass both.
    """
    if inherited is None:
        return _setting(check)
    return replace(inherited, check=lambda value: inherited.check(check(value)))


def cleaned(name: str, value: object) -> Any:
    """Check a value of a built-in setting and return its clean form, or raise a ``ValueError`` that names it."""
    return checked(name, value, DECLARED[name].check)
