"""Zip files: written atomically, and read within limits."""

import io
import json
import math
import os
import pickletools
import re
import shutil
import uuid
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from types import CodeType
from typing import IO, Any, TypeAlias, TypeVar, cast

import cloudpickle
import numpy as np
import torch as th

from sb3_ext._version import __version__
from sb3_ext.saving.classes import MissingClass
from sb3_ext.utils.interrupts import DeferredInterrupt

Source: TypeAlias = str | os.PathLike | IO[bytes] | io.BufferedIOBase
SelfArchive = TypeVar("SelfArchive", bound="Archive")

FORMAT_VERSION = 3
HEADER = "_sb3_ext"
MAX_JSON_BYTES = 32 * 2**20
MAX_TENSOR_INDEX_BYTES = 8 * 2**20
# Unpacked, a file may be this many times its size, plus the allowance. Ours are not compressed at all.
MAX_EXPANSION = 20
EXPANSION_ALLOWANCE = 128 * 2**20
# Parsing takes some 30 times the memory of its text, so JSON and tensor indexes together get far less room.
MAX_TEXT_EXPANSION = 2
TEXT_ALLOWANCE = 2**20
# All that a state dict needs. `weights_only` alone would also allow calls that allocate any amount of memory.
_TENSOR_GLOBALS = re.compile(
    r"collections OrderedDict|torch\._utils _rebuild_(tensor_v[23]|parameter)|torch(\.storage)? \w+Storage"
    r"|torch (Size|device|u?int\d+|b?float\d+|bool)"
)
_LEGACY_PICKLES = 5
_CONTENTS = {".zip": "a model", ".pkl": "a replay buffer or another pickle"}


class FileError(ValueError):
    """A file that cannot be used. The message names it."""


class Pickler(cloudpickle.Pickler):
    """For what is not data. A script's classes and functions go along, without the folders that they were in."""

    def reducer_override(self, value: object) -> object:
        if isinstance(value, CodeType):
            return self.dispatch_table[CodeType](value.replace(co_filename=os.path.basename(value.co_filename)))
        reduced = super().reducer_override(value)
        for names in self.globals_ref.values():
            names.pop("__file__", None)
            names.pop("__path__", None)
        return reduced


@contextmanager
def atomic_writer(target: Source, suffix: str) -> Iterator[IO[bytes]]:
    """A binary file that replaces the one at a path only once it is complete. A file object is used as it is."""
    opening = _replacing(Path(target), suffix) if isinstance(target, str | os.PathLike) else nullcontext(target)
    # Inside torch's writer, Ctrl-C could abort the process.
    with DeferredInterrupt(is_strict=True), opening as file:
        yield cast(IO[bytes], file)


@contextmanager
def _replacing(path: Path, suffix: str) -> Iterator[IO[bytes]]:
    path = Path(os.path.realpath(path if path.suffix else f"{path}{suffix}"))
    if path.is_dir():  # As in SB3: an error here would lose what was trained.
        warnings.warn(f"Path '{path}' is a folder. Saving to {path}_2 instead.", stacklevel=2)
        path = Path(f"{path}_2")
    if path.exists() and not path.is_file():  # A device or a pipe, which must not be replaced.
        with path.open("wb") as file:
            yield file
        return
    if (held := _suffix_by_content(path)) not in (None, suffix):
        raise FileExistsError(f"{path} holds {_CONTENTS[held]}, which would be lost. Save as {path}{suffix} instead.")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, partial)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise
    try:
        os.replace(partial, path)
    except OSError as error:  # On Windows, while any program has the old file open.
        raise type(error)(f"Could not replace {path} ({error.strerror}). The new file is kept as {partial}") from error


def _suffix_by_content(path: Path) -> str | None:
    """``.zip`` for a model and ``.pkl`` for a buffer, ours or SB3's. A name with a dot in it gets neither."""
    with suppress(OSError, ValueError, NotImplementedError, zipfile.BadZipFile), path.open("rb") as file:
        if re.match(b"\x80[\x02-\x05]", file.read(2)):
            return ".pkl"
        members = zipfile.ZipFile(file).namelist()
        return ".zip" if "policy.pth" in members else ".pkl" if HEADER in members else None
    return None


