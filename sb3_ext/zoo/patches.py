"""All that this package replaces in rl_zoo3, and all its private names that it uses.

tests/zoo/test_patches.py says which of them a new version of the zoo has moved.
"""

import argparse
import glob
import io
import json
import os
import pickle
import re
import runpy
import shutil
import subprocess
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from types import SimpleNamespace
from typing import IO, Any

import rl_zoo3
import yaml
from rl_zoo3 import exp_manager, utils
from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.utils import SimpleLinearSchedule, create_test_env, get_model_path
from stable_baselines3.common import callbacks, monitor, save_util
from stable_baselines3.common.save_util import json_to_data
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, vec_normalize

from sb3_ext.evaluation.episodes import Step, episode_loop
from sb3_ext.evaluation.playing import Player, with_fixed_statistics
from sb3_ext.normalization import restoring
from sb3_ext.saving import unpickling
from sb3_ext.saving.archive import FileError
from sb3_ext.utils.patching import replaced
from sb3_ext.zoo import run_files, runs
from sb3_ext.zoo.yaml_files import Entry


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


def install(ids: Collection[str], manager: type, names: Mapping[str, object]) -> None:
    """For good: runs of ``ids`` get ``manager``, and configs can use ``names``."""
    for module in (exp_manager, utils):  # The zoo evaluates strings in the globals of these two.
        vars(module).update(names)

    def new(cls: type, args: object = None, algo: str | None = None, *more: object, **keywords: object) -> object:
        return object.__new__(_adapted(cls, manager) if algo in ids else cls)

    # Scripts hold the class itself, perhaps imported earlier or subclassed, so the class has to choose.
    ExperimentManager.__new__ = staticmethod(new)  # type: ignore[assignment, method-assign]


@cache
def _adapted(cls: type, manager: type) -> type:
    if issubclass(cls, manager):
        return cls
    return manager if issubclass(manager, cls) else type(cls.__name__, (cls, manager), {})


@contextmanager
def undone_on_failure(folder: str) -> Iterator[None]:
    """If setting up a run fails, close what it opened and remove its folder, unless that was there before.

    ``enjoy`` would take a folder that is left for the latest run, and Windows cannot delete a file that is open.
    """
    is_new = not os.path.exists(folder)
    opened: list[VecEnv | monitor.ResultsWriter] = []

    def recording(make: Callable) -> Callable:
        def make_and_record(*args: object, **keywords: object) -> object:
            opened.append(make(*args, **keywords))
            return opened[-1]

        return make_and_record

    try:
        with (
            replaced(exp_manager, make_vec_env=recording(exp_manager.make_vec_env)),
            # If a wrapper fails, its Monitor has opened a file, and there is no environment to close.
            replaced(monitor, ResultsWriter=recording(monitor.ResultsWriter)),
        ):
            yield
    except BaseException:
        for each in reversed(opened):
            with suppress(Exception):  # The error to report is the run's own.
                each.close()
        if is_new:
            shutil.rmtree(folder, ignore_errors=True)
        raise


def run_script(script: str, arguments: list[str], parse: Callable, ids: Collection[str]) -> None:
    """Run ``python -m rl_zoo3.<script>`` in this process, with ``parse(parser, verb, arguments)`` for its flags."""
    verb, call = script.rpartition(".")[2], subprocess.call
    passed_on: list[str] = []
    loading: dict[str, bool] = {}

    def parse_args(parser: argparse.ArgumentParser) -> argparse.Namespace:
        until_parsed.close()
        args = parse(parser, verb, arguments)
        allow_pickle = getattr(args, "allow_pickle", False)
        if not allow_pickle and (verb != "train" or args.trained_agent or args.resume):
            until_done.enter_context(_pickles_as_data(everywhere=verb == "plot_from_file"))
        if verb == "record_training":
            passed_on.extend(["--allow-pickle"] * allow_pickle)
        elif verb in ("enjoy", "record_video"):
            loading["allow_pickle"] = allow_pickle
        return args

    def set_up(manager: ExperimentManager, original: Callable = ExperimentManager.setup_experiment) -> object:
        with undone_on_failure(manager.save_path):  # For the zoo's own ids too.
            return original(manager)

    def record_here(command: list[str], **options: Any) -> int:
        if command[:3] != ["python", "-m", "rl_zoo3.record_video"]:
            return call(command, **options)
        run_script("record_video", command[3:] + passed_on, parse, ids)  # A new process would not know the ids.
        return 0

    with ExitStack() as until_parsed, ExitStack() as until_done, warnings.catch_warnings():
        # Each script builds its parser and uses it at once, so this is the only moment to reach it.
        until_parsed.enter_context(replaced(argparse.ArgumentParser, parse_args=parse_args))
        until_done.enter_context(replaced(utils, glob=SimpleNamespace(glob=_in_folder)))
        until_done.enter_context(replaced(monitor, glob=_in_folder))
        if verb == "train":
            until_done.enter_context(replaced(ExperimentManager, setup_experiment=set_up))
        elif verb == "record_training":
            until_done.enter_context(replaced(subprocess, call=record_here))
        elif verb in ("enjoy", "record_video"):
            until_done.enter_context(_playing(ids, loading))
        warnings.filterwarnings("ignore", ".*found in sys.modules", RuntimeWarning)
        runpy.run_module(f"rl_zoo3.{script}", run_name="__main__")


@contextmanager
def evaluating_whole_episodes() -> Iterator[None]:
    """In here, SB3's ``EvalCallback`` and the zoo's subclass for trials play through this package's loop.

    SB3's own never ends if the environment does not, or if a config's wrapper ends episodes outside the ``Monitor``.
    """
    with replaced(callbacks, evaluate_policy=_evaluate_policy):
        yield


