"""All that this package replaces in rl_zoo3, and all its private names that it uses.

``install`` makes the two lasting changes. Every other patch is a context manager, and leaves the zoo as it found it.
tests/zoo/test_patches.py says which of the patched names a new version of the zoo has moved.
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
from sb3_ext.utils.type_aliases import State
from sb3_ext.zoo import run_files, runs
from sb3_ext.zoo.yaml_files import Entry

# ---- The experiment manager


def _calls(name: str) -> Any:
    """Make a method that calls the method ``name`` of the same object, so that a subclass can override that one."""
    return lambda self, *args, **keywords: getattr(self, name)(*args, **keywords)


class OpenManager(ExperimentManager):
    """The zoo's manager, with public names for the private parts that a subclass reads or overrides.

    In each pair of lines, the public name gets the zoo's method, and the private name then calls the public one.
    """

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
    """Change the zoo for the rest of the process.

    :param ids: The ids for which ``ExperimentManager(...)`` is to give an instance of ``manager``.
    :param names: What the Python expressions in configs may use, by name.
    """
    for module in (exp_manager, utils):  # The zoo evaluates strings in the globals of these two.
        vars(module).update(names)

    def new(cls: type, args: object = None, algo: str | None = None, *more: object, **keywords: object) -> object:
        if algo in ids:
            cls = _combined_class(cls, manager)
        return object.__new__(cls)

    # Scripts hold the class itself, perhaps imported earlier or subclassed, so the class has to choose.
    ExperimentManager.__new__ = staticmethod(new)  # type: ignore[assignment, method-assign]


@cache
def _combined_class(cls: type, manager: type) -> type:
    """Give a class that is both ``cls``, which may be the user's subclass of the zoo's manager, and ``manager``."""
    if issubclass(cls, manager):
        return cls
    if issubclass(manager, cls):
        return manager
    return type(cls.__name__, (cls, manager), {})


@contextmanager
def undone_on_failure(folder: str) -> Iterator[None]:
    """If setting up a run fails, close what it opened and remove its folder, unless that was there before.

    ``enjoy`` would take a folder that is left for the latest run, and Windows cannot delete a file that is open.
    """
    is_new = not os.path.exists(folder)
    opened: list[VecEnv | monitor.ResultsWriter] = []

    def tracked(make: Callable) -> Callable:
        def make_and_track(*args: object, **keywords: object) -> object:
            resource = make(*args, **keywords)
            opened.append(resource)
            return resource

        return make_and_track

    try:
        with (
            replaced(exp_manager, make_vec_env=tracked(exp_manager.make_vec_env)),
            # If a wrapper fails, its Monitor has opened a file, and there is no environment to close.
            replaced(monitor, ResultsWriter=tracked(monitor.ResultsWriter)),
        ):
            yield
    except BaseException:
        for resource in reversed(opened):
            with suppress(Exception):  # The error to report is the run's own.
                resource.close()
        if is_new:
            shutil.rmtree(folder, ignore_errors=True)
        raise


# ---- Evaluations during training


@contextmanager
def evaluating_whole_episodes() -> Iterator[None]:
    """Have SB3's ``EvalCallback``, and the zoo's subclass for trials, play through this package's episode loop.

    SB3's loop never ends if the environment does not, or if a config's wrapper ends episodes outside the ``Monitor``.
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
    """Stand in for SB3's ``evaluate_policy`` as ``EvalCallback`` calls it. Give each episode's return and length."""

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


# ---- Running the zoo's scripts

# Parses a script's flags: `parse(parser, verb, arguments)`.
ParseFlags = Callable[[argparse.ArgumentParser, str, list[str]], argparse.Namespace]


