"""What every algorithm here adds to SB3's base class: checked arguments, and safe saving and loading."""

import inspect
import random
from collections.abc import Iterable
from typing import Any, TypeVar

import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import get_system_info

from sb3_ext._checks import CHECKS, checked, nearest
from sb3_ext.saving import model_files, normalization, rebuild
from sb3_ext.saving.archive import Source

SelfAlgorithm = TypeVar("SelfAlgorithm", bound="Algorithm")


class UnsupportedSpaceError(ValueError, AssertionError):
    """Also an ``AssertionError``, which is what code written for SB3 expects."""


class Algorithm(BaseAlgorithm):
    """Mixed in ahead of an SB3 algorithm class."""

    # The VecNormalize state that the model was loaded with, until an environment carries it.
    _normalization: dict[str, Any] | None = None
    # The global generators when the model was saved. SB3's action noise and sampling, and dropout, draw from them.
    _global_generators: dict[str, Any] | None = None

    @classmethod
    def _built_in_class(cls) -> type:
        """This class, or for a user's subclass the one of ours that it extends."""
        return next(parent for parent in cls.__mro__ if parent.__module__.startswith("sb3_ext."))

    @classmethod
    def _option_names(cls) -> set[str]:
        """The keywords that the constructor takes, through all its ``**options``."""
        constructors = [vars(parent)["__init__"] for parent in cls.__mro__ if "__init__" in vars(parent)]
        own = [function for function in constructors[:-1] if not function.__module__.startswith("stable_baselines3.")]
        parameters = (parameter for function in own for parameter in inspect.signature(function).parameters.values())
        return {p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)} - {"self"}

    @classmethod
    def _check_names(cls, names: Iterable[str], also: Iterable[str] = ()) -> None:
        known = cls._option_names() | set(also)
        for name in sorted(set(names) - known):
            raise TypeError(f"{cls.__name__} has no argument `{name}`.{nearest(name, known)}")

    def _check_arguments(self) -> None:
        """Call this first in ``_setup_model``, which runs after the constructor and after a load alike."""
        for name in vars(self).keys() & CHECKS.keys():
            setattr(self, name, checked(name, getattr(self, name)))

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        """As in SB3. A model loaded without an environment applies its ``VecNormalize`` statistics to this one."""
        if self._normalization is not None:
            env = normalization.attach(self._wrap_env(env, self.verbose), self._normalization, force_reset)
        super().set_env(env, force_reset)
        self._normalization = None

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        # The last rollout may overshoot, which must not push a schedule past its end.
        self._current_progress_remaining = max(1.0 - num_timesteps / max(total_timesteps, 1), 0.0)

    def _resume_global_generators(self, carries_on: bool) -> None:
        """At the first ``learn`` after a load, put them back if it carries on the saved run."""
        generators, self._global_generators = self._global_generators, None
        if generators is not None and carries_on:
            random.setstate(generators["python"])
            np.random.set_state(generators["numpy"])
            th.set_rng_state(th.from_numpy(generators["torch"]))

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "lr_schedule"]

    def _saved_attributes(self) -> dict[str, Any]:
        """The attributes that ``save`` chooses from."""
        attributes = dict(vars(self))
        attributes["_global_generators"] = self._global_generators or {
            "python": random.getstate(),
            "numpy": np.random.get_state(),
            "torch": th.get_rng_state().numpy(),
        }
        if self._vec_normalize_env is not None:
            attributes["_normalization"] = normalization.state_of(self._vec_normalize_env)
        return attributes

    def save(self, path: Source, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """Save the model as a zip file. Only your own classes and functions are pickled.

        A save that fails or is killed leaves an earlier file whole.

        :param path: A path (``.zip`` is added if it has no suffix) or a binary file object.
        :param exclude: Further attributes to leave out.
        :param include: Attributes to save that would be left out.
        """
        attributes = self._saved_attributes()
        state_dicts, variables = self._get_torch_save_params()
        left_out = {*(exclude or ()), *self._excluded_save_params()} - set(include or ())
        left_out |= {name.split(".")[0] for name in state_dicts + variables}
        model_files.write(path, self, {name: value for name, value in attributes.items() if name not in left_out})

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
        allow_pickle: bool = True,
        **kwargs: Any,
    ) -> SelfAlgorithm:
        """Load a model saved by this class or by its SB3 twin.

        Like SB3, this trusts the file. For files from others, use :func:`sb3_ext.load`.

        :param path: A path or a binary file object.
        :param env: The environment to go on with; not needed to predict.
        :param device: Where the model runs.
        :param custom_objects: Values to use in place of the file's entries of the same names.
        :param print_system_info: Print this system's versions and those that saved the file.
        :param force_reset: Reset the environment before more training. ``False`` if it is still where it stopped.
        :param allow_pickle: ``False`` refuses a file that cannot be opened without running its code.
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
        super().set_parameters({**parameters, **copies}, exact_match, device)
