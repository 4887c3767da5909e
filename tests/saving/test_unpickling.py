"""Pickles that hold data open, and no other does anything."""

import io
import os
import pickle
import sys
from collections import OrderedDict, deque

import cloudpickle
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise, VectorizedActionNoise
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.utils import ConstantSchedule, FloatSchedule
from stable_baselines3.common.vec_env import VecNormalize
from stable_baselines3.dqn.policies import DQNPolicy
from stable_baselines3.her import GoalSelectionStrategy

from sb3_ext.saving import unpickling
from sb3_ext.saving.archive import FileError
from tests.helpers import Noise, box


def read(content):
    return unpickling.load(io.BytesIO(content), "the.pkl")


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_sb3s_values_come_back(protocol):
    numbers = np.arange(24.0).reshape(2, 3, 4)
    value = [
        *(None, True, -(2**70), 0.5, "text", b"bytes", (1, 2, 3, 4), {(1, 2): [{}]}, OrderedDict(a=1), deque([1], 5)),
        *(numbers, numbers.T, numbers.transpose(1, 0, 2), np.array([{"a": 1}]), np.float32(2), np.bool_(True)),
        spaces.Dict(a=box(2), b=spaces.Discrete(3, start=1), c=spaces.MultiDiscrete([2]), d=spaces.MultiBinary(2)),
        *(VectorizedActionNoise(NormalActionNoise(np.zeros(1), np.ones(1)), 2), FloatSchedule(ConstantSchedule(1))),
        *(TrainFreq(2, TrainFrequencyUnit.STEP), GoalSelectionStrategy.FINAL, th.device("cpu"), DQNPolicy, th.nn.ELU),
    ]
    assert repr(read(pickle.dumps(value, protocol))) == repr(value)


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState])
def test_a_generator_goes_on(make):
    generator = make(3)
    assert read(pickle.dumps(generator)).random() == generator.random()


def test_vec_normalize_comes_back(tmp_path):
    env = VecNormalize(make_vec_env(Noise, 2, seed=0), clip_obs=2)
    env.reset()
    env.save(tmp_path / "statistics")
    loaded = read((tmp_path / "statistics").read_bytes())
    loaded.set_venv(make_vec_env(Noise))
    assert (loaded.normalize_obs(np.ones(3)) == env.normalize_obs(np.ones(3))).all()


class Reduced:
    def __init__(self, *parts):
        self.parts = parts

    def __reduce__(self):
        return self.parts


def with_attributes(instance, **attributes):
    vars(instance).update(attributes)
    return instance


def doubled(times):
    return [doubled(times - 1)] * 2 if times else []


ARRAY = np.empty(0).__reduce__()[:2]
NUMBERS = (1, (10**5,), np.dtype("u1"), False, bytes(10**5))
REFUSED = {
    "a function": lambda: Reduced(os.mkdir, ("made",)),
    "a lambda": lambda: lambda: 0,
    "an attribute": lambda: Reduced(getattr, (DQNPolicy, "load")),
    "a constructor": lambda: Reduced(ReplayBuffer, (10**12, box(), box())),
    "an allocation": lambda: Reduced(np.ndarray, ((10**12,),)),
    "a network": lambda: th.nn.ReLU(),
    "a method replaced": lambda: with_attributes(RunningMeanStd(), update=1),
    "a class to call": lambda: with_attributes(FloatSchedule(1), value_schedule=th.nn.Linear),
    "a short array": lambda: Reduced(*ARRAY, (1, (10**9,), np.dtype(object), False, [])),
    "pointers": lambda: Reduced(*ARRAY, (1, (1,), np.dtype(object), False, bytes(8))),
    "records": lambda: np.zeros(1, "f4,O"),
    "a wrong shape": lambda: with_attributes(spaces.MultiDiscrete([2]), _shape=(10**12,)),
    "copies": lambda: [Reduced(*ARRAY, NUMBERS) for _ in range(100)],
    "unfolding": lambda: doubled(30),
    "a circle": lambda: (circle := [], circle.append(circle)),
}


@pytest.mark.parametrize("name", REFUSED)
def test_anything_else_is_refused(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FileError, match=r"the\.pkl is damaged or is a pickle of more than data: its? "):
        read(cloudpickle.dumps(REFUSED[name]()))
    assert not os.listdir()


def test_a_class_is_not_altered_nor_a_module_imported():
    state = pickle.dumps((None, {"marked": 1}), 3)[2:-1]
    with pytest.raises(FileError, match="it alters"):
        read(pickle.dumps(RunningMeanStd, 3)[:-1] + state + pickle.BUILD + pickle.STOP)
    with pytest.raises(FileError, match=r"this\.Policy"):
        read(b"\x80\x03cthis\nPolicy\n.")
    assert not hasattr(RunningMeanStd, "marked") and "this" not in sys.modules


def test_a_cut_pickle_is_refused():
    content = pickle.dumps(ReplayBuffer(4, box(), box()))
    assert read(content).buffer_size == 4
    for length in range(0, len(content), 37):
        with pytest.raises(FileError):
            read(content[:length])
