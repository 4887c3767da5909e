"""The ``sb3-ext`` command. Only ``main`` is public.

Start at ``main``, which hands the arguments to the module of the verb (see ``_VERBS``) and turns errors into one line.

- ``zoo_verbs`` runs rl_zoo3's scripts, whose flags ``zoo_flags`` extends and checks.
- ``compare``, ``record`` and ``info`` are one verb each.
- ``sharing`` exports and pushes a model. It uses ``recipe`` to rebuild the environment, ``card`` for the model card,
  and ``privacy`` to decide what may be published.
- ``parsing`` and ``outputs`` serve all verbs: the first reads arguments, and the second writes files.
"""

import importlib
import os
import re
import sys
import traceback
from collections.abc import Sequence
from typing import NamedTuple

import gymnasium as gym

from sb3_ext._version import __version__
from sb3_ext.cli.parsing import UsageError
from sb3_ext.utils.checks import nearest
from sb3_ext.zoo import ZOO_IDS, imports

__all__ = ["main"]


class _Verb(NamedTuple):
    module: str  # In this folder. It has `run(verb, arguments)`, and is imported only when it is needed.
    summary: str  # The verb's line in the help.


_VERBS = {
    "train": _Verb("zoo_verbs", "train an agent, resume a run, or search for hyperparameters"),
    "compare": _Verb("compare", "train ids and variants on several seeds, and say which is better"),
    "enjoy": _Verb("zoo_verbs", "watch a trained agent"),
    "record_video": _Verb("zoo_verbs", "save a video of a trained agent"),
    "record_training": _Verb("zoo_verbs", "save one video of all a run's checkpoints"),
    "plot_train": _Verb("zoo_verbs", "plot the returns during training"),
    "all_plots": _Verb("zoo_verbs", "plot and tabulate the evaluations of several runs"),
    "plot_from_file": _Verb("zoo_verbs", "plot what all_plots saved"),
    "record": _Verb("record", "record an expert's episodes as demonstrations"),
    "info": _Verb("info", "describe a saved model without running any of it"),
    "export": _Verb("sharing", "write a folder to share: model, settings, score and model card"),
    "push": _Verb("sharing", "upload that folder to the Hugging Face Hub"),
}
# The errors that are printed as one line, without a traceback. The zoo reports bad input as assertions, and as
# NameError or SyntaxError from the text that it evaluates.
_INPUT_ERRORS = (ValueError, TypeError, OSError, ImportError, AssertionError, NameError, SyntaxError, gym.error.Error)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status: 0 for success, 2 for a wrong command line, and 1 for other errors.

    :param argv: The verb and its arguments; by default the process's own.
    """
    if argv is None:
        argv = sys.argv[1:]
    verb, *arguments = argv or ["--help"]
    if verb in ("-h", "--help"):
        print(_help_text())
        return 0
    if verb == "--version":
        print(f"sb3-ext {__version__}")
        return 0
    try:
        _run(verb, arguments)
    except _INPUT_ERRORS as error:
        # An error during training may take hours to get again, so it keeps its traceback.
        if os.environ.get("SB3_EXT_TRACEBACK") or _was_raised_during_training(error):
            raise
        print(f"sb3-ext: error: {_message_for_command_line(error)}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    return 0


def _run(verb: str, arguments: list[str]) -> None:
    if verb not in _VERBS:
        hint = nearest(verb.removesuffix("_to_hub"), _VERBS)  # The zoo calls `push` `push_to_hub`.
        raise UsageError(f"There is no verb `{verb}`.{hint} See `sb3-ext --help`.")
    with imports.without_current_folder():
        module = importlib.import_module(f"{__name__}.{_VERBS[verb].module}")
        module.run(verb, arguments)


def _was_raised_during_training(error: Exception) -> bool:
    return any(frame.f_code.co_name == "learn" for frame, _ in traceback.walk_tb(error.__traceback__))


def _message_for_command_line(error: Exception) -> str:
    """Give an error's message, with flags in place of the advice that is meant for Python programs."""
    message = str(error) or type(error).__name__
    message = message.replace("`allow_pickle=True`", "--allow-pickle")
    return re.sub(r"Import or define (it|its class) first", "Name its module with --gym-packages", message)


def _help_text() -> str:
    lines = ["usage: sb3-ext VERB [options]", "", "verbs (`sb3-ext VERB --help` lists the options):"]
    lines += [f"  {name:<17}{verb.summary}" for name, verb in _VERBS.items()]
    lines += ["", "ids for --algo (the zoo's own, such as ppo and dqn, keep their meaning):"]
    lines += [f"  {algo:<17}sb3_ext.{class_name}" for algo, class_name in ZOO_IDS.items()]
    lines += ["", "example: sb3-ext train --algo c51 --env CartPole-v1"]
    lines += ["Set SB3_EXT_TRACEBACK=1 to see where an error comes from."]
    return "\n".join(lines)
