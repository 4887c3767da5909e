import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env

from sb3_ext import D4PG, DQN, load
from sb3_ext.exploration import CorrelatedNoise
from tests.envs import Counter, Each, box, small, stop_at, weights


def noise_of(explorer, steps, length):
    """``(steps, environments, actions)``: how far from a policy that does not learn the actions were."""
    env, seen = make_vec_env(lambda: Counter(box(2), length=length), 2), []
    model = small(D4PG, env, explorer=explorer, learning_starts=0, gradient_steps=0, auto_scale=False)
    model.learn(2 * steps, Each(lambda step: seen.append(step.locals["actions"] - model.predict(model._last_obs)[0])))
    return np.array(seen)


@pytest.mark.parametrize("correlation", [0.8, 0.0])
def test_the_noise_has_its_size_and_correlation_in_time_and_none_between_actions(correlation):
    noise = noise_of(CorrelatedNoise(0.01, correlation), 10_000, length=200).reshape(-1, 4)
    assert noise.std(axis=0) == pytest.approx(0.01, rel=0.08)
    assert np.corrcoef(noise[1:].ravel(), noise[:-1].ravel())[0, 1] == pytest.approx(correlation, abs=0.03)
    assert np.corrcoef(noise.T) == pytest.approx(np.eye(4), abs=0.1)


def test_an_episode_starts_without_noise_and_the_size_follows_its_schedule():
    noise = noise_of(CorrelatedNoise(lambda remaining: 0.01 * (remaining > 0.2), 0.8), 2000, length=2)
    assert noise[:1600:2].std() == pytest.approx(0.01 * np.sqrt(1 - 0.8**2), rel=0.05)
    assert noise[1:1600:2].std() == pytest.approx(0.01 * np.sqrt(1 - 0.8**4), rel=0.05)
    assert noise[1601:] == pytest.approx(0, abs=1e-6)


def test_it_resumes_mid_episode_without_pickle_and_goes_on_with_more_environments(tmp_path):
    def build():
        return small(D4PG, Counter(box(2), length=9), explorer=CorrelatedNoise("lin_0.4", 0.7))

    model = build().learn(40, stop_at(23))
    model.save(tmp_path / "model")
    resumed = load(tmp_path / "model", model.get_env(), force_reset=False)
    resumed.replay_buffer = model.replay_buffer
    assert (weights(resumed.learn(17, reset_num_timesteps=False)) == weights(build().learn(40))).all()
    wider = load(tmp_path / "model", make_vec_env(lambda: Counter(box(2)), 3))
    assert wider.learn(30).explorer.get_state()["noise"].shape == (3, 2)


@pytest.mark.parametrize("name, value", [("std", -1), ("std", "loud"), ("correlation", 1), ("correlation", -0.5)])
def test_a_bad_value_is_named(name, value):
    with pytest.raises(ValueError, match=f"`{name}`"):
        CorrelatedNoise(**{name: value})


def test_discrete_actions_are_refused():
    with pytest.raises(ValueError, match="CorrelatedNoise needs continuous actions"):
        small(DQN, explorer=CorrelatedNoise).learn(20)
