"""What must stay out of an export: secrets, and facts about the author's machine."""

import os
import re
from collections import deque
from collections.abc import Callable
from pathlib import PurePath

# These are matched against a name in lower case, with its words joined by underscores.
_SECRET_NAME = re.compile(
    r"secret|passw|passphrase|credential|cookie|bearer|webhook|(api|access|private|licen[sc]e)_?key|token(_|$)|^key$"
    r"|(^|_)(pass|pwd?|pin|o?auth|authorization|jwt|dsn|user|username|login|email|host|hostname)(_|$)"
)
_SECRET_NUMBER = re.compile(r"(^|_)(secret|password|passwd|passcode|pin|token|api_?key)$")
_CREDENTIALS = re.compile(
    r"://[^/\s]*@|://[^\s/:]+:(?!\d+([/?#\s]|$))\S*@|\b(pass(word)?|pwd|secret|sig(nature)?|auth|\w*token|\w*key)=\S"
    r"|\b(hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox[abp]-|AKIA)[\w-]{12,}|\bBearer\s|PRIVATE KEY-",
    re.IGNORECASE,
)
_RANDOM = re.compile(r"(?=[a-z]*\d)(?=\d*[a-z])[a-z\d]{24,}", re.IGNORECASE)
_ABSOLUTE = re.compile(r"/[\w.]|~|[a-z]:[\\/]|\\\\\w|\w+:///|file:", re.IGNORECASE)


def holds_credentials(text: str) -> bool:
    return bool(_CREDENTIALS.search(text))


def is_path(text: str) -> bool:
    """On this machine. A relative one says nothing of it."""
    folders = [folder + os.sep for folder in (os.path.expanduser("~"), os.getcwd()) if os.path.basename(folder)]
    return bool(_ABSOLUTE.match(text)) or ("://" not in text and any(folder in text for folder in folders))


def shows_itself(text: str) -> bool:
    """As private, wherever it is found."""
    return is_path(text) or holds_credentials(text)


def without_credentials(url: str) -> str:
    """A git URL as anybody may use it. The user ``git`` is everybody's."""
    return re.sub(r"(?<=://)(?!git@)([^/]*@|[^/:]+:(?!\d+/)[^@]*@)", "", url).partition("?")[0]


def withheld(
    value: object, instead: Callable[[str, str | int], object], name: str = "", is_secret: bool = False
) -> object:
    """A copy of ``value`` with ``instead(name, part)`` for each private part of it."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", name).lower()
    is_secret = is_secret or bool(_SECRET_NAME.search(words))
    if isinstance(value, dict):
        # A wrapper's dotted name says nothing of its arguments.
        return {key: withheld(value[key], instead, "" if "." in str(key) else str(key), is_secret) for key in value}
    if isinstance(value, list | tuple | set | deque):
        items = [withheld(item, instead, name, is_secret) for item in value]
        return type(value)(items) if type(value) in (tuple, set) else items
    if isinstance(value, str | bytes | PurePath) and (text := os.fsdecode(value)):
        is_key = words.endswith("_key") and not re.fullmatch(r"[a-z_]+", text)  # Not that of an observation.
        return instead(name, text) if is_secret or is_key or shows_itself(text) or _RANDOM.search(text) else value
    return instead(name, value) if type(value) is int and _SECRET_NUMBER.search(words) else value


def holds_private(name: str, value: object) -> bool:
    found: list[str] = []
    withheld(value, lambda inner, _: found.append(inner), name)
    return bool(found)
