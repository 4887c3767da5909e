"""The clock of a run: rounds of a rollout and an update, with SB3's callbacks in SB3's order, and Ctrl-C."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import RolloutReturn, TrainFreq
from stable_baselines3.common.utils import should_collect_more_steps

from sb3_ext.training.interrupts import DeferredInterrupt
from sb3_ext.training.state import Stateful

# A step as callbacks see it in their `locals`, under SB3's names. It has `dones` at least.
Locals = dict[str, Any]


class Driver(Stateful):
    """It can stop after any step and carry on from there, wherever the steps come from."""

    state_names = ("steps", "episodes", "gaps", "refill_until")

    def __init__(self) -> None:
        self.steps = self.episodes = self.gaps = 0  # Of the open rollout. A gap is a step that one environment sat out.
        self.refill_until = 0  # After a restart without the buffer, updates wait until this step.
        self.interrupt = DeferredInterrupt()
        self.is_running = False
        # While this is false, nothing can change the model or its environment unasked, so nothing checks them.
        self.user_code_may_run = True
        self._unstored: tuple[Callable[[Locals], None], Locals] | None = None

    def get_state(self) -> dict[str, Any]:
        return {name: value for name, value in super().get_state().items() if value or name != "gaps"}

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
        while should_collect_more_steps(length, self.steps, self.episodes):
            self.interrupt.check()
            step, goes_on = take_step(), False
            if step is not None:
                self.steps += 1
                self._unstored = store_step, step  # Callbacks come first, as in SB3, so that they can change it.
                try:
                    callback.update_locals(step)
                    goes_on = callback.on_step()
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
            self.episodes += int(np.count_nonzero(step["dones"]))
            store_step(step)

    def drop_rollout(self) -> None:
        self.steps = self.episodes = self.gaps = 0
