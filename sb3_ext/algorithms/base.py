"""What every algorithm here adds to SB3's base class: settings that are followed, a frame for runs, and safe files."""

import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import wraps
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.save_util import recursive_getattr
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback
from stable_baselines3.common.utils import get_system_info
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext._checks import checked, integer
from sb3_ext._vec_envs import as_vec_env
from sb3_ext.algorithms import onnx_export, rebuild, spaces
from sb3_ext.algorithms.inspection import built_in_class, has_built_in_networks, setting_names
from sb3_ext.policies.base import Policy
from sb3_ext.saving import model_files, normalization, state_keys
from sb3_ext.saving.archive import Source
from sb3_ext.settings import BUFFER, DECLARED, MAX_ENVS, PROCESS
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
        def with_warning(*args: Any, **kwargs: Any) -> Any:
            warnings.warn(
                "`load` returns a new model, and leaves the one that it is called on as it was. "
                f"Write `model = {type(instance).__name__}.load(path)`, or `model.set_parameters(path)`.",
                stacklevel=2,
            )
            return method(*args, **kwargs)

        return method if instance is None else with_warning


def _warns_on_an_instance(method: Method) -> Method:
    return _ClassMethodOnly(method.__func__)  # type: ignore[attr-defined, return-value]


class Algorithm(BaseAlgorithm):
    """Goes ahead of an SB3 algorithm class. Its attributes are SB3's, its settings, and ``_parts``."""

    # The classes of `sb3_ext.settings` whose names the constructor takes as `**options`.
    _option_groups: ClassVar[tuple[type, ...]] = ()
    _last_obs: Any
    _last_original_obs: Any

    if TYPE_CHECKING:

        def __getattr__(self, setting: str) -> Any: ...

    def __init__(self, *args: Any, **kwargs: Any):
        self._parts = self._make_parts()
        self._logger = Logger(None, [])  # For hooks that are called without `learn`.
        # The VecNormalize state that the model was loaded with, until an environment carries it.
        self._normalization: dict[str, Any] | None = None
        super().__init__(*args, **kwargs)

    def _make_parts(self) -> Parts:
        return Parts()

    # ---- Settings

    def _set_up_new_model(self) -> None:
        if self.env is None:
            raise ValueError("`env` must be an environment or the id of one, not None")
        self._setup_model()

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

    def _apply_setting(self, name: str) -> None:
        """Bring in line whatever was made from a setting that has been assigned."""
        if name == "learning_rate":
            self._setup_lr_schedule()
        elif name == "stats_window_size":
            self._stats_window_size = size = self.stats_window_size
            if self.ep_info_buffer is not None and self.ep_success_buffer is not None:
                self.ep_info_buffer = deque(self.ep_info_buffer, size)
                self.ep_success_buffer = deque(self.ep_success_buffer, size)

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)
        if name in DECLARED and "_parts" in vars(self):
            self._follow_settings()

    def _follow_settings(self) -> None:
        if self._parts.is_set_up:
            self._parts.settings.follow(vars(self), self._check_assigned, self._apply_setting)

    def _check_assigned(self, name: str) -> None:
        moment = DECLARED[name].fixed_once
        if moment is not None and (moment != BUFFER or vars(self).get("replay_buffer") is not None):
            raise ValueError(f"it is fixed once {moment}. Give it to the constructor.")
        self._check_settings()

    # ---- The frame of a run

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        spaces.check_storable(getattr(env, "single_observation_space", getattr(env, "observation_space", None)))
        return as_vec_env(env, verbose, monitor_wrapper)

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        """As in SB3, also from a callback. A model loaded without an environment gives this one its statistics."""
        self._parts.driver.finish_step()
        if self._normalization is not None:
            env = normalization.attach(self._wrap_env(env, self.verbose), self._normalization, force_reset)
        super().set_env(env, force_reset=False)
        self._normalization = None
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
        driver = self._parts.driver
        has_user_code = callback is not None or type(self) is not built_in_class(type(self))
        with driver.running(has_user_code), normalization.training(self.env):
            total_timesteps, callback = (set_up or self._setup_learn)(
                total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
            )
            variables = dict(locals())
            try:
                callback.on_training_start(variables, globals())
                yield callback, driver.rounds(lambda: self.num_timesteps < total_timesteps)
                callback.on_training_end()
            finally:
                self._parts.collector.note_position(self.num_timesteps)
                del variables["callback"]  # That cycle would keep a dropped model until the garbage collector runs.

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
        with nullcontext() if carries_on else self._resetting():
            result = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar)
        parts.generators.start_run(carries_on, is_seeded=parts.settings.seed is not None)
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
            observations, self._last_obs = self._last_obs, None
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

    def _aliases(self) -> Iterable[str]:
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
        # A load builds the buffer and seeds anew, so there those assignments take effect. Others would spoil the file.
        unfit = [name for name in parts.settings.waiting() if DECLARED[name].fixed_once not in (BUFFER, PROCESS)]
        entries = {**vars(self), **{name: getattr(parts.settings, name) for name in unfit}}
        if self._vec_normalize_env is not None:
            entries["_normalization"] = normalization.state_of(self._vec_normalize_env)
        return entries | state_keys.as_entries(parts.get_state())

    def save(self, path: Source, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """Save the model as a zip file. Only your own classes and functions are pickled.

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
        header = {
            "algorithm": built_in.__name__,
            **({} if type(self) is built_in else {"subclass": type(self).__name__}),
        }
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

    @_warns_on_an_instance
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
        :param kwargs: Arguments to override.
        """
        with model_files.ModelFile(path) as file:
            if print_system_info:
                print("== CURRENT SYSTEM INFO ==")
                get_system_info()
                print(f"== SAVED MODEL SYSTEM INFO ==\n{file.system_info()}")
            request = rebuild.Request(env, device, custom_objects or {}, force_reset, allow_pickle, kwargs)
            return rebuild.model_from(file, cls, request)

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
