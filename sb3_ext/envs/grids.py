"""Telling from an observation space whether it holds a *grid*, and which of its axes are which.

A grid is an array whose neighbouring cells are neighbours in the world, so that convolutions suit it. *Frames* are
large grids, such as a game's screen or a camera's picture. *Boards* are small ones, in which every cell counts.
"""

import math
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from sb3_ext.envs import masking
from sb3_ext.envs.flattening import parts_of

GridKind: TypeAlias = Literal["frames", "board"]

# A grid whose sides both have this many cells holds frames. It is also the least that SB3's `NatureCNN` takes.
SMALLEST_FRAME_SIDE = 36
# A board needs one side this long. On a smaller one, a 3x3 convolution has too few positions to be of use.
_SMALLEST_BOARD_SIDE = 5
# It also needs the other side to be this long.
_NARROWEST_BOARD = 3
# The bounds that mark floats as flags or as brightness. Other floats may be a table of unrelated measurements.
_GRID_BOUNDS = ((0, 1), (-1, 1), (0, 255))


class GridLayout(NamedTuple):
    """The meaning of a grid's axes.

    :param axis_order: The axes of one observation: all that count as channels, and then those of the two sides.
    """

    axis_order: tuple[int, ...]
    channels: int
    height: int
    width: int


def grid_kind(space: spaces.Space) -> GridKind | None:
    """Say which kind of grid a space holds. None if it is no grid, or too small a one for convolutions."""
    if not isinstance(space, spaces.Box | spaces.MultiBinary) or not 2 <= len(space.shape) <= 4:
        return None
    has_channel_axis = len(space.shape) > 2
    has_whole_numbers = np.dtype(space.dtype).kind in "biu"
    has_grid_values = has_whole_numbers or _has_grid_bounds(space)

    # Where the shape is ambiguous, the shortest axis stands for the channels until `grid_layout` is asked.
    channel_axis = _channel_axis(space) if has_channel_axis else None
    sides = [size for axis, size in enumerate(space.shape[-3:]) if axis != channel_axis]
    shorter_side, longer_side = sorted(sides)[-2:]

    if shorter_side >= SMALLEST_FRAME_SIDE:
        return "frames" if has_channel_axis or has_grid_values else None
    if not has_channel_axis:  # It could as well be a stack of vectors, so more is asked of it.
        is_board_sized = shorter_side >= _SMALLEST_BOARD_SIDE and longer_side < SMALLEST_FRAME_SIDE
        return "board" if has_whole_numbers and is_board_sized else None
    is_board_sized = shorter_side >= _NARROWEST_BOARD and longer_side >= _SMALLEST_BOARD_SIDE
    return "board" if has_grid_values and is_board_sized else None


def grids_in(space: spaces.Space) -> dict[str, GridKind]:
    """Give the kind of each part of a flat space that is a grid, by its key. An action mask does not count."""
    kinds = {key: grid_kind(part) for key, part in parts_of(space) if key != masking.KEY}
    return {key: kind for key, kind in kinds.items() if kind is not None}


def _has_grid_bounds(space: spaces.Space) -> bool:
    assert isinstance(space, spaces.Box)
    return any((space.low == low).all() and (space.high == high).all() for low, high in _GRID_BOUNDS)


def _channel_axis(space: spaces.Space) -> int | None:
    """Find which of the last three axes has the channels. None if the shape does not tell."""
    assert space.shape is not None
    shape = space.shape[-3:]
    first, middle, last = shape
    if first == middle >= _NARROWEST_BOARD:  # Two axes of equal length are the sides of a square, as in MinAtar.
        return 2
    if middle == last:
        return 0
    if first == last > _NARROWEST_BOARD and is_image_space(space):
        return 1  # SB3 has taken a square's side for the channels, and has moved it to the front.

    shortest_axis = 0 if first <= last else 2
    is_too_short_for_a_side = shape[shortest_axis] < _SMALLEST_BOARD_SIDE
    is_beside_a_frame = sorted(shape)[1] >= SMALLEST_FRAME_SIDE
    if is_too_short_for_a_side or is_beside_a_frame:
        return shortest_axis
    return None


def grid_layout(space: spaces.Space, channels_last: bool | None = None) -> GridLayout:
    """Work out the axes of a grid. With four axes, the first is a stack of observations, which counts as channels.

    :param channels_last: Whether the channels come after the sides or before. By default the shape must tell. It
        always must for SB3's images, whose axes SB3 may have moved.
    """
    shape = space.shape or ()
    if not 2 <= len(shape) <= 4:
        raise ValueError(
            f"Frames and boards have 2 to 4 axes, but the observation space is {space}. Reshape the observations, or "
            "use another `features_extractor_class`."
        )
    if len(shape) == 2:
        return GridLayout((0, 1), 1, *shape)

    if channels_last is None or is_image_space(space):
        channel_axis = _channel_axis(space)
    elif channels_last:
        channel_axis = 2
    else:
        channel_axis = 0
    if channel_axis is None:
        raise _ambiguous_shape_error(space)

    n_stack_axes = len(shape) - 3
    channel_axes = [*range(n_stack_axes), n_stack_axes + channel_axis]
    side_axes = [axis for axis in range(len(shape)) if axis not in channel_axes]
    if channel_axis == 1:
        side_axes.reverse()  # It was the width that SB3 moved to the front.
    channels = math.prod(shape[axis] for axis in channel_axes)
    return GridLayout((*channel_axes, *side_axes), channels, *(shape[axis] for axis in side_axes))


def _ambiguous_shape_error(space: spaces.Space) -> ValueError:
    assert space.shape is not None
    first, middle, last = space.shape[-3:]
    if is_image_space(space):
        problem = (
            f"A board of bytes has axes of {first}, {middle} and {last}, and any of them could have the channels. SB3 "
            "reorders the axes of bytes, so first wrap the environment in "
            "`gymnasium.wrappers.DtypeObservation(env, np.int16)`."
        )
    else:
        problem = (
            f"Observations of shape {space.shape} could be a {middle}x{last} board with {first} channels, or a "
            f"{first}x{middle} board with {last} channels."
        )
    return ValueError(
        f"{problem} If the channels come last, pass `policy_kwargs={{'features_extractor_kwargs': {{'channels_last': "
        "True}}`, and if they come first the same with False. If this is no board, flatten it with "
        "`gymnasium.wrappers.FlattenObservation`."
    )
