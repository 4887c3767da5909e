"""Explorers: epsilon-greedy, parameter noise, action noise, and the user's own."""

import math

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext import C51, DDPG, DQN, NAF, load
from sb3_ext.exploration import Explorer
from sb3_ext.exploration.param_noise import action_distance, softmax_distance
from tests.helpers import Counter, Each, Loop, Noise, action_space_for, box, logged, small, weights


def test_distances_on_worked_numbers():
    assert action_distance(np.array([[0.0, 0.0]]), np.array([[0.3, -0.4]])) == pytest.approx(math.sqrt(0.125))
    clean, perturbed = np.log([[0.5, 0.5]]), np.log([[0.25, 0.75]]) + 7
    assert softmax_distance(clean, perturbed) == pytest.approx(0.5 * math.log(2) + 0.5 * math.log(2 / 3))


@pytest.mark.slow
@pytest.mark.parametrize("initial_std", [1e-3, 3.0])
@pytest.mark.parametrize(
    "algorithm, options, target",
    [
        (DDPG, {}, 0.2),
        (NAF, {"param_noise_distance": 0.05}, 0.05),
        (DQN, {"exploration_initial_eps": 0.3, "exploration_final_eps": 0.3}, -math.log(1 - 0.3 + 0.1)),
    ],
)
def test_the_distance_settles_on_its_target(algorithm, options, target, initial_std):
    env = make_vec_env(lambda: Counter(action_space_for(algorithm), length=200), 10)
    options = {"param_noise_initial_std": initial_std, "param_noise_factor": 1.1, "gradient_steps": 0, **options}
    model, distances = small(algorithm, env, param_noise=True, **options), []
    model.learn(12_000, Each(lambda _: distances.append(model._trainer.behaviour.explorer.distance)))
    assert np.median(distances[-600:]) == pytest.approx(target, rel=0.35)


@pytest.mark.parametrize("backend", ["torch", "fused"])
def test_each_environment_holds_its_own_noise_for_an_episode(backend):
    env = make_vec_env(lambda: Loop(box(4), lambda *_: 0), 2)
    options = {"learning_starts": 0, "gradient_steps": 0, "param_noise_initial_std": 20.0, "backend": backend}
    model = small(DDPG, env, param_noise=True, **options)
    before = weights(model)
    episodes = model.learn(200).replay_buffer.actions[:100].reshape(20, 5, 2, 4)
    assert (episodes == episodes[:, :1]).all()
    draws = episodes[:, 0].reshape(40, 4)
    assert len(np.unique(draws, axis=0)) == 40
    distances = np.sqrt(np.square(draws - model.predict(np.ones(1))[0]).mean(axis=1))
    assert (distances <= 0.4 + 1e-6).all() and (distances >= 0.1).mean() > 0.9  # Although the scale is far too large.
    np.testing.assert_array_equal(weights(model), before)


def test_the_noisy_copy_follows_the_weights_and_spares_layer_norm():
    model = small(DDPG, Counter(box()), param_noise=True, learning_starts=0).learn(5)
    perturbation = model._trainer.behaviour.explorer.perturbations[0].copy()
    moved = np.split(perturbation != 0, np.cumsum([p.numel() for p in model.actor.parameters()])[:-1])
    assert (
        [part.all() for part in moved] == [part.any() for part in moved] == [True, True, False, False] * 2 + [True] * 2
    )
    model.learn(20, reset_num_timesteps=False)
    observation = model._last_obs
    acted = model._sample_action(0)[1]
    model.actor.load_from_vector(model.actor.parameters_to_vector() + perturbation)
    np.testing.assert_allclose(acted, model.predict(observation)[0], atol=1e-6)
    assert small(DDPG).layer_norm is False and small(DDPG, param_noise=True, layer_norm=False).layer_norm is False


@pytest.mark.parametrize("distance", [math.nan, 5.0])
def test_a_perturbation_that_stays_too_far_gives_the_clean_policy(distance):
    seen = []

    def metric(observations, clean, perturbed):
        seen.append(observations)
        return distance

    env = VecNormalize(make_vec_env(lambda: Counter(box())))
    model = small(NAF, env, param_noise=True, param_noise_metric=metric, gradient_steps=0).learn(20)
    assert len(seen) == 10 and set(seen[0].ravel()) <= set(range(10))  # Raw observations.
    np.testing.assert_allclose(model._sample_action(0)[0], model.predict(model._last_obs)[0], atol=1e-6)


def test_gaussian_noise_follows_its_schedule():
    options = {"learning_starts": 0, "gradient_steps": 0, "buffer_size": 400}
    model = small(
        DDPG, Loop(box(50, 0, 10), lambda *_: 0), action_noise_std="linear(start=0.1, end=0, until=0.5)", **options
    )
    noise = model.learn(400).replay_buffer.actions[:, 0] - (model.predict(np.ones(1))[0] / 5 - 1)
    assert noise[:20].std() == pytest.approx(0.095, rel=0.1) and noise[90:110].std() == pytest.approx(0.05, rel=0.1)
    assert abs(noise[200:]).max() < 1e-5
    assert logged(small(NAF).learn(1), "rollout/action_noise_std") == pytest.approx(0.3)


class RoundRobin(Explorer):
    def __init__(self):
        self.turn = self.episodes = 0

    def act(self, step):
        self.turn += 1
        assert step.q_values().shape == (step.n_envs, 3)
        return np.full(step.n_envs, self.turn % step.action_space.n)

    def reset(self, env_index):
        self.episodes += 1

    def get_state(self):
        return {"turn": self.turn}

    def set_state(self, state):
        self.turn = state["turn"]


def test_a_users_explorer_acts_and_resumes(tmp_path):
    env = Counter(spaces.Discrete(3), length=4)
    model = small(C51, env, explorer=RoundRobin, learning_starts=0).learn(7)
    assert np.ravel(env.actions).tolist() == [1, 2, 0, 1, 2, 0, 1] and model.explorer.episodes == 2
    model.save(tmp_path / "model")
    assert load(tmp_path / "model").explorer.turn == 7
    assert load(tmp_path / "model", explorer=RoundRobin).explorer.turn == 7
    assert load(tmp_path / "model", explorer=None).explorer is None


@pytest.mark.parametrize("algorithm", [DQN, NAF])
def test_a_wrong_action_names_the_explorer(algorithm):
    class Lost(Explorer):
        def act(self, step):
            return np.array([7])

    with pytest.raises(ValueError, match="The explorer `Lost`"):
        small(algorithm, Noise(action_space=action_space_for(algorithm)), explorer=Lost()).learn(20)
