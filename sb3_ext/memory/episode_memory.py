"""The ``memory`` option in training: keeping each environment's memory traces, and adding them to its transitions."""

import numpy as np
from gymnasium import Space

from sb3_ext.envs.actions import Actions
from sb3_ext.envs.observations import count_rows, map_observations, select_rows
from sb3_ext.memory.traces import DEFAULT_STEPS, Filter
from sb3_ext.replay.batch import Transition
from sb3_ext.utils.stateful import Stateful
from sb3_ext.utils.type_aliases import Observations, State


class Memory(Stateful):
    """Holds the filter and its state for the training environments. Without a filter, observations pass unchanged."""

    state_names = ("states", "starts")

    def __init__(self) -> None:
        self.filter: Filter | None = None
        # What `predict` would next get as `state` and `episode_start`. No rows means that all episodes are new.
        self.states = np.zeros((0, 0))
        self.starts = np.ones(0, bool)

    def get_state(self) -> State:
        """Return the filter's state, or nothing for a model without ``memory``."""
        return {} if self.filter is None else super().get_state()

    def set_up(self, setting: int, observation_space: Space, actions: Actions) -> None:
        """Build the filter for a value of ``memory``: the number of latest steps to keep, True, or False for none."""
        steps = DEFAULT_STEPS if setting is True else setting
        self.filter = Filter(observation_space, actions, steps) if steps else None

    def restart(self) -> None:
        """Forget the past, after all environments were reset."""
        self.states = np.zeros((0, 0))

    def position(self, n_envs: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the filter's states after the latest step, and where an episode starts now, ``(n_envs,)``."""
        assert self.filter is not None
        if not len(self.states):
            self.states = self.filter.blank(n_envs)
            self.starts = np.ones(n_envs, bool)
        return self.filter.checked([self.states], self.starts, n_envs)

    def inputs(self, observations: Observations) -> Observations:
        """Return the current observations with their memory traces, as the networks take them."""
        if self.filter is None:
            return observations
        earlier_states, starts = self.position(count_rows(observations))
        states = self.filter.advanced(earlier_states, starts, observations)
        return self.filter.inputs(observations, states)

    def plain(self, inputs: Observations) -> Observations:
        """Strip the memory traces from a batch of the networks' inputs."""
        return inputs if self.filter is None else self.filter.plain(inputs)

    def advance(
        self, observations: Observations, actions: np.ndarray, dones: np.ndarray, autoresets: np.ndarray | None
    ) -> None:
        """Move on by one vector step, in which these actions were taken at these observations.

        :param actions: As a replay buffer stores them.
        :param autoresets: ``(n_envs,)``, true where this was an autoreset step; or None.
        """
        assert self.filter is not None
        earlier_states, starts = self.position(len(dones))
        states = self.filter.advanced(earlier_states, starts, observations)
        self.states = self.filter.with_actions(states, actions)
        self.starts = np.array(dones if autoresets is None else dones | autoresets, bool)

    def final_inputs(self, env_index: int, observation: Observations) -> Observations:
        """Add the memory traces to the last observation of an episode that the latest ``advance`` has ended."""
        if self.filter is None:
            return observation
        batch = map_observations(lambda part: np.asarray(part)[None], observation)
        states = self.filter.advanced(self.states[[env_index]], np.zeros(1, bool), batch)
        return select_rows(self.filter.inputs(batch, states), 0)

    def add_step(self, transition: Transition, autoresets: np.ndarray | None) -> Transition:
        """Call ``advance`` for a transition, and return that with memory traces in both observations."""
        trace_filter = self.filter
        assert trace_filter is not None
        observations, next_observations, actions, rewards, dones, infos = transition
        n_envs = len(dones)
        self.advance(observations, actions, dones, autoresets)

        # A transition's next observation is always from the same episode, even if that has ended.
        next_states = trace_filter.advanced(self.states, np.zeros(n_envs, bool), next_observations)
        inputs = trace_filter.inputs(observations, self.states)
        next_inputs = trace_filter.inputs(next_observations, next_states)
        return Transition(inputs, next_inputs, actions, rewards, dones, infos)
