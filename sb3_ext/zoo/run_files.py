"""A run's ``args.yml`` and ``config.yml``, read as data. The zoo writes them with tags that would run Python."""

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

WRAPPERS = {"env_wrapper": gym.Wrapper, "vec_env_wrapper": VecEnvWrapper}
# Saved in place of a value that YAML cannot hold.
_LEFT_OUT = "<an object of a Python config>"
# A key that each file holds, unless it was cut short.
_KEYS = {"args.yml": "env_kwargs", "config.yml": "n_timesteps"}
_NUMBER_TYPES = {f"numpy.{cls.__name__}": cls for cls in np.sctypeDict.values() if np.dtype(cls).kind in "biuf"}


@dataclass(frozen=True)
class Code:
    """Stands for an object that was not built. It is an error only in a part of the file that is needed."""

    tag: str

    @property
    def name(self) -> str | None:
        """Of a class or a function."""
        return self.tag.removeprefix("name:") if self.tag.startswith("name:") else None


class Loader(yaml.SafeLoader):
    def python_object(self, tag: str, node: yaml.Node) -> object:
        def part(key: str) -> Any:
            return {name.value: self.construct_object(value, deep=True) for name, value in node.value}[key]

        def arguments() -> list[Any]:
            return self.construct_sequence(node, deep=True) if isinstance(node, yaml.SequenceNode) else part("args")

        match tag.replace("._core.", ".core.").replace("._local.", ".").split(":", 1):
            case ["tuple"]:
                return tuple(arguments())
            case ["name", name] if name in _NUMBER_TYPES:
                return _NUMBER_TYPES[name]
            case ["object/apply", "collections.OrderedDict"]:
                return dict(*arguments())
            case ["object/apply", "pathlib.PosixPath" | "pathlib.WindowsPath"]:
                return Path(*arguments())
            case ["object/apply", "numpy.dtype"] if np.dtype(arguments()[0]).kind in "biuf":
                return np.dtype(arguments()[0]).newbyteorder(part("state")[1])
            case ["object/apply", "numpy.core.multiarray.scalar"] if isinstance(arguments()[0], np.dtype):
                return np.frombuffer(arguments()[1], arguments()[0])[0]
            case ["object/apply", "numpy.core.multiarray._reconstruct"] if isinstance(part("state")[2], np.dtype):
                _, shape, dtype, by_column, content = part("state")
                return np.frombuffer(content, dtype).reshape(shape, order="F" if by_column else "C").copy()
        return Code(tag)


Loader.add_multi_constructor("tag:yaml.org,2002:python/", Loader.python_object)


def read(folder: str | os.PathLike) -> dict[str, Entry]:
    """Those of the two files that exist, by name."""
    saved = {}
    for path in filter(Path.is_file, (Path(folder, name) for name in _KEYS)):
        content = yaml_files.read(str(path), Loader)
        if not isinstance(content, dict) or _KEYS[path.name] not in content:
            raise ValueError(f"{path} cannot be read: it lacks `{_KEYS[path.name]}`")
        if not isinstance(content.get("env_kwargs") or {}, dict):
            raise ValueError(f"{path} cannot be read: its `env_kwargs` are not plain values")
        saved[path.name] = content
    return saved


def writable(entry: Entry) -> Entry:
    """The entry to save. YAML would write a lambda, or all the insides of an object, and then not read them."""
    kept = OrderedDict.fromkeys(entry, _LEFT_OUT)
    for name, value in entry.items():
        with suppress(Exception):
            names = (code.name or "" for code in _code_in(yaml.load(yaml.dump(value), Loader)))
            if all(part.isidentifier() for name in names for part in name.split(".")):
                kept[name] = value
    return kept


def environment(entry: Entry) -> Entry:
    """The keys of a saved entry that describe its environment, checked so that the zoo evaluates none of them."""
    checked: Entry = {}
    for key in (*WRAPPERS, "normalize", "monitor_kwargs", "env_kwargs", "frame_stack"):
        if (value := entry.get(key)) is not None:
            with blaming(key):
                if key in WRAPPERS:
                    checked[key] = classes(value, WRAPPERS[key])
                else:
                    checked[key] = _literal(value) if isinstance(data(value), str) else value
    return checked


def classes(value: object, base: type) -> object:
    """A name, or a mapping of one to its arguments, or a list of those, with each name that of a ``base``."""

    def name_of(item: object) -> str:
        name = item.name if isinstance(item, Code) and item.name else str(data(item))
        imports.saved_class(name, base)
        return name

    if isinstance(value, list):
        return [classes(item, base) for item in value]
    return {name_of(key): data(value[key]) for key in value} if isinstance(value, dict) else name_of(value)


def data(value: Value) -> Value:
    for code in _code_in(value):
        raise ValueError(f"it holds Python code ({code.tag:.200}), and a run's folder is read only as data")
    return value


@contextmanager
def blaming(key: str, advice: str = "") -> Iterator[None]:
    try:
        yield
    except (ValueError, ImportError, AttributeError) as error:
        raise ValueError(f"The run's `{key}` cannot be used: {error}{advice}") from error


def _code_in(value: object) -> Iterator[Code]:
    for part in leaves(value):
        if isinstance(part, Code):
            yield part
        elif isinstance(part, str) and part == _LEFT_OUT:
            yield Code(_LEFT_OUT.strip("<>"))


def _literal(text: str) -> object:
    """From text that the zoo would evaluate, such as ``dict(norm_obs=True)``."""
    with suppress(ValueError, SyntaxError, TypeError):
        match ast.parse(text.strip(), mode="eval").body:
            case ast.Call(func=ast.Name(id="dict"), args=[], keywords=keywords):
                return {keyword.arg: ast.literal_eval(keyword.value) for keyword in keywords}
            case node if not isinstance(value := ast.literal_eval(node), str):
                return value
    raise ValueError(f"{text!r:.200} is not a plain value, and a run's folder is read only as data")
