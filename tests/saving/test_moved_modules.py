"""Pickles from an earlier release open, although the modules that they name have moved.

The samples are DQN models that release 0.2.0 saved with ``include=["env"]`` after 12 steps. They are never rewritten.
"""

import pkgutil
from pathlib import Path

import pytest

from sb3_ext import load
from sb3_ext.saving.moved_modules import MOVED

SAMPLES = Path(__file__).parent / "pickled_envs"


@pytest.mark.parametrize("name, n_envs", [("tuple_observation", 1), ("vector_env", 2)])
def test_a_model_opens_with_its_pickled_environment_and_plays_on(name, n_envs):
    with pytest.raises(ValueError, match="needs pickle for `env`"):
        load(SAMPLES / name)
    model = load(SAMPLES / name, allow_pickle=True)
    assert model.get_env().num_envs == n_envs
    model.learn(100, reset_num_timesteps=False)
    assert model.num_timesteps >= 112
    assert len(model.history["return"]) > 2


@pytest.mark.parametrize("former, present", MOVED.items())
def test_each_entry_leads_from_a_place_that_is_gone_to_one_that_exists(former, present):
    assert pkgutil.resolve_name(present)
    with pytest.raises((ImportError, AttributeError)):
        pkgutil.resolve_name(former)
