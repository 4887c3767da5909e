"""The plots, and the arguments that they refuse."""

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np
import pytest
from PIL import Image
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext import C51, DQN, IQN, NAF, QRDQN, plots
from tests.helpers import Counter, Noise, box, small

STATE = np.zeros(3, np.float32)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.mark.parametrize("algorithm", [C51, QRDQN, IQN])
def test_each_action_has_all_its_mass_and_its_mean(algorithm):
    model = small(algorithm)
    figure = plots.return_distribution(model, STATE, ["$\\bad{$", "_hidden", "c"])
    figure.canvas.draw()
    axes = figure.axes[0]
    np.testing.assert_allclose([patch.get_data().values.sum() for patch in axes.patches], 1, rtol=1e-5)
    np.testing.assert_allclose([line.get_xdata()[0] for line in axes.lines], model.q_values(STATE), atol=1e-4)
    assert len(axes.get_legend().get_texts()) == 3


def test_the_advantage_curve_peaks_at_the_policys_action():
    model = small(NAF, Noise(action_space=box(3, -2, 3)))
    curve = plots.advantage_surface(model, STATE, [2]).axes[0].lines[0]
    assert curve.get_xdata()[curve.get_ydata().argmax()] == pytest.approx(model.predict(STATE)[0][2], abs=0.05)
    assert -0.01 < curve.get_ydata().max() <= 1e-6
    assert plots.advantage_surface(model, STATE).axes[0].get_ylabel() == "action[1]"


def test_a_gif_has_a_frame_for_each_drawn_step(tmp_path):
    plots.episode_gif(small(QRDQN, "CartPole-v1"), "CartPole-v1", tmp_path / "episode", seed=0, max_steps=6, every=2)
    with Image.open(tmp_path / "episode.gif") as gif:
        assert gif.n_frames == 3


def test_a_gif_shows_what_the_model_sees_under_its_statistics(tmp_path, monkeypatch):
    model = small(C51, VecNormalize(make_vec_env("CartPole-v1"))).learn(20)
    seen, distribution = [], C51.return_distribution
    monkeypatch.setattr(
        C51, "return_distribution", lambda self, shown, **_: seen.append(shown) or distribution(self, shown)
    )
    plots.episode_gif(model, "CartPole-v1", tmp_path / "episode", seed=0, max_steps=1)
    np.testing.assert_allclose(seen[0][0], model.get_env().normalize_obs(gym.make("CartPole-v1").reset(seed=0)[0]))


def test_errors():
    with pytest.raises(TypeError, match="C51"):
        plots.return_distribution(small(DQN), STATE)
    with pytest.raises(TypeError, match="C51"):
        plots.return_distribution(small(NAF), STATE)
    with pytest.raises(ValueError, match="not a batch"):
        plots.return_distribution(small(C51), np.zeros((2, 3)))
    with pytest.raises(ValueError, match="`entries`"):
        plots.advantage_surface(small(NAF), STATE, [0, 5])
    with pytest.raises(ValueError, match="rgb_array"):
        plots.episode_gif(small(C51), Noise(), "never.gif")


def test_the_learning_curve_is_a_running_mean_of_the_history():
    rising = Counter(length=1, spoil=lambda step, observation, reward: (observation, step))
    models = {"_rising": small(DQN, rising, learning_starts=99).learn(40), "$\\bad{$": small(DQN).learn(10)}
    (figure := plots.learning_curve(models)).canvas.draw()
    assert figure.axes[0].lines[0].get_xydata().tolist() == [[1, 1], *([step, step - 0.5] for step in range(2, 41))]
    assert [text.get_text() for text in figure.axes[0].get_legend().get_texts()] == list(models)
    assert len(plots.learning_curve(models["_rising"]).axes[0].lines) == 1
    with pytest.raises(ValueError, match="finished no episode"):
        plots.learning_curve(small(DQN))
