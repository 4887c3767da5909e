"""A verb replaces only a file that it wrote. It knows one by a mark at its end, which programs that read it skip."""

import os
import struct
from collections.abc import Iterable
from pathlib import Path

from sb3_ext.saving.archive import atomic_writer

_MARK = b"<!-- written by sb3-ext -->"
_BEFORE_MARK = {
    "mp4": struct.pack(">I4s", 8 + len(_MARK), b"free"),  # A box to skip.
    "onnx": bytes([6 << 3 | 2, len(_MARK)]),  # The model's `doc_string`.
    "svg": b"",
}


def check(paths: Iterable[Path]) -> None:
    for path in filter(os.path.lexists, paths):
        if not (path.is_file() and path.read_bytes().endswith(_MARK)):
            raise FileExistsError(f"{path} was not written by this command, and would be lost. Move it, or change -o.")


def deliver(files: dict[Path, Path]) -> None:
    """Copy new files, whose suffixes give their formats, to where they were asked for."""
    check(files.values())
    for source, target in files.items():
        content = source.read_bytes()
        if source.suffix == ".npz":  # A zip file ends with the length of its comment.
            content = content[:-2] + struct.pack("<H", len(_MARK))
        else:
            content += _BEFORE_MARK.get(source.suffix[1:], b"\n%")
        with atomic_writer(target, source.suffix if target.suffix else "") as file:
            file.write(content + _MARK)
