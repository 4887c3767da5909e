"""Cases that train from the zoo's configs."""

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

# Every model is scored from the same starts.
EVALUATION_SEED = 10_000
# SB3 takes any value for these, and then trains on nonsense or fails late.
_CHECKED_FOR_STOCK = {
    *("gamma", "tau", "n_steps", "batch_size", "buffer_size", "learning_rate", "learning_starts", "gradient_steps"),
    *("target_update_interval", "exploration_fraction", "exploration_initial_eps", "exploration_final_eps"),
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
    """The config is read here, once. So workers need no copy of it, and an edit does not reach a running study."""
    zoo.register()
    ours = algo in zoo._IDS
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        # The zoo's own manager would write the changes into a config that is a module.
        given = changes if ours else None
        manager = ExperimentManager(argparse.Namespace(), algo, env, folder, hyperparams=given, config=config)
        entry = dict(manager.read_hyperparameters()[1])
    if not ours:
        entry.update(changes)
        entry["n_timesteps"] = checked("n_timesteps", entry.get("n_timesteps"), integer(1))
        for name in changes.keys() & _CHECKED_FOR_STOCK:
            checked(name, entry[name], number(0, 1) if name == "gamma" else DECLARED[name].check)
    settings = {**_described(entry, config), "episodes": episodes}
    return Case(env, algo, variant, seeds, settings, partial(_train, env, algo, entry, packages, episodes))


def check(case: Case) -> None:
    """Build the environment and the model, which is when most mistakes show."""
    case.train(0, only_build=True)  # type: ignore[call-arg]


def _described(entry: Entry, config: str | None) -> dict[str, object]:
    """The entry as plain data, with a digest of each file that it depends on, such as an expert's."""
    files = [text + suffix for text in _texts(entry) for suffix in ("", ".zip")]
    for folder in _texts(entry.get("demonstrations")):
        files += map(str, sorted(Path(folder).rglob("*")))

    def name_of(value: object) -> str:
        if config:  # A name says nothing of what a function does.
            files.append(config if os.path.isfile(config) else str(importlib.import_module(config).__file__))
        return re.sub(r" at 0x\w+", "", repr(value))

    plain = json.loads(json.dumps(entry, default=name_of))
    contents = (Path(file).read_bytes() for file in files if os.path.isfile(file))
    digests = [hashlib.sha256(content).hexdigest() for content in contents if content]
    return {"hyperparams": plain, "files": digests}


def _texts(value: object) -> list[str]:
    return [os.fspath(part) for part in leaves(value, with_keys=False) if isinstance(part, str | os.PathLike)]


def _packages(env: str, entry: Entry, named: Sequence[str]) -> set[str]:
    """Those that a run's environment and config come from, whose code counts even if it is installed."""
    maker = gym.spec(env).entry_point
    modules = [*named, getattr(maker, "__module__", str(maker)), *re.findall(r"""['"](\w+)[.:]\w""", repr(entry))]
    return {re.split("[.:]", module)[0] for module in modules}


def _train(
    env: str, algo: str, entry: Entry, packages: Sequence[str], episodes: int, seed: int, only_build: bool = False
) -> Result:
    zoo.register()
    for package in packages:
        importlib.import_module(package)
    set_random_seed(seed)
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()), ExitStack() as stack:
        (empty := Path(folder, "empty.yml")).write_text(json.dumps({env: {}}))
        options = {"hyperparams": copy.deepcopy(entry), "config": str(empty), "eval_freq": -1, "verbose": 0}
        manager: Any = ExperimentManager(argparse.Namespace(env_kwargs=None), algo, env, folder, seed=seed, **options)  # type: ignore[arg-type]
        with undone_on_failure(manager.save_path):  # The zoo's own manager would leave its files open.
            model = manager.setup_experiment()[0]
        stack.callback(model.env.close)
        if only_build:
            return {}
        code.in_use(sources := _packages(env, entry, packages))  # Now, since a file may be edited during the run.
        curve = Curve(manager.n_timesteps + getattr(manager, "offline_updates", 0))
        # Not `manager.learn`, after which an interrupted run looks like a finished one.
        learn = partial(manager.run_phases, model) if algo in zoo._IDS else model.learn
        learn(manager.n_timesteps, callback=[*manager.callbacks, curve])
        manager.eval_env_kwargs = manager.env_kwargs  # The zoo would leave out those of a config.
        scored = stack.enter_context(closing(manager.create_envs(1, eval_env=True)))
        score = float(evaluate(model, scored, episodes, seed=EVALUATION_SEED).mean())
        return {"score": score, "steps": model.num_timesteps, "curve": curve.values, "code": code.in_use(sources)}
