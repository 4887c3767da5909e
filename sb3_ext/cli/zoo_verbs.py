"""The verbs that are rl_zoo3's own scripts, run in this process with this package's ids.

The scripts would empty or overwrite the place where their videos and plots go. So they are sent to a scratch folder,
and ``outputs`` copies the files from there to where the user asked for them.
"""

import argparse
import os
import re
import shutil
import tempfile
from pathlib import Path

from sb3_ext import zoo
from sb3_ext.cli import outputs, zoo_flags
from sb3_ext.utils.extras import require

_PLOT_VERBS = ("plot_train", "all_plots", "plot_from_file")
_VIDEO_VERBS = ("record_video", "record_training")
# Any character that a shell might not read as part of a path.
_SHELL_SYNTAX = re.compile(rf"[^\w.,:+=@~{re.escape(os.sep)}-]")


def run(verb: str, arguments: list[str]) -> None:
    """Run the zoo's script for a verb."""
    if verb in _PLOT_VERBS:
        require("zoo", verb, "seaborn", "scipy")
    elif verb in _VIDEO_VERBS:
        require("zoo", verb, "moviepy")
    else:
        require("zoo", verb)
    zoo.register()
    from sb3_ext.zoo import patches

    script = f"plots.{verb}" if verb in _PLOT_VERBS else verb
    with tempfile.TemporaryDirectory() as scratch:
        redirection = _Redirection(verb, scratch)
        patches.run_script(script, arguments, redirection.parse, zoo.ZOO_IDS)
        redirection.deliver()


class _Redirection:
    """Sends a script's videos or plot to a scratch folder, and remembers where the user wants them."""

    def __init__(self, verb: str, scratch: str):
        self._verb = verb
        self._scratch = scratch
        self._target: Path | None = None  # A folder for videos, a file for a plot, or None if nothing is written.

    def parse(self, parser: argparse.ArgumentParser, script: str, arguments: list[str]) -> argparse.Namespace:
        """Parse a script's flags, and point its output at the scratch folder.

        :param script: The verb, or ``record_video`` when ``record_training`` runs that for a checkpoint.
        """
        if self._verb in _PLOT_VERBS:
            args = zoo_flags.parse_for_plots(parser, script, arguments)
            if getattr(args, "output", None):
                self._redirect_plot(args)
        else:
            args = zoo_flags.parse(parser, script, arguments)
            if self._verb in _VIDEO_VERBS and script == self._verb:
                self._redirect_videos(args)
        return args

    def _redirect_plot(self, args: argparse.Namespace) -> None:
        if self._verb == "all_plots":  # It adds the suffix itself.
            self._target = Path(f"{args.output}.pkl")
            args.output = os.path.join(self._scratch, "results")
        else:
            self._target = Path(args.output)
            args.output = os.path.join(self._scratch, f"figure.{args.format}")
        outputs.check_replaceable([self._target])

    def _redirect_videos(self, args: argparse.Namespace) -> None:
        self._target = _video_folder(args)
        args.output_folder = self._scratch
        if self._verb == "record_training":
            _check_ffmpeg_can_run(self._scratch)
            outputs.check_replaceable([self._target / "training.mp4"])
            if args.gif:
                outputs.check_replaceable([self._target / "training.gif"])

    def deliver(self) -> None:
        """Copy what the script wrote to where the user asked for it."""
        if self._target is None:
            return
        files = {}
        for source in Path(self._scratch).iterdir():
            path = self._target / source.name if self._verb in _VIDEO_VERBS else self._target
            files[path] = source.read_bytes()
        if self._verb == "record_training" and self._target / "training.mp4" not in files:
            raise OSError("ffmpeg could not join the videos. Its own messages, above, say why.")
        outputs.write(files)
        for path in sorted(files):
            print(f"Moved to {path}")


def _video_folder(args: argparse.Namespace) -> Path:
    """Give the folder that the zoo would write to: that of ``-o``, or else ``videos`` in the run's folder."""
    from rl_zoo3.utils import get_latest_run_id

    if args.output_folder:
        return Path(args.output_folder)
    algo_folder = os.path.join(args.folder, args.algo)
    run_number = args.exp_id or get_latest_run_id(algo_folder, args.env)
    if run_number > 0:
        return Path(algo_folder, f"{args.env}_{run_number}", "videos")
    return Path(algo_folder, "videos")


def _check_ffmpeg_can_run(folder: str) -> None:
    """Raise unless the zoo can join the videos in ``folder``, which it does with a shell command."""
    if shutil.which("ffmpeg") is None:
        raise OSError("record_training joins its videos with the program ffmpeg, which is not on the PATH. Install it.")
    unsafe = _SHELL_SYNTAX.search(folder)
    if unsafe:
        raise OSError(f"The zoo gives {folder} to a shell unquoted. Set TMPDIR to a folder without {unsafe[0]!r}.")
