"""Recovering an object from the text that SB3 writes beside its pickle.

For an object that JSON cannot hold, SB3's entry has the pickle, the object's type, and each of its attributes, as JSON
or else as ``str`` gives it. Part of the entry of a ``Box`` reads::

    {":type:": "<class 'gymnasium.spaces.box.Box'>", ":serialized:": "gAWV...", "_shape": [2], "low": "[-1. -1.]"}

Where the pickle is too old or holds code, that text is mostly enough. Where it is not, ``Unreadable`` is raised.
"""

import base64
import pickletools
import re
from contextlib import suppress
from itertools import islice
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.noise import ActionNoise, NormalActionNoise, OrnsteinUhlenbeckActionNoise

from sb3_ext.saving import classes
from sb3_ext.saving.allow_lists import known_classes
from sb3_ext.saving.archive import FileError
from sb3_ext.saving.codec import Decoder
from sb3_ext.saving.model_files import PICKLED
from sb3_ext.schedules import Schedule, linear

# What SB3 writes for one object.
Entry: TypeAlias = dict[str, Any]

# What NumPy prints in place of the middle of a long array.
_ELISION = "..."
# How many instructions of a pickled class are scanned for its name, which comes near the start.
_INSTRUCTIONS_TO_SCAN = 40


class Unreadable(Exception):
    """An entry's text does not say enough to rebuild the object."""


def type_name(entry: Entry) -> str:
    """Return the name of the object's class, without its module."""
    return str(entry.get(":type:")).rstrip("'>").rpartition(".")[2]


def _read_numbers(text: object) -> np.ndarray:
    """Return the numbers in a printed NumPy array, flattened."""
    words = re.sub(r"[\[\],]", " ", str(text)).split()
    try:
        return np.array(words, dtype=float)
    except ValueError:  # Such as the elision in a long array.
        raise Unreadable from None


def read_class_or_integer(text: str, base: type) -> int | type:
    """Read a printed NumPy integer, or a printed class that is on the list or is a subclass of ``base``."""
    if text.isdecimal():
        return int(text)
    for cls in known_classes().values():
        if text == str(cls):
            return cls
    match = re.fullmatch(r"<class '(.*)'>", text)
    if match:
        with suppress(classes.MissingClass):
            return classes.find(match[1], base)
    raise Unreadable


def name_of_pickled_class(entry: Entry) -> str:
    """Return the dotted name of a script's class, which cloudpickle stores whole. Raise a ``ValueError`` if unsure."""
    instructions = islice(pickletools.genops(base64.b64decode(entry[PICKLED])), _INSTRUCTIONS_TO_SCAN)
    texts = (text for opcode, text, _ in instructions if "UNICODE" in opcode.name)
    _helper_module, _helper, _metaclass_module, _metaclass, name, *_ = texts
    return f"{entry.get('__module__')}.{name}"


def read_schedule(entry: Entry) -> Schedule:
    """Read one of the constant or linear schedules of SB3 and its zoo."""
    kind = type_name(entry)
    if kind == "FloatSchedule":
        match = re.fullmatch(r"ConstantSchedule\(val=(.*)\)", entry["value_schedule"])
        if match:
            return float(match[1])
    if kind == "ConstantSchedule":
        return float(entry["val"])
    if kind == "LinearSchedule":
        return linear(float(entry["start"]), float(entry["end"]), float(entry["end_fraction"]))
    if kind == "SimpleLinearSchedule":
        return linear(float(entry["initial_value"]))
    raise Unreadable


def read_action_noise(entry: Entry, lost: list[str]) -> ActionNoise:
    """Read SB3's Gaussian or Ornstein-Uhlenbeck noise, and add to ``lost`` what the text does not give."""
    # For several environments, SB3 wraps the noise in a `VectorizedActionNoise`, and prints only its `repr`.
    pattern = r"(Normal|OrnsteinUhlenbeck)ActionNoise\(mu=(.*), sigma=(.*)\)"
    match = re.fullmatch(pattern, str(entry.get("_base_noise")), re.DOTALL)
    if match:
        kind, mean_text, sigma_text = match.groups()
        if kind == "Normal":
            return NormalActionNoise(_read_numbers(mean_text), _read_numbers(sigma_text))
        lost.append("`theta` and `dt` of `action_noise` (the defaults are used)")
        return OrnsteinUhlenbeckActionNoise(_read_numbers(mean_text), _read_numbers(sigma_text))

    if type_name(entry) == "NormalActionNoise":
        return NormalActionNoise(_read_numbers(entry["_mu"]), _read_numbers(entry["_sigma"]))
    if type_name(entry) == "OrnsteinUhlenbeckActionNoise":
        mean = _read_numbers(entry["_mu"])
        sigma = _read_numbers(entry["_sigma"])
        return OrnsteinUhlenbeckActionNoise(mean, sigma, float(entry["_theta"]), float(entry["_dt"]))
    raise Unreadable


