"""The members of a model's zip file."""

import base64
import io
import os
import warnings
from collections import deque
from collections.abc import Mapping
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

PICKLED = ":serialized:"
VARIABLES = "pytorch_variables"
_ABOUT_THE_MACHINE = ("OS", "GPU Enabled")


def plain(state: object, copy: bool = False) -> Any:
    """An optimiser's state without NumPy values, which ``weights_only`` would refuse to read back."""
    if isinstance(state, dict):
        return {key: plain(value, copy) for key, value in state.items()}
    if type(state) is list or type(state) is tuple:
        return type(state)(plain(value, copy) for value in state)
    if isinstance(state, np.generic | np.ndarray):
        return state.tolist()
    return state.clone() if copy and isinstance(state, th.Tensor) else state


def named_as_in(module: th.nn.Module, weights: dict[str, th.Tensor]) -> dict[str, th.Tensor]:
    """``torch.compile`` adds to the names of the weights, on the side that saved them or on this one."""
    names = {name.replace("_orig_mod.", ""): name for name in module.state_dict()}
    renamed = {names.get(name.replace("_orig_mod.", ""), name): value for name, value in weights.items()}
    return weights if renamed.keys() == weights.keys() else renamed


def log_folder(folder: object) -> str | None:
    """A ``tensorboard_log`` as a file may have it: relative, and to a folder inside the current one, not hidden."""
    try:
        inside = Path(os.path.realpath(folder)).relative_to(Path.cwd())  # type: ignore[call-overload]
    except (TypeError, ValueError, OSError):
        return None
    if any(part.startswith(".") for part in inside.parts):
        return None
    return inside.as_posix() if Path(str(folder)).is_absolute() else str(folder)


def _pickled(value: object) -> Json:
    archive.Pickler(file := io.BytesIO()).dump(value)
    return {":type:": str(type(value)), PICKLED: base64.b64encode(file.getvalue()).decode()}


def _as_argument(name: str, value: Any) -> Any:
    """A setting in the plain form that a constructor takes. Any other attribute stays as it is."""
    if name == "train_freq" and type(value) is TrainFreq:
        return value.frequency, value.unit.value
    is_zoo_schedule = (type(value).__module__, type(value).__name__) == ("rl_zoo3.utils", "SimpleLinearSchedule")
    if name in schedule_tables.SETTINGS and is_zoo_schedule:
        return linear(float(value.initial_value))
    return value


def _entry(name: str, attributes: Mapping[str, Any], encoder: Encoder) -> Json:
    value = _as_argument(name, attributes[name])
    try:
        if name == "replay_buffer" and value is not None:
            return buffer_files.as_data(value, encoder)
        return encoder.encode(value, name)
    except NotData:
        pass
    if name in ("ep_info_buffer", "ep_success_buffer"):  # Recent scores for the log are not worth a pickle.
        return encoder.encode(deque(maxlen=value.maxlen))
    if name not in schedule_tables.SETTINGS or not callable(value):
        return _pickled(value)
    run = attributes.get("num_timesteps", 0), attributes.get("_total_timesteps", 0)
    table, is_faithful = schedule_tables.tabulate(value, *run)
    if not is_faithful:
        try:
            return _pickled(value)
        except Exception as error:  # An error here would lose what was trained.
            warnings.warn(
                f"`{name}` depends on more than the progress or fails at some, and cannot be pickled ({error}). "
                f"The file has {table}: pass `{name}=` when loading it to train on.",
                stacklevel=4,
            )
    return encoder.encode(table)


def write(
    target: Source, header: Mapping[str, object], attributes: Mapping[str, object], tensors: Mapping[str, object]
) -> None:
    if attributes.get("tensorboard_log") is not None:
        attributes = {**attributes, "tensorboard_log": log_folder(attributes["tensorboard_log"])}
        header = {**header, "had_tensorboard_log": True}
    encoder = Encoder(names_classes=True)
    entries = {name: _entry(name, attributes, encoder) for name in attributes}
    versions = {name: text for name, text in get_system_info(False)[0].items() if name not in _ABOUT_THE_MACHINE}
    with archive.write(target, ".zip", {"content": "model", **header}, entries, encoder.arrays) as zip_file:
        for name, state in tensors.items():
            with zip_file.open(f"{name}.pth", "w", force_zip64=True) as member:
                th.save(plain(state) if "optim" in name else state, member)
        zip_file.writestr("_stable_baselines3_version", sb3.__version__)
        zip_file.writestr("system_info.txt", "".join(f"- {name}: {text}\n" for name, text in versions.items()))


def _stock_algorithm(entries: Mapping[str, object]) -> str:
    """SB3 does not store its name, but each algorithm has attributes of its own."""
    if isinstance(policy := entries.get("policy_class"), dict) and KIND in policy:
        raise ValueError("it lacks its header")
    if "exploration_fraction" in entries:
        return "QRDQN" if "n_quantiles" in entries else "DQN"
    if "policy_delay" in entries and "target_entropy" in entries:
        return "CrossQ"
    if "policy_delay" in entries:
        return "DDPG" if entries["policy_delay"] == 1 and entries.get("target_noise_clip") == 0 else "TD3"
    markers = {"top_quantiles_to_drop_per_net": "TQC", "target_entropy": "SAC", "clip_range": "PPO"}
    markers |= {"cg_max_steps": "TRPO", "gae_lambda": "A2C"}
    return next((name for marker, name in markers.items() if marker in entries), "an unknown algorithm")


class ModelFile(Archive):
    """A saved model, ours or SB3's. Opening it reads JSON and nothing else."""

    def __init__(self, source: Source):
        super().__init__(source, ".zip")
        try:
            if self.header is not None and self.header.get("content") != "model":
                raise FileError(f"{self.name} is not a model. Open a replay buffer with `model.load_replay_buffer`.")
            if not {"data", "policy.pth"} <= self.members:
                raise FileError(f"{self.name} is damaged or is not a saved model: it lacks `data` or `policy.pth`")
            self.entries = self.json("data")
        except BaseException:
            self._open.close()
            raise

    @property
    def is_stock(self) -> bool:
        return self.header is None

    @property
    def algorithm(self) -> str:
        with self.reading():
            return _stock_algorithm(self.entries) if self.header is None else str(self.header["algorithm"])[:100]

    @cached_property
    def pickled_entries(self) -> set[str]:
        return {name for name, entry in self.entries.items() if isinstance(entry, dict) and PICKLED in entry}

    def unpickle(self, name: str) -> object:
        """Runs whatever code the entry holds."""
        return moved_modules.unpickle(io.BytesIO(base64.b64decode(self.entries[name][PICKLED])))

    def unpickle_data(self, name: str) -> Any:
        """Runs none, and raises a ``FileError`` for an entry that would need to."""
        with self.reading(name):
            return unpickling.load(io.BytesIO(base64.b64decode(self.entries[name][PICKLED])), f"`{name:.80}`")

    def state_dict_names(self) -> list[str]:
        names = {member.removesuffix(".pth") for member in self.members if member.endswith(".pth")}
        return sorted(names - {VARIABLES, "tensors"})

    def state_dict(self, name: str) -> Any:
        return self.tensors(f"{name}.pth")

    def system_info(self) -> str:
        if "system_info.txt" not in self.members:
            return "The file does not say."
        return self.read("system_info.txt", archive.MAX_JSON_BYTES).decode(errors="replace")
