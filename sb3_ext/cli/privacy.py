"""Decide which values an export may publish.

Nothing tells a password from other text. So numbers and booleans are published, and the user's text only where
``--publish`` names it. The names of arguments and the keys of dicts are not text in this sense.

Text can be in three places, and each has a section below: the arguments of the environment and its wrappers, the
model's file, and the URL that the card installs from.
"""

import io
import pickle
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import PurePath
from types import FunctionType
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_ext.cli.parsing import UsageError
from sb3_ext.registry import option_names
from sb3_ext.saving import codec, state_keys
from sb3_ext.saving.model_files import PICKLED, ModelFile
from sb3_ext.settings import DECLARED
from sb3_ext.utils.checks import nearest

# The names that lead to a value: an argument's or an attribute's, and then the keys of the dicts inside it.
Names = tuple[str, ...]

# What the model observes and does. A reader cannot use it without these, so their keys and labels are published.
_ALWAYS_PUBLISHED = ("observation_space", "action_space", "_normalization")
# The kinds of saved value that hold only numbers, and names that the file format defines.
_KINDS_WITHOUT_TEXT = (
    "float",
    "scalar",
    "array",
    "tensor",
    "dtype",
    "table",
    "schedule",
    "class",
    "own_class",
    "device",
    "generator",
    "space",
)
# This text is never private, because HER's buffer accepts only SB3's own three words for it.
_HER_STRATEGY = ("replay_buffer_kwargs", "goal_selection_strategy")


class Permission:
    """The names that were given to ``--publish``, and the names under which text has been found so far."""

    def __init__(self, names: Iterable[str]):
        self._allowed = set(names)
        self._seen: set[str] = set()

    def covers(self, names: Names) -> bool:
        """Whether the text that these names lead to may be published. Naming a dict covers all that is in it."""
        self._seen.update(names)
        return not self._allowed.isdisjoint(names)

    def check_all_used(self) -> None:
        """Raise an error for a name that led to no text, which is probably misspelt."""
        unused = self._allowed - self._seen
        if unused:
            name = min(unused)
            raise UsageError(f"--publish names `{name}`, but no text has that name.{nearest(name, self._seen)}")


# ---- The arguments of environments and wrappers


def replace_text(value: object, replace: Callable[[Names, str | bytes], object], names: Names) -> object:
    """Copy plain data, with ``replace(names, text)`` in place of each text in it.

    :param names: The names that lead to ``value`` itself.
    """
    if isinstance(value, dict):
        return {key: replace_text(item, replace, (*names, str(key))) for key, item in value.items()}
    if isinstance(value, list | tuple | set):
        return type(value)(replace_text(item, replace, names) for item in value)
    if isinstance(value, str | bytes) and value:
        return replace(names, value)
    return value


# ---- The model's file


@dataclass(frozen=True)
class _Text:
    """Where a model's file holds text: the entry, and the names by which ``--publish`` can allow it."""

    entry: str
    names: Names


def attributes_to_leave_out(model: BaseAlgorithm, permission: Permission) -> set[str]:
    """Find the model's attributes that hold text which may not be published.

    A setting cannot be left out, because loading needs it. So such text in a setting is an error.
    """
    saved = io.BytesIO()
    model.save(saved)
    with ModelFile(saved) as file:
        private = [text for text in _texts_in_file(file, model) if not permission.covers(text.names)]
    settings = {*option_names(type(model)), "policy_class"}
    in_settings = [text for text in private if text.names[0] in settings]
    if in_settings:
        places = dict.fromkeys(f"`{'.'.join(text.names)}`" for text in in_settings)
        keys = dict.fromkeys(text.names[-1] for text in in_settings)
        raise ValueError(
            f"The model's file needs the text in {', '.join(places)}, and text is published only if you name it. "
            f"If it is no secret, pass --publish {' '.join(keys)}. Otherwise load the model with another value, "
            "save it, and export that file."
        )
    return {text.entry for text in private}


