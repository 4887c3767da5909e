"""Read a run's ``args.yml`` and ``config.yml`` as data.

The zoo writes these files with YAML's Python tags, and reads them with a loader that runs whatever they name.
``Loader`` builds only harmless values, and puts a ``Code`` placeholder where any other object would be. A placeholder
is an error only in a part of the file that is needed: pass each such part through ``checked_data``,
``checked_classes`` or ``env_settings``.
"""

import ast
import os
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import gymnasium as gym
import numpy as np
import yaml
from stable_baselines3.common.vec_env import VecEnvWrapper

from sb3_ext.utils.nested import leaves
from sb3_ext.zoo import imports, yaml_files
from sb3_ext.zoo.yaml_files import Entry

Value = TypeVar("Value")

# The keys of an entry that name wrappers, and the class that each wrapper must derive from.
_WRAPPER_BASES = {"env_wrapper": gym.Wrapper, "vec_env_wrapper": VecEnvWrapper}
# Saved in place of a value that YAML cannot hold.
_LEFT_OUT = "<an object of a Python config>"
# For each file, a key that it holds unless it was cut short.
_REQUIRED_KEYS = {"args.yml": "env_kwargs", "config.yml": "n_timesteps"}
# NumPy's codes for booleans, signed and unsigned integers, and floats. Other arrays could hold objects.
_NUMERIC_KINDS = "biuf"
_NUMBER_TYPES = {f"numpy.{cls.__name__}": cls for cls in np.sctypeDict.values() if np.dtype(cls).kind in _NUMERIC_KINDS}


@dataclass(frozen=True)
class Code:
    """A placeholder for an object that was not built.

    :param tag: What followed ``!!python/`` in the file.
    """

    tag: str

    @property
    def name(self) -> str | None:
        """The ``module.name`` of a class or a function. None for any other object."""
        return self.tag.removeprefix("name:") if self.tag.startswith("name:") else None


class Loader(yaml.SafeLoader):
    """A safe YAML loader that also builds tuples, ordered dicts, paths, and NumPy's numbers and arrays."""

    def construct_python_tag(self, tag: str, node: yaml.Node) -> object:
        """Build the value of a node that is tagged ``!!python/<tag>``, or else a ``Code``."""

        def field(key: str) -> Any:
            return {name.value: self.construct_object(value, deep=True) for name, value in node.value}[key]

        def arguments() -> list[Any]:
            if isinstance(node, yaml.SequenceNode):
                return self.construct_sequence(node, deep=True)
            return field("args")

        # NumPy 2 and Python 3.13 have moved these classes to private modules.
        public_tag = tag.replace("._core.", ".core.").replace("._local.", ".")
        match public_tag.split(":", 1):
            case ["tuple"]:
                return tuple(arguments())
            case ["name", name] if name in _NUMBER_TYPES:
                return _NUMBER_TYPES[name]
            case ["object/apply", "collections.OrderedDict"]:
                return dict(*arguments())
            case ["object/apply", "pathlib.PosixPath" | "pathlib.WindowsPath"]:
                return Path(*arguments())
            case ["object/apply", "numpy.dtype"]:
                dtype = np.dtype(arguments()[0])
                if dtype.kind in _NUMERIC_KINDS:
                    byte_order = field("state")[1]
                    return dtype.newbyteorder(byte_order)
            case ["object/apply", "numpy.core.multiarray.scalar"]:
                dtype, content = arguments()
                if isinstance(dtype, np.dtype):
                    return np.frombuffer(content, dtype)[0]
            case ["object/apply", "numpy.core.multiarray._reconstruct"]:
                _, shape, dtype, is_column_major, content = field("state")
                if isinstance(dtype, np.dtype):
                    return np.frombuffer(content, dtype).reshape(shape, order="F" if is_column_major else "C").copy()
        return Code(tag)


Loader.add_multi_constructor("tag:yaml.org,2002:python/", Loader.construct_python_tag)


