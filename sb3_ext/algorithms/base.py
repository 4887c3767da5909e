"""What every algorithm here adds to SB3's base class: settings that are followed, a frame for runs, and safe files."""

import copy
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property, wraps
from typing import Any, ClassVar, NoReturn, TypeVar

import numpy as np
import torch as th
from gymnasium.spaces import Dict, Tuple
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.save_util import recursive_getattr
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback
from stable_baselines3.common.utils import get_system_info, set_random_seed
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_ext.envs import space_checks
from sb3_ext.envs.any_env import seed_next_reset
from sb3_ext.envs.flattening import flat, flat_space
from sb3_ext.envs.observation_checks import check_observation
from sb3_ext.envs.vec_envs import as_vec_env, made, observation_space_of
from sb3_ext.evaluation import eval_callbacks
from sb3_ext.export import onnx_export
from sb3_ext.loading import model_loader
from sb3_ext.policies.base import Policy
from sb3_ext.registry import (
    Registration,
    built_in_class,
    has_built_in_networks,
    registered_class,
    setting_names,
    settings_of,
)
from sb3_ext.saving import classes, model_files, state_keys
from sb3_ext.saving.archive import Source
from sb3_ext.settings import BUFFER, DECLARED, MAX_ENVS, NETWORKS
from sb3_ext.training.base import BaseTrainer
from sb3_ext.training.views import attributes_of, views
from sb3_ext.utils.checks import Keywords, checked, integer
from sb3_ext.utils.global_generators import globals_kept
from sb3_ext.utils.type_aliases import Observations
from sb3_ext.utils.user_code import is_built_in, is_overridden

Method = TypeVar("Method")
SelfAlgorithm = TypeVar("SelfAlgorithm", bound="Algorithm")
# SB3's methods that a run calls. Where none is replaced, a trainer may go without them.
_HOOKS = (
    *("collect_rollouts", "_sample_action", "_update_info_buffer", "_store_transition", "_on_step"),
    *("_update_current_progress_remaining", "train", "_update_learning_rate", "dump_logs", "predict"),
)


def arguments(local_names: Keywords) -> Keywords:
    """A constructor's ``locals()`` as keywords for its parent's, with ``**options`` spread out."""
    named = {name: value for name, value in local_names.items() if name not in ("self", "__class__", "args", "options")}
    return {**named, **local_names.get("options", {})}


class _ClassMethodOnly(classmethod):
    def __get__(self, instance: object, owner: type | None = None) -> Callable:
        method = super().__get__(instance, owner)

        @wraps(method)
        def refuse(*args: object, **kwargs: object) -> NoReturn:
            raise TypeError(
                "`load` returns a new model, and would leave the one that it is called on as it was. "
                f"Write `model = {type(instance).__name__}.load(path)`, or `model.set_parameters(path)`."
            )

        return method if instance is None else refuse


class _Default:
    """A property that gives way to an attribute, since users of SB3 may have one of its name."""

    def __init__(self, getter: Callable[[Any], dict[str, np.ndarray]]):
        self.getter, self.__doc__ = getter, getter.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> dict[str, np.ndarray]:
        return None if instance is None else self.getter(instance)  # type: ignore[return-value]


def _not_on_an_instance(method: Method) -> Method:
    return _ClassMethodOnly(method.__func__)  # type: ignore[attr-defined, return-value]