def run_script(script: str, arguments: list[str], parse: ParseFlags, ids: Collection[str]) -> None:
    """Run ``python -m rl_zoo3.<script>`` in this process, under the patches that it needs.

    :param parse: Called in place of the script's ``parser.parse_args()``.
    :param ids: This package's ids.
    """
    verb = script.rpartition(".")[2]
    original_call = subprocess.call
    original_setup = ExperimentManager.setup_experiment
    allow_pickle = False  # Known only once the script has parsed its flags.

    def parse_args(parser: argparse.ArgumentParser) -> argparse.Namespace:
        nonlocal allow_pickle
        until_parsed.close()
        args = parse(parser, verb, arguments)
        allow_pickle = getattr(args, "allow_pickle", False)
        opens_saved_files = verb != "train" or args.trained_agent or args.resume
        if opens_saved_files and not allow_pickle:
            until_done.enter_context(_reading_pickles_as_data(everywhere=verb == "plot_from_file"))
        return args

    def setup_experiment(manager: ExperimentManager) -> object:
        with undone_on_failure(manager.save_path):  # For the zoo's own ids too.
            return original_setup(manager)

    def call_in_this_process(command: list[str], **options: Any) -> int:
        # record_training starts record_video for each checkpoint. A new process would not know this package's ids.
        if command[:3] != ["python", "-m", "rl_zoo3.record_video"]:
            return original_call(command, **options)
        video_arguments = command[3:]
        if allow_pickle:
            video_arguments.append("--allow-pickle")
        run_script("record_video", video_arguments, parse, ids)
        return 0

    with ExitStack() as until_parsed, ExitStack() as until_done, warnings.catch_warnings():
        # Each script builds its parser and uses it at once, so `parse_args` is the only place to reach the parser.
        until_parsed.enter_context(replaced(argparse.ArgumentParser, parse_args=parse_args))
        until_done.enter_context(replaced(utils, glob=SimpleNamespace(glob=_glob_in_literal_folder)))
        until_done.enter_context(replaced(monitor, glob=_glob_in_literal_folder))
        if verb == "train":
            until_done.enter_context(replaced(ExperimentManager, setup_experiment=setup_experiment))
        elif verb == "record_training":
            until_done.enter_context(replaced(subprocess, call=call_in_this_process))
        elif verb in ("enjoy", "record_video"):
            until_done.enter_context(_Playback(ids, lambda: allow_pickle).patched())
        warnings.filterwarnings("ignore", ".*found in sys.modules", RuntimeWarning)
        runpy.run_module(f"rl_zoo3.{script}", run_name="__main__")


def _glob_in_literal_folder(pattern: str) -> list[str]:
    """Glob with only the last part of the path as a pattern.

    The zoo would read a folder such as ``logs[1]`` as a pattern too, find no run in it, and overwrite the first.
    """
    folder, name = os.path.split(pattern)
    return glob.glob(os.path.join(glob.escape(folder), name))


@contextmanager
def _reading_pickles_as_data(everywhere: bool) -> Iterator[None]:
    """Have SB3 open pickles with the restricted unpickler, which runs no code from the file.

    It is SB3 that opens the models of the zoo's own ids, their replay buffers and every ``vecnormalize.pkl``.

    :param everywhere: Also restrict ``pickle.load`` itself. That is for a script that runs no code of the user's.
    """
    restricted_pickle = SimpleNamespace(**{**vars(pickle), "load": _load_as_data})
    restricted_cloudpickle = SimpleNamespace(
        loads=lambda content: _load_as_data(io.BytesIO(content)), dumps=save_util.cloudpickle.dumps
    )
    with (
        replaced(save_util, pickle=restricted_pickle, cloudpickle=restricted_cloudpickle, json_to_data=_json_to_data),
        replaced(vec_normalize, pickle=restricted_pickle),
        replaced(pickle, load=_load_as_data if everywhere else pickle.load),
    ):
        yield


def _load_as_data(file: IO[bytes]) -> object:
    try:
        return unpickling.load(file, getattr(file, "name", "An entry of the model"))
    except FileError as error:
        raise FileError(f"{error}. Pass --gym-packages for your classes, or --allow-pickle if you trust it.") from None


def _json_to_data(text: str, custom_objects: dict[str, object] | None = None) -> dict[str, object]:
    """Call SB3's ``json_to_data``, with stand-ins for the entries that cannot be read as data."""
    # For an `env` such as "module:Id", SB3 would import the module. The others are tensors that loading makes anew.
    stand_ins: dict[str, object] = dict.fromkeys(["env", "_last_lstm_states", "weights"])
    # The restricted unpickler does not know the class of the zoo's `lin_X`, so build that from its description.
    for name, entry in json.loads(text).items():
        schedule = re.search(r"SimpleLinearSchedule.*initial_value(?:=|': )([\d.e+-]+)", str(entry))
        if schedule:
            stand_ins[name] = SimpleLinearSchedule(schedule[1])
    return json_to_data(text, {**stand_ins, **(custom_objects or {})})


