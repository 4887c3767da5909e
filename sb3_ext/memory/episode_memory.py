"""``memory`` in training: the filter's state for each environment, and transitions with their traces."""

import numpy as np
from gymnasium import Space

from sb3_ext.envs.observations import count
from sb3_ext.memory.traces import DEFAULT_STEPS, Filter
from sb3_ext.replay.batch import Transition
from sb3_ext.utils.stateful import Stateful
from sb3_ext.utils.type_aliases import Observations, State


class Memory(Stateful):
    """Without a ``filter``, it leaves everything as it is."""

    state_names = ("states", "starts")

    def __init__(self) -> None:
        self.filter: Filter | None = None
        self.states, self.starts = np.zeros((0, 0)), np.ones(0, bool)  # As `predict` would get them next.

    def get_state(self) -> State:
        return {} if self.filter is None else super().get_state()

    def set_up(self, setting: int, observation_space: Space, action_space: Space) -> None:
        steps = DEFAULT_STEPS if setting is True else setting
        self.filter = Filter(observation_space, action_space, steps) if steps else None

    def restart(self) -> None:
        self.states = np.zeros((0, 0))

    def position(self, n_envs: int) -> tuple[np.ndarray, np.ndarray]:
        assert self.filter is not None
        if not len(self.states):
            self.states, self.starts = self.filter.blank(n_envs), np.ones(n_envs, bool)
        return self.filter.checked([self.states], self.starts, n_envs)

    def inputs(self, observations: Observations) -> Observations:
        """The current observations as the networks take them."""
        if self.filter is None:
            return observations
        return self.filter.inputs(observations, self.filter.advanced(*self.position(count(observations)), observations))

    def plain(self, inputs: Observations) -> Observations:
        return inputs if self.filter is None else self.filter.plain(inputs)

    def take_in(self, step: Transition, gaps: np.ndarray | None) -> Transition:
        """Move on by a step, and return that with its traces."""
        own, (before, after, actions, _, dones, _) = self.filter, step
        assert own is not None
        self.states = own.with_actions(own.advanced(*self.position(len(dones)), before), actions)
        self.starts = np.array(dones if gaps is None else dones | gaps, bool)
        following = own.advanced(self.states, np.zeros(len(dones), bool), after)
        return Transition(own.inputs(before, self.states), own.inputs(after, following), *step[2:])
