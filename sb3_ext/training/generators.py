"""The random streams of a run."""

import random

import numpy as np
import torch as th
from stable_baselines3.common.utils import set_random_seed

from sb3_ext.utils.stateful import Stateful
from sb3_ext.utils.type_aliases import State


class Generators(Stateful):
    """Private twins of the two streams that SB3's off-policy classes draw from, so that a seed gives SB3's run.

    ``sb3`` stands for the global one, for epsilon's coins and the batches. ``own`` stands for the action space's, and
    serves all new options. SB3's action noise, A2C and dropout draw from the global generators, which are saved too.
    """

    own: np.random.Generator
    sb3: np.random.RandomState

    def __init__(self) -> None:
        self.has_private = False
        # From a load, which leaves the global generators alone, until the next `learn`.
        self.saved_globals: State | None = None
        self._waiting_seed: tuple[int | None, bool] | None = None

    def seed(self, seed: int | None) -> None:
        """Without a seed they follow the global generator, as SB3's algorithms do."""
        entropy = np.random.randint(2**31, size=4) if seed is None else seed
        self.own, self.sb3, self.has_private = np.random.default_rng(entropy), np.random.RandomState(entropy), True

    def seed_next_run(self, seed: int | None, uses_cuda: bool) -> None:
        self._waiting_seed = seed, uses_cuda

    def forget_load(self) -> None:
        """A seed that the program gives after a load wins over the file."""
        self.saved_globals = self._waiting_seed = None

    def start_run(self, carries_on: bool, is_seeded: bool) -> None:
        """The first run after a load takes up the saved streams if it carries on. New unseeded runs differ."""
        saved, waiting = self.saved_globals, self._waiting_seed
        self.forget_load()
        if waiting is not None and waiting[0] is not None:
            set_random_seed(waiting[0], waiting[1])
        if saved is not None and carries_on:
            random.setstate(saved["python"])
            np.random.set_state(saved["numpy"])
            th.set_rng_state(th.from_numpy(saved["torch"]))
        elif waiting is not None and self.has_private and not is_seeded:
            self.seed(None)

    def get_state(self) -> State:
        current = {"python": random.getstate(), "numpy": np.random.get_state(), "torch": th.get_rng_state().numpy()}
        private = {"private": [self.own.bit_generator.state, self.sb3.get_state()]} if self.has_private else {}
        return {"global": self.saved_globals or current, **private}

    def set_state(self, state: State) -> None:
        self.saved_globals = state.get("global")
        if self.has_private and "private" in state:
            self.own.bit_generator.state, sb3_state = state["private"]
            self.sb3.set_state(sb3_state)
