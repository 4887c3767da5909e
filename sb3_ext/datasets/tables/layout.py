"""Which entries of a model's observations, actions and masks are which columns of a table."""

import re
import unicodedata
from collections.abc import Hashable, Sequence
from dataclasses import asdict, dataclass
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from gymnasium import spaces

from sb3_ext.envs.actions import DISCRETE_SPACES, branch_sizes
from sb3_ext.utils.checks import nearest
from sb3_ext.utils.type_aliases import State

Label: TypeAlias = str | bool | int | float
_NUMERAL = re.compile(r"-?(0|[1-9][0-9]{0,14})(\.[0-9]+)?")  # Not 007, which is a code.


def as_name(name: Hashable) -> str | int:
    """As a file can hold it. pandas gives a header of two lines as tuples."""
    if isinstance(name, int | np.integer):
        return int(name)
    return " ".join(map(str, name)) if isinstance(name, tuple) else str(name)


def plain(name: Hashable) -> str:
    """Without the differences that come from typing."""
    return " ".join(unicodedata.normalize("NFKC", str(as_name(name))).replace("_", " ").split()).casefold()


def plain_label(label: Hashable) -> str:
    """Strip a label of the differences that come from typing, among them a full stop after a word."""
    return re.sub(r"(?<=[^\W\d])\.$", "", plain(label))


def as_label(cell: object, reads_numerals: bool = True) -> Label:
    """A number is the same label as 3, 3.0 or "3"."""
    cell = cell.item() if isinstance(cell, np.number | np.bool_) else cell
    if not isinstance(cell, int | float):
        cell = str(cell).strip()
        cell = float(cell) if reads_numerals and _NUMERAL.fullmatch(cell) else cell
    return int(cell) if isinstance(cell, float) and cell.is_integer() else cell


class NoColumn(ValueError):
    pass


def position(name: Hashable, header: Sequence[Hashable]) -> int:
    """Case and spaces count only where they tell two columns apart."""
    found = [index for index, each in enumerate(header) if each == name]
    found = found or [index for index, each in enumerate(header) if plain(each) == plain(name)]
    if len(found) > 1:
        raise ValueError(f"it has {len(found)} columns named `{name}`")
    if not found:
        known = [str(each)[:60] for each in header[:1000]]
        raise NoColumn(f"it has no column `{name}`, only {known!s:.1000}.{nearest(str(name), known)}")
    return found[0]


@dataclass(frozen=True)
class Column:
    """A ``category`` is observed one-hot. A ``label`` is an action, which is its place among ``labels``."""

    name: str | int
    kind: Literal["number", "flag", "vector", "category", "label"]
    size: int = 1  # How many entries it takes.
    labels: Sequence[Label] = ()

    def __str__(self) -> str:
        if self.labels:
            return f"{self.name}: one of {', '.join(map(repr, self.labels))}"
        return f"{self.name}: {self.kind}" + f" of {self.size}" * (self.kind == "vector")

    def codes(self, cells: Sequence[object]) -> np.ndarray:
        """Each one's place among the labels, or -1. Case and spaces count only where they tell two apart."""
        places: dict[str, int] = {}
        for code, label in enumerate(self.labels):
            key = plain_label(as_label(label))
            places[key] = -1 if key in places else code
        places |= {str(as_label(label)): code for code, label in enumerate(self.labels)}
        return np.array(
            [places.get(str(each), places.get(plain_label(each), -1)) for each in map(as_label, cells)], int
        )


def split(values: np.ndarray, columns: Sequence[Column]) -> list[np.ndarray]:
    """Each column's entries."""
    return np.split(values, np.cumsum([column.size for column in columns])[:-1], axis=1)


def width(columns: Sequence[Column]) -> int:
    return sum(column.size for column in columns)


def rearranged(values: np.ndarray, found: Sequence[Column], wanted: Sequence[Column]) -> np.ndarray:
    """The entries of the columns ``found``, as if they had been read as ``wanted``."""
    parts, names, result = split(np.reshape(values, (len(values), -1)), found), [each.name for each in found], []
    for column in wanted:
        own, part = found[index := position(column.name, names)], parts[index]
        if own.labels and column.labels:
            logged = part.argmax(axis=1) if own.kind == "category" else part[:, 0].astype(int)
            codes = column.codes(own.labels)[logged]
            for code in logged[codes < 0][:1]:
                raise ValueError(f"it holds {own.labels[code]!r:.100}, and the model knows only {column!s:.1000}")
            part = np.eye(column.size, dtype=part.dtype)[codes] if column.kind == "category" else codes[:, None]
        elif own.labels or column.labels or own.size != column.size:
            raise ValueError(f"it has {own!s:.300}, and the model has {column!s:.300}")
        result.append(part)
    return np.concatenate(result, axis=1)


class Order(NamedTuple):
    """What puts a table's rows in order: the names of three columns, and ``max_gap`` in its units or seconds."""

    episode: str | int | None = None
    time: str | int | None = None
    terminated: str | int | None = None
    max_gap: float | None = None


class Layout(NamedTuple):
    """The columns in the order of their entries."""

    observations: list[Column]
    actions: list[Column]
    action_masks: list[Column]

    def as_data(self) -> State:
        return {
            role: [{**asdict(column), "labels": list(column.labels)} for column in columns]
            for role, columns in self._asdict().items()
        }

    @classmethod
    def from_data(cls, data: State) -> "Layout":
        return cls(*([Column(**column) for column in data[role]] for role in cls._fields))

    def action_space(self) -> spaces.Space | None:
        """Labels show which actions are possible, and numbers do not."""
        sizes = [len(column.labels) for column in self.actions]
        if not all(sizes):
            return None
        return spaces.Discrete(sizes[0]) if len(sizes) == 1 else spaces.MultiDiscrete(sizes)

    def check_labels(self, space: spaces.Space) -> None:
        counts_from_0 = isinstance(space, DISCRETE_SPACES) and not np.any(getattr(space, "start", 0))
        sizes, entry = branch_sizes(space) if counts_from_0 else [], 0
        for column in self.actions:
            if column.labels and sizes[entry : entry + 1] != [len(column.labels)]:
                raise ValueError(
                    f"its action {column!s:.300} does not fit {space}. Labels count from 0, and `read_table` takes "
                    f"those that were never logged in `categories={{{column.name!r}: [...]}}`."
                )
            entry += column.size
