"""Reading each form that ``demonstrations=`` takes into one dict of named arrays.

The forms are a dict, an ``.npz`` file, an HDF5 file in D4RL's layout, an SB3 replay buffer, and a Minari dataset or its
id. No file is unpickled or can run code. The arrays are not checked here: ``transitions.py`` does that.
"""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import numpy as np
from gymnasium import spaces
from stable_baselines3.common import buffers

from sb3_ext.envs.action_structure import STRUCTURED_SPACES, ActionStructure
from sb3_ext.envs.actions import actions_for
from sb3_ext.envs.observations import map_observations, select_rows
from sb3_ext.replay.any_buffer import oldest_first
from sb3_ext.replay.buffer import ReplayBuffer
from sb3_ext.saving.archive import Archive
from sb3_ext.utils import extras, system_memory
from sb3_ext.utils.type_aliases import Observations

if TYPE_CHECKING:
    from minari import EpisodeData, MinariDataset

# What a source holds, by name and unchecked: arrays, or dicts of arrays for `Dict` observations. A source that knows
# its spaces adds `observation_space` and `action_space`.
NamedArrays: TypeAlias = dict[str, Any]

# Other libraries' names for the arrays.
_SYNONYMS = {
    "obs": "observations",
    "next_obs": "next_observations",
    "terminated": "terminations",
    "terminals": "terminations",
    "truncated": "truncations",
    "timeouts": "truncations",
}
_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".gz", ".xlsx", ".parquet")


def read_arrays(source: object) -> NamedArrays:
    """Read anything that ``demonstrations=`` takes, and give its arrays their standard names."""
    if isinstance(source, buffers.ReplayBuffer):
        arrays = _from_buffer(source)
    elif isinstance(source, Mapping):
        arrays = _nest_keys(source)
    elif hasattr(source, "iterate_episodes"):
        arrays = _from_minari(cast("MinariDataset", source))
    elif isinstance(source, str | os.PathLike):
        arrays = _from_path(source)
    else:
        raise ValueError(
            "`demonstrations` must be a dict of arrays (observations, actions, rewards, terminations), an .npz file, "
            f"an SB3 replay buffer or a Minari dataset, not {type(source).__name__}"
        )
    return {_SYNONYMS.get(name, name): values for name, values in arrays.items()}


@contextmanager
def path_in_errors(source: object) -> Iterator[None]:
    """Put ``source`` in front of the message of any ``ValueError``, if it is a path."""
    try:
        yield
    except ValueError as error:
        prefix = f"{source}: " if isinstance(source, str | os.PathLike) else ""
        raise ValueError(f"{prefix}{error}") from None


def _nest_keys(flat: Mapping[str, object]) -> NamedArrays:
    """Gather entries named like ``observations/key`` into a dict under ``observations``."""
    arrays: NamedArrays = {}
    for full_name, values in flat.items():
        name, _, key = str(full_name).partition("/")
        if key:
            arrays.setdefault(name, {})[key] = values
        else:
            arrays[name] = values
    return arrays


# ---- Files


def _from_path(source: str | os.PathLike) -> NamedArrays:
    """Read a file. Anything that is no file is taken as the folder or the id of a Minari dataset."""
    path = Path(source).expanduser()
    if path.suffix.lower() in _TABLE_SUFFIXES:
        raise ValueError(f"`demonstrations`: read the table {path} with `sb3_ext.offline.read_table` first")
    if not path.exists() and Path(f"{path}.npz").is_file():  # NumPy and `record` add this suffix when they save.
        path = Path(f"{path}.npz")

    if path.suffix.lower() in (".hdf5", ".h5"):
        return _from_hdf5(path)
    if path.is_file():
        with _NpzFile(path, ".npz") as file, file.reading():
            return _nest_keys(file.arrays())
    if path.suffix == ".npz":
        raise FileNotFoundError(f"`demonstrations`: there is no file {path}")
    try:
        return _from_minari(_open_minari(path, str(source)))
    except (FileNotFoundError, ImportError):  # Their messages already say what to fetch or install.
        raise
    except Exception as error:
        raise ValueError(f"`demonstrations`: {source} cannot be used as a Minari dataset: {error!s:.400}") from error


class _NpzFile(Archive):
    """An ``.npz`` file, opened with the same checks as a saved model."""

    def unpacked_limit(self) -> tuple[int, str]:
        """Allow as much as fits in RAM. A model's limit is too low: recorded images unpack to 600 times their size."""
        return system_memory.available_bytes(), "that the free memory sets"

    def arrays(self) -> dict[str, np.ndarray]:
        """Read all the arrays, by name."""
        if self.header is not None:  # Only this package's own files have one.
            raise ValueError("for a saved buffer, call `load_replay_buffer` and pass that model's `replay_buffer`")
        members = [member for member in self.zip.namelist() if member.endswith(".npy")]
        try:
            return {
                member.removesuffix(".npy"): np.lib.format.read_array(self.zip.open(member), allow_pickle=False)
                for member in members
            }
        except ValueError as error:
            raise ValueError(f"it is not an .npz file of plain arrays ({error})") from None


