"""What ``learn`` does for the callbacks that evaluate."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback, EvalCallback

from sb3_ext.envs.vec_envs import borrowed
from sb3_ext.evaluation.playing import Player, with_fixed_statistics
from sb3_ext.normalization.statistics import normalization_of
from sb3_ext.utils.callback_tree import callbacks_in
from sb3_ext.utils.patching import replaced


@contextmanager
def in_evaluations(model: object, callback: BaseCallback) -> Iterator[None]:
    """In here each of SB3's ``EvalCallback`` plays the model as it is trained, on the callback's own environment."""
    with ExitStack() as stack:
        if (
            getattr(model, "use_masking", False)
            or getattr(model, "memory", False)
            or normalization_of(model).state() is not None
        ):
            for each in callbacks_in(callback):
                if isinstance(each, EvalCallback):
                    stack.enter_context(borrowed(each.eval_env))
                    step = partial(_step, model, each, each._on_step)
                    stack.enter_context(replaced(each, model=Player(model, each.eval_env), _on_step=step))
        yield


@contextmanager
def telling_of_failure(callback: BaseCallback) -> Iterator[None]:
    """SB3 has no hook for a run that Ctrl-C or an error ends. Here it is ``on_training_failure``."""
    try:
        yield
    except BaseException:
        for each in callbacks_in(callback):
            getattr(each, "on_training_failure", lambda: None)()
        raise


def _step(model: Any, callback: Any, on_step: Callable[[], bool]) -> bool:
    if callback.eval_freq <= 0 or callback.n_calls % callback.eval_freq:
        return on_step()
    # SB3 passes on the statistics of VecNormalize itself.
    env, is_ours = callback.eval_env, normalization_of(model).gymnasium_state() is not None
    with with_fixed_statistics(model, env) if is_ours else nullcontext(Player(model, env)) as callback.model:
        return on_step()
