"""The clock of a run: rounds of a rollout and an update, with SB3's callbacks in SB3's order, and Ctrl-C."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback
from stable_baselines3.common.type_aliases import RolloutReturn, TrainFreq, TrainFrequencyUnit

from sb3_ext.training.interrupts import DeferredInterrupt
from sb3_ext.training.state import Stateful

# A step as callbacks see it in their `locals`, under SB3's names. It has `dones` at least.
Locals = dict[str, Any]


class Driver(Stateful):
    """It can stop after any step and carry on from there, wherever the steps come from."""

    state_names = ("steps", "episodes", "gaps")

    def __init__(self) -> None:
        self.steps = self.episodes = self.gaps = 0  # Of the open rollout. A gap is a step that one environment sat out.
        self.interrupt = DeferredInterrupt()
        self.is_running = False
        # While this is false, nothing can change the model or its environment unasked, so nothing checks them.
        self.user_code_may_run = True
        self._unstored: tuple[Callable[[Locals], None], Locals] | None = None

    @contextmanager
    def running(self, has_user_code: bool) -> Iterator[None]:
        self.is_running, self.user_code_may_run = True, has_user_code
        try:
            with self.interrupt:
                yield
        finally:
            self.is_running, self.user_code_may_run = False, True

    def rounds(self, has_steps_left: Callable[[], bool]) -> Iterator[int]:
        """Counts from 1, until no steps are left and the last rollout is whole."""
        for iteration in count(1):
            if not (self.steps or has_steps_left()):
                return
            yield iteration

    def rollout(
        self,
        callback: BaseCallback,
        length: TrainFreq,
        n_envs: int,
        take_step: Callable[[], Locals | None],
        store_step: Callable[[Locals], None],
        finish: Callable[[], None] | None = None,
    ) -> RolloutReturn:
        """Take steps until the open rollout has this length, a callback stops it, or ``take_step`` gives None."""
        callback.on_rollout_start()
        is_idle = type(callback) is ConvertCallback and callback.callback is None  # SB3's stand-in for none.
        in_steps = length.unit is TrainFrequencyUnit.STEP
        while (self.steps if in_steps else self.episodes) < length.frequency:
            self.interrupt.check()
            step, goes_on = take_step(), False
            if step is not None:
                self.steps += 1
                self._unstored = store_step, step  # Callbacks come first, as in SB3, so that they can change it.
                try:
                    if not is_idle:
                        callback.update_locals(step)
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
            self.episodes += len(step["dones"].nonzero()[0])
            store_step(step)

    def drop_rollout(self) -> None:
        self.steps = self.episodes = self.gaps = 0
