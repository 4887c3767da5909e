"""Converting continuous actions to the environment's units, and clipping them."""

import numpy as np
import pytest
from gymnasium import spaces

from sb3_ext.envs.actions import BoxActions

LOW = np.array([[0, -4], [3, 10]])
HIGH = np.array([[8, 4], [3, 20]])


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_stored_actions_become_the_environments_within_its_bounds(dtype):
    converter = BoxActions(spaces.Box(LOW, HIGH, dtype=dtype))
    stored = np.array([[-1, 0.5, 0.25, 0], [2, -3, -1, 1]], dtype)
    expected = np.array([[[0, 2], [3, 15]], [[8, -4], [3, 20]]], dtype)
    np.testing.assert_array_equal(converter.to_env(stored), expected, strict=True)


@pytest.mark.parametrize("shape", [(2, 2), (1, 2, 2), (50, 2, 2)])
def test_clipping_is_numpys_and_hides_no_nan(shape):
    actions = np.random.default_rng(0).normal(5, 10, shape).astype(np.float32)
    actions.flat[0] = np.nan
    actions.flat[1] = np.inf
    space = spaces.Box(LOW, HIGH, dtype=np.float32)
    np.testing.assert_array_equal(BoxActions(space).clip(actions), actions.clip(space.low, space.high), strict=True)
