"""Write the files of a command without ever replacing a file of the user's.

Each folder that a command writes to gets a hidden *ledger*, with a line for every file written there: its name and
the SHA-256 digest of its content. A file may be replaced only if the ledger has its name with its present digest.
So a file that was edited after it was written counts as the user's.

Lines are only ever appended, and each goes in before its file is written. So the ledger stays right if a command is
killed, or if two commands write to one folder.
"""

import hashlib
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from sb3_ext.saving.archive import atomic_writer

LEDGER = ".sb3-ext-outputs"


class Ledger:
    """What a folder's ledger says was written there.

    :param path: The ledger's file. If there is none, nothing was written.
    """

    def __init__(self, path: Path | None):
        self._entries: set[tuple[str, str]] = set()
        if path is None or not path.is_file():
            return
        for line in path.read_bytes().splitlines():
            with suppress(ValueError, LookupError, TypeError):  # A damaged line vouches for no file.
                entry = json.loads(line)
                self._entries.add((entry["file"], entry["sha256"]))

    def has_name(self, name: str) -> bool:
        """Whether a file of this name was ever written, whatever has become of it since."""
        return any(written == name for written, _ in self._entries)

    def has(self, name: str, content: bytes) -> bool:
        """Whether a file of this name was written with exactly this content."""
        return (name, _digest(content)) in self._entries

    def check_replaceable(self, name: str, file: Path, place: str | Path, advice: str) -> None:
        """Raise ``FileExistsError`` unless an existing file is as a command left it.

        :param name: The file's name in its folder or repository.
        :param file: The file, or a downloaded copy of it.
        :param place: The folder or repository, for the error message.
        :param advice: The sentence that tells the user what to do.
        """
        if not (file.is_file() and self.has(name, file.read_bytes())):
            raise FileExistsError(f"{name} in {place} is not as sb3-ext wrote it, and would be lost. {advice}")


def check_replaceable(paths: Iterable[Path], advice: str = "Move it, or change -o.") -> None:
    """Raise ``FileExistsError`` if writing to any of these paths would replace a file of the user's."""
    for path in paths:
        if os.path.lexists(path):
            Ledger(path.parent / LEDGER).check_replaceable(path.name, path, path.absolute().parent, advice)


def write(files: dict[Path, bytes], advice: str = "Move it, or change -o.", overwrite: bool = False) -> None:
    """Write each content to its path. If any path holds a file of the user's, raise and write nothing.

    :param advice: What the error tells the user to do.
    :param overwrite: Replace the user's files too, because the user has asked for that.
    """
    if not overwrite:
        check_replaceable(files, advice)
    for path, content in files.items():
        _add_to_ledger(path, content)
        with atomic_writer(path, path.suffix) as file:
            file.write(content)


def _add_to_ledger(path: Path, content: bytes) -> None:
    ledger_path = path.parent / LEDGER
    if ledger_path.is_symlink():  # Appending would change whichever file it points to.
        raise FileExistsError(f"{ledger_path} is a link, where sb3-ext keeps a list of its files. Remove the link.")
    if Ledger(ledger_path).has(path.name, content):
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    line = json.dumps({"file": path.name, "sha256": _digest(content)}) + "\n"
    if ledger_path.exists() and not ledger_path.read_bytes().endswith(b"\n"):  # A full disk cut the last line short.
        line = "\n" + line
    with ledger_path.open("ab") as file:
        file.write(line.encode())
        file.flush()
        os.fsync(file.fileno())


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
