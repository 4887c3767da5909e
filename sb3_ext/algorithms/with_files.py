"""The part of ``Algorithm`` that saves, loads and exports a model.

This file decides what goes into a file. ``sb3_ext.saving`` has the format, and ``sb3_ext.loading`` rebuilds a model.
"""

import os
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any, NoReturn, TypeVar

import torch as th
from stable_baselines3.common.save_util import recursive_getattr
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import get_system_info

from sb3_ext.algorithms.with_settings import WithSettings
from sb3_ext.export import c_export, onnx_export
from sb3_ext.loading import building, weights
from sb3_ext.loading.options import LoadOptions
from sb3_ext.registry import registered_class, settings_of
from sb3_ext.saving import classes, model_files, state_keys
from sb3_ext.saving.archive import Source
from sb3_ext.training.views import attributes_of
from sb3_ext.utils.checks import Keywords

Method = TypeVar("Method")
SelfWithFiles = TypeVar("SelfWithFiles", bound="WithFiles")


class _ClassOnlyLoad(classmethod):
    """``load`` as a class method that raises when it is called on a model.

    In SB3, ``model.load(path)`` returns a new model and leaves ``model`` untrained, which is an easy mistake to miss.
    """

    def __get__(self, instance: object, owner: type | None = None) -> Callable:
        method = super().__get__(instance, owner)
        if instance is None:
            return method

        @wraps(method)
        def refuse(*args: object, **kwargs: object) -> NoReturn:
            raise TypeError(
                "`load` returns a new model, and would not change the one that it is called on. "
                f"Write `model = {type(instance).__name__}.load(path)`, or `model.set_parameters(path)`."
            )

        return refuse


def _not_on_an_instance(method: Method) -> Method:
    """Apply ``_ClassOnlyLoad`` on top of ``@classmethod``, which stays so that type checkers understand the method."""
    return _ClassOnlyLoad(method.__func__)  # type: ignore[attr-defined, return-value]


