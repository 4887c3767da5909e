"""The user's own measures: `evaluate_episodes`, `KeepBest(score=...)` and `history`. And rules that have a state."""

import io

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_ext import DQN, PPO, TD3, evaluate, evaluate_episodes, load
from sb3_ext.callbacks import KeepBest
from sb3_ext.experts import batched, record
from tests.helpers import box, logged, small, weights


class Meter(gym.Env):
    """Pays the action. Step `t` costs `t`, the second step is a success for a moment, and the last if `succeeds`."""

    observation_space = box()
    action_space = box(1, 0, 100)

    def __init__(self, length=4, succeeds=True):
        self.length = length
        self.succeeds = succeeds

    def reset(self, seed=None, options=None):
        self.steps = 0
        return np.zeros(1, np.float32), {"cost": 1000}

    def step(self, action):
        self.steps += 1
        is_last = self.steps == self.length
        info = {"cost": self.steps, "is_success": self.steps == 2 or (is_last and self.succeeds), "unit": "kW"}
        info |= {"used": float(action[0]), **({"alarm": True} if self.steps == 3 else {})}
        return np.zeros(1, np.float32), float(action[0]), is_last, False, info


def idle(observations):
    return np.zeros(len(observations))


def two_meters():
    return [lambda: Meter(4, succeeds=False), lambda: Meter(5)]


@pytest.mark.parametrize(
    "make_env",
    [
        lambda: DummyVecEnv(two_meters()),
        *[lambda mode=mode: SyncVectorEnv(two_meters(), autoreset_mode=mode) for mode in AutoresetMode],
    ],
)
def test_entries_are_summed_and_success_is_the_last_steps(make_env):
    found = evaluate_episodes(idle, make_env(), 4, info_keys=["cost", "is_success", "alarm"])
    assert {name: values.tolist() for name, values in found.items()} == {
        "return": [0, 0, 0, 0],
        "length": [4, 5, 4, 5],
        "cost": [10, 15, 10, 15],
        "is_success": [0, 1, 0, 1],
        "alarm": [1, 1, 1, 1],
    }


def test_an_episode_that_is_cut_is_measured_up_to_there():
    assert evaluate_episodes(idle, Meter(9), 2, info_keys="cost", max_episode_steps=3)["cost"].tolist() == [6, 6]


@pytest.mark.parametrize(
    "keys, message",
    [(["costs"], "Did you mean"), (["unit"], "one number"), (["length"], "another name"), (3, "a list")],
)
def test_a_key_that_cannot_be_measured_is_named(keys, message):
    with pytest.raises(ValueError, match=message):
        evaluate_episodes(idle, Meter(), 1, info_keys=keys)


def test_keep_best_keeps_what_the_users_score_favours():
    """Training raises the action, since that is the reward. The score prefers the least, which is the start."""
    model = small(TD3, Meter(), learning_rate=0.01)
    untrained = weights(model)
    keeper = KeepBest(Meter(), 1, 3, info_keys=["used"], score=lambda episodes: -episodes["used"].mean())
    model.learn(150, keeper)
    assert keeper.best_step == 0 and (weights(model) == untrained).all()
    assert keeper.scores[150] == -logged(model, "keep_best/used") < keeper.scores[0]


@pytest.mark.parametrize(
    "options, message",
    [({"score": lambda episodes: episodes["return"]}, "one number"), ({"info_keys": ["x"]}, "no step")],
)
def test_keep_best_refuses_a_wrong_score_before_training(options, message):
    model = small(TD3, Meter())
    with pytest.raises(ValueError, match=message):
        model.learn(50, KeepBest(Meter(), 2, **options))
    assert model.num_timesteps == 0


@pytest.mark.parametrize("algorithm", [TD3, PPO])
def test_history_keeps_a_monitors_keywords_and_is_saved(algorithm):
    model = small(TD3, Meter()) if algorithm is TD3 else PPO("MlpPolicy", Meter(), n_steps=8, batch_size=8)
    model.learn(8).set_env(Monitor(Meter(), info_keywords=("cost", "is_success", "unit")))
    model.learn(8).save(file := io.BytesIO())
    history = load(file).history
    assert list(history) == ["step", "return", "length", "cost", "is_success"]
    np.testing.assert_array_equal(history["cost"], [np.nan, np.nan, 4, 4])


class Integrator:
    """Gives 1, 2, 3 and so on in each episode."""

    def reset(self):
        self.total = 0

    def __call__(self, observations):
        self.total += 1
        return [self.total]


class Predictor(Integrator):
    def predict(self, observations, deterministic):
        return self(observations), None


@pytest.mark.parametrize(
    "rule", [Integrator(), Predictor(), batched(Integrator()), Integrator().__call__, batched(Integrator().__call__)]
)
@pytest.mark.parametrize(
    "make_env, expected",
    [
        (Meter, [10, 10, 10, 10]),
        (lambda: DummyVecEnv(two_meters()), [10, 15, 10, 15]),
        (lambda: SyncVectorEnv(two_meters()), [10, 15, 10, 15]),
    ],
)
def test_a_rule_is_reset_before_each_episode_and_shares_no_state(rule, make_env, expected):
    assert evaluate(rule, make_env(), 4).tolist() == expected


def test_a_rule_that_is_a_method_of_the_environment_does_not_reset_it():
    class WithRule(Meter):
        n_resets = 0

        def reset(self, **options):
            self.n_resets += 1
            return super().reset(**options)

        def rule(self, observations):
            return [1]

    owner = WithRule()
    assert evaluate(owner.rule, Meter(), 2).tolist() == [4, 4]
    assert owner.n_resets == 0


def test_a_rule_with_a_state_is_recorded_but_is_no_expert():
    assert record(Integrator(), Meter(2), 2)["actions"].ravel() == pytest.approx([1, 2, 1, 2], abs=1e-4)
    for rule in (Integrator(), batched(Integrator()), Integrator().__call__):
        with pytest.raises(ValueError, match=r"`reset`.*`demonstrations`"):
            small(DQN, expert=rule)


def test_a_function_with_a_state_cannot_serve_two_environments():
    def rule(observations):
        return [1]

    rule.reset = lambda: None
    assert evaluate(rule, Meter(), 1) == 4
    with pytest.raises(ValueError, match="a copy for each environment"):
        evaluate(rule, SyncVectorEnv(two_meters()), 2)


def test_a_rule_with_a_state_may_give_a_dict():
    class Switch(Integrator):
        def __call__(self, observations):
            return {"on": [1], "load": super().__call__(observations)}

    def make_env():
        space = spaces.Dict(on=spaces.Discrete(2), load=box(1, 0, 100))
        return gym.wrappers.TransformAction(Meter(), lambda action: action["on"] * action["load"], space)

    assert evaluate(Switch(), make_vec_env(make_env, 2), 4).tolist() == [10] * 4
