"""A model's zip file: ``write`` makes one, and ``ModelFile`` opens one of this package's or of SB3's.

Each attribute of the model is an *entry* of the JSON member ``data``. ``codec`` encodes it if it is data, and otherwise
it is pickled in SB3's way. Each state dict is a member ``<name>.pth``, as in SB3.
"""

import base64
import io
import os
import warnings
from collections import deque
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import stable_baselines3 as sb3
import torch as th
from stable_baselines3.common.type_aliases import TrainFreq
from stable_baselines3.common.utils import get_system_info

from sb3_ext.saving import archive, buffer_files, moved_modules, schedule_tables, unpickling
from sb3_ext.saving.archive import Archive, FileError, Source
from sb3_ext.saving.codec import KIND, Encoder, Json, NotData
from sb3_ext.schedules import linear

# SB3's key for the base64 text of an entry's pickle.
PICKLED = ":serialized:"
# SB3's member for the tensors that stand outside any network, such as SAC's temperature.
VARIABLES = "pytorch_variables"
# What early versions of SB3 called that member.
_OLD_VARIABLES = "tensors"
# The lines of SB3's system information that are left out, so that a shared file tells nothing of the machine.
_ABOUT_THE_MACHINE = ("OS", "GPU Enabled")
# What `torch.compile` puts into the names of a module's weights.
_COMPILED_PREFIX = "_orig_mod."
# An attribute that tells each of these algorithms in a file of SB3's. The first that is present counts, since TQC also
# has SAC's attribute, and TRPO also has A2C's.
_SB3_ALGORITHM_BY_ATTRIBUTE = {
    "top_quantiles_to_drop_per_net": "TQC",
    "target_entropy": "SAC",
    "cg_max_steps": "TRPO",
    "gae_lambda": "A2C",
}


# ---- Writing


def write(
    target: Source, header: Mapping[str, object], attributes: Mapping[str, object], tensors: Mapping[str, object]
) -> None:
    """Write a model's file.

    :param header: The names of the algorithm, and of the user's subclass if there is one.
    :param attributes: The values of the entries, by name.
    :param tensors: The state dicts, and the variables under ``VARIABLES``.
    """
    header = {"content": "model", **header}
    if attributes.get("tensorboard_log") is not None:
        attributes = {**attributes, "tensorboard_log": log_folder(attributes["tensorboard_log"])}
        header["had_tensorboard_log"] = True  # So that a load can warn if the folder was dropped.

    encoder = Encoder(names_classes=True)
    entries = {name: _encode_entry(name, attributes, encoder) for name in attributes}
    system_info, _ = get_system_info(print_info=False)
    versions = [f"- {name}: {text}\n" for name, text in system_info.items() if name not in _ABOUT_THE_MACHINE]

    with archive.write(target, ".zip", header, entries, encoder.arrays) as zip_file:
        for name, state in tensors.items():
            with zip_file.open(f"{name}.pth", "w", force_zip64=True) as member:
                th.save(plain(state) if "optim" in name else state, member)
        zip_file.writestr("_stable_baselines3_version", sb3.__version__)
        zip_file.writestr("system_info.txt", "".join(versions))


def _encode_entry(name: str, attributes: Mapping[str, Any], encoder: Encoder) -> Json:
    """Return the JSON for one attribute: as data if that can be done, and as a pickle if not."""
    value = _as_argument(name, attributes[name])
    try:
        if name == "replay_buffer" and value is not None:
            return buffer_files.as_data(value, encoder)
        return encoder.encode(value, name)
    except NotData:
        pass

    if name in ("ep_info_buffer", "ep_success_buffer"):  # Recent scores for the log are not worth a pickle.
        return encoder.encode(deque(maxlen=value.maxlen))
    if name in schedule_tables.SETTINGS and callable(value):
        return _encode_users_schedule(name, value, attributes, encoder)
    return _pickled(value)


def _as_argument(name: str, value: Any) -> Any:
    """Return a setting in the plain form that a constructor takes. Any other attribute stays as it is."""
    if name == "train_freq" and type(value) is TrainFreq:
        return value.frequency, value.unit.value
    cls = type(value)
    is_zoo_schedule = cls.__module__ == "rl_zoo3.utils" and cls.__name__ == "SimpleLinearSchedule"
    if name in schedule_tables.SETTINGS and is_zoo_schedule:
        return linear(float(value.initial_value))
    return value


def _encode_users_schedule(
    name: str, schedule: Callable[[float], float], attributes: Mapping[str, Any], encoder: Encoder
) -> Json:
    """Encode the user's function as a table of its values, or pickle it if a table cannot stand for it."""
    steps_taken = attributes.get("num_timesteps", 0)
    total_steps = attributes.get("_total_timesteps", 0)
    table, is_faithful = schedule_tables.tabulate(schedule, steps_taken, total_steps)
    if is_faithful:
        return encoder.encode(table)
    try:
        return _pickled(schedule)
    except Exception as error:  # Raising here would lose what was trained.
        warnings.warn(
            f"`{name}` depends on more than the remaining progress, or fails for some of its values, and cannot be "
            f"pickled ({error}). The file has {table}: pass `{name}=` when loading it to train on.",
            stacklevel=5,
        )
    return encoder.encode(table)


def _pickled(value: object) -> Json:
    """Return an entry that holds a pickle, in the form that SB3 uses."""
    file = io.BytesIO()
    archive.Pickler(file).dump(value)
    return {":type:": str(type(value)), PICKLED: base64.b64encode(file.getvalue()).decode()}


# ---- For writing and loading alike


