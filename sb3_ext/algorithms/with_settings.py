"""The part of ``Algorithm`` that checks a model's settings and puts them into effect.

``sb3_ext.settings`` declares the settings. Each is an ordinary attribute of the model, and the trainer has a checked
copy that its parts read. A value gets there in one of three ways:

- From the constructor or from a file. ``_setting_up`` then reads all of them at once.
- By assignment, as in ``model.gamma = 0.9``. ``__setattr__`` checks and applies it, or raises and changes nothing.
- As an override at ``load``. That is the first way, followed by ``_apply_override``.

An algorithm takes part by extending ``_complete_settings``, ``_check_settings`` and ``_apply_setting``.
"""

from collections import deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import ClassVar

import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_ext.envs import space_checks
from sb3_ext.policies.base import Policy
from sb3_ext.registry import Registration, has_built_in_networks, setting_names, settings_of
from sb3_ext.settings import BUFFER, DECLARED, MAX_ENVS, NETWORKS
from sb3_ext.training.base import BaseTrainer
from sb3_ext.utils.checks import Keywords, checked, integer
from sb3_ext.utils.user_code import is_built_in

# The methods that SB3 calls during a run. While the user has replaced none of them, a trainer may skip them for speed.
SB3_HOOKS = (
    "collect_rollouts",
    "_sample_action",
    "_update_info_buffer",
    "_store_transition",
    "_on_step",
    "_update_current_progress_remaining",
    "train",
    "_update_learning_rate",
    "dump_logs",
    "predict",
)