def _from_hdf5(path: Path) -> NamedArrays:
    """Read the arrays at the top level of an HDF5 file, where D4RL has them. Groups, such as its notes, are skipped."""
    extras.require("offline", "`demonstrations`: an HDF5 file", "h5py")
    import h5py

    with path.open("rb") as opened, path_in_errors(path):
        try:
            with h5py.File(opened) as file:
                datasets = {name: item for name, item in file.items() if isinstance(item, h5py.Dataset)}
                if sum(dataset.nbytes for dataset in datasets.values()) > system_memory.available_bytes():
                    raise ValueError("the file would unpack to more than the free memory")
                # An external or virtual dataset would read other files on this machine.
                return {
                    name: dataset[()]
                    for name, dataset in datasets.items()
                    if not (dataset.external or dataset.is_virtual)
                }
        except OSError as error:
            raise ValueError(f"the file is damaged, or is not an HDF5 file ({error})") from None


# ---- Replay buffers


def _from_buffer(buffer: buffers.ReplayBuffer) -> NamedArrays:
    """Read a buffer's transitions, one environment after the other, each from oldest to newest."""
    rows, next_storage, next_rows = oldest_first(buffer)
    is_autoreset = getattr(buffer, "gaps", None)
    kept = slice(None) if is_autoreset is None else ~is_autoreset[rows].T.ravel()

    def gather(storage: Observations, rows: np.ndarray) -> Any:
        """``(buffer_size, n_envs, ...) -> (N, ...)``, without the autoreset steps."""
        return map_observations(lambda array: array[rows].swapaxes(0, 1).reshape(-1, *array.shape[2:])[kept], storage)

    arrays = {name: gather(getattr(buffer, name), rows) for name in ("observations", "rewards", "dones", "timeouts")}
    arrays["next_observations"] = gather(next_storage, next_rows)
    arrays["actions"] = actions_for(buffer.action_space).to_env(gather(buffer.actions, rows))
    if isinstance(buffer, ReplayBuffer) and buffer._masks is not None:
        masks = gather(buffer._masks, rows)
        arrays["action_masks"] = masks[:, 0]
        arrays["next_action_masks"] = masks[:, 1]
    arrays["observation_space"] = buffer.observation_space
    arrays["action_space"] = buffer.action_space
    return arrays


# ---- Minari


def _open_minari(path: Path, dataset_id: str) -> "MinariDataset":
    """Open the dataset in the folder ``path``, or else the local dataset with this id. Nothing is downloaded."""
    extras.require("minari", f"`demonstrations`: {dataset_id!r} is no file, and a Minari dataset", "minari")
    import minari

    folder = path if path.is_dir() else minari.storage.get_dataset_path(dataset_id)
    if not folder.is_dir():
        raise FileNotFoundError(
            f"`demonstrations`: {dataset_id!r} is no file and no local Minari dataset. "
            f"To fetch a published one, run: minari download {dataset_id}"
        )
    if (folder / "data").is_dir():
        folder = folder / "data"
    metadata_path = folder / "metadata.json"
    if not metadata_path.is_file():
        raise ValueError("its folder has no metadata.json")

    # To learn a missing space, Minari would make the environment, and so call whatever `env_spec` names.
    metadata = json.loads(metadata_path.read_bytes())
    if not {"observation_space", "action_space"} <= metadata.keys():
        raise ValueError(
            "its metadata lacks the spaces, and its `env_spec` could run any code. "
            "If you trust it, open it with Minari and pass the dataset."
        )
    return minari.MinariDataset(folder)


def _from_minari(dataset: "MinariDataset") -> NamedArrays:
    """Join the episodes of a Minari dataset."""
    _check_minari_observations(dataset.observation_space)
    episodes = [_from_minari_episode(episode, dataset.action_space) for episode in dataset.iterate_episodes()]
    if not episodes:
        raise ValueError("`demonstrations` holds no transitions")
    arrays: NamedArrays = {}
    for name in episodes[0]:
        arrays[name] = map_observations(lambda *parts: np.concatenate(parts), *(episode[name] for episode in episodes))
    arrays["observation_space"] = dataset.observation_space
    arrays["action_space"] = dataset.action_space
    return arrays


def _from_minari_episode(episode: "EpisodeData", action_space: spaces.Space) -> NamedArrays:
    """Read one episode, which has one more observation than it has steps."""
    is_last_step = np.arange(len(episode)) == len(episode) - 1
    actions = episode.actions
    if isinstance(action_space, STRUCTURED_SPACES):
        actions = ActionStructure(action_space).flat_dict(actions, "The dataset")
    return {
        "observations": select_rows(episode.observations, slice(None, -1)),
        "next_observations": select_rows(episode.observations, slice(1, None)),
        "actions": actions,
        "rewards": episode.rewards,
        "terminations": episode.terminations,
        "truncations": is_last_step,
    }


def _check_minari_observations(observation_space: spaces.Space) -> None:
    """Raise a ``ValueError`` for observations that Minari can hold and SB3 cannot."""
    parts = [observation_space]
    if isinstance(observation_space, spaces.Dict):
        parts = list(observation_space.values())
    for space in parts:
        if isinstance(space, spaces.Dict | spaces.Tuple | spaces.Text):
            raise ValueError(
                f"`demonstrations`: the dataset holds a {type(space).__name__} space, and SB3 takes only arrays, "
                "or one Dict of them as observations. Flatten its episodes, and pass them as a dict of arrays."
            )
