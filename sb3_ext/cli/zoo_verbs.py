"""Runs rl_zoo3's own scripts, with this package's ids."""

import argparse
import runpy
import subprocess
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest.mock import patch

from sb3_ext import zoo
from sb3_ext.cli import zoo_flags

_PLOTS = ("plot_train", "all_plots", "plot_from_file")
_VIDEOS = ("record_video", "record_training")


def run(verb: str, arguments: list[str]) -> None:
    zoo._require(*(("seaborn", "scipy") if verb in _PLOTS else ("moviepy",) if verb in _VIDEOS else ()))
    zoo.register()
    from sb3_ext.zoo import playing, runs

    with ExitStack() as until_parsed, ExitStack() as until_done, warnings.catch_warnings():

        def parse_args(parser: argparse.ArgumentParser) -> argparse.Namespace:
            until_parsed.close()
            return (zoo_flags.parse_for_plots if verb in _PLOTS else zoo_flags.parse)(parser, verb, arguments)

        # Each script builds its parser and uses it at once, so this is the only moment to reach it.
        until_parsed.enter_context(patch.object(argparse.ArgumentParser, "parse_args", parse_args))
        if verb == "record_training":
            until_done.enter_context(patch.object(subprocess, "call", partial(_call, subprocess.call)))
        elif verb in ("enjoy", "record_video"):
            until_done.enter_context(playing.own_statistics())
            until_done.enter_context(runs.reading())
        warnings.filterwarnings("ignore", ".*found in sys.modules", RuntimeWarning)
        runpy.run_module(f"rl_zoo3.plots.{verb}" if verb in _PLOTS else f"rl_zoo3.{verb}", run_name="__main__")


def _call(call: Callable[..., int], command: list[str], **options: Any) -> int:
    """Runs ``python -m rl_zoo3.record_video ...`` in this process, which knows the ids, and the rest with ``call``."""
    if command[:3] != ["python", "-m", "rl_zoo3.record_video"]:
        return call(command, **options)
    run("record_video", command[3:])
    return 0