class WithSettings(BaseAlgorithm):
    """A model whose settings are checked, and can be assigned at any time."""

    registration: ClassVar[Registration]
    _trainer: BaseTrainer

    # ---- What an algorithm extends

    def _complete_settings(self) -> None:
        """Fill in the settings whose defaults depend on other settings. Called once, as the model is set up."""

    def _check_settings(self) -> None:
        """Raise a ``ValueError`` for settings that clash with each other or with the environment."""

    def _reject_unused_arguments(self, names: Collection[str]) -> None:
        """Raise a ``ValueError`` if one of these settings, which the caller has just given, would have no effect.

        This is apart from ``_check_settings`` because a file that holds such a value must still open.
        """

    def _apply_setting(self, name: str) -> None:
        """Update whatever was built from the setting ``name``, which has a new value."""
        if name == "learning_rate":
            self._setup_lr_schedule()
        elif name == "seed":
            self.set_random_seed(self.seed)
        elif name == "stats_window_size":
            size = vars(self)["stats_window_size"]
            self._stats_window_size = size
            if self.ep_info_buffer is not None and self.ep_success_buffer is not None:
                self.ep_info_buffer = deque(self.ep_info_buffer, maxlen=size)
                self.ep_success_buffer = deque(self.ep_success_buffer, maxlen=size)

    def _apply_override(self, name: str) -> None:
        """Apply a setting that the caller of ``load`` has changed, after the file's state has been restored.

        That state was built from the old value, so the new value is applied as if it had been assigned.
        """
        is_fixed = settings_of(type(self))[name].fixed_once is not None
        was_applied_in_set_up = is_fixed or name in ("seed", "expert")
        if not was_applied_in_set_up:
            self._apply_setting(name)

    def _settings_displaced_by(self, name: str, value: object) -> Keywords:
        """Return new values for the other settings that must give way when ``name`` is assigned or overridden."""
        return {}

    @classmethod
    def _aliases(cls) -> Collection[str]:
        """List the model's attributes that are only shortcuts into the policy, such as ``q_net``."""
        return ()

    # ---- Setting up

    def _set_up_new_model(self) -> None:
        """Finish a constructor: build the model, and reject the arguments that have no effect."""
        if self.env is None:
            raise ValueError("`env` must be an environment or the id of one, not None")
        self._setup_model()
        self._reject_unused_arguments(setting_names(type(self)))

    @contextmanager
    def _setting_up(self) -> Iterator[None]:
        """Wrap the body of ``_setup_model``: check all settings before it, and watch for assignments after it.

        ``_setup_model`` runs at the end of the constructor, and in ``load`` once the file's attributes are assigned.
        """
        trainer = self._trainer
        declared = settings_of(type(self))
        trainer.is_set_up = False
        vars(trainer).pop("actions", None)  # The action space may have been assigned since they were first needed.
        self.n_envs = checked("n_envs", self.n_envs, integer(1, MAX_ENVS))
        self.num_timesteps = checked("num_timesteps", self.num_timesteps, integer(0))

        trainer.settings.read(vars(self), declared)
        self._complete_settings()
        trainer.settings.read(vars(self), declared)
        self._check_settings()

        trainer.normalization.follow(self.env)
        if has_built_in_networks(self):
            # SB3's networks need discrete spaces to start at 0. The built-in policies subtract the start.
            subtracts_start = issubclass(self.policy_class, Policy)
            space_checks.check_for_built_in_networks(
                self.observation_space, trainer.actions.space, counts_from_start=subtracts_start
            )
        if "stats_window_size" in vars(self):
            self._apply_setting("stats_window_size")

        yield

        trainer.settings.read(vars(self), declared)  # Building the networks may have changed some.
        trainer.is_set_up = True

    # ---- Assignment

    def __setattr__(self, name: str, value: object) -> None:
        """Make the assignment take effect, or raise. It must never be accepted and then ignored."""
        if name in SB3_HOOKS:  # A callback may replace a hook in the middle of a run.
            self._trainer.driver.calls_hooks = True

        is_setting = name in settings_of(type(self))
        is_watched = is_setting or name in DECLARED or name in ("env", "policy_class") or name in self._aliases()
        if not is_watched or not self._trainer.is_set_up:
            object.__setattr__(self, name, value)
        elif is_setting:
            self._assign_setting(name, value)
        elif name == "env" and value is not None and not self._can_use_env_directly(value):
            self.set_env(value)  # type: ignore[arg-type]
        else:
            if value is not getattr(self, name, None):
                self._reject_ignored_assignment(name, value)
            object.__setattr__(self, name, value)

    def _assign_setting(self, name: str, value: object) -> None:
        """Assign one of this class's settings, on a model that is set up."""
        if name == "demonstrations":  # A new table's columns must be in the order that the model has learnt.
            value = self._trainer.names.aligned(value, self.action_space, has_env=self.env is not None)
        for other_name, other_value in self._settings_displaced_by(name, value).items():
            setattr(self, other_name, other_value)
        object.__setattr__(self, name, value)
        self._apply_changed_settings()

    def _can_use_env_directly(self, env: object) -> bool:
        """Whether ``env`` needs nothing from ``set_env``: no wrapping, and no hand-over of normalisation statistics."""
        if not isinstance(env, VecEnv) or unwrap_vec_normalize(env) is not self._vec_normalize_env:
            return False
        normalization = self._trainer.normalization
        return normalization.saved is None and normalization.gymnasium_state() is None

    def _reject_ignored_assignment(self, name: str, value: object) -> None:
        """Raise for a new value of an attribute that looks like a setting, but that nothing would read."""
        if name in self._aliases() and value is not getattr(self.policy, name, None):
            raise ValueError(
                f"Cannot assign `{name}`: it is only a shortcut into the policy. Load weights into the network with "
                "`load_state_dict`, or assign a new network to the attribute of `model.policy`."
            )
        if name == "policy_class":
            raise ValueError(f"Cannot assign `{name}`: it is fixed once {NETWORKS}. Give it to the constructor.")
        # Another algorithm's setting. The user's subclass may have its own use for the name.
        if name in DECLARED and is_built_in(type(self)):
            raise ValueError(
                f"Cannot assign `{name}`: {type(self).__name__} has no such setting. It belongs to another algorithm."
            )

    def _apply_changed_settings(self) -> None:
        """Check and apply each setting whose attribute has changed.

        Runs and saves call this too, since code that writes to ``vars(model)`` goes around ``__setattr__``.
        """
        if self._trainer.is_set_up:
            declared = settings_of(type(self))
            self._trainer.settings.follow(vars(self), declared, self._check_new_value, self._apply_setting)

    def _check_new_value(self, name: str) -> None:
        """Raise if the setting cannot have the value that was just assigned.

        ``Settings.follow`` starts the message with "Cannot assign", and puts the old value back.
        """
        fixed_once = settings_of(type(self))[name].fixed_once
        if fixed_once == BUFFER:  # A loaded model builds its buffer only at first use.
            is_fixed = getattr(self._trainer, "built_buffer", None) is not None
        else:
            is_fixed = fixed_once is not None
        if is_fixed:
            raise ValueError(f"it is fixed once {fixed_once}. Give it to the constructor.")

        # Making a tensor resolves "cuda" to "cuda:0", which is how the policy names its device.
        if name == "device" and th.empty(0, device=self.device).device != self.policy.device:
            raise ValueError(
                "the networks are on another device. Save the model, and open it with `load(path, device=...)`."
            )

        self._check_settings()
        self._reject_unused_arguments([name])
        if name == "backend":
            self._check_backend()

    # ---- The backend

    @property
    def active_backend(self) -> str:
        """The backend that will compute the next update: ``"fused"`` or ``"torch"``."""
        return "fused" if self._trainer.backend.is_fused(self._trainer.plain_policy()) else "torch"

    def _check_backend(self) -> None:
        """Raise if the user asked for ``backend="fused"`` and this model cannot use it."""
        if self._trainer.settings.backend == "fused":
            self.active_backend  # noqa: B018  Reading it raises the error, with the reason.