class WithFiles(WithSettings):
    """A model that can be saved safely, and loaded without running code from the file."""

    # Whether the method `auto` chose the CPU. It is saved, so that `load` does not move such a model to a GPU.
    _auto_chose_cpu = False

    # ---- Saving

    def _excluded_save_params(self) -> list[str]:
        """List the attributes that ``save`` leaves out, unless they are named in its ``include``."""
        unsaved_settings = [name for name, setting in settings_of(type(self)).items() if not setting.saved]
        rebuilt_at_load = ["_trainer", "lr_schedule", "exploration_schedule", *self._aliases()]
        return [*super()._excluded_save_params(), *unsaved_settings, *rebuilt_at_load]

    def _saved_entries(self) -> dict[str, object]:
        """Gather all that ``save`` chooses from: the model's attributes, and the state of the trainer's parts."""
        trainer = self._trainer
        trainer.driver.finish_step()  # A callback saves before the step that it is looking at has been stored.
        self._apply_changed_settings()
        # If the environment was used since the last run, the open episodes cannot be continued.
        if trainer.collector.was_moved(self.env, self.num_timesteps) and not trainer.driver.is_running:
            trainer.observations = None
        entries = attributes_of(self) | {"_normalization": trainer.normalization.state()}
        return entries | state_keys.as_entries(trainer.get_state())

    def _file_header(self) -> dict[str, str]:
        """Name the algorithm, and the user's subclass if there is one, so that ``sb3_ext.load`` can find the class."""
        algorithm = registered_class(type(self))
        header = {"algorithm": algorithm.__name__}
        if type(self) is not algorithm:
            header["subclass"] = type(self).__name__
            header["class"] = classes.name_of(type(self))
        return header

    def save(self, path: Source, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """Save the model as a zip file. Your classes are saved by name, and only what is not plain data is pickled.

        If a save fails or is killed, an earlier file at that path stays whole; a kill also leaves a hidden ``.partial``
        file. Ctrl-C waits for the save to finish. If the earlier file cannot be replaced, as on Windows while it is
        open, the new file is kept under another name, which the ``OSError`` gives. A model never overwrites a saved
        replay buffer, nor a buffer a model.

        :param path: A path (``.zip`` is added if its name has no dot, as in SB3) or a binary file object.
        :param exclude: Further attributes to leave out.
        :param include: Attributes to save that would otherwise be left out.
        """
        entries = self._saved_entries()
        state_dict_names, variable_names = self._get_torch_save_params()

        left_out = {*(exclude or ()), *self._excluded_save_params()} - set(include or ())
        # Networks and optimisers are saved as tensors. A name such as "policy.optimizer" starts with their attribute.
        left_out |= {name.split(".")[0] for name in state_dict_names + variable_names}
        data = {name: value for name, value in entries.items() if name not in left_out}

        header = self._file_header()
        tensors = self.get_parameters()
        tensors[model_files.VARIABLES] = {name: recursive_getattr(self, name) for name in variable_names}
        model_files.write(path, header, data, tensors)

    def export_onnx(self, path: Source) -> None:
        """Write the deterministic ``predict`` as an ONNX file, which runs without torch. It needs the extra ``onnx``.

        The input is a batch of raw observations, named ``observation``, or one input for each key of a Dict. With
        ``use_masking`` there is also a batch of ``action_masks``, unless the Dict has them.

        The outputs are ``action``, in the environment's units, or ``action/<key>`` for each part of a ``Dict`` or
        ``Tuple``; ``q_values``, for DQN, C51, QRDQN, IQN and Rainbow; and last ``valid``. That is false for an
        observation that is not finite or is outside a discrete space, and for a mask that allows nothing. Do not act
        on such a row.

        With ``memory``, the file also takes ``state`` and ``episode_start``, and gives ``next_state``. Start with a
        ``state`` of zeros. A row that is not valid keeps its state.

        If the model learnt from a table, the file's metadata lists the columns as JSON, under ``observations``,
        ``actions`` and ``action_masks``.

        :param path: A path (``.onnx`` is added if it has no suffix) or a binary file object.
        """
        onnx_export.export(self, path)

    def export_c(self, path: str | os.PathLike) -> None:
        """Write the deterministic ``predict`` as a C99 file and its header. It needs the extra ``c``.

        The code uses no heap and no library but libm. Scaling, normalisation statistics, masks and memory are inside.
        For ``policy.c``, the call is ``policy(observation, action)``, on one observation. Masks and memory add
        arguments. The function returns 0, or 1 for an input that is not finite, and then it writes no action. The
        header says what each entry of each argument holds.

        :param path: The path of the source file, whose name becomes the function's. The header is written beside it.
        """
        c_export.export(self, path)

    # ---- Loading

    @_not_on_an_instance
    @classmethod
    def load(
        cls: type[SelfWithFiles],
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
    ) -> SelfWithFiles:
        """Load a model that was saved by this class, or by the SB3 class that it replaces.

        Unlike SB3, this runs no code from the file unless you allow it.

        :param path: A path or a binary file object.
        :param env: The environment in which to go on training. ``predict`` does not need one.
        :param device: Where the model runs. ``"auto"`` takes a GPU if there is one, unless the method ``auto`` chose
            the CPU for this model.
        :param custom_objects: Values to use in place of the file's entries of the same names.
        :param print_system_info: Print this system's versions, and those of the system that saved the file.
        :param force_reset: Reset the environment before more training. ``False`` if it is still where it stopped.
        :param allow_pickle: Unpickle what is not plain data. That can run any code, so only for files that you trust.
        :param normalize: For a model trained under ``VecNormalize`` or Gymnasium's ``NormalizeObservation``. With
            ``True``, ``predict`` takes raw observations and applies the saved statistics. With ``False`` it takes
            normalised ones, as in SB3. Without either, ``predict`` raises an error, unless ``env`` has your own
            normalising wrapper or you use ``model.get_env()``.
        :param kwargs: Constructor arguments to override. A new value has the same effect as assigning it.
        """
        with model_files.ModelFile(path) as file:
            if print_system_info:
                print("== CURRENT SYSTEM INFO ==")
                get_system_info()
                print(f"== SAVED MODEL SYSTEM INFO ==\n{file.system_info()}")
            options = LoadOptions(
                env=env,
                device=device,
                custom_objects=custom_objects or {},
                force_reset=force_reset,
                allow_pickle=allow_pickle,
                normalize=normalize,
                overrides=kwargs,
            )
            return building.build_model(cls, file, options)

    def set_parameters(
        self,
        load_path_or_dict: Any,
        exact_match: bool = True,
        device: th.device | str = "auto",
    ) -> None:
        """Load weights and optimiser states into this model, as in SB3.

        :param load_path_or_dict: A saved model, or what ``get_parameters()`` returned.
        :param exact_match: Raise unless every network and optimiser is given in full.
        :param device: As in SB3. The model stays on its own device.
        """
        parameters = weights.prepare_parameters(self, load_path_or_dict)
        super().set_parameters(parameters, exact_match, device)
