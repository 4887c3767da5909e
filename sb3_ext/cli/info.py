"""``sb3-ext info``: what a model's file says of itself. None of its code is run, and no network is built."""

import argparse
import math
import textwrap
from dataclasses import dataclass
from typing import Any

import numpy as np

from sb3_ext.cli import parsing
from sb3_ext.datasets.tables.layout import Layout
from sb3_ext.loading import model_loader, sb3_files
from sb3_ext.registry import ALGORITHMS, option_names
from sb3_ext.saving import state_keys
from sb3_ext.saving.archive import FileError
from sb3_ext.saving.codec import Decoder, Json
from sb3_ext.saving.model_files import ModelFile
from sb3_ext.utils.type_aliases import State

_SPACES = ("observation_space", "action_space")
# Where and how loudly it ran says nothing of the model.
_NOT_SETTINGS = {*_SPACES, "tensorboard_log", "verbose", "device", "num_timesteps", "start_time"}


@dataclass
class Summary:
    """Plain data, apart from ``normalization``, which is as the model holds it."""

    algorithm: str
    saved_by: str
    steps: Json
    observation_space: str
    action_space: str
    settings: dict[str, Json]
    normalization: State | None
    # The entries that `sb3_ext.load` cannot do without unpickling.
    needs_pickle: list[str]


def run(verb: str, arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description="Describe a saved model, ours or SB3's, without running any of it.")
    parser.add_argument("file", help="a path or hf://owner/repo")
    with ModelFile(model_loader.local(parsing.parse(parser, verb, arguments).file)) as file:
        summary = summarize(file)
        verdict = "no"
        if file.algorithm not in ALGORITHMS:
            verdict = f"yes: sb3_ext.load does not open {file.algorithm}, and SB3's own load unpickles"
        elif summary.needs_pickle:
            verdict = f"yes, for {', '.join(summary.needs_pickle)}"
        elif file.is_stock:
            verdict = "no with sb3_ext.load; SB3's own load unpickles"
        normalized = "not recorded in SB3's files" if file.is_stock else "yes" if summary.normalization else "no"
        columns = _columns(file)
    rows = {
        "Algorithm": summary.algorithm,
        "Saved by": summary.saved_by,
        "Steps trained": summary.steps,
        "Observations": summary.observation_space,
        "Actions": summary.action_space,
        "Normalised": normalized,
        "Needs pickle": verdict,
    }
    lines = [f"{name + ':':<15}{value}" for name, value in rows.items()]
    for line in [*lines, *columns, "Settings:"] + [f"  {name}: {value}" for name, value in summary.settings.items()]:
        # A file's text must not move the terminal's cursor, or pass for a line of its own.
        print("".join(char if char.isprintable() else " " for char in line[:400]).rstrip())


def _columns(file: ModelFile) -> list[str]:
    """Of the table that it learnt from, in the order of their entries."""
    with file.reading(entry := state_keys.entry_of("names")):
        if not (data := Decoder(file.array).decode(file.entries.get(entry))):
            return []
        lines = []
        for role, columns in Layout.from_data(data)._asdict().items():
            lines += [f"Columns of {role.replace('_', ' ')}:"] * bool(columns)
            for column in columns:
                lines += textwrap.wrap(str(column), 120, initial_indent="  ", subsequent_indent="      ")
        return lines


def summarize(file: ModelFile) -> Summary:
    cls, decoder = ALGORITHMS.get(file.algorithm), Decoder(file.array)
    recovered, needed = _recovered(file, cls) if file.is_stock and cls else ({}, file.pickled_entries)

    def value(name: str) -> Any:
        if name in recovered:
            return recovered[name]
        with file.reading(name):
            if name in file.pickled_entries:
                return _pickled_space(file.entries[name]) if name in _SPACES else "(pickled)"
            return decoder.decode(file.entries.get(name), name)

    names = {*option_names(cls), "policy_class", "n_envs"} if cls else set(file.entries)
    shown = sorted(name for name in file.entries.keys() & names - _NOT_SETTINGS if not name.startswith("_"))
    algorithm, header = file.algorithm, file.header
    if header is None:
        member = "_stable_baselines3_version"
        version = file.read(member, 100).decode(errors="replace") if member in file.members else ""
        saved_by = f"Stable-Baselines3 {version}".strip()
    else:
        saved_by = f"sb3_ext {header.get('version')}, format {header['format']}"
        algorithm = f"{header['subclass']}, a subclass of {algorithm}" if "subclass" in header else algorithm
    observations, actions = (" ".join(str(value(name)).split()) for name in _SPACES)
    settings = {name: as_data(value(name)) for name in shown}
    steps, normalization = as_data(value("num_timesteps")), value("_normalization")
    return Summary(algorithm, saved_by, steps, observations, actions, settings, normalization, sorted(needed))


def _recovered(file: ModelFile, cls: type) -> tuple[dict[str, object], set[str]]:
    """Of an SB3 file's pickled entries: those that can be read anyway, and those that loading would refuse."""
    importer = sb3_files.Importer(file, cls("MlpPolicy", None, _init_setup_model=False), None, {}, False, [])
    values, refused = {}, set()
    for name in file.pickled_entries - set(_SPACES):
        try:
            with file.reading(name):
                values.update(importer.recover(name))
        except FileError:
            refused.add(name)
    return values, refused


def _pickled_space(entry: sb3_files.Entry) -> str:
    names = (
        ("n", "nvec", "spaces")
        if entry.keys() & {"n", "nvec", "spaces"}
        else ("shape", "_shape", "dtype", "low", "high")
    )
    parts = (f"{name.lstrip('_')}={entry[name]}" for name in names if name in entry)
    return f"{sb3_files.type_name(entry)}({', '.join(parts)})"


def as_data(value: object) -> Json:
    """What JSON can hold. Anything else becomes its name or its text."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): as_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_data(item) for item in value]
    if value is None or isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return value.__name__ if isinstance(value, type) else repr(value)
