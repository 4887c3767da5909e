"""Reading recorded transitions, in every accepted form, into a buffer of their own."""

import copy
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, cast

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike
from stable_baselines3.common import buffers
from stable_baselines3.common.preprocessing import maybe_transpose

from sb3_ext.datasets.tables.layout import Layout, Order, width
from sb3_ext.envs import masking
from sb3_ext.envs.actions import Actions, DiscreteActions, actions_for
from sb3_ext.envs.observations import all_finite, arrays_of, map_observations, narrowest, take
from sb3_ext.memory.traces import Filter
from sb3_ext.replay.any_buffer import oldest_first
from sb3_ext.replay.buffer import COLUMNS, ReplayBuffer
from sb3_ext.saving.archive import Archive
from sb3_ext.utils import extras, system_memory
from sb3_ext.utils.checks import nearest
from sb3_ext.utils.nested import leaves
from sb3_ext.utils.type_aliases import Observations

if TYPE_CHECKING:
    from minari import MinariDataset

# As a source gave them, and not yet checked: arrays, dicts of arrays, and perhaps the spaces.
Columns: TypeAlias = dict[str, Any]

_TOO_MANY_BREAKS = 0.1
_REQUIRED = ("observations", "actions", "rewards")
_MASKS = ("action_masks", "next_action_masks")
_SYNONYMS = {
    "obs": "observations",
    "next_obs": "next_observations",
    "terminated": "terminations",
    "terminals": "terminations",
    "truncated": "truncations",
    "timeouts": "truncations",
}


class TableTransitions(dict):
    """The arrays, and what they were in their table."""

    rows: Sequence[object] | None = None  # The label of each transition's row, for errors.
    layout: Layout | None = None
    sequence: Order | None = None
    n_lost = 0  # As in `Transitions`.
    unordered: Sequence[object] = ()  # The columns whose categories only the alphabet has put in order.

    def copy(self) -> "TableTransitions":
        return copy.copy(self)


def layout_of(source: object) -> Layout | None:
    """None also if the caller has since given the arrays other entries."""
    if not isinstance(source, TableTransitions) or (layout := source.layout) is None:
        return None
    sizes = [np.prod(np.shape(source.get(role, ()))[1:]) for role in ("observations", "actions")]
    return layout if sizes == [width(layout.observations), width(layout.actions)] else None


class Transitions(NamedTuple):
    """A row for each. Actions are as a buffer stores them."""

    observations: Observations
    actions: np.ndarray
    rewards: np.ndarray
    next_observations: Observations
    terminated: np.ndarray
    truncated: np.ndarray
    masks: np.ndarray | None  # Before and after the step.
    n_breaks: int  # How often the next row does not carry on, though no episode ended.
    n_lost: int  # Steps that were taken and did not terminate, but are left out for want of a next observation.

    def starts(self) -> np.ndarray:
        """Which rows are an episode's first, for whatever follows episodes."""
        if self.n_breaks > _TOO_MANY_BREAKS * len(self.rewards):
            raise ValueError(
                "The rows of `demonstrations` are not in episode order: too few start where the one before ended. "
                "Sort them, and mark the ends of episodes in `terminations` or `truncations`."
            )
        return np.append(True, (self.terminated | self.truncated)[:-1])

    def with_traces(self, memory: Filter) -> "Transitions":
        """As a model with memory would have collected them."""
        states = memory.along(self.observations, self.actions, self.starts())[1:]
        following = memory.advanced(states, np.zeros(len(self.rewards), bool), self.next_observations)
        before, after = memory.inputs(self.observations, states), memory.inputs(self.next_observations, following)
        return self._replace(observations=before, next_observations=after)


def add_demonstrations(buffer: buffers.ReplayBuffer, source: object, memory: Filter | None = None) -> None:
    """A buffer that has the same ones keeps its own, with their priorities."""
    if source is not None:
        assert isinstance(buffer, ReplayBuffer)  # The settings refuse any other.
        new, held = demonstration_buffer(source, buffer, memory), buffer.demonstrations
        if held is None or not _hold_the_same(new, held):
            buffer.demonstrations = new


