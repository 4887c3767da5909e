"""What every algorithm here adds to SB3's base class: settings that are followed, a frame for runs, and safe files."""

import warnings
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import wraps
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, TypeVar

import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.save_util import recursive_getattr
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback
from stable_baselines3.common.utils import get_system_info
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_ext._as_trained import is_as_trained
from sb3_ext._checks import checked, integer
from sb3_ext._spaces import Observations, map_observations
from sb3_ext._vec_envs import as_vec_env
from sb3_ext.algorithms import onnx_export, playing, rebuild, spaces
from sb3_ext.algorithms.inspection import (
    built_in_class,
    finish_loading,
    has_built_in_networks,
    normalization_of,
    setting_names,
)
from sb3_ext.policies.base import Policy
from sb3_ext.saving import classes, model_files, normalization, state_keys
from sb3_ext.saving.archive import Source
from sb3_ext.settings import BUFFER, DECLARED, MAX_ENVS, NETWORKS
from sb3_ext.training.collector import check_finite
from sb3_ext.training.parts import Parts

Method = TypeVar("Method")
SelfAlgorithm = TypeVar("SelfAlgorithm", bound="Algorithm")


def arguments(local_names: dict[str, Any]) -> dict[str, Any]:
    """A constructor's ``locals()`` as keywords for its parent's, with ``**options`` spread out."""
    named = {name: value for name, value in local_names.items() if name not in ("self", "__class__", "args", "options")}
    return {**named, **local_names.get("options", {})}


class _ClassMethodOnly(classmethod):
    def __get__(self, instance: Any, owner: Any = None) -> Any:
        method = super().__get__(instance, owner)

        @wraps(method)
        def refuse(*args: Any, **kwargs: Any) -> NoReturn:
            raise TypeError(
                "`load` returns a new model, and would leave the one that it is called on as it was. "
                f"Write `model = {type(instance).__name__}.load(path)`, or `model.set_parameters(path)`."
            )

        return method if instance is None else refuse


def _not_on_an_instance(method: Method) -> Method:
    return _ClassMethodOnly(method.__func__)  # type: ignore[attr-defined, return-value]


