"""Runs rl_zoo3's own scripts, with this package's ids."""

import argparse
import os
import re
import shutil
import tempfile
from pathlib import Path

from sb3_ext import zoo
from sb3_ext.cli import outputs, zoo_flags
from sb3_ext.utils.extras import require

_PLOTS = ("plot_train", "all_plots", "plot_from_file")
_VIDEOS = ("record_video", "record_training")
_SHELL_SYNTAX = re.compile(rf"[^\w.,:+=@~{re.escape(os.sep)}-]")


def run(verb: str, arguments: list[str]) -> None:
    """The scripts write videos and plots to a scratch folder, since they would empty or overwrite any other."""
    require("zoo", verb, *(("seaborn", "scipy") if verb in _PLOTS else ("moviepy",) if verb in _VIDEOS else ()))
    zoo.register()
    from sb3_ext.zoo import patches

    target: Path | None = None

    def parse(parser: argparse.ArgumentParser, script: str, arguments: list[str]) -> argparse.Namespace:
        nonlocal target
        args = (zoo_flags.parse_for_plots if verb in _PLOTS else zoo_flags.parse)(parser, script, arguments)
        if verb in _VIDEOS and script == verb:  # record_training goes on to run record_video.
            target, args.output_folder = _video_folder(args), scratch
            if verb == "record_training":
                _check_ffmpeg(scratch)
                outputs.check([target / "training.mp4", *[target / "training.gif"] * args.gif])
        elif verb in _PLOTS and getattr(args, "output", None):
            target = Path(f"{args.output}.pkl" if verb == "all_plots" else args.output)
            args.output = os.path.join(scratch, "results" if verb == "all_plots" else f"figure.{args.format}")
            outputs.check([target])
        return args

    with tempfile.TemporaryDirectory() as scratch:
        patches.run_script(f"plots.{verb}" if verb in _PLOTS else verb, arguments, parse, zoo._IDS)
        if target is not None:
            files = {path: target / path.name if verb in _VIDEOS else target for path in Path(scratch).iterdir()}
            if verb == "record_training" and target / "training.mp4" not in files.values():
                raise OSError("ffmpeg could not join the videos")
            outputs.deliver(files)
            print(*(f"Moved to {path}" for path in sorted(files.values())), sep="\n")


def _video_folder(args: argparse.Namespace) -> Path:
    from rl_zoo3.utils import get_latest_run_id

    runs = os.path.join(args.folder, args.algo)
    number = args.exp_id or get_latest_run_id(runs, args.env)
    return Path(args.output_folder or Path(runs, f"{args.env}_{number}" if number > 0 else "", "videos"))


def _check_ffmpeg(folder: str) -> None:
    if shutil.which("ffmpeg") is None:
        raise OSError("record_training joins its videos with the program ffmpeg, which is not on the PATH")
    if found := _SHELL_SYNTAX.search(folder):
        raise OSError(f"The zoo gives {folder} to a shell unquoted. Set TMPDIR to a folder without {found[0]!r}.")
