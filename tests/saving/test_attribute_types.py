"""A model's attributes come back from a file as the type that they had."""

import io
from pathlib import Path, PurePosixPath, PureWindowsPath

import numpy as np
import pytest
from rl_zoo3.utils import SimpleLinearSchedule
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit
from stable_baselines3.her import GoalSelectionStrategy

from sb3_ext import DQN, load
from tests.helpers import small


class RunFolder(PurePosixPath):
    pass


def saved_with(value):
    model = small(DQN)
    model.mine = {"nested": [value]}
    model.save(file := io.BytesIO())
    return file


@pytest.mark.parametrize(
    "value",
    [
        Path("runs/a"),
        PurePosixPath("runs/a"),
        PureWindowsPath(r"C:\runs\a"),
        np.str_("text"),
        TrainFreq(2, TrainFrequencyUnit.EPISODE),
        GoalSelectionStrategy.FINAL,
    ],
    ids=lambda value: type(value).__name__,
)
def test_data_keeps_its_type(value):
    loaded = load(saved_with(value)).mine["nested"][0]
    assert type(loaded) is type(value)
    assert loaded == value


@pytest.mark.parametrize(
    "value", [RunFolder("runs"), SimpleLinearSchedule(0.1), np.dtype(">f4")], ids=lambda value: type(value).__name__
)
def test_what_data_would_change_is_pickled(value):
    file = saved_with(value)
    with pytest.raises(ValueError, match="needs pickle for `mine`"):
        load(file)
    loaded = load(file, allow_pickle=True).mine["nested"][0]
    assert type(loaded) is type(value)
    assert repr(loaded) == repr(value)
