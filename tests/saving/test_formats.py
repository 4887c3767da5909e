"""Saved files must open, whole, for ever. The samples are never rewritten: a new format adds a folder."""

import json
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

from sb3_ext import load
from tests.helpers import Noise, weights
from tests.saving import own_classes  # noqa: F401  A sample names them.

FOLDER = Path(__file__).parent
# What each model and buffer gave in the process that saved it.
EXPECTED = {
    f"{path.parent.name}/{name}": expected
    for path in sorted(FOLDER.glob("format_*/expected.json"))
    for name, expected in json.loads(path.read_text()).items()
}


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPECTED)
def test_a_model_and_its_buffer_open_whole_and_train_on(name):
    expected = EXPECTED[name]
    if trusted := "pickled_by_python" in expected:
        with pytest.raises(ValueError, match="allow_pickle=True"):
            load(FOLDER / name)
        if expected["pickled_by_python"] != list(sys.version_info[:2]):
            pytest.skip("a pickled class holds the bytecode of one version of Python")
    bare = load(FOLDER / name, allow_pickle=trusted)
    env = Noise(bare.observation_space, bare.action_space)
    model = load(FOLDER / name, env, allow_pickle=trusted, normalize=expected.get("normalize", False))
    assert type(model).__name__ == expected["class"]
    assert {key: repr(getattr(model, key)) for key in expected["attributes"]} == expected["attributes"]
    observations = np.array(expected["observations"], expected.get("observation_dtype"))
    allowed = np.array(expected.get("action_masks", np.ones((len(observations), 3))), bool)
    masks = {"action_masks": allowed} if getattr(model, "use_masking", False) else {}
    actions, _ = model.predict(observations, deterministic=True, **masks)
    np.testing.assert_allclose(actions, expected["actions"], atol=1e-5)
    if "q_values" in expected:
        np.testing.assert_allclose(model.q_values(observations), expected["q_values"], atol=1e-5)
    if "episodes" in expected:
        assert len(model.history["return"]) == expected["episodes"]
    if "explorer_acts" in expected:
        assert (model.explorer.acts, model.lr_schedule(0.5)) == (expected["explorer_acts"], expected["rate_at_half"])
    assert weights(model).sum(dtype=float) == pytest.approx(expected["weights"])
    if "normalizer_count" in expected:
        assert model.get_env().obs_rms.count == expected["normalizer_count"]
    if "buffer" in expected:
        model.load_replay_buffer(FOLDER / f"{name}.pkl", allow_pickle=trusted)
        buffer = model.replay_buffer
        sums = {key: np.sum(getattr(buffer, key), dtype=float) for key in expected["buffer"]}
        assert sums == pytest.approx(expected["buffer"])
        if model.prioritized:
            assert buffer._priorities.tree[1] == pytest.approx(expected["priorities"])
        assert (buffer.demonstrations.size() if buffer.demonstrations else 0) == expected["demonstrations"]
        assert (
            max(trained.optimizer.state_dict()["state"][0]["step"] for trained in model._trained_networks())
            == model._n_updates
        )
    before = weights(model)
    assert (weights(model.learn(25, reset_num_timesteps=False)) != before).any()


def test_a_file_from_before_auto_scale_has_it_off():
    assert "auto_scale" not in json.loads(zipfile.ZipFile(FOLDER / "format_1/naf.zip").read("data"))
    assert [load(FOLDER / "format_1" / name).auto_scale for name in ("naf", "c51", "rainbow", "iqn")] == [False] * 4


def test_a_saved_memory_means_what_it_did():
    model, state = load(FOLDER / "format_2" / "dqn_memory", Noise()), None
    for observation in np.eye(3):
        _, state = model.predict(observation, state, state is None)
    values = model.q_values(np.eye(3)[0], state=state, episode_start=False)
    np.testing.assert_allclose(values, [13.07578, 14.76813, 14.90493], atol=1e-4)
    assert model.learn(20).memory == 2
