"""Which columns of a table are which entries of a model's observations, actions and masks.

A ``Layout`` is a list of ``Column`` descriptions for each of the three. It is saved with the model, so that later
tables can be read by name. People type tables, so names and labels are matched regardless of case and spacing.
"""

import re
import unicodedata
from collections.abc import Hashable, Sequence
from dataclasses import asdict, dataclass
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from gymnasium import spaces

from sb3_ext.envs.action_structure import DISCRETE_SPACES, STRUCTURED_SPACES, ActionStructure
from sb3_ext.envs.actions import branch_sizes
from sb3_ext.envs.flattening import parts_of
from sb3_ext.utils.checks import nearest
from sb3_ext.utils.type_aliases import State

# One value of a categorical column, in a form that JSON can hold.
Label: TypeAlias = str | bool | int | float
# The code of a cell that matches no label.
NO_LABEL = -1

# Text that stands for a number. Leading zeros, as in 007, mark a code, and a float would round more than 15 digits.
_NUMERAL = re.compile(r"-?(0|[1-9][0-9]{0,14})(\.[0-9]+)?")
_FULL_STOP_AFTER_LETTER = re.compile(r"(?<=[^\W\d])\.$")


def as_name(name: Hashable) -> str | int:
    """Convert a column's name to a form that JSON can hold. A tuple, from a header of two lines, is joined."""
    if isinstance(name, int | np.integer):
        return int(name)
    if isinstance(name, tuple):
        return " ".join(map(str, name))
    return str(name)


def name_key(name: Hashable) -> str:
    """Return the key under which names are compared. It ignores case, spacing, underscores and Unicode variants."""
    text = unicodedata.normalize("NFKC", str(as_name(name)))
    words = text.replace("_", " ").split()
    return " ".join(words).casefold()


def label_key(label: Hashable) -> str:
    """Return the key under which labels are compared: as for names, and without a full stop after the last word."""
    return _FULL_STOP_AFTER_LETTER.sub("", name_key(label))


def as_label(cell: object, parse_numbers: bool = True) -> Label:
    """Convert a cell to a label, such that 3, 3.0 and "3" all give 3.

    :param parse_numbers: If False, text such as "3" stays text.
    """
    if isinstance(cell, np.number | np.bool_):
        cell = cell.item()
    if not isinstance(cell, int | float):
        text = str(cell).strip()
        if not (parse_numbers and _NUMERAL.fullmatch(text)):
            return text
        cell = float(text)
    if isinstance(cell, float) and cell.is_integer():
        return int(cell)
    return cell


class MissingColumnError(ValueError):
    """A table has no column of the requested name."""


def find_column(name: Hashable, header: Sequence[Hashable]) -> int:
    """Return the index of ``name`` in ``header``. Case and spaces count only where they tell two columns apart."""
    matches = [index for index, heading in enumerate(header) if heading == name]
    if not matches:
        matches = [index for index, heading in enumerate(header) if name_key(heading) == name_key(name)]
    if len(matches) > 1:
        raise ValueError(f"there are {len(matches)} columns named `{name}`. Give each its own name.")
    if not matches:
        known = [str(heading)[:60] for heading in header[:1000]]  # A huge header must not make a huge message.
        raise MissingColumnError(f"there is no column `{name}`, only {known!s:.1000}.{nearest(str(name), known)}")
    return matches[0]


@dataclass(frozen=True)
class Column:
    """Describes how one column of a table is encoded as entries of an array.

    :param kind: ``"number"``; ``"flag"``, which is 0 or 1; ``"vector"``, with several numbers in each cell;
        ``"category"``, an observation that is one-hot over ``labels``; or ``"label"``, an action that is an index
        into ``labels``.
    :param size: How many entries of the array the column takes.
    :param labels: The possible values of a category or label, in order. Empty for the other kinds.
    """

    name: str | int
    kind: Literal["number", "flag", "vector", "category", "label"]
    size: int = 1
    labels: Sequence[Label] = ()

    def __str__(self) -> str:
        if self.labels:
            return f"{self.name}: one of {', '.join(map(repr, self.labels))}"
        if self.kind == "vector":
            return f"{self.name}: vector of {self.size}"
        return f"{self.name}: {self.kind}"

    def codes(self, cells: Sequence[object]) -> np.ndarray:
        """Return each cell's index in ``labels``, or ``NO_LABEL``.

        Case and spaces count only where they tell two labels apart.
        """
        code_of: dict[str, int] = {}
        for code, label in enumerate(self.labels):
            key = label_key(as_label(label))
            code_of[key] = NO_LABEL if key in code_of else code  # A key that two labels share matches neither.
        for code, label in enumerate(self.labels):
            code_of[str(as_label(label))] = code

        codes = []
        for label in map(as_label, cells):
            loose_match = code_of.get(label_key(label), NO_LABEL)
            codes.append(code_of.get(str(label), loose_match))
        return np.array(codes, int)


def total_size(columns: Sequence[Column]) -> int:
    """Count the entries that these columns take together."""
    return sum(column.size for column in columns)


def split_by_column(values: np.ndarray, columns: Sequence[Column]) -> list[np.ndarray]:
    """Split ``(N, total_size)`` values into an ``(N, column.size)`` array for each column."""
    ends = np.cumsum([column.size for column in columns])
    return np.split(values, ends[:-1], axis=1)


