"""What ``auto`` changes when the observations hold frames or a board: the network, the training and the buffer.

The values were found by trial, on Pong, Boxing and Breakout, on three of MinAtar's games, on DoorKey and on
Connect Four. docs/images-and-boards.md has their scores.
"""

import math

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecFrameStack

from sb3_ext.envs import masking
from sb3_ext.envs.flattening import flat_space, parts_of
from sb3_ext.envs.grids import GridKind, grid_kind, grids_in
from sb3_ext.envs.layers import layers_of
from sb3_ext.policies.vision.boards import BoardCNN
from sb3_ext.policies.vision.dicts import GridsInDict
from sb3_ext.policies.vision.frames import FrameCNN
from sb3_ext.registry import PresetsByGrid
from sb3_ext.replay.observations import store_for
from sb3_ext.utils.checks import Keywords
from sb3_ext.utils.system_memory import total_bytes

# A convolution costs far more for each sample than an MLP, so batches are smaller and updates are fewer.
_DISCRETE_ON_ANY_GRID: Keywords = {
    "batch_size": 32,
    "train_freq": 8,
    "double_q": False,
    "center_returns": False,
    "target_update_interval": 1000,
    "exploration_fraction": 0.15,
    "exploration_final_eps": 0.01,
}
DISCRETE: PresetsByGrid = {
    "board": {**_DISCRETE_ON_ANY_GRID, "learning_rate": "linear(start=1e-3, end=1e-4)"},
    # Codes, such as MiniGrid's, take more updates to tell apart than flags do.
    "byte_board": {"train_freq": 4, "target_update_interval": 500},
    "frames": {
        **_DISCRETE_ON_ANY_GRID,
        "learning_rate": "linear(start=5e-4, end=1e-4)",
        "learning_starts": 5000,
        "n_steps": 5,
    },
}
# In a game, one step's choice hardly changes the return. Munchausen's target widens those small gaps between actions.
DQN: PresetsByGrid = {"board": {"munchausen": True}, "frames": {"munchausen": True}}
CONTINUOUS: PresetsByGrid = {
    "board": {"batch_size": 32, "train_freq": 2, "learning_rate": "linear(start=3e-4, end=1e-4)"},
    "frames": {"batch_size": 32, "train_freq": 4, "learning_rate": "linear(start=3e-4, end=1e-4)"},
}
PPO: PresetsByGrid = {
    "board": {"n_steps": 1024, "n_epochs": 4, "ent_coef": 0.01},
    "frames": {"n_steps": 1024, "n_epochs": 3, "ent_coef": 0.01, "gamma": 0.99, "gae_lambda": 0.9},
}

# The most that a replay buffer's observations take, if stacked frames repeat as usual.
_USUAL_BUFFER_BYTES = 2**31
# The most that they take in any case, as a share of the machine's RAM.
_MAX_SHARE_OF_RAM = 0.25


def main_grid_kind(space: spaces.Space) -> GridKind | None:
    """Say which kind of grid decides the settings. In a ``Dict``, frames go before a board."""
    kinds = grids_in(space).values()
    if "frames" in kinds:
        return "frames"
    return "board" if "board" in kinds else None


def _grid_spaces(space: spaces.Space) -> list[spaces.Space]:
    """List the parts of a flat space that hold frames or a board."""
    kinds = grids_in(space)
    return [part for key, part in parts_of(space) if key in kinds]


def settings_for(changes_by_grid: PresetsByGrid, space: spaces.Space) -> Keywords:
    """Choose what a class changes in its settings for these observations. That is nothing if they hold no grid."""
    kind = main_grid_kind(space)
    if kind is None:
        return {}
    changes = dict(changes_by_grid.get(kind, {}))
    if kind == "board" and any(map(is_image_space, _grid_spaces(space))):
        changes.update(changes_by_grid.get("byte_board", {}))
    return changes


def network_arguments(space: spaces.Space, action_space: spaces.Space, has_action_inputs: bool) -> Keywords:
    """Choose the ``policy_kwargs`` for observations that hold a grid.

    :param has_action_inputs: Whether a network joins the action to the features, as a critic does.
    """
    kind = main_grid_kind(space)
    extractor_arguments = {}
    if isinstance(action_space, spaces.Discrete) and "board" in grids_in(space).values():
        extractor_arguments["n_actions"] = int(action_space.n)
    arguments: Keywords = {"features_extractor_kwargs": extractor_arguments}

    if isinstance(space, spaces.Dict):
        arguments["features_extractor_class"] = GridsInDict
    else:
        arguments["features_extractor_class"] = FrameCNN if kind == "frames" else BoardCNN
    # A grid's extractor ends in a hidden layer. More are needed only to join its features with other inputs.
    n_inputs = sum(key != masking.KEY for key, _ in parts_of(space))
    if n_inputs == 1 and not has_action_inputs:
        arguments["net_arch"] = []
    return arguments


def largest_buffer_size(space: spaces.Space) -> int:
    """Return how many transitions with these observations fit into the RAM that ``auto`` allows a replay buffer."""
    stores = [store_for(1, 1, part.shape or (1,), np.dtype(part.dtype), False) for _, part in parts_of(space)]
    usual_bytes = sum(store.bytes_when_full() for store in stores)
    # A stack brings one new picture at each step. But the space does not say whether its channels are a stack.
    observation_bytes = sum(math.prod(store.shape) * store.dtype.itemsize for store in stores)
    most_bytes = max(usual_bytes, observation_bytes)
    size = min(_USUAL_BUFFER_BYTES / usual_bytes, _MAX_SHARE_OF_RAM * total_bytes() / most_bytes)
    return max(int(size), 1)


def check_stacking(env: GymEnv) -> None:
    """Raise if a wrapper has stacked grids along one of their sides."""
    stackers = [layer for layer in layers_of(env) if isinstance(layer, VecFrameStack)]
    for stacker in stackers:
        unstacked = flat_space(stacker.venv.observation_space)
        if any(len(grid.shape or ()) == 2 for grid in _grid_spaces(unstacked)):
            raise ValueError(
                "`VecFrameStack` lays grids without a channel axis side by side, where convolutions cannot compare "
                "them. Give the observations a last axis of 1, or use Gymnasium's `FrameStackObservation`."
            )


def check_logs_hide_no_grid(space: spaces.Space) -> None:
    """Raise if a space that was inferred from logs has the shape of a grid, but lacks the bounds that would tell."""
    for _, part in parts_of(space):
        shape = part.shape or ()
        if len(shape) >= 2 and grid_kind(part) is None and grid_kind(spaces.Box(0, 1, shape)) is not None:
            raise ValueError(
                f"Observations of shape {shape} could be frames, a board or a table, and logs do not tell which. "
                "Pass the environment's `observation_space`."
            )
