"""Read YAML configs as people type them: ``1e5`` is a number, and ``"False"`` does not pass for true.

A file's size and depth are checked before it is built, since aliases let a small file stand for a huge document.
"""

import io
import re
import warnings
from itertools import chain
from typing import Any, TypeAlias

import yaml

# A config's hyperparameters for one environment, which may hold any Python value.
Entry: TypeAlias = dict[str, Any]

# The limit on a file's bytes, and on its characters with the aliases written out. Real configs are far smaller.
MAX_SIZE = 200_000
# The limit on nesting, which also stops an alias that refers to itself.
MAX_DEPTH = 32
_TOO_DEEP = f"is nested over {MAX_DEPTH} levels deep"

_DECIMAL = r"[-+]?(\d+\.?\d*|\.\d+)"
_EXPONENT = r"[eE][-+]?\d+"
_CONSTANTS = {"true": True, "false": False, "True": True, "False": False, "TRUE": True, "FALSE": False, "None": None}
# Inside these keys, a quoted number or boolean is read as the value that it spells.
_KEYS_TO_UNQUOTE = ("policy_kwargs", "replay_buffer_kwargs", "rollout_buffer_kwargs", "normalize")
# These keys go to other people's code, which may well want text. So such text is only reported.
_KEYS_KEPT_AS_TYPED = ("env_kwargs", "env_wrapper", "vec_env_wrapper", "callback", "monitor_kwargs")


class _Loader(yaml.SafeLoader):
    """A safe loader that reads ``1e5`` as a number, as YAML 1.2 does."""


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(f"{_DECIMAL}{_EXPONENT}$"), None)


def read(path: str, loader: type[yaml.SafeLoader] = _Loader) -> object:
    """Read a YAML file. Raise ``ValueError`` if it is not valid, or is too large or too deeply nested."""
    with open(path, "rb") as file:
        stream = io.BytesIO(file.read(MAX_SIZE + 1))
    stream.name = path  # For PyYAML's messages.
    try:
        broken_limit = _broken_limit(stream)
        if broken_limit is None:
            stream.seek(0)
            return yaml.load(stream, loader)
    except RecursionError:
        broken_limit = _TOO_DEEP
    except Exception as error:  # A bad date or `!!bool` is not a YAMLError.
        raise ValueError(f"{path} is not valid YAML: {error}") from error
    raise ValueError(f"{path} {broken_limit}, the limit for a config")


def _broken_limit(stream: io.BytesIO) -> str | None:
    """Describe the limit that a document would break with its aliases written out. None if it breaks none.

    This walks the parsed nodes level by level, and builds no value. Each node and each character counts as one.
    """
    if len(stream.getvalue()) > MAX_SIZE:
        return f"is over {MAX_SIZE:,} bytes"
    root = yaml.compose(stream, _Loader)
    if root is None:
        return None
    size = 0
    level = [root]
    for _ in range(MAX_DEPTH + 1):
        next_level: list[yaml.Node] = []
        for node in level:
            if isinstance(node, yaml.MappingNode):
                next_level += chain.from_iterable(node.value)  # Keys and values.
            elif isinstance(node, yaml.SequenceNode):
                next_level += node.value
            else:
                size += len(node.value)
            if size + len(next_level) > MAX_SIZE:
                return f"is over {MAX_SIZE:,} characters with its aliases written out"
        if not next_level:
            return None
        size += len(next_level)
        level = next_level
    return _TOO_DEEP


def unquoted(entry: Entry) -> Entry:
    """Copy an entry, with the quoted numbers and booleans inside its mappings read as such, or reported.

    The entry's top-level values stay as they are, since each setting has a check of its own.
    """
    result = dict(entry)
    for option in (*_KEYS_TO_UNQUOTE, *_KEYS_KEPT_AS_TYPED):
        if option in entry:
            result[option] = _unquote(option, option, entry[option])
    return result


def _unquote(option: str, key: object, value: object) -> object:
    """Do the work of ``unquoted`` for a value that lies under ``key``, somewhere inside the entry's ``option``."""
    if isinstance(value, dict):
        return {inner_key: _unquote(option, inner_key, item) for inner_key, item in value.items()}
    if isinstance(value, list) and not str(key).endswith("_keys"):  # Names, as in `norm_obs_keys`, stay text.
        return [_unquote(option, key, item) for item in value]
    if not isinstance(value, str) or key == option:
        return value
    spelt = _value_spelt_by(value)
    if isinstance(spelt, str) or option in _KEYS_TO_UNQUOTE:
        return spelt
    if value in _CONSTANTS:  # Such text counts as true, and no error would follow.
        unquoted_text = "null" if spelt is None else value.lower()
        raise ValueError(f"`{key}` in `{option}` is the text {value!r}. Write {unquoted_text}, without quotes.")
    warnings.warn(f"`{key}` in `{option}` is the text {value!r}, not the value {spelt!r}.", stacklevel=1)
    return value


def _value_spelt_by(text: str) -> object:
    """Give the number, boolean or None that text spells, or else the text itself."""
    if re.fullmatch(r"[-+]?\d+", text):
        return int(text)
    if re.fullmatch(f"{_DECIMAL}({_EXPONENT})?", text):
        return float(text)
    return _CONSTANTS.get(text, text)