class _Playback:
    """The patches for ``enjoy`` and ``record_video``, which call the four steps below in their order.

    The run is read as data, and this package's models play within their action masks and under their own statistics.
    The zoo keeps one file of statistics for a run, which fits only the model saved last. A killed run may have none.

    :param ids: This package's ids.
    :param allows_pickle: Tells whether ``--allow-pickle`` was given, once the script has parsed its flags.
    """

    def __init__(self, ids: Collection[str], allows_pickle: Callable[[], bool]):
        self._ids = ids
        self._allows_pickle = allows_pickle
        self._normalization: State | None = None
        self._env: VecEnv | None = None
        self._until_env_is_built = ExitStack()

    @contextmanager
    def patched(self) -> Iterator[None]:
        """Put the four steps in place of the zoo's own."""
        algorithms: dict[str, object] = dict(utils.ALGOS)
        for algo in self._ids:
            algorithms[algo] = SimpleNamespace(load=partial(self._load_model, utils.ALGOS[algo]))
        # One script imports these from `rl_zoo3`, and the other from `rl_zoo3.utils`.
        shared = {"ALGOS": algorithms, "create_test_env": self._create_env, "get_saved_hyperparams": self._read_entry}
        with (
            replaced(utils, get_model_path=self._find_model, **shared),
            replaced(rl_zoo3, **shared),
            self._until_env_is_built,
        ):
            yield

    def _find_model(self, exp_id: int, folder: str, algo: str, env_name: str, *more: Any) -> tuple[str, str, str]:
        """Find the model as the zoo does, and note the statistics that it holds."""
        name_prefix, model_path, log_path = get_model_path(exp_id, folder, algo, env_name, *more)
        self._normalization = runs.saved_normalization(model_path) if algo in self._ids else None
        return name_prefix, model_path, log_path

    def _read_entry(self, folder: str, **unused: bool) -> tuple[Entry, str | None]:
        """Read the run's config as data. Return it with the folder of the zoo's statistics, if that exists."""
        entry = run_files.read(folder).get("config.yml")
        if entry is None:  # The zoo's oldest runs have no config.
            entry = {"normalize": os.path.isfile(os.path.join(folder, "obs_rms.pkl"))}
        checked = {**entry, "normalize": False, **run_files.env_settings({**entry, "env_kwargs": None})}
        checked["normalize_kwargs"] = checked["normalize"]
        checked["replay_buffer_class"] = str(entry.get("replay_buffer_class"))  # `enjoy` looks for HER in this text.
        # The script goes on to read args.yml itself.
        self._until_env_is_built.enter_context(replaced(yaml, UnsafeLoader=run_files.Loader))
        return checked, folder if os.path.isdir(folder) else None

    def _create_env(self, env_id: str, *, hyperparams: Entry, **options: Any) -> VecEnv:
        """Build the environment as the zoo does, but with the model's own statistics if it has any."""
        self._until_env_is_built.close()
        with run_files.naming_key_in_errors("env_kwargs"):
            run_files.checked_data(options["env_kwargs"])
        if self._normalization is None:
            env = create_test_env(env_id, hyperparams=dict(hyperparams), **options)
        else:  # Frames are stacked after normalising, so both are added here.
            env = create_test_env(env_id, hyperparams={**hyperparams, "normalize": False, "frame_stack": 0}, **options)
            env = restoring.with_statistics(env, self._normalization, resets=True)
            if hyperparams.get("frame_stack"):
                env = VecFrameStack(env, hyperparams["frame_stack"])
        self._env = env
        return env

    def _load_model(self, cls: Any, *args: object, **keywords: object) -> Player:
        """Load one of this package's models, as a player that lasts until the script closes the environment."""
        env = self._env
        assert env is not None
        model = cls.load(*args, **keywords, allow_pickle=self._allows_pickle())
        until_closed = ExitStack()
        until_closed.callback(env.close)
        player = until_closed.enter_context(with_fixed_statistics(model, env))
        env.close = until_closed.close  # type: ignore[method-assign]
        return player