@contextmanager
def write(
    target: Source, suffix: str, header: Mapping[str, object], data: Mapping[str, object], arrays: dict[str, np.ndarray]
) -> Iterator[zipfile.ZipFile]:
    """Write the header, ``data`` and the arrays that it refers to, and let the caller add members."""
    text = json.dumps(data, indent=1)
    if len(text) > MAX_JSON_BYTES:
        largest = max(data, key=lambda name: len(json.dumps(data[name])))
        raise ValueError(f"`{largest}` is too large to be loaded again. Store it as an array, or save with `exclude=`.")
    with atomic_writer(target, suffix) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(HEADER, json.dumps({"format": FORMAT_VERSION, "version": __version__, **header}))
        archive.writestr("data", text)
        add_arrays(archive, arrays)
        yield archive


def add_arrays(archive: zipfile.ZipFile, arrays: dict[str, np.ndarray]) -> None:
    for name, array in arrays.items():
        with archive.open(name, "w", force_zip64=True) as member:
            np.lib.format.write_array(member, array, version=(1, 0), allow_pickle=False)


@contextmanager
def opened(source: Source, suffix: str) -> Iterator[tuple[IO[bytes], str]]:
    """A binary file and what to call it. As in SB3, a path may leave its suffix out."""
    if not isinstance(source, str | os.PathLike):
        yield cast(IO[bytes], source), str(getattr(source, "name", "The file object"))
        return
    path = Path(source)
    candidates = [path] if path.suffix == suffix else [path, Path(f"{path}{suffix}")]
    found = next((candidate for candidate in candidates if candidate.is_file()), None)
    if found is None:
        folder = " (that is a folder)" if path.is_dir() else ""
        raise FileNotFoundError(f"There is no file {' or '.join(str(c.absolute()) for c in candidates)}{folder}")
    with found.open("rb") as file:
        yield file, str(found)


def _check_expansion(archive: zipfile.ZipFile, limit: int, reason: str) -> None:
    members = archive.infolist()
    if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
        raise ValueError("it uses a compression other than deflate")
    if (total := sum(member.file_size for member in members)) > limit:
        raise ValueError(f"it would unpack to {total:,} bytes, past the limit of {limit:,} {reason}")


