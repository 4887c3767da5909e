"""Memory traces: a fixed summary of an episode's past, which is added to each observation (Eberhard et al. 2025).

Nothing here is learnt, so the replay buffer can store the traces, and training needs no sequences.

A *step* is the change in the observation, followed by the action that led to it. Discrete entries are one-hot. The
traces are the latest few steps, newest first, and then a running average of the steps for each of ``DECAYS``. The
average of the changes is a multiple of the observation's distance from its own running average, whatever its offset.

The filter's *state* is one row for each environment. ``predict`` hands it to the user as ``state``::

    | observation | latest steps  | running averages    | action then taken |
    | size        | steps * width | len(DECAYS) * width | width - size      |
"""

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from sb3_ext.envs import masking
from sb3_ext.envs.actions import Actions, BoxActions, action_vectors, actions_for, observation_vectors
from sb3_ext.envs.observations import count_rows
from sb3_ext.utils.jit import kernel
from sb3_ext.utils.type_aliases import Observations

# The key under which the traces are added to a Dict observation.
KEY = "memory"
# The running averages reach back about 3, 10 and 50 steps. Found by trial. Saved networks depend on these.
DECAYS = (0.7, 0.9, 0.98)
# The number of latest steps that `memory=True` keeps. Found by trial.
DEFAULT_STEPS = 3
# How to call `predict` on a model with memory, for error messages.
_USAGE = """\
    state, episode_start = None, True
    while ...:
        action, state = model.predict(observation, state=state, episode_start=episode_start)
        observation, reward, terminated, truncated, info = env.step(action)
        if episode_start := terminated or truncated:
            observation, info = env.reset()"""


@kernel
def _advance(earlier: np.ndarray, starts: np.ndarray, states: np.ndarray, size: int, steps: int) -> None:
    """Fill in the traces of ``states``, whose observations are already there, from the ``earlier`` states.

    The rows are filled in order, so a row of ``earlier`` may be a view of the row of ``states`` before it.
    """
    # An observation and an action together are as wide as one more step.
    width = states.shape[1] // (steps + len(DECAYS) + 1)
    action_size = width - size
    action_start = states.shape[1] - action_size
    averages_start = size + steps * width
    for row in range(len(states)):
        old = earlier[row]
        new = states[row]
        if starts[row]:  # A new episode has no past.
            new[size:action_start] = 0
            continue
        for entry in range(width):
            # The newest step: the change in the observation, and then the action that was taken.
            newest = new[entry] - old[entry] if entry < size else old[action_start + entry - size]
            new[size + entry] = newest
            # Each of the other latest steps moves back by one.
            for place in range(size + width + entry, averages_start, width):
                new[place] = old[place - width]
            for index, decay in enumerate(DECAYS):
                place = averages_start + index * width + entry
                new[place] = decay * old[place] + (1 - decay) * newest