# ---- Spaces


def read_space(entry: Entry, name: str) -> spaces.Space:
    """Read a space other than a ``Dict``. ``name`` is ``observation_space`` or ``action_space``."""
    kind = type_name(entry)
    shape = tuple(_saved_shape(entry) or ())
    arguments: dict[str, object]
    if kind == "Box":
        dtype = np.dtype(str(entry["dtype"]))
        arguments = {"shape": shape, "dtype": dtype}
        for key in ("low", "high"):
            # Actions are scaled to their bounds, so those must not be guessed.
            bound = _read_bound(entry[key], shape, may_guess=name != "action_space")
            arguments[key] = np.array(bound, dtype) if np.ndim(bound) else dtype.type(bound)
    elif kind == "Discrete":
        arguments = {"n": int(entry["n"]), "start": int(entry.get("start", 0))}
    elif kind == "MultiDiscrete":
        keys = entry.keys() & {"nvec", "start"}
        arguments = {key: _read_numbers(entry[key]).astype(int).reshape(shape) for key in keys}
    elif kind == "MultiBinary":
        arguments = {"n": shape[0] if len(shape) == 1 else shape}
    else:
        raise Unreadable
    decoder = Decoder(read_array=lambda _: np.empty(0))  # Used only for its limit on the size of spaces.
    return decoder.space(getattr(spaces, kind), arguments)


def _saved_shape(entry: Entry) -> list[int] | None:
    return entry.get("_shape", entry.get("shape"))  # Old versions of Gym have no underscore.


def _read_bound(text: str, shape: tuple[int, ...], may_guess: bool) -> float | np.ndarray:
    """Read a Box's printed bound.

    :param may_guess: NumPy prints only the corners of a long array. If those are all equal, as for an image, take
        that number for the whole bound.
    """
    if _ELISION not in text:
        return _read_numbers(text).reshape(shape)
    if not may_guess:
        raise Unreadable
    corners = _read_numbers(text.replace(_ELISION, " "))
    if len(set(corners)) > 1:
        raise Unreadable
    return corners[0].item()


def matching_space(entry: Entry, space: spaces.Space, name: str, file_name: str) -> spaces.Space:
    """Return the caller's space in place of the saved one, or raise if the entry's text shows that they differ.

    A ``Dict`` comes back with its keys in the file's order, since the network joins the features in that order.

    :param name: ``observation_space`` or ``action_space``.
    """
    kind = type_name(entry)
    agrees = _saved_shape(entry) == (None if space.shape is None else list(space.shape))
    if kind in ("Box", "Discrete", "MultiDiscrete", "MultiBinary", "Dict"):
        agrees &= isinstance(space, getattr(spaces, kind))
    if isinstance(space, spaces.Discrete) and "n" in entry:
        agrees &= int(entry["n"]) == int(space.n)
    if isinstance(space, spaces.Box) and len(space.shape) == 3:  # Only uint8 images are divided by 255.
        agrees &= (entry.get("dtype") == "uint8") == (space.dtype == np.uint8)
    if isinstance(space, spaces.Dict):
        saved_keys = re.findall(r"'([^']*)'[:,] \w+\(", str(entry.get("spaces")))
        agrees &= sorted(saved_keys) == sorted(space.spaces)
        if agrees:
            space = spaces.Dict([(key, space[key]) for key in saved_keys])
    if agrees and name == "action_space" and isinstance(space, spaces.Box):  # Actions are scaled to the bounds.
        for bound in ("low", "high"):
            if _ELISION not in str(entry[bound]):
                # The tolerances allow for the digits that printing has dropped.
                agrees &= np.allclose(_read_numbers(entry[bound]), getattr(space, bound).ravel(), rtol=1e-5, atol=1e-7)

    if not agrees:
        shown = {key: entry[key] for key in ("n", "_shape", "shape", "dtype", "low", "high", "spaces") if key in entry}
        raise FileError(f"{file_name} has another `{name}`, {kind} {shown!s:.400}, than {space}")
    return space
