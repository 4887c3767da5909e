"""The last release, taken from git and run beside this version: a seed, and a saved run, end in the same weights."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.envs import weights
from tests.release import runs

RELEASE = "0bbbe3e"
ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def released(request):
    """The release's runs. They follow from the files that make them, so they are kept until one of those changes."""
    if subprocess.run(["git", "cat-file", "-e", RELEASE], cwd=ROOT, check=False).returncode:
        pytest.skip(f"needs a clone with the commit {RELEASE}")
    folder, inputs = request.config.cache.mkdir(RELEASE), ("tests/envs.py", "tests/release/runs.py", "constraints.txt")
    recipe = "".join((ROOT / name).read_text() for name in inputs) + sys.version
    if not (folder / "recipe").exists() or (folder / "recipe").read_text() != recipe:
        subprocess.run(["git", "archive", "-o", folder / "source.zip", RELEASE, "sb3_ext"], cwd=ROOT, check=True)
        shutil.unpack_archive(folder / "source.zip", folder)
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(folder), str(ROOT)])}
        subprocess.run([sys.executable, runs.__file__, folder / "runs"], env=environment, check=True)
        (folder / "recipe").write_text(recipe)
    return folder / "runs"


def assert_same(model, path, key):
    # Under VecNormalize the release rounded each episode's last observation, and its fused products summed in another
    # order. Everything else is equal bit for bit.
    rounding = 0 if model.get_vec_normalize_env() is None else 1e-6
    if getattr(model, "active_backend", None) == "fused":
        rounding = 1e-5
    np.testing.assert_allclose(weights(model), np.load(path / "weights.npz")[key], rtol=0, atol=rounding)


@pytest.mark.parametrize("name", runs.NAMES)
def test_a_seed_gives_the_releases_weights(name, released):
    assert_same(runs.build(name).learn(runs.STEPS), released / name, "whole")


@pytest.mark.parametrize("name", runs.NAMES)
def test_a_released_file_resumes_as_it_did_there(name, released):
    assert_same(runs.resumed(name, released / name), released / name, "resumed")


@pytest.mark.parametrize("name", ["C51-auto-plain", "IQN-auto-own", "NAF-auto-own", "QRDQN-torch-own"])
def test_a_policy_that_the_release_saved_alone_acts_as_its_model(name, released):
    model = type(runs.build(name)).load(released / name / "model")
    policy = type(model.policy).load(released / name / "policy")
    observations = np.random.default_rng(0).normal(0, 3, (200, 3))
    np.testing.assert_array_equal(*(each.predict(observations, deterministic=True)[0] for each in (policy, model)))
