"""Asking a model what it would do in logged states, and encoding those states for the critic of ``estimate_return``."""

from typing import NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_ext.datasets.transitions import Transitions
from sb3_ext.envs.actions import action_vectors, observation_vectors
from sb3_ext.envs.observations import select_rows, to_tensors
from sb3_ext.normalization.statistics import already_normalized, normalization_of
from sb3_ext.training.off_policy import OffPolicyTrainer
from sb3_ext.utils.checks import Keywords
from sb3_ext.utils.type_aliases import Observations

# The size of the batches given to `predict`, which bounds the RAM that images need.
_BATCH_SIZE = 4096
# An observation with more entries is taken for an image, and the critic sees its extracted features instead.
MAX_RAW_ENTRIES = 1024


class Decisions(NamedTuple):
    """Logged states as the critic takes them, and the model's action in each. Each array has a row for each state."""

    states: np.ndarray  # The flat observation, followed by its action mask.
    traces: np.ndarray  # The memory traces, newest first. Without `memory` there are no columns.
    actions: np.ndarray  # One-hot if discrete, and otherwise scaled to [-1, 1].

    def take(self, rows: np.ndarray) -> "Decisions":
        """Select some of the states."""
        return Decisions(self.states[rows], self.traces[rows], self.actions[rows])

    def states_with_traces(self, n_traces: int | None = None) -> np.ndarray:
        """Join the states with their first ``n_traces`` memory traces, or by default with all."""
        return np.hstack([self.states, self.traces[:, :n_traces]])


class LoggedStates(NamedTuple):
    """The arguments of ``predict`` for each transition of the logs, either before its step or after."""

    observations: Observations
    masks: np.ndarray | None
    memory_states: np.ndarray | None  # With `memory`: the `state` that leads to each observation.
    episode_starts: np.ndarray


def trainer_of(model: object) -> OffPolicyTrainer:
    """Return the trainer of an off-policy model of this package. Raise a ``TypeError`` for any other object."""
    trainer = getattr(model, "_trainer", None)
    if not isinstance(trainer, OffPolicyTrainer):
        raise TypeError(f"`estimate_return` needs an off-policy model of sb3_ext, not {type(model).__name__}")
    return trainer


def logged_states(model: BaseAlgorithm, logs: Transitions, is_first: np.ndarray) -> tuple[LoggedStates, LoggedStates]:
    """Return the states before each logged step, and those after. ``is_first`` marks the episodes' first steps."""
    before = LoggedStates(logs.observations, None, None, is_first)
    after = LoggedStates(logs.next_observations, None, None, np.zeros_like(is_first))
    if logs.masks is not None:
        before = before._replace(masks=logs.masks[:, 0])
        # After a termination the action does not count, but `predict` needs some action to be allowed.
        after = after._replace(masks=logs.masks[:, 1] | logs.terminated[:, None])
    memory = trainer_of(model).memory.filter
    if memory is not None:
        memory_states = memory.along(logs.observations, logs.actions, is_first)
        before = before._replace(memory_states=memory_states[:-1])
        after = after._replace(memory_states=memory_states[1:])
    return before, after


def decide(model: BaseAlgorithm, logged: LoggedStates, rows: np.ndarray) -> Decisions:
    """Get the model's deterministic actions at these rows of the logs."""
    batches = [
        _decide_batch(model, logged, batch) for batch in np.split(rows, range(_BATCH_SIZE, len(rows), _BATCH_SIZE))
    ]
    states = np.vstack([batch.states for batch in batches])
    if logged.masks is not None:
        states = np.hstack([states, logged.masks[rows]])
    traces = np.vstack([batch.traces for batch in batches])
    actions = np.vstack([batch.actions for batch in batches])
    return Decisions(states, traces, actions)


@th.no_grad()
def _decide_batch(model: BaseAlgorithm, logged: LoggedStates, rows: np.ndarray) -> Decisions:
    """Do the work of ``decide`` for one batch. The states have no masks yet."""
    raw = select_rows(logged.observations, rows)
    normalized = normalization_of(model).normalize(raw)
    options: Keywords = {}
    if logged.masks is not None:
        options["action_masks"] = logged.masks[rows]
    if logged.memory_states is not None:
        options["state"] = (logged.memory_states[rows],)
        options["episode_start"] = logged.episode_starts[rows]
    with already_normalized(model):
        env_actions, memory_state = model.predict(normalized, deterministic=True, **options)
    action_format = trainer_of(model).actions
    actions = action_vectors(action_format, action_format.from_env(env_actions, len(rows), "`predict`"))

    memory = trainer_of(model).memory.filter
    if memory is not None and memory_state is not None:
        traces = memory_state[0][:, memory.traces]
    else:
        traces = np.zeros((len(rows), 0), np.float32)

    # The model's features may lose much that the returns depend on, so only images go through its extractor.
    if memory is not None or spaces.flatdim(model.observation_space) <= MAX_RAW_ENTRIES:
        states = observation_vectors(model.observation_space, raw)
    else:
        states = _extracted_features(model, normalized)
    return Decisions(states, traces, actions)


def _extracted_features(model: BaseAlgorithm, observations: Observations) -> np.ndarray:
    """Pass normalised observations through the first feature extractor of the model's policy."""
    network = next(module for module in model.policy.modules() if getattr(module, "features_extractor", None))
    features = network.extract_features(to_tensors(observations, model.device), network.features_extractor)  # type: ignore[operator]
    return features.numpy(force=True)