def plain(state: object, copy: bool = False) -> Any:
    """Return an optimiser's state with Python's values for NumPy's, which ``weights_only`` would refuse to read.

    :param copy: Also clone the tensors.
    """
    if isinstance(state, dict):
        return {key: plain(value, copy) for key, value in state.items()}
    if type(state) is list or type(state) is tuple:
        return type(state)(plain(value, copy) for value in state)
    if isinstance(state, np.generic | np.ndarray):
        return state.tolist()
    if copy and isinstance(state, th.Tensor):
        return state.clone()
    return state


def named_as_in(module: th.nn.Module, weights: dict[str, th.Tensor]) -> dict[str, th.Tensor]:
    """Rename weights to fit a module, where only one of the two sides went through ``torch.compile``."""
    names_in_module = {name.replace(_COMPILED_PREFIX, ""): name for name in module.state_dict()}
    renamed = {}
    for name, tensor in weights.items():
        uncompiled_name = name.replace(_COMPILED_PREFIX, "")
        renamed[names_in_module.get(uncompiled_name, name)] = tensor
    # If no name changed, the original is better: it also has the versions of the modules.
    return weights if renamed.keys() == weights.keys() else renamed


def log_folder(folder: object) -> str | None:
    """Return a ``tensorboard_log`` as a relative path, or None if it is hidden or outside the current folder.

    So a file neither tells of its author's folders, nor makes the program write elsewhere.
    """
    try:
        relative = Path(os.path.realpath(folder)).relative_to(Path.cwd())  # type: ignore[call-overload]
    except (TypeError, ValueError, OSError):
        return None
    if any(part.startswith(".") for part in relative.parts):
        return None
    return relative.as_posix() if Path(str(folder)).is_absolute() else str(folder)


# ---- Reading


class ModelFile(Archive):
    """An open model file, this package's or SB3's. Opening it reads JSON and nothing else.

    ``entries`` holds the JSON of each attribute, not yet decoded. ``header`` is None for a file of SB3's.
    """

    def __init__(self, source: Source):
        super().__init__(source, ".zip")
        try:
            if self.header is not None and self.header.get("content") != "model":
                raise FileError(f"{self.name} is not a model. Open a replay buffer with `model.load_replay_buffer`.")
            if not {"data", "policy.pth"} <= self.members:
                raise FileError(f"{self.name} is damaged or is not a saved model: it lacks `data` or `policy.pth`")
            self.entries = self.json("data")
        except BaseException:
            self.close()
            raise

    @property
    def is_from_sb3(self) -> bool:
        """Whether SB3 or sb3-contrib wrote the file, and not this package."""
        return self.header is None

    @property
    def algorithm(self) -> str:
        """The name of the algorithm that saved the file. For the user's plain subclass, that of its parent."""
        with self.reading():
            if self.header is None:
                return _infer_sb3_algorithm(self.entries)
            return str(self.header["algorithm"])[:100]  # Cut, since it goes into messages.

    @cached_property
    def pickled_entries(self) -> set[str]:
        """The names of the entries that hold a pickle."""
        return {name for name, entry in self.entries.items() if isinstance(entry, dict) and PICKLED in entry}

    def unpickle(self, name: str) -> object:
        """Return the value of a pickled entry, running whatever code it holds. Only for a trusted file."""
        return moved_modules.unpickle(self._pickle_of(name))

    def unpickle_data(self, name: str) -> Any:
        """Return the value of a pickled entry without running code. Raise a ``FileError`` if it is more than data."""
        with self.reading(name):
            return unpickling.load(self._pickle_of(name), f"`{name:.80}`")

    def _pickle_of(self, name: str) -> io.BytesIO:
        return io.BytesIO(base64.b64decode(self.entries[name][PICKLED]))

    def state_dict_names(self) -> list[str]:
        """List the saved state dicts, such as ``policy`` and ``policy.optimizer``."""
        names = {member.removesuffix(".pth") for member in self.members if member.endswith(".pth")}
        return sorted(names - {VARIABLES, _OLD_VARIABLES})

    def state_dict(self, name: str) -> Any:
        """Read a state dict, with its tensors on the CPU."""
        return self.tensors(f"{name}.pth")

    def system_info(self) -> str:
        """Return the text that lists the versions of the libraries that wrote the file."""
        if "system_info.txt" not in self.members:
            return "The file does not say."
        return self.read("system_info.txt", archive.MAX_JSON_BYTES).decode(errors="replace")


def _infer_ppo_variant(entries: Mapping[str, object]) -> str:
    """Tell PPO from sb3-contrib's two variants, which have the same settings."""
    # The text beside a pickled class names its module. A policy of the user's may not show it, but a buffer may.
    described = str([entries.get("policy_class"), entries.get("rollout_buffer_class")])
    if "sb3_contrib.common.recurrent" in described:
        return "RecurrentPPO"
    return "MaskablePPO" if "sb3_contrib.common.maskable" in described else "PPO"


def _infer_sb3_algorithm(entries: Mapping[str, object]) -> str:
    """Tell the algorithm of a file of SB3's by its attributes, since SB3 does not store the name."""
    policy_class = entries.get("policy_class")
    if isinstance(policy_class, dict) and KIND in policy_class:  # Only this package writes tagged objects.
        raise ValueError("it lacks its header")

    if "exploration_fraction" in entries:
        return "QRDQN" if "n_quantiles" in entries else "DQN"
    if "policy_delay" in entries:
        if "target_entropy" in entries:
            return "CrossQ"
        is_ddpg = entries["policy_delay"] == 1 and entries.get("target_noise_clip") == 0
        return "DDPG" if is_ddpg else "TD3"
    if "clip_range" in entries:
        return _infer_ppo_variant(entries)
    for attribute, algorithm in _SB3_ALGORITHM_BY_ATTRIBUTE.items():
        if attribute in entries:
            return algorithm
    return "an unknown algorithm"
