"""A run's folder: what it says of the run, and the checkpoints that the run can resume from.

A checkpoint is a model, ``rl_model_<step>_steps.zip``, with its replay buffer. Only the newest buffer is kept.
"""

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

# The keys that resuming takes from the saved config, beside those of the environment. The checkpoint has the others.
_RESUMED_DATA = (
    "n_timesteps",
    "n_envs",
    "offline_updates",
    "demonstrations",
    "stats_window_size",
    "rms_prop_eps",
    "use_rms_prop",
)
_RESUMED_CODE = ("callback", "expert", "param_noise_metric", "make_env", "ray_options")


class Run:
    """A folder such as ``logs/c51/CartPole-v1_1``. Nothing that its files name is evaluated.

    ``arguments`` is the saved command line and ``entry`` the saved config, as ``run_files.read`` gives them.
    ``statistics`` and ``final_model`` are paths, whose files need not exist.
    """

    def __init__(self, folder: str | os.PathLike):
        self.folder = Path(folder)
        args_file = next(self.folder.glob("*/args.yml"), None)
        if args_file is None:
            raise ValueError(f"{folder} is not the folder of a zoo run, such as logs/c51/CartPole-v1_1")
        env_folder = args_file.parent
        saved = run_files.read(env_folder)
        if "config.yml" not in saved:
            raise FileNotFoundError(f"There is no file {env_folder / 'config.yml'}, so the run's folder is incomplete")
        self.arguments = saved["args.yml"]
        self.entry = saved["config.yml"]
        self.statistics = env_folder / "vecnormalize.pkl"
        self.final_model = self.folder / f"{env_folder.name}.zip"

    def resumed_entry(self, given: Collection[str], packages: Collection[str]) -> Entry:
        """Give the part of the saved config that resuming needs, checked so that it runs no unknown code.

        :param given: The keys that the user has given again, which are left out.
        :param packages: The modules that the user has named.
        """
        entry = run_files.env_settings(self.entry)
        for key in (*_RESUMED_DATA, *_RESUMED_CODE):
            value = self.entry.get(key)
            if key in given or value is None:
                continue
            is_saved_expert = key == "expert" and isinstance(value, str) and names.is_model_source(value)
            with run_files.naming_key_in_errors(key, f". You can give it again, as --hyperparams {key}:..."):
                if key in _RESUMED_DATA or is_saved_expert:
                    entry[key] = run_files.checked_data(value)
                elif key == "callback":
                    entry[key] = run_files.checked_classes(value, BaseCallback)
                elif key == "ray_options":
                    if value:
                        raise ValueError("it can name a cluster, and programs to run there")
                else:
                    name = getattr(value, "name", None) or str(run_files.checked_data(value))
                    entry[key] = imports.import_saved_function(name, packages)
        return entry

    def last_checkpoint(self) -> int:
        """Give the step of the newest checkpoint. Raise if the run has none, or has finished."""
        if self.final_model.is_file():
            with ModelFile(self.final_model) as file:
                if file.entries["num_timesteps"] >= file.entries["_total_timesteps"]:
                    raise ValueError(f"{self.folder} has finished. To train it further, pass -i {self.final_model}")
        matches = [re.fullmatch(r"rl_model_(\d+)_steps\.zip", path.name) for path in self.folder.iterdir()]
        steps = [int(match[1]) for match in matches if match]
        if not steps:
            raise ValueError(f"{self.folder} has no checkpoint. They are written with --save-freq, and at Ctrl-C.")
        return max(steps)

    def set_monitor_files_aside(self) -> None:
        """Rename ``0.monitor.csv`` to ``0.part1.monitor.csv``, and so on, before the zoo would overwrite them.

        The plots still read them under the new names. A file without any episode is only deleted.
        """
        for path in self.folder.glob(f"*.{Monitor.EXT}"):
            rank, _, extension = path.name.partition(".")
            if extension != Monitor.EXT:  # It has been set aside before.
                continue
            # A kill can cut the last line, and the plots would fail on it.
            whole_lines = path.read_bytes().rpartition(b"\n")[0]
            if b"\n" in whole_lines:  # The header is two lines.
                part = len(list(self.folder.glob(f"{glob.escape(rank)}.*{Monitor.EXT}")))
                path.with_name(f"{rank}.part{part}.{Monitor.EXT}").write_bytes(whole_lines + b"\n")
            path.unlink()

    def restore_evaluations(self, callback: EvalCallback, step: int) -> bool:
        """Give a callback the evaluations up to ``step`` and the best score. Return whether the run still had them."""
        path = self.folder / "evaluations.npz"
        try:
            with path.open("rb") as file, np.load(file) as saved:
                is_kept = saved["timesteps"] <= step
                kept = {name: saved[name][is_kept].tolist() for name in saved.files}
                lengths = kept["ep_lengths"]
                # Later evaluations count too, since best_model.zip may come from one of them.
                best_score = float(saved["results"].mean(axis=1).max())
        except Exception as error:  # SB3 rewrites the file in place, so a kill can cut it anywhere.
            if path.exists():
                warnings.warn(f"{path} is damaged ({error}), so the evaluations start afresh.", stacklevel=1)
            return False
        callback.evaluations_timesteps = kept["timesteps"]
        callback.evaluations_results = kept["results"]
        callback.evaluations_length = lengths
        callback.evaluations_successes = kept.get("successes", [])
        callback.best_mean_reward = best_score
        return True


def saved_normalization(path: str) -> State | None:
    """Read the normalisation settings and statistics in a saved model. None if it has none, like every SB3 file."""
    with ModelFile(path) as file, file.reading("_normalization"):
        return Decoder(file.array).decode(file.entries.get("_normalization"))


def model_path(folder: str | os.PathLike, step: int) -> Path:
    """Give the path of a checkpoint's model, as the zoo names it."""
    return Path(folder, f"rl_model_{step}_steps.zip")


def buffer_path(folder: str | os.PathLike, step: int) -> Path:
    """Give the path of a checkpoint's replay buffer."""
    return Path(folder, f"replay_buffer_{step}_steps.pkl")


def save_checkpoint(model: BaseAlgorithm, folder: str) -> None:
    """Save the replay buffer, then the model, and then delete the older buffers.

    In this order, the newest model has its buffer whenever the run is killed.
    """
    buffer = buffer_path(folder, model.num_timesteps)
    if hasattr(model, "save_replay_buffer"):
        model.save_replay_buffer(buffer)
    model.save(model_path(folder, model.num_timesteps))
    delete_buffers(folder, keep=buffer)


def delete_buffers(folder: str, keep: Path | None = None) -> None:
    """Delete the replay buffers of a run's checkpoints, except ``keep``."""
    for path in list(Path(folder).glob("replay_buffer_*_steps.pkl")):
        if path != keep:
            path.unlink()


class Checkpoints(BaseCallback):
    """A callback that saves a checkpoint to ``folder`` once in ``every`` steps of the vector environment."""

    def __init__(self, every: int, folder: str):
        super().__init__()
        self.every = every
        self.folder = folder

    def _on_step(self) -> bool:
        if self.n_calls % self.every == 0:
            save_checkpoint(self.model, self.folder)
        return True
