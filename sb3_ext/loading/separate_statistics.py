"""SB3 and its zoo keep a model's ``VecNormalize`` in a pickle beside it. Without that, the model acts wrongly."""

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


def join(model: str | Path, statistics: str | Path, target: Path) -> str:
    """Write a copy of an SB3 model that holds its statistics, as ours do, and return its path."""
    with open(statistics, "rb") as pickled:
        wrapper = unpickling.load(pickled, str(statistics))
    if type(wrapper) is not VecNormalize:
        raise FileError(f"{statistics} does not hold a VecNormalize")
    with ModelFile(model) as file, file.reading(str(statistics)):
        # Old versions of SB3 lack the keys, and none saves the returns.
        keys = list(rms) if isinstance(rms := vars(wrapper).get("obs_rms"), dict) else None
        state = {"norm_obs_keys": keys, **vec_normalize.state_of(wrapper), "returns": np.zeros(file.entries["n_envs"])}
        encoder = Encoder()
        entries = {**file.entries, "_normalization": encoder.encode(states.checked(state))}
        entries.update(_last_obs=None, _last_original_obs=None)  # They would tell of statistics that are missing.
        members = {name: file.read(name) for name in file.members} | {"data": json.dumps(entries).encode()}
    with atomic_writer(target, ".zip") as copy, zipfile.ZipFile(copy, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
        add_arrays(archive, encoder.arrays)
    return str(target)