class Algorithm(BaseAlgorithm):
    """Goes ahead of an SB3 algorithm class. Its attributes are SB3's, its settings, and ``_parts``."""

    # The classes of `sb3_ext.settings` whose names the constructor takes as `**options`.
    _option_groups: ClassVar[tuple[type, ...]] = ()
    # The attributes whose assignment is looked at. Training assigns others at every step.
    _watched: ClassVar[frozenset[str]] = frozenset({*DECLARED, "env", "policy_class"})
    _last_obs: Any
    _last_original_obs: Any

    if TYPE_CHECKING:

        def __getattr__(self, setting: str) -> Any: ...

    def __init__(self, *args: Any, **kwargs: Any):
        self._parts = self._make_parts()
        self._logger = Logger(None, [])  # For hooks that are called without `learn`.
        # The statistics that the model was loaded with, until an environment carries it.
        self._normalization: dict[str, Any] | None = None
        super().__init__(*args, **kwargs)

    def _make_parts(self) -> Parts:
        return Parts()

    # ---- Settings

    def _set_up_new_model(self) -> None:
        if self.env is None:
            raise ValueError("`env` must be an environment or the id of one, not None")
        self._setup_model()
        self._check_given(setting_names(type(self)))

    @contextmanager
    def _setting_up(self) -> Iterator[None]:
        """Goes around the body of ``_setup_model``, which runs after the constructor and after a load alike."""
        parts, names = self._parts, setting_names(type(self))
        parts.is_set_up = False
        self.n_envs = checked("n_envs", self.n_envs, integer(1, MAX_ENVS))
        self.num_timesteps = checked("num_timesteps", self.num_timesteps, integer(0))
        parts.settings.read(vars(self), names)
        self._complete_settings()
        parts.settings.read(vars(self), names)
        self._check_settings()
        parts.gym_watch.meet(self.env)
        if has_built_in_networks(self):
            is_ours = issubclass(self.policy_class, Policy)
            spaces.check_for_built_in_networks(self.observation_space, self.action_space, counts_from_start=is_ours)
        if "stats_window_size" in vars(self):
            self._apply_setting("stats_window_size")
        yield
        parts.settings.read(vars(self), names)
        parts.is_set_up = True

    def _complete_settings(self) -> None:
        """Fill in the attributes whose defaults depend on others."""

    def _check_settings(self) -> None:
        """Refuse settings that do not go together, or with the environment."""

    def _check_given(self, names: Collection[str]) -> None:
        """Refuse settings that the caller has just given in vain. Those that a file holds must open all the same."""

    def _apply_setting(self, name: str) -> None:
        """Bring in line whatever was made from a setting that has been assigned."""
        if name == "learning_rate":
            self._setup_lr_schedule()
        elif name == "seed":
            self.set_random_seed(self.seed)
        elif name == "stats_window_size":
            self._stats_window_size = size = self.stats_window_size
            if self.ep_info_buffer is not None and self.ep_success_buffer is not None:
                self.ep_info_buffer = deque(self.ep_info_buffer, size)
                self.ep_success_buffer = deque(self.ep_success_buffer, size)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self._watched or "_parts" not in vars(self) or not self._parts.is_set_up:
            object.__setattr__(self, name, value)
        elif name in setting_names(type(self)):
            object.__setattr__(self, name, value)
            self._follow_settings()
        elif name == "env" and value is not None and not self._fits_as_it_is(value):
            self.set_env(value)
        else:
            if value is not getattr(self, name, None):
                self._check_attribute(name, value)
            object.__setattr__(self, name, value)

    def _fits_as_it_is(self, env: GymEnv) -> bool:
        """Whether nothing but the attribute has to change for the model to use this environment."""
        if not isinstance(env, VecEnv) or unwrap_vec_normalize(env) is not self._vec_normalize_env:
            return False
        return self._normalization is None and self._parts.gym_watch.state() is None

    def _check_attribute(self, name: str, value: Any) -> None:
        """Refuse a new value for what is not one of this class's settings, if nothing would read it."""
        if name in self._aliases() and value is not getattr(self.policy, name, None):
            raise ValueError(
                f"Cannot assign `{name}`: it only points into the policy. Load weights into the network with "
                "`load_state_dict`, or assign a new one to `model.policy`'s attribute."
            )
        if name == "policy_class":
            raise ValueError(f"Cannot assign `{name}`: it is fixed once {NETWORKS}. Give it to the constructor.")
        if name in DECLARED and type(self) is built_in_class(type(self)):  # A subclass may use the name itself.
            raise ValueError(f"Cannot assign `{name}`: {type(self).__name__} has no such setting")

    def _follow_settings(self) -> None:
        if self._parts.is_set_up:
            self._parts.settings.follow(vars(self), self._check_assigned, self._apply_setting)

    def _check_assigned(self, name: str) -> None:
        moment = DECLARED[name].fixed_once
        if moment is not None and (moment != BUFFER or vars(self).get("replay_buffer") is not None):
            raise ValueError(f"it is fixed once {moment}. Give it to the constructor.")
        if name == "device" and th.empty(0, device=self.device).device != self.policy.device:
            raise ValueError("the networks are elsewhere. Save the model, and open it with `load(path, device=...)`.")
        self._check_settings()
        self._check_given([name])
        if name == "backend":
            self._check_backend()

    def _check_backend(self) -> None:
        if self.backend == "fused":
            self._parts.backend.is_fused(self._plain_policy())  # It raises if not.

    @property
    def active_backend(self) -> str:
        """``"fused"`` or ``"torch"``: what computes the next update."""
        return "fused" if self._parts.backend.is_fused(self._plain_policy()) else "torch"

    def _plain_policy(self) -> Any:
        """``torch.compile`` only wraps a policy's ``forward``, which a replay has no use for."""
        return self.policy._modules.get("_orig_mod", self.policy)

    def _rule(self) -> Any:
        return self._parts.backend.rule_for(self._plain_policy())

    def _observed(self, observation: Observations) -> Observations:
        """A caller's observations as the networks take them."""
        if observation is self._last_obs or is_as_trained(self) or (state := normalization_of(self)) is None:
            return observation
        return self._parts.intake(observation, state, self._vec_normalize_env)

    # ---- The frame of a run

    def set_random_seed(self, seed: int | None = None) -> None:
        """As in SB3. After ``load``, it takes the place of the file's seed."""
        super().set_random_seed(seed)
        if seed is not None:
            self._parts.generators.forget_load()

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        spaces.check_storable(getattr(env, "single_observation_space", getattr(env, "observation_space", None)))
        return as_vec_env(env, verbose, monitor_wrapper)

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        """As in SB3, also from a callback. The model gives it the statistics that it was trained under, if any."""
        self._parts.driver.finish_step()
        if (state := normalization_of(self)) is not None and (self._normalization or self.num_timesteps):
            env = normalization.attach(self._wrap_env(env, self.verbose), state, force_reset or not self._normalization)
        was_set_up, self._parts.is_set_up = self._parts.is_set_up, False  # Or assigning `env` would lead back here.
        try:
            super().set_env(env, force_reset=False)
        finally:
            self._parts.is_set_up = was_set_up
        self._normalization = None
        self._parts.gym_watch.meet(self.env)
        if force_reset:
            self._cut_episodes()
            self._last_obs = None

    @contextmanager
    def _run(
        self,
        total_timesteps: int,
        callback: MaybeCallback,
        log_interval: int | None,
        tb_log_name: str,
        reset_num_timesteps: bool,
        progress_bar: bool,
        set_up: Callable[..., tuple[int, BaseCallback]] | None = None,
    ) -> Iterator[tuple[BaseCallback, Iterator[int]]]:
        """Goes around every way of training. Gives the callback, and the rounds that are to be played."""
        driver, watch = self._parts.driver, self._parts.gym_watch
        if self.env is not None:
            done = 0 if reset_num_timesteps else self.num_timesteps
            self._check_run(done, 1 - done / max(done + total_timesteps, 1))
        has_user_code = callback is not None or type(self) is not built_in_class(type(self))
        with driver.running(has_user_code), normalization.training(self.env), watch.running(self.env):
            total_timesteps, callback = (set_up or self._setup_learn)(
                total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
            )
            variables = dict(locals())
            try:
                with playing.in_evaluations(self, callback):
                    callback.on_training_start(variables, globals())
                    rounds = driver.rounds(lambda: self.num_timesteps < total_timesteps)
                    with self._parts.backend.running(self._plain_policy(), has_user_code):
                        yield callback, rounds if watch.state() is None else watch.noting(rounds)
                    callback.on_training_end()
            finally:
                self._parts.collector.note_position(self.num_timesteps)
                del variables["callback"]  # That cycle would keep a dropped model until the garbage collector runs.

    def _check_run(self, num_timesteps: int, progress_remaining: float) -> None:
        """Refuse a run that would start at this point, before it has changed anything."""

    def _carries_on(self, reset_num_timesteps: bool) -> bool:
        """Whether a run that starts now goes on with the open episodes."""
        if self.env is None:
            raise ValueError("The model has no environment: pass `env=` when loading it, or call `set_env`")
        self._parts.driver.finish_step()
        if self._parts.collector.was_moved(self.env, self.num_timesteps):
            self._last_obs = None
        return not reset_num_timesteps and self._last_obs is not None

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        parts, carries_on = self._parts, self._carries_on(reset_num_timesteps)
        self._follow_settings()
        if not carries_on:
            parts.driver.drop_rollout()
        # Before the reset, since an environment may draw from the global generators.
        parts.generators.start_run(carries_on, is_seeded=parts.settings.seed is not None)
        with nullcontext() if carries_on else self._resetting():
            result = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar)
        self._join(self.env, result[1])
        return result

    def _join(self, env: Any, callback: BaseCallback | None = None) -> None:
        if getattr(env.unwrapped, "has_gaps", False) and (reason := self._why_no_gaps()):
            raise ValueError(
                f"{reason} cannot leave out the step after an episode's end, which is no transition in this vector "
                "environment. Make it with `autoreset_mode=AutoresetMode.SAME_STEP`, or use SB3's `make_vec_env`."
            )
        self._parts.collector.join(env, self.num_timesteps, callback)

    def _why_no_gaps(self) -> str | None:
        return type(self).__name__

    @contextmanager
    def _resetting(self) -> Iterator[None]:
        """Goes around a reset that puts its observations in ``_last_obs``."""
        normalizer = self._vec_normalize_env
        with self._parts.collector.resetting(normalizer):
            yield
            observations, self._last_obs = map_observations(np.array, self._last_obs), None
            check_finite(self.num_timesteps, observations if normalizer is None else normalizer.old_obs)
        self._last_obs, self._last_episode_starts = observations, np.ones(self.n_envs, bool)
        self._begin_episodes()

    def _begin_episodes(self) -> None:
        """Called after all environments were reset."""

    def _cut_episodes(self) -> None:
        """End the open episodes as a time limit would, so that no return runs on into what comes next."""

    def _env_to_step(self) -> VecEnv:
        """The model's environment, standing at ``_last_obs``. A callback may have used or replaced it."""
        parts, env = self._parts, self.env
        assert env is not None
        was_moved = parts.driver.user_code_may_run and parts.collector.was_moved(env, self.num_timesteps)
        if was_moved:
            warnings.warn(
                "A callback stepped or reset the training environment, so its episodes are cut short there. "
                "Evaluate on an environment of its own.",
                stacklevel=2,
            )
        if was_moved or self._last_obs is None:
            self._cut_episodes()
            with self._resetting():
                self._last_obs = env.reset()
        if env is not parts.collector.env:
            self._join(env)
        return env

    def _step_env(self, env: VecEnv, actions: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        parts, num_timesteps = self._parts, self.num_timesteps + env.num_envs
        try:
            results = parts.collector.step(env, self._vec_normalize_env, actions, num_timesteps)
        except BaseException:
            self._last_obs = None  # Nobody knows where they stand, so the next `learn` resets them.
            raise
        if (gaps := parts.collector.gaps) is not None:
            parts.driver.gaps += (n_gaps := int(np.count_nonzero(gaps)))
            num_timesteps -= n_gaps
        self.num_timesteps = num_timesteps
        if parts.driver.user_code_may_run:
            parts.collector.note_position(num_timesteps)
        return results

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        # The last rollout may overshoot, which must not push a schedule past its end.
        self._current_progress_remaining = max(1.0 - num_timesteps / max(total_timesteps, 1), 0.0)
        self._parts.settings.progress_remaining = self._current_progress_remaining

    # ---- Files

    @classmethod
    def _aliases(cls) -> Iterable[str]:
        """The attributes that only point into the policy."""
        return ()

    def _excluded_save_params(self) -> list[str]:
        unsaved = [name for name in setting_names(type(self)) if not DECLARED[name].saved]
        rebuilt = ["_parts", "lr_schedule", "exploration_schedule", *self._aliases()]
        return [*super()._excluded_save_params(), *unsaved, *rebuilt]

    def _saved_entries(self) -> dict[str, Any]:
        """What ``save`` chooses from: the attributes, and the state of the parts."""
        parts = self._parts
        parts.driver.finish_step()
        self._follow_settings()
        if parts.collector.was_moved(self.env, self.num_timesteps) and not parts.driver.is_running:
            self._last_obs = None
        entries = {**vars(self), "_normalization": normalization_of(self)}
        return entries | state_keys.as_entries(parts.get_state())

    def save(self, path: Source, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """Save the model as a zip file. Your classes are saved as names, and only what is not data is pickled.

        A save that fails or is killed leaves an earlier file whole; a kill leaves a hidden ``.partial`` file too.
        Ctrl-C waits for it to finish. If the earlier file cannot be replaced, as on Windows while it is open, an
        ``OSError`` names the new one, which is kept. A model never replaces a buffer, nor a buffer a model.

        :param path: A path (``.zip`` is added if its name has no dot, as in SB3) or a binary file object.
        :param exclude: Further attributes to leave out.
        :param include: Attributes to save that would be left out.
        """
        attributes = self._saved_entries()
        state_dicts, variables = self._get_torch_save_params()
        left_out = {*(exclude or ()), *self._excluded_save_params()} - set(include or ())
        left_out |= {name.split(".")[0] for name in state_dicts + variables}
        built_in = built_in_class(type(self))
        header = {"algorithm": built_in.__name__}
        if type(self) is not built_in:
            header |= {"subclass": type(self).__name__, "class": classes.name_of(type(self))}
        tensors = self.get_parameters()
        tensors[model_files.VARIABLES] = {name: recursive_getattr(self, name) for name in variables}
        model_files.write(
            path, header, {name: attributes[name] for name in attributes if name not in left_out}, tensors
        )

    def export_onnx(self, path: Source) -> None:
        """Write the deterministic ``predict`` as an ONNX file, which runs without torch. It needs the extra ``onnx``.

        The inputs are a batch of raw observations, as ``observation`` or under each key of a Dict, and with
        ``use_masking`` a batch of ``action_masks``. The outputs are ``action``, in the environment's units, and for
        DQN, C51, QRDQN, IQN and Rainbow ``q_values``.

        :param path: A path (``.onnx`` is added if it has no suffix) or a binary file object.
        """
        onnx_export.export(self, path)

    @_not_on_an_instance
    @classmethod
    def load(
        cls: type[SelfAlgorithm],
        path: Source,
        env: GymEnv | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        *,
        allow_pickle: bool = False,
        normalize: bool | None = None,
        **kwargs: Any,
    ) -> SelfAlgorithm:
        """Load a model saved by this class or by its SB3 twin.

        Unlike SB3, this runs no code from the file unless you allow it.

        :param path: A path or a binary file object.
        :param env: The environment to go on with; not needed to predict.
        :param device: Where the model runs.
        :param custom_objects: Values to use in place of the file's entries of the same names.
        :param print_system_info: Print this system's versions and those that saved the file.
        :param force_reset: Reset the environment before more training. ``False`` if it is still where it stopped.
        :param allow_pickle: Unpickle what is not plain data. That can run any code, so only for files that you trust.
        :param normalize: For a model trained under ``VecNormalize`` or Gymnasium's ``NormalizeObservation``. With
            ``True``, ``predict`` takes raw observations and applies the saved statistics. By default it takes
            normalised ones, as in SB3, and refuses those that it can tell are raw. ``False`` leaves out that check.
        :param kwargs: Arguments to override.
        """
        with model_files.ModelFile(path) as file:
            if print_system_info:
                print("== CURRENT SYSTEM INFO ==")
                get_system_info()
                print(f"== SAVED MODEL SYSTEM INFO ==\n{file.system_info()}")
            request = rebuild.Request(env, device, custom_objects or {}, force_reset, allow_pickle, kwargs)
            model = rebuild.model_from(file, cls, request)
            finish_loading(model, file.is_stock, normalize, kwargs)
            return model

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: th.device | str = "auto"
    ) -> None:
        """As in SB3, from ``get_parameters()`` or from a saved model. Optimisers get their own copy of the state."""
        parameters = load_path_or_dict
        if not isinstance(parameters, dict):
            with model_files.ModelFile(parameters) as file:
                parameters = {name: file.state_dict(name) for name in file.state_dict_names()}
        # Torch would otherwise let two models step the same moment tensors.
        copies = {name: model_files.plain(state, copy=True) for name, state in parameters.items() if "optim" in name}
        if "policy" in parameters:
            copies["policy"] = model_files.named_as_in(self.policy, parameters["policy"])
        super().set_parameters({**parameters, **copies}, exact_match, device)
