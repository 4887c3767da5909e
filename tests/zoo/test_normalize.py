"""Every verb shows a model the observations that it was trained on."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import sb3_ext

OBSERVATIONS = 'normalize: "dict(norm_obs=True, norm_reward=False)"'


@pytest.fixture
def seen(monkeypatch):
    """What `predict` is given."""
    seen = []
    for cls in (sb3_ext.C51, sb3_ext.A2C):

        def watched(model, observation, *args, predict=cls.predict, **keywords):
            seen.append(np.array(observation))
            return predict(model, observation, *args, **keywords)

        monkeypatch.setattr(cls, "predict", watched)
    return seen


def first_observation(path):
    statistics = sb3_ext.load(path)._normalization["obs_rms"]
    raw = gym.make("CartPole-v1").reset(seed=0)[0]
    return pytest.approx((raw - statistics.mean) / np.sqrt(statistics.var + 1e-8), abs=1e-5)


def test_rewards_are_normalised_with_the_last_value_of_a_scheduled_discount(cli, train):
    run = train(entry='normalize: "dict(norm_obs=False)"\ngamma: linear(start=0.5, end=0.9)')
    model = sb3_ext.load(run / "CartPole-v1.zip", gym.make("CartPole-v1"))
    assert (model.gamma, model.get_vec_normalize_env().gamma) == (sb3_ext.schedules.linear(0.5, 0.9), 0.9)
    cli("enjoy --algo c51 --no-render -n 2")


@pytest.mark.slow
@pytest.mark.parametrize("verb", ["enjoy", "record_video"])
@pytest.mark.parametrize(("algo", "stack"), [("c51", ""), ("ext_a2c", "frame_stack: 2")])
def test_a_checkpoint_is_played_with_the_statistics_of_its_own_step(cli, train, seen, verb, algo, stack):
    if verb == "record_video":
        pytest.importorskip("moviepy")
    run = train(algo, "--save-freq 20", entry=f"{OBSERVATIONS}\n{stack}")
    for _ in range(2):
        seen.clear()
        cli(f"{verb} --algo {algo} --no-render -n 2 --load-checkpoint 20")
        assert seen[0][0, -4:] == first_observation(run / "rl_model_20_steps.zip")
        (run / "CartPole-v1/vecnormalize.pkl").unlink(missing_ok=True)  # A run that was killed has none.


@pytest.mark.parametrize(
    "entry", ["normalize: {}", "normalize: true\ngamma: '0.9'", "normalize: dict(clip_obs=np.inf)"]
)
def test_spellings_of_normalize(cli, train, seen, entry):
    run = train(entry=entry)
    seen.clear()
    cli("enjoy --algo c51 --no-render -n 1")
    assert seen[0][0] == first_observation(run / "CartPole-v1.zip")


def test_export_and_record_use_the_statistics(cli, train, seen):
    run = train(entry=OBSERVATIONS)
    model = run / "CartPole-v1.zip"
    for line in (f"export {run} --episodes 1 -o out", f"record --expert {model} --env CartPole-v1 -n 1 --seed 0 -o d"):
        seen.clear()
        cli(line)
        assert seen[0][0] == first_observation(model)


@pytest.mark.parametrize(
    ("first", "second"),
    [(OBSERVATIONS, ""), ("", OBSERVATIONS), (OBSERVATIONS, "normalize: {norm_obs: false}")],
)
def test_training_further_refuses_other_observations_and_says_what_to_pass(train, first, second):
    flags = f"-i {train(flags='--save-replay-buffer', entry=first) / 'CartPole-v1.zip'} -n 4"
    advice = train(flags=flags, entry=second, fails=True).partition("pass ")[2]
    assert train(flags=f"{flags} {advice}", entry=second).name == "CartPole-v1_2"


def test_frames_are_stacked_before_they_are_normalised_for_a_replay_buffer(cli, train):
    advice = train(entry=f"{OBSERVATIONS}\nframe_stack: 2", fails=True).partition("use ")[2]
    run = train(entry=f"{OBSERVATIONS}\n{advice}")
    assert "(2, 4)" in cli(f"info {run}/CartPole-v1.zip")
    train(entry="normalize: {norm_obs: false}\nframe_stack: 2")


def test_gymnasiums_wrapper_gets_its_statistics_back_in_every_verb(cli, train, seen):
    entry = "env_wrapper: gymnasium.wrappers.NormalizeObservation"
    run = train(flags="--eval-freq 30 --eval-episodes 1", entry=entry)
    cli(f"export {run} --episodes 1 -o out")
    statistics = json.loads(Path("out/vec_normalize.json").read_text())["obs_rms"]
    expected = (gym.make("CartPole-v1").reset(seed=0)[0] - statistics["mean"]) / np.sqrt(statistics["var"])
    for line in ("enjoy --algo c51 --no-render -n 1", f"export {run} --episodes 1 -o out"):
        seen.clear()
        cli(line)
        assert seen[0][0] == pytest.approx(expected, abs=1e-3)
    assert train(flags=f"-i {run}/CartPole-v1.zip -n 4", entry=entry) != run