def read(folder: str | os.PathLike) -> dict[str, Entry]:
    """Read whichever of ``args.yml`` and ``config.yml`` a folder has, and give their contents by file name."""
    contents = {}
    for name, required_key in _REQUIRED_KEYS.items():
        path = Path(folder, name)
        if not path.is_file():
            continue
        content = yaml_files.read(str(path), Loader)
        if not isinstance(content, dict) or required_key not in content:
            raise ValueError(f"{path} cannot be read: it lacks `{required_key}`. It may have been cut short.")
        if not isinstance(content.get("env_kwargs") or {}, dict):
            raise ValueError(f"{path} cannot be read: its `env_kwargs` are not plain values")
        contents[name] = content
    return contents


def writable(entry: Entry) -> Entry:
    """Copy an entry for saving, with a note in place of each value that could not be read back.

    YAML would write a lambda, or all the insides of an object, and then fail to read the file.
    """
    return OrderedDict((name, value if _can_be_read_back(value) else _LEFT_OUT) for name, value in entry.items())


def _can_be_read_back(value: object) -> bool:
    """Whether a value is only data, and classes or functions that have an importable name."""
    try:
        names = [code.name or "" for code in _code_in(yaml.load(yaml.dump(value), Loader))]
    except Exception:
        return False
    return all(part.isidentifier() for name in names for part in name.split("."))


def env_settings(entry: Entry) -> Entry:
    """Give the keys of a saved entry that describe its environment, in a form in which the zoo evaluates none."""
    settings: Entry = {}
    for key in (*_WRAPPER_BASES, "normalize", "monitor_kwargs", "env_kwargs", "frame_stack"):
        value = entry.get(key)
        if value is None:
            continue
        with naming_key_in_errors(key):
            if key in _WRAPPER_BASES:
                settings[key] = checked_classes(value, _WRAPPER_BASES[key])
            elif isinstance(value, str):
                settings[key] = _parse_literal(checked_data(value))
            else:
                settings[key] = checked_data(value)
    return settings


def checked_classes(value: object, base: type) -> object:
    """Check that saved wrappers or callbacks are subclasses of ``base``, and give them with each class as its name.

    :param value: As in a zoo config: a class, a dict from a class to its arguments, or a list of either.
    """
    if isinstance(value, list):
        return [checked_classes(item, base) for item in value]
    if isinstance(value, dict):
        return {_checked_class_name(cls, base): checked_data(arguments) for cls, arguments in value.items()}
    return _checked_class_name(value, base)


def _checked_class_name(saved: object, base: type) -> str:
    name = saved.name if isinstance(saved, Code) else None
    if not name:
        name = str(checked_data(saved))
    imports.import_saved_class(name, base)
    return name


def checked_data(value: Value) -> Value:
    """Return a saved value as it is, or raise ``ValueError`` if any part of it stands for code."""
    code = next(_code_in(value), None)
    if code is not None:
        raise ValueError(f"it holds Python code ({code.tag:.200}), and a run's folder is read only as data")
    return value


@contextmanager
def naming_key_in_errors(key: str, advice: str = "") -> Iterator[None]:
    """Turn an error in the block into a ``ValueError`` that names a key of the run's files, and ends in ``advice``."""
    try:
        yield
    except (ValueError, ImportError, AttributeError) as error:
        raise ValueError(f"The run's `{key}` cannot be used: {error}{advice}") from error


def _code_in(value: object) -> Iterator[Code]:
    """Find the placeholders in a value, including the notes that ``writable`` left."""
    for part in leaves(value):
        if isinstance(part, Code):
            yield part
        elif isinstance(part, str) and part == _LEFT_OUT:
            yield Code(_LEFT_OUT.strip("<>"))


def _parse_literal(text: str) -> object:
    """Read text that the zoo would evaluate, such as ``dict(norm_obs=True)``, without evaluating it."""
    with suppress(ValueError, SyntaxError, TypeError):
        match ast.parse(text.strip(), mode="eval").body:
            case ast.Call(func=ast.Name(id="dict"), args=[], keywords=keywords):
                return {keyword.arg: ast.literal_eval(keyword.value) for keyword in keywords}
            case node:
                value = ast.literal_eval(node)
                if not isinstance(value, str):  # The zoo would evaluate text again.
                    return value
    raise ValueError(f"{text!r:.200} is not a plain value, and a run's folder is read only as data")
