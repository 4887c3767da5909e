"""The rewards of each step in double precision, for environments that keep no record of their own."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecMonitor
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_ext.envs.any_env import vec_layers
from sb3_ext.envs.gymnasium_vector import FromVectorEnv
from sb3_ext.utils.patching import replaced


@contextmanager
def exact_rewards(env: VecEnv) -> Iterator[Callable[[np.ndarray], np.ndarray]]:
    """Give a function from the rewards that ``env`` has just returned to those that count for the return.

    If there is a ``VecMonitor``, the rewards count as they pass it. SB3's vector environments round rewards to float32,
    so the innermost one's are kept in float64, and are used wherever no wrapper has changed them.
    """
    layers = list(vec_layers(env))
    core = layers[-1]
    if isinstance(core, FromVectorEnv):
        yield lambda _: core.scored_rewards
        return
    monitor = next((layer for layer in layers if isinstance(layer, VecMonitor)), None)
    latest: dict[str, np.ndarray] = {}  # The rewards that "core" and "monitor" gave in the latest step.

    def step_and_keep(name: str, step_wait: Callable[[], VecEnvStepReturn]) -> VecEnvStepReturn:
        step = step_wait()
        _, rewards, _, _ = step
        latest[name] = np.array(rewards)
        return step

    def counted(returned: np.ndarray) -> np.ndarray:
        rewards = latest.get("monitor", np.asarray(returned))
        unrounded = latest.get("core", rewards)
        if rewards.dtype != np.float32 or rewards.shape != unrounded.shape:
            return rewards
        with np.errstate(over="ignore"):
            is_unchanged = unrounded.astype(np.float32) == rewards
        return np.where(is_unchanged, unrounded, rewards)

    with ExitStack() as stack:
        if isinstance(core, DummyVecEnv):
            stack.enter_context(replaced(core, buf_rews=core.buf_rews.astype(np.float64)))
        for name, layer in {"core": core, "monitor": monitor}.items():
            if layer is not None:
                stack.enter_context(replaced(layer, step_wait=partial(step_and_keep, name, layer.step_wait)))
        yield counted
