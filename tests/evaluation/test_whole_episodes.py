"""The loop that plays episodes: where they start and end, and what they return."""

import multiprocessing
import pickle
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers import RecordEpisodeStatistics, TimeLimit, TransformReward
from stable_baselines3.common.atari_wrappers import ClipRewardEnv, EpisodicLifeEnv, FireResetEnv
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnvWrapper, VecMonitor, VecNormalize

from sb3_ext import DQN, evaluate
from sb3_ext.callbacks import KeepBest
from sb3_ext.experts import record
from tests.helpers import small


class Steady(gym.Env):
    """Pays the same at each step, and ends after ``length`` of them."""

    observation_space = gym.spaces.Box(0, 1, (1,), np.float32)
    action_space = gym.spaces.Discrete(3)

    def __init__(self, length=None, reward=10.0):
        self.length = length
        self.reward = reward

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.zeros(1, np.float32), self.reward, self.steps == self.length, False, {}


class Arcade(Steady):
    """Has what SB3's Atari wrappers read. It loses one of its lives at each of the steps in ``deaths``."""

    def __init__(self, deaths=(5, 10, 15), is_random=False):
        super().__init__(deaths[-1])
        self.is_random = is_random
        self.ale = SimpleNamespace(lives=lambda: sum(self.steps < death for death in deaths))

    def get_action_meanings(self):
        return ["NOOP", "FIRE", "UP"]

    def reset(self, *, seed=None, options=None):
        first = super().reset(seed=seed)
        if self.is_random:
            self.reward = float(self.np_random.integers(1, 1000))
        return first


class OwnLives(gym.Wrapper):
    """A life wrapper that shares no name with SB3's."""

    is_over = True

    def step(self, action):
        observation, reward, self.is_over, _, info = self.env.step(action)
        return observation, reward, self.is_over or self.unwrapped.steps == 5, False, info

    def reset(self, **options):
        return self.env.reset(**options) if self.is_over else (np.zeros(1, np.float32), {})


class EndsEarly(gym.Wrapper):
    def step(self, action):
        observation, reward, _, truncated, info = self.env.step(action)
        return observation, reward, self.unwrapped.steps == 4, truncated, info


def atari(monitor=Monitor, **options):
    """The layers of ``make_atari_env``."""
    return ClipRewardEnv(FireResetEnv(EpisodicLifeEnv(monitor(Arcade(**options)))))


def idle(observations):
    return np.zeros(len(observations), int)


VECTORS = {
    "DummyVecEnv": DummyVecEnv,
    "NextStep": SyncVectorEnv,
    "Disabled": partial(SyncVectorEnv, autoreset_mode="Disabled"),
}
# An environment, the limit on its episodes, and their return.
LAYERS = {
    "limit outside the monitor": (lambda: ClipRewardEnv(TimeLimit(Monitor(Steady()), 4)), None, 40),
    "limit inside the monitor": (lambda: ClipRewardEnv(Monitor(TimeLimit(Steady(), 4))), None, 40),
    "termination outside the monitor": (lambda: ClipRewardEnv(EndsEarly(Monitor(Steady()))), None, 40),
    "cut": (lambda: ClipRewardEnv(Monitor(Steady())), 4, 40),
    "lives": (atari, None, 150),
    "lives, and the game ends in a reset": (lambda: EpisodicLifeEnv(Monitor(Arcade((5, 6)))), None, 60),
    "lives, cut in the second": (lambda: EpisodicLifeEnv(Monitor(Arcade())), 7, 80),  # One step is the wrapper's.
    "lives, with a limit outside": (lambda: TimeLimit(EpisodicLifeEnv(Monitor(Arcade())), 3), None, 30),
    "lives inside the monitor": (lambda: Monitor(EpisodicLifeEnv(Arcade())), None, 130),  # Two steps are the wrapper's.
    "tiny": (lambda: Monitor(Steady(4, 2.0**-40)), None, 2.0**-38),
    "huge, with no monitor": (lambda: Steady(4, 2.0**40 + 1), None, 2.0**42 + 4),
}


@pytest.mark.parametrize("vector", VECTORS)
@pytest.mark.parametrize("layers", LAYERS)
def test_a_return_is_exact_wherever_the_wrappers_sit(layers, vector):
    make, limit, expected = LAYERS[layers]
    env = VECTORS[vector]([make, make])
    assert evaluate(idle, env, 5, max_episode_steps=limit).tolist() == [expected] * 5


@pytest.mark.parametrize("vector", [DummyVecEnv, SyncVectorEnv])
def test_environments_that_end_at_different_steps(vector):
    env = vector([atari, lambda: ClipRewardEnv(TimeLimit(Monitor(Steady()), 4)), lambda: Monitor(Steady(3))])
    assert sorted(evaluate(idle, env, 9)) == [30] * 3 + [40] * 3 + [150] * 3


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="Other ways to start take seconds")
@pytest.mark.parametrize(
    "vector", [partial(SubprocVecEnv, start_method="fork"), partial(AsyncVectorEnv, context="fork")], ids=range(2)
)
def test_monitors_and_lives_in_other_processes(vector):
    with closing(vector([atari, lambda: TimeLimit(atari(), 2)])) as env:
        # The fire wrapper takes two steps in its reset.
        assert sorted(evaluate(idle, env, 4)) == [40, 40, 150, 150]


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_gymnasiums_statistics_count_as_a_monitor_in_its_vectors(mode):
    makers = [partial(atari, RecordEpisodeStatistics), partial(atari, RecordEpisodeStatistics, deaths=(4, 9))]
    assert sorted(evaluate(idle, SyncVectorEnv(makers, autoreset_mode=mode), 4)) == [90, 90, 150, 150]


