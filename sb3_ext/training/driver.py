"""The loop over the steps of one rollout, with SB3's callbacks in SB3's order, and Ctrl-C between steps."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import RolloutReturn, TrainFreq, TrainFrequencyUnit

from sb3_ext.training.callback_turns import CallbackTurns, is_no_callback
from sb3_ext.utils.interrupts import DeferredInterrupt
from sb3_ext.utils.stateful import Stateful

TakenStep = TypeVar("TakenStep")  # Whatever the caller needs in order to store a step.


class Driver(Stateful):
    """Runs rollouts, and counts how far the open one has got, so that a run can stop after any step and resume.

    The caller says how to take and store a step. So the same loop serves environments, Ray's workers and logs.
    """

    state_names = ("steps", "episodes", "autoreset_steps")

    def __init__(self) -> None:
        # Counts for the open rollout. `steps` counts vector steps; the other two are summed over the environments.
        self.steps = 0
        self.episodes = 0
        self.autoreset_steps = 0
        self.earlier_steps = 0  # The vector steps of all earlier rollouts.
        self.interrupt = DeferredInterrupt()
        self.is_running = False
        # False in a run without callbacks or hooks of the user's, and between the callbacks' turns. Nothing can then
        # change the model or its environment between steps, so the checks for that are skipped.
        self.user_code_may_run = True
        # False in a run where the user has overridden none of SB3's hooks, so that a step may go around them.
        self.calls_hooks = True
        # The turns of the run's callbacks, if no other code of the user's can run and all their turns are known.
        self.turns: CallbackTurns | None = None
        # While callbacks look at a step: the function that will store it, and the step.
        self._pending: tuple[Callable[[Any], None], object] | None = None

    @contextmanager
    def running(self, user_code_may_run: bool, calls_hooks: bool) -> Iterator[None]:
        """Enclose a run: set the flags of the same names, and defer Ctrl-C until ``interrupt.check`` is called."""
        self.is_running = True
        self.user_code_may_run = user_code_may_run
        self.calls_hooks = calls_hooks
        try:
            with self.interrupt:
                yield
        finally:
            self.is_running = False
            self.user_code_may_run = True
            self.calls_hooks = True
            self.turns = None

    def follow_turns_of(self, callback: BaseCallback) -> None:
        """Let this run leave out the calls of ``callback`` between its turns, if those are known."""
        turns = CallbackTurns(callback)
        self.turns = turns if turns.are_known() else None

    def rollout(
        self,
        callback: BaseCallback,
        length: TrainFreq,
        n_envs: int,
        take_step: Callable[[], TakenStep | None],
        as_locals: Callable[[TakenStep], dict[str, object]],
        store_step: Callable[[TakenStep], None],
        finish: Callable[[], None] | None = None,
        take_idle_steps: Callable[[int], None] | None = None,
    ) -> RolloutReturn:
        """Take steps until the open rollout is complete. If it is stopped early, the next call continues it.

        :param callback: Sees each step before it is stored, and may stop the run.
        :param length: The length of a complete rollout, in vector steps or in episodes.
        :param n_envs: The number of transitions in a vector step.
        :param take_step: Takes one step, or returns None to stop the run.
        :param as_locals: Gives a step's values under SB3's names, for ``callback.locals``.
        :param store_step: Stores a step, and adds any episodes that it ended to ``self.episodes``.
        :param finish: Is called when the rollout is complete, before ``callback.on_rollout_end``.
        :param take_idle_steps: Takes and stores any steps before the callbacks' next turn, up to the given number.
        """
        callback.on_rollout_start()
        has_no_callback = is_no_callback(callback)
        counts_steps = length.unit is TrainFrequencyUnit.STEP
        while (self.steps if counts_steps else self.episodes) < length.frequency:
            if self.interrupt.is_requested:
                self.interrupt.check()
            if take_idle_steps is not None and counts_steps and self.turns is not None:
                take_idle_steps(length.frequency - self.steps - 1)  # The last step fills the callbacks' `locals`.
            step = take_step()
            continue_training = step is not None
            if step is not None:
                self.steps += 1
                # Callbacks come before storing, as in SB3, so that they can change the step.
                self._pending = (store_step, step)
                try:
                    if not has_no_callback:
                        callback.update_locals(as_locals(step))
                        continue_training = callback.on_step()
                finally:
                    self.finish_step()
            if not continue_training:
                n_transitions = self.steps * n_envs - self.autoreset_steps
                return RolloutReturn(n_transitions, self.episodes, False)

        if finish is not None:
            finish()
        callback.on_rollout_end()
        n_transitions = self.steps * n_envs - self.autoreset_steps
        result = RolloutReturn(n_transitions, self.episodes, True)
        self.drop_rollout()
        return result

    def finish_step(self) -> None:
        """Store the step that callbacks are looking at, if any. Saving does this, so a checkpoint never lacks it."""
        if self._pending is not None:
            store_step, step = self._pending
            self._pending = None
            store_step(step)

    def drop_rollout(self) -> None:
        """Forget the open rollout, so that the next step begins a new one."""
        self.earlier_steps += self.steps
        self.steps = 0
        self.episodes = 0
        self.autoreset_steps = 0
