"""All that this package replaces in rl_zoo3, and all its private names that it uses.

tests/zoo/test_patches.py says which of them a new version of the zoo has moved.
"""

import argparse
import glob
import os
import runpy
import subprocess
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import rl_zoo3
from rl_zoo3 import exp_manager, utils
from rl_zoo3.exp_manager import EvalCallback, ExperimentManager, TrialEvalCallback
from rl_zoo3.utils import create_test_env, get_model_path
from stable_baselines3.common import monitor
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack

from sb3_ext.evaluation import Player
from sb3_ext.saving import normalization
from sb3_ext.zoo import runs


def _calls(name: str) -> Any:
    return lambda self, *args, **keywords: getattr(self, name)(*args, **keywords)


class OpenManager(ExperimentManager):
    """The zoo's manager, with public names for the private parts that a subclass reads or overrides."""

    preprocess_schedules = staticmethod(ExperimentManager._preprocess_schedules)
    _preprocess_schedules = _calls("preprocess_schedules")
    preprocess_hyperparams = ExperimentManager._preprocess_hyperparams
    _preprocess_hyperparams = _calls("preprocess_hyperparams")
    preprocess_action_noise = ExperimentManager._preprocess_action_noise
    _preprocess_action_noise = _calls("preprocess_action_noise")
    maybe_normalize = ExperimentManager._maybe_normalize
    _maybe_normalize = _calls("maybe_normalize")
    load_pretrained_agent = ExperimentManager._load_pretrained_agent
    _load_pretrained_agent = _calls("load_pretrained_agent")
    save_config = ExperimentManager._save_config
    _save_config = _calls("save_config")
    given_eval_env_kwargs = property(lambda self: self._eval_env_kwargs_args)


class _MaskedEvaluation(EvalCallback):
    def init_callback(self, model: Any) -> None:
        masked: Any = getattr(model, "use_masking", False) and Player(model, self.eval_env)
        super().init_callback(masked or model)


class _MaskedTrialEvaluation(_MaskedEvaluation, TrialEvalCallback):
    pass


def install(ids: Collection[str], manager: type, names: dict[str, Any]) -> None:
    """For good: runs of ``ids`` get ``manager``, evaluations keep to masks, and configs can use ``names``."""
    for module in (exp_manager, utils):  # The zoo evaluates strings in the globals of these two.
        vars(module).update(names)
    vars(exp_manager).update(EvalCallback=_MaskedEvaluation, TrialEvalCallback=_MaskedTrialEvaluation)

    def new(cls: type, args: Any = None, algo: str | None = None, *more: Any, **keywords: Any) -> Any:
        return object.__new__(_adapted(cls, manager) if algo in ids else cls)

    # Scripts hold the class itself, perhaps imported earlier or subclassed, so the class has to choose.
    ExperimentManager.__new__ = staticmethod(new)  # type: ignore[method-assign]


@cache
def _adapted(cls: type, manager: type) -> type:
    if issubclass(cls, manager):
        return cls
    return manager if issubclass(manager, cls) else type(cls.__name__, (cls, manager), {})


def run_script(script: str, arguments: list[str], parse: Callable, ids: Collection[str]) -> None:
    """Run ``python -m rl_zoo3.<script>`` in this process, with ``parse(parser, verb, arguments)`` for its flags."""
    verb, call = script.rpartition(".")[2], subprocess.call

    def parse_args(parser: argparse.ArgumentParser) -> argparse.Namespace:
        until_parsed.close()
        return parse(parser, verb, arguments)

    def record_here(command: list[str], **options: Any) -> int:
        if command[:3] != ["python", "-m", "rl_zoo3.record_video"]:
            return call(command, **options)
        run_script("record_video", command[3:], parse, ids)  # A new process would not know the ids.
        return 0

    with ExitStack() as until_parsed, ExitStack() as until_done, warnings.catch_warnings():
        # Each script builds its parser and uses it at once, so this is the only moment to reach it.
        until_parsed.enter_context(_replaced(argparse.ArgumentParser, parse_args=parse_args))
        until_done.enter_context(_replaced(utils, glob=SimpleNamespace(glob=_in_folder)))
        until_done.enter_context(_replaced(monitor, glob=_in_folder))
        if verb == "record_training":
            until_done.enter_context(_replaced(subprocess, call=record_here))
        elif verb in ("enjoy", "record_video"):
            until_done.enter_context(_playing(ids))
        warnings.filterwarnings("ignore", ".*found in sys.modules", RuntimeWarning)
        runpy.run_module(f"rl_zoo3.{script}", run_name="__main__")


def _in_folder(pattern: str) -> list[str]:
    """The zoo reads a folder such as ``logs[1]`` as a pattern, finds no run in it, and overwrites the first."""
    folder, name = os.path.split(pattern)
    return glob.glob(os.path.join(glob.escape(folder), name))


@contextmanager
def _playing(ids: Collection[str]) -> Iterator[None]:
    """Scripts started in here play our models within their masks, and with the statistics saved in them.

    The zoo keeps one file of statistics for a run, which fits only the model saved last. A killed run may have none.
    """
    state = env = None

    def find_model(exp_id: int, folder: str, algo: str, env_name: str, *more: Any) -> tuple[str, str, str]:
        nonlocal state
        found = get_model_path(exp_id, folder, algo, env_name, *more)
        runs.saved_settings(os.path.join(found[2], env_name))  # The zoo's own errors would not name the file.
        state = runs.normalization_of(found[1]) if algo in ids else None
        return found

    def create_env(env_id: str, *, hyperparams: dict[str, Any], **options: Any) -> VecEnv:
        nonlocal env
        later = {} if state is None else {"normalize": False, "frame_stack": 0}
        env = create_test_env(env_id, hyperparams={**hyperparams, **later}, **options)
        if state is not None:
            env = normalization.attach(env, state, resets=True)
            env = VecFrameStack(env, hyperparams["frame_stack"]) if hyperparams.get("frame_stack") else env
        return env

    def load(cls: Any, *args: Any, **keywords: Any) -> Player:
        assert env is not None
        return Player(cls.load(*args, **keywords), env)

    algorithms = {**utils.ALGOS, **{algo: SimpleNamespace(load=partial(load, utils.ALGOS[algo])) for algo in ids}}
    with (
        _replaced(utils, ALGOS=algorithms, create_test_env=create_env, get_model_path=find_model),
        _replaced(rl_zoo3, ALGOS=algorithms, create_test_env=create_env),
    ):
        yield


@contextmanager
def _replaced(owner: Any, **values: Any) -> Iterator[None]:
    with ExitStack() as stack:
        for name, value in values.items():
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield
