"""Zip files: written atomically, and read within limits.

A file of this package has a JSON header, a JSON member ``data``, and a ``.npy`` member for each array that ``data``
refers to. A model's file also has torch's ``.pth`` members.

``atomic_writer`` writes to a temporary file and then renames it, so that a failed save leaves the earlier file whole.
``Archive`` checks each size before it unpacks or parses anything, so that a small file cannot exhaust the RAM.
"""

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

# A path, or an open binary file.
Source: TypeAlias = str | os.PathLike | IO[bytes] | io.BufferedIOBase
SelfArchive = TypeVar("SelfArchive", bound="Archive")

FORMAT_VERSION = 3
# The member with the format version, the package version and what the file holds. SB3's files lack it.
HEADER = "_sb3_ext"
# The first two bytes of a zip file.
ZIP_MAGIC = b"PK"
# NumPy's `dtype.kind` for booleans, signed and unsigned integers, and floats.
NUMBER_KINDS = "biuf"

# The limits below are far above what a real file needs. CONTRIBUTING.md lists them all.
# The largest JSON member.
MAX_JSON_BYTES = 32 * 2**20
# The largest index of a tensor file, which is the pickle that gives each tensor's name and shape.
MAX_TENSOR_INDEX_BYTES = 8 * 2**20
# Unpacked, a file may be this many times its size, plus the allowance. This package does not compress its files.
MAX_EXPANSION = 20
EXPANSION_ALLOWANCE = 128 * 2**20
# The same for JSON and tensor indexes together. It is far lower, since parsing takes some 30 times the text's size.
MAX_TEXT_EXPANSION = 2
TEXT_ALLOWANCE = 2**20

# All the names that a state dict's pickle needs. `weights_only` alone also allows calls that allocate any amount.
_TENSOR_GLOBALS = re.compile(
    r"collections OrderedDict"
    r"|torch\._utils _rebuild_(tensor_v[23]|parameter)"
    r"|torch(\.storage)? \w+Storage"
    r"|torch (Size|device|u?int\d+|b?float\d+|bool)"
)
# Before version 1.6, torch wrote this many pickles in a row, and then the raw numbers.
_N_LEGACY_PICKLES = 5
# The first two bytes of a pickle of protocol 2 to 5.
_PICKLE_MAGIC = re.compile(b"\x80[\x02-\x05]")
_CONTENT_BY_SUFFIX = {".zip": "a model", ".pkl": "a replay buffer or another pickle"}


class FileError(ValueError):
    """A file cannot be used. The message names the file."""


# ---- Writing


class Pickler(cloudpickle.Pickler):
    """Pickles what is not data. It includes a script's classes and functions, but not the folders they were in."""

    def reducer_override(self, value: object) -> object:
        """Reduce a value as cloudpickle does, without the paths that would tell of the author's machine."""
        if isinstance(value, CodeType):
            without_folder = value.replace(co_filename=os.path.basename(value.co_filename))
            return self.dispatch_table[CodeType](without_folder)
        reduced = super().reducer_override(value)
        for function_globals in self.globals_ref.values():
            function_globals.pop("__file__", None)
            function_globals.pop("__path__", None)
        return reduced


@contextmanager
def atomic_writer(target: Source, suffix: str) -> Iterator[IO[bytes]]:
    """Open a binary file that replaces the one at a path only once it is complete. Ctrl-C waits until then.

    :param target: A path, or a file object, which is written to directly.
    :param suffix: Added to a path whose name has no dot.
    """
    opening = _replacing(Path(target), suffix) if isinstance(target, str | os.PathLike) else nullcontext(target)
    # Inside torch's writer, Ctrl-C could abort the process.
    with DeferredInterrupt(is_strict=True), opening as file:
        yield cast(IO[bytes], file)


@contextmanager
def _replacing(path: Path, suffix: str) -> Iterator[IO[bytes]]:
    """Open a hidden file beside ``path``, and rename it to ``path`` if the block ends without an error."""
    if not path.suffix:
        path = Path(f"{path}{suffix}")
    path = Path(os.path.realpath(path))  # Replace the target of a link, and not the link.
    if path.is_dir():  # As in SB3. An error here would lose what was trained.
        warnings.warn(f"Path '{path}' is a folder. Saving to {path}_2 instead.", stacklevel=2)
        path = Path(f"{path}_2")
    if path.exists() and not path.is_file():  # A device or a pipe, which must not be replaced.
        with path.open("wb") as file:
            yield file
        return

    # A model and its buffer get the same path if their common name has a dot, as in `dqn_lr0.001`.
    existing = _suffix_by_content(path)
    if existing is not None and existing != suffix:
        content = _CONTENT_BY_SUFFIX[existing]
        raise FileExistsError(f"{path} holds {content}, which would be lost. Save as {path}{suffix} instead.")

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
    """Return ``.zip`` if the file at a path is a model, ``.pkl`` if it is a buffer or a pickle, and otherwise None."""
    with suppress(OSError, ValueError, NotImplementedError, zipfile.BadZipFile), path.open("rb") as file:
        if _PICKLE_MAGIC.match(file.read(2)):
            return ".pkl"
        members = zipfile.ZipFile(file).namelist()
        if "policy.pth" in members:
            return ".zip"
        if HEADER in members:
            return ".pkl"
    return None


