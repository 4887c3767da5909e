"""Every setting, declared once. Construction, overrides at load, assignment, saving and the zoo follow from this."""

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

MAX_ENVS = 65_536
MAX_ATOMS = 10_000
MAX_MEMORY = 1000
# What a setting may go into, after which it cannot be assigned.
NETWORKS, BUFFER, PROCESS = "the networks are built", "the replay buffer is built", "the model is set up"


@dataclass(frozen=True)
class Setting:
    check: Check
    default: object
    fixed_once: str | None
    saved: bool


def _setting(
    check: Check = lambda value: value, default: object = None, fixed_once: str | None = None, saved: bool = True
) -> Any:
    return Setting(check, default, fixed_once, saved)


_SHARE, _POSITIVE = number(0, 1), number(0, above=True)


class OffPolicyOptions:
    """The keywords of every off-policy class."""

    auto_scale: bool | None = _setting(optional(flag), False, NETWORKS)
    memory: int = _setting(checks.flag_or(integer(0, MAX_MEMORY)), False, NETWORKS)
    input_penalty: float = _setting(number(0), 1.0)

    replay_buffer_class: type[ReplayBuffer] | None = _setting(fixed_once=BUFFER)
    replay_buffer_kwargs: Keywords = _setting(keywords, fixed_once=BUFFER)
    optimize_memory_usage: bool = _setting(flag, False, BUFFER)
    prioritized: bool = _setting(flag, False)
    priority_alpha: float = _setting(number(0), 0.6)
    priority_beta: Schedule = _setting(schedule(0, 1), 0.4)
    priority_eps: float = _setting(number(0), 1e-6)
    recency: float = _setting(number(0), 0.0)

    param_noise: bool = _setting(flag, False)
    param_noise_distance: Schedule | None = _setting(optional(schedule(0)))
    param_noise_initial_std: float = _setting(_POSITIVE, 0.1)
    param_noise_factor: float = _setting(number(1), 1.01)
    param_noise_metric: Callable | None = _setting(optional(checks.function), saved=False)
    layer_norm: bool | None = _setting(optional(flag), fixed_once=NETWORKS)
    explorer: Any = _setting(checks.explorer)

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

    backend: str = _setting(choice("auto", "torch", "fused"), "auto")
    stats_window_size: int | None = _setting(optional(integer(0)), 100, saved=False)  # SB3 keeps it as `_...`.
    tensorboard_log: str | None = _setting()
    verbose: int = _setting(default=0)
    policy_kwargs: Keywords = _setting(keywords, fixed_once=NETWORKS)
    seed: int | None = _setting(optional(integer(0, 2**32 - 1)))
    device: th.device = _setting(get_device, "auto", saved=False)


class DiscreteOptions:
    """The further keywords of the classes for discrete actions."""

    double_q: bool = _setting(flag, False)
    dueling: str | None = _setting(optional(checks.dueling), fixed_once=NETWORKS)
    noisy: bool = _setting(flag, False, NETWORKS)
    munchausen: bool = _setting(flag, False)
    use_masking: bool = _setting(flag, False, BUFFER)


