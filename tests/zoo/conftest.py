import shlex

import pytest

from sb3_ext.cli import main
from tests.helpers import CONTINUOUS_IDS


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs a command line in a fresh folder. Returns what it printed, or its error if it is meant to fail."""
    pytest.importorskip("rl_zoo3")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    def run(line, fails=False):
        capsys.readouterr()
        status = main(shlex.split(line))
        out, err = capsys.readouterr()
        assert bool(status) == fails, err
        return err if fails else out

    return run


@pytest.fixture
def train(cli, tmp_path):
    """Trains from a tiny config of its own, to which `entry` adds lines, and returns the latest run's folder."""

    def run(algo="c51", flags="", entry="", env=None, fails=False):
        env = env or ("Pendulum-v1" if algo in CONTINUOUS_IDS else "CartPole-v1")
        lines = ["policy: MlpPolicy", "n_timesteps: 60", "policy_kwargs: dict(net_arch=[8])"]
        if algo == "ext_ppo":
            lines += ["n_steps: 16", "batch_size: 8"]
        elif algo not in ("ext_a2c", "a3c"):
            lines += ["learning_starts: 40", "buffer_size: 1000", "batch_size: 8"]
        (tmp_path / "tiny.yml").write_text("default:\n" + "".join(f"  {x}\n" for x in lines + entry.splitlines()))
        result = cli(f"train --algo {algo} --env {env} -conf tiny.yml --seed 1 --device cpu {flags}", fails)
        return result if fails else max((tmp_path / "logs" / algo).glob(f"{env}_*"), default=None)

    return run