def _evaluate_policy(
    model: Any,
    env: VecEnv,
    *,
    n_eval_episodes: int,
    render: bool,
    deterministic: bool,
    callback: Callable[[dict[str, object], dict[str, object]], None],
    **unused: bool,
) -> tuple[list[float], list[int]]:
    """SB3's ``evaluate_policy``, as ``EvalCallback`` calls it: it returns each episode's return and length."""

    def on_step(step: Step) -> None:
        if render:
            env.render()

    with episode_loop(env) as loop:
        episodes = loop.play(partial(model.predict, deterministic=deterministic), n_eval_episodes, on_step=on_step)
    lengths = []
    for episode in episodes:
        callback({"info": episode.final_info, "done": True}, {})  # It collects `is_success`.
        # The zoo logs the monitor's length, which counts the frames that a wrapper skips.
        lengths.append(episode.final_info.get("episode", {}).get("l", episode.length))
    return [episode.total_reward for episode in episodes], lengths


def _in_folder(pattern: str) -> list[str]:
    """The zoo reads a folder such as ``logs[1]`` as a pattern, finds no run in it, and overwrites the first."""
    folder, name = os.path.split(pattern)
    return glob.glob(os.path.join(glob.escape(folder), name))


@contextmanager
def _pickles_as_data(everywhere: bool) -> Iterator[None]:
    """SB3 opens the models of the zoo's own ids, their buffers and every ``vecnormalize.pkl``.

    :param everywhere: Not only in SB3. That is for a script that runs no environment of the user's.
    """

    def load(file: IO[bytes]) -> object:
        try:
            return unpickling.load(file, getattr(file, "name", "An entry of the model"))
        except FileError as error:
            raise FileError(
                f"{error}. Pass --gym-packages for your classes, or --allow-pickle if you trust it."
            ) from None

    def entries(text: str, custom_objects: dict[str, object] | None = None) -> dict[str, object]:
        # SB3 would import the `module:` of an id. The others are tensors that loading makes anew.
        known: dict[str, object] = dict.fromkeys(["env", "_last_lstm_states", "weights"])
        for name, entry in json.loads(text).items():  # The zoo's `lin_X` is not on the list.
            if rate := re.search(r"SimpleLinearSchedule.*initial_value(?:=|': )([\d.e+-]+)", str(entry)):
                known[name] = SimpleLinearSchedule(rate[1])
        return json_to_data(text, {**known, **(custom_objects or {})})

    reader = SimpleNamespace(**{**vars(pickle), "load": load})
    inside = SimpleNamespace(loads=lambda content: load(io.BytesIO(content)), dumps=save_util.cloudpickle.dumps)
    with (
        replaced(save_util, pickle=reader, cloudpickle=inside, json_to_data=entries),
        replaced(vec_normalize, pickle=reader),
        replaced(pickle, load=load if everywhere else pickle.load),
    ):
        yield


@contextmanager
def _playing(ids: Collection[str], loading: dict[str, bool]) -> Iterator[None]:
    """Scripts started in here read a run as data, and play our models within their masks and their own statistics.

    The zoo keeps one file of statistics for a run, which fits only the model saved last. A killed run may have none.

    :param loading: Further arguments for our classes' ``load``.
    """
    state = env = None

    def find_model(exp_id: int, folder: str, algo: str, env_name: str, *more: Any) -> tuple[str, str, str]:
        nonlocal state
        found = get_model_path(exp_id, folder, algo, env_name, *more)
        state = runs.normalization_of(found[1]) if algo in ids else None
        return found

    def saved_entry(folder: str, **unused: bool) -> tuple[Entry, str | None]:
        saved = run_files.read(folder)
        entry = saved.get("config.yml", {"normalize": os.path.isfile(os.path.join(folder, "obs_rms.pkl"))})
        checked = {**entry, "normalize": False, **run_files.environment({**entry, "env_kwargs": None})}
        checked.update(normalize_kwargs=checked["normalize"], replay_buffer_class=str(entry.get("replay_buffer_class")))
        until_built.enter_context(replaced(yaml, UnsafeLoader=run_files.Loader))  # The script goes on to args.yml.
        return checked, folder if os.path.isdir(folder) else None

    def create_env(env_id: str, *, hyperparams: Entry, **options: Any) -> VecEnv:
        nonlocal env
        until_built.close()
        with run_files.blaming("env_kwargs"):
            run_files.data(options["env_kwargs"])
        later = {} if state is None else {"normalize": False, "frame_stack": 0}
        env = create_test_env(env_id, hyperparams={**hyperparams, **later}, **options)
        if state is not None:
            env = restoring.with_statistics(env, state, resets=True)
            env = VecFrameStack(env, hyperparams["frame_stack"]) if hyperparams.get("frame_stack") else env
        return env

    def load(cls: Any, *args: object, **keywords: object) -> Player:
        assert env is not None
        until_closed = ExitStack()
        until_closed.callback(env.close)
        player = until_closed.enter_context(with_fixed_statistics(cls.load(*args, **keywords, **loading), env))
        env.close = until_closed.close  # type: ignore[method-assign]
        return player

    algorithms = {**utils.ALGOS, **{algo: SimpleNamespace(load=partial(load, utils.ALGOS[algo])) for algo in ids}}
    shared = {"ALGOS": algorithms, "create_test_env": create_env, "get_saved_hyperparams": saved_entry}
    with (
        replaced(utils, get_model_path=find_model, **shared),
        replaced(rl_zoo3, **shared),
        ExitStack() as until_built,
    ):
        yield