class Settings(OffPolicyOptions, DiscreteOptions):
    """The values in effect, which a model's parts read. The model's attributes hold the same.

    A class has those declared below only if its constructor names them, with that class's default.
    """

    learning_rate: Schedule = _setting(schedule(0))
    gamma: Schedule = _setting(schedule(0, 1))
    n_steps: int = _setting(integer(1, 2**24))
    max_grad_norm: float | None = _setting(optional(number(0, above=True, finite=False)))

    buffer_size: int = _setting(integer(1), fixed_once=BUFFER)
    learning_starts: int = _setting(checks.steps_or_never)
    batch_size: int = _setting(integer(1, 2**24))
    tau: float = _setting(_SHARE)
    train_freq: TrainFreq = _setting(checks.train_freq)
    gradient_steps: int = _setting(integer(-1))
    target_update_interval: int = _setting(integer(1))
    huber_delta: float | None = _setting(optional(_POSITIVE))

    exploration_fraction: float = _setting(number(0))
    exploration_initial_eps: float = _setting(_SHARE)
    exploration_final_eps: float = _setting(_SHARE)
    n_atoms: Any = _setting(optional(integer(2, MAX_ATOMS)), fixed_once=NETWORKS)
    v_min: float = _setting(number(), fixed_once=NETWORKS)
    v_max: float = _setting(number(), fixed_once=NETWORKS)
    n_quantiles: Any = _setting(optional(integer(1, MAX_ATOMS)), fixed_once=NETWORKS)
    kappa: float = _setting(number(0))
    cvar_alpha: float = _setting(number(0, 1, above=True))

    action_noise: ActionNoise | None = _setting(optional(checks.action_noise))
    action_noise_std: Schedule | None = _setting(optional(schedule(0)))
    covariance: str = _setting(choice("full", "diag"), fixed_once=NETWORKS)
    critic_learning_rate: Schedule | None = _setting(optional(schedule(0)))
    actor_learning_starts: int = _setting(integer(0))
    saturation_penalty: float = _setting(number(0))
    # With the values that make TD3's update DDPG's.
    policy_delay: int = _setting(integer(1), 1)
    target_policy_noise: float = _setting(number(0), 0.0)
    target_noise_clip: float = _setting(number(0, finite=False), 0.0)
    twin_objective: str = _setting(choice("first", "mean", "min"), "first")
    target_actor: bool = _setting(flag, True)

    target_entropy: float = _setting(checks.number_or_auto)
    top_quantiles_to_drop_per_net: int = _setting(integer(0))
    batch_norm: bool = _setting(flag, False, NETWORKS)
    noise_repeat: int = _setting(integer(1))
    use_sde_at_warmup: bool = _setting(flag)

    gae_lambda: float = _setting(_SHARE)
    ent_coef: float = _setting(checks.number_or_auto)
    vf_coef: float = _setting(number(0))
    normalize_advantage: bool = _setting(flag)
    rms_prop_eps: float = _setting(number(0), fixed_once=NETWORKS, saved=False)
    use_rms_prop: bool = _setting(flag, fixed_once=NETWORKS, saved=False)
    use_sde: bool = _setting(flag, fixed_once=NETWORKS)
    sde_sample_freq: int = _setting(integer(-1))
    rollout_buffer_class: type[RolloutBuffer] | None = _setting(fixed_once=PROCESS)
    rollout_buffer_kwargs: Keywords = _setting(keywords, fixed_once=PROCESS)
    exploration_eps: float | list[float] | None = _setting(optional(checks.one_or_each(_SHARE)))
    exploration_eps_jitter: float = _setting(number(0))
    n_workers: int = _setting(integer(1, MAX_ENVS))
    make_env: Callable | None = _setting(optional(checks.function), saved=False)
    ray_options: Keywords = _setting(keywords, saved=False)

    def __init__(self) -> None:
        vars(self).update({name: setting.default for name, setting in DECLARED.items()})
        self._assigned: dict[str, object] = {}  # Those that the model's class has.
        self.progress_remaining = 1.0

    @property
    def discount(self) -> float:
        """``gamma`` at this point of the run."""
        return checked("gamma", self.gamma(self.progress_remaining), _SHARE) if callable(self.gamma) else self.gamma

    def read(self, attributes: dict[str, object], declared: Mapping[str, Setting]) -> None:
        """Clean a model's attributes in place, and put them all in effect.

        :param declared: The settings of the model's class.
        """
        for name, setting in declared.items():
            if name in attributes and attributes[name] is not self._assigned.get(name, ...):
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
        """Put in effect what has been assigned since the last call, or raise and take the assignment back.

        :param declared: The settings of the model's class.
        :param check: Raises a ``ValueError`` if the setting of this name cannot have the value that it now has here.
        :param apply: Brings in line whatever was made from that setting.
        """
        if all(map(is_, map(attributes.get, self._assigned), self._assigned.values())):
            return
        for name in [name for name, value in self._assigned.items() if attributes.get(name) is not value]:
            before = self._assigned[name]
            try:
                value = checked(name, attributes.get(name), declared[name].check)
                if is_unchanged(value, before):
                    value = before
                attributes[name] = self._assigned[name] = vars(self)[name] = value
                if value is not before:
                    check(name)
                    apply(name)
            except BaseException as error:
                attributes[name] = self._assigned[name] = vars(self)[name] = before
                if type(error) is ValueError:
                    raise ValueError(f"Cannot assign `{name}`: {error}") from error
                raise


def is_unchanged(value: object, before: object) -> bool:
    """Whether giving a setting this value is no change. Any new object counts as one, since it may hold state."""
    if value is before:
        return True
    return isinstance(value, int | float | str | th.device) and repr(value) == repr(before)


def declared_in(*groups: type) -> dict[str, Setting]:
    return {name: value for group in groups for name, value in vars(group).items() if isinstance(value, Setting)}


# The built-in settings. Those that a user's algorithm adds are in its registration.
DECLARED = declared_in(*Settings.__mro__)


def registered_setting(check: Check, inherited: Setting | None) -> Setting:
    """The setting that an algorithm registers with this check.

    :param inherited: The built-in setting of that name, if the algorithm's parent has it. The parent's code relies
        on its check, so a value must pass both.
    """
    if inherited is None:
        return _setting(check)
    return replace(inherited, check=lambda value: inherited.check(check(value)))


def cleaned(name: str, value: object) -> Any:
    """The clean form of a built-in setting, or a ``ValueError`` that names it."""
    return checked(name, value, DECLARED[name].check)