@contextmanager
def write(
    target: Source, suffix: str, header: Mapping[str, object], data: Mapping[str, object], arrays: dict[str, np.ndarray]
) -> Iterator[zipfile.ZipFile]:
    """Write the header, ``data`` and the arrays that it refers to, and yield the zip file for further members."""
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
    """Write each array in NumPy's ``.npy`` format, as a member of the name that it has in ``arrays``."""
    for name, array in arrays.items():
        with archive.open(name, "w", force_zip64=True) as member:
            np.lib.format.write_array(member, array, version=(1, 0), allow_pickle=False)


# ---- Reading


@contextmanager
def opened(source: Source, suffix: str) -> Iterator[tuple[IO[bytes], str]]:
    """Yield a binary file, and what to call it in messages. As in SB3, a path may leave out its suffix."""
    if not isinstance(source, str | os.PathLike):
        yield cast(IO[bytes], source), str(getattr(source, "name", "The file object"))
        return

    path = Path(source)
    candidates = [path]
    if path.suffix != suffix:
        candidates.append(Path(f"{path}{suffix}"))
    found = next((candidate for candidate in candidates if candidate.is_file()), None)
    if found is None:
        tried = " or ".join(str(candidate.absolute()) for candidate in candidates)
        note = " (that is a folder)" if path.is_dir() else ""
        raise FileNotFoundError(f"There is no file {tried}{note}")
    with found.open("rb") as file:
        yield file, str(found)