def _hold_the_same(*pair: ReplayBuffer) -> bool:
    first, second = ([part for part in leaves(_from_buffer(each)) if isinstance(part, np.ndarray)] for each in pair)
    return len(first) == len(second) and all(map(np.array_equal, first, second))


def demonstration_buffer(source: object, like: ReplayBuffer, memory: Filter | None = None) -> ReplayBuffer:
    """Check ``source`` against the spaces of ``like``, and store it in a buffer that samples the same way."""
    if memory is None or getattr(source, "obs_shape", None) == like.obs_shape:  # Such a buffer has its traces.
        logs = checked_transitions(source, like.observation_space, like.action_space, like.use_masking)
    else:
        logs = checked_transitions(source, memory.plain_space, like.action_space, like.use_masking)
        logs = logs.with_traces(memory)
    buffer = like._empty_demonstrations(size := len(logs.rewards))
    columns = logs.actions, logs.rewards, logs.terminated | logs.truncated, logs.truncated & ~logs.terminated
    state: dict[str, object] = {"pos": 0, **({} if logs.masks is None else {"masks": logs.masks[:, None]})}
    for name, values in zip(COLUMNS, columns, strict=True):
        state[name] = values.astype(getattr(buffer, name).dtype).reshape(getattr(buffer, name).shape)
    state["observations"] = map_observations(
        lambda shape, *pair: dict(
            zip(("current", "following"), (a.reshape(size, 1, *shape) for a in pair), strict=True)
        ),
        buffer.obs_shape,
        logs.observations,
        logs.next_observations,
    )
    buffer.set_state(state)
    return buffer


def checked_transitions(
    source: object, observation_space: spaces.Space, action_space: spaces.Space, use_masking: bool
) -> Transitions:
    columns = _columns(source)
    with _naming(source):
        logs = _checked(
            columns, observation_space, actions_for(action_space), use_masking, getattr(source, "rows", None)
        )
    return logs._replace(n_lost=source.n_lost) if isinstance(source, TableTransitions) else logs


def spaces_of(
    source: object, observation_space: spaces.Space | None, action_space: spaces.Space | None
) -> tuple[spaces.Space, spaces.Space, bool]:
    """The spaces given, or else those that ``source`` brings, and whether that of observations had to be inferred."""
    columns = _columns(source)
    action_space = columns.get("action_space") if action_space is None else action_space
    observation_space = columns.get("observation_space") if observation_space is None else observation_space
    if action_space is None and (layout := layout_of(source)) is not None:
        action_space = layout.action_space()
    if action_space is None:
        raise ValueError(
            "With `env=None`, pass `action_space=`: logs do not show which actions are possible, unless all are "
            "labels in a table. `read_table` takes numbers as labels in the columns that `categories` names."
        )
    if observation_space is not None:
        return observation_space, action_space, False
    with _naming(source):
        _require(columns, ["observations"])
        inferred = map_observations(_inferred_space, columns["observations"])
    return spaces.Dict(inferred) if isinstance(inferred, dict) else inferred, action_space, True


def has_masks(source: object) -> bool:
    return _MASKS[0] in _columns(source)


def _inferred_space(values: object) -> spaces.Box:
    array = _checked_array(values, None, "observations")
    if array.ndim < 2:
        raise ValueError("`demonstrations` has one number for each observation: pass `observation_space=`")
    if array.ndim == 4 and array.dtype == np.uint8:
        return spaces.Box(0, 255, array.shape[1:], np.uint8)
    return spaces.Box(-np.inf, np.inf, array.shape[1:], narrowest(array).dtype.type)


def _columns(source: object) -> Columns:
    return {_SYNONYMS.get(name, name): values for name, values in _read(source).items()}


@contextmanager
def _naming(source: object) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{source}: {error}" if isinstance(source, str | os.PathLike) else error) from None


def _require(columns: Columns, names: Iterable[str]) -> None:
    for name in names:
        if name not in columns:
            held = sorted(each for each in columns if not each.endswith("_space"))
            raise ValueError(f"`demonstrations` has no `{name}`, only {held}.{nearest(name, held)}")


