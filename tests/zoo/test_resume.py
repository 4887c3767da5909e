"""Going on with a run: -i and --resume."""

import sys

import numpy as np
import pytest
from stable_baselines3.common.monitor import load_results

import sb3_ext

STOPPER = """
from stable_baselines3.common.callbacks import BaseCallback

class Stop(BaseCallback):
    error, seen = None, []

    def _on_training_start(self):
        wrapper = self.model.get_vec_normalize_env()
        size = self.model.replay_buffer.size() if hasattr(self.model, "replay_buffer") else None
        count = wrapper and wrapper.obs_rms.count
        Stop.seen.append((self.model.num_timesteps, self.model._total_timesteps, size, count))

    def _on_step(self):
        if self.num_timesteps == 70 and Stop.error:
            error, Stop.error = Stop.error, None
            raise error
        return True
"""
WATCHED = "callback: zoo_stopper.Stop\n"


@pytest.fixture
def stopper(cli, tmp_path):
    (tmp_path / "zoo_stopper.py").write_text(STOPPER)
    yield __import__("zoo_stopper").Stop
    del sys.modules["zoo_stopper"]


def test_training_further_keeps_the_step_count_and_the_low_epsilon(train, stopper):
    first = train(flags="--save-replay-buffer")
    second = train(flags=f"-i {first / 'CartPole-v1.zip'} -n 4", entry=WATCHED + "exploration_fraction: 0.5")
    model = sb3_ext.load(second / "CartPole-v1.zip")
    assert stopper.seen == [(60, 64, 60, None)]
    assert model.num_timesteps == 64 and model.exploration_rate == model.exploration_final_eps


def test_a_crashed_run_resumes_from_its_last_checkpoint(cli, train, stopper, tmp_path):
    stopper.error = RuntimeError
    flags = "-n 100 --save-freq 30 --eval-freq 25 --eval-episodes 1 --env-kwargs max_episode_steps:5"
    with pytest.raises(RuntimeError):
        train(flags=flags, entry=WATCHED + "normalize: true\nprioritized: true")
    run = tmp_path / "logs/c51/CartPole-v1_1"
    assert [path.name for path in run.glob("*.pkl")] == ["replay_buffer_60_steps.pkl"]
    before = len(load_results(run))
    (tmp_path / "tiny.yml").unlink()

    cli(f"train --resume {run}")
    # The statistics are the checkpoint's, with a reset before and after, and not those saved with the best model.
    assert stopper.seen[1] == (60, 100, 60, pytest.approx(62, abs=0.01))
    assert sb3_ext.load(run / "CartPole-v1.zip", env="CartPole-v1").num_timesteps == 100
    assert np.load(run / "evaluations.npz")["timesteps"].tolist() == [25, 50, 75, 100]
    assert len(load_results(run)) == before + 40 // 5
    assert (run / "rl_model_90_steps.zip").is_file() and not list(run.glob("*.pkl"))
    assert list(run.parent.iterdir()) == [run]
    assert "has finished" in cli(f"train --resume {run}", fails=True)


@pytest.mark.parametrize(("algo", "stored"), [("naf", 70), ("ext_a2c", None)])
def test_ctrl_c_leaves_a_checkpoint_without_being_asked(cli, train, stopper, algo, stored):
    stopper.error = KeyboardInterrupt
    run = train(algo, "-n 80", WATCHED)
    assert "leave it out" in cli(f"train --resume {run} --algo iqn", fails=True)
    cli(f"train --resume {run}")
    assert stopper.seen[1] == (70, 80, stored, None)
    assert sb3_ext.load(next(run.glob("*-v1.zip"))).num_timesteps == 80


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-n 10", "total"),
        ("--hyperparams n_timesteps:200", "`n_timesteps`"),
        ("--hyperparams noise_std:0.5", "`noise_std`"),
        ("--env-kwargs g:1", "--env-kwargs"),
        ("-f elsewhere", "--log-folder"),
    ],
)
def test_a_resume_that_cannot_do_as_asked_leaves_the_run_as_it_was(cli, train, stopper, flags, message):
    stopper.error = KeyboardInterrupt
    run = train("naf", "-n 80", WATCHED + "noise_type: normal\nnoise_std: 0.1")
    before = set(run.iterdir())
    assert message in cli(f"train --resume {run} {flags}", fails=True)
    assert set(run.iterdir()) == before


def cut(path, share):
    content = path.read_bytes()
    path.write_bytes(content[: int(share * len(content))])


@pytest.mark.parametrize("share", [0, 0.02, 0.5, 0.97])
def test_a_run_resumes_whatever_a_kill_has_cut(cli, train, stopper, share):
    stopper.error = KeyboardInterrupt
    flags = "-n 100 --eval-freq 25 --eval-episodes 1 --env-kwargs max_episode_steps:5"
    run = train(flags=flags, entry=WATCHED + "normalize: true")
    for name in ("evaluations.npz", "0.monitor.csv", "CartPole-v1/vecnormalize.pkl", "CartPole-v1/command.txt"):
        cut(run / name, share)
    episodes, best = (
        max((run / "0.monitor.csv").read_bytes().count(b"\n") - 2, 0),
        (run / "best_model.zip").read_bytes(),
    )
    with pytest.warns(UserWarning, match="evaluations.npz is damaged"):
        cli(f"train --resume {run}")
    assert np.load(run / "evaluations.npz")["timesteps"].tolist() == [75, 100]
    assert load_results(run)["l"].tolist() == [5] * (episodes + 30 // 5)
    assert (run / "best_model.zip").read_bytes() == best  # Every score is 5, so none is better.


@pytest.mark.parametrize(
    "name", ["CartPole-v1/args.yml", "CartPole-v1/config.yml", "rl_model_70_steps.zip", "replay_buffer_70_steps.pkl"]
)
def test_a_file_that_the_run_needs_is_named_if_it_is_cut(cli, train, stopper, name):
    stopper.error = KeyboardInterrupt
    run = train(flags="-n 80", entry=WATCHED)
    for share in (0.1, 0):
        cut(run / name, share)
        assert name in cli(f"train --resume {run}", fails=True)
        assert name.endswith(".pkl") or name in cli("enjoy --algo c51 --load-last-checkpoint", fails=True)


def test_resuming_needs_a_run_with_a_checkpoint(cli, train, stopper):
    assert "not the folder of a zoo run" in cli("train --resume nowhere", fails=True)
    stopper.error = ValueError
    with pytest.raises(ValueError):  # An error during training keeps its traceback.
        train(flags="-n 80", entry=WATCHED)
    assert "--save-freq" in cli("train --resume logs/c51/CartPole-v1_1", fails=True)
