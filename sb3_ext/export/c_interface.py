"""The interface of a policy in C: what each argument holds, and the header that tells a programmer so.

Every argument is one flat array. A ``Field`` describes a stretch of it, which is a column of the table that the model
learnt from, a part of a ``Dict`` or ``Tuple``, or the whole of any other space.
"""

import json
import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_ext._version import __version__
from sb3_ext.datasets.tables.layout import Column
from sb3_ext.envs.flattening import parts_of

C_TYPES: dict[Any, str] = {np.float32: "float", np.float64: "double", np.uint8: "uint8_t", np.int32: "int32_t"}
# Bounds are listed entry by entry for a `Box` of at most this size.
_MOST_LISTED_BOUNDS = 32
_COMMENT_WIDTH = 110


@dataclass(frozen=True)
class Field:
    """Some neighbouring entries of an array. ``name`` is empty if they have none."""

    name: str
    size: int
    description: str


@dataclass(frozen=True)
class Interface:
    """The function in a C file, and its arguments. It takes masks and a state only if those have a size."""

    function: str
    observation_type: Any
    observation_fields: list[Field]
    action_type: Any
    action_fields: list[Field]
    mask_sizes: list[int]  # The options of each choice.
    state_type: Any
    state_size: int

    @property
    def prefix(self) -> str:
        """The start of every constant's name."""
        return self.function.upper()

    def signature(self) -> str:
        """Write the function's declaration, without the semicolon."""
        arguments = [
            f"const {C_TYPES[self.observation_type]} observation[{self.prefix}_OBSERVATION_SIZE]",
            f"{C_TYPES[self.action_type]} action[{self.prefix}_ACTION_SIZE]",
        ]
        if self.mask_sizes:
            arguments.append(f"const bool action_masks[{self.prefix}_MASK_SIZE]")
        if self.state_size:
            arguments.append(f"{C_TYPES[self.state_type]} state[{self.prefix}_STATE_SIZE]")
            arguments.append("bool episode_start")
        return f"int {self.function}(\n    " + ",\n    ".join(arguments) + "\n)"


def fields_of(space: spaces.Space, columns: Sequence[Column] = ()) -> list[Field]:
    """Describe the entries of an observation or an action: by a table's ``columns`` if there are any."""
    if columns:
        return [Field(str(column.name), column.size, _describe_column(column)) for column in columns]
    return [Field(key, int(np.prod(part.shape or ())), _describe_space(part)) for key, part in parts_of(space)]


def _describe_column(column: Column) -> str:
    if column.kind == "category":
        return f"an entry for each of {list(column.labels)}, which is 1 for the present one and 0 for the others"
    if column.kind == "label":
        return ", ".join(f"{code} for {label!r}" for code, label in enumerate(column.labels))
    return {"number": "a number", "flag": "0 or 1", "vector": f"{column.size} numbers"}[column.kind]


def _describe_space(space: Any) -> str:
    if isinstance(space, spaces.Discrete):
        return f"a whole number from {space.start} to {space.start + space.n - 1}"
    if isinstance(space, spaces.MultiDiscrete):
        return f"whole numbers from {space.start.tolist()} to {(space.start + space.nvec - 1).tolist()}"
    if isinstance(space, spaces.MultiBinary):
        return f"flags of 0 or 1, of shape {space.shape}"
    if space.low.size > _MOST_LISTED_BOUNDS or len(space.shape) > 1:
        order = ", with the channels first" if len(space.shape) == 3 and space.dtype == np.uint8 else ""
        return f"an array of shape {space.shape}{order}, from {space.low.min():g} to {space.high.max():g}"
    return ", ".join(f"{low:g} to {high:g}" for low, high in zip(space.low.flat, space.high.flat, strict=True))


def header(interface: Interface, algorithm: str) -> str:
    """Write the header's text."""
    prefix = interface.prefix
    sizes = {
        "OBSERVATION": sum(field.size for field in interface.observation_fields),
        "ACTION": sum(field.size for field in interface.action_fields),
        "MASK": sum(interface.mask_sizes),
        "STATE": interface.state_size,
    }
    taken = {f"{prefix}_{role}_SIZE" for role in sizes}
    paragraphs = [
        _comment(f"A policy that {algorithm} has learnt, exported by sb3_ext {__version__}. Link it with libm."),
        f"#ifndef {prefix}_POLICY_H\n#define {prefix}_POLICY_H",
        "#include <stdbool.h>\n#include <stdint.h>",
        '#ifdef __cplusplus\nextern "C" {\n#endif',
        "\n".join(f"#define {prefix}_{role}_SIZE {size}" for role, size in sizes.items() if size),
        _positions("observation", f"{prefix}_OBSERVATION", interface.observation_fields, taken),
        _positions("action", f"{prefix}_ACTION", interface.action_fields, taken),
        f"{_comment(_usage(interface))}\n{interface.signature()};",
        "#ifdef __cplusplus\n}\n#endif",
        "#endif",
    ]
    return "\n\n".join(paragraphs) + "\n"


def _usage(interface: Interface) -> str:
    sentences = ["Choose the action for one raw observation. Both are in the environment's units."]
    if interface.mask_sizes:
        sentences.append(
            "`action_masks` is true for each option that is allowed. It has the options of each entry of the action in "
            f"turn, lowest first. The entries have {interface.mask_sizes} options."
        )
    if interface.state_size:
        sentences.append(
            "`state` is the episode's memory: fill it with zeros once, and pass the same array at every step. "
            "`episode_start` is true at the first step of each episode."
        )
    sentences.append(
        "Returns 0 on success. Returns 1, and writes nothing, if an input is not finite or is outside a discrete "
        "space, if a mask allows nothing, or if the network overflows. That test does not survive -ffast-math. "
        "The function uses static arrays, so call it from one thread at a time."
    )
    return " ".join(sentences)


def _positions(argument: str, prefix: str, fields: list[Field], taken: set[str]) -> str:
    """Write a constant for the first index of each field that has a name, and say what each field holds.

    :param taken: The names of the constants so far. The new ones are added.
    """
    lines = []
    index = 0
    for field in fields:
        place = f"{argument}[{index}]" if field.size == 1 else f"{argument}[{index}] to [{index + field.size - 1}]"
        name = f", {field.name}" if field.name else ""
        lines.append(_comment(f"{place}{name}: {field.description}."))
        if field.name:
            identifier = re.sub(r"[^A-Za-z0-9]+", "_", field.name).strip("_").upper()
            constant = f"{prefix}_{identifier or index}"
            while constant in taken:
                constant += f"_{index}"
            taken.add(constant)
            lines.append(f"#define {constant} {index}")
        index += field.size
    return "\n".join(lines)


def _comment(text: str) -> str:
    """Write a comment that no text can end or break out of, since it may hold the user's names and labels."""
    ascii_text = re.sub(r"[^ -~]", lambda match: json.dumps(match[0])[1:-1], text)
    harmless = re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", ascii_text)  # Also no trigraph.
    # No line may end in a backslash, which would join it to the next.
    lines = [f"{line} ." if line.endswith("\\") else line for line in textwrap.wrap(harmless, _COMMENT_WIDTH)]
    return "/* " + "\n * ".join(lines) + " */"