def _checked(
    columns: Columns, observation_space: spaces.Space, units: Actions, use_masking: bool, rows: Sequence[object] | None
) -> Transitions:
    ending = "dones" if "dones" in columns and "terminations" not in columns else "terminations"
    has_next = any(name.startswith("next") for name in columns)  # Even misspelt: its rows may be in any order.
    paired = ["observations", *["action_masks"] * use_masking]
    if use_masking and masking.is_observed(observation_space, units.space):
        seen = {mask: columns.get(mask.replace("action_masks", "observations")) for mask in _MASKS}
        columns = {
            **{
                mask: part[masking.KEY] for mask, part in seen.items() if isinstance(part, dict) and masking.KEY in part
            },
            **columns,
        }
    _require(columns, (*_REQUIRED, ending, *paired, *(f"next_{name}" for name in paired if has_next)))
    size = np.size(columns["rewards"])
    if not size:
        raise ValueError("`demonstrations` holds no transitions")
    rows = rows if rows is not None and len(rows) == size else range(size)

    def column(name: str, shape: tuple[int, ...] = ()) -> np.ndarray:
        return _checked_array(columns.get(name, np.zeros(size)), (size, *shape), name)

    observations = _checked_observations(columns["observations"], observation_space, size, "observations")
    actions = units.from_env(columns["actions"], size, "`demonstrations`", rows)
    rewards, terminated, truncated = column("rewards"), column(ending) != 0, column("truncations") != 0
    if ending == "dones":  # SB3's convention: `dones` includes the time limits.
        terminated &= ~truncated
    masks = None
    if use_masking and isinstance(units, DiscreteActions):
        masks = np.stack([column(name, (units.n,)) for name in _MASKS[: 1 + has_next]], axis=1) != 0
        allowed = masks[np.arange(size)[:, None], 0, units.for_networks(actions).reshape(size, -1)].all(axis=1)
        for row in np.flatnonzero(~allowed)[:1]:
            raise ValueError(f"`demonstrations` holds an action that its `action_masks` forbid, in row {rows[row]}")
    logs = Transitions(observations, actions, rewards, observations, terminated, truncated, masks, 0, 0)
    if not has_next:
        return _with_next_rows(logs)
    next_observations = _checked_observations(
        columns["next_observations"], observation_space, size, "next_observations"
    )
    n_marked = np.count_nonzero((terminated | truncated)[:-1])
    # A return must also stop where the next row does not carry on from this one.
    for starts, ends in zip(arrays_of(observations), arrays_of(next_observations), strict=True):
        truncated[:-1] |= (starts[1:] != ends[:-1]).any(axis=tuple(range(1, starts.ndim)))
    truncated[-1], n_breaks = True, int(np.count_nonzero((terminated | truncated)[:-1]) - n_marked)
    return logs._replace(next_observations=next_observations, n_breaks=n_breaks)


def _with_next_rows(logs: Transitions) -> Transitions:
    """Each row leads to the one below. Where an episode was cut short, nothing shows what came of its last action."""
    is_step = logs.terminated | np.append(~logs.truncated[:-1], False)
    if not len(rows := np.flatnonzero(is_step)):
        raise ValueError("`demonstrations` holds no transitions: an episode needs two rows, or one that terminates")
    following = rows + ~logs.terminated[rows]
    masks = None if logs.masks is None else np.concatenate([logs.masks[rows], logs.masks[following]], axis=1)
    before, after = take(logs.observations, rows), take(logs.observations, following)
    ends = logs.terminated[rows], ~is_step[following]
    return Transitions(before, logs.actions[rows], logs.rewards[rows], after, *ends, masks, 0, len(is_step) - len(rows))


def _checked_array(values: object, shape: tuple[int, ...] | None, name: str) -> np.ndarray:
    try:
        array = np.asarray(values)
    except ValueError:
        raise ValueError(f"`demonstrations`: the rows of `{name}` differ in shape") from None
    shape = array.shape if shape is None else shape
    if array.shape not in (shape, (*shape, 1)):
        raise ValueError(f"`demonstrations`: `{name}` has shape {array.shape} where {shape} is needed")
    if array.dtype.kind not in "biuf" or not all_finite(array):
        raise ValueError(f"`demonstrations`: `{name}` must hold finite numbers only, and no NaN")
    return array.reshape(shape)


