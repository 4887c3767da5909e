"""An ONNX file marks the rows that `predict` would refuse, and never gives NaN."""

import gc
import io
import weakref

import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces

from sb3_ext import A2C, DQN, TD3
from tests.helpers import Noise, box, small


def session_of(model):
    model.export_onnx(file := io.BytesIO())
    return onnxruntime.InferenceSession(file.getvalue())


@pytest.mark.slow
def test_each_kind_of_bad_entry_marks_only_its_own_row():
    space = spaces.Dict(
        level=spaces.Box(-1, 1, (2,), np.float64),
        mode=spaces.Discrete(3, start=-1),
        dials=spaces.MultiDiscrete([2, 4], start=[1, 0]),
        switches=spaces.MultiBinary(2),
    )
    good = {"level": [7.0, 0.5], "mode": 1, "dials": [2, 3], "switches": [0, 1]}  # A Box's bounds do not count.
    bad = [
        *({"level": [0, value]} for value in (np.nan, np.inf, -np.inf)),
        *({"mode": value} for value in (-2, 2, 10**12)),
        *({"dials": value} for value in ([0, 0], [3, 0], [1, 4])),
        *({"switches": value} for value in ([2, 0], [0, -1])),
    ]
    rows = [good, *({**good, **change} for change in bad)]
    batch = {key: np.array([row[key] for row in rows], space[key].dtype) for key in space}
    model = small(DQN, Noise(space), "MultiInputPolicy")

    actions, q_values, valid = session_of(model).run(None, batch)

    assert valid.dtype == bool and valid.tolist() == [True] + [False] * len(bad)
    assert np.isfinite(q_values).all() and all(action in model.action_space for action in actions)
    np.testing.assert_allclose(q_values[0], model.q_values({key: batch[key][0] for key in space}), atol=1e-5)


def test_a_finite_row_that_overflows_in_the_network_is_not_valid():
    model = A2C("MlpPolicy", Noise(box(2), box(1)), policy_kwargs={"net_arch": []}, seed=0)
    model.policy.action_net.weight.data.fill_(10)
    actions, valid = session_of(model).run(None, {"observation": np.float32([[3e38, -3e38], [0.01, 0.02]])})
    assert valid.tolist() == [False, True]
    np.testing.assert_allclose(actions, [[0], [0.3]], atol=1e-6)


@pytest.mark.slow
def test_memory_skips_a_bad_row_and_takes_an_action_entry_with_one_value():
    locked = spaces.Box(np.float32([-1, 0.5]), np.float32([1, 0.5]))
    model = small(TD3, Noise(box(2), locked), memory=True)
    session = session_of(model)
    state = np.zeros((1, session.get_inputs()[1].shape[1]), np.float32)
    own_state = None
    for step, observation in enumerate(np.float32([[[0.1, 0.2]], [[np.nan, 0.3]], [[-0.4, 0.9]], [[0.5, 0]]])):
        inputs = {"observation": observation, "state": state, "episode_start": np.array([step == 0])}
        action, next_state, valid = session.run(None, inputs)
        assert valid.tolist() == [step != 1] and action[0] in locked
        if step == 1:
            np.testing.assert_array_equal(next_state, state)
        else:
            expected, own_state = model.predict(observation, own_state, step == 0, deterministic=True)
            assert action == pytest.approx(expected, abs=1e-5)
            assert next_state == pytest.approx(own_state[0], abs=1e-5)
        state = next_state


@pytest.mark.slow
def test_an_export_keeps_no_model_alive():
    model = small(DQN)
    model.export_onnx(io.BytesIO())
    references = [weakref.ref(each) for each in (model, model.policy, model.replay_buffer)]
    del model
    gc.collect()
    assert [reference() for reference in references] == [None] * 3
