"""Which spaces hold frames or boards, and which of their axes are which."""

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecTransposeImage

from sb3_ext.envs.grids import grid_kind, grid_layout


def pixels(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


def flags(*shape):
    return spaces.Box(0, 1, shape, np.float32)


@pytest.mark.parametrize(
    "space, kind, channels_and_sides",
    [
        (pixels(4, 84, 84), "frames", (4, 84, 84)),
        (pixels(84, 84), "frames", (1, 84, 84)),
        (flags(84, 84), "frames", (1, 84, 84)),
        (flags(84, 84, 1), "frames", (1, 84, 84)),
        (pixels(4, 84, 84, 1), "frames", (4, 84, 84)),
        (pixels(4, 96, 64, 3), "frames", (12, 96, 64)),
        (flags(4, 3, 96, 64), "frames", (12, 96, 64)),
        (pixels(3, 210, 160), "frames", (3, 210, 160)),
        (flags(60, 80, 12), "frames", (12, 60, 80)),
        (spaces.Box(-np.inf, np.inf, (2, 64, 64)), "frames", (2, 64, 64)),
        (spaces.Box(0, 1, (10, 10, 4), bool), "board", (4, 10, 10)),
        (spaces.Box(0, 1, (10, 10, 10), bool), "board", (10, 10, 10)),
        (flags(2, 6, 7), "board", (2, 6, 7)),
        (flags(6, 7, 2), "board", (2, 6, 7)),
        (flags(20, 10, 1), "board", (1, 20, 10)),
        (flags(2, 4, 60), "board", (2, 4, 60)),
        (flags(17, 9, 9), "board", (17, 9, 9)),
        (spaces.MultiBinary((8, 8, 12)), "board", (12, 8, 8)),
        (spaces.Box(-1, 1, (6, 7), np.int8), "board", (1, 6, 7)),
        (pixels(3, 7, 7), "board", (3, 7, 7)),
        (pixels(7, 7, 12), "board", (12, 7, 7)),  # A stack of MiniGrid's views, which SB3 takes for channels first.
        (pixels(7, 12, 7), "board", (12, 7, 7)),  # What SB3 makes of (12, 7, 7).
        (pixels(4, 7, 7, 3), "board", (12, 7, 7)),
    ],
)
def test_grids_are_told_by_their_shape(space, kind, channels_and_sides):
    assert grid_kind(space) == kind
    layout = grid_layout(space)
    assert layout[1:] == channels_and_sides
    assert np.empty(space.shape).transpose(layout.axis_order).shape[-2:] == channels_and_sides[1:]


@pytest.mark.parametrize(
    "space",
    [
        flags(100),
        flags(8, 8),  # Perhaps a window of normalised measurements.
        spaces.Box(-np.inf, np.inf, (50, 40)),
        spaces.Box(0, 50, (10, 10, 4)),
        pixels(4, 128),  # A stack of Atari's RAM.
        flags(3, 3, 2),
        flags(4, 4, 16),
        flags(4, 1, 30),
        spaces.Discrete(5),
    ],
)
def test_tables_and_tiny_boards_are_no_grids(space):
    assert grid_kind(space) is None


def test_a_square_of_bytes_that_sb3_has_transposed_is_put_back():
    board = np.arange(12 * 7 * 7).reshape(12, 7, 7)
    transposed = VecTransposeImage.transpose_image(board)
    assert np.array_equal(transposed.transpose(grid_layout(pixels(7, 12, 7)).axis_order), board)


@pytest.mark.parametrize("channels_last", [None, True])
def test_an_ambiguous_board_of_bytes_is_refused_since_sb3_may_have_moved_its_axes(channels_last):
    with pytest.raises(ValueError, match="DtypeObservation"):
        grid_layout(pixels(6, 7, 12), channels_last)


def test_an_ambiguous_shape_gets_an_error_that_says_how_to_settle_it():
    space = flags(6, 7, 8)
    assert grid_kind(space) == "board"
    with pytest.raises(ValueError, match=r"a 7x8 board with 6 channels, or a 6x7 board with 8 channels.*channels_last"):
        grid_layout(space)
    assert grid_layout(space, channels_last=False)[1:] == (6, 7, 8)
    assert grid_layout(space, channels_last=True)[1:] == (8, 6, 7)