def _checked_observations(values: object, space: spaces.Space, size: int, name: str) -> Any:
    if isinstance(space, spaces.Dict):
        if not isinstance(values, Mapping) or set(values) != set(space.spaces):
            raise ValueError(f"`demonstrations`: `{name}` must be a dict with the keys {list(space.spaces)}")
        return {key: _checked_observations(values[key], space[key], size, f"{name}/{key}") for key in space.spaces}
    if isinstance(values, np.ndarray) and values.ndim == 4:
        values = maybe_transpose(values, space)
    array = _checked_array(values, (size, *(space.shape or ())), name)
    # Float observations may leave their bounds, as those of many environments do at the last step.
    if np.dtype(space.dtype).kind != "f":
        low, high = _integer_bounds(space)
        if ((array < low) | (array > high)).any() or (array.dtype.kind == "f" and (array % 1).any()):
            raise ValueError(f"`demonstrations`: `{name}` holds values outside {space}")
    return array.astype(space.dtype, copy=False)


def _integer_bounds(space: spaces.Space) -> tuple[ArrayLike, ArrayLike]:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return space.start, space.start + (space.n if isinstance(space, spaces.Discrete) else space.nvec) - 1
    return (space.low, space.high) if isinstance(space, spaces.Box) else (0, 1)


def _read(source: object) -> Columns:
    if isinstance(source, buffers.ReplayBuffer):
        return _from_buffer(source)
    if isinstance(source, Mapping):
        return _nested(source)
    if hasattr(source, "iterate_episodes"):
        return _from_minari(cast("MinariDataset", source))
    if not isinstance(source, str | os.PathLike):
        raise ValueError(
            f"`demonstrations` must be a dict of arrays ({', '.join(_REQUIRED)}, terminations), an .npz file, "
            f"an SB3 replay buffer or a Minari dataset, not {type(source).__name__}"
        )
    path = Path(source).expanduser()
    if path.suffix.lower() in (".csv", ".tsv", ".txt", ".gz", ".xlsx", ".parquet"):
        raise ValueError(f"`demonstrations`: read the table {path} with `sb3_ext.offline.read_table` first")
    if not path.exists() and Path(f"{path}.npz").is_file():
        path = Path(f"{path}.npz")
    if path.suffix.lower() in (".hdf5", ".h5"):
        return _from_hdf5(path)
    if path.is_file():
        with _NpzFile(path, ".npz") as file, file.reading():
            return _nested(file.arrays())
    if path.suffix == ".npz":
        raise FileNotFoundError(f"`demonstrations`: there is no file {path}")
    try:
        return _from_minari(_open_minari(path, str(source)))
    except (FileNotFoundError, ImportError):  # These say what to fetch or install.
        raise
    except Exception as error:
        raise ValueError(f"`demonstrations`: {source} cannot be used as a Minari dataset: {error!s:.400}") from error


class _NpzFile(Archive):
    def unpacked_limit(self) -> tuple[int, str]:
        return (
            system_memory.available_bytes(),
            "that the free memory sets",
        )  # Recorded images unpack to 600 times their size.

    def arrays(self) -> dict[str, np.ndarray]:
        if self.header is not None:
            raise ValueError("for a saved buffer, call `load_replay_buffer` and pass that model's `replay_buffer`")
        names = [name for name in self.zip.namelist() if name.endswith(".npy")]
        try:
            return {name[:-4]: np.lib.format.read_array(self.zip.open(name), allow_pickle=False) for name in names}
        except ValueError as error:
            raise ValueError(f"it is not an .npz file of plain arrays ({error})") from None


