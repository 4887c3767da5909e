"""`study.compare` for a paper: own measures, evaluations during training, their plot, and a folder that is resumed."""

import subprocess
import sys
import time

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3

pytest.importorskip("loky")

import matplotlib.pyplot as plt

from sb3_ext import TD3, load, study
from sb3_ext.study import plot, statistics
from sb3_ext.study.cases import Case, Study
from tests.evaluation.test_measures import Integrator, Meter
from tests.helpers import small, weights


def tiny(env, seed):
    return small(TD3, env, seed=seed, learning_rate=0.01)


def doubled(env, seed):
    return tiny(gym.wrappers.TransformReward(env, lambda reward: 2 * reward), seed)


def sb3s(env, seed):
    return sb3.A2C("MlpPolicy", env, seed=seed)


def test_measures_evaluations_and_budgets(tmp_path):
    candidates = {"tiny": tiny, "doubled": doubled, "sb3": sb3s}
    steps = {"tiny": 40, "doubled": 20, "sb3": 20}
    options = {"seeds": 2, "jobs": 1, "rules": {"pid": Integrator()}, "info_keys": ["cost", "used"]}
    result = study.compare(candidates, Meter, steps, n_evaluations=4, folder=tmp_path / "evaluated", **options)
    runs = result.runs
    assert list(runs) == ["name", "seed", "score", "seconds", "cost", "used", "model"]
    assert (runs["cost"] == 10).all() and np.allclose(runs["used"], runs["score"])
    assert runs.query("name == 'pid'")["score"].tolist() == [10, 10] and "`cost`" in repr(result)

    curves = result.curves
    assert list(curves) == ["name", "seed", "step", "seconds", "score"]
    first = curves.query("name == 'tiny' and seed == 0")
    assert first["step"].tolist() == [10, 20, 30, 40] and first["seconds"].is_monotonic_increasing
    assert first["score"].iloc[-1] == runs.query("name == 'tiny'")["score"].iloc[0] > first["score"].iloc[0]
    # Both are untrained at first, and the wrapper's doubled rewards do not count.
    assert curves.query("name == 'doubled'")["score"].iloc[0] == first["score"].iloc[0]

    for x in ("step", "seconds"):
        rule, line, *_ = (axes := result.plot(x).axes[0]).lines
        assert list(rule.get_ydata()) == [10, 10] and len(axes.collections) == 3
        assert np.allclose(
            line.get_xdata(),
            curves.query("name == 'tiny'").groupby("step", as_index=False).median(numeric_only=True)[x],
        )
    plt.close("all")

    # Evaluating leaves the run as it is.
    plain = study.compare({"tiny": tiny}, Meter, 40, seeds=1, jobs=1, folder=tmp_path / "plain")
    assert (weights(load(plain.runs["model"][0])) == weights(load(runs["model"][2]))).all()
    assert plain.curves["seconds"].isna().all()
    with pytest.raises(ValueError, match="n_evaluations"):
        plain.plot("seconds")


def test_the_seconds_leave_out_the_evaluations(monkeypatch):
    clock = [0]

    class Timed(Meter):
        def step(self, action):
            clock[0] += 1
            return super().step(action)

    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    curves = study.compare({"tiny": tiny}, Timed, 12, seeds=1, jobs=1, n_evaluations=3).curves
    assert curves["seconds"].tolist() == [4, 8, 12]


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"steps": {"other": 9}}, ValueError, "an entry for each candidate"),
        ({"steps": 9, "info_keys": ["score"]}, ValueError, "another name"),
        ({"steps": 10**9, "info_keys": ["costs"]}, RuntimeError, "Did you mean"),
    ],
)
def test_mistakes_show_before_training(options, error, message):
    with pytest.raises(error, match=message):
        study.compare({"tiny": tiny}, Meter, seeds=1, jobs=1, **options)


def test_a_folder_trains_only_what_is_missing_or_has_changed(tmp_path, capsys):
    def trained(rate=0.01, steps=12, seeds=1):
        def candidate(env, seed):
            return small(TD3, env, seed=seed, learning_rate=rate)

        result = study.compare({"../a": candidate}, Meter, steps, seeds=seeds, jobs=1, folder=tmp_path)
        assert len(result.runs) == seeds
        return capsys.readouterr().out.count(", seed ")

    assert [trained(), trained(), trained(seeds=2), trained(rate=0.02), trained(steps=13), trained()] == [
        1,
        0,
        1,
        1,
        1,
        0,
    ]
    models = list(tmp_path.glob("models/*/seed_0.zip"))
    assert len(models) == 3
    for model in models:
        model.unlink()
    assert trained() == 1


SCRIPT = """
from sb3_ext.study.definitions import fingerprint
import functools, gymnasium as gym, numpy as np, torch as th
{above}
TAGS = {{"a", "b", "c", "d"}}
@functools.cache
def read_size(): return {size}
class Plant(gym.Env):
    action_space = gym.spaces.Box(0, 1, (2,))
    @property
    def size(self): return read_size()
    def reset(self, seed=None):
        super().reset(seed=seed)
        return [np.zeros(self.size) for tag in TAGS], WEIGHTS
WEIGHTS = th.ones(2)
def make(depth=2): return make(depth - 1) if depth else Plant()
print(fingerprint(make))
"""


@pytest.mark.slow
def test_a_scripts_definitions_are_recognised_in_another_process():
    def fingerprint(**parts):
        return subprocess.run([sys.executable, "-c", SCRIPT.format(**parts)], capture_output=True, check=True).stdout

    assert (
        fingerprint(above="", size=3)
        == fingerprint(above="\n# A note.\nunused = 1", size=3)
        != fingerprint(above="", size=4)
    )


def test_the_band_is_the_tables_interval():
    scores = np.random.default_rng(0).normal(size=(2, 10))
    low, high = statistics.band(scores)
    assert (low[1], high[1]) == pytest.approx(statistics.interval(scores[1]), abs=0.06)


@pytest.mark.parametrize("curve, is_cut", [([-90_000, -40, -12, -10], True), ([20, 100, 480, 500], False)])
def test_a_very_bad_start_is_cut_off(curve, is_cut):
    runs = Study(None, [case := Case("", "a", "", [0], {}, None)])
    runs.add(case, 0, {"score": curve[-1], "steps": 4, "curve": curve})
    bottom, top = plot.curves(runs).axes[0].get_ylim()
    assert bottom == -24 if is_cut else bottom < 20
    assert curve[-1] < top < curve[-1] + 0.1 * (top - bottom)
