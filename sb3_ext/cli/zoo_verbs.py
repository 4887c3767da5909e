"""Runs rl_zoo3's own scripts, with this package's ids."""

import argparse
import runpy
import shutil
import subprocess
import warnings
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

from sb3_ext import zoo
from sb3_ext.cli import parsing
from sb3_ext.cli.parsing import UsageError

_PLOTS = ("plot_train", "all_plots", "plot_from_file")
_VIDEOS = ("record_video", "record_training")
# How a run began, which its checkpoint and its saved config already reflect.
_NOT_RESUMED = ("n_timesteps", "hyperparams", "trained_agent", "trial_id", "resume")


def run(verb: str, arguments: list[str]) -> None:
    zoo._require(*(("seaborn", "scipy") if verb in _PLOTS else ("moviepy",) if verb in _VIDEOS else ()))
    zoo.register()
    with ExitStack() as until_parsed, ExitStack() as until_done, warnings.catch_warnings():

        def parse_args(parser: argparse.ArgumentParser) -> argparse.Namespace:
            until_parsed.close()
            return parsing.parse(parser, verb, arguments) if verb in _PLOTS else _parse(parser, verb, arguments)

        # Each script builds its parser and uses it at once, so this is the only moment to reach it.
        until_parsed.enter_context(patch.object(argparse.ArgumentParser, "parse_args", parse_args))
        if verb == "record_training":
            until_done.enter_context(patch.object(subprocess, "call", _record_video))
        warnings.filterwarnings("ignore", ".*found in sys.modules", RuntimeWarning)
        runpy.run_module(f"rl_zoo3.plots.{verb}" if verb in _PLOTS else f"rl_zoo3.{verb}", run_name="__main__")


def _record_video(command: list[str]) -> int:
    """In place of ``python -m rl_zoo3.record_video ...``, which would not know the ids."""
    run("record_video", command[command.index("rl_zoo3.record_video") + 1 :])
    return 0


def _parse(parser: argparse.ArgumentParser, verb: str, arguments: list[str]) -> argparse.Namespace:
    options = parser._option_string_actions
    if "--gym-packages" not in options:
        parsing.add_gym_packages(parser)
    early = argparse.ArgumentParser(add_help=False)
    early.add_argument("--algo", nargs="?")
    early.add_argument("--resume", nargs="?")
    first = early.parse_known_args(arguments)[0]
    if verb == "train":
        parser.add_argument("--resume", metavar="RUN_FOLDER", help="Go on with a run from its last checkpoint")
        if first.resume:
            parser.set_defaults(**_resumed_arguments(first.resume))
    if (first.algo or parser.get_default("algo")) in zoo._IDS:
        if verb == "train":
            options["--hyperparams"].type = _as_python
        else:
            parser.set_defaults(folder="logs")  # The zoo's default is its published agents, which it would download.

    args = parsing.parse(parser, verb, arguments)
    parsing.env_spec(getattr(args.env, "gym_id", args.env), args.gym_packages)
    if verb == "train" and args.resume:
        for name in ("algo", "env", "conf_file", "trained_agent"):
            if getattr(args, name) != parser.get_default(name):
                raise UsageError(f"--resume takes --{name.replace('_', '-')} from the run: leave it out")
    if verb == "record_training" and shutil.which("ffmpeg") is None:
        raise OSError("record_training joins its videos with the program ffmpeg, which is not on the PATH")
    return args


def _resumed_arguments(folder: str) -> dict[str, Any]:
    from sb3_ext.zoo.runs import Run

    saved = Run(folder).arguments
    if saved["algo"] not in zoo._IDS:
        raise UsageError(f"--resume is for sb3_ext's ids, and {folder} is a run of the zoo's `{saved['algo']}`")
    return {name: value for name, value in saved.items() if name not in _NOT_RESUMED}


def _as_python(item: str) -> str:
    """The zoo evaluates the value of ``name:value``. Quote all but plain data, so it means what it would in YAML."""
    name, colon, value = item.partition(":")
    if not colon or not value:
        raise argparse.ArgumentTypeError(f"{item!r} must be NAME:VALUE, as in gamma:0.9")
    plain = {"true": True, "false": False, "null": None, "dict": dict, "int": int, "float": float}
    try:
        result = eval(value, {"__builtins__": plain})
    except (NameError, SyntaxError):
        result = value
    return item if isinstance(result, float) else f"{name}:{result!r}"  # The `repr` of infinity is not Python.
