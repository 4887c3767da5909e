"""No verb plays an action that a masked model may not take."""

import gymnasium as gym
import numpy as np
import pytest

from tests.evaluation.test_evaluate import Gate

MASKED = {"env": "Gate-v0", "entry": "use_masking: true"}


class StrictGate(Gate):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, render_mode=None):
        super().__init__()
        self.render_mode = render_mode

    def step(self, action):
        if action != self.open:
            raise RuntimeError("A barred action was played")
        return super().step(action)

    def render(self):
        return np.zeros((16, 16, 3), np.uint8)


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(gym.registry, "Gate-v0", gym.envs.registration.EnvSpec("Gate-v0", StrictGate))


@pytest.mark.parametrize("more", ["", "\nnormalize: true"])
def test_evaluating_enjoying_and_exporting(cli, train, tmp_path, more):
    run = train(flags="--eval-freq 30 --n-eval-envs 2", env="Gate-v0", entry=f"use_masking: true{more}")
    assert set(np.load(run / "evaluations.npz")["results"].flat) == {10}
    assert "Mean reward: 10.00" in cli("enjoy --algo c51 --env Gate-v0 --no-render -n 20 --load-best")
    assert "Mean return: 10.00" in cli(f"export {run} -o out")


def test_trials(train, cli, tmp_path):
    train(flags="--optimize --n-trials 1 --n-evaluations 1 --no-optim-plots", **MASKED)
    assert next(tmp_path.glob("logs/c51/report*.csv")).read_text().splitlines()[1].startswith("0,0,10.0,")


@pytest.mark.slow
def test_videos_and_gifs(cli, train, tmp_path):
    pytest.importorskip("moviepy")
    from sb3_ext import load, plots

    run = train(**MASKED)
    cli("record_video --algo c51 --env Gate-v0 -n 12 --no-render")
    plots.episode_gif(load(run / "Gate-v0.zip"), "Gate-v0", tmp_path / "gate.gif", every=9)
    assert list(run.glob("videos/*.mp4")) and (tmp_path / "gate.gif").is_file()
