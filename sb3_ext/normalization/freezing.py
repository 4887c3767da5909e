"""Playing in an environment so that a model's statistics apply exactly once, and nothing learns or scales rewards."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from copy import deepcopy
from functools import partial

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_ext.normalization.gymnasium_wrappers import OBSERVATIONS, REWARDS, Wrappers
from sb3_ext.normalization.moments import moments, stacked
from sb3_ext.normalization.statistics import normalization_of
from sb3_ext.utils.patching import replaced
from sb3_ext.utils.type_aliases import Observations, State


@contextmanager
def frozen_statistics(
    model: object, env: VecEnv, is_controller: bool = False
) -> Iterator[Callable[[Observations], Observations] | None]:
    """Freeze the normalising wrappers in ``env`` for the length of the block, and give them the model's statistics.

    The statistics apply in the innermost such wrapper, because those outside it may clip or stack its results. A model
    that has none uses the wrappers' own, unless it scales its observations itself.

    :param is_controller: Whether ``model`` is a hand-written rule, which always sees raw observations.
    :return: What the caller must still apply to the environment's observations, if anything.
    """
    normalization = normalization_of(model)
    state = normalization.observation_state()
    still_to_apply = normalization.normalizer()
    with ExitStack() as stack:
        reward_wrappers = Wrappers(env, REWARDS)
        if reward_wrappers:
            stack.enter_context(reward_wrappers.switched_off())

        wrappers = Wrappers(env, OBSERVATIONS)
        if wrappers and is_controller:
            stack.enter_context(wrappers.switched_off())
        elif wrappers and state is not None:
            stack.enter_context(_holding(wrappers, state))
            limit = state["clip_obs"]  # Gymnasium's wrapper does not clip.
            still_to_apply = partial(np.clip, a_min=-limit, a_max=limit) if limit < np.inf else None
        elif wrappers:
            own = wrappers.read()
            is_used = np.min(own.count) >= 1  # A new wrapper can only be meant to find its statistics as it goes.
            stack.enter_context(wrappers.holding(own, is_frozen=is_used))

        vec_normalize = unwrap_vec_normalize(env)
        if vec_normalize is not None:
            stack.enter_context(replaced(vec_normalize, training=False, norm_reward=False))
            # A model whose own wrapper scaled only rewards takes no observation statistics from this one either.
            if is_controller or normalization.state() is not None or getattr(model, "auto_scale", False):
                stack.enter_context(replaced(vec_normalize, normalize_obs=still_to_apply or deepcopy))
                still_to_apply = None
        yield still_to_apply


def _holding(wrappers: Wrappers, state: State) -> AbstractContextManager[None]:
    """Make Gymnasium's wrappers standardise as the state of a ``VecNormalize`` says."""
    saved = state["obs_rms"]
    var = saved.var + state["epsilon"] - wrappers.epsilon  # The wrappers add an epsilon of their own.
    return wrappers.holding(stacked([moments(saved.mean, var, saved.count)]))
