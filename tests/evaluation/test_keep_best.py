"""The callback `KeepBest`."""

import random
import signal
import threading

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch as th
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_ext import A2C, DQN, SAC, TD3, callbacks
from sb3_ext.callbacks import KeepBest
from sb3_ext.experts import record
from tests.helpers import Bandit, Each, Noise, box, small, weights


class Judge(Bandit):
    """Pays by the clock, and notes all that the model is, so that the best moment is known."""

    def __init__(self, model, best):
        super().__init__(model.action_space, self.look)
        self.observation_space, self.model, self.best, self.seen = box(3), model, best, {}

    def reset(self, **options):
        return np.ones(3, np.float32), super().reset(**options)[1]

    def step(self, action):
        return np.ones(3, np.float32), *super().step(action)[1:]

    def look(self, action, rng):
        step = self.seen.setdefault(self.state(), self.model.num_timesteps)  # Restored weights are known again.
        return -abs(step - self.best)

    def state(self):
        model, values = self.model, [each.numpy() for each in self.model.policy.state_dict().values()]
        if (temperature := getattr(model, "log_ent_coef", None)) is not None:
            values.append(temperature.detach().numpy())
        if (wrapper := model.get_vec_normalize_env()) is not None:
            values += [wrapper.obs_rms.mean, wrapper.obs_rms.var, wrapper.ret_rms.var]
        if model.get_env() is not None and model.get_env().unwrapped.has_attr("obs_rms"):
            values.append(model.get_env().unwrapped.get_attr("obs_rms")[0].mean)
        return b"".join(np.asarray(each).tobytes() for each in values)


def normalized():
    return VecNormalize(DummyVecEnv([lambda: Noise(action_space=box())]))


MODELS = {
    "auto_scale": lambda: small(DQN, auto_scale=True),
    "temperature and batch norm": lambda: small(SAC, batch_norm=True, auto_scale=True),
    "VecNormalize": lambda: small(TD3, normalized()),
    "NormalizeObservation": lambda: small(DQN, gym.wrappers.NormalizeObservation(Noise())),
    "A2C": lambda: A2C("MlpPolicy", Noise(), n_steps=2, seed=0),
    "SB3's": lambda: sb3.SAC(
        "MlpPolicy", normalized(), learning_starts=15, batch_size=4, policy_kwargs={"net_arch": [4]}
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_all_that_was_learnt_comes_back(name):
    model = MODELS[name]()
    judge = Judge(model, best=20)
    model.learn(30, keeper := KeepBest(judge, 1, 6))
    assert keeper.scores == {step: -abs(step - 20) for step in range(0, 31, 5)}
    assert keeper.best_step == judge.seen[judge.state()] == 20 and model.num_timesteps == 30


@pytest.mark.parametrize("best", [0, 20])
def test_training_goes_on_from_the_best_as_torch_would(best):
    results = []
    for backend in ("fused", "torch"):
        model = small(DQN, backend=backend)
        results.append(
            weights(model.learn(30, KeepBest(Judge(model, best), 1, 3)).learn(10, reset_num_timesteps=False))
        )
    np.testing.assert_allclose(*results, atol=1e-5)


@pytest.mark.parametrize("best, kept", [(20, 20), (99, 25)])
@pytest.mark.parametrize("trouble", [KeyboardInterrupt, ZeroDivisionError])
def test_an_interrupted_run_keeps_the_best_and_still_raises(trouble, best, kept):
    def fail(callback):
        if callback.num_timesteps == 25:
            signal.raise_signal(signal.SIGINT) if trouble is KeyboardInterrupt else 1 / 0

    judge = Judge(model := small(DQN), best)
    with pytest.raises(trouble):
        model.learn(40, [KeepBest(judge, 1, 4), Each(fail)])
    assert judge.seen[judge.state()] == kept


def test_weights_that_diverged_are_never_kept():
    def ruin(callback):
        if callback.num_timesteps == 25:
            next(callback.model.policy.parameters()).data.fill_(np.nan)

    judge = Judge(model := small(DQN), best=99)
    with pytest.raises(Exception, match=r"NaN|diverge"):
        model.learn(40, [KeepBest(judge, 1, 4), Each(ruin)])
    assert judge.seen[judge.state()] == 20


def test_it_works_from_logs_alone():
    logs = record(lambda seen: np.zeros(len(seen)), Noise(), 3, seed=0)
    model = DQN.auto(None, demonstrations=logs, action_space=gym.spaces.Discrete(3), use_masking=False, batch_size=4)
    model.learn_offline(12, KeepBest(judge := Judge(model, 6), 1, 4))
    assert judge.seen[judge.state()] == 6


def test_luck_in_the_checks_does_not_decide():
    class Fickle(Judge):
        def look(self, action, rng):
            score = super().look(action, rng)
            return score + 50 * (self.seen[self.state()] == 30 and self.np_random_seed == callbacks._CHECK_SEED)

    model = small(DQN)
    model.learn(40, keeper := KeepBest(Fickle(model, 20), 1, 4))
    assert max(keeper.scores, key=keeper.scores.get) == 30 and keeper.best_step == 20


def test_every_check_plays_the_same_episodes_however_they_are_played():
    class Wasteful(Noise):
        def step(self, action):
            reward = self.luck
            self.np_random.random(1 + action), np.random.random(1 + action)
            return self._observe(), reward, True, False, {}

        def reset(self, **options):
            first = super().reset(**options)
            self.luck = self.np_random.random() + np.random.random()
            return first

    small(DQN, learning_rate=0.3).learn(40, keeper := KeepBest(Wasteful(), 4, 4))
    assert len(set(keeper.scores.values())) == 1 and keeper.best_step == 40


@pytest.mark.parametrize("algorithm", [DQN, A2C])
def test_the_run_is_the_same_even_on_the_training_environment(algorithm):
    class Drawing(Noise):
        def step(self, action):
            observation, reward, *rest = super().step(action)
            return observation, reward + random.random() + np.random.random() + th.rand(1).item(), *rest

    def run(make_callback):
        env, seen = Drawing(), []
        model = A2C("MlpPolicy", env, seed=0) if algorithm is A2C else small(DQN, env, noisy=True)
        model.learn(30, [*make_callback(env), Each(lambda callback: seen.append(weights(callback.model).tolist()))])
        return seen, model.history["return"].tolist(), np.random.random()

    assert run(lambda env: [KeepBest(env, 1, 3)]) == run(lambda env: [])


def test_a_policy_that_never_finishes_is_cut_only_on_request(monkeypatch):
    class Stuck(Noise):
        def step(self, action):
            return self.first, -1.0, False, False, {}

        first = np.zeros(3, np.float32)

    small(DQN, Stuck()).learn(1, keeper := KeepBest(Stuck(), 1, max_episode_steps=30))
    assert set(keeper.scores.values()) == {-30}
    monkeypatch.setattr("sb3_ext.evaluation.episodes.MAX_EPISODE_STEPS", 20)
    with pytest.raises(ValueError, match="max_episode_steps"):
        small(DQN, Stuck()).learn(1, KeepBest(Stuck(), 1))


def test_mistakes_are_named():
    (locked := Noise()).lock = threading.Lock()
    for algorithm, env in [(DQN, locked), (TD3, normalized())]:
        with pytest.raises(ValueError, match="environment of its own"):
            small(algorithm, env).learn(5, KeepBest(env))
    with pytest.raises(ValueError, match="`env` must be"):
        KeepBest(Noise)