def test_an_end_that_cannot_be_read_is_an_error():
    env = SyncVectorEnv([lambda: TimeLimit(Monitor(Steady()), 4)], autoreset_mode="SameStep")
    with pytest.raises(ValueError, match="`Monitor` outside"):
        evaluate(idle, env, 1)


def test_vector_wrappers_do_not_round_a_return():
    class Doubled(VecEnvWrapper):
        def reset(self):
            return self.venv.reset()

        def step_wait(self):
            observations, rewards, dones, infos = self.venv.step_wait()
            return observations, 2 * rewards, dones, infos

    def make():
        return DummyVecEnv([lambda: Steady(4, 2.0**40 + 1)])

    for env in (VecMonitor(make()), VecNormalize(make()), Doubled(VecMonitor(make()))):
        assert evaluate(idle, env, 1).tolist() == [2.0**42 + 4]
    assert evaluate(idle, Doubled(make()), 1).tolist() == [2.0**43 + 8]


@pytest.mark.parametrize("lives", [lambda env: FireResetEnv(EpisodicLifeEnv(env)), OwnLives], ids=["SB3's", "own"])
def test_a_game_starts_afresh_and_from_its_seed(lives):
    env = lives(Monitor(Arcade(is_random=True)))
    expected = 15 * np.random.default_rng(7).integers(1, 1000)
    for _ in range(2):
        env.reset()
        env.step(0)  # It is left in the middle of a game.
        assert evaluate(idle, env, 1, seed=7).tolist() == [expected]


def test_every_check_of_keep_best_plays_the_same_whole_games():
    small(DQN, Steady(5)).learn(4, keeper := KeepBest(atari(is_random=True), 2, 2))
    points = [15 * np.random.default_rng(2**30 + episode).integers(1, 1000) for episode in range(2)]
    assert set(keeper.scores.values()) == {np.mean(points)}


def test_keep_best_plays_a_long_episode_to_its_end():
    small(DQN, Steady(5)).learn(1, keeper := KeepBest(Steady(1100), 1, 1))
    assert set(keeper.scores.values()) == {11_000}


def test_an_endless_episode_is_an_error_unless_a_limit_allows_it(monkeypatch):
    monkeypatch.setattr("sb3_ext.evaluation.episodes.MAX_EPISODE_STEPS", 15)
    for play in (evaluate, record):
        with pytest.raises(ValueError, match=r"after 15 steps.*`TimeLimit`.*`max_episode_steps=`"):
            play(idle, Steady(), 1)
    assert evaluate(idle, Steady(15), 1).tolist() == [150]
    assert evaluate(idle, TimeLimit(Steady(), 30), 1).tolist() == [300]
    assert evaluate(idle, Steady(), 1, max_episode_steps=30).tolist() == [300]


def test_a_recording_has_whole_games_and_marks_where_it_cut():
    games = record(idle, EpisodicLifeEnv(Arcade()), 2)
    assert games["terminations"].nonzero()[0].tolist() == [4, 8, 12, 17, 21, 25]
    cut = record(idle, Steady(), 2, max_episode_steps=3)
    assert cut["truncations"].tolist() == [False, False, True] * 2 and not cut["terminations"].any()


class OwnVecEnv(DummyVecEnv):
    pass


@pytest.mark.parametrize("play", [evaluate, record])
@pytest.mark.parametrize("kind", [DummyVecEnv, OwnVecEnv])
def test_the_users_environment_is_left_as_it_was(kind, play):
    env = kind([lambda: Monitor(Steady(3))])
    names = {*vars(env), "actions"}  # SB3 adds that one at the first step.
    play(idle, env, 2)
    assert type(env) is kind and set(vars(env)) == names and env.buf_rews.dtype == np.float32


def test_a_users_vector_environment_can_be_pickled_while_a_model_has_it():
    model = small(DQN, OwnVecEnv([lambda: Steady(3)]))
    copy = pickle.loads(pickle.dumps(model.env))
    assert isinstance(copy, OwnVecEnv) and type(copy) is type(model.env)


def test_a_study_scores_whole_episodes_in_the_rewards_of_its_environment(monkeypatch):
    pytest.importorskip("loky")
    from sb3_ext import study

    def rescaled(env, seed):
        return small(DQN, TransformReward(env, lambda reward: -reward), seed=seed)

    def scores(make_env, **options):
        candidates = {"plain": lambda env, seed: small(DQN, env, seed=seed), "rescaled": rescaled}
        result = study.compare(candidates, make_env, 2, seeds=1, jobs=1, rules={"rule": idle}, **options)
        return result.runs["score"].tolist()

    monkeypatch.setattr("sb3_ext.evaluation.episodes.MAX_EPISODE_STEPS", 20)
    assert scores(atari) == [150] * 3
    assert scores(Steady, max_episode_steps=4) == [40] * 3
    with pytest.raises(RuntimeError, match="max_episode_steps"):
        scores(Steady)