def _from_hdf5(path: Path) -> Columns:
    """As D4RL's files are: the arrays lie at the top, beside groups of notes."""
    extras.require("offline", "`demonstrations`: an HDF5 file", "h5py")
    import h5py

    with path.open("rb") as opened, _naming(path):
        try:
            with h5py.File(opened) as file:
                arrays = {name: each for name, each in file.items() if isinstance(each, h5py.Dataset)}
                if sum(each.nbytes for each in arrays.values()) > system_memory.available_bytes():
                    raise ValueError("it would unpack to more than the free memory")
                return {name: each[()] for name, each in arrays.items() if not each.external and not each.is_virtual}
        except OSError as error:
            raise ValueError(f"it is damaged, or no HDF5 file ({error})") from None


def _nested(flat: Mapping[str, object]) -> Columns:
    """Gather ``observations/key`` entries into dicts."""
    columns: Columns = {}
    for full_name, values in flat.items():
        name, _, key = str(full_name).partition("/")
        if key:
            columns.setdefault(name, {})[key] = values
        else:
            columns[name] = values
    return columns


def _from_buffer(buffer: buffers.ReplayBuffer) -> Columns:
    rows, next_source, next_rows = oldest_first(buffer)
    gaps = getattr(buffer, "gaps", None)
    kept = slice(None) if gaps is None else ~gaps[rows].T.ravel()

    def by_environment(source: Observations, rows: np.ndarray = rows) -> Any:
        return map_observations(lambda array: array[rows].swapaxes(0, 1).reshape(-1, *array.shape[2:])[kept], source)

    columns = {name: by_environment(getattr(buffer, name)) for name in ("observations", "rewards", "dones", "timeouts")}
    columns["next_observations"] = by_environment(next_source, next_rows)
    columns["actions"] = actions_for(buffer.action_space).to_env(by_environment(buffer.actions))
    if isinstance(buffer, ReplayBuffer) and buffer._masks is not None:
        columns.update(zip(_MASKS, by_environment(buffer._masks).swapaxes(0, 1), strict=True))
    return {**columns, "observation_space": buffer.observation_space, "action_space": buffer.action_space}


def _open_minari(path: Path, dataset_id: str) -> "MinariDataset":
    extras.require("minari", f"`demonstrations`: {dataset_id!r} is no file, and a Minari dataset", "minari")
    import minari

    folder = path if path.is_dir() else minari.storage.get_dataset_path(dataset_id)
    if not folder.is_dir():
        raise FileNotFoundError(
            f"`demonstrations`: {dataset_id!r} is no file and no local Minari dataset. "
            f"To fetch a published one, run: minari download {dataset_id}"
        )
    folder = folder / "data" if (folder / "data").is_dir() else folder
    if not (folder / "metadata.json").is_file():
        raise ValueError("it has no metadata.json")
    # Minari would make the environment to learn a missing space, which calls whatever `env_spec` names.
    if not {"observation_space", "action_space"} <= json.loads((folder / "metadata.json").read_bytes()).keys():
        raise ValueError(
            "its metadata lacks the spaces, and its `env_spec` could run any code. "
            "If you trust it, open it with Minari and pass the dataset."
        )
    return minari.MinariDataset(folder)


def _from_minari(dataset: "MinariDataset") -> Columns:
    observed = dataset.observation_space
    for space in (dataset.action_space, *(observed.values() if isinstance(observed, spaces.Dict) else [observed])):
        if isinstance(space, spaces.Dict | spaces.Tuple | spaces.Text):
            raise ValueError(
                f"`demonstrations`: the dataset holds a {type(space).__name__} space, and SB3 takes only arrays, "
                "or one Dict of them as observations. Flatten its episodes, and pass them as a dict of arrays."
            )
    episodes = [
        {
            "observations": take(episode.observations, slice(None, -1)),
            "next_observations": take(episode.observations, slice(1, None)),
            **{name: getattr(episode, name) for name in ("actions", "rewards", "terminations")},
            "truncations": np.arange(len(episode)) == len(episode) - 1,
        }
        for episode in dataset.iterate_episodes()
    ]
    if not episodes:
        raise ValueError("`demonstrations` holds no transitions")
    columns = {
        name: map_observations(lambda *parts: np.concatenate(parts), *(episode[name] for episode in episodes))
        for name in episodes[0]
    }
    return {**columns, "observation_space": observed, "action_space": dataset.action_space}
