"""A run that fails to start leaves no folder and reports its own error, also where open files cannot be deleted."""

import shutil
from pathlib import Path

import gymnasium as gym
import psutil
import pytest


class Broken(gym.Wrapper):
    def __init__(self, env):
        raise ValueError("out of order")


@pytest.fixture
def open_when_deleted(monkeypatch):
    """The files that were still open when their folder was removed. Windows would have refused to delete them."""
    found = []
    remove = shutil.rmtree

    def checking(folder, *args, **keywords):
        paths = [Path(file.path) for file in psutil.Process().open_files()]
        found.extend(path for path in paths if path.is_relative_to(Path(folder).resolve()))
        remove(folder, *args, **keywords)

    monkeypatch.setattr(shutil, "rmtree", checking)
    return found


@pytest.mark.parametrize("verb", ["train", "compare"])
@pytest.mark.parametrize("algo", ["ext_dqn", "dqn"])
@pytest.mark.parametrize(
    "flags, words",
    [
        ("--env Pendulum-v1", "Discrete"),
        # This fails after the Monitor has opened its file, and before there is a vector environment.
        (f"--env CartPole-v1 --hyperparams \"env_wrapper:'{__name__}.Broken'\"", "out of order"),
    ],
    ids=["model", "wrapper"],
)
def test_a_failed_start_closes_its_files_and_leaves_no_folder(cli, open_when_deleted, verb, algo, flags, words):
    Path("tiny.yml").write_text("default: {policy: MlpPolicy, n_timesteps: 4, buffer_size: 10}")
    assert words in cli(f"{verb} --algo {algo} -conf tiny.yml {flags}", fails=True)
    assert open_when_deleted == [] and not list(Path().glob("logs/*/*"))
