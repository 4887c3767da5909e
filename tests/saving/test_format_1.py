"""Files written in format 1 must open, whole, for ever. They are never rewritten: a new format adds a folder."""

import json
from pathlib import Path

import numpy as np
import pytest

from sb3_ext import load
from tests.envs import Noise, weights

FOLDER = Path(__file__).parent / "format_1"
# What each model and buffer gave in the process that saved it.
EXPECTED = json.loads((FOLDER / "expected.json").read_text())


@pytest.mark.parametrize("name", EXPECTED)
@pytest.mark.filterwarnings("ignore:.*VecNormalize")
def test_a_model_and_its_buffer_open_whole_and_train_on(name):
    expected, bare = EXPECTED[name], load(FOLDER / name)
    model = load(FOLDER / name, Noise(bare.observation_space, bare.action_space))
    assert type(model).__name__ == expected["class"]
    assert {key: repr(getattr(model, key)) for key in expected["attributes"]} == expected["attributes"]
    observations = np.array(expected["observations"])
    np.testing.assert_allclose(model.predict(observations, deterministic=True)[0], expected["actions"], atol=1e-5)
    assert weights(model).sum(dtype=float) == pytest.approx(expected["weights"])
    if "normalizer_count" in expected:
        assert model.get_env().obs_rms.count == expected["normalizer_count"]
    if "buffer" in expected:
        model.load_replay_buffer(FOLDER / f"{name}.pkl", allow_pickle=False)
        buffer = model.replay_buffer
        sums = {key: np.sum(getattr(buffer, key), dtype=float) for key in expected["buffer"]}
        assert sums == pytest.approx(expected["buffer"])
        if model.prioritized:
            assert buffer._priorities.tree[1] == pytest.approx(expected["priorities"])
        assert (buffer.demonstrations.size() if buffer.demonstrations else 0) == expected["demonstrations"]
        assert model._networks()[0][2].state_dict()["state"][0]["step"] == model._n_updates
    before = weights(model)
    assert (weights(model.learn(10, reset_num_timesteps=False)) != before).any()
