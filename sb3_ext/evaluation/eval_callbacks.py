"""What ``learn`` does for callbacks that evaluate the model.

SB3's ``EvalCallback`` calls ``predict`` with no action masks, and knows only the statistics of ``VecNormalize``. So
during a run, it is given a ``Player`` in place of the model. ``KeepBest`` needs to hear of a run that fails.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback, EvalCallback

from sb3_ext.envs.action_structure import STRUCTURED_SPACES
from sb3_ext.envs.vec_envs import borrowed
from sb3_ext.evaluation.playing import Player, with_fixed_statistics
from sb3_ext.normalization.statistics import normalization_of
from sb3_ext.utils.callback_tree import callbacks_in
from sb3_ext.utils.patching import replaced


@contextmanager
def evaluating_as_trained(model: object, callback: BaseCallback) -> Iterator[None]:
    """Make each ``EvalCallback`` inside ``callback`` play the model with its masks, memory and normalisation."""
    needs_player = (
        getattr(model, "use_masking", False)
        or getattr(model, "memory", False)
        or normalization_of(model).state() is not None
        or isinstance(getattr(model, "action_space", None), STRUCTURED_SPACES)  # SB3's environments cannot take those.
    )
    with ExitStack() as stack:
        if needs_player:
            for inner in callbacks_in(callback):
                if isinstance(inner, EvalCallback):
                    stack.enter_context(borrowed(inner.eval_env))
                    on_step = partial(_on_step_with_player, model, inner, inner._on_step)
                    stack.enter_context(replaced(inner, model=Player(model, inner.eval_env), _on_step=on_step))
        yield


@contextmanager
def reporting_failure_to(callback: BaseCallback) -> Iterator[None]:
    """On Ctrl-C or an error, call ``on_training_failure`` of each callback that has it. SB3 has no such hook."""
    try:
        yield
    except BaseException:
        for inner in callbacks_in(callback):
            if hasattr(inner, "on_training_failure"):
                inner.on_training_failure()
        raise


def _on_step_with_player(model: object, callback: Any, on_step: Callable[[], bool]) -> bool:
    """Call an ``EvalCallback``'s own ``_on_step``, with a new ``Player`` as its model if it is about to evaluate."""
    if callback.eval_freq <= 0 or callback.n_calls % callback.eval_freq != 0:
        return on_step()
    if normalization_of(model).gymnasium_state() is None:  # SB3 copies the statistics of `VecNormalize` by itself.
        callback.model = Player(model, callback.eval_env)
        return on_step()
    with with_fixed_statistics(model, callback.eval_env) as player:
        callback.model = player
        return on_step()
