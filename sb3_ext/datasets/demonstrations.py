"""Giving a model its ``demonstrations``: storing them, and inferring its spaces from them if it has no environment.

Demonstrations are kept in a replay buffer of their own, which is the attribute ``demonstrations`` of the model's
buffer. So new experience never overwrites them.
"""

import numpy as np
from gymnasium import spaces
from stable_baselines3.common import buffers

from sb3_ext.datasets.sources import path_in_errors, read_arrays
from sb3_ext.datasets.table_transitions import layout_of
from sb3_ext.datasets.transitions import Transitions, checked_array, checked_transitions, require_arrays
from sb3_ext.envs.actions import Actions
from sb3_ext.envs.observations import as_narrowest_float, map_observations
from sb3_ext.memory.traces import Filter
from sb3_ext.replay.buffer import ReplayBuffer
from sb3_ext.utils.nested import leaves
from sb3_ext.utils.type_aliases import State


def add_demonstrations(buffer: buffers.ReplayBuffer, source: object, actions: Actions, memory: Filter | None) -> None:
    """Store ``source`` as the demonstrations of ``buffer``, unless it is None.

    If the buffer has the same transitions already, as after a load, it keeps them with their priorities.
    """
    if source is None:
        return
    assert isinstance(buffer, ReplayBuffer)  # The settings refuse demonstrations with any other class.
    new = demonstration_buffer(source, buffer, actions, memory)
    if buffer.demonstrations is None or not _have_same_transitions(new, buffer.demonstrations):
        buffer.demonstrations = new


def demonstration_buffer(
    source: object, like: ReplayBuffer, actions: Actions, memory: Filter | None = None
) -> ReplayBuffer:
    """Check ``source`` against the spaces of ``like``, and store it in a new buffer that samples in the same way.

    :param actions: The converter for the environment's actions.
    :param memory: The model's memory, if it has one. Its traces are then added to the observations.
    """
    has_traces_already = getattr(source, "obs_shape", None) == like.obs_shape  # A buffer of a model with `memory`.
    if memory is None or has_traces_already:
        transitions = checked_transitions(source, like.observation_space, actions, like.use_masking)
    else:
        transitions = checked_transitions(source, memory.plain_space, actions, like.use_masking)
        transitions = transitions.with_traces(memory)
    buffer = like._empty_demonstrations(len(transitions.rewards))
    buffer.set_state(_as_buffer_state(transitions, buffer))
    return buffer


def _as_buffer_state(transitions: Transitions, buffer: ReplayBuffer) -> State:
    """Arrange transitions for ``set_state`` of a buffer that has one environment, and exactly as many rows."""
    state: State = {"pos": 0}
    if transitions.masks is not None:
        state["masks"] = transitions.masks[:, None]
    columns = {
        "actions": transitions.actions,
        "rewards": transitions.rewards,
        "dones": transitions.terminated | transitions.truncated,
        "timeouts": transitions.truncated & ~transitions.terminated,
    }
    for name, values in columns.items():
        storage = getattr(buffer, name)
        state[name] = values.astype(storage.dtype).reshape(storage.shape)

    def observation_state(shape: tuple[int, ...], current: np.ndarray, following: np.ndarray) -> State:
        stored_shape = (len(transitions.rewards), 1, *shape)
        return {"current": current.reshape(stored_shape), "following": following.reshape(stored_shape)}

    state["observations"] = map_observations(
        observation_state, buffer.obs_shape, transitions.observations, transitions.next_observations
    )
    return state


def _have_same_transitions(first: ReplayBuffer, second: ReplayBuffer) -> bool:
    first_arrays = _arrays_in(first)
    second_arrays = _arrays_in(second)
    return len(first_arrays) == len(second_arrays) and all(map(np.array_equal, first_arrays, second_arrays))


def _arrays_in(buffer: ReplayBuffer) -> list[np.ndarray]:
    return [part for part in leaves(read_arrays(buffer)) if isinstance(part, np.ndarray)]


def has_masks(source: object) -> bool:
    """Tell whether demonstrations come with an array of action masks."""
    return "action_masks" in read_arrays(source)


def spaces_from_demonstrations(
    source: object, observation_space: spaces.Space | None, action_space: spaces.Space | None
) -> tuple[spaces.Space, spaces.Space, bool]:
    """Choose the spaces of a model that has demonstrations and no environment.

    A space that is given comes first, then one that the source holds, and last one that is inferred from its arrays.

    :return: The observation space, the action space, and whether the observation space was inferred.
    """
    arrays = read_arrays(source)
    if action_space is None:
        action_space = arrays.get("action_space")
    if action_space is None:
        layout = layout_of(source)
        action_space = None if layout is None else layout.action_space()
    if action_space is None:
        raise ValueError(
            "With `env=None`, pass `action_space=`: logs do not show which actions are possible, unless all are "
            "labels in a table. `read_table` takes numbers as labels in the columns that `categories` names."
        )

    if observation_space is None:
        observation_space = arrays.get("observation_space")
    if observation_space is not None:
        return observation_space, action_space, False
    with path_in_errors(source):
        require_arrays(arrays, ["observations"])
        inferred = map_observations(_infer_box, arrays["observations"])
    if isinstance(inferred, dict):
        inferred = spaces.Dict(inferred)
    return inferred, action_space, True


def _infer_box(observations: object) -> spaces.Box:
    """Infer the space of a batch of observations: that of an image, or else an unbounded ``Box``."""
    array = checked_array(observations, None, "observations")
    if array.ndim < 2:
        raise ValueError(
            "`demonstrations` has one number for each observation, which may be a measurement or a category. "
            "Say which, by passing `observation_space=`."
        )
    if array.ndim == 4 and array.dtype == np.uint8:
        return spaces.Box(0, 255, array.shape[1:], np.uint8)
    return spaces.Box(-np.inf, np.inf, array.shape[1:], as_narrowest_float(array).dtype.type)
