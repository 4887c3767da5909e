"""A run's folder: what it says of itself, and the checkpoints that it can resume from."""

import glob
import os
import re
import warnings
from collections.abc import Collection
from pathlib import Path

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.monitor import Monitor

from sb3_ext.saving.codec import Decoder
from sb3_ext.saving.model_files import ModelFile
from sb3_ext.utils.type_aliases import State
from sb3_ext.zoo import imports, names, run_files
from sb3_ext.zoo.yaml_files import Entry

# A checkpoint holds the algorithm's other settings.
_RESUMED_DATA = (
    *("n_timesteps", "n_envs", "offline_updates", "demonstrations"),
    *("stats_window_size", "rms_prop_eps", "use_rms_prop"),
)
_RESUMED_CODE = ("callback", "expert", "param_noise_metric", "make_env", "ray_options")


class Run:
    """A folder such as ``logs/c51/CartPole-v1_1``. Nothing that its files name is evaluated."""

    def __init__(self, folder: str | os.PathLike):
        self.folder = Path(folder)
        found = next(self.folder.glob("*/args.yml"), None)
        if found is None:
            raise ValueError(f"{folder} is not the folder of a zoo run, such as logs/c51/CartPole-v1_1")
        saved = run_files.read(found.parent)
        if "config.yml" not in saved:
            raise FileNotFoundError(f"There is no file {found.with_name('config.yml')}")
        self.arguments, self.entry = saved["args.yml"], saved["config.yml"]
        self.statistics = found.with_name("vecnormalize.pkl")
        self.final_model = self.folder / f"{found.parent.name}.zip"

    def resumed_entry(self, given: Collection[str], packages: Collection[str]) -> Entry:
        """What resuming takes from the saved config, apart from the ``given`` keys.

        :param packages: The modules that the user has named.
        """
        entry = run_files.environment(self.entry)
        for key in (*_RESUMED_DATA, *_RESUMED_CODE):
            if key in given or (value := self.entry.get(key)) is None:
                continue
            with run_files.blaming(key, f". You can give it again, as --hyperparams {key}:..."):
                if key in _RESUMED_DATA or (key == "expert" and isinstance(value, str) and names.is_model(value)):
                    entry[key] = run_files.data(value)
                elif key == "callback":
                    entry[key] = run_files.classes(value, BaseCallback)
                elif key != "ray_options":
                    name = getattr(value, "name", None) or str(run_files.data(value))
                    entry[key] = imports.saved_function(name, packages)
                elif value:
                    raise ValueError("it can name a cluster, and programs to run there")
        return entry

    def last_checkpoint(self) -> int:
        """The step to resume from."""
        if self.final_model.is_file():
            with ModelFile(self.final_model) as file:
                if file.entries["num_timesteps"] >= file.entries["_total_timesteps"]:
                    raise ValueError(f"{self.folder} has finished. To train it further, pass -i {self.final_model}")
        found = (re.fullmatch(r"rl_model_(\d+)_steps\.zip", path.name) for path in self.folder.iterdir())
        steps = [int(name[1]) for name in found if name]
        if not steps:
            raise ValueError(f"{self.folder} has no checkpoint. They are written with --save-freq, and at Ctrl-C.")
        return max(steps)

    def set_monitor_files_aside(self) -> None:
        """The zoo would overwrite them. Under their new names, the plots still read them."""
        for path in self.folder.glob(f"*.{Monitor.EXT}"):
            rank, _, rest = path.name.partition(".")
            if rest != Monitor.EXT:
                continue
            whole_lines = path.read_bytes().rpartition(b"\n")[0]  # A kill can cut the last, and the plots fail on it.
            if b"\n" in whole_lines:  # The header is two lines.
                sitting = len(list(self.folder.glob(f"{glob.escape(rank)}.*{Monitor.EXT}")))
                path.with_name(f"{rank}.part{sitting}.{Monitor.EXT}").write_bytes(whole_lines + b"\n")
            path.unlink()

    def restore_evaluations(self, callback: EvalCallback, step: int) -> bool:
        """Give a callback the evaluations up to ``step`` and the best score, if the run still has them."""
        path = self.folder / "evaluations.npz"
        try:
            with path.open("rb") as file, np.load(file) as saved:
                kept = {name: saved[name][saved["timesteps"] <= step].tolist() for name in saved.files}
                lengths, best = kept["ep_lengths"], float(saved["results"].mean(axis=1).max())
        except Exception as error:  # SB3 rewrites it in place, so a kill can cut it anywhere.
            if path.exists():
                warnings.warn(f"{path} is damaged ({error}), so the evaluations start afresh.", stacklevel=1)
            return False
        callback.evaluations_timesteps, callback.evaluations_results = kept["timesteps"], kept["results"]
        callback.evaluations_length, callback.evaluations_successes = lengths, kept.get("successes", [])
        callback.best_mean_reward = best
        return True


def normalization_of(path: str) -> State | None:
    """The ``VecNormalize`` settings and statistics in a saved model."""
    with ModelFile(path) as file, file.reading("_normalization"):
        return Decoder(file.array).decode(file.entries.get("_normalization"))


def model_path(folder: str | os.PathLike, step: int) -> Path:
    return Path(folder, f"rl_model_{step}_steps.zip")


def buffer_path(folder: str | os.PathLike, step: int) -> Path:
    return Path(folder, f"replay_buffer_{step}_steps.pkl")


def save_checkpoint(model: BaseAlgorithm, folder: str) -> None:
    """The buffer goes first and older ones last, so the newest model has its buffer whenever the run is killed."""
    buffer = buffer_path(folder, model.num_timesteps)
    if hasattr(model, "save_replay_buffer"):
        model.save_replay_buffer(buffer)
    model.save(model_path(folder, model.num_timesteps))
    drop_buffers(folder, keep=buffer)


def drop_buffers(folder: str, keep: Path | None = None) -> None:
    for path in set(Path(folder).glob("replay_buffer_*_steps.pkl")) - {keep}:
        path.unlink()


class Checkpoints(BaseCallback):
    """Saves a checkpoint every so many calls."""

    def __init__(self, every: int, folder: str):
        super().__init__()
        self.every, self.folder = every, folder

    def _on_step(self) -> bool:
        if self.n_calls % self.every == 0:
            save_checkpoint(self.model, self.folder)
        return True
