"""The frame store against SB3's plain buffer, on what `VecFrameStack` really produces."""

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.buffers import ReplayBuffer as PlainBuffer
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack

from sb3_ext import DQN
from sb3_ext.replay import ReplayBuffer
from tests.helpers import Counter, Noise, box, small


class Screen(Counter):
    """Frames that sometimes repeat. After a lost life, `reset` carries on from the same screen."""

    def __init__(self, side, seed, ending=0.15):
        super().__init__()
        self.observation_space = spaces.Box(0, 255, (side, side, 1), np.uint8)
        self.rng, self.ending = np.random.default_rng(seed), ending
        self.frame = np.zeros((side, side, 1), np.uint8)

    def _next(self, unchanged):
        if self.rng.random() > unchanged:  # One pixel, and often the last, so that comparing has to reach it.
            self.frame = self.frame.copy()
            self.frame.flat[self.rng.choice([-1, self.rng.integers(self.frame.size)])] ^= self.rng.integers(1, 256)
        return self.frame

    def reset(self, seed=None, options=None):
        return self._next(unchanged=0.5), {}

    def step(self, action):
        ends = self.rng.random(2) < self.ending / 2
        return self._next(unchanged=self.ending), self.rng.normal(), ends[0], ends[1], {}


def collected(seed, n_envs, steps, side=16, ending=0.15, **options):
    env = VecFrameStack(DummyVecEnv([lambda i=i: Screen(side, seed + i, ending) for i in range(n_envs)]), 4)
    model = small(DQN, env, learning_starts=10**6, policy_kwargs={"net_arch": []}, backend="torch", **options)
    return model.learn(steps * n_envs).learn(3 * n_envs).replay_buffer


@pytest.mark.slow
@given(st.integers(0, 1000), st.integers(1, 3), st.integers(1, 15), st.integers(1, 60), st.booleans())
def test_every_stored_stack_is_exact(seed, n_envs, rows, steps, optimize):
    size = rows * n_envs
    options = {"n_steps": 3, "prioritized": True, "optimize_memory_usage": optimize}
    with pytest.warns(UserWarning, match="truncated") if optimize else np.errstate():
        ours = collected(seed, n_envs, steps, buffer_size=size, **options)
    plain = collected(seed, n_envs, steps, buffer_size=size, replay_buffer_class=PlainBuffer)
    restored = ReplayBuffer(size, ours.observation_space, ours.action_space, n_envs=n_envs, **options)
    restored.set_state(ours.get_state())
    for buffer in (ours, restored):
        np.testing.assert_array_equal(buffer.observations, plain.observations)
        np.testing.assert_array_equal(buffer.next_observations, plain.next_observations)
    np.testing.assert_array_equal(ours.dones * (1 - ours.timeouts), plain.dones * (1 - plain.timeouts))
    samples, last_slots = (samples := ours.sample(8)), ours._n_step_returns(samples.indices)[0]
    np.testing.assert_array_equal(samples.observations, plain.observations[np.divmod(samples.indices, n_envs)])
    np.testing.assert_array_equal(samples.next_observations, plain.next_observations[np.divmod(last_slots, n_envs)])


@pytest.mark.slow
def test_an_atari_sized_transition_takes_under_8000_bytes():
    buffer = collected(0, 2, 1500, side=84, ending=0.01, buffer_size=1000, prioritized=True)
    holders = (buffer, buffer._stores, buffer._priorities)
    total = sum(value.nbytes for holder in holders for value in vars(holder).values() if isinstance(value, np.ndarray))
    assert buffer.full and 7056 < total / 1000 <= 8000


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(0, 255, (3, 16, 16), np.uint8),
        spaces.Box(-1, 1, (9, 8, 3)),
        spaces.Box(0, 9, (2, 9, 9, 3), np.int16),
        box(20),
    ],
)
def test_observations_that_share_nothing_make_the_store_grow(space):
    env = Noise(space)
    pair = (
        ReplayBuffer(30, space, env.action_space, optimize_memory_usage=True),
        PlainBuffer(30, space, env.action_space),
    )
    space.seed(0)
    for _ in range(70):
        transition = space.sample()[None], space.sample()[None], np.zeros(1), np.zeros(1), np.zeros(1), [{}]
        for buffer in pair:
            buffer.add(*transition)
    assert type(pair[0]._stores).__name__ == "FrameStore"
    np.testing.assert_array_equal(pair[0].observations, pair[1].observations)
    np.testing.assert_array_equal(pair[0].next_observations[3:9, 0, 1], pair[1].next_observations[3:9, 0, 1])


def test_a_state_stays_readable_while_the_frames_grow():
    space = spaces.Box(0, 255, (4, 40, 40), np.uint8, seed=0)
    buffer = ReplayBuffer(200, space, spaces.Discrete(2))
    for step in range(150):
        buffer.add(space.sample()[None], space.sample()[None], *np.zeros((3, 1)), [{}])
        if step == 4:
            frames = buffer.get_state()["observations"]["pool"]
            before = frames.copy()
    assert frames.base is not buffer._stores.pool and (frames == before).all()
