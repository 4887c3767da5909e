"""``sb3-ext info``: describe a saved model from its file. None of its code is run, and no network is built."""

import argparse
import math
import textwrap
from dataclasses import dataclass
from typing import Any

import numpy as np

from sb3_ext.cli import parsing
from sb3_ext.datasets.tables.layout import Layout
from sb3_ext.loading import hub, sb3_files
from sb3_ext.registry import ALGORITHMS, option_names
from sb3_ext.saving import state_keys
from sb3_ext.saving.archive import FileError
from sb3_ext.saving.codec import Decoder, Json
from sb3_ext.saving.model_files import ModelFile
from sb3_ext.utils.type_aliases import State

_SPACES = ("observation_space", "action_space")
# Entries that are shown on a line of their own, or that describe the run and not the model.
_NOT_SETTINGS = {*_SPACES, "tensorboard_log", "verbose", "device", "num_timesteps", "start_time"}
# In characters. Longer lines are cut, so that a file cannot flood the terminal.
_MAX_LINE_LENGTH = 400


@dataclass
class Summary:
    """What a model's file says of it. An export publishes all but ``normalization``, by these names.

    :param normalization: The statistics, as the model holds them. The other fields are plain data.
    :param needs_pickle: The entries for which ``sb3_ext.load`` would have to run pickle.
    """

    algorithm: str
    saved_by: str
    steps: Json
    observation_space: str
    action_space: str
    settings: dict[str, Json]
    normalization: State | None
    needs_pickle: list[str]


def run(verb: str, arguments: list[str]) -> None:
    """Run ``info``."""
    parser = argparse.ArgumentParser(description="Describe a saved model, ours or SB3's, without running any of it.")
    parser.add_argument("file", help="a path or hf://owner/repo")
    args = parsing.parse(parser, verb, arguments)
    with ModelFile(hub.local_path(args.file)) as file:
        lines = _describe(file)
    for line in lines:
        # A file's text must not move the terminal's cursor, or pass for a line of its own.
        printable = "".join(char if char.isprintable() else " " for char in line[:_MAX_LINE_LENGTH])
        print(printable.rstrip())


def _describe(file: ModelFile) -> list[str]:
    summary = summarize(file)
    normalized = "yes" if summary.normalization else "no"
    if file.is_from_sb3:
        normalized = "not recorded in SB3's files"
    facts = {
        "Algorithm": summary.algorithm,
        "Saved by": summary.saved_by,
        "Steps trained": summary.steps,
        "Observations": summary.observation_space,
        "Actions": summary.action_space,
        "Normalised": normalized,
        "Needs pickle": _describe_need_for_pickle(file, summary),
    }
    lines = [f"{name + ':':<15}{value}" for name, value in facts.items()]
    lines += _describe_columns(file)
    lines.append("Settings:")
    lines += [f"  {name}: {value}" for name, value in summary.settings.items()]
    return lines


def _describe_need_for_pickle(file: ModelFile, summary: Summary) -> str:
    if file.algorithm not in ALGORITHMS:
        return f"yes: sb3_ext.load does not open {file.algorithm}, and SB3's own load unpickles"
    if summary.needs_pickle:
        return f"yes, for {', '.join(summary.needs_pickle)}"
    if file.is_from_sb3:
        return "no with sb3_ext.load; SB3's own load unpickles"
    return "no"


def _describe_columns(file: ModelFile) -> list[str]:
    """List the columns of the table that the model learnt from, if any, in the order of the vectors' entries."""
    entry = state_keys.entry_of("names")
    lines: list[str] = []
    with file.reading(entry):
        data = Decoder(file.array).decode(file.entries.get(entry))
        if not data:
            return lines
        for role, columns in Layout.from_data(data)._asdict().items():
            if columns:
                lines.append(f"Columns of {role.replace('_', ' ')}:")
            for column in columns:
                lines += textwrap.wrap(str(column), 120, initial_indent="  ", subsequent_indent="      ")
    return lines


def summarize(file: ModelFile) -> Summary:
    """Read the summary of a model, saved by this package or by SB3, without running pickle."""
    cls = ALGORITHMS.get(file.algorithm)
    decoder = Decoder(file.array)
    recovered: dict[str, object] = {}
    needs_pickle = file.pickled_entries
    if file.is_from_sb3 and cls:
        recovered, needs_pickle = _recover_pickled_entries(file, cls)

    def read(name: str) -> Any:
        if name in recovered:
            return recovered[name]
        with file.reading(name):
            if name not in file.pickled_entries:
                return decoder.decode(file.entries.get(name), name)
            if name in _SPACES:
                return _describe_pickled_space(file.entries[name])
            return "(pickled)"

    def read_as_one_line(name: str) -> str:
        return " ".join(str(read(name)).split())

    algorithm = file.algorithm
    if file.header is not None and "subclass" in file.header:
        algorithm = f"{file.header['subclass']}, a subclass of {algorithm}"
    return Summary(
        algorithm=algorithm,
        saved_by=_saved_by(file),
        observation_space=read_as_one_line("observation_space"),
        action_space=read_as_one_line("action_space"),
        settings={name: as_json(read(name)) for name in _setting_names(file, cls)},
        steps=as_json(read("num_timesteps")),
        normalization=read("_normalization"),
        needs_pickle=sorted(needs_pickle),
    )


def _setting_names(file: ModelFile, cls: type | None) -> list[str]:
    """List the entries to show as settings: the constructor's options, or all public ones of an unknown algorithm."""
    names = set(file.entries) - _NOT_SETTINGS
    if cls:
        names &= {*option_names(cls), "policy_class", "n_envs"}
    return sorted(name for name in names if not name.startswith("_"))


def _saved_by(file: ModelFile) -> str:
    """Name the library and the version that wrote a file."""
    if file.header is not None:
        return f"sb3_ext {file.header.get('version')}, format {file.header['format']}"
    member = "_stable_baselines3_version"
    version = ""
    if member in file.members:
        version = file.read(member, 100).decode(errors="replace")
    return f"Stable-Baselines3 {version}".strip()


def _recover_pickled_entries(file: ModelFile, cls: type) -> tuple[dict[str, object], set[str]]:
    """Read an SB3 file's pickled entries as ``load`` would, without running them.

    :return: The values that could be read, by name, and the names of the entries that ``load`` would refuse.
    """
    blank_model = cls("MlpPolicy", None, _init_setup_model=False)
    importer = sb3_files.Importer(file, blank_model, None, {}, False, [])
    values: dict[str, object] = {}
    refused = set()
    for name in file.pickled_entries - set(_SPACES):
        try:
            with file.reading(name):
                values.update(importer.recover(name))
        except FileError:
            refused.add(name)
    return values, refused


def _describe_pickled_space(entry: sb3_files.Entry) -> str:
    """Describe a space from the readable copy of its attributes that SB3 saves beside the pickle."""
    names: tuple[str, ...] = ("n", "nvec", "spaces")
    if entry.keys().isdisjoint(names):  # A Box.
        names = ("shape", "_shape", "dtype", "low", "high")
    attributes = [f"{name.lstrip('_')}={entry[name]}" for name in names if name in entry]
    return f"{sb3_files.type_name(entry)}({', '.join(attributes)})"


def as_json(value: object) -> Json:
    """Convert a value to what JSON can hold. A class becomes its name, and any other object its ``repr``."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if value is None or isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, type):
        return value.__name__
    return repr(value)
