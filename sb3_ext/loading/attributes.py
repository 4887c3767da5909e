"""Reading a model's attributes from the entries of its file, and assigning them to a blank model.

The file may be a stranger's. So it cannot replace a method, name something to import or open, or choose where the
program writes, and its pickles are run only with ``allow_pickle``.
"""

import copy
import warnings
from functools import partial
from typing import Any

import torch as th
from stable_baselines3.common import logger
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.loading import environment, sb3_files
from sb3_ext.loading.options import LoadOptions
from sb3_ext.registry import built_in_class
from sb3_ext.saving import classes, state_keys
from sb3_ext.saving.archive import FileError
from sb3_ext.saving.codec import Decoder
from sb3_ext.saving.model_files import ModelFile, log_folder
from sb3_ext.training.views import View, attributes_of, set_attributes
from sb3_ext.utils.checks import Keywords, keywords
from sb3_ext.utils.type_aliases import State

# The entry which says that the method `auto` chose the CPU for this model.
AUTO_CHOSE_CPU = "_auto_chose_cpu"
# Attributes that define a model, and can be overridden at a load, although no constructor has such an argument.
NOT_ARGUMENTS = ("policy_class", "observation_space", "action_space")
_REQUIRED = (*NOT_ARGUMENTS, "n_envs")
# Never taken from a file as data: each names something to import, open or write to.
_NEVER_DATA = ("env", "expert", "device", "_trainer")


def read(
    model: Any,
    file: ModelFile,
    options: LoadOptions,
    env: VecEnv | None,
    given: Keywords,
    policy_weights: dict[str, th.Tensor],
    lost: list[str],
) -> State:
    """Return the saved attributes by name, with the state of the trainer's parts among them.

    :param model: The blank model, for its class and its defaults.
    :param env: The caller's environment, which can supply the spaces for a file of SB3's.
    :param given: The caller's values. The entries that they replace are not read.
    :param policy_weights: For a file of SB3's, these tell the layers' widths, and old names in them are updated.
    :param lost: Gets a description of each attribute that a file of SB3's does not give.
    """
    if file.is_from_sb3:
        # The importer looks in `vars(model)`, which lacks the attributes that live in the trainer.
        defaults = copy.copy(model)
        vars(defaults).update(attributes_of(model))
        importer = sb3_files.Importer(file, defaults, env, given, options.allow_pickle, lost)
        saved = importer.attributes(policy_weights, never_saved=model._excluded_save_params())
        observation_space = (saved | given).get("observation_space")
        environment.check_has_sb3_statistics(file, observation_space, env, options.is_drop_in)
    else:
        saved = _decode_entries(model, file, given, options.allow_pickle)

    if "tensorboard_log" not in given:
        _restrict_log_folder(file, saved, options)
    if model.device.type != "cpu":
        # The caller has asked for another device, so forget that the method `auto` once chose the CPU.
        saved.pop(AUTO_CHOSE_CPU, None)
    if hasattr(model, "auto_scale"):
        # A file without this entry was trained without scaling, whatever the class's default is now.
        saved.setdefault("auto_scale", False)
    return saved


def assign(model: BaseAlgorithm, saved: State, given: Keywords) -> dict[str, State]:
    """Assign the saved and the given attributes to the model, and return the state of each of the trainer's parts."""
    saved_policy_kwargs = saved.get("policy_kwargs")
    entries = saved | given
    if isinstance(saved_policy_kwargs, dict):
        if "n_quantiles" in given:
            saved_policy_kwargs.pop("n_quantiles", None)
        if "policy_kwargs" in given:
            # Merged, since the saved ones include what the algorithm added itself. The weights must still fit.
            entries["policy_kwargs"] = {**saved_policy_kwargs, **keywords(given["policy_kwargs"])}

    part_states = state_keys.take_states(entries)
    if "seed" in given:
        part_states.pop("generators", None)
    set_attributes(model, entries)
    return part_states


