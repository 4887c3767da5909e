"""YAML configs as people type them."""

import io
import re
import warnings
from itertools import chain
from typing import Any, TypeAlias

import yaml

# A config's hyperparameters for one environment, which may hold any Python value.
Entry: TypeAlias = dict[str, Any]

MAX_SIZE = 200_000
MAX_DEPTH = 32
_TOO_DEEP = f"is nested over {MAX_DEPTH} levels deep"

_DECIMAL = r"[-+]?(\d+\.?\d*|\.\d+)"
_EXPONENT = r"[eE][-+]?\d+"
_WORDS = {"true": True, "false": False, "True": True, "False": False, "TRUE": True, "FALSE": False, "None": None}
_UNQUOTED = ("policy_kwargs", "replay_buffer_kwargs", "rollout_buffer_kwargs", "normalize")
# These go to other people's code, which may well want text.
_AS_TYPED = ("env_kwargs", "env_wrapper", "vec_env_wrapper", "callback", "monitor_kwargs")


class _Loader(yaml.SafeLoader):
    """Reads ``1e5`` as a number, as YAML 1.2 does."""


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(f"{_DECIMAL}{_EXPONENT}$"), None)


def read(path: str, loader: type[yaml.SafeLoader] = _Loader) -> object:
    with open(path, "rb") as file:
        stream = io.BytesIO(file.read(MAX_SIZE + 1))
    stream.name = path  # For PyYAML's messages.
    try:
        excess = f"is over {MAX_SIZE:,} bytes" if len(stream.getvalue()) > MAX_SIZE else _excess(stream)
        if excess is None:
            stream.seek(0)
            return yaml.load(stream, loader)
    except RecursionError:
        excess = _TOO_DEEP
    except Exception as error:  # A bad date or `!!bool` is not a YAMLError.
        raise ValueError(f"{path} is not valid YAML: {error}") from error
    raise ValueError(f"{path} {excess}, the limit for a config")


def _excess(stream: io.BytesIO) -> str | None:
    """The limit that a document would break with its aliases written out, found without building it."""
    size, level = 0, [root] if (root := yaml.compose(stream, _Loader)) else []
    for _ in range(MAX_DEPTH + 1):
        below: list[yaml.Node] = []
        for node in level:
            if isinstance(node, yaml.CollectionNode):
                below += chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value
            else:
                size += len(node.value)
            if size + len(below) > MAX_SIZE:
                return f"is over {MAX_SIZE:,} characters with its aliases written out"
        if not below:
            return None
        size, level = size + len(below), below
    return _TOO_DEEP


def unquoted(entry: Entry) -> Entry:
    """An entry with the quoted numbers and booleans in its mappings read as such. Top-level ones have own checks."""

    def visit(option: str, name: object, value: object) -> object:
        if isinstance(value, dict):
            return {key: visit(option, key, item) for key, item in value.items()}
        if isinstance(value, list) and not str(name).endswith("_keys"):
            return [visit(option, name, item) for item in value]
        if not isinstance(value, str) or name == option or (meant := _meant(value)) is value:
            return value
        if option in _UNQUOTED:
            return meant
        if value in _WORDS:  # Such text counts as true, and no error would follow.
            written = "null" if meant is None else value.lower()
            raise ValueError(f"`{name}` in `{option}` is the text {value!r}. Write {written}, without quotes.")
        warnings.warn(f"`{name}` in `{option}` is the text {value!r}, not the value {meant!r}.", stacklevel=1)
        return value

    return {**entry, **{name: visit(name, name, entry[name]) for name in (*_UNQUOTED, *_AS_TYPED) if name in entry}}


def _meant(text: str) -> object:
    if re.fullmatch(r"[-+]?\d+", text):
        return int(text)
    return float(text) if re.fullmatch(f"{_DECIMAL}({_EXPONENT})?", text) else _WORDS.get(text, text)