def reencode(values: np.ndarray, found: Sequence[Column], wanted: Sequence[Column]) -> np.ndarray:
    """Convert rows that are encoded by the columns ``found`` to the encoding of the columns ``wanted``.

    The columns are matched by name. They may be in another order, and so may their labels.
    """
    parts = split_by_column(np.reshape(values, (len(values), -1)), found)
    found_names = [column.name for column in found]
    converted = []
    for column in wanted:
        index = find_column(column.name, found_names)
        converted.append(_reencode_column(parts[index], found[index], column))
    return np.concatenate(converted, axis=1)


def _reencode_column(values: np.ndarray, found: Column, wanted: Column) -> np.ndarray:
    """Convert one column's entries. ``(N, found.size) -> (N, wanted.size)``."""
    if not (found.labels and wanted.labels):
        if found.labels or wanted.labels or found.size != wanted.size:
            raise ValueError(
                f"the table has {found!s:.300}, and the model has {wanted!s:.300}. "
                "Read this column as the one that the model was trained on."
            )
        return values

    found_codes = values.argmax(axis=1) if found.kind == "category" else values[:, 0].astype(int)
    codes = wanted.codes(found.labels)[found_codes]
    unknown = found_codes[codes == NO_LABEL]
    if len(unknown) > 0:
        raise ValueError(
            f"the table holds {found.labels[unknown[0]]!r:.100}, and the model knows only {wanted!s:.1000}. "
            "Leave those rows out, or train a new model on a table that has all the values."
        )
    if wanted.kind == "category":
        return np.eye(wanted.size, dtype=values.dtype)[codes]
    return codes[:, None]


class ColumnRoles(NamedTuple):
    """The names of the columns that the user has given for each argument of ``read_table``."""

    observations: list[Hashable]
    actions: list[Hashable]
    action_masks: list[Hashable]
    reward: Hashable
    episode: Hashable | None
    terminated: Hashable | None
    time: Hashable | None

    def all_names(self) -> list[Hashable]:
        """List every column that has a role."""
        optional = [name for name in (self.episode, self.terminated, self.time) if name is not None]
        return [*self.observations, *self.actions, *self.action_masks, self.reward, *optional]


class RowOrder(NamedTuple):
    """The arguments of ``read_table`` that arrange rows into episodes. Files hold them in this order.

    The first three are names of columns. ``max_gap`` is in the units of the ``time`` column, or in seconds for dates.
    """

    episode: str | int | None = None
    time: str | int | None = None
    terminated: str | int | None = None
    max_gap: float | None = None


class Layout(NamedTuple):
    """The columns that make up an observation, an action and an action mask, each in the order of their entries."""

    observations: list[Column]
    actions: list[Column]
    action_masks: list[Column]

    def as_data(self) -> State:
        """Convert the layout to plain data for JSON."""
        data = {}
        for role, columns in self._asdict().items():
            data[role] = [{**asdict(column), "labels": list(column.labels)} for column in columns]
        return data

    @classmethod
    def from_data(cls, data: State) -> "Layout":
        """Rebuild a layout from the result of ``as_data``."""
        columns = {role: [Column(**fields) for fields in data[role]] for role in cls._fields}
        return cls(**columns)

    def action_space(self) -> spaces.Space | None:
        """Return the discrete space of the action's labels. None if a column holds numbers, whose range is unknown."""
        sizes = [len(column.labels) for column in self.actions]
        if not all(sizes):
            return None
        if len(sizes) == 1:
            return spaces.Discrete(sizes[0])
        return spaces.MultiDiscrete(sizes)

    def in_order_of(self, space: spaces.Space) -> "Layout":
        """Put the action's columns in the order of the parts of ``space``, and check that they fill those.

        A ``Dict`` sorts its keys, so its parts are found by name. The columns for any other space must be in order.
        """
        if not isinstance(space, STRUCTURED_SPACES):
            return self
        structure = ActionStructure(space)
        columns = self.actions
        has_names = not all(step.isdigit() for key in structure.parts for step in key.split("/"))
        if has_names:
            names = [column.name for column in columns]
            try:
                columns = [columns[find_column(key, names)] for key in structure.parts]
            except MissingColumnError as error:
                raise ValueError(f"each part of the action needs a column of its name, and {error}") from None
        sizes_agree = [column.size for column in columns] == structure.sizes or not has_names
        uses_all_columns = total_size(columns) == total_size(self.actions)
        fills_space = total_size(columns) == sum(structure.sizes)
        if not (sizes_agree and uses_all_columns and fills_space):
            described = ", ".join(map(str, self.actions))
            raise ValueError(f"the action's columns ({described:.500}) do not have the entries of {space}")
        return self._replace(actions=columns)

    def check_labels(self, space: spaces.Space) -> None:
        """Raise a ``ValueError`` unless each action column has as many labels as its entry of ``space`` has choices."""
        n_choices = []  # For each entry of an action. It is 0 where no label can stand.
        for _, part in parts_of(space):
            counts_from_zero = isinstance(part, DISCRETE_SPACES) and not np.any(getattr(part, "start", 0))
            n_choices += branch_sizes(part) if counts_from_zero else [0] * int(np.prod(part.shape or ()))
        entry = 0
        for column in self.actions:
            fits = entry < len(n_choices) and n_choices[entry] == len(column.labels)
            if column.labels and not fits:
                raise ValueError(
                    f"the action {column!s:.300} does not fit {space}. Labels are numbered from 0. If some were never "
                    f"logged, or one is a stray word, list the right ones for `read_table`, in "
                    f"`categories={{{column.name!r}: [...]}}`."
                )
            entry += column.size