@views(
    policy="policy",
    observation_space="observation_space",
    action_space="action_space",
    env="env",
    n_envs="n_envs",
    lr_schedule="lr_schedule",
    num_timesteps="num_timesteps",
    ep_info_buffer="episode_infos",
    ep_success_buffer="successes",
    _total_timesteps="total_timesteps",
    _current_progress_remaining="settings.progress_remaining",
    _n_updates="n_updates",
    _episode_num="n_episodes",
    _last_obs="observations",
    _last_original_obs="original_observations",
    _last_episode_starts="episode_starts",
    _vec_normalize_env="normalization.vec_normalize",
    _normalization="normalization.saved",
    _logger="logger",
)
class Algorithm(BaseAlgorithm):
    """Goes ahead of an SB3 algorithm class. It holds its settings and SB3's attributes, and a trainer does the work."""

    registration: ClassVar[Registration]
    _auto_chose_cpu = False  # Saved, so that `load` does not move such a model to a GPU.

    def __init__(self, policy: str | type[BasePolicy], env: GymEnv | str | None, **stock: Any):
        space = observation_space_of(env := made(env))
        if isinstance(space, Tuple) and policy in ("MlpPolicy", "MultiInputPolicy"):  # Either is a fair guess.
            policy = "MultiInputPolicy" if isinstance(flat_space(space), Dict) else "MlpPolicy"
        super().__init__(policy, env, **stock)

    @_Default
    def history(self) -> dict[str, np.ndarray]:
        """An entry for each episode that training has finished, over all calls of ``learn``. It is saved.

        ``"step"`` is the count of all steps at its end, ``"return"`` is in the environment's units as in ``evaluate``,
        exploration included, and ``"length"`` is its steps.
        """
        return self._trainer.history.arrays()

    @cached_property
    def _trainer(self) -> BaseTrainer:
        """Made at first use, since a subclass may assign attributes ahead of the constructor."""
        return self._make_trainer()

    @abstractmethod
    def _make_trainer(self) -> BaseTrainer: ...

    def __copy__(self: SelfAlgorithm) -> SelfAlgorithm:
        """As with plain attributes, assigning the copy's ``env`` leaves the original's alone."""
        vars(twin := object.__new__(type(self))).update(vars(self), _trainer=copy.copy(self._trainer))
        return twin

    # ---- Settings

    def _set_up_new_model(self) -> None:
        if self.env is None:
            raise ValueError("`env` must be an environment or the id of one, not None")
        self._setup_model()
        self._check_given(setting_names(type(self)))

    @contextmanager
    def _setting_up(self) -> Iterator[None]:
        """Goes around the body of ``_setup_model``, which runs after the constructor and after a load alike."""
        trainer = self._trainer
        declared = settings_of(type(self))
        trainer.is_set_up = False
        self.n_envs = checked("n_envs", self.n_envs, integer(1, MAX_ENVS))
        self.num_timesteps = checked("num_timesteps", self.num_timesteps, integer(0))
        trainer.settings.read(vars(self), declared)
        self._complete_settings()
        trainer.settings.read(vars(self), declared)
        self._check_settings()
        trainer.normalization.follow(self.env)
        if has_built_in_networks(self):
            is_ours = issubclass(self.policy_class, Policy)
            space_checks.check_for_built_in_networks(
                self.observation_space, self.action_space, counts_from_start=is_ours
            )
        if "stats_window_size" in vars(self):
            self._apply_setting("stats_window_size")
        yield
        trainer.settings.read(vars(self), declared)
        trainer.is_set_up = True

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
            self._stats_window_size = size = vars(self)["stats_window_size"]
            if self.ep_info_buffer is not None and self.ep_success_buffer is not None:
                self.ep_info_buffer = deque(self.ep_info_buffer, size)
                self.ep_success_buffer = deque(self.ep_success_buffer, size)

    def _apply_override(self, name: str) -> None:
        """Give a setting that ``load`` has changed the effect of assigning it, over the state that the file held."""
        is_built_with_it = settings_of(type(self))[name].fixed_once is not None or name in ("seed", "expert")
        if not is_built_with_it:
            self._apply_setting(name)

    def _displaced_by(self, name: str, value: object) -> Keywords:
        """The other settings that change when this one is assigned, or overridden at ``load``."""
        return {}

    def __setattr__(self, name: str, value: object) -> None:
        if name in _HOOKS:  # A callback may do this in mid-run.
            self._trainer.driver.calls_hooks = True
        is_setting = name in settings_of(type(self))
        is_watched = is_setting or name in DECLARED or name in ("env", "policy_class") or name in self._aliases()
        if not is_watched or not self._trainer.is_set_up:
            object.__setattr__(self, name, value)
        elif is_setting:
            if name == "demonstrations":
                value = self._trainer.names.aligned(value, self.action_space, has_env=self.env is not None)
            for other, other_value in self._displaced_by(name, value).items():
                setattr(self, other, other_value)
            object.__setattr__(self, name, value)
            self._follow_settings()
        elif name == "env" and value is not None and not self._fits_as_it_is(value):
            self.set_env(value)  # type: ignore[arg-type]
        else:
            if value is not getattr(self, name, None):
                self._check_attribute(name, value)
            object.__setattr__(self, name, value)

    def _fits_as_it_is(self, env: object) -> bool:
        """Whether nothing but the attribute has to change for the model to use this environment."""
        if not isinstance(env, VecEnv) or unwrap_vec_normalize(env) is not self._vec_normalize_env:
            return False
        normalization = self._trainer.normalization
        return normalization.saved is None and normalization.gymnasium_state() is None

    def _check_attribute(self, name: str, value: object) -> None:
        """Refuse a new value for what is not one of this class's settings, if nothing would read it."""
        if name in self._aliases() and value is not getattr(self.policy, name, None):
            raise ValueError(
                f"Cannot assign `{name}`: it only points into the policy. Load weights into the network with "
                "`load_state_dict`, or assign a new one to `model.policy`'s attribute."
            )
        if name == "policy_class":
            raise ValueError(f"Cannot assign `{name}`: it is fixed once {NETWORKS}. Give it to the constructor.")
        if name in DECLARED and is_built_in(type(self)):  # A subclass may use the name itself.
            raise ValueError(f"Cannot assign `{name}`: {type(self).__name__} has no such setting")

    def _follow_settings(self) -> None:
        if self._trainer.is_set_up:
            declared = settings_of(type(self))
            self._trainer.settings.follow(vars(self), declared, self._check_assigned, self._apply_setting)

    def _check_assigned(self, name: str) -> None:
        moment = settings_of(type(self))[name].fixed_once
        if moment is not None and (moment != BUFFER or getattr(self._trainer, "built_buffer", None) is not None):
            raise ValueError(f"it is fixed once {moment}. Give it to the constructor.")
        if name == "device" and th.empty(0, device=self.device).device != self.policy.device:
            raise ValueError("the networks are elsewhere. Save the model, and open it with `load(path, device=...)`.")
        self._check_settings()
        self._check_given([name])
        if name == "backend":
            self._check_backend()

    def _check_backend(self) -> None:
        if self._trainer.settings.backend == "fused":
            self.active_backend  # noqa: B018  It raises if that cannot be used.

    @property
    def active_backend(self) -> str:
        """``"fused"`` or ``"torch"``: what computes the next update."""
        return "fused" if self._trainer.backend.is_fused(self._trainer.plain_policy()) else "torch"

    def _observed(self, observation: Observations) -> Observations:
        """A caller's observations as the networks take them."""
        trainer = self._trainer
        if type(observation) is not np.ndarray and observation is not trainer.observations:
            if trainer.names.is_table(observation):
                return self._from_table(trainer.names.read(observation, self.observation_space).observations)
            observation = flat(observation, trainer.observation_space)
        check_observation(observation, trainer.observation_space)  # Before normalising, which clips infinities.
        if observation is trainer.observations:
            return observation
        return trainer.normalization.for_networks(observation, self)

    def _from_table(self, observations: Observations) -> Observations:
        """A table's observations as the networks take them. They are raw, however the model was trained or loaded."""
        check_observation(observations, self.observation_space)
        return self._trainer.normalization.normalize(observations)

    # ---- The frame of a run

    def set_random_seed(self, seed: int | None = None) -> None:
        """As in SB3. After ``load``, it takes the place of the file's seed."""
        if seed is None:
            return
        set_random_seed(seed, using_cuda=self.device.type == "cuda")
        self.action_space.seed(seed)
        if self.env is not None:
            seed_next_reset(self.env, seed)  # SB3 calls `env.seed`, which SuperSuit's environments lack.
        self._trainer.generators.forget_load()

    @staticmethod
    def _wrap_env(env: GymEnv | str, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        space_checks.check_storable(observation_space_of(env := made(env)))
        return as_vec_env(env, verbose, monitor_wrapper)

    def get_env(self) -> VecEnv | None:
        """The model's environment, inside the wrappers that apply its normalisation statistics, if it has any.

        Once you have asked for it, ``predict`` takes observations as this environment gives them.
        """
        trainer = self._trainer
        if self.env is not None and not trainer.driver.is_running:  # SB3's callbacks ask for it by themselves.
            trainer.normalization.user_has_wrapper = True
        return self.env

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        """As in SB3, also from a callback. The model gives it the statistics that it was trained under, if any."""
        trainer = self._trainer
        trainer.driver.finish_step()
        normalization = trainer.normalization
        env = given = self._wrap_env(env, self.verbose)
        if normalization.saved is not None:
            env = normalization.give_to(given, resets=force_reset)
        elif self.num_timesteps:
            env = normalization.give_to(given, resets=True)
        was_set_up, trainer.is_set_up = trainer.is_set_up, False  # Or assigning `env` would lead back here.
        try:
            super().set_env(env, force_reset=False)
        finally:
            trainer.is_set_up = was_set_up
        normalization.follow(self.env, given)
        if force_reset:
            trainer.cut_episodes()
            trainer.observations = None

    def _has_users_hooks(self) -> bool:
        return not is_built_in(type(self)) or is_overridden(self, *_HOOKS)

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
        trainer, calls_hooks = self._trainer, self._has_users_hooks()
        user_code_may_run = calls_hooks or callback is not None or progress_bar or type(self.logger) is not Logger
        if self.env is not None:
            done = 0 if reset_num_timesteps else self.num_timesteps
            trainer.check_run(done, 1 - done / max(done + total_timesteps, 1))
        with trainer.running(user_code_may_run, calls_hooks):
            total_timesteps, callback = (set_up or self._setup_learn)(
                total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
            )
            variables = dict(locals())
            try:
                with eval_callbacks.in_evaluations(self, callback), eval_callbacks.telling_of_failure(callback):
                    callback.on_training_start(variables, globals())
                    with trainer.backend.running(trainer.plain_policy(), user_code_may_run):
                        yield callback, trainer.rounds(total_timesteps)
                    callback.on_training_end()
            finally:
                del variables["callback"]  # That cycle would keep a dropped model until the garbage collector runs.

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        trainer = self._trainer
        carries_on = trainer.carries_on(reset_num_timesteps)
        self._follow_settings()
        if not carries_on:
            trainer.driver.drop_rollout()
        # Before the reset, since an environment may draw from the global generators.
        trainer.generators.start_run(carries_on, is_seeded=self.seed is not None)
        with nullcontext() if carries_on else trainer.resetting():
            result = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar)
        trainer.join(self.env, result[1])  # type: ignore[arg-type]
        return result

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        self._trainer.update_progress(num_timesteps, total_timesteps)

    # ---- Files

    @classmethod
    def _aliases(cls) -> Collection[str]:
        """The attributes that only point into the policy."""
        return ()

    def _excluded_save_params(self) -> list[str]:
        unsaved = [name for name, setting in settings_of(type(self)).items() if not setting.saved]
        rebuilt = ["_trainer", "lr_schedule", "exploration_schedule", *self._aliases()]
        return [*super()._excluded_save_params(), *unsaved, *rebuilt]

    def _saved_entries(self) -> dict[str, object]:
        """What ``save`` chooses from: the attributes, and the state of the trainer's parts."""
        trainer = self._trainer
        trainer.driver.finish_step()
        self._follow_settings()
        if trainer.collector.was_moved(self.env, self.num_timesteps) and not trainer.driver.is_running:
            trainer.observations = None
        entries = attributes_of(self) | {"_normalization": trainer.normalization.state()}
        return entries | state_keys.as_entries(trainer.get_state())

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
        algorithm = registered_class(type(self))
        header = {"algorithm": algorithm.__name__}
        if type(self) is not algorithm:
            header |= {"subclass": type(self).__name__, "class": classes.name_of(type(self))}
        tensors = self.get_parameters()
        tensors[model_files.VARIABLES] = {name: recursive_getattr(self, name) for name in variables}
        model_files.write(
            path, header, {name: attributes[name] for name in attributes if name not in left_out}, tensors
        )

    def export_onnx(self, path: Source) -> None:
        """Write the deterministic ``predict`` as an ONNX file, which runs without torch. It needs the extra ``onnx``.

        The inputs are a batch of raw observations, as ``observation`` or under each key of the model's Dict, and with
        ``use_masking`` a batch of ``action_masks``, unless the Dict has them. The outputs are ``action``, in the
        environment's units, and for DQN, C51, QRDQN, IQN and Rainbow ``q_values``. If the model learnt from a table,
        the file's metadata lists the columns as JSON, under ``observations``, ``actions`` and ``action_masks``.
        The last output, ``valid``, is false for a row that is not finite or is outside a discrete space. Do not act on
        such a row.

        With ``memory`` it also takes ``state`` and ``episode_start``, and gives ``next_state``. The first is zeros.
        A row that is not valid keeps its state.

        :param path: A path (``.onnx`` is added if it has no suffix) or a binary file object.
        """
        onnx_export.export(self, path, self._trainer.names.layout, self._trainer.memory.filter)

    @_not_on_an_instance
    @classmethod
    def load(
        cls: type[SelfAlgorithm],
        path: Source,
        env: GymEnv | None = None,
        device: th.device | str = "auto",
        custom_objects: Keywords | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        *,
        allow_pickle: bool = False,
        normalize: bool | None = None,
        **kwargs: object,
    ) -> SelfAlgorithm:
        """Load a model saved by this class or by its SB3 twin.

        Unlike SB3, this runs no code from the file unless you allow it.

        :param path: A path or a binary file object.
        :param env: The environment to go on with; not needed to predict.
        :param device: Where the model runs. ``"auto"`` takes a GPU if there is one, unless the method ``auto`` chose
            the CPU for this model.
        :param custom_objects: Values to use in place of the file's entries of the same names.
        :param print_system_info: Print this system's versions and those that saved the file.
        :param force_reset: Reset the environment before more training. ``False`` if it is still where it stopped.
        :param allow_pickle: Unpickle what is not plain data. That can run any code, so only for files that you trust.
        :param normalize: For a model trained under ``VecNormalize`` or Gymnasium's ``NormalizeObservation``. With
            ``True``, ``predict`` takes raw observations and applies the saved statistics. With ``False`` it takes
            normalised ones, as in SB3. Without either it raises, unless ``env`` has your own normalising wrapper or
            you use ``model.get_env()``.
        :param kwargs: Arguments to override. A new value has the effect that assigning it has.
        """
        with model_files.ModelFile(path) as file:
            if print_system_info:
                print("== CURRENT SYSTEM INFO ==")
                get_system_info()
                print(f"== SAVED MODEL SYSTEM INFO ==\n{file.system_info()}")
            options = model_loader.LoadOptions(
                env, device, custom_objects or {}, force_reset, allow_pickle, normalize, kwargs
            )
            return cls._from_file(file, options)

    @classmethod
    def _from_file(
        cls: type[SelfAlgorithm], file: model_files.ModelFile, options: model_loader.LoadOptions
    ) -> SelfAlgorithm:
        """As in SB3, the constructor never sees the file's values: they are assigned, and then the model is set up."""
        with globals_kept():
            loader = model_loader.Loader(file, cls, options)
            env = None if options.env is None else cls._wrap_env(options.env)
            model = cls(policy="MlpPolicy", env=None, device=loader.device(), _init_setup_model=False)
            # Of what `include=` adds, a file is believed only in what the user's own class left out.
            untrusted = built_in_class(cls)._excluded_save_params(model)
            for name, value in options.overrides.items():
                loader.given = model._displaced_by(name, value) | loader.given
            loader.set_attributes(model, env, model._excluded_save_params(), untrusted)
            with loader.building(model):
                model._setup_model()
            loader.set_states(model, *model._get_torch_save_params())
            for name in loader.changed_settings(model):
                model._apply_override(name)
        model._check_given(options.overrides)
        loader.choose_normalizing(model)
        return model

    def set_parameters(
        self,
        load_path_or_dict: Any,
        exact_match: bool = True,
        device: th.device | str = "auto",
    ) -> None:
        """As in SB3, from ``get_parameters()`` or from a saved model. Optimisers get their own copy of the state."""
        parameters = load_path_or_dict
        if not isinstance(parameters, dict):
            with model_files.ModelFile(parameters) as file:
                parameters = {name: file.state_dict(name) for name in file.state_dict_names()}
                model_loader.load_variables(self, file, self._get_torch_save_params()[1])
        # Torch would otherwise let two models step the same moment tensors.
        copies = {name: model_files.plain(state, copy=True) for name, state in parameters.items() if "optim" in name}
        if "policy" in parameters:
            copies["policy"] = model_files.named_as_in(self.policy, parameters["policy"])
        super().set_parameters({**parameters, **copies}, exact_match, device)
