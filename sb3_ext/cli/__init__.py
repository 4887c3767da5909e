"""The ``sb3-ext`` command. Only ``main`` is public."""

import importlib
import os
import re
import sys
import traceback
from collections.abc import Sequence

import gymnasium as gym

from sb3_ext._version import __version__
from sb3_ext.cli.parsing import UsageError
from sb3_ext.utils.checks import nearest
from sb3_ext.zoo import _IDS, imports

__all__ = ["main"]

# Each verb's module, which has `run(verb, arguments)`, and its line in the help.
_VERBS = {
    "train": ("zoo_verbs", "train an agent, resume a run, or search for hyperparameters"),
    "compare": ("compare", "train ids and variants on several seeds, and say which is better"),
    "enjoy": ("zoo_verbs", "watch a trained agent"),
    "record_video": ("zoo_verbs", "save a video of a trained agent"),
    "record_training": ("zoo_verbs", "save one video of all a run's checkpoints"),
    "plot_train": ("zoo_verbs", "plot the returns during training"),
    "all_plots": ("zoo_verbs", "plot and tabulate the evaluations of several runs"),
    "plot_from_file": ("zoo_verbs", "plot what all_plots saved"),
    "record": ("record", "record an expert's episodes as demonstrations"),
    "info": ("info", "describe a saved model without running any of it"),
    "export": ("sharing", "write a folder to share: model, settings, score and model card"),
    "push": ("sharing", "upload that folder to the Hugging Face Hub"),
}
# The zoo reports bad input as assertions, and as NameError or SyntaxError from the text that it evaluates.
_INPUT_ERRORS = (ValueError, TypeError, OSError, ImportError, AssertionError, NameError, SyntaxError, gym.error.Error)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status.

    :param argv: The verb and its arguments; by default the process's own.
    """
    verb, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if verb in ("-h", "--help", "--version"):
        print(f"sb3-ext {__version__}" if verb == "--version" else _help())
        return 0
    try:
        if verb not in _VERBS:
            hint = nearest(verb.removesuffix("_to_hub"), _VERBS)
            raise UsageError(f"There is no verb `{verb}`.{hint} See `sb3-ext --help`.")
        with imports.without_current_folder():
            importlib.import_module(f"{__name__}.{_VERBS[verb][0]}").run(verb, arguments)
    except _INPUT_ERRORS as error:
        if os.environ.get("SB3_EXT_TRACEBACK") or _during_training(error):
            raise
        message = (str(error) or type(error).__name__).replace("`allow_pickle=True`", "--allow-pickle")
        message = re.sub(r"Import or define (it|its class) first", "Name its module with --gym-packages", message)
        print(f"sb3-ext: error: {message}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    return 0


def _during_training(error: Exception) -> bool:
    """Such an error may take hours to get again, so it keeps its traceback."""
    return any(frame.f_code.co_name == "learn" for frame, _ in traceback.walk_tb(error.__traceback__))


def _help() -> str:
    return "\n".join(
        [
            "usage: sb3-ext VERB [options]\n\nverbs (`sb3-ext VERB --help` lists the options):",
            *(f"  {verb:<17}{summary}" for verb, (_, summary) in _VERBS.items()),
            "\nids for --algo (the zoo's own, such as ppo and dqn, keep their meaning):",
            *(f"  {algo:<17}sb3_ext.{name}" for algo, name in _IDS.items()),
            "\nexample: sb3-ext train --algo c51 --env CartPole-v1",
            "Set SB3_EXT_TRACEBACK=1 to see where an error comes from.",
        ]
    )