class Filter:
    """Computes memory traces. It holds no state itself: the caller passes that in, in the layout shown above.

    :param observation_space: The environment's observation space.
    :param actions: The converter for the environment's actions.
    :param steps: The number of latest steps to keep.
    """

    def __init__(self, observation_space: spaces.Space, actions: Actions, steps: int):
        self.plain_space = observation_space
        self.actions = actions
        self.steps = steps

        # The part of the observation that the traces follow: all but an action mask.
        self.watched = observation_space
        parts = [observation_space]
        if isinstance(observation_space, spaces.Dict):
            if KEY in observation_space.spaces:
                raise ValueError(f"`memory` adds the key {KEY!r} to the observation, which has one already: rename it")
            watched_items = [(key, part) for key, part in observation_space.items() if key != masking.KEY]
            self.watched = spaces.Dict(watched_items)
            parts = [part for _, part in watched_items]
        if any(is_image_space(part) or len(part.shape or ()) > 2 for part in parts):
            raise ValueError("`memory` does not work with images or boards. Stack frames with SB3's `VecFrameStack`.")
        self.dtype = np.result_type(np.float32, *(part.dtype for part in parts if isinstance(part, spaces.Box)))

        action_size = self.actions.low.size if isinstance(self.actions, BoxActions) else self.actions.n
        self.size = sum(spaces.flatdim(part) for part in parts)  # The entries of a flattened observation.
        self.width = self.size + action_size  # The entries of a step.
        self.n_traces = (steps + len(DECAYS)) * self.width
        self.traces = slice(self.size, self.size + self.n_traces)  # Their columns in a state.

        # The observation space of the networks and the replay buffer.
        self.space: spaces.Space
        if isinstance(observation_space, spaces.Dict):
            self.space = spaces.Dict([*observation_space.items(), (KEY, self._unbounded_box(self.n_traces))])
        else:
            self.space = self._unbounded_box(self.size + self.n_traces)

    def _unbounded_box(self, size: int) -> spaces.Box:
        return spaces.Box(-np.inf, np.inf, (size,), self.dtype.type)

    def blank(self, n: int) -> np.ndarray:
        """Return ``n`` states of zeros."""
        return np.zeros((n, self.n_traces + self.width), self.dtype)

    def _states_without_past(self, observations: Observations) -> np.ndarray:
        states = self.blank(count_rows(observations))
        if self.size:
            states[:, : self.size] = observation_vectors(self.watched, observations)
        return states

    def advanced(self, earlier: np.ndarray, starts: np.ndarray, observations: Observations) -> np.ndarray:
        """Return the states at ``observations``, still without their actions.

        :param earlier: The states one step before, with their actions.
        :param starts: ``(n,)``, true where the observation is an episode's first.
        """
        states = self._states_without_past(observations)
        _advance(earlier, starts, states, self.size, self.steps)
        return states

    def with_actions(self, states: np.ndarray, stored: np.ndarray) -> np.ndarray:
        """Write actions, in the form that the replay buffer stores, into ``states``. Return that same array."""
        states[:, self.traces.stop :] = action_vectors(self.actions, stored)
        return states

    def along(self, observations: Observations, stored: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """Return the states for ``T`` consecutive steps, as ``T + 1`` rows: a blank one, and then one for each step.

        :param stored: The steps' actions, in the form that the replay buffer stores.
        :param starts: ``(T,)``, true at the first step of each episode.
        """
        unfilled = self.with_actions(self._states_without_past(observations), stored)
        states = np.vstack([self.blank(1), unfilled])
        _advance(states[:-1], starts, states[1:], self.size, self.steps)
        return states

    def inputs(self, observations: Observations, states: np.ndarray) -> Observations:
        """Join ``observations`` and the traces in their ``states`` into a batch in ``self.space``."""
        if isinstance(observations, dict):
            return {**observations, KEY: states[:, self.traces].copy()}
        return states[:, : self.traces.stop].copy()

    def plain(self, inputs: Observations) -> Observations:
        """Recover the environment's observations from a batch in ``self.space``."""
        if isinstance(inputs, dict):
            return {key: part for key, part in inputs.items() if key != KEY}
        space = self.plain_space
        values = inputs[:, : self.size]
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            values = actions_for(space).choose(values, None)  # The largest entry undoes the one-hot encoding.
        shape = space.shape or ()
        return values.reshape(-1, *shape).astype(space.dtype, copy=False)

    def checked(self, state: object, episode_start: object, n: int) -> tuple[np.ndarray, np.ndarray]:
        """Check what ``predict`` got for ``n`` observations. Return ``earlier`` and ``starts`` for ``advanced``."""
        if episode_start is None:
            raise ValueError(f"A model with `memory` needs `state` and `episode_start` at every step:\n{_USAGE}")
        starts = np.array(episode_start, bool).ravel()
        if len(starts) not in (1, n):
            raise ValueError(f"`episode_start` has {len(starts)} entries for {n} observations")
        blank = self.blank(n)
        if state is None:
            if not starts.all():
                raise ValueError(
                    f"In mid-episode, a model with `memory` needs the `state` that it last gave:\n{_USAGE}"
                )
            return blank, np.resize(starts, n)
        if not isinstance(state, tuple | list) or len(state) != 1 or np.shape(state[0]) != blank.shape:
            raise ValueError(f"`state` must be what `predict` last gave for these {n} observations:\n{_USAGE}")
        return np.ascontiguousarray(state[0], self.dtype), np.resize(starts, n)
