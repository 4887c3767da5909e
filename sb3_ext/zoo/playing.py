"""The environment that ``enjoy`` and ``record_video`` build."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import rl_zoo3
from rl_zoo3.utils import create_test_env, get_model_path
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack

from sb3_ext.saving import normalization
from sb3_ext.zoo import _IDS, runs


@contextmanager
def own_statistics() -> Iterator[None]:
    """Scripts started in here play our models with the ``VecNormalize`` statistics saved in them.

    The zoo keeps one file of statistics for a run, which fits only the model saved last. A killed run may have none.
    """
    state = None

    def find_model(exp_id: int, folder: str, algo: str, *more: Any) -> tuple[str, str, str]:
        nonlocal state
        found = get_model_path(exp_id, folder, algo, *more)
        state = runs.normalization_of(found[1]) if algo in _IDS else None
        return found

    def create_env(env_id: str, *, hyperparams: dict[str, Any], **options: Any) -> VecEnv:
        if state is None:
            return create_test_env(env_id, hyperparams=hyperparams, **options)
        env = create_test_env(env_id, hyperparams={**hyperparams, "normalize": False, "frame_stack": 0}, **options)
        env = normalization.attach(env, state, resets=True)
        return VecFrameStack(env, hyperparams["frame_stack"]) if hyperparams.get("frame_stack") else env

    with (
        patch.multiple(rl_zoo3.utils, get_model_path=find_model, create_test_env=create_env),
        patch.object(rl_zoo3, "create_test_env", create_env),
    ):
        yield