class Archive:
    """An open zip file. Whatever is wrong with it comes out as a ``FileError``."""

    def __init__(self, source: Source, suffix: str, name: str | None = None):
        with ExitStack() as stack:
            file, own_name = stack.enter_context(opened(source, suffix))
            self.name, self.size = name or own_name, file.seek(0, io.SEEK_END)
            try:
                self.zip = stack.enter_context(zipfile.ZipFile(file))
            except Exception as error:
                raise FileError(f"{self.name} is truncated, damaged or not a zip file ({error})") from None
            self.members = set(self.zip.namelist())
            self._arrays_read: set[str] = set()
            self._text_left = MAX_TEXT_EXPANSION * self.size + TEXT_ALLOWANCE
            with self.reading():
                _check_expansion(self.zip, *self.unpacked_limit())
            self.header = self._read_header() if HEADER in self.members else None
            self._open = stack.pop_all()

    def __enter__(self: SelfArchive) -> SelfArchive:
        return self

    def __exit__(self, *error: object) -> None:
        self._open.close()

    def unpacked_limit(self) -> tuple[int, str]:
        return MAX_EXPANSION * self.size + EXPANSION_ALLOWANCE, "for a file of its size"

    def _count_text(self, size: int) -> None:
        self._text_left -= size
        if self._text_left < 0:
            raise ValueError("it unpacks to more text to parse than the limit for a file of its size")

    @contextmanager
    def reading(self, what: str = "") -> Iterator[None]:
        """Blame the file for any failure inside: damaged bytes can surface as almost any exception."""
        try:
            yield
        except FileError:
            raise
        except MissingClass as error:
            advice = f", or pass it in `{what:.80}=`" if what else ""
            raise FileError(f"{self.name} cannot be opened yet: {error}{advice}.") from error
        except Exception as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error) or type(error).__name__
            place = f" in `{what:.80}`" if what else ""
            raise FileError(f"{self.name} is damaged or cannot be used{place}: {reason:.600}") from error

    def _read_header(self) -> Mapping[str, object]:
        header = self.json(HEADER)
        version = header.get("format")
        if type(version) is not int or version < 1:
            raise FileError(f"{self.name} is damaged: it has no valid format version")
        if version > FORMAT_VERSION:
            raise FileError(
                f"{self.name} has format version {version}, which is newer than the {FORMAT_VERSION} that sb3_ext "
                f"{__version__} reads. Upgrade sb3_ext."
            )
        return header

    def read(self, member: str, limit: float = math.inf) -> bytes:
        with self.reading(member):
            size = self.zip.getinfo(member).file_size
            if size > limit:
                raise ValueError(f"it has {size:,} bytes, past the limit of {limit:,}")
            with self.zip.open(member) as file:
                return file.read(size + 1)

    def parse(self, text: bytes) -> object:
        if len(text) > MAX_JSON_BYTES:
            raise ValueError(f"its JSON is past the limit of {MAX_JSON_BYTES:,} bytes")
        self._count_text(len(text))
        try:
            return json.loads(text)
        except RecursionError:
            raise ValueError("its nesting is past the limit") from None

    def json(self, member: str) -> dict[str, Any]:
        with self.reading(member):
            value = self.parse(self.read(member, MAX_JSON_BYTES))
            if not isinstance(value, dict):
                raise ValueError("it is not a JSON object")
            return value

    def array(self, member: str) -> np.ndarray:
        with self.reading(member), self.zip.open(member) as file:
            if member in self._arrays_read:  # Or a small file could fill the memory with copies.
                raise ValueError("it is referred to twice")
            self._arrays_read.add(member)
            np.lib.format.read_magic(file)
            shape, _, dtype = np.lib.format.read_array_header_1_0(file)
            size = self.zip.getinfo(member).file_size - file.tell()
            if dtype.kind not in "biuf" or min(shape, default=0) < 0 or math.prod(shape) * dtype.itemsize != size:
                raise ValueError("it is not the array of numbers that its header declares")
            file.seek(0)
            return np.lib.format.read_array(file, allow_pickle=False)

    def tensors(self, member: str) -> Any:
        with self.reading(member):
            file = io.BytesIO(self.read(member))
            if file.read(2) == b"PK":
                with zipfile.ZipFile(file) as inner:
                    _check_expansion(inner, *self.unpacked_limit())
                    for info in inner.infolist():
                        if info.filename.lower().endswith(".pkl"):
                            self._count_text(info.file_size)
                            _check_globals(io.BytesIO(inner.open(info).read(MAX_TENSOR_INDEX_BYTES)))
            else:  # Torch before 1.6 wrote a few pickles in a row, and then the raw numbers.
                file.seek(0)
                start = io.BytesIO(file.read(min(MAX_TENSOR_INDEX_BYTES, self._text_left)))
                for _ in range(_LEGACY_PICKLES):
                    _check_globals(start)
                self._count_text(start.tell())
            file.seek(0)
            return th.load(file, map_location="cpu", weights_only=True)


def _check_globals(stream: io.BytesIO) -> None:
    """Reads a pickle's instructions without running them."""
    for opcode, argument, _ in pickletools.genops(stream):
        if opcode.name in ("GLOBAL", "STACK_GLOBAL", "INST") and not _TENSOR_GLOBALS.fullmatch(str(argument)):
            raise ValueError(f"it holds more than tensors ({argument!r:.100}), and is never unpickled")