def _texts_in_file(file: ModelFile, model: BaseAlgorithm) -> Iterator[_Text]:
    """Find each text in the file that ``model`` has just been saved to."""
    for entry, saved in file.entries.items():
        for names in _texts_in_entry(entry, saved, model):
            if names != _HER_STRATEGY:
                yield _Text(entry, names)


def _texts_in_entry(entry: str, saved: Any, model: BaseAlgorithm) -> Iterable[Names]:
    """Give the names that lead to each text that the user may have put in one entry of the file."""
    if entry in _ALWAYS_PUBLISHED:
        return []
    # Of the trainer's state, the user's code fills only the explorer's.
    if entry == state_keys.entry_of("behaviour"):
        return _texts_in_json(saved.get("explorer_state"), ("explorer",))
    if entry.startswith(state_keys.entry_of("")):
        return []
    if isinstance(saved, dict) and PICKLED in saved:
        return [(entry,)] if _pickle_holds_text(getattr(model, entry)) else []
    if entry in DECLARED and entry not in codec.BASES and not entry.endswith("_kwargs"):
        return []  # This setting's check accepts only the algorithm's own words, such as `dueling="max"`.
    return _texts_in_json(saved, (entry,))


def _texts_in_json(saved: object, names: Names) -> Iterator[Names]:
    """Give the names that lead to each text in a value as ``codec.Encoder`` wrote it."""
    if isinstance(saved, str) and saved:
        yield names
    elif isinstance(saved, list):
        for item in saved:
            yield from _texts_in_json(item, names)
    elif isinstance(saved, dict):
        kind = saved.get(codec.KIND)
        if kind in (None, "dict", "ordered_dict", "counter"):
            pairs = saved.items() if kind is None else saved["value"]
            for key, item in pairs:
                yield from _texts_in_json(item, (*names, str(key)))
        elif kind not in _KINDS_WITHOUT_TEXT:
            yield from _texts_in_json(saved["value"], names)


def _pickle_holds_text(value: object) -> bool:
    """Whether the pickle of a value would hold any text, apart from the keys of dicts and the names of attributes."""
    finder = _TextFinder()
    try:
        finder.dump(value)
    except Exception:  # Saving it needs cloudpickle, which stores code with its constants and its file's path.
        return True
    return bool(finder.texts - finder.keys)


class _TextFinder(pickle.Pickler):
    """A pickler that only looks: it visits all that a pickle would hold, and gathers the text."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.texts: set[object] = set()
        self.keys: set[object] = set()

    def persistent_id(self, value: object) -> int | None:
        """Look at one object. Pickle goes on into it only if this returns None."""
        do_not_enter = 0
        if isinstance(value, str | bytes | bytearray | PurePath):
            self.texts.add(str(value))
            return do_not_enter
        if isinstance(value, type | FunctionType):
            module = sys.modules.get(value.__module__)
            if value.__module__ == "__main__" or getattr(module, value.__qualname__, None) is not value:
                raise pickle.PicklingError("It would be stored as code, not as a name")
            return do_not_enter
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":  # Booleans or numbers.
            return do_not_enter
        if isinstance(value, th.Tensor | np.dtype):
            return do_not_enter
        if isinstance(value, dict):
            self.keys.update(map(str, value))
        return None


# ---- Where the card installs from


def is_absolute_path(origin: str) -> bool:
    """Whether ``--install-from`` is a place on this machine, in the form of any system."""
    return bool(re.match(r"[/\\~]|[a-z]:[/\\]|(git\+)?file:", origin, re.IGNORECASE))


def without_credentials(url: str) -> str:
    """Remove the user, the password and the query from a git URL. The user ``git`` is everybody's, and stays."""
    # The second alternative is for a password with a slash in it, which must be told from `host:port/path@tag`.
    credentials = r"(?<=://)(?!git@)([^/]*@|[^/:]+:(?!\d+/)[^@]*@)"
    return re.sub(credentials, "", url).partition("?")[0]
