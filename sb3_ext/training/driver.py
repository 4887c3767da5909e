"""The open rollout, with SB3's callbacks in SB3's order, and Ctrl-C."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback
from stable_baselines3.common.type_aliases import RolloutReturn, TrainFreq, TrainFrequencyUnit

from sb3_ext.utils.interrupts import DeferredInterrupt
from sb3_ext.utils.stateful import Stateful

Taken = TypeVar("Taken")  # A step that is still to be stored.


class Driver(Stateful):
    """It can stop after any step and carry on from there, wherever the steps come from."""

    state_names = ("steps", "episodes", "gaps")

    def __init__(self) -> None:
        self.steps = self.episodes = self.gaps = 0  # Of the open rollout. A gap is a step that one environment sat out.
        self.interrupt = DeferredInterrupt()
        self.is_running = False
        # While this is false, nothing can change the model or its environment unasked, so nothing checks them.
        self.user_code_may_run = True
        self.calls_hooks = True  # While this is false, none is the user's, so a step may go around them.
        self._unstored: tuple[Callable[[Any], None], object] | None = None

    @contextmanager
    def running(self, user_code_may_run: bool, calls_hooks: bool) -> Iterator[None]:
        self.is_running, self.user_code_may_run, self.calls_hooks = True, user_code_may_run, calls_hooks
        try:
            with self.interrupt:
                yield
        finally:
            self.is_running, self.user_code_may_run, self.calls_hooks = False, True, True

    def rollout(
        self,
        callback: BaseCallback,
        length: TrainFreq,
        n_envs: int,
        take_step: Callable[[], Taken | None],
        as_locals: Callable[[Taken], dict[str, object]],
        store_step: Callable[[Taken], None],
        finish: Callable[[], None] | None = None,
    ) -> RolloutReturn:
        """Take steps until the open rollout has this length, a callback stops it, or ``take_step`` gives None.

        :param as_locals: A step as callbacks see it, under SB3's names. It is not called if there is no callback.
        """
        callback.on_rollout_start()
        is_idle = type(callback) is ConvertCallback and callback.callback is None  # SB3's stand-in for none.
        in_steps = length.unit is TrainFrequencyUnit.STEP
        while (self.steps if in_steps else self.episodes) < length.frequency:
            if self.interrupt.is_requested:
                self.interrupt.check()
            step, goes_on = take_step(), False
            if step is not None:
                self.steps += 1
                self._unstored = store_step, step  # Callbacks come first, as in SB3, so that they can change it.
                try:
                    if not is_idle:
                        callback.update_locals(as_locals(step))
                    goes_on = is_idle or callback.on_step()
                finally:
                    self.finish_step()
            if not goes_on:
                return RolloutReturn(self.steps * n_envs - self.gaps, self.episodes, False)
        if finish is not None:
            finish()
        callback.on_rollout_end()
        result = RolloutReturn(self.steps * n_envs - self.gaps, self.episodes, True)
        self.drop_rollout()
        return result

    def finish_step(self) -> None:
        """Store the step that callbacks are looking at, if any. Saving does this, so a checkpoint never lacks it."""
        if self._unstored is not None:
            (store_step, step), self._unstored = self._unstored, None
            store_step(step)

    def drop_rollout(self) -> None:
        self.steps = self.episodes = self.gaps = 0
