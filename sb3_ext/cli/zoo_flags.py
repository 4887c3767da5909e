"""The flags of rl_zoo3's scripts: what is added to them, and the mistakes that the scripts would not explain."""

import argparse
import os
import re
import shutil
from pathlib import Path
from typing import Any

import torch as th

from sb3_ext import zoo
from sb3_ext._checks import nearest
from sb3_ext.cli import parsing
from sb3_ext.cli.parsing import UsageError

# How a run began, which its checkpoint and its saved config already reflect.
_NOT_RESUMED = ("n_timesteps", "hyperparams", "trained_agent", "trial_id", "resume")
_COUNTS = ("n_envs", "n_eval_envs", "eval_episodes", "n_evaluations")
_SHELL_SYNTAX = re.compile(rf"[^\w.,:+=@{re.escape(os.sep)}-]")
_RECORDED = re.compile(r"(final-model|best-model|checkpoint-\d+)-.*\.mp4|training\.(mp4|gif)")


def parse(parser: argparse.ArgumentParser, verb: str, arguments: list[str]) -> argparse.Namespace:
    """For the verbs that train or play."""
    options = parser._option_string_actions
    if "--gym-packages" not in options:
        parsing.add_gym_packages(parser)
    early = argparse.ArgumentParser(add_help=False)
    early.add_argument("--algo", nargs="?")
    early.add_argument("--resume", nargs="?", type=Path)
    first = early.parse_known_args(arguments)[0]
    if verb == "train":
        parser.add_argument("--resume", metavar="RUN_FOLDER", help="Go on with a run from its last checkpoint")
        if first.resume:
            parser.set_defaults(**_resumed_arguments(first.resume))
    ours = (first.algo or parser.get_default("algo")) in zoo._IDS
    if ours:
        types: dict[str, Any] = {"--hyperparams": _as_python, "--env-kwargs": _python, "--eval-env-kwargs": _python}
        types.update({"--device": _device, "--storage": _storage})
        for flag in types.keys() & options.keys():
            options[flag].type = types[flag]
        if verb != "train":
            parser.set_defaults(folder="logs")  # The zoo's default is its published agents, which it would download.

    args = parsing.parse(parser, verb, arguments)
    parsing.env_spec(getattr(args.env, "gym_id", args.env), args.gym_packages)
    for name in _COUNTS if ours else ():
        if (count := getattr(args, name, None)) is not None and count < 1:
            raise UsageError(f"--{name.replace('_', '-')} must be at least 1, not {count}")
    if verb == "train" and args.resume:
        for name in ("algo", "env", "env_kwargs", "conf_file", "trained_agent"):
            if getattr(args, name) != parser.get_default(name):
                raise UsageError(f"--resume takes --{name.replace('_', '-')} from the run: leave it out")
    if verb == "record_training":
        # ffmpeg would read a relative path from inside the output folder.
        args.output_folder = args.output_folder and os.path.abspath(args.output_folder)
        _check_recording(args.output_folder, args.folder)
    return args


def parse_for_plots(parser: argparse.ArgumentParser, verb: str, arguments: list[str]) -> argparse.Namespace:
    for flag in ("-i",) if verb == "plot_from_file" else ("-a", "-e", "-f"):
        parser._option_string_actions[flag].required = True
    args = parsing.parse(parser, verb, arguments)
    if verb == "plot_train":
        _check_runs([args.exp_folder], [args.algo], args.env)
    elif verb == "all_plots":
        _check_runs(args.exp_folders, [algo.lower() for algo in args.algos], args.env)
    return args


def _check_runs(folders: list[str], algos: list[str], envs: list[str]) -> None:
    """The zoo would draw nothing for a misspelt name, and give it a score of 0."""
    from rl_zoo3 import ALGOS

    if set(algos) <= ALGOS.keys() - zoo._IDS.keys():
        return
    found = [path for folder in folders for path in Path(folder).glob("*/*") if path.is_dir()]
    ids, where = {path.parent.name for path in found}, ", ".join(folders)
    for algo in algos:
        if algo not in ids:
            raise UsageError(f"There are no runs of `{algo}` in {where}.{nearest(algo, ids)}")
    names = [path.name for path in found if path.parent.name in algos]
    for env in envs:
        if not any(env in name for name in names):
            hint = nearest(env, (name.rpartition("_")[0] for name in names))
            raise UsageError(f"There are no runs of {', '.join(algos)} on `{env}` in {where}.{hint}")


def _check_recording(output: str | None, logs: str) -> None:
    if shutil.which("ffmpeg") is None:
        raise OSError("record_training joins its videos with the program ffmpeg, which is not on the PATH")
    folder = output or os.path.abspath(logs)
    if found := _SHELL_SYNTAX.search(folder):
        raise UsageError(
            f"The zoo's record_training gives its folder to a shell unquoted, and {folder} has {found[0]!r} in it. "
            "Give -o a full path of letters, digits, dots, dashes and underscores."
        )
    for path in Path(output).glob("*") if output else ():
        if not _RECORDED.fullmatch(path.name):
            raise FileExistsError(f"record_training empties its output folder, which holds {path}. Give a new folder.")


def _resumed_arguments(folder: Path) -> dict[str, Any]:
    from sb3_ext.zoo.runs import Run

    saved = Run(folder).arguments
    if saved["algo"] not in zoo._IDS:
        raise UsageError(f"--resume is for sb3_ext's ids, and {folder} is a run of the zoo's `{saved['algo']}`")
    return {name: value for name, value in saved.items() if name not in _NOT_RESUMED}


def _device(text: str) -> str:
    try:
        th.device("cpu" if text == "auto" else text)
    except RuntimeError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a device, such as auto, cpu, cuda or cuda:0") from None
    return text


def _storage(text: str) -> str:
    if not text.endswith(".log") and "://" not in text:
        raise argparse.ArgumentTypeError(f"{text!r} must end in .log, or be a URL such as sqlite:///study.db")
    return text


def _name_and_value(item: str) -> tuple[str, str]:
    name, _, value = item.partition(":")
    if not value:
        raise argparse.ArgumentTypeError(f"{item!r} must be NAME:VALUE")
    return name, value


def _python(item: str) -> str:
    """``name:value``, if the zoo can evaluate the value."""
    from rl_zoo3 import utils

    name, value = _name_and_value(item)
    try:
        eval(value, dict(vars(utils)))
    except Exception as error:
        raise argparse.ArgumentTypeError(
            f"{value!r} is not a Python value ({error}). Text needs inner quotes, as in \"{name}:'text'\""
        ) from None
    return item


def _as_python(item: str) -> str:
    """The zoo evaluates the value of ``name:value``. Quote all but plain data, so it means what it would in YAML."""
    name, value = _name_and_value(item)
    plain = {"true": True, "false": False, "null": None, "dict": dict, "int": int, "float": float}
    try:
        result = eval(value, {"__builtins__": plain})
    except Exception:
        result = value
    return item if isinstance(result, float) else f"{name}:{result!r}"  # The `repr` of infinity is not Python.
