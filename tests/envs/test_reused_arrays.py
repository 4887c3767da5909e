"""An environment may write all its observations, infos and masks into the same objects."""

from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecNormalize

from sb3_ext import A2C, DQN, evaluate
from sb3_ext.envs.vec_envs import as_vec_env
from sb3_ext.experts import record
from tests.helpers import Each, Loop, box, small, weights


class Fresh(gym.Env):
    """Counts its steps up to a time limit, and bars one action in turn."""

    action_space = spaces.Discrete(3)

    def __init__(self, length=4, in_dict=False):
        self.length, self.in_dict = length, in_dict
        self.observation_space = spaces.Dict(count=box(1, 0, 9)) if in_dict else box(1, 0, 9)

    def objects(self):
        return np.zeros(1, np.float32), {}, {}, np.zeros(3, bool)

    def observe(self):
        array, parts, info, _ = self.objects()
        array[0] = info["count"] = self.steps
        parts["count"] = array
        return parts if self.in_dict else array[:], info

    def action_masks(self):
        (mask := self.objects()[3])[:] = np.arange(3) != self.steps % 3
        return mask

    def reset(self, seed=None, options=None):
        self.steps = 0
        return self.observe()

    def step(self, action):
        self.steps += 1
        observation, info = self.observe()
        return observation, float(self.steps), False, self.steps == self.length, info


class Reusing(Fresh):
    """All its instances share one of each."""

    shared = None

    def objects(self):
        Reusing.shared = Reusing.shared or super().objects()
        return Reusing.shared


@pytest.fixture(autouse=True)
def nothing_left_from_another_test(monkeypatch):
    monkeypatch.setattr(Reusing, "shared", None)


class Own(DummyVecEnv):
    def step_wait(self):
        return super().step_wait()


def two(make):
    return [lambda: Monitor(make(4)), lambda: Monitor(make(5))]


ENVS = {
    "bare": lambda make: make(),
    "dummy": lambda make: DummyVecEnv(two(make)),
    "a subclass": lambda make: Own(two(make)),
    "processes": lambda make: SubprocVecEnv(two(make), "fork"),
    "normalized": lambda make: VecNormalize(make_vec_env(make, 2)),
    "stacked": lambda make: VecFrameStack(make_vec_env(make, 2), 2),
    **{
        f"{kind.__name__}, {mode.name}": lambda make, kind=kind, mode=mode: (
            kind(two(make), False, autoreset_mode=mode)
            if kind is SyncVectorEnv
            else kind(two(make), copy=False, autoreset_mode=mode)
        )
        for kind in (SyncVectorEnv, AsyncVectorEnv)
        for mode in AutoresetMode
        if (kind, mode) != (AsyncVectorEnv, AutoresetMode.SAME_STEP)
    },
}


def outcome(name, kind, in_dict):
    with closing(ENVS[name](partial(kind, in_dict=in_dict))) as env:
        policy, infos = "MultiInputPolicy" if in_dict else "MlpPolicy", []
        model = small(DQN, env, policy, use_masking=True, learning_starts=999)
        buffer = model.learn(30, Each(lambda callback: infos.extend(callback.locals["infos"]))).replay_buffer
        return {
            "stored": [buffer.observations, buffer.next_observations, buffer.rewards, buffer._masks],
            "infos": [(info["count"], "episode" in info, "terminal_observation" in info) for info in infos],
            "logged": [(episode["l"], episode["r"]) for episode in model.ep_info_buffer],
            "scores": evaluate(model, env, 4),
        }


@pytest.mark.slow
@pytest.mark.parametrize("name", ENVS)
@pytest.mark.parametrize("in_dict", [False, True])
def test_all_is_as_with_new_objects(name, in_dict):
    fresh, reusing = (outcome(name, kind, in_dict) for kind in (Fresh, Reusing))
    np.testing.assert_equal(reusing, fresh)
    assert (4, 10) in reusing["logged"] and set(reusing["scores"]) <= {10, 15}


@pytest.mark.parametrize("name", ["bare", "processes", "normalized", "SyncVectorEnv, SAME_STEP"])
def test_a2c_bootstraps_from_the_last_observation(name):
    with closing(ENVS[name](Fresh)) as fresh, closing(ENVS[name](Reusing)) as reusing:
        first, second = (weights(A2C("MlpPolicy", env, seed=0).learn(30)) for env in (fresh, reusing))
    assert (first == second).all()


@pytest.mark.parametrize("make", [Reusing, lambda: make_vec_env(Reusing)])
def test_a_recording(make):
    steps = record(lambda _, action_masks: action_masks.argmax(axis=1), make(), 2)
    assert steps["next_observations"].ravel().tolist() == [1, 2, 3, 4] * 2
    assert steps["next_action_masks"].argmin(axis=1).tolist() == [1, 2, 0, 1] * 2


def test_workers_that_reset_in_the_same_step_are_refused_only_if_they_reuse_an_array():
    def learn(make):
        with closing(AsyncVectorEnv([make] * 2, autoreset_mode=AutoresetMode.SAME_STEP)) as env:
            return small(DQN, env, learning_starts=999).learn(20)

    with pytest.raises(ValueError, match="Reusing reuses one array"):
        learn(Reusing)
    assert learn(partial(Loop, spaces.Discrete(2), lambda *_: 1))._episode_num == 4  # It does end where it begins.


def test_other_processes_step_as_sb3s_do():
    results = []
    for change in (as_vec_env, lambda env: env):
        with closing(change(SubprocVecEnv([partial(Fresh, 2), partial(Fresh, 3)], "fork"))) as env:
            env.reset()
            results.append([(*map(list, env.step(np.ones(2, int))), list(env.reset_infos)) for _ in range(7)])
    np.testing.assert_equal(*results)


class Batched(DummyVecEnv):
    """Steps of its own, which hand out the same arrays each time."""

    def __init__(self, keep):
        super().__init__([Fresh])
        self.keep, self.counts = keep, np.zeros((1, 1), np.float32)

    def reset(self):
        self.counts[:] = 0
        return self.counts

    def step_wait(self):
        self.counts += 1
        self.buf_rews[:], self.buf_dones[:] = 1, self.counts[:, 0] == 4
        info = {"terminal_observation": self.keep(self.counts[0])} if self.buf_dones[0] else {}
        self.counts[self.buf_dones] = 0
        return self.counts, self.buf_rews, self.buf_dones, [info]


def test_a_vec_env_of_the_users():
    buffer = small(DQN, Batched(np.copy)).learn(8).replay_buffer
    assert buffer.observations[:8].ravel().tolist() == [0, 1, 2, 3] * 2
    assert buffer.next_observations[:8].ravel().tolist() == [1, 2, 3, 4] * 2
    starts = A2C("MlpPolicy", Batched(np.copy)).learn(5).rollout_buffer.episode_starts
    assert starts.ravel().tolist() == [1, 0, 0, 0, 1]
    with pytest.raises(ValueError, match="`terminal_observation` lies in the array"):
        small(DQN, Batched(np.asarray)).learn(8)
