"""The warm-up counts what the buffer holds."""

import io

import gymnasium as gym
import numpy as np
import pytest

from sb3_ext import DQN, NAF, SAC, TD3, load
from sb3_ext.exploration import Explorer
from tests.helpers import Counter, Noise, action_space_for, box, reopened, small, stop_at, weights


class First(Explorer):
    def act(self, step):
        return np.zeros(step.n_envs, int)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [DQN, NAF, TD3])
@pytest.mark.parametrize("resets", [True, False])
@pytest.mark.parametrize("buffer_size", [500, 16])
def test_short_calls_update_as_often_as_one_long_one(algorithm, resets, buffer_size):
    model = small(algorithm, learning_starts=25, buffer_size=buffer_size)
    assert [model.learn(10, reset_num_timesteps=resets)._n_updates for _ in range(5)] == [0, 0, 5, 15, 25]


def test_random_actions_end_with_the_warm_up():
    model = small(DQN, env := Counter(), learning_starts=30, explorer=First)
    for _ in range(4):
        model.learn(20)
    assert np.any(env.actions[20:30]) and not np.any(env.actions[30:])


def test_a_loaded_buffer_counts_and_a_lost_one_does_not():
    model = small(DQN, Counter(), learning_starts=20, explorer=First, gradient_steps=0).learn(30)
    model.save(file := io.BytesIO())
    model.save_replay_buffer(buffer := io.BytesIO())
    fresh = small(DQN, Counter(), learning_starts=20)
    fresh.load_replay_buffer(io.BytesIO(buffer.getvalue()))
    assert fresh.learn(5)._n_updates == 5
    bare = load(file, env := Counter(), gradient_steps=1, explorer=First)
    assert bare.learn(25, reset_num_timesteps=False)._n_updates == 5 and not np.any(env.actions)


def test_the_steps_that_a_vector_environment_spends_on_resets_do_not_count():
    def build():
        return small(DQN, gym.vector.SyncVectorEnv([lambda: Counter(length=2), Counter]), learning_starts=40)

    model = build().learn(60, stop_at(30))
    model.learn(60 - model.num_timesteps, reset_num_timesteps=False)
    assert model._n_updates == build().learn(60)._n_updates > 0


@pytest.mark.slow
@pytest.mark.parametrize("algorithm, every", [(DQN, 4), (TD3, 1)])
def test_auto_spends_a_fifth_of_a_short_run_on_it_unless_it_is_given(algorithm, every):
    def build(**options):
        return algorithm.auto(Noise(action_space=action_space_for(algorithm)), batch_size=4, seed=0, **options)

    assert build().learn(100)._n_updates == 80 // every
    assert build().learn(6000, stop_at(1021))._n_updates == 20 // every
    assert build(learning_starts=1000).learn(100)._n_updates == 0
    (assigned := build()).learning_starts = 60
    assert assigned.learn(100)._n_updates == 40 // every

    resumed = reopened(build().learn(100, stop_at(10)))
    np.testing.assert_array_equal(weights(resumed.learn(90, reset_num_timesteps=False)), weights(build().learn(100)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("length", "given", "first"), [(3, {}, 41), (6, {}, 62), (99, {}, 81), (6, {"learning_starts": 40}, 41)]
)
def test_the_warm_up_of_sac_auto_waits_for_ten_episodes(length, given, first, monkeypatch):
    monkeypatch.setitem(SAC.registration.auto, "learning_starts", 40)
    model = SAC.auto(Counter(box(), length), batch_size=4, policy_kwargs={"net_arch": [4]}, **given)
    model.learn(400, lambda *_: not model._n_updates)
    assert model.num_timesteps == first + 1
