"""``memory``: a fixed filter over an episode's past, after memory traces (Eberhard et al. 2025)."""

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from sb3_ext.envs import masking
from sb3_ext.envs.actions import BoxActions, actions_for, encoded, flat
from sb3_ext.envs.observations import count
from sb3_ext.utils.jit import kernel
from sb3_ext.utils.type_aliases import Observations

KEY, DECAYS, DEFAULT_STEPS = "memory", (0.7, 0.9, 0.98), 3
LOOP = """\
    state, episode_start = None, True
    while ...:
        action, state = model.predict(observation, state=state, episode_start=episode_start)
        observation, reward, terminated, truncated, info = env.step(action)
        if episode_start := terminated or truncated:
            observation, info = env.reset()"""


@kernel
def _advance(earlier: np.ndarray, starts: np.ndarray, states: np.ndarray, size: int, steps: int) -> None:
    """Fill in the traces of ``states``, row by row, so that a row of ``earlier`` may be one that was just filled."""
    width = states.shape[1] // (steps + len(DECAYS) + 1)
    for row in range(len(states)):
        old, new = earlier[row], states[row]
        if starts[row]:
            new[size : size - width] = 0
            continue
        for j in range(width):
            latest = new[j] - old[j] if j < size else old[j - width]
            new[size + j] = latest
            for place in range(size + width + j, size + steps * width, width):
                new[place] = old[place - width]
            for index, decay in enumerate(DECAYS):
                place = size + (steps + index) * width + j
                new[place] = decay * old[place] + (1 - decay) * latest


class Filter:
    """A step is the change in the observation, and the action that led to it. Discrete entries are one-hot.

    The traces are the latest ``steps`` of them, newest first, and a running average at each of ``DECAYS``. That of the
    changes is a multiple of the observation's distance from its own running average, whatever its offset.

    A state is a row for each environment: the observation, the traces, and the action that was then taken.
    """

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space, steps: int):
        self.plain_space, self.actions, self.steps = observation_space, actions_for(action_space), steps
        self.watched = watched = observation_space
        if isinstance(watched, spaces.Dict):
            if KEY in watched.spaces:
                raise ValueError(f"`memory` adds the key {KEY!r} to the observation, which has one already: rename it")
            self.watched = spaces.Dict([pair for pair in watched.items() if pair[0] != masking.KEY])
        parts = list(self.watched.values()) if isinstance(self.watched, spaces.Dict) else [watched]
        if any(is_image_space(part) or len(part.shape or ()) > 2 for part in parts):
            raise ValueError("`memory` does not work with images or boards. Stack frames with SB3's `VecFrameStack`.")
        self.dtype = np.result_type(np.float32, *(part.dtype for part in parts if isinstance(part, spaces.Box)))
        self.size = sum(map(spaces.flatdim, parts))
        self.width = self.size + (self.actions.low.size if isinstance(self.actions, BoxActions) else self.actions.n)
        self.n_traces = (steps + len(DECAYS)) * self.width
        self.traces = slice(self.size, self.size + self.n_traces)
        # What the networks and the buffer get.
        self.space: spaces.Space = self._box(self.traces.stop)
        if isinstance(observation_space, spaces.Dict):
            self.space = spaces.Dict([*observation_space.items(), (KEY, self._box(self.n_traces))])

    def _box(self, size: int) -> spaces.Box:
        return spaces.Box(-np.inf, np.inf, (size,), self.dtype.type)

    def blank(self, n: int) -> np.ndarray:
        return np.zeros((n, self.n_traces + self.width), self.dtype)

    def _seeing(self, observations: Observations) -> np.ndarray:
        states = self.blank(count(observations))
        if self.size:
            states[:, : self.size] = flat(self.watched, observations)
        return states

    def advanced(self, earlier: np.ndarray, starts: np.ndarray, observations: Observations) -> np.ndarray:
        """The states at these observations, still without an action."""
        _advance(earlier, starts, states := self._seeing(observations), self.size, self.steps)
        return states

    def with_actions(self, states: np.ndarray, stored: np.ndarray) -> np.ndarray:
        states[:, self.traces.stop :] = encoded(self.actions, stored)
        return states

    def along(self, observations: Observations, stored: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """For consecutive steps: the state before the first, and after each."""
        states = np.vstack([self.blank(1), self.with_actions(self._seeing(observations), stored)])
        _advance(states[:-1], starts, states[1:], self.size, self.steps)
        return states

    def inputs(self, observations: Observations, states: np.ndarray) -> Observations:
        """In ``space``."""
        if isinstance(observations, dict):
            return {**observations, KEY: states[:, self.traces].copy()}
        return states[:, : self.traces.stop].copy()

    def plain(self, inputs: Observations) -> Observations:
        """The inverse."""
        if isinstance(inputs, dict):
            return {key: part for key, part in inputs.items() if key != KEY}
        space, values = self.plain_space, inputs[:, : self.size]
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            values = actions_for(space).choose(values, None)
        return values.reshape(-1, *space.shape or ()).astype(space.dtype, copy=False)

    def checked(self, state: object, episode_start: object, n: int) -> tuple[np.ndarray, np.ndarray]:
        """What ``predict`` was given for ``n`` observations, as ``advanced`` takes it."""
        if episode_start is None:
            raise ValueError(f"A model with `memory` needs `state` and `episode_start` at every step:\n{LOOP}")
        starts, blank = np.array(episode_start, bool).ravel(), self.blank(n)
        if len(starts) not in (1, n):
            raise ValueError(f"`episode_start` has {len(starts)} entries for {n} observations")
        if state is None and not starts.all():
            raise ValueError(f"In mid-episode, a model with `memory` needs the `state` that it last gave:\n{LOOP}")
        if state is not None and (not isinstance(state, tuple | list) or [*map(np.shape, state)] != [blank.shape]):
            raise ValueError(f"`state` must be what `predict` last gave for these {n} observations:\n{LOOP}")
        return blank if state is None else np.ascontiguousarray(state[0], self.dtype), np.resize(starts, n)