class Archive:
    """A zip file that is open for reading, to use in ``with``. Whatever is wrong with it becomes a ``FileError``.

    :param suffix: The suffix that a path may leave out.
    :param name: What to call the file in messages; by default, its path.
    """

    def __init__(self, source: Source, suffix: str, name: str | None = None):
        with ExitStack() as stack:  # It closes the file if one of the checks fails.
            file, default_name = stack.enter_context(opened(source, suffix))
            self.name = name or default_name
            self.size = file.seek(0, io.SEEK_END)
            try:
                self.zip = stack.enter_context(zipfile.ZipFile(file))
            except Exception as error:
                raise FileError(f"{self.name} is truncated, damaged or not a zip file ({error})") from None
            self.members = set(self.zip.namelist())
            self._arrays_read: set[str] = set()
            self._text_bytes_left = MAX_TEXT_EXPANSION * self.size + TEXT_ALLOWANCE
            with self.reading():
                self._check_unpacked_size(self.zip)
            self.header = self._read_header() if HEADER in self.members else None
            self._open_files = stack.pop_all()

    def __enter__(self: SelfArchive) -> SelfArchive:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Close what this object opened. A file object that the caller gave stays open."""
        self._open_files.close()

    @contextmanager
    def reading(self, what: str = "") -> Iterator[None]:
        """Report any failure in the block as a ``FileError``, since damaged bytes can cause almost any exception.

        :param what: The member or entry that is being read, for the message.
        """
        try:
            yield
        except FileError:
            raise
        except MissingClass as error:
            advice = f", or pass it in `{what:.80}=`" if what else ""
            raise FileError(f"{self.name} cannot be opened yet: {error}{advice}.") from error
        except Exception as error:
            reason = str(error) or type(error).__name__
            if isinstance(error, KeyError):
                reason = f"it lacks {error}"
            place = f" in `{what:.80}`" if what else ""
            raise FileError(f"{self.name} is damaged or cannot be used{place}: {reason:.600}") from error

    def read(self, member: str, limit: float = math.inf) -> bytes:
        """Return a member's bytes, of which there may be at most ``limit``."""
        with self.reading(member):
            size = self.zip.getinfo(member).file_size
            if size > limit:
                raise ValueError(f"it has {size:,} bytes, past the limit of {limit:,}")
            with self.zip.open(member) as file:
                return file.read(size + 1)  # Without a size, a member that lies about its own would be unpacked whole.

    def parse(self, text: bytes) -> object:
        """Parse JSON that came from this file, and count it against the file's limit on text."""
        if len(text) > MAX_JSON_BYTES:
            raise ValueError(f"its JSON is past the limit of {MAX_JSON_BYTES:,} bytes")
        self._count_text(len(text))
        try:
            return json.loads(text)
        except RecursionError:
            raise ValueError("its nesting is past the limit") from None

    def json(self, member: str) -> dict[str, Any]:
        """Return the JSON object in a member."""
        with self.reading(member):
            value = self.parse(self.read(member, MAX_JSON_BYTES))
            if not isinstance(value, dict):
                raise ValueError("it is not a JSON object")
            return value

    def array(self, member: str) -> np.ndarray:
        """Return the array of numbers in a ``.npy`` member. Each member can be read only once."""
        with self.reading(member), self.zip.open(member) as file:
            if member in self._arrays_read:  # Or a small file could fill the RAM with copies.
                raise ValueError("it is referred to twice")
            self._arrays_read.add(member)

            # NumPy allocates whatever the header declares, so compare that with the bytes that follow it.
            np.lib.format.read_magic(file)
            shape, _, dtype = np.lib.format.read_array_header_1_0(file)
            stored_bytes = self.zip.getinfo(member).file_size - file.tell()
            declared_bytes = math.prod(shape) * dtype.itemsize
            if dtype.kind not in NUMBER_KINDS or min(shape, default=0) < 0 or declared_bytes != stored_bytes:
                raise ValueError("it is not the array of numbers that its header declares")
            file.seek(0)
            return np.lib.format.read_array(file, allow_pickle=False)

    def tensors(self, member: str) -> Any:
        """Return what ``torch.save`` wrote to a member, on the CPU. It may hold only tensors and plain containers."""
        with self.reading(member):
            content = self.read(member)
            if content.startswith(ZIP_MAGIC):
                self._check_zipped_tensors(content)
            else:
                self._check_legacy_tensors(content)
            return th.load(io.BytesIO(content), map_location="cpu", weights_only=True)

    def _check_zipped_tensors(self, content: bytes) -> None:
        """Check a tensor file in torch's present format, which is a zip file with a pickle as its index."""
        with zipfile.ZipFile(io.BytesIO(content)) as inner:
            self._check_unpacked_size(inner)
            for info in inner.infolist():
                if info.filename.lower().endswith(".pkl"):
                    self._count_text(info.file_size)
                    index = inner.open(info).read(MAX_TENSOR_INDEX_BYTES)
                    _check_names_only_tensors(io.BytesIO(index))

    def _check_legacy_tensors(self, content: bytes) -> None:
        """Check a tensor file in the format of torch before 1.6."""
        start = io.BytesIO(content[: min(MAX_TENSOR_INDEX_BYTES, self._text_bytes_left)])
        for _ in range(_N_LEGACY_PICKLES):
            _check_names_only_tensors(start)
        self._count_text(start.tell())

    def unpacked_limit(self) -> tuple[int, str]:
        """Give the most bytes that the file may unpack to, and the reason for that limit. A subclass may differ."""
        return MAX_EXPANSION * self.size + EXPANSION_ALLOWANCE, "for a file of its size"

    def _check_unpacked_size(self, archive: zipfile.ZipFile) -> None:
        """Raise if this zip file, or one inside it, would unpack to more than ``unpacked_limit``."""
        members = archive.infolist()
        if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
            raise ValueError("it uses a compression other than deflate")
        total = sum(member.file_size for member in members)
        limit, reason = self.unpacked_limit()
        if total > limit:
            raise ValueError(f"it would unpack to {total:,} bytes, past the limit of {limit:,} {reason}")

    def _count_text(self, n_bytes: int) -> None:
        self._text_bytes_left -= n_bytes
        if self._text_bytes_left < 0:
            raise ValueError("it unpacks to more text to parse than the limit for a file of its size")

    def _read_header(self) -> Mapping[str, object]:
        """Return the header, if this release can read the format version that it gives."""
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


def _check_names_only_tensors(stream: io.BytesIO) -> None:
    """Scan the next pickle in a stream without running it, and raise if it names more than a state dict needs."""
    for opcode, argument, _ in pickletools.genops(stream):
        if opcode.name in ("GLOBAL", "STACK_GLOBAL", "INST") and not _TENSOR_GLOBALS.fullmatch(str(argument)):
            raise ValueError(f"it holds more than tensors ({argument!r:.100}), and is never unpickled")
