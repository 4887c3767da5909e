"""Joining a model of SB3's with its normalisation statistics.

SB3 and its zoo keep a model's ``VecNormalize`` in a pickle beside the model's file. Without it, the model acts wrongly.
"""

import json
import zipfile
from pathlib import Path

import numpy as np
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext.normalization import states, vec_normalize
from sb3_ext.saving import unpickling
from sb3_ext.saving.archive import FileError, add_arrays, atomic_writer
from sb3_ext.saving.codec import Encoder
from sb3_ext.saving.model_files import ModelFile
from sb3_ext.utils.type_aliases import State


def join(model: str | Path, statistics: str | Path, target: Path) -> str:
    """Write a copy of SB3's ``model`` file that also holds the ``statistics``, and return the copy's path.

    :param statistics: The pickle that ``VecNormalize.save`` wrote. It is read as data, so none of its code runs.
    """
    with open(statistics, "rb") as pickled:
        wrapper = unpickling.load(pickled, str(statistics))
    if type(wrapper) is not VecNormalize:
        raise FileError(f"{statistics} does not hold a VecNormalize")

    encoder = Encoder()
    with ModelFile(model) as file, file.reading(str(statistics)):
        entries = dict(file.entries)
        entries["_normalization"] = encoder.encode(_state_of(wrapper, entries["n_envs"]))
        # The loader would take these two for a sign that the statistics are missing.
        entries["_last_obs"] = None
        entries["_last_original_obs"] = None
        members = {name: file.read(name) for name in file.members}
        members["data"] = json.dumps(entries).encode()

    with atomic_writer(target, ".zip") as copy, zipfile.ZipFile(copy, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
        add_arrays(archive, encoder.arrays)
    return str(target)


def _state_of(wrapper: VecNormalize, n_envs: int) -> State:
    """Return the checked state of an unpickled wrapper, filling in what its pickle lacks."""
    moments = vars(wrapper).get("obs_rms")
    state: State = {"norm_obs_keys": list(moments) if isinstance(moments, dict) else None}  # Old versions lack them.
    state.update(vec_normalize.state_of(wrapper))
    state["returns"] = np.zeros(n_envs)  # No version saves them.
    return states.checked(state)
