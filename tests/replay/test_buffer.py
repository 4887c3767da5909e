"""The replay buffer: n-step returns, priorities and recency."""

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from stable_baselines3.common import buffers
from stable_baselines3.common.buffers import NStepReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext import DQN, SAC
from sb3_ext.replay import ReplayBuffer
from sb3_ext.replay.any_buffer import cut_episodes
from sb3_ext.replay.priorities import Priorities
from tests.helpers import Counter, box, small
from tests.sampling import sample

ACTIONS = spaces.Discrete(2)


def add(buffer, value, rewards=0.0, endings=None, as_dict=False):
    """Observations name their step and environment; next observations are half more."""
    n_envs = buffer.n_envs
    endings = endings or ["none"] * n_envs
    observations = (value * n_envs + np.arange(n_envs, dtype=np.float32))[:, None]
    pair = [
        {"x": part, "flag": np.zeros(n_envs, int)} if as_dict else part for part in (observations, observations + 0.5)
    ]
    infos = [{"TimeLimit.truncated": ending == "limit"} for ending in endings]
    dones = np.array([ending != "none" for ending in endings])
    buffer.add(*pair, np.zeros(n_envs, int), np.zeros(n_envs) + rewards, dones, infos)


def filled(size, n_envs=1, **options):
    buffer = ReplayBuffer(size, box(), ACTIONS, n_envs=n_envs, **options)
    for step in range(size // n_envs):
        add(buffer, step)
    return buffer


@given(st.integers(0, 10_000), st.integers(1, 12), st.integers(1, 3), st.integers(1, 6), st.booleans(), st.booleans())
def test_returns_match_brute_force(seed, rows, n_envs, n_steps, prioritized, as_dict):
    rng, gamma = np.random.default_rng(seed), 0.9
    space = spaces.Dict(x=box(), flag=spaces.Discrete(2)) if as_dict else box()
    buffer = ReplayBuffer(
        rows * n_envs, space, ACTIONS, n_envs=n_envs, n_steps=n_steps, gamma=gamma, prioritized=prioritized
    )
    history = []
    for step in range(rng.integers(1, 40)):
        rewards, endings = (
            rng.normal(size=n_envs),
            list(rng.choice(["none", "end", "limit"], n_envs, p=[0.8, 0.1, 0.1])),
        )
        add(buffer, step, rewards, endings, as_dict)
        if rng.random() < 0.1:
            cut_episodes(buffer)
            endings = ["limit" if ending == "none" else ending for ending in endings]
        history.append((rewards, endings))

    batch = buffer._sample_batch(64, None, np.random.RandomState(seed))
    starts, ends = ((part["x"] if as_dict else part)[:, 0] for part in (batch.observations, batch.next_observations))
    for i, start in enumerate(starts):
        first, env = divmod(int(start), n_envs)
        assert first >= len(history) - rows
        total = 0.0
        for last in range(first, min(first + n_steps, len(history))):
            total += gamma ** (last - first) * history[last][0][env]
            if history[last][1][env] != "none":
                break
        assert batch.rewards[i] == pytest.approx(total, abs=1e-5)
        assert ends[i] == last * n_envs + env + 0.5
        assert batch.discounts[i] == pytest.approx(0 if history[last][1][env] == "end" else gamma ** (last - first + 1))


def test_samples_equal_sb3s_under_vec_normalize():
    env = VecNormalize(make_vec_env("Pendulum-v1", seed=0), clip_reward=0.1, clip_obs=1.0)
    env.reset()
    for _ in range(20):
        env.step(np.zeros((1, 1)))
    rng = np.random.default_rng(0)
    pair = [
        cls(20, env.observation_space, env.action_space, n_steps=3, gamma=0.9)
        for cls in (ReplayBuffer, NStepReplayBuffer)
    ]
    for step in range(33):
        transition = *rng.normal(size=(2, 1, 3)), rng.random((1, 1)), 3 * rng.normal(size=1), np.array([step % 5 == 0])
        for buffer in pair:
            buffer.add(*transition, [{"TimeLimit.truncated": step % 10 == 0}])
    ours, theirs = (buffer._get_samples(np.arange(20), env) for buffer in pair)
    for own, stock in zip(ours, theirs, strict=True):
        assert own.dtype == stock.dtype
        np.testing.assert_allclose(own, stock, atol=1e-6)


@pytest.mark.parametrize("size, n_envs", [(7, 1), (16, 1), (15, 3)])
@pytest.mark.parametrize("prioritized", [False, True])
def test_frequencies(size, n_envs, prioritized):
    buffer, rng = (
        filled(size, n_envs, prioritized=prioritized, priority_alpha=0.5, priority_eps=0.1),
        np.random.RandomState(0),
    )
    expected = np.ones(size)
    if prioritized:
        buffer.update_priorities(np.arange(size), np.arange(size))
        expected = (np.arange(size) + 0.1) ** 0.5
    drawn = np.concatenate([buffer._sample_batch(4, None, rng).indices for _ in range(3000)])
    assert stats.chisquare(np.bincount(drawn, minlength=size), expected / expected.sum() * len(drawn)).pvalue > 1e-4


def test_weights_and_the_priority_of_new_transitions():
    buffer = ReplayBuffer(8, box(), ACTIONS, prioritized=True, priority_alpha=1, priority_eps=0)
    for step in range(2):
        add(buffer, step)
    buffer.update_priorities([0, 1], [1.0, 4.0])
    add(buffer, 2)
    samples = buffer.sample(9, beta=0.5)  # Stratified, so the counts are exact.
    assert samples.indices.tolist() == [0] + [1] * 4 + [2] * 4
    np.testing.assert_allclose(samples.weights.ravel(), [1] + [0.5] * 8)


def test_the_tree_does_not_drift_in_a_million_updates():
    rng, tree = np.random.default_rng(0), Priorities(1000, alpha=1.0, eps=0.0)
    tree.add(0, 700)
    tree.update(700, rng.integers(700, size=10**6), 10.0 ** rng.uniform(-8, 12, 10**6))
    final = rng.uniform(1e-6, 2e-6, 700)
    tree.update(700, np.arange(700), final)
    assert tree.tree[1] == pytest.approx(final.sum(), rel=1e-12)
    counts = np.bincount(np.concatenate([tree.draw(50, 1.0, rng)[0] for _ in range(2000)]))
    assert len(counts) == 700
    assert stats.chisquare(counts, final / final.sum() * counts.sum()).pvalue > 1e-4


def test_the_largest_uniform_number_never_draws_an_empty_slot():
    class Largest:
        def random(self, count):
            return np.full(count, np.nextafter(1, 0))

    tree = Priorities(8, alpha=1.0, eps=0.0)
    tree.add(0, 5)
    assert tree.draw(3, 1.0, Largest())[0].max() == 4


@pytest.mark.parametrize("index, priority, error", [(0, np.nan, ValueError), (0, -1, ValueError), (4, 1, IndexError)])
def test_bad_priorities_change_nothing(index, priority, error):
    buffer = filled(4, prioritized=True)
    with pytest.raises(error):
        buffer.update_priorities([1, index], [5, priority])
    assert buffer._priorities.tree[1] == 4


@pytest.mark.parametrize("capacity", [3, 6, 20])
def test_state_moves_to_a_buffer_of_another_size(capacity):
    source = ReplayBuffer(6, box(), ACTIONS, n_steps=2, gamma=1.0, prioritized=True)
    for step in range(10):
        add(source, step, rewards=step)
    target = ReplayBuffer(capacity, box(), ACTIONS, n_steps=2, gamma=1.0, prioritized=True)
    target.set_state(source.get_state())
    samples = target.sample(60)
    returns = dict(zip(samples.observations.ravel().tolist(), samples.rewards.ravel().tolist(), strict=True))
    assert returns == {4: 9, 5: 11, 6: 13, 7: 15, 8: 17, 9: 9}


def test_an_empty_buffer_says_so():
    buffer = filled(4, prioritized=True)
    buffer.reset()
    with pytest.raises(ValueError, match="empty"):
        buffer.sample(1)


@pytest.mark.parametrize("infos", [{}, {"episode": {}, "_episode": np.ones(1, bool)}, [], None])
def test_without_time_limits_the_infos_are_not_read(infos):
    arguments = (4, spaces.Box(0, 1, (1,)), spaces.Discrete(2), "cpu")
    step = *np.zeros((2, 1, 1)), *np.zeros((3, 1))
    (buffer := ReplayBuffer(*arguments, handle_timeout_termination=False)).add(*step, infos)
    assert buffer.size() == 1
    with pytest.raises(ValueError, match="handle_timeout_termination=False"):
        ReplayBuffer(*arguments).add(*step, {})


@pytest.mark.parametrize(
    "space, megabytes",
    [
        (spaces.Box(0, 1, (1000,)), 800),
        (spaces.Box(0, 255, (4, 100, 100), np.uint8), 1000),
        (spaces.Box(0, 255, (3, 100, 100), np.uint8), 3000),
    ],
)
def test_a_buffer_that_will_not_fit_in_memory_says_so(space, megabytes, monkeypatch, recwarn):
    for share, n_warnings in ((1.02, 0), (0.98, 1)):
        monkeypatch.setattr("sb3_ext.replay.buffer.available_bytes", lambda share=share: share * megabytes * 1e6)
        ReplayBuffer(100_000, space, spaces.Discrete(2))
        assert len(recwarn) == n_warnings
    assert f"needs {megabytes / 1000:.1f} GB of memory" in str(recwarn[0].message)


@pytest.mark.parametrize("n_steps, recency", [(5, 1), (11, 1), (11, 2.5)])
def test_recency_draws_by_a_power_of_the_place_also_once_the_oldest_are_overwritten(n_steps, recency):
    env = make_vec_env(Counter, 2)
    model = small(DQN, env, buffer_size=16, recency=recency, learning_starts=99).learn(2 * n_steps)
    oldest, kept = max(n_steps - 8, 0), min(n_steps, 8)
    steps = sample(model, 20_000).observations[:, 0].astype(int)
    chances = np.diff(np.linspace(0, 1, kept + 1) ** (1 + recency))
    assert stats.chisquare(np.bincount(steps - oldest, minlength=kept), 20_000 * chances).pvalue > 1e-4


@pytest.mark.parametrize("n_steps", [5, 11])
def test_with_priorities_recency_weights_the_samples(n_steps):
    model = small(DQN, Counter(), buffer_size=8, recency=1, prioritized=True, learning_starts=99).learn(n_steps)
    oldest, kept = max(n_steps - 8, 0), min(n_steps, 8)
    batch = sample(model, 100)
    ranks = batch.observations[:, 0] - oldest
    np.testing.assert_allclose(batch.weights, (2 * ranks + 1) / kept, rtol=1e-5)


def test_recency_is_refused_where_another_buffer_draws_and_gives_way_in_auto():
    options = {"replay_buffer_class": buffers.ReplayBuffer}
    with pytest.raises(ValueError, match="`recency`"):
        small(DQN, recency=1, **options)
    assert SAC.auto("Pendulum-v1", buffer_size=9, **options).recency == 0
