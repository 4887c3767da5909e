"""Knowing when the callbacks will next do anything, so that training need not call them until then.

The usual callbacks act only now and then, and at the other steps they only count. A step at which one acts is a *turn*.
Between turns none of the user's code can run, so the trainer takes the same shortcuts as in a run without callbacks.
The counters are brought up to date afterwards. Any callback that is not known here has a turn at every step.
"""

import sys
from abc import abstractmethod

from stable_baselines3.common import callbacks as sb3_callbacks
from stable_baselines3.common.callbacks import BaseCallback

from sb3_ext.utils.user_code import is_built_in, is_overridden

# The number of idle steps for a callback that will never act again.
_FOREVER = sys.maxsize
# What training calls at each step and each rollout.
_CALLED_METHODS = (
    *("on_step", "_on_step", "update_locals", "update_child_locals"),
    *("on_rollout_start", "_on_rollout_start", "on_rollout_end", "_on_rollout_end"),
)
_SB3_OCCASIONAL_CALLBACKS = (
    sb3_callbacks.CallbackList,
    sb3_callbacks.CheckpointCallback,
    sb3_callbacks.EvalCallback,
    sb3_callbacks.EveryNTimesteps,
    sb3_callbacks.LogEveryNTimesteps,
    sb3_callbacks.ProgressBarCallback,
)


class OccasionalCallback(BaseCallback):
    """The base of the built-in callbacks that know their next turn."""

    @abstractmethod
    def _next_turn(self) -> int:
        """Return the ``num_timesteps`` below which ``_on_step`` does nothing."""


def is_no_callback(callback: BaseCallback) -> bool:
    """Whether this is what SB3 puts in the place of ``callback=None``."""
    return type(callback) is sb3_callbacks.ConvertCallback and callback.callback is None


def _called_at_each_step(callback: BaseCallback) -> list[BaseCallback]:
    """List a callback and those in its lists. The child of an ``EventCallback`` is called only at its parent's turn."""
    found = [callback]
    if isinstance(callback, sb3_callbacks.CallbackList):
        for child in callback.callbacks:
            found += _called_at_each_step(child)
    return found


def _is_occasional(callback: BaseCallback) -> bool:
    """Whether a callback is known to act only at its turns. Nothing is known of a subclass or a replaced method."""
    cls = type(callback)
    if is_overridden(callback, *_CALLED_METHODS):
        return False
    if cls is sb3_callbacks.ConvertCallback:
        return is_no_callback(callback)
    return cls in _SB3_OCCASIONAL_CALLBACKS or (is_built_in(cls) and issubclass(cls, OccasionalCallback))


def _calls_before_multiple(n_calls: int, frequency: int) -> int:
    """Count the calls that come before the one which makes ``n_calls`` a multiple of ``frequency``."""
    if frequency < 1 or frequency % 1:  # Leave such a value to the callback itself.
        return 0
    return int((-n_calls - 1) % frequency)


def _idle_steps_of(callback: BaseCallback, num_timesteps: int, n_envs: int) -> int:
    """Count the coming vector steps at which an occasional callback is certain to do nothing but count."""
    if isinstance(callback, sb3_callbacks.EvalCallback):
        return _calls_before_multiple(callback.n_calls, callback.eval_freq) if callback.eval_freq > 0 else _FOREVER
    if isinstance(callback, sb3_callbacks.CheckpointCallback):
        return _calls_before_multiple(callback.n_calls, callback.save_freq)
    if isinstance(callback, sb3_callbacks.EveryNTimesteps):
        next_turn = callback.last_time_trigger + callback.n_steps
    elif isinstance(callback, OccasionalCallback):
        next_turn = callback._next_turn()
    else:
        return _FOREVER
    return int(max(min(next_turn, _FOREVER) - num_timesteps - 1, 0) // n_envs)


class CallbackTurns:
    """The turns of a run's callback, and of all the callbacks that it lists."""

    def __init__(self, callback: BaseCallback):
        self._callback = callback
        self._occasional = [each for each in _called_at_each_step(callback) if _is_occasional(each)]

    def are_known(self) -> bool:
        """Whether all the callbacks are occasional. At a turn, the user's code may add one that is not."""
        return _called_at_each_step(self._callback) == self._occasional

    def idle_steps(self, num_timesteps: int, n_envs: int) -> int:
        """Count the coming vector steps that need no call of the callbacks."""
        if not self.are_known():
            return 0
        if len(set(map(id, self._occasional))) < len(self._occasional):  # One is listed twice, and counts double.
            return 0
        return min(_idle_steps_of(callback, num_timesteps, n_envs) for callback in self._occasional)

    def count(self, n_steps: int, num_timesteps: int, n_envs: int) -> None:
        """Leave the callbacks as if they had been called at each of the latest ``n_steps`` vector steps."""
        for callback in self._occasional:
            callback.n_calls += n_steps
            callback.num_timesteps = num_timesteps
            if isinstance(callback, sb3_callbacks.ProgressBarCallback):
                callback.pbar.update(n_steps * n_envs)