def _decode_entries(model: BaseAlgorithm, file: ModelFile, given: Keywords, allow_pickle: bool) -> State:
    """Decode the entries of a file that this package wrote."""
    cls = type(model)
    to_unpickle = sorted(file.pickled_entries - given.keys())
    if to_unpickle and not allow_pickle:
        names = ", ".join(f"`{name:.80}`" for name in to_unpickle[:20])
        raise FileError(
            f"{file.name} needs pickle for {names}, and unpickling can run any code. "
            f"Pass `allow_pickle=True` if you trust the file, or override: `{to_unpickle[0]:.80}=...`."
        )

    skipped = {*_NEVER_DATA, *file.pickled_entries, *given}
    skipped.add("replay_buffer")  # It is read once the model is set up.
    if not allow_pickle:
        # Of what `include=` adds, an untrusted file may set only what the user's own class had excluded.
        skipped.update(built_in_class(cls)._excluded_save_params(model))

    decoder = Decoder(file.array, partial(classes.find, may_import=allow_pickle))
    saved: State = {}
    for name, entry in file.entries.items():
        with file.reading(name):
            is_plain_dict = isinstance(entry, dict) and name not in file.pickled_entries
            if name in to_unpickle:
                saved[name] = file.unpickle(name)
            elif name == "policy_kwargs" and name in given and is_plain_dict:
                saved[name] = _decode_overridden_policy_kwargs(entry, keywords(given[name]), decoder)
            elif name == "demonstrations" and name not in given:
                arrays = decoder.decode(entry)
                saved[name] = arrays if isinstance(arrays, dict) else None  # A path would be opened.
            elif name not in skipped:
                if not _file_may_set(cls, name):
                    raise ValueError("that is not an attribute that a file may set")
                saved[name] = decoder.decode(entry, name)

    with file.reading("data"):  # It reports the `KeyError` of a missing entry.
        for name in _REQUIRED:
            saved[name] = given[name] if name in given else saved[name]
    return saved


def _decode_overridden_policy_kwargs(entry: State, replacements: Keywords, decoder: Decoder) -> Keywords:
    """Decode the saved ``policy_kwargs``. A class that the caller replaces need not exist, and is then ``None``."""
    policy_kwargs = dict.fromkeys(entry)
    for key, value in entry.items():
        try:
            policy_kwargs |= decoder.decode({key: value}, "policy_kwargs")
        except classes.MissingClass:
            if key not in replacements:
                raise
    return policy_kwargs


def _file_may_set(cls: type, name: str) -> bool:
    """Whether a file may assign this attribute: it must not hide a method, a property or a table of the class."""
    member = getattr(cls, name, None)
    if isinstance(member, View):  # An ordinary attribute that lives in the trainer.
        return True
    if name == "history":  # A user of SB3 may have an attribute of this name, which then replaces the built-in one.
        return True
    if callable(member) or hasattr(member, "__get__") or name.startswith("__"):
        return False
    built_in_member = getattr(built_in_class(cls), name, None)
    return isinstance(built_in_member, int | float | None)  # Absent, or the default of a plain value.


def _restrict_log_folder(file: ModelFile, saved: State, options: LoadOptions) -> None:
    """Drop an untrusted file's ``tensorboard_log`` unless it is inside the current folder. Warn if training is next."""
    has_tensorboard = logger.SummaryWriter is not None
    folder = saved.get("tensorboard_log")
    if not options.allow_pickle:
        saved["tensorboard_log"] = log_folder(folder) if has_tensorboard else None

    # `save` drops such a folder too, and says so in the header.
    had_folder = folder is not None or (file.header or {}).get("had_tensorboard_log")
    is_dropped = had_folder and saved.get("tensorboard_log") is None
    if is_dropped and has_tensorboard and options.env is not None:
        warnings.warn(
            f"The `tensorboard_log` of {file.name} was outside the current folder, and is not kept. "
            "Pass `tensorboard_log=` to go on logging.",
            stacklevel=5,
        )
