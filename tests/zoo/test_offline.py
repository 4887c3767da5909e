import numpy as np
import pytest

from sb3_ext import load
from sb3_ext.experts import record

ENTRY = "demonstrations: logs.npz\noffline_updates: 30\ntrain_freq: 1"


@pytest.fixture(autouse=True)
def logs(cli):
    record(lambda observations: observations[:, 2] > 0, "CartPole-v1", 2, "logs.npz", seed=0)


@pytest.mark.parametrize("steps, updates", [(0, 30), (60, 80)])
def test_updates_come_before_steps_and_are_counted_with_them(train, steps, updates):
    run = train("ext_dqn", f"--eval-freq 30 --eval-episodes 1 -n {steps}", ENTRY)
    model = load(run / "CartPole-v1.zip")
    assert (model.num_timesteps, model._n_updates) == (30 + steps, updates)
    assert np.load(run / "evaluations.npz")["timesteps"].tolist() == list(range(30, 31 + steps, 30))


def test_a_run_that_stopped_among_its_updates_resumes(cli, train, tmp_path):
    (tmp_path / "stopping.py").write_text(
        "import signal\nfrom tests.helpers import Each\n"
        "def Stop(): return Each(lambda seen: seen.num_timesteps != 20 or signal.raise_signal(signal.SIGINT))"
    )
    run = train("ext_dqn", "--eval-freq -1", ENTRY + "\ncallback: stopping.Stop")
    assert "--hyperparams callback:" in cli(f"train --resume {run}", fails=True)  # A function, which could do anything.
    assert "Resuming at step 20 of 90" in cli(f"train --resume {run} --hyperparams callback:stopping.Stop")
    model = load(run / "CartPole-v1.zip")
    assert (model.num_timesteps, model._n_updates) == (90, 80)


@pytest.mark.parametrize(
    "flags, entry, named",
    [
        ("", "offline_updates: 5", "needs `demonstrations`"),
        ("--optimize", ENTRY, "--optimize cannot"),
        ("--hyperparams n_timesteps:0", "", "n_timesteps"),
    ],
)
def test_mistakes_are_named(train, flags, entry, named):
    assert named in train("ext_dqn", flags, entry, fails=True)
