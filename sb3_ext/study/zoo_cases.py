"""Cases that train from the zoo's configs, as ``sb3-ext train`` would. ``sb3-ext compare`` is made of these."""

import argparse
import copy
import hashlib
import importlib
import io
import json
import os
import re
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, closing, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
from rl_zoo3.exp_manager import ExperimentManager
from stable_baselines3.common.utils import set_random_seed

from sb3_ext import evaluate, zoo
from sb3_ext.settings import DECLARED
from sb3_ext.study import code
from sb3_ext.study.cases import Case, Result
from sb3_ext.study.curve import Curve
from sb3_ext.utils.checks import checked, integer, number
from sb3_ext.utils.nested import leaves
from sb3_ext.zoo.patches import undone_on_failure
from sb3_ext.zoo.yaml_files import Entry

# Every model is scored with this seed, and so from the same starts.
EVALUATION_SEED = 10_000
# SB3's classes take any value for these, and then train on nonsense or fail late. So they are checked here.
_UNCHECKED_BY_SB3 = {
    "gamma",
    "tau",
    "n_steps",
    "batch_size",
    "buffer_size",
    "learning_rate",
    "learning_starts",
    "gradient_steps",
    "target_update_interval",
    "exploration_fraction",
    "exploration_initial_eps",
    "exploration_final_eps",
}


def from_config(
    env: str,
    algo: str,
    variant: str,
    seeds: Sequence[int],
    changes: Entry,
    episodes: int,
    config: str | None = None,
    packages: Sequence[str] = (),
) -> Case:
    """Make the case for a zoo id on an environment.

    The config is read here, once. So the workers need no copy of it, and an edit does not reach a running study.

    :param changes: Settings that replace the config's.
    :param episodes: How many episodes a score is the mean of.
    :param config: A config in place of the id's own.
    :param packages: The user's modules, which each run imports.
    """
    zoo.register()
    if algo in zoo.ZOO_IDS:
        entry = _read_entry(env, algo, config, changes)
    else:  # The zoo's own manager would write the changes into a config that is a module.
        entry = {**_read_entry(env, algo, config, None), **changes}
        entry["n_timesteps"] = checked("n_timesteps", entry.get("n_timesteps"), integer(1))
        for name in changes.keys() & _UNCHECKED_BY_SB3:
            # This package's check of `gamma` would let a schedule pass.
            checked(name, entry[name], number(0, 1) if name == "gamma" else DECLARED[name].check)
    settings = {**_describe(entry, config), "episodes": episodes}
    return Case(env, algo, variant, seeds, settings, partial(_train, env, algo, entry, packages, episodes))


def check(case: Case) -> None:
    """Build the environment and the model of a case from ``from_config``, which is when most mistakes show."""
    case.train(0, only_build=True)  # type: ignore[call-arg]


def _read_entry(env: str, algo: str, config: str | None, changes: Entry | None) -> Entry:
    """Give the entry that ``sb3-ext train`` would save with such a run."""
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        manager = ExperimentManager(argparse.Namespace(), algo, env, folder, hyperparams=changes, config=config)
        _, entry = manager.read_hyperparameters()
    return dict(entry)


def _describe(entry: Entry, config: str | None) -> dict[str, object]:
    """Give an entry as plain data, with a digest of each file that it depends on, such as an expert's.

    Stored runs are found by this description, so any change to its form makes every study train again.
    """
    # Any text may be the name of a file, or of a model without its suffix.
    files = [text + suffix for text in _texts_in(entry) for suffix in ("", ".zip")]
    for folder in _texts_in(entry.get("demonstrations")):
        files += [str(path) for path in sorted(Path(folder).rglob("*"))]

    def describe_object(value: object) -> str:
        if config:  # A function's name says nothing of what it does, so the config's source counts too.
            files.append(_file_of_config(config))
        return re.sub(r" at 0x\w+", "", repr(value))

    plain_entry = json.loads(json.dumps(entry, default=describe_object))
    contents = (Path(file).read_bytes() for file in files if os.path.isfile(file))
    digests = [hashlib.sha256(content).hexdigest() for content in contents if content]
    return {"hyperparams": plain_entry, "files": digests}


def _file_of_config(config: str) -> str:
    if os.path.isfile(config):
        return config
    return str(importlib.import_module(config).__file__)


def _texts_in(value: object) -> list[str]:
    """List the strings and paths in a nested value, without the keys of its dicts."""
    return [os.fspath(part) for part in leaves(value, with_keys=False) if isinstance(part, str | os.PathLike)]


def _source_packages(env: str, entry: Entry, users_modules: Sequence[str]) -> set[str]:
    """Name the packages that a run's environment and config come from. Their code counts even if it is installed."""
    entry_point = gym.spec(env).entry_point
    env_module = getattr(entry_point, "__module__", str(entry_point))
    named_in_entry = re.findall(r"""['"](\w+)[.:]\w""", repr(entry))  # The start of any text like `module.name`.
    return {re.split("[.:]", module)[0] for module in [*users_modules, env_module, *named_in_entry]}


def _train(
    env: str, algo: str, entry: Entry, packages: Sequence[str], episodes: int, seed: int, only_build: bool = False
) -> Result:
    """Do one run, perhaps in a new process: build, train and score a model in a folder that is then deleted."""
    zoo.register()
    for package in packages:
        importlib.import_module(package)
    set_random_seed(seed)
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()), ExitStack() as envs_to_close:
        manager = _make_manager(env, algo, entry, seed, folder)
        with undone_on_failure(manager.save_path):  # The zoo's own manager would leave its files open.
            model, _ = manager.setup_experiment()
        envs_to_close.callback(model.env.close)
        if only_build:
            return {}
        source_packages = _source_packages(env, entry, packages)
        code.in_use(source_packages)  # Takes the digests now, since a file may be edited during the run.

        curve = Curve(manager.n_timesteps + getattr(manager, "offline_updates", 0))
        callbacks = [*manager.callbacks, curve]
        # Not `manager.learn`, after which an interrupted run looks like a finished one.
        if algo in zoo.ZOO_IDS:
            manager.run_phases(model, manager.n_timesteps, callback=callbacks)
        else:
            model.learn(manager.n_timesteps, callback=callbacks)

        manager.eval_env_kwargs = manager.env_kwargs  # The zoo would leave out those that a config gives.
        eval_env = envs_to_close.enter_context(closing(manager.create_envs(1, eval_env=True)))
        returns = evaluate(model, eval_env, episodes, seed=EVALUATION_SEED)
        return {
            "score": float(returns.mean()),
            "steps": model.num_timesteps,
            "curve": curve.values,
            "code": code.in_use(source_packages),
        }


def _make_manager(env: str, algo: str, entry: Entry, seed: int, folder: str) -> Any:
    """Make a silent manager that makes no evaluations, and takes all its settings from ``entry``."""
    empty_config = Path(folder, "empty.yml")
    empty_config.write_text(json.dumps({env: {}}))
    return ExperimentManager(
        argparse.Namespace(env_kwargs=None),
        algo,
        env,
        folder,
        seed=seed,
        hyperparams=copy.deepcopy(entry),
        config=str(empty_config),
        eval_freq=-1,
        verbose=0,
    )
