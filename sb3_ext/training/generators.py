"""A model's random generators: seeding them, saving them, and taking them up again after a load."""

import random

import numpy as np
import torch as th
from stable_baselines3.common.utils import set_random_seed

from sb3_ext.utils.stateful import Stateful
from sb3_ext.utils.type_aliases import State


class Generators(Stateful):
    """Two private generators that mirror those of SB3's off-policy classes, so that a seed gives SB3's run.

    ``sb3`` mirrors NumPy's global generator: it decides when epsilon-greedy explores, and samples batches. ``own``
    mirrors the action space's generator: it draws random actions, and serves every option that SB3 lacks.

    SB3's action noise, A2C and dropout draw from the global generators, so those are saved too. What a file says about
    them takes effect only when the next run starts.
    """

    own: np.random.Generator
    sb3: np.random.RandomState

    def __init__(self) -> None:
        self.has_private = False  # Whether `own` and `sb3` exist.
        # These two wait from a load until the next run: the states of the global generators, and the arguments for
        # SB3's `set_random_seed`.
        self._saved_globals: State | None = None
        self._pending_seed: tuple[int | None, bool] | None = None

    def seed(self, seed: int | None) -> None:
        """Create the private generators. With ``None``, seed them from the global one, which SB3 would draw from."""
        entropy = np.random.randint(2**31, size=4) if seed is None else seed
        self.own = np.random.default_rng(entropy)
        self.sb3 = np.random.RandomState(entropy)
        self.has_private = True

    def seed_next_run(self, seed: int | None, uses_cuda: bool) -> None:
        """Note that the model was just loaded, and with which seed its next run is to seed the global generators."""
        self._pending_seed = (seed, uses_cuda)

    def forget_load(self) -> None:
        """Drop what a load left for the next run, so that a seed which the program gives later wins over the file."""
        self._saved_globals = None
        self._pending_seed = None

    def start_run(self, continues_run: bool, is_seeded: bool) -> None:
        """Set the generators for the first run after a load. Before any other run, do nothing.

        :param continues_run: Whether the run continues the saved one, and so takes up its global generators.
        :param is_seeded: Whether the model has a seed.
        """
        saved_globals = self._saved_globals
        pending_seed = self._pending_seed
        self.forget_load()
        if pending_seed is not None:
            seed, uses_cuda = pending_seed
            if seed is not None:
                set_random_seed(seed, uses_cuda)
        if saved_globals is not None and continues_run:
            random.setstate(saved_globals["python"])
            np.random.set_state(saved_globals["numpy"])
            th.set_rng_state(th.from_numpy(saved_globals["torch"]))
        elif pending_seed is not None and self.has_private and not is_seeded:
            self.seed(None)  # New unseeded runs from one file must differ from each other.

    def get_state(self) -> State:
        """Return the generators' states. A model that has not run since its load passes on the file's global ones."""
        current = {"python": random.getstate(), "numpy": np.random.get_state(), "torch": th.get_rng_state().numpy()}
        state: State = {"global": self._saved_globals or current}
        if self.has_private:
            state["private"] = [self.own.bit_generator.state, self.sb3.get_state()]
        return state

    def set_state(self, state: State) -> None:
        """Restore the private generators, and keep the global ones' states for ``start_run``."""
        self._saved_globals = state.get("global")
        if self.has_private and "private" in state:
            own_state, sb3_state = state["private"]
            self.own.bit_generator.state = own_state
            self.sb3.set_state(sb3_state)
